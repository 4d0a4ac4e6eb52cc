"""tabular_ensemble on the tables that users bring."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import (
    Callback,
    Categorify,
    ClassificationInterpretation,
    FillMissing,
    MultiCategoryBlock,
    Normalize,
    TabularDataLoaders,
    load_learner,
    set_seed,
)
from scipy.stats import norm

from fastsparana.tabular.columns import Columns
from fastsparana.tabular.learner import tabular_ensemble
from tests.ensemble.support import quiet

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")


def frame(rows=400):
    rng = np.random.default_rng(0)
    x, kind = rng.normal(size=rows), rng.choice(list("abc"), rows)
    signal = x + 2 * (kind == "a")
    columns = {"x": x, "noise": rng.normal(size=rows), "kind": kind, "amount": 5e4 + 1e3 * signal, "tiny": 1e-4 * x}
    return pd.DataFrame(columns | {"label": np.where(signal > 0.7, "high", "low")})


def loaders(df, y="label", numbers=("x", "noise"), categories=("kind",), **options):
    options = {"procs": [Categorify, FillMissing, Normalize], "valid_idx": list(range(len(df) // 4))} | options
    return TabularDataLoaders.from_df(df, cat_names=list(categories), cont_names=list(numbers), y_names=y, **options)


def fitted(dls, epochs=6, **options):
    set_seed(0)
    learn = quiet(tabular_ensemble(dls, **{"n": 3, "width": 16} | options))
    learn.fit(epochs)
    return learn


def test_a_classifier_ends_by_itself_and_works_as_a_tabular_learner():
    df = frame()
    dls = loaders(df)
    learn = fitted(dls, 200)
    assert 3 < len(learn.recorder.values) < 200
    probabilities, targets = learn.get_preds()
    assert learn.validate()[1] > 0.93
    assert dls.train.bs == 64
    torch.testing.assert_close(learn.get_preds(dl=dls.test_dl(df.head(100)))[0], probabilities)
    row, _, own = learn.predict(df.iloc[3])
    torch.testing.assert_close(own, probabilities[3])
    assert row.decode().items.kind[0] == df.kind[3]
    right = (probabilities.argmax(1) == targets.flatten()).sum()
    assert ClassificationInterpretation.from_learner(learn).confusion_matrix().trace() == right
    learn.show_results()

    members = learn.member_scores()
    weighted = (learn.member_preds()[0] * torch.tensor(members.weight.to_numpy(np.float32))[:, None]).sum(1)
    torch.testing.assert_close(weighted, probabilities)
    assert {"lr", "wd", "dropout", "frequency"} < set(members)
    assert learn.disagreement().shape == (100,)
    torch.testing.assert_close(learn.member(1).get_preds()[0], learn.member_preds()[0][:, 1])
    learn.export()
    loaded = quiet(load_learner("export.pkl"))
    assert loaded.model.world_size == (members.weight > 0).sum()
    torch.testing.assert_close(loaded.get_preds(dl=loaded.dls.test_dl(df.head(100)))[0], probabilities)


@pytest.mark.parametrize("y", [["amount"], ["amount", "tiny"]])
def test_numbers_are_predicted_in_their_own_units(y):
    df = frame()
    predictions = fitted(loaders(df, y), 12).get_preds()[0].numpy()
    assert ((predictions - df[y].head(100)).pow(2).mean().pow(0.5) < 0.25 * df[y].std()).all()


def test_several_labels():
    df = frame().assign(is_a=lambda df: df.kind == "a", is_large=lambda df: df.x > 0)
    block = MultiCategoryBlock(encoded=True, vocab=["is_a", "is_large"])
    assert fitted(loaders(df, ["is_a", "is_large"], y_block=block), 12).validate()[1] > 0.9


def test_class_weights_favour_a_class():
    dls = loaders(frame(), numbers=["noise"], categories=[])
    plain, weighted = (fitted(dls, 2, class_weights=each).get_preds()[0] for each in (None, {"high": 9}))
    share = (dls.train.ys.label == 0).mean()
    assert plain[:, 0].mean() == pytest.approx(share, abs=0.08)
    assert weighted[:, 0].mean() == pytest.approx(9 * share / (1 + 8 * share), abs=0.08)


AWKWARD = {
    "no_numbers": lambda df: (df.assign(kind=df.label), {"numbers": []}),
    "no_categories": lambda df: (df.assign(x=df.amount), {"categories": []}),
    "constant": lambda df: (df.assign(noise=7.0, same="s"), {"categories": ["kind", "same"]}),
    "boolean": lambda df: (df.assign(noise=df.kind == "a", kind=df.x > 0), {}),
    "heavy_tailed": lambda df: (df.assign(x=np.exp(4 * df.x)), {}),
    "an_id": lambda df: (df.assign(row=df.index.astype(str)), {"categories": ["kind", "row"]}),
    "gaps": lambda df: (df.assign(noise=df.noise.mask(df.x > 1)), {}),
    "gaps_unfilled": lambda df: (df.assign(x=df.x.mask(df.x > 1), noise=np.nan), {"procs": [Categorify]}),
    "infinite": lambda df: (df.assign(x=df.x.mask(df.x > 2, np.inf)), {"procs": [Categorify]}),
    "a_rare_class": lambda df: (df.assign(label=df.label.mask(df.index == 300, "rare")), {}),
    "fifty_rows": lambda df: (df.head(50), {}),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_tables_are_learnt_and_new_rows_may_have_gaps_and_new_categories(name):
    df, options = AWKWARD[name](frame())
    dls = loaders(df, **options)
    learn = fitted(dls, 8 if len(df) > 50 else 100)
    assert learn.validate()[1] > 0.8
    new = df.head(3).drop(columns="label").assign(x=[np.nan, 1e30, 0.0], kind=["a", "never seen", None])
    assert learn.get_preds(dl=dls.test_dl(new))[0].isfinite().all()
    assert learn.predict(new.iloc[0])[2].isfinite().all()


def test_a_number_with_few_values_is_also_a_category_and_a_new_value_counts_as_the_nearest():
    df = frame().assign(x=[0.0, 1.0, 5.0, 1.0] * 100)
    columns = Columns(loaders(df, categories=[], procs=[]).train_ds)
    numbers = torch.tensor([[each, 0] for each in (0, 1, 5, 1.01, 99, torch.nan)])
    assert columns((torch.zeros(6, 0), numbers))[0].flatten().tolist() == [2, 1, 3, 1, 3, 0]


def test_a_dozen_validation_rows_do_not_hand_the_ensemble_to_one_member():
    weights = fitted(loaders(frame(50)), 3, n=8).member_scores().set_index("valid_loss").sort_index().weight
    assert weights.tolist() == [0.25] * 4 + [0] * 4


def test_a_gap_that_training_never_had_counts_as_the_median():
    df = frame()
    dls = loaders(df)
    rows = df.iloc[[0, 0]].assign(x=[np.nan, df.x[100:].median()])
    first, second = fitted(dls, 1).get_preds(dl=dls.test_dl(rows))[0]
    torch.testing.assert_close(first, second)


def test_columns_become_normal_scores_and_a_bounded_number_of_codes():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"x": rng.lognormal(size=12000), "shop": rng.integers(5000, size=12000), "label": "a"})
    dls = loaders(df, numbers=["x"], categories=["shop"], valid_idx=[], procs=[Categorify])
    columns, items = Columns(dls.train_ds), dls.train.items
    codes, scores = columns((torch.tensor(items[["shop"]].to_numpy()), torch.tensor(items[["x"]].to_numpy())))
    exact = norm.ppf((items.x.rank() - 0.5) / len(items))
    assert np.abs(scores[:, 0].numpy() - exact)[np.abs(exact) < 2].max() < 0.03
    assert len(codes.unique()) == len(columns.shares) == 2049
    assert not codes[items.groupby("shop").shop.transform("size").to_numpy() == 1].any()


def test_folds_leave_the_validation_rows_out_of_every_choice():
    df = frame(160)
    spoilt = df.assign(label=df.label.mask(df.index < 40, "low"))
    first, second = (fitted(loaders(each), 4, n=2, folds=3) for each in (df, spoilt))
    assert first.model.world_size == 6
    torch.testing.assert_close(first.get_preds()[0], second.get_preds()[0])
    assert first.oof_preds()[0].isfinite().all()


class Diverge(Callback):
    whole_ensemble = True

    def before_train(self):
        next(self.model.parameters()).data[1] = torch.nan


def test_a_member_that_diverges_is_left_out_and_counted():
    with pytest.warns(UserWarning, match="left out.*member 1"):
        learn = fitted(loaders(frame()), 3, cbs=Diverge())
    assert learn.model.diverged == [1]
    assert learn.member_scores().weight[1] == 0
    assert learn.get_preds()[0].isfinite().all()


def test_permutation_importance_finds_the_columns_that_matter():
    df = frame().rename(columns={"noise": "$\\noise$"})
    df.loc[::9, "x"] = np.nan
    learn = fitted(loaders(df, numbers=["x", "$\\noise$"]), 8)
    table = learn.permutation_importance()
    assert table.index[-1] == "$\\noise$"
    assert set(table.index[:-1]) == {"x", "kind"}
    assert table.importance.iloc[1] > 0.1 > 2 * abs(table.importance.iloc[-1])
    labels = learn.plot_importance(table).get_yticklabels()
    plt.gcf().canvas.draw()
    assert [each.get_text() for each in labels] == table.index[::-1].tolist()


@pytest.mark.parametrize(
    ("dls", "options", "message"),
    [
        (lambda df: loaders(df.assign(amount=df.amount.mask(df.index == 200)), "amount"), {}, "'amount' is missing"),
        (lambda df: loaders(df.assign(tiny=df.tiny.mask(df.index == 2, np.inf)), "tiny"), {}, "infinite in 1 valid"),
        (lambda df: loaders(df.assign(label=df.label.mask(df.index == 200))), {}, "'label' is missing.*index 200"),
        (lambda df: loaders(df, valid_idx=[]), {}, "validation rows"),
        (lambda df: loaders(df.assign(kind=df.x), procs=[]), {}, "Categorify"),
        (lambda df: loaders(df.assign(x=df.x.mask(df.x > 2, np.inf))), {}, r"Normalize has lost \['x'\]"),
        (loaders, {"class_weights": {"hgh": 2}}, "names 'hgh'"),
        (lambda df: loaders(df, "amount"), {"class_weights": "balanced"}, "needs a target with classes"),
        (loaders, {"seconds": 0}, "seconds"),
    ],
)
def test_what_cannot_be_learnt_is_refused_before_training(dls, options, message):
    with pytest.raises(ValueError, match=message):
        tabular_ensemble(dls(frame()), **options)
