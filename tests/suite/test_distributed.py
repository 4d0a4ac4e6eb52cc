import socket
import sys

import pytest
import torch

from tests.suite import ranks_cases
from tests.suite.processes import run_module

# These draw random numbers, or batch statistics, on each rank, so one process is not their oracle.
RANK_DEPENDENT = {
    "batchnorm",
    "batchnorm_with_a_last_batch_of_three",
    "averaged_batchnorm",
    "set",
    "dropconnect",
    "ddp:dropconnect",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", ranks_cases.__file__]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run_module("torch.distributed.run", *launch, cwd=folder, GLOO_SOCKET_IFNAME=loopback)
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("name", ranks_cases.CASES)
def test_ranks_end_identical(ranks, name):
    torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in ranks_cases.CASES if name not in RANK_DEPENDENT])
def test_two_ranks_match_one_process(ranks, name):
    torch.testing.assert_close(ranks[0][name], ranks_cases.outcome(name), rtol=1e-5, atol=1e-5)


def test_loaders_that_cannot_be_split_are_refused(ranks):
    odd, stream = ranks[0]["refusals"]
    assert "must divide" in odd
    assert "indexed dataset" in stream
