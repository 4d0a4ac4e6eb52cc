"""Muon against its definition, and an ensemble against its members alone."""

from functools import partial

import pytest
import torch
from fastai.basics import Adam
from torch import nn

from fastsparana.ensemble import muon
from fastsparana.ensemble.muon import Muon, orthogonalized
from tests.ensemble.support import MODELS, alone, assert_same_weights, make_dls, mlp, together


@pytest.fixture
def in_float32(monkeypatch):
    monkeypatch.setattr(muon, "_has_fast_bfloat16", lambda _: False)


def by_singular_values(matrix, rounds):
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.pow(4).sum() ** 0.25
    for _ in range(rounds):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh


@pytest.mark.parametrize("shape", [(16, 40), (40, 16), (24, 24)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 0.05)])
def test_the_iteration_acts_on_the_singular_values(shape, dtype, tolerance):
    matrices = torch.randn(3, *shape, dtype=dtype) * torch.tensor([1e-8, 1.0, 1e4]).view(3, 1, 1)
    expected = torch.stack([by_singular_values(each, 4) for each in matrices])
    torch.testing.assert_close(orthogonalized(matrices, 4).double(), expected, atol=tolerance, rtol=0)
    assert not orthogonalized(torch.zeros(1, *shape), 4).any()


def test_steps_follow_the_definition():
    kernel, small = nn.Parameter(torch.randn(16, 5, 2, 2).double()), nn.Parameter(torch.randn(3, 20).double())
    expected, twin, momentum = kernel.detach().clone(), nn.Parameter(small.detach().clone()), 0
    opt, adam = Muon([kernel, small], 0.1, wd=0.1, gain=2, wd_gain=2), Adam([twin], 0.1, wd=0.2)
    for _ in range(3):
        kernel.grad, small.grad = torch.randn_like(kernel), torch.randn_like(small)
        twin.grad, momentum = small.grad.clone(), 0.9 * momentum + 0.1 * kernel.grad
        direction = by_singular_values((0.1 * kernel.grad + 0.9 * momentum).flatten(1), 4).view_as(kernel)
        expected = expected * (1 - 0.1 * 0.2) - 0.1 * 2 * 0.2 * 20**0.5 * direction
        opt.step()
        adam.step()
    torch.testing.assert_close((kernel.data, small.data), (expected, twin.data))


@pytest.mark.parametrize(("modelfn", "inputs"), [(mlp, MODELS["mlp"][1]), MODELS["conv2d"]])
def test_members_step_as_alone(modelfn, inputs, in_float32):
    dls, opt_func, rates = make_dls(inputs), partial(Muon, min_side=4), [0.003, 0.01]
    learn = together(dls, modelfn, 2, lrs=rates, wds=[0.5, 0.0], opt_func=opt_func)
    models = [learn.model.member_model(i) for i in range(2)]
    learn.fit_one_cycle(1)
    for i, model in enumerate(models):
        alone(dls, model, opt_func=opt_func, wd=[0.5, 0.0][i]).fit_one_cycle(1, rates[i])
        assert_same_weights(learn.model.member_model(i), model, 1e-4)
