"""These tests run on the device that `--device` names, and are not collected without it.

They need a process of their own, since the stand-in cannot be unregistered.
"""

import warnings
from contextlib import nullcontext

import pytest
import torch
from fastai.torch_core import set_seed


@pytest.fixture(autouse=True)
def device(request):
    """The device under test, which is also fastai's default and the target of `to_fp16`."""
    is_cuda = request.config.getoption("device") == "cuda"
    if is_cuda:
        torch.backends.cudnn.allow_tf32 = False
        card = nullcontext(torch.device("cuda", 0))
    else:
        from tests.devices import standin

        card = standin.card(float64=not request.node.get_closest_marker("without_float64"))
    with card as device:
        set_seed(0)
        yield device


@pytest.fixture
def count_waits(device):
    """Counts how often a function makes the host wait for the device, to read from it or to upload to it."""

    def on_the_standin(action):
        from tests.devices import standin

        with standin.counted() as counts:
            action()
        return counts["syncs"] + counts["uploads"]

    def on_cuda(action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                action()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    return on_cuda if device.type == "cuda" else on_the_standin


@pytest.fixture
def steady_waits(count_waits):
    """Fits a Learner for an epoch, and counts the waits of its third and fourth steps."""

    def count(learn):
        waits, one_batch = [], learn.one_batch

        def all_batches():
            learn.n_iter, batches = len(learn.dl), enumerate(learn.dl)
            waits.extend(count_waits(lambda: one_batch(*next(batches))) for _ in range(learn.n_iter))

        learn.all_batches = all_batches
        learn.fit(1)
        return sum(waits[2:4])

    return count
