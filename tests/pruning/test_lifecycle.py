import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner
from torch import nn
from torch.testing import assert_close

from fastsparana.pruning.analysis.separation import SeparationCallback
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.penalty import L1Callback
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.pruning.subsets import TrainSubsetCallback
from fastsparana.sparse.convert import sparsify
from fastsparana.sparse.patches import WeightPatch
from tests.pruning import resumable
from tests.pruning.cases import assert_same_state, data, learner, mlp, nonzeros, state

STORED = Path(__file__).parent / "stored"
CALLBACKS = {
    "prune": lambda: PruneCallback(0.8, "abs_contribution", scope="layer", rounds=4),
    "rigl": lambda: RigLCallback(every=2),
    "set": lambda: SETCallback(every=2),
    "subset": lambda: TrainSubsetCallback(0.3, "gradient"),
    "l1": L1Callback,
    "separation": SeparationCallback,
}


def half_sparse(name):
    return learner(sparsify(mlp(0), {"0": 0.6}), cbs=[CALLBACKS[name]()])


@pytest.mark.parametrize("name", CALLBACKS)
def test_lr_find_predictions_and_a_reload_leave_no_trace(name):
    plain, probed = half_sparse(name), half_sparse(name)
    for _ in range(2):
        before = state(probed.model)
        probed.lr_find(num_it=10, show_plot=False, suggest_funcs=None)
        probed.get_preds(dl=probed.dls.valid)
        probed.save("now")
        probed.load("now")
        assert_same_state(probed.model, before)
        for learn in (plain, probed):
            torch.manual_seed(1)
            learn.fit_one_cycle(1, 1e-2)
        assert_same_state(probed.model, state(plain.model))


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("event", ["after_pred", "after_step"])
def test_an_interruption_leaves_nothing_behind(name, event):
    def interrupt(callback):
        if callback.train_iter:
            raise KeyboardInterrupt

    learn = half_sparse(name)
    before = [(type(each), set(vars(each))) for each in learn.model]
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Callback(**{event: interrupt}))
    assert [(type(each), set(vars(each))) for each in learn.model] == before
    assert not any(each._forward_hooks for each in learn.model)
    interrupted = learn.model[2].weight.clone()
    learn.fit(1)
    assert not torch.equal(learn.model[2].weight, interrupted)


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("name", CALLBACKS)
def test_an_exported_learner_predicts_and_keeps_its_masks(name):
    learn, (x, _) = half_sparse(name), data(4)
    learn.fit(1)
    learn.dls.new_empty = lambda: None
    learn.export()
    model = load_learner("export.pkl", cpu=False).model
    assert torch.equal(model(x), learn.model(x))
    learner(model).fit(1)
    assert nonzeros(model)[1:] == nonzeros(learn.model)[1:]


@pytest.mark.parametrize("kind", [PruneCallback, TrainSubsetCallback])
def test_a_pickled_callback_holds_no_data(kind):
    assert len(pickle.dumps(kind(score="abs_contribution", dl=[data(1000)]))) < 2000


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("name", CALLBACKS)
def test_an_export_made_during_a_fit_holds_nothing_of_that_fit(name):
    learn = half_sparse(name)
    learn.dls.new_empty = lambda: None
    learn.fit(1, cbs=Callback(after_epoch=lambda callback: callback.learn.export()))
    assert b"LayerWeights" not in Path("export.pkl").read_bytes()
    assert_same_state(load_learner("export.pkl", cpu=False).model, state(learn.model))


class SaveHalfway(Callback):
    def __init__(self, file):
        self.file = file

    def after_epoch(self):
        if self.epoch == 1:
            self.learn.save(self.file)
            torch.save(torch.get_rng_state(), f"{self.file}.rng")


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_matches_the_uninterrupted_one():
    expected = {}
    for name, build in resumable.RUNS.items():
        learn, callbacks = build()
        learn.fit_one_cycle(4, 2e-2, cbs=[*callbacks, SaveHalfway(name)])
        expected[name] = state(learn.model)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-m", resumable.__name__], env=environment, check=True)
    assert_close(torch.load("finished.pt"), expected, rtol=0, atol=0)


def test_resuming_without_the_optimizer():
    learn = learner(mlp())
    learn.fit(4, cbs=[PruneCallback(0.8), SaveHalfway("pruned")])
    fresh = learner(mlp()).load("pruned", with_opt=False)
    pruned = fresh.model[2].weight == 0
    with pytest.raises(ValueError, match="with_opt=True"):
        fresh.fit(4, cbs=TrainSubsetCallback(), start_epoch=2)
    fresh.fit(4, cbs=PruneCallback(0.8), start_epoch=2)
    assert not fresh.model[2].weight[pruned].any()
    assert sum(nonzeros(fresh.model)) == 122


def test_a_new_fit_after_loading_keeps_the_saved_masks():
    learn = learner(mlp())
    learn.fit(1, cbs=PruneCallback(0.75, scope="layer"))
    learn.save("pruned")
    fresh = learner(mlp()).load("pruned")
    fresh.fit(1, 0.1, cbs=PruneCallback(0.5, scope="layer"))
    assert torch.equal(fresh.model[0].weight == 0, learn.model[0].weight == 0)


def stored_model():
    """The model of the stored files, whose masks keep every third weight. The first of those is zero."""
    model = nn.Sequential(nn.Linear(12, 3))
    model[0].weight.data, model[0].bias.data = torch.arange(36.0).view(3, 12) / 64, torch.zeros(3)
    return model


KEPT = (torch.arange(36) % 3 == 0).view(3, 12)


def test_a_stored_patch():
    model = WeightPatch.load(STORED / "patch_v1.pth").apply(stored_model())
    assert torch.equal(model[0].weight, stored_model()[0].weight - KEPT.float())


@pytest.mark.parametrize("resumed", [False, True])
def test_a_stored_mask(resumed):
    learn = learner(stored_model(), path=STORED, model_dir=".")
    if resumed:
        learn.load("pruned_v1").fit(2, cbs=PruneCallback(2 / 3, end=0.5, rounds=1), start_epoch=1)
    else:
        learn.fit(1, cbs=PruneCallback(0.5))
        learn.load("pruned_v1").fit(1)
    assert torch.equal(learn.model[0].weight != 0, KEPT)


def test_a_stored_pickle_of_a_pruned_model():
    model = torch.load(STORED / "pruned_model_v1.pkl", weights_only=False)
    learner(model).fit(1)
    assert torch.equal(model[0].weight != 0, KEPT)


def test_a_stored_subset():
    learn = learner(stored_model(), path=STORED, model_dir=".").load("subset_v1")
    learn.fit(2, cbs=TrainSubsetCallback(), start_epoch=1)
    assert torch.equal(learn.model[0].weight != stored_model()[0].weight, KEPT)


def test_a_stored_rewiring_schedule():
    learn = learner(sparsify(stored_model(), 0.5), path=STORED, model_dir=".").load("rewired_v1")
    seen = []
    watcher = Callback(before_step=lambda cb: seen.append(cb.model[0].col_indices.tolist()))
    learn.fit(2, cbs=[RigLCallback(every=5, end=1, anneal=False), watcher], start_epoch=1)
    # 8 steps were saved, so the next rounds follow steps 10 and 15.
    assert [i for i in range(1, 8) if seen[i] != seen[i - 1]] == [2, 7]
