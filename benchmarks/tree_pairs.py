"""Relatedness on SICK with the dependency Tree-LSTM and `tree_learner`'s defaults, the epoch chosen on the dev set.

python benchmarks/tree_pairs.py {accuracy,speed} [--glove FILE]

Without --glove, a word's pretrained vector is what all-MiniLM-L6-v2 makes of that word alone, which needs transformers.
"""

import argparse
import contextlib
import copy
import statistics
import tempfile
import zipfile
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelValidException
from fastai.callback.tracker import SaveModelCallback
from fastai.metrics import PearsonCorrCoef
from fastai.torch_core import set_seed
from harness import data_file, hardware, interleaved_medians, print_table
from torch import nn

from fastsparana.tree.files.formats import read_parent_trees
from fastsparana.tree.files.vectors import WordVectors, read_word_vectors
from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import TreeBlock, TreeDataLoaders
from fastsparana.tree.network.leaves import TransformerLeaves

EPOCHS = 10


def read_sick():
    """A table of the pairs, with their scores and their split."""
    tables = []
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(data_file("trees/sick.zip")) as archive:
        archive.extractall(folder)
        for split in (Path(folder, name) for name in ("train", "dev", "test")):
            trees = {side: read_parent_trees(split / f"{side}.parents", split / f"{side}.toks") for side in "ab"}
            scores = [float(each) for each in (split / "sim.txt").read_text().split()]
            tables.append(pd.DataFrame({**trees, "score": scores, "split": split.name}))
    return pd.concat(tables, ignore_index=True)


def pretrained_vectors(table, glove):
    """Vectors for the words of all three splits. They depend on a word's spelling alone, and on no label."""
    words = sorted({word.lower() for tree in [*table.a, *table.b] for word in tree.words})
    if glove:
        return read_word_vectors(glove, keep=set(words))
    with torch.no_grad():
        matrix = TransformerLeaves("sentence-transformers/all-MiniLM-L6-v2").eval()([[word] for word in words])
    matrix -= matrix.mean(0)
    return WordVectors(words, matrix * 0.4 / matrix.std())  # about GloVe's size


def loaders(table, vectors=None):
    rows = table[table.split != "test"].assign(is_valid=lambda rows: rows.split == "dev")
    block = TreeBlock(extra_words=vectors.words if vectors else ())
    return TreeDataLoaders.from_df(rows, tree_col=["a", "b"], label_col="score", valid_col="is_valid", block=block)


def scores(table, vectors, seed):
    """Pearson's r on the dev and the test set, and the test set's mean squared error."""
    set_seed(seed)
    dls, test = loaders(table, vectors), table[table.split == "test"]
    with tempfile.TemporaryDirectory() as folder:
        learn = tree_learner(dls, "child_sum", None, 150, vectors=vectors, metrics=PearsonCorrCoef(), path=folder)
        with learn.no_bar(), learn.no_logging(), contextlib.redirect_stdout(None):
            learn.fit(EPOCHS, cbs=SaveModelCallback("pearsonr"))
            dev, (error, pearson) = learn.validate()[1], learn.validate(dl=dls.test_dl(test, with_labels=True))
    print(f"seed {seed}: dev {dev:.4f}, test {pearson:.4f}, error {error:.4f}", flush=True)
    return dev, pearson, error


class NodeByNode(nn.Module):
    """A copy of a child-sum model of pairs, with one lookup for each batch and one step of the cell for each node."""

    def __init__(self, model):
        super().__init__()
        model = copy.deepcopy(model)
        self.embedding, self.cell, self.head = model.embedding, model.cell, model.head
        self.target_scale, self.emb_dropout, self.dropout = model.target_scale, model.emb_dropout, model.dropout
        self.embedding.sparse = True  # as `TreeCallback` has it for ours

    def step(self, vector, children):
        if not children:
            return self.cell.leaf(vector)
        hidden, memory = map(torch.cat, zip(*children, strict=True))
        gates = self.cell.word_gates(vector) + self.cell.child_gates(hidden.sum(0, keepdim=True))
        keep = torch.sigmoid(self.cell.word_forget(vector) + self.cell.child_forget(hidden))
        admit, emit, update = gates.chunk(3, -1)
        memory = admit.sigmoid() * update.tanh() + (keep * memory).sum(0, keepdim=True)
        return emit.sigmoid() * memory.tanh(), memory

    def roots(self, batch):
        word_rows = torch.cat([torch.arange(len(batch.words)), torch.from_numpy(batch.layout.parent_words)])
        table = F.dropout(self.embedding(batch.words), self.emb_dropout, self.training)
        vectors, roots = iter(table[word_rows[batch.node_rows]].split(1)), []
        for tree in batch.trees:
            states = []
            for children in tree.nodes.children():
                states.append(self.step(next(vectors), [states[child] for child in children]))
            roots.append(states[-1][0])
        return F.dropout(torch.cat(roots), self.dropout, self.training)

    def forward(self, first, second):
        return self.target_scale(self.head(self.roots(first), self.roots(second)))


def skip_validation(_):
    raise CancelValidException


def speed(table, rounds):
    dls = loaders(table)
    ours, plain = (
        tree_learner(dls, "child_sum", 300, 150, cbs=Callback(before_validate=skip_validation)) for _ in "ab"
    )
    plain.model, (*pair, _) = NodeByNode(ours.model), dls.one_batch()
    torch.testing.assert_close(plain.model.eval()(*pair), ours.model.eval()(*pair))
    for learn in (ours, plain):
        learn.remove_cb(learn.progress).logger = lambda _: None
    ours.fit(1)  # loads the kernels
    seconds = interleaved_medians({"node by node": lambda: plain.fit(1), "ours": lambda: ours.fit(1)}, rounds, warmup=0)
    rows = [[name, f"{each:.2f}", f"{each / seconds['ours']:.1f}×"] for name, each in seconds.items()]
    print_table(["child-sum 300/150, 25 pairs", "seconds an epoch", "times ours"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("--glove", help="a GloVe text file")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(), end="\n\n")
    table, rows = read_sick(), []
    if args.part == "speed":
        return speed(table, args.rounds)
    for name, vectors in (("random", None), ("pretrained", pretrained_vectors(table, args.glove))):
        runs = zip(*(scores(table, vectors, seed) for seed in range(3)), strict=True)
        rows.append([name, *(f"{statistics.mean(each):.3f} ± {statistics.stdev(each):.3f}" for each in runs)])
    print_table(["vectors", "Pearson, dev", "Pearson, test", "mean squared error, test"], rows)


if __name__ == "__main__":
    main()
