"""The backend that builds the dense weight for the length of one call, and leaves the product to dense arithmetic."""

# A GPU's matrix units outrun any gather unless very few weights are left. Results have the type of the activations.

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsparana.kernels.triton_support import launch, triton_works

_BLOCK = 512


@functools.cache
def _kernels() -> Any:
    return importlib.import_module(f"{__package__}.expanded_kernels")


def _entries(crow: Tensor, col: Tensor) -> tuple[Tensor, Tensor]:
    counted = torch.arange(len(col), dtype=crow.dtype, device=col.device)
    return torch.searchsorted(crow[1:], counted, right=True), col.long()


def _expand(values: Tensor, crow: Tensor, col: Tensor, n_columns: int, dtype: torch.dtype) -> Tensor:
    dense = values.new_empty((crow.shape[0] - 1, n_columns), dtype=dtype)
    if not triton_works(dense.device) or dtype is torch.float64:
        return dense.zero_().index_put_(_entries(crow, col), values.to(dtype))
    launch(_kernels().expand, dense.shape[:1], dense, n_columns, crow, col, values, col.shape[0], _BLOCK)
    return dense


def _pick(dense: Tensor, values: Tensor, crow: Tensor, col: Tensor) -> Tensor:
    if not triton_works(dense.device) or dense.dtype is torch.float64:
        return dense[_entries(crow, col)]
    picked = torch.empty_like(values)
    launch(_kernels().pick, dense.shape[:1], dense, dense.shape[1], crow, col, picked, col.shape[0], _BLOCK)
    return picked


def _like(bias: Tensor | None, x: Tensor) -> Tensor | None:
    return bias if bias is None or bias.dtype is x.dtype else bias.to(x.dtype)


def linear(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, _expand(values, crow, col, x.shape[1], x.dtype), _like(bias, x))


def linear_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    return [
        grad.mm(_expand(values, crow, col, x.shape[1], x.dtype)) if needs[0] else None,
        _pick(grad.T.mm(x), values, crow, col) if needs[1] else None,
        grad.sum(0, dtype=values.dtype) if needs[2] else None,
    ]


def _filters(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...]) -> Tensor:
    shape = (x.shape[1], *window[:2])
    return _expand(values, crow, col, shape[0] * shape[1] * shape[2], x.dtype).view(-1, *shape)


def conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    return F.conv2d(x, _filters(x, values, crow, col, window), _like(bias, x), window[2:4], window[4:6], window[6:])


def conv2d_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    filters, options = _filters(x, values, crow, col, window), (window[2:4], window[4:6], window[6:], False, (0, 0), 1)
    dx, dw, db = torch.ops.aten.convolution_backward(grad, x, filters, filters.shape[:1], *options, needs)
    dv = _pick(dw.flatten(1).contiguous(), values, crow, col) if needs[1] else None
    return [dx if needs[0] else None, dv, db if needs[2] else None]
