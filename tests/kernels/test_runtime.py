"""Threads, forks and memory."""

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastsparana
from fastsparana.kernels import threads
from fastsparana.kernels.sparse import cpu
from fastsparana.sparse.layers import SparseConv2d, SparseLinear
from tests.kernels.oracle import assert_matches_oracle, assert_near

ROOT = Path(fastsparana.__file__).parents[1]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or /proc")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def run_python(source, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | env
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_kernels_follow_torch_threads(two_threads, monkeypatch):
    layer, x, parts = SparseLinear(300, 300, 0.7), torch.randn(256, 300), []
    monkeypatch.setattr(cpu, "run", lambda task, n, *args: parts.append(n) or threads.run(task, n, *args))
    for count in (2, 1):
        torch.set_num_threads(count)
        parts.clear()
        assert_matches_oracle(layer, x)
        assert set(parts) == {count}


def test_python_threads_share_a_layer(two_threads):
    layer = SparseLinear(300, 200, 0.7)
    inputs = [torch.randn(samples, 300, requires_grad=True) for samples in (128, 250, 100, 384) * 5]

    def step(x):
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), (x, layer.values))

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(step, inputs))
    for x, result in zip(inputs, results, strict=True):
        for actual, expected in zip(result, step(x), strict=True):
            assert_near(actual, expected)


@linux_only
def test_forked_workers_after_the_parent_used_its_threads(two_threads):
    layer, x = SparseLinear(300, 200, 0.7).requires_grad_(False), torch.randn(256, 300)
    expected = layer(x)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(x, batch_size=128, collate_fn=lambda rows: layer(torch.stack(rows)), **options)
    assert torch.equal(torch.cat(list(loader)), expected)

    def in_child():  # unlike a DataLoader's worker, it still has two threads
        sys.exit(int((layer(x).numpy() != expected.numpy()).any()))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@linux_only
@pytest.mark.slow
def test_a_long_run_does_not_grow():
    model = torch.nn.Sequential(SparseConv2d(4, 8, 3), torch.nn.Flatten(), SparseLinear(8 * 36, 100))
    optimizer = torch.optim.Adam(model.parameters())

    def resident_after(steps):
        for step in range(steps):
            model(torch.randn(100 + step % 20, 4, 8, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), len(gc.get_objects())

    (bytes_before, objects_before), (bytes_after, objects_after) = resident_after(100), resident_after(1500)
    assert bytes_after - bytes_before < 8 * 2**20  # one leaked gradient of values per step would be 16 MiB
    assert objects_after - objects_before < 300


@linux_only
@pytest.mark.slow
def test_a_huge_layer_trains_and_loads_in_under_a_gigabyte_without_fastai():
    grown = run_python("""
        import sys, torch
        from fastsparana.sparse.layers import SparseLinear
        assert not {"fastai", "numba", "triton"} & set(sys.modules)

        def kilobytes(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0])

        before = kilobytes("VmRSS:")
        import fastsparana.kernels.sparse.cpu
        fastsparana.kernels.sparse.cpu.threads_for = lambda work: 64  # scratch memory as on a large machine
        layer, x = SparseLinear(200_000, 200_000, 1 - 1e-4), torch.randn(64, 200_000)
        optimizer, losses = torch.optim.Adam(layer.parameters(), lr=0.01), []
        for _ in range(2):
            loss = layer(x).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        fresh = SparseLinear(200_000, 200_000, 1.0)
        fresh.load_state_dict(layer.state_dict())
        assert fresh.nnz == 4_000_000 and losses[1] < losses[0] and "fastai" not in sys.modules
        print(kilobytes("VmHWM:") - before)
    """)
    assert int(grown) * 1024 < 10**9


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests use narrow vectors")
@pytest.mark.slow
def test_narrow_vectors():
    source = """
        from fastsparana.kernels.vectors import LANES
        from fastsparana.sparse.layers import SparseConv2d
        from tests.kernels.oracle import *
        assert LANES == 8
        for seed in range(25):
            assert_matches_oracle(*linear_case(seed))
            assert_matches_oracle(*conv_case(seed))
            assert_inference_matches(linear_case(seed)[0], "bitmap", (1, 7, 30))
            assert_inference_matches(linear_case(seed)[0], "int8", (2, 30))
            assert_inference_matches(block_case(seed), "columns", (10, 64))
        assert_patches_match(SparseConv2d(21, 19, 3, 0.7, padding=1), (3, 9, 12))
    """
    run_python(source, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")


@pytest.mark.slow
def test_bitmaps_with_no_special_instructions():
    source = """
        from tests.kernels.oracle import assert_inference_matches, linear_case
        for seed in range(10):
            assert_inference_matches(linear_case(seed)[0], "bitmap", (1,))
    """
    run_python(source, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
