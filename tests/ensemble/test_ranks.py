"""2 ranks of 4 members against 1 process of 8."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ensemble.spread import SCENARIOS, run
from tests.ensemble.support import mlp

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*launcher, *loopback, "-m", "tests.ensemble.spread"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.filterwarnings("ignore:Averaging members")
@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_of_four_match_one_of_eight(ranks, name):
    expected = run(name, slice(8))
    for results in ranks:
        torch.testing.assert_close(results[name]["state"], expected["state"], atol=1e-5, rtol=0)
        assert name == "apart" or results[name]["log"] == pytest.approx(expected["log"], abs=1e-5)


def test_ranks_communicate_only_to_average(ranks):
    one_sum = ("all_reduce", 4 * sum(p.numel() for p in mlp().parameters()) + 4)
    assert ranks[0]["apart"]["calls"] == []
    for name, n_averages in {"weights": 2, "gradients": 4}.items():
        calls = ranks[0][name]["calls"]
        assert [call for call in calls if call[0] == "all_reduce"] == [one_sum] * n_averages
        assert sum(call[0] == "all_gather_object" for call in calls) == 2 + 2  # epoch lengths, and each epoch's log


def test_each_rank_keeps_its_own_files_after_the_block(ranks):
    assert not torch.equal(ranks[0]["files"][0], ranks[1]["files"][0])
    for trained, loaded, exported in (each["files"] for each in ranks):
        assert torch.equal(loaded, trained) and torch.equal(exported, trained)


def test_distributed_data_parallel_is_refused(ranks):
    assert "would overwrite" in ranks[1]["refusal"]
