"""What the tree cells do to one node, entry by entry. An LSTM's gates start with input, output and update."""

import numpy as np

from fastsparana.kernels.jit import Floats
from fastsparana.kernels.tree.products import vectorised
from fastsparana.kernels.vectors import at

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
def tanh_in_place(values: Floats, n: int) -> None:
    for i in range(n):
        values[i] = _tanh(values[i])


@vectorised
def sigmoid_in_place(values: Floats, n: int) -> None:
    for i in range(n):
        values[i] = _HALF + _HALF * _tanh(_HALF * values[i])


@vectorised
def copy(source: Floats, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


@vectorised
def add(source: Floats, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] += source[i]


@vectorised
def add_scaled(source: Floats, scale: np.float32, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]


@vectorised
def add_products(a: Floats, b: Floats, target: Floats, n: int) -> None:
    for i in range(n):
        target[i] += a[i] * b[i]


@vectorised
def add_quadratic(rows: Floats, pair: Floats, out: Floats, size: int) -> None:
    for k in range(size):
        row, total = at(rows, 2 * size * k), _f32(0)
        for i in range(2 * size):
            total += row[i] * pair[i]
        out[k] += total


@vectorised
def open_gates(gates: Floats, memory: Floats, size: int) -> None:
    """Activate the input, output and update gates, and start the memory from them."""
    update = at(gates, 2 * size)
    sigmoid_in_place(gates, 2 * size)
    tanh_in_place(update, size)
    for i in range(size):
        memory[i] = gates[i] * update[i]


@vectorised
def emit(gates: Floats, memory: Floats, hidden: Floats, size: int) -> None:
    for i in range(size):
        hidden[i] = gates[size + i] * _tanh(memory[i])


@vectorised
def gate_gradients(
    gates: Floats, memory: Floats, d_hidden: Floats, d_memory: Floats, d_gates: Floats, size: int
) -> None:
    """Complete `d_memory`, and write the gradients of the input, output and update gates."""
    output, d_output = at(gates, size), at(d_gates, size)
    update, d_update = at(gates, 2 * size), at(d_gates, 2 * size)
    for i in range(size):
        squashed, through = _tanh(memory[i]), d_hidden[i] * output[i]
        d_output[i] = through * squashed * (_ONE - output[i])
        d_memory[i] += through * (_ONE - squashed * squashed)
    for i in range(size):
        admitted = d_memory[i] * gates[i]
        d_gates[i] = admitted * update[i] * (_ONE - gates[i])
        d_update[i] = admitted * (_ONE - update[i] * update[i])


@vectorised
def forget_gradients(keep: Floats, child: Floats, d_memory: Floats, d_keep: Floats, d_child: Floats, size: int) -> None:
    for i in range(size):
        kept = d_memory[i] * keep[i]
        d_keep[i] = kept * child[i] * (_ONE - keep[i])
        d_child[i] += kept


@vectorised
def tanh_gradient(out: Floats, d_out: Floats, d_in: Floats, n: int) -> None:
    for i in range(n):
        d_in[i] = d_out[i] * (_ONE - out[i] * out[i])


@vectorised
def outer(a: Floats, n_a: int, b: Floats, n_b: int, out: Floats) -> None:
    for k in range(n_a):
        scale, row = a[k], at(out, k * n_b)
        for i in range(n_b):
            row[i] = scale * b[i]
