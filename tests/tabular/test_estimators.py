"""The scikit-learn classifier and regressor."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastsparana.tabular.estimators import TabularEnsembleClassifier, TabularEnsembleRegressor
from tests.tabular.test_learner import frame

SMALL = {"n": 2, "folds": 2, "epochs": 15, "random_state": 0}


def test_a_frame_with_every_kind_of_column(capsys):
    df = frame(200)
    X = pd.DataFrame(
        {
            "when": pd.Timestamp("2024-01-01", tz="CET") + pd.to_timedelta(df.x, unit="h"),
            "kind": df.kind.astype("category"),
            "count": pd.array([None, *range(199)], dtype="Int64"),
            "mixed": [1, "one", None, 2.5] * 50,
            "flag": df.noise > 0,
        }
    ).set_axis([7] * 200)
    before = torch.get_rng_state()
    model = TabularEnsembleClassifier(**SMALL).fit(X, df.label)
    probabilities = model.predict_proba(X)
    assert torch.equal(torch.get_rng_state(), before)
    assert capsys.readouterr().out == ""
    assert model.classes_.tolist() == ["high", "low"]
    assert model.score(X, df.label) > 0.9
    renumbered = X.assign(kind=X.kind.cat.reorder_categories(["c", "b", "a"]))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(renumbered), probabilities)
    np.testing.assert_allclose(TabularEnsembleClassifier(**SMALL).fit(X, df.label).predict_proba(X), probabilities)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X.drop(columns="flag"))
    with pytest.raises(ValueError, match="'count' held numbers"):
        model.predict(X.assign(count="many"))


def test_a_regressor_in_a_pipeline_under_cross_validation():
    df = frame(200)
    pipeline = make_pipeline(StandardScaler(), TabularEnsembleRegressor(**SMALL))
    assert cross_val_score(pipeline, df[["x", "noise"]], 1e9 + df.x, cv=2).min() > 0.8


def test_a_larger_table_holds_rows_out_and_keeps_a_rare_class_in_training():
    df = frame(2100)
    y = df.label.mask(df.index == 5, "rare")
    model = TabularEnsembleClassifier(n=2, epochs=1, class_weight={"high": 2}).fit(df[["x", "kind"]], y)
    assert len(model.learner_.dls.valid_ds) == pytest.approx(315, abs=2)
    assert model.predict_proba(df[["x", "kind"]]).shape == (2100, 3)


def test_several_targets_keep_their_shape_and_bad_ones_are_named():
    df = frame(60)
    assert TabularEnsembleRegressor(**SMALL).fit(df[["x"]], df[["amount", "tiny"]]).predict(df[["x"]]).shape == (60, 2)
    with pytest.raises(ValueError, match="y contains infinity"):
        TabularEnsembleRegressor().fit(df[["x"]], df.x.mask(df.index == 0, np.inf))
    with pytest.raises(ValueError, match="missing"):
        TabularEnsembleClassifier().fit(df[["x"]], df.label.mask(df.index == 0))
