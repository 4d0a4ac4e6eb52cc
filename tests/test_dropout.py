from copy import deepcopy
from functools import partial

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
from fastai.text.models.awdlstm import WeightDropout
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from fastsparana.core.weights import register_weights
from fastsparana.dropout import BackdropCallback, DropConnectCallback, DropoutCallback
from fastsparana.ensemble.learner import ensemble_learner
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
    with pytest.raises(ValueError, match=r"\['rnn', 'block.linear1', 'block.linear2', 'head'\]"):
        learner(Tangled(), DropoutCallback([0.1]), shape=(5, 6)).fit(1)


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
        self.order = [name for name, _ in model.named_parameters() if "bias" not in name]

    def forward(self, x):
        weights = {name: self.model.get_parameter(name) for name in self.order}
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
    ],
)
def test_a_callback_that_cannot_apply_says_why_before_any_change(build, callback, message):
    model = build()
    before = deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        learner(model, callback).fit(1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(isinstance(each, nn.Parameter) for each in model.parameters())


class Iterated(nn.Module):
    """Applies one layer to the input and then to its own output. With `p` it is the oracle."""

    def __init__(self, wrap):
        super().__init__()
        self.step, self.head, self.p, self.wrap = nn.Linear(6, 6), nn.Linear(6, 3), 0.0, wrap

    def twice(self, x):
        return self.step(self.drop(self.step(x).tanh())).tanh()

    def drop(self, x):
        return F.dropout(x, self.p, self.training)

    def forward(self, x):
        return self.head(self.drop(self.wrap(self.twice, x)))


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), partial(checkpoint, use_reentrant=False)], ids=["", "checkpoint"])
def test_a_layer_that_is_applied_twice_has_only_its_hidden_input_dropped(wrap):
    model = Iterated(wrap)
    oracle = deepcopy(model)
    oracle.p = 0.4
    torch.testing.assert_close(trained(model, DropoutCallback(0.4)), trained(oracle), rtol=0, atol=0)


class Occasional(nn.Module):
    """Has a head that runs only in training, and two layers that the first batch skips."""

    def __init__(self):
        super().__init__()
        self.body, self.late_reader = nn.Linear(6, 64), nn.Linear(6, 3)
        self.head, self.auxiliary, self.late_head = (nn.Linear(64, 3) for _ in range(3))
        self.calls = 0

    def forward(self, x):
        hidden, self.calls = self.body(x).tanh(), self.calls + 1
        y = self.head(input=hidden) + (self.auxiliary(hidden) if self.training else 0)
        return y + self.late_head(hidden) + self.late_reader(x) if self.calls > 1 else y


def test_dropout_reaches_layers_that_run_only_in_training_or_only_later():
    model, zeros = Occasional(), {}

    def note(name, layer, args, kwargs, output):
        if layer.training:
            zeros[name] = float(((*args, *kwargs.values())[0] == 0).float().mean())

    for name, layer in model.named_children():
        layer.register_forward_hook(partial(note, name), with_kwargs=True)
    learner(model, DropoutCallback(0.4)).fit(1)
    assert zeros == pytest.approx(
        {"body": 0, "late_reader": 0, "head": 0.4, "auxiliary": 0.4, "late_head": 0.4}, abs=0.06
    )
    assert model.calls == 8


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.p = nn.Linear(6, 6), nn.GRU(6, 3), 0.0

    def forward(self, x):
        packed = nn.utils.rnn.pack_sequence(list(self.first(x)))
        return self.rnn(packed._replace(data=F.dropout(packed.data, self.p, self.training)))[1][0]


def test_dropout_takes_a_packed_sequence():
    model = Packed()
    oracle = deepcopy(model)
    oracle.p = 0.4
    torch.testing.assert_close(trained(model, DropoutCallback(0.4), shape=(2, 6)), trained(oracle, shape=(2, 6)))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(6, 6) / 3)

    def forward(self, x):
        return x @ self.kernel


class RegisteredGate(Gate):
    pass


register_weights(RegisteredGate, "kernel", transposed=True)


class Through(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)[:, :3]


