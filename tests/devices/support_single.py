"""One small model and its data, alike on every device."""

import fastai.callback.all  # noqa: F401
import torch
from fastai.basics import SGD, CrossEntropyLossFlat, DataLoaders, Learner, noop, set_seed
from torch import nn


def normed_mlp():
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    )


def learner(device, *cbs, build=normed_mlp, n_batches=4):
    set_seed(0)
    x = torch.randn(8 * n_batches + 8, 8)
    items = list(zip(x, x[:, :3].argmax(1), strict=True))
    dls = DataLoaders.from_dsets(items[8:], items[:8], bs=8, num_workers=0, device=torch.device(device))
    learn = Learner(dls, build(), CrossEntropyLossFlat(), opt_func=SGD, lr=0.1, cbs=list(cbs))
    learn.logger = noop
    return learn.remove_cb(learn.progress)


def state(learn):
    return {name: each.cpu() for name, each in learn.model.state_dict().items()}


def waits_per_step(count_waits, make):
    """The waits that four more training steps add to a fit, where `make(n_batches=...)` gives the Learner."""

    def waits(n_batches):
        learn = make(n_batches=n_batches)
        learn.fit(1)
        return count_waits(lambda: learn.fit(1))

    return waits(8) - waits(4)
