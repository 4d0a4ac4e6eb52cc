"""Targets, pairs, tables and loaders other than the treebank's, through a Learner."""

import pickle
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback import data, hook  # noqa: F401  (they add weighted_dataloaders and summary)
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.interpret import Interpretation
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from fastsparana.ensemble.learner import ensemble_learner
from fastsparana.tree.learner import tree_learner_args, tree_model
from fastsparana.tree.loading.batch import WordVocab
from fastsparana.tree.loading.data import NodeLabelsBlock, TreeBlock, TreeDataLoaders
from fastsparana.tree.metrics import TreeLoss
from fastsparana.tree.network.cells import ChildSumCell
from fastsparana.tree.network.model import TreeModel
from fastsparana.tree.optimizer import Adagrad
from fastsparana.tree.tree import Tree
from tests.tree.support import quiet, random_trees, recursive_logits, rich_trees, small_dls, small_learner

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
LAST_TEN = IndexSplitter(range(30, 40))


@pytest.fixture
def table():
    a, b = (random_trees(40, seed, 3, words=words) for seed, words in ((0, "xyz"), (1, "xyq")))
    has = {word: [word in tree.words for tree in a] for word in "xy"}
    tags = [" ".join(sorted(set(tree.words) - {"z"})) or None for tree in a]
    sizes = {"size": [float(len(tree.words)) for tree in a], "other": [float(len(tree.words)) for tree in b]}
    columns = {"a": a, "kind": [tree.words[0] for tree in a], "b": map(str, b), "tags": tags, **has, **sizes}
    return pd.DataFrame({**columns, "is_valid": [i >= 30 for i in range(40)]}, index=range(100, 140))


@pytest.mark.parametrize("tree_col", ["a", ["a", "b"]], ids=["single", "pair"])
@pytest.mark.parametrize(
    ("options", "n_out", "loss"),
    [
        ({}, 3, "CrossEntropy"),
        ({"label_col": "tags", "label_delim": " "}, 2, "BCE"),
        ({"label_col": ["x", "y"]}, 2, "BCE"),
        ({"label_col": "size"}, 1, "MSE"),
        ({"label_col": ["size", "other"]}, 2, "MSE"),
    ],
    ids=["class", "tags", "flags", "number", "numbers"],
)
def test_the_head_and_the_loss_follow_from_the_columns(table, tree_col, options, n_out, loss):
    dls = TreeDataLoaders.from_df(table, tree_col=tree_col, valid_col="is_valid", bs=10, **options)
    learn = small_learner(dls=dls)
    before = learn.validate(0)[0]
    learn.fit(6, 0.1)
    assert loss in repr(learn.loss_func) and learn.validate(0)[0] < 0.85 * before
    scores, row = learn.get_preds()[0], table.iloc[32]
    assert scores.shape == (10, n_out)
    learn.export()
    loaded = load_learner("export.pkl")
    torch.testing.assert_close(loaded.get_preds(dl=loaded.dls.test_dl(table[["a", "b"]][30:]))[0], scores)
    for item in (row, row.a if tree_col == "a" else (row.a, row.b)):
        torch.testing.assert_close(loaded.predict(item)[2], scores[2])


@pytest.mark.parametrize("options", [{}, {"label_col": "size"}, {"label_col": ["x", "y"]}])
def test_pairs_are_shown_and_interpreted(table, options):
    learn = small_learner(dls=TreeDataLoaders.from_df(table, tree_col=["a", "b"], seed=0, **options))
    interpretation = Interpretation.from_learner(learn)
    for show, n_axes in (
        (partial(learn.dls.show_batch, max_n=1), 2),
        (partial(learn.show_results, max_n=1), 4),
        (partial(interpretation.plot_top_losses, 1), 2),
    ):
        show()
        assert len(plt.gcf().axes) == n_axes
    assert f" {sum(each.numel() for each in learn.model.head.compare.parameters())} " in learn.summary()


