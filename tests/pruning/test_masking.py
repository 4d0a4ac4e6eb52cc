"""The fast paths of a masked step, against `where` and a plain optimizer."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastsparana.core.optimizer_state import state_table
from fastsparana.kernels.sparse.masks import fill_outside, fill_outside_
from fastsparana.pruning.prune import prune
from tests.pruning.cases import OPTIMIZERS, data, learner


@pytest.mark.parametrize("fill", [0, -torch.inf])
@pytest.mark.parametrize("form", [torch.clone, torch.t, torch.Tensor.double], ids=["kernel", "strided", "float64"])
def test_filling_is_where(form, fill):
    tensor = form(torch.randn(131, 131).where(torch.rand(131, 131) < 0.9, torch.nan))
    mask = torch.rand(131, 131) < 0.5
    expected, version = tensor.where(mask, fill), tensor._version
    assert_close(fill_outside(tensor, mask, fill), expected, rtol=0, atol=0, equal_nan=True)
    fill_outside_(tensor, mask, fill)
    assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)
    assert tensor._version > version


def test_masked_gradients_can_be_batched_and_differentiated():
    layer, x = prune(nn.Linear(130, 130), 0.5), torch.randn(130, requires_grad=True)
    kept, seeds = layer.weight != 0, torch.randn(2, 130)
    (batched,) = torch.autograd.grad(layer(x), layer.weight, seeds, is_grads_batched=True)
    assert_close(batched, seeds[:, :, None] * x * kept)
    (grad,) = torch.autograd.grad(layer(x).sum(), layer.weight, create_graph=True)
    assert_close(torch.autograd.grad(grad.sum(), x)[0], kept.sum(0).float())


@pytest.mark.parametrize("name", ["adam", "rmsprop", "lamb", "torch_adamw"])
def test_second_moments_stay_off_zero_and_change_no_step(name):
    plain = nn.Linear(130, 130, bias=False)
    pruned, xy = prune(deepcopy(plain), 0.5), data(48, (130,))
    kept = pruned.weight != 0
    plain.weight.detach().mul_(kept)
    plain.weight.register_hook(lambda grad: grad * kept)
    for layer in (plain, pruned):
        learn = learner(layer, xy=xy, opt_func=OPTIMIZERS[name])
        learn.fit(1, 1e-2)
    assert torch.equal(pruned.weight, plain.weight)
    (squares,) = [each for key, each in state_table(learn.opt)[pruned.weight].items() if "sq" in key]
    assert squares[~kept].all()
