"""Fetch the activations that a kernel will move next while it multiplies."""

# Moving activations waits for memory and does no arithmetic, and multiplying does the opposite. So a kernel lists the
# cache lines that its next moves touch, and the inner loop asks for a few of them with each row.
# A list holds its length, and then that many addresses.

from __future__ import annotations

from fastsparana.kernels.jit import Floats, Longs, helper
from fastsparana.kernels.vectors import address_of, floats_at, prefetch_for_later

MOST_LINES = 12 * 1024  # More would push the tile out of the second level.
LIST_SIZE = MOST_LINES + 8


@helper
def list_lines(ahead: Longs, corner: Floats, pitch: int, rows: int, columns: int) -> None:
    """Add the cache lines of a rectangle of a matrix to the list, as far as there is room."""
    count = ahead[0]
    for row in range(rows if columns > 0 else 0):
        start = address_of(corner) + 4 * row * pitch
        lines = min((start % 64 + 4 * columns + 63) >> 6, MOST_LINES - count)
        for line in range(lines):
            ahead[1 + count + line] = start + 64 * line
        count += lines
    ahead[0] = count


@helper
def fetch(addresses: Longs, done: int, count: int, step: int) -> int:
    """Ask for up to `step` more of the `count` lines at `addresses`, and return how many are then `done`."""
    last = min(done + step, count)
    while done < last:
        prefetch_for_later(floats_at(addresses[done]), 0)
        done += 1
    return done
