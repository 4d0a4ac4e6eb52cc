"""The forward product of rows that come in blocks with the same columns, as `prune(block=4)` leaves them."""

# One read of a line then serves all the rows of a block. The storage is ordinary CSR: each call finds out whether it
# holds blocks, which for any other pattern takes a look at its first rows.

from __future__ import annotations

import functools

from numba import float32, int64, uint64

from fastsparana.kernels.jit import Floats, Ints, Native, helper
from fastsparana.kernels.sparse.cpu_products import rows_are_valid
from fastsparana.kernels.vectors import LANES, at, given, load_line, multiply_add, prefetch_for_later, splat, store

BLOCK = 4  # rows


@helper
def _is_block(crow: Ints, col: Ints, n_columns: int) -> bool:
    """Whether the rows from `crow[0]` on have the same columns, all in range."""
    own, length = at(col, crow[0]), int64(crow[1] - crow[0])
    for row in range(1, BLOCK):
        if crow[row + 1] - crow[row] != length:
            return False
    differs = False
    for k in range((BLOCK - 1) * length):
        differs |= (own[k] != own[k + length]) | (uint64(own[k]) >= uint64(n_columns))
    return not differs


@functools.cache
def block_products(width: int) -> Native:
    """`row_products` for the blocks from row `first` on. It returns the first row that it has left undone."""
    lanes = min(width, 4 * LANES if LANES == 16 else 2 * LANES)  # as many sums as there are registers for

    def multiply_blocks(
        first: int, last: int, crow: Ints, col: Ints, values: Floats, bias: Floats, nnz: int, n_columns: int,
        source: Floats, out: Floats,
    ) -> int:  # fmt: skip
        row = first
        while row + BLOCK <= last and rows_are_valid(crow, row, row + BLOCK, nnz):
            if not _is_block(at(crow, row), col, n_columns):
                break
            start, length = int64(crow[row]), int64(crow[row + 1] - crow[row])
            for lane in range(0, width, lanes):
                a = splat(bias[row] if given(bias) else float32(0), lanes)
                b = splat(bias[row + 1] if given(bias) else float32(0), lanes)
                c = splat(bias[row + 2] if given(bias) else float32(0), lanes)
                d = splat(bias[row + 3] if given(bias) else float32(0), lanes)
                for k in range(start, start + length):
                    line = load_line(source, col[k] * width + lane, lanes)
                    a = multiply_add(splat(values[k], lanes), line, a)
                    b = multiply_add(splat(values[k + length], lanes), line, b)
                    c = multiply_add(splat(values[k + 2 * length], lanes), line, c)
                    d = multiply_add(splat(values[k + 3 * length], lanes), line, d)
                    ahead = start + BLOCK * (k - start + 2 * length)
                    prefetch_for_later(values, ahead)
                    prefetch_for_later(col, ahead)
                own = at(out, (row - first) * width + lane)
                store(own, 0, a)
                store(own, width, b)
                store(own, 2 * width, c)
                store(own, 3 * width, d)
            row += BLOCK
        return row

    return Native(multiply_blocks, str(width))
