import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import SGD, DataLoaders, Learner, MSELossFlat, load_learner, set_seed
from fastai.test_utils import RegModel
from fastai.vision.all import ConvLayer, ResBlock, TensorImage, create_head
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastsparana.core.members import one_by_one, running_member
from fastsparana.core.overrides import override_forward
from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.data import DPEMSynthDataset
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.training.loss import dpemloss
from tests.ensemble.support import MODELS, Recurrent, Tied, assert_same_weights, floats, mlp, quiet


def ensemble_and_members(modelfn, n=3, backend="auto"):
    set_seed(0)
    members = [modelfn() for _ in range(n)]
    set_seed(0)
    return DataParallelEnsembleModule(n, modelfn, backend), members


def assert_matches_members(model, members, inputs, own_inputs=False, passes=1):
    for _ in range(passes):
        batches = [inputs(5) for _ in members] if own_inputs else [inputs(5)] * len(members)
        expected = torch.stack([m(*copy.deepcopy(xs)) for m, xs in zip(members, batches, strict=True)], dim=1)
        output = model(*(zip(*batches, strict=True) if own_inputs else batches[0]))
        torch.testing.assert_close(output, expected)
        direction = torch.randn_like(expected)
        output.backward(direction)
        expected.backward(direction)
    for name, stack in model.stacked.named_parameters():
        expected = torch.stack([member.get_parameter(name).grad.to_dense() for member in members])
        torch.testing.assert_close(stack.grad, expected, atol=2e-5, rtol=1e-5)
    for copied, member in zip(model.models(), members, strict=True):
        assert type(copied).__name__ == type(member).__name__
        assert_same_weights(copied, member)


@pytest.mark.parametrize("own_inputs", [False, True])
@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_each_member(name, backend, own_inputs):
    modelfn, inputs = MODELS[name]
    model, members = ensemble_and_members(modelfn, backend=backend)
    assert_matches_members(model, members, inputs, own_inputs)
    assert model.backend.startswith("loop") == (backend == "loop"), model.backend
    xs = inputs(5)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(*xs), torch.stack([m.eval()(*xs) for m in members], dim=1))
    assert model.backend.startswith("loop") == (backend == "loop"), model.backend


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
@pytest.mark.parametrize("options", [{"num_layers": 2, "bidirectional": True}, {"bias": False}])
def test_recurrent_options_run_batched(kind, options):
    model, members = ensemble_and_members(lambda: Recurrent(kind, **options))
    assert_matches_members(model, members, floats(4, 8))
    assert model.backend.startswith("vmap")


def test_recurrent_state_goes_in_and_comes_out():
    model, members = ensemble_and_members(lambda: nn.LSTM(3, 4, num_layers=2))
    x, state = torch.randn(6, 5, 3), [torch.randn(2, 5, 4), torch.randn(2, 5, 4)]
    output, (hidden, memory) = model(x, hx=state)
    torch.testing.assert_close((output[:, 1], (hidden[:, 1], memory[:, 1])), members[1](x, state))
    assert model.backend.startswith("vmap")


class Output(dict):
    logits = property(lambda self: self["logits"])


class Named(nn.Linear):
    def forward(self, x):
        return Output(logits=super().forward(x))


