"""The sparse layers as drop-ins for torch's."""

import numpy as np
import pytest
import scipy.sparse
import torch
from fastai.torch_core import TensorImage, apply_init
from torch import nn

from fastsparana.sparse.layers import SparseConv2d, SparseLinear
from tests.kernels.oracle import assert_matches_oracle, assert_near, stored_entries


@pytest.fixture(params=["linear", "conv", "pointwise"])
def case(request):
    if request.param == "linear":
        return SparseLinear(12, 9, 0.6), torch.randn(20, 12)
    return SparseConv2d(6, 9, 3 if request.param == "conv" else 1, 0.6), torch.randn(4, 6, 7, 5)


@pytest.mark.parametrize("leading", [(), (0,), (1,), (3, 0), (2, 3, 5)])
def test_any_leading_dimensions(leading):
    assert_matches_oracle(SparseLinear(12, 9, 0.6), torch.randn(*leading, 12))


@pytest.mark.parametrize("leading", [(), (0,)])
def test_one_image_or_none(leading):
    assert_matches_oracle(SparseConv2d(3, 4, 3, 0.5), torch.randn(*leading, 3, 6, 5))


def test_inputs_and_gradients_that_are_not_contiguous(case):
    layer, x = case
    for strided in (x.mT.contiguous().mT, x[::2], x[:1].expand_as(x), x.movedim(1, -1).contiguous().movedim(-1, 1)):
        assert_matches_oracle(layer, strided)
    dense = layer.to_dense()
    layer.zero_grad()
    for module in (layer, dense):
        module(x).sum().backward()
    assert_near(layer.values.grad, stored_entries(layer, dense.weight.grad))


@pytest.mark.parametrize("sparsity", [0.0, 1.0])
def test_all_weights_or_none(sparsity):
    assert_matches_oracle(SparseLinear(12, 9, sparsity), torch.randn(20, 12))
    assert_matches_oracle(SparseConv2d(3, 4, 3, sparsity), torch.randn(2, 3, 6, 5))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("features", [(0, 4), (4, 0)])
def test_no_features(features):
    assert_matches_oracle(SparseLinear(*features), torch.randn(5, features[0]))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
def test_padding(mode, padding):
    layer = SparseConv2d(3, 4, (2, 3), 0.5, padding=padding, dilation=(1, 2), padding_mode=mode)
    assert_matches_oracle(layer, torch.randn(2, 3, 6, 7))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_types(case, dtype):
    layer, x = case
    assert_matches_oracle(layer.to(dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(case, dtype):
    layer, x = case
    with torch.autocast("cpu", dtype):
        assert layer(x).dtype == layer(x.to(dtype)).dtype == dtype
        assert_matches_oracle(layer, x)
        assert layer.values.grad.dtype == torch.float32
        assert layer.double()(x.double()).dtype == torch.float64


def test_fastai_subclasses_keep_their_type_and_metadata(case):
    layer, x = case
    image = TensorImage(x, origin="camera").requires_grad_()
    y = layer(image)
    y.sum().backward()
    assert type(y) is TensorImage
    assert y.origin == "camera"
    assert_near(image.grad.as_subclass(torch.Tensor), torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0])


def test_outputs_may_be_changed_in_place_and_work_in_inference_mode(case):
    layer, x = case
    with torch.inference_mode():
        expected = layer(x).relu()
    y = layer(x).relu_()
    y.sum().backward()
    assert torch.equal(y, expected)


def test_a_pattern_changed_between_steps_takes_effect(case):
    layer, x = case
    assert_matches_oracle(layer, x)
    other = type(layer).from_dense(layer.to_dense(), layer.to_dense().weight.flip(0, 1) != 0)
    layer.crow_indices.data.copy_(other.crow_indices)
    layer.col_indices.data.copy_(other.col_indices)
    assert_matches_oracle(layer, x)


def test_a_pattern_changed_within_a_step_is_noticed(case):
    layer, x = case
    y = layer(x)
    layer.col_indices.add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("sparsity", [0.5, 0.99])
def test_outputs_start_with_the_variance_of_a_dense_layer(sparsity):
    x = torch.randn(64, 1000)
    ratio = SparseLinear(1000, 500, sparsity)(x).std() / nn.Linear(1000, 500)(x).std()
    assert 0.95 < ratio < 1.05


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.kaiming_normal_,
        nn.init.kaiming_uniform_,
        nn.init.xavier_uniform_,
        nn.init.normal_,
        lambda w: w.data.normal_(),
    ],
)
def test_fastai_initialisers_give_the_variance_of_a_dense_layer(initialise):
    layers, x = nn.ModuleList([SparseLinear(1000, 500, 0.95), nn.Linear(1000, 500)]), torch.randn(64, 1000)
    apply_init(layers, initialise)
    assert 0.95 < layers[0](x).std() / layers[1](x).std() < 1.05


