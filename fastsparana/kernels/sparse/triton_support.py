"""Whether Triton can serve a device, and how its kernels are launched. Importing this does not import Triton."""

import functools
import importlib.util
import warnings
from typing import Any

import torch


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


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4) -> None:
    """`kernel[grid](*arguments)` on the device of the first argument."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, num_warps=warps)
