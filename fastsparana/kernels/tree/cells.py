"""The forward and backward passes of the binary cells, over all the levels of a batch in one call."""

# Every cell multiplies a parent's `pair` of children by one matrix to get its `gates`, and differs in what follows:
# RvNN has `size` gates; RNTN has those and then a row of `2 * size` for each output; the LSTM has input, output,
# update, forget left and forget right. Parent `p` is row `n_words + p` of the states.

import numpy as np

from fastsparana.kernels.jit import jit
from fastsparana.kernels.tree.gates import (
    ONE,
    add_products,
    add_quadratic,
    add_scaled,
    copy,
    emit,
    forget_gradients,
    gate_gradients,
    open_gates,
    outer,
    sigmoid_in_place,
    tanh_gradient,
    tanh_in_place,
)
from fastsparana.kernels.tree.products import multiply, pack, start_of
from fastsparana.kernels.vectors import at

RVNN, RNTN, LSTM = range(3)
CHUNK = 48  # parents taken through all the steps together, while their gates are in the cache


@jit
def lstm_leaves(gates: np.ndarray, hidden: np.ndarray, memory: np.ndarray) -> None:
    """Activate the words' `gates` in place, and fill the first rows of the states."""
    size = hidden.shape[1]
    for row in range(len(gates)):
        own, own_memory = at(start_of(gates), row * 3 * size), at(start_of(memory), row * size)
        open_gates(own, own_memory, size)
        emit(own, own_memory, at(start_of(hidden), row * size), size)


@jit
def lstm_leaves_backward(
    gates: np.ndarray, memory: np.ndarray, d_hidden: np.ndarray, d_memory: np.ndarray, d_gates: np.ndarray
) -> None:
    size = memory.shape[1]
    for row in range(len(gates)):
        own, d_own = at(start_of(gates), row * 3 * size), at(start_of(d_gates), row * 3 * size)
        d_h, d_c = at(start_of(d_hidden), row * size), at(start_of(d_memory), row * size)
        gate_gradients(own, at(start_of(memory), row * size), d_h, d_c, d_own, size)


@jit
def forward(
    kind: int,
    level_starts: np.ndarray,
    children: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    panels: np.ndarray,
    hidden: np.ndarray,
    memory: np.ndarray,
    pairs: np.ndarray,
    gates: np.ndarray,
) -> None:
    """Fill the parents' rows of `hidden` and `memory`, and keep their `pairs` and `gates` for the backward pass."""
    size, width, n_words = hidden.shape[1], gates.shape[1], level_starts[0]
    h, c, all_pairs, all_gates = start_of(hidden), start_of(memory), start_of(pairs), start_of(gates)
    pack(start_of(weight), 2 * size, len(weight), 1, 2 * size, start_of(panels))
    for level in range(len(level_starts) - 1):
        level_end = level_starts[level + 1] - n_words
        for first in range(level_starts[level] - n_words, level_end, CHUNK):
            end = min(first + CHUNK, level_end)
            for edge in range(2 * first, 2 * end):
                copy(at(h, children[edge] * size), at(all_pairs, edge * size), size)
            inputs, out = at(all_pairs, first * 2 * size), at(all_gates, first * width)
            multiply(inputs, end - first, 2 * size, start_of(panels), start_of(bias), out, width)
            for parent in range(first, end):
                own, row = at(all_gates, parent * width), (n_words + parent) * size
                if kind == LSTM:
                    open_gates(own, at(c, row), size)
                    sigmoid_in_place(at(own, 3 * size), 2 * size)
                    for side in range(2):
                        child = at(c, children[2 * parent + side] * size)
                        add_products(at(own, (3 + side) * size), child, at(c, row), size)
                    emit(own, at(c, row), at(h, row), size)
                else:
                    copy(own, at(h, row), size)
                    if kind == RNTN:
                        add_quadratic(at(own, size), at(all_pairs, parent * 2 * size), at(h, row), size)
            if kind != LSTM:
                tanh_in_place(at(h, (n_words + first) * size), (end - first) * size)


@jit
def backward(
    kind: int,
    level_starts: np.ndarray,
    children: np.ndarray,
    weight: np.ndarray,
    panels: np.ndarray,
    hidden: np.ndarray,
    memory: np.ndarray,
    pairs: np.ndarray,
    gates: np.ndarray,
    d_hidden: np.ndarray,
    d_memory: np.ndarray,
    d_gates: np.ndarray,
    d_pairs: np.ndarray,
) -> None:
    """Carry `d_hidden` down to the words in place, and fill `d_gates`. `d_pairs` is `CHUNK + 1` rows of zeros."""
    size, width, n_words = hidden.shape[1], gates.shape[1], level_starts[0]
    n_gates, pair_width = len(weight), d_pairs.shape[1]
    c, d_h, d_c, all_d_gates = start_of(memory), start_of(d_hidden), start_of(d_memory), start_of(d_gates)
    no_bias = at(start_of(d_pairs), CHUNK * pair_width)
    pack(start_of(weight), n_gates, 2 * size, 2 * size, 1, start_of(panels))
    for level in range(len(level_starts) - 2, -1, -1):
        level_end = level_starts[level + 1] - n_words
        for first in range(level_starts[level] - n_words, level_end, CHUNK):
            end = min(first + CHUNK, level_end)
            for parent in range(first, end):
                own, d_own = at(start_of(gates), parent * width), at(all_d_gates, parent * n_gates)
                row = (n_words + parent) * size
                if kind == LSTM:
                    gate_gradients(own, at(c, row), at(d_h, row), at(d_c, row), d_own, size)
                    for side in range(2):
                        gate, child = (3 + side) * size, children[2 * parent + side] * size
                        keep, d_keep = at(own, gate), at(d_own, gate)
                        forget_gradients(keep, at(c, child), at(d_c, row), d_keep, at(d_c, child), size)
                else:
                    tanh_gradient(at(start_of(hidden), row), at(d_h, row), d_own, size)
                    if kind == RNTN:
                        outer(d_own, size, at(start_of(pairs), parent * 2 * size), 2 * size, at(d_own, size))
            inputs = at(all_d_gates, first * n_gates)
            multiply(inputs, end - first, n_gates, start_of(panels), no_bias, start_of(d_pairs), pair_width)
            for parent in range(first, end):
                d_pair = at(start_of(d_pairs), (parent - first) * pair_width)
                for k in range(size if kind == RNTN else 0):
                    products = at(start_of(gates), parent * width + size + 2 * size * k)
                    add_scaled(products, all_d_gates[parent * n_gates + k], d_pair, 2 * size)
                for side in range(2):
                    add_scaled(at(d_pair, side * size), ONE, at(d_h, children[2 * parent + side] * size), size)
