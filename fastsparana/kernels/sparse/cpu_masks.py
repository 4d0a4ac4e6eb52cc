"""`where` with a constant, as one pass that the compiler turns into vector instructions."""

from typing import Any

from fastsparana.kernels.jit import jit


@jit
def select(mask: Any, source: Any, fill: Any, target: Any) -> None:
    for i in range(len(mask)):
        value = source[i]
        target[i] = value if mask[i] else fill


@jit
def select_in_place(mask: Any, target: Any, fill: Any) -> None:
    """`select` would fall back to scalar code for arrays that overlap."""
    for i in range(len(mask)):
        value = target[i]
        target[i] = value if mask[i] else fill
