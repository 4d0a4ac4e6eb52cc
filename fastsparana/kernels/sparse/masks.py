"""Fill a tensor outside a mask. Pruning does so twice in each step, and torch's `where` is scalar code on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from fastsparana.core import torch_internals

_FEWEST_ENTRIES = 2**14
_MOST_THREADS = 4  # With more, torch's parallel code is as fast.


def _suits_kernel(tensor: Tensor, mask: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and tensor.numel() >= _FEWEST_ENTRIES
        and tensor.dtype is torch.float32
        and tensor.shape == mask.shape
        and not tensor.requires_grad
        and all(
            type(each) in (Tensor, nn.Parameter)
            and each.is_cpu
            and torch_internals.has_storage(each)
            and each.is_contiguous()
            and not each.is_neg()
            for each in (tensor, mask)
        )
        and torch.get_num_threads() <= _MOST_THREADS
        and not (torch_internals.dispatch_stack_length() or torch_internals.functorch_transforms_active())
    )


def fill_outside(tensor: Tensor, mask: Tensor, fill: float = 0) -> Tensor:
    """A copy of `tensor` that has `fill` where `mask` is false."""
    if not _suits_kernel(tensor, mask):
        return tensor.where(mask, fill)
    from .cpu_masks import select

    result = torch.empty_like(tensor)
    select(mask.numpy().ravel().view(np.uint8), tensor.numpy().ravel(), np.float32(fill), result.numpy().ravel())
    return result


def fill_outside_(tensor: Tensor, mask: Tensor, fill: float = 0) -> Tensor:
    """The same in place."""
    if not _suits_kernel(tensor, mask):
        return torch.where(mask, tensor, tensor.new_full((), fill), out=tensor)
    from .cpu_masks import select_in_place

    select_in_place(mask.numpy().ravel().view(np.uint8), tensor.numpy().ravel(), np.float32(fill))
    torch.autograd.graph.increment_version(tensor)
    return tensor
