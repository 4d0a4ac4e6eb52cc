"""The one place that chooses a backend for a sparse product, and hands it tensors in the form that it takes."""

# A backend is a module with `linear`, `linear_backward`, `conv2d` and `conv2d_backward`. An empty `window` means a
# linear product of a matrix of samples. A convolution's is its kernel size, stride, padding and dilation, in pairs.

import functools
import importlib
import math
from types import ModuleType

import torch
from torch import Tensor

from . import plain
from .column_orders import made_from
from .planes import output_size
from .triton_support import triton_works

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


def _is_ready(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()


def bitmap_pitch(n_columns: int) -> int:
    """The bytes in a row of a bitmap: whole words of 32 bits."""
    return (n_columns + 31) // 32 * 4


def direct_linear(
    x: Tensor, values: Tensor, crow: Tensor, pattern: Tensor, bias: Tensor | None, scales: Tensor | None
) -> Tensor | None:
    """The product with columns or a bitmap, if a CPU kernel can take the tensors just as they are, or else None."""
    n_rows = crow.numel() - 1
    if not (
        x.dtype is torch.float32
        and x.is_cpu
        and not x.is_neg()
        and 0 < x.numel() < _INT32_LIMIT
        and _is_ready(values, torch.float32 if scales is None else torch.int8)
        and _is_ready(crow, torch.int32)
        and values.ndim == crow.ndim == 1
        and n_rows > 0
        and (bias is None or (_is_ready(bias, torch.float32) and bias.shape == (n_rows,)))
        and (scales is None or (_is_ready(scales, torch.float32) and scales.shape == (n_rows,)))
    ):
        return None
    if scales is None and _is_ready(pattern, torch.int32) and pattern.shape == values.shape:
        return _load("cpu").linear(x.contiguous(), values, crow, pattern, bias)
    if _is_ready(pattern, torch.uint8) and pattern.shape == (n_rows, bitmap_pitch(x.shape[-1])):
        return _load("cpu").bitmap_linear(x.contiguous(), values, crow, pattern, bias, scales)
    return None


def direct_conv2d(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, bias: Tensor | None, window: tuple[int, ...]
) -> Tensor | None:
    """The convolution of channels-last images, if a CPU kernel can take the tensors as they are, or else None."""
    check_operands(x, values, crow, col, bias, window)
    floats = (x.movedim(1, 3), values) if bias is None else (x.movedim(1, 3), values, bias)
    if (
        x.numel()
        and not x.is_neg()
        and all(_is_ready(each, torch.float32) for each in floats)
        and all(_is_ready(each, torch.int32) for each in (crow, col))
    ):
        return _load("cpu").channels_last_conv2d(x, values, crow, col, bias, window)
    return None


def direct_rows(ids: Tensor, values: Tensor, crow: Tensor, bitmap: Tensor, n_columns: int) -> Tensor | None:
    """The dense rows `ids` of a matrix with a bitmap, if a CPU kernel can take the tensors as they are, or else None."""
    is_ready = _is_ready(values, torch.float32) and _is_ready(crow, torch.int32) and _is_ready(bitmap, torch.uint8)
    if (
        is_ready
        and ids.is_cpu
        and ids.dtype is torch.int64
        and bitmap.shape == (crow.numel() - 1, bitmap_pitch(n_columns))
    ):
        return _load("cpu").rows(ids.contiguous(), values, crow, bitmap, n_columns)
    return None


def plain_columns(bitmap: Tensor, nnz: int) -> Tensor:
    """`columns` in operators that any device and ONNX have. It takes memory for each entry of the dense matrix."""
    bits = plain.unpacked(bitmap).flatten(-2)
    every_column = (torch.arange(bits.shape[-1], device=bits.device) % max(8 * bitmap.shape[-1], 1)).expand_as(bits)
    slots = bits.cumsum(-1) * bits  # Slot 0 takes the entries that are absent.
    return every_column.new_zeros((*bits.shape[:-1], nnz + 1)).scatter(-1, slots, every_column)[..., 1:]


def columns(crow: Tensor, bitmap: Tensor, nnz: int) -> Tensor:
    """The columns of the `nnz` set bits of each matrix in `bitmap`, in the type of `crow`."""
    if (
        bitmap.dtype is not torch.uint8
        or bitmap.shape[-1] % 4
        or crow.shape != (*bitmap.shape[:-2], bitmap.shape[-2] + 1)
    ):
        raise ValueError(f"A {bitmap.dtype} bitmap of shape {tuple(bitmap.shape)} does not fit crow_indices.")
    if not (bitmap.is_cpu and crow.is_cpu and crow.dtype is torch.int32):
        return made_from(plain_columns(bitmap, nnz).to(crow.dtype).contiguous(), bitmap)
    if bitmap.ndim > 2:
        return torch.stack([columns(*member, nnz) for member in zip(crow, bitmap, strict=True)])
    return _load("cpu").columns(crow.contiguous(), bitmap.contiguous(), nnz)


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
