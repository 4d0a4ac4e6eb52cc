"""Members that are sparse, pruned, dropped out or recursive."""

from functools import partial

import pytest
import torch
from fastai.basics import SGD, Learner, set_seed
from torch import nn

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.demo.listops import listops_dls
from fastsparana.dropout import DropConnectCallback, DropoutCallback
from fastsparana.ensemble.averaging import AvgGradientsCallback, AvgWeightsCallback
from fastsparana.ensemble.learner import ensemble_learner
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.snapshots import FGECallback
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.rewiring import RigLCallback
from fastsparana.sparse.layers import SparseLinear
from fastsparana.tree.learner import tree_learner_args, tree_model
from fastsparana.tree.metrics import root_accuracy
from tests.averaging.test_trajectory import KINDS
from tests.ensemble.support import assert_same_weights, assert_trains_as_alone, make_dls, mlp, quiet, together


def sparse_mlp():
    return nn.Sequential(SparseLinear(6, 8, 0.5), nn.ReLU(), SparseLinear(8, 3, 0.5))


def dense_weights(ensemble, layer=0):
    return torch.stack([member[layer].to_dense().weight.detach() for member in ensemble.models()])


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("cbs", [list, lambda: [RigLCallback(every=5)]])
def test_sparse_members_train_as_alone_each_with_its_own_pattern(cbs, backend):
    learn = assert_trains_as_alone(make_dls(), sparse_mlp, cbs=cbs, backend=backend, n=2)
    assert not torch.equal(*learn.model.stacked[0].col_indices)


@pytest.mark.filterwarnings("ignore:Averaging members")
def test_the_averaged_model_is_the_mean_of_the_matrices():
    model = DataParallelEnsembleModule(3, sparse_mlp)
    torch.testing.assert_close(model.averaged_model()[0].to_dense().weight, dense_weights(model).mean(0))


@pytest.mark.filterwarnings("ignore:Averaging members")
def test_weights_are_averaged_by_coordinate_over_the_members_that_have_them():
    learn = together(make_dls(), sparse_mlp, opt_func=SGD)
    before = dense_weights(learn.model)
    held = before != 0
    learn.fit(1, lr=0.0, cbs=AvgWeightsCallback("epoch", sync_start=False, rule=lambda stack: stack.flip(0)))
    torch.testing.assert_close(dense_weights(learn.model), before.flip(0) * held)
    before = dense_weights(learn.model)
    learn.fit(1, lr=0.0, cbs=AvgWeightsCallback("epoch", sync_start=False))
    torch.testing.assert_close(dense_weights(learn.model), held * before.sum(0) / held.sum(0).clamp(min=1))


@pytest.mark.parametrize("callback", [partial(AvgWeightsCallback, 3), AvgGradientsCallback])
def test_averaging_does_not_revive_pruned_weights(callback):
    learn = together(make_dls(shuffle=True), data="shuffle")
    learn.model.sync_members()
    learn.fit(3, 0.05, cbs=PruneCallback(0.6))
    pruned = learn.model.stacked[0].weight == 0
    assert not torch.equal(pruned[0], pruned[1])
    learn.fit(1, cbs=callback())
    assert torch.equal(learn.model.stacked[0].weight == 0, pruned)
    averaged = quiet(learn.averaged())
    averaged.fit(1)
    assert torch.equal(averaged.model[0].weight == 0, pruned.all(0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("callback", [partial(SWACallback, 0), EMACallback, partial(FGECallback, 0.02, cycle=1)])
def test_averages_end_on_the_final_mask(callback, kind):
    learn = KINDS[kind](make_dls(), mlp, cbs=[callback(), PruneCallback(0.6)])
    learn.fit(4, 0.02)
    layer = getattr(learn.model, "stacked", learn.model)[0]
    snapshots = learn.fge.snapshots if hasattr(learn, "fge") else []
    assert not layer.weight_kept.all()
    for weight in (layer.weight, *(next(v for k, v in each.items() if k.endswith("0.weight")) for each in snapshots)):
        assert not weight[~layer.weight_kept].any() and weight[layer.weight_kept].all()


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("callback", [DropoutCallback, DropConnectCallback])
def test_dropout_callbacks_give_each_member_its_own_masks(callback, backend):
    learn = together(make_dls(), n=2, backend=backend)
    learn.model.sync_members()
    learn.fit(1)
    assert learn.model.members_equal()
    learn.fit(1, cbs=callback(0.4))
    assert not learn.model.members_equal()


@pytest.mark.parametrize("data", ["shared", "own_source"])
def test_tree_models_train_as_alone(data):
    set_seed(0)
    dls = listops_dls(40, 10, bs=10)
    dls.train.shuffle = False
    modelfn = partial(tree_model, dls, "rnn", 8, dropout=0, emb_dropout=0)
    options = partial(tree_learner_args, "rnn", metrics=root_accuracy)
    learn = quiet(ensemble_learner(dls, modelfn, 2, data if data == "shared" else [dls, dls], **options()))
    solo = quiet(Learner(dls, learn.model.member_model(1), **options()))
    for each in (learn, solo):
        each.fit(2)
    assert_same_weights(learn.model.member_model(1), solo.model, 1e-4)
    assert learn.member_scores().loc[1].tolist() == pytest.approx(list(solo.validate()), abs=1e-4)
    each = torch.stack([learn.member(i).get_preds()[0] for i in range(2)])
    torch.testing.assert_close(learn.get_preds()[0], each.mean(0))
    torch.testing.assert_close(learn.member_preds()[0], each.transpose(0, 1))
