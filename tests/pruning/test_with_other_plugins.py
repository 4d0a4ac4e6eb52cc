from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.layers import TimeDistributed
from torch import nn
from torch.testing import assert_close
from torchvision.models import SwinTransformer, VisionTransformer

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.core.members import module_tree
from fastsparana.dropout import DropConnectCallback, DropoutCallback
from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.engine.batches import stack_members
from fastsparana.pruning import rewiring
from fastsparana.pruning.analysis.separation import class_separation
from fastsparana.pruning.analysis.statistics import layer_table, model_sparsity
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.penalty import L1Callback
from fastsparana.pruning.prune import prune
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.pruning.scores import weight_scores
from fastsparana.pruning.subsets import TrainSubsetCallback
from fastsparana.sbp.callback import SBPCallback
from fastsparana.sparse.convert import sparsify, to_dense, to_sparse
from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.tree import Tree
from tests.pruning.cases import convnet, data, ensemble, learner, mlp, nonzeros, pattern, weights


def sparse(build):
    return lambda: sparsify(build(), 0.7, "uniform")


def fit_with(make_callback):
    return lambda learn: learn.fit(2, 1e-2, cbs=make_callback())


def converted_midway(learn):
    learn.fit(1, 1e-2)
    to_sparse(prune(learn, 0.7), 0).fit(1, 1e-2)
    to_dense(learn, keep_pruned=True).fit(1, 1e-2)


def padded_and_rewired(learn):
    to_sparse(prune(learn, 0.7), 0).fit(1, 1e-2, cbs=RigLCallback(every=2))


@pytest.mark.parametrize(
    ("build", "run"),
    [
        (mlp, fit_with(lambda: PruneCallback(0.8))),
        (convnet, fit_with(lambda: PruneCallback(0.7, "abs_contribution", scope="neuron", rounds=3))),
        (mlp, fit_with(lambda: PruneCallback(0.7, "gradient", rewind=0))),
        (sparse(mlp), fit_with(lambda: PruneCallback(0.8, rounds=3))),
        (lambda: prune(mlp(), 0.7), fit_with(L1Callback)),
        (sparse(mlp), fit_with(lambda: RigLCallback(every=3))),
        (sparse(convnet), fit_with(lambda: RigLCallback(every=3))),
        (mlp, fit_with(lambda: TrainSubsetCallback(0.2, "gradient"))),
        (sparse(mlp), fit_with(lambda: TrainSubsetCallback(0.2))),
        (mlp, converted_midway),
        (mlp, padded_and_rewired),
    ],
)
def test_each_member_equals_itself_trained_alone(build, run):
    together = ensemble(lambda: build().double(), n=3)
    alone = [learner(model) for model in together.model.models()]
    for learn in (together, *alone):
        run(learn)
    for member, learn in zip(together.model.models(), alone, strict=True):
        assert_close(weights(member), weights(learn.model), rtol=1e-5, atol=1e-6)
        assert nonzeros(member) == nonzeros(learn.model)


def test_sparsify_and_set_give_each_member_its_own_pattern():
    learn = ensemble(lambda: mlp(0), n=3)
    columns = sparsify(learn, 0.75, "uniform").model.stacked[2].col_indices
    assert len(columns.unique(dim=0)) == 3
    learn.fit(2, cbs=SETCallback())
    assert (learn.model.stacked[2].col_indices != columns).any(1).all()
    assert [int(pattern(model[2]).sum()) for model in learn.model.models()] == [80] * 3


@pytest.mark.parametrize("score", ["gradient", "abs_contribution"])
def test_members_are_scored_on_their_own_batches(score):
    learn, (x, y) = ensemble(mlp), data(32)
    batch = [stack_members(each.split(16)) for each in (x, y)]
    scores = weight_scores(learn, score, dl=[batch])
    for i, (model, *own) in enumerate(zip(learn.model.models(), x.split(16), y.split(16), strict=True)):
        assert_close({name: each[i] for name, each in scores.items()}, weight_scores(learner(model), score, dl=[own]))


