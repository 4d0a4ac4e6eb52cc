"""CPU kernels for a pattern that is stored as one bit for each entry of the dense matrix."""

# With few samples a product is limited by the bytes that it reads, and here a weight costs little more than its value.
# Each group of `LANES` bits spreads the next values over a vector, and the arithmetic is then that of a dense matrix.
#
# A row of the bitmap is a whole number of 4-byte words. Arrays of bytes are passed by their address.
# The kernels return 1, and touch no memory out of bounds, if the pattern is not valid.

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir
from numba import float32, int64, types

from fastsparana.kernels.jit import Floats, Ints, Longs, Native, helper
from fastsparana.kernels.vectors import (
    FEATURES,
    LANES,
    call_llvm,
    joined,
    splatted,
    shuffled,
    Vector,
    at,
    floats_at,
    pointer_to,
    prefetch_for_later,
    given,
    intrinsic,
    load,
    multiply_add,
    splat,
    stack_square,
    store,
    total,
)

_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_EIGHT_INTS = ir.VectorType(_INT32, 8)
# For each byte: which of the next values each lane takes, or -1. And its set bits, followed by any others.
_RANKS = [[(byte % 2**bit).bit_count() if byte >> bit & 1 else -1 for bit in range(8)] for byte in range(256)]
_SET_BITS = [sorted(range(8), key=lambda bit, byte=byte: ~byte >> bit & 1) for byte in range(256)]  # type: ignore[misc]


def _look_up(builder: Any, name: str, rows: list[list[int]], byte: Any) -> Any:
    if name not in builder.module.globals:
        table = ir.GlobalVariable(builder.module, ir.ArrayType(_EIGHT_INTS, 256), name)
        table.initializer = ir.Constant(table.value_type, [ir.Constant(_EIGHT_INTS, row) for row in rows])
        table.linkage, table.global_constant, table.align = "private", True, 64
    return builder.load(builder.gep(builder.module.globals[name], [_INT64(0), byte]))


def _read(builder: Any, address: Any, index: Any, item: Any, result: Any) -> Any:
    pointer = builder.gep(builder.inttoptr(address, item.as_pointer()), [index])
    return builder.load(builder.bitcast(pointer, result.as_pointer()), align=1)


bytes_at, int8_at = pointer_to(types.uint8), pointer_to(types.int8)


def _spread_by_table(builder: Any, packed: Any, mask: Any) -> Any:
    ranks, weights = _look_up(builder, "ranks", _RANKS, builder.zext(mask, _INT64)), packed
    if "+avx2" in FEATURES:
        weights = call_llvm(builder, "x86.avx2.permps", packed.type, packed, ranks)
    else:
        for lane in map(_INT32, range(8)):
            weight = builder.extract_element(packed, builder.extract_element(ranks, lane))
            weights = builder.insert_element(weights, weight, lane)
    absent = builder.icmp_signed("<", ranks, ir.Constant(_EIGHT_INTS, None))
    return builder.select(absent, ir.Constant(packed.type, None), weights)


def _spread_by_expansion(builder: Any, packed: Any, mask: Any) -> Any:
    lanes, zeros = builder.bitcast(mask, ir.VectorType(ir.IntType(1), 16)), ir.Constant(packed.type, None)
    return call_llvm(builder, "x86.avx512.mask.expand.v16f32", packed.type, packed, zeros, lanes)


