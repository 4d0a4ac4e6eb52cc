"""The forward and backward passes of the child-sum Tree-LSTM, over all the levels of a batch in one call."""

# Here every row has a word and a list of children, which is empty on level 0. A row of `words` holds what a word adds
# to the input, output, update and forget gates. `forget_terms` are what each row adds to the gate that keeps its
# memory.

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsparana.kernels.jit import jit
from fastsparana.kernels.tree import node
from fastsparana.kernels.tree.cells import CHUNK
from fastsparana.kernels.tree.products import as_arrays, multiply, packed, padded, start_of, weight_gradient
from fastsparana.kernels.vectors import at


@jit
def _forward(layout: tuple, words: np.ndarray, weights: tuple, saved: tuple) -> None:
    """Fill `saved`, in which `summed` and `gates` start as zeros."""
    level_starts, child_starts, children, own_words = layout
    hidden, memory, summed, gates, keeps = saved
    size, h, c = hidden.shape[1], start_of(hidden), start_of(memory)
    gate_panels, forget_panels = packed(weights[0], True), packed(weights[1], True)
    zeros = np.zeros(gates.shape[1], np.float32)
    forget_terms = np.empty((len(hidden), padded(size)), np.float32)
    for level in range(len(level_starts) - 1):
        for first in range(level_starts[level], level_starts[level + 1], CHUNK):
            end = min(first + CHUNK, level_starts[level + 1])
            for row in range(first, end):
                for edge in range(child_starts[row], child_starts[row + 1]):
                    node.add(at(h, children[edge] * size), at(start_of(summed), row * size), size)
            if level:
                multiply(summed[first:end], gate_panels, zeros, gates[first:end])
            for row in range(first, end):
                own, word = at(start_of(gates), row * gates.shape[1]), at(start_of(words), own_words[row] * 4 * size)
                node.add(word, own, 3 * size)
                node.open_gates(own, at(c, row * size), size)
                for edge in range(child_starts[row], child_starts[row + 1]):
                    keep, child = at(start_of(keeps), edge * size), children[edge]
                    node.copy(at(start_of(forget_terms), child * forget_terms.shape[1]), keep, size)
                    node.add(at(word, 3 * size), keep, size)
                    node.sigmoid_in_place(keep, size)
                    node.add_products(keep, at(c, child * size), at(c, row * size), size)
                node.emit(own, at(c, row * size), at(h, row * size), size)
            multiply(hidden[first:end], forget_panels, zeros, forget_terms[first:end])


@jit
def _backward(layout: tuple, weights: tuple, saved: tuple, gradients: tuple) -> None:
    """Fill `gradients`, which start as zeros except for that of the hidden states."""
    level_starts, child_starts, children, own_words = layout
    hidden, memory, _, gates, keeps = saved
    d_hidden, d_memory, d_gates, d_forget_terms, d_words = gradients
    size, c, d_h, d_c = hidden.shape[1], start_of(memory), start_of(d_hidden), start_of(d_memory)
    gate_panels, forget_panels = packed(weights[0], False), packed(weights[1], False)
    width = padded(size)
    zeros, scratch = np.zeros(width, np.float32), np.empty((CHUNK + 1, width), np.float32)
    for level in range(len(level_starts) - 2, -1, -1):
        for first in range(level_starts[level], level_starts[level + 1], CHUNK):
            end = min(first + CHUNK, level_starts[level + 1])
            multiply(d_forget_terms[first:end], forget_panels, zeros, scratch)
            for row in range(first, end):
                start, d_word = row * size, at(start_of(d_words), own_words[row] * 4 * size)
                own, d_own = at(start_of(gates), row * gates.shape[1]), at(start_of(d_gates), 3 * start)
                node.add(at(start_of(scratch), (row - first) * width), at(d_h, start), size)
                node.gate_gradients(own, at(c, start), at(d_h, start), at(d_c, start), d_own, size)
                node.add(d_own, d_word, 3 * size)
                for edge in range(child_starts[row], child_starts[row + 1]):
                    child, d_keep = children[edge] * size, at(start_of(scratch), CHUNK * width)
                    keep = at(start_of(keeps), edge * size)
                    node.forget_gradients(keep, at(c, child), at(d_c, start), d_keep, at(d_c, child), size)
                    node.add(d_keep, at(d_word, 3 * size), size)
                    node.add(d_keep, at(start_of(d_forget_terms), child), size)
            if level:
                multiply(d_gates[first:end], gate_panels, zeros, scratch)
            for row in range(first, end):
                for edge in range(child_starts[row], child_starts[row + 1]):
                    node.add(at(start_of(scratch), (row - first) * width), at(d_h, children[edge] * size), size)


class ChildSumLevels(torch.autograd.Function):
    """The hidden state of every row. `words` are the four gates of each distinct word, and last those of no word."""

    @staticmethod
    def forward(ctx: Any, words: Tensor, gate_weight: Tensor, forget_weight: Tensor, layout: Any) -> Tensor:
        size, n_words = len(forget_weight), layout.n_words
        ctx.layout = (
            np.concatenate([[0], layout.level_starts]),
            np.concatenate([np.zeros(n_words, np.int64), layout.child_starts]),
            layout.children,
            np.concatenate([np.arange(n_words), layout.parent_words % (n_words + 1)]),
        )
        states = [words.new_zeros(layout.n_rows, width) for width in (size, size, size, padded(3 * size))]
        saved = *states, words.new_empty(len(layout.children), size)
        _forward(ctx.layout, *as_arrays(words), as_arrays(gate_weight, forget_weight), as_arrays(*saved))
        ctx.save_for_backward(gate_weight, forget_weight, *saved)
        return states[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_weight, forget_weight, *saved = ctx.saved_tensors
        (n_rows, size), n_words = grad.shape, int(ctx.layout[0][1])
        d_memory, d_gates, d_forget_terms = (grad.new_zeros(n_rows, n) for n in (size, 3 * size, size))
        d_hidden, d_words = grad.clone(memory_format=torch.contiguous_format), grad.new_zeros(n_words + 1, 4 * size)
        gradients = as_arrays(d_hidden, d_memory, d_gates, d_forget_terms, d_words)
        _backward(ctx.layout, as_arrays(gate_weight, forget_weight), as_arrays(*saved), gradients)
        hidden, _, summed, *_ = saved
        d_gate_weight = weight_gradient(d_gates[n_words:], summed[n_words:])
        return d_words, d_gate_weight, weight_gradient(d_forget_terms, hidden), None
