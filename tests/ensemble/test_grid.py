"""Grids, members of several shapes, and functions that return a Learner."""

import pytest
import torch
from fastai.basics import SGD, Callback, accuracy, load_learner, set_seed
from fastai.callback.training import GradientClip
from fastai.layers import LinBnDrop
from sklearn.model_selection import KFold
from torch import nn

from fastsparana.averaging.trajectory import EMACallback
from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.learner import ensemble_learner
from fastsparana.ensemble.shapes import parts_of
from tests.ensemble.support import alone, assert_same_weights, make_dls, mlp, quiet, together


def sized(width=8, depth=1):
    hidden = [each for _ in range(depth - 1) for each in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), *hidden, nn.Linear(width, 3))


class Shrink(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + 0.01 * sum(p.square().sum() for p in self.model.parameters())


@pytest.mark.parametrize("cbs", [list, lambda: [GradientClip(0.1), Shrink(), EMACallback(0.8)]], ids=["bare", "cbs"])
def test_each_setting_trains_as_alone(cbs):
    dls, grid = make_dls(), {"lr": [1e-2, 3e-2], "width": [4, 8], "depth": [1, 2], "wd": [0.3]}
    learn = together(dls, sized, None, grid=grid, cbs=cbs(), metrics=accuracy)
    starts = [learn.model.member_model(i) for i in range(8)]
    learn.fit_one_cycle(2)
    scores = learn.member_scores()
    assert len(scores[["lr", "width", "depth"]].drop_duplicates()) == 8
    for i, model in enumerate(starts):
        assert (model[0].out_features, len(model)) == (scores.width[i], 2 * scores.depth[i] + 1)
        solo = alone(dls, model, cbs=cbs(), wd=0.3)
        solo.fit_one_cycle(2, scores.lr[i].item())
        assert_same_weights(learn.model.member_model(i), model)
        assert scores.valid_loss[i] == pytest.approx(solo.validate()[0], abs=1e-5)


@pytest.mark.parametrize(
    ("first", "batches"),
    [
        (lambda p: LinBnDrop(6, 8, p=p, act=nn.ReLU(), lin_first=True), 1),
        (lambda p: nn.Sequential(nn.Dropout(p) if p else nn.Identity(), nn.Linear(6, 8)), 1),
        (lambda p: LinBnDrop(6, 8, p=p), 2),  # Here a dropout changes the name of the linear layer.
    ],
)
def test_members_that_leave_out_a_dropout_join_the_batch_of_those_that_have_it(first, batches):
    def model(p):
        return nn.Sequential(first(p), nn.Linear(8, 3))

    dls = make_dls()
    learn = together(dls, model, 2, grid={"p": [0, 0.3, 0.6]}, opt_func=SGD)
    assert len(parts_of(learn.model)) == batches
    solo = alone(dls, model(0), opt_func=SGD)
    solo.model.load_state_dict(learn.model.member_model(1).state_dict())
    for each in (learn, solo):
        each.fit(2, 0.1)
    assert "loop" not in learn.model.backend
    assert_same_weights(learn.model.member_model(1), solo.model)
    rates = [[each.p for each in member.modules() if type(each) is nn.Dropout] for member in learn.model.models()]
    assert list(map(sum, rates)) == [0, 0, 0.3, 0.3, 0.6, 0.6]


def test_settings_share_their_folds_and_get_a_mean_and_a_spread():
    learn = together(make_dls(), sized, None, grid={"lr": [1e-4, 3e-2], "width": [4, 8]}, data=KFold(3))
    learn.fit(4)
    table, scores = learn.grid_scores(), learn.oof_scores()
    assert learn.model.world_size == 12
    assert table.valid_loss.is_monotonic_increasing
    for row in table.itertuples():
        own = scores[(scores.lr == row.lr) & (scores.width == row.width)]
        assert own.index.tolist() == row.members
        assert (row.valid_loss, row.valid_loss_std) == pytest.approx((own.valid_loss.mean(), own.valid_loss.std()))
        by_row = learn.oof_preds(row.members, with_loss=True)[2]
        assert by_row.view(3, -1).mean(1).tolist() == pytest.approx(own.valid_loss.tolist(), abs=1e-5)


def test_members_of_several_shapes_predict_save_and_export():
    dls = make_dls(exportable=True)
    learn, fresh = (together(dls, sized, 2, grid={"width": [4, 8]}, data="shuffle") for _ in range(2))
    learn.fit(1)
    expected = torch.stack([learn.member(i).get_preds()[0] for i in range(4)]).mean(0)
    learn.save("shapes")
    learn.export("shapes.pkl")
    for each in (learn, fresh.load("shapes"), quiet(load_learner("shapes.pkl"))):
        torch.testing.assert_close(each.get_preds(dl=dls.valid)[0], expected)
    assert "Members [2, 3]" in learn.summary()


def test_a_function_that_returns_a_learner_keeps_what_that_learner_has():
    dls = make_dls()

    def learner(rate=0.1):
        learn = alone(dls, mlp(), opt_func=SGD, lr=rate, wd=0.1, metrics=accuracy, cbs=Shrink())
        learn.splitter = lambda model: [list(model[0].parameters()), list(model[2].parameters())]
        learn.freeze()
        return learn

    set_seed(1)
    learn = ensemble_learner(dls, learner, grid={"rate": [0.1, 0.3]})
    solos = [learner(0.1), learner(0.3)]
    for i, solo in enumerate(solos):
        solo.model.load_state_dict(learn.model.member_model(i).state_dict())
        solo.fit(2)
    learn.fit(2)
    for i, solo in enumerate(solos):
        assert_same_weights(learn.model.member_model(i), solo.model)
        assert learn.member_scores().accuracy[i] == pytest.approx(solo.validate()[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"widht": [4]}}, "Nothing takes the grid's 'widht'"),
        ({"grid": {"width": 4}}, "'width' must be a list"),
        ({"grid": {"lr": range(1, 1000), "wd": range(1000)}}, "limit is 100,000"),
        ({"grid": {"lr": [0.1]}, "lrs": [0.1]}, "not as lrs"),
        ({"grid": {"width": [4, 8]}, "cbs": AvgWeightsCallback()}, "one shape"),
    ],
)
def test_a_bad_grid_is_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        together(make_dls(), sized, None, **options)


def test_learners_that_differ_in_what_members_share_are_refused():
    dls = make_dls()
    with pytest.raises(ValueError, match="cbs is another"):
        ensemble_learner(dls, lambda clip: alone(dls, mlp(), cbs=GradientClip(clip)), grid={"clip": [0.1, 1.0]})


def test_copies_of_one_model_are_refused_only_if_they_would_stay_identical():
    model = mlp()
    with pytest.raises(ValueError, match="would stay identical"):
        together(make_dls(), lambda: model).fit(1)
    for options in ({"data": "shuffle"}, {"lrs": [0.01, 0.02, 0.03]}):
        learn = together(make_dls(), lambda: model, **options)
        learn.fit(1)
        assert not learn.model.members_equal()
