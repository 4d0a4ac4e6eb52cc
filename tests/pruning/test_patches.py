from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastsparana.pruning.merging import merge_models
from fastsparana.pruning.prune import prune
from fastsparana.pruning.rewiring import RigLCallback
from fastsparana.pruning.scores import weight_scores
from fastsparana.pruning.subsets import TrainSubsetCallback
from fastsparana.sparse.convert import sparsify, to_dense, to_sparse
from fastsparana.sparse.patches import WeightPatch
from tests.pruning.cases import assert_same_state, convnet, data, learner, mlp, state, weights


def tuned(base, callback):
    learn = learner(deepcopy(base))
    learn.fit(1, cbs=callback)
    return learn.model


@pytest.mark.parametrize(
    ("build", "callback"),
    [
        (convnet, TrainSubsetCallback),
        (lambda: convnet().to(memory_format=torch.channels_last), TrainSubsetCallback),
        (lambda: mlp().bfloat16(), TrainSubsetCallback),
        (lambda: prune(mlp(), 0.5), TrainSubsetCallback),
        (lambda: sparsify(mlp(), 0.8), lambda: RigLCallback(every=2)),
    ],
)
def test_a_saved_patch_applies_and_comes_off_exactly(build, callback):
    base = build()
    before, after = state(base), tuned(base, callback())
    WeightPatch(base, after).save("task.patch")
    patch = WeightPatch.load("task.patch")
    assert_same_state(patch.apply(base), state(after))
    assert_same_state(patch.remove(base), before)


def test_a_patch_file_is_small():
    base = nn.Sequential(nn.Linear(12, 500), nn.Linear(500, 200), nn.Linear(200, 3))
    WeightPatch(base, tuned(base, TrainSubsetCallback(0.05, pick="random"))).save("task.patch")
    torch.save(base.state_dict(), "model.pth")
    assert Path("task.patch").stat().st_size < 0.075 * Path("model.pth").stat().st_size


def test_disjoint_patches_stack_in_any_order():
    base = mlp()
    top, bottom = (WeightPatch(base, tuned(base, TrainSubsetCallback(0.25, pick=pick))) for pick in ("top", "bottom"))
    both = top.apply(bottom.apply(deepcopy(base)))
    assert len(WeightPatch(base, both)) == 304
    assert_same_state(top.remove(bottom.remove(both)), state(base))


def test_a_patch_for_another_model_changes_nothing():
    base = sparsify(mlp(0), {"0": 0.5})
    after = tuned(base, TrainSubsetCallback(0.5, scope="layer"))
    patch, last_differs, rewired = WeightPatch(base, after), deepcopy(base), sparsify(mlp(1), {"0": 0.5})
    last_differs[4].weight.data += 1
    rewired.load_state_dict({key: each for key, each in state(base).items() if key[0] != "0"}, strict=False)
    rewired[0].values.data = base[0].values.data.clone()
    for action, model, message in (
        (patch.apply, convnet(), "another architecture"),
        (patch.apply, deepcopy(base).double(), "float64"),
        (patch.apply, last_differs, "another model: '4.weight'"),
        (patch.apply, rewired, "another model: '0.crow_indices'"),
        (patch.apply, after, "already applied"),
        (patch.remove, base, "not applied"),
    ):
        before = state(model)
        with pytest.raises(ValueError, match=message):
            action(model)
        assert_same_state(model, before)
    with pytest.raises(ValueError, match="identical"):
        WeightPatch(base, base)


