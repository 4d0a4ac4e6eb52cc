"""The backend for any device and type: plain torch, a slice of the weights at a time so that memory stays sparse."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .planes import output_size

# Entries of the largest temporary: few enough for a CPU's cache, and elsewhere many enough to repay a launch.
_SLICE, _DEVICE_SLICE = 2**20, 2**25


def unpacked(bitmap: Tensor) -> Tensor:
    """The bits along the last axis of `bitmap`, lowest first, as int32."""
    powers = 1 << torch.arange(8, dtype=torch.int32, device=bitmap.device)  # made there, since an upload would wait
    return (bitmap.int()[..., None] // powers % 2).flatten(-2)


def _slices(crow: Tensor, col: Tensor, samples: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Consecutive ranges of weights, with their rows and columns."""
    step = max((_SLICE if col.is_cpu else _DEVICE_SLICE) // max(samples, 1), 1)
    for first in range(0, len(col), step):
        entries = torch.arange(first, min(first + step, len(col)), device=col.device, dtype=crow.dtype)
        weights = slice(first, first + step)
        yield weights, torch.searchsorted(crow[1:], entries, right=True), col[weights].long()


def linear(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None) -> Tensor:
    lines, sums = x.T.contiguous(), x.new_zeros(len(crow) - 1, len(x))
    for weights, rows, columns in _slices(crow, col, len(x)):
        sums.index_add_(0, rows, lines.index_select(0, columns).mul_(values[weights, None]))
    return (sums if bias is None else sums.add_(bias[:, None])).T.contiguous()


def linear_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    grads, lines = grad.T.contiguous(), x.T.contiguous()
    dx = x.new_zeros(lines.shape) if needs[0] else None
    dv = torch.empty_like(values) if needs[1] else None
    for weights, rows, columns in _slices(crow, col, len(x)):
        picked = grads.index_select(0, rows)
        if dv is not None:
            dv[weights] = lines.index_select(0, columns).mul_(picked).sum(1)
        if dx is not None:
            dx.index_add_(0, columns, picked.mul_(values[weights, None]))
    return [None if dx is None else dx.T.contiguous(), dv, grad.sum(0) if needs[2] else None]


def _options(window: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Kernel size, dilation, padding and stride, as `unfold` takes them."""
    return window[:2], window[6:], window[4:6], window[2:4]


def _patches(x: Tensor, window: tuple[int, ...]) -> Tensor:
    if not x.numel():
        return x.new_zeros(len(x) * math.prod(output_size(x.shape[2:], window)), x.shape[1] * window[0] * window[1])
    return F.unfold(x, *_options(window)).mT.flatten(0, 1)


def conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    y = linear(_patches(x, window), values, crow, col, bias)
    return y.view(len(x), *output_size(x.shape[2:], window), len(crow) - 1).movedim(3, 1).contiguous()


def conv2d_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    dx, dv, db = linear_backward(grad.movedim(1, 3).flatten(0, 2), _patches(x, window), values, crow, col, needs)
    if dx is not None and x.numel():
        dx = F.fold(dx.unflatten(0, (len(x), -1)).mT, x.shape[2:], *_options(window))
    elif dx is not None:
        dx = torch.empty_like(x)
    return [dx, dv, db]
