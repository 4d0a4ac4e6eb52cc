"""No leak into out-of-fold results, and no wrong choice of member or snapshot."""

import random
from collections import Counter
from functools import partial

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, CategoryBlock, Datasets, Metric, Transform, accuracy, top_k_accuracy
from fastai.callback.all import MixUp, SaveModelCallback
from fastai.layers import ConvLayer
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from fastai.vision.models.unet import DynamicUnet
from torch import nn

from fastsparana.ensemble.averaging import AvgGradientsCallback, AvgWeightsCallback
from fastsparana.ensemble.callback import EnsembleCallback
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.snapshots import FGECallback
from tests.ensemble.support import SeenBatches, alone, assert_same_weights, make_dls, mlp, together

LEAKS = {
    "weights": lambda learn: learn.fit(1, cbs=AvgWeightsCallback()),
    "gradients": lambda learn: learn.fit(1, cbs=AvgGradientsCallback()),
    "all_rows": lambda learn: learn.fit(1, cbs=EnsembleCallback()),
    "sync": lambda learn: learn.model.sync_members(),
}


@pytest.mark.filterwarnings("ignore:Averaging members")
@pytest.mark.parametrize("leak", LEAKS)
def test_out_of_fold_results_are_refused_after_a_leak_even_through_a_checkpoint(leak):
    dls = make_dls(size=24)
    learn, fresh = (together(dls, data="kfold") for _ in range(2))
    learn.fit(1)
    learn.save("clean")
    LEAKS[leak](learn)
    learn.save("leaked")
    for result in (learn.oof_scores, fresh.load("leaked").oof_preds):
        with pytest.raises(ValueError, match="held-out folds"):
            result()
    assert len(fresh.load("clean").oof_preds()[0]) == 24


def table_dls(table):
    return TabularDataLoaders.from_df(
        table, cont_names=["x"], y_names="y", y_block=CategoryBlock(), valid_idx=[0], bs=8
    )


def test_folds_of_a_checkpoint_are_refused_beside_rows_in_another_order():
    table = pd.DataFrame({"x": torch.randn(25).tolist(), "y": [*"ab" * 12, "a"]})

    def folds(rows):
        dls = table_dls(rows.reset_index(drop=True))
        return together(dls, lambda: tabular_learner(dls, layers=[4]).model, data="kfold")

    learn = folds(table)
    learn.fit(1)
    learn.save("folds")
    assert folds(table.assign(note="unused")).load("folds").oof_scores().equals(learn.oof_scores())
    with pytest.raises(ValueError, match="other rows"):
        folds(table[::-1]).load("folds").oof_scores()


class Shrinks(Transform):
    def __init__(self, factor):
        self.factor = factor

    def encodes(self, x):
        return x * self.factor if x.is_floating_point() else x


def test_folds_outlast_other_transforms_and_rare_augmentation():
    rows = make_dls().train_ds
    getters = [lambda i: rows[i][0] * (-1 if random.random() < 0.02 else 1), lambda i: rows[i][1]]
    sets = Datasets(range(48), getters, splits=[range(40), range(40, 48)])
    learn = together(sets.dataloaders(bs=8, num_workers=0), data="kfold")
    for factor in (0.25, 0.5, 0.75, 1):
        learn.dls = sets.dataloaders(bs=8, num_workers=0, after_item=Shrinks(factor))
        learn.fit(1)
        assert len(learn.oof_preds()[0]) == 40


def test_a_member_trains_on_without_its_held_out_fold():
    dls, seen = make_dls(shuffle=True), []
    learn = together(dls, data="kfold", cbs=MixUp())
    learn.fit(1)
    for x, _ in learn.member(1).dls.train:
        seen += x[:, 0].tolist()
    assert sorted(seen) == sorted(dls.train_ds.tensors[0][learn.member_folds() != 1, 0].tolist())
    assert dls.train.n == 48


def test_a_table_with_its_own_numbering_is_encoded_as_dls_is():
    table = pd.DataFrame({"x": [0.0, 1.0, 2.0] * 8, "y": [*"abc" * 8]})
    dls, seen = table_dls(table), SeenBatches()
    part = table_dls(table[table.y != "a"].set_axis(range(100, 116)))
    together(dls, lambda: tabular_learner(dls, layers=[4]).model, 2, data=[part, part]).fit(2, cbs=seen)
    pairs = {(x.item(), y.item()) for epoch in seen.seen for b in epoch[1] for x, y in zip(*b[1:], strict=True)}
    assert pairs == set(zip(dls.train.items.x, dls.train.items.y, strict=True)) - {(dls.train.items.x.min(), 0)}
    with pytest.raises(ValueError, match=r"Source 1 has the classes \['a'\]"):
        together(part, lambda: tabular_learner(part, layers=[4]).model, 2, data=[part, dls]).fit(1)


