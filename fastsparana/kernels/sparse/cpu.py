"""The CPU backend: chooses tile and block sizes, and launches the Numba kernels.

Tensors are contiguous float32 and int32, and none is empty.
"""

import ctypes
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import cpu_bitmaps as bitmaps
from . import cpu_blocks as blocks
from . import cpu_integers as integers
from . import cpu_patches as patches
from . import cpu_planes as planes
from . import cpu_products as products
from . import cpu_tiles as tiles
from .planes import Geometry, geometry_of, output_size
from fastsparana.kernels.transposing import transpose
from fastsparana.kernels.threads import run, scratch, threads_for
from fastsparana.kernels.vectors import LANES

# A line of sums takes up to 8 registers.
WIDTHS = tuple(width for width in (16, 32, 64, 128) if width <= 8 * LANES)
# Sizes in floats: what a block may take of the first and second cache levels, and tiles of scratch memory.
_LEVEL_1 = 10 * 1024 if LANES == 16 else 6 * 1024
_LEVEL_2 = 96 * 1024 if LANES == 16 else 64 * 1024
_WIDEST_IN_CACHE = 2**18  # past this the widest tile spills out of the second level, and half its width is faster
_INTEGER_TILE = 3 * 2**17  # entries of 16 bits
_LARGEST_TILE = 2**22
_ALL_TILES = 2**25
_PANEL = 32 * 1024  # the sums that are finished before the next ones start
_PLANES = 2**17  # the planes that one thread works on at a time
_SHORTEST_RUN = 8  # weights of one line in one block: fewer do not repay loading and storing the line's sums
_FEW_SAMPLES = 2
_FEW_FOR_BITMAPS = 8
_DECODED = 2048  # weights
_PATCHES = ((2, 7), (4, 4) if LANES == 16 else (3, 4))  # outputs: as many as there are registers for
_INPUTS_PER_OUTPUT = 6  # of a patch: with more, moving them costs what aligned loads save
_PATCH_WASTE = 1.5  # outputs computed for each that is wanted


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
    _tiled_forward(_plan(samples, n_columns, n_rows, nnz, True), 0, operands, 0, 0)
    return y


def _tiled_forward(plan: _LinearPlan, decode: int, operands: tuple[int, ...], scales: int, room: int) -> None:
    (width, _, panel), (nnz, n_rows, n_columns, _, _, samples) = plan, operands[4:]
    own = (n_columns + panel) * width
    parts = _affordable(threads_for(max(samples, 32) * (nnz + 4 * n_rows)), own + 2 * room)
    _memory, buffers = scratch(parts * own, parts * (panel + 16), parts * room, parts * room)
    multiply = (blocks.block_products(width).address, products.row_products(width, False).address)
    kernels = (*multiply, transpose.address, decode)
    _check(run(tiles.linear_forward, parts, *kernels, *operands, *plan, *buffers[:2], scales, room, *buffers[2:]))


@functools.lru_cache(maxsize=1024)
def _bitmap_plan(samples: int, n_columns: int, n_rows: int, nnz: int) -> _LinearPlan:
    """A panel is decoded whole, so it is short enough for its weights to stay in the cache."""
    width, block, panel = _plan(samples, n_columns, n_rows, nnz, True)
    most = _DECODED if block == n_columns else 8 * _DECODED
    return _LinearPlan(width, block, min(panel, 16 * _ceil_div(most * n_rows, 16 * max(nnz, 1))))


@functools.lru_cache(maxsize=1024)
def _integer_width(samples: int, n_columns: int) -> int:
    """Each tile decodes the bitmap again, which costs as much as 48 more samples."""
    widths = [width for width in (32, 64, 128, 256) if width * n_columns <= _INTEGER_TILE] or [32]
    return min(widths, key=lambda width: _ceil_div(samples, width) * (width + 48))


