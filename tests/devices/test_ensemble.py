"""Ensembles on the device, against members trained alone on it."""

from functools import partial

import pytest
import torch
from fastai.basics import SGD, Callback, accuracy, load_learner, set_seed
from fastai.callback.all import GradientAccumulation, GradientClip
from torch import nn

from fastsparana.ensemble.averaging import AvgGradientsCallback, AvgWeightsCallback
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.snapshots import FGECallback
from fastsparana.pruning.penalty import L1Callback
from fastsparana.sparse.layers import SparseLinear
from tests.ensemble import support
from tests.ensemble.support import MODELS, SeenBatches, alone, assert_same_weights, floats, normed_mlp, together

MOMENTUM = partial(SGD, mom=0.9, wd=0.01)


def sparse_mlp():
    return nn.Sequential(SparseLinear(6, 8, 0.5), nn.ReLU(), SparseLinear(8, 3, 0.5))


ALL_MODELS = MODELS | {"sparse": (sparse_mlp, floats(6))}


@pytest.fixture
def make_dls(device):
    return lambda inputs=MODELS["mlp"][1], size=24, **options: support.make_dls(inputs, size, **options).to(device)


def assert_members_match(learn, models, tolerance=1e-4):
    for member, model in zip(learn.model.models(), models, strict=True):
        assert_same_weights(member, model, tolerance)


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("name", ALL_MODELS)
def test_members_train_and_predict_as_alone(make_dls, device, name, backend):
    modelfn, inputs = ALL_MODELS[name]
    dls = make_dls(inputs)
    learn = together(dls, modelfn, 2, backend=backend, opt_func=MOMENTUM, metrics=accuracy)
    solos = [alone(dls, model, opt_func=MOMENTUM, metrics=accuracy) for model in learn.model.models()]
    for each in (learn, *solos):
        each.fit(1, 0.05)
    assert next(learn.model.parameters()).device == device
    assert name == "sparse" or learn.model.backend.startswith("loop") == (backend == "loop"), learn.model.backend
    assert_members_match(learn, [solo.model for solo in solos])
    expected = torch.stack([solo.get_preds()[0] for solo in solos]).mean(0)
    torch.testing.assert_close(learn.get_preds()[0], expected, atol=1e-4, rtol=0)
    assert learn.member_scores().loc[1].tolist() == pytest.approx(list(solos[1].validate()), abs=1e-4)


@pytest.mark.parametrize("sweep", [{}, {"lrs": [1e-2, 3e-3], "wds": [0.3, 0.0]}], ids=["alike", "sweep"])
def test_adam_and_clipping_match_members_alone(make_dls, sweep):
    dls = make_dls()
    learn = together(dls, normed_mlp, 2, cbs=GradientClip(0.3), **(sweep or {"lr": 1e-2}))
    models = learn.model.models()
    learn.fit_one_cycle(2)
    for model, lr, wd in zip(models, sweep.get("lrs", [1e-2] * 2), sweep.get("wds", [None] * 2), strict=True):
        alone(dls, model, lr=lr, wd=wd, cbs=GradientClip(0.3)).fit_one_cycle(2)
    assert_members_match(learn, models)


@pytest.mark.parametrize(
    ("name", "data"),
    [("tabular", "shuffle"), ("mlp", "shard"), ("conv2d", "bootstrap"), ("transformer", "kfold"), ("lstm", "shuffle")],
)
def test_members_with_their_own_batches_train_as_alone(make_dls, name, data):
    modelfn, inputs = MODELS[name]
    dls, batches = make_dls(inputs, 48), SeenBatches()
    learn = together(dls, modelfn, 2, data=data, opt_func=MOMENTUM, cbs=batches)
    solos = [alone(dls, model, opt_func=MOMENTUM) for model in learn.model.models()]
    learn.fit(1, 0.05)
    assert not learn.model.backend.startswith("loop"), learn.model.backend
    assert not torch.equal(batches.seen[0][0][0][0], batches.seen[0][1][0][0])
    for solo, own in zip(solos, batches.seen[0], strict=True):
        solo.fit(1, 0.05, cbs=Callback(before_train=lambda cb, own=own: setattr(cb.learn, "dl", own)))
    assert_members_match(learn, [solo.model for solo in solos])


@pytest.mark.parametrize("averaging", [AvgWeightsCallback, AvgGradientsCallback])
def test_averaged_members_take_the_steps_of_one_model_on_their_joined_batches(make_dls, averaging):
    dls, batches = make_dls(size=48), SeenBatches()
    learn = together(dls, n=2, data="shard", opt_func=SGD, cbs=[averaging(), batches])
    solo = alone(dls, learn.model.member_model(0), opt_func=SGD)
    learn.fit(1, 0.1)
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*batches.seen[0], strict=True)]
    solo.fit(1, 0.1, cbs=Callback(before_train=lambda cb: setattr(cb.learn, "dl", joined)))
    assert_members_match(learn, [solo.model] * 2)
    assert_same_weights(learn.averaged().model, solo.model, 1e-4)


