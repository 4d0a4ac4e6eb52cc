"""tabular_ensemble beside XGBoost, TabM and tabular_learner. Needs `pip install xgboost tabm rtdl_num_embeddings`."""

import argparse
import itertools
import json
import math
import resource
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import rtdl_num_embeddings as embeddings
import tabm
import torch
import torch.nn.functional as F
import xgboost
from fastai.tabular.all import (
    Callback,
    Categorify,
    CategoryBlock,
    FillMissing,
    Normalize,
    RegressionBlock,
    TabularDataLoaders,
    set_seed,
    tabular_learner,
)
from harness import data_file, hardware, print_table
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import QuantileTransformer

from fastsparana.all import tabular_ensemble

FILES = {"california": "MedHouseVal", "adult": "income"}
BUNDLED = ["diabetes", "breast_cancer", "wine", "digits", "friedman"]


def now():
    """On one thread, the processor's time, which other work does not disturb."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


@dataclass
class Table:
    X: pd.DataFrame
    y: pd.Series
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    n_classes: int

    @property
    def categories(self):
        return list(self.X.select_dtypes("category"))

    @property
    def numbers(self):
        return list(self.X.select_dtypes("number"))

    def loss(self, predictions, rows):
        if self.n_classes:
            return log_loss(self.y[rows], predictions / predictions.sum(1, keepdims=True), labels=range(self.n_classes))
        return float(np.sqrt(np.mean((predictions.ravel() - self.y[rows]) ** 2)))

    def score(self, predictions):
        if self.n_classes:
            return float(100 * np.mean(predictions.argmax(1) == self.y[self.test]))
        return self.loss(predictions, self.test)

    def loaders(self, y, **options):
        rows = np.concatenate([self.train, self.valid])
        return TabularDataLoaders.from_df(
            self.X.assign(target=y).iloc[rows],
            procs=[Categorify, FillMissing, Normalize],
            cat_names=self.categories,
            cont_names=self.numbers,
            y_names="target",
            y_block=CategoryBlock() if self.n_classes else RegressionBlock(),
            valid_idx=list(range(len(self.train), len(rows))),
            **options,
        )


def load(name, seed):
    if name in FILES:
        X = pd.read_csv(data_file(f"tabular/{name}.csv.gz"))
        y, split = X.pop(FILES[name]), X.pop("split")
        parts = [np.flatnonzero(split.str.startswith(each)) for each in ("train", "val", "test")]
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    else:
        if name == "friedman":
            X, y = datasets.make_friedman1(5000, 20, noise=1, random_state=1)
        else:
            X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        X, y = pd.DataFrame(X).add_prefix("x"), pd.Series(y)
        rest, test = train_test_split(np.arange(len(X)), test_size=0.3, random_state=seed)
        parts = [*train_test_split(rest, test_size=0.2, random_state=seed), test]
    n_classes = y.nunique() if y.nunique() <= 10 else 0
    return Table(X, pd.Series(pd.factorize(y, sort=True)[0]) if n_classes else y, *parts, n_classes)


@contextmanager
def silent(learn):
    with learn.no_bar(), learn.no_logging():
        yield learn


def test_predictions(learn, table):
    return learn.get_preds(dl=learn.dls.test_dl(table.X.iloc[table.test], bs=1024))[0].numpy()


# Each contender yields its test predictions whenever it has better ones to offer, by the validation rows.
def ours(table, seconds):
    with silent(tabular_ensemble(table.loaders(table.y), seconds=seconds)) as learn:
        learn.fit(200)
        yield test_predictions(learn, table)


def fastai_default(table, seconds):
    mean, std = (0, 1) if table.n_classes else (table.y[table.train].mean(), table.y[table.train].std())
    dls = table.loaders(table.y if table.n_classes else (table.y - mean) / std, bs=min(256, len(table.train) // 8))
    with silent(tabular_learner(dls)) as learn:
        learn.fit_one_cycle(10, 1e-2)
        yield mean + std * test_predictions(learn, table)


def boosted(table, **settings):
    kind = xgboost.XGBClassifier if table.n_classes else xgboost.XGBRegressor
    model = kind(enable_categorical=True, n_jobs=torch.get_num_threads(), **settings)
    watched = [(table.X.iloc[table.valid], table.y[table.valid])]
    model.fit(table.X.iloc[table.train], table.y[table.train], eval_set=watched, verbose=False)
    return lambda rows: (model.predict_proba if table.n_classes else model.predict)(table.X.iloc[rows])


def xgboost_default(table, seconds):
    yield boosted(table)(table.test)


def xgboost_search(table, seconds):
    end, best, uniform = now() + seconds, math.inf, np.random.uniform
    while now() < end:
        predict = boosted(
            table,
            n_estimators=2000,
            early_stopping_rounds=50,
            learning_rate=10 ** uniform(-1.7, -0.7),
            max_depth=np.random.randint(3, 11),
            min_child_weight=10 ** uniform(-1, 1.3),
            subsample=uniform(0.5, 1),
            colsample_bytree=uniform(0.5, 1),
            reg_lambda=10 ** uniform(-1, 1),
        )
        if (loss := table.loss(predict(table.valid), table.valid)) < best:
            best, predictions = loss, predict(table.test)
        yield predictions


def tabm_package(table, seconds):
    """TabM with piecewise-linear embeddings. It is smaller than its default and learns faster, to suit a minute."""
    end, best, train = now() + seconds, math.inf, torch.tensor(table.train)
    numbers = table.X[[name for name in table.numbers if table.X[name][table.train].nunique() > 1]].to_numpy(float)
    quantiles = QuantileTransformer(n_quantiles=min(max(len(train) // 30, 10), 1000), output_distribution="normal")
    noise = np.random.normal(0, 1e-5, numbers[train].shape)
    numbers = torch.tensor(quantiles.fit(numbers[train] + noise).transform(numbers)).float()
    codes = [torch.tensor(table.X[name].cat.codes.to_numpy()).long() + 1 for name in table.categories]
    mean, std = (0, 1) if table.n_classes else (table.y[table.train].mean(), table.y[table.train].std())
    y = torch.tensor(table.y.to_numpy()) if table.n_classes else torch.tensor((table.y - mean) / std).float()
    bins = embeddings.compute_bins(numbers[train], n_bins=48)
    model = tabm.TabM.make(
        n_num_features=numbers.shape[1],
        cat_cardinalities=[int(each.max()) + 1 for each in codes],
        num_embeddings=embeddings.PiecewiseLinearEmbeddings(bins, 16, activation=False, version="B"),
        d_out=table.n_classes or 1,
        d_block=128,
        k=8,
    )
    opt = torch.optim.AdamW(model.parameters(), 8e-3, weight_decay=3e-4)

    def forward(rows):
        return model(numbers[rows], torch.stack([each[rows] for each in codes], 1) if codes else None)

    @torch.no_grad()
    def predict(rows):
        output = torch.cat([forward(each) for each in torch.tensor(rows).split(1024)])
        return mean + std * (output.softmax(2) if table.n_classes else output).mean(1).numpy()

    while now() < end:
        model.train()
        for rows in train[torch.randperm(len(train))].split(min(256, len(train) // 8)):
            output, target = forward(rows), y[rows, None].expand(-1, model.k)
            (F.cross_entropy(output.mT, target) if table.n_classes else F.mse_loss(output[..., 0], target)).backward()
            opt.step()
            opt.zero_grad()
        model.eval()
        if (loss := table.loss(predict(table.valid), table.valid)) < best:
            best, predictions = loss, predict(table.test)
        yield predictions


OURS, BUDGETED = "tabular_ensemble", "tabular_ensemble with a budget"
PEERS = {
    "XGBoost, random search": xgboost_search,
    "TabM": tabm_package,
    "XGBoost, defaults": xgboost_default,
    "tabular_learner": fastai_default,
}


def curve(contender, table, seed, seconds=None):
    set_seed(seed)
    start = now()
    return [(now() - start, table.score(each)) for each in contender(table, seconds)]


def measure(name, seed, budgets, tabm_seeds):
    table = load(name, seed)
    result = {OURS: curve(ours, table, seed)}
    for peer, contender in PEERS.items():
        if peer != "TabM" or seed < tabm_seeds:
            result[peer] = curve(contender, table, seed, result[OURS][0][0])
    return result | {BUDGETED: [curve(ours, table, seed, each)[0] for each in budgets]}


def summary(runs, contender):
    seconds, scores = np.array([each[contender][-1] for each in runs if contender in each]).T
    return f"{scores.mean():.4g} ± {scores.std():.2g} in {seconds.mean():.2g} s"


def plot(results, path):
    figure, axes = plt.subplots(1, len(results), figsize=(5 * len(results), 3.6), layout="constrained", squeeze=False)
    for ax, (name, runs) in zip(axes[0], results.items(), strict=True):
        for contender, points in {OURS: runs[0][BUDGETED] + runs[0][OURS], **{k: runs[0][k] for k in PEERS}}.items():
            marker = "o" if contender == OURS or len(points) == 1 else ""
            ax.plot(*zip(*points, strict=True), marker=marker, label=contender)
        finals = [runs[0][each][-1][1] for each in (OURS, *PEERS)]
        margin = 0.25 * np.ptp(finals)
        ax.set(title=name.title(), xlabel="seconds", ylim=(min(finals) - margin, max(finals) + margin))
        ax.set_ylabel("test accuracy, %" if load(name, 0).n_classes else "test RMSE")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def compare(args):
    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    curve(ours, load("digits", 0), 0, 1)  # Kernels are compiled once for a machine.
    for seed, name in itertools.product(range(args.seeds), args.tables):
        if len(saved.setdefault(name, [])) <= seed:
            saved[name].append(measure(name, seed, [5, 15] if name in FILES and seed == 0 else [], args.tabm_seeds))
            if args.results:
                args.results.write_text(json.dumps(saved))
    rows = [[name, *(summary(saved[name], each) for each in (OURS, *PEERS))] for name in args.tables]
    print_table(["Table", OURS, *PEERS], rows)
    if args.plot:
        plot({name: saved[name] for name in args.tables}, args.plot)


class Stopwatch(Callback):
    whole_ensemble = True

    def before_epoch(self):
        self.start = now()

    def after_epoch(self):
        self.seconds = now() - self.start


def scale(args):
    results = []
    for rows in args.rows:
        X = np.random.default_rng(0).standard_normal((rows, 50), dtype=np.float32)
        df = pd.DataFrame(X, copy=False).add_prefix("x").assign(y=X[:, 0] * X[:, 1] + np.abs(X[:, 2]))
        dls = TabularDataLoaders.from_df(df, cont_names=list(df)[:-1], y_names="y", valid_idx=list(range(rows // 10)))
        with silent(tabular_ensemble(dls, cbs=Stopwatch())) as learn:
            learn.fit(1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        results.append([f"{rows:,}", f"{learn.stopwatch.seconds:.1f}", f"{peak:.2f}"])
    print_table(["Rows", "An epoch, s", "The process's peak, GB"], results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(FILES), help=f"of {[*FILES, *BUNDLED]}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tabm-seeds", type=int, default=1)
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the runs, so that a later call resumes")
    parser.add_argument("--plot", type=Path, help="where to draw the first seed's scores against seconds")
    parser.add_argument("--rows", type=int, nargs="+", help="time an epoch on random tables of 50 columns instead")
    args = parser.parse_args()
    print(hardware(), "\n")
    (scale if args.rows else compare)(args)
