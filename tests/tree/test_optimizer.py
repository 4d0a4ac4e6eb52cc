from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.optimizer import SGD, Adam, OptimWrapper, ranger
from torch import nn

from fastsparana.tree.network.model import tree_models_in
from fastsparana.tree.optimizer import Adagrad
from tests.tree.support import assert_same_weights, small_dls, small_learner


class Layouts(Callback):
    """Notes whether the embedding's gradient is sparse, and by existing makes it dense unless it says otherwise."""

    def __init__(self, reads_sparse_gradients=None):
        self.seen = set()
        if reads_sparse_gradients is not None:
            self.reads_sparse_gradients = reads_sparse_gradients

    def before_step(self):
        self.seen.add(tree_models_in(self.learn.model)[0].embedding.weight.grad.is_sparse)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("rows", [[1, 4, 5], [4, 1, 4]], ids=["distinct", "repeated"])
@pytest.mark.parametrize("unit", [1.0, 1e25])
def test_adagrad_matches_torch(dtype, sparse, rows, unit):
    ours, theirs = (
        nn.Embedding.from_pretrained(torch.ones(9, 21, dtype=dtype), False, sparse=s) for s in (sparse, False)
    )
    opt = Adagrad(ours.parameters(), lr=0.1, wd=0.5, eps=1e-6, initial_sum=0.01, loss_unit=unit)
    oracle = torch.optim.Adagrad(theirs.parameters(), lr=0.1, eps=1e-6, initial_accumulator_value=0.01)
    for step in range(4):
        weights = torch.randn(3, 21)
        for table, factor in ((ours, unit), (theirs, 1)):
            (table(torch.tensor(rows) + step) * weights * factor).sum().backward()
        theirs.weight.data.mul_(1 - 0.1 * 0.5)
        for each in (opt, oracle):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    "callbacks",
    [
        list,
        lambda: [GradientAccumulation(20)],
        lambda: [GradientClip(0.1)],
        lambda: [GradientAccumulation(16), GradientClip(0.1, 1)],
    ],
    ids=["alone", "accumulation", "clipping", "both"],
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["bare", "in a module"])
def test_updating_only_the_rows_in_use_changes_nothing(callbacks, wrap):
    models = []
    for sparse in (True, None):
        learn, layouts = small_learner(), Layouts(sparse)
        model, learn.model = learn.model, wrap(learn.model)
        learn.fit(2, wd=0.01, cbs=[*callbacks(), layouts])
        assert layouts.seen == {bool(sparse)}
        assert not model.embedding.sparse
        models.append(model)
    assert_same_weights(*models)


def test_accumulated_batches_equal_one_large_batch():
    small, large = (small_learner(dls=small_dls(32, bs, shuffle=False)) for bs in (4, 16))
    small.fit(2, cbs=GradientAccumulation(16))
    large.fit(2)
    assert_same_weights(small.model, large.model, rtol=0, atol=1e-4)


@pytest.mark.parametrize("opt_func", [Adam, SGD, ranger, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_other_optimizers_get_a_dense_gradient(opt_func):
    learn, layouts = small_learner(opt_func=opt_func), Layouts(True)
    before = learn.validate(0)[0]
    learn.fit_one_cycle(2, 0.01, cbs=[layouts, GradientClip()])
    assert layouts.seen == {False}
    assert learn.validate(0)[0] < before


def test_an_unfinished_accumulation_does_not_break_the_next_optimizer():
    learn = small_learner()
    learn.fit(1, cbs=GradientAccumulation(1000))
    learn.opt_func, before = Adam, learn.model.embedding.weight.clone()
    learn.fit(1, reset_opt=True)
    assert not torch.equal(learn.model.embedding.weight, before)


def test_an_interrupted_fit_leaves_nothing_behind():
    def interrupt(_):
        raise KeyboardInterrupt

    learn = small_learner(cbs=GradientClip())
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Callback(after_loss=interrupt))
    assert not learn.model.embedding.sparse
    assert "before_step" not in vars(learn.gradient_clip)


def test_a_subclass_with_its_own_events_does_not_inherit_the_claim_to_read_sparse_gradients():
    class Claims(Layouts):
        reads_sparse_gradients = True

    class Overrides(Claims):
        def before_step(self):
            super().before_step()

    for layouts, sparse in ((Claims(), True), (Overrides(), False)):
        small_learner().fit(1, cbs=layouts)
        assert layouts.seen == {sparse}


@pytest.mark.parametrize("given_frozen", [False, True])
def test_fine_tune_trains_the_word_vectors_unless_they_were_given_as_frozen(given_frozen):
    learn = small_learner(freeze_vectors=given_frozen)
    words, head = learn.model.embedding.weight.clone(), learn.model.head.weight.clone()
    learn.freeze()
    learn.fit(1)
    assert torch.equal(learn.model.embedding.weight, words)
    assert not torch.equal(learn.model.head.weight, head)
    learn.fine_tune(1, 0.05)
    assert torch.equal(learn.model.embedding.weight, words) == given_frozen
    learn.model.embedding.requires_grad_(True)
    learn.fine_tune(1, 0.05)
    assert not torch.equal(learn.model.embedding.weight, words)
