"""Pruning, RigL and SET on MNIST with LeNet-300-100.

    accuracy [RECIPE...]             test accuracy, epoch time and file size, over --seeds
    validate RECIPE [KEY=VALUE...]   accuracy on the validation split, to choose settings
    overhead                         what RigL's rounds add to training time
    pruning [lenet|resnet]           what the default PruneCallback adds to a fit of one epoch

`validate` trains on 50,000 training images and scores the other 10,000. Only `accuracy` reads the test set.
"""

import argparse
import ast
import io
import statistics
import time
import warnings
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise, product

import fastai.callback.schedule  # noqa: F401
import numpy as np
import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders
from fastai.learner import Learner, Recorder
from fastai.optimizer import Adam
from harness import data_file, hardware, interleaved_medians, print_table
from torch import nn
from torchvision.models import resnet18

from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.sparse.convert import sparsify, to_sparse
from fastsparana.sparse.layers import SparseLinear


@dataclass(frozen=True)
class Recipe:
    method: str  # dense, prune, static, rigl or set
    sparsity: float = 0.0
    epochs: int = 20
    lr: float = 1e-2
    wd: float = 0.1
    bs: int = 128
    smoothing: float = 0.0
    input_dropout: float = 0.0
    every: int = 100  # steps between RigL's rounds
    start_sparsity: float = 0.0  # if set, start denser and prune to `sparsity` while rewiring
    shift: int = 0  # augmentation: move each batch by up to this many pixels


RECIPES = {
    "dense": Recipe("dense", smoothing=0.1),
    "prune98": Recipe("prune", 0.98),
    "rigl90": Recipe("rigl", 0.9, smoothing=0.1),
    "rigl98": Recipe("rigl", 0.98, lr=0.02),
    "set90": Recipe("set", 0.9),
}
RECORD = Recipe("rigl", 1 - 6650 / 266_200, epochs=100, lr=0.02, smoothing=0.05, start_sparsity=0.9)
LONG_RECIPES = {"record": RECORD, "record_shifted": replace(RECORD, shift=1)}


