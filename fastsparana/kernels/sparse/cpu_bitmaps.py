"""CPU kernels for a pattern that is stored as one bit for each entry of the dense matrix."""

# With few samples a product is limited by the bytes that it reads, and here a weight costs little more than its value.
# Each byte of the bitmap spreads the next values over 8 lanes, and the arithmetic is then that of a dense matrix.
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
    Vector,
    at,
    given,
    intrinsic,
    load,
    multiply_add,
    prefetch,
    splat,
    stack_square,
    store,
    total,
)

_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_EIGHT_INTS, _EIGHT_FLOATS = ir.VectorType(_INT32, 8), ir.VectorType(ir.FloatType(), 8)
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


def _joined(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        width = 2 * vectors[0].type.count
        lanes = ir.Constant(ir.VectorType(_INT32, width), list(range(width)))
        vectors = [builder.shuffle_vector(a, b, lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _caster(item: Any) -> Any:
    """An intrinsic that makes a pointer to `item` of an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda typing, address: (types.CPointer(item)(types.int64), generate))


_bytes_at, _int8_at, _floats_at = map(_caster, (types.uint8, types.int8, types.float32))


@intrinsic(prefer_literal=True)
def _spread(typing: Any, bits: Any, values: Any, k: Any, int8: Any, n_bytes: Any, copies: Any) -> Any:
    """The dense weights of `n_bytes` bytes of the bitmap, each 8 of them `copies` times over, and the next `k`."""
    result = types.Tuple([Vector(8 * n_bytes.literal_value * copies.literal_value), types.int64])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        groups, first = [], args[2]
        for i in range(n_bytes.literal_value):
            byte = builder.zext(_read(builder, args[0], _INT64(i), _BYTE, _BYTE), _INT64)
            if int8.literal_value:
                packed = builder.sitofp(_read(builder, args[1], first, _BYTE, ir.VectorType(_BYTE, 8)), _EIGHT_FLOATS)
            else:
                packed = _read(builder, args[1], first, ir.FloatType(), _EIGHT_FLOATS)
            ranks, weights = _look_up(builder, "ranks", _RANKS, byte), packed
            for lane in map(_INT32, range(8)):  # LLVM makes one permutation of these
                weight = builder.extract_element(packed, builder.extract_element(ranks, lane))
                weights = builder.insert_element(weights, weight, lane)
            absent = builder.icmp_signed("<", ranks, ir.Constant(_EIGHT_INTS, None))
            groups += [builder.select(absent, ir.Constant(_EIGHT_FLOATS, None), weights)] * copies.literal_value
            first = builder.add(first, builder.ctpop(byte))
        return context.make_tuple(builder, result, [_joined(builder, groups), first])

    return result(types.int64, types.int64, types.int64, int8, n_bytes, copies), generate


@intrinsic
def _store_columns(typing: Any, col: Any, k: Any, byte: Any, first_column: Any) -> Any:
    """Write 8 columns at `col[k]`, of which the first are those that `byte` marks, and return the next `k`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(_EIGHT_INTS, None), args[3], _INT32(0))
        firsts = builder.shuffle_vector(first, first, ir.Constant(_EIGHT_INTS, None))
        columns = builder.add(_look_up(builder, "set_bits", _SET_BITS, args[2]), firsts)
        builder.store(columns, builder.bitcast(builder.gep(args[0], [args[1]]), _EIGHT_INTS.as_pointer()), align=4)
        return builder.add(args[1], builder.ctpop(args[2]))

    return types.int64(col, types.int64, types.int64, types.int32), generate


@intrinsic
def _count(typing: Any, byte: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@helper
def _has_room(bits: int, pitch: int, room: int) -> bool:
    """Whether a row can be read 8 values at a time, if `room` values are left."""
    if 8 * pitch + 8 <= room:
        return True
    for i in range(pitch):
        room -= _count(_bytes_at(bits)[i])
    return room >= 8


@helper
def _careful_product(bits: int, values: int, int8: int, k: int, end: int, x: Floats, n_columns: int) -> Any:
    """One row times one sample, reading nothing but the row's own weights and their inputs, and whether it was valid."""
    result = 0.0
    for column in range(n_columns):
        if _bytes_at(bits)[column >> 3] >> (column & 7) & 1:
            if k >= end:
                return result, False
            result += (float32(_int8_at(values)[k]) if int8 else _floats_at(values)[k]) * x[column]
            k += 1
    return result, k == end


@functools.cache
def few_samples(most: int, int8: int) -> Native:
    """The product for up to `most` samples: 1, 2, 4 or 8."""
    step, item = max(4 // most, 1), 1 if int8 else 4  # Four registers of sums do not wait on each other.
    width = 8 * step * most

    def multiply_bitmap(
        part: int, parts: int, crow: Ints, bitmap: int, pitch: int, values: int, scales: Floats, bias: Floats, nnz: int,
        n_rows: int, n_columns: int, x: Floats, y: Floats, samples: int, scratch: Floats,
    ) -> int:  # fmt: skip
        inputs, unsummed = at(scratch, part * 8 * pitch * most), stack_square()
        for group in range(pitch):
            for sample in range(most):
                target, source = (group * most + sample) * 8, sample * n_columns + 8 * group
                whole = sample < samples and 8 * group + 8 <= n_columns
                store(inputs, target, load(x, source, 8) if whole else splat(0, 8))
                for i in range(n_columns - 8 * group if sample < samples and not whole else 0):
                    inputs[target + i] = x[source + i]
        for row in range(n_rows * part // parts, n_rows * (part + 1) // parts):
            start, end, bits = int64(crow[row]), int64(crow[row + 1]), bitmap + row * pitch
            if start < 0 or end > nnz:
                return 1
            k, is_safe = start, _has_room(bits, pitch, nnz - start)
            if is_safe:
                sums = splat(0, width)
                for group in range(0, pitch, step):
                    prefetch(_bytes_at(values), item * k + 1024)
                    weights, k = _spread(bits + group, values, k, int8, step, most)
                    sums = multiply_add(weights, load(inputs, 8 * most * group, width), sums)
                store(unsummed, 0, sums)
            for sample in range(samples):
                lanes = load(unsummed, 8 * sample, 8)
                for i in range(1, step):
                    lanes = multiply_add(splat(1, 8), load(unsummed, 8 * (i * most + sample), 8), lanes)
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


@Native
def unpack(part: int, parts: int, crow: Ints, bitmap: int, pitch: int, n_rows: int, col: Ints, nnz: int) -> int:
    """Write the columns of the set bits into `col`."""
    first, last = n_rows * part // parts, n_rows * (part + 1) // parts
    k, limit = int64(crow[first]), min(int64(crow[last]), nnz)
    if k < 0:
        return 1
    for row in range(first, last):
        bits = _bytes_at(bitmap + row * pitch)
        if _has_room(bitmap + row * pitch, pitch, limit - k):
            for group in range(0, pitch, 4):
                for i in range(4):
                    k = _store_columns(col, k, bits[group + i], 8 * (group + i))
        else:
            for column in range(8 * pitch):
                if bits[column >> 3] >> (column & 7) & 1:
                    if k >= limit:
                        return 1
                    col[k] = column
                    k += 1
        if k != crow[row + 1]:
            return 1
    return crow[0] != 0 or crow[n_rows] != nnz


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
        while column + 8 <= n_columns and k + 8 <= nnz:
            weights, k = _spread(bits + (column >> 3), values, k, 0, 1, 1)
            store(out, i * n_columns + column, weights)
            column += 8
        for rest in range(column, n_columns):
            is_stored = _bytes_at(bits)[rest >> 3] >> (rest & 7) & 1
            if k + is_stored > nnz:
                return 1
            out[i * n_columns + rest] = _floats_at(values)[k] if is_stored else 0
            k += is_stored
    return 0


@Native
def dequantize(
    part: int, parts: int, crow: Ints, values: int, scales: Floats, n_rows: int, out: Floats, nnz: int
) -> int:
    """Write the int8 `values` times their rows' `scales` into `out`."""
    for row in range(n_rows * part // parts, n_rows * (part + 1) // parts):
        start, end, scale = int64(crow[row]), int64(crow[row + 1]), scales[row]
        if start < 0 or end > nnz:
            return 1
        for k in range(start, end):
            out[k] = float32(_int8_at(values)[k]) * scale
    return 0
