"""A run that is saved, then resumed in a new process, matches the uninterrupted one, and its export loads there."""

import contextlib

import pytest
import torch
from fastai.callback.core import Callback
from fastcore.foundation import L

import fastsparana.all as fs
from tests.suite import resuming
from tests.suite.exported import predict
from tests.suite.processes import run_module
from tests.suite.real_jobs import JOBS, frame
from tests.suite.techniques import TECHNIQUES

pytestmark = pytest.mark.slow

COMBINED = ["ensemble+rigl+ema", "averaging+prune+swa", "trees+set+ema", "sbp+prune+rigl+dropout+swa", "subset+rigl"]
WITH_MEMBERS = ["folds+prune", "folds+trees", "stopping+ema", "stopping+swa", "stopping+averaging", "stopping+prune"]
RUNS = [*TECHNIQUES, *COMBINED, *WITH_MEMBERS, "distill+sbp", *JOBS]


class SaveHalfWay(Callback):
    order = 61  # SaveModelCallback's

    def __init__(self, file):
        self.file = file

    def after_epoch(self):
        if self.epoch == resuming.SAVED_EPOCHS - 1:
            self.learn.save(self.file)


def whole_run(name):
    learn = resuming.learner(name)
    result = resuming.finish(learn, cbs=[SaveHalfWay(name)])
    if name.startswith("table"):
        item = frame().iloc[0]
    else:
        item = fs.Tree.parse("(3 (x MAX) (3 3))") if "trees" in name else learn.dls.valid.one_batch()[0]
    learn.export(f"{name}.pkl")
    torch.save((item, predict(learn, item)), f"{name}.pt")
    return result


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    torch.manual_seed(0)
    with contextlib.chdir(folder):
        whole = {name: whole_run(name) for name in RUNS}
    run_module("tests.suite.resuming", "resumed.pt", cwd=folder)
    return whole, torch.load(folder / "resumed.pt", weights_only=False), folder


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_matches_the_uninterrupted_one(runs, name):
    whole, resumed, _ = runs
    assert not isinstance(resumed[name], str), resumed[name]
    torch.testing.assert_close(resumed[name], whole[name], rtol=1e-5, atol=1e-6)


def test_the_exports_predict_the_same_in_a_new_process(runs):
    run_module("tests.suite.exported", cwd=runs[2])
    assert len((runs[2] / "checked.txt").read_text().split()) == len(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_holds_no_class_of_this_package(runs, name):
    needed = torch.serialization.get_unsafe_globals_in_checkpoint(runs[2] / "models" / f"{name}.pth")
    # fastai's optimizer stores its own list class and NumPy scalars, and allows them when it loads.
    assert [each for each in needed if not each.startswith(("numpy", L.__module__))] == []
