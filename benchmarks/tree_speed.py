"""Seconds for a training epoch on the Stanford Sentiment Treebank, through a Learner, on one thread or a GPU.

python benchmarks/tree_speed.py {rnn,lstm,cells,batch-sizes,loading} [--rounds N] [--bs N ...] [--device cuda]

An epoch includes making the batches, dropout, the loss and the optimizer, and leaves out validation and the progress
bar. The baselines get the same Learner, loader, loss and row-wise AdaGrad as ours, so only the network differs.
On a GPU, recursion is left out.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelValidException
from harness import data_file, hardware, interleaved_medians, print_table

from fastsparana.core.devices import upload
from fastsparana.demo.listops import RecursiveModel
from fastsparana.tree.files.formats import write_trees
from fastsparana.tree.files.sst import read_sst
from fastsparana.tree.learner import TreeLearner, tree_learner_args, tree_model
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.network.levels import first_part

ARCHIVE = "trainDevTestTrees_PTB.zip"
SIZES = {"rnn": (35, 35), "rntn": (25, 25), "lstm": (300, 150), "child_sum": (300, 150)}


class PlainLevels(RecursiveModel):
    """Level-wise batching as it is usually written: every leaf is computed, and each level joins the states."""

    def forward(self, batch):
        layout, is_leaf = batch.layout, batch.node_rows < len(batch.words)
        leaf_rows = batch.node_rows[is_leaf]
        shift = len(leaf_rows) - layout.n_words
        position = torch.arange(layout.n_rows, device=batch.device) + shift
        position[leaf_rows] = torch.arange(len(leaf_rows), device=batch.device)
        children = position[upload(torch.from_numpy(layout.children), batch.device)].view(-1, 2)
        states = self.cell.leaf(F.dropout(self.embedding(batch.words[leaf_rows]), self.emb_dropout, self.training))
        for pairs in children.split(np.diff(layout.level_starts).tolist()):
            if isinstance(states, tuple):
                left, right = (tuple(part.index_select(0, side) for part in states) for side in pairs.T)
                states = tuple(map(torch.cat, zip(states, self.cell(left, right), strict=True)))
            else:
                states = torch.cat([states, self.cell(*(states.index_select(0, side) for side in pairs.T))])
        rows = torch.where(is_leaf, is_leaf.cumsum(0) - 1, batch.node_rows + shift)
        return self.head(F.dropout(first_part(states), self.dropout, self.training)).index_select(0, rows)


def called_cell(model):
    """The path that a user's own cell takes: any hook turns the compiled loops off."""
    model.cell.register_forward_pre_hook(lambda *_: None)
    return model


NETWORKS = {"recursion": RecursiveModel, "plain level-wise": PlainLevels, "own cell": called_cell, "ours": lambda m: m}


def skip_validation(_):
    raise CancelValidException


def epoch_of(dls, cell, network):
    model = tree_model(dls, cell, *SIZES[cell]).to(dls.device).eval()
    x, _ = dls.valid.new(bs=5).one_batch()
    expected, model = model(x), NETWORKS[network](model).eval()
    torch.testing.assert_close(model(x), expected)
    model(x).sum().backward()  # loads the kernels
    model.zero_grad()
    model.embedding.sparse = model.embedding.weight.is_cpu  # as `TreeCallback` has it for ours
    learn = TreeLearner(dls, model, **tree_learner_args(cell, cbs=Callback(before_validate=skip_validation)))
    learn.remove_cb(learn.progress).logger = lambda _: None
    return lambda: learn.fit(1)


def epoch_seconds(splits, cell, bs, networks, rounds, device):
    dls = TreeDataLoaders.from_trees(*splits, bs=bs, device=device)
    epochs = {network: epoch_of(dls, cell, network) for network in networks}
    few = TreeDataLoaders.from_trees(splits[1], splits[1], bs=max(bs, 25), device=device)
    for network in ["ours"] if device.type == "cpu" else networks:
        epoch_of(few, cell, network)()  # loads the remaining kernels
    dls.one_batch()
    return interleaved_medians(epochs, rounds, warmup=0, device=device)


def compare(splits, cell, batch_sizes, networks, rounds, device):
    for bs in batch_sizes:
        seconds = epoch_seconds(splits, cell, bs, networks, rounds, device)
        rows = [[name, f"{each:.3f}", f"{each / seconds['ours']:.1f}×"] for name, each in seconds.items()]
        print_table([f"{cell}, batch {bs}", "seconds", "times ours"], rows)


def against_batch_size(splits, batch_sizes, rounds, device):
    rows = []
    for bs in batch_sizes:
        seconds = [
            epoch_seconds(splits, cell, bs, ["ours"], rounds if bs > 8 else 1, device)["ours"]
            for cell in ("rnn", "lstm")
        ]
        rows.append([bs, *(f"{each:.2f}" for each in seconds)])
    print_table(["batch size", "RvNN 35", "Tree-LSTM 300/150"], rows)


def loading(splits, rounds):
    with tempfile.TemporaryDirectory() as folder:
        for name, trees in zip(("train", "dev", "test"), splits, strict=True):
            write_trees(trees * 10, Path(folder) / f"{name}.txt")
        splits.clear()
        sources = {"the treebank": data_file(ARCHIVE), "ten times the trees": folder}
        loads = {
            name: lambda path=path: TreeDataLoaders.from_sst(path, device="cpu").one_batch()
            for name, path in sources.items()
        }
        seconds = interleaved_medians(loads, rounds, warmup=0)
        epochs = {
            name: epoch_of(TreeDataLoaders.from_sst(path, device="cpu"), "rnn", "ours")
            for name, path in sources.items()
        }
        training = interleaved_medians(epochs, rounds)
    rows = [[name, f"{seconds[name]:.2f}", f"{training[name]:.2f}"] for name in sources]
    print_table(["", "from_sst and the first batch", "RvNN epoch, batch 25"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["rnn", "lstm", "cells", "batch-sizes", "loading"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bs", type=int, nargs="+")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware(args.device), end="\n\n")
    splits = read_sst(data_file(ARCHIVE))
    if args.part == "rnn":
        compare(
            splits, "rnn", args.bs or [25, 512], list(NETWORKS)[args.device.type != "cpu" :], args.rounds, args.device
        )
    elif args.part == "lstm":
        compare(splits, "lstm", args.bs or [25, 256], ["plain level-wise", "ours"], args.rounds, args.device)
    elif args.part == "cells":
        compare(splits, "rntn", args.bs or [25], ["plain level-wise", "ours"], args.rounds, args.device)
        compare(splits, "child_sum", args.bs or [25], ["own cell", "ours"], args.rounds, args.device)
    elif args.part == "batch-sizes":
        against_batch_size(splits, args.bs or [1, 8, 25, 128, 512, 2048, len(splits[0])], args.rounds, args.device)
    else:
        loading(splits, args.rounds)


if __name__ == "__main__":
    main()
