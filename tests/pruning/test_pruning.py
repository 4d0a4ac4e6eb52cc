import pickle
import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.schedule import SchedCos, SchedLin, combine_scheds, sched_lin
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.optimizer import OptimWrapper
from fastai.torch_core import params
from torch import nn
from torch.testing import assert_close

from fastsparana.pruning.analysis.statistics import SparsityMetric, model_sparsity
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.prune import hold_zeros, prune
from fastsparana.sparse.convert import sparsify, to_dense, to_sparse
from tests.pruning.cases import (
    OPTIMIZERS,
    assert_same_state,
    convnet,
    data,
    learner,
    mlp,
    nonzeros,
    state,
    weights,
)


def flat(model):
    return torch.cat([each.flatten() for each in weights(model)])


@pytest.mark.parametrize("build", [mlp, convnet])
def test_global_pruning_equals_torchs(build):
    from torch.nn.utils.prune import L1Unstructured, global_unstructured

    oracle = build(0)
    layers = [(each, "weight") for each in oracle if isinstance(each, nn.Linear | nn.Conv2d)]
    global_unstructured(layers, L1Unstructured, amount=0.6)
    assert torch.equal(flat(prune(build(0), 0.6)), flat(oracle))


def test_layer_and_neuron_ranking_keep_the_largest():
    weight = convnet(0)[4].weight.detach().flatten(1)
    for scope, floor in (
        ("layer", weight.abs().flatten().topk(48).values[-1]),
        ("neuron", weight.abs().topk(8).values[:, -1:]),
    ):
        assert torch.equal(prune(convnet(0), 0.75, scope=scope)[4].weight.flatten(1), weight * (weight.abs() >= floor))


def test_erk_and_ties_give_exact_counts():
    assert nonzeros(prune(mlp(), 0.9, distribution="erk")) == [22, 25, 13]
    assert sum(nonzeros(prune(mlp(), 0.05, score=torch.ones_like))) == 578


@pytest.mark.parametrize(("sign", "factor"), [("positive", 1), ("negative", -1)])
def test_sign_removes_only_the_smallest_of_that_sign(sign, factor):
    before, after = factor * flat(mlp(0)), factor * flat(prune(mlp(0), 0.25, sign=sign))
    assert torch.equal(before[after == 0].sort().values, before[before > 0].sort().values[:152])
    with pytest.warns(UserWarning, match=f"too few {sign}"):
        assert torch.equal(factor * flat(prune(mlp(0), 0.9, sign=sign)), before.clamp(max=0))


@pytest.mark.parametrize("scope", ["global", "layer", "neuron"])
def test_sparse_layers_prune_as_dense_ones(scope):
    sparse = sparsify(convnet(), 0.5, "uniform")
    dense = to_dense(deepcopy(sparse), keep_pruned=True)
    assert torch.equal(flat(prune(sparse, 0.75, scope=scope)), flat(prune(dense, 0.75, scope=scope)))
    assert sparse[1].nnz == nonzeros(dense)[0]


@pytest.mark.parametrize(("small", "count"), [(0, 60), (2, 80), (4, 12)])
def test_only_a_global_scope_lets_a_layer_of_small_weights_go(small, count):
    model = mlp()
    model[small].weight.data *= 1e-6
    with pytest.warns(UserWarning, match=f"'{small}' is left empty"):
        prune(deepcopy(model), 0.6, scope="global")
    before = model[small].weight.detach().abs()
    after = prune(model, 0.5)[small].weight
    assert after[before >= before.flatten().topk(count).values[-1]].all()
    assert sum(nonzeros(model)) == 304
    assert model[4].weight.any(1).all()


def test_a_small_head_stays_whole():
    model = nn.Sequential(nn.Linear(100, 400), nn.Linear(400, 20), nn.Linear(20, 2))
    model[2].weight.data *= 1e-3
    assert nonzeros(prune(model, 0.9))[2] == 40
    assert sum(nonzeros(model)) == 4804


@pytest.mark.parametrize("options", [{}, {"scope": "layer"}, {"scope": "neuron"}, {"distribution": "erk"}])
def test_no_layer_is_emptied_by_rounding(options):
    assert all(nonzeros(prune(mlp(), 0.999, **options)))
    assert all(nonzeros(sparsify(mlp(), 0.999)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pruned_weights_stay_zero_in_later_fits(name):
    learn = learner(convnet(), opt_func=OPTIMIZERS[name], wd=0.1)
    learn.fit(1, 1e-2)
    prune(learn.model, 0.5)
    learn.fit(1, 1e-2)
    assert sum(nonzeros(learn.model)) == 180
    learn.fit(2, 1e-2, cbs=PruneCallback(0.8))
    before = flat(learn.model)
    learn.fit(1, 1e-2)
    learner(learn.model, opt_func=OPTIMIZERS[name], wd=0.1).fit(1, 1e-2)
    assert torch.equal(flat(learn.model) != 0, before != 0)
    assert (flat(learn.model) != before).sum() == 72


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model)), torch.Tensor.double])
def test_masks_survive_copies_and_freezing(copy):
    model = prune(mlp().requires_grad_(False), 0.5)
    model = model.double() if copy is torch.Tensor.double else copy(model)
    learner(model.requires_grad_(True)).fit(1)
    assert sum(nonzeros(model)) == 304


