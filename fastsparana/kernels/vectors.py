"""Explicit float32 vectors and raw pointers for Numba.

A vector may be wider than a register: LLVM spreads it over as many as the instruction set needs.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512f" in FEATURES else 8

intrinsic: Any = extending.intrinsic  # its declared type keeps the first parameter, which callers do not pass

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def call_llvm(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args, **flags)


def shuffled(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def splatted(builder: Any, scalar: Any, width: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, width), None), scalar, _INT32(0))
    return shuffled(builder, vector, vector, [0] * width)


def joined(builder: Any, vectors: list[Any]) -> Any:
    """One vector of a number of `vectors` that is a power of two."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [shuffled(builder, a, b, lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def opaque(builder: Any, pointer: Any) -> Any:
    """`pointer`, worked out once for all the loads from it, since an indexed operand costs x86 an extra step."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def _vector_pointer(builder: Any, pointer: Any, index: Any, width: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(_FLOAT, width).as_pointer())


def _load(builder: Any, pointer: Any, index: Any, width: int) -> Any:
    return builder.load(_vector_pointer(builder, pointer, index, width), align=4)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _total(builder: Any, vector: Any) -> Any:
    name = f"vector.reduce.fadd.v{vector.type.count}f32"
    return call_llvm(builder, name, _FLOAT, _FLOAT(-0.0), vector, fastmath=("reassoc",))


@intrinsic(prefer_literal=True)
def splat(typing: Any, scalar: Any, width: Any) -> Any:
    """`scalar` in each of `width` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return splatted(builder, args[0], width.literal_value)

    return Vector(width.literal_value)(types.float32, width), generate


@intrinsic(prefer_literal=True)
def load(typing: Any, pointer: Any, index: Any, width: Any) -> Any:
    """`pointer[index : index + width]`, at any alignment."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, args[0], args[1], width.literal_value)

    return Vector(width.literal_value)(pointer, types.int64, width), generate


@intrinsic(prefer_literal=True)
def load_line(typing: Any, pointer: Any, index: Any, width: Any) -> Any:
    """`load` for many registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, opaque(builder, builder.gep(args[0], [args[1]])), _INT64(0), width.literal_value)

    return Vector(width.literal_value)(pointer, types.int64, width), generate


@intrinsic(prefer_literal=True)
def load_evens(typing: Any, pointer: Any, index: Any, width: Any) -> Any:
    """`pointer[index : index + 2 * width - 1 : 2]`."""
    lanes = width.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (_load(builder, args[0], builder.add(args[1], _INT64(first)), lanes) for first in (0, lanes - 1))
        return shuffled(builder, low, high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])

    return Vector(lanes)(pointer, types.int64, width), generate


@intrinsic
def store(typing: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_pointer(builder, args[0], args[1], vector.width), align=4)

    return types.void(pointer, types.int64, vector), generate


@intrinsic(prefer_literal=True)
def gather(typing: Any, pointer: Any, indices: Any, first: Any, width: Any) -> Any:
    """`pointer[indices[first : first + width]]`. Gather instructions are slower than this on many processors."""
    lanes = width.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.Constant(ir.VectorType(_FLOAT, lanes), None)
        for lane in range(lanes):
            index = builder.load(builder.gep(args[1], [builder.add(args[2], _INT64(lane))]))
            vector = builder.insert_element(vector, builder.load(builder.gep(args[0], [index])), _INT32(lane))
        return vector

    return Vector(lanes)(pointer, indices, types.int64, width), generate


@intrinsic(prefer_literal=True)
def all_within(typing: Any, indices: Any, first: Any, low: Any, size: Any, width: Any) -> Any:
    """Whether all of `indices[first : first + width]` are in `range(low, low + size)`."""
    lanes = width.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.bitcast(builder.gep(args[0], [args[1]]), ir.VectorType(_INT32, lanes).as_pointer())
        distances = builder.sub(builder.load(pointer, align=4), splatted(builder, args[2], lanes))
        within = builder.icmp_unsigned("<", distances, splatted(builder, args[3], lanes))
        return call_llvm(builder, f"vector.reduce.and.v{lanes}i1", ir.IntType(1), within)

    return types.boolean(indices, types.int64, types.int32, types.int32, width), generate


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can."""
    return a(a, b, c), lambda context, builder, signature, args: _multiply_add(builder, *args)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes."""
    return types.float32(vector), lambda context, builder, signature, args: _total(builder, args[0])


