"""Look rows up in each member's table, and add gradients to them."""

from __future__ import annotations

from torch import Tensor

from fastsparana.kernels.jit import Floats, Longs, Native
from fastsparana.kernels.threads import run, threads_for
from fastsparana.kernels.vectors import at

_WORK = 16  # for an entry, in multiply-adds of a product


@Native
def _move(
    part: int, parts: int, n: int, length: int, width: int, count: int, member_step: int, step: int, indices: Longs,
    tables: Floats, rows: Floats, rows_member: int, pitch: int, adds: int, padding: int,
) -> int:  # fmt: skip
    for member in range(n * part // parts, n * (part + 1) // parts):
        for i in range(count):
            index = indices[member * member_step + i * step]
            if not 0 <= index < length:
                return 1
            entry, row = at(tables, (member * length + index) * width), at(rows, member * rows_member + i * pitch)
            if not adds:
                for j in range(width):
                    row[j] = entry[j]
            elif index != padding:
                for j in range(width):
                    entry[j] += row[j]
    return 0


def move_rows(tables: Tensor, indices: Tensor, rows: Tensor, adds: bool = False, padding: int = -1) -> None:
    """Fill `rows` from `tables` at the `(n, count)` int64 `indices` or, with `adds`, add them there but at `padding`."""
    rows = rows if rows.stride(2) == 1 or not adds else rows.contiguous()
    operands = indices.shape[1], *indices.stride(), indices.data_ptr(), tables.data_ptr(), rows.data_ptr()
    if not run(_move, threads_for(rows.numel() * _WORK), *tables.shape, *operands, *rows.stride()[:2], adds, padding):
        raise IndexError(f"An index is out of range for an embedding of {tables.shape[1]} rows.")
