"""The inner loops of the sparse products on the CPU."""

# Activations are laid out with one line of `width` samples for each feature, so that a weight multiplies a whole line.
# The sums of one output line stay in registers while the weights of one block go by. A block is a range of source lines
# that fits a cache. Nothing derived from the pattern is kept between calls, so a pattern may change at any time.
#
# Functions that read the pattern return 1, and touch no memory out of bounds, if it is not valid.

from __future__ import annotations

import functools

from numba import float32, int32, int64, uint64

from fastsparana.kernels.jit import Floats, Ints, Longs, Native, helper
from fastsparana.kernels.vectors import (
    LANES,
    all_within,
    at,
    gather,
    given,
    lane_dots,
    load,
    load_line,
    multiply_add,
    prefetch,
    prefetch_for_later,
    row_totals,
    splat,
    stack_square,
    store,
    total,
)

NARROW = 2 * LANES  # tiles up to this width have an unrolled forward loop


@helper
def rows_are_valid(crow: Ints, first: int, last: int, nnz: int) -> bool:
    valid = (crow[first] >= 0) & (crow[last] <= nnz)
    for row in range(first, last):
        valid &= crow[row] <= crow[row + 1]
    return valid


@functools.cache
def row_products(width: int, shifted: bool) -> Native:
    """`out[row - first] = bias[row] + sum(values[k] * source[col[k]])`. If `shifted`, `offsets` locates the lines."""
    narrow = width <= NARROW and not shifted

    def multiply_rows(
        first: int, last: int, crow: Ints, col: Ints, values: Floats, bias: Floats, nnz: int, n_columns: int,
        block: int, offsets: Longs, source: Floats, out: Floats, pitch: int, cursors: Ints,
    ) -> int:  # fmt: skip
        if not rows_are_valid(crow, first, last, nnz):
            return 1
        for low in range(0, n_columns, block):
            size = uint64(min(block, n_columns - low))
            for i in range(last - first):
                if low == 0:
                    k, sums = int64(crow[first + i]), splat(bias[first + i] if given(bias) else float32(0), width)
                else:
                    k, sums = int64(cursors[i]), load(out, i * pitch, width)
                    # Rows are read in short pieces, which the processor cannot foresee.
                    prefetch(col, cursors[i + 4] + 12)
                    prefetch(values, cursors[i + 4] + 12)
                end = crow[first + i + 1]
                if narrow:
                    # One or two registers of sums would wait on each other, and on a test of every index.
                    others = splat(0, width)
                    while k + 8 <= end and all_within(col, k, low, size, 8):
                        for pair in range(4):
                            a, b = k + 2 * pair, k + 2 * pair + 1
                            sums = multiply_add(splat(values[a], width), load(source, col[a] * width, width), sums)
                            others = multiply_add(splat(values[b], width), load(source, col[b] * width, width), others)
                        prefetch_for_later(col, k + 512)
                        prefetch_for_later(values, k + 512)
                        k += 8
                    sums = multiply_add(splat(1, width), others, sums)
                while k < end and uint64(col[k] - low) < size:
                    line = load_line(source, offsets[col[k]] if shifted else col[k] * width, width)
                    sums = multiply_add(splat(values[k], width), line, sums)
                    k += 1
                cursors[i] = k
                prefetch(col, k + 32)  # for the next block
                prefetch(values, k + 32)
                store(out, i * pitch, sums)
        invalid = False
        for i in range(last - first):
            invalid |= cursors[i] != crow[first + i + 1]
        return invalid

    return Native(multiply_rows, f"{width}{'shifted' * shifted}")


