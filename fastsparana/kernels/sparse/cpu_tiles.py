"""Bring activations into the layout of the inner loops and back, and share the tiles out among threads."""

# The work is a grid of tiles (`width` samples) by lines (outputs), and each part takes an equal run of that grid. It
# goes through its lines a panel at a time, so that their sums stay in the second-level cache. If one panel holds
# them all, each source line is needed only once, and the sources are brought in a piece at a time.

from __future__ import annotations

from fastsparana.kernels.jit import Floats, Ints, Longs, Native, helper
from fastsparana.kernels.sparse.cpu_lookahead import LIST_SIZE, list_lines
from fastsparana.kernels.vectors import LANES, at, call, given, splat, store, transpose_square


@helper
def share(part: int, parts: int, tiles: int, tile: int, n_lines: int) -> tuple[int, int]:
    """The lines of `tile` that fall to `part`."""
    first = tiles * n_lines * part // parts - tile * n_lines
    last = tiles * n_lines * (part + 1) // parts - tile * n_lines
    return max(first, 0), min(last, n_lines)


@Native
def transpose(matrix: Floats, pitch: int, lines: Floats, width: int, samples: int, features: int, to_lines: int) -> int:
    """Copy between `matrix[sample, feature]` and `lines[feature, sample]`. Lines are filled up with zeros."""
    if to_lines and samples < width:
        for feature in range(features):
            for sample in range(samples // LANES * LANES, width, LANES):
                store(lines, feature * width + sample, splat(0, LANES))
    if samples < LANES or features < LANES:
        for feature in range(features):
            for sample in range(samples):
                if to_lines:
                    lines[feature * width + sample] = matrix[sample * pitch + feature]
                else:
                    matrix[sample * pitch + feature] = lines[feature * width + sample]
        return 0
    for i in range(0, samples, LANES):
        for j in range(0, features, LANES):
            # The last squares move back to fit, and copy some entries twice.
            sample, feature = min(i, samples - LANES), min(j, features - LANES)
            in_matrix, in_lines = at(matrix, sample * pitch + feature), at(lines, feature * width + sample)
            if to_lines:
                transpose_square(in_matrix, pitch, in_lines, width)
            else:
                transpose_square(in_lines, width, in_matrix, pitch)
    return 0


@helper
def _list_samples(
    ahead: Longs, matrix: Floats, pitch: int, first: int, count: int, index: int, shares: int, low: int, high: int
) -> None:
    """List the features `low:high` for share `index` of the `count` samples from `first`."""
    start, stop = count * index // shares, count * (index + 1) // shares
    list_lines(ahead, at(matrix, (first + start) * pitch + low), pitch, stop - start, high - low)


@helper
def _list_next_sources(
    ahead: Longs, matrix: Floats, n_sources: int, first: int, samples: int, width: int, stop: int, piece: int,
    index: int, shares: int,
) -> None:  # fmt: skip
    """List a share of the piece that follows `stop` in the tile from sample `first`, or else starts the next tile."""
    if stop == n_sources:
        first, stop = first + width, 0
    count = min(width, samples - first)
    if count > 0:
        _list_samples(ahead, matrix, n_sources, first, count, index, shares, stop, min(stop + piece, n_sources))


@Native
def linear_forward(
    part: int, parts: int, multiply: int, transpose: int, decode: int, crow: Ints, col: Ints, values: Floats,
    bias: Floats, nnz: int, n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, width: int, block: int,
    panel: int, piece: int, scratch: Floats, cursors: Ints, lists: Longs, scales: Floats, room: int, columns: Ints,
    weights: Floats,
) -> int:  # fmt: skip
    """With `decode`, `col` is a bitmap, and each panel is first decoded into the `room` of `columns` and `weights`."""
    lines = at(scratch, part * (piece + panel) * width)
    sums, own_cursors, ahead = at(lines, piece * width), at(cursors, part * (panel + 16)), at(lists, part * LIST_SIZE)
    tiles, pieces = (samples + width - 1) // width, (n_columns + piece - 1) // piece
    for tile in range(tiles):
        first, last = share(part, parts, tiles, tile, n_rows)
        sample, panels = tile * width, (last - first + panel - 1) // panel
        count = min(width, samples - sample)
        for i in range(panels):
            low, high = first + i * panel, min(first + (i + 1) * panel, last)
            own_col, own_values = col, values
            if decode:
                own_col, own_values = at(columns, part * room - crow[low]), at(weights, part * room - crow[low])
                if call(decode, (low, high, crow, col, n_columns, values, scales, nnz, room, own_col, own_values)):
                    return 1
                own_values = own_values if given(scales) else values
            for j in range(pieces):
                start, stop = j * piece, min((j + 1) * piece, n_columns)
                if i == 0 or pieces > 1:
                    call(
                        transpose, (at(x, sample * n_columns + start), n_columns, lines, width, count, stop - start, 1)
                    )
                ahead[0] = 0
                _list_next_sources(ahead, x, n_columns, sample, samples, width, stop, piece, i, panels)
                _list_samples(ahead, y, n_rows, sample, count, j, pieces, low, high)
                matrix = (low, high, crow, own_col, own_values, bias, nnz, n_columns, start, stop, block, 0)
                if call(
                    multiply, (*matrix, at(lines, -start * width), sums, width, own_cursors, at(ahead, 1), ahead[0])
                ):
                    return 1
            call(transpose, (at(y, sample * n_rows + low), n_rows, sums, width, count, high - low, 0))
    return 0


@Native
def linear_backward(
    part: int, parts: int, multiply: int, transpose: int, starts: Ints, offsets: Ints, weights: Floats, dots: Floats,
    nnz: int, n_rows: int, n_columns: int, grad: Floats, x: Floats, dx: Floats, samples: int, width: int, block: int,
    panel: int, piece: int, scratch: Floats, lists: Longs,
) -> int:  # fmt: skip
    lines, ahead = at(scratch, part * (piece + 2 * panel) * width), at(lists, part * LIST_SIZE)
    inputs, sums = at(lines, piece * width), at(lines, (piece + panel) * width)
    tiles, pieces = (samples + width - 1) // width, (n_rows + piece - 1) // piece
    for tile in range(tiles):
        first, last = share(part, parts, tiles, tile, n_columns)
        sample, panels = tile * width, (last - first + panel - 1) // panel
        count = min(width, samples - sample)
        # Parts that share a tile have different columns, so they can share a copy of the sums.
        own = at(dots, (tile if tiles <= parts else part) * (nnz + n_rows))
        for i in range(panels):
            low, high = first + i * panel, min(first + (i + 1) * panel, last)
            if given(x):
                call(transpose, (at(x, sample * n_columns + low), n_columns, inputs, width, count, high - low, 1))
            for j in range(pieces):
                start, stop = j * piece, min((j + 1) * piece, n_rows)
                if i == 0 or pieces > 1:
                    call(transpose, (at(grad, sample * n_rows + start), n_rows, lines, width, count, stop - start, 1))
                ahead[0] = 0
                _list_next_sources(ahead, grad, n_rows, sample, samples, width, stop, piece, i, panels)
                if given(x):
                    _list_next_sources(ahead, x, n_columns, sample, samples, width, high, panel, j, pieces)
                if given(dx):
                    _list_samples(ahead, dx, n_columns, sample, count, j, pieces, low, high)
                matrix = (low, high, n_columns, start, stop, block, starts, offsets, weights)
                operands = (at(lines, -start * width), inputs, sums, width, own, at(own, nnz))
                call(multiply, (*matrix, *operands, at(ahead, 1), ahead[0]))
            if given(dx):
                call(transpose, (at(dx, sample * n_columns + low), n_columns, sums, width, count, high - low, 0))
    return 0
