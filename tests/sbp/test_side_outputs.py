"""Hooks and penalties inside a per-frame encoder. A loss on them has its ordinary value and its ordinary gradient."""

import copy
import gc
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.hook import hook_output
from fastai.layers import TimeDistributed
from torch import nn

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import Apply, Checkpointed, Video, clips, encoder
from tests.sbp.oracles import assert_matches_oracle, assert_same, oracle

pytestmark = pytest.mark.usefixtures("float64")
PENALTIES = []


def penalty_of(x):
    return x.mean(0).softmax(0).square().sum()  # no sum over frames


def with_layer(model, function, **parts):
    model.encoder.module.insert(5, layer := Apply(lambda self, x: function(self, x) or x, **parts))
    return layer


def on_an_attribute(model):
    layer = with_layer(model, lambda self, x: setattr(self, "penalty", penalty_of(x * self.gain)))
    layer.gain = nn.Parameter(torch.ones(1))
    return lambda: [layer.penalty]


def in_a_list(model):
    return with_layer(model, lambda self, x: self.found.append(penalty_of(x)), found=[]).found


def in_a_dict_of_lists(model):
    layer = with_layer(model, lambda self, x: self.found["a"].append(penalty_of(x)), found=defaultdict(list))
    return lambda: layer.found.pop("a")


def in_an_object(model):
    return with_layer(model, lambda self, x: self.log.a.append(penalty_of(x)), log=SimpleNamespace(a=[])).log.a


def in_a_global(model):
    class Router(nn.Module):
        def forward(self, x):
            PENALTIES.append(penalty_of(x))
            return x

    model.encoder.module.insert(5, Router())
    return PENALTIES


def in_fastais_hook(model):
    hook = hook_output(model.encoder.module[4], detach=False)
    return lambda: [hook.stored]


def in_a_pre_hook(model):
    found = []
    model.encoder.module[4].register_forward_pre_hook(lambda _, args: found.append(args[0]))
    return found


def in_hooks_that_draw(model):
    found = []
    for layer in model.encoder.module[0], model.encoder.module[4]:
        layer.register_forward_hook(lambda _, args, y: found.append(F.dropout(y, 0.5).sin()))
    return found


def in_a_hook_that_acts(model):
    found = []
    model.encoder.module[4].register_forward_hook(lambda _, args, y: found.append(y.sin()) or y.tanh())
    return found


def in_a_hook_that_the_encoder_reads(model):
    hook = hook_output(model.encoder.module[0], detach=False)  # as a U-Net does
    model.encoder.module.insert(5, Apply(lambda self, x: x * hook.stored.mean((1, 2, 3), keepdim=True)))
    return lambda: [hook.stored]


PLACES = [
    *(on_an_attribute, in_a_list, in_a_dict_of_lists, in_an_object, in_a_global, in_fastais_hook, in_a_pre_hook),
    *(in_hooks_that_draw, in_a_hook_that_acts, in_a_hook_that_the_encoder_reads),
]


def trained_once(model, place, x, seed, weights):
    "The side outputs, and the gradients of a weighted sum of the main loss and a loss on them."
    torch.manual_seed(seed)
    main, side = model(x).sin().sum(), place() if callable(place) else list(place)
    count = 0 if callable(place) else len(place)
    loss = weights[0] * main + weights[1] * sum(each.cos().sum() for each in side)
    grads = torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)
    if not callable(place):
        assert len(place) == count
        place.clear()
    return [each.detach() for each in side], grads


@pytest.mark.parametrize("options", [{}, {"low_mem": True}, {"sampler": "diverse_gradient"}], ids=str)
@pytest.mark.parametrize("norm, dropout", [(False, 0), (True, 0.3)])
@pytest.mark.parametrize("place", PLACES)
def test_a_loss_on_a_side_output(place, norm, dropout, options):
    first, x = Video(encoder(norm, dropout), low_mem="low_mem" in options), clips()
    model, plain, reference = models = [copy.deepcopy(first) for _ in range(3)]
    places = list(map(place, models))
    for seed in range(3):
        with stochastic_backprop(model, sampler=options.get("sampler", "uniform")) as sbp:
            side, grads = trained_once(model, places[0], x, seed, (1, 1))
        ordinary_side, of_side = trained_once(plain, places[1], x, seed, (0, 1))
        with oracle(reference, sbp.kept):
            _, of_main = trained_once(reference, places[2], x, seed, (1, 0))
        assert_same(side, ordinary_side)
        assert_same(grads, [a + b for a, b in zip(of_main, of_side, strict=True)])
        assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_penalty_above_a_checkpoint_in_the_encoder(reentrant):
    cnn, x = encoder(False, 0.3), clips()
    model = Video(nn.Sequential(Checkpointed(cnn[:5], reentrant), *(nn.Identity() for _ in range(4)), cnn[5:]))
    found, grads = in_a_list(model), []
    for context in (torch.enable_grad(), stochastic_backprop(model)):
        model.zero_grad()
        torch.manual_seed(0)
        with context:
            model(x)
            found.pop().backward()
        grads.append(cnn[0].weight.grad)
    assert not found
    assert_same(*grads)


