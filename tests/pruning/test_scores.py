from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastsparana.core.memory import peak_memory
from fastsparana.pruning.scores import weight_scores
from fastsparana.sparse.convert import sparsify, to_dense
from tests.pruning.cases import assert_same_state, convnet, data, learner, mlp, pattern, state

REDUCTIONS = {"mean_contribution": lambda each: each.mean(0).abs(), "abs_contribution": lambda each: each.abs().mean(0)}


@pytest.mark.parametrize("score", REDUCTIONS)
def test_linear_contributions_over_uneven_batches_of_sequences(score):
    model, x = mlp().double(), torch.randn(23, 5, 12).double() + 0.3
    scores = weight_scores(model, score, dl=x.split(10))
    for i in (0, 2, 4):
        assert_close(scores[str(i)], REDUCTIONS[score](model[:i](x).flatten(0, 1)[:, None] * model[i].weight))


@pytest.mark.parametrize("score", REDUCTIONS)
@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"dilation": 2}, {"groups": 2}])
def test_convolution_contributions(score, options):
    layer, x = nn.Conv2d(4, 6, 3, **options).double(), torch.randn(7, 4, 8, 8).double()
    windows = F.unfold(x, 3, layer.dilation, layer.padding, layer.stride).mT.reshape(
        -1, layer.groups, 1, 36 // layer.groups
    )
    products = windows * layer.weight.view(layer.groups, 6 // layer.groups, -1)
    assert_close(weight_scores(layer, score, dl=x.split(3))[""], REDUCTIONS[score](products).view_as(layer.weight))


def test_gradient_score_is_that_of_the_whole_set_and_leaves_no_trace():
    learn = learner(convnet(), bs=50)
    model = learn.model
    model[1].requires_grad_(False)
    before, oracle = state(model), deepcopy(model).eval().requires_grad_(True)
    scores = weight_scores(learn, "gradient")
    x, y = data()
    F.cross_entropy(oracle(x), y).backward()
    for name, score in scores.items():
        assert_close(score, (oracle[int(name)].weight * oracle[int(name)].weight.grad).abs())
    assert_same_state(model, before)
    assert all(each.grad is None for each in model.parameters())
    assert model[2].training
    assert not model[1].weight.requires_grad


@pytest.mark.parametrize("score", ["magnitude", "gradient", *REDUCTIONS, torch.square])
def test_sparse_layers_score_as_dense_ones(score):
    sparse = sparsify(convnet(), 0.6, "uniform")
    expected = weight_scores(learner(to_dense(deepcopy(sparse))), score)
    for name, found in weight_scores(learner(sparse), score).items():
        assert_close(found, expected[name][pattern(sparse[int(name)])])


@pytest.mark.parametrize("sparse", [False, True])
def test_contributions_reach_a_projection_that_is_never_called(sparse):
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, 5, 8)
    nn.init.normal_(attention.out_proj.bias)
    if sparse:
        sparsify(attention, 0.5)
    kind = type(attention.out_proj)
    sums = weight_scores(attention, lambda weight, mean_input: weight * mean_input, dl=[(x, x, x, None)])["out_proj"]
    if sparse:
        sums = torch.zeros(8, 8).masked_scatter(pattern(attention.out_proj), sums)
    assert_close(sums.sum(1) + attention.out_proj.bias, attention(x, x, x)[0].mean((0, 1)))
    assert type(attention.out_proj) is kind


@pytest.mark.parametrize("score", ["gradient", "abs_contribution"])
def test_scores_of_a_compiled_model_and_in_inference_mode(score):
    learn = learner(sparsify(mlp(), {"0": 0.5}))
    expected = list(weight_scores(learn, score).values())
    with torch.inference_mode():
        assert_close(list(weight_scores(learn, score).values()), expected)
    learn.model = torch.compile(learn.model, backend="aot_eager")
    assert_close(list(weight_scores(learn, score).values()), expected)


def test_contributions_build_no_graph():
    model, seen = mlp(), []
    model.register_forward_hook(lambda _, args, output: seen.append(output.requires_grad))
    weight_scores(model, "abs_contribution", dl=[data()])
    assert seen == [False]


def test_contributions_need_no_tensor_of_batch_by_out_by_in():
    layer, x = nn.Linear(200, 200), torch.randn(500, 200)
    assert peak_memory(lambda: weight_scores(layer, "abs_contribution", dl=[x])) < 0.05 * 500 * 200 * 200 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "size"}, "'magnitude'"),
        ({"score": "abs_contribution"}, "needs data"),
        ({"score": "abs_contribution", "dl": []}, "no batches"),
        ({"score": "gradient", "dl": [data()]}, "needs a loss"),
        ({"score": lambda weight: weight.sum()}, "shape"),
        ({"score": lambda weight: weight.log()}, "finite"),
        ({"score": lambda weight, activations: weight}, "'mean_input'"),
        ({"score": {"0": torch.ones(20, 12)}}, "Layer '2'"),
        ({"layers": "head"}, "no module 'head'"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        weight_scores(mlp(), **options)
