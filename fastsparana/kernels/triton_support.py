"""Whether Triton can serve a device, and a launch that costs little Python. Importing this does not import Triton."""

import functools
import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor

_REMEMBERED_LAUNCHES = 4096
_compiled: dict[tuple[Any, ...], Any] = {}


def _empty_kernel(unused: int) -> None:
    pass


@functools.cache
def triton_works(device: torch.device) -> bool:
    """Whether a kernel can be built and launched on `device`. Triton needs Ampere or later, and a C compiler."""
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return False
    if torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        import triton

        launch(triton.jit(_empty_kernel), (1,), torch.empty(1, device=device))
    except Exception as error:
        warnings.warn(f"Triton cannot build its kernels, so plain torch takes their place: {error}", stacklevel=2)
        return False
    return True


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3) -> None:
    """`kernel[grid](*arguments)` on the device of the first argument. Constants too are given by position.

    Triton takes longer to find the compiled kernel than a small one takes to run, so what it finds is remembered.
    """
    device = arguments[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, *arguments, warps=warps, stages=stages)
    traits, raw = [id(kernel), device, warps, stages], []
    for each in arguments:
        if isinstance(each, Tensor):
            raw.append(address := each.data_ptr())
            traits += (each.dtype, address % 16)
        else:
            raw.append(each)
            traits += (type(each), None if type(each) is float else each)
    if compiled := _compiled.get(key := tuple(traits)):
        return compiled[1][(*grid, 1, 1)](*raw)
    if len(_compiled) >= _REMEMBERED_LAUNCHES:
        _compiled.clear()
    found = kernel[grid](*arguments, num_warps=warps, num_stages=stages)
    if found is not None and device >= 0:
        _compiled[key] = kernel, found  # the kernel is held, so that no other gets its id
    return None