def test_a_partial_loader_keeps_its_short_epochs():
    rows = make_dls().train_ds
    sets = Datasets(range(48), [lambda i: rows[i][0], lambda i: rows[i][1]], splits=[range(40), range(40, 48)])
    batches = SeenBatches()
    together(sets.partial_dataloaders(partial_n=16, bs=8, num_workers=0), data="shuffle", cbs=batches).fit(1)
    assert len(batches.seen[0][0]) == 2


def surprise(logits, target):
    return F.cross_entropy(logits, target)


def test_a_metric_of_unknown_direction_needs_maximize():
    learn = together(make_dls(), metrics=surprise)
    with pytest.raises(ValueError, match="maximize"):
        learn.best_member("surprise")
    assert learn.best_member("surprise", maximize=False).members == [learn.member_scores().valid_loss.idxmin()]


def test_metrics_of_one_name_each_get_a_column():
    learn = together(make_dls(), metrics=[partial(top_k_accuracy, k=1), partial(top_k_accuracy, k=3), accuracy])
    scores = learn.member_scores()
    assert scores.top_k_accuracy.equals(scores.accuracy) and scores.top_k_accuracy_2.tolist() == [1, 1, 1]


class Hits(Metric):
    def __init__(self):
        self.counts = Counter()

    def reset(self):
        self.counts.clear()

    def accumulate(self, learn):
        self.counts.update((learn.pred.argmax(1) == learn.y).tolist())

    @property
    def value(self):
        return self.counts[True] / self.counts.total()


def test_a_metric_that_counts_in_place_does_not_pool_the_members():
    learn = together(make_dls(), lrs=[1e-5, 1e-2, 1e-1], metrics=[Hits(), accuracy])
    learn.fit(3)
    scores, (_, hits, expected) = learn.member_scores(), learn.validate()
    assert scores.accuracy.nunique() > 1 and scores.hits.tolist() == pytest.approx(scores.accuracy.tolist())
    assert hits == pytest.approx(expected)


@pytest.mark.parametrize("fit", ["fit", "fit_one_cycle"])
def test_the_table_of_a_sweep_lists_the_rates_that_were_used(fit):
    dls = make_dls()
    learn = together(dls, n=2, lrs=[0.03, 0.3], opt_func=SGD)
    solo = alone(dls, learn.model.member_model(0), opt_func=SGD)
    getattr(learn, fit)(1, 0.1)
    getattr(solo, fit)(1, float(learn.member_scores().lr[0]))
    assert_same_weights(learn.model.member_model(0), solo.model)


@pytest.mark.parametrize("with_opt", [True, False])
def test_snapshots_do_not_outlive_the_loading_of_other_weights(with_opt):
    dls = make_dls()
    other, learn = alone(dls, mlp()), alone(dls, mlp(), cbs=FGECallback(cycle=1))
    for each in (other, learn):
        each.fit(2, 0.03)
    other.save("other")
    torch.testing.assert_close(learn.load("other", with_opt=with_opt).get_preds()[0], other.get_preds()[0])


def test_the_restored_best_epoch_predicts_with_the_snapshots_that_it_had():
    learn = alone(make_dls(), mlp(), cbs=FGECallback(cycle=1))
    learn.fit(3, 0.01, cbs=SaveModelCallback(comp=lambda new, best: learn.epoch == 1))
    best = learn.recorder.values[1][1]
    assert len(learn.fge.snapshots) == 2 and learn.validate()[0] == pytest.approx(best)


def test_snapshots_follow_the_callback_only_to_a_learner_of_their_model():
    dls, fge = make_dls(), FGECallback(cycle=1)
    first, other = alone(dls, mlp(), cbs=fge), alone(dls, mlp())
    first.fit(2, 0.03)
    with_snapshots, without = first.get_preds()[0], other.get_preds()[0]
    torch.testing.assert_close(alone(dls, first.model, cbs=fge).get_preds()[0], with_snapshots)
    torch.testing.assert_close(other.add_cb(fge).get_preds()[0], without)


def test_unet_members_use_their_own_skip_connections():
    models = [DynamicUnet(nn.Sequential(ConvLayer(3, 4), ConvLayer(4, 8, stride=2)), 2, (8, 8)) for _ in range(2)]
    ensemble, x = DataParallelEnsembleModule.from_models(models).train(), torch.randn(2, 3, 8, 8)
    expected = torch.stack([model.train()(x) for model in models], dim=1)
    torch.testing.assert_close(ensemble(x), expected)
    torch.testing.assert_close(ensemble.member_model(1)(2 * x), models[1](2 * x))
