"""Adam's step with decoupled decay in one pass over a stack, with settings for each member."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from numba import float32
from torch import Tensor

from fastsparana.kernels.ensemble.lanes import floats_at
from fastsparana.kernels.jit import Floats, Longs, Native
from fastsparana.kernels.threads import run, threads_for
from fastsparana.kernels.vectors import at

_WORK = 32  # for an entry, in multiply-adds of a product
_TINY = float32(1e-35)  # The moments of a dead unit would decay into subnormal numbers, which are very slow.


@Native
def _step(part: int, parts: int, n: int, count: int, stacks: Longs, settings: Floats, shares: Floats) -> int:
    new_share, kept_square, new_square, zero = shares[0], shares[1], shares[2], float32(0)
    for member in range(n):
        own = at(settings, 4 * member)
        decay, rate, eps, steps = own[0], own[1], own[2], own[3] != 0
        for stack in range(count if steps else 0):
            fields = at(stacks, 5 * stack)
            start, end = fields[0] * part // parts, fields[0] * (part + 1) // parts
            offset = 4 * (member * fields[0] + start)
            weight, gradient = floats_at(fields[1] + offset), floats_at(fields[2] + offset)
            average, square = floats_at(fields[3] + offset), floats_at(fields[4] + offset)
            for i in range(end - start):
                first = average[i] + new_share * (gradient[i] - average[i])
                second = kept_square * square[i] + new_square * gradient[i] * gradient[i]
                average[i], square[i] = zero if abs(first) < _TINY else first, zero if second < _TINY else second
                weight[i] = weight[i] * decay + rate * first / (math.sqrt(second) + eps)
    return 0


def step(lists: Sequence[Sequence[Tensor]], settings: Tensor, beta1: float, beta2: float) -> None:
    """Update contiguous stacks and their moments. `lists` are the stacks, their gradients and the two moments.

    A member's row of `settings` holds its factor of decay, its signed rate and its epsilon, both corrected for bias,
    and whether it steps at all.
    """
    n, stacks, shares = len(settings), array("q"), array("f", (1 - beta1, beta2, 1 - beta2))
    for own in zip(*lists, strict=True):
        stacks.extend((own[0].numel() // n, *map(Tensor.data_ptr, own)))
    addresses = stacks.buffer_info()[0], settings.data_ptr(), shares.buffer_info()[0]
    run(_step, threads_for(n * sum(stacks[::5]) * _WORK), n, len(lists[0]), *addresses)
