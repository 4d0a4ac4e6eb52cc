import gc
import warnings
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
import torchvision
from fastai.torch_core import params
from torch import nn
from torch.testing import assert_close
from torchvision.models import SwinTransformer, VisionTransformer

from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import sparsify, to_dense, to_sparse
from fastsparana.sparse.layers import SparseConv2d, SparseLayer, SparseLinear
from fastsparana.sparse.selection import erk_sparsities
from tests.pruning.cases import (
    OPTIMIZERS,
    assert_same_state,
    convnet,
    cross_entropy,
    data,
    learner,
    mlp,
    nonzeros,
    pattern,
    state,
    weights,
)


def test_erk_follows_the_formula_and_fills_small_layers():
    shapes = [(64, 32, 3, 3), (128, 500), (4, 4)]
    a, b, c = (1 - each for each in erk_sparsities(shapes, 0.8))
    assert c == 1
    assert a * 18432 / 102 == pytest.approx(b * 64000 / 628)
    assert a * 18432 + b * 64000 + 16 == pytest.approx(0.2 * 82448)


@pytest.mark.parametrize(
    ("sparsity", "expected"),
    [(0.75, [60, 80, 12]), ([0.5, 0.9, 0], [120, 32, 48]), ({"2": 0.9}, [240, 32, 48]), (0, [240, 320, 48])],
)
def test_sparsify_meets_each_budget(sparsity, expected):
    model = mlp()
    assert sparsify(model, sparsity, "uniform") is model
    assert nonzeros(model) == expected


def test_sparsify_keeps_each_neurons_variance():
    layer = nn.Linear(2000, 50)
    dense = layer.weight.detach().clone()
    sparsify(layer, 0.9)
    assert (layer.weight.square().sum() / dense.square().sum()).item() == pytest.approx(1, abs=0.05)
    untouched = sparsify(mlp(0), 0.5, "uniform", rescale=False)[0]
    assert torch.equal(untouched.values, mlp(0)[0].weight[pattern(untouched)])


def test_sparsify_thins_a_sparse_model_and_never_revives_a_pruned_weight():
    model = prune(mlp(), 0.5, scope="layer")
    for sparsity, count in ((0.75, 60), (0.9, 24)):
        before = weights(model)[0] != 0
        sparsify(model, sparsity, "uniform")
        assert model[0].nnz == count
        assert before[pattern(model[0])].all()


@pytest.mark.parametrize("sparsity", [1, -0.1, 90, float("nan"), "0.9", None, [0.5, 0.5, 1.0], [0.5], {"9": 0.5}, {}])
@pytest.mark.parametrize("function", [sparsify, prune])
def test_a_bad_sparsity_changes_nothing(function, sparsity):
    model = mlp()
    before = state(model)
    with pytest.raises(ValueError, match="sparsity"):
        function(model, sparsity)
    assert_same_state(model, before)


@pytest.mark.parametrize("function", [sparsify, to_sparse, lambda model: prune(model, 0.5)])
def test_a_model_with_no_layers_is_refused(function):
    with pytest.raises(ValueError, match="Nothing to"):
        function(nn.Sequential(nn.ReLU(), nn.LayerNorm(3)))


@pytest.mark.parametrize("name", ["sgd", "adam", "radam", "ranger", "torch_adamw"])
@pytest.mark.parametrize(("build", "only_the_model"), [(mlp, True), (convnet, False)])
def test_training_goes_on_as_if_nothing_had_been_converted(build, only_the_model, name):
    masked, converted = (learner(build(0).double(), opt_func=OPTIMIZERS[name], wd=0.1) for _ in range(2))
    for learn in (masked, converted):
        learn.fit(1, 1e-2)
        prune(learn, 0.7, scope="layer")
    target = converted.model if only_the_model else converted
    for convert in (lambda: to_sparse(target, 0), lambda: to_dense(target, keep_pruned=True)):
        assert convert() is target
        for learn in (masked, converted):
            learn.fit(1, 1e-2)
        assert_close(weights(converted.model), weights(masked.model), rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad, OPTIMIZERS["adam"], OPTIMIZERS["ranger"]])
def test_an_optimizer_with_no_learner_follows_edits_of_the_bare_model(kind):
    results = []
    for edits in ([], [partial(to_sparse, min_sparsity=0), partial(to_dense, keep_pruned=True), to_sparse]):
        model, (x, y) = mlp(0).double(), data()
        opt = kind(model.parameters(), lr=0.01)
        for step in range(4):
            cross_entropy(model(x.double()), y).backward()
            opt.step()
            opt.zero_grad()
            for edit in [partial(prune, sparsity=0.8, scope="layer"), *edits] if step == 1 else ():
                edit(model)
        results.append(weights(model))
    assert_close(*results)
    assert nonzeros(model) == [48, 64, 10]


@pytest.mark.parametrize("name", ["adam", "ranger", "torch_adamw"])
def test_a_second_learner_of_the_same_model_trains_on(name):
    first = learner(mlp(), opt_func=OPTIMIZERS[name])
    second = learner(first.model, opt_func=OPTIMIZERS[name])
    for convert in (partial(sparsify, sparsity=0.75, distribution="uniform"), partial(to_dense, keep_pruned=True), id):
        for learn in (first, second):
            before = weights(learn.model)[0]
            learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
            learn.fit(1)
            assert torch.equal(weights(learn.model)[0] != before, before != 0)
        convert(first.model)


