"""Checkpoints and copies of sparse layers."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from fastai.data.core import DataLoaders, TfmdLists
from fastai.learner import Learner, load_learner
from fastai.losses import MSELossFlat
from torch import nn

from fastsparana.sparse.layers import SparseConv2d, SparseLinear

STORED = Path(__file__).parent / "stored"


def network(sparsity=0.5):
    return nn.Sequential(SparseConv2d(2, 3, 2, sparsity), nn.Flatten(), SparseLinear(12, 4, sparsity))


def same_state(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def stacked(layers):
    """A layer as an ensemble holds it."""
    result = copy.deepcopy(layers[0])
    for name in layers[0].state_dict():
        members = torch.stack([getattr(layer, name).detach() for layer in layers])
        setattr(result, name, nn.Parameter(members) if members.is_floating_point() else members)
    return result


def test_the_stored_checkpoint_of_format_1():
    stored, model = torch.load(STORED / "layers_format_1.pt", weights_only=True), network(0.9)
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(stored["input"]), stored["output"])


@pytest.mark.parametrize("sparsity", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_loads_into_any_sparsity_and_trains_on(sparsity, assign):
    source, target, x = network(), network(sparsity), torch.randn(5, 2, 3, 3)
    values, earlier_output = target[2].values, target(x)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert (target[2].values is values) != assign
    assert earlier_output.requires_grad
    for model in (source, target):
        model(x).sum().backward()
    assert torch.equal(target[0].values.grad, source[0].values.grad)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies(duplicate):
    model, x = network(), torch.randn(5, 2, 3, 3)
    y = model(x)
    assert torch.equal(duplicate(model)(x), y)


DAMAGE = {
    "column too large": ("col_indices", lambda col: col + 6, "out of range"),
    "negative column": ("col_indices", lambda col: col - 6, "out of range"),
    "column that wraps in int32": ("col_indices", lambda col: col.long() + 2**32, "out of range"),
    "unsorted columns": ("col_indices", lambda col: col.flip(0), "out of order"),
    "repeated columns": ("col_indices", torch.zeros_like, "out of order"),
    "float columns": ("col_indices", lambda col: col.float(), "int32 or int64"),
    "rows out of order": ("crow_indices", lambda crow: crow[[0, 3, 2, 1, 4]], "out of order"),
    "rows past the end": ("crow_indices", lambda crow: crow * 2, "out of order"),
    "too few rows": ("crow_indices", lambda crow: crow[:-1], "4 rows need 5"),
    "too few values": ("values", lambda values: values[1:], "values for"),
    "wrong bias": ("bias", lambda bias: bias[1:], "bias"),
    "newer format": ("sparse_format", lambda header: header + torch.tensor([1, 0, 0]), "format 2"),
    "other shape": ("sparse_format", lambda header: header + torch.tensor([0, 0, 1]), "shape"),
    "no rows": ("crow_indices", lambda crow: None, "no tensor crow_indices"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("strict", [True, False])
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(damage, strict):
    key, change, message = DAMAGE[damage]
    state, layer = SparseLinear(12, 4, 0.4).state_dict(), SparseLinear(12, 4, 0.8)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | {key: change(state[key])}, strict=strict)
    assert same_state(layer.state_dict(), before)


def test_stacked_layers_load_and_check_each_member():
    members = [SparseLinear(12, 4, 0.4) for _ in range(3)]
    source, target = stacked(members), stacked([SparseLinear(12, 4, 0.8) for _ in range(3)])
    target.load_state_dict(source.state_dict())
    assert same_state(target.state_dict(), source.state_dict())
    assert target.nnz == members[0].nnz
    assert torch.equal(target.weight[2], members[2].to_dense().weight)
    with pytest.raises(RuntimeError, match="leading axes"):
        target.load_state_dict(members[0].state_dict())
    source.col_indices[2, -1] = 12
    with pytest.raises(RuntimeError, match="out of range"):
        target.load_state_dict(source.state_dict())


def learner(sparsity):
    generator = torch.Generator().manual_seed(0)
    items = TfmdLists([tuple(torch.randn(s, generator=generator) for s in ((2, 3, 3), 4)) for _ in range(16)], [])
    dls = DataLoaders.from_dsets(items, items, bs=8, shuffle=False, num_workers=0, device="cpu")
    return Learner(dls, network(sparsity), loss_func=MSELossFlat())


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_learner_resumes_with_its_optimizer_state_and_exports():
    first, second = learner(0.5), learner(0.8)
    first.fit(1)
    second.fit(1)
    first.save("sparse")
    second.load("sparse")
    for learn in (first, second):
        learn.fit(1)
    assert same_state(first.model.state_dict(), second.model.state_dict())
    first.export()
    x = torch.randn(5, 2, 3, 3)
    assert torch.equal(load_learner("export.pkl").model(x), first.model(x))
