"""The CUDA backend: lays activations out and launches the Triton kernels, with no host synchronisation."""

# Tensors are contiguous and none is empty. Weights are float32, activations may have half precision, and results are
# float32.

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cuda_kernels as kernels
from .planes import Geometry, PlaneLayout, geometry_of, output_size

_TILE = 64
_BLOCK = 1024
_SPARE_WEIGHTS = 64  # a line is cut if it has this many more than twice the mean
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
_LARGEST_GRID = 65535
_POINTWISE = (1, 1, 1, 1, 0, 0, 1, 1)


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


def _narrowest(largest: int, *dtypes: torch.dtype) -> torch.dtype:
    return next((dtype for dtype in dtypes if largest < torch.iinfo(dtype).max), torch.int64)


def _multiply(
    matrix: _Matrix,
    source: _Source,
    samples: int,
    strides: tuple[int, int],  # between lines and between samples, in `out` and `x`
    out: Tensor | None,
    bias: Tensor | None = None,
    x: Tensor | None = None,
    dots: Tensor | None = None,
) -> None:
    n_lines, nnz, width = len(matrix.starts) - 1, len(matrix.weights), _tile_width(samples)
    tiles = _ceil_div(samples, width)
    columns, cap = min(tiles, _LARGEST_GRID), 2 * (nnz // n_lines) + _SPARE_WEIGHTS
    if torch.are_deterministic_algorithms_enabled():
        # Every sum then belongs to one program.
        columns, cap = columns if dots is None else 1, nnz
    # More lines in a program share more of the cache, as long as there are programs enough to fill the GPU.
    lines = 64 if n_lines * columns >= 64 * _ENOUGH_PROGRAMS else 16
    arguments = (*matrix, n_lines, nnz, cap, *source, samples, *strides, out, bias, x, dots)
    options = {"LINES": lines, "HALF": width // 2, "LOOP": columns < tiles, "num_warps": lines * width // 256}
    kernels.multiply[_ceil_div(n_lines, lines), columns](*arguments, TAIL=False, STEPS=0, **options)
    if pieces := (nnz - 1) // cap:
        kernels.multiply[_ceil_div(pieces, lines), columns](
            *arguments, TAIL=True, STEPS=n_lines.bit_length(), **options
        )


def _locate(
    col: Tensor, lines: Tensor, shifts: Tensor | None, channels: int, window: tuple[int, ...], layout: PlaneLayout
) -> None:
    down, across = layout
    axes = (window[0], window[2], window[6], down.phases, window[1], window[3], window[7], across.phases, across.extent)
    sizes = (len(col), channels * window[0] * window[1])
    kernels.locate[(_ceil_div(len(col), _BLOCK),)](col, lines, shifts, *sizes, *axes, BLOCK=_BLOCK)


def _gradients(
    matrix: _Matrix,
    source: _Source,  # the output's gradient
    x: Tensor,
    samples: int,
    strides: tuple[int, int],
    needs: tuple[bool, ...],
    channels: int,
    window: tuple[int, ...],
    geometry: Geometry,
) -> tuple[Tensor | None, Tensor | None]:
    """Sort the weights by the line of `x` that they read, and get both gradients from one pass."""
    if not (needs[0] or needs[1]):
        return None, None
    (crow, col, values), n_lines, shifted = matrix, channels * geometry.inputs.phases, source.scale == 1
    nnz, n_rows = len(values), len(crow) - 1
    # A radix sort takes a pass for each byte of its keys.
    lines = col.new_empty(nnz, dtype=_narrowest(n_lines, torch.int16, torch.int32))
    shifts = col.new_empty(nnz, dtype=torch.int64) if shifted else None
    _locate(col, lines, shifts, channels, window, geometry.inputs)
    lines, order = lines.sort(stable=True)
    every_line = torch.arange(n_lines + 1, dtype=lines.dtype, device=lines.device)
    starts = torch.searchsorted(lines, every_line, out_int32=nnz < 2**31)
    indices = col.new_empty(nnz, dtype=_narrowest(source.limit, torch.int32))
    weights, dots = torch.empty_like(values), torch.empty_like(values)
    sizes = (nnz, n_rows, strides[0], geometry.halo, n_rows.bit_length())
    kernels.regroup[(_ceil_div(nnz, _BLOCK),)](
        order, crow, values, shifts, indices, weights, dots, *sizes, BLOCK=_BLOCK
    )
    dx = torch.empty_like(x, dtype=torch.float32) if needs[0] else None
    _multiply(_Matrix(starts, indices, weights), source, samples, strides, dx, None, x, dots if needs[1] else None)
    return dx, weights.scatter_(0, order, dots) if needs[1] else None


def _lines(x: Tensor) -> _Source:
    """`x` transposed, and filled up with zeros to whole tiles."""
    padding = -len(x) % _tile_width(len(x))
    return _Source((F.pad(x.T, (0, padding)) if padding else x.T).contiguous(), x.shape[1], len(x) + padding)


def linear(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None) -> Tensor:
    y = values.new_empty(len(x), len(crow) - 1)
    with torch.cuda.device_of(x):
        _multiply(_Matrix(crow, col, values), _lines(x), len(x), (1, y.shape[1]), y, bias)
    return y


def linear_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    (samples, n_columns), as_convolution = x.shape, (_POINTWISE, geometry_of((1, 1), _POINTWISE))
    with torch.cuda.device_of(x):
        matrix = _Matrix(crow, col, values)
        dx, dv = _gradients(matrix, _lines(grad), x, samples, (1, n_columns), needs, n_columns, *as_convolution)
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
    pitch = geometry.pitch(count, _TILE)
    planes, out = _planes(x, geometry.inputs, pitch), values.new_empty(n_rows, pitch)
    with torch.cuda.device_of(x):
        if window[:2] == (1, 1):
            indices, source = col, _Source(planes, channels, pitch)
        else:
            lines, shifts = (col.new_empty(len(col), dtype=_narrowest(len(planes), torch.int32)) for _ in range(2))
            _locate(col, lines, shifts, channels, window, geometry.inputs)
            indices, source = shifts.add_(lines, alpha=pitch), _Source(planes, len(planes), 1)
        _multiply(_Matrix(crow, indices, values), source, count * geometry.inputs.area, (pitch, 1), out, bias)
    return geometry.outputs.images(out, count).reshape(count, n_rows, *output_size(size, window))


def conv2d_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    count, channels, *size = x.shape
    geometry = geometry_of(tuple(size), window)
    pitch, samples = geometry.pitch(count, _TILE), count * geometry.inputs.area
    # Shifts reach back before the first plane of the gradient, into a margin of zeros.
    grads = _planes(grad, geometry.outputs, pitch, geometry.halo)
    source = _Source(grads, len(grads), 1) if geometry.halo else _Source(grads, len(crow) - 1, pitch)
    planes = _planes(x, geometry.inputs, pitch).view(-1, pitch)
    with torch.cuda.device_of(x):
        matrix = _Matrix(crow, col, values)
        dx, dv = _gradients(matrix, source, planes, samples, (pitch, 1), needs, channels, window, geometry)
    return [
        None if dx is None else geometry.inputs.images(dx, count).reshape(x.shape),
        dv,
        grad.sum((0, 2, 3), dtype=torch.float32) if needs[2] else None,
    ]