def test_files_that_are_not_patches():
    base = mlp()
    WeightPatch(base, mlp()).save("good")
    stored = torch.load("good")
    torch.save(stored | {"format": 2}, "newer")
    torch.save(base.state_dict(), "checkpoint")
    Path("cut").write_bytes(Path("good").read_bytes()[:900])
    Path("text").write_text("weights")
    for name, message in (
        ("newer", "format 2"),
        ("checkpoint", "not a WeightPatch"),
        ("cut", "damaged"),
        ("text", "damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            WeightPatch.load(name)
    with pytest.raises(FileNotFoundError):
        WeightPatch.load("absent")
    stored["changes"]["4.bias"]["xor"][0, 0] ^= 1
    torch.save(stored, "flipped")
    with pytest.raises(ValueError, match=r"damaged at '4.bias'"):
        WeightPatch.load("flipped").apply(base)


@pytest.mark.parametrize("how", ["mean", "max"])
def test_merging_by_each_models_own_data(how):
    models, (x, _) = [tuned(convnet(i), None) for i in range(3)], data()
    before, dls = state(models[0]), [[part] for part in x.split(50)]
    merged = merge_models(models, "abs_contribution", how, dls)
    scores = torch.stack(
        [weight_scores(model, "abs_contribution", dl=dl)["6"] for model, dl in zip(models, dls, strict=True)]
    )
    for name, score in (("weight", scores), ("bias", scores.sum(2))):
        values = torch.stack([getattr(model[6], name) for model in models])
        share = score / score.sum(0) if how == "mean" else score == score.max(0).values
        assert_close(getattr(merged[6], name), (values * share).sum(0))
    assert_close(merged[2].running_var, sum(model[2].running_var for model in models) / 3)
    assert_same_state(models[0], before)


@pytest.mark.parametrize("how", ["mean", "max"])
def test_sparse_models_merge_by_coordinate(how):
    pruned = [prune(mlp(i), 0.75, scope="layer") for i in range(2)]
    expected = weights(merge_models([to_dense(to_sparse(deepcopy(each), 0.7)) for each in pruned], how=how))
    for models in (pruned, [to_sparse(deepcopy(each), 0.7) for each in pruned]):
        merged = merge_models(models, how=how)
        assert_close(weights(merged), expected)
        assert all(torch.equal(a != 0, b != 0) for a, b in zip(weights(tuned(merged, None)), expected, strict=True))


def test_a_model_merged_with_itself_is_itself():
    model = convnet()
    assert_same_state(merge_models([model] * 3, "random"), state(model))


def test_merging_errors():
    for models, options, message in (
        ([mlp()], {}, "at least two"),
        ([mlp(), convnet()], {}, "differ in architecture"),
        ([mlp(), mlp()], {"how": "median"}, "how"),
        ([mlp(), mlp()], {"score": lambda weight: weight}, "not negative"),
        ([mlp(), mlp()], {"dls": [[]]}, "1 items for 2 models"),
    ):
        with pytest.raises(ValueError, match=message):
            merge_models(models, **options)


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored["changes"].pop("4.bias"),
        lambda stored: stored["changes"].update(other=stored["changes"]["4.bias"]),
        lambda stored: stored["changes"]["4.bias"].update(xor=torch.zeros(3, 4)),
        lambda stored: stored["changes"]["4.bias"].update(xor=torch.zeros(1, 4, dtype=torch.uint8)),
        lambda stored: stored["changes"]["4.bias"].update(where=stored["changes"]["0.bias"]["where"]),
        lambda stored: stored["changes"]["4.bias"].pop("checksums"),
        lambda stored: stored.pop("layout"),
        lambda stored: stored.pop("format"),
    ],
)
def test_a_damaged_patch_is_refused_whole(damage):
    base = mlp()
    before = state(base)
    WeightPatch(base, mlp()).save("task.patch")
    damage(stored := torch.load("task.patch"))
    torch.save(stored, "task.patch")
    with pytest.raises(ValueError, match="damaged"):
        WeightPatch.load("task.patch").apply(base)
    assert_same_state(base, before)


def test_a_full_disk_keeps_the_old_patch():
    resource = pytest.importorskip("resource")
    Path("task.patch").write_text("old")
    patch, limits = WeightPatch(mlp(), mlp()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            patch.save("task.patch")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in Path().iterdir()] == ["old"]
