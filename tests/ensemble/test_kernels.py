"""The CPU's kernels, and dropout rates for each member, against each member alone in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.optimizer import Adam
from fastai.tabular.model import TabularModel
from torch import nn
from torch.nn import Linear, ReLU, Sequential
from torch.utils.checkpoint import checkpoint

from fastsparana.ensemble.engine.batches import stack_members
from fastsparana.ensemble.engine.cpu import chains
from fastsparana.ensemble.engine.cpu.layers import dropout
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.training.optimizer import Sweep, stepping_members

N = 3
close = partial(torch.testing.assert_close, atol=5e-5, rtol=1e-4, check_dtype=False)


@pytest.fixture(autouse=True)
def chain_lengths(monkeypatch):
    """Small models take the kernels too. Gives the number of layers in each chain that runs."""
    lengths, apply, threads = [], chains._Chain.apply, torch.get_num_threads()
    monkeypatch.setattr(chains, "_LEAST_WORK", 0)
    monkeypatch.setattr("fastsparana.ensemble.engine.cpu.layers.SMALLEST_STACK", 0)
    monkeypatch.setattr("fastsparana.ensemble.training.adam._SMALLEST_STEP", 0)
    monkeypatch.setattr("fastsparana.kernels.ensemble.chains.threads_for", lambda _: 2)
    monkeypatch.setattr(
        chains._Chain, "apply", lambda each, *args: lengths.append(len(each.steps)) or apply(each, *args)
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield lengths
    torch.set_num_threads(threads)


def norm(width, **options):
    layer = nn.BatchNorm1d(width, **options)
    for each in (*layer.parameters(), *layer.buffers()):
        if each.is_floating_point():
            nn.init.uniform_(each, 0.5, 1.5)
    return layer


class Residual(nn.Module):
    """Its sequence overwrites the input that it adds."""

    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(7, 9), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(9, 9))

    def forward(self, x):
        x = self.first(x)
        return self.block(x) + x


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * super().forward(x)


def partly_frozen():
    model = nn.Sequential(nn.Linear(7, 20), norm(20), nn.ReLU(), nn.Linear(20, 5))
    model[0].weight.requires_grad = model[1].bias.requires_grad = model[3].bias.requires_grad = False
    return model


# Each with the lengths of its chains.
CHAINS = {
    "plain": (lambda: Sequential(Linear(7, 131), ReLU(), Linear(131, 49), ReLU(), Linear(49, 1)), [5]),
    "nested": (lambda: Sequential(Sequential(Linear(7, 128, False), ReLU(True), norm(128)), Linear(128, 2)), [4]),
    "norm first": (lambda: Sequential(ReLU(), norm(7), Linear(7, 33), norm(33, affine=False), ReLU()), [5]),
    "norm last": (lambda: Sequential(Linear(7, 17), ReLU(), norm(17, track_running_stats=False)), [3]),
    "tied": (lambda: Sequential(layer := Linear(7, 7), ReLU(), layer), [3]),
    "broken": (lambda: Sequential(Linear(7, 9), Doubled(), Linear(9, 9), ReLU(), nn.Tanh(), norm(9)), [1, 2, 1]),
    "frozen": (partly_frozen, [4]),
    "residual": (Residual, [1, 1]),
}


def ensemble_and_members(modelfn):
    members = [modelfn() for _ in range(N)]
    return DataParallelEnsembleModule.from_models(members), [each.double() for each in members]


def assert_same_gradients_and_state(ensemble, members):
    for i, member in enumerate(members):
        close(ensemble.member_model(i).state_dict(), member.state_dict())
        for stack, p in zip(ensemble.parameters(), member.parameters(), strict=True):
            assert (stack.grad is None) == (not p.requires_grad)
            if p.requires_grad:
                close(stack.grad[i], torch.zeros_like(p) if p.grad is None else p.grad, atol=5e-4)


@pytest.mark.parametrize("rows", [8, 37, 128])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_match_each_member(name, rows, chain_lengths):
    ensemble, members = ensemble_and_members(CHAINS[name][0])
    for training, own_rows, running in [
        (True, False, None),
        (True, True, None),
        (False, True, None),
        (True, True, (0, 2)),
    ]:
        x = torch.randn(N if own_rows else 1, rows, 7).add(1).requires_grad_()
        wide = x.detach().double().requires_grad_()
        ensemble.train(training).running, chosen = running, list(running or range(N))
        chain_lengths.clear()
        output = ensemble(stack_members(x.unbind()) if own_rows else x[0])[:, chosen]
        expected = torch.stack([members[i].train(training)(wide[i * own_rows]) for i in chosen], dim=1)
        assert chain_lengths == CHAINS[name][1], ensemble.backend
        direction = torch.randn_like(output)
        output.backward(direction)
        expected.backward(direction.double())
        close((output, x.grad), (expected, wide.grad), atol=2e-4)
        assert_same_gradients_and_state(ensemble, members)
    ensemble.running = None
    with torch.inference_mode():
        close(ensemble.eval()(x[0]), torch.stack([each.eval()(wide[0]) for each in members], dim=1))


def test_two_graphs_at_once_and_a_second_backward_pass():
    (ensemble, members), xs = ensemble_and_members(CHAINS["nested"][0]), torch.randn(2, 16, 7)
    for model, inputs in [(ensemble, xs), *((each, xs.double()) for each in members)]:
        loss = (model(inputs[0]) * model(inputs[1])).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients_and_state(ensemble, members)


def test_gradients_reach_hooks_and_autograd_grad_and_nothing_else():
    ensemble, x, seen = ensemble_and_members(CHAINS["plain"][0])[0], torch.randn(16, 7), []
    first, *_, last = ensemble.parameters()
    ensemble(x).sum().backward()
    once = first.grad.clone(), last.grad.clone()
    close(torch.autograd.grad(ensemble(x).sum(), [first, last]), once)
    ensemble(x).sum().backward(inputs=[last])
    with first.register_hook(lambda gradient: seen.append(gradient) or 0 * gradient):
        checkpoint(ensemble, x, use_reentrant=False).sum().backward()
    close((*seen, first.grad, last.grad), (once[0], once[0], 3 * once[1]))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["nested", "norm first", "tied"])
def test_a_gradient_penalty(name, training):
    (ensemble, members), x = ensemble_and_members(CHAINS[name][0]), torch.randn(N, 16, 7)
    for model, own in [(ensemble, x.clone()), *zip(members, x.double(), strict=True)]:
        output = model.train(training)(tuple(own.requires_grad_()) if model is ensemble else own.requires_grad_())
        torch.autograd.grad(output.sin().sum(), own, create_graph=True)[0].square().mean(-2).sum().backward()
    assert_same_gradients_and_state(ensemble, members)


def test_tokens_tables_and_a_member_that_has_diverged(chain_lengths):
    ensemble, members = ensemble_and_members(lambda: nn.Sequential(nn.Embedding(9, 5, 2), nn.Linear(5, 6), nn.ReLU()))
    words, direction = torch.randint(9, (N, 4, 3)), torch.randn(4, 3, 6)
    for _ in range(2):
        ensemble(tuple(words)).mul(direction[:, None]).sum().backward()
        sum(each(own).mul(direction).sum() for each, own in zip(members, words, strict=True)).backward()
    assert chain_lengths == [2, 2]
    assert_same_gradients_and_state(ensemble, members)
    ensemble.stacked[1].weight.data[1, 0, 0] = torch.nan
    assert ensemble(words[0]).isnan().any(3).any(2).any(0).tolist() == [False, True, False]
    with pytest.raises(IndexError):
        ensemble(words[0] + 8)


def test_the_tabular_model_trains_as_alone(chain_lengths):
    ensemble, members = ensemble_and_members(partial(TabularModel, [(5, 3), (40, 17)], 6, 2, [50, 20]))
    sweep, models = Sweep([1, 0.5, 2], [0, 0.1, 0.3]), [ensemble, *members]
    opts = [Adam(list(ensemble.parameters()), 0.01, eps=1e-3)]
    opts += [
        Adam(list(m.parameters()), 0.01 * s, eps=1e-3, wd=wd)
        for m, s, wd in zip(members, sweep.scales, sweep.wds, strict=True)
    ]
    for skipping in [(), (1,), (), (0, 2), ()]:
        words, x, y = torch.randint(5, (24, 2)), torch.randn(24, 6), torch.randn(24, 2)
        (ensemble(words, x) - y[:, None]).square().mean((0, 2)).sum().backward()
        sum(F.mse_loss(each(words, x.double()), y.double()) for each in models[1:]).backward()
        with stepping_members(opts[0], [(ensemble.parameters(), sweep, skipping)]):
            for i, opt in enumerate(opts, start=-1):
                if i not in skipping:
                    opt.step()
                opt.zero_grad()
    assert chain_lengths[-2:] == [1, 7]
    for i, member in enumerate(members):
        close(ensemble.member_model(i).state_dict(), member.state_dict())


RATES = 0.0, 0.3, 0.8


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("where", ["first", "middle", "last"])
def test_dropout_in_a_chain_uses_one_mask_both_ways(where, create_graph, chain_lengths):
    def modelfn(rate):
        layers = [nn.Linear(40, 40, bias=False), nn.ReLU(), nn.Linear(40, 40, bias=False)]
        for each in layers[::2]:
            nn.init.eye_(each.weight)
        layers.insert({"first": 0, "middle": 2, "last": 3}[where], nn.Dropout(rate))
        return nn.Sequential(*layers)

    ensemble, x = DataParallelEnsembleModule.from_models(list(map(modelfn, RATES))), torch.randn(N, 203, 40)
    output, direction = ensemble(tuple(x.requires_grad_())).transpose(0, 1), torch.randn_like(x)
    assert chain_lengths == [4]
    assert ((output == 0) & (x > 0)).sum((1, 2)).div((x > 0).sum((1, 2))).tolist() == pytest.approx(RATES, abs=0.025)
    factors = (output != 0) / (1 - torch.tensor(RATES)[:, None, None])
    close(output, x * factors)
    dx, first, _ = torch.autograd.grad(output, [x, *ensemble.parameters()], direction, create_graph=create_graph)
    close(dx, direction * factors)
    if where != "first":
        close(first, dx.mT @ x, atol=1e-3)
    else:
        close(first.diagonal(0, 1, 2), (direction * output).sum(1), atol=1e-3)
    close(ensemble.eval()(x[0]), x[0, :, None].relu().expand(-1, N, -1))


def test_masks_follow_the_seed_and_are_independent():
    def masks(seed):
        torch.manual_seed(seed)
        return dropout(torch.ones(4, 100_003), [0.5] * 4) - 1

    first = masks(0)
    assert torch.equal(first, masks(0))
    lines = torch.cat([first, masks(1), *(first[:1].roll(lag, 1) for lag in (1, 2, 16, 64, 272, 2**16))])
    assert (lines @ lines.T / lines.shape[1] - torch.eye(len(lines))).abs().max() < 0.015
    assert lines.mean(1).abs().max() < 0.015
    assert dropout(torch.ones(2, 35), [0, 1]).sum(1).tolist() == [35, 0]


class Dropping(nn.Linear):
    def __init__(self, drop, rate):
        super().__init__(1, 1)
        self.drop, self.rate = drop, rate

    def forward(self, x):
        return self.drop(x + 0 * self.bias, self.rate, self.training)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("drop", "backend"),
    [
        (F.dropout, "vmap"),
        (F.dropout1d, "vmap"),
        (
            lambda x, rate, training: x * torch.empty_like(x).bernoulli_(1 - rate) / (1 - rate) if training else x,
            "vmap",
        ),
        (lambda x, rate, training: F.dropout(x, rate, training) if rate > 0 else x, "loop"),
        (lambda x, rate, training: F.dropout(x, round(rate, 2), training), "loop"),
    ],
)
def test_each_member_drops_at_its_own_rate(drop, backend, dtype):
    ensemble = DataParallelEnsembleModule.from_models([Dropping(drop, rate).to(dtype) for rate in RATES])
    x = torch.ones(100, 50, 2, dtype=dtype)
    output = ensemble(x)
    assert ensemble.backend.startswith(backend), ensemble.backend
    assert output.eq(0).double().mean((0, 2, 3)).tolist() == pytest.approx(RATES, abs=0.03)
    close(output.amax((0, 2, 3)), 1 / (1 - torch.tensor(RATES)))
    assert ensemble.eval()(x).eq(1).all()
    assert [each.rate for each in copy.deepcopy(ensemble).models()] == list(RATES)


def test_transformers_with_their_own_rates_are_batched():
    members = [nn.TransformerEncoderLayer(8, 2, 16, rate, batch_first=True) for rate in RATES]
    ensemble, x = DataParallelEnsembleModule.from_models(members), torch.randn(4, 5, 8)
    output = ensemble(x)
    assert ensemble.backend.startswith("vmap"), ensemble.backend
    close(output[:, 0], members[0](x))
    assert not torch.allclose(output[:, 1], members[1].eval()(x), atol=0.1)
    close(ensemble.eval()(x)[:, 1], members[1](x))
