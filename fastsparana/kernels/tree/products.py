"""Products of a few rows with one weight matrix, which is packed once for all the levels of a batch.

A BLAS call packs the weights again for each level, and that costs more than the product where a level has few nodes.
"""

from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import register_jitable
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsparana.kernels.jit import Floats, helper, jit
from fastsparana.kernels.vectors import LANES, at, intrinsic, load, multiply_add, splat, store, transpose_square

PANEL = 3 * LANES  # columns computed at once: with four rows, twelve registers of sums
BLOCK = 128  # rows of a long matrix that are taken at once, to stay in the cache

# NaN and infinity keep their meaning. Sums may be reordered, so that they run on vectors.
_OPTIONS: Any = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "no_cpython_wrapper": True, "_nrt": False}
vectorised: Any = numba.njit(**_OPTIONS)


@intrinsic
def start_of(typing: Any, array: Any) -> Any:
    """The pointer to a contiguous array's first element.

    Numba frees a local array after its last mention, so take its pointer inside the loop that uses it.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


@register_jitable
def padded(width: int) -> int:
    """`width` rounded up to whole panels."""
    return -(-width // PANEL) * PANEL


@jit
def aligned(height: int, width: int) -> np.ndarray:
    """An empty float32 matrix that starts on a cache line."""
    spare = np.empty(height * width + 16, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + height * width].reshape(height, width)


@jit
def widened(bias: np.ndarray, width: int) -> np.ndarray:
    """`bias`, and then zeros."""
    out = np.zeros(width, np.float32)
    for i in range(len(bias)):
        out[i] = bias[i]
    return out


@helper
def _pack(matrix: Floats, depth: int, width: int, depth_step: int, width_step: int, panels: Floats) -> None:
    """Copy the (depth, width) matrix with these strides into zero-padded panels of shape (depth, PANEL)."""
    for first in range(0, width, PANEL):
        filled = min(PANEL, width - first)
        in_squares = depth - depth % LANES if filled == PANEL and depth_step == 1 else 0
        for j in range(0, PANEL, LANES):
            for k in range(0, in_squares, LANES):
                square = at(matrix, k + (first + j) * width_step)
                transpose_square(square, width_step, at(panels, first * depth + k * PANEL + j), PANEL)
        for k in range(in_squares, depth):
            source, target = at(matrix, k * depth_step + first * width_step), at(panels, first * depth + k * PANEL)
            if filled == PANEL and width_step == 1:
                _store_panel(target, 0, _load_panel(source, 0))
            else:
                for j in range(filled):
                    target[j] = source[j * width_step]
                for j in range(filled, PANEL):
                    target[j] = 0


@helper
def _load_panel(values: Floats, index: int) -> Any:
    # LLVM compiles one vector of three registers badly.
    return load(values, index, LANES), load(values, index + LANES, LANES), load(values, index + 2 * LANES, LANES)


@helper
def _store_panel(values: Floats, index: int, panel: Any) -> None:
    store(values, index, panel[0])
    store(values, index + LANES, panel[1])
    store(values, index + 2 * LANES, panel[2])


@helper
def _add_scaled(scalar: np.float32, weights: Any, sums: Any) -> Any:
    scale = splat(scalar, LANES)
    first, second = multiply_add(scale, weights[0], sums[0]), multiply_add(scale, weights[1], sums[1])
    return first, second, multiply_add(scale, weights[2], sums[2])


@helper
def _four_rows(rows: Any, step: int, depth: int, panel: Floats, sums: Any) -> Any:
    """Add the products of four `rows`, whose entries are `step` apart, with one panel to their four `sums`."""
    s0, s1, s2, s3 = sums
    for k in range(depth):
        weights = _load_panel(panel, k * PANEL)
        s0 = _add_scaled(rows[0][k * step], weights, s0)
        s1 = _add_scaled(rows[1][k * step], weights, s1)
        s2 = _add_scaled(rows[2][k * step], weights, s2)
        s3 = _add_scaled(rows[3][k * step], weights, s3)
    return s0, s1, s2, s3


@helper
def _rows_from(matrix: Floats, first: int, n_rows: int, pitch: int) -> Any:
    """Pointers to four rows. The last row stands in for any that are missing."""
    second, third, fourth = min(first + 1, n_rows - 1), min(first + 2, n_rows - 1), min(first + 3, n_rows - 1)
    return at(matrix, first * pitch), at(matrix, second * pitch), at(matrix, third * pitch), at(matrix, fourth * pitch)


@helper
def _store_four(rows: Any, column: int, sums: Any) -> None:
    _store_panel(rows[0], column, sums[0])
    _store_panel(rows[1], column, sums[1])
    _store_panel(rows[2], column, sums[2])
    _store_panel(rows[3], column, sums[3])


@jit
def packed(weight: np.ndarray, transposed: bool) -> np.ndarray:
    """The panels of `weight`, or of `weight.T`, in an array of that matrix's depth and padded width."""
    height, width = weight.shape
    depth, n_out, steps = (width, height, (1, width)) if transposed else (height, width, (width, 1))
    panels = aligned(depth, padded(n_out))
    _pack(start_of(weight), depth, n_out, *steps, start_of(panels))
    return panels


