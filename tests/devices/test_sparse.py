"""Sparse layers in a Learner on a device, against the CPU."""

from copy import deepcopy

import pytest
import torch
from fastai.learner import load_learner
from torch import nn
from torch.testing import assert_close

from fastsparana.all import SparseLinear, WeightPatch, load_sparse, prune, save_sparse, sparsify, to_dense, to_sparse
from fastsparana.kernels.sparse import column_orders
from tests.devices.small_learners import convnet, dense_weights, learner, mlp, waits_of_a_step
from tests.pruning.cases import OPTIMIZERS

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.without_float64
@pytest.mark.parametrize("build", [mlp, convnet])
@pytest.mark.parametrize("sparsity", [0.5, 0.95])
def test_training_matches_the_cpu(build, sparsity, device):
    model = sparsify(build(), sparsity, "uniform")
    learners = [learner(deepcopy(model), place, opt_func=OPTIMIZERS["sgd"]) for place in (device, "cpu")]
    for learn in learners:
        learn.fit(2, 0.05)
    assert next(learners[0].model.buffers()).device == device
    assert_close(*map(dense_weights, learners), **CLOSE)


@pytest.mark.parametrize("build", [mlp, convnet])
def test_a_step_waits_no_more_than_a_dense_one(build, device, count_waits):
    dense, sparse = learner(build(), device), learner(sparsify(build(), 0.9, "uniform"), device)
    assert waits_of_a_step(sparse, count_waits) <= waits_of_a_step(dense, count_waits)


@pytest.mark.parametrize("build", [mlp, convnet])
def test_fp16_trains_as_float32_does(build, device):
    model = sparsify(build(), 0.7, "uniform")
    half, full = (learner(deepcopy(model), device, opt_func=OPTIMIZERS["sgd"]) for _ in range(2))
    for learn in (half.to_fp16(init_scale=64.0), full):
        learn.fit(2, 0.05)
    assert_close(dense_weights(half), dense_weights(full), rtol=0.02, atol=5e-3)


@pytest.mark.without_float64
@pytest.mark.parametrize("only_the_model", [False, True])
@pytest.mark.parametrize("name", ["sgd", "torch_adamw"])
def test_conversions_on_the_device_keep_the_training(name, only_the_model, device):
    model = prune(mlp(), 0.8, scope="layer")
    masked, converted = (learner(deepcopy(model), device, opt_func=OPTIMIZERS[name]) for _ in range(2))
    for convert in (to_sparse, lambda target: to_dense(target, keep_pruned=True), id):
        for learn in (masked, converted):
            learn.fit(1, 1e-3)
        convert(converted.model if only_the_model else converted)
    assert_close(dense_weights(converted), dense_weights(masked), **CLOSE)


@pytest.mark.parametrize("to_the_device", [False, True])
def test_a_checkpoint_crosses_devices_and_sizes(to_the_device, device):
    places = ("cpu", device) if to_the_device else (device, "cpu")
    source, target = (
        learner(sparsify(mlp(), sparsity, "uniform"), place, opt_func=OPTIMIZERS["sgd"])
        for sparsity, place in zip((0.5, 0.8), places, strict=True)
    )
    for learn in (source, target):
        learn.fit(1, 0.05)
    source.save("sparse")
    target.load("sparse", device=torch.device(places[1]))
    for learn in (source, target):
        learn.fit(1, 0.05)
    assert_close(dense_weights(target), dense_weights(source), **CLOSE)


@pytest.mark.parametrize("cpu", [False, True])
def test_an_export_predicts_on_either_side(cpu, device):
    learn, x = learner(sparsify(convnet(), 0.7, "uniform"), device), torch.randn(4, 12)
    learn.fit(1)
    learn.export()
    model = load_learner("export.pkl", cpu=cpu).model.eval()
    assert_close(model(x if cpu else x.to(device)).cpu(), learn.model.eval()(x.to(device)).cpu(), **CLOSE)


def test_a_patch_from_the_device_applies_on_both(device):
    base = sparsify(mlp(), 0.7, "uniform")
    learn = learner(deepcopy(base), device)
    learn.fit(1)
    WeightPatch(base, learn).save("task.patch")
    for model in (deepcopy(base), deepcopy(base).to(device)):
        assert_close(dense_weights(WeightPatch.load("task.patch").apply(model)), dense_weights(learn), rtol=0, atol=0)


STORAGES = {
    "bitmap": lambda: (to_sparse(SparseLinear(37, 9, 0.5)), torch.randn(5, 37)),
    "int8": lambda: (to_sparse(SparseLinear(37, 9, 0.5), int8=True), torch.randn(5, 37)),
    "embedding": lambda: (to_sparse(prune(nn.Embedding(9, 37), 0.6, layers=[""])), torch.randint(9, (5, 3))),
    "conv1d": lambda: (to_sparse(prune(nn.Conv1d(4, 6, 3), 0.6, layers=[""]), 0), torch.randn(5, 4, 9)),
}


@pytest.mark.without_float64
@pytest.mark.parametrize("storage", STORAGES)
def test_each_storage_matches_the_cpu_and_never_waits(storage, device, count_waits):
    def output_and_gradients(layer, x):
        y = layer(x.requires_grad_(x.is_floating_point()))
        return y, *torch.autograd.grad(y.square().sum(), [t for t in (x, *layer.parameters()) if t.requires_grad])

    layer, x = STORAGES[storage]()
    assert layer.has_bitmap == (storage != "conv1d")
    moved = deepcopy(layer).to(device), x.to(device)
    assert_close(output_and_gradients(*moved), output_and_gradients(layer, x), check_device=False, **CLOSE)
    assert count_waits(lambda: output_and_gradients(*moved)) == 0


@pytest.mark.without_float64
@pytest.mark.parametrize("storage", STORAGES)
def test_a_file_is_written_from_the_device_and_loads_onto_it(storage, device):
    layer, x = STORAGES[storage]()
    save_sparse(deepcopy(layer).to(device), "layer.safetensors")
    for fresh in (layer.to_dense().to(device), layer.to_dense().to("meta")):
        assert_close(load_sparse(fresh, "layer.safetensors", device)(x.to(device)).cpu(), layer(x), **CLOSE)


def test_int8_is_rounded_on_the_device_as_on_the_cpu(device):
    layer = SparseLinear(37, 9, 0.5)
    rounded = [to_sparse(deepcopy(layer).to(place), int8=True).state_dict() for place in (device, "cpu")]
    assert_close(*rounded, check_device=False)


def test_the_columns_of_a_bitmap_are_sorted_once(device, monkeypatch):
    layer, sorts, sort = STORAGES["bitmap"]()[0].to(device), [], column_orders._sort
    monkeypatch.setattr(column_orders, "_sort", lambda *args: sorts.append(args) or sort(*args))
    for col in (layer.col_indices, layer.col_indices):
        column_orders.column_order(col, col, layer.in_features)
    assert len(sorts) == 1


def test_the_weight_and_a_sparse_input(device):
    layer, x = SparseLinear(12, 9, 0.5, device=device), torch.randn(5, 12).relu()
    with torch.no_grad():
        layer.weight[0].zero_()
    expected = deepcopy(layer).cpu().to_dense()(x)
    assert_close(layer(x.to_sparse().to(device)).cpu(), expected, **CLOSE)
    assert_close(expected[:, 0], layer.bias[0].cpu().expand(5))
