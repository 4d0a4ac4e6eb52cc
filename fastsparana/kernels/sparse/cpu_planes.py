"""Bring images into planes and back, and run a convolution's tiles."""

# A `layout` points to the ten numbers of a `PlaneLayout`. A band is a range of positions of the planes.

from __future__ import annotations

from fastsparana.kernels.jit import Floats, Ints, Longs, Native, helper
from fastsparana.kernels.sparse.cpu_tiles import share
from fastsparana.kernels.vectors import LANES, at, call, load, load_evens, splat, store


@helper
def _pixels(phase: int, size: int, extent: int, stride: int, padding: int) -> tuple[int, int, int]:
    """The first entry of a plane that holds a pixel along one axis, that pixel, and how many there are."""
    entry = max(0, (padding - phase + stride - 1) // stride)
    pixel = entry * stride + phase - padding
    return entry, pixel, min(extent - entry, (size - pixel + stride - 1) // stride)


@helper
def _copy(source: Floats, source_step: int, target: Floats, target_step: int, count: int) -> None:
    i = 0
    if source_step > 2 or target_step != 1 or count < 4:
        while i < count:
            target[i * target_step] = source[i * source_step]
            i += 1
    elif source_step == 2:
        while i < count - 4:
            store(target, i, load_evens(source, 2 * i, 4))
            i += 4
        store(target, count - 4, load_evens(source, 2 * count - 8, 4))
    elif count < 8:
        store(target, 0, load(source, 0, 4))
        store(target, count - 4, load(source, count - 4, 4))
    else:
        while i < count - 8:
            store(target, i, load(source, i, 8))
            i += 8
        store(target, count - 8, load(source, count - 8, 8))


@Native
def move_band(
    part: int, parts: int, images: Floats, planes: Floats, to_planes: int, count: int, channels: int, pitch: int,
    layout: Longs, start: int, length: int,
) -> int:  # fmt: skip
    """Copy between `count` images and a band of their planes, for the part's share of the channels."""
    height, rows, row_stride, top, row_phases = layout[0], layout[1], layout[2], layout[3], layout[4]
    width, columns, column_stride, left, column_phases = layout[5], layout[6], layout[7], layout[8], layout[9]
    phases, first_row, last_row = row_phases * column_phases, start // columns, (start + length - 1) // columns + 1
    first_image, last_image = first_row // rows, min((last_row - 1) // rows + 1, count)
    for phase in range(phases):
        row, y, n_rows = _pixels(phase // column_phases, height, rows, row_stride, top)
        column, x, n_columns = _pixels(phase % column_phases, width, columns, column_stride, left)
        for channel in range(channels * part // parts, channels * (part + 1) // parts):
            plane = at(planes, (channel * phases + phase) * pitch)
            if to_planes:
                for i in range(0, pitch, LANES):
                    store(plane, i, splat(0, LANES))
            for image in range(first_image, last_image):
                corner, own = ((image * channels + channel) * height + y) * width + x, image * rows + row
                for i in range(max(first_row - own, 0), min(last_row - own, n_rows)):
                    entry = (own + i) * columns + column - start
                    low, high = max(-entry, 0), min(length - entry, n_columns)
                    pixels = at(images, corner + i * row_stride * width + low * column_stride)
                    if to_planes:
                        _copy(pixels, column_stride, at(plane, entry + low), 1, high - low)
                    else:
                        _copy(at(plane, entry + low), 1, pixels, column_stride, high - low)
    return 0


@Native
def planes_forward(
    part: int, parts: int, multiply: int, move: int, crow: Ints, col: Ints, values: Floats, bias: Floats, nnz: int,
    n_rows: int, n_columns: int, offsets: Longs, x: Floats, y: Floats, count: int, channels: int, layouts: Longs,
    halo: int, band: int, pitch: int, width: int, block: int, scratch: Floats, cursors: Ints,
) -> int:  # fmt: skip
    """Each part takes whole bands, which stay in its second-level cache from the images to the output."""
    n_planes, positions = channels * layouts[4] * layouts[9], count * layouts[1] * layouts[6]
    inputs = at(scratch, part * (n_planes + n_rows) * pitch)
    sums, own_cursors = at(inputs, n_planes * pitch), at(cursors, part * (n_rows + 16))
    all_tiles = (positions + width - 1) // width
    # With fewer tiles than parts, those that have the same tile share out its rows.
    sharing = max(parts // all_tiles, 1)
    teams, team, member = parts // sharing, part // sharing, part % sharing
    first, last = n_rows * member // sharing, n_rows * (member + 1) // sharing
    end = min(all_tiles * (team + 1) // teams * width, positions)
    for start in range(all_tiles * team // teams * width, end if first < last else 0, band):
        length = min(band, end - start)
        call(move, (0, 1, x, inputs, 1, count, channels, pitch, layouts, start, length + halo))
        for tile in range((length + width - 1) // width):
            matrix = (first, last, crow, col, values, bias, nnz, n_columns, block, offsets)
            operands = (at(inputs, tile * width), at(sums, first * pitch + tile * width), pitch, own_cursors)
            if call(multiply, (*matrix, *operands)):
                return 1
        call(move, (member, sharing, y, sums, 0, count, n_rows, pitch, at(layouts, 10), start, length))
    return 0


@Native
def planes_backward(
    part: int, parts: int, multiply: int, starts: Ints, offsets: Ints, weights: Floats, dots: Floats, nnz: int,
    n_rows: int, n_lines: int, grad: Floats, x: Floats, dx: Floats, pitch: int, tiles: int, width: int, block: int,
) -> int:  # fmt: skip
    for tile in range(tiles):
        first, last = share(part, parts, tiles, tile, n_lines)
        if first < last:
            own, corner = at(dots, (tile if tiles <= parts else part) * (nnz + n_rows)), first * pitch + tile * width
            matrix = (first, last, n_lines, n_rows, block, starts, offsets, weights)
            operands = (at(grad, tile * width), at(x, corner), at(dx, corner), pitch, own, at(own, nnz))
            call(multiply, (*matrix, *operands))
    return 0
