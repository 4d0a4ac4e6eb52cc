from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelBackwardException
from fastai.callback.preds import MCDropoutCallback
from fastai.callback.schedule import SchedLin
from fastai.callback.training import GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.optimizer import SGD
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastsparana.core.hidden_layers import hidden_readers
from fastsparana.dropout import BackdropCallback, DropConnectCallback, DropoutCallback
from fastsparana.sparse.layers import SparseLinear

CALLBACKS = [DropoutCallback, DropConnectCallback, BackdropCallback]


def learner(model, *cbs, shape=(6,)):
    generator = torch.Generator().manual_seed(1)
    items = list(zip(torch.randn(64, *shape, generator=generator), torch.arange(64) % 3, strict=True))
    dls = DataLoaders(DataLoader(items, bs=16), DataLoader(items, bs=16))
    learn = Learner(dls, model, loss_func=F.cross_entropy, opt_func=SGD, lr=0.1, cbs=list(cbs))
    learn.logger = lambda row: None
    return learn


def mlp(linear=nn.Linear):
    return nn.Sequential(linear(6, 32), nn.Tanh(), linear(32, 32), nn.Tanh(), linear(32, 3))


def half_sparse(n_in, n_out):
    return SparseLinear(n_in, n_out, sparsity=0.5)


def trained(model, *cbs, **options):
    torch.manual_seed(5)
    learner(model, *cbs, **options).fit(2)
    return [each.detach() for each in model.parameters()]


def before_layers(model, inserted):
    """The oracle: the same layers, with `inserted[i]` put in front of layer i."""
    layers = deepcopy(model)
    return nn.Sequential(*(m for i, layer in enumerate(layers) for m in (inserted.get(i, nn.Identity()), layer)))


@pytest.mark.parametrize("linear", [nn.Linear, half_sparse])
@pytest.mark.parametrize(
    ("p", "by_layer"),
    [(0.4, {2: 0.4, 4: 0.4}), ([0.1, 0.6], {2: 0.1, 4: 0.6}), ({"0": 0.2, "4": 0.5}, {0: 0.2, 4: 0.5})],
)
def test_dropout_equals_dropout_layers(linear, p, by_layer):
    model = mlp(linear)
    oracle = before_layers(model, {i: nn.Dropout(rate) for i, rate in by_layer.items()})
    torch.testing.assert_close(trained(model, DropoutCallback(p)), trained(oracle), rtol=0, atol=0)


def test_finding_the_layers_leaves_batchnorm_and_the_generator_alone():
    model = nn.Sequential(
        nn.BatchNorm2d(2), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 3)
    )
    oracle = before_layers(model, {5: nn.Dropout(0.3)})
    trained(model, DropoutCallback(0.3), shape=(2, 4, 4))
    trained(oracle, shape=(2, 4, 4))
    torch.testing.assert_close(list(model.state_dict().values()), list(oracle.state_dict().values()), rtol=0, atol=0)


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(6, 3), nn.Linear(1, 1)
        self.embed, self.first, self.rnn = nn.Embedding(2, 6), nn.Linear(6, 6), nn.GRU(6, 6)
        self.block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)

    def forward(self, x):
        states = torch.zeros_like(x)
        states[:] = self.first(x + self.embed((x[..., 0] > 0).long()))
        return self.head(self.block(self.rnn(states)[0]).mean(1))


def test_hidden_layers_follow_the_data_and_not_the_order_of_registration():
    assert hidden_readers(Tangled(), [torch.randn(2, 5, 6)]) == ["rnn", "block.linear1", "block.linear2", "head"]


def test_a_schedule_drives_the_models_own_layers():
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.9), nn.Linear(8, 3))
    rates = []
    model[1].register_forward_pre_hook(lambda layer, args: rates.append(layer.p) if layer.training else None)
    learner(model, DropoutCallback(SchedLin(0, 0.4), own_layers=True)).fit(2)
    assert rates == pytest.approx([0.05 * step for step in range(8)])
    assert model[1].p == 0.9


@pytest.mark.parametrize("own_layers", [False, True])
def test_monte_carlo_predictions_vary_only_on_request(own_layers):
    learn = learner(before_layers(mlp(), {2: nn.Dropout(0.0)}), DropoutCallback(0.5, own_layers=own_layers))
    first, second = (learn.get_preds(cbs=MCDropoutCallback())[0] for _ in range(2))
    assert not torch.allclose(first, second)
    assert torch.equal(learn.get_preds()[0], learn.get_preds()[0])


