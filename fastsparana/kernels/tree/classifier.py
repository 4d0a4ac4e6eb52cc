"""Dropout, the classifier and the loss over all the nodes. As some twenty torch operations they outlast the RvNN."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsparana.kernels.jit import jit
from fastsparana.kernels.tree.products import as_arrays, outer_products, product


@jit
def _fill_dropout_mask(mask: np.ndarray, p: float, seed: int) -> None:
    """Fill the flat `mask` with 0 at the rate `p` and 1 / (1 - p) elsewhere, from the SplitMix64 stream of `seed`."""
    threshold, kept = np.uint64(p * 2.0**32), np.float32(1 / (1 - p))
    for i in range(len(mask)):
        bits = np.uint64(seed) + np.uint64(i + 1) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mask[i] = kept if bits >> np.uint64(32) >= threshold else np.float32(0)


def _seed() -> int:
    return int(torch.randint(2**62, ()))


def dropout_mask(like: Tensor, p: float) -> Tensor:
    mask = like.new_empty(like.shape)
    _fill_dropout_mask(mask.numpy().ravel(), float(p), _seed())
    return mask


@jit
def _classify(states: np.ndarray, weight: np.ndarray, bias: np.ndarray, rows: np.ndarray, p: float, seed: int) -> tuple:
    """The logits at `rows`, and for the backward pass the dropout mask and the states after it."""
    n_rows, n_classes, mask = len(states), len(weight), np.ones_like(states)
    if p:
        _fill_dropout_mask(mask.ravel(), p, seed)
    dropped = states * mask
    row_logits = product(dropped, weight, True, bias)
    logits = np.empty((len(rows), n_classes), np.float32)
    for node, row in enumerate(rows):
        if not 0 <= row < n_rows:
            raise IndexError("A node's row is outside the batch.")
        for k in range(n_classes):
            logits[node, k] = row_logits[row, k]
    return logits, mask, dropped


@jit
def _classify_backward(
    grad: np.ndarray, weight: np.ndarray, rows: np.ndarray, mask: np.ndarray, dropped: np.ndarray
) -> tuple:
    """The gradients of the states, the weight and the bias."""
    (n_rows, size), n_classes = mask.shape, len(weight)
    d_logits, d_bias = np.zeros((n_rows, n_classes), np.float32), np.zeros(n_classes)
    for node, row in enumerate(rows):
        for k in range(n_classes):
            d_logits[row, k] += grad[node, k]
            d_bias[k] += grad[node, k]
    d_dropped, d_states = product(d_logits, weight, False, np.zeros(0, np.float32)), np.empty_like(mask)
    for row in range(n_rows):
        for i in range(size):
            d_states[row, i] = d_dropped[row, i] * mask[row, i]
    return d_states, outer_products(d_logits, dropped)[:, :size].copy(), d_bias.astype(np.float32)


class Classify(torch.autograd.Function):
    """`F.linear(F.dropout(states, p), weight, bias)[rows]`."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, p: float) -> Tensor:
        logits, *ctx.arrays = _classify(*as_arrays(states, weight, bias, rows), p, _seed() if p else 0)
        ctx.save_for_backward(weight, rows)
        return torch.from_numpy(logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.from_numpy, _classify_backward(*as_arrays(grad, *ctx.saved_tensors), *ctx.arrays)), None, None


@jit
def _cross_entropy(logits: np.ndarray, classes: np.ndarray, ignored: int, scale: float) -> tuple[float, np.ndarray]:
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


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor, ignored: int, scale: float) -> Tensor:
        loss, ctx.grad = _cross_entropy(*as_arrays(logits, classes), ignored, scale)
        ctx.ignored, ctx.scale = ignored, scale
        ctx.save_for_backward(logits, classes)
        return torch.scalar_tensor(loss, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return torch.from_numpy(ctx.grad) * grad, None, None, None
        logits, classes = ctx.saved_tensors  # a second derivative needs a gradient that autograd has followed
        loss = F.cross_entropy(logits, classes, ignore_index=ctx.ignored, reduction="sum") * ctx.scale
        return *torch.autograd.grad(loss, logits, grad, create_graph=True), None, None, None
