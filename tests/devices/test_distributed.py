"""`distributed_ctx` on one rank: with NCCL on CUDA, and on the stand-in with gloo, which takes only its CPU tensors."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from fastai.callback.training import GradientAccumulation
from torch import nn

import fastsparana.distributed.context  # noqa: F401
from fastsparana.averaging.trajectory import EMACallback
from tests.devices.support_single import learner, state, waits_per_step


@pytest.fixture(autouse=True)
def one_rank(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    if device.type != "cuda":
        reduce, gather = dist.all_reduce, dist.all_gather
        monkeypatch.setattr(dist, "all_reduce", lambda t, *rest: reduce(t, *rest) if t.is_cpu else None)
        monkeypatch.setattr(
            dist, "all_gather", lambda to, t, *rest: gather(to, t, *rest) if t.is_cpu else to[0].copy_(t)
        )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def shared(learn):
    fit = learn.fit

    def fit_in_the_block(*args):
        with learn.distributed_ctx():
            fit(*args)

    learn.fit = fit_in_the_block
    return learn


class Table(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(1))


@pytest.mark.without_float64
@pytest.mark.parametrize("options", [{}, {"build": partial(Table, 8, 3, sparse=True)}], ids=["dense", "rows"])
def test_one_rank_trains_as_the_cpu_does_alone(device, options):
    ours, cpus = (learner(each, EMACallback(), GradientAccumulation(16), **options) for each in (device, "cpu"))
    shared(ours).fit(2)
    cpus.fit(2)
    torch.testing.assert_close(state(ours), state(cpus), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(ours.get_preds()[0], cpus.get_preds()[0], rtol=1e-3, atol=1e-4)


def test_fp16_trains_as_it_does_alone_and_skips_the_same_steps(device):
    ours, plain = (learner(device).to_fp16(init_scale=2.0**20) for _ in range(2))
    shared(ours).fit(3)
    plain.fit(3)
    torch.testing.assert_close(state(ours), state(plain), rtol=1e-3, atol=1e-4)
    assert not torch.equal(state(ours)["0.weight"], state(learner(device))["0.weight"])


def test_a_step_waits_no_more_than_a_plain_one(device, count_waits):
    plain = waits_per_step(count_waits, partial(learner, device))
    assert waits_per_step(count_waits, lambda **size: shared(learner(device, **size))) <= plain