@jit
def multiply(rows: np.ndarray, panels: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """`out[: len(rows)] = rows @ matrix + bias`. `out` and `bias` have the padded width."""
    (n_rows, depth), width = rows.shape, out.shape[1]
    for column in range(0, width, PANEL):
        start = _load_panel(start_of(bias), column)
        for first in range(0, n_rows, 4):
            inputs = _rows_from(start_of(rows), first, n_rows, depth)
            sums = _four_rows(inputs, 1, depth, at(start_of(panels), column * depth), (start, start, start, start))
            _store_four(_rows_from(start_of(out), first, n_rows, width), column, sums)


@jit
def product(rows: np.ndarray, weight: np.ndarray, transposed: bool, bias: np.ndarray) -> np.ndarray:
    """`rows @ weight + bias`, or with `weight.T`, at the padded width. `bias` may be empty."""
    panels = packed(weight, transposed)
    padded_bias, out = widened(bias, panels.shape[1]), aligned(len(rows), panels.shape[1])
    for first in range(0, len(rows), BLOCK):
        multiply(rows[first : first + BLOCK], panels, padded_bias, out[first:])
    return out


@jit
def outer_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a.T @ b`, at the padded width."""
    n_rows, width = a.shape[1], padded(b.shape[1])
    out, panels = aligned(n_rows, width), aligned(BLOCK, width)
    out.fill(0)
    for start in range(0, len(a), BLOCK):
        depth = min(BLOCK, len(a) - start)
        _pack(at(start_of(b), start * b.shape[1]), depth, b.shape[1], b.shape[1], 1, start_of(panels))
        for first in range(0, n_rows, 4):
            inputs = _rows_from(at(start_of(a), start * n_rows), first, n_rows, 1)
            rows = _rows_from(start_of(out), first, n_rows, width)
            for column in range(0, width, PANEL):
                upper = _load_panel(rows[0], column), _load_panel(rows[1], column)
                lower = _load_panel(rows[2], column), _load_panel(rows[3], column)
                sums = _four_rows(inputs, n_rows, depth, at(start_of(panels), column * depth), upper + lower)
                _store_four(rows, column, sums)
    return out


def as_arrays(*tensors: Tensor) -> tuple[Any, ...]:
    """Contiguous arrays, which share the memory of tensors that are contiguous. Autograd must be off."""
    return tuple([each.contiguous().numpy() for each in tensors])


def weight_gradient(d_outputs: Tensor, inputs: Tensor) -> Tensor:
    if torch.get_num_threads() > 1:
        return d_outputs.T @ inputs
    return torch.from_numpy(outer_products(*as_arrays(d_outputs, inputs))[:, : inputs.shape[1]])


class OneThreadLinear(torch.autograd.Function):
    """`F.linear` on one thread, where these kernels measured twice as fast as torch's BLAS on an AMD processor."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.from_numpy(product(*as_arrays(rows, weight), True, *as_arrays(bias))[:, : len(weight)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), grad, d_rows = ctx.saved_tensors, grad.contiguous(), None
        if ctx.needs_input_grad[0]:
            wide = product(*as_arrays(grad, weight), False, np.zeros(0, np.float32))
            d_rows = torch.from_numpy(wide[:, : rows.shape[1]]).contiguous()
        return d_rows, weight_gradient(grad, rows) if ctx.needs_input_grad[1] else None, grad.sum(0)