class MaskedByHand(nn.Module):
    def __init__(self, model, p):
        super().__init__()
        self.model, self.p = model, p

    def forward(self, x):
        weights = {name: each for name, each in self.model.named_parameters() if not name.endswith("bias")}
        masks = {name: F.dropout(torch.ones_like(each), self.p, self.training) for name, each in weights.items()}
        return torch.func.functional_call(self.model, {name: weights[name] * masks[name] for name in weights}, x)


@pytest.mark.parametrize("linear", [nn.Linear, half_sparse])
def test_dropconnect_equals_masking_by_hand_and_clipping_sees_the_real_gradients(linear):
    model = mlp(linear)
    oracle = MaskedByHand(deepcopy(model), 0.3)
    ours = trained(model, DropConnectCallback(0.3), GradientClip(0.05))
    torch.testing.assert_close(ours, trained(oracle, GradientClip(0.05)), rtol=0, atol=1e-7)


def test_dropconnect_gives_tied_weights_one_mask():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    oracle = MaskedByHand(deepcopy(model), 0.5)
    torch.testing.assert_close(trained(model, DropConnectCallback(0.5)), trained(oracle), rtol=0, atol=1e-6)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("callback", CALLBACKS)
def test_checkpointing_recomputes_with_the_same_masks(callback):
    model = mlp()
    twin = Checkpointed(*deepcopy(model))
    torch.testing.assert_close(trained(twin, callback(0.3)), trained(model, callback(0.3)), rtol=0, atol=0)


class DropGradient(nn.Module):
    def forward(self, x):
        if self.training:
            x, mask = x.clone(), F.dropout(torch.ones_like(x), 0.4)
            x.register_hook(lambda gradient: gradient * mask)
        return x


def test_backdrop_equals_a_gradient_hook():
    model = mlp()
    oracle = before_layers(model, {2: DropGradient(), 4: DropGradient()})
    torch.testing.assert_close(trained(model, BackdropCallback(0.4)), trained(oracle), rtol=0, atol=0)


@pytest.mark.parametrize("callback", CALLBACKS)
def test_validation_is_exact_and_the_stored_weights_are_unchanged(callback):
    model = mlp()
    learn, expected = learner(deepcopy(model), callback(0.5)), learner(model).validate()
    learn.fit(1, lr=0.0)
    assert learn.final_record[1] == expected[0]
    torch.testing.assert_close(learn.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_dropconnect_unmasks_when_backward_is_cancelled():
    def cancel(callback):
        raise CancelBackwardException

    kinds = set()
    watch = Callback(before_backward=cancel, before_step=lambda cb: kinds.add(type(cb.model[0].weight)))
    learner(mlp(), DropConnectCallback(), watch).fit(1)
    assert kinds == {nn.Parameter}


@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("p", [1, -0.1, float("nan"), "0.5", None, [0.1, 1.5], {"2": 2}, SchedLin(0, 1)])
def test_a_rate_outside_the_range_is_refused(callback, p):
    with pytest.raises(ValueError, match=r"in \[0, 1\)"):
        callback(p)


@pytest.mark.parametrize(
    ("build", "callback", "message"),
    [
        (lambda: nn.Linear(6, 3), DropoutCallback(), "nothing to drop"),
        (lambda: nn.Linear(6, 3), BackdropCallback(), "nothing to drop"),
        (lambda: nn.LayerNorm(6), DropConnectCallback(), "no linear or convolutional layer"),
        (mlp, DropoutCallback(own_layers=True), "no dropout layer"),
        (mlp, DropoutCallback([0.1, 0.2, 0.3]), "3 rates for these 2 layers"),
        (mlp, DropoutCallback({"head": 0.1}), "no module named 'head'"),
        (mlp, DropoutCallback({"2": 0.1}, own_layers=True), "is not one"),
        (mlp, DropConnectCallback({"0": 0.1, "1": 0.1}), "cannot mask Tanh"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), DropConnectCallback(), "cannot mask"),
    ],
)
def test_a_callback_that_cannot_apply_says_why_before_any_change(build, callback, message):
    model = build()
    before = deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        learner(model, callback).fit(1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(isinstance(each, nn.Parameter) for each in model.parameters())
