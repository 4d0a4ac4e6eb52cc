"""The kernels for bitmaps against the dense layer in float64."""

import pytest
import torch

from fastsparana.kernels.sparse import backends, cpu, cpu_integers
from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import to_sparse
from fastsparana.sparse.layers import SparseLinear
from tests.kernels.oracle import assert_inference_matches, assert_matches_oracle, assert_near, block_case, linear_case


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("storage", ["columns", "bitmap", "int8"])
def test_inference_on_odd_shapes(storage, parts, monkeypatch):
    monkeypatch.setattr(cpu_integers, "AVAILABLE", False)
    monkeypatch.setattr(cpu, "threads_for", lambda work: parts)
    for seed in range(25):
        assert_inference_matches(linear_case(seed)[0], storage, (*range(1, 10), 17, 24, 41, 70))
        assert_inference_matches(block_case(seed), storage, (3, 17, 41, 128))


@pytest.mark.skipif(not cpu_integers.AVAILABLE, reason="needs AVX-512 VNNI")
@pytest.mark.parametrize("parts", [1, 3])
@torch.no_grad()
def test_the_integer_product_is_exact_for_inputs_of_16_bits(parts, monkeypatch):
    monkeypatch.setattr(cpu, "threads_for", lambda work: parts)
    full = SparseLinear(1500, 70, 0)
    full.values.fill_(1)  # Its sums would overflow 32 bits.
    for layer in (full, *(linear_case(seed)[0] for seed in range(20)), *map(block_case, range(20))):
        dense = to_sparse(layer, int8=True).to_dense().double()
        for samples in (9, 33, 100, 250, 300):
            x = torch.randint(0 if layer is full else -32767, 32768, (samples, layer.in_features)).float()
            x[:, 0], x[1] = 32767, 0
            x *= 2.0 ** torch.randint(-20, -10, (samples, 1))
            assert_near(layer(x), dense(x.double()))


@pytest.mark.parametrize("scale", [1e-35, 1, 1e35])
@torch.no_grad()
def test_int8_is_off_by_at_most_half_a_step_of_each_input(scale):
    layer, x = to_sparse(SparseLinear(100, 30, 0.5, bias=False), int8=True), torch.randn(40, 100) * scale
    dense = layer.to_dense().double()
    bound = x.abs().amax(1, True) / 65534 * dense.weight.abs().sum(1)
    assert ((layer(x) - dense(x.double())).abs() <= bound).all()


def test_a_bitmap_gives_back_its_columns_and_trains():
    for seed in range(25):
        layer, x = linear_case(seed)
        col = layer.col_indices
        layer.store_columns(col, as_bitmap=True)
        assert torch.equal(layer.col_indices, col)
        assert torch.equal(backends.plain_columns(layer.col_bitmap, layer.nnz), col.long())
        assert_matches_oracle(layer, x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("samples", [2, 20])
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_an_input_that_is_not_finite_reaches_only_its_own_outputs(bad, samples, int8):
    layer, x = SparseLinear(50, 40, 0.5), torch.randn(samples, 50)
    x[1, 49], apart = bad, layer.weight[:, 49] == 0
    y = to_sparse(layer, int8=int8)(x)
    assert layer.has_bitmap and y[0].isfinite().all() and torch.equal(y[1].isfinite(), apart)


@pytest.mark.parametrize("samples", [1, 40])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("row", [0, 20, -1])
@pytest.mark.parametrize(
    ("name", "value"), [("col_bitmap", 255), ("col_bitmap", 0), ("crow_indices", -5), ("crow_indices", 10**9)]
)
@pytest.mark.parametrize("block", [1, 4])
@torch.no_grad()
def test_a_pattern_edited_out_of_step_raises(samples, int8, row, name, value, block):
    layer = to_sparse(prune(torch.nn.Linear(70, 40), 0.5, block=block), min_sparsity=0, int8=int8)
    getattr(layer, name)[row] = value
    with pytest.raises(ValueError, match="pattern is not valid"):
        layer(torch.randn(samples, 70))


@pytest.mark.parametrize("column", [-1, 70])
@torch.no_grad()
def test_a_block_whose_column_is_out_of_range_raises(column):
    layer = SparseLinear(70, 8, 0)
    layer.col_indices.view(8, 70)[:, -1] = column
    with pytest.raises(ValueError, match="pattern is not valid"):
        layer(torch.randn(40, 70))
