import pytest
import torch

from fastsparana.demo import contests
from fastsparana.demo.contest import first_steps, on_default_device

CONTESTS = {
    "ensemble": contests.ensemble_contest,
    "sbp": contests.sbp_contest,
    "sparse": contests.sparse_contest,
    "trees": contests.trees_contest,
}


@pytest.mark.parametrize("name", CONTESTS)
def test_both_contenders_train_on_the_default_device(name, device):
    contest = CONTESTS[name]()
    for contender in (contest.baseline, contest.plugin):
        learn = on_default_device(contender)[0]
        last = list(learn.model.parameters())[-1]
        before = last.detach().clone()
        first_steps([learn])
        assert last.device == device
        assert not torch.equal(last, before)
    if contest.draw is not None:
        contest.draw(learn)
