"""Greedy selection and calibration, against plain loops over the members' predictions."""

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, load_learner
from sklearn.model_selection import KFold

from fastsparana.ensemble import racing
from fastsparana.ensemble.racing import SelectMembersCallback
from tests.ensemble.support import make_dls, quiet, together

RATES = [1e-4, 0.03, 0.1, 0.3, 0.6]


def nll(probabilities, targets):
    return F.nll_loss(probabilities.log(), targets).item()


def greedy(of_members, targets, picks):
    chosen, means = [], []
    for _ in range(picks):
        chosen.append(min(range(len(RATES)), key=lambda i: nll(of_members[:, [*chosen, i]].mean(1), targets)))
        means.append(of_members[:, chosen].mean(1))
    best = min(range(picks), key=lambda size: nll(means[size], targets))
    return sorted(set(chosen[: best + 1])), means[best]


def test_the_greedy_ensemble_is_that_of_a_plain_search():
    learn = together(make_dls(), n=None, lrs=RATES)
    learn.fit(4)
    members, expected = greedy(*learn.member_preds(), picks=6)
    chosen = quiet(learn.greedy_ensemble(picks=6))
    assert 1 < len(members) < len(RATES)
    assert chosen.members == members
    assert chosen.member_scores().lr.tolist() == [RATES[i] for i in members]
    torch.testing.assert_close(chosen.get_preds()[0], expected)


def test_calibration_finds_the_most_likely_temperature_and_lasts_until_the_next_fit():
    dls = make_dls(exportable=True)
    learn = together(dls, lr=1e-2)
    learn.fit(3)
    before, targets = learn.get_preds()
    temperature = learn.calibrate()
    trials = torch.logspace(-1.3, 1.3, 400)
    best = min(trials, key=lambda t: F.cross_entropy(before.log() / t, targets))
    assert temperature == pytest.approx(best.item(), rel=0.02)
    learn.export("calibrated.pkl")
    for each in (learn, quiet(load_learner("calibrated.pkl"))):
        torch.testing.assert_close(each.get_preds(dl=dls.valid)[0], (before.log() / temperature).softmax(1))
    learn.fit(1, 0)
    torch.testing.assert_close(learn.get_preds()[0], before)


class BestEpochs(Callback):
    whole_ensemble, order = True, 55

    def before_fit(self):
        self.best = {}

    def after_epoch(self):
        x, y = self.dls.valid.dataset.tensors
        for i in range(self.model.world_size):
            probabilities = self.model.member_model(i)(x).softmax(1).detach()
            if i not in self.best or nll(probabilities, y) < nll(self.best[i], y):
                self.best[i] = probabilities


def test_the_callback_ends_with_the_best_selection_of_each_members_best_epoch():
    dls, oracle = make_dls(size=24, exportable=True), BestEpochs()
    learn = together(dls, n=None, lrs=RATES, cbs=SelectMembersCallback(patience=3, picks=6))
    learn.fit(200, cbs=oracle)
    epochs = learn.member_history().groupby("member").size()
    assert epochs.min() < epochs.max() < 200
    members, expected = greedy(torch.stack(list(oracle.best.values()), 1), dls.valid.dataset.tensors[1], picks=6)
    learn.export("selected.pkl")
    loaded = quiet(load_learner("selected.pkl"))
    assert loaded.model.world_size == len(members) < len(RATES)
    for each in (learn, loaded):
        torch.testing.assert_close(each.get_preds(dl=dls.valid)[0], expected)


def test_a_time_budget_ends_the_fit_inside_an_epoch(monkeypatch):
    learn = together(make_dls(), cbs=SelectMembersCallback(seconds=8))
    monkeypatch.setattr(racing, "monotonic", lambda: getattr(learn, "train_iter", 0))
    learn.fit(50)
    assert learn.train_iter == 8
    assert len(learn.recorder.values) == 2
    assert sum(learn.model.votes) > 0


def test_the_folds_of_a_setting_are_selected_together():
    dls = make_dls()
    dls.loaders[1] = dls.valid.new(dls.valid.dataset.__class__(*(t[:0] for t in dls.valid.dataset.tensors)))
    learn = together(dls, n=None, grid={"lr": [1e-6, 0.05]}, data=KFold(3), cbs=SelectMembersCallback(patience=2))
    learn.fit(8)
    idle, trained = learn.model.votes[::3]
    assert learn.model.votes == (idle,) * 3 + (trained,) * 3
    assert idle < trained
