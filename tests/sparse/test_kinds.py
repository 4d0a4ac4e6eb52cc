"""`to_sparse` on each kind of layer and in each storage, against the dense model."""

import pickle
from copy import deepcopy

import pytest
import torch
from fastai.torch_core import TensorImage
from torch import nn
from torch.testing import assert_close

from fastsparana.kernels.sparse import backends
from fastsparana.pruning.analysis.statistics import model_sparsity
from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import sparsify, to_dense, to_sparse
from fastsparana.sparse.layers import SparseLayer, SparseLinear

IDS = torch.tensor([[0, 3, 3, 19], [7, 3, 0, 1]])


def conv1d_of_gpt2(n_in, n_out):
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(n_out, n_in)


KINDS = {
    "linear": lambda: (nn.Linear(37, 12), torch.randn(3, 37)),
    "gpt2": lambda: (conv1d_of_gpt2(37, 12), torch.randn(2, 9, 37)),
    "square gpt2": lambda: (conv1d_of_gpt2(12, 12), torch.randn(1, 12)),
    "conv2d": lambda: (nn.Conv2d(4, 6, 3, padding=1), torch.randn(2, 4, 5, 6)),
    "strided pointwise": lambda: (nn.Conv2d(4, 6, 1, stride=(2, 3)), torch.randn(2, 5, 7, 4).movedim(3, 1)),
    "conv1d": lambda: (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), torch.randn(2, 4, 11)),
    "circular conv1d": lambda: (nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular"), torch.randn(4, 11)),
    "embedding": lambda: (nn.Embedding(20, 37), IDS),
    "padded embedding": lambda: (nn.Embedding.from_pretrained(torch.randn(20, 8), False, padding_idx=3), IDS.int()),
    "bag": lambda: (nn.EmbeddingBag(20, 9, mode="mean", padding_idx=3), IDS),
}


