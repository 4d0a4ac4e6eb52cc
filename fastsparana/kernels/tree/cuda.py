"""The RvNN and the binary Tree-LSTM on CUDA, as one autograd node that makes the host wait for nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsparana.core.devices import upload
from fastsparana.kernels.tree import cuda_kernels
from fastsparana.kernels.tree.batches import schedule
from fastsparana.kernels.triton_support import launch

_ROWS, _COLUMNS, _DEPTH, _WARPS, _STAGES = 16, 32, 32, 4, 3


def _run(kernel: Any, n_tiles: int, size: int, is_lstm: bool, product_width: int, *tensors: Tensor) -> None:
    tasks = -(-size // _COLUMNS) - (-product_width // _COLUMNS)
    counters = tensors[0].new_zeros((n_tiles + 3) * cuda_kernels.SPACING.value, dtype=torch.int32)
    constants = size, is_lstm, _ROWS, _COLUMNS, _DEPTH
    launch(kernel, (n_tiles * tasks,), counters, *tensors, *constants, warps=_WARPS, stages=_STAGES)


class BinaryLevels(torch.autograd.Function):
    """The hidden state of every row, all in float32. `leaves` are the words' states, or for the LSTM their gates."""

    @staticmethod
    def forward(
        ctx: Any, leaves: Tensor, weight: Tensor, bias: Tensor, level_starts: np.ndarray, children: np.ndarray
    ) -> Tensor:
        (width, pair_width), n_rows = weight.shape, int(level_starts[-1])
        size, (plan, n_tiles) = pair_width // 2, schedule(level_starts, children, _ROWS)
        ctx.sizes = sizes = n_tiles, size, width != size
        hidden, gates = leaves.new_empty(n_rows, size), leaves.new_empty(len(children) // 2, width)
        memory = hidden if width == size else torch.empty_like(hidden)
        buffers = upload(torch.from_numpy(plan), leaves.device), leaves.contiguous(), gates, hidden, memory
        _run(cuda_kernels.forward, *sizes, width, *buffers, weight.T.contiguous(), bias.contiguous())
        ctx.save_for_backward(*buffers, weight)
        ctx.children = slice(plan[1], plan[2])
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*buffers, weight), (n_tiles, size, is_lstm) = ctx.saved_tensors, ctx.sizes
        plan, leaves, gates, hidden, _ = buffers
        d_leaves, d_gates = torch.empty_like(leaves), torch.empty_like(gates)
        inbox = gates.new_empty(2 * gates.shape[0], size * (1 + is_lstm))
        given = weight.contiguous(), grad.contiguous()
        _run(cuda_kernels.backward, n_tiles, size, is_lstm, 2 * size, *buffers, *given, inbox, d_leaves, d_gates)
        d_weight = None
        if ctx.needs_input_grad[1]:
            d_weight = d_gates.T @ hidden.index_select(0, plan[ctx.children]).view(-1, 2 * size)
        return d_leaves, d_weight, d_gates.sum(0), None, None
