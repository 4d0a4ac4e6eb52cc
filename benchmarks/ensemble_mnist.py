"""Accuracy and time on MNIST: one model, an ensemble's prediction, local averaging and SWA.

FASTSPARANA_DATA=... python benchmarks/ensemble_mnist.py
"""

import argparse
import statistics
import time
from functools import partial

import fastai.callback.all  # noqa: F401
import numpy as np
import torch
from fastai.basics import CrossEntropyLossFlat, DataLoader, DataLoaders, Learner, accuracy, noop, set_seed
from harness import data_file, hardware, print_table
from torch import nn
from torch.utils.data import TensorDataset

from fastsparana.averaging.trajectory import SWACallback
from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.learner import ensemble_learner

BATCH, RATE, MEMBERS = 128, 3e-3, 8


def model():
    return nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


class GatheringLoader(DataLoader):
    """Takes a batch with one indexing operation, as the ensemble's loader does, so that one model is not held back."""

    def do_item(self, index):
        return index

    def do_batch(self, indices):
        return self.dataset[torch.tensor(indices)]


def read_mnist():
    arrays = np.load(data_file("mnist.npz"))
    pairs = [(torch.tensor(arrays[f"x_{part}"]), torch.tensor(arrays[f"y_{part}"])) for part in ("train", "test")]
    return [TensorDataset(x.flatten(1) / 255, y.long()) for x, y in pairs]


def loaders(train, kind):
    return DataLoaders(kind(train, bs=BATCH, shuffle=True, drop_last=True), DataLoader([], bs=BATCH))


def one_model(train, **options):
    return Learner(loaders(train, GatheringLoader), model(), loss_func=CrossEntropyLossFlat(), **options)


def ensemble(train, **options):
    return ensemble_learner(loaders(train, DataLoader), model, MEMBERS, loss_func=CrossEntropyLossFlat(), **options)


def recipes(train):
    """The Learner of each row, and the method that fits it."""
    one, several, averaging = partial(one_model, train), partial(ensemble, train), AvgWeightsCallback
    return {
        "One model, one cycle": (one(), "fit_one_cycle"),
        "Mean prediction of 8, a shuffle each": (several(data="shuffle"), "fit_one_cycle"),
        "Local averaging of 8 every 10 steps, a shuffle each": (
            several(data="shuffle", cbs=averaging(10)),
            "fit_one_cycle",
        ),
        "Local averaging of 8 every 10 steps, a shard each": (
            several(data="shard", cbs=averaging(10)),
            "fit_one_cycle",
        ),
        "Mean prediction of 8, a shard each": (several(data="shard"), "fit_one_cycle"),
        "One model, constant rate": (one(), "fit"),
        "SWA over the second half, constant rate": (one(cbs=SWACallback(0.5)), "fit"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    (train, test), results = read_mnist(), {}
    for seed in range(args.seeds):
        set_seed(seed)
        for name, (learn, method) in recipes(train).items():
            learn.remove_cb(learn.progress).logger = noop
            start = time.process_time()
            getattr(learn, method)(args.epochs, RATE)
            seconds = time.process_time() - start
            percent = 100 * accuracy(*learn.get_preds(dl=DataLoader(test, bs=1000))).item()
            results.setdefault(name, []).append((percent, seconds))
            print(f"seed {seed}, {name}: {percent:.2f}% in {seconds:.1f} s", flush=True)
    rows = []
    for name, runs in results.items():
        percents, seconds = zip(*runs, strict=True)
        spread = f"{min(percents):.2f} to {max(percents):.2f}"
        rows.append([name, f"{statistics.mean(percents):.2f}", spread, f"{statistics.median(seconds):.1f}"])
    print(f"\n{hardware()}\n")
    print_table(["Training", "Test accuracy, %", "Range over seeds", "CPU seconds"], rows)
