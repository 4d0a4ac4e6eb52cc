"""Small models, data and Learners for the tests of sparse training."""

from functools import partial

import fastai.callback.schedule  # noqa: F401
import torch
from fastai.callback.core import TrainEvalCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner, Recorder
from fastai.optimizer import SGD, Adam, Lamb, Larc, OptimWrapper, QHAdam, RAdam, RMSProp, ranger
from torch import nn

from fastsparana.ensemble.callback import EnsembleCallback
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.training.loss import DPEMLoss
from fastsparana.sparse.layers import SparseLayer

OPTIMIZERS = {
    "sgd": partial(SGD, mom=0.9),
    "sgd_l2": partial(SGD, mom=0.9, decouple_wd=False),
    "adam": Adam,
    "radam": RAdam,
    "rmsprop": RMSProp,
    "qhadam": QHAdam,
    "lamb": Lamb,
    "larc": Larc,
    "ranger": partial(ranger, k=2),
    "torch_adamw": partial(OptimWrapper, opt=torch.optim.AdamW),
}


def mlp(seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 3))


def convnet(seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    features = nn.Conv2d(3, 8, 2, padding=1), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 6, 2)
    return nn.Sequential(nn.Unflatten(1, (3, 2, 2)), *features, nn.Flatten(), nn.Linear(24, 3))


def data(n=128, shape=(12,)):
    x = torch.randn(n, *shape, generator=torch.Generator().manual_seed(1))
    return x, x.flatten(1)[:, :3].argmax(1)


def cross_entropy(output, target):
    return nn.functional.cross_entropy(output, target).float()  # fastai's Recorder takes no other type


def learner(model, bs=16, xy=None, loss_func=None, **options):
    """A silent Learner whose batches come in a fixed order."""
    x, y = data() if xy is None else xy
    x = x.to(next(model.parameters()).dtype)
    batches = list(zip(x.split(bs), y.split(bs), strict=True))
    dls = DataLoaders(batches, batches[:2], device="cpu")
    cbs = [TrainEvalCallback(), Recorder(), *options.pop("cbs", [])]
    learn = Learner(dls, model, loss_func or cross_entropy, cbs=cbs, default_cbs=False, **options)
    learn.logger = lambda _: None
    return learn


def ensemble(modelfn, n=2, backend="batched", **options):
    model = DataParallelEnsembleModule(n, modelfn, backend=backend)
    cbs = [EnsembleCallback(), *options.pop("cbs", [])]
    return learner(model, loss_func=DPEMLoss(cross_entropy), cbs=cbs, **options)


def weights(model):
    """The dense weight of each linear or convolutional layer."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d | SparseLayer)]
    return [each.weight.detach().clone() for each in layers]


def nonzeros(model):
    return [int(weight.count_nonzero()) for weight in weights(model)]


def pattern(layer):
    """A sparse layer's mask, in the dense shape."""
    mask = torch.zeros(layer.matrix_shape, dtype=torch.bool)
    rows = torch.arange(len(mask)).repeat_interleave(layer.crow_indices.diff())
    mask[rows, layer.col_indices] = True
    return mask.view(layer.dense_shape)


def state(model):
    return {key: each.clone() for key, each in model.state_dict().items() if torch.is_tensor(each)}


def assert_same_state(model, expected):
    torch.testing.assert_close(state(model), expected, rtol=0, atol=0)
