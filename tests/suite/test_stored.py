"""Learners that release 0.1 exported, which between them hold every callback."""

from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner

from tests.suite import techniques

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("name", ["dense_v1", "sparse_v1", "ensemble_v1"])
@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_stored_export_predicts_the_same_and_trains_on(name):
    learn, dls = load_learner(STORED / f"{name}.pkl"), techniques.clip_dls()
    expected = torch.load(STORED / "predictions.pt", weights_only=True)[name]
    torch.testing.assert_close(learn.get_preds(dl=dls.valid)[0], expected, rtol=1e-5, atol=1e-6)
    learn.dls = dls
    learn.fit(4)
    assert not torch.allclose(learn.get_preds()[0], expected)
