"""Data-parallel runs. Under torchrun this file runs them all; the tests run each in one process too."""

import pickle
import sys
from functools import partial

import fastai.callback.schedule  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.optimizer import SGD
from fastai.torch_core import num_distrib, rank_distrib, set_seed
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastsparana.all as fs
from tests.suite import real_jobs, resuming, techniques

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def items(count, *shape):
    x = torch.randn(count, *shape, generator=torch.Generator().manual_seed(count))
    return list(zip(x, x.flatten(1)[:, :3].argmax(1), strict=True))


def mlp():
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 3))


def learner(model, *cbs, count=64, shape=(12,), loader=DataLoader):
    dls = DataLoaders(loader(items(count, *shape), batch_size=8, shuffle=True), DataLoader(items(21, *shape), bs=8))
    opt_func = partial(SGD, mom=0.9)
    return Learner(dls, model, loss_func=F.cross_entropy, opt_func=opt_func, lr=0.05, metrics=accuracy, cbs=list(cbs))


def fitted(learn, epochs=2):
    with learn.distributed_ctx():
        learn.fit(epochs)
    return learn


@case
def dense():
    return fitted(learner(mlp(), GradientClip(0.5)))


@case
def uneven_last_batch():
    return fitted(learner(mlp(), count=69))


@case
def last_batch_of_one_item():
    return fitted(learner(mlp(), count=65))


@case
def accumulation():
    return fitted(learner(mlp(), GradientAccumulation(21), count=69))


@case
def torch_loader():
    return fitted(learner(mlp(), count=69, loader=torch.utils.data.DataLoader))


class Switch(nn.Module):
    """Uses a layer only for rare inputs, and an embedding with sparse gradients."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.unused = nn.Linear(12, 3), nn.Linear(12, 3), nn.Linear(1, 1)
        self.table = nn.Embedding(12, 3, sparse=True)

    def forward(self, x):
        y, is_rare = self.common(x) + self.table(x.argmax(1)), x[:, :1] > 1.2
        return y + is_rare * self.rare(x) if is_rare.any() else y


@case
def missing_and_sparse_gradients():
    learn = learner(Switch())
    learn.opt_func = SGD
    return fitted(learn)


@case
def trackers():
    return fitted(learner(mlp(), SaveModelCallback(), EarlyStoppingCallback(min_delta=0.2, patience=1)), epochs=9)


@case
def after_lr_find():
    learn = learner(mlp())
    with learn.distributed_ctx():
        learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
        learn.fit_one_cycle(2)
    return learn


@case
def batchnorm():
    return fitted(learner(nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))))


@case
def batchnorm_with_a_last_batch_of_three():
    return fitted(learner(nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)), count=67))


@case
def last_batch_of_three_items():
    return fitted(learner(mlp(), count=67))


class Pickled(DataLoader):
    """Refuses, as a worker that is not forked does, a loader that cannot be pickled."""

    def __iter__(self):
        pickle.dumps(self)
        return super().__iter__()


@case
def loader_for_spawned_workers():
    return fitted(learner(mlp(), count=69, loader=Pickled))


@case
def gathers_again_after_the_block():
    learn = fitted(learner(mlp()))
    assert learn.to_detach(torch.tensor([rank_distrib()])).tolist() == list(range(num_distrib() or 1))
    assert len(learn.get_preds()[0]) == 21
    return learn


@case
def loads_half_of_each_batch():
    sizes = set()
    learn = fitted(learner(mlp(), Callback(before_step=lambda cb: sizes.add(len(cb.x)))))
    assert sizes == {8 // (num_distrib() or 1)}
    assert learn.dls.train.bs == 8
    return learn


# Choices that need no random numbers, so that one process is their oracle.
REPEATABLE = {
    "sbp": partial(fs.SBPCallback, 0.5, sampler=techniques.fixed_frames),
    "by_data": partial(fs.PruneCallback, 0.75, score="abs_contribution"),
    "by_gradient": partial(fs.PruneCallback, 0.75, score="gradient"),
}


def with_techniques(name):
    names, _, variant = name.partition(":")
    replaced = REPEATABLE | ({"prune": REPEATABLE[variant]} if variant else {})
    return fitted(techniques.build(*names.split("+"), **replaced), epochs=4)


for name in (
    *("sbp", "trees", "prune", "prune:by_data", "prune:by_gradient", "rigl", "set", "subset", "dropconnect"),
    *("trees+rigl+ema", "sbp+prune+swa"),
):
    CASES[name] = partial(with_techniques, name)


@case
def averaged_batchnorm():
    return fitted(learner(nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)), fs.SWACallback(0)))


class InDDP(Callback):
    """What fastai's DistributedTrainer does, which itself needs CUDA."""

    order = 11

    def before_fit(self):
        self.learn.model = DistributedDataParallel(self.model)

    def before_batch(self):
        if self.training:
            self.learn.xb, self.learn.yb = (self.x.chunk(2)[rank_distrib()],), (self.y.chunk(2)[rank_distrib()],)

    def after_fit(self):
        self.learn.model = self.model.module


def under_ddp(name):
    set_seed(0)
    learn = techniques.build(*name.split("+"), **REPEATABLE)
    with learn.distributed_ctx():
        pass  # joins the process group
    learn.fit(4, cbs=[InDDP()] if num_distrib() else [])
    return learn


for name in ("sbp+prune+swa", "rigl+ema", "dropconnect"):
    CASES[f"ddp:{name}"] = partial(under_ddp, name)


def outcome(name):
    # Ranks start from different weights, patterns and shuffles. Rank 0's must win.
    set_seed(rank_distrib())
    learn = CASES[name]()
    log = torch.tensor([list(row) for row in learn.recorder.values])
    return {"state": learn.model.state_dict(), "log": log, "predictions": learn.get_preds()[0]}


def refusals():
    odd, stream = learner(mlp()), learner(mlp())
    odd.dls.train.bs, stream.dls.train = 7, DataLoader(iter(items(8, 12)), bs=8)
    messages = []
    for learn in (odd, stream):
        try:
            fitted(learn)
        except (TypeError, ValueError) as error:
            messages.append(str(error))
    return messages


def table_over_ranks():
    """A rank's own selection, the same after resuming, and the selection among all members."""

    def fitted_table(seed, file=None, **options):
        set_seed(seed + rank_distrib())
        learn = real_jobs.table_learner().add_cb(resuming.SeedEachEpoch())
        with learn.distributed_ctx():
            (learn.load(file) if file else learn).fit(8, **options)
            return learn, learn.model.gathered(), learn.greedy_ensemble()

    learn, gathered, best = fitted_table(0, cbs=SaveModelCallback(every_epoch=True, with_opt=True))
    resumed = fitted_table(10, "model_2", start_epoch=3)[0]
    best.export("table.pkl")
    found = {"own": learn, "resumed": resumed, "best": best}
    found = {name: each.get_preds()[0] for name, each in found.items()}
    apart = real_jobs.table_learner(first_valid=100 * rank_distrib())
    with apart.distributed_ctx(), pytest.raises(ValueError, match="validate on different rows"):
        apart.greedy_ensemble()
    members = torch.stack([learn.member(i).get_preds()[0] for i in range(4)])
    votes = {"votes": learn.model.votes, "all_votes": gathered.votes, "best_votes": best.model.votes}
    return found | votes | {"members": members, "chosen": best.members}


if __name__ == "__main__":
    results = {name: outcome(name) for name in sys.argv[1:] or CASES}
    torch.save(results | {"refusals": refusals(), "table": table_over_ranks()}, f"rank{rank_distrib()}.pt")
