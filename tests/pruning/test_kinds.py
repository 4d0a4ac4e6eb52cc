"""Pruning reaches every kind of weight that the core describes, and names the rest."""

import pickle
import warnings
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from fastai.layers import ConvLayer, NormType
from fastai.text.models.awdlstm import WeightDropout
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from fastsparana.all import (
    L1Callback,
    PruneCallback,
    TrainSubsetCallback,
    l1_penalty,
    layer_table,
    merge_models,
    model_sparsity,
    plot_pattern,
    prune,
    release_zeros,
    weight_scores,
)
from fastsparana.core.weights import register_weights, weights_of
from tests.pruning.cases import data, ensemble, learner, nonzeros

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.kernel


class Registered(Projection):
    pass


register_weights(Registered, "kernel", transposed=True)


class Around(nn.Module):
    """A classifier of four vectors of four features, around a layer that keeps their size."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(16, 3)

    def forward(self, x):
        if isinstance(self.layer, nn.MultiheadAttention):
            y = self.layer(x, *[x[..., : self.layer.kdim] + 1] * 2)
        else:
            y = self.layer(x.flatten(0, 1) if isinstance(self.layer, nn.RNNCellBase) else x)
        return self.head((y[0] if isinstance(y, tuple) else y).reshape(len(x), 16).tanh())


KINDS = {
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 3, padding=1, groups=2),
    "conv1d": lambda: pytest.importorskip("transformers.pytorch_utils").Conv1D(4, 4),
    "registered": Registered,
    "lstm": lambda: nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(4, 4, batch_first=True),
    "cell": lambda: nn.LSTMCell(4, 4),
    "packed": lambda: nn.MultiheadAttention(4, 2, batch_first=True),
    "separate": lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight_norm_hook": lambda: ConvLayer(4, 4, ndim=1, norm_type=NormType.Weight, act_cls=None),
    "spectral_norm_hook": lambda: ConvLayer(4, 4, ndim=1, norm_type=NormType.Spectral, act_cls=None),
    "weight_dropout": lambda: WeightDropout(nn.LSTM(4, 4, batch_first=True), 0.2),
}


@pytest.fixture(params=KINDS)
def learn(request):
    return learner(Around(KINDS[request.param]()), xy=data(32, (4, 4)))


def used_weights(model):
    """The weights as the layers compute with them."""
    with torch.no_grad():
        model.eval()(torch.ones(1, 4, 4))
        return {each.name: getattr(each.module, each.attribute).clone() for each in weights_of(model)}


def share_of_zeros(model):
    flat = torch.cat([each.flatten() for each in used_weights(model).values()])
    assert flat.isfinite().all()
    return float((flat == 0).float().mean())


@pytest.mark.parametrize("score", ["magnitude", "gradient", "abs_contribution"])
def test_survivors_keep_their_values_and_zeros_hold(learn, score, request):
    before = used_weights(learn.model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "LSTM with projections")
        prune(learn, 0.5, score, scope="layer")
    after = used_weights(learn.model)
    for name, weight in after.items():
        assert weight.count_nonzero() == weight.numel() // 2
        if "spectral" in request.node.name and name != "head":
            assert torch.linalg.matrix_norm(weight.flatten(1), 2) == pytest.approx(1, abs=0.02)
        else:
            assert_close(weight, before[name] * (weight != 0))
    learn.fit(1, 0.1)
    assert share_of_zeros(learn.model) == model_sparsity(learn) == layer_table(learn).sparsity["total"] == 0.5
    assert not torch.equal(used_weights(learn.model)["head"], after["head"])


def test_magnitudes_and_the_penalty_are_of_the_weights_in_use(learn):
    expected = {name: each.abs() for name, each in used_weights(learn.model).items()}
    assert_close(weight_scores(learn), expected)
    assert_close(l1_penalty(learn), sum(each.sum() for each in expected.values()))


def test_callbacks_reach_every_weight(learn):
    learn.fit(2, cbs=[PruneCallback(0.5, "abs_contribution", scope="layer", rounds=2), L1Callback(1e-3)])
    assert share_of_zeros(learn.model) == 0.5
    before = [each.parameter.detach().clone() for each in weights_of(learn.model)]
    learn.fit(1, wd=0.1, cbs=TrainSubsetCallback(0.5, scope="layer"))
    for weight, old in zip(weights_of(learn.model), before, strict=True):
        assert (weight.parameter != old).sum() == round(old.numel() / 4)
    release_zeros(learn).fit(1)
    assert not any(each.mask is not None for each in weights_of(learn.model))


def test_masks_survive_pickling_loading_and_merging(learn):
    model = prune(learn, 0.5, scope="layer").model
    expected = used_weights(model)
    assert_close(used_weights(merge_models([model, model])), expected, rtol=0.02, atol=0)
    for copy in (deepcopy(model), *([] if "Parametrized" in str(model) else [pickle.loads(pickle.dumps(model))])):
        copy.load_state_dict(model.state_dict())
        learner(copy, xy=data(32, (4, 4))).fit(1)
        assert share_of_zeros(copy) == 0.5


@pytest.mark.parametrize("kind", ["transposed", "gru", "packed", "weight_norm", "spectral_norm"])
def test_members_are_pruned_as_they_are_alone(kind):
    together = ensemble(lambda: Around(KINDS[kind]()), xy=data(32, (4, 4)), backend="loop")
    alone = [learner(together.model.member_model(i), xy=data(32, (4, 4))) for i in range(together.model.world_size)]
    for learn in (together, *alone):
        prune(learn, 0.6, "abs_contribution")
    assert_close([used_weights(each) for each in together.model.models()], [used_weights(each.model) for each in alone])


def mean_inputs(model, *inputs, **options):
    return weight_scores(model, lambda weight, mean_input: mean_input, dl=[(*inputs, None)], **options)


def test_the_inputs_of_a_stacked_recurrent_layer():
    rnn, first, x = nn.GRU(3, 5, 2), nn.GRU(3, 5), torch.randn(6, 2, 3)
    first.load_state_dict(rnn.state_dict(), strict=False)
    lower, upper = first(x)[0], rnn(x)[0]
    previous = [F.pad(each, (0, 0, 0, 0, 1, -1)) for each in (lower, upper)]
    found = mean_inputs(rnn, x)
    for name, inputs in zip(found, (x, previous[0], lower, previous[1]), strict=True):
        assert_close(found[name], inputs.mean((0, 1)).expand(15, -1))


def test_the_inputs_of_packed_attention_and_of_a_fused_block():
    block, (query, key, value) = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), torch.randn(3, 2, 5, 4)
    expected = torch.cat([each.mean((0, 1)).expand(4, 4) for each in (query, key, value)])
    assert_close(mean_inputs(block.self_attn, query, key, value)["in_proj_weight"], expected)
    assert_close(mean_inputs(block, query)["self_attn.in_proj_weight"], expected[:4].repeat(3, 1))


def test_the_inputs_of_a_transposed_convolution_and_of_an_embedding():
    layer, x = nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), torch.randn(5, 4, 3, 3)
    assert_close(mean_inputs(layer, x)[""], x.mean((0, 2, 3))[:, None, None, None].expand_as(layer.weight))
    for table in (nn.Embedding(3, 2), nn.EmbeddingBag(3, 2)):
        assert mean_inputs(table, torch.tensor([[0, 2], [2, 2]]))[""].tolist() == [[0.25] * 2, [0] * 2, [0.75] * 2]


def test_a_neuron_of_a_transposed_layer_is_an_output():
    weight = prune(nn.ConvTranspose1d(4, 6, 4, groups=2), 0.75, scope="neuron").weight
    assert weight.view(2, 2, 3, 4).count_nonzero((1, 3)).unique().tolist() == [2]
    layer = prune(Registered(), 0.5, scope="neuron")
    assert plot_pattern(layer).images[0].get_array().tolist() == (layer.kernel.T != 0).float().tolist()


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_normalisation_keeps_a_weight_in_each_vector(dim):
    layer = parametrizations.weight_norm(nn.Linear(10, 10), dim=dim)
    before = layer.weight.detach().clone()
    after = prune(layer, 0.9, scope="global").weight
    assert after.count_nonzero() == 10
    assert_close(after, before * (after != 0))


def language_model():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False))
    model[2].weight = model[0].weight
    return model


def test_embeddings_and_tied_heads_are_spared_unless_named():
    with pytest.warns(UserWarning, match=r"'0', '2' \(an embedding"):
        model = prune(language_model(), 0.75)
    assert nonzeros(model) == [16, 160]
    assert model_sparsity(model) == pytest.approx(48 / 224)
    for name in "02":
        model = prune(language_model(), 0.25, layers=name)
        assert list(weight_scores(model, layers=name)) == [name]
        assert nonzeros(prune(model, {"2": 0.5})) == [64, 80]
        assert len(list(model.buffers())) == 1


def test_a_pruned_embedding_takes_sparse_gradients_and_new_rows():
    table = prune(nn.Embedding(4, 5, sparse=True), 0.5)
    kept = torch.cat([table.weight != 0, torch.ones(2, 5, dtype=torch.bool)])
    table.weight.data = F.pad(table.weight.data, (0, 0, 0, 2))
    table(torch.arange(6)).sum().backward()
    assert torch.equal(table.weight.grad.to_dense(), kept.float())


def test_a_weight_can_be_chosen_by_its_own_name():
    rnn = prune(nn.RNN(4, 4), 0.5, layers="weight_hh_l0")
    assert (rnn.weight_ih_l0.count_nonzero(), rnn.weight_hh_l0.count_nonzero()) == (16, 8)


def test_unknown_matrices_are_named_and_count_as_dense():
    model = nn.Sequential(Projection(), parametrizations.orthogonal(nn.Linear(4, 4)), nn.Linear(4, 8))
    with pytest.warns(UserWarning, match=r"'0.kernel', '1.parametrizations.*register_weights"):
        prune(model, 0.5)
    assert model_sparsity(model) == 0.25
    assert layer_table(model).storage.tolist() == ["masked", "unknown", "unknown", ""]
    with pytest.raises(ValueError, match=r"Nothing to prune.*'kernel'"):
        prune(Projection(), 0.5)


def test_layers_may_be_an_iterator():
    model = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 3))
    assert nonzeros(prune(model, 0.25, scope="layer", layers=model.children())) == [180, 45]
    learn = learner(model, cbs=[PruneCallback(0.5, layers=iter("0")), L1Callback(layers=model.children())])
    learn.fit(1)
    release_zeros(learn).fit(1)
    assert nonzeros(model) == [120, 60]


def test_gpt2_is_pruned_and_measured_on_a_tokenizers_batches():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), torch.randint(50, (3, 5))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    with pytest.warns(UserWarning, match="'transformer.wte', 'transformer.wpe', 'lm_head'") as caught:
        prune(model, 0.75, "abs_contribution", scope="neuron", dl=[batch])
    assert caught[0].filename == __file__
    assert model.transformer.h[0].mlp.c_fc.weight.count_nonzero(0).tolist() == [2] * 32
    assert layer_table(model, batch).useful_flops["transformer.h.0.mlp.c_fc"] == 2 * 64 * 5
