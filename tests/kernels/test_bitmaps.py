"""The kernels for bitmaps against the dense layer in float64."""

import pytest
import torch

from fastsparana.kernels.sparse import backends, cpu
from fastsparana.sparse.convert import to_sparse
from fastsparana.sparse.layers import SparseLinear
from tests.kernels.oracle import assert_matches_oracle, assert_near, linear_case


def with_bitmap(layer):
    layer.store_columns(layer.col_indices, as_bitmap=True)
    return layer


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("storage", ["columns", "bitmap", "int8"])
def test_inference_on_odd_shapes(storage, parts, monkeypatch):
    monkeypatch.setattr(cpu, "threads_for", lambda work: parts)
    for seed in range(25):
        layer, _ = linear_case(seed)
        layer = {"columns": lambda each: each, "bitmap": with_bitmap, "int8": lambda each: to_sparse(each, int8=True)}[
            storage
        ](layer)
        dense = layer.to_dense().double()
        for samples in (*range(1, 10), 17, 24, 41, 70):
            x = torch.randn(1, samples, layer.in_features)
            with torch.no_grad():
                assert_near(layer(x), dense(x.double()))


def test_a_bitmap_gives_back_its_columns_and_trains():
    for seed in range(25):
        layer, x = linear_case(seed)
        col = layer.col_indices
        assert torch.equal(with_bitmap(layer).col_indices, col)
        assert torch.equal(backends.plain_columns(layer.col_bitmap, layer.nnz), col.long())
        assert_matches_oracle(layer, x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@torch.no_grad()
def test_an_input_that_is_not_finite_reaches_only_its_own_outputs(bad):
    layer, x = with_bitmap(SparseLinear(50, 40, 0.5)), torch.randn(2, 50)
    x[1, 49] = bad
    assert layer(x)[0].isfinite().all() and torch.equal(layer(x)[1].isfinite(), layer.weight[:, 49] == 0)


@pytest.mark.parametrize("samples", [1, 40])
@pytest.mark.parametrize("row", [0, 20, -1])
@pytest.mark.parametrize(
    ("name", "value"), [("col_bitmap", 255), ("col_bitmap", 0), ("crow_indices", -5), ("crow_indices", 10**9)]
)
@torch.no_grad()
def test_a_pattern_edited_out_of_step_raises(samples, row, name, value):
    layer = with_bitmap(SparseLinear(70, 40, 0.5))
    getattr(layer, name)[row] = value
    with pytest.raises(ValueError, match="pattern is not valid"):
        layer(torch.randn(samples, 70))
