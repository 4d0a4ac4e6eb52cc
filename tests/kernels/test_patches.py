"""The kernel for channels-last images against the dense convolution in float64."""

import pytest
import torch

from fastsparana.kernels import threads
from fastsparana.kernels.sparse import cpu
from fastsparana.sparse.layers import SparseConv2d
from tests.kernels.oracle import assert_near, assert_patches_match, skewed


def images(*shape):
    return torch.randn(*shape).movedim(3, 1)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(
    ("window", "shape"),
    [
        ({"kernel_size": 3, "padding": 1}, (6, 9, 13)),
        ({"kernel_size": 3, "padding": (3, 0), "bias": False}, (2, 12, 16)),
        ({"kernel_size": (2, 3), "stride": (1, 2), "dilation": (2, 1), "padding": (0, 2)}, (3, 17, 29)),
    ],
)
def test_odd_shapes_and_skewed_rows(window, shape, parts, monkeypatch):
    monkeypatch.setattr(cpu, "threads_for", lambda work: parts)
    torch.manual_seed(0)
    for n_in, n_out, density in [(16, 16, 0.5), (17, 50, 0.3), (70, 33, 0.3), (100, 47, 0.02)]:
        threads.scratch(2**19)[0].fill_(torch.nan)
        assert_patches_match(skewed(torch.nn.Conv2d(n_in, n_out, **window), density), shape)


@pytest.mark.parametrize(("n_in", "size", "dilation"), [(5, 14, 1), (16, 2, 1), (16, 14, 9)])
@torch.no_grad()
def test_shapes_that_patches_do_not_suit(n_in, size, dilation):
    layer, x = SparseConv2d(n_in, 16, 3, 0.5, padding=dilation, dilation=dilation), images(8, size, size, n_in)
    assert_near(layer(x), layer.to_dense().double()(x.double()))


@torch.no_grad()
def test_a_nan_reaches_only_the_outputs_that_it_is_connected_to():
    layer, x = SparseConv2d(20, 20, 3, padding=1), images(8, 14, 14, 20)
    x[3, 19, 2, 7] = torch.nan
    assert torch.equal(layer(x).isnan(), layer(x.contiguous()).isnan()) and layer(x).isnan().any()


@pytest.mark.parametrize("index", [0, 9, -1])
@pytest.mark.parametrize("value", [-5, 10**9])
@pytest.mark.parametrize("name", ["crow_indices", "col_indices"])
@torch.no_grad()
def test_a_pattern_edited_out_of_range_raises(name, index, value):
    layer = SparseConv2d(20, 20, 3, padding=1)
    getattr(layer, name)[index] = value
    with pytest.raises(ValueError, match="pattern is not valid"):
        layer(images(8, 14, 14, 20))
