"""tabular_ensemble on the device."""

import pytest
import torch
from fastai.tabular.all import load_learner, tabular_learner

from fastsparana.tabular.learner import tabular_ensemble
from tests.ensemble.support import quiet
from tests.tabular.test_learner import fitted, frame, loaders

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable", "ignore:load_learner")


@pytest.mark.without_float64
@pytest.mark.parametrize(("y", "folds"), [("label", None), ("x", None), ("label", 2)])
def test_a_fit_is_that_of_the_cpu_and_its_export_predicts_there(device, y, folds, monkeypatch):
    monkeypatch.setattr("fastsparana.ensemble.muon._has_fast_bfloat16", lambda _: False)
    df, options = frame(120), {"n": 2, "folds": folds, "ranges": {"dropout": (0, 0)}}
    here, there = (fitted(loaders(df, y, ["noise", "amount"], device=each), 2, **options) for each in ("cpu", device))
    expected = here.get_preds()[0]
    assert next(there.model.parameters()).device == device
    torch.testing.assert_close(there.get_preds()[0], expected, atol=2e-3, rtol=0)
    assert there.permutation_importance(repeats=1).index[0] in ("amount", "kind")
    there.export()
    loaded = quiet(load_learner("export.pkl"))
    torch.testing.assert_close(loaded.get_preds(dl=loaded.dls.test_dl(df.head(30)))[0], expected, atol=2e-3, rtol=0)


def test_a_steady_step_waits_no_more_than_a_tabular_learners(device, steady_waits):
    dls = loaders(frame(200), device=device, bs=32)

    def waits_of_two_steps(learn):
        return steady_waits(quiet(learn))

    assert waits_of_two_steps(tabular_ensemble(dls, n=2, width=16)) <= waits_of_two_steps(tabular_learner(dls))
