"""Small Learners for the tests of sparse layers and of pruning."""

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastcore.basics import noop

from fastsparana.core.weights import weights_of
from tests.pruning.cases import convnet, data, mlp

__all__ = ["convnet", "dense_weights", "learner", "mlp", "waits_of_a_step"]


class Rows(list):
    def new_empty(self):
        return Rows()


def learner(model, device, make=Learner, shape=(12,), **options):
    """A silent Learner with six training batches, in a fixed order."""
    rows = list(zip(*data(128, shape), strict=True))
    dls = DataLoaders.from_dsets(Rows(rows[:96]), Rows(rows[96:]), bs=16, shuffle=False, num_workers=0, device=device)
    learn = make(dls, model, loss_func=CrossEntropyLossFlat(), metrics=accuracy, **options)
    learn.logger = noop
    return learn.remove_cbs([each for each in learn.cbs if each.name == "progress"])


def dense_weights(target):
    model = target if isinstance(target, torch.nn.Module) else target.model
    return [
        (each.module.weight.clone() if each.is_sparse else each.parameter).detach().cpu() for each in weights_of(model)
    ]


def waits_of_a_step(learn, count_waits, step=4):
    """How often one whole training batch of a fit's second epoch waits for the device."""
    counts = []

    def count_this_one(_):
        def one_batch(i, batch):
            if learn.training and i == step:
                counts.append(count_waits(lambda: Learner.one_batch(learn, i, batch)))
            else:
                Learner.one_batch(learn, i, batch)

        learn.one_batch = one_batch

    learn.fit(2, cbs=Callback(before_fit=count_this_one))
    return counts[1]