def test_a_table_gives_node_labels_and_names_its_faults(table):
    dls = TreeDataLoaders.from_df(table, label_col=None, valid_pct=0.25, seed=1)
    assert len(dls.valid_ds) == 10 and isinstance(small_learner(dls=dls).loss_func, TreeLoss)
    for options, message in (
        ({"tree_col": "parse"}, "no column 'parse'"),
        ({"tree_col": [0, 1]}, "'kind' is given for both"),
        ({"label_col": "tags"}, "'tags' has no value in the row"),
    ):
        with pytest.raises(ValueError, match=message):
            TreeDataLoaders.from_df(table, **options)


def pair_dls(pairs, first=None, second=None):
    blocks = (first or TreeBlock(), second or TreeBlock(), RegressionBlock)
    return DataBlock(blocks, getters=[ItemGetter(i) for i in range(3)], splitter=LAST_TEN).dataloaders(pairs, bs=10)


def test_a_pair_shares_one_vocabulary_of_the_training_split():
    words = [("a", "b")] * 29 + [("c", "c")] + [("d", "e")] * 10
    pairs = [(Tree(word=a, features=[0]), Tree(word=b, relation="r", features=[2]), 1.0) for a, b in words]
    dls = pair_dls(pairs, TreeBlock(min_freq=2), TreeBlock(min_freq=2, extra_words=["z"]))
    assert sorted(dls.word_vocab) == ["a", "b", "c", "xxunk", "z"]
    first, second, _ = dls.valid.one_batch()
    assert (first.features[0, 0], second.features[0, 0], first.relations[0], second.relations[0]) == (-1, 1, 0, 1)
    with pytest.raises(ValueError, match="same vocab"):
        tree_model(pair_dls(pairs, TreeBlock(WordVocab("a")), TreeBlock(WordVocab("b"))))


def test_a_pair_learns_a_target_that_depends_on_its_order():
    trees = zip(random_trees(40, 0, words="a"), random_trees(40, 1, words="a"), strict=True)
    learn = small_learner("child_sum", pair_dls([(a, b, a.n_nodes - b.n_nodes) for a, b in trees]))
    learn.fit(25, 0.1)
    found, targets = learn.get_preds()
    assert F.mse_loss(found[:, 0], targets) < targets.var() / 4


def test_regression_does_not_depend_on_the_targets_unit():
    found = []
    for unit in (1.0, 1e11, 1e-6):
        trees = [(tree, (tree.n_nodes + 50) * unit) for tree in rich_trees(30)]
        learn = small_learner("child_sum", TreeDataLoaders.from_df(pd.DataFrame(trees), seed=0, bs=10))
        learn.fit(5)
        found.append(learn.get_preds()[0] / unit)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0.05)
    state = {name: each for name, each in learn.model.state_dict().items() if "target_scale" not in name}
    learn.model.load_state_dict(state)
    expected = recursive_logits(learn.model, learn.dls.word_vocab, trees[0][:1])[-1]
    torch.testing.assert_close(learn.predict(trees[0][0])[2], expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights_scale_each_nodes_loss(reduction):
    (x, y), weight = small_dls().one_batch(), [1, 0, 3, 0.5, 2]
    y.nodes[0], logits = -100, torch.randn(len(y.nodes), 5, requires_grad=True)
    each = F.cross_entropy(logits, y.nodes, reduction="none") * torch.tensor(weight)[y.nodes.clamp(min=0)]
    sums = torch.stack([part.sum() for part in each.split([tree.n_nodes for tree in x.trees])])
    losses = TreeLoss(reduction, weight)(logits, y), {"mean": sums.mean(), "sum": sums.sum(), "none": sums}[reduction]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss.sum(), logits)) for loss in losses))
    with pytest.raises(ValueError, match="2 class weights for 5"):
        TreeLoss(weight=[1, 2])(logits, y)


