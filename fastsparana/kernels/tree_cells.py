"""The forward and backward passes of the binary cells, over all the levels of a batch in one call.

Every cell multiplies a parent's `pair` of children by one matrix to get its `gates`, and differs in what follows:
RvNN has `size` gates; RNTN has those and then a row of `2 * size` for each output; the LSTM has input, output, update,
forget left and forget right. Parent `p` is row `n_words + p` of the states.
"""

import numpy as np

from fastsparana.kernels.jit import Floats, jit
from fastsparana.kernels.tree_products import multiply, pack, start_of, vectorised
from fastsparana.kernels.vectors import at

RVNN, RNTN, LSTM = range(3)
CHUNK = 48  # parents taken through all the steps together, while their gates are in the cache

_f32 = np.float32
_ONE, _HALF, _SATURATED = _f32(1), _f32(0.5), _f32(7.90531110763549805)
# The minimax ratio of polynomials that Eigen uses: within a few units of the last place.
_P1, _P3, _P5, _P7 = map(_f32, (4.89352455891786e-3, 6.37261928875436e-4, 1.48572235717979e-5, 5.12229709037114e-8))
_P9, _P11, _P13 = map(_f32, (-8.60467152213735e-11, 2.00018790482477e-13, -2.76076847742355e-16))
_Q0, _Q2, _Q4, _Q6 = map(_f32, (4.89352518554385e-3, 2.26843463243900e-3, 1.18534705686654e-4, 1.19825839466702e-6))


@vectorised
def _tanh(x: np.float32) -> np.float32:
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    s = x * x
    odd = x * (_P1 + s * (_P3 + s * (_P5 + s * (_P7 + s * (_P9 + s * (_P11 + s * _P13))))))
    return odd / (_Q0 + s * (_Q2 + s * (_Q4 + s * _Q6)))


@vectorised
def _tanh_in_place(values: Floats, n: int) -> None:
    for i in range(n):
        values[i] = _tanh(values[i])


@vectorised
def _sigmoid_in_place(values: Floats, n: int) -> None:
    for i in range(n):
        values[i] = _HALF + _HALF * _tanh(_HALF * values[i])