def _integer_forward(operands: tuple[int, ...], scales: int) -> bool:
    """Whether the product could be done in integers."""
    nnz, n_rows, n_columns, _, _, samples = operands[4:]
    if not (integers.AVAILABLE and 16 <= n_columns <= _LARGEST_TILE):
        return False
    width, room = _integer_width(samples, n_columns), integers.room_for(n_columns)
    own = (n_columns // 2 + integers.PANEL + 2) * width
    parts = _affordable(threads_for(max(samples, 32) * (nnz + 4 * n_rows)), own)
    _memory, buffers = scratch(parts * own, parts * room, parts * room * blocks.BLOCK)
    return run(integers.integer_forward(width), parts, transpose.address, *operands, scales, room, *buffers)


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
    y, samples = x.new_empty((*leading, n_rows)), x.numel() // n_columns
    if samples > _FEW_FOR_BITMAPS:
        matrix = (crow.data_ptr(), bitmap.data_ptr(), values.data_ptr(), _address(bias), nnz, n_rows, n_columns)
        operands = (*matrix, x.data_ptr(), y.data_ptr(), samples)
        if scales is None or not _integer_forward(operands, scales.data_ptr()):
            plan = _bitmap_plan(samples, n_columns, n_rows, nnz)
            room = min(plan.panel * n_columns, nnz) + 64
            _tiled_forward(plan, bitmaps.decode_rows.address, operands, _address(scales), room)
        return y
    parts, most = threads_for(32 * n_rows * pitch), 1 << (samples - 1).bit_length()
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
    width, block, panel = plan = _plan(samples, n_rows, n_columns, nnz, False)
    parts = _affordable(parts, n_rows * width)
    copies, own = min(parts, _ceil_div(samples, width)), (parts * (n_rows + 2 * panel) * width,)
    regrouped = _Regrouped((values, crow, col), n_columns, n_columns, block, width, parts, copies, own)
    kernels = (products.column_products(width, *needs[:2]).address, transpose.address)
    operands = (grad.data_ptr(), x.data_ptr() if needs[1] else 0, _address(dx), samples, *plan)
    run(tiles.linear_backward, parts, *kernels, *regrouped.arguments, *operands, *regrouped.buffers)
    regrouped.collect(dv, db)
    return [dx, dv, db]


class _PlanesPlan(NamedTuple):
    band: int  # positions that are in planes at one time
    pitch: int
    width: int
    layouts: Tensor  # of the inputs and of the outputs
    offsets: Tensor  # where each column's line starts
    lines: Tensor
    shifts: Tensor


@functools.lru_cache(maxsize=256)
def _planes_plan(geometry: Geometry, count: int, channels: int, n_rows: int, parts: int, forward: bool) -> _PlanesPlan:
    """The forward pass has a band for each part, and the backward pass one of whole images for them all."""
    area, fitting = geometry.inputs.area, _PLANES // (channels * geometry.inputs.phases + n_rows)
    if forward:
        width = _tile_width(_ceil_div(count * area, parts), 1)
        band = width * _ceil_div(min(max(fitting, 2 * geometry.halo, 1), count * area), width)
    else:
        band = area * _ceil_div(count, _ceil_div(count * area, parts * max(fitting, 4 * WIDTHS[-1])))
        width = _tile_width(band, 1)
    pitch, (lines, shifts) = geometry.pitch(band, width), geometry.column_tables(channels)
    layouts = torch.tensor([geometry.inputs, geometry.outputs], device="cpu")
    return _PlanesPlan(band, pitch, width, layouts, lines * pitch + shifts, lines.int(), shifts.int())


def conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    (count, channels, *size), n_rows, nnz = x.shape, crow.numel() - 1, values.numel()
    geometry = geometry_of(tuple(size), window)
    taps, phases = len(geometry.tap_shifts), geometry.inputs.phases
    parts = threads_for(count * geometry.inputs.area * (nnz + 4 * n_rows))
    band, pitch, width, layouts, offsets, _, _ = _planes_plan(geometry, count, channels, n_rows, parts, True)
    block, own = taps * _block_size(channels, phases * _footprint(geometry, width), nnz / n_rows), channels * phases
    parts = _affordable(parts, (own + n_rows) * pitch)
    _memory, buffers = scratch(parts * (own + n_rows) * pitch, parts * (n_rows + 16))
    y = x.new_empty(count, n_rows, *output_size(size, window))
    kernels = (products.row_products(width, True).address, planes.move_band.address)
    matrix = (*map(_address, (crow, col, values, bias)), nnz, n_rows, channels * taps, offsets.data_ptr())
    images = (x.data_ptr(), y.data_ptr(), count, channels, layouts.data_ptr(), geometry.halo)
    _check(run(planes.planes_forward, parts, *kernels, *matrix, *images, band, pitch, width, block, *buffers))
    return y


class _PatchesPlan(NamedTuple):
    inputs: patches.Patch
    grid: tuple[int, int]  # the patches of an image
    spots: tuple[int, ...]
    layouts: Tensor
    offsets: Tensor  # where each column's line starts


@functools.lru_cache(maxsize=256)
def _patches_plan(shape: tuple[int, ...], n_rows: int, window: tuple[int, ...]) -> _PatchesPlan | None:
    """None where planes are faster."""
    (count, channels, *size), (stride, padding, dilation) = shape, (window[i : i + 2] for i in (2, 4, 6))
    produced = output_size(size, window)

    def grid(patch: tuple[int, int]) -> tuple[int, int]:
        return _ceil_div(produced[0], patch[0]), _ceil_div(produced[1], patch[1])

    def computed(patch: tuple[int, int]) -> int:
        return _ceil_div(count * math.prod(grid(patch)), LANES) * LANES * math.prod(patch)

    patch = min(_PATCHES, key=computed)
    reach = [(patch[i] - 1) * stride[i] + (window[i] - 1) * dilation[i] + 1 for i in (0, 1)]
    inputs = patches.Patch(reach[0], reach[1], patch[0] * stride[0], patch[1] * stride[1], *padding)
    if (
        min(channels, n_rows) < LANES
        or inputs.area > _INPUTS_PER_OUTPUT * math.prod(patch)
        or computed(patch) > _PATCH_WASTE * count * math.prod(produced)
    ):
        return None

    def spread(counts: tuple[int, ...], steps: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(i * steps[0] * inputs.width + j * steps[1] for i in range(counts[0]) for j in range(counts[1]))

    layouts = torch.tensor([*size, channels, *inputs, *produced, n_rows, *patches.Patch(*patch, *patch)], device="cpu")
    taps = torch.tensor(spread(window[:2], dilation), device="cpu")
    offsets = LANES * (torch.arange(channels, device="cpu")[:, None] * inputs.area + taps)
    return _PatchesPlan(inputs, grid(patch), spread(patch, stride), layouts, offsets)


def channels_last_conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor | None:
    """`conv2d` from channels-last images to channels-last ones, or None for shapes that patches do not suit."""
    (count, channels, *size), n_rows, nnz = x.shape, crow.numel() - 1, values.numel()
    if (plan := _patches_plan(x.shape, n_rows, window)) is None:
        return None
    y = x.new_empty(count, *output_size(size, window), n_rows)
    pitch, outputs = LANES * plan.inputs.area, LANES * len(plan.spots)
    block = 16 * min(_ceil_div(_SHORTEST_RUN * n_rows * channels, 16 * max(nnz, 1)), _ceil_div(channels, 16))
    room = (LANES + block) * pitch + n_rows * outputs + 16 * _ceil_div(channels + n_rows, 16)
    parts = _affordable(threads_for(y.numel() // n_rows * (nnz + 4 * n_rows)), room)
    _memory, buffers = scratch(parts * room, parts * (n_rows + 16), 2 * parts * (pitch + outputs))
    matrix = (*map(_address, (crow, col, values, bias)), nnz, plan.offsets.data_ptr(), window[0] * window[1])
    images = (x.data_ptr(), y.data_ptr(), count, *plan.grid, plan.layouts.data_ptr())
    _check(run(patches.patches_forward(plan.spots), parts, *matrix, *images, block, room, *buffers))
    return y.movedim(3, 1)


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
    band, pitch, width, layouts, _, lines, shifts = _planes_plan(geometry, count, channels, n_rows, parts, False)
    block = min(_block_size(n_rows, _footprint(geometry, width), nnz / n_lines), max(2**31 // pitch, 1))
    copies = min(parts, _ceil_div(band, width))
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
    for start in range(0, count * area, band):
        length = min(band, count * area - start)
        for_x, for_y = ((pitch, each.data_ptr(), start, length) for each in layouts)
        run(planes.move_band, parts, grad.data_ptr(), grads, True, count, n_rows, *for_y)
        if dv is not None:
            run(planes.move_band, parts, x.data_ptr(), inputs, True, count, channels, *for_x)
        run(planes.planes_backward, parts, *operands, _ceil_div(length, width), width, block)
        if dx is not None:
            run(planes.move_band, parts, dx.data_ptr(), sums, False, count, channels, *for_x)
    regrouped.collect(dv, db)
    return [dx, dv, db]
