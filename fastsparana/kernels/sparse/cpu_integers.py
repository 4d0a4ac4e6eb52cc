"""The product with int8 weights in integer arithmetic, for processors with AVX-512 VNNI."""

# A product of many samples is limited by the bytes of the lines that it reads. Here each sample is rounded to 16 bits,
# in steps of 1/32767 of its largest entry, so a line is half as long. That is 258 times finer than the weights' steps.
# The instruction multiplies pairs, so the lines of two weights are interleaved. That is cheapest within 128 bits, which
# therefore hold samples `i:i + 4` and `i + 16:i + 20`. Vectors of integers pass as vectors of floats.

from __future__ import annotations

import functools
from typing import Any

from llvmlite import binding, ir
from numba import float32, int64, types

from fastsparana.kernels.jit import Floats, Ints, Native, helper
from fastsparana.kernels.sparse.cpu_bitmaps import bytes_at, int8_at, store_columns, word_at
from fastsparana.kernels.sparse.cpu_blocks import BLOCK
from fastsparana.kernels.sparse.cpu_tiles import share_blocks
from fastsparana.kernels.vectors import (
    FEATURES,
    Vector,
    at,
    call,
    call_llvm,
    given,
    intrinsic,
    joined,
    load,
    multiply_add,
    prefetch_for_later,
    shuffled,
    splat,
    splatted,
    stack_square,
    store,
    transpose_square,
)

AVAILABLE = "+avx512vnni" in FEATURES
PANEL = 64  # rows whose sums are finished together
_EXACT_RUN = 512  # weights whose products cannot overflow 32 bits
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_SHORTS = ir.VectorType(ir.IntType(16), 32)
_INTS, _FLOATS = ir.VectorType(_INT32, 16), ir.VectorType(ir.FloatType(), 16)


def _read(builder: Any, pointer: Any, byte: Any, kind: Any) -> Any:
    address = builder.gep(builder.bitcast(pointer, _BYTE.as_pointer()), [byte])
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _registers(builder: Any, vector: Any) -> list[Any]:
    parts = (shuffled(builder, vector, vector, range(i, i + 16)) for i in range(0, vector.type.count, 16))
    return [builder.bitcast(each, _INTS) for each in parts]


@intrinsic
def _larger_sizes(typing: Any, sizes: Any, vector: Any) -> Any:
    """The larger of `sizes` and `abs(vector)`. They are compared as integers, among which a NaN is the largest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        old, new = (builder.bitcast(each, _INTS) for each in args)
        new = builder.and_(new, ir.Constant(_INTS, [2**31 - 1] * 16))
        return builder.bitcast(call_llvm(builder, "umax.v16i32", _INTS, old, new), _FLOATS)

    return sizes(sizes, vector), generate


@intrinsic
def _largest(typing: Any, sizes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        largest = call_llvm(builder, "vector.reduce.umax.v16i32", _INT32, builder.bitcast(args[0], _INTS))
        return builder.bitcast(largest, ir.FloatType())

    return types.float32(sizes), generate


@intrinsic
def _paired(typing: Any, low: Any, high: Any) -> Any:
    """The low 16 bits of each lane of both vectors, in one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, second = (builder.bitcast(each, _INTS) for each in args)
        first = builder.and_(first, ir.Constant(_INTS, [0xFFFF] * 16))
        return builder.bitcast(builder.or_(first, builder.shl(second, ir.Constant(_INTS, [16] * 16))), _FLOATS)

    return low(low, high), generate


