from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientAccumulation
from fastai.metrics import accuracy
from fastai.tabular.model import TabularModel
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fastsparana.pruning.analysis.plots import (
    plot_inputs,
    plot_pattern,
    plot_scores,
    plot_sparsity_curve,
    plot_weights,
    sparsity_curve,
)
from fastsparana.pruning.analysis.separation import SeparationCallback, class_separation
from fastsparana.pruning.analysis.statistics import layer_table
from fastsparana.pruning.neurons import remove_dead_neurons
from fastsparana.pruning.penalty import L1Callback
from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import sparsify, to_sparse
from fastsparana.sparse.layers import SparseLinear
from tests.pruning.cases import (
    assert_same_state,
    convnet,
    cross_entropy,
    data,
    learner,
    mlp,
    nonzeros,
    state,
    weights,
)


def deep_mlp(bias):
    block = nn.Sequential(nn.Linear(30, 30, bias=bias), nn.BatchNorm1d(30), nn.PReLU(30), nn.Dropout(0.2))
    return nn.Sequential(
        nn.Linear(12, 30), nn.Sigmoid(), block, nn.Linear(30, 30), nn.GELU(), nn.Linear(30, 3, bias=bias)
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
def test_removing_dead_neurons_keeps_the_function_and_the_learner(sparse, bias):
    learn, x = learner(deep_mlp(bias).double(), bs=64), torch.randn(9, 12).double()
    learn.fit(1, 1e-2)
    prune(learn, [0.9, 0.93, 0.93, 0.7], "random")
    model = to_sparse(learn, 0).model if sparse else learn.model
    expected = model.eval()(x)
    remove_dead_neurons(model.train())
    assert model[2][1].training
    assert_close(model.eval()(x), expected)
    assert model[0].out_features < 30
    assert all(weight.any(0).all() for weight in weights(model)[1:])
    assert not bias or not layer_table(model).dead_neurons[:3].any()
    before, counts = weights(model), nonzeros(model)
    learn.fit(1)
    assert nonzeros(model) == counts
    assert not any(torch.equal(*pair) for pair in zip(before, weights(model), strict=True))
    deepcopy(model).load_state_dict(model.state_dict())


def test_a_tabular_model_shrinks():
    model, x = prune(TabularModel([], 6, 2, [40, 20]), 0.9, scope="layer").eval(), torch.randn(5, 6)
    expected = model(None, x)
    assert_close(remove_dead_neurons(model)(None, x), expected)
    assert model.layers[0][0].out_features < 20


def test_a_network_that_is_all_dead_keeps_one_neuron():
    model, x = mlp(), torch.randn(3, 12)
    nn.init.zeros_(model[0].weight)
    expected = model(x)
    assert_close(remove_dead_neurons(model)(x), expected)
    assert model[0].out_features == 1


@pytest.mark.parametrize("between", [nn.LayerNorm(4), nn.Softmax(1), None])
def test_neurons_that_others_depend_on_are_not_removed(between):
    layer = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="Nothing to shrink"):
        remove_dead_neurons(nn.Sequential(layer, between, nn.Linear(4, 4)) if between else nn.Sequential(layer, layer))


def test_the_table_agrees_with_torchs_flop_counter_and_the_storage():
    learn = learner(prune(convnet(), 0.75, scope="layer"))
    with FlopCounterMode(display=False) as counter:
        learn.model(torch.randn(2, 12))
    masked = layer_table(learn)
    assert masked.flops["total"] == counter.get_total_flops() / 2 == 4 * masked.useful_flops["total"]
    assert masked.weights.tolist() == [24, 48, 18, 90]
    sparse = layer_table(to_sparse(learn, 0))
    assert sparse.flops.tolist() == masked.useful_flops.tolist()
    assert sparse.bytes["6"] == sum(each.nbytes for each in learn.model[6].state_dict().values())
    assert layer_table(learn.model).flops.isna().tolist() == [True, True, False, True]


