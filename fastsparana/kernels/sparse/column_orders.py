"""Sort a pattern by column once, and remember the order for as long as the pattern lasts."""

# The order only makes the backward pass quick: its kernels check each weight against the pattern of the moment. So an
# edit that torch's version counter misses, such as one through `.data`, costs time and never a wrong gradient.

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from fastsparana.core import torch_internals

# For each block of memory, and each pattern in it: the pattern's version, the order, and where each line starts.
_orders: WeakKeyDictionary[UntypedStorage, dict[tuple[int, ...], tuple[int, Tensor, Tensor]]] = WeakKeyDictionary()
_ORIGIN = "_made_from"


def made_from(col: Tensor, origin: Tensor) -> Tensor:
    """Mark `col` as built afresh in each call from the lasting `origin`, so that its order is remembered with that."""
    setattr(col, _ORIGIN, getattr(origin, _ORIGIN, origin))
    return col


def _sort(lines: Tensor, n_lines: int) -> tuple[Tensor, Tensor]:
    is_small = len(lines) < 2**31
    in_order, order = lines.sort(stable=True)
    every_line = torch.arange(n_lines + 1, dtype=lines.dtype, device=lines.device)
    return order.int() if is_small else order, torch.searchsorted(in_order, every_line, out_int32=is_small)


def column_order(col: Tensor, lines: Tensor, n_lines: int) -> tuple[Tensor, Tensor]:
    """The stable order of `lines`, which follow from the columns `col`, and where each of `n_lines` starts in it."""
    origin = getattr(col, _ORIGIN, col)
    if origin.is_inference():
        return _sort(lines, n_lines)
    known = _orders.setdefault(origin.untyped_storage(), {})
    key, version = (int(origin.storage_offset()), col.shape[0], n_lines), torch_internals.tensor_version(origin)
    if (found := known.get(key)) and found[0] == version:
        return found[1:]
    order, starts = _sort(lines, n_lines)
    # While a CUDA graph is captured, nothing is computed. A graph that was captured before keeps the old addresses.
    if not (col.is_cuda and torch.cuda.is_current_stream_capturing()):
        known[key] = (version, found[1].copy_(order), found[2].copy_(starts)) if found else (version, order, starts)
    return order, starts
