"""Compile with Numba once, and keep the machine code on disk wherever that is possible."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

Floats = Any  # a pointer to float32
Ints = Any  # a pointer to int32
Longs = Any  # a pointer to int64

_NATIVE_TYPES = {
    "int": numba.int64,
    "Floats": numba.types.CPointer(numba.float32),
    "Ints": numba.types.CPointer(numba.int32),
    "Longs": numba.types.CPointer(numba.int64),
}


def _compile_with_cache(decorator: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    """Numba caches beside the source, or else in the user's cache folder. With neither, each process compiles."""
    try:
        return decorator(cache=True, **options)(function)
    except (RuntimeError, OSError):
        return decorator(cache=False, **options)(function)


def jit(function: Callable[..., Any]) -> Any:
    """`numba.njit` for a function that Python calls: cached, and without the GIL."""
    return _compile_with_cache(numba.njit, function, nogil=True, error_model="numpy")


def helper(function: Callable[..., Any]) -> Any:
    """`numba.njit` for a function that only kernels call."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)


@functools.cache
def _intrinsics_digest() -> str:
    return hashlib.sha256(Path(__file__).with_name("vectors.py").read_bytes()).hexdigest()[:8]


class Native:
    """A C function, compiled or loaded when its address is first needed.

    Its parameters are annotated as `int`, `Floats`, `Ints` or `Longs`, under `from __future__ import annotations`.
    It returns an int. Closures of one function must differ in `variant`.
    """

    def __init__(self, function: Callable[..., int], variant: str = "") -> None:
        # The name keys the cache, which otherwise notices changes only to the function's own file.
        function.__qualname__ = f"{function.__name__}{variant}_{_intrinsics_digest()}"
        self._function = function
        self._compiled: list[Any] = []  # all are kept alive, in case two threads compile at once

    @functools.cached_property
    def address(self) -> int:
        parameters = [_NATIVE_TYPES[kind] for name, kind in self._function.__annotations__.items() if name != "return"]
        decorator = functools.partial(numba.cfunc, numba.int64(*parameters))
        self._compiled.append(_compile_with_cache(decorator, self._function, error_model="numpy", _nrt=False))
        return self._compiled[-1].address
