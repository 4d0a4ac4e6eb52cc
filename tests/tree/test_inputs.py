"""Relations, features, ordered children, pairs and words in context, against recursion."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from fastai.callback import schedule  # noqa: F401  (adds Learner.fine_tune)
from fastai.learner import load_learner
from torch import nn

from fastsparana.tree.loading.batch import TreeBatch, WordVocab
from fastsparana.tree.loading.data import TreeBlock, TreeDataLoaders
from fastsparana.tree.network import leaves as leaves_module
from fastsparana.tree.network.cells import ChildSumCell, OrderedCell, RvNNCell, TreeLSTMCell
from fastsparana.tree.network.leaves import BiLSTMLeaves, TransformerLeaves
from fastsparana.tree.network.model import TreeModel
from fastsparana.tree.tree import Tree
from tests.tree.support import (
    VOCAB,
    assert_matches_recursion,
    model_of,
    random_trees,
    recursive_logits,
    rich_trees,
    small_dls,
    small_learner,
    tiny_transformer,
)

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
CROSSING = Tree.from_parents([3, 4, 0, 3], ["w1", "w2", "w1", "w3"])


@pytest.mark.parametrize(
    "cell", [ChildSumCell(6, 5), OrderedCell(6, 5, 4), TreeLSTMCell(6, 5), RvNNCell(6, 6)], ids=type
)
@pytest.mark.parametrize("carries", ["relations", "features", "relations features"])
def test_relations_and_features_match_recursion(cell, carries):
    trees = [each if hasattr(cell, "any_arity") else each.binarize() for each in rich_trees(12, carries=carries)]
    vocab = WordVocab.from_trees(trees[:6])
    assert_matches_recursion(model_of(copy.deepcopy(cell), vocab=vocab), trees, vocab=vocab)


def test_a_batch_with_data_is_sliced_and_pickled_without_its_dataset():
    trees = rich_trees(300)
    dls = TreeDataLoaders.from_trees(trees, trees, val_bs=4)
    model, (batch, _) = small_learner("child_sum", dls).model, dls.valid.one_batch()
    stored = pickle.dumps(batch)
    assert len(stored) < len(pickle.dumps(trees)) / 8
    expected = recursive_logits(model, dls.word_vocab, trees[1:3])
    torch.testing.assert_close(model(pickle.loads(stored)[1:3]), expected)


def test_a_model_passes_over_no_input():
    trees = rich_trees(5)
    with pytest.raises(ValueError, match="Only the batch has relations"):
        model_of(ChildSumCell(4, 4))(TreeBatch.from_trees(trees, WordVocab.from_trees(trees)))
    tree = Tree(1, [Tree(word="a"), Tree(word="b")], features=[1])
    with pytest.raises(ValueError, match=r"relation or features.*binarize"):
        small_learner("lstm", TreeDataLoaders.from_trees([tree], [tree])).fit(1)


def test_the_statistics_are_the_training_splits_and_an_export_keeps_them():
    trees = rich_trees(30)
    learn = small_learner("ordered", TreeDataLoaders.from_trees(trees[:20], trees[20:], block=TreeBlock(VOCAB)))
    rows = torch.tensor([row for tree in trees[:20] for row in tree.features if row]).double()
    scaled = torch.from_numpy(learn.dls.word_vocab.scaling(rows.numpy()))
    torch.testing.assert_close(scaled[:, :2], (rows - rows.mean(0)) / rows.std(0, correction=0))
    assert VOCAB.scaling is VOCAB.relations is None
    learn.fit(1)
    learn.export()
    torch.testing.assert_close(load_learner("export.pkl").predict(trees[25])[2], learn.get_preds()[0][5])


def test_the_ordered_cell_matches_recursion_and_refuses_wider_nodes():
    trees = random_trees(10, arities=(1, 2, 4), head_words=True)
    assert_matches_recursion(model_of(OrderedCell(4, 5, 4)).double(), trees, tolerance=1e-12)
    learn = small_learner("ordered", TreeDataLoaders.from_trees(trees[:1], trees, classes=list("01234")))
    assert learn.model.cell.max_children == 4
    with pytest.raises(ValueError, match=r"node at root/1 has 5 children.*takes 4"):
        learn.predict(Tree.parse("(1 (1 a) (1" + " (1 b)" * 5 + "))"))


def test_only_the_ordered_cell_learns_which_child_comes_first():
    trees = [Tree(a < b, [Tree(word=word) for word in (a, "x", b)]) for a in "abc" for b in "abc" if a != b]
    dls = TreeDataLoaders.from_trees(trees * 10, trees, root_only=True, bs=6)
    for cell, accuracy in (("ordered", 1), ("child_sum", 0.5)):
        learn = small_learner(cell, dls, hidden_sz=12)
        learn.fit(8, 0.1)
        scores, targets = learn.get_preds()
        assert (scores.argmax(1) == targets).float().mean() == accuracy


@pytest.mark.parametrize(
    ("cell", "trees"),
    [
        (ChildSumCell, rich_trees(12)),
        (ChildSumCell, random_trees(12, arities=(1, 3), head_words=True)),
        (TreeLSTMCell, random_trees(6, max_words=1) + random_trees(6)),
    ],
    ids=["data", "words", "binary"],
)
def test_pairs_match_recursion(cell, trees):
    vocab = WordVocab.from_trees(trees)
    model = model_of(cell(4, 5), vocab=vocab, n_trees=2)
    oracle = copy.deepcopy(model).double()
    head, oracle.head = oracle.head, nn.Identity()
    a, b = torch.stack([recursive_logits(oracle, vocab, [tree])[-1] for tree in trees]).chunk(2)
    expected, oracle.head = (
        head.out(
            head.compare(torch.cat([a * b, (a - b).abs(), *(head.root_scale * each for each in (a, b))], 1)).sigmoid()
        ),
        head,
    )
    found = model(TreeBatch.from_trees(trees[:6], vocab), TreeBatch.from_trees(trees[6:], vocab))
    ours, theirs = (
        (out, torch.autograd.grad(out.square().sum(), list(each.parameters())))
        for out, each in ((found, model), (expected, oracle))
    )
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=0, atol=1e-5)


@pytest.mark.parametrize("make", [lambda: BiLSTMLeaves(5, 4, 2), lambda: TransformerLeaves(*tiny_transformer())])
@pytest.mark.parametrize("cell", [TreeLSTMCell, ChildSumCell])
def test_words_in_context_match_recursion(make, cell):
    trees = random_trees(6) if cell is TreeLSTMCell else [*rich_trees(5, carries="relations"), CROSSING]
    vocab = WordVocab.from_trees(trees)
    assert_matches_recursion(model_of(cell(8, 5), vocab=vocab, leaves=make()).eval(), trees, vocab=vocab)


def test_pieces_are_pooled_by_word_over_all_windows():
    network, tokenizer = tiny_transformer()
    leaves, sentence = TransformerLeaves(network, tokenizer).eval(), ["w12", "w3 w4", "\u200b", "w5"] * 3
    pieces = [tokenizer(word, add_special_tokens=False).input_ids for word in sentence]
    ids, room = [each for word in pieces for each in word], leaves.window - 2
    assert len(ids) > room and not pieces[2]
    windows = [[tokenizer.cls_token_id, *ids[i : i + room], tokenizer.sep_token_id] for i in range(0, len(ids), room)]
    states = torch.cat([network(torch.tensor([each])).last_hidden_state[0, 1:-1] for each in windows])
    expected = torch.stack([each.sum(0) / max(len(each), 1) for each in states.split([len(each) for each in pieces])])
    torch.testing.assert_close(leaves([["w1"], sentence, ["w2", "w3"]])[1:-2], expected)


@pytest.mark.parametrize("given_frozen", [False, True])
def test_a_frozen_encoder_reads_each_sentence_once(given_frozen):
    leaves, read = TransformerLeaves(*tiny_transformer()).requires_grad_(not given_frozen), []
    learn = small_learner(dls=small_dls(16), leaves=leaves, freeze_vectors=not given_frozen)
    before, trees = copy.deepcopy(leaves.state_dict()), [*learn.dls.train.items, *learn.dls.valid.items]
    with leaves.register_forward_pre_hook(lambda module, args: read.extend(map(tuple, args[0]))):
        learn.fine_tune(1)
        learn.save("same")
        learn.load("same").fit(1)
    assert sorted(read) == sorted({tuple(tree.words) for tree in trees})
    torch.testing.assert_close(leaves.state_dict(), before, rtol=0, atol=0)

    def check():
        expected = recursive_logits(learn.model.eval(), learn.dls.word_vocab, trees[:1])[-1].softmax(0)
        torch.testing.assert_close(learn.predict(trees[0])[2], expected)

    check()
    leaves.requires_grad_(True)
    learn.fit(1)
    moved = max((each - before[name]).abs().max() for name, each in leaves.state_dict().items())
    assert 0 < moved < 1e-3
    leaves.requires_grad_(False)
    check()
    leaves.load_state_dict({name: each * 2 for name, each in before.items()})
    check()
    learn.export()
    torch.testing.assert_close(load_learner(Path("export.pkl")).embed(trees), learn.embed(trees))


def test_kept_vectors_stop_at_their_limit(monkeypatch):
    monkeypatch.setattr(leaves_module, "KEPT_BYTES", 100)
    leaves = TransformerLeaves(*tiny_transformer()).eval().requires_grad_(False)
    for sentences in ([["w1", "w2"]], [["w3", "w4"], ["w1", "w2"]]):
        torch.testing.assert_close(leaves_module.vectors_in_context(leaves, sentences), leaves(sentences))
    assert list(leaves_module.kept_vectors(leaves).of_sentence) == [("w1", "w2")]


def test_a_bilstm_tags_a_word_by_its_neighbour():
    trees = [Tree(None, [Tree(word=first), Tree(first, word="x")]) for first in "ab"]
    learn = small_learner(dls=TreeDataLoaders.from_trees(trees * 20, trees, bs=4), leaves=BiLSTMLeaves(8, 4))
    learn.fit(3, 0.1)
    assert [tree.labels[1] for tree in learn.annotate(trees)] == ["a", "b"]


def test_an_encoder_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="gives a word 8 numbers, and the cell takes 4"):
        TreeModel(3, 2, TreeLSTMCell(4, 4), leaves=BiLSTMLeaves(4, 4))
    with pytest.raises(ValueError, match="a row for each of 3 words, and gave a list"):
        small_learner(leaves=nn.Identity())
    with pytest.raises(TypeError, match="TransformerLeaves"):
        small_learner(leaves="bert")
