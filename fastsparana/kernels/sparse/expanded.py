"""The backend that builds the dense weight for the length of one call, and leaves the product to dense arithmetic."""

# It serves devices without Triton in a fixed few launches. Results have the type of the activations.

import torch
import torch.nn.functional as F
from torch import Tensor


def _entries(crow: Tensor, col: Tensor) -> tuple[Tensor, Tensor]:
    counted = torch.arange(len(col), dtype=crow.dtype, device=col.device)
    return torch.searchsorted(crow[1:], counted, right=True), col.long()


def _expand(values: Tensor, crow: Tensor, col: Tensor, n_columns: int, dtype: torch.dtype) -> Tensor:
    dense = values.new_zeros((crow.shape[0] - 1, n_columns), dtype=dtype)
    return dense.index_put_(_entries(crow, col), values.to(dtype))


def _like(bias: Tensor | None, x: Tensor) -> Tensor | None:
    return bias if bias is None or bias.dtype is x.dtype else bias.to(x.dtype)


def linear(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, _expand(values, crow, col, x.shape[1], x.dtype), _like(bias, x))


def linear_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    return [
        grad.mm(_expand(values, crow, col, x.shape[1], x.dtype)) if needs[0] else None,
        grad.T.mm(x)[_entries(crow, col)] if needs[1] else None,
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
    dv = dw.flatten(1)[_entries(crow, col)] if needs[1] else None
    return [dx if needs[0] else None, dv, db if needs[2] else None]
