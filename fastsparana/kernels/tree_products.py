"""Products of a few rows with one weight matrix, which is packed once for all the levels of a batch.

A BLAS call packs the weights again for each level, and that costs more than the product where a level has few nodes.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from fastsparana.kernels.jit import Floats, helper
from fastsparana.kernels.vectors import LANES, at, load, multiply_add, splat, store

PANEL = 3 * LANES  # columns computed at once: with four rows, twelve registers of sums

# NaN and infinity keep their meaning. Sums may be reordered, so that they run on vectors.
vectorised = numba.njit(error_model="numpy", fastmath={"reassoc", "contract"}, no_cpython_wrapper=True, _nrt=False)


@intrinsic
def start_of(typing: Any, array: Any) -> Any:
    """The pointer to a contiguous array's first element. The caller keeps the array alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


def padded(width: int) -> int:
    """`width` rounded up to whole panels."""
    return -(-width // PANEL) * PANEL


def aligned(*shape: int) -> np.ndarray:
    """An empty float32 array that starts on a cache line."""
    size = int(np.prod(shape))
    spare = np.empty(size + 16, np.float32)
    skip = -spare.__array_interface__["data"][0] % 64 // 4
    return spare[skip : skip + size].reshape(shape)


@helper
def pack(matrix: Floats, depth: int, width: int, depth_step: int, width_step: int, panels: Floats) -> None:
    """Copy the (depth, width) matrix with these strides into zero-padded panels of shape (depth, PANEL)."""
    for first in range(0, width, PANEL):
        filled = min(PANEL, width - first)
        for k in range(depth):
            source, target = at(matrix, k * depth_step + first * width_step), at(panels, first * depth + k * PANEL)
            if filled < PANEL:
                store(target, 0, splat(np.float32(0), PANEL))
            if filled == PANEL and width_step == 1:
                store(target, 0, load(source, 0, PANEL))
            else:
                for j in range(filled):
                    target[j] = source[j * width_step]


@helper
def multiply(
    rows: Floats, n_rows: int, pitch: int, depth: int, panels: Floats, bias: Floats, out: Floats, width: int
) -> None:
    """`out = rows[:, :depth] @ matrix + bias`. `out` and `bias` have the padded `width`."""
    last = n_rows - 1
    for first in range(0, width, PANEL):
        panel = at(panels, first * depth)
        for r0 in range(0, n_rows, 4):
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            a0, a1, a2, a3 = at(rows, r0 * pitch), at(rows, r1 * pitch), at(rows, r2 * pitch), at(rows, r3 * pitch)
            s0 = s1 = s2 = s3 = load(bias, first, PANEL)
            for k in range(depth):
                weights = load(panel, k * PANEL, PANEL)
                s0 = multiply_add(splat(a0[k], PANEL), weights, s0)
                s1 = multiply_add(splat(a1[k], PANEL), weights, s1)
                s2 = multiply_add(splat(a2[k], PANEL), weights, s2)
                s3 = multiply_add(splat(a3[k], PANEL), weights, s3)
            store(out, r0 * width + first, s0)
            store(out, r1 * width + first, s1)
            store(out, r2 * width + first, s2)
            store(out, r3 * width + first, s3)
