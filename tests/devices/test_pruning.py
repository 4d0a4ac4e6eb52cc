"""Pruning, rewiring, subsets and their analysis on a device, against the CPU."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import fastsparana.all as fs
from tests.devices.small_learners import convnet, dense_weights, learner, mlp, waits_of_a_step
from tests.pruning.cases import OPTIMIZERS

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def sparse_mlp():
    return fs.sparsify(mlp(), 0.6, "uniform")


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.attention = nn.LSTM(4, 8, 2, batch_first=True), nn.MultiheadAttention(8, 2, batch_first=True)
        self.up, self.head = nn.ConvTranspose1d(3, 2, 2), weight_norm(nn.Linear(18, 3))

    def forward(self, x):
        x = self.rnn(x.view(-1, 3, 4))[0]
        return self.head(self.up(x + self.attention(x, x, x)[0]).flatten(1))


def on_both(build, device, **options):
    model = build()
    return [learner(deepcopy(model), place, opt_func=OPTIMIZERS["sgd"], **options) for place in (device, "cpu")]


RUNS = {
    "magnitude": (convnet, partial(fs.PruneCallback, 0.7, rounds=3)),
    "gradient": (mlp, partial(fs.PruneCallback, 0.7, "gradient", rounds=2)),
    "contribution": (mlp, partial(fs.PruneCallback, 0.7, "abs_contribution", scope="neuron", rounds=2)),
    "rewind": (sparse_mlp, partial(fs.PruneCallback, 0.8, rewind=0)),
    "rigl": (sparse_mlp, partial(fs.RigLCallback, every=4)),
    "set": (sparse_mlp, fs.SETCallback),
    "subset": (mlp, partial(fs.TrainSubsetCallback, 0.3, "gradient")),
    "sparse subset": (sparse_mlp, partial(fs.TrainSubsetCallback, 0.3)),
    "l1": (mlp, partial(fs.L1Callback, 1e-3)),
    "pattern": (convnet, partial(fs.PruneCallback, 0.5, pattern=(2, 4), rounds=2)),
    "flops": (convnet, partial(fs.PruneCallback, 0.5, flops=0.3, rounds=2)),
}


@pytest.mark.without_float64
@pytest.mark.parametrize("name", RUNS)
def test_a_fit_matches_the_cpu(name, device):
    build, callback = RUNS[name]
    learners = on_both(build, device)
    for learn in learners:
        torch.manual_seed(1)
        learn.fit(2, 0.05, cbs=callback())
    assert next(learners[0].model.parameters()).device == device
    assert_close(*map(dense_weights, learners), **CLOSE)


@pytest.mark.without_float64
@pytest.mark.parametrize("score", ["gradient", "mean_contribution", "abs_contribution"])
@pytest.mark.parametrize("build", [Sequences, lambda: fs.sparsify(convnet(), 0.5, "uniform")], ids=["kinds", "sparse"])
def test_scores_match_the_cpu(build, score, device):
    there, here = (fs.weight_scores(learn, score) for learn in on_both(build, device))
    assert all(each.device == device for each in there.values())
    assert_close({name: each.cpu() for name, each in there.items()}, here, rtol=1e-2, atol=1e-6)


ONE_SHOT = {
    "wanda": (Sequences, {"score": "wanda"}),
    "sparsegpt": (Sequences, {"score": "sparsegpt", "sparsity": 0.7}),
    "pattern": (convnet, {"score": "sparsegpt", "pattern": (2, 4)}),
    "flops": (convnet, {"score": "sparsegpt", "flops": 0.3}),
    "sparse": (sparse_mlp, {"score": "sparsegpt", "sparsity": 0.8}),
}


@pytest.mark.without_float64
@pytest.mark.parametrize("name", ONE_SHOT)
def test_one_shot_pruning_matches_the_cpu(name, device):
    build, options = ONE_SHOT[name]
    learners = on_both(build, device)
    for learn in learners:
        fs.prune(learn, **{"sparsity": 0.5, **options}).fit(1, 0.05)
    assert all(each.device == device for each in (*learners[0].model.parameters(), *learners[0].model.buffers()))
    assert_close(*map(dense_weights, learners), **CLOSE)


def test_calibration_ignores_fp16_and_takes_batches_from_the_cpu(device):
    half, full = on_both(mlp, device)
    bare = fs.prune(deepcopy(full.model).to(device), 0.5, "sparsegpt", dl=full.dls.train)
    for learn in (half.to_fp16(), full):
        fs.prune(learn, 0.5, "sparsegpt")
    assert_close([dense_weights(half), dense_weights(bare)], [dense_weights(full)] * 2, **CLOSE)


@pytest.mark.parametrize("fp16", [pytest.param(False, marks=pytest.mark.without_float64), True])
@pytest.mark.parametrize("cache", [False, True])
def test_a_teacher_on_the_cpu_follows_its_student(cache, fp16, device):
    teacher, learners = mlp(1), on_both(mlp, device)
    if fp16:
        learners[0].to_fp16(init_scale=8.0)
    for learn in learners:
        learn.fit(2, 0.02, cbs=fs.DistillCallback(deepcopy(teacher), layers="2", cache=cache))
    assert_close(*map(dense_weights, learners), **({"rtol": 0, "atol": 2e-3} if fp16 else CLOSE))


@pytest.mark.without_float64
def test_the_tradeoff_matches_the_cpu(device):
    there, here = (fs.sparsity_tradeoff(each, [0.5], "wanda", "valid_loss") for each in on_both(mlp, device))
    for column in ("valid_loss", "model_sparsity", "megabytes"):
        assert there[column].tolist() == pytest.approx(here[column].tolist(), rel=1e-3)


def test_a_pruned_recurrent_model_trains_with_its_zeros(device):
    learn = learner(Sequences(), device)
    learn.fit(1, cbs=fs.PruneCallback(0.5, "gradient", scope="layer", rounds=2))
    before = dense_weights(learn)
    learn.fit(1)
    assert all(torch.equal(new != old, old != 0) for new, old in zip(dense_weights(learn), before, strict=True))
    assert fs.model_sparsity(learn) == 0.5


@pytest.mark.parametrize(
    ("build", "callback"),
    [
        (mlp, partial(fs.PruneCallback, 0.7, "gradient", end=0.9, rounds=1)),
        (mlp, partial(fs.PruneCallback, 0.7, end=0.2)),
        (lambda: fs.prune(mlp(), 0.5), list),
        (sparse_mlp, partial(fs.RigLCallback, every=4, end=1)),
        (sparse_mlp, partial(fs.SETCallback, end=1)),
        (mlp, fs.TrainSubsetCallback),
        (sparse_mlp, fs.TrainSubsetCallback),
        (mlp, fs.L1Callback),
        (mlp, lambda: fs.DistillCallback(mlp(), layers="2")),
    ],
)
def test_a_step_between_rounds_waits_no_more_than_a_plain_one(build, callback, device, count_waits):
    plain = waits_of_a_step(learner(mlp(), device), count_waits, step=2)
    assert waits_of_a_step(learner(build(), device, cbs=callback()), count_waits, step=2) <= plain


@pytest.mark.without_float64
def test_analysis_of_a_learner_that_is_still_on_the_cpu(device):
    def analyse(learn):
        curve = fs.sparsity_curve(learn, ["magnitude", "gradient"], [0, 0.5], "valid_loss")
        return [*curve.to_numpy().flat, *fs.class_separation(learn).to_numpy().flat, *fs.layer_table(learn).flops]

    there, here = on_both(convnet, device)
    assert analyse(there) == pytest.approx(analyse(here), abs=1e-3)
    for plot in (fs.plot_pattern, fs.plot_inputs, fs.plot_weights, fs.plot_scores):
        plot(there)


@pytest.mark.without_float64
def test_shrinking_and_merging(device):
    results = []
    for learn in on_both(lambda: fs.prune(mlp(), 0.9, scope="layer"), device):
        learn.fit(1, 0.05)
        merged = fs.merge_models([fs.to_sparse(learn, 0.7), learn], "abs_contribution")
        fs.remove_dead_neurons(learn).fit(1, 0.05)
        results.append([*dense_weights(learn), *dense_weights(merged)])
    assert_close(*results, **CLOSE)


class Overflow(Callback):
    """Makes the gradient infinite in some steps, for one model or for the members that `factors` marks."""

    whole_ensemble = True

    def __init__(self, steps, factors=(torch.inf,)):
        self.steps, self.factors = steps, factors

    def after_pred(self):
        if self.training and self.train_iter in self.steps and self.model.training:
            self.pred.register_hook(lambda grad: grad * grad.new_tensor(self.factors).view(-1, 1))


def in_fp16(build, device, *cbs, members=0):
    options = {"make": fs.ensemble_learner, "n": members} if members else {}
    return learner(build if members else build(), device, cbs=list(cbs), **options).to_fp16(init_scale=8.0)


@pytest.mark.parametrize("members", [0, 2])
def test_an_overflowed_gradient_is_no_score(members, device):
    overflow = Overflow(range(6), (1, torch.inf) if members else (torch.inf,))
    learn = in_fp16(mlp, device, overflow, fs.PruneCallback(0.5, "gradient", rounds=1, scope="layer"), members=members)
    model = learn.model.member_model(1) if members else deepcopy(learn.model)
    learn.fit(1)
    # Every step was skipped, so the scores are those of the first weights on the batch of the round.
    batch = list(learn.dls.train)[4 if members else 5]
    fs.prune(model.to(device), 0.5, "gradient", scope="layer", dl=[batch], loss_func=nn.CrossEntropyLoss())
    assert_close(dense_weights(learn.model.member_model(1) if members else learn), dense_weights(model), **CLOSE)


@pytest.mark.parametrize("members", [0, 2])
@pytest.mark.filterwarnings("ignore:.*never rewired")
def test_an_overflowed_gradient_grows_nothing(members, device):
    overflow = Overflow(range(6), (1, torch.inf) if members else (torch.inf,))
    learn = in_fp16(sparse_mlp, device, overflow, fs.RigLCallback(every=1), members=members)
    before = dense_weights(learn)[1] != 0
    learn.fit(1)
    unchanged = (dense_weights(learn)[1] != 0) == before
    assert unchanged.view(max(members, 1), -1).all(1).tolist() == ([False, True] if members else [True])


def test_scores_under_fp16_are_those_of_float32(device):
    model = mlp()
    model[0].bias.data += 4  # so that the first layer's gradients are too small for float16
    half, full = (learner(deepcopy(model), device) for _ in range(2))
    assert_close(fs.weight_scores(half.to_fp16(), "gradient"), fs.weight_scores(full, "gradient"), rtol=1e-3, atol=0)


@pytest.mark.parametrize("to_the_device", [False, True])
@pytest.mark.parametrize("name", ["magnitude", "rewind", "rigl", "subset"])
def test_a_run_resumes_on_the_other_side(name, to_the_device, device):
    build, callback = RUNS[name]
    first, second = on_both(build, device)[:: -1 if to_the_device else 1]
    save = Callback(after_epoch=lambda cb: cb.epoch == 0 and cb.learn.save("half"))
    first.fit(2, 0.05, cbs=[callback(), save])
    second.load("half", device=torch.device(second.dls.device)).fit(2, 0.05, cbs=callback(), start_epoch=1)
    assert_close(dense_weights(second), dense_weights(first), **CLOSE)


@pytest.mark.parametrize("cpu", [False, True])
def test_an_export_keeps_its_masks_on_either_side(cpu, device):
    learn = learner(mlp(), device, cbs=[fs.PruneCallback(0.75, scope="layer"), fs.TrainSubsetCallback(0.5)])
    learn.fit(1)
    learn.export()
    again = learner(load_learner("export.pkl", cpu=cpu).model, "cpu" if cpu else device)
    again.fit(1)
    assert fs.model_sparsity(again) == 0.75
    assert not torch.equal(dense_weights(again)[0], dense_weights(learn)[0])
