from itertools import combinations

import pytest
import torch
from fastai.optimizer import SGD

import fastsparana.all as fs
from tests.sbp.oracles import OracleCallback, assert_same, trained
from tests.suite import oracle, real_jobs, techniques
from tests.suite.techniques import TECHNIQUES

# The pairs that have no meaning, and words from the reason that each is given.
REFUSED = {
    ("trees", "sbp"): "name the modules|modules=",
    ("swa", "ema"): "one average",
}
PAIRS = [pair for pair in combinations(TECHNIQUES, 2) if pair not in REFUSED]


@pytest.mark.parametrize("names", [(name,) for name in TECHNIQUES] + PAIRS, ids="+".join)
def test_training_matches_plain_torch(names, monkeypatch):
    oracle.train_and_compare(names, monkeypatch)


@pytest.mark.parametrize("names", REFUSED, ids="+".join)
def test_a_pair_without_meaning_is_refused_before_training(names):
    learn = techniques.build(*names)
    before = oracle.dense_weights(learn.model)
    with pytest.raises((ValueError, TypeError), match=REFUSED[names]):
        learn.fit(4)
    torch.testing.assert_close(oracle.dense_weights(learn.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("distill", [False, True], ids=["alone", "distilled"])
@pytest.mark.parametrize("stored_sparse", [False, True], ids=["masked", "sparse"])
def test_sbp_on_a_pruned_transformer_matches_its_oracle(stored_sparse, distill):
    def fit(callback):
        torch.manual_seed(0)
        learn = real_jobs.transformer_learner(distill=distill)
        learn.model.double()
        if distill:
            learn.distill.teacher.model.double()
        if stored_sparse:
            fs.sparsify(learn, 0.5, layers=[each for each in learn.model.modules() if type(each) is torch.nn.Linear])
        zeros, learn.opt_func, learn.lr = fs.model_sparsity(learn.model), SGD, 0.1
        state = trained(learn, [callback])
        assert fs.model_sparsity(learn.model) == zeros > 0.2
        return state

    sbp = fs.SBPCallback(0.5)
    assert_same(fit(sbp), fit(OracleCallback(sbp.kept_history)))
    assert all(len(kept) and not all(mask.all() for mask in kept.values()) for kept in sbp.kept_history)


def test_selected_members_are_never_those_from_before_pruning_ended():
    learn = techniques.build("ensemble", "prune", lr=0)
    learn.fit(8, cbs=fs.SelectMembersCallback(patience=1))
    assert [fs.model_sparsity(each) for each in learn.model.models()] == pytest.approx([0.75] * 2, abs=0.02)
