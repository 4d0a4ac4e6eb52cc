import socket
import sys

import pytest
import torch
from fastai.learner import load_learner

from tests.suite import ranks_cases, real_jobs
from tests.suite.processes import run_module

pytestmark = pytest.mark.slow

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
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) | {"folder": folder} for rank in range(2)]


@pytest.mark.parametrize("name", ranks_cases.CASES)
def test_ranks_end_identical(ranks, name):
    torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in ranks_cases.CASES if name not in RANK_DEPENDENT])
def test_two_ranks_match_one_process(ranks, name):
    torch.testing.assert_close(ranks[0][name], ranks_cases.outcome(name), rtol=1e-5, atol=1e-5)


def weighted_mean(predictions, votes):
    return sum(each * vote for each, vote in zip(predictions, votes, strict=True)) / sum(votes)


def test_each_rank_selects_among_its_own_members_of_a_table_and_resumes(ranks):
    first, second = (each["table"] for each in ranks)
    assert not torch.allclose(first["members"], second["members"])
    for own in (first, second):
        torch.testing.assert_close(own["own"], weighted_mean(own["members"], own["votes"]))
        torch.testing.assert_close(own["resumed"], own["own"])
        assert own["all_votes"] == first["votes"] + second["votes"]


def test_the_ranks_select_one_ensemble_among_all_members_of_a_table(ranks):
    first, second = (each["table"] for each in ranks)
    members, rows = torch.cat([first["members"], second["members"]]), real_jobs.frame()[:60]
    errors = (torch.cat([members, first["best"][None]])[..., 0] - torch.tensor(rows.y)).square().mean(1)
    assert errors[:8].argmin() in first["chosen"] and errors[8] <= errors[:8].min()
    torch.testing.assert_close(first["best"], weighted_mean(members[first["chosen"]], first["best_votes"]))
    torch.testing.assert_close(second["best"], first["best"], rtol=0, atol=0)
    loaded = load_learner(ranks[0]["folder"] / "table.pkl")
    torch.testing.assert_close(loaded.get_preds(dl=loaded.dls.test_dl(rows))[0], first["best"])


def test_loaders_that_cannot_be_split_are_refused(ranks):
    odd, stream = ranks[0]["refusals"]
    assert "must divide" in odd
    assert "indexed dataset" in stream
