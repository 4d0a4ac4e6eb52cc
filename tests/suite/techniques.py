"""Small Learners that use any set of techniques, on clips or on trees.

`stored/*_v1.pkl` name `ClipModel`, `Items` and `ignore` by this module's path.
"""

from functools import partial

import fastai.callback.schedule  # noqa: F401
import numpy as np
import torch
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.layers import TimeDistributed
from fastai.learner import Learner, Metric
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from torch import nn

import fastsparana.all as fs
from fastsparana.demo.listops import listops_dls

RATE, SPARSITY, PRUNED, SUBSET, DECAY, KEPT_FRAMES = 0.3, 0.5, 0.75, 0.25, 0.45, [0, 3]
TEACHERS_SHARE, TEMPERATURE = 0.6, 2.0

CALLBACKS = {
    "averaging": partial(fs.AvgWeightsCallback, every=3),
    "sbp": partial(fs.SBPCallback, 0.5),
    "dropout": partial(fs.DropoutCallback, RATE),
    "dropconnect": partial(fs.DropConnectCallback, RATE),
    "backdrop": partial(fs.BackdropCallback, RATE),
    "prune": partial(fs.PruneCallback, PRUNED),
    "rigl": partial(fs.RigLCallback, every=3),
    "set": partial(fs.SETCallback, every=3),
    "subset": partial(fs.TrainSubsetCallback, SUBSET),
    "swa": partial(fs.SWACallback, 0.25),
    "ema": partial(fs.EMACallback, DECAY),
    "fge": partial(fs.FGECallback, cycle=1),
}
TECHNIQUES = ["ensemble", "trees", "sparse", *CALLBACKS, "folds", "stopping", "distill"]
ENSEMBLES, SPARSE = {"ensemble", "averaging", "folds", "stopping"}, {"sparse", "rigl", "set"}


def fixed_frames(n, k):
    return KEPT_FRAMES


class ClipModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = TimeDistributed(nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh()))
        self.head = nn.Linear(32, 3)

    def forward(self, clips):
        return self.head(self.encoder(clips).flatten(1))


class Items(list):
    def new_empty(self):  # export asks for it
        return Items()


class Progress(Metric):
    """Rises with each epoch for all but member 0, which therefore stops after two."""

    value = 0

    def accumulate(self, learn):
        self.value = 0 if vars(learn).get("member") == 0 else learn.epoch


def teacher_of(modelfn):
    with torch.random.fork_rng([]):
        torch.manual_seed(7)
        return modelfn()


def clip_dls(device=None, bs=8):
    clips = torch.randn(44, 4, 6, generator=torch.Generator().manual_seed(0))
    items = list(zip(clips, clips[:, :3, 0].argmax(1), strict=True))
    loaders = DataLoader(Items(items[:32]), bs=bs, shuffle=True), DataLoader(Items(items[32:]), bs=12)
    return DataLoaders(*loaders, device=device)


def tree_model(dls):
    return fs.tree_model(dls, "rnn", 6, 8, dropout=0, emb_dropout=0)


def build(*names, opt_func=SGD, lr=0.1, device=None, **replaced):
    """A quiet Learner with four batches an epoch. `replaced` gives other callbacks for some of the names."""
    options = {
        "opt_func": opt_func,
        "lr": lr,
        "cbs": [(replaced.get(n) or CALLBACKS[n])() for n in names if n in CALLBACKS],
    }
    bs = 4 if "folds" in names else 8
    if "stopping" in names:
        options["metrics"] = Progress()
        options["cbs"].append(EarlyStoppingCallback("progress", np.greater))
    if "trees" in names:
        dls = listops_dls(16, 6, bs=bs // 2, device=device)
        modelfn, options = partial(tree_model, dls), fs.tree_learner_args("rnn", **options)
    else:
        dls, modelfn, options = clip_dls(device, bs), ClipModel, options | {"loss_func": CrossEntropyLossFlat()}
    if ENSEMBLES & set(names):
        learn = fs.ensemble_learner(dls, modelfn, n=2, data="kfold" if "folds" in names else "shared", **options)
    else:
        learn = Learner(dls, modelfn(), **options)
    if "distill" in names:
        learn.add_cb(fs.DistillCallback(teacher_of(modelfn), TEACHERS_SHARE, TEMPERATURE))
    if SPARSE & set(names):
        fs.sparsify(learn, SPARSITY, distribution="uniform")
    return quiet(learn)


def ignore(row):
    pass


def quiet(learn):
    learn.logger = ignore
    return learn.remove_cb(learn.progress) if hasattr(learn, "progress") else learn
