"""With `block=`, neighbouring neurons keep the same inputs."""

from copy import deepcopy

import pytest
from torch import nn
from torch.testing import assert_close

from fastsparana.all import PruneCallback, RigLCallback, model_sparsity, prune, sparsify, to_sparse
from fastsparana.sparse.layer_weights import all_layers
from tests.pruning.cases import convnet, data, ensemble, learner, mlp, weights
from tests.pruning.test_calibration import error, related
from tests.pruning.test_kinds import KINDS, Around

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:LSTM with projections")


def assert_in_blocks(model, size):
    for layer in all_layers(model):
        kept = layer.kept() if not layer.is_sparse else layer.entries(layer.module.dense_weight() != 0)
        for block in kept.view(layer.n_members * layer.groups, -1, layer.matrix_shape[1]).split(size, 1):
            assert (block == block[:, :1]).all(), layer.name


@pytest.mark.parametrize("sparse", [False, True])
def test_the_blocks_with_the_largest_mean_stay(sparse):
    layer = nn.Linear(10, 12)
    weight = layer.weight.detach().clone()
    means = weight.abs().view(3, 4, 10).mean(1)
    expected = weight * (means > means.median()).repeat_interleave(4, 0)
    prune(to_sparse(layer, min_sparsity=0) if sparse else layer, 0.5, block=4)
    assert_close(weights(layer)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("scope", [None, "layer", "neuron"])
@pytest.mark.parametrize("method", ["magnitude", "gradient", "wanda", "sparsegpt", "callback", "sparse callback"])
@pytest.mark.parametrize("make", [mlp, convnet])
def test_every_method_leaves_whole_blocks(make, method, scope):
    learn = learner(make(0))
    if method == "sparse callback":
        to_sparse(learn, min_sparsity=0)
    if method.endswith("callback"):
        learn.fit(2, cbs=PruneCallback(0.75, scope=scope, block=4))
    else:
        prune(learn, 0.75, method, scope=scope, block=4)
    assert_in_blocks(learn.model, 4)
    assert 0.75 <= model_sparsity(learn) < 0.78 and all(each.any() for each in weights(learn.model))


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer(kind, method):
    learn = learner(Around(KINDS[kind]()), xy=data(32, (4, 4)))
    assert_in_blocks(prune(learn, 0.5, method, block=2).model, 2)
    assert model_sparsity(learn) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("sparse", [False, True])
def test_each_member_gets_the_blocks_that_it_would_alone(sparse):
    learn = ensemble(mlp)
    alone = [prune(learn.model.member_model(i), 0.7, block=4) for i in range(2)]
    prune(to_sparse(learn, min_sparsity=0) if sparse else learn, 0.7, block=4)
    assert_close([weights(learn.model.member_model(i)) for i in range(2)], [weights(each) for each in alone])


def test_blocks_go_with_a_pattern():
    layer = prune(nn.Linear(16, 8), 0.5, "sparsegpt", dl=[related(64, 16)], pattern=(2, 4), block=4)
    assert_in_blocks(layer, 4)
    assert (layer.weight.view(8, 4, 4).count_nonzero(2) == 2).all()


def test_sparsegpt_corrects_the_blocks_that_stay():
    dense, x = nn.Linear(200, 32), related(600, 200)
    errors = {
        score: error(prune(deepcopy(dense), 0.8, score, dl=[x], block=4), dense, x) for score in ("wanda", "sparsegpt")
    }
    assert errors["sparsegpt"] < errors["wanda"] / 2


def test_what_would_break_up_blocks_is_refused():
    with pytest.raises(ValueError, match="both signs"):
        prune(mlp(), 0.3, sign="positive", block=4)
    with pytest.raises(ValueError, match="block"):
        prune(mlp(), 0.3, block=0)
    with pytest.raises(ValueError, match="break up the blocks"):
        learner(sparsify(mlp(), 0.5)).fit(1, cbs=[PruneCallback(0.8, block=4), RigLCallback()])