@intrinsic
def _widened(typing: Any, values: Any, count: Any) -> Any:
    """32 int16: the first `count` of the int8 `values`, and then zeros. No others are read."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed, count = ir.VectorType(_BYTE, 32), call_llvm(builder, "smin.i64", _INT64, args[1], _INT64(32))
        bits = builder.trunc(builder.sub(builder.shl(_INT64(1), count), _INT64(1)), _INT32)
        mask, start = (
            builder.bitcast(bits, ir.VectorType(ir.IntType(1), 32)),
            builder.bitcast(args[0], packed.as_pointer()),
        )
        found = call_llvm(builder, "masked.load.v32i8.p0", packed, start, _INT32(1), mask, ir.Constant(packed, None))
        return builder.bitcast(builder.sext(found, _SHORTS), _FLOATS)

    return Vector(16)(values, types.int64), generate


@intrinsic(prefer_literal=True)
def _add_products(
    typing: Any, sums: Any, lines: Any, offsets: Any, pairs: Any, room: Any, width: Any, rows: Any
) -> Any:
    """Add the products of a pair of weights to each `width` lanes of `sums`, for `rows` rows in turn.

    `offsets` locates the weights' lines in bytes, and the `pairs` of two rows are `room` apart.
    """
    lanes, n_rows = width.literal_value, rows.literal_value
    halves = [
        [start + i + side for start in range(first, 32, 8) for i in range(4) for side in (0, 32)] for first in (0, 4)
    ]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        binding.initialize_native_asmparser()  # LLVM would split its own form of this instruction into two
        registers, instruction = _registers(builder, args[0]), ir.FunctionType(_INTS, [_INTS] * 3)
        for i in range(sums.width // lanes):
            step, row = divmod(i, n_rows)
            starts = [builder.zext(_read(builder, args[2], _INT64(8 * step + j), _INT32), _INT64) for j in (0, 4)]
            own = builder.gep(args[3], [builder.mul(args[4], _INT64(row))])
            pair = splatted(builder, _read(builder, own, _INT64(4 * step), _INT32), 16)
            for j in range(lanes // 32):
                a, b = (_read(builder, args[1], builder.add(each, _INT64(64 * j)), _SHORTS) for each in starts)
                for slot, half in enumerate(halves, i * lanes // 16 + 2 * j):
                    operands = [pair, builder.bitcast(shuffled(builder, a, b, half), _INTS), registers[slot]]
                    registers[slot] = builder.asm(instruction, "vpdpwssd $2, $1, $0", "=v,v,v,0", operands, False)
        return joined(builder, [builder.bitcast(each, _FLOATS) for each in registers])

    return sums(sums, lines, offsets, pairs, types.int64, width, rows), generate


@intrinsic(prefer_literal=True)
def _as_floats(typing: Any, sums: Any, width: Any) -> Any:
    """The integer `sums`, added up to `width` lanes."""
    count = width.literal_value // 16

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = _registers(builder, args[0])
        totals = (functools.reduce(builder.add, registers[i::count]) for i in range(count))
        return joined(builder, [builder.sitofp(each, _FLOATS) for each in totals])

    return Vector(16 * count)(sums, width), generate


@helper
def _find_steps(x: Floats, samples: int, lanes: int, n_columns: int, steps: Floats, gains: Floats) -> bool:
    """Fill `lanes` of `steps`, and of their inverses. False if a sample is not finite, or too small or large to scale."""
    for i in range(lanes):
        sizes = splat(0, 16)
        for column in range(0, n_columns if i < samples else 0, 16):
            sizes = _larger_sizes(sizes, load(x, i * n_columns + min(column, n_columns - 16), 16))
        largest = _largest(sizes)
        if not (largest == 0 or 1e-30 < largest < 1e30):
            return False
        steps[i], gains[i] = largest / 32767, 32767 / largest if largest else 0.0
    return True


@helper
def _round_tile(x: Floats, samples: int, n_columns: int, width: int, lines: Floats, steps: Floats) -> bool:
    """Write the rounded samples into `lines`, and their `steps`. False if they cannot be rounded."""
    square, gains, rounder = stack_square(), stack_square(), splat(_ROUNDER, 16)
    for first in range(0, width, 32):
        if not _find_steps(at(x, first * n_columns), samples - first, 32, n_columns, at(steps, first), gains):
            return False
        for column in range(0, n_columns, 16):
            start = min(column, n_columns - 16)
            for i in range(16):
                even = i // 4 * 4 + i % 2 * 2 + i // 2 % 2 * 16
                low = load(x, min(first + even, samples - 1) * n_columns + start, 16)
                high = load(x, min(first + even + 1, samples - 1) * n_columns + start, 16)
                low = multiply_add(low, splat(gains[even], 16), rounder)
                store(square, 16 * i, _paired(low, multiply_add(high, splat(gains[even + 1], 16), rounder)))
            transpose_square(square, 16, at(lines, (start * width + first) // 2), width // 2)
    return True


def room_for(n_columns: int) -> int:
    """The items of scratch memory for one decoded row."""
    return (n_columns + 159) // 16 * 16


@helper
def _rows_repeat(bits: int, pitch: int) -> bool:
    """Whether a block of rows of the bitmap are all the same."""
    differences = 0
    for byte in range(0, (BLOCK - 1) * pitch, 4):
        differences |= word_at(bits + byte, 32) ^ word_at(bits + pitch + byte, 32)
    return differences == 0


@functools.cache
def integer_forward(width: int) -> Native:
    """The product in tiles of `width` samples. It returns 1 for a pattern that is not valid or an input it cannot round."""
    lanes = max(width, 128)  # Eight registers of sums do not wait on each other.
    step, line_bytes = 2 * lanes // width, 2 * width
    slab = min(width, 64)  # samples for which a block's sums fit the registers
    block_lanes = BLOCK * slab

    def multiply_integers(
        part: int, parts: int, transpose: int, crow: Ints, bitmap: int, values: int, bias: Floats, nnz: int,
        n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, scales: Floats, room: int, scratch: Floats,
        columns: Ints, pairs: Floats,
    ) -> int:  # fmt: skip
        lines = at(scratch, part * (n_columns // 2 + PANEL + 2) * width)
        steps, out = at(lines, (n_columns // 2 + 1) * width), at(lines, (n_columns // 2 + 2) * width)
        offsets, weights, unscaled = at(columns, part * room), at(pairs, part * room * BLOCK), stack_square()
        tiles, pitch = (samples + width - 1) // width, (n_columns + 31) // 32 * 4
        for tile in range(tiles):
            first, last = share_blocks(part, parts, tiles, tile, n_rows)
            sample, count = tile * width, min(width, samples - tile * width)
            if first < last and not _round_tile(at(x, sample * n_columns), count, n_columns, width, lines, steps):
                return 1
            for low in range(first, last, PANEL):
                high, row = min(low + PANEL, last), low
                while row < high:
                    start, bits = int64(crow[row]), bitmap + row * pitch
                    length = 0
                    for byte in range(0, pitch - 4, 8):
                        length = store_columns(offsets, length, word_at(bits + byte, 64), 8 * byte, line_bytes)
                    if pitch & 4:
                        length = store_columns(
                            offsets, length, word_at(bits + pitch - 4, 32), 8 * pitch - 32, line_bytes
                        )
                    is_block = row + BLOCK <= high and crow[row + BLOCK] - start == BLOCK * length
                    rows = BLOCK if is_block and _rows_repeat(bits, pitch) else 1
                    if (
                        start < 0
                        or start + rows * length > nnz
                        or (length and offsets[length - 1] >= n_columns * line_bytes)
                    ):
                        return 1
                    for byte in range(0, rows * pitch, 64):
                        prefetch_for_later(bytes_at(bits), byte + 4096)
                    for i in range(rows):
                        own = at(int8_at(values), start + i * length)
                        if crow[row + i + 1] != start + (i + 1) * length:
                            return 1
                        for k in range(0, length, 32):
                            prefetch_for_later(own, k + 4096)
                            store(weights, i * room + k // 2, _widened(at(own, k), length - k))
                    store(offsets, length, splat(0, 8))
                    if rows == 1:
                        result = splat(0, width)
                        for run in range(0, length, _EXACT_RUN):
                            sums, k, stop = splat(0, lanes), run, min(run + _EXACT_RUN, length)
                            while k < stop:
                                sums = _add_products(sums, lines, at(offsets, k), at(weights, k >> 1), 0, width, 1)
                                k += step
                            result = multiply_add(_as_floats(sums, width), load(steps, 0, width), result)
                        shift = splat(bias[row] if given(bias) else float32(0), width)
                        store(out, (row - low) * width, multiply_add(result, splat(scales[row], width), shift))
                    for lane in range(0, width if rows == BLOCK else 0, slab):
                        totals, source = splat(0, block_lanes), at(lines, lane // 2)
                        for run in range(0, length, _EXACT_RUN):
                            together, k, stop = splat(0, block_lanes), run, min(run + _EXACT_RUN, length)
                            while k < stop:
                                together = _add_products(
                                    together, source, at(offsets, k), at(weights, k >> 1), room, slab, BLOCK
                                )
                                k += 2
                            totals = multiply_add(_as_floats(together, block_lanes), splat(1, block_lanes), totals)
                        store(unscaled, 0, totals)
                        for i in range(BLOCK):
                            one = multiply_add(load(unscaled, i * slab, slab), load(steps, lane, slab), splat(0, slab))
                            added = splat(bias[row + i] if given(bias) else float32(0), slab)
                            one = multiply_add(one, splat(scales[row + i], slab), added)
                            store(out, (row + i - low) * width + lane, one)
                    row += rows
                call(transpose, (at(y, sample * n_rows + low), n_rows, out, width, count, high - low, 0))
        return 0

    return Native(multiply_integers, str(width))
