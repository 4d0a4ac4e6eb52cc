"""The execution time of PostgreSQL plans from the planner's estimates alone, over five folds, as means of three seeds.

python benchmarks/tree_plans.py

Every model predicts the logarithm of the time. A fifth of each fold's training plans chooses the tree model's epoch
and the number of boosting rounds; the log-linear fit uses them all.
"""

import contextlib
import gzip
import json
import tempfile

import numpy as np
import pandas as pd
from fastai.callback.tracker import SaveModelCallback
from fastai.torch_core import set_seed
from harness import data_file, print_table
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold, train_test_split

from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.tree import Tree

ESTIMATES = ["Startup Cost", "Total Cost", "Plan Rows", "Plan Width"]
EPOCHS = 40


def operation(node):
    return f"{node['Node Type']} {node.get('Relation Name', '')}".strip()


def read_plans():
    with gzip.open(data_file("trees/postgres_plans.jsonl.gz"), "rt") as file:
        runs = [json.loads(line) for line in file]
    trees = [
        Tree.from_nested(run["Plan"], "Plans", operation, "Parent Relationship", features=ESTIMATES) for run in runs
    ]
    return pd.DataFrame({"plan": trees, "log_time": np.log([run["Execution Time"] for run in runs])})


def log_linear(table, train, valid, test, seed):
    costs = np.log([tree.features[-1][ESTIMATES.index("Total Cost")] for tree in table.plan])
    known = np.concatenate([train, valid])
    return np.polyval(np.polyfit(costs[known], table.log_time[known], 1), costs[test])


def boosting(table, train, valid, test, seed):
    """On the sums over the nodes of the estimates, of their logarithms, and of the one-hot tokens and relations."""
    nodes = table.plan.map(
        lambda tree: list(zip(tree.node_words, tree.relations, tree.features, strict=True))
    ).explode()
    names = pd.get_dummies(pd.DataFrame([node[:2] for node in nodes], nodes.index))
    numbers = pd.DataFrame([node[2] for node in nodes], nodes.index)
    x = np.hstack([part.groupby(level=0).sum() for part in (names, numbers, np.log1p(numbers))])
    options = {"learning_rate": 0.05, "max_depth": 4, "min_samples_leaf": 5, "max_features": 0.5, "max_iter": 2000}
    model = HistGradientBoostingRegressor(early_stopping=True, n_iter_no_change=30, random_state=seed, **options)
    model.fit(x[train], table.log_time[train], X_val=x[valid], y_val=table.log_time[valid])
    return model.predict(x[test])


def tree_lstm(table, train, valid, test, seed):
    set_seed(seed)
    rows = table.assign(is_valid=table.index.isin(valid)).iloc[np.concatenate([train, valid])]
    with tempfile.TemporaryDirectory() as folder:
        learn = tree_learner(TreeDataLoaders.from_df(rows, folder, valid_col="is_valid"), "child_sum", 64, 64)
        with learn.no_bar(), learn.no_logging(), contextlib.redirect_stdout(None):
            learn.fit(EPOCHS, cbs=SaveModelCallback())
            return learn.get_preds(dl=learn.dls.test_dl(table.iloc[test]))[0][:, 0].numpy()


def folds(table, seed):
    for known, test in KFold(5, shuffle=True, random_state=seed).split(table):
        yield *train_test_split(known, test_size=0.2, random_state=seed), test


def q_errors(table, model, seed):
    """The median and the 90th percentile, over all the plans, each predicted by the fold that holds it out."""
    errors = [model(table, *fold, seed) - table.log_time[fold[2]] for fold in folds(table, seed)]
    return np.percentile(np.exp(np.abs(np.concatenate(errors))), [50, 90])


def main():
    table, rows = read_plans(), []
    models = {"log-linear in the total cost": log_linear, "gradient boosting": boosting, "child-sum 64/64": tree_lstm}
    for name, model in models.items():
        runs = np.array([q_errors(table, model, seed) for seed in range(3)])
        rows.append([name, *(f"{each.mean():.2f} ± {each.std(ddof=1):.2f}" for each in runs.T)])
    print_table(["model", "median q-error", "90th percentile"], rows)


if __name__ == "__main__":
    main()