@functools.cache
def column_products(width: int, input_grad: bool, values_grad: bool) -> Native:
    """Both gradients from one read of each line of `grad`, for the lines `first:last` of the regrouped matrix."""

    def multiply_columns(
        first: int, last: int, n_lines: int, n_rows: int, block: int, starts: Ints, offsets: Ints, weights: Floats,
        grad: Floats, x: Floats, dx: Floats, pitch: int, dots: Floats, row_sums: Floats,
    ) -> int:  # fmt: skip
        # Summing across lanes costs less for `LANES` weights together than for each alone.
        unsummed = stack_square()
        for low in range(0, n_rows, block):
            source, bounds = at(grad, low * pitch), at(starts, low // block * (n_lines + 2) + first)
            if first == 0:
                for row in range(min(block, n_rows - low)):
                    row_sums[low + row] += total(load(source, row * pitch, width))
            k, waiting = int64(bounds[0]), 0
            for i in range(last - first):
                inputs = load(x, i * pitch, width)
                sums = load(dx, i * pitch, width) if input_grad and low else splat(0, width)
                end = bounds[i + 1]
                while k < end:
                    line = load_line(source, offsets[2 * k], width)
                    if input_grad:
                        sums = multiply_add(splat(weights[2 * k], width), line, sums)
                    k += 1
                    if values_grad:
                        store(unsummed, waiting * LANES, lane_dots(inputs, line))
                        waiting += 1
                        if waiting == LANES:
                            totals = multiply_add(splat(1, LANES), row_totals(unsummed), load(dots, k - LANES, LANES))
                            store(dots, k - LANES, totals)
                            prefetch(dots, k + 4 * LANES)
                            for each in range(0, 2 * LANES, 16):
                                prefetch(offsets, 2 * k + 256 + each)
                            waiting = 0
                if input_grad:
                    store(dx, i * pitch, sums)
            for i in range(waiting):
                dots[k - waiting + i] += total(load(unsummed, i * LANES, LANES))
        return 0

    return Native(multiply_columns, f"{width}{'x' * input_grad}{'v' * values_grad}")


@Native
def regroup(
    part: int, parts: int, crow: Ints, col: Ints, values: Floats, nnz: int, n_rows: int, n_columns: int, block: int,
    lines: Ints, shifts: Ints, n_lines: int, pitch: int, starts: Ints, offsets: Ints, weights: Floats, dots: Floats,
    copies: int,
) -> int:  # fmt: skip
    """Sort each block of rows by the input line that its weights read, and zero its share of `dots`.

    A column is its own line, unless `lines` and `shifts` are given. `offsets` and `weights` interleave in one array.
    """
    blocks = (n_rows + block - 1) // block
    for index in range(blocks * part // parts, blocks * (part + 1) // parts):
        low, high = index * block, min(index * block + block, n_rows)
        if not rows_are_valid(crow, low, high, nnz) or crow[0] != 0 or crow[n_rows] != nnz:
            return 1
        bounds = at(starts, index * (n_lines + 2))
        for line in range(n_lines + 2):
            bounds[line] = 0
        for k in range(crow[low], crow[high]):
            if uint64(col[k]) >= uint64(n_columns):
                return 1
            bounds[(lines[col[k]] if given(lines) else col[k]) + 2] += 1
        # The scattered writes below would each wait for a cache line.
        for k in range(crow[low], crow[high], 8):
            prefetch(offsets, 2 * k)
        running = crow[low]
        for line in range(n_lines + 2):
            running = int32(running + bounds[line])
            bounds[line] = running
        final = crow[high] - 1
        for row in range(low, high):
            for k in range(crow[row], crow[row + 1]):
                if not given(lines):  # stores that miss the first level would wait in turn
                    prefetch(offsets, 2 * bounds[col[min(k + 12, final)] + 1])
                column, value = col[k], values[k]
                line, shift = (lines[column], shifts[column]) if given(lines) else (column, int32(0))
                slot = bounds[line + 1]
                bounds[line + 1] = slot + 1
                offsets[2 * slot], weights[2 * slot] = (row - low) * pitch - shift, value
        for copy in range(copies):
            sums = at(dots, copy * (nnz + n_rows))
            for k in range(crow[low], crow[high]):
                sums[k] = 0
            for k in range(nnz + low, nnz + high):
                sums[k] = 0
    return 0


@Native
def collect(
    part: int, parts: int, crow: Ints, col: Ints, nnz: int, n_rows: int, block: int, lines: Ints, n_lines: int,
    starts: Ints, dots: Floats, copies: int, values_grad: Floats, bias_grad: Floats,
) -> int:  # fmt: skip
    """Add up the copies of `dots`, and undo `regroup` by walking through the rows again. This uses `starts` up."""
    blocks = (n_rows + block - 1) // block
    for index in range(blocks * part // parts, blocks * (part + 1) // parts):
        low, high = index * block, min(index * block + block, n_rows)
        for copy in range(1, copies):
            sums = at(dots, copy * (nnz + n_rows))
            for k in range(crow[low], crow[high]):
                dots[k] += sums[k]
            for k in range(nnz + low, nnz + high):
                dots[k] += sums[k]
        if given(bias_grad):
            for row in range(low, high):
                bias_grad[row] = dots[nnz + row]
        if given(values_grad):
            for k in range(crow[low], crow[high], 16):
                prefetch(dots, k)
            bounds = at(starts, index * (n_lines + 2))
            for k in range(crow[low], crow[high]):
                line = lines[col[k]] if given(lines) else col[k]
                slot = bounds[line]
                bounds[line] = slot + 1
                values_grad[k] = dots[slot]
    return 0


@Native
def few_samples_forward(
    part: int, parts: int, crow: Ints, col: Ints, values: Floats, bias: Floats, nnz: int, n_rows: int, n_columns: int,
    x: Floats, y: Floats, samples: int,
) -> int:  # fmt: skip
    """With too few samples to fill a vector, the lanes hold consecutive weights of a row."""
    first, last = n_rows * part // parts, n_rows * (part + 1) // parts
    if not rows_are_valid(crow, first, last, nnz):
        return 1
    for row in range(first, last):
        start, end = int64(crow[row]), int64(crow[row + 1])
        for sample in range(samples):
            inputs, sums, k = at(x, sample * n_columns), splat(0, 8), start
            while k + 8 <= end and all_within(col, k, 0, n_columns, 8):
                sums = multiply_add(load(values, k, 8), gather(inputs, col, k, 8), sums)
                prefetch(col, k + 256)
                prefetch(values, k + 256)
                k += 8
            result = total(sums) + (bias[row] if given(bias) else float32(0))
            for rest in range(k, end):
                if uint64(col[rest]) >= uint64(n_columns):
                    return 1
                result += values[rest] * inputs[col[rest]]
            y[sample * n_rows + row] = result
    return 0


@Native
def few_samples_backward(
    part: int, parts: int, crow: Ints, col: Ints, values: Floats, nnz: int, n_rows: int, n_columns: int, grad: Floats,
    x: Floats, dx: Floats, values_grad: Floats, samples: int,
) -> int:  # fmt: skip
    """For so few samples that regrouping costs more than the products. One part adds to the zeroed gradients."""
    if not rows_are_valid(crow, 0, n_rows, nnz):
        return 1
    for row in range(n_rows):
        for sample in range(samples):
            scale, first = grad[sample * n_rows + row], sample * n_columns
            for k in range(crow[row], crow[row + 1]):
                column = col[k]
                if uint64(column) >= uint64(n_columns):
                    return 1
                if given(values_grad):
                    values_grad[k] += scale * x[first + column]
                if given(dx):
                    dx[first + column] += scale * values[k]
    return 0
