"""The Numba backend, and those of plain torch, against the float64 oracle."""

import itertools

import pytest
import torch

from fastsparana.kernels import threads
from fastsparana.kernels.sparse import backends, cpu, plain
from fastsparana.sparse.layers import SparseConv2d, SparseLinear
from tests.kernels.oracle import assert_matches_oracle, conv_case, linear_case, skewed

CASES = pytest.mark.parametrize("case", [linear_case, conv_case])


@pytest.fixture
def tiny_caches(monkeypatch):
    """Small layers then take many blocks, panels and chunks, as large ones do."""
    sizes = {"_LEVEL_1": 512, "_LEVEL_2": 4096, "_WIDEST_IN_CACHE": 8192, "_PANEL": 1024, "_PLANES": 1}
    for name, size in (sizes | {"_SHORTEST_RUN": 1}).items():
        monkeypatch.setattr(cpu, name, size)
    for planner in ("_plan", "_planes_plan"):
        monkeypatch.setattr(cpu, planner, getattr(cpu, planner).__wrapped__)


@CASES
def test_odd_shapes_and_skewed_rows(case):
    for seed in range(120):
        layer, x = case(seed)
        assert backends.backend_name(x, layer.values, layer.crow_indices, ()) == "cpu"
        assert_matches_oracle(layer, x)


@CASES
@pytest.mark.parametrize("parts", [1, 2, 3, 7])
def test_any_split_into_blocks_and_parts(case, parts, tiny_caches, monkeypatch):
    monkeypatch.setattr(cpu, "threads_for", lambda work: parts)
    for seed in range(200, 240):
        assert_matches_oracle(*case(seed))


@CASES
def test_python_threads_where_there_is_no_openmp(case, monkeypatch):
    monkeypatch.setattr(cpu, "threads_for", lambda work: 3)
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    for seed in range(15):
        assert_matches_oracle(*case(seed))


@CASES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("backend", ["plain", "expanded"])
def test_the_backends_that_need_no_compiler(case, dtype, backend, monkeypatch):
    monkeypatch.setattr(backends, "backend_name", lambda *_: backend)
    monkeypatch.setattr(plain, "_SLICE", 50_000)
    for seed in range(25):
        layer, x = case(seed)
        assert_matches_oracle(layer.to(dtype), x.to(dtype))


@pytest.mark.parametrize(("n_in", "n_out", "density"), [(2500, 700, 0.1), (700, 2500, 0.01)])
def test_layers_larger_than_the_caches(n_in, n_out, density):
    assert_matches_oracle(skewed(torch.nn.Linear(n_in, n_out), density), torch.randn(200, n_in))


def test_convolution_in_several_chunks_with_a_short_last_one():
    assert_matches_oracle(SparseConv2d(64, 48, 3, padding=1), torch.randn(13, 64, 14, 14))


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("shape", [(2, 9), (120, 9), (2, 9, 7, 7)])
def test_any_subset_of_the_gradients(needs, shape):
    layer = SparseLinear(9, 20, 0.6) if len(shape) == 2 else SparseConv2d(9, 20, 3, 0.6, padding=1)
    layer.values.requires_grad_(needs[1])
    layer.bias.requires_grad_(needs[2])
    assert_matches_oracle(layer, torch.randn(shape), input_grad=needs[0])


@CASES
def test_stale_scratch_memory_never_shows(case, monkeypatch):
    def poisoned(*sizes):
        memory, addresses = threads.scratch(*sizes)
        return memory.fill_(torch.nan), addresses

    monkeypatch.setattr(cpu, "scratch", poisoned)
    for seed in range(30):
        assert_matches_oracle(*case(seed))


def test_int64_patterns():
    layer, x = linear_case(3)
    layer.crow_indices, layer.col_indices = layer.crow_indices.long(), layer.col_indices.long()
    assert_matches_oracle(layer, x)


@pytest.mark.parametrize("samples", [1, 40])
def test_a_nan_reaches_only_the_outputs_that_it_is_connected_to(samples):
    layer, x = SparseLinear(50, 40, 0.7), torch.randn(samples, 50)
    x[0, 49] = torch.nan
    expected = torch.zeros(samples, 40, dtype=torch.bool)
    expected[0] = layer.to_dense().weight[:, 49] != 0
    assert torch.equal(layer(x).isnan(), expected)


@pytest.mark.parametrize("shape", [(1, 36), (40, 36), (2, 4, 6, 6)])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        *(("col_indices", index, value) for index in (0, 11, -1) for value in (-1, 36, 2**31 - 1)),
        *(("crow_indices", index, value) for index in (0, 2, -1) for value in (-5, 10**9)),
    ],
)
def test_a_pattern_edited_out_of_range_raises_in_both_passes(shape, name, index, value):
    layer = SparseLinear(36, 5, 0.3) if len(shape) == 2 else SparseConv2d(4, 5, 3, 0.3)
    x = torch.randn(shape, requires_grad=True)
    y = layer(x)
    getattr(layer, name).data[index] = value
    for step in (lambda: layer(x), y.sum().backward):
        with pytest.raises(ValueError, match="pattern is not valid"):
            step()