@pytest.mark.parametrize("backend", ["auto", "loop"])
def test_a_dictionary_of_outputs_keeps_its_class(backend):
    (model, members), x = ensemble_and_members(lambda: Named(6, 3), backend=backend), torch.randn(5, 6)
    torch.testing.assert_close(model(x).logits[:, 1], members[1](x).logits)


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.layer = habit, nn.Linear(6, 6)
        self.register_buffer("average", torch.zeros(6))
        self.register_buffer("first", None)
        self.projection, self.calls, self.history, self.hidden = torch.randn(6, 6), 0, [], None
        self.closure = lambda x: self.layer(x)
        self.gain = torch.rand(()).item() if habit == "own_number" else 1.0

    def forward(self, x):
        if self.habit == "overwrites_input":
            x.mul_(2).add_(self.layer.bias.detach())
        if self.habit.startswith("checkpoint"):
            x = checkpoint(self.layer, self.layer(x), use_reentrant=self.habit.endswith("reentrant"))
        y = self.closure(x) @ self.projection * self.gain
        if self.habit == "branches" and y.sum() > 0:
            y = -y
        if self.habit == "reassigns_buffer":
            self.average = 0.5 * self.average + y.detach().mean(0)
        if self.habit == "updates_buffer":
            y = y * self.average.add_(y.detach().mean(0)).clone()
        if self.habit == "fills_buffer":
            self.first = y.detach() if self.first is None else self.first
            y = y + self.first
        if self.habit == "counts":
            self.calls += 1
        if self.habit == "appends":
            self.history.append(y.detach())
        if self.habit == "keeps_state":
            y = y if self.hidden is None else y + self.hidden
            self.hidden = y.detach()
        return y + self.average + self.calls + sum(self.history)

    def reset(self):
        self.hidden = None


BATCHED_HABITS = ["none", "overwrites_input", "updates_buffer", "own_number"]
LOOPED_HABITS = ["branches", "reassigns_buffer", "fills_buffer", "counts", "appends", "keeps_state"]


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("habit", [*BATCHED_HABITS, *LOOPED_HABITS, "checkpoint", "checkpoint_reentrant"])
def test_awkward_models_match_each_member(habit, backend):
    model, members = ensemble_and_members(partial(Awkward, habit), backend=backend)
    assert_matches_members(model, members, floats(6), passes=3)
    assert model.backend.startswith("vmap" if backend == "auto" and habit in BATCHED_HABITS else "loop: ")
    x = torch.randn(5, 6)
    torch.testing.assert_close(model.member_model(2)(x.clone()), members[2](x.clone()))


def test_reset_reaches_each_member():
    model, x = DataParallelEnsembleModule(3, partial(Awkward, "keeps_state")), torch.randn(5, 6)
    first = model(x)
    assert not torch.allclose(model(x), first)
    model.reset()
    torch.testing.assert_close(model(x), first)