@intrinsic
def lane_dots(typing: Any, a: Any, b: Any) -> Any:
    """`a * b`, summed down to `LANES` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = None
        for first in range(0, a.width, LANES):
            left, right = (shuffled(builder, each, each, range(first, first + LANES)) for each in args)
            sums = builder.fmul(left, right) if sums is None else _multiply_add(builder, left, right, sums)
        return sums

    return Vector(LANES)(a, b), generate


# Squares of 4 are transposed inside 128-bit lanes, where shuffles are cheapest, and then moved whole.
_TRANSPOSE_STAGES = [(2, 1, 4), (1, 1, 4), *((distance, 4, LANES) for distance in (8, 4) if distance < LANES)]


def _interleave(builder: Any, a: Any, b: Any, block: int, group: int) -> list[Any]:
    """Two rows with the `block`-lane pieces of `a` and `b` in turn, within each `group` of lanes."""
    lanes = [
        start + piece + side + lane
        for start in range(0, LANES, group)
        for piece in range(0, group // 2, block)
        for side in (0, LANES)
        for lane in range(block)
    ]
    return [shuffled(builder, a, b, (each + shift for each in lanes)) for shift in (0, group // 2)]


def transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """The columns of `LANES` `rows` of `LANES` floats."""
    rows = list(rows)
    for distance, *pieces in _TRANSPOSE_STAGES:
        for i in (i for i in range(LANES) if not i & distance):
            rows[i], rows[i + distance] = _interleave(builder, rows[i], rows[i + distance], *pieces)
    return rows


@intrinsic
def transpose_square(typing: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> Any:
    """Transpose `LANES` rows of `LANES` floats through registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = [_load(builder, args[0], builder.mul(args[1], _INT64(i)), LANES) for i in range(LANES)]
        for i, row in enumerate(transposed(builder, rows)):
            builder.store(row, _vector_pointer(builder, args[2], builder.mul(args[3], _INT64(i)), LANES), align=4)

    return types.void(source, types.int64, target, types.int64), generate


@intrinsic
def row_totals(typing: Any, square: Any) -> Any:
    """The sum of each of `LANES` rows of `LANES` floats: a transposition that adds its rows up as it goes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = {i: _load(builder, args[0], _INT64(i * LANES), LANES) for i in range(LANES)}
        for distance, *pieces in _TRANSPOSE_STAGES:
            firsts = [i for i in rows if not i & distance]
            rows = {i: builder.fadd(*_interleave(builder, rows[i], rows[i + distance], *pieces)) for i in firsts}
        return rows[0]

    return Vector(LANES)(square), generate


@intrinsic
def stack_square(typing: Any) -> Any:
    """Room for `LANES` rows of `LANES` floats, until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, ir.VectorType(_FLOAT, LANES), LANES), _FLOAT.as_pointer())

    return types.CPointer(types.float32)(), generate


@intrinsic
def at(typing: Any, pointer: Any, index: Any) -> Any:
    """The pointer to `pointer[index]`."""
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether `pointer` is not null."""
    return types.boolean(pointer), lambda context, builder, signature, args: cgutils.is_not_null(builder, args[0])


def _prefetcher(locality: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(locality), _INT32(1))

    return intrinsic(lambda typing, pointer, index: (types.void(pointer, types.int64), generate))


# Ask for the cache line of `pointer[index]`, which need not exist, for the first level or for the second alone.
prefetch, prefetch_for_later = map(_prefetcher, (3, 2))


def pointer_to(item: Any) -> Any:
    """An intrinsic that makes a pointer to the Numba type `item` of an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda typing, address: (types.CPointer(item)(types.int64), generate))


floats_at = pointer_to(types.float32)


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], _INT64)


@intrinsic
def atomic_add(typing: Any, pointer: Any, amount: Any) -> Any:
    """Add to `pointer[0]`, and return what it held before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "seq_cst")

    return types.int64(pointer, types.int64), generate


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the `Native` function at `address` with a tuple of pointers and int64."""
    if not all(isinstance(each, types.CPointer) or types.unliteral(each) == types.int64 for each in arguments):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        function = ir.FunctionType(_INT64, [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.int64(types.int64, arguments), generate


@intrinsic(prefer_literal=True)
def call_with_array(typing: Any, address: Any, first: Any, rest: Any, count: Any) -> Any:
    """Call the function at `address` with `first` and `rest[:count]`. In C, surplus arguments are ignored."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [args[1], *(builder.load(builder.gep(args[2], [_INT64(i)])) for i in range(count.literal_value))]
        function = ir.FunctionType(_INT64, [_INT64] * len(values))
        return builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.int64(types.int64, types.int64, rest, count), generate
