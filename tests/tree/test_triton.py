"""What can be known of the CUDA kernels with no GPU: their results under the interpreter, and their compiled code."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastsparana.tree.loading.batch import TreeBatch
from fastsparana.tree.network import fused, model
from fastsparana.tree.network.cells import RvNNCell, TreeLSTMCell
from fastsparana.tree.tree import Tree
from tests.tree.support import VOCAB, assert_matches_recursion, model_of, random_trees

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton reads it when it is imported
BINARY_CELLS = pytest.mark.parametrize("kind", [RvNNCell, TreeLSTMCell])


@pytest.fixture(autouse=True)
def only_triton(monkeypatch):
    monkeypatch.setattr(fused, "triton_works", lambda device: True)
    monkeypatch.setitem(sys.modules, "fastsparana.kernels.tree.cells", None)  # the CPU's kernels
    monkeypatch.setattr(model, "_state_size", lambda cell, emb_sz: cell.hidden_sz)
    monkeypatch.setattr(model, "run_levels", None)


if INTERPRETED:

    @BINARY_CELLS
    @pytest.mark.parametrize(("size", "n_trees", "max_words"), [(35, 3, 4), (3, 14, 5), (1, 4, 1)])
    def test_kernels_match_recursion(kind, size, n_trees, max_words):
        assert_matches_recursion(model_of(kind(4, size)), random_trees(n_trees, max_words=max_words))

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_tiny_saturated_and_undefined_values_pass_through():
        cell, layout = RvNNCell(5, 5), TreeBatch.from_trees([Tree.parse("(1 (1 w0) (1 w1))")], VOCAB).layout
        torch.nn.init.eye_(cell.compose.weight)
        vectors = torch.tensor([[1e30, -1e4, 0.19, 0.21, 1e-9]] * 2)
        torch.testing.assert_close(fused.run_fused(cell, vectors, layout)[2], vectors[0].tanh(), rtol=1e-6, atol=0)
        assert fused.run_fused(cell, vectors * torch.nan, layout)[2].isnan().all()

else:

    def test_kernels_under_the_interpreter():
        command, env = [sys.executable, "-m", "pytest", "-q", __file__], os.environ | {"TRITON_INTERPRET": "1"}
        done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
        assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr

    @BINARY_CELLS
    def test_kernels_compile_for_sm_90_to_float32_products_and_ordered_waits(kind, monkeypatch):
        from triton.backends.compiler import GPUTarget

        from fastsparana.kernels.tree import cuda

        def compile_only(kernel, grid, *arguments, warps, stages):
            code.append(kernel.warmup(*arguments, grid=grid, num_warps=warps, num_stages=stages).asm["ptx"])

        code, driver = [], SimpleNamespace(get_current_device=lambda: "sm_90", get_current_stream=lambda device: None)
        driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(cuda, "launch", compile_only)
        model_of(kind(300, 150)).to("meta")(TreeBatch.from_trees(random_trees(3), VOCAB)).sum().backward()
        assert len(code) == 2
        for ptx in code:
            assert ".acquire" in ptx and ".release" in ptx and "fma.rn.f32" in ptx
            assert "tf32" not in ptx and "ld.global.nc" not in ptx
