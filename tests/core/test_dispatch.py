import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException, CancelStepException, event
from fastai.learner import Learner, load_learner
from fastai.test_utils import synth_learner
from fastcore.basics import noop
from torch import nn

from fastsparana.core.learner.dispatch import ScopedCallback, call_event
from fastsparana.core.overrides import evaluating, override_forward


class Doubling(ScopedCallback):
    @contextmanager
    def during_batch(self):
        with override_forward(self.learn.model, lambda forward, x: 2 * forward(x)):
            yield


class HearsAll(Callback):
    def __init__(self):
        self.heard = []

    def __call__(self, name):
        self.heard.append(name)


class Cancels(Callback):
    order = 5

    def before_batch(self):
        if self.iter == 1:
            raise CancelBatchException

    def before_step(self):
        if self.iter == 2:
            raise CancelStepException


def learner(*cbs, **options):
    learn = synth_learner(n_trn=4, cbs=list(cbs), **options)
    learn.logger = noop
    return learn.remove_cbs([each for each in learn.cbs if each.name == "progress"])


def is_doubled(learn, dl):
    return torch.equal(learn.get_preds(dl=dl)[0], 2 * learn.model(dl[0][0]))


def test_callbacks_get_the_events_that_fastai_gives_them():
    def heard(*cbs):
        every, log = HearsAll(), []
        names = [name for name in vars(event) if name.startswith(("before", "after"))]
        single = [Callback(**{name: lambda _, name=name: log.append(name)}) for name in names]
        learner(every, Cancels(), *single, *cbs).fit(2)
        return every.heard, log

    assert heard(ScopedCallback()) == heard()
    assert "after_cancel_step" in heard()[1]


def test_a_models_own_event_and_a_subclasss_own_dispatch_still_run():
    class Model(nn.Linear):
        calls = 0

        def after_pred(self):
            self.calls += 1

    class Counting(Learner):
        calls = 0

        def _call_one(self, name):
            self.calls += 1
            super()._call_one(name)

    def calls(kind, callback):
        learn = kind(learner().dls, Model(1, 1), nn.MSELoss(), cbs=callback)
        learn.fit(1)
        return learn.model.calls, vars(learn).get("calls")

    for kind in (Learner, Counting):
        assert calls(kind, ScopedCallback()) == calls(kind, Callback())


def test_call_event_can_be_a_subclasss_call():
    class Quick(Learner):
        __call__ = call_event

    learn = Quick(learner().dls, nn.Linear(1, 1), nn.MSELoss(), cbs=Doubling())
    learn.fit(1)
    assert is_doubled(learn, [learn.dls.one_batch()])


@pytest.mark.parametrize("how", ["export", "pickle", "deepcopy", "copy", "callback"])
def test_scopes_run_in_a_copy_and_none_of_the_dispatch_is_stored(how, tmp_path):
    learn = learner(Doubling(), path=tmp_path)
    learn.fit(1)
    dl = [learn.dls.one_batch()]
    if how == "export":
        learn.dls.new_empty = lambda: copy.copy(learn.dls)
        learn.export()
        assert b"_with_events" not in (tmp_path / "export.pkl").read_bytes()
        with pytest.warns(UserWarning, match="pickle"):
            other = load_learner(tmp_path / "export.pkl")
    elif how == "pickle":
        learn.opt = None
        assert b"learner.dispatch" not in pickle.dumps(learn)
        other = pickle.loads(pickle.dumps(learn))
    else:
        other = copy.deepcopy(learn.doubling).learn if how == "callback" else getattr(copy, how)(learn)
    assert type(other) is Learner
    assert is_doubled(other, dl) and is_doubled(learn, dl)


def test_threads_can_predict_with_one_learner():
    learn = learner(Doubling())
    inputs = [torch.full((2, 1), float(i)) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: learn.get_preds(dl=[(x,)])[0], inputs))
    torch.testing.assert_close(results, [2 * learn.model(x) for x in inputs])


def test_evaluating_returns_each_module_to_its_mode_through_its_own_method():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(1, 1), nn.Dropout().eval(), nn.LSTM(1, 1))
    with pytest.raises(KeyboardInterrupt), evaluating(model, gradients=True):
        assert model[0].merged and not torch.backends.cudnn.enabled
        raise KeyboardInterrupt
    assert [each.training for each in model] == [True, False, True]
    assert not model[0].merged and torch.backends.cudnn.enabled


def test_a_callback_that_is_not_stored_leaves_nothing_in_a_pickle():
    class Passing(ScopedCallback):
        is_stored = False

        def on_join(self):
            self.replace_on_learner("lr", 5.0)

    learn = learner(Passing(), lr=1.0)
    assert b"fastsparana" not in pickle.dumps(learn)
    assert (pickle.loads(pickle.dumps(learn)).lr, learn.lr) == (1.0, 5.0)
    assert learn.passing in learn.cbs