@vectorised
def _copy(source: Floats, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


@vectorised
def _add_scaled(source: Floats, scale: np.float32, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]


@vectorised
def _add_products(a: Floats, b: Floats, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] += a[i] * b[i]


@vectorised
def _add_quadratic(rows: Floats, pair: Floats, out: Floats, size: int) -> None:
    for k in range(size):
        row, total = at(rows, 2 * size * k), _f32(0)
        for i in range(2 * size):
            total += row[i] * pair[i]
        out[k] += total


@vectorised
def _open_gates(gates: Floats, memory: Floats, size: int) -> None:
    """Activate the input, output and update gates, and start the memory from them."""
    update = at(gates, 2 * size)
    _sigmoid_in_place(gates, 2 * size)
    _tanh_in_place(update, size)
    for i in range(size):
        memory[i] = gates[i] * update[i]


@vectorised
def _emit(gates: Floats, memory: Floats, hidden: Floats, size: int) -> None:
    for i in range(size):
        hidden[i] = gates[size + i] * _tanh(memory[i])


@vectorised
def _gate_gradients(
    gates: Floats, memory: Floats, d_hidden: Floats, d_memory: Floats, d_gates: Floats, size: int
) -> None:
    """Complete `d_memory`, and write the gradients of the input, output and update gates."""
    emit, d_emit = at(gates, size), at(d_gates, size)
    update, d_update = at(gates, 2 * size), at(d_gates, 2 * size)
    for i in range(size):
        squashed, through = _tanh(memory[i]), d_hidden[i] * emit[i]
        d_emit[i] = through * squashed * (_ONE - emit[i])
        d_memory[i] += through * (_ONE - squashed * squashed)
    for i in range(size):
        admitted = d_memory[i] * gates[i]
        d_gates[i] = admitted * update[i] * (_ONE - gates[i])
        d_update[i] = admitted * (_ONE - update[i] * update[i])


@vectorised
def _forget_gradients(
    keep: Floats, child: Floats, d_memory: Floats, d_keep: Floats, d_child: Floats, size: int
) -> None:
    for i in range(size):
        kept = d_memory[i] * keep[i]
        d_keep[i] = kept * child[i] * (_ONE - keep[i])
        d_child[i] += kept


@vectorised
def _tanh_gradient(out: Floats, d_out: Floats, d_in: Floats, n: int) -> None:
    for i in range(n):
        d_in[i] = d_out[i] * (_ONE - out[i] * out[i])


@vectorised
def _outer(a: Floats, n_a: int, b: Floats, n_b: int, out: Floats) -> None:
    for k in range(n_a):
        scale, row = a[k], at(out, k * n_b)
        for i in range(n_b):
            row[i] = scale * b[i]


@jit
def lstm_leaves(gates: np.ndarray, hidden: np.ndarray, memory: np.ndarray) -> None:
    """Activate the words' `gates` in place, and fill the first rows of the states."""
    size = hidden.shape[1]
    for row in range(len(gates)):
        own, own_memory = at(start_of(gates), row * 3 * size), at(start_of(memory), row * size)
        _open_gates(own, own_memory, size)
        _emit(own, own_memory, at(start_of(hidden), row * size), size)


@jit
def lstm_leaves_backward(
    gates: np.ndarray, memory: np.ndarray, d_hidden: np.ndarray, d_memory: np.ndarray, d_gates: np.ndarray
) -> None:
    size = memory.shape[1]
    for row in range(len(gates)):
        own, d_own = at(start_of(gates), row * 3 * size), at(start_of(d_gates), row * 3 * size)
        d_h, d_c = at(start_of(d_hidden), row * size), at(start_of(d_memory), row * size)
        _gate_gradients(own, at(start_of(memory), row * size), d_h, d_c, d_own, size)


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
                _copy(at(h, children[edge] * size), at(all_pairs, edge * size), size)
            inputs, out = at(all_pairs, first * 2 * size), at(all_gates, first * width)
            multiply(inputs, end - first, 2 * size, start_of(panels), start_of(bias), out, width)
            for parent in range(first, end):
                own, row = at(all_gates, parent * width), (n_words + parent) * size
                if kind == LSTM:
                    _open_gates(own, at(c, row), size)
                    _sigmoid_in_place(at(own, 3 * size), 2 * size)
                    for side in range(2):
                        child = at(c, children[2 * parent + side] * size)
                        _add_products(at(own, (3 + side) * size), child, at(c, row), size)
                    _emit(own, at(c, row), at(h, row), size)
                else:
                    _copy(own, at(h, row), size)
                    if kind == RNTN:
                        _add_quadratic(at(own, size), at(all_pairs, parent * 2 * size), at(h, row), size)
            if kind != LSTM:
                _tanh_in_place(at(h, (n_words + first) * size), (end - first) * size)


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
                    _gate_gradients(own, at(c, row), at(d_h, row), at(d_c, row), d_own, size)
                    for side in range(2):
                        gate, child = (3 + side) * size, children[2 * parent + side] * size
                        keep, d_keep = at(own, gate), at(d_own, gate)
                        _forget_gradients(keep, at(c, child), at(d_c, row), d_keep, at(d_c, child), size)
                else:
                    _tanh_gradient(at(start_of(hidden), row), at(d_h, row), d_own, size)
                    if kind == RNTN:
                        _outer(d_own, size, at(start_of(pairs), parent * 2 * size), 2 * size, at(d_own, size))
            inputs = at(all_d_gates, first * n_gates)
            multiply(inputs, end - first, n_gates, start_of(panels), no_bias, start_of(d_pairs), pair_width)
            for parent in range(first, end):
                d_pair = at(start_of(d_pairs), (parent - first) * pair_width)
                for k in range(size if kind == RNTN else 0):
                    products = at(start_of(gates), parent * width + size + 2 * size * k)
                    _add_scaled(products, all_d_gates[parent * n_gates + k], d_pair, 2 * size)
                for side in range(2):
                    _add_scaled(at(d_pair, side * size), _ONE, at(d_h, children[2 * parent + side] * size), size)
