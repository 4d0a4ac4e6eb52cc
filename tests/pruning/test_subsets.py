from copy import deepcopy

import pytest
import torch
from fastai.callback.training import GradientClip
from torch import nn
from torch.testing import assert_close

from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.prune import prune
from fastsparana.pruning.rewiring import RigLCallback
from fastsparana.pruning.subsets import TrainSubsetCallback
from fastsparana.sparse.convert import sparsify, to_sparse
from tests.pruning.cases import OPTIMIZERS, assert_same_state, convnet, data, learner, mlp, state, weights


def flat(model):
    return torch.cat([each.flatten() for each in weights(model)])


def changed_by(learn, *cbs):
    before = flat(learn.model)
    learn.fit(1, 1e-2, cbs=list(cbs))
    return flat(learn.model) != before


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_all_else_stays_bit_identical_with_a_warm_optimizer(name):
    learn = learner(convnet(), bs=48, opt_func=OPTIMIZERS[name], wd=0.1, wd_bn_bias=True)
    learn.fit(1, 1e-2)
    base, subset = deepcopy(learn.model), TrainSubsetCallback(0.1)
    learn.fit(2, 1e-2, cbs=subset)
    assert sum(int(mask.sum()) for mask in subset.masks.values()) == 36
    for (key, new), old in zip(learn.model.named_parameters(), base.parameters(), strict=True):
        changed = new.view(torch.int32) != old.view(torch.int32)
        assert torch.equal(changed, subset.masks.get(key, torch.zeros_like(changed))), key
    assert changed_by(learn).all()


@pytest.mark.parametrize(("pick", "largest"), [("top", True), ("bottom", False)])
def test_the_top_and_the_bottom(pick, largest):
    expected = flat(mlp(0)).abs().topk(152, largest=largest).indices.sort().values
    assert torch.equal(changed_by(learner(mlp(0)), TrainSubsetCallback(0.25, pick=pick)).nonzero()[:, 0], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"pick": "random"},
        {"score": "gradient"},
        {"score": "abs_contribution"},
        {"scope": "neuron"},
        {"sign": "negative"},
    ],
)
def test_the_share_is_exact_and_a_second_fit_keeps_the_subset(options):
    learn, subset = learner(mlp()), TrainSubsetCallback(0.25, **options)
    first = changed_by(learn, subset)
    assert first.sum() == 152
    assert torch.equal(changed_by(learn, subset), first)


def test_the_subset_trains_as_with_masked_gradients():
    mask = torch.rand(16, 20) < 0.3
    learn, oracle = learner(mlp(0), wd=0, cbs=[GradientClip(0.01)]), learner(mlp(0), wd=0, cbs=[GradientClip(0.01)])
    learn.fit(1, cbs=TrainSubsetCallback(mask={"2": mask.float().numpy()}, also=["4", "0.bias"]))
    for frozen in (oracle.model[0].weight, oracle.model[2].bias):
        frozen.requires_grad_(False)
    oracle.model[2].weight.register_hook(lambda grad: grad * mask)
    oracle.fit(1)
    assert_close(state(learn.model), state(oracle.model))


def test_tasks_are_disjoint_until_no_weight_is_left():
    learn, subset, total = learner(mlp()), TrainSubsetCallback(0.25, scope="layer"), 0
    for _ in range(4):
        total = total + changed_by(learn, subset).int()
        subset.next_task()
    assert (total == 1).all()
    before = state(learn.model)
    with pytest.raises(ValueError, match="Too few weights"):
        learn.fit(1, cbs=subset)
    assert_same_state(learn.model, before)


def test_exclude_keeps_a_new_callback_off_an_old_subset():
    learn, first = learner(mlp()), TrainSubsetCallback(0.25)
    assert (changed_by(learn, first) | changed_by(learn, TrainSubsetCallback(0.25, exclude=first.masks))).sum() == 304


def test_a_share_of_what_is_left_and_across_a_change_of_storage():
    learn, subset = learner(prune(mlp(), 0.75, scope="layer")), TrainSubsetCallback(0.5, pick="bottom")
    first = changed_by(learn, subset)
    assert first.sum() == 76
    assert torch.equal(changed_by(to_sparse(learn, 0.7), subset), first)


def test_rigl_rewires_within_the_subset():
    learn, subset = learner(sparsify(mlp(), 0.75, "uniform")), TrainSubsetCallback(0.5, pick="bottom")
    before = flat(learn.model)
    held = before.abs().topk(76).indices
    changed = changed_by(learn, subset, RigLCallback(every=2))
    assert not changed[held].any()
    assert changed[before == 0].any()
    assert flat(learn.model).count_nonzero() == 152


@pytest.mark.parametrize("sparse", [False, True])
def test_pruning_only_removes_from_outside_the_subset(sparse):
    learn = learner(sparsify(mlp(), 0.5 * sparse, "uniform"))
    before = flat(learn.model)
    subset = before.abs() >= before.abs().topk(round(0.125 * int(before.count_nonzero()))).values[-1]
    changed = changed_by(learn, TrainSubsetCallback(0.125), PruneCallback(0.75))
    assert not flat(learn.model)[changed & ~subset].any()
    assert changed[subset].all()
    assert flat(learn.model).count_nonzero() == 152


def test_a_mask_on_an_embedding_with_sparse_gradients():
    class Rows(nn.Sequential):
        def forward(self, x):
            return super().forward((x[:, 0] > 0).long())

    from fastai.optimizer import SGD

    model = Rows(nn.Embedding(2, 3, sparse=True))
    before, mask = model[0].weight.detach().clone(), torch.tensor([[True, False, True], [False, False, True]])
    learner(model, xy=data(32), opt_func=SGD).fit(1, cbs=TrainSubsetCallback(mask={"0.weight": mask}))
    assert torch.equal(model[0].weight != before, mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0}, "share"),
        ({"share": 10}, "share"),
        ({"pick": "best"}, "pick"),
        ({"share": 1e-6}, "Nothing to train"),
        ({"mask": {"head": torch.ones(1)}}, "'head'"),
        ({"mask": {"0": torch.ones(12, 20)}}, "shape"),
        ({"mask": {"0": torch.rand(20, 12)}}, "0 and 1"),
        ({"also": "head"}, "'head'"),
    ],
)
def test_errors_change_nothing(options, message):
    learn = learner(mlp(0))
    with pytest.raises(ValueError, match=message):
        learn.fit(1, cbs=TrainSubsetCallback(**options))
    assert_same_state(learn.model, state(mlp(0)))
