"""What can be known of the CUDA kernels with no GPU: their results under the interpreter, and their compiled code."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastsparana.kernels.sparse import triton_support

triton = pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def test_kernels_match_the_oracle_under_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "tests/kernels/test_cuda.py",
    ]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


def test_a_card_on_which_triton_cannot_build_is_served_without_it(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    works, card = triton_support.triton_works.__wrapped__, torch.device("cuda")
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(triton_support, "launch", lambda *_: None)
    assert works(card) and not works(torch.device("mps"))
    monkeypatch.setattr(triton_support, "launch", no_compiler)
    with pytest.warns(UserWarning, match="C compiler"):
        assert not works(card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not works(card)


@pytest.fixture(params=[80, 90])
def compiled(request, monkeypatch):
    """The kernels that the backend launches, compiled for sm_80 or sm_90. Meta tensors drive it."""
    from triton.backends.compiler import GPUTarget

    from fastsparana.kernels.sparse import cuda

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    results = []

    def compile_only(kernel, grid, *arguments, warps=4):
        results.append(kernel.warmup(*arguments, grid=grid, num_warps=warps))

    monkeypatch.setattr(cuda, "launch", compile_only)
    yield results
    assert all(kernel.asm["cubin"] and f".target sm_{request.param}" in kernel.asm["ptx"] for kernel in results)


def meta_matrix(n_rows, nnz):
    pattern = (torch.empty(size, dtype=torch.int32, device="meta") for size in (n_rows + 1, nnz))
    return torch.empty(nnz, device="meta"), *pattern


def inner_loop(kernel):
    """The last loop of the kernel's intermediate code, which is the one over the weights."""
    code = kernel.asm["ttgir"]
    return code[code.rindex("scf.for") :].split("scf.yield")[0]


def test_the_linear_kernels_compile_to_wide_loads_and_a_loop_that_stays_in_registers(compiled):
    from fastsparana.kernels.sparse import cuda

    x, matrix = torch.empty(256, 4096, device="meta"), meta_matrix(4096, 1_677_722)
    cuda.linear(x, *matrix, x[0])
    cuda.linear_backward(x, x, *matrix, (True, True, True))
    products = [kernel for kernel in compiled if kernel.name == "multiply"]
    assert len(products) == 4
    for kernel in products:
        assert len(re.findall(r"ld\.global\.v4\.b32", kernel.asm["ptx"])) >= 8
        assert "tt.load" in inner_loop(kernel)
        assert "convert_layout" not in inner_loop(kernel)


def test_the_convolution_compiles_in_half_precision_with_64_bit_sizes(compiled):
    from fastsparana.kernels.sparse import cuda

    x, window = torch.empty(256, 256, 224, 224, dtype=torch.bfloat16, device="meta"), (3, 3, 2, 2, 1, 1, 1, 1)
    y = cuda.conv2d(x, *meta_matrix(1024, 100_000), None, window)
    cuda.conv2d_backward(y.to(x.dtype), x, *meta_matrix(1024, 100_000), window, (True, True, False))
    assert len(compiled) == 8