def test_edits_from_before_the_first_fit_leave_loaded_moments_alone():
    trained, fresh = learner(mlp()), learner(mlp())
    trained.fit(1)
    trained.save("trained")
    to_dense(to_sparse(prune(fresh, 0.8, rewind_to=state(trained.model)), 0)).load("trained")
    for learn in (trained, fresh):
        learn.fit(1)
    assert_same_state(fresh.model, state(trained.model))


def test_a_converted_model_is_freed():
    model = to_sparse(prune(mlp(), 0.8), 0)
    references = [weakref.ref(each) for each in to_dense(model, keep_pruned=True).parameters()]
    del model
    gc.collect()
    assert not any(each() is not None for each in references)


@pytest.mark.parametrize("convert", [lambda learn: sparsify(learn, 0.9), lambda learn: to_sparse(prune(learn, 0.9), 0)])
@pytest.mark.filterwarnings("ignore:Layer")
def test_groups_and_freezing_carry_over(convert):
    learn = learner(mlp(), splitter=lambda model: [params(model[0]), params(model[2:])])
    learn.fit(1)
    learn.freeze()
    convert(learn)
    groups = [[id(each) for each in group] for group in learn.opt.param_lists]
    assert groups == [[id(each) for each in group] for group in learn.splitter(learn.model)]
    before = weights(learn.model)
    learn.fit(1)
    assert [torch.equal(*pair) for pair in zip(before, weights(learn.model), strict=True)] == [True, False, False]
    learn.unfreeze()
    learn.fit(1)
    assert not torch.equal(before[0], weights(learn.model)[0])


def test_to_sparse_converts_what_gains_and_reports_the_rest():
    model = prune(mlp(), [0.9, 0.4, 0.8])
    with pytest.warns(UserWarning, match=r"1 layer\(s\) dense: '2' \(40.0% sparse"):
        to_sparse(model, 0.7)
    assert [type(each) for each in model[::2]] == [SparseLinear, nn.Linear, SparseLinear]
    with warnings.catch_warnings(action="error"):
        assert isinstance(to_sparse(model, min_sparsity=0.4)[2], SparseLinear)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_with_no_sparse_form_stay_dense():
    layers = {
        "grouped": nn.Conv2d(4, 4, 3, groups=2),
        "three_d": nn.Conv3d(4, 4, 3),
        "subclass": Doubled(4, 4),
        "tied": nn.Linear(4, 4),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        "zeros": nn.Linear(4, 4),
    }
    model = nn.ModuleDict({**layers, "embedding": nn.Embedding(4, 4), "plain": nn.Conv2d(4, 4, 1)})
    model.embedding.weight = model.tied.weight
    nn.init.zeros_(model.zeros.weight)
    with pytest.warns(UserWarning, match="6 layer") as caught:
        to_sparse(model, 0)
    assert all(f"'{name}'" in str(caught[0].message) for name in layers)
    assert [type(each) for each in model.modules() if isinstance(each, SparseLayer)] == [SparseConv2d]


def test_a_round_trip_keeps_hooks_and_shared_layers_and_leaves_no_trace():
    layer, calls = nn.Linear(6, 6), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model, attributes = nn.Sequential(layer, nn.ReLU(), layer), set(vars(layer))
    to_sparse(prune(model, 0.8), 0)(torch.randn(2, 6))
    assert len(calls) == 2
    assert model[0] is model[2]
    to_dense(model)
    assert (type(layer), set(vars(layer)), list(layer.state_dict())) == (nn.Linear, attributes, ["weight", "bias"])
    assert not list(layer.buffers())


def transformer():
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    return model, (torch.randn(2, 5, 16), torch.randn(2, 4, 16)), masks


def resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5), (torch.randn(4, 3, 40, 40),), {}


def vit():
    model = VisionTransformer(16, 8, 2, 2, 16, 32, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model, (torch.randn(2, 3, 16, 16),), {}


def swin():
    model = SwinTransformer([2, 2], 8, [2, 2], [2, 2], [2, 2], stochastic_depth_prob=0, num_classes=5)
    return model, (torch.randn(2, 3, 16, 16),), {}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("build", [resnet, vit, swin, transformer])
def test_converted_architectures_match_in_training_and_evaluation(build):
    dense, args, kwargs = build()
    prune(dense, 0.98 if build is resnet else 0.8, scope="layer")
    sparse = to_sparse(deepcopy(dense), 0)
    assert not any(isinstance(each, nn.Linear | nn.Conv2d) for each in sparse.modules())
    outputs = [model(*args, **kwargs) for model in (dense, sparse)]
    assert_close(*outputs, rtol=1e-3, atol=1e-4)
    direction = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(direction)
    for (name, a), b in zip(dense.named_parameters(), to_dense(deepcopy_with_grads(sparse)).parameters(), strict=True):
        assert (a.grad - b.grad).norm() <= 1e-3 * a.grad.norm() + 1e-5, name
    with torch.no_grad():
        assert_close(dense.eval()(*args, **kwargs), sparse.eval()(*args, **kwargs), rtol=1e-3, atol=1e-4)


def deepcopy_with_grads(model):
    copy = deepcopy(model)
    for new, old in zip(copy.parameters(), model.parameters(), strict=True):
        new.grad = old.grad
    return copy
