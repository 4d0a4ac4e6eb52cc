"""An exception or Ctrl-C at any event leaves no patch behind, and a model that trains on."""

import pickle

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn

import fastsparana.all as fs
from tests.suite import techniques

EVENTS = """
before_fit before_epoch before_train before_batch after_pred after_loss before_backward after_backward before_step
after_step after_batch after_train before_validate after_validate after_epoch after_fit
""".split()  # noqa: SIM905
COMBINATIONS = [(name,) for name in techniques.TECHNIQUES] + [("ensemble", "sbp", "rigl", "dropconnect", "ema")]


def patches(learn):
    """Everything that a callback could have hung on the model, the loaders, the optimizer or a callback."""
    found = [type(each) for each in learn.dls.loaders]
    for owner in (learn, learn.opt, *learn.cbs):
        found.append({name for name in getattr(owner, "__dict__", ()) if callable(getattr(type(owner), name, None))})
    for name, module in learn.model.named_modules():
        hooks = [len(value) for key, value in vars(module).items() if "hooks" in key and "state_dict" not in key]
        parameters = [(type(p), len(p._backward_hooks or ())) for p in module.parameters(recurse=False)]
        flags = getattr(module, "sparse", None), getattr(module, "loop_reason", None)
        found.append((name, type(module), "forward" in vars(module), hooks, parameters, flags))
    return found


def raising(error, event, after_steps):
    def method(callback):
        if callback.train_iter >= after_steps or event == "before_fit":
            raise error("stop")

    return Callback(**{event: method})


def interrupt_in_backward(callback):
    def stop(gradient):
        raise KeyboardInterrupt

    callback.learn.loss_grad.register_hook(stop)


def interruptions():
    for i, event in enumerate(EVENTS):
        error = (KeyboardInterrupt, ZeroDivisionError)[i % 2]
        # The third step is the one on which members average and layers rewire.
        yield error, raising(error, event, after_steps=2)
    yield KeyboardInterrupt, Callback(before_backward=interrupt_in_backward)


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_a_whole_fit_leaves_nothing_behind_but_the_masks_of_pruning(names):
    learn = techniques.build(*names)
    untouched = patches(learn)
    learn.fit(2)
    if "prune" in names:
        assert patches(learn) != untouched
        fs.release_zeros(learn)
    assert patches(learn) == untouched


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
@pytest.mark.filterwarnings("ignore:.*(rewired|stopped before)")
def test_an_interrupted_fit_leaves_nothing_behind(names):
    finished = techniques.build(*names)
    finished.fit(2)
    for error, interruption in interruptions():
        learn = techniques.build(*names)
        untouched = patches(learn)
        with pytest.raises(error):
            learn.fit(2, cbs=interruption)
        # A layer that has been pruned keeps its mask for good, as it does after a whole fit.
        for found, *allowed in zip(patches(learn), untouched, patches(finished), strict=True):
            assert found in allowed, vars(interruption)
        assert torch.is_grad_enabled()
        assert not torch.overrides._get_current_function_mode_stack()
        pickle.loads(pickle.dumps(learn.model))

        before = nn.utils.parameters_to_vector(learn.model.parameters()).abs().sum()
        learn.fit(2)
        after = nn.utils.parameters_to_vector(learn.model.parameters()).abs().sum()
        assert after.isfinite()
        assert after != before
        assert patches(learn) == patches(finished), vars(interruption)
