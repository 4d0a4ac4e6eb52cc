"""Run by torchrun from test_ranks.py, which calls the same scenarios in one process."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from fastai.basics import load_learner, set_seed
from fastai.callback.all import EarlyStoppingCallback, SaveModelCallback
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastsparana.distributed.context  # noqa: F401
from fastsparana.ensemble.averaging import AvgGradientsCallback, AvgWeightsCallback
from fastsparana.ensemble.snapshots import FGECallback
from fastsparana.sparse.layers import SparseLinear
from tests.ensemble.support import make_dls, mlp, normed_mlp, together


def sparse():
    return nn.Sequential(SparseLinear(6, 3, 0.5))


def trackers():
    return [AvgWeightsCallback(4), SaveModelCallback(), EarlyStoppingCallback()]


SCENARIOS = {
    "apart": (mlp, "bootstrap", list),
    "weights": (mlp, "shard", lambda: [AvgWeightsCallback(2)]),
    "batchnorm": (normed_mlp, "shuffle", lambda: [AvgWeightsCallback("epoch", rule="diloco")]),
    "median": (mlp, "kfold", lambda: [AvgWeightsCallback(3, rule=lambda stack: stack.median(0).values)]),
    "gradients": (mlp, "shard", lambda: [AvgGradientsCallback()]),
    "sources": (mlp, "sources", lambda: [AvgWeightsCallback(2, rule="weighted")]),
    "patterns": (sparse, "shuffle", lambda: [AvgWeightsCallback(2, sync_start=False)]),
    "trackers": (mlp, "shuffle", trackers),
}
COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "barrier", "all_gather_object")


@contextlib.contextmanager
def counted(calls):
    def call(name, function, *args, **kwargs):
        calls.append((name, args[0].nbytes if args and torch.is_tensor(args[0]) else 0))
        return function(*args, **kwargs)

    originals = {name: getattr(dist, name) for name in COLLECTIVES}
    vars(dist).update({name: partial(call, name, function) for name, function in originals.items()})
    yield
    vars(dist).update(originals)


def run(name, members):
    modelfn, data, cbs = SCENARIOS[name]
    set_seed(0)
    dls, models = make_dls(size=64, bs=4, shuffle=True), [modelfn() for _ in range(8)]
    data = [make_dls(size=8 + 4 * i).train_ds for i in range(8)][members] if data == "sources" else data
    learn = together(dls, iter(models[members]).__next__, len(models[members]), data=data, cbs=cbs())
    calls = []
    with learn.distributed_ctx():
        if name == "trackers":
            learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        with counted(calls):
            learn.fit(2, 0.01)
        return {"state": learn.model.gathered().state_dict(), "calls": calls, "log": list(learn.recorder.values[-1])}


def files_after_the_block(rank):
    """This rank's weights, and those that it gets back from a checkpoint and from an export."""
    set_seed(rank)
    learn = together(make_dls(exportable=True), n=2, cbs=FGECallback(cycle=1))
    with learn.distributed_ctx():
        learn.fit(1)
    trained = learn.model.stacked[0].weight.detach().clone()
    learn.save("members")
    learn.export()
    learn.model.stacked[0].weight.data.zero_()
    exported = load_learner("export.rank1.pkl" if rank else "export.pkl")
    return [trained, *(each.model.stacked[0].weight.detach() for each in (learn.load("members"), exported))]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {name: run(name, slice(4 * rank, 4 * rank + 4)) for name in SCENARIOS}
    results["files"] = files_after_the_block(rank)
    try:
        DistributedDataParallel(together(make_dls()).model)
    except RuntimeError as error:
        results["refusal"] = str(error)
    torch.save(results, f"rank{rank}.pt")
    dist.destroy_process_group()
