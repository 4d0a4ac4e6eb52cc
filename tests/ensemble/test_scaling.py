"""fp16's loss scaling, played on the CPU by a layer whose backward pass overflows above a limit of its own."""

from functools import partial

import pytest
import torch
from fastai.basics import SGD, Adam, Callback, set_seed
from fastai.callback.all import GradientAccumulation, GradientClip, MixedPrecision, MixUp
from torch import nn

from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.callback import EnsembleCallback
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.pruning.penalty import L1Callback
from tests.ensemble.support import alone, assert_same_weights, make_dls, together

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA|Diverged)")


class ScaledOnCPU(MixedPrecision):
    def before_fit(self):
        super().before_fit()
        self.learn.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=4)


class Overflows(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, limit):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, gradient):
        return gradient.masked_fill(gradient.abs() > ctx.saved_tensors[0], torch.inf), None


class Limited(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.register_buffer("limit", torch.tensor(limit))

    def forward(self, x):
        return Overflows.apply(self.last(self.first(x).tanh()), self.limit)


class LogitPenalty(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + 0.01 * self.pred.square().sum()


class WeightPenalty(Callback):
    def after_loss(self):
        self.learn.loss_grad += 0.05 * self.model.first.weight.square().sum()


MOMENTUM = partial(SGD, mom=0.9, wd=0.1)
CASES = {
    "adam": (Adam, list),
    "momentum": (MOMENTUM, list),
    "accumulation_and_clipping": (MOMENTUM, lambda: [GradientAccumulation(16), GradientClip(0.5)]),
    "mixup": (MOMENTUM, lambda: [MixUp()]),
    "weight_penalty": (MOMENTUM, lambda: [L1Callback(0.05)]),
    "own_weight_penalty": (MOMENTUM, lambda: [WeightPenalty()]),
    "logit_penalty": (MOMENTUM, lambda: [LogitPenalty()]),
}


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("case", CASES)
def test_each_member_has_the_loss_scale_that_it_would_have_alone(case, backend):
    (opt_func, cbs), dls, skips = CASES[case], make_dls(), []
    models = [Limited(limit) for limit in (300.0, 10.0, 0.0)]  # The last overflows in every step.
    watch = Callback(after_step=lambda cb: skips.append(cb.model.skipping))
    watch.whole_ensemble = True
    learn = together(dls, iter(models).__next__, cbs=[ScaledOnCPU(), watch, *cbs()], opt_func=opt_func, backend=backend)
    solos = [alone(dls, model, cbs=[ScaledOnCPU(), *cbs()], opt_func=opt_func) for model in models]
    for each in (learn, *solos):
        set_seed(0)
        each.fit(4, 0.02)
    assert {(1, 2), (2,)} <= set(skips) and learn.model.skipping == ()
    for member, model in zip(learn.model.models(), models, strict=True):
        assert_same_weights(member, model)


def test_a_member_that_skips_its_step_still_takes_the_average():
    models, apart = [Limited(1e9), Limited(0.0)], []
    watch = Callback(after_step=lambda cb: apart.append(cb.model.skipping and not cb.model.members_equal()))
    watch.whole_ensemble = True
    cbs = [ScaledOnCPU(), AvgWeightsCallback(sync_start=False), watch]
    with pytest.warns(UserWarning, match="same weights"):
        together(make_dls(), iter(models).__next__, 2, cbs=cbs, opt_func=SGD).fit(1, 0.02)
    assert apart == [False] * 6


def test_a_penalty_on_hidden_activations_keeps_its_strength():
    class HiddenPenalty(Callback):
        whole_ensemble = True

        def before_batch(self):
            self.hidden = []

        def after_loss(self):
            self.learn.loss_grad = self.loss_grad + 0.01 * sum(each.square().sum() for each in self.hidden)

    def trained(learn, tree):
        penalty = HiddenPenalty()
        with tree.first.register_forward_hook(lambda *args: penalty.hidden.append(args[2])):
            learn.fit(2, 0.02, cbs=[ScaledOnCPU(), penalty])
        return learn.model

    dls, models = make_dls(), [Limited(1e9), Limited(0.0)]
    learn = alone(dls, DataParallelEnsembleModule.from_models(models), cbs=EnsembleCallback(), opt_func=SGD)
    ensemble = trained(learn, learn.model.stacked)
    assert_same_weights(ensemble.member_model(0), trained(alone(dls, models[0], opt_func=SGD), models[0]))
