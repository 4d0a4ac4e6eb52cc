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
from fastsparana.kernels.sparse.cpu_bitmaps import bytes_at, int8_at, unpack_row
from fastsparana.kernels.sparse.cpu_tiles import share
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
def _add_products(typing: Any, sums: Any, lines: Any, col: Any, pairs: Any, width: Any) -> Any:
    """Add the products of one pair of weights to each `width` lanes of `sums`."""
    lanes = width.literal_value
    halves = [
        [start + i + side for start in range(first, 32, 8) for i in range(4) for side in (0, 32)] for first in (0, 4)
    ]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        binding.initialize_native_asmparser()  # LLVM would split its own form of this instruction into two
        registers, instruction = _registers(builder, args[0]), ir.FunctionType(_INTS, [_INTS] * 3)
        for i in range(sums.width // lanes):
            columns = (builder.zext(_read(builder, args[2], _INT64(8 * i + j), _INT32), _INT64) for j in (0, 4))
            starts = [builder.mul(each, _INT64(2 * lanes)) for each in columns]
            pair = splatted(builder, _read(builder, args[3], _INT64(4 * i), _INT32), 16)
            for j in range(lanes // 32):
                a, b = (_read(builder, args[1], builder.add(each, _INT64(64 * j)), _SHORTS) for each in starts)
                for slot, half in enumerate(halves, i * lanes // 16 + 2 * j):
                    operands = [pair, builder.bitcast(shuffled(builder, a, b, half), _INTS), registers[slot]]
                    registers[slot] = builder.asm(instruction, "vpdpwssd $2, $1, $0", "=v,v,v,0", operands, False)
        return joined(builder, [builder.bitcast(each, _FLOATS) for each in registers])

    return sums(sums, lines, col, pairs, width), generate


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
    return (n_columns + 127) // 16 * 16


@functools.cache
def integer_forward(width: int) -> Native:
    """The product in tiles of `width` samples. It returns 1 for a pattern that is not valid or an input it cannot round."""
    lanes = max(width, 128)  # Eight registers of sums do not wait on each other.
    step = 2 * lanes // width

    def multiply_integers(
        part: int, parts: int, transpose: int, crow: Ints, bitmap: int, values: int, bias: Floats, nnz: int,
        n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, scales: Floats, room: int, scratch: Floats,
        columns: Ints, pairs: Floats,
    ) -> int:  # fmt: skip
        lines = at(scratch, part * (n_columns // 2 + PANEL + 2) * width)
        steps, out = at(lines, (n_columns // 2 + 1) * width), at(lines, (n_columns // 2 + 2) * width)
        col, weights = at(columns, part * room), at(pairs, part * room)
        tiles, pitch = (samples + width - 1) // width, (n_columns + 31) // 32 * 4
        for tile in range(tiles):
            first, last = share(part, parts, tiles, tile, n_rows)
            sample, count = tile * width, min(width, samples - tile * width)
            if first < last and not _round_tile(at(x, sample * n_columns), count, n_columns, width, lines, steps):
                return 1
            for low in range(first, last, PANEL):
                high = min(low + PANEL, last)
                for row in range(low, high):
                    start, end = int64(crow[row]), int64(crow[row + 1])
                    length = end - start
                    for byte in range(0, pitch, 64):
                        prefetch_for_later(bytes_at(bitmap), row * pitch + byte + 4096)
                    found = unpack_row(bitmap + row * pitch, pitch, col, 0, room - 24)
                    if (
                        start < 0
                        or end > nnz
                        or found < 0
                        or found != length
                        or (found and col[found - 1] >= n_columns)
                    ):
                        return 1
                    for k in range(0, length, 32):
                        prefetch_for_later(bytes_at(values), start + k + 4096)
                        store(weights, k // 2, _widened(at(int8_at(values), start + k), length - k))
                    for k in range(step - 1):
                        col[length + k] = 0
                    result = splat(0, width)
                    for run in range(0, length, _EXACT_RUN):
                        sums, stop = splat(0, lanes), min(run + _EXACT_RUN, length)
                        k = run
                        while k < stop:
                            sums = _add_products(sums, lines, at(col, k), at(weights, k >> 1), width)
                            k += step
                        result = multiply_add(_as_floats(sums, width), load(steps, 0, width), result)
                    shift = splat(bias[row] if given(bias) else float32(0), width)
                    store(out, (row - low) * width, multiply_add(result, splat(scales[row], width), shift))
                call(transpose, (at(y, sample * n_rows + low), n_rows, out, width, count, high - low, 0))
        return 0

    return Native(multiply_integers, str(width))