class Batches:
    """Shuffled slices of tensors in memory, so that the times are the model's and not the loader's."""

    def __init__(self, x, y, bs, shift):
        self.x, self.y, self.bs, self.shift = x, y, bs, shift

    def __len__(self):
        return -(-len(self.x) // self.bs)

    def __iter__(self):
        for part in torch.randperm(len(self.x)).split(self.bs) if len(self.x) else ():
            images = self.x[part]
            if self.shift:
                offsets = torch.randint(-self.shift, self.shift + 1, (2,)).tolist()
                images = images.view(-1, 28, 28).roll(offsets, (1, 2)).flatten(1)
            yield images, self.y[part]


@cache
def mnist(split):
    with np.load(data_file("mnist.npz")) as arrays:
        images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
    return (torch.from_numpy(images).flatten(1) / 255 - 0.1307) / 0.3081, torch.from_numpy(labels).long()


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def make_learner(recipe, x, y, widths=(784, 300, 100, 10)):
    model = mlp(*widths)
    if recipe.input_dropout:
        model.insert(0, nn.Dropout(recipe.input_dropout))
    if recipe.method not in ("dense", "prune"):
        sparsify(model, recipe.start_sparsity or recipe.sparsity)
    callbacks = {
        "prune": [PruneCallback(recipe.sparsity)],
        "rigl": [RigLCallback(every=recipe.every)],
        "set": [SETCallback()],
    }
    cbs = callbacks.get(recipe.method, []) + (callbacks["prune"] if recipe.start_sparsity else [])
    return quiet_learner(model, recipe, x, y, cbs)


def quiet_learner(model, recipe, x, y, cbs=None):
    dls = DataLoaders(Batches(x, y, recipe.bs, recipe.shift), Batches(x[:0], y[:0], recipe.bs, 0), device="cpu")
    loss = nn.CrossEntropyLoss(label_smoothing=recipe.smoothing)
    learn = Learner(dls, model, loss, opt_func=Adam, wd=recipe.wd, cbs=cbs)
    return learn.remove_cbs([each for each in learn.cbs if each.order >= Recorder.order])


def train(recipe, seed, x, y):
    """The trained model in sparse storage, and the CPU seconds of an epoch."""
    torch.manual_seed(seed)
    learn = make_learner(recipe, x, y)
    learn.model(x[:2]).sum().backward()  # compiles the kernels, outside the timed part
    learn.model.zero_grad()
    start = time.process_time()
    learn.fit_one_cycle(recipe.epochs, recipe.lr)
    seconds = (time.process_time() - start) / recipe.epochs
    return to_sparse(learn, min_sparsity=0.5, report=False).model.eval(), seconds


@torch.no_grad()
def percent_correct(model, x, y):
    return 100 * (torch.cat([model(part) for part in x.split(500)]).argmax(1) == y).double().mean().item()


def weight_count(model):
    layers = [each for each in model if isinstance(each, nn.Linear | SparseLinear)]
    return sum(each.nnz if isinstance(each, SparseLinear) else int(each.weight.count_nonzero()) for each in layers)


def file_bytes(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return file.getbuffer().nbytes


def accuracy(arguments):
    """The recipes take turns within each seed, so that drift hits their times alike."""
    runs = {name: [] for name in arguments.words or RECIPES}
    for seed, name in product(arguments.seeds, runs):
        model, seconds = train((RECIPES | LONG_RECIPES)[name], seed, *mnist("train"))
        runs[name].append((percent_correct(model, *mnist("test")), seconds, weight_count(model), file_bytes(model)))
        print(
            "{}, seed {}: {:.2f}%, {:.2f} s an epoch, {} weights, {} bytes".format(name, seed, *runs[name][-1]),
            flush=True,
        )
    rows = []
    for name, results in runs.items():
        percents, seconds, counts, sizes = zip(*results, strict=True)
        rows.append(
            [name, f"{statistics.mean(percents):.2f}", f"{statistics.median(seconds):.2f}", counts[0], sizes[0]]
        )
    print_table(["recipe", "test accuracy, %", "seconds an epoch", "weights", "file, bytes"], rows)


def validate(arguments):
    x, y = mnist("train")
    for trial in " ".join(arguments.words).split("+"):  # several trials are joined by +
        name, *settings = trial.split()
        changes = {key: ast.literal_eval(value) for key, value in (each.split("=") for each in settings)}
        recipe = replace((RECIPES | LONG_RECIPES)[name], **changes)
        model, _ = train(recipe, 100, x[:50_000], y[:50_000])
        score = percent_correct(model, x[50_000:], y[50_000:])
        print(f"{recipe}: {score:.2f}% on validation", flush=True)


def overhead(_):
    """The same sparse model with and without RigL, which rewires for the whole fit at its largest fraction."""
    rows = []
    for widths, sparsity, bs, steps in (
        ((784, 300, 100, 10), 0.9, 128, 401),
        ((784, 300, 100, 10), 0.98, 128, 401),
        ((784, 4096, 4096, 10), 0.95, 256, 101),
        ((784, 4096, 4096, 10), 0.99, 256, 101),
    ):
        x, y = (each[: bs * steps] for each in mnist("train"))
        learn = make_learner(Recipe("static", sparsity, bs=bs), x, y, widths)
        rigl = RigLCallback(every=100, end=1, anneal=False)
        fits = {"static": partial(learn.fit, 1, 1e-3), "rigl": partial(learn.fit, 1, 1e-3, cbs=rigl)}
        static, rewired = interleaved_medians(fits, rounds=3).values()
        times = (f"{1000 * each / steps:.2f}" for each in (static, rewired))
        rows.append(["-".join(map(str, widths)), f"{sparsity:.0%}", bs, *times, f"{rewired / static - 1:+.1%}"])
    print_table(["MLP", "sparsity", "batch", "ms a step, fixed pattern", "with RigL", "added"], rows)


def resnet():
    """ResNet-18 on the digits, enlarged to 64² in three channels."""
    model = resnet18(num_classes=10)
    model.register_forward_pre_hook(lambda _, x: F.interpolate(x[0].view(-1, 1, 28, 28), 64).expand(-1, 3, -1, -1))
    return model


def pruning(arguments):
    """Each fit starts from a dense model, and so holds all of the callback's rounds."""
    models, rows = {"lenet": (partial(mlp, 784, 300, 100, 10), 128, 468), "resnet": (resnet, 32, 30)}, []
    for name in arguments.words or models:
        build, bs, steps = models[name]
        dense, (x, y) = build(), (each[: bs * steps] for each in mnist("train"))

        def fit(cbs, steps=steps, dense=dense, bs=bs, x=x, y=y):
            quiet_learner(deepcopy(dense), Recipe("dense", bs=bs), x[: bs * steps], y[: bs * steps]).fit(1, cbs=cbs)

        fit(PruneCallback(), steps=2)
        fits = {"plain": partial(fit, None), "pruning": partial(fit, PruneCallback())}
        plain, pruned = interleaved_medians(fits, rounds=arguments.rounds, warmup=0).values()
        rows.append([name, bs, steps, f"{plain:.2f}", f"{pruned:.2f}", f"{pruned / plain:.2f}×"])
    print_table(["model", "batch", "steps", "seconds, plain", "with PruneCallback", "ratio"], rows)


if __name__ == "__main__":
    commands = {each.__name__: each for each in (accuracy, validate, overhead, pruning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=3, help="of each fit, for `pruning`")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    # Moments of unused weights decay into denormal numbers, which would slow the dense baseline most.
    torch.set_flush_denormal(True)
    print(hardware(), flush=True)
    commands[arguments.command](arguments)
