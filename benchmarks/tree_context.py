"""Accuracy at the roots of the Stanford Sentiment Treebank with a frozen transformer at the leaves, and with no tree.

python benchmarks/tree_context.py [--encoder NAME] [--bfloat16]

The Tree-LSTM has `tree_learner`'s defaults and learns from every labelled phrase. Without a tree, a logistic regression
reads the mean of the sentence's vectors. The dev set chooses the one's epoch and the other's penalty. It needs
transformers. --bfloat16 runs the encoder in that type, which is faster on a CPU that has instructions for it.
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.torch_core import set_seed
from harness import data_file, hardware, print_table
from sklearn.linear_model import LogisticRegression

from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.metrics import root_accuracy
from fastsparana.tree.network.leaves import TransformerLeaves, vectors_in_context

EPOCHS = 4


def sentence_means(leaves, trees, bs=1024):
    means = []
    for start in range(0, len(trees), bs):
        sentences = [tree.words for tree in trees[start : start + bs]]
        vectors = vectors_in_context(leaves, sentences).float()
        means += [each.mean(0) for each in vectors.split([len(words) for words in sentences])]
    return torch.stack(means)


def mean_pooling(dls, leaves):
    """The dev and the test accuracy. The problem is convex, so there is no seed."""
    inputs = [sentence_means(leaves, dl.items) for dl in dls.loaders]
    inputs = [((each - inputs[0].mean(0)) / inputs[0].std(0)).numpy() for each in inputs]
    train, *held_out = zip(inputs, ([tree.label for tree in dl.items] for dl in dls.loaders), strict=True)
    models = [LogisticRegression(C=c, max_iter=1000).fit(*train) for c in (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)]
    best = max(models, key=lambda model: model.score(*held_out[0]))
    return [100 * best.score(*split) for split in held_out]


def tree_lstm(dls, leaves, seed):
    set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        learn = tree_learner(dls, "lstm", leaves=leaves, metrics=root_accuracy, path=folder)
        with learn.no_bar(), learn.no_logging(), contextlib.redirect_stdout(None):
            start = time.process_time()
            learn.fit(EPOCHS, cbs=SaveModelCallback("root_accuracy"))
            seconds = time.process_time() - start
            dev, test = (100 * learn.validate(dl=dl)[1] for dl in (dls.valid, dls.test))
    print(f"{dls.c} classes, seed {seed}: dev {dev:.1f}, test {test:.1f}, {seconds:.0f} s", flush=True)
    return dev, test


def compare(leaves):
    rows = [["mean pooling"], ["Tree-LSTM"]]
    for binary in (False, True):
        dls = TreeDataLoaders.from_sst(data_file("trainDevTestTrees_PTB.zip"), binary)
        rows[0] += [f"{each:.1f}" for each in mean_pooling(dls, leaves)]
        runs = zip(*(tree_lstm(dls, leaves, seed) for seed in range(3)), strict=True)
        rows[1] += [f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}" for each in runs]
    print_table(["model", "5 classes, dev", "5 classes, test", "binary, dev", "binary, test"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--encoder", default="FacebookAI/roberta-base", help="one that never saw the treebank's labels")
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args()
    print(hardware(), end="\n\n")
    leaves = TransformerLeaves(args.encoder).requires_grad_(False)
    compare(leaves.bfloat16() if args.bfloat16 else leaves)


if __name__ == "__main__":
    main()
