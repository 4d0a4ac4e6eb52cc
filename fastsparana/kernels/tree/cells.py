"""The forward and backward passes of the binary cells, over all the levels of a batch in one call."""

# Every cell multiplies a parent's `pair` of children by one matrix to get its `gates`, and differs in what follows:
# RvNN has `size` gates; RNTN has those and then a row of `2 * size` for each output; the LSTM has input, output,
# update, forget left and forget right. Parent `p` is row `n_words + p` of the states.

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsparana.kernels.jit import jit
from fastsparana.kernels.tree import node
from fastsparana.kernels.tree.products import as_arrays, multiply, packed, padded, start_of, weight_gradient, widened
from fastsparana.kernels.vectors import at

RVNN, RNTN, LSTM = range(3)
CHUNK = 48  # parents taken through all the steps together, while their gates are in the cache


@jit
def _forward(kind: int, layout: tuple, weight: np.ndarray, bias: np.ndarray, saved: tuple) -> None:
    """Fill `saved`, which starts with the words' states, or with their gates, which are activated in place."""
    (level_starts, children), (leaves, hidden, memory, pairs, gates) = layout, saved
    size, width, n_words = hidden.shape[1], gates.shape[1], level_starts[0]
    h, c, all_pairs = start_of(hidden), start_of(memory), start_of(pairs)
    for word in range(n_words):
        own, row = at(start_of(leaves), word * leaves.shape[1]), word * size
        if kind == LSTM:
            node.open_gates(own, at(c, row), size)
            node.emit(own, at(c, row), at(h, row), size)
        else:
            node.copy(own, at(h, row), size)
    panels, padded_bias = packed(weight, True), widened(bias, width)
    for level in range(len(level_starts) - 1):
        level_end = level_starts[level + 1] - n_words
        for first in range(level_starts[level] - n_words, level_end, CHUNK):
            end = min(first + CHUNK, level_end)
            for edge in range(2 * first, 2 * end):
                node.copy(at(h, children[edge] * size), at(all_pairs, edge * size), size)
            multiply(pairs[first:end], panels, padded_bias, gates[first:end])
            for parent in range(first, end):
                own, row = at(start_of(gates), parent * width), (n_words + parent) * size
                if kind == LSTM:
                    node.open_gates(own, at(c, row), size)
                    node.sigmoid_in_place(at(own, 3 * size), 2 * size)
                    for side in range(2):
                        child = at(c, children[2 * parent + side] * size)
                        node.add_products(at(own, (3 + side) * size), child, at(c, row), size)
                    node.emit(own, at(c, row), at(h, row), size)
                else:
                    node.copy(own, at(h, row), size)
                    if kind == RNTN:
                        node.add_quadratic(at(own, size), at(all_pairs, parent * 2 * size), at(h, row), size)
            if kind != LSTM:
                node.tanh_in_place(at(h, (n_words + first) * size), (end - first) * size)


@jit
def _backward(kind: int, layout: tuple, weight: np.ndarray, saved: tuple, gradients: tuple) -> None:
    """Carry the gradients of the states down to the words in place, and fill those of the gates."""
    (level_starts, children), (leaves, hidden, memory, pairs, gates) = layout, saved
    d_leaves, d_hidden, d_memory, d_gates = gradients
    size, width, n_words, n_gates = hidden.shape[1], gates.shape[1], level_starts[0], len(weight)
    c, d_h, d_c, pair_width = start_of(memory), start_of(d_hidden), start_of(d_memory), padded(2 * size)
    panels, no_bias = packed(weight, False), np.zeros(pair_width, np.float32)
    d_pairs = np.empty((CHUNK, pair_width), np.float32)
    for level in range(len(level_starts) - 2, -1, -1):
        level_end = level_starts[level + 1] - n_words
        for first in range(level_starts[level] - n_words, level_end, CHUNK):
            end = min(first + CHUNK, level_end)
            for parent in range(first, end):
                own, d_own = at(start_of(gates), parent * width), at(start_of(d_gates), parent * n_gates)
                row = (n_words + parent) * size
                if kind == LSTM:
                    node.gate_gradients(own, at(c, row), at(d_h, row), at(d_c, row), d_own, size)
                    for side in range(2):
                        gate, child = (3 + side) * size, children[2 * parent + side] * size
                        keep, d_keep = at(own, gate), at(d_own, gate)
                        node.forget_gradients(keep, at(c, child), at(d_c, row), d_keep, at(d_c, child), size)
                else:
                    node.tanh_gradient(at(start_of(hidden), row), at(d_h, row), d_own, size)
                    if kind == RNTN:
                        node.outer(d_own, size, at(start_of(pairs), parent * 2 * size), 2 * size, at(d_own, size))
            multiply(d_gates[first:end], panels, no_bias, d_pairs)
            for parent in range(first, end):
                d_pair = at(start_of(d_pairs), (parent - first) * pair_width)
                for k in range(size if kind == RNTN else 0):
                    products = at(start_of(gates), parent * width + size + 2 * size * k)
                    node.add_scaled(products, d_gates[parent, k], d_pair, 2 * size)
                for side in range(2):
                    node.add(at(d_pair, side * size), at(d_h, children[2 * parent + side] * size), size)
    for word in range(n_words if kind == LSTM else 0):
        own, d_own, row = at(start_of(leaves), word * 3 * size), at(start_of(d_leaves), word * 3 * size), word * size
        node.gate_gradients(own, at(c, row), at(d_h, row), at(d_c, row), d_own, size)


class PairLevels(torch.autograd.Function):
    """The hidden state of every row. `leaves` are the words' states, or for the LSTM their gates."""

    @staticmethod
    def forward(ctx: Any, leaves: Tensor, weight: Tensor, bias: Tensor, layout: Any, kind: int) -> Tensor:
        size, n_rows, n_parents = weight.shape[1] // 2, layout.n_rows, len(layout.parent_words)
        hidden, memory = leaves.new_empty(n_rows, size), leaves.new_empty(n_rows if kind == LSTM else 0, size)
        pairs, gates = leaves.new_empty(n_parents, 2 * size), leaves.new_empty(n_parents, padded(len(weight)))
        saved = leaves.clone(memory_format=torch.contiguous_format), hidden, memory, pairs, gates
        ctx.kind, ctx.layout, ctx.n_biases = kind, (layout.level_starts, layout.children), len(bias)
        _forward(kind, ctx.layout, *as_arrays(weight, bias), as_arrays(*saved))
        ctx.save_for_backward(weight, *saved)
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        leaves, _, memory, pairs, _ = saved
        d_hidden, d_gates = grad.clone(memory_format=torch.contiguous_format), grad.new_empty(len(pairs), len(weight))
        d_leaves = torch.empty_like(leaves) if ctx.kind == LSTM else d_hidden[: len(leaves)]
        gradients = as_arrays(d_leaves, d_hidden, torch.zeros_like(memory), d_gates)
        _backward(ctx.kind, ctx.layout, *as_arrays(weight), as_arrays(*saved), gradients)
        d_weight = weight_gradient(d_gates, pairs) if ctx.needs_input_grad[1] else None
        return d_leaves, d_weight, d_gates[:, : ctx.n_biases].sum(0), None, None
