"""The one place that chooses a backend for a sparse product, and hands it tensors in the form that it takes."""

# A backend is a module with `linear`, `linear_backward`, `conv2d` and `conv2d_backward`. An empty `window` means a
# linear product of a matrix of samples. A convolution's is its kernel size, stride, padding and dilation, in pairs.

import functools
import importlib
import math
from types import ModuleType

import torch
from torch import Tensor

from .triton_support import triton_works

from .planes import output_size

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_INT32_LIMIT = 2**31 - 1
_LARGEST_EXPANSION = 2**26  # entries: 256 MiB in float32
_ENTRIES_PER_WEIGHT = 256


@functools.cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def backend_name(x: Tensor, values: Tensor, crow: Tensor, window: tuple[int, ...]) -> str:
    """Which of "cpu" (Numba), "cuda" (Triton), "expanded" (a passing dense weight) and "plain" (torch) is to serve."""
    nnz, has_kernels = values.shape[0], x.dtype in _KERNEL_TYPES
    if not (x.numel() and nnz):
        return "plain"
    if x.is_cpu:
        return "cpu" if has_kernels and max(nnz, x.shape[1]) < _INT32_LIMIT else "plain"
    if has_kernels and triton_works(x.device):
        return "cuda"
    entries = (crow.shape[0] - 1) * x.shape[1] * math.prod(window[:2])
    return "expanded" if entries <= min(_LARGEST_EXPANSION, _ENTRIES_PER_WEIGHT * nnz) else "plain"


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def _int32(indices: Tensor) -> Tensor:
    # Clamped, so that an index that is out of range cannot wrap round into it.
    return (indices if indices.dtype is torch.int32 else indices.clamp(-1, _INT32_LIMIT).int()).contiguous()


def _prepare(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...]
) -> tuple[ModuleType, torch.dtype, tuple[Tensor, ...]]:
    """The backend, the type in which it takes activations, and the matrix. Sums have at least 32 bits."""
    name = backend_name(x, values, crow, window)
    pattern = (_int32(crow), _int32(col)) if name == "cpu" else (crow.contiguous(), col.contiguous())
    if name in ("cuda", "expanded"):
        return _load(name), x.dtype, (_as(values, values.dtype), *pattern)
    precise = torch.float32 if x.dtype in _KERNEL_TYPES else x.dtype
    return _load(name), precise, (_as(values, precise), *pattern)


def output_shape(x: Tensor, crow: Tensor, window: tuple[int, ...]) -> tuple[int, ...]:
    shape = x.shape
    return (shape[0], crow.shape[0] - 1, *output_size(shape[2:], window)) if window else (shape[0], crow.shape[0] - 1)


def check_operands(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> None:
    """Refuse what would send a kernel out of bounds. The kernels check the indices themselves, as they read them."""
    if values.ndim != 1 or col.shape != values.shape or crow.ndim != 1 or not crow.shape[0]:
        shapes = ", ".join(str(tuple(each.shape)) for each in (values, crow, col))
        raise ValueError(f"values, crow_indices and col_indices must be 1-D, with a column for each value: {shapes}.")
    if crow.is_floating_point() or col.is_floating_point():
        raise TypeError(f"A pattern needs integer indices, not {crow.dtype} and {col.dtype}.")
    if bias is not None and bias.shape != (crow.shape[0] - 1,):
        raise ValueError(f"The bias has shape {tuple(bias.shape)}, and the matrix has {crow.shape[0] - 1} rows.")
    device = x.device
    for each in (values, crow, col, bias):
        if each is not None and each.device != device:
            raise RuntimeError(f"The input is on {device}, and the sparse layer on {each.device}.")
    if x.ndim != (4 if window else 2):
        raise ValueError(f"Expected {'a batch of images' if window else 'a matrix'}, and got shape {tuple(x.shape)}.")
    if window and (len(window) != 8 or min(window[:4] + window[6:]) < 1 or min(window[4:6]) < 0):
        raise ValueError(f"{window} is not a kernel size, stride, padding and dilation, in pairs.")
    if window and min(output_size(x.shape[2:], window)) < 1:
        raise RuntimeError(f"Images of size {tuple(x.shape[2:])} are smaller than the kernel, even with their padding.")


def product(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor:
    """The output, contiguous and of the type of `x`."""
    check_operands(x, values, crow, col, bias, window)
    backend, dtype, matrix = _prepare(x, values, crow, col, window)
    operands = (_as(x, dtype), *matrix, None if bias is None else _as(bias, matrix[0].dtype))
    return _as(backend.conv2d(*operands, window) if window else backend.linear(*operands), x.dtype)


def gradients(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, window: tuple[int, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    """The gradients of `x`, `values` and the bias, each if `needs` asks for it."""
    check_operands(x, values, crow, col, None, window)
    if grad.shape != output_shape(x, crow, window) or grad.device != x.device:
        raise ValueError(f"A gradient of shape {tuple(grad.shape)} on {grad.device} does not match the output.")
    backend, dtype, matrix = _prepare(x, values, crow, col, window)
    operands = (_as(grad, dtype), _as(x, dtype), *matrix)
    results = backend.conv2d_backward(*operands, window, needs) if window else backend.linear_backward(*operands, needs)
    dtypes = (x.dtype, values.dtype, values.dtype)
    return [None if each is None else _as(each, dtype) for each, dtype in zip(results, dtypes, strict=True)]