def thinned(model, sparsity):
    for weight in (each.detach() for each in model.parameters() if each.ndim > 1):
        weight.masked_fill_(torch.rand_like(weight) < sparsity, 0)
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def test_outputs_gradients_and_the_way_back(kind, sparsity):
    dense, x = KINDS[kind]()
    sparse = to_sparse(deepcopy(thinned(dense, sparsity)), 0)
    assert isinstance(sparse, SparseLayer) and torch.equal(sparse.weight, dense.weight)
    assert torch.equal(type(sparse).from_dense(dense).values, sparse.values)
    with torch.no_grad():
        for copy in (sparse, pickle.loads(pickle.dumps(sparse)), sparse.to_dense()):
            assert_close(copy(x), dense(x))
    direction = torch.randn_like(dense(x))
    for layer in (dense, sparse):
        layer(x).backward(direction)
    to_dense(sparse)
    assert type(sparse) is type(dense) and vars(sparse).keys() == vars(dense).keys()
    assert_close(sparse.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert_close(sparse.weight.grad, dense.weight.grad * (dense.weight != 0))


@pytest.mark.parametrize("kind", ["linear", "square gpt2", "embedding"])
def test_pruning_a_sparse_layer_further_is_pruning_the_dense_one(kind):
    dense, x = KINDS[kind]()
    start = deepcopy(prune(dense, 0.3).state_dict())
    sparse = to_sparse(deepcopy(dense), 0)
    assert sparse.has_bitmap
    for earlier in (start, deepcopy(sparse.state_dict())):
        with torch.no_grad():
            sparse.weight *= 2
        assert_close(prune(sparse, 0.6, rewind_to=earlier)(x), prune(dense, 0.6)(x))


def test_sparsify_keeps_the_variance_of_a_transposed_layer_and_spares_embeddings():
    model, ids = nn.Sequential(nn.Embedding(500, 300), conv1d_of_gpt2(300, 100)), torch.arange(500)
    before = model(ids).std()
    with pytest.warns(UserWarning, match="an embedding"):
        sparsify(model, 0.9)
    assert type(model[0]) is nn.Embedding and model[1].nnz == 3000 and 0.9 < model(ids).std() / before < 1.1


def test_each_layer_gets_the_storage_that_suits_it():
    layers = [nn.Linear(512, 512) for _ in range(3)]
    model = nn.Sequential(*map(thinned, [*layers, nn.Linear(512, 16)], [0.3, 0.5, 0.95, 0.95]))
    with pytest.warns(UserWarning, match="'0'.*below the.*'3' .too small"):
        to_sparse(model)
    assert [getattr(each, "has_bitmap", None) for each in model] == [None, True, False, None]


@pytest.mark.parametrize(
    ("layer", "sparsity", "reason"),
    [
        (lambda: nn.Linear(8192, 32), 0.9, "too small"),
        (lambda: nn.Conv2d(64, 128, 1), 0.9, "too small"),
        (lambda: nn.Conv2d(64, 64, 3), 0.75, "below the 80%"),
        (lambda: nn.Linear(512, 512).double(), 0.9, "float64"),
        (lambda: nn.Linear(512, 512).bfloat16(), 0.9, "bfloat16"),
    ],
)
def test_a_layer_that_would_get_slower_stays_dense_unless_asked(layer, sparsity, reason):
    layer = thinned(layer(), sparsity)
    with pytest.warns(UserWarning, match=reason):
        assert not isinstance(to_sparse(layer), SparseLayer)
    assert isinstance(to_sparse(layer, 0.7), SparseLayer)


@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_fastais_tensors_reach_the_bitmap_kernels_and_keep_their_type(int8, monkeypatch):
    layer, x = to_sparse(SparseLinear(40, 30, 0.5), int8=int8), torch.randn(2, 40)
    expected = layer.to_dense()(x)
    monkeypatch.delattr(backends, "columns")
    y = layer(TensorImage(x))
    assert type(y) is TensorImage
    assert_close(y.as_subclass(torch.Tensor), expected)


@pytest.mark.parametrize("kind", ["linear", "embedding"])
def test_a_bitmap_under_vmap_compile_and_export(kind):
    layer, x = KINDS[kind]()
    members = [to_sparse(prune(each, 0.5), 0) for each in (layer, KINDS[kind]()[0])]
    stacked = torch.func.stack_module_state(members)
    assert_close(torch.vmap(lambda state: torch.func.functional_call(layer, state, x))(stacked)[1], members[1](x))
    assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.parametrize("index", [-1, 20])
@pytest.mark.parametrize("training", [False, True])
def test_an_id_out_of_range_is_refused(index, training):
    layer = to_sparse(thinned(nn.Embedding(20, 8), 0.8))
    with torch.set_grad_enabled(training), pytest.raises(IndexError):
        layer(torch.tensor([index]))


@pytest.mark.parametrize("samples", [1, 3, 40])
def test_int8_is_the_layer_with_rounded_weights(samples):
    dense, x = prune(nn.Linear(100, 30), 0.5), torch.randn(samples, 100, requires_grad=True)
    layer = to_sparse(deepcopy(dense), 0, int8=True)
    rounded = layer.to_dense()
    assert layer.values.dtype == torch.int8 and model_sparsity(layer) == 0.5
    assert ((rounded.weight - dense.weight).abs() <= dense.weight.abs().amax(1, True) / 253).all()
    with torch.no_grad():
        assert_close(layer(x), rounded(x), rtol=0, atol=2e-4 if samples > 8 else 1e-6)
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (layer, rounded)))
    with pytest.raises(RuntimeError, match="int8"):
        layer.weight.detach().mul_(2)
    fresh = SparseLinear(100, 30)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x), layer(x))
    assert torch.equal(to_dense(layer).weight, rounded.weight) and layer.weight.requires_grad


def test_a_failed_int8_conversion_changes_nothing():
    model = prune(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), 0.5, scope="layer")
    model[1].weight.data[model[1].weight_kept] = torch.inf
    before = deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"'1'.*not finite"):
        to_sparse(model, 0, int8=True)
    assert_close(model.state_dict(), before)
    assert all(each.requires_grad for each in model.parameters())
