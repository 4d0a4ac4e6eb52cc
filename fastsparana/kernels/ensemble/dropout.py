"""Dropout whose mask is a hash of each entry's position, so that it is cheap to draw and need not be kept."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import float32, types
from torch import Tensor

from fastsparana.kernels.ensemble.lanes import INT32, in_each_lane, lane_numbers, times
from fastsparana.kernels.jit import Floats, Longs, Native, helper
from fastsparana.kernels.threads import run, threads_for
from fastsparana.kernels.vectors import LANES, Vector, at, intrinsic, load, stack_square, store

_WORK = 16  # for an entry, in multiply-adds of a product


@intrinsic
def _factors(typing: Any, position: Any, key: Any, limit: Any, scale: Any) -> Any:
    """For the entries from `position` on, `scale` where their 24 bits of hash reach `limit`, and zero elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def spread(number: Any) -> Any:
            return in_each_lane(
                builder, INT32(number) if isinstance(number, int) else builder.trunc(number, INT32), LANES
            )

        position, key, limit, scale = args
        bits = builder.add(spread(builder.add(position, key)), lane_numbers(LANES))
        salts = spread(0), spread(builder.lshr(key, key.type(31))), spread(0)
        for shift, salt, odd in zip((16, 15, 15), salts, (0x21F0AAAD, 0x735A2D97, 0x1E3779B1), strict=True):
            bits = builder.mul(builder.xor(builder.xor(bits, builder.lshr(bits, spread(shift))), salt), spread(odd))
        scales = in_each_lane(builder, scale, LANES)
        is_kept = builder.icmp_signed(">=", builder.lshr(bits, spread(8)), spread(limit))
        return builder.select(is_kept, scales, ir.Constant(scales.type, None))

    return Vector(LANES)(types.int64, types.int64, types.int64, types.float32), generate


@helper
def drop_lines(source: Floats, target: Floats, lines: int, length: int, pitch: int, rate: float, key: int) -> None:
    """Apply the mask of `key` to `lines` lines of whole vectors."""
    limit, scale = int(rate * 2.0**24), float32(1 / (1 - rate) if rate < 1 else 0)
    for line in range(lines):
        for i in range(line * pitch, line * pitch + length, LANES):
            store(target, i, times(load(source, i, LANES), _factors(i, key, limit, scale)))


@Native
def _drop(part: int, parts: int, n: int, size: int, x: Floats, y: Floats, rates: Floats, keys: Longs) -> int:
    whole, rest = size // LANES * LANES, stack_square()
    for member in range(n * part // parts, n * (part + 1) // parts):
        source, target = at(x, member * size), at(y, member * size)
        drop_lines(source, target, 1, whole, 0, rates[member], keys[member])
        for i in range(LANES):
            rest[i] = source[whole + i] if whole + i < size else 0
        drop_lines(rest, rest, 1, LANES, 0, rates[member], keys[member] + whole)
        for i in range(size - whole):
            target[whole + i] = rest[i]
    return 0


def drop(x: Tensor, rates: Sequence[float], keys: Tensor) -> Tensor:
    """The stack `x`, with each member's rate and the mask of its 62-bit key."""
    x, y, numbers = x.contiguous(), x.new_empty(x.shape), array("f", rates)
    addresses = x.data_ptr(), y.data_ptr(), numbers.buffer_info()[0], keys.data_ptr()
    run(_drop, threads_for(x.numel() * _WORK), x.shape[0], x.numel() // x.shape[0], *addresses)
    return y
