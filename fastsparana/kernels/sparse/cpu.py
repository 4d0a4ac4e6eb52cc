"""The CPU backend: chooses tile and block sizes, and launches the Numba kernels.

Tensors are contiguous float32 and int32, and none is empty.
"""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import cpu_bitmaps as bitmaps
from . import cpu_products as products
from . import cpu_tiles as tiles
from .planes import Geometry, PlaneLayout, geometry_of, output_size
from .threads import run, scratch, threads_for
from fastsparana.kernels.vectors import LANES

# A line of sums takes up to 8 registers.
WIDTHS = tuple(width for width in (16, 32, 64, 128) if width <= 8 * LANES)
# Sizes in floats: what a block may take of the first and second cache levels, and tiles of scratch memory.
_LEVEL_1 = 10 * 1024 if LANES == 16 else 6 * 1024
_LEVEL_2 = 96 * 1024 if LANES == 16 else 64 * 1024
_WIDEST_IN_CACHE = 2**18  # past this the widest tile spills out of the second level, and half its width is faster
_LARGEST_TILE = 2**22
_ALL_TILES = 2**25
_PANEL = 32 * 1024  # the sums that are finished before the next ones start
_PLANES = 2**17  # the planes that one thread works on at a time
_SHORTEST_RUN = 8  # weights of one line in one block: fewer do not repay loading and storing the line's sums
_FEW_SAMPLES = 2
_FEW_FOR_BITMAPS = 8


class _LinearPlan(NamedTuple):
    width: int  # samples in a tile
    block: int  # source lines that are used together
    panel: int  # lines of sums that are computed together


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile_width(samples: int, n_sources: int) -> int:
    """Wide tiles spread the cost of reading the pattern over more samples, but the last one may be part empty."""
    widths = [width for width in WIDTHS if width * n_sources <= _LARGEST_TILE] or WIDTHS[:1]
    return min(widths, key=lambda width: _ceil_div(samples, width) * (width + 24))


def _block_size(n_sources: int, source_size: int, weights_per_line: float) -> int:
    """The smallest of the cache-sized blocks in which lines still have runs of weights worth the visit."""
    for capacity in (_LEVEL_1, 2 * _LEVEL_1, _LEVEL_2, 8 * _LEVEL_2):
        blocks = _ceil_div(n_sources * source_size, capacity)
        if weights_per_line >= _SHORTEST_RUN * blocks:
            return _ceil_div(n_sources, blocks)
    return n_sources


@functools.lru_cache(maxsize=1024)
def _plan(samples: int, n_sources: int, n_lines: int, nnz: int, forward: bool) -> _LinearPlan:
    width = _tile_width(samples, n_sources)
    # The forward loop of a narrow tile takes 8 weights a step, so it needs longer runs.
    step = 8 if forward and width <= products.NARROW else 1
    block = _block_size(n_sources, width, nnz / n_lines / step)
    in_use = n_sources if forward and block * width > 2 * _LEVEL_1 else block
    if width == 128 and in_use * width > _WIDEST_IN_CACHE:
        width, block = 64, _block_size(n_sources, 64, nnz / n_lines)
    panels = _ceil_div(n_lines * width, _PANEL)
    return _LinearPlan(width, block, 16 * _ceil_div(n_lines, 16 * panels))


