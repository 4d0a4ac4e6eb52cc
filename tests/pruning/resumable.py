"""Runs that are saved halfway. As a script, this finishes each from its checkpoint in the working directory."""

import torch

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.pruning.subsets import TrainSubsetCallback
from fastsparana.sparse.convert import sparsify
from tests.pruning.cases import convnet, ensemble, learner, mlp, state


def sparse_mlp():
    return sparsify(mlp(), 0.7, "uniform")


RUNS = {
    "prune": lambda: (learner(convnet()), [PruneCallback(0.8)]),
    "prune_random": lambda: (learner(mlp()), [PruneCallback(0.8, "random", rounds=5)]),
    "prune_sparse": lambda: (learner(sparse_mlp()), [PruneCallback(0.85, scope="layer")]),
    "prune_ensemble": lambda: (ensemble(mlp), [PruneCallback(0.8)]),
    "prune_sparse_ensemble": lambda: (ensemble(sparse_mlp), [PruneCallback(0.8)]),
    "rewind": lambda: (learner(convnet()), [PruneCallback(0.7, rewind=0.1)]),
    "rigl": lambda: (learner(sparse_mlp()), [RigLCallback(every=3)]),
    "rigl_ensemble": lambda: (ensemble(sparse_mlp), [RigLCallback(every=3)]),
    "rigl_ema": lambda: (learner(sparse_mlp()), [RigLCallback(every=3), EMACallback(0.9)]),
    "prune_swa": lambda: (learner(mlp()), [PruneCallback(0.8), SWACallback(0.25)]),
    "set": lambda: (learner(sparse_mlp()), [SETCallback()]),
    "subset": lambda: (learner(mlp()), [TrainSubsetCallback(0.2, pick="bottom")]),
    "subset_rigl": lambda: (learner(sparse_mlp()), [TrainSubsetCallback(0.5, pick="random"), RigLCallback(every=3)]),
}


def finish(name):
    learn, callbacks = RUNS[name]()
    learn.load(name)
    torch.set_rng_state(torch.load(f"{name}.rng"))
    learn.fit_one_cycle(4, 2e-2, cbs=callbacks, start_epoch=2)
    return state(learn.model)


if __name__ == "__main__":
    torch.save({name: finish(name) for name in RUNS}, "finished.pt")