@intrinsic(prefer_literal=True)
def _spread(typing: Any, bits: Any, values: Any, k: Any, int8: Any, n_groups: Any, copies: Any) -> Any:
    """The dense weights of `n_groups` groups of `LANES` bits, each group `copies` times over, and the next `k`."""
    result = types.Tuple([Vector(LANES * n_groups.literal_value * copies.literal_value), types.int64])
    spread, floats = _spread_by_expansion if LANES == 16 else _spread_by_table, ir.VectorType(ir.FloatType(), LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        groups, first = [], args[2]
        for i in range(n_groups.literal_value):
            mask = _read(builder, args[0], _INT64(i), ir.IntType(LANES), ir.IntType(LANES))
            if int8.literal_value:
                packed = builder.sitofp(_read(builder, args[1], first, _BYTE, ir.VectorType(_BYTE, LANES)), floats)
            else:
                packed = _read(builder, args[1], first, ir.FloatType(), floats)
            groups += [spread(builder, packed, mask)] * copies.literal_value
            first = builder.add(first, builder.ctpop(builder.zext(mask, _INT64)))
        return context.make_tuple(builder, result, [joined(builder, groups), first])

    return result(types.int64, types.int64, types.int64, int8, n_groups, copies), generate


def _columns_by_table(builder: Any, write: Any, k: Any, word: Any) -> None:
    for i in range(0, 64, 8):
        byte = builder.and_(builder.lshr(word, _INT64(i)), _INT64(255))
        write(builder.add(_look_up(builder, "set_bits", _SET_BITS, byte), ir.Constant(_EIGHT_INTS, [i] * 8)), k)
        k = builder.add(k, builder.ctpop(byte))


def _columns_by_compression(builder: Any, write: Any, k: Any, word: Any) -> None:
    every, mask = ir.Constant(ir.VectorType(_BYTE, 64), list(range(64))), ir.VectorType(ir.IntType(1), 64)
    chosen = call_llvm(builder, "x86.avx512.mask.compress.v64i8", every.type, every, every, builder.bitcast(word, mask))
    sixteen = ir.VectorType(_INT32, 16)

    def write_from(first: int) -> None:
        part = shuffled(builder, chosen, chosen, range(first, first + 16))
        write(builder.zext(part, sixteen), builder.add(k, _INT64(first)))

    write_from(0)
    with builder.if_then(builder.icmp_unsigned(">", builder.ctpop(word), _INT64(16))):
        for first in (16, 32, 48):
            write_from(first)


@intrinsic
def store_columns(typing: Any, col: Any, k: Any, word: Any, first_column: Any, factor: Any) -> Any:
    """Write up to 64 columns times `factor` at `col[k]`, first those that `word` marks, and return the next `k`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def write(bits: Any, index: Any) -> None:
            first, factor = (splatted(builder, each, bits.type.count) for each in args[3:])
            target = builder.bitcast(builder.gep(args[0], [index]), bits.type.as_pointer())
            builder.store(builder.mul(builder.add(bits, first), factor), target, align=4)

        (_columns_by_compression if "+avx512vbmi2" in FEATURES else _columns_by_table)(builder, write, *args[1:3])
        return builder.add(args[1], builder.ctpop(args[2]))

    return types.int64(col, types.int64, types.int64, types.int32, types.int32), generate


@intrinsic(prefer_literal=True)
def word_at(typing: Any, address: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(_read(builder, args[0], _INT64(0), _BYTE, ir.IntType(bits.literal_value)), _INT64)

    return types.int64(types.int64, bits), generate


@intrinsic
def _sixteen_int8(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed = _read(builder, args[0], _INT64(0), _BYTE, ir.VectorType(_BYTE, 16))
        return builder.sitofp(packed, ir.VectorType(ir.FloatType(), 16))

    return Vector(16)(types.int64), generate


@intrinsic
def count_bits(typing: Any, byte: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@helper
def _has_room(bits: int, pitch: int, room: int) -> bool:
    """Whether a row can be read `LANES` values at a time, if `room` values are left."""
    if 8 * pitch + LANES <= room:
        return True
    for i in range(pitch):
        room -= count_bits(bytes_at(bits)[i])
    return room >= LANES


@helper
def _careful_product(bits: int, values: int, int8: int, k: int, end: int, x: Floats, n_columns: int) -> Any:
    """One row times one sample, reading nothing but the row's own weights and their inputs, and whether it was valid."""
    result = 0.0
    for column in range(n_columns):
        if bytes_at(bits)[column >> 3] >> (column & 7) & 1:
            if k >= end:
                return result, False
            result += (float32(int8_at(values)[k]) if int8 else floats_at(values)[k]) * x[column]
            k += 1
    return result, k == end


@functools.cache
def few_samples(most: int, int8: int) -> Native:
    """The product for up to `most` samples: 1, 2, 4 or 8."""
    step, item = max(32 // LANES // most, 1), 1 if int8 else 4  # Several registers of sums do not wait on each other.
    width = LANES * step * most

    def multiply_bitmap(
        part: int, parts: int, crow: Ints, bitmap: int, pitch: int, values: int, scales: Floats, bias: Floats, nnz: int,
        n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, scratch: Floats,
    ) -> int:  # fmt: skip
        inputs, unsummed = at(scratch, part * 8 * pitch * most), stack_square()
        groups = 8 * pitch // LANES
        for group in range(groups):
            for sample in range(most):
                target, source = (group * most + sample) * LANES, sample * n_columns + LANES * group
                whole = sample < samples and LANES * (group + 1) <= n_columns
                store(inputs, target, load(x, source, LANES) if whole else splat(0, LANES))
                for i in range(n_columns - LANES * group if sample < samples and not whole else 0):
                    inputs[target + i] = x[source + i]
        for row in range(n_rows * part // parts, n_rows * (part + 1) // parts):
            start, end, bits = int64(crow[row]), int64(crow[row + 1]), bitmap + row * pitch
            if start < 0 or end > nnz:
                return 1
            for byte in range(0, pitch, 64):
                prefetch_for_later(bytes_at(bits), byte + 2048)
            k, is_safe = start, _has_room(bits, pitch, nnz - start)
            if is_safe:
                sums = splat(0, width)
                for group in range(0, groups, step):
                    prefetch_for_later(bytes_at(values), item * k + 12288)
                    weights, k = _spread(bits + group * (LANES // 8), values, k, int8, step, most)
                    sums = multiply_add(weights, load(inputs, LANES * most * group, width), sums)
                store(unsummed, 0, sums)
            for sample in range(samples):
                lanes = load(unsummed, LANES * sample, LANES)
                for i in range(1, step):
                    lanes = multiply_add(splat(1, LANES), load(unsummed, LANES * (i * most + sample), LANES), lanes)
                result = total(lanes)
                # A NaN may have come from an input that no weight reads.
                if not is_safe or k != end or result != result:
                    exact, valid = _careful_product(
                        bits, values, int8, start, end, at(x, sample * n_columns), n_columns
                    )
                    if not valid:
                        return 1
                    result = float32(exact)
                result *= scales[row] if int8 else float32(1)
                y[sample * n_rows + row] = result + (bias[row] if given(bias) else float32(0))
        return 0

    return Native(multiply_bitmap, f"{most}{'int8' * int8}")


@helper
def _unpack_row(bits: int, pitch: int, col: Ints, k: int, limit: int) -> int:
    """Write the columns of a row's set bits from `col[k]` on, and return the next `k`, or -1 if it would pass `limit`."""
    for byte in range(0, pitch, 8):
        word = word_at(bits + byte, 64) if byte + 8 <= pitch else word_at(bits + byte, 32)
        if k + 64 <= limit:
            k = store_columns(col, k, word, 8 * byte, 1)
        elif k + count_bits(word) > limit:
            return -1
        else:
            while word:
                col[k] = 8 * byte + count_bits(~word & (word - 1))
                k, word = k + 1, word & (word - 1)
    return k


@Native
def unpack(part: int, parts: int, crow: Ints, bitmap: int, pitch: int, n_rows: int, col: Ints, nnz: int) -> int:
    """Write the columns of the set bits into `col`."""
    first, last = n_rows * part // parts, n_rows * (part + 1) // parts
    limit = min(int64(crow[last]), nnz)
    for row in range(first, last):
        if min(crow[row], crow[row + 1]) < 0:
            return 1
        if _unpack_row(bitmap + row * pitch, pitch, col, int64(crow[row]), limit) != crow[row + 1]:
            return 1
    return crow[0] != 0 or crow[n_rows] != nnz


@Native
def decode_rows(
    first: int, last: int, crow: Ints, bitmap: int, n_columns: int, values: int, scales: Floats, nnz: int, room: int,
    col: Ints, weights: Floats,
) -> int:  # fmt: skip
    """Write the columns of the rows `first:last`, and with `scales` their weights, into `room` from `crow[first]` on."""
    pitch, limit = (n_columns + 31) // 32 * 4, crow[first] + room
    for row in range(first, last):
        start, end, bits = int64(crow[row]), int64(crow[row + 1]), bitmap + row * pitch
        for byte in range(0, pitch, 64):
            prefetch_for_later(bytes_at(bits), byte + 4096)
        if start < 0 or not start <= end <= min(nnz, limit - 16) or _unpack_row(bits, pitch, col, start, limit) != end:
            return 1
        if given(scales):
            k, scale = start, splat(scales[row], 16)
            while k < end and k + 16 <= nnz:
                prefetch_for_later(bytes_at(values), k + 4096)
                store(weights, k, multiply_add(_sixteen_int8(values + k), scale, splat(0, 16)))
                k += 16
            for rest in range(k, end):
                weights[rest] = float32(int8_at(values)[rest]) * scales[row]
    return 0


@Native
def look_up_rows(
    part: int, parts: int, crow: Ints, bitmap: int, n_rows: int, pitch: int, n_columns: int, values: int, nnz: int,
    ids: Longs, count: int, out: Floats,
) -> int:  # fmt: skip
    """Write the dense rows `ids` into `out`."""
    for i in range(count * part // parts, count * (part + 1) // parts):
        if not 0 <= ids[i] < n_rows or crow[ids[i]] < 0:
            return 1
        k, bits, column = int64(crow[ids[i]]), bitmap + ids[i] * pitch, 0
        while column + LANES <= n_columns and k + LANES <= nnz:
            weights, k = _spread(bits + (column >> 3), values, k, 0, 1, 1)
            store(out, i * n_columns + column, weights)
            column += LANES
        for rest in range(column, n_columns):
            is_stored = bytes_at(bits)[rest >> 3] >> (rest & 7) & 1
            if k + is_stored > nnz:
                return 1
            out[i * n_columns + rest] = floats_at(values)[k] if is_stored else 0
            k += is_stored
    return 0