@pytest.mark.parametrize("kind", ["weighted", "partial"])
def test_weighted_and_partial_loaders(kind):
    trees, block = random_trees(40), DataBlock((TreeBlock(), NodeLabelsBlock()), splitter=LAST_TEN)
    if kind == "weighted":
        dls = block.weighted_dataloaders(trees, [i < 2 for i in range(40)], bs=5)
    else:
        dls = block.datasets(trees).partial_dataloaders(10, bs=5)
    for dl in (dls.train, pickle.loads(pickle.dumps(dls.train))):
        drawn = [tree for x, _ in dl for tree in x.trees]
        assert set(drawn) == set(trees[:2]) if kind == "weighted" else len(drawn) == 10
    learn = small_learner(dls=dls)
    learn.fit(1)
    learn.export()
    scores, targets = learn.get_preds()
    assert targets.tolist() == [int(tree.label) for tree in trees[30:]]
    torch.testing.assert_close(load_learner("export.pkl").predict(trees[31])[2], scores[1])


def test_embed_gives_the_states_of_recursion(table):
    for dls in (small_dls(), TreeDataLoaders.from_df(table, tree_col=["a", "b"])):
        learn, trees = small_learner(dls=dls, dropout=0.5, emb_dropout=0.5), list(table.a[:7])
        learn.model.head = nn.Identity()
        expected = [recursive_logits(learn.model, dls.word_vocab, [tree]).detach() for tree in trees]
        torch.testing.assert_close(learn.embed(trees, nodes=True), expected)
        torch.testing.assert_close(learn.embed(table.a[:7]), torch.stack([each[-1] for each in expected]))
        torch.testing.assert_close(learn.embed(str(trees[0])), expected[0][-1])
        assert learn.model.training and not len(learn.embed([]))


class WithNumber(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.out = network, nn.Linear(7, 2)

    def forward(self, number, batch):
        return self.out(torch.cat([self.network.root_states(batch), number[:, None]], 1))


def test_a_users_module_takes_nested_items_beside_another_input():
    items = [{"n": i % 2 - 0.5, "op": "ab"[i % 3 > 0], "children": ["x"]} for i in range(40)]
    getters = [
        lambda item: item["n"],
        partial(Tree.from_nested, token="op"),
        lambda item: item["n"] > 0 or item["op"] == "a",
    ]
    dls = DataBlock((RegressionBlock, TreeBlock(), CategoryBlock), getters=getters, splitter=LAST_TEN).dataloaders(
        items, bs=5
    )
    with pytest.raises(TypeError, match="every input"):
        tree_model(dls)
    model = WithNumber(TreeModel(len(dls.word_vocab), 1, ChildSumCell(4, 6)))
    learn = quiet(Learner(dls, model, CrossEntropyLossFlat(), **tree_learner_args("child_sum")))
    learn.fit(10, 0.2)
    assert [learn.predict(item)[0] for item in items[:3]] == ["True", "True", "False"]
    assert learn.embed(items[0]).shape == (6,)


def test_an_ensemble_of_pair_models_trains_each_as_alone():
    trees = rich_trees(80)
    dls = pair_dls([(a, b, a.n_nodes / b.n_nodes) for a, b in zip(trees[:40], trees[40:], strict=True)])
    dls.train.shuffle = False
    options = partial(tree_learner_args, "ordered", opt_func=partial(Adagrad, initial_sum=0.1), lr=0.05)
    ensemble = quiet(ensemble_learner(dls, partial(tree_model, dls, "ordered", 4, 4, emb_dropout=0), n=2, **options()))
    alone = [quiet(Learner(dls, model, **options())) for model in ensemble.model.models()]
    for learn in (ensemble, *alone):
        learn.fit(1)
    torch.testing.assert_close(ensemble.get_preds()[0], torch.stack([each.get_preds()[0] for each in alone]).mean(0))
    with pytest.raises(TypeError, match="member"):
        ensemble.embed(trees)
