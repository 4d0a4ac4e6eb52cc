"""Averaging over members, against a plain loop over separate models."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, DataLoaders, TfmdDL
from fastai.callback.all import GradientAccumulation
from torch import nn

from fastsparana.ensemble.averaging import PAPA, AvgGradientsCallback, AvgWeightsCallback, DiLoCo
from fastsparana.ensemble.callback import EnsembleCallback
from fastsparana.ensemble.data import DPEMDataset
from fastsparana.ensemble.module import DataParallelEnsembleModule
from tests.ensemble.support import MODELS, SeenBatches, alone, assert_same_weights, make_dls, mlp, quiet, together
from tests.ensemble.test_module import three_lines

LR = 0.1


def local_sgd(start, seen, every, combine, batches_per_step=1):
    """Plain SGD on separate models, with `combine(name, stack)` applied every `every` steps."""
    models, step = [copy.deepcopy(start) for _ in seen[0]], 0
    batches = [batch for epoch in seen for batch in zip(*epoch, strict=True)]
    for count, batch in enumerate(batches, start=1):
        for model, (x, y) in zip(models, batch, strict=True):
            (F.cross_entropy(model(x), y) / batches_per_step).backward()
        if count % batches_per_step:
            continue
        step += 1
        with torch.no_grad():
            for name, _ in start.named_parameters():
                rows = [model.get_parameter(name) for model in models]
                stack = torch.stack([p - LR * p.grad for p in rows])
                stack = combine(name, stack).expand_as(stack) if step % every == 0 else stack
                for p, value in zip(rows, stack, strict=True):
                    p.copy_(value).grad = None
    return models


def diloco(start):
    outer = copy.deepcopy(start)
    opt = torch.optim.SGD(outer.parameters(), lr=0.7, momentum=0.9, nesterov=True)

    def combine(name, stack):
        opt.zero_grad()
        p = outer.get_parameter(name)
        p.grad = p - stack.mean(0)
        opt.step()
        return p

    return combine


def mean(start):
    return lambda _, stack: stack.mean(0)


def weighted(*weights):
    return lambda _: lambda _, stack: sum(w * row for w, row in zip(weights, stack, strict=True)) / sum(weights)


RULES = {
    "each_step": (AvgWeightsCallback, 1, mean),
    "across_epochs": (partial(AvgWeightsCallback, 4), 4, mean),
    "each_epoch": (partial(AvgWeightsCallback, "epoch"), 5, mean),
    "weights": (partial(AvgWeightsCallback, 2, weights=[1, 2, 5]), 2, weighted(1, 2, 5)),
    "by_size": (partial(AvgWeightsCallback, 2, rule="weighted"), 2, weighted(40, 24, 16)),
    "papa": (partial(AvgWeightsCallback, 2, rule=PAPA(0.8)), 2, lambda _: lambda _, s: 0.8 * s + 0.2 * s.mean(0)),
    "diloco": (partial(AvgWeightsCallback, 3, rule="diloco"), 3, diloco),
    "function": (partial(AvgWeightsCallback, 2, rule=lambda s: s.roll(1, 0)), 2, lambda _: lambda _, s: s.roll(1, 0)),
    "gradients": (AvgGradientsCallback, 1, mean),
}


@pytest.mark.parametrize(
    ("name", "batches_per_step"), [*((name, 1) for name in RULES), ("across_epochs", 2), ("gradients", 2)]
)
def test_rules_match_a_loop(name, batches_per_step):
    callback, every, combine = RULES[name]
    sources = [make_dls(size=size).train_ds for size in (40, 24, 16)]
    cbs = [callback(), SeenBatches(), GradientAccumulation(8 * batches_per_step)]
    learn = together(make_dls(shuffle=True), data=sources, cbs=cbs, opt_func=SGD)
    start = learn.model.member_model(0)
    learn.fit(4 if batches_per_step == 2 else 3, LR)
    expected = local_sgd(start, learn.seen_batches.seen, every, combine(start), batches_per_step)
    for actual, model in zip(learn.model.models(), expected, strict=True):
        assert_same_weights(actual, model)


class PoisonsSource:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, i):
        x, y = self.source[i]
        return x * torch.nan, y


@pytest.mark.parametrize("name", ["each_step", "papa", "diloco", "gradients"])
def test_a_diverged_member_is_left_out_of_every_average(name):
    dls, sources = make_dls(), [make_dls().train_ds for _ in range(3)]
    three = together(dls, data=[*sources[:2], PoisonsSource(sources[2])], cbs=RULES[name][0]())
    two = together(dls, lambda: three.model.member_model(0), 2, data=sources[:2], cbs=RULES[name][0]())
    two.fit(2)
    with pytest.warns(UserWarning, match="member 2"):
        three.fit(2)
    assert_same_weights(three.averaged().model, two.averaged().model)
    assert three.averaged().members == [0, 1] and three.member_scores().valid_loss.isna().tolist() == [0, 0, 1]


def test_members_are_synced_once_and_only_before_training():
    learn = together(make_dls(), data="shuffle", cbs=AvgWeightsCallback(every=1000))
    learn.get_preds()
    assert not learn.model.members_equal()
    with warnings.catch_warnings(action="error", category=UserWarning):
        learn.fit(1)
        trained = learn.model.member_model(1)
        learn.save("trained")
        loaded = together(learn.dls, cbs=AvgWeightsCallback(every=1000)).load("trained")
        for each in (learn, loaded):
            each.fit(1, lr=0.0)
            assert_same_weights(each.model.member_model(1), trained, 0)
            each.averaged()


def test_averaging_members_without_a_common_start_warns():
    with pytest.warns(UserWarning, match="same weights"):
        together(make_dls(), cbs=AvgWeightsCallback(sync_start=False)).fit(1)
    learn = three_lines()
    learn.fit(1)
    trained = learn.model.member_model(1)
    with pytest.warns(UserWarning, match="same weights"):
        learn.fit(1, lr=0.0, cbs=AvgWeightsCallback(every=1000))
    assert_same_weights(learn.model.member_model(1), trained, 0)


@pytest.mark.parametrize(("name", "every"), [("tabular", "epoch"), ("conv1d", 2)])
def test_batchnorm_statistics_belong_to_the_averaged_weights(name, every):
    modelfn, inputs = MODELS[name]
    dls = make_dls(inputs)
    learn = together(dls, modelfn, data=[dls.train_ds] * 3, lrs=[0.01, 0.03, 0.1], cbs=AvgWeightsCallback(every))
    learn.fit(2)
    assert_statistics_fit(learn.model.member_model(1), dls)
    learn.remove_cb(AvgWeightsCallback).fit(1)
    assert_statistics_fit(learn.averaged().model, dls)


def assert_statistics_fit(model, dls):
    expected = copy.deepcopy(model).train()
    for layer in expected.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.reset_running_stats()
            layer.momentum = None
    for *xs, _ in dls.train:
        expected(*xs)
    for name, buffer in model.named_buffers():
        if "running" in name:
            torch.testing.assert_close(buffer, expected.get_buffer(name))


def test_the_greedy_soup_keeps_only_the_members_that_help():
    learn = together(make_dls(size=200), lambda: nn.Linear(6, 3), n=4, opt_func=SGD)
    learn.model.sync_members()
    learn.fit(3, 1.0)
    weight, noise = learn.model.stacked.weight.data, 0.7 * torch.randn(3, 6)
    weight[0] *= -1
    weight[1] += noise
    weight[2] += 10 * noise
    weight[3] -= noise
    soup = quiet(learn.greedy_soup())
    assert sorted(soup.members) == [1, 3]
    assert soup.validate()[0] < learn.member_scores().valid_loss.min()
    torch.testing.assert_close(soup.model.weight, weight[[1, 3]].mean(0))


def test_the_plot_shows_each_fit_on_its_own_data():
    learn = three_lines(EnsembleCallback())
    learn.model.sync_members()
    learn.fit(10, 0.01)
    ax = learn.plot_member_fits()
    intercepts = [(line.get_ydata() - 2 * line.get_xdata()).mean() for line in ax.lines]
    assert intercepts == pytest.approx([3, 4, 5, 4], abs=0.15)
    clouds = [(points.get_offsets() @ [-2, 1]).mean() for points in ax.collections]
    assert clouds == pytest.approx([3, 4, 5], abs=0.15)
    with pytest.raises(ValueError, match="one number in"):
        together(make_dls()).plot_member_fits()


@pytest.mark.parametrize("callback", [AvgWeightsCallback, AvgGradientsCallback, EnsembleCallback])
def test_a_model_that_is_no_ensemble_is_refused(callback):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises(TypeError, match=f"{callback.__name__} needs an ensemble.*Sequential"):
        alone(make_dls(), model, cbs=callback()).fit(1)
    assert_same_weights(model, before, 0)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (2, {}, "length 2.*3 members"),
        (3, {"weights": [1, 2]}, "weights has 2 entries"),
        (3, {"rule": lambda stack: stack.mean()}, "averaging rule must"),
    ],
)
def test_a_fit_that_is_refused_leaves_the_members_as_they_were(sources, options, message):
    loader = TfmdDL(DPEMDataset([make_dls().train_ds] * sources), bs=8, num_workers=0)
    model = DataParallelEnsembleModule(3, mlp)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        alone(DataLoaders(loader, loader), model, cbs=AvgWeightsCallback(**options)).fit(1)
    assert_same_weights(model, before, 0)


@pytest.mark.parametrize(
    "build",
    [
        *(partial(AvgWeightsCallback, every) for every in (0, 1.5, "batch")),
        partial(AvgWeightsCallback, rule="median"),
        partial(AvgWeightsCallback, weights=[0, 0]),
        partial(PAPA, 2),
        partial(DiLoCo, momentum=1),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match=r"must|needs"):
        build()
