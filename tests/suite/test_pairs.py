from itertools import combinations

import pytest
import torch

from tests.suite import oracle, techniques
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
