"""Threads, Ctrl-C at any line, and very many members."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import torch
from fastai.basics import load_learner
from fastai.callback.all import CSVLogger, SaveModelCallback
from torch import nn

from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.snapshots import FGECallback
from tests.ensemble.support import alone, make_dls, mlp, normed_mlp, together
from tests.ensemble.test_module import Awkward
from tests.tracing import is_interrupted


class Pauses(nn.Module):
    """Stops the first call in the middle, until the test lets it go on or a moment has passed."""

    inside, resume = threading.Event(), threading.Event()

    def forward(self, x):
        if not self.inside.is_set():
            self.inside.set()
            self.resume.wait(0.2)
        return x


def pausing():
    return nn.Sequential(nn.Linear(6, 8), Pauses(), nn.BatchNorm1d(8), nn.Linear(8, 3))


SERVED = {
    "vmap": lambda dls: together(dls, pausing),
    "loop": lambda dls: together(dls, pausing, backend="loop"),
    "snapshots": lambda dls: alone(dls, pausing(), cbs=FGECallback(cycle=1)),
    "snapshots_of_members": lambda dls: together(dls, pausing, cbs=FGECallback(cycle=1)),
}


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("name", SERVED)
def test_an_export_serves_a_second_thread_while_the_first_is_inside(name):
    Pauses.inside.set()
    dls = make_dls(size=16, exportable=True)
    trained = SERVED[name](dls)
    trained.fit(2, 0.05)
    trained.export()
    learn, x = load_learner("export.pkl"), torch.randn(4, 6)
    calls = [
        torch.no_grad()(lambda: learn.model(x)),
        lambda: learn.get_preds(dl=dls.valid)[0],
        lambda: torch.cat([each.flatten().float() for each in learn.model.state_dict().values()]),
    ]
    learn.model.eval()
    expected = [call() for call in calls]
    with ThreadPoolExecutor(1) as pool:
        for first, second in [(0, 0), (0, 1), (1, 0), (1, 2), (0, 2)]:
            Pauses.inside.clear()
            Pauses.resume.clear()
            paused = pool.submit(calls[first])
            Pauses.inside.wait(10)
            torch.testing.assert_close(calls[second](), expected[second])
            Pauses.resume.set()
            torch.testing.assert_close(paused.result(), expected[first])


def interrupt_at(line, action):
    """Run `action` with a Ctrl-C at that line of the engine's, and say whether it got so far."""
    lines = count()

    def trace(frame, event, _):
        is_engines = frame.f_globals.get("__name__", "").endswith(("slots", "backends", "runner"))
        if not is_engines or frame.f_code.co_qualname.startswith(("Tally", "Slots.__init__", "Snapshot.__init__")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    return is_interrupted(action, trace)


@pytest.mark.parametrize("habit", ["none", "counts", "checkpoint"])
def test_ctrl_c_at_any_line_leaves_the_tree_its_own_tensors(habit):
    model, x = DataParallelEnsembleModule(2, partial(Awkward, habit)), torch.randn(4, 6)
    model(x), model(x)
    stacks = [*model.parameters(), *model.buffers()]
    for line in count():
        was_interrupted = interrupt_at(line, lambda: model(x).sum().backward())
        assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, stacks)), line
        assert model.stacked.calls == 0 and model.running_member is None, line
        if not was_interrupted:
            break
    assert line > 50


def test_the_choice_of_backend_does_not_depend_on_the_number_of_batches():
    model = DataParallelEnsembleModule(1000, partial(nn.Linear, 8, 2))
    model(tuple(torch.randn(1000, 32, 8)))
    assert model.backend.startswith("bmm")


@pytest.mark.parametrize(("n", "modelfn"), [(10**12, mlp), (10**7, partial(nn.Linear, 1000, 1000))])
def test_members_that_cannot_fit_are_refused_after_the_first(n, modelfn):
    with pytest.raises(ValueError, match=f"{n:,} members"):
        DataParallelEnsembleModule(n, iter([modelfn()]).__next__)


def test_comparing_members_is_no_epoch_to_loggers_and_trackers():
    learn = together(make_dls(), normed_mlp, data="kfold", cbs=[CSVLogger(), SaveModelCallback()])
    learn.model.sync_members()
    learn.fit(2)

    def traces():
        files = [(learn.path / name).read_bytes() for name in ("history.csv", "models/model.pth")]
        return files, list(learn.recorder.values), learn.save_model.best, learn.dls.train.rng.getstate()

    before = traces()
    learn.member_scores(), learn.member_preds(), learn.oof_scores(), learn.greedy_soup()
    assert traces() == before
    learn.member(1).fit(1)
    assert traces()[:3] == before[:3] and (learn.path / "models/model_member1.pth").exists()
