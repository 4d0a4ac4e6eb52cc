"""The Triton kernels that multiply by the stored weights alone."""

# A program takes `LINES` lines of the matrix and a tile of `2 * HALF` consecutive samples, so each gathered line is one
# coalesced read. Its lines step through their sorted indices together, and so find most of what they gather in the
# first-level cache. The tile is held as two halves so that a thread has twice the samples for each index that it reads,
# and a dot product needs fewer shuffles.
#
# A first launch takes at most `cap` weights of each line. A second one, with `TAIL`, shares the rest of the long lines
# out in pieces and adds them atomically. Neither needs to know the lengths on the host. Offsets are 64-bit, and indices
# out of range are skipped.
#
# Whatever has one entry per line is a (LINES, 1) column, and the innermost loop writes nothing to memory. Otherwise
# Triton moves data between threads through shared memory at each step.

# Triton has no syntax for the types of its tuples, and builds them only with `+`.
# mypy: disable-error-code="assignment, misc, has-type, var-annotated"

import triton
import triton.language as tl

_IN_PLACE, _NOWHERE = tl.constexpr(-1), tl.constexpr(-2)


@triton.jit
def _line_of(starts: tl.tensor, entry: tl.tensor, n_lines: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """The last line that starts at or before each entry, by bisection."""
    low = entry * 0
    high = low + n_lines
    for _ in tl.static_range(STEPS):
        middle = (low + high) // 2
        reached = tl.load(starts + middle) <= entry
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def _pieces(
    starts: tl.tensor, n_lines: tl.tensor, nnz: tl.tensor, cap: tl.tensor,
    LINES: tl.constexpr, TAIL: tl.constexpr, STEPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's lines, the first weight and the number of weights that it takes of each, and which it writes."""
    piece = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    if TAIL:
        # Among `cap` consecutive weights, only the line that holds the first can be past its own first `cap`.
        first = (piece + 1) * cap
        line = _line_of(starts, first, n_lines, STEPS)
        begin = tl.maximum(first, tl.load(starts + line).to(tl.int64) + cap)
        last = first + cap
    else:
        line = tl.minimum(piece, n_lines - 1)
        begin = tl.maximum(tl.load(starts + line).to(tl.int64), 0)
        last = tl.where(piece < n_lines, begin + cap, 0)
    end = tl.minimum(tl.minimum(last, nnz), tl.load(starts + line + 1))
    length = tl.maximum(end - begin, 0).to(tl.int32)
    return line, begin, length, length > 0 if TAIL else piece < n_lines


@triton.jit
def _gather(
    source: tl.tensor, index: tl.tensor, limit: tl.tensor, scale: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The two halves of the source line that each index names."""
    valid = (index >= 0) & (index < limit)
    pointers = source + index.to(tl.int64) * scale + tl.arange(0, HALF)[None, :]
    low = tl.load(pointers, mask=valid, other=0.0)
    high = tl.load(pointers + HALF, mask=valid, other=0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _write(pointers: tl.tensor, sums: tl.tensor, mask: tl.tensor, TAIL: tl.constexpr) -> None:
    if TAIL:
        tl.atomic_add(pointers, sums, mask=mask, sem="relaxed")
    else:
        tl.store(pointers, sums, mask=mask)


@triton.jit(do_not_specialize=["n_lines", "nnz", "cap", "limit"])
def multiply(
    starts: tl.tensor, indices: tl.tensor, weights: tl.tensor, n_lines: tl.tensor, nnz: tl.tensor, cap: tl.tensor,
    source: tl.tensor, limit: tl.tensor, scale: tl.tensor,
    samples: tl.tensor, line_stride: tl.tensor, sample_stride: tl.tensor,
    out: tl.tensor, bias: tl.tensor, x: tl.tensor, dots: tl.tensor,
    LINES: tl.constexpr, HALF: tl.constexpr, UNROLL: tl.constexpr, TAIL: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """`out[line] = bias[line] + sum(weights[k] * source[indices[k]])`, and `dots[k] += x[line] · source[indices[k]]`.

    On the matrix itself this is the output. On the regrouped matrix, with the output's gradient as the source, it is
    the gradients of the input and of the weights. Any of `out`, `bias` and `dots` may be None.
    Each column of the grid takes its own tiles, and sums into its own row of `dots`.
    """
    line, begin, length, written = _pieces(starts, n_lines, nnz, cap, LINES, TAIL, STEPS)
    longest, lane = tl.max(length), tl.arange(0, HALF)[None, :]
    rounds = tl.cdiv(tl.cdiv(samples, 2 * HALF) - tl.program_id(1), tl.num_programs(1))
    for turn in range(rounds):
        first = (tl.program_id(1).to(tl.int64) + turn * tl.num_programs(1)) * (2 * HALF)
        sample = first + lane
        low_at = line * line_stride + sample * sample_stride
        high_at = line * line_stride + (sample + HALF) * sample_stride
        low_mask = written & (sample < samples)
        high_mask = written & (sample + HALF < samples)
        if dots is not None:
            x_low = tl.load(x + low_at, mask=low_mask, other=0.0).to(tl.float32)
            x_high = tl.load(x + high_at, mask=high_mask, other=0.0).to(tl.float32)
        low_sums = tl.zeros((LINES, HALF), tl.float32)
        high_sums = tl.zeros((LINES, HALF), tl.float32)
        for base in range(0, longest, HALF):
            # The dot products of HALF steps collect in one tile, to be added to memory in one coalesced operation.
            collected = tl.zeros((LINES, HALF), tl.float32)
            for step in range(base, tl.minimum(base + HALF, longest), UNROLL):
                # The gathers are issued together, so that their latencies overlap.
                named = ()
                gathered = ()
                for i in tl.static_range(UNROLL):
                    named += (tl.load(indices + begin + step + i, mask=step + i < length, other=-1),)
                for i in tl.static_range(UNROLL):
                    gathered += (_gather(source + first, named[i], limit, scale, HALF),)
                for i in tl.static_range(UNROLL):
                    low, high = gathered[i]
                    if out is not None:
                        weight = tl.load(weights + begin + step + i, mask=step + i < length, other=0.0)
                        low_sums += weight.to(tl.float32) * low
                        high_sums += weight.to(tl.float32) * high
                    if dots is not None:
                        dot = tl.sum(x_low * low + x_high * high, axis=1, keep_dims=True)
                        collected = tl.where(lane == step - base + i, dot, collected)
            if dots is not None:
                at, live = dots + tl.program_id(1).to(tl.int64) * nnz + begin + base + lane, base + lane < length
                tl.store(at, collected + tl.load(at, mask=live & (turn > 0), other=0.0), mask=live)
        if bias is not None and not TAIL:
            shift = tl.load(bias + line).to(tl.float32)
            low_sums += shift
            high_sums += shift
        if out is not None:
            _write(out + low_at, low_sums, low_mask, TAIL)
            _write(out + high_at, high_sums, high_mask, TAIL)
        if dots is not None:
            tl.debug_barrier()  # the next turn reads this one's dot products


@triton.jit(do_not_specialize=["nnz", "n_columns"])
def locate(
    col: tl.tensor, lines: tl.tensor, shifts: tl.tensor, nnz: tl.tensor, n_columns: tl.tensor,
    height: tl.tensor, row_stride: tl.tensor, row_dilation: tl.tensor, row_phases: tl.tensor,
    width: tl.tensor, column_stride: tl.tensor, column_dilation: tl.tensor, column_phases: tl.tensor,
    extent: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The plane that each weight reads (-1 if its column is out of range), and at what shift. See `geometry_of`."""
    k = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(col + k, mask=k < nnz, other=0)
    valid = (column >= 0) & (column < n_columns)
    down = column // width % height * row_dilation
    across = column % width * column_dilation
    plane = (column // (width * height) * row_phases + down % row_stride) * column_phases + across % column_stride
    tl.store(lines + k, tl.where(valid, plane, -1), mask=k < nnz)
    if shifts is not None:
        tl.store(shifts + k, tl.where(valid, down // row_stride * extent + across // column_stride, 0), mask=k < nnz)


@triton.jit(do_not_specialize=["nnz", "n_rows"])
def regroup(
    order: tl.tensor, starts: tl.tensor, crow: tl.tensor, lines: tl.tensor, values: tl.tensor, nnz: tl.tensor,
    n_rows: tl.tensor, n_lines: tl.tensor, shifts: tl.tensor, pitch: tl.tensor, margin: tl.tensor,
    indices: tl.tensor, weights: tl.tensor, strays: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Put the weights in `order`, each with its row or, given `shifts`, with the offset that it reads.

    A weight that `order` and `starts` put in another line than `lines` does is zeroed, and `strays` gets its true line.
    The others get `_IN_PLACE` there, or `_NOWHERE` if their line is out of range.
    """
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    k = tl.load(order + slot, mask=slot < nnz, other=0)
    line, index = tl.load(lines + k), _line_of(crow, k, n_rows, STEPS).to(tl.int64)
    valid = (line >= 0) & (line < n_lines)
    line = tl.where(valid, line, 0)
    if shifts is not None:
        index = index * pitch + margin - tl.load(shifts + k)
    in_place = valid & (tl.load(starts + line) <= slot) & (slot < tl.load(starts + line + 1))
    tl.store(indices + slot, index, mask=slot < nnz)
    tl.store(weights + slot, tl.where(in_place, tl.load(values + k).to(tl.float32), 0.0), mask=slot < nnz)
    tl.store(strays + slot, tl.where(in_place, _IN_PLACE, tl.where(valid, line, _NOWHERE)), mask=slot < nnz)


@triton.jit(do_not_specialize=["nnz", "n_parts", "scale", "samples", "line_stride", "sample_stride"])
def ungroup(
    order: tl.tensor, strays: tl.tensor, indices: tl.tensor, values: tl.tensor, nnz: tl.tensor,
    dots: tl.tensor, n_parts: tl.tensor, dv: tl.tensor, source: tl.tensor, scale: tl.tensor,
    samples: tl.tensor, line_stride: tl.tensor, sample_stride: tl.tensor, x: tl.tensor, dx: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`dv[order] = dots.sum(0)`, and both gradients of the strays, slowly. `dx`, or `dots` and `dv`, may be None."""
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    k, line = tl.load(order + slot, mask=slot < nnz, other=0), tl.load(strays + slot, mask=slot < nnz, other=_NOWHERE)
    total = tl.zeros((BLOCK,), tl.float32)
    if dv is not None:
        part = dots + slot
        for _ in range(n_parts):
            total += tl.load(part, mask=line == _IN_PLACE, other=0.0)
            part += nnz
    if tl.max(line) >= 0:
        grads = source + tl.load(indices + slot, mask=line >= 0, other=0).to(tl.int64) * scale
        weight, at = tl.load(values + k).to(tl.float32), line.to(tl.int64) * line_stride
        for sample in range(samples):
            grad = tl.load(grads + sample, mask=line >= 0, other=0.0).to(tl.float32)
            total += grad * tl.load(x + at, mask=line >= 0, other=0.0).to(tl.float32)
            if dx is not None:
                tl.atomic_add(dx + at, weight * grad, mask=line >= 0, sem="relaxed")
            at += sample_stride
    if dv is not None:
        tl.store(dv + k, total, mask=slot < nnz)
