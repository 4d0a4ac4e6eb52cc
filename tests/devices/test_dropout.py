from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from fastsparana.dropout import BackdropCallback, DropConnectCallback, DropoutCallback
from tests.devices.support_single import learner, state, waits_per_step

CALLBACKS = pytest.mark.parametrize("callback", [DropoutCallback, DropConnectCallback, BackdropCallback])


class Mixed(nn.Module):
    """Has a layer that reads both the input and a hidden activation, a parametrized one, and a recurrent one."""

    def __init__(self):
        super().__init__()
        self.step, self.rnn, self.head = nn.Linear(8, 8), nn.LSTM(8, 8, 2), weight_norm(nn.Linear(8, 3))

    def twice(self, x):
        return self.step(self.step(x).tanh())

    def forward(self, x):
        hidden = checkpoint(self.twice, x, use_reentrant=False)
        return self.head(self.rnn(hidden.expand(2, -1, -1).contiguous())[0][-1])


@CALLBACKS
@pytest.mark.without_float64
@pytest.mark.filterwarnings("error:RNN module weights")
def test_training_is_that_of_the_cpu_under_the_same_masks(device, callback, monkeypatch):
    def masked_from_the_cpu(x, p, *_):
        return x * torch.bernoulli(torch.full(x.shape, 1 - p)).to(x.device) / (1 - p)

    monkeypatch.setattr(F, "dropout", masked_from_the_cpu)
    ours, cpus, plain = (
        learner(device, callback(), build=Mixed),
        learner("cpu", callback(), build=Mixed),
        learner("cpu", build=Mixed),
    )
    for learn in (ours, cpus, plain):
        torch.manual_seed(1)
        learn.fit(2)
    torch.testing.assert_close(state(ours), state(cpus), rtol=1e-3, atol=1e-5)
    assert not torch.allclose(state(cpus)["rnn.weight_hh_l1"], state(plain)["rnn.weight_hh_l1"], rtol=0, atol=1e-5)


@CALLBACKS
def test_a_step_waits_no_more_than_a_plain_one(device, count_waits, callback):
    plain = waits_per_step(count_waits, partial(learner, device))
    assert waits_per_step(count_waits, lambda **size: learner(device, callback(), **size)) <= plain


@CALLBACKS
@pytest.mark.parametrize("options", [{}, {"build": Mixed}], ids=["mlp", "mixed"])
def test_fp16_at_rate_zero_trains_as_a_plain_learner(device, callback, options):
    ours, plain = (learner(device, *cbs, **options).to_fp16(init_scale=8.0) for cbs in ([callback(0.0)], []))
    for learn in (ours, plain):
        learn.fit(2)
    torch.testing.assert_close(state(ours), state(plain), rtol=1e-3, atol=1e-4)


@CALLBACKS
def test_fp16_learns_under_masks(device, callback):
    learn = learner(device, callback(0.2)).to_fp16(init_scale=8.0)
    learn.fit(6)
    assert learn.recorder.losses[-1] < learn.recorder.losses[0]