def test_a_deep_sparse_net_trains():
    blocks = [module for _ in range(6) for module in (SparseLinear(128, 128, 0.9), nn.ReLU())]
    model, x = nn.Sequential(*blocks, nn.Linear(128, 2)), torch.randn(128, 128)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        loss = nn.functional.cross_entropy(model(x), (x[:, :8].sum(1) > 0).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.05


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adafactor", "RMSprop", "LBFGS"])
def test_torch_optimizers(name):
    layer, x = SparseLinear(12, 9, 0.6, bias=False), torch.randn(20, 12)
    optimizer = getattr(torch.optim, name)(layer.parameters(), lr=0.01)

    def loss():
        optimizer.zero_grad()
        value = layer(x).square().mean()
        value.backward()
        return value

    assert optimizer.step(loss) > loss()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_conversions(case):
    layer, x = case
    matrix, window = layer.to_dense().weight.flatten(1), [layer.kernel_size] if x.ndim == 4 else []
    assert layer.col_indices.dtype == layer.crow_indices.dtype == torch.int32
    assert torch.equal(layer.values, matrix[matrix != 0])
    assert torch.equal(layer.to_sparse_csr().to_dense(), matrix)
    assert (layer.to_scipy().toarray() == matrix.detach().numpy()).all()
    copies = [
        type(layer).from_sparse_csr(layer.to_sparse_csr(), *window, layer.bias),
        type(layer).from_scipy(layer.to_scipy().tocoo(), *window, layer.bias),
        type(layer).from_dense(layer.to_dense()),
    ]
    for copy in copies:
        assert torch.equal(copy(x), layer(x))
        assert copy.values.data_ptr() != layer.values.data_ptr()


def test_scipy_matrices_may_be_unsorted_with_repeats():
    matrix = scipy.sparse.csr_matrix(([1, 2, 3], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    assert SparseLinear.from_scipy(matrix).to_dense().weight.tolist() == [[2, 0, 4], [0, 0, 0]]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [torch.as_tensor, TensorImage])
@pytest.mark.parametrize("older_torch", [False, True])
def test_modules_that_read_the_weight_run_the_sparse_kernels(training, kind, older_torch, monkeypatch):
    if older_torch:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    dense, sparse = (nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).train(training) for _ in range(2))
    sparse.load_state_dict(dense.state_dict())
    for name in ("linear1", "linear2", "self_attn.out_proj"):
        layer = SparseLinear(*dense.get_submodule(name).weight.shape[::-1], 0.5)
        sparse.set_submodule(name, layer)
        dense.set_submodule(name, layer.to_dense())
    monkeypatch.setattr("fastsparana.sparse.weight.densify", None)
    x = torch.randn(3, 5, 16)
    with torch.set_grad_enabled(training):
        y = sparse(kind(x))
        assert type(y) is type(kind(x))
        assert_near(y.as_subclass(torch.Tensor), dense(x))


def test_the_weight_is_differentiable(case):
    layer, _ = case
    (layer.weight.square().sum() + layer.weight.transpose(0, 1).square().sum()).backward()
    assert_near(layer.values.grad, 4 * layer.values)


@pytest.mark.parametrize(
    "change",
    [
        "nn.init.zeros_(layer.weight)",
        "layer.weight.data.mul_(2)",
        "layer.weight.data *= 2",
        "layer.weight *= 2",
        "layer.weight[0].zero_()",
        "layer.weight[:, 1:3] = 0",
        "layer.weight.data.flatten(1).T[2].neg_()",
        "layer.weight.chunk(3)[1].clamp_(min=0)",
        "torch.mul(layer.weight, 3, out=layer.weight)",
        "first, second = layer.weight[0], layer.weight[1]; first.zero_(); second.zero_()",
        "layer.weight.clone().zero_(); layer.weight[[0, 1]].zero_()",
    ],
)
def test_a_change_to_the_weight_is_that_of_a_dense_layer(case, change):
    sparse, _ = case
    dense = sparse.to_dense()
    for layer in (sparse, dense):
        with torch.no_grad():
            exec(change, {"layer": layer, "nn": nn, "torch": torch})
    assert torch.equal(sparse.to_dense().weight, dense.weight)


def test_a_change_that_the_pattern_cannot_hold_is_refused(case):
    layer, _ = case
    before = layer.values.detach().clone()
    for change in (nn.init.uniform_, lambda weight: weight.normal_(1), lambda weight: weight.data[0].add_(1)):
        with pytest.raises(RuntimeError, match="does not store"):
            change(layer.weight)
    with pytest.raises(RuntimeError, match=r"layer\.values"):
        layer.weight.requires_grad = False
    assert torch.equal(layer.values, before)


@pytest.mark.parametrize("stride", [1, 2, (1, 1)])
def test_a_stride_in_the_place_of_the_sparsity_is_refused(stride):
    with pytest.raises(ValueError, match="looks like a stride"):
        SparseConv2d(3, 4, 3, stride)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("at_a_time", [10**6, 30])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_input(layout, at_a_time, monkeypatch):
    monkeypatch.setattr("fastsparana.sparse.layers._DENSE_ENTRIES", at_a_time)
    layer, x = SparseLinear(12, 9, 0.6), torch.randn(7, 12).relu()
    outputs = [layer(each) for each in (x, x.to_sparse(layout=layout))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), layer.values) for each in outputs))


def test_sizes_may_be_numpy_integers():
    n_in, n_out, size = np.array([3, 4, 2])
    assert_matches_oracle(SparseConv2d(n_in, n_out, size, 0.5, stride=size, padding=[1]), torch.randn(2, 3, 6, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SparseLinear(4, 4, 90), "from 0 to 1"),
        (lambda: SparseLinear(4, 4, False), "from 0 to 1"),
        (lambda: SparseConv2d(4, 4, 3, groups=2), "groups=1"),
        (lambda: SparseConv2d(4, 4, 3, stride=0), "stride"),
        (lambda: SparseLinear(4, 4)(torch.ones(2, 5)), "Expected 4 input features"),
        (lambda: SparseLinear(4, 4)(torch.ones(2, 4).double()), "dtype torch.float64"),
        (lambda: SparseLinear(4, 4)(torch.ones(2, 4, device="meta")), "input is on meta"),
        (lambda: SparseConv2d(4, 4, 3)(torch.ones(1, 3, 5, 5)), "4 channels"),
        (lambda: SparseConv2d(4, 4, 3)(torch.ones(1, 4, 2, 5)), "smaller than the kernel"),
        (lambda: SparseLinear.from_dense(nn.Conv2d(1, 1, 1)), "needs an nn.Linear"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        call()