def test_the_table_counts_both_kinds_of_dead_neuron():
    model = mlp()
    model[0].weight.data[:3] = 0
    model[2].weight.data[:, 2:7] = 0
    assert layer_table(model).dead_neurons.tolist() == [7, 0, 0, 7]


def test_class_separation_equals_the_mean_over_all_pairs():
    model, (x, y) = nn.Sequential(nn.Linear(12, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)), data(50)
    table = class_separation(model, zip(x.split(16), y.split(16), strict=True))
    same, distinct = y[:, None] == y, ~torch.eye(50, dtype=torch.bool)
    for name, output in (("0", model[0](x)), ("2", model(x))):
        distances = 1 - F.cosine_similarity(output[:, None], output[None], dim=2).detach()
        expected = [distances[same & distinct].mean().item(), distances[~same].mean().item()]
        assert table.loc[name, ["within", "between"]].tolist() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="integer label"):
        class_separation(model, [(x, x[:, 0])])


def test_recording_separation_does_not_change_the_run():
    def build():
        return learner(nn.Sequential(*convnet(0), nn.Dropout(0.2)))

    plain = build()
    plain.fit(2)
    watched, recorder = build(), SeparationCallback(layers=["3", "6"])
    watched.fit(2, cbs=recorder)
    assert_same_state(watched.model, state(plain.model))
    assert recorder.history.index.tolist() == [(epoch, name) for epoch in range(3) for name in "36"]
    assert recorder.history.loc[2].equals(class_separation(watched, layers=["3", "6"]))
    assert recorder.plot()[1].lines[1].get_ydata().tolist() == recorder.history.separation[:, "6"].tolist()


def test_l1_equals_a_penalised_loss_under_accumulation():
    learn, model = learner(mlp(0).double(), bs=8, cbs=[GradientAccumulation(32), L1Callback(0.01)]), mlp(0).double()
    oracle = learner(
        model,
        32,
        loss_func=lambda p, y: cross_entropy(p, y) + 0.01 * sum(each.weight.abs().sum().float() for each in model[::2]),
    )
    for each in (learn, oracle):
        each.fit(2, 1e-2)
    assert_close(state(learn.model), state(model))


def test_the_curve_equals_pruning_copies_and_restores_the_model():
    learn = learner(mlp(), metrics=accuracy)
    learn.fit(3, 1e-2)
    before = state(learn.model)
    curve = sparsity_curve(learn, ["magnitude", "gradient"], [0, 0.5, 0.8])
    assert_same_state(learn.model, before)
    for score in curve:
        expected = [
            prune(learner(deepcopy(learn.model), metrics=accuracy), each, score).validate()[1] for each in curve.index
        ]
        assert curve[score].tolist() == expected
    assert [line.get_label() for line in plot_sparsity_curve(curve).lines] == ["magnitude", "gradient"]


def test_plots_show_the_weights():
    learn = learner(sparsify(mlp(), 0.5, "uniform"))
    weight = weights(learn.model)[0]
    assert plot_pattern(learn).images[0].get_array().tolist() == (weight != 0).float().tolist()
    assert plot_inputs(learn, (3, 4)).images[0].get_array().tolist() == weight.count_nonzero(0).view(3, 4).tolist()
    assert_close(
        torch.tensor(plot_inputs(learn, (3, 2, 2), weighted=True).images[0].get_array().data),
        weight.abs().view(-1, 2, 2).sum(0),
    )
    for axes in (plot_weights(learn), plot_scores(learn, "gradient")):
        assert [sum(bar.get_height() for bar in ax.patches) for ax in axes] == [120, 160, 24]
    with pytest.raises(ValueError, match="Pass shape="):
        plot_inputs(learn)


def test_a_huge_pattern_is_pooled():
    image = plot_pattern(SparseLinear(200_000, 200_000, 1 - 1e-6), max_pixels=100).images[0].get_array()
    assert image.shape == (100, 100)
    assert image.mean() == pytest.approx(1e-6, rel=1e-3)
