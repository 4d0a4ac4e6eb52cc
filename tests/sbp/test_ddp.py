"""SBP inside torch's DistributedDataParallel, with two processes. Run as a script, this file is one of them."""

import copy
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import KINDS, shaken
from tests.sbp.oracles import assert_same, oracle, step

pytestmark = pytest.mark.slow


def one_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.set_default_dtype(torch.float64)
    options = ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True})
    for kind, sampler, option in product(("video", "timm ViT", "swin"), ("uniform", "diverse_gradient"), options):
        torch.manual_seed(rank)
        model, inputs = KINDS[kind](0.1)
        wrapped = DistributedDataParallel(shaken(model), **option)
        reference = copy.deepcopy(model)
        for seed in (rank, rank + 2):
            with stochastic_backprop(wrapped, sampler=sampler) as sbp:
                step(wrapped, inputs, seed)
            with oracle(reference, sbp.kept):
                step(reference, inputs, seed)
            expected = torch.cat([each.grad.flatten() for each in reference.parameters()]) / 2
            dist.all_reduce(expected)
            assert_same(torch.cat([each.grad.flatten() for each in model.parameters()]), expected)
    dist.destroy_process_group()


@pytest.mark.slow
def test_gradients_are_the_mean_of_the_ranks_oracles(tmp_path):
    root, environment = Path(__file__).parents[2], os.environ | {"OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    commands = [[sys.executable, "-m", "tests.sbp.test_ddp", str(rank), str(tmp_path / "store")] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=root, env=environment) for command in commands]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2])
