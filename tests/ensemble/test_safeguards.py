"""Requests whose plain result would mislead: leaking folds, the mean loss of a sweep, soups of strangers."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, CategoryBlock, DataLoaders, accuracy, set_seed
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.tabular.all import Normalize, TabularDataLoaders, tabular_learner
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fastsparana.ensemble.averaging import AvgWeightsCallback
from tests.ensemble.support import alone, assert_same_weights, make_dls, together


def loaders(train, valid):
    return DataLoaders.from_dsets(train, valid, bs=10, num_workers=0)


def folds_of(kind):
    set_seed(0)
    x, y, fold = torch.randn(60, 6), torch.randint(3, (60,)), np.arange(60) % 3
    splits = [(np.flatnonzero(fold != i).tolist(), np.flatnonzero(fold == i).tolist()) for i in range(3)]
    if kind == "tables":
        table = pd.DataFrame(x.numpy(), columns=list("abcdef")).assign(label=y.numpy())
        options = {"procs": [Normalize], "cont_names": list("abcdef"), "y_names": "label", "y_block": CategoryBlock()}
        return [TabularDataLoaders.from_df(table, valid_idx=valid, bs=10, **options) for _, valid in splits]
    part = partial(Subset, TensorDataset(x, y)) if kind == "subsets" else lambda rows: TensorDataset(x[rows], y[rows])
    return [loaders(*map(part, split)) for split in splits]


@pytest.mark.parametrize("kind", ["subsets", "tensors", "tables"])
def test_members_with_their_own_folds_are_scored_on_their_own_held_out_items(kind):
    folds = folds_of(kind)
    options = {"modelfn": lambda: tabular_learner(folds[0], layers=[8]).model} if kind == "tables" else {}
    learn = together(folds[0], data=folds, metrics=accuracy, **options)
    learn.fit(2, 0.02)
    expected = [alone(fold, model).validate()[0] for fold, model in zip(folds, learn.model.models(), strict=True)]
    assert learn.final_record[1] == pytest.approx(np.mean(expected), abs=1e-5)
    assert learn.member_scores().valid_loss.tolist() == pytest.approx(expected, abs=1e-5)
    assert learn.member(2).validate()[0] == pytest.approx(expected[2], abs=1e-5)
    with pytest.raises(ValueError, match=r"Members \[1, 2\] train on items of dls.valid"):
        together(folds[0], data=[each.train for each in folds], **options)


def test_row_numbers_as_sources():
    dls, rows = make_dls(), [range(24), np.arange(24, 48), torch.arange(8, 32)]
    learn = together(dls, data=rows, opt_func=SGD)
    own = DataLoaders(dls.train.new(Subset(dls.train_ds, rows[1])), dls.valid)
    solo = alone(own, learn.model.member_model(1), opt_func=SGD)
    for each in (learn, solo):
        each.fit(2, 0.1)
    assert_same_weights(learn.model.member_model(1), solo.model)
    assert learn.member(1).dls.train.n == 24
    with pytest.raises(ValueError, match="from 0 to 47"):
        together(dls, n=2, data=[[0], [48]])


def test_the_trackers_of_a_sweep_follow_the_best_member(tmp_path):
    set_seed(0)
    learn = together(make_dls(), n=2, lrs=[0.1, 20.0], opt_func=SGD, path=tmp_path)
    saver = SaveModelCallback()
    learn.fit(6, cbs=saver)
    best = learn.member_history().valid_loss.min()
    assert saver.best == pytest.approx(best) == learn.member_scores().valid_loss.min()
    assert min(record[1] for record in learn.recorder.values) > best


def test_a_tracker_needs_validation_items():
    dls = make_dls()
    learn = together(loaders(dls.train_ds, Subset(dls.valid_ds, [])), data="shuffle")
    with pytest.raises(ValueError, match="EarlyStoppingCallback watches valid_loss"):
        learn.fit(1, cbs=EarlyStoppingCallback())


@pytest.mark.filterwarnings("ignore:Averaging members")
def test_an_average_that_is_worse_than_every_member_is_refused():
    set_seed(0)
    learn = together(make_dls(size=128), lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), n=6)
    learn.fit(5, 0.03)
    before = learn.model.member_model(0)
    for average in (learn.averaged, partial(learn.fit, 1, cbs=AvgWeightsCallback())):
        with pytest.raises(ValueError, match=r"same weights.*worst member"):
            average()
    assert_same_weights(learn.model.member_model(0), before, 0)


def test_losses_of_items_after_the_loss_is_replaced_by_a_function():
    learn = together(make_dls())
    learn.loss_func, (x, y) = F.cross_entropy, learn.dls.valid_ds.tensors
    expected = torch.stack([F.cross_entropy(each(x), y, reduction="none") for each in learn.model.models()]).mean(0)
    torch.testing.assert_close(learn.get_preds(with_loss=True)[2], expected)
