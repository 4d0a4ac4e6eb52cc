"""AdaGrad's update in one pass over the weights."""

import numpy as np

from fastsparana.kernels.jit import Floats, helper, jit
from fastsparana.kernels.tree.products import start_of
from fastsparana.kernels.vectors import at


# Not `vectorised`, whose reordering could square a huge gradient before it is scaled.
@helper
def _update(weights: Floats, sums: Floats, grads: Floats, n: int, hypers: tuple) -> None:
    kept, lr, eps, scale = hypers
    for i in range(n):
        grad = grads[i] * scale
        total = sums[i] + grad * grad
        sums[i] = total
        weights[i] = kept * weights[i] - lr * grad / (np.sqrt(total) + eps)


@jit
def update_all(
    weights: np.ndarray, sums: np.ndarray, grads: np.ndarray, kept: float, lr: float, eps: float, scale: float
) -> None:
    """Update flat arrays of one length by `scale * grads`. `kept` is what weight decay leaves of each weight."""
    hypers = np.float32(kept), np.float32(lr), np.float32(eps), np.float32(scale)
    _update(start_of(weights), start_of(sums), start_of(grads), len(weights), hypers)


@jit
def update_rows(
    weights: np.ndarray, sums: np.ndarray, rows: np.ndarray, grads: np.ndarray, lr: float, eps: float, scale: float
) -> bool:
    """Update `rows`, each by its row of `grads`. Unless they are valid and increasing, do nothing and return False."""
    for i in range(len(rows)):
        if not (rows[i - 1] if i else -1) < rows[i] < len(weights):
            return False
    width, hypers = weights.shape[1], (np.float32(1), np.float32(lr), np.float32(eps), np.float32(scale))
    for i in range(len(rows)):
        start = rows[i] * width
        _update(at(start_of(weights), start), at(start_of(sums), start), at(start_of(grads), i * width), width, hypers)
    return True