def test_loading_takes_the_checkpoints_mask_and_keeps_its_weights():
    model = prune(mlp(), 0.3)
    for checkpoint, count in ((prune(mlp(), 0.75, scope="layer"), 152), (mlp(), 608)):
        model.load_state_dict(checkpoint.state_dict())
        assert_same_state(model, state(checkpoint))
        learner(model).fit(1)
        assert sum(nonzeros(model)) == count


def test_a_kept_weight_that_is_zero_survives_lr_find():
    learn = learner(mlp())
    nn.init.zeros_(learn.model[4].weight)
    prune(learn, 0.5, "random", scope="layer")
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fit(1)
    assert nonzeros(learn.model) == [120, 160, 24]


def test_hold_zeros_masks_a_freshly_loaded_model():
    fresh = mlp()
    fresh.load_state_dict(prune(mlp(), 0.5, scope="layer").state_dict())
    nn.init.zeros_(fresh[4].weight)
    learner(hold_zeros(fresh)).fit(1)
    assert nonzeros(fresh) == [120, 160, 48]


def test_the_callback_holds_loaded_zeros_but_not_those_of_an_initialiser():
    fresh, seen = mlp(), []
    fresh.load_state_dict(prune(mlp(), 0.5, scope="layer").state_dict())
    nn.init.eye_(fresh[2].weight)
    nn.init.zeros_(fresh[4].weight)
    watch = Callback(after_batch=lambda _: seen.append(nonzeros(fresh)))
    learner(fresh).fit(1, cbs=[PruneCallback(0.75, start=0.9, end=1), watch])
    assert seen[4] == [120, 320, 48]


def test_a_pruned_model_compiles_in_one_graph():
    model = prune(mlp(), 0.5)
    torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(4, 12)).sum().backward()
    assert torch.equal(model[0].weight.grad != 0, model[0].weight != 0)


@pytest.mark.parametrize(
    ("schedule", "ramp"),
    [
        (None, lambda p: 1 - (1 - p) ** 3),
        (SchedLin, lambda p: p),
        (sched_lin, lambda p: p),
        (SchedLin(0.4, 0.8), lambda p: 0.5 + p / 2),
        (SchedCos(0, 1), SchedCos(0, 1)),
        (combine_scheds([0.5, 0.5], [SchedLin(0, 0.8), SchedLin(0.8, 0.8)]), lambda p: min(2 * p, 1)),
    ],
)
def test_the_log_follows_the_schedule(schedule, ramp):
    learn = learner(mlp(), metrics=SparsityMetric())
    learn.fit(6, cbs=PruneCallback(0.8, schedule=schedule, start=1 / 6, end=5 / 6))
    expected = [0, *(0.8 * ramp(i / 4) for i in range(1, 5)), 0.8]
    assert learn.recorder.metric_names[-2] == "sparsity"
    assert [row[-1] for row in learn.recorder.values] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("width", "batches", "rounds", "expected"), [(20, 100, None, 100), (5000, 100, None, 5), (5000, 20, 10, 10)]
)
def test_the_default_rounds_of_a_large_model_are_spaced(width, batches, rounds, expected):
    learn, seen = learner(nn.Sequential(nn.Linear(12, width), nn.Linear(width, 3)), 2, data(2 * batches)), []
    watch = Callback(before_batch=lambda _: seen.append(sum(nonzeros(learn.model))))
    learn.fit(1, cbs=[PruneCallback(0.8, schedule=SchedLin, start=0, end=1, rounds=rounds), watch])
    assert len(set(seen)) == expected + 1 and seen[-1] == 3 * width


@pytest.mark.parametrize("score", ["magnitude", "gradient"])
def test_accumulation_equals_a_larger_batch(score):
    whole, parts = learner(mlp(0).double(), bs=32), learner(mlp(0).double(), bs=8, cbs=[GradientAccumulation(32)])
    for learn in (whole, parts):
        learn.fit(4, 1e-2, cbs=PruneCallback(0.8, score))
    assert_close(flat(parts.model), flat(whole.model))


@pytest.mark.parametrize("score", ["random", "gradient", "mean_contribution", "abs_contribution"])
def test_the_target_is_met_when_the_last_batch_makes_no_step(score):
    learn = learner(convnet(), cbs=[GradientAccumulation(48)])
    learn.fit(1, cbs=PruneCallback(0.8, score, end=1))
    assert sum(nonzeros(learn.model)) == 72


