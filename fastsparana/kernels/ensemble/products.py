"""A dense matrix product whose right factor has padded rows, so that neither factor needs packing."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastsparana.kernels.ensemble.lanes import INT32, in_each_lane, lanes_below
from fastsparana.kernels.jit import Floats, Native
from fastsparana.kernels.vectors import LANES, at, given, intrinsic

_ROWS, _VECTORS = 6, 4 if LANES == 16 else 2  # of a tile of the result, which fills the registers
_VECTOR, _INT64 = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)


@intrinsic(prefer_literal=True)
def _tile(typing: Any, vectors: Any, operands: Any) -> Any:
    """`product` for at most `_ROWS` rows and as many columns as `vectors` vectors hold."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, a_row, a_step, b, b_pitch, c, c_pitch, rows, depth, columns, bias, adds, ahead = cgutils.unpack_tuple(
            builder, args[1]
        )
        count, zeros = min(vectors.literal_value, _VECTORS), ir.Constant(_VECTOR, None)

        def llvm(name: str, result: Any, *values: Any) -> Any:
            kind = ir.FunctionType(result, [each.type for each in values])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)

        def places(matrix: Any, row: Any, pitch: Any) -> list[Any]:
            start = builder.bitcast(builder.gep(matrix, [builder.mul(row, pitch)]), _VECTOR.as_pointer())
            return [builder.gep(start, [_INT64(i)]) for i in range(count)]

        def fetch(pointer: Any, locality: int) -> None:
            address = builder.bitcast(pointer, cgutils.voidptr_t)
            llvm("prefetch.p0", ir.VoidType(), address, INT32(0), INT32(locality), INT32(1))

        # A row past the end repeats the first, and is not stored.
        exist = [builder.icmp_signed("<", _INT64(i), rows) for i in range(_ROWS)]
        numbers = [builder.select(exists, _INT64(i), _INT64(0)) for i, exists in enumerate(exist)]
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in range(count)] for _ in numbers]
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            for number, own in zip(numbers, sums, strict=True):
                for total in own:
                    builder.store(in_each_lane(builder, builder.load(builder.gep(bias, [number])), LANES), total)
        for number in numbers:
            for place in places(c, number, c_pitch):
                fetch(place, 2)
        starts = [builder.gep(a, [builder.mul(number, a_row)]) for number in numbers]
        with cgutils.for_range(builder, depth) as loop:
            line = [builder.load(place, align=4) for place in places(b, loop.index, b_pitch)]
            fetch(builder.gep(ahead, [builder.mul(loop.index, _INT64(8))]), 2)
            for start, own in zip(starts, sums, strict=True):
                factor = in_each_lane(
                    builder, builder.load(builder.gep(start, [builder.mul(loop.index, a_step)])), LANES
                )
                for vector, total in zip(line, own, strict=True):
                    builder.store(llvm(f"fmuladd.v{LANES}f32", _VECTOR, factor, vector, builder.load(total)), total)

        rest = builder.sub(columns, _INT64((count - 1) * LANES))
        mask = lanes_below(builder, rest, LANES)

        def write(is_added: bool, is_cut: bool) -> None:
            for i, own in enumerate(sums):
                with builder.if_then(exist[i], likely=True):
                    for j, (place, total) in enumerate(zip(places(c, _INT64(i), c_pitch), own, strict=True)):
                        value = builder.load(total)
                        if is_cut and j == count - 1:
                            old = llvm(f"masked.load.v{LANES}f32.p0", _VECTOR, place, INT32(4), mask, zeros)
                            llvm(
                                f"masked.store.v{LANES}f32.p0",
                                ir.VoidType(),
                                builder.fadd(value, old),
                                place,
                                INT32(4),
                                mask,
                            )
                        else:
                            builder.store(
                                builder.fadd(value, builder.load(place, align=4)) if is_added else value, place, align=4
                            )

        with builder.if_else(cgutils.is_not_null(builder, adds)) as (adding, storing):
            # A masked store is slow on AMD's AVX2.
            with adding, builder.if_else(builder.icmp_signed("<", rest, _INT64(LANES))) as (cut, whole):
                with cut:
                    write(True, True)
                with whole:
                    write(True, False)
            with storing:
                write(False, False)

    return types.void(vectors, operands), generate


@Native
def product(
    a: Floats, a_row: int, a_step: int, b: Floats, b_pitch: int, c: Floats, c_pitch: int, rows: int, depth: int,
    columns: int, bias: Floats, adds: int, ahead: Floats, ahead_size: int,
) -> int:  # fmt: skip
    """Write `a @ b`, plus a `bias` for each row, to `c` in whole vectors, or with `adds` add just its `columns`.

    Meanwhile fetch the floats at `ahead`, which the caller needs next.
    """
    vectors, fetched = (columns + LANES - 1) // LANES, 0
    panels = (vectors + _VECTORS - 1) // _VECTORS
    for panel in range(panels):
        first, end = vectors * panel // panels * LANES, vectors * (panel + 1) // panels * LANES
        for row in range(0, rows, _ROWS):
            operands = (
                at(a, row * a_row), a_row, a_step, at(b, first), b_pitch, at(c, row * c_pitch + first), c_pitch,
                rows - row, depth, columns - first, at(bias, row if given(bias) else 0), adds,
                at(ahead, fetched) if fetched < ahead_size else b,
            )  # fmt: skip
            fetched += 8 * depth
            if end - first == LANES:
                _tile(1, operands)
            elif _VECTORS == 2 or end - first == 2 * LANES:
                _tile(2, operands)
            elif end - first == 3 * LANES:
                _tile(3, operands)
            else:
                _tile(4, operands)
    return 0
