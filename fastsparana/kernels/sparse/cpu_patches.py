"""The forward pass of a convolution on channels-last images."""

# In planes, a tap's shift puts nearly every load across two cache lines. Here the outputs are cut into small patches, and
# each lane of a vector holds another patch. A tap then shifts by whole vectors, and a patch's sums fill the registers.
# The inputs of a few channels are transposed into the first-level cache just before all the rows use them.

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import float32, int64, types, uint64

from fastsparana.kernels.jit import Floats, Ints, Longs, Native, helper
from fastsparana.kernels.sparse.cpu_products import rows_are_valid
from fastsparana.kernels.sparse.cpu_tiles import share
from fastsparana.kernels.vectors import (
    LANES,
    address_of,
    at,
    call_llvm,
    given,
    intrinsic,
    opaque,
    prefetch,
    splat,
    splatted,
    store,
    transposed,
    Vector,
)

_INT64, _FLOATS = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)


class Patch(NamedTuple):
    """A rectangle of pixels. Patch `(i, j)` of an image starts at `(i * down - top, j * across - left)`."""

    height: int
    width: int
    down: int
    across: int
    top: int = 0
    left: int = 0

    @property
    def area(self) -> int:
        return self.height * self.width


def _vector_at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _FLOATS.as_pointer())


