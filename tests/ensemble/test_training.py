"""Each member's weights against the same model trained alone."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai import losses, optimizer
from fastai.basics import Callback, params
from fastai.callback.all import (
    CutMix,
    GradientAccumulation,
    GradientClip,
    MixUp,
    TerminateOnNaNCallback,
)
from fastai.optimizer import SGD, Adam, Lamb, Larc, Optimizer, OptimWrapper
from fastai.text.learner import clean_raw_keys
from fastai.text.models import AWD_LSTM, awd_lstm_clas_config, get_text_classifier
from torch import nn

from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.training.loss import DPEMLoss
from tests.ensemble.support import (
    MODELS,
    alone,
    assert_same_weights,
    assert_trains_as_alone,
    make_dls,
    mlp,
    normed_mlp,
    together,
)


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    modelfn, inputs = MODELS[name]
    learn = assert_trains_as_alone(make_dls(inputs), modelfn, lambda learn: learn.fit_one_cycle(5, 3e-3), n=2)
    assert not learn.model.backend.startswith("loop")


def test_large_weights_accumulate_their_gradients_in_the_loop():
    def wide():
        return nn.Sequential(nn.Linear(6, 320), shared := nn.Linear(320, 320), nn.Tanh(), shared, nn.Linear(320, 3))

    cbs = lambda: [GradientAccumulation(16), GradientClip(0.5)]  # noqa: E731
    learn = assert_trains_as_alone(make_dls(bs=4), wide, lambda learn: learn.fit(2, 0.1), cbs, n=2, opt_func=SGD)
    output = learn.model.train()(torch.randn(4, 6))  # too few rows for the CPU's kernel
    assert learn.model.backend.startswith("loop: weights this large")
    assert torch.autograd.grad(output.sum(), learn.model.stacked[1].weight)[0].any()


def normalized_step(p, lr, visits=0, **_):
    p.data.sub_(lr * p.grad / (1e-3 + p.grad.norm()) / (1 + visits))
    return {"visits": visits + p.grad.abs().max().item()}


OPTIMIZERS = {
    "sgd": SGD,
    "momentum_l2": partial(SGD, mom=0.9, wd=0.1, decouple_wd=False),
    "adam": Adam,
    "lamb": partial(Lamb, wd=0.1),
    "larc": partial(Larc, wd=0.1),
    "lars": partial(Larc, clip=False, mom=0),
    "rmsprop": optimizer.RMSProp,
    "qhadam": optimizer.QHAdam,
    "ranger": optimizer.ranger,
    "own_rule": lambda parameters, lr: Optimizer(parameters, [optimizer.weight_decay, normalized_step], lr=lr),
    "torch_adamw": partial(OptimWrapper, opt=torch.optim.AdamW),
    "torch_adafactor": partial(OptimWrapper, opt=torch.optim.Adafactor),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    assert_trains_as_alone(make_dls(), mlp, opt_func=OPTIMIZERS[name], n=2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rate_and_weight_decay_for_each_member(name):
    dls, lrs, wds = make_dls(), [1e-3, 4e-3], [0.3, 0.0]
    learn = together(dls, n=None, lrs=lrs, wds=wds, opt_func=OPTIMIZERS[name])
    models = learn.model.models()
    learn.fit_flat_cos(3, pct_start=0.3)
    for i, model in enumerate(models):
        alone(dls, model, lr=lrs[i], wd=wds[i], opt_func=OPTIMIZERS[name]).fit_flat_cos(3, pct_start=0.3)
        assert_same_weights(learn.model.member_model(i), model)
    assert (learn.member(0).lr, learn.member(0).wd) == (1e-3, 0.3)


CALLBACKS = {
    "clip": lambda: [GradientClip(0.3)],
    "clip_max_norm": lambda: [GradientClip(0.05, float("inf"))],
    "accumulation": lambda: [GradientAccumulation(20), GradientClip(0.3)],
    "mixup": lambda: [MixUp()],
}


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_callbacks(name, backend):
    train = lambda learn: learn.fit(5, 0.1)  # noqa: E731
    assert_trains_as_alone(make_dls(), mlp, train, CALLBACKS[name], opt_func=SGD, backend=backend, n=2)


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_mixing_a_batch_for_each_member(mixer):
    modelfn, inputs = MODELS["conv2d"]
    dls = make_dls(inputs)
    shared, own = together(dls, modelfn, 2, cbs=mixer), together(dls, modelfn, 2, data=[dls] * 2, cbs=mixer)
    own.model.load_state_dict(shared.model.state_dict())

    class SeedEachBatch(Callback):
        order = -1

        def before_batch(self):
            torch.manual_seed(self.train_iter)

    for learn in (shared, own):
        learn.fit(1, 0.1, cbs=SeedEachBatch())
    assert_same_weights(own.model.stacked, shared.model.stacked, 1e-4)


def test_a_splitter_and_freeze_written_for_one_model():
    splitter = lambda model: [params(model[:2]), params(model[2:])]  # noqa: E731
    learn = assert_trains_as_alone(make_dls(), normed_mlp, lambda learn: learn.fine_tune(2), splitter=splitter, wd=0.1)
    learn.freeze()
    assert [p.requires_grad for p in learn.member(0).model.parameters()] == [False, True, True, True, True]


def unbatchable_loss(prediction, target):
    return F.cross_entropy(prediction, target) * (1 + (prediction.sum().item() > 0))


CLASSES, NUMBERS = torch.randint(3, (8,)), torch.rand(8, 3)
LOSSES = [
    (losses.CrossEntropyLossFlat(), CLASSES),
    (losses.CrossEntropyLossFlat(), CLASSES[:, None].int()),
    (losses.CrossEntropyLossFlat(ignore_index=1, label_smoothing=0.1), CLASSES),
    (losses.CrossEntropyLossFlat(weight=torch.rand(3)), CLASSES),
    (losses.CrossEntropyLossFlat(reduction="sum"), CLASSES),
    (losses.LabelSmoothingCrossEntropy(), CLASSES),
    (losses.FocalLossFlat(), CLASSES),
    (F.cross_entropy, CLASSES),
    (F.cross_entropy, NUMBERS),
    (unbatchable_loss, CLASSES),
    (losses.MSELossFlat(), NUMBERS.flatten()),
    (losses.L1LossFlat(), NUMBERS),
    (losses.BCEWithLogitsLossFlat(), NUMBERS > 0.5),
    (losses.BCEWithLogitsLossFlat(pos_weight=torch.rand(3)), NUMBERS),
    (nn.HuberLoss(), NUMBERS),
    (F.mse_loss, NUMBERS),
]


@pytest.mark.parametrize("own_targets", [False, True])
@pytest.mark.parametrize(("lossfn", "target"), LOSSES)
def test_the_loss_reports_the_mean_and_backpropagates_the_sum(lossfn, target, own_targets):
    prediction = torch.randn(8, 4, 3, requires_grad=True)
    targets = tuple(target.roll(i * own_targets, 0) for i in range(4))
    each = torch.stack([lossfn(prediction[:, i], targets[i]).as_subclass(torch.Tensor) for i in range(4)])
    loss = DPEMLoss(lossfn)(prediction, targets if own_targets else target)
    torch.testing.assert_close(loss, each.mean())
    torch.testing.assert_close(torch.autograd.grad(loss, prediction), torch.autograd.grad(each.sum(), prediction))


@pytest.mark.parametrize("name", MODELS)
def test_gradients_under_autocast(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Some processors lack its bfloat16 LSTM.
    modelfn, inputs = MODELS[name]
    model, xs, y = DataParallelEnsembleModule(2, modelfn), inputs(32), torch.randint(3, (32,))
    member = model.member_model(1)
    with torch.autocast("cpu"):
        total = DPEMLoss(F.cross_entropy)(model(*xs), y) + F.cross_entropy(member(*xs), y)
    total.backward()
    actual = torch.cat([stack.grad[1].flatten() for stack in model.parameters()])
    expected = torch.cat([p.grad.flatten() for p in member.parameters()])
    assert (actual - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize(("name", "opt_func"), [("mlp", Lamb), ("conv2d", Larc), ("tabular", Adam), ("lstm", SGD)])
def test_a_diverged_member_is_reported_and_leaves_the_others_untouched(name, opt_func):
    modelfn, inputs = MODELS[name]
    dls = make_dls(inputs)
    cbs = lambda: [GradientClip(0.5), TerminateOnNaNCallback()]  # noqa: E731
    learn = together(dls, modelfn, cbs=cbs(), opt_func=opt_func)
    models = learn.model.models()
    next(learn.model.parameters()).data[1] = torch.nan
    with pytest.warns(UserWarning, match="Diverged.*member 1") as caught:
        learn.fit(2)
    assert len(caught) == 1 and learn.model.diverged == [1]
    survivors = [alone(dls, models[i], cbs=cbs(), opt_func=opt_func) for i in (0, 2)]
    for i, solo in zip((0, 2), survivors, strict=True):
        solo.fit(2)
        assert_same_weights(learn.model.member_model(i), solo.model)
    torch.testing.assert_close(learn.get_preds()[0], sum(solo.get_preds()[0] for solo in survivors) / 2)
    assert learn.validate()[0] == pytest.approx(sum(solo.validate()[0] for solo in survivors) / 2, abs=1e-5)


def test_fastais_text_classifier():
    def modelfn():  # At a weight dropout of exactly 0, fastai's WeightDropout fails on its own.
        config = awd_lstm_clas_config | {"emb_sz": 4, "n_hid": 4, "n_layers": 2}
        return get_text_classifier(AWD_LSTM, 20, 3, config=config, drop_mult=1e-9, lin_ftrs=[4], ps=[0])

    dls = make_dls(lambda size: [torch.randint(2, 20, (size, 6))])
    options = {"loss_func": lambda output, y: F.cross_entropy(output[0], y), "opt_func": SGD}
    learn = together(dls, modelfn, 2, **options)
    solo = alone(dls, learn.model.member_model(1), **options)
    for each in (learn, solo):
        each.fit(2, 0.05)
    assert_same_weights(learn.model.member_model(1), solo.model)
    checkpoint = clean_raw_keys(deepcopy(learn.model.state_dict()))  # as a text Learner loads it
    learn.fit(1, 0.05)
    learn.model.load_state_dict(checkpoint)
    torch.testing.assert_close(
        dict(learn.model.member_model(1).named_parameters()), dict(solo.model.named_parameters())
    )
