"""The CUDA backend: lays activations out and launches the Triton kernels, with no host synchronisation."""

# Tensors are contiguous and none is empty. Any may have half precision, and sums are float32.

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .triton_support import launch

from . import cuda_kernels as kernels
from .column_orders import column_order
from .planes import PlaneLayout, geometry_of, output_size

_TILE = 64
_BLOCK = 1024
_SPARE_WEIGHTS = 64  # a line is cut if it has this many more than twice the mean
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
_LARGEST_GRID = 65535
_PROGRAMS_WITH_DOTS = 2048  # each more column of the grid takes one more float for each weight


class _Matrix(NamedTuple):
    starts: Tensor
    indices: Tensor
    weights: Tensor


class _Source(NamedTuple):
    """Index `i`, if below `limit`, names the line that starts at `data[i * scale]`."""

    data: Tensor
    limit: int
    scale: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile_width(samples: int) -> int:
    return _TILE if samples > _TILE // 2 else _TILE // 4


def _index_type(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 - 1 else torch.int64


def _must_repeat() -> bool:
    """Whether torch, or fastai's `set_seed(reproducible=True)`, asks for the same bits from each run."""
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _multiply(
    matrix: _Matrix,
    source: _Source,
    samples: int,
    strides: tuple[int, int],  # between lines and between samples, in `out` and `x`
    out: Tensor | None,
    bias: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor | None:
    """Fill `out`. Given `x`, return the weights' dot products with it, as rows that are still to be summed."""
    n_lines, nnz, width = matrix.starts.shape[0] - 1, matrix.weights.shape[0], _tile_width(samples)
    columns = min(_ceil_div(samples, width), _LARGEST_GRID)
    # More lines in a program share more of the cache, as long as there are programs enough to fill the GPU.
    lines = 64 if n_lines * columns >= 64 * _ENOUGH_PROGRAMS else 16
    blocks, dots = _ceil_div(n_lines, lines), None
    if x is not None:
        columns = min(columns, _ceil_div(_PROGRAMS_WITH_DOTS, blocks))
        dots = x.new_empty((columns, nnz), dtype=torch.float32)
    cap = nnz if _must_repeat() else 2 * (nnz // n_lines) + _SPARE_WEIGHTS
    arguments = (*matrix, n_lines, nnz, cap, *source, samples, *strides, out, bias, x, dots, lines, width // 2, 4)
    warps = lines * width // 256
    launch(kernels.multiply, (blocks, columns), *arguments, False, 0, warps=warps)
    if pieces := (nnz - 1) // cap:
        grid = (_ceil_div(pieces, lines), columns)
        launch(kernels.multiply, grid, *arguments, True, n_lines.bit_length(), warps=warps)
    return dots


def _locate(
    col: Tensor, channels: int, window: tuple[int, ...], layout: PlaneLayout, largest: int
) -> tuple[Tensor, Tensor]:
    """The plane that each weight of a convolution reads, and at what shift, in a type that can hold `largest`."""
    nnz, (down, across) = col.shape[0], layout
    planes, shifts = (col.new_empty(nnz, dtype=_index_type(largest)) for _ in range(2))
    axes = (window[0], window[2], window[6], down.phases, window[1], window[3], window[7], across.phases, across.extent)
    sizes = (nnz, channels * window[0] * window[1])
    launch(kernels.locate, (_ceil_div(nnz, _BLOCK),), col, planes, shifts, *sizes, *axes, _BLOCK)
    return planes, shifts


def _gradients(
    matrix: _Matrix,
    lines: Tensor,  # for each weight, the line of `x` that it reads
    shifts: Tensor | None,
    margin: int,
    source: _Source,  # the output's gradient
    x: Tensor,
    samples: int,
    strides: tuple[int, int],
    needs: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None]:
    """Regroup the weights by the line of `x` that they read, and get both gradients from one pass."""
    if not (needs[0] or needs[1]):
        return None, None
    crow, col, values = matrix
    nnz, n_rows, n_lines = col.shape[0], crow.shape[0] - 1, x.shape[1 if strides[0] == 1 else 0]
    order, starts = column_order(col, lines, n_lines)
    indices, strays = col.new_empty(nnz, dtype=_index_type(source.limit)), torch.empty_like(lines)
    weights, grid = values.new_empty(nnz, dtype=torch.float32), (_ceil_div(nnz, _BLOCK),)
    pattern = (order, starts, crow, lines, values, nnz, n_rows, n_lines, shifts, strides[0], margin)
    launch(kernels.regroup, grid, *pattern, indices, weights, strays, n_rows.bit_length(), _BLOCK)
    dx = torch.empty_like(x, dtype=torch.float32) if needs[0] else None
    dots = _multiply(_Matrix(starts, indices, weights), source, samples, strides, dx, None, x if needs[1] else None)
    dv, parts = (None, 0) if dots is None else (torch.empty_like(values), dots.shape[0])
    operands = (source.data, source.scale, samples, *strides, x, dx)
    launch(kernels.ungroup, grid, order, strays, indices, values, nnz, dots, parts, dv, *operands, _BLOCK)
    return dx, dv


def _lines(x: Tensor) -> _Source:
    """`x` transposed, and filled up with zeros to whole tiles."""
    padding = -len(x) % _tile_width(len(x))
    return _Source((F.pad(x.T, (0, padding)) if padding else x.T).contiguous(), x.shape[1], len(x) + padding)


def linear(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None) -> Tensor:
    samples, n_rows = x.shape[0], crow.shape[0] - 1
    y = x.new_empty((samples, n_rows), dtype=torch.float32)
    _multiply(_Matrix(crow, col, values), _lines(x), samples, (1, n_rows), y, bias)
    return y


def linear_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    samples, n_columns = x.shape
    dx, dv = _gradients(_Matrix(crow, col, values), col, None, 0, _lines(grad), x, samples, (1, n_columns), needs)
    return [dx, dv, grad.sum(0, dtype=torch.float32) if needs[2] else None]


def _planes(images: Tensor, layout: PlaneLayout, pitch: int, margin: int = 0) -> Tensor:
    """The planes of `images` end to end, after `margin` zeros."""
    planes = images.new_zeros(margin + images.shape[1] * layout.phases * pitch)
    layout.fill(planes[margin:].view(-1, pitch), images)
    return planes


def conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    (count, channels, *size), n_rows = x.shape, len(crow) - 1
    geometry = geometry_of(tuple(size), window)
    pitch = geometry.pitch(count * geometry.inputs.area, _TILE)
    planes, out = _planes(x, geometry.inputs, pitch), x.new_empty((n_rows, pitch), dtype=torch.float32)
    if window[:2] == (1, 1):
        indices, source = col, _Source(planes, channels, pitch)
    else:
        lines, shifts = _locate(col, channels, window, geometry.inputs, len(planes))
        indices, source = shifts.add_(lines, alpha=pitch), _Source(planes, len(planes), 1)
    _multiply(_Matrix(crow, indices, values), source, count * geometry.inputs.area, (pitch, 1), out, bias)
    return geometry.outputs.images(out, count).reshape(count, n_rows, *output_size(size, window))


def conv2d_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    count, channels, *size = x.shape
    geometry = geometry_of(tuple(size), window)
    samples = count * geometry.inputs.area
    pitch = geometry.pitch(samples, _TILE)
    grads = _planes(grad, geometry.outputs, pitch, geometry.halo)
    planes = _planes(x, geometry.inputs, pitch).view(-1, pitch)
    if geometry.halo or geometry.inputs.phases > 1:
        # Shifts reach back before the first plane of the gradient, into a margin of zeros.
        reads: tuple[Tensor, Tensor | None] = _locate(col, channels, window, geometry.inputs, planes.numel())
        source = _Source(grads, len(grads), 1)
    else:
        reads, source = (col, None), _Source(grads, len(crow) - 1, pitch)
    dx, dv = _gradients(_Matrix(crow, col, values), *reads, geometry.halo, source, planes, samples, (pitch, 1), needs)
    return [
        None if dx is None else geometry.inputs.images(dx, count).reshape(x.shape),
        dv,
        grad.sum((0, 2, 3), dtype=torch.float32) if needs[2] else None,
    ]
