"""The custom operators, and torch's transforms over the layers."""

import itertools

import pytest
import torch
from torch import nn
from torch.func import functional_call

from fastsparana.sparse.functional import sparse_conv2d, sparse_linear
from fastsparana.sparse.layers import SparseConv2d, SparseLinear
from fastsparana.sparse.weight import densify
from tests.kernels.oracle import assert_near

WINDOW = (3, 2, 2, 1, 1, 0, 1, 2)


@pytest.fixture(params=[(), WINDOW], ids=["linear", "conv"])
def window(request):
    return request.param


def operands(window, dtype=torch.float32):
    if window:
        layer, x = SparseConv2d(2, 3, window[:2], 0.5), torch.randn(2, 2, 4, 4)
    else:
        layer, x = SparseLinear(6, 3, 0.5), torch.randn(5, 6)
    x, values, bias = (each.detach().to(dtype).requires_grad_() for each in (x, layer.values, layer.bias))
    return x, values, layer.crow_indices, layer.col_indices, bias


def sparse(window):
    return (lambda *args: sparse_conv2d(*args, window)) if window else sparse_linear


def operator(window):
    return lambda *args: torch.ops.fastsparana.sparse_product(*args, window)


def dense(window):
    def product(x, values, crow, col, bias):
        if not window:
            return nn.functional.linear(x, densify(values, crow, col, (3, 6)), bias)
        weight = densify(values, crow, col, (3, 2, *window[:2]))
        return nn.functional.conv2d(x, weight, bias, window[2:4], window[4:6], window[6:])

    return product


def test_opcheck(window):
    x, *matrix, bias = operands(window)
    grad = torch.randn_like(sparse(window)(x, *matrix, bias), requires_grad=True)
    for each in (bias, None):
        torch.library.opcheck(torch.ops.fastsparana.sparse_product, (x, *matrix, each, window))
    for needs in ([True, True, True], [False, True, False]):
        torch.library.opcheck(torch.ops.fastsparana.sparse_product_backward, (grad, x, *matrix, window, needs))


@pytest.mark.parametrize("route", [sparse, operator])
def test_first_and_second_derivatives(window, route):
    args, forward = operands(window, torch.float64), route is sparse
    assert torch.autograd.gradcheck(route(window), args, check_forward_ad=forward, check_batched_grad=forward)
    assert torch.autograd.gradgradcheck(route(window), args, check_fwd_over_rev=forward, fast_mode=True)


@pytest.mark.parametrize("route", [sparse, operator])
def test_vmap_over_any_of_input_values_pattern_and_bias(window, route):
    members = [operands(window) for _ in range(3)]
    for x_dim, values_dim, pattern_dim, bias_dim in itertools.product([None, 0, 1], [None, 1], [None, 0], [None, 0]):
        dims = (x_dim, values_dim, pattern_dim, pattern_dim, bias_dim)
        if set(dims) == {None}:
            continue
        own = [[member[i] if dim is not None else members[0][i] for i, dim in enumerate(dims)] for member in members]
        stacked = [own[0][i] if dim is None else torch.stack([m[i] for m in own], dim) for i, dim in enumerate(dims)]
        actual = torch.vmap(route(window), dims)(*stacked)
        expected = torch.stack([dense(window)(*member) for member in own])
        assert_near(actual, expected)
        leaves, grad = list({m[i] for m in own for i in (0, 1, 4)}), torch.randn_like(expected)
        for pair in zip(*(torch.autograd.grad(y, leaves, grad) for y in (actual, expected)), strict=True):
            assert_near(*pair)


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss: torch.func.grad(loss, (0, 1, 4)),
        lambda loss: torch.func.jacfwd(loss, (0, 1, 4)),
        lambda loss: torch.func.jacrev(torch.func.grad(loss, 1), (0, 1, 4)),
        lambda loss: torch.func.jacfwd(torch.func.grad(loss, 0), (0, 1, 4)),
        lambda loss: lambda x, *rest: torch.vmap(lambda one: torch.func.grad(loss, (1, 4))(one[None], *rest))(x),
    ],
    ids=["grad", "forward", "reverse twice", "hessian", "per sample"],
)
def test_torch_func(window, transform):
    args = operands(window)
    results = [transform(lambda *args, f=f: f(*args).sin().sum())(*args) for f in (sparse(window), dense(window))]
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def network():
    return nn.Sequential(SparseConv2d(2, 4, 3, 0.5), SparseConv2d(4, 3, 1, 0.3), nn.Flatten(), SparseLinear(27, 5, 0.5))


def test_stacked_members_with_patterns_of_their_own():
    models, x = [network() for _ in range(4)], torch.randn(4, 6, 2, 5, 5)
    state = torch.func.stack_module_state(models)
    y = torch.vmap(lambda state, x: functional_call(models[0], state, x))(state, x)
    y.square().sum().backward()
    for i, model in enumerate(models):
        model(x[i]).square().sum().backward()
        assert_near(y[i], model(x[i]))
        for name, parameter in model.named_parameters():
            assert_near(state[0][name].grad[i], parameter.grad)


def test_compile_makes_one_graph_for_any_batch_size():
    model = network()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for samples in (6, 11):
        x = torch.randn(samples, 2, 5, 5, requires_grad=True)
        results = [(y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])) for y in (compiled(x), model(x))]
        for pair in zip(*results, strict=True):
            assert_near(*pair)


def test_export_and_the_meta_device():
    model, x = network(), torch.randn(3, 2, 5, 5)
    assert torch.equal(torch.export.export(model, (x,)).module()(x + 1), model(x + 1))
    assert model.to("meta")(x.to("meta")).shape == (3, 5)


def test_operands_that_do_not_fit_are_refused():
    x, values, crow, col, bias = operands(())
    with pytest.raises(ValueError, match="a column for each value"):
        sparse_linear(x, values[1:], crow, col)
    with pytest.raises(ValueError, match="bias has shape"):
        sparse_linear(x, values, crow, col, bias[1:])
    with pytest.raises(ValueError, match="does not match the output"):
        torch.ops.fastsparana.sparse_product_backward(x, x, values, crow, col, [], [True, True, True])