def test_the_same_learner_trains_on_after_to_sparse():
    learn = learner(mlp(), cbs=[PruneCallback(0.75, scope="layer")])
    learn.fit(2, 1e-2)
    x = torch.randn(5, 12)
    expected = learn.model(x)
    assert_close(to_sparse(learn, 0.7).model(x), expected)
    before = flat(learn.model)
    learn.fit(2, 1e-2)
    assert torch.equal(flat(learn.model) != before, before != 0)


class Recording(Callback):
    def before_fit(self):
        self.seen = []

    def before_batch(self):
        if self.training:
            self.seen.append(state(self.model))


@pytest.mark.parametrize(("rewind", "batch"), [(0, 0), (0.125, 2)])
@pytest.mark.parametrize("sparse", [False, True])
def test_each_round_rewinds_to_the_snapshot(rewind, batch, sparse):
    model, recording = sparsify(convnet(), 0.25 * sparse, "uniform"), Recording()
    replica = deepcopy(model)
    learn = learner(model, cbs=[recording])
    learn.fit(2, 1e-2, cbs=PruneCallback(0.75, start=0.25, end=0.75, rounds=2, rewind=rewind))
    replica.load_state_dict(recording.seen[batch])
    start = flat(replica)
    for i, count in ((8, 124), (12, 90)):
        replica.load_state_dict(recording.seen[i])
        assert (flat(replica) == start).logical_and(start != 0).sum() == flat(replica).count_nonzero() == count
        assert torch.equal(replica[2].running_mean, recording.seen[batch]["2.running_mean"])
    assert learn.opt.state[model[1].bias]["step"] == 4


def test_rewinding_refuses_a_state_that_is_live_or_of_another_model():
    model = mlp()
    before = state(model)
    for earlier, message in ((model.state_dict(), "present weights"), (convnet().state_dict(), "no '0.weight'")):
        with pytest.raises(ValueError, match=message):
            prune(model, 0.5, rewind_to=earlier)
    assert_same_state(model, before)


def test_fine_tune_leaves_frozen_layers_for_its_second_fit():
    learn = learner(mlp(), splitter=lambda model: [params(model[:4]), params(model[4])], cbs=[PruneCallback(0.75)])
    learn.freeze()
    learn.fit(1)
    assert nonzeros(learn.model) == [240, 320, 12]
    learn.fine_tune(1)
    assert model_sparsity(learn) == 0.75


@pytest.mark.parametrize("name", ["adam", "ranger", "torch_adamw"])
def test_a_sparse_model_trains_on_after_an_earlier_size_is_reloaded(name):
    learn = learner(sparsify(mlp(), 0.5, "uniform"), opt_func=OPTIMIZERS[name])
    learn.save("denser", with_opt=False)
    reload = Callback(after_fit=lambda callback: callback.learn.load("denser", with_opt=False))
    with pytest.warns(UserWarning, match="loading weights from before"):
        learn.fit(2, cbs=[PruneCallback(0.9, scope="layer"), reload])
    before = flat(learn.model)
    learn.fit(1)
    assert (flat(learn.model) != before).sum() == 304


@pytest.mark.parametrize("gradually", [False, True])
def test_zeros_hold_under_an_optimizer_that_mixes_entries(gradually):
    model = nn.Sequential(nn.Linear(12, 20, bias=False), nn.Linear(20, 3, bias=False))
    learn = learner(model if gradually else prune(model, 0.5), opt_func=partial(OptimWrapper, opt=torch.optim.Muon))
    learn.fit(2, cbs=[PruneCallback(0.5, end=0.5)] * gradually)
    assert sum(nonzeros(model)) == 150


@pytest.mark.parametrize("tracker", [SaveModelCallback, EarlyStoppingCallback])
def test_trackers_compare_only_the_epochs_at_the_full_sparsity(tracker):
    learn, states = learner(mlp()), []
    watch = Callback(after_validate=lambda _: states.append(state(learn.model)))
    with warnings.catch_warnings(action="error", category=UserWarning):
        learn.fit(6, cbs=[PruneCallback(0.75, end=0.5), tracker(min_delta=9), watch])
    assert sum(nonzeros(learn.model)) == 152
    assert_same_state(learn.model, states[2 if tracker is SaveModelCallback else 3])


def test_a_fit_that_is_cancelled_short_of_the_sparsity_warns():
    def cancel(_):
        raise CancelFitException

    with pytest.warns(UserWarning, match="stopped before"):
        learner(mlp()).fit(4, cbs=[PruneCallback(0.8), Callback(after_epoch=cancel)])


def test_a_pruned_checkpoint_is_as_small_as_a_dense_one():
    model = nn.Linear(300, 300)
    size = len(pickle.dumps(model.state_dict()))
    assert len(pickle.dumps(prune(model, 0.5).state_dict())) < size + 1000


@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 1.0},
        {"score": "size"},
        {"start": 0.9, "end": 0.5},
        {"end": 5},
        {"rounds": 0},
        {"rewind": 0.5},
        {"rewind": True},
        {"scope": "row"},
        {"scope": "global", "distribution": "erk"},
        {"sign": "+"},
        {"schedule": SchedLin(0.9, 0)},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PruneCallback(**options)
