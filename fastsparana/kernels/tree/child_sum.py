"""The forward and backward passes of the child-sum Tree-LSTM, over all the levels of a batch in one call."""

# Here every row has a word and a list of children, which is empty on level 0. A row of `words` holds what a word adds
# to the input, output, update and forget gates. `forget_terms` are what each row adds to the gate that keeps its
# memory.

import numpy as np

from fastsparana.kernels.jit import jit
from fastsparana.kernels.tree.cells import CHUNK
from fastsparana.kernels.tree.gates import (
    ONE,
    add_products,
    add_scaled,
    copy,
    emit,
    forget_gradients,
    gate_gradients,
    open_gates,
    sigmoid_in_place,
)
from fastsparana.kernels.tree.products import aligned, multiply, pack, padded, start_of
from fastsparana.kernels.vectors import at


@jit
def _packed(weight: np.ndarray, transposed: bool) -> np.ndarray:
    height, width = weight.shape
    depth, n_out = (width, height) if transposed else (height, width)
    panels = aligned(depth * padded(n_out))
    pack(start_of(weight), depth, n_out, 1 if transposed else width, width if transposed else 1, start_of(panels))
    return panels


@jit
def _times(rows: np.ndarray, panels: np.ndarray, zeros: np.ndarray, out: np.ndarray) -> None:
    multiply(start_of(rows), len(rows), rows.shape[1], start_of(panels), start_of(zeros), start_of(out), out.shape[1])


@jit
def forward(layout: tuple, words: np.ndarray, weights: tuple, saved: tuple) -> None:
    """Fill `saved`, in which `summed` and `gates` start as zeros."""
    level_starts, child_starts, children, own_words = layout
    hidden, memory, summed, gates, keeps = saved
    size, h, c = hidden.shape[1], start_of(hidden), start_of(memory)
    gate_panels, forget_panels = _packed(weights[0], True), _packed(weights[1], True)
    zeros = np.zeros(gates.shape[1], np.float32)
    forget_terms = np.empty((len(hidden), padded(size)), np.float32)
    for level in range(len(level_starts) - 1):
        for first in range(level_starts[level], level_starts[level + 1], CHUNK):
            end = min(first + CHUNK, level_starts[level + 1])
            for row in range(first, end):
                for edge in range(child_starts[row], child_starts[row + 1]):
                    add_scaled(at(h, children[edge] * size), ONE, at(start_of(summed), row * size), size)
            if level:
                _times(summed[first:end], gate_panels, zeros, gates[first:end])
            for row in range(first, end):
                own, word = at(start_of(gates), row * gates.shape[1]), at(start_of(words), own_words[row] * 4 * size)
                add_scaled(word, ONE, own, 3 * size)
                open_gates(own, at(c, row * size), size)
                for edge in range(child_starts[row], child_starts[row + 1]):
                    keep, child = at(start_of(keeps), edge * size), children[edge]
                    copy(at(start_of(forget_terms), child * forget_terms.shape[1]), keep, size)
                    add_scaled(at(word, 3 * size), ONE, keep, size)
                    sigmoid_in_place(keep, size)
                    add_products(keep, at(c, child * size), at(c, row * size), size)
                emit(own, at(c, row * size), at(h, row * size), size)
            _times(hidden[first:end], forget_panels, zeros, forget_terms[first:end])


@jit
def backward(layout: tuple, weights: tuple, saved: tuple, gradients: tuple) -> None:
    """Fill `gradients`, which start as zeros except for that of the hidden states."""
    level_starts, child_starts, children, own_words = layout
    hidden, memory, _, gates, keeps = saved
    d_hidden, d_memory, d_gates, d_forget_terms, d_words = gradients
    size, c, d_h, d_c = hidden.shape[1], start_of(memory), start_of(d_hidden), start_of(d_memory)
    gate_panels, forget_panels = _packed(weights[0], False), _packed(weights[1], False)
    width = padded(size)
    zeros, scratch = np.zeros(width, np.float32), np.empty((CHUNK + 1, width), np.float32)
    for level in range(len(level_starts) - 2, -1, -1):
        for first in range(level_starts[level], level_starts[level + 1], CHUNK):
            end = min(first + CHUNK, level_starts[level + 1])
            _times(d_forget_terms[first:end], forget_panels, zeros, scratch)
            for row in range(first, end):
                start, d_word = row * size, at(start_of(d_words), own_words[row] * 4 * size)
                own, d_own = at(start_of(gates), row * gates.shape[1]), at(start_of(d_gates), 3 * start)
                add_scaled(at(start_of(scratch), (row - first) * width), ONE, at(d_h, start), size)
                gate_gradients(own, at(c, start), at(d_h, start), at(d_c, start), d_own, size)
                add_scaled(d_own, ONE, d_word, 3 * size)
                for edge in range(child_starts[row], child_starts[row + 1]):
                    child, d_keep = children[edge] * size, at(start_of(scratch), CHUNK * width)
                    keep = at(start_of(keeps), edge * size)
                    forget_gradients(keep, at(c, child), at(d_c, start), d_keep, at(d_c, child), size)
                    add_scaled(d_keep, ONE, at(d_word, 3 * size), size)
                    add_scaled(d_keep, ONE, at(start_of(d_forget_terms), child), size)
            if level:
                _times(d_gates[first:end], gate_panels, zeros, scratch)
            for row in range(first, end):
                for edge in range(child_starts[row], child_starts[row + 1]):
                    add_scaled(at(start_of(scratch), (row - first) * width), ONE, at(d_h, children[edge] * size), size)