def first_output(layer, x):
    return layer(x[:, None].expand(-1, 2, -1))[0][:, -1]


def looked_up(layer, x):
    return layer(x.argmax(1))


KINDS = {
    "transposed": lambda: Through(nn.ConvTranspose1d(6, 3, 1), lambda layer, x: layer(x[..., None])[..., 0]),
    "lstm": lambda: Through(nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True), first_output),
    "cell": lambda: Through(nn.GRUCell(6, 4), lambda layer, x: layer(x, layer(x))),
    "attention": lambda: Through(nn.MultiheadAttention(6, 2), lambda layer, x: layer(x, x, x)[0]),
    "embedding": lambda: Through(nn.Embedding(6, 3), looked_up),
    "sparse gradient": lambda: Through(nn.Embedding(6, 3, sparse=True), looked_up),
    "weight dropout": lambda: Through(WeightDropout(nn.LSTM(6, 4, batch_first=True), 0.0), first_output),
    "registered": lambda: Through(RegisteredGate()),
}


@pytest.mark.filterwarnings("error:.*passes over")
@pytest.mark.parametrize("kind", KINDS)
def test_dropconnect_masks_every_kind_of_weight(kind):
    model, oracle = KINDS[kind](), MaskedByHand(KINDS[kind](), 0.3)
    oracle.model.load_state_dict(model.state_dict())
    if kind == "weight dropout":  # which registers the hidden weight first
        oracle.order = ["layer.module.weight_ih_l0", "layer.weight_hh_l0_raw"]
    torch.testing.assert_close(trained(model, DropConnectCallback(0.3)), trained(oracle), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("error:.*passes over", "ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize(
    "compute",
    [parametrizations.weight_norm, parametrizations.orthogonal, nn.utils.weight_norm, nn.utils.spectral_norm],
    ids=["weight_norm", "orthogonal", "old weight_norm", "old spectral_norm"],
)
def test_dropconnect_masks_a_computed_weight_and_keeps_the_other_entries(compute, members):
    def build():
        return compute(
            nn.Linear(6, 6, bias=False), **({"n_power_iterations": 200} if "spectral" in compute.__name__ else {})
        )

    def weights(cbs):
        torch.manual_seed(0)
        seen, dls = [], learner(mlp()).dls
        dls.train = [(torch.eye(6), torch.arange(6))]
        watch = Callback(after_pred=lambda cb: seen.append(cb.pred.detach().clone()))
        watch.whole_ensemble = True
        options = {"loss_func": F.cross_entropy, "cbs": [*cbs, watch]}
        learn = ensemble_learner(dls, build, members, **options) if members else Learner(dls, build(), **options)
        with learn.no_logging():
            learn.fit(1, 0.0)
        return seen[0], seen[1]

    (masked, validated), (whole, expected) = weights([DropConnectCallback(0.5)]), weights([])
    assert 0.25 < (masked == 0).float().mean() < 0.75
    torch.testing.assert_close(masked, 2 * whole * (masked != 0))
    torch.testing.assert_close(validated, expected)
    assert not members or not torch.equal(masked[:, 0] == 0, masked[:, 1] == 0)


@pytest.mark.parametrize("callback", CALLBACKS)
def test_a_weight_of_no_known_kind_is_named(callback):
    with pytest.warns(UserWarning, match=r"0\.kernel.*register_weights"):
        learner(nn.Sequential(Gate(), *mlp()), callback()).fit(1)


def test_dropconnect_names_a_weight_that_is_no_parameter():
    model = mlp()
    del model[2].weight
    model[2].register_buffer("weight", torch.eye(32))
    with pytest.warns(UserWarning, match=r"\['2'\], which are not parameters"):
        learner(model, DropConnectCallback()).fit(1)


def test_dropout_reaches_registered_and_weight_dropped_layers():
    model = nn.Sequential(RegisteredGate(), RegisteredGate(), KINDS["weight dropout"](), nn.Linear(3, 3))
    with pytest.raises(ValueError, match=r"\['1', '2.layer', '3'\]"):
        learner(model, DropoutCallback([0.1])).fit(1)
