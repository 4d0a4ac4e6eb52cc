"""The Triton kernels that go between stored weights and a dense matrix. A program takes one row."""

import triton
import triton.language as tl


@triton.jit
def _span(crow: tl.tensor, nnz: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.maximum(tl.load(crow + tl.program_id(0)), 0), tl.minimum(tl.load(crow + tl.program_id(0) + 1), nnz)


@triton.jit(do_not_specialize=["nnz"])
def expand(
    dense: tl.tensor, n_columns: tl.tensor, crow: tl.tensor, col: tl.tensor, values: tl.tensor, nnz: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write all of `dense`. Columns out of range are skipped."""
    row, lane = dense + tl.program_id(0).to(tl.int64) * n_columns, tl.arange(0, BLOCK)
    for first in range(0, n_columns, BLOCK):
        tl.store(row + first + lane, 0.0, mask=first + lane < n_columns)
    tl.debug_barrier()
    begin, end = _span(crow, nnz)
    for step in range(begin, end, BLOCK):
        column = tl.load(col + step + lane, mask=step + lane < end, other=-1)
        valid = (column >= 0) & (column < n_columns)
        tl.store(row + column, tl.load(values + step + lane, mask=step + lane < end), mask=valid)


@triton.jit(do_not_specialize=["nnz"])
def pick(
    dense: tl.tensor, n_columns: tl.tensor, crow: tl.tensor, col: tl.tensor, values: tl.tensor, nnz: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Read `values` from `dense`."""
    row, lane = dense + tl.program_id(0).to(tl.int64) * n_columns, tl.arange(0, BLOCK)
    begin, end = _span(crow, nnz)
    for step in range(begin, end, BLOCK):
        column = tl.load(col + step + lane, mask=step + lane < end, other=-1)
        valid = (column >= 0) & (column < n_columns)
        tl.store(values + step + lane, tl.load(row + column, mask=valid, other=0.0), mask=step + lane < end)