def _affordable(parts: int, tile: int) -> int:
    """Each part has a tile of its own, and a huge layer on many threads must not run out of memory."""
    return min(parts, max(_ALL_TILES // tile, 1))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _check(valid: bool) -> None:
    if not valid:
        raise ValueError(
            "The sparse pattern is not valid: crow_indices or col_indices is out of range or out of order."
        )


def linear(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None) -> Tensor:
    """The product, for samples along any number of leading axes."""
    (*leading, n_columns), n_rows, nnz = x.shape, crow.numel() - 1, values.numel()
    y, samples = x.new_empty((*leading, n_rows)), x.numel() // n_columns
    matrix = (crow.data_ptr(), col.data_ptr(), values.data_ptr(), _address(bias), nnz, n_rows, n_columns)
    operands = (*matrix, x.data_ptr(), y.data_ptr(), samples)
    if samples <= _FEW_SAMPLES:
        _check(run(products.few_samples_forward, threads_for(16 * nnz * samples), *operands))
        return y
    width, block, panel = _plan(samples, n_columns, n_rows, nnz, True)
    parts = _affordable(threads_for(max(samples, 32) * (nnz + 4 * n_rows)), n_columns * width)
    _memory, buffers = scratch(parts * (n_columns + panel) * width, parts * (panel + 16))
    kernels = (products.row_products(width, False).address, tiles.transpose.address)
    _check(run(tiles.linear_forward, parts, *kernels, *operands, width, block, panel, *buffers))
    return y


def columns(crow: Tensor, bitmap: Tensor, nnz: int) -> Tensor:
    """The columns of the `nnz` set bits of `bitmap`."""
    col, (n_rows, pitch) = crow.new_empty(nnz), bitmap.shape
    operands = (crow.data_ptr(), bitmap.data_ptr(), pitch, n_rows, col.data_ptr(), nnz)
    _check(run(bitmaps.unpack, threads_for(32 * n_rows * pitch), *operands))
    return col


def rows(ids: Tensor, values: Tensor, crow: Tensor, bitmap: Tensor, n_columns: int) -> Tensor | None:
    """The dense rows `ids`, or None if one is out of range."""
    out, count = values.new_empty((*ids.shape, n_columns)), ids.numel()
    matrix = (crow.data_ptr(), bitmap.data_ptr(), *bitmap.shape, n_columns, values.data_ptr(), values.numel())
    valid = run(
        bitmaps.look_up_rows, threads_for(8 * count * n_columns), *matrix, ids.data_ptr(), count, out.data_ptr()
    )
    return out if valid else None


def bitmap_linear(
    x: Tensor, values: Tensor, crow: Tensor, bitmap: Tensor, bias: Tensor | None, scales: Tensor | None
) -> Tensor:
    """`linear` for a bitmap. With `scales`, the values are int8."""
    (*leading, n_columns), (n_rows, pitch), nnz = x.shape, bitmap.shape, values.numel()
    samples, parts = x.numel() // n_columns, threads_for(32 * n_rows * pitch)
    if samples > _FEW_FOR_BITMAPS:
        if scales is not None:
            int8, values = values, x.new_empty(nnz)
            operands = (crow.data_ptr(), int8.data_ptr(), scales.data_ptr(), n_rows, values.data_ptr(), nnz)
            _check(run(bitmaps.dequantize, parts, *operands))
        return linear(x, values, crow, columns(crow, bitmap, nnz), bias)
    y, most = x.new_empty((*leading, n_rows)), 1 << (samples - 1).bit_length()
    _memory, (inputs,) = scratch(parts * 8 * pitch * most)
    matrix = (crow.data_ptr(), bitmap.data_ptr(), pitch, values.data_ptr(), _address(scales), _address(bias), nnz)
    kernel = bitmaps.few_samples(most, int(scales is not None))
    _check(run(kernel, parts, *matrix, n_rows, n_columns, x.data_ptr(), y.data_ptr(), samples, inputs))
    return y


class _Regrouped:
    """The matrix sorted by input line in scratch memory, with `copies` of the sums for the gradients of its weights."""

    def __init__(
        self,
        matrix: tuple[Tensor, Tensor, Tensor],  # values, crow, col
        n_columns: int,
        n_lines: int,
        block: int,
        pitch: int,
        parts: int,
        copies: int,
        extra_buffers: tuple[int, ...],  # sizes of the caller's own scratch buffers
        tables: tuple[int, int] = (0, 0),  # addresses of each column's line and shift, in a convolution
    ) -> None:
        values, crow, col = matrix
        nnz, n_rows = values.numel(), crow.numel() - 1
        sizes = (_ceil_div(n_rows, block) * (n_lines + 2), 2 * nnz, copies * (nnz + n_rows))
        self._memory, (starts, entries, dots, *self.buffers) = scratch(*sizes, *extra_buffers)
        pattern, regrouped = (crow.data_ptr(), col.data_ptr()), (starts, entries, entries + 4, dots)
        shape = (nnz, n_rows, n_columns, block, *tables, n_lines, pitch)
        _check(run(products.regroup, parts, *pattern, values.data_ptr(), *shape, *regrouped, copies))
        self.arguments = (*regrouped, nnz, n_rows, n_lines)
        self._collection = (parts, *pattern, nnz, n_rows, block, tables[0], n_lines, starts, dots, copies)

    def collect(self, values_grad: Tensor | None, bias_grad: Tensor | None) -> None:
        run(products.collect, *self._collection, _address(values_grad), _address(bias_grad))


def _empty_gradients(x: Tensor, values: Tensor, n_rows: int, needs: tuple[bool, ...]) -> list[Tensor | None]:
    return [
        torch.empty_like(x) if needs[0] else None,
        torch.empty_like(values) if needs[1] else None,
        values.new_empty(n_rows) if needs[2] else None,
    ]


def linear_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    (samples, n_columns), n_rows, nnz = x.shape, crow.numel() - 1, values.numel()
    parts = threads_for(2 * max(samples, 32) * (nnz + 4 * n_columns))
    if samples * parts <= 2 * _FEW_SAMPLES:
        dx, dv = (torch.zeros_like(each) if needed else None for each, needed in zip((x, values), needs, strict=False))
        matrix = (crow.data_ptr(), col.data_ptr(), values.data_ptr(), nnz, n_rows, n_columns)
        _check(run(products.few_samples_backward, 1, *matrix, *map(_address, (grad, x, dx, dv)), samples))
        return [dx, dv, grad.sum(0) if needs[2] else None]
    dx, dv, db = _empty_gradients(x, values, n_rows, needs)
    width, block, panel = _plan(samples, n_rows, n_columns, nnz, False)
    parts = _affordable(parts, n_rows * width)
    copies, own = min(parts, _ceil_div(samples, width)), parts * (n_rows + 2 * panel) * width
    regrouped = _Regrouped((values, crow, col), n_columns, n_columns, block, width, parts, copies, (own,))
    kernels = (products.column_products(width, *needs[:2]).address, tiles.transpose.address)
    operands = (grad.data_ptr(), x.data_ptr() if needs[1] else 0, _address(dx), samples, width, block, panel)
    run(tiles.linear_backward, parts, *kernels, *regrouped.arguments, *operands, *regrouped.buffers)
    regrouped.collect(dv, db)
    return [dx, dv, db]


class _PlanesPlan(NamedTuple):
    chunk: int  # images that are in planes at one time
    width: int
    pitch: int
    offsets: Tensor  # where each column's line starts
    lines: Tensor
    shifts: Tensor


@functools.lru_cache(maxsize=256)
def _planes_plan(geometry: Geometry, count: int, channels: int, n_rows: int, parts: int) -> _PlanesPlan:
    area, n_planes = geometry.inputs.area, channels * geometry.inputs.phases + n_rows
    positions = parts * max(_PLANES // n_planes, 4 * WIDTHS[-1])
    chunk = _ceil_div(count, _ceil_div(count * area, positions))
    width = _tile_width(chunk * area, 1)
    pitch = geometry.pitch(chunk, width)
    lines, shifts = geometry.column_tables(channels)
    return _PlanesPlan(chunk, width, pitch, lines * pitch + shifts, lines.int(), shifts.int())


def _move(
    images: Tensor, chunk: range, planes: int, pitch: int, layout: PlaneLayout, parts: int, to_planes: bool
) -> None:
    first = images.data_ptr() + 4 * chunk.start * (images.numel() // len(images))
    shape = (len(chunk), images.shape[1], pitch, *layout.vertical, *layout.horizontal)
    run(tiles.move_planes, parts, first, planes, to_planes, *shape)


def _chunks(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    (count, channels, *size), n_rows, nnz = x.shape, crow.numel() - 1, values.numel()
    geometry = geometry_of(tuple(size), window)
    area, taps, n_lines = geometry.inputs.area, len(geometry.tap_shifts), channels * geometry.inputs.phases
    parts = threads_for(count * area * (nnz + 4 * n_rows))
    plan = _planes_plan(geometry, count, channels, n_rows, parts)
    block = taps * _block_size(channels, geometry.inputs.phases * _footprint(geometry, plan.width), nnz / n_rows)
    _memory, (inputs, outputs, cursors) = scratch(n_lines * plan.pitch, n_rows * plan.pitch, parts * (n_rows + 16))
    operands = (products.row_products(plan.width, True).address, *map(_address, (crow, col, values, bias)))
    operands += (nnz, n_rows, channels * taps, plan.offsets.data_ptr(), inputs, outputs, plan.pitch)
    y = x.new_empty(count, n_rows, *output_size(size, window))
    for chunk in _chunks(count, plan.chunk):
        _move(x, chunk, inputs, plan.pitch, geometry.inputs, parts, to_planes=True)
        n_tiles = _ceil_div(len(chunk) * area, plan.width)
        _check(run(tiles.planes_forward, parts, *operands, n_tiles, plan.width, block, cursors))
        _move(y, chunk, outputs, plan.pitch, geometry.outputs, parts, to_planes=False)
    return y


def _footprint(geometry: Geometry, width: int) -> int:
    """How many floats of one plane the taps read for one tile."""
    return min(width + geometry.halo, width * len(geometry.tap_shifts))


def conv2d_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    (count, channels, *size), n_rows, nnz = x.shape, crow.numel() - 1, values.numel()
    geometry = geometry_of(tuple(size), window)
    area, n_lines = geometry.inputs.area, channels * geometry.inputs.phases
    parts = threads_for(count * area * (nnz + 4 * n_rows))
    chunk_size, width, pitch, _, lines, shifts = _planes_plan(geometry, count, channels, n_rows, parts)
    block = min(_block_size(n_rows, _footprint(geometry, width), nnz / n_lines), max(2**31 // pitch, 1))
    copies = min(parts, _ceil_div(chunk_size * area, width))
    # Shifts reach back before the first plane of the gradient, into a margin of zeros.
    sizes = (geometry.halo, n_rows * pitch, n_lines * pitch, n_lines * pitch)
    tables = (lines.data_ptr(), shifts.data_ptr())
    regrouped = _Regrouped((values, crow, col), len(lines), n_lines, block, pitch, parts, copies, sizes, tables)
    margin, grads, inputs, sums = regrouped.buffers
    ctypes.memset(margin, 0, grads - margin)
    dx, dv, db = _empty_gradients(x, values, n_rows, needs)
    if dx is not None and window[2:4] != (1, 1):
        dx.zero_()  # a stride may step over pixels
    operands = (products.column_products(width, *needs[:2]).address, *regrouped.arguments, grads, inputs, sums, pitch)
    for chunk in _chunks(count, chunk_size):
        _move(grad, chunk, grads, pitch, geometry.outputs, parts, to_planes=True)
        if dv is not None:
            _move(x, chunk, inputs, pitch, geometry.inputs, parts, to_planes=True)
        run(tiles.planes_backward, parts, *operands, _ceil_div(len(chunk) * area, width), width, block)
        if dx is not None:
            _move(dx, chunk, sums, pitch, geometry.inputs, parts, to_planes=False)
    regrouped.collect(dv, db)
    return [dx, dv, db]