@pytest.mark.parametrize("norm", [False, True])
def test_a_list_that_the_encoder_is_given(norm):
    inner = Apply(lambda self, x, found: found.append(penalty_of(y := self.cnn(x))) or y, cnn=encoder(norm))
    model, x = Apply(lambda self, x: (self.inner(x.flatten(0, 1), found := []), *found)[1:], inner=inner), clips()
    (expected,) = model(x)
    with stochastic_backprop(model, modules="inner"):
        (actual,) = model(x)
    assert_same([actual, torch.autograd.grad(actual, x)], [expected, torch.autograd.grad(expected, x)])


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("norm", [False, True])
def test_a_hook_that_looks_is_called_once(norm, sampler, capsys):
    model = Video(encoder(norm))
    model.encoder.module[2].register_forward_hook(lambda _, args, y: print(len(y), y.data.std().ndim))
    with stochastic_backprop(model, sampler=sampler):
        model(clips()).sum().backward()
    assert capsys.readouterr().out == "16 0\n"


@pytest.mark.parametrize("norm", [False, True])
def test_counters_count_each_frame_once(norm):
    def count(self, x):
        self.frames += len(x)
        self.in_place += len(x)
        self.table.add_(len(x))

    model = Video(encoder(norm))
    layer = with_layer(model, count, frames=0, in_place=torch.zeros(2), table=nn.Buffer(torch.zeros(2).long()))
    with stochastic_backprop(model):
        for _ in range(3):
            model(clips()).sum().backward()
    assert [layer.frames, *layer.in_place, *layer.table] == [48] * 5


ACTS = {
    "returns": lambda _, args, y: y * 2,
    "writes": lambda _, args, y: y.mul_(2),
    "writes to data": lambda _, args, y: y.data.add_(1) is None or None,
    "turns the gradient": lambda _, args, y: y.register_hook(torch.neg) is None or None,
}


@pytest.mark.parametrize("act", ACTS)
def test_a_hook_that_acts_is_repeated(act):
    model = Video(encoder(False))
    model.encoder.module[4].register_forward_hook(ACTS[act])
    assert_matches_oracle(model, [clips()], steps=3)


@pytest.mark.parametrize("norm", [False, True])
def test_a_penalty_that_would_count_twice_is_refused(norm):
    model = Video(encoder(norm))
    with_layer(model, lambda self, x: self.a.b.c.append(penalty_of(x)), a=SimpleNamespace(b=SimpleNamespace(c=[])))
    for _ in range(3):
        with stochastic_backprop(model), pytest.raises(TypeError, match="'encoder' keeps a tensor"):
            model(clips())


@pytest.mark.parametrize("place", [on_an_attribute, in_fastais_hook])
def test_unused_side_outputs_do_not_pile_up(place):
    model, inputs = Video(), []
    place(model)
    for _ in range(5):
        with stochastic_backprop(model):
            model(x := clips()).sum().backward()
        inputs.append(weakref.ref(x))
    gc.collect()
    assert [each() is None for each in inputs] == [True] * 4 + [False]


def test_a_hook_that_is_not_in_the_loss_keeps_the_saving():
    layers = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh()) for _ in range(8)]
    model, x = TimeDistributed(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))), torch.randn(2, 16, 3, 16, 16)
    ordinary = peak_memory(lambda: model(x).sum().backward())
    with hook_output(layers[-1], detach=False), stochastic_backprop(model):
        assert peak_memory(lambda: model(x).sum().backward()) < 0.45 * ordinary
