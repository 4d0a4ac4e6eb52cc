import random

import numpy as np
import pytest
import torch
from torch import nn

from fastsparana.core.devices import RandomState, as_float64, synchronize, undisturbed_randomness, upload
from fastsparana.core.memory import peak_memory


def draws(device):
    return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=device).item()


def test_every_generator_is_put_back_even_after_an_error(device):
    with pytest.raises(KeyError), undisturbed_randomness(nn.Linear(1, 1).to(device)):
        raise KeyError(inside := draws(device))
    assert draws(device) == inside


def test_a_replay_repeats_the_past_and_leaves_the_future(device):
    state = RandomState(device)
    first, second = draws(device), draws(device)
    third = RandomState(device)
    with state.replayed():
        assert draws(device) == first
    after = draws(device)
    third.restore()
    assert draws(device) == after != second


def test_an_upload_does_not_wait_and_does_not_see_later_writes(device, count_waits):
    source, uploaded = torch.arange(6).view(2, 3).T, []
    upload(source, device)
    waits = count_waits(lambda: uploaded.append(upload(source, device)))
    source.zero_()
    synchronize(device)
    assert uploaded[0].device == device and uploaded[0].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert waits == (0 if device.type == "cuda" else 1)


@pytest.mark.without_float64
def test_float64_is_there_for_a_device_without_it(device):
    assert as_float64(torch.tensor([2.0**24], device=device)) + 1 == 2**24 + 1


def test_peak_memory_is_right_when_older_blocks_are_freed_and_calls_are_nested(device):
    if device.type != "cuda":
        pytest.skip("the stand-in has no allocator")

    def block(mebibytes):
        return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device=device)

    def work():
        older.clear()
        block(6)
        assert peak_memory(lambda: block(2), device) == 2 * 2**20

    torch.cuda.empty_cache()
    older = [block(8)]
    assert peak_memory(work, "cuda") == 6 * 2**20
    weight = torch.ones(2**20, device=device, requires_grad=True)
    assert peak_memory(weight[:1].sum().backward, device) == pytest.approx(4 * 2**20, rel=0.3)
