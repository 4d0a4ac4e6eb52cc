"""Data, cells and uses unlike the treebank's, where the defaults must give the right result or say why they cannot."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.preds import MCDropoutCallback
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.learner import Learner, load_learner
from fastai.metrics import BalancedAccuracy, accuracy
from sklearn.metrics import balanced_accuracy_score
from torch import nn

from fastsparana.core.learner.passes import side_scores
from fastsparana.ensemble.learner import ensemble_learner
from fastsparana.tree.learner import tree_learner_args, tree_model
from fastsparana.tree.loading.batch import TreeBatch
from fastsparana.tree.loading.data import TreeBlock, TreeDataLoaders
from fastsparana.tree.loading.encoding import encode
from fastsparana.tree.metrics import node_accuracy, root_accuracy
from fastsparana.tree.network.model import TreeModel
from fastsparana.tree.plots import show_trees
from fastsparana.tree.tree import Tree
from tests.tree.support import quiet, random_trees, small_dls, small_learner

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def small_ensemble(dls, metrics=None, **options):
    member = partial(tree_model, dls, "rnn", 6, **options)
    return quiet(ensemble_learner(dls, member, n=2, **tree_learner_args("rnn", metrics=metrics)))


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize("make", [small_learner, small_ensemble])
def test_fastais_metrics_see_only_labelled_roots(make):
    trees = random_trees(30, labels="01")
    trees = [t.with_labels([*t.labels[:-1], None]) if i % 3 or i < 5 else t for i, t in enumerate(trees)]
    dls = TreeDataLoaders.from_trees(trees, trees, val_bs=4)
    learn = make(dls=dls, metrics=[accuracy, BalancedAccuracy()])
    learn.fit(1)
    scores, targets = learn.get_preds()
    guesses, targets = scores.argmax(1)[targets >= 0], targets[targets >= 0]
    expected = pytest.approx([(guesses == targets).float().mean().item(), balanced_accuracy_score(targets, guesses)])
    assert list(learn.validate()[1:]) == expected
    assert list(side_scores(learn).values())[1:] == expected
    assert list(learn.validate(dl=dls.valid.new(get_idxs=lambda: [0, 1]))[1:]) == [None, None]
    learn.export()
    assert list(load_learner("export.pkl").metrics.attrgot("name")) == ["accuracy", "balanced_accuracy_score"]


def test_the_roots_of_get_preds_give_no_node_accuracy():
    learn = small_learner(metrics=root_accuracy)
    assert root_accuracy(*learn.get_preds()).item() == pytest.approx(learn.validate()[1])
    with pytest.raises(TypeError, match="only the roots"):
        node_accuracy(*learn.get_preds())


@pytest.mark.filterwarnings("ignore:Nodes have no targets")
@pytest.mark.parametrize("root_only", [False, True])
def test_an_unknown_label_costs_only_its_own_node(root_only):
    learn = small_learner(dls=small_dls(root_only=root_only), metrics=accuracy)
    trees = [*map(Tree.parse, ["(7 (1 w1) (2 w2))", "(3 (8 w1) (2 w2))", "(_ (1 w1) (2 w2))"]), *random_trees(5)]
    dl = learn.dls.test_dl(trees)
    assert learn.get_preds(dl=dl)[1].tolist() == [-100, 3, -100, *(int(tree.label) for tree in trees[3:])]
    assert learn.validate(dl=dl)[1] == learn.validate(dl=learn.dls.test_dl([trees[1], *trees[3:]]))[1]
    assert list(learn.dls.vocab.o2i) == list("01234")
    dl.show_batch()


@pytest.mark.parametrize("root_only", [False, True])
def test_scores_on_the_roots_are_regressed(root_only):
    trees = [tree.with_root_label(len(tree.words) / 4) for tree in random_trees(40)]
    learn = small_learner(dls=TreeDataLoaders.from_trees(trees, trees, root_only=root_only, bs=5))
    learn.fit(8)
    predictions, targets = learn.get_preds()
    assert targets.tolist() == [float(tree.label) for tree in trees]
    assert (predictions[:, 0] - targets).square().mean() < targets.var() / 3
    with pytest.warns(UserWarning, match="no targets.*no score"):
        assert len(learn.dls.test_dl([trees[0], trees[1].with_root_label(None)]).one_batch()) == 1
    learn.export()
    assert load_learner("export.pkl").predict(trees[0].with_root_label(None))[2] == pytest.approx(predictions[0], 1e-5)


def test_scores_on_every_node_are_classes_only_if_listed():
    trees = random_trees(5, labels=["0.5", "1"])
    with pytest.raises(ValueError, match="scores"):
        TreeDataLoaders.from_trees(trees, trees)
    assert TreeDataLoaders.from_trees(trees, trees, classes=["0.5", "1"]).c == 2


@pytest.mark.parametrize("random_part", ["get_x", "get_y", None])
def test_getters_are_drawn_in_each_epoch_and_encoded_only_if_they_changed(random_part):
    rng, getters = random.Random(0), {"get_x": lambda tree: str(tree), "get_y": lambda tree: tree.label}
    if random_part:
        draw = (lambda _: Tree(word=rng.choice("ab"))) if random_part == "get_x" else (lambda _: rng.choice("ab"))
        getters[random_part] = draw
    block = DataBlock((TreeBlock(), CategoryBlock), splitter=IndexSplitter([0]), **getters)
    dl = block.dataloaders(random_trees(30), bs=30, shuffle=False).train
    first, second = ([(x.trees, y.tolist()) for x, y in dl] for _ in range(2))
    encoded = encode(dl.dataset)
    assert (first == second) == (encode(dl.dataset, encoded) is encoded) == (random_part is None)


@pytest.mark.parametrize("root_only", [False, True])
@pytest.mark.parametrize("make", [small_learner, small_ensemble])
def test_monte_carlo_dropout_varies_the_predictions(make, root_only):
    learn = make(dls=small_dls(root_only=root_only), dropout=0.5, emb_dropout=0)
    usual = learn.get_preds()[0]
    assert not torch.allclose(*(learn.get_preds(cbs=MCDropoutCallback())[0] for _ in range(2)))
    assert not any(each.training for each in learn.model.modules())
    assert torch.equal(learn.get_preds()[0], usual)


class Cell(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine = combine

    def forward(self, left, right):
        return self.combine(left, right)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (Cell(lambda left, right: torch.cat([left, right]).view(-1, 8)[:, :4]), "mixes its rows"),
        (Cell(lambda left, right: (left + right).softmax(0)), "mixes its rows"),
        (Cell(lambda left, right: left + right.mean()), "mixes its rows"),
        (Cell(lambda left, right: None), "returns a tensor.*not None"),
        (nn.Linear(8, 4), r"cell\(left, right\)"),
    ],
)
def test_what_is_no_cell_is_refused(cell, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TreeModel(3, 2, cell, 4)


def test_a_random_cell_is_taken_and_its_trial_draws_nothing():
    states = []
    for cell in (Cell(lambda left, right: left + torch.randn_like(right)), Cell(torch.add)):
        torch.manual_seed(0)
        TreeModel(3, 2, cell, 4)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_a_tree_model_inside_another_module_keeps_its_parameter_groups():
    dls = small_dls()
    inner = tree_model(dls, "rnn", freeze_vectors=True)
    learn, words = Learner(dls, nn.Sequential(inner, nn.Linear(5, 5)), **tree_learner_args()), inner.embedding.weight
    before = words.clone()
    quiet(learn).fine_tune(1)
    assert [id(each) for each in learn.opt.param_lists[0]] == [id(words)] and torch.equal(words, before)


def test_every_tree_is_drawn_or_none():
    for options in ({"titles": ["one"]}, {"titles": "ab"}, {"ctxs": show_trees(random_trees(1))}):
        with pytest.raises(ValueError, match="2 trees"):
            show_trees(random_trees(2), **options)


@pytest.mark.parametrize("cell", ["rntn", "lstm", "child_sum"])
def test_threads_get_what_one_would(cell):
    small_learner(cell, dropout=0.5, emb_dropout=0.5).export()
    learn, trees = load_learner("export.pkl"), random_trees(48, seed=3, max_words=20)

    def serve(i):
        return learn.annotate(trees[i]) if i % 3 else learn.predict(trees[i])[2].tolist()

    def call(i):
        return learn.model(TreeBatch.from_trees(trees[i:], learn.dls.word_vocab, every_node=True)).tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for work in (serve, call):  # the model starts in training mode, and `predict` takes it out
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(work, range(47, -1, -1))) == [work(i) for i in range(47, -1, -1)]
    finally:
        sys.setswitchinterval(interval)


def test_a_callback_can_annotate_during_validation():
    seen, tree = [], random_trees(1)[0]
    learn = small_learner(cbs=Callback(before_fit=lambda cb: seen.append(cb.annotate(tree))), emb_dropout=0.9)
    learn.validate()
    assert seen == [learn.annotate(tree)]
