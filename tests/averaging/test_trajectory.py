"""SWA, EMA and FGE, on one model and on ensembles."""

import copy
from functools import partial

import pytest
import torch
from fastai.basics import Callback, CancelFitException, Datasets, accuracy, load_learner, params, set_seed
from fastai.callback.all import BnFreeze, GradientAccumulation, SaveModelCallback

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.snapshots import FGECallback
from tests.ensemble.support import MODELS, alone, assert_same_weights, make_dls, mlp, normed_mlp, together
from tests.ensemble.test_averaging import assert_statistics_fit

KINDS = {"single": lambda dls, modelfn, **options: alone(dls, modelfn(), **options), "ensemble": together}


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


class Trail(Callback):
    whole_ensemble = True

    def before_fit(self):
        self.steps, self.epochs, self.validated, self.copies = [weights(self.model)], [], [], []

    def after_step(self):
        self.steps.append(weights(self.model))
        self.copies.append(copy.deepcopy(self.model))

    def after_train(self):
        self.epochs.append(weights(self.model))

    def before_validate(self):
        self.validated.append(weights(self.model))


def trained(kind, *cbs, epochs=4, name="tabular"):
    set_seed(0)
    modelfn, inputs = MODELS[name]
    learn = KINDS[kind](make_dls(inputs, shuffle=True), modelfn, cbs=[*cbs, Trail()])
    learn.fit(epochs, 0.01)
    return learn


@pytest.mark.parametrize("kind", KINDS)
def test_swa_is_the_mean_of_the_last_epochs_and_does_not_disturb_training(kind):
    plain, learn = trained(kind), trained(kind, SWACallback(0.25))
    epochs = torch.stack(plain.trail.epochs)
    torch.testing.assert_close(torch.stack(learn.trail.epochs), epochs, atol=0, rtol=0)
    expected = [epochs[0], *(epochs[1 : last + 1].mean(0) for last in (1, 2, 3))]
    torch.testing.assert_close(learn.trail.validated, expected)
    learn.get_preds()
    learn.lr_find(num_it=10, show_plot=False, suggest_funcs=None)
    torch.testing.assert_close(weights(learn.model), expected[-1])


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_ema_follows_real_optimizer_steps(kind, warmup):
    learn = trained(kind, EMACallback(0.5, warmup=warmup), GradientAccumulation(32))
    average, *steps = learn.trail.steps
    assert len(steps) == 6
    for t, step in enumerate(steps, start=1):
        average = step.lerp(average, min(0.5, (1 + t) / (10 + t)) if warmup else 0.5)
    torch.testing.assert_close(weights(learn.model), average)


@pytest.mark.parametrize("callback", [partial(SWACallback, 0), partial(EMACallback, 0.9)])
@pytest.mark.parametrize("kind", KINDS)
def test_batchnorm_statistics_are_recomputed_for_several_inputs(kind, callback):
    modelfn, inputs = MODELS["tabular"]
    learn = KINDS[kind](make_dls(inputs), modelfn, cbs=callback())
    learn.fit(2, 0.05)
    assert_statistics_fit(learn.model if kind == "single" else learn.model.member_model(1), learn.dls)


def test_frozen_batchnorm_statistics_are_left_alone():
    splitter = lambda model: [params(model[:2]), params(model[2:])]  # noqa: E731
    learn = alone(make_dls(), normed_mlp(), splitter=splitter, train_bn=False, cbs=[BnFreeze(), SWACallback(0)])
    learn.freeze()
    learn.fit(2)
    assert not learn.model[1].running_mean.any()


def test_the_swa_rate_holds_falls_and_stays():
    learn = alone(make_dls(size=80), mlp(), splitter=lambda model: [params(model[0]), params(model[2])])
    learn.fit(4, [0.01, 0.1], cbs=SWACallback(2, lr=0.02))
    assert [learn.recorder.lrs[step] for step in (0, 10, 14, 18, 39)] == pytest.approx([0.1, 0.1, 0.06, 0.02, 0.02])
    assert learn.opt.hypers[0]["lr"] == pytest.approx(0.002)


