import pytest
import torch
from fastai.learner import AvgSmoothLoss


@pytest.fixture
def float64(monkeypatch):
    # fastai averages the loss in float32, with a lerp that refuses any other type.
    monkeypatch.setattr(AvgSmoothLoss, "reset", lambda self: vars(self).update(count=0, val=torch.zeros(())))
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