def test_snapshots_of_members_predict_as_those_of_each_alone(make_dls):
    dls = make_dls()
    learn = together(dls, normed_mlp, 2, cbs=FGECallback(cycle=1), opt_func=MOMENTUM)
    solos = [alone(dls, model, cbs=FGECallback(cycle=1), opt_func=MOMENTUM) for model in learn.model.models()]
    for each in (learn, *solos):
        each.fit(2, 0.05)
    assert len(learn.fge.snapshots) == 2
    expected = torch.stack([solo.get_preds()[0] for solo in solos]).mean(0)
    torch.testing.assert_close(learn.get_preds()[0], expected, atol=1e-4, rtol=0)


def weights_of(model):
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])


@pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
@pytest.mark.parametrize("name", ALL_MODELS)
def test_mixed_precision_moves_members_as_float32_does(make_dls, name, precision):
    modelfn, inputs = ALL_MODELS[name]
    dls = make_dls(inputs, bs=12)
    learn = together(dls, modelfn, 2, opt_func=SGD)
    solo = alone(dls, learn.model.member_model(1), opt_func=SGD)
    start = weights_of(solo.model)
    (learn.to_fp16(init_scale=256.0) if precision == "to_fp16" else learn.to_bf16()).fit(1, 0.01)
    solo.fit(1, 0.01)
    assert name == "sparse" or not learn.model.backend.startswith("loop"), learn.model.backend
    error = (weights_of(learn.model.member_model(1)) - weights_of(solo.model)).norm()
    assert error < (0.05 if precision == "to_fp16" else 0.25) * (weights_of(solo.model) - start).norm()


@pytest.mark.filterwarnings("ignore:Diverged")
@pytest.mark.parametrize("cbs", [list, lambda: [L1Callback(1e-3), GradientAccumulation(16)]], ids=["plain", "penalty"])
def test_a_wild_rate_does_not_cost_another_member_in_fp16(make_dls, cbs):
    dls = make_dls(size=64)

    def first_member_beside(lr):
        set_seed(0)
        learn = together(dls, n=2, lrs=[2**-7, lr], cbs=cbs()).to_fp16()
        learn.fit(5)
        return learn.model.member_model(0)

    assert_same_weights(first_member_beside(2**10), first_member_beside(2**-7), 1e-3)


@pytest.mark.without_float64
@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("cpu", [True, False])
def test_an_exported_sweep_predicts_the_same(make_dls, cpu):
    dls = make_dls(exportable=True)
    learn = together(dls, normed_mlp, 2, lrs=[1e-2, 1e-3], wds=[0, 0.1], cbs=AvgWeightsCallback(2, weights=[1, 2]))
    learn.fit(1)
    expected = learn.get_preds()[0]
    learn.export()
    torch.testing.assert_close(load_learner("export.pkl", cpu=cpu).get_preds(dl=dls.valid)[0], expected)


def test_the_trial_pass_leaves_the_generator_alone(device):
    model = DataParallelEnsembleModule(2, lambda: nn.Sequential(nn.Linear(6, 32), nn.Dropout())).to(device)
    x, outputs = torch.randn(4, 6).to(device), []
    for _ in range(2):
        set_seed(1)
        outputs.append(model(x))
    assert torch.equal(*outputs)


def test_large_members_are_batched(device):
    model = DataParallelEnsembleModule(2, lambda: nn.Sequential(nn.Conv2d(32, 128, 3), nn.Conv2d(128, 128, 3)))
    model.to(device)(torch.randn(8, 32, 12, 12).to(device))
    assert model.backend.startswith("vmap")


STEADY = {
    "shared": dict,
    "loop": lambda: {"backend": "loop"},
    "sweep": lambda: {"lrs": [1e-2, 1e-3], "wds": [0, 0.1]},
    "sweep_with_sgd": lambda: {"lrs": [1e-2, 1e-3], "opt_func": MOMENTUM},
    "shuffle": lambda: {"data": "shuffle"},
    "clip": lambda: {"cbs": [GradientClip(0.1)]},
    "mean": lambda: {"cbs": [AvgWeightsCallback(weights=[1, 2], bn_batches=0)]},
    "papa": lambda: {"cbs": [AvgWeightsCallback(rule="papa", bn_batches=0)]},
    "diloco": lambda: {"cbs": [AvgWeightsCallback(rule="diloco", bn_batches=0)]},
    "gradients": lambda: {"cbs": [AvgGradientsCallback()]},
    "fge": lambda: {"cbs": [FGECallback(cycle=1)]},
}


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("tabular", case) for case in STEADY),
        *((name, "shared") for name in ("mlp", "lstm", "transformer", "sparse")),
        *(("mlp", "fp16"), ("mlp", "dropouts"), ("lstm", "dropouts"), ("sparse", "mean")),
    ],
)
def test_a_steady_step_waits_no_more_than_a_plain_learners(make_dls, steady_waits, name, case):
    modelfn, inputs = ALL_MODELS[name]
    dls = make_dls(inputs, 32)

    def waits_of_two_steps(learn):
        return steady_waits(learn.to_fp16(init_scale=8.0) if case == "fp16" else learn)

    def with_dropout(rate):
        return nn.Sequential(modelfn(), nn.Dropout(rate))

    if case == "dropouts":
        ours = waits_of_two_steps(together(dls, with_dropout, None, grid={"rate": [0.1, 0.3]}))
    else:
        ours = waits_of_two_steps(together(dls, modelfn, 2, **STEADY.get(case, dict)()))
    assert ours <= waits_of_two_steps(alone(dls, modelfn()))
