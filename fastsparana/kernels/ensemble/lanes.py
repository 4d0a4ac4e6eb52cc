"""Arithmetic on explicit vectors, beyond what the other kernels need."""

from typing import Any

from llvmlite import ir
from numba import types

from fastsparana.kernels.vectors import intrinsic

INT32 = ir.IntType(32)


def in_each_lane(builder: Any, scalar: Any, width: int) -> Any:
    """The code of a vector that repeats `scalar`."""
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, width), [0] * width))


def lane_numbers(width: int) -> Any:
    return ir.Constant(ir.VectorType(INT32, width), list(range(width)))


def lanes_below(builder: Any, count: Any, width: int) -> Any:
    """The code of a mask that is set in the first `count` lanes."""
    return builder.icmp_signed("<", lane_numbers(width), in_each_lane(builder, builder.trunc(count, INT32), width))


@intrinsic
def first_lanes(typing: Any, a: Any, count: Any) -> Any:
    """`a`, with zeros from lane `count` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(lanes_below(builder, args[1], a.width), args[0], ir.Constant(args[0].type, None))

    return a(a, types.int64), generate


@intrinsic
def plus(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def minus(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fsub(*args)


@intrinsic
def times(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def zero_unless_positive(typing: Any, a: Any, sign: Any) -> Any:
    """`a`, with zeros where `sign` is zero or less. A NaN in `sign` lets `a` pass, as in torch's ReLU."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered("<=", args[1], zeros), zeros, args[0])

    return a(a, sign), generate


@intrinsic
def floats_at(typing: Any, address: Any) -> Any:
    """The pointer to the floats at `address`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate
