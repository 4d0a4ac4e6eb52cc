"""Compile with Numba once, and keep the machine code on disk wherever that is possible."""

import functools
import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps

from fastsparana.core.files import replacing

NUMBA_SOURCE = re.compile(rb"^(from|import) (numba|fastsparana\.kernels\.jit)\b", re.MULTILINE)

Floats = Any  # a pointer to float32
Ints = Any  # a pointer to int32
Longs = Any  # a pointer to int64

_NATIVE_TYPES = {
    "int": numba.int64,
    "Floats": numba.types.CPointer(numba.float32),
    "Ints": numba.types.CPointer(numba.int32),
    "Longs": numba.types.CPointer(numba.int64),
}


@functools.cache
def _sources_digest(folder: Path) -> bytes:
    """A hash of all that a kernel in `folder` can be compiled from: the Numba sources there and beside this file."""
    sources = [path.read_bytes() for home in (Path(__file__).parent, folder) for path in sorted(home.glob("*.py"))]
    return hashlib.sha256(b"".join([numba.__version__.encode(), *filter(NUMBA_SOURCE.search, sources)])).digest()


class _SealedFiles:
    """One file for each signature of a kernel. It starts with a hash of its content and of the kernels' sources.

    Numba's own files notice changes only to the function's own source file, and damage not at all.
    """

    def __init__(self, stem: Path, sources: bytes) -> None:
        self._stem, self._sources = stem, sources

    def _path(self, key: tuple) -> Path:
        signature, processor, *_ = key
        return Path(f"{self._stem}.{hashlib.sha256(repr((signature, processor)).encode()).hexdigest()[:12]}.nbc")

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._sources + content).digest()

    def load(self, key: tuple) -> Any:
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:32] == self._seal(stored[32:]):
                return pickle.loads(stored[32:])

    def save(self, key: tuple, compiled: Any) -> None:
        content = dumps(compiled)
        with replacing(self._path(key)) as file:
            file.write(self._seal(content) + content)


class _SealedCache(FunctionCache):
    """Numba caches beside the source, or else in the user's cache folder. Where that fails, each process compiles."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source = Path(function.__code__.co_filename)
        stem = Path(self.cache_path) / f"{source.stem}.{function.__qualname__}.{sys.implementation.cache_tag}"
        self._cache_file: Any = _SealedFiles(stem, _sources_digest(source.parent))

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def _cached(kernel: Any, function: Callable[..., Any]) -> Any:
    with suppress(RuntimeError, OSError):  # there is no folder to write in
        kernel._cache = _SealedCache(function)
    return kernel


def jit(function: Callable[..., Any]) -> Any:
    """`numba.njit` for a function that Python calls: cached, and without the GIL."""
    return _cached(numba.njit(nogil=True, error_model="numpy")(function), function)


def helper(function: Callable[..., Any]) -> Any:
    """`numba.njit` for a function that only kernels call."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)


class Native:
    """A C function, compiled or loaded when its address is first needed.

    Its parameters are annotated as `int`, `Floats`, `Ints` or `Longs`, under `from __future__ import annotations`.
    It returns an int. Closures of one function must differ in `variant`.
    """

    def __init__(self, function: Callable[..., int], variant: str = "") -> None:
        function.__qualname__ = f"{function.__name__}{variant}"  # it names the file in the cache
        self._function = function
        self._compiled: list[Any] = []  # all are kept alive, in case two threads compile at once

    @functools.cached_property
    def address(self) -> int:
        kinds = [_NATIVE_TYPES[kind] for name, kind in self._function.__annotations__.items() if name != "return"]
        kernel: Any = CFunc(self._function, (tuple(kinds), numba.int64), {}, {"error_model": "numpy", "_nrt": False})
        _cached(kernel, self._function).compile()
        self._compiled.append(kernel)
        return kernel.address
