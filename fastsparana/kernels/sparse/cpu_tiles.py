"""Share the tiles of a linear layer's products out among threads."""

# The work is a grid of tiles (`width` samples) by lines (outputs), and each part takes an equal run of that grid. It
# goes through its lines a panel at a time, so that their sums stay in the second-level cache.

from __future__ import annotations

from fastsparana.kernels.jit import Floats, Ints, Native, helper
from fastsparana.kernels.sparse.cpu_blocks import BLOCK
from fastsparana.kernels.vectors import at, call, given


@helper
def share(part: int, parts: int, tiles: int, tile: int, n_lines: int) -> tuple[int, int]:
    """The lines of `tile` that fall to `part`."""
    first = tiles * n_lines * part // parts - tile * n_lines
    last = tiles * n_lines * (part + 1) // parts - tile * n_lines
    return max(first, 0), min(last, n_lines)


@helper
def share_blocks(part: int, parts: int, tiles: int, tile: int, n_lines: int) -> tuple[int, int]:
    """`share` that splits no block of rows."""
    first, last = share(part, parts, tiles, tile, (n_lines + BLOCK - 1) // BLOCK)
    return first * BLOCK, min(last * BLOCK, n_lines)


@Native
def linear_forward(
    part: int, parts: int, multiply_blocks: int, multiply: int, transpose: int, decode: int, crow: Ints, col: Ints,
    values: Floats, bias: Floats, nnz: int, n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, width: int,
    block: int, panel: int, scratch: Floats, cursors: Ints, scales: Floats, room: int, columns: Ints, weights: Floats,
) -> int:  # fmt: skip
    """With `decode`, `col` is a bitmap, and each panel is first decoded into the `room` of `columns` and `weights`."""
    source = at(scratch, part * (n_columns + panel) * width)
    sums, own_cursors = at(source, n_columns * width), at(cursors, part * (panel + 16))
    tiles = (samples + width - 1) // width
    for tile in range(tiles):
        first, last = share_blocks(part, parts, tiles, tile, n_rows)
        if first >= last:
            continue
        count = min(width, samples - tile * width)
        call(transpose, (at(x, tile * width * n_columns), n_columns, source, width, count, n_columns, 1))
        for low in range(first, last, panel):
            high, own_col, own_values = min(low + panel, last), col, values
            if decode:
                own_col, own_values = at(columns, part * room - crow[low]), at(weights, part * room - crow[low])
                if call(decode, (low, high, crow, col, n_columns, values, scales, nnz, room, own_col, own_values)):
                    return 1
                own_values = own_values if given(scales) else values
            matrix = (high, crow, own_col, own_values, bias, nnz, n_columns)
            rest = call(multiply_blocks, (low, *matrix, source, sums))
            if call(multiply, (rest, *matrix, block, 0, source, at(sums, (rest - low) * width), width, own_cursors)):
                return 1
            call(transpose, (at(y, tile * width * n_rows + low), n_rows, sums, width, count, high - low, 0))
    return 0


@Native
def linear_backward(
    part: int, parts: int, multiply: int, transpose: int, starts: Ints, offsets: Ints, weights: Floats, dots: Floats,
    nnz: int, n_rows: int, n_columns: int, grad: Floats, x: Floats, dx: Floats, samples: int, width: int, block: int,
    panel: int, scratch: Floats,
) -> int:  # fmt: skip
    source = at(scratch, part * (n_rows + 2 * panel) * width)
    inputs, sums = at(source, n_rows * width), at(source, (n_rows + panel) * width)
    tiles = (samples + width - 1) // width
    for tile in range(tiles):
        first, last = share(part, parts, tiles, tile, n_columns)
        if first >= last:
            continue
        count = min(width, samples - tile * width)
        # Parts that share a tile have different columns, so they can share a copy of the sums.
        own = at(dots, (tile if tiles <= parts else part) * (nnz + n_rows))
        call(transpose, (at(grad, tile * width * n_rows), n_rows, source, width, count, n_rows, 1))
        for low in range(first, last, panel):
            high, corner = min(low + panel, last), tile * width * n_columns + low
            if given(x):
                call(transpose, (at(x, corner), n_columns, inputs, width, count, high - low, 1))
            matrix = (low, high, n_columns, n_rows, block, starts, offsets, weights)
            call(multiply, (*matrix, source, inputs, sums, width, own, at(own, nnz)))
            if given(dx):
                call(transpose, (at(dx, corner), n_columns, sums, width, count, high - low, 0))
    return 0
