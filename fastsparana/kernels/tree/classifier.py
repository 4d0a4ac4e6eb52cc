"""The classifier and the loss over all the nodes of a batch. As some twenty torch operations they outlast the RvNN."""

import numpy as np

from fastsparana.kernels.jit import jit
from fastsparana.kernels.tree.batches import fill_dropout_mask
from fastsparana.kernels.tree.products import BLOCK, add_outer_products, aligned, padded, product


@jit
def classify(states: np.ndarray, weight: np.ndarray, bias: np.ndarray, rows: np.ndarray, p: float, seed: int) -> tuple:
    """The logits at `rows`, and for the backward pass the dropout mask and the states after it."""
    (n_rows, size), n_classes = states.shape, len(weight)
    mask = np.ones_like(states)
    if p:
        fill_dropout_mask(mask.ravel(), p, seed)
    dropped, width = states * mask, padded(n_classes)
    padded_bias, row_logits = np.zeros(width, np.float32), np.empty((n_rows, width), np.float32)
    for k in range(n_classes):
        padded_bias[k] = bias[k]
    product(dropped, weight, True, padded_bias, aligned(size * width), row_logits)
    logits = np.empty((len(rows), n_classes), np.float32)
    for node, row in enumerate(rows):
        if not 0 <= row < n_rows:
            raise IndexError("A node's row is outside the batch.")
        for k in range(n_classes):
            logits[node, k] = row_logits[row, k]
    return logits, mask, dropped


@jit
def classify_backward(
    grad: np.ndarray, weight: np.ndarray, rows: np.ndarray, mask: np.ndarray, dropped: np.ndarray
) -> tuple:
    """The gradients of the states, the weight and the bias."""
    (n_rows, size), n_classes = mask.shape, len(weight)
    d_logits, d_bias, width = np.zeros((n_rows, n_classes), np.float32), np.zeros(n_classes), padded(size)
    for node, row in enumerate(rows):
        for k in range(n_classes):
            d_logits[row, k] += grad[node, k]
            d_bias[k] += grad[node, k]
    d_dropped, d_states = np.empty((n_rows, width), np.float32), np.empty_like(mask)
    product(d_logits, weight, False, np.zeros(width, np.float32), aligned(n_classes * width), d_dropped)
    for row in range(n_rows):
        for i in range(size):
            d_states[row, i] = d_dropped[row, i] * mask[row, i]
    d_weight = np.zeros((n_classes, width), np.float32)
    add_outer_products(d_logits, dropped, aligned(BLOCK * width), d_weight)
    return d_states, d_weight[:, :size].copy(), d_bias.astype(np.float32)


@jit
def cross_entropy(logits: np.ndarray, classes: np.ndarray, ignored: int, scale: float) -> tuple[float, np.ndarray]:
    """`scale` times the summed loss of the rows whose class is not `ignored`, and its gradient."""
    total, grad, n_classes = 0.0, np.zeros_like(logits), logits.shape[1]
    for row, target in enumerate(classes):
        if target == ignored:
            continue
        if not 0 <= target < n_classes:
            raise IndexError("A node's class is beyond the model's outputs.")
        top, norm = logits[row, 0], np.float32(0)
        for k in range(1, n_classes):
            top = max(top, logits[row, k])
        for k in range(n_classes):
            grad[row, k] = np.exp(logits[row, k] - top)
            norm += grad[row, k]
        total += np.log(norm) + (top - logits[row, target])
        for k in range(n_classes):
            grad[row, k] *= np.float32(scale) / norm
        grad[row, target] -= np.float32(scale)
    return total * scale, grad