def _mover(to_lines: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        addresses = (builder.load(builder.gep(args[0], [_INT64(i)])) for i in range(LANES))
        pixels = [_vector_at(builder, builder.inttoptr(each, args[2].type), args[1]) for each in addresses]
        lines = [_vector_at(builder, args[2], builder.mul(args[3], _INT64(i))) for i in range(LANES)]
        sources, targets = (pixels, lines) if to_lines else (lines, pixels)
        rows = transposed(builder, [builder.load(each, align=4) for each in sources])
        for row, target in zip(rows, targets, strict=True):
            builder.store(row, target, align=4)

    return intrinsic(
        lambda typing, pixels, channel, lines, pitch: (types.void(pixels, types.int64, lines, types.int64), generate)
    )


# Transpose `LANES` channels of the pixels at `LANES` addresses into lines that are `pitch` apart, or back.
_to_lines, _to_pixels = map(_mover, (True, False))


def _patch_arithmetic(spots: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Intrinsics for a register of sums at each of the vectors `spots` of the input patch."""
    sums_type = types.UniTuple(Vector(LANES), len(spots))

    @intrinsic
    def load_sums(typing: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            places = (_vector_at(builder, args[0], _INT64(i * LANES)) for i in range(len(spots)))
            return context.make_tuple(builder, sums_type, [builder.load(each, align=4) for each in places])

        return sums_type(pointer), generate

    @intrinsic
    def add_products(typing: Any, sums: Any, weight: Any, line: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            factor, line, results = splatted(builder, args[1], LANES), opaque(builder, args[2]), []
            for i, spot in enumerate(spots):
                inputs = builder.load(_vector_at(builder, line, _INT64(spot * LANES)), align=4)
                operands = (factor, inputs, builder.extract_value(args[0], i))
                results.append(call_llvm(builder, f"fmuladd.v{LANES}f32", _FLOATS, *operands))
            return context.make_tuple(builder, sums_type, results)

        return sums_type(sums, types.float32, line), generate

    @intrinsic
    def store_sums(typing: Any, pointer: Any, sums: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            for i in range(len(spots)):
                builder.store(builder.extract_value(args[1], i), _vector_at(builder, args[0], _INT64(i * LANES)), 4)

        return types.void(pointer, sums), generate

    return load_sums, add_products, store_sums


@helper
def _locate(
    pixels: Longs, images: Floats, outside: Floats, layout: Longs, tile: int, count: int, rows: int, columns: int
) -> None:
    """Write the address of each pixel of the tile's patches, or `outside` for one that the images do not have."""
    height, width, channels, patch_height, patch_width = layout[0], layout[1], layout[2], layout[3], layout[4]
    for lane in range(LANES):
        patch = tile * LANES + lane
        image = patch // (rows * columns)
        top, left = patch // columns % rows * layout[5] - layout[7], patch % columns * layout[6] - layout[8]
        for i in range(patch_height):
            for j in range(patch_width):
                inside = image < count and uint64(top + i) < uint64(height) and uint64(left + j) < uint64(width)
                pixel = at(images, ((image * height + top + i) * width + left + j) * channels) if inside else outside
                pixels[(i * patch_width + j) * LANES + lane] = address_of(pixel)


@functools.cache
def patches_forward(spots: tuple[int, ...]) -> Native:
    """The convolution for patches whose outputs have their first tap at the `spots` of the input patch.

    `layouts` holds the height, the width, the channels and the `Patch` of the inputs, and then those of the outputs.
    """
    load_sums, add_products, store_sums = _patch_arithmetic(spots)
    size = len(spots) * LANES

    def multiply_patches(
        part: int, parts: int, crow: Ints, col: Ints, values: Floats, bias: Floats, nnz: int, offsets: Longs,
        taps: int, x: Floats, y: Floats, count: int, rows: int, columns: int, layouts: Longs, block: int, room: int,
        scratch: Floats, cursors: Ints, addresses: Longs,
    ) -> int:  # fmt: skip
        channels, n_rows, pitch = layouts[2], layouts[11], layouts[3] * layouts[4] * LANES
        lines = at(scratch, part * room + LANES * pitch)  # The last square moves back to fit, into this margin.
        sums = at(lines, block * pitch)
        zeros, unused = at(sums, n_rows * size), at(sums, n_rows * size + channels)
        own_cursors, inputs = at(cursors, part * (n_rows + 16)), at(addresses, part * (pitch + size))
        outputs = at(inputs, pitch)
        for channel in range(channels):
            zeros[channel] = 0
        if not rows_are_valid(crow, 0, n_rows, nnz):
            return 1
        tiles = (count * rows * columns + LANES - 1) // LANES
        for tile in range(tiles):
            first, last = share(part, parts, tiles, tile, n_rows // LANES)
            if first >= last:
                continue
            first, last = first * LANES, n_rows if last == n_rows // LANES else last * LANES
            _locate(inputs, x, zeros, layouts, tile, count, rows, columns)
            _locate(outputs, y, unused, at(layouts, 9), tile, count, rows, columns)
            for low in range(0, channels, block):
                high = min(low + block, channels)
                for channel in range(low, high, LANES):
                    start = min(channel, channels - LANES)
                    for i in range(0, pitch, LANES):
                        _to_lines(at(inputs, i), start, at(lines, (start - low) * pitch + i), pitch)
                source, lowest, span = at(lines, -low * pitch), low * taps, uint64((high - low) * taps)
                for row in range(first, last):
                    own = at(sums, row * size)
                    if low == 0:
                        k, later = int64(crow[row]), crow[min(row + 4, last)]
                        shift = splat(bias[row] if given(bias) else float32(0), LANES)
                        for i in range(0, size, LANES):
                            store(own, i, shift)
                    else:
                        k, later = int64(own_cursors[row]), own_cursors[row + 4]
                    for i in range(0, 32, 16):
                        prefetch(col, later + i)
                        prefetch(values, later + i)
                    results, end = load_sums(own), crow[row + 1]
                    while k < end and uint64(col[k] - lowest) < span:
                        results = add_products(results, values[k], at(source, offsets[col[k]]))
                        k += 1
                    store_sums(own, results)
                    own_cursors[row] = k
                    if high == channels and k != end:
                        return 1
            for i in range(0, size, LANES):
                for row in range(first, last, LANES):
                    start = min(row, last - LANES)
                    _to_pixels(at(outputs, i), start, at(sums, start * size + i), size)
        return 0

    return Native(multiply_patches, "_".join(map(str, spots)))