def test_the_best_checkpoint_is_an_average_and_stays_loaded():
    learn = trained("single", EMACallback(0.7), SaveModelCallback(comp=lambda new, best: best == -float("inf")))
    torch.testing.assert_close(weights(learn.model), learn.trail.validated[0])
    learn.fit(1, lr=0.0)
    torch.testing.assert_close(learn.trail.epochs[0], learn.trail.steps[0])


def test_a_cancelled_fit_ends_on_the_average():
    class Stop(Callback):
        def before_batch(self):
            if self.epoch == 2:
                raise CancelFitException

    learn = trained("single", SWACallback(0), Stop())
    torch.testing.assert_close(weights(learn.model), torch.stack(learn.trail.epochs).mean(0))


@pytest.mark.parametrize("kind", KINDS)
def test_fge_averages_the_probabilities_of_its_low_points(kind):
    learn = trained(kind, FGECallback(0.03, 0.003, cycle=1, start=1), epochs=3, name="conv1d")
    assert learn.recorder.lrs[5:12] == pytest.approx([0.01, 0.021, 0.012, 0.003, 0.012, 0.021, 0.03])
    x, y = learn.dls.valid_ds.tensors
    each = torch.stack([learn.trail.copies[step].eval()(x).softmax(-1) for step in (8, 14)]).mean(0)
    expected = each if kind == "single" else each.mean(1)
    torch.testing.assert_close(learn.get_preds()[0], expected)
    learn.metrics = accuracy
    assert learn.validate()[1] == pytest.approx(accuracy(expected, y).item())


@pytest.mark.filterwarnings("ignore:load_learner")
def test_fge_snapshots_go_from_a_checkpoint_into_an_export():
    x, y = make_dls().train_ds.tensors
    dls = Datasets(range(48), [lambda i: x[i], lambda i: y[i]], splits=[list(range(40)), list(range(40, 48))])
    first, second = (alone(dls.dataloaders(bs=8, num_workers=0), mlp(), cbs=FGECallback(cycle=1)) for _ in range(2))
    first.fit(2, 0.1)
    first.save("fge")
    second.load("fge").export()
    torch.testing.assert_close(load_learner("export.pkl").get_preds(dl=first.dls.valid)[0], first.get_preds()[0])


RESUMED = {
    "swa": ("single", lambda: [SWACallback(0.25, lr=0.003)], {}),
    "ema": ("single", lambda: [EMACallback(0.9, warmup=True)], {}),
    "fge": ("single", lambda: [FGECallback(cycle=1)], {}),
    "diloco": ("ensemble", lambda: [AvgWeightsCallback(4, rule="diloco"), EMACallback(0.9)], {"data": "bootstrap"}),
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_fit_matches_the_uninterrupted_one(name):
    kind, cbs, options = RESUMED[name]
    dls = make_dls()
    whole, resumed = (KINDS[kind](dls, normed_mlp, cbs=cbs(), **options) for _ in range(2))
    whole.fit(4, 0.01, cbs=SaveModelCallback(every_epoch=True, with_opt=True))
    resumed.load("model_1", weights_only=True).fit(4, 0.01, start_epoch=2)
    assert_same_weights(resumed.model, whole.model, 0)
    torch.testing.assert_close(resumed.get_preds()[0], whole.get_preds()[0], atol=0, rtol=0)


def test_loading_other_weights_does_not_bring_back_the_last_fits():
    learn = alone(make_dls(), mlp(), cbs=[SWACallback(0), Trail()])
    learn.save("start", with_opt=False)
    learn.fit(2, 0.1)
    learn.load("start", with_opt=False).fit(2, 0.0, start_epoch=1)
    torch.testing.assert_close(weights(learn.model), learn.trail.steps[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(SWACallback, 1.5), "start must"),
        (partial(SWACallback, 5), "has only 2"),
        (lambda: [SWACallback(), EMACallback()], "one average"),
        (partial(SWACallback, lr=0), "lr must"),
        (partial(EMACallback, 1), "decay must"),
        (partial(FGECallback, 0.01, 0.1), "lr_low"),
        (partial(FGECallback, cycle=6), "first snapshot"),
    ],
)
def test_bad_settings_are_refused_before_training(build, message):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        alone(make_dls(), model, cbs=build()).fit(2)
    assert_same_weights(model, before, 0)
