from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F

import fastsparana.all as fs
from tests.suite import oracle, techniques
from tests.suite.techniques import PRUNED, SPARSE, SPARSITY, SUBSET, TECHNIQUES

# The pairs that have no meaning, and words from the reason that each is given.
REFUSED = {
    ("trees", "sbp"): "name the modules|modules=",
    ("swa", "ema"): "one average",
}
PAIRS = [pair for pair in combinations(TECHNIQUES, 2) if pair not in REFUSED]


def share(layers, chosen):
    return torch.cat([chosen(name).flatten() for name in layers]).float().mean().item()


@pytest.mark.parametrize("names", [(name,) for name in TECHNIQUES] + PAIRS, ids="+".join)
def test_training_matches_plain_torch(names, monkeypatch):
    monkeypatch.setattr(F, "dropout", oracle.smooth_dropout)
    learn = techniques.build(*names, sbp=partial(fs.SBPCallback, 0.5, sampler=techniques.fixed_frames))
    recording = oracle.Recording()
    learn.fit(4, cbs=recording)

    members = oracle.replay(names, learn.dls, recording, fs.TreeLoss() if "trees" in names else F.cross_entropy)
    final = oracle.dense_weights(learn.model)
    torch.testing.assert_close(final, [each.average or each.weights for each in members], rtol=1e-4, atol=1e-5)
    x = learn.dls.valid.one_batch()[0]
    x = replace(x, every_node=False) if "trees" in names else x
    expected = torch.stack([each.predict(x) for each in members]).mean(0)
    torch.testing.assert_close(learn.get_preds()[0].as_subclass(torch.Tensor), expected, rtol=1e-4, atol=1e-5)

    # The oracle follows the run's masks, so check that there were masks to follow.
    layers, first, last = members[0].layers, recording.first[0], recording.steps[-1][-1][0]
    zeros = PRUNED if "prune" in names else SPARSITY if SPARSE & set(names) else 0
    assert share(layers, lambda name: final[0][name] == 0) == pytest.approx(zeros, abs=0.02)
    grown = any(((first[name] == 0) & (step[-1][0][name] != 0)).any() for name in layers for step in recording.steps)
    assert grown == bool({"rigl", "set"} & set(names))
    if "subset" in names:
        assert 0 < share(layers, lambda name: (first[name] != last[name]) & (last[name] != 0)) <= SUBSET + 0.01


@pytest.mark.parametrize("names", REFUSED, ids="+".join)
def test_a_pair_without_meaning_is_refused_before_training(names):
    learn = techniques.build(*names)
    before = oracle.dense_weights(learn.model)
    with pytest.raises((ValueError, TypeError), match=REFUSED[names]):
        learn.fit(4)
    torch.testing.assert_close(oracle.dense_weights(learn.model), before, rtol=0, atol=0)
