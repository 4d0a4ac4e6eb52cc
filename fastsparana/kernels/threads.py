"""Run a kernel on torch's threads, with scratch memory that is reused from call to call."""

# Numba's own thread pools abort in a forked child or when two threads use them, and would compete for cores with
# torch's, which spin between operations. So the parts of a kernel run on torch's OpenMP team where that can be reached,
# and on Python threads elsewhere.

from __future__ import annotations

import ctypes
import functools
import os
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fastsparana.core import torch_internals
from fastsparana.kernels.jit import Longs, Native
from fastsparana.kernels.vectors import at, atomic_add, call_with_array

_MAX_ARGUMENTS = 28
_NEXT_PART, _FAILURES, _TASK, _PARTS = range(4)  # a job's first slots; the task's arguments follow
_PADDING = array("q", [0] * _MAX_ARGUMENTS)
_WORK_PER_THREAD = 400_000  # multiply-adds, or about 10 µs: less does not repay waking a thread
_KEPT_SCRATCH = 2**25  # floats: 128 MiB

_local = threading.local()


@Native
def _work(job: Longs) -> int:
    while True:
        part = atomic_add(at(job, _NEXT_PART), 1)
        if part >= job[_PARTS]:
            return 0
        atomic_add(at(job, _FAILURES), call_with_array(job[_TASK], part, at(job, _PARTS), _MAX_ARGUMENTS))


@functools.cache
def _worker() -> Callable[[int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(_work.address)


@functools.cache
def _openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """The entry point of the OpenMP runtime that torch is linked with, if it has GCC's interface."""
    try:
        parallel = ctypes.CDLL(torch_internals.extension_file).GOMP_parallel
    except (OSError, AttributeError, RuntimeError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastsparana")


def _after_fork() -> None:
    """OpenMP would wait for ever for the parent's threads, which a forked child does not have."""
    global _openmp_parallel
    _openmp_parallel = functools.cache(lambda: None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def threads_for(work: int) -> int:
    """How many of torch's threads to use for `work` multiply-adds."""
    return max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD))


def run(task: Native, parts: int, *arguments: int) -> bool:
    """Call `task(part, parts, *arguments)` for each part, in parallel. True if every call returned 0."""
    job = array("q", (0, 0, task.address, parts, *arguments)) + _PADDING
    address = job.buffer_info()[0]
    if parts == 1:
        _worker()(address)
    elif parallel := _openmp_parallel():
        # A team of another size than torch's would make the runtime end threads and start them again.
        parallel(_work.address, address, torch.get_num_threads(), 0)
    else:
        _run_on_pool(address, parts)
    return not job[_FAILURES]


def _run_on_pool(job: int, parts: int) -> None:
    helpers = []
    try:
        for _ in range(parts - 1):
            helpers.append(_pool(os.getpid()).submit(_worker(), job))
        _worker()(job)
    finally:
        # Even after Ctrl-C, the caller's buffers must outlive the helpers that write to them.
        for each in helpers:
            if not each.cancel():
                each.result()


def scratch(*sizes: int) -> tuple[Tensor, list[int]]:
    """A tensor to hold on to, and the addresses in it of aligned buffers of `sizes` 4-byte items.

    They are valid until this thread's next call. Fresh memory would cost a page fault for every 4 KiB.
    """
    offsets, length = [], 0
    for size in sizes:
        offsets.append(4 * length)
        length += (size + 15) & -16
    memory = getattr(_local, "memory", None)
    if memory is None or memory.numel() < length:
        memory = torch.empty(length, dtype=torch.float32, device="cpu")
        if length <= _KEPT_SCRATCH:
            _local.memory = memory
    start = memory.data_ptr()
    return memory, [start + offset for offset in offsets]
