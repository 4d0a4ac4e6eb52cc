"""Folds from scikit-learn's splitters, and what is reported on the held-out rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import (
    Categorify,
    CategoryBlock,
    FillMissing,
    Normalize,
    RandomSplitter,
    TabularDataLoaders,
    TabularPandas,
    accuracy,
    set_seed,
    tabular_learner,
)
from sklearn import model_selection as splitters
from sklearn.metrics import confusion_matrix

from fastsparana.ensemble.learner import ensemble_learner
from tests.ensemble.support import SeenBatches, make_dls, quiet, together

ROWS = 90


def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    columns = {"row": np.arange(ROWS, dtype=float), "x": x, "kind": rng.choice(list("abc"), ROWS)}
    return pd.DataFrame(columns | {"patient": rng.integers(15, size=ROWS), "y": np.where(x > 0.5, "yes", "no")})


def table(valid_pct=0.2):
    df = frame()
    splits = RandomSplitter(valid_pct, seed=0)(df)
    return TabularPandas(df, [Categorify], ["kind"], ["row", "x"], "y", splits=splits).dataloaders(bs=8)


def folds(dls, data, **options):
    return quiet(ensemble_learner(dls, lambda: tabular_learner(dls, [8], metrics=accuracy), data=data, **options))


def rows_trained_on(learn):
    seen = SeenBatches()
    learn.fit(6, 1e-4, cbs=seen)
    members = range(learn.model.world_size)
    return [{int(r) for epoch in seen.seen for _, cont, _ in epoch[i] for r in cont[:, 0]} for i in members]


@pytest.mark.parametrize(
    "splitter",
    [
        splitters.StratifiedKFold(3, shuffle=True, random_state=1),
        splitters.RepeatedKFold(n_splits=2, n_repeats=2, random_state=1),
        splitters.ShuffleSplit(2, test_size=0.3, random_state=1),
        splitters.StratifiedGroupKFold(3),
    ],
    ids=lambda each: type(each).__name__,
)
def test_out_of_fold_predictions_are_those_of_the_members_that_held_the_row_out(splitter):
    dls, groups = table(), "patient" if "Group" in type(splitter).__name__ else None
    items = dls.train.items
    expected = list(splitter.split(items, items.y, groups and items[groups]))
    learn = folds(dls, splitter, groups=groups)
    assert rows_trained_on(learn) == [set(items.row.iloc[train]) for train, _ in expected]
    of_members, total, counts = learn.member_preds(0)[0], torch.zeros(len(items), 2), torch.zeros(len(items), 1)
    for member, (_, held_out) in enumerate(expected):
        total[held_out] += of_members[held_out, member]
        counts[held_out] += 1
        right = of_members[held_out, member].argmax(1).numpy() == items.y.iloc[held_out]
        assert learn.oof_scores().accuracy[member] == pytest.approx(right.mean())
    preds, targets = learn.oof_preds()
    torch.testing.assert_close(preds, total / counts, equal_nan=True)
    assert targets.flatten().tolist() == items.y.tolist()


@pytest.mark.parametrize("groups", ["patient", frame().patient, frame().patient.to_numpy(), lambda row: row.patient])
def test_groups_follow_their_rows_through_a_random_split(groups):
    learn = folds(table(), splitters.GroupKFold(3), groups=groups)
    folds_of_patients = pd.Series(learn.member_folds()).groupby(learn.dls.train.items.patient.to_numpy())
    assert folds_of_patients.nunique().eq(1).all()


def test_a_time_series_is_split_in_the_order_of_its_source():
    learn = folds(table(), splitters.TimeSeriesSplit(3))
    rows, held_out_by = learn.dls.train.items.row.to_numpy(), learn.member_folds().numpy()
    for member, trained in enumerate(rows_trained_on(learn)):
        assert max(trained) < rows[held_out_by == member].min()
    assert learn.oof_preds()[0].isnan().any(1).tolist() == (held_out_by == -1).tolist()


def test_the_confusion_matrix_and_top_losses_are_out_of_fold():
    learn = folds(table(), splitters.KFold(3))
    learn.fit(2, 1e-2)
    (preds, targets), interpretation = learn.oof_preds(), learn.oof_interpretation()
    assert (interpretation.confusion_matrix() == confusion_matrix(targets, preds.argmax(1))).all()
    losses = -preds.gather(1, targets.long().view(-1, 1)).log().flatten()
    torch.testing.assert_close(tuple(interpretation.top_losses(5)), tuple(losses.topk(5)))
    interpretation.plot_confusion_matrix()


def test_a_bootstrap_is_scored_out_of_bag():
    learn = folds(table(), "bootstrap", n=3)
    trained, items = rows_trained_on(learn), learn.dls.train.items
    predicted = learn.member_preds(0)[0].argmax(2).numpy()
    for member, seen in enumerate(trained):
        out = ~items.row.isin(seen).to_numpy()
        assert learn.oof_scores().accuracy[member] == pytest.approx((predicted[out, member] == items.y[out]).mean())


def test_with_no_validation_set_members_validate_on_their_folds():
    learn = folds(table(valid_pct=0), splitters.KFold(3))
    learn.fit(1)
    assert learn.member_history().valid_loss.tolist() == pytest.approx(learn.oof_scores().valid_loss.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": splitters.GroupKFold(3)}, "GroupKFold needs groups"),
        ({"data": splitters.GroupKFold(3), "groups": [0, 1, 2]}, "groups has 3 entries"),
        ({"data": splitters.GroupKFold(3), "groups": "ward"}, "no such column"),
        ({"data": splitters.KFold(3), "groups": np.arange(48) % 5}, "does not keep groups apart"),
        ({"data": splitters.KFold(3), "n": 4}, "3 entries"),
        ({"data": splitters.KFold(100)}, "KFold cannot split"),
        ({"data": "kfold", "groups": np.arange(48)}, "needs a splitter"),
    ],
)
def test_folds_that_cannot_be_made_are_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        together(make_dls(), **{"n": None} | options)


def test_folds_and_a_grid_on_the_census_table(data_dir):
    set_seed(0)
    df = pd.read_csv(data_dir / "tabular/adult.csv.gz").drop(columns="split").head(4000)
    numbers = list(df.drop(columns="income").select_dtypes("number"))
    categories = list(df.columns.drop([*numbers, "income"]))
    procs = [Categorify, FillMissing, Normalize]
    dls = TabularDataLoaders.from_df(df, ".", procs, categories, numbers, "income", CategoryBlock, bs=128)
    learn = ensemble_learner(
        dls,
        lambda width: tabular_learner(dls, [width], metrics=accuracy),
        grid={"lr": [1e-6, 1e-2], "width": [16, 32]},
        data=splitters.StratifiedKFold(3),
    )
    quiet(learn).fit_one_cycle(3)
    scores = learn.grid_scores("accuracy")
    assert scores.lr.tolist() == [1e-2, 1e-2, 1e-6, 1e-6]
    assert scores.accuracy.iloc[0] > 0.82 > scores.accuracy.iloc[-1]