def test_analysis_of_an_ensemble_is_the_mean_over_members():
    learn = prune(ensemble(mlp), 0.6)
    members = [learner(model) for model in learn.model.models()]
    assert model_sparsity(learn) == pytest.approx(0.6, abs=1e-3)
    assert layer_table(learn).flops.equals(layer_table(members[0]).flops)
    assert class_separation(learn).to_numpy() == pytest.approx(
        sum(map(class_separation, members)).to_numpy() / 2, abs=1e-5
    )


@pytest.mark.parametrize("every", [1, "epoch"])
def test_averaging_members_respects_masks_and_subsets(every):
    learn = ensemble(mlp, n=3, cbs=[AvgWeightsCallback(every)])
    learn.fit(2, cbs=PruneCallback(0.75, "random", rounds=3))
    learn.fit(1)
    assert [sum(nonzeros(model)) for model in learn.model.models()] == [152] * 3
    learn = ensemble(mlp, n=3, cbs=[AvgWeightsCallback(every)])
    first = learn.model.models()[0]
    learn.fit(2, cbs=TrainSubsetCallback(0.25))
    for model in learn.model.models():
        assert sum(int((a != b).sum()) for a, b in zip(model.parameters(), first.parameters(), strict=True)) == 152


class DenseHistory(Callback):
    """The first layer's dense weight and pattern after each batch, once all else is done with it."""

    order = -20

    def before_fit(self):
        self.steps = []

    def before_batch(self):
        if self.training and self.iter:
            self.after_train()

    def after_train(self):
        layer = self.model[0]
        self.steps.append((weights(layer)[0], pattern(layer) if hasattr(layer, "nnz") else layer.weight != 0))


@pytest.mark.parametrize("average", ["swa", "ema"])
@pytest.mark.parametrize(
    ("build", "callback"),
    [
        (mlp, partial(PruneCallback, 0.8, scope="layer", end=1)),
        (sparse(mlp), partial(PruneCallback, 0.8, scope="layer", end=1)),
        (sparse(mlp), partial(RigLCallback, every=5, end=1, anneal=False)),
        (sparse(mlp), partial(SETCallback, end=1)),
    ],
)
def test_averages_end_on_the_final_mask(build, callback, average):
    def run(*cbs):
        torch.manual_seed(0)
        learn = learner(build())
        learn.fit(4, 1e-2, cbs=[callback(), *cbs])
        return weights(learn.model)[0]

    history = DenseHistory()
    run(history)
    expected = torch.zeros(20, 12)
    for i, (weight, mask) in enumerate(history.steps, start=1):
        if average == "ema":
            expected = expected.lerp(weight, 0.5)
        elif i % 8 == 0 and i > 8:
            expected = expected + weight / 3
        expected = expected * mask
    found = run(SWACallback(0.25) if average == "swa" else EMACallback(0.5))
    assert_close(found, expected)
    assert not found[~mask].any()


@pytest.mark.parametrize("average", [partial(SWACallback, 0.25), partial(EMACallback, 0.9)])
def test_averages_leave_all_but_the_subset_alone(average):
    learn = learner(mlp(0))
    learn.fit(4, cbs=[TrainSubsetCallback(0.25), average()])
    assert sum(int((a != b).sum()) for a, b in zip(learn.model.parameters(), mlp(0).parameters(), strict=True)) == 152


class Clips(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = TimeDistributed(convnet(), tdim=1), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.encoder(x).flatten(1))


