"""The dropout callbacks on MNIST. Each rate is chosen on a validation split, then tested with three seeds."""

import statistics

import fastai.callback.schedule  # noqa: F401
import numpy as np
import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from harness import data_file, hardware, print_table
from torch import nn

from fastsparana.dropout import BackdropCallback, DropConnectCallback, DropoutCallback

EPOCHS, BATCH, RATES, SEEDS = 20, 256, (0.1, 0.2, 0.4), (0, 1, 2)


def loader(x, y, shuffle=False):
    def fetch(indices):
        return x[indices], y[indices]

    return DataLoader(range(len(x)), bs=BATCH, shuffle=shuffle, create_batch=fetch, retain=lambda batch, _: batch)


def run(train, held_out, callbacks, seed):
    set_seed(seed)
    model = nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))
    dls = DataLoaders(loader(*train, shuffle=True), loader(*held_out))
    learn = Learner(dls, model, loss_func=F.cross_entropy, metrics=accuracy, cbs=callbacks)
    with learn.no_logging(), learn.no_bar():
        learn.fit_one_cycle(EPOCHS, 1e-2, wd=0.01)
    _, loss, score = learn.final_record
    return 100 * score, loss


def main():
    torch.set_num_threads(1)
    arrays = np.load(data_file("mnist.npz"))
    train, test = (
        (torch.from_numpy(arrays[f"x_{part}"]).flatten(1) / 255, torch.from_numpy(arrays[f"y_{part}"]).long())
        for part in ("train", "test")
    )
    fit, valid = ([each[part] for each in train] for part in (slice(50_000), slice(50_000, None)))
    rows = []
    for kind in (None, DropoutCallback, DropConnectCallback, BackdropCallback):
        rate = max(RATES, key=lambda p, kind=kind: run(fit, valid, [kind(p)], 0)[0]) if kind else ""
        runs = [run(train, test, [kind(rate)] if kind else [], seed) for seed in SEEDS]
        scores, losses = zip(*runs, strict=True)
        spread = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}"
        name = kind.__name__ if kind else "None"
        rows.append([name, rate, spread, f"{statistics.mean(losses):.3f}"])
    print(hardware())
    print_table(["Callback", "p", "Test accuracy", "Test loss"], rows)


if __name__ == "__main__":
    main()
