"""The description of where layers keep their weights."""

import pytest
import torch
from fastai.layers import ConvLayer, NormType
from fastai.text.models.awdlstm import WeightDropout
from torch import nn
from torch.nn.utils import parametrizations

from fastsparana.all import DataParallelEnsembleModule, SparseConv2d, SparseLinear
from fastsparana.core.weights import register_weights, undescribed, weights_of

LAYERS = {
    "linear": (lambda: nn.Linear(3, 5), "linear", [(5, 3)]),
    "sparse": (lambda: SparseLinear(3, 5, 0.5), "linear", [(5, 3)]),
    "sparse convolution": (lambda: SparseConv2d(3, 5, 2, 0.5), "convolution", [(5, 12)]),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), "convolution", [(6, 18)]),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), "convolution", [(6, 6)]),
    "cell": (lambda: nn.GRUCell(3, 2), "recurrent", [(6, 3), (6, 2)]),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2), "recurrent", [(16, 3), (16, 2), (2, 4)] * 2),
    "packed": (lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True), "attention", [(12, 4), (4, 4)]),
    "separate": (lambda: nn.MultiheadAttention(4, 2, kdim=3), "attention", [(4, 4), (4, 3), (4, 4), (4, 4)]),
    "embedding": (lambda: nn.EmbeddingBag(7, 2), "embedding", [(7, 2)]),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_is_described_in_full(layer):
    build, kind, shapes = LAYERS[layer]
    model = nn.Sequential(build(), nn.LayerNorm((2, 3)))
    assert weights_of(model)[0].kind == kind
    assert [weight.matrix_shape for weight in weights_of(model)] == shapes
    assert not undescribed(model)


def test_conv1d_of_transformers_is_transposed():
    (weight,) = weights_of(pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 3))
    assert (weight.dense_shape, weight.matrix_shape) == ((3, 5), (5, 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: parametrizations.weight_norm(nn.Conv1d(3, 4, 1)),
        lambda: parametrizations.spectral_norm(nn.Conv1d(3, 4, 1)),
        lambda: ConvLayer(3, 4, 1, ndim=1, norm_type=NormType.Weight),
        lambda: ConvLayer(3, 4, 1, ndim=1, norm_type=NormType.Spectral),
        lambda: WeightDropout(nn.LSTM(3, 4), 0.5),
    ],
)
def test_a_zero_in_the_parameter_is_a_zero_in_a_computed_weight(build):
    model = build().eval()
    weight = weights_of(model)[-1]
    weight.parameter.detach()[1, 2] = 0
    model(torch.ones(2, 3, 3))
    assert weight.is_computed and not undescribed(model)
    assert torch.equal(getattr(weight.module, weight.attribute) == 0, weight.parameter == 0)


def test_other_matrices_are_named():
    model = nn.Sequential(parametrizations.orthogonal(nn.Linear(3, 3)), nn.Bilinear(2, 3, 4))
    assert [weight.holder for weight in weights_of(model)] == [None]
    assert list(undescribed(model)) == ["0.parametrizations.weight.original", "1.weight"]


def test_a_registration_is_checked():
    class Layer(nn.Module):
        pass

    with pytest.raises(TypeError, match="subclass"):
        register_weights(Layer())
    with pytest.raises(ValueError, match="kind"):
        register_weights(Layer, kind="dense")
    register_weights(Layer, "kernel")
    with pytest.raises(ValueError, match="'kernel', and has none"):
        weights_of(Layer())


def test_the_positions_of_an_ensembles_sparse_layer_are_its_members():
    model = DataParallelEnsembleModule(3, lambda: nn.Sequential(SparseLinear(6, 4, 0.5), nn.Linear(4, 2)))
    sparse, dense = weights_of(model)
    assert dense.dense_shape == (2, 4) and not undescribed(model)
    for i, positions in enumerate(sparse.module.positions()):
        layer = model.member_model(i)[0]
        assert torch.equal(positions, layer.to_dense().weight.flatten().nonzero()[:, 0])
    layer.store(torch.tensor([1, 23]), torch.tensor([2.0, 3.0]))
    assert layer.to_dense().weight.flatten().tolist() == [0, 2, *[0] * 21, 3]