def vit():
    model = VisionTransformer(8, 2, 3, 2, 8, 16, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


def swin():
    return SwinTransformer([2, 2], 8, [3], [2], [2, 2], stochastic_depth_prob=0, num_classes=3)


def growth_gradients(learn, monkeypatch, lr=0.0):
    """At each stored weight, the dense gradient that RigL would grow by, and the gradient that training found."""
    found, expected = {}, {}

    def keep_gradients(callback):
        for name, module in module_tree(callback.model).named_modules():
            if hasattr(module, "nnz"):
                expected.setdefault(name, module.values.grad.clone())

    def in_place_of_rewiring(edit, layer, fraction, grow, *_):
        dense = [torch.cat([block for _, block in grow.__self__._blocks(layer, i)]) for i in range(layer.n_members)]
        found.setdefault(layer.name, torch.stack(dense).gather(1, layer.positions()).view_as(layer.parameter))

    monkeypatch.setattr(rewiring, "rewire", in_place_of_rewiring)
    keeper = Callback(before_step=keep_gradients)
    keeper.whole_ensemble = True
    learn.fit(1, lr, cbs=[RigLCallback(every=1), keeper])
    assert sum(bool(each.any()) for each in expected.values()) >= 2
    return found, expected


@pytest.mark.parametrize("make", [lambda build, **options: learner(build(), **options), ensemble])
@pytest.mark.parametrize(
    ("build", "shape", "callback"),
    [
        (Clips, (4, 12), partial(SBPCallback, 0.5)),
        (Clips, (4, 12), partial(SBPCallback, 0.5, rescale=True)),
        (vit, (3, 8, 8), partial(SBPCallback, 0.5)),
        (swin, (3, 8, 8), partial(SBPCallback, 0.5)),
        (convnet, (12,), partial(DropoutCallback, 0.3)),
    ],
)
def test_rigl_sees_the_gradient_that_other_plugins_make(build, shape, callback, make, monkeypatch):
    learn = make(lambda: sparsify(build(), 0.5, "uniform"), bs=8, xy=data(16, shape), cbs=[callback()])
    assert_close(*growth_gradients(learn, monkeypatch), rtol=1e-4, atol=1e-5)


def trees_learner(cell):
    texts = ["(1 (0 a) (1 (1 b) (0 c)))", "(0 (1 (0 c) (1 b)) (0 (0 a) (1 (1 d) (0 a))))", "(1 (1 d) (1 b))"]
    trees = [Tree.parse(text) for text in texts] * 4
    learn = tree_learner(TreeDataLoaders.from_trees(trees, trees[:3], bs=3, num_workers=0), cell, 8, 8)
    learn.logger = lambda _: None
    return learn.remove_cbs([each for each in learn.cbs if each.name == "progress"])


@pytest.mark.parametrize("cell", ["rnn", "rntn", "lstm", "child_sum"])
def test_rigl_in_a_tree_cell(cell, monkeypatch):
    assert_close(*growth_gradients(sparsify(trees_learner(cell), 0.5, "uniform"), monkeypatch), rtol=1e-4, atol=1e-5)


OTHERS = {
    "dropout": lambda: learner(convnet(), cbs=[DropoutCallback(0.1)]),
    "dropconnect": lambda: learner(convnet(), cbs=[DropConnectCallback(0.2)]),
    "dropconnect_ensemble": lambda: ensemble(mlp, cbs=[DropConnectCallback(0.2)]),
    "sbp": lambda: learner(Clips(), xy=data(64, (4, 12)), cbs=[SBPCallback(0.5)]),
    "rnn": partial(trees_learner, "rnn"),
    "lstm": partial(trees_learner, "lstm"),
}


def flat(learn):
    return torch.cat([each.flatten() for each in weights(learn.model)])


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("score", ["gradient", "abs_contribution"])
def test_pruning_beside_other_plugins(other, score):
    learn = OTHERS[other]()
    learn.fit(2, cbs=PruneCallback(0.5, score, scope="layer", rounds=3))
    before = flat(learn)
    learn.fit(1)
    assert torch.equal(flat(learn) == 0, before == 0)
    assert (before == 0).sum() == len(before) // 2
    assert not torch.equal(flat(learn), before)


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
def test_rewiring_beside_other_plugins(other, kind):
    learn = sparsify(OTHERS[other](), 0.5, "uniform")
    before = flat(learn)
    learn.fit(2, cbs=kind(every=2))
    assert model_sparsity(learn, [each for each in module_tree(learn.model).modules() if hasattr(each, "nnz")]) == 0.5
    assert flat(learn)[before == 0].any()


@pytest.mark.parametrize("other", OTHERS)
def test_a_subset_beside_other_plugins(other):
    learn, subset = OTHERS[other](), TrainSubsetCallback(0.25, "gradient")
    before = deepcopy(dict(module_tree(learn.model).named_parameters()))
    learn.fit(2, wd=0.1, cbs=subset)
    for name, parameter in module_tree(learn.model).named_parameters():
        changed = parameter != before[name]
        assert torch.equal(changed, subset.masks.get(name, torch.zeros_like(changed))), name