LAYERS = {
    "cumulative_batchnorm": lambda: nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4, momentum=None)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)),
    "hooked_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 4)),
    "used_twice": lambda: nn.Sequential(layer := nn.Linear(6, 6), nn.Tanh(), layer),
    "prelu": lambda: nn.Sequential(nn.Linear(6, 4), nn.PReLU(), nn.LayerNorm(4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_unusual_layers_match_each_member(name):
    assert_matches_members(*ensemble_and_members(LAYERS[name]), floats(6), passes=2)


def test_sparse_embedding_gradients_are_gathered():
    model, members = ensemble_and_members(lambda: nn.Embedding(5, 3, sparse=True))
    assert_matches_members(model, members, MODELS["tied"][1])


def test_an_index_out_of_range_does_not_read_another_member():
    model = DataParallelEnsembleModule(2, Tied)
    good = torch.ones(4, 2, dtype=torch.long)
    model((good, good))
    with pytest.raises(IndexError):
        model((5 * good, good))


def test_inputs_of_different_sizes_run_in_a_loop():
    model, members = ensemble_and_members(mlp, n=2)
    xs = torch.randn(3, 6), torch.randn(5, 6)
    torch.testing.assert_close(list(model(xs)), [member(x) for member, x in zip(members, xs, strict=True)])


def test_wide_convolutions_run_in_a_loop_unless_batching_is_asked_for():
    for backend, path in {"auto": "loop", "batched": "vmap"}.items():
        model = DataParallelEnsembleModule(2, lambda: nn.Conv2d(32, 32, 3), backend)
        model(torch.randn(16, 32, 16, 16))
        assert model.backend.startswith(path)


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("last", [nn.Identity, nn.Flatten])
@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_masks_differ_between_members(inplace, last, backend):
    layers = lambda: nn.Sequential(nn.Dropout(0.5, inplace), nn.Linear(64, 2), last())  # noqa: E731
    model, x = DataParallelEnsembleModule(2, layers, backend), torch.randn(4, 64)
    model.sync_members()
    output = model(x)
    assert not torch.allclose(output[:, 0], output[:, 1])
    assert model.backend.startswith("loop") == (backend == "loop")
    torch.testing.assert_close(*model.eval()(x).unbind(1))


@pytest.mark.parametrize("backend", ["auto", "loop"])
def test_hooks_and_overrides_take_effect_after_the_first_call(backend):
    model, x = DataParallelEnsembleModule(3, mlp, backend), torch.randn(5, 6)
    before, last = model(x), model.stacked[2]
    with override_forward(last, lambda forward, x: forward(x) + 1):
        torch.testing.assert_close(model(x), before + 1)
    with last.register_forward_pre_hook(lambda _, args: (0 * args[0],)):
        torch.testing.assert_close(model(x), last.bias.expand(5, -1, -1))
    kept = []
    with last.register_forward_hook(lambda *args: kept.append((running_member(model), args[2]))):
        model(x)
    assert [member for member, _ in kept] == [0, 1, 2]
    torch.testing.assert_close(torch.stack([output for _, output in kept], dim=1), before)
    with one_by_one(model, "of a test"):
        model(x)
        assert model.backend == "loop: of a test"


def test_a_fault_in_the_model_is_raised_and_leaves_the_stacks_in_place():
    model = DataParallelEnsembleModule(3, MODELS["conv1d"][0])
    stacks = list(model.parameters())
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.randn(5, 3, 8))
    assert all(a is b for a, b in zip(model.parameters(), stacks, strict=True))


def test_a_members_model_is_a_copy_and_keeps_tied_weights():
    original = Tied()
    model = DataParallelEnsembleModule(2, lambda: original)
    member = model.member_model(0)
    assert member.words.weight is member.decoder.weight and original.words.weight.shape == (5, 4)
    member.words.weight.data.zero_()
    assert model.stacked.words.weight[0].any()
    assert b"fastsparana" not in pickle.dumps(DataParallelEnsembleModule(2, MODELS["lstm"][0]).member_model(1))


def test_averaged_model_warns_without_a_common_start_and_skips_diverged_members():
    model, members = ensemble_and_members(mlp)
    model.stacked[0].weight.data[1, 0, 0] = torch.nan
    with pytest.warns(UserWarning, match="same weights"):
        averaged = model.averaged_model()
    assert model.diverged == [1]
    torch.testing.assert_close(averaged[2].bias, (members[0][2].bias + members[2][2].bias) / 2)
    with warnings.catch_warnings(action="error"):
        DataParallelEnsembleModule.from_models(members, common_start=True).averaged_model()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DataParallelEnsembleModule(0, mlp), "at least 1"),
        (lambda: DataParallelEnsembleModule(2.5, mlp), "whole number"),
        (lambda: DataParallelEnsembleModule(2, mlp()), "function or class"),
        (lambda: DataParallelEnsembleModule(2, lambda: None), "nn.Module"),
        (lambda: DataParallelEnsembleModule(2, lambda: torch.jit.script(mlp())), "TorchScript"),
        (lambda: DataParallelEnsembleModule(2, nn.ReLU), "no parameters"),
        (lambda: DataParallelEnsembleModule(2, lambda: nn.LazyLinear(2)), "lazy"),
        (lambda: DataParallelEnsembleModule(2, mlp, backend="fast"), "backend"),
        (lambda: DataParallelEnsembleModule.from_models([nn.Linear(2, 3), nn.Linear(2, 4)]), r"weight.*\(4, 2\).*1"),
        (lambda: DataParallelEnsembleModule(3, mlp)((torch.ones(2, 6),) * 2), "length 2.*3 members"),
        (lambda: dpemloss(torch.ones(2, 3), (torch.ones(2),) * 2, lossfn=F.mse_loss), "length 2.*3 members"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def three_lines(*cbs):
    set_seed(0)
    train, valid = (DPEMSynthDataset(k, m=3, offset=True, noise=0.3) for k in (10, 2))
    dls = DataLoaders.from_dsets(train, valid, bs=16, num_workers=0)
    model = DataParallelEnsembleModule(n=3, modelfn=RegModel)
    loss_func = partial(dpemloss, lossfn=MSELossFlat())
    return quiet(Learner(dls, model, lr=1e-3, cbs=cbs, loss_func=loss_func, opt_func=partial(SGD, mom=0.9)))


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize(("cbs", "intercepts"), [([], [3, 4, 5]), ([AvgWeightsCallback], [4, 4, 4])])
def test_three_lines_fit_predict_and_export(cbs, intercepts):
    learn = three_lines(*cbs)
    learn.fit(40)
    assert [member.b.item() for member in learn.model.models()] == pytest.approx(intercepts, abs=0.1)
    predictions, targets, losses = learn.get_preds(with_loss=True)
    errors = (predictions - torch.stack(targets, dim=1)).square()
    assert predictions.shape == (32, 3, 1)
    torch.testing.assert_close(losses.flatten(), errors.mean((1, 2)))
    learn.export()
    torch.testing.assert_close(load_learner("export.pkl").get_preds(dl=learn.dls.valid)[0], predictions)
    learn.member(2).export()
    assert b"fastsparana" not in (learn.path / "export.pkl").read_bytes()
    torch.testing.assert_close(learn.member(2).get_preds()[0], predictions[:, 2])


class NormalizesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class Perceptron(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.gate, self.between = nn.Linear(6, 5), nn.Linear(6, 1, bias=False), between

    def forward(self, x):
        return self.between(self.first(x)) * (1 - self.gate(x).sigmoid())


@pytest.mark.parametrize(
    ("between", "path"),
    [
        (F.gelu, "bmm"),
        (lambda y: y.softmax(1), "vmap"),
        (lambda y: y / y.shape[0], "vmap"),
        (lambda y: y / len(y), "vmap"),
        (lambda y: y * torch.arange(5), "vmap"),
        (NormalizesGradient.apply, "loop"),
    ],
)
def test_only_elementwise_operations_pass_for_a_perceptron(between, path):
    model, members = ensemble_and_members(partial(Perceptron, between))
    assert_matches_members(model, members, floats(6))
    assert model.backend.startswith(path)


def test_fastais_own_layers_run_batched():
    def modelfn():
        return nn.Sequential(ConvLayer(2, 4), ResBlock(1, 4, 4), create_head(4, 3, [8], ps=0, y_range=(0, 1)))

    model, members = ensemble_and_members(modelfn)
    x = TensorImage(torch.randn(16, 2, 6, 6))
    expected = torch.stack([member(x).as_subclass(torch.Tensor) for member in members], dim=1)
    torch.testing.assert_close(model(x), expected)
    assert model.backend.startswith("vmap"), model.backend


class MaskedAttention(nn.Linear):
    def __init__(self, mask):
        super().__init__(4, 4)
        self.mask = mask

    def forward(self, x):
        options = {
            "causal": {"is_causal": True},
            "shared": {"attn_mask": torch.ones(x.shape[-2], x.shape[-2]).triu().bool()},
            "own": {"attn_mask": super().forward(x)[..., :1].mT},
        }
        return F.scaled_dot_product_attention(super().forward(x), x, x, **options[self.mask])


@pytest.mark.parametrize("mask", ["causal", "shared", "own"])
@pytest.mark.parametrize("shape", [(2, 5, 4), (2, 3, 5, 4), (2, 3, 20, 4)])
def test_attention_on_few_and_many_tokens(mask, shape):
    (ensemble, members), x = ensemble_and_members(partial(MaskedAttention, mask), backend="batched"), torch.randn(shape)
    outputs = ensemble(x), torch.stack([each(x) for each in members], dim=1)
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(ensemble.stacked.weight.grad, torch.stack([each.weight.grad for each in members]))
