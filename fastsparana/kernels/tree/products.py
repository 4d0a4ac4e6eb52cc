"""Products of a few rows with one weight matrix, which is packed once for all the levels of a batch.

A BLAS call packs the weights again for each level, and that costs more than the product where a level has few nodes.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

from fastsparana.kernels.jit import Floats, helper, jit
from fastsparana.kernels.vectors import LANES, at, load, multiply_add, splat, store

PANEL = 3 * LANES  # columns computed at once: with four rows, twelve registers of sums
BLOCK = 128  # rows of a long matrix that are taken at once, to stay in the cache

# NaN and infinity keep their meaning. Sums may be reordered, so that they run on vectors.
_OPTIONS: Any = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "no_cpython_wrapper": True, "_nrt": False}
vectorised: Any = numba.njit(**_OPTIONS)


def _start_of(typing: Any, array: Any) -> Any:
    """The pointer to a contiguous array's first element. The caller keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


start_of: Any = intrinsic(_start_of)


@register_jitable
def padded(width: int) -> int:
    """`width` rounded up to whole panels."""
    return -(-width // PANEL) * PANEL


@jit
def aligned(size: int) -> np.ndarray:
    """An empty float32 array that starts on a cache line."""
    spare = np.empty(size + 16, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + size]


@helper
def pack(matrix: Floats, depth: int, width: int, depth_step: int, width_step: int, panels: Floats) -> None:
    """Copy the (depth, width) matrix with these strides into zero-padded panels of shape (depth, PANEL)."""
    for first in range(0, width, PANEL):
        filled = min(PANEL, width - first)
        for k in range(depth):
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


@helper
def multiply(rows: Floats, n_rows: int, depth: int, panels: Floats, bias: Floats, out: Floats, width: int) -> None:
    """`out = rows @ matrix + bias`. `out` and `bias` have the padded `width`."""
    for column in range(0, width, PANEL):
        start = _load_panel(bias, column)
        for first in range(0, n_rows, 4):
            inputs = _rows_from(rows, first, n_rows, depth)
            sums = _four_rows(inputs, 1, depth, at(panels, column * depth), (start, start, start, start))
            _store_four(_rows_from(out, first, n_rows, width), column, sums)


@jit
def product(
    rows: np.ndarray, weight: np.ndarray, transposed: bool, bias: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    """`out = rows @ weight + bias`, or with `weight.T`. `out` and `bias` have the padded width."""
    height, width = weight.shape
    if transposed:
        pack(start_of(weight), width, height, 1, width, start_of(panels))
    else:
        pack(start_of(weight), height, width, width, 1, start_of(panels))
    for first in range(0, len(rows), BLOCK):
        inputs, outputs = at(start_of(rows), first * rows.shape[1]), at(start_of(out), first * out.shape[1])
        n_rows = min(BLOCK, len(rows) - first)
        multiply(inputs, n_rows, rows.shape[1], start_of(panels), start_of(bias), outputs, out.shape[1])


@jit
def add_outer_products(a: np.ndarray, b: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """`out += a.T @ b`. `out` has the padded width, and `panels` holds `BLOCK` rows of that width."""
    n_rows, width = out.shape
    for start in range(0, len(a), BLOCK):
        depth = min(BLOCK, len(a) - start)
        pack(at(start_of(b), start * b.shape[1]), depth, b.shape[1], b.shape[1], 1, start_of(panels))
        for first in range(0, n_rows, 4):
            inputs = _rows_from(at(start_of(a), start * n_rows), first, n_rows, 1)
            rows = _rows_from(start_of(out), first, n_rows, width)
            for column in range(0, width, PANEL):
                upper = _load_panel(rows[0], column), _load_panel(rows[1], column)
                lower = _load_panel(rows[2], column), _load_panel(rows[3], column)
                sums = _four_rows(inputs, n_rows, depth, at(start_of(panels), column * depth), upper + lower)
                _store_four(rows, column, sums)
