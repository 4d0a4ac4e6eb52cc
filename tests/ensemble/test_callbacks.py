"""A callback that is written for one model acts on each member as if it were alone."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import (
    SGD,
    Callback,
    CancelBatchException,
    CancelFitException,
    CancelStepException,
    CrossEntropyLossFlat,
    LossMetrics,
    OptimWrapper,
    accuracy,
    before_batch_cb,
    load_learner,
    set_seed,
)
from fastai.callback.all import ActivationStats, ChannelsLast, GradientAccumulation, MixHandler, MixUp
from torch import nn

from fastsparana.pruning.callback import PruneCallback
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

MOMENTUM = partial(SGD, mom=0.9)


class LogitPenalty(Callback):
    strength = 0.5

    def after_loss(self):
        self.learn.loss_grad += self.strength * self.pred.pow(2).mean()
        self.learn.loss = self.loss_grad.clone()


class LogOfLoss(Callback):
    order = GradientAccumulation.order + 1

    def after_loss(self):
        self.learn.loss_grad = (1 + self.loss_grad).log()


class StaysNearStart(Callback):
    def before_fit(self):
        self.start = {p: p.detach().clone() for p in self.model.parameters()}

    def after_loss(self):
        self.learn.loss_grad = self.loss + sum((p - start).pow(2).sum() for p, start in self.start.items())


class Clips(Callback):
    def before_step(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class CentresGradients(Callback):
    def before_step(self):
        for group in self.opt.param_groups:
            for p in group["params"]:
                p.grad = p.grad - p.grad.mean()


class NormalizesWeights(Callback):
    def after_step(self):
        self.model[0].weight.data = F.normalize(self.model[0].weight.data, dim=1)


class DropsGradients(Callback):
    def after_backward(self):
        if self.epoch == 1:
            self.model[0].weight.grad = None


class Freezes(Callback):
    def before_epoch(self):
        self.model[0].requires_grad_(self.epoch != 1)


class HidesFirstFeature(Callback):
    order = 20

    def before_batch(self):
        self.x[:, 0] = 0


class Adversarial(Callback):
    run_valid = False

    def before_batch(self):
        x = self.x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(self.loss_func(self.model(x), self.y), x)
        self.learn.xb = (self.x + 0.5 * gradient,)


class CentresLogits(Callback):
    def after_pred(self):
        self.learn.pred = self.pred - self.pred.mean(0)


class CountsAndHalvesTheRate(Callback):
    def before_fit(self):
        self.seen = []

    def after_epoch(self):
        self.seen.append(self.epoch)
        self.opt.set_hyper("lr", self.opt.hypers[-1]["lr"] / 2)
        with torch.no_grad():
            self.model[-1].bias.mul_(1 / (1 + len(self.seen)))


class RestoresFirstEpoch(Callback):
    def after_epoch(self):
        if self.epoch == 0:
            self.kept = deepcopy(self.model.state_dict())

    def after_fit(self):
        self.model.load_state_dict(self.kept)


class HiddenPenalty(Callback):
    def before_fit(self):
        self.handle = self.model[0].register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.hidden = output

    def after_loss(self):
        self.learn.loss_grad += self.hidden.pow(2).mean()

    def after_fit(self):
        self.handle.remove()


class SkipsHardBatches(Callback):
    def before_step(self):
        if self.loss > 1.1:
            raise CancelStepException


class SwitchesLoss(Callback):
    def before_epoch(self):
        self.learn.loss_func = CrossEntropyLossFlat(
            label_smoothing=self.epoch * self.model[0].bias.abs().max().item() / 2
        )


class MixesNeighbours(MixHandler):
    def before_batch(self):
        self.lam, self.yb1 = self.x[:, 0].sigmoid(), (self.y.roll(1),)
        self.learn.xb = (torch.lerp(self.x.roll(1, 0), self.x, self.lam[:, None]),)


CALLBACKS = {
    kind.__name__: lambda kind=kind: [kind()]
    for kind in (
        *(LogitPenalty, StaysNearStart, Clips, CentresGradients, NormalizesWeights, DropsGradients, Freezes),
        *(HidesFirstFeature, Adversarial, CentresLogits, CountsAndHalvesTheRate, RestoresFirstEpoch, HiddenPenalty),
        *(SkipsHardBatches, SwitchesLoss, MixesNeighbours),
    )
} | {
    "function": lambda: [before_batch_cb(lambda _, xb, yb: ((xb[0].flip(1),), yb))],
    "tensor_hook": lambda: [
        Callback(after_pred=lambda cb: cb.training and cb.pred.register_hook(lambda g: g / g.norm()))
    ],
    "chain": lambda: [LogitPenalty(), GradientAccumulation(16), LogOfLoss(), Clips()],
}


@pytest.mark.parametrize("own_batches", [False, True], ids=["shared", "sources"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_members_train_and_score_as_alone(name, own_batches):
    set_seed(0)
    dls, options = make_dls(), {"opt_func": MOMENTUM, "metrics": accuracy}
    own = [make_dls() for _ in range(3)] if own_batches else [dls] * 3
    data = [each.train for each in own] if own_batches else "shared"
    learn = together(dls, mlp, data=data, cbs=CALLBACKS[name](), **options)
    solos = [
        alone(each, m, cbs=CALLBACKS[name](), **options) for each, m in zip(own, learn.model.models(), strict=True)
    ]
    learn.fit(3, 0.05)
    history = learn.member_history().query("epoch == 2")
    for i, solo in enumerate(solos):
        solo.dls.valid = dls.valid
        solo.fit(3, 0.05)
        assert_same_weights(learn.model.member_model(i), solo.model)
        assert history[["valid_loss", "accuracy"]].iloc[i].tolist() == pytest.approx(solo.final_record[1:], abs=1e-5)


def test_beside_pruning():
    assert_trains_as_alone(
        make_dls(), mlp, cbs=lambda: [PruneCallback(0.5), Clips(), StaysNearStart()], opt_func=MOMENTUM
    )


def test_a_loss_that_mixup_has_weighted():
    assert_trains_as_alone(make_dls(), mlp, cbs=lambda: [MixUp(), LogOfLoss()], opt_func=MOMENTUM)


def test_parameters_from_a_torch_optimizer():
    opt_func = partial(OptimWrapper, opt=torch.optim.SGD, momentum=0.9)
    assert_trains_as_alone(make_dls(), normed_mlp, cbs=lambda: [CentresGradients()], opt_func=opt_func)


def test_channels_last():
    modelfn, inputs = MODELS["conv2d"]
    learn = assert_trains_as_alone(make_dls(inputs), modelfn, cbs=lambda: [ChannelsLast()], opt_func=MOMENTUM)
    assert learn.validate()[0] == pytest.approx(learn.member_history().valid_loss[-3:].mean())


def test_state_lasts_from_fit_to_fit_and_settings_reach_every_copy():
    def train(learn):
        learn.fit(1, 0.05)
        learn.logit_penalty.strength = 3.0
        learn.fit(1, 0.05)

    assert_trains_as_alone(make_dls(), mlp, train, lambda: [LogitPenalty()], opt_func=MOMENTUM)


class SumsLosses(Callback):
    total = 0.0

    def after_pred(self):
        self.total += self.pred.sum().item()


def test_a_member_takes_its_own_copy_along_and_side_passes_leave_it_alone(tmp_path):
    learn = together(make_dls(exportable=True), cbs=SumsLosses(), opt_func=SGD, path=tmp_path)
    solo = alone(learn.dls, learn.model.member_model(2), cbs=SumsLosses(), opt_func=SGD)
    for each in (learn, solo):
        each.fit(1)
    learn.member_scores()
    learn.export()
    for each in (learn, load_learner(tmp_path / "export.pkl")):
        assert each.member(2).sums_losses.total == pytest.approx(solo.sums_losses.total, abs=1e-3)
    learn.validate()
    learn.member(2).export("member.pkl")
    assert b"fastsparana" not in (tmp_path / "member.pkl").read_bytes()


def test_activation_statistics_are_a_members_own():
    learn = together(make_dls(), cbs=ActivationStats(), opt_func=SGD)
    solo = alone(learn.dls, learn.model.member_model(1), cbs=ActivationStats(), opt_func=SGD)
    for each in (learn, solo):
        each.fit(1)
    torch.testing.assert_close(learn.member(1).activation_stats.layer_stats(0), solo.activation_stats.layer_stats(0))


def test_a_callback_that_reads_nothing_of_a_member_runs_once():
    lines = []
    learn = together(make_dls(), cbs=Callback(after_epoch=lambda cb: lines.append(cb.recorder.log[0])))
    learn.fit(2)
    assert lines == [0, 1] and not learn.model.backend.startswith("loop")


def test_a_setting_of_the_layers_that_all_members_get_keeps_them_batched():
    def slope(cb):
        cb.model[1].negative_slope = 0.1 * (1 + cb.epoch)

    def modelfn():
        return nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(), nn.Linear(8, 3))

    learn = assert_trains_as_alone(make_dls(), modelfn, cbs=lambda: [Callback(before_epoch=slope)], opt_func=MOMENTUM)
    assert not learn.model.backend.startswith("loop")


def test_a_method_of_the_learner_acts_on_the_whole_ensemble(tmp_path):
    def save(cb):
        if cb.model[0].weight.ndim == 2:
            cb.learn.save("whole")

    learn = together(make_dls(), cbs=Callback(after_epoch=save), path=tmp_path)
    learn.fit(1)
    assert_same_weights(together(make_dls(), path=tmp_path).load("whole").model.stacked, learn.model.stacked)


class AveragesMembers(Callback):
    calls = 0

    def before_step(self):
        self.calls += 1
        for twins in zip(*(each.parameters() for each in self.model.models()), strict=True):
            mean, gradient = (torch.stack(each).mean(0) for each in (twins, [p.grad for p in twins]))
            for p in twins:
                p.data.copy_(mean.detach())
                p.grad = gradient.clone()


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_callback_for_the_whole_ensemble_gets_live_members(is_marked):
    averages = AveragesMembers()
    averages.whole_ensemble = is_marked
    learn = together(make_dls(), cbs=averages, opt_func=SGD)
    learn.fit(1, 0.1)
    assert learn.model.members_equal() and averages.calls == 6


def test_models_are_live_until_the_next_fit(tmp_path):
    learn = together(make_dls(), partial(nn.Linear, 6, 500))
    members = learn.model.models()
    members[1].weight.data.zero_()
    assert learn.model.stacked.weight.flatten(1).any(1).tolist() == [True, False, True]
    torch.save(members[1].state_dict(), tmp_path / "member.pth")
    assert (tmp_path / "member.pth").stat().st_size < 2 * members[1].weight.nbytes
    learn.fit(1)
    assert learn.model.stacked.weight[1].any() and not members[1].weight.any()


def _cancel(cb):
    if cb.pred[0, 0] > 0:
        raise CancelBatchException


REFUSED = {
    "raises CancelBatchException for members": {"after_pred": _cancel},
    "changes a rate": {"after_loss": lambda cb: cb.opt.set_hyper("lr", cb.loss.item())},
    "hook on a weight": {"before_fit": lambda cb: cb.model[0].weight.register_hook(torch.neg)},
    "not a forward hook": {"before_fit": lambda cb: cb.model[0].register_forward_pre_hook(lambda *_: None)},
    "step of the optimizer": {"after_backward": lambda cb: cb.opt.step()},
    "the type of a weight": {"before_fit": lambda cb: cb.model.double()},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_one_member_cannot_do_is_refused_by_name(reason):
    set_seed(0)
    learn = together(make_dls(), n=8, cbs=type("Mine", (Callback,), {})(**REFUSED[reason]))
    stacks = list(learn.model.parameters())
    with pytest.raises(ValueError, match=f"Mine runs for each member.*{reason}"):
        learn.fit(1)
    assert all(a is b for a, b in zip(learn.model.parameters(), stacks, strict=True))
    learn.remove_cb(learn.mine).fit(1)
    assert not learn.model.backend.startswith("loop") and not any(learn.model.stacked[0]._forward_pre_hooks)


def test_all_members_can_end_the_fit():
    def stop(cb):
        if cb.loss > 0:
            raise CancelFitException

    learn = together(make_dls(), cbs=Callback(after_batch=stop))
    learn.fit(2)
    assert len(learn.recorder.losses) == 0


class LossWithParts:
    weight = 0.1

    def __call__(self, logits, target):
        self.data_term = F.cross_entropy(logits, target)
        return self.data_term + self.weight * logits.pow(2).mean()


def test_loss_metrics():
    learn = together(make_dls(), loss_func=LossWithParts(), metrics=LossMetrics("data_term"))
    learn.fit(1)
    learn.loss_func.weight = 0.0
    x, y = learn.dls.valid_ds.tensors
    expected, scores = [F.cross_entropy(each(x), y).item() for each in learn.model.models()], learn.member_scores()
    assert scores.data_term.tolist() == pytest.approx(expected) == scores.valid_loss.tolist()
    assert learn.final_record[2] == pytest.approx(sum(expected) / 3)
