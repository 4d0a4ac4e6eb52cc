"""Small models and data, and the oracle: each member trained alone."""

import fastai.callback.all  # noqa: F401
import torch
from fastai.basics import Callback, CrossEntropyLossFlat, DataLoaders, Learner, TfmdDL, set_seed
from fastai.tabular.model import TabularModel
from fastcore.basics import noop
from torch import nn
from torch.utils.data import TensorDataset

from fastsparana.ensemble.engine.batches import unstack_members
from fastsparana.ensemble.learner import ensemble_learner


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def normed_mlp():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def conv1d():
    return nn.Sequential(nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3))


def conv2d():
    body = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.Flatten(), nn.Linear(36, 3))


def tabular():
    return TabularModel([(5, 3), (5, 2)], n_cont=6, out_sz=3, layers=[8])


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(32, 3))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(8, 5, batch_first=True, **options)
        self.head = nn.Linear(5 * (1 + self.rnn.bidirectional), 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.decoder = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5)
        self.decoder.weight = self.words.weight

    def forward(self, x):
        return self.decoder(self.words(x).mean(1).tanh())


def floats(*shape):
    return lambda size: [torch.randn(size, *shape)]


def words(size):
    return [torch.randint(5, (size, 2))]


MODELS = {
    "mlp": (mlp, floats(6)),
    "conv1d": (conv1d, floats(2, 8)),
    "conv2d": (conv2d, floats(2, 6, 6)),
    "tabular": (tabular, lambda size: [*words(size), torch.randn(size, 6)]),
    "transformer": (transformer, floats(4, 8)),
    "lstm": (lambda: Recurrent(nn.LSTM), floats(4, 8)),
    "gru": (lambda: Recurrent(nn.GRU), floats(4, 8)),
    "tied": (Tied, words),
}


class Rows(TensorDataset):
    def new_empty(self):
        return Rows(*(each[:0] for each in self.tensors))


def make_dls(inputs=MODELS["mlp"][1], size=48, bs=8, shuffle=False, exportable=False):
    def dataset(size):
        xs = inputs(size)
        return (Rows if exportable else TensorDataset)(*xs, xs[-1].flatten(1)[:, :3].argmax(1))

    train = TfmdDL(dataset(size), bs=bs, shuffle=shuffle, num_workers=0)
    return DataLoaders(train, TfmdDL(dataset(20), bs=bs, num_workers=0))


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(learn.progress) if hasattr(learn, "progress") else learn


def together(dls, modelfn=mlp, n=3, **options):
    return quiet(ensemble_learner(dls, modelfn, n, **{"loss_func": CrossEntropyLossFlat()} | options))


def alone(dls, model, **options):
    return quiet(Learner(dls, model, **{"loss_func": CrossEntropyLossFlat()} | options))


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


def assert_trains_as_alone(dls, modelfn, train=lambda learn: learn.fit(5, 3e-3), cbs=list, n=3, **options):
    """Train `n` members together and one by one, from the same weights and random state."""
    set_seed(1)
    models = [modelfn() for _ in range(n)]
    set_seed(1)
    learn = together(dls, modelfn, n, cbs=cbs(), **options)
    options.pop("backend", None)
    start = learn.model.stacked.state_dict(keep_vars=True)
    start = {name: stack.detach().clone() for name, stack in start.items()}
    set_seed(2)
    train(learn)
    assert any(not torch.equal(stack, start[name]) for name, stack in learn.model.stacked.named_parameters())
    for i, model in enumerate(models):
        solo = alone(dls, model, cbs=cbs(), **options)
        set_seed(2)
        train(solo)
        assert_same_weights(learn.model.member_model(i), model)
    return learn


class SeenBatches(Callback):
    """Keeps each training batch, as `[epoch][member][step]`."""

    run_valid, whole_ensemble = False, True

    def __init__(self):
        self.seen = []

    def before_train(self):
        self.seen.append([[] for _ in range(self.model.world_size)])

    def before_batch(self):
        fields = [unstack_members(each, self.model.world_size) for each in (*self.xb, *self.yb)]
        for i, batches in enumerate(self.seen[-1]):
            batches.append(tuple(each[i] for each in fields))
