"""Heads on one frozen body, which is stored and run once."""

import copy
import pickle
from functools import partial

import pytest
import torch
from fastai.basics import SGD, Callback, params, set_seed
from fastai.vision.all import ResBlock, TensorImage
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fastsparana.averaging.trajectory import EMACallback
from fastsparana.core.memory import peak_memory
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.pruning.prune import prune
from tests.ensemble.support import assert_same_weights, assert_trains_as_alone, floats, make_dls, together

N = 3
images = floats(3, 6, 6)


def pretrained():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        layers = nn.Conv2d(3, 16, 1), ResBlock(1, 16, 16, norm_type=None), nn.Conv2d(16, 16, 3, bias=False)
        return nn.Sequential(*layers, nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def headed(frozen=True):
    head = nn.Sequential(nn.BatchNorm1d(16, affine=False), nn.Linear(16, 3))
    return nn.Sequential(pretrained().requires_grad_(not frozen), head)


def splitter(model):
    return [params(each) for each in model]


def copies_stored(ensemble):
    stack = ensemble.stacked[0][2].weight
    return stack.untyped_storage().nbytes() * ensemble.world_size // stack.nbytes


def flops(model, x):
    for _ in range(2):  # The head's statistics come to differ, and each new kind of call has a trial pass.
        model(x)
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


@pytest.mark.parametrize("training", [True, False])
def test_the_body_is_stored_and_run_once(training):
    members, x = [headed().train(training) for _ in range(N)], TensorImage(*images(8))
    ensemble = DataParallelEnsembleModule.from_models(members)
    torch.testing.assert_close(ensemble(x), torch.stack([each(x).as_subclass(torch.Tensor) for each in members], dim=1))
    for i, member in enumerate(members):
        assert_same_weights(ensemble.member_model(i), member)
    assert copies_stored(ensemble) == 1 and "once" in ensemble.backend
    assert flops(ensemble, x) < 1.01 * flops(members[0], x)


def test_a_large_body_with_dropout_and_branches_runs_once_and_the_heads_draw_their_own_masks():
    class Body(nn.Conv2d):
        def forward(self, x):
            x = nn.functional.dropout(x, 0.5, self.training) if x.abs().sum() > 0 else x
            return super().forward(super().forward(x)).mean((2, 3))

    body, x = Body(32, 32, 3).requires_grad_(False), torch.randn(16, 32, 16, 16)
    ensemble = DataParallelEnsembleModule(N, lambda: nn.Sequential(body, nn.Dropout(), nn.Linear(32, 2)))
    ensemble.sync_members()
    assert flops(ensemble, x) < 1.01 * flops(body, x)
    assert not torch.allclose(*ensemble(x).unbind(1)[:2])


@pytest.mark.parametrize("backend", ["auto", "loop"])
def test_own_batches_and_resting_members_keep_their_own_statistics(backend):
    members = [headed() for _ in range(N)]
    ensemble = DataParallelEnsembleModule.from_models(members, backend=backend)
    for running, is_own in [((0, 2), False), (None, False), (None, True), (None, False)]:
        xs, ensemble.running = [images(8)[0] for _ in range(N)] if is_own else images(8) * N, running
        output = ensemble(tuple(xs) if is_own else xs[0])
        for i in running or range(N):
            torch.testing.assert_close(output[:, i], members[i](xs[i]), atol=1e-4, rtol=0)
    for i, member in enumerate(members):
        assert_same_weights(ensemble.member_model(i), member)
    assert copies_stored(ensemble) == 1


def test_building_does_not_hold_a_body_for_each_member():
    def modelfn():
        body = nn.Linear(512, 512, bias=False).requires_grad_(False)
        return nn.Sequential(body.apply(lambda each: nn.init.ones_(each.weight)), nn.Linear(512, 1))

    assert peak_memory(partial(DataParallelEnsembleModule, 8, modelfn)) < 2.2 * 4 * 512**2


class ShrinksTheBody(Callback):
    def after_step(self):
        self.model[0][2].weight.data.mul_(1 - self.model[1][1].weight.data.abs().mean())


class Looks(Callback):
    def after_step(self):
        self.size = sum(p.norm() for p in self.model.parameters())


def frozen_fit(learn):
    learn.freeze()
    learn.fit(2, 0.02)


OPTIONS = {"splitter": splitter, "opt_func": SGD, "train_bn": False}
FITS = {
    "frozen": (frozen_fit, {}, 1),
    "fastai trains the norms": (frozen_fit, {"train_bn": True}, 1),
    "a callback reads": (frozen_fit, {"cbs": lambda: [Looks()]}, 1),
    "a callback writes": (frozen_fit, {"cbs": lambda: [ShrinksTheBody()]}, N),
    "an average": (frozen_fit, {"cbs": lambda: [EMACallback(0.5)]}, 1),
    "fine_tune": (lambda learn: learn.fine_tune(1, 0.02), {}, N),
}


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", FITS)
def test_members_train_as_alone(name, frozen):
    train, options, copies = FITS[name]
    learn = assert_trains_as_alone(make_dls(images, 24), partial(headed, frozen), train, **OPTIONS | options)
    assert copies_stored(learn.model) == copies


WRITES = {
    "item": lambda stack: stack.data.__setitem__(1, 0),
    "method": lambda stack: stack.detach().unbind()[1].T.T.zero_(),
    "operator": lambda stack: stack.data[1].__imul__(0),
    "init": lambda stack: nn.init.constant_(stack[1], 0),
    "out": lambda stack: torch.mul(stack[1], 0, out=stack[1]),
    "flat": lambda stack: stack.data.view(-1).chunk(N)[1].zero_(),
    "reshaped": lambda stack: stack.data.flatten().chunk(N)[1].zero_(),
    "numpy": lambda stack: stack[1].numpy().fill(0),
    "assigned": lambda stack: setattr(stack, "data", stack * torch.tensor([1, 0, 1]).view(-1, 1, 1, 1, 1)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_one_member_leaves_the_others_and_the_users_body(name):
    body = pretrained().requires_grad_(False)
    ensemble = DataParallelEnsembleModule(N, lambda: nn.Sequential(body, nn.Linear(16, 3)))
    stack, expected = ensemble.stacked[0][2].weight, pretrained()[2].weight.detach()
    WRITES[name](stack)
    assert type(stack) is nn.Parameter and stack is ensemble.stacked[0][2].weight
    torch.testing.assert_close(stack.data, torch.stack([expected, 0 * expected, expected]))
    assert_same_weights(body, pretrained())
    nn.init.zeros_(body[1].convpath[0][0].weight)
    assert ensemble.stacked[0][1].convpath[0][0].weight.all()


def test_live_members_share_the_body_until_one_is_edited():
    ensemble, (x,) = DataParallelEnsembleModule(N, headed).eval(), images(8)
    members, before = ensemble.models(), ensemble(x)
    torch.testing.assert_close(members[2](TensorImage(x)).as_subclass(torch.Tensor), before[:, 2])
    assert copies_stored(ensemble) == 1 and b"fastsparana" not in pickle.dumps(members[0])
    for i in (1, 2):
        members[i][0][2].weight.data.mul_(i + 1)
    torch.testing.assert_close(ensemble(x), torch.stack([each(x) for each in members], dim=1))
    assert torch.isclose(ensemble(x), before).all(2).all(0).tolist() == [True, False, False]


def test_members_from_before_a_fit_keep_the_body_that_they_had():
    learn = together(make_dls(images, 24), headed, N, **OPTIONS)
    member, expected = learn.model.models()[1], learn.model.member_model(1)
    frozen_fit(learn)
    assert copies_stored(learn.model) == 1
    learn.unfreeze()
    learn.fit(1, 0.02)
    assert_same_weights(member, expected, 0)


def test_copies_conversions_and_checkpoints_keep_one_body():
    learn = together(make_dls(images, 24), headed, N, **OPTIONS)
    frozen_fit(learn)
    size = learn.save("heads", with_opt=False).stat().st_size
    (x,), model = images(8), learn.load("heads", with_opt=False).model.eval()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double()):
        assert copies_stored(each) == 1
        torch.testing.assert_close(each(x.to(each.stacked[1][1].bias.dtype)).float(), model(x))
    learn.unfreeze()
    learn.fit(1, 0.02)
    assert learn.save("tuned", with_opt=False).stat().st_size > 2 * size
    fresh = together(learn.dls, headed, N, **OPTIONS).load("tuned", with_opt=False)
    assert_same_weights(fresh.model, learn.model, 0)


def test_pruning_a_frozen_body():
    set_seed(0)
    members = [headed() for _ in range(N)]
    ensemble = DataParallelEnsembleModule.from_models(members)
    for each in (ensemble, *members):
        prune(each, 0.5)
    (x,) = images(8)
    torch.testing.assert_close(ensemble(x), torch.stack([each(x) for each in members], dim=1), atol=1e-4, rtol=0)
