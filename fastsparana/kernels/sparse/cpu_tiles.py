"""Bring activations into the layout of the inner loops and back, and share the tiles out among threads."""

# The work is a grid of tiles (`width` samples) by lines (outputs), and each part takes an equal run of that grid. It
# goes through its lines a panel at a time, so that their sums stay in the second-level cache.

from __future__ import annotations

from fastsparana.kernels.jit import Floats, Ints, Longs, Native, helper
from fastsparana.kernels.vectors import LANES, at, call, given, load, splat, store, transpose_square


@helper
def _share(part: int, parts: int, tiles: int, tile: int, n_lines: int) -> tuple[int, int]:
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


@Native
def linear_forward(
    part: int, parts: int, multiply: int, transpose: int, crow: Ints, col: Ints, values: Floats, bias: Floats,
    nnz: int, n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, width: int, block: int, panel: int,
    scratch: Floats, cursors: Ints,
) -> int:  # fmt: skip
    source = at(scratch, part * (n_columns + panel) * width)
    sums, own_cursors = at(source, n_columns * width), at(cursors, part * (panel + 16))
    tiles = (samples + width - 1) // width
    for tile in range(tiles):
        first, last = _share(part, parts, tiles, tile, n_rows)
        if first >= last:
            continue
        count = min(width, samples - tile * width)
        call(transpose, (at(x, tile * width * n_columns), n_columns, source, width, count, n_columns, 1))
        for low in range(first, last, panel):
            high = min(low + panel, last)
            if call(
                multiply,
                (low, high, crow, col, values, bias, nnz, n_columns, block, 0, source, sums, width, own_cursors),
            ):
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
        first, last = _share(part, parts, tiles, tile, n_columns)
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


@Native
def planes_forward(
    part: int, parts: int, multiply: int, crow: Ints, col: Ints, values: Floats, bias: Floats, nnz: int, n_rows: int,
    n_columns: int, offsets: Longs, x: Floats, y: Floats, pitch: int, tiles: int, width: int, block: int, cursors: Ints,
) -> int:  # fmt: skip
    own_cursors = at(cursors, part * (n_rows + 16))
    for tile in range(tiles):
        first, last = _share(part, parts, tiles, tile, n_rows)
        source, sums = at(x, tile * width), at(y, first * pitch + tile * width)
        matrix = (first, last, crow, col, values, bias, nnz, n_columns, block, offsets)
        if first < last and call(multiply, (*matrix, source, sums, pitch, own_cursors)):
            return 1
    return 0


@Native
def planes_backward(
    part: int, parts: int, multiply: int, starts: Ints, offsets: Ints, weights: Floats, dots: Floats, nnz: int,
    n_rows: int, n_lines: int, grad: Floats, x: Floats, dx: Floats, pitch: int, tiles: int, width: int, block: int,
) -> int:  # fmt: skip
    for tile in range(tiles):
        first, last = _share(part, parts, tiles, tile, n_lines)
        if first < last:
            own, corner = at(dots, (tile if tiles <= parts else part) * (nnz + n_rows)), first * pitch + tile * width
            matrix = (first, last, n_lines, n_rows, block, starts, offsets, weights)
            call(multiply, (*matrix, at(grad, tile * width), at(x, corner), at(dx, corner), pitch, own, at(own, nnz)))
    return 0


@helper
def _pixels(phase: int, size: int, extent: int, stride: int, padding: int) -> tuple[int, int, int]:
    """The first entry of a plane that holds a pixel along one axis, that pixel, and how many there are."""
    entry = max(0, (padding - phase + stride - 1) // stride)
    pixel = entry * stride + phase - padding
    return entry, pixel, min(extent - entry, (size - pixel + stride - 1) // stride)


@helper
def _copy(source: Floats, source_step: int, target: Floats, target_step: int, count: int) -> None:
    if source_step != 1 or target_step != 1 or count < 4:
        i = 0
        while i < count:
            target[i * target_step] = source[i * source_step]
            i += 1
    elif count < 8:
        store(target, 0, load(source, 0, 4))
        store(target, count - 4, load(source, count - 4, 4))
    else:
        i = 0
        while i < count - 8:
            store(target, i, load(source, i, 8))
            i += 8
        store(target, count - 8, load(source, count - 8, 8))


@Native
def move_planes(
    part: int, parts: int, images: Floats, planes: Floats, to_planes: int, count: int, channels: int, pitch: int,
    height: int, rows: int, row_stride: int, top: int, row_phases: int,
    width: int, columns: int, column_stride: int, left: int, column_phases: int,
) -> int:  # fmt: skip
    """Copy between `count` images and their planes. The last ten arguments are the two axes of a `PlaneLayout`."""
    phases = row_phases * column_phases
    for phase in range(phases):
        row, y, n_rows = _pixels(phase // column_phases, height, rows, row_stride, top)
        column, x, n_columns = _pixels(phase % column_phases, width, columns, column_stride, left)
        for channel in range(channels * part // parts, channels * (part + 1) // parts):
            plane = at(planes, (channel * phases + phase) * pitch)
            if to_planes:
                for i in range(0, pitch, 16):
                    store(plane, i, splat(0, 16))
            for image in range(count):
                pixels = at(images, ((image * channels + channel) * height + y) * width + x)
                entries = at(plane, (image * rows + row) * columns + column)
                for _ in range(n_rows):
                    if to_planes:
                        _copy(pixels, column_stride, entries, 1, n_columns)
                    else:
                        _copy(entries, 1, pixels, column_stride, n_columns)
                    pixels, entries = at(pixels, row_stride * width), at(entries, columns)
    return 0
