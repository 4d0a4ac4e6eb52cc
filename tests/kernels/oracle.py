"""Seeded odd cases, and the masked dense layer in float64 that every backend is compared with."""

import random

import torch

from fastsparana.sparse.convert import to_sparse
from fastsparana.sparse.layers import SparseConv2d, SparseLinear

TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def skewed(dense, density):
    """A sparse copy of `dense` with a few heavy rows and columns, and some that are empty or full."""
    rows, columns = dense.weight.flatten(1).shape
    chance = density * 9 * torch.rand(rows, 1) ** 2 * torch.rand(columns) ** 2
    mask = torch.rand(rows, columns) < chance
    mask[:, torch.randint(columns, ())] = True
    mask[torch.randint(rows, (2,))] = False
    mask[torch.randint(rows, ())] = True
    kind = SparseLinear if dense.weight.ndim == 2 else SparseConv2d
    return kind.from_dense(dense, mask.view_as(dense.weight))


def linear_case(seed, largest=300):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    n_in, n_out = (draw.choice([1, 7, 16, 17, draw.randint(18, largest), largest]) for _ in range(2))
    samples = draw.choice([1, 2, 3, 4, 7, 15, 16, 17, 33, 64, 65, 127, 129, largest])
    layer = skewed(torch.nn.Linear(n_in, n_out, bias=draw.random() < 0.7), draw.choice([0.01, 0.1, 0.5]))
    return layer, torch.randn(samples, n_in)


def block_case(seed):
    """A layer whose rows come in fours with the same columns. With an odd seed, one row differs in one place."""
    layer, _ = linear_case(seed)
    dense = torch.nn.Linear(layer.in_features, layer.out_features, bias=layer.bias is not None)
    mask = (layer.to_dense().weight != 0)[torch.arange(layer.out_features) // 4 * 4]
    if seed % 2:
        row = torch.randint(len(mask), ())
        mask[row] = mask[row].roll(1)
    return SparseLinear.from_dense(dense, mask)


def conv_case(seed, largest=20):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def pair(*choices):
        return draw.choice(choices), draw.choice(choices)

    kernel, stride, padding, dilation = pair(1, 2, 3, 3, 5), pair(1, 1, 2, 3), pair(0, 1, 1, 4), pair(1, 1, 2, 3)
    if seed % 5 == 0:
        kernel, stride, padding = (1, 1), (1 + seed % 2,) * 2, (0, 0)
    spans = (d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True))
    size = [max(span, draw.randint(1, largest)) for span in spans]
    n_in, n_out = draw.randint(1, largest), draw.randint(1, largest)
    dense = torch.nn.Conv2d(n_in, n_out, kernel, stride, padding, dilation, bias=draw.random() < 0.7)
    return skewed(dense, draw.choice([0.05, 0.3])), torch.randn(draw.choice([1, 2, 5]), n_in, *size)


def assert_near(actual, expected, dtype=torch.float32):
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=TOLERANCE[dtype] * scale)


@torch.no_grad()
def assert_inference_matches(layer, storage, batch_sizes):
    """Compare a linear layer's output in the `storage` "columns", "bitmap" or "int8"."""
    to_sparse(layer, int8=storage == "int8").store_columns(layer.col_indices, as_bitmap=storage != "columns")
    dense = layer.to_dense().double()
    for samples in batch_sizes:
        x = torch.randn(1, samples, layer.in_features)
        assert_near(layer(x), dense(x.double()))


@torch.no_grad()
def assert_patches_match(layer, shape):
    """Compare a convolution's inference on channels-last images of `shape`: their number, height and width."""
    x = torch.randn(*shape, layer.in_channels).movedim(3, 1)
    y = layer(x)
    assert y.stride(1) == 1, "the kernel for patches did not run"
    assert_near(y, layer.to_dense().double()(x.double()))


def stored_entries(layer, dense):
    rows = torch.arange(layer.matrix_shape[0]).repeat_interleave(layer.crow_indices.diff().cpu())
    return dense.flatten(1)[rows, layer.col_indices.cpu()]


def assert_matches_oracle(layer, x, input_grad=True):
    """Compare the output, and each gradient that is asked for."""
    x, exact_x = x.detach().requires_grad_(input_grad), x.detach().double().cpu().requires_grad_()
    dense = layer.to_dense().double().cpu().requires_grad_()
    layer.zero_grad()
    y, exact_y = layer(x), dense(exact_x)
    grad = torch.randn_like(y) + 0.5
    y.backward(grad)
    exact_y.backward(grad.double().cpu())
    pairs = [(x, exact_x.grad), (layer.values, stored_entries(layer, dense.weight.grad))]
    assert_near(y, exact_y, y.dtype)
    for tensor, expected in pairs if layer.bias is None else [*pairs, (layer.bias, dense.bias.grad)]:
        if tensor.requires_grad:
            assert_near(tensor.grad, expected, y.dtype)
        else:
            assert tensor.grad is None
