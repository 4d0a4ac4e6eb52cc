import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback import hook  # noqa: F401  (adds Learner.summary)
from fastai.callback.schedule import valley
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import ColReader, IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from fasttransform import Transform

from fastsparana.tree.files.formats import read_trees, write_trees
from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import NodeLabelsBlock, TreeBlock, TreeDataLoaders
from fastsparana.tree.loading.loader import TreeDL
from fastsparana.tree.metrics import TreeLoss, node_accuracy, root_accuracy
from fastsparana.tree.tree import Tree
from tests.tree.support import GatedCell, quiet, random_trees, recursive_logits, small_dls, small_learner

STORED = Path(__file__).parent / "stored"
LAST_TEN = IndexSplitter(range(30, 40))


@pytest.fixture(params=["nodes", "roots"])
def learn(request):
    """A trained Learner over each of the two forms of DataBlock."""
    write_trees(random_trees(40), "trees.txt")
    if request.param == "nodes":
        block = DataBlock(blocks=(TreeBlock(), NodeLabelsBlock()), get_items=read_trees, splitter=LAST_TEN)
    else:
        blocks = (TreeBlock(), CategoryBlock)
        block = DataBlock(blocks=blocks, get_items=read_trees, get_y=attrgetter("label"), splitter=LAST_TEN)
    learn = small_learner(dls=block.dataloaders("trees.txt", bs=4), metrics=[root_accuracy, node_accuracy, accuracy])
    learn.fit(1)
    return learn


def root_logits(learn, trees):
    return torch.stack([recursive_logits(learn.model, learn.dls.word_vocab, [tree])[-1] for tree in trees])


def test_get_preds_gives_a_row_for_each_tree_in_order(learn):
    trees = random_trees(11, seed=5, words=["w1", "unseen", "W2"])
    for dl in (learn.dls.test_dl(trees), learn.dls.test_dl(trees, with_labels=True, shuffle=True)):
        inputs, probabilities, targets, decoded, losses = learn.get_preds(
            dl=dl, with_input=True, with_decoded=True, with_loss=True
        )
        torch.testing.assert_close(probabilities, root_logits(learn, trees).softmax(1))
        assert list(inputs) == trees
        assert targets.tolist() == [int(tree.label) for tree in trees]
        assert decoded.tolist() == probabilities.argmax(1).tolist()
        assert losses.mean().item() == pytest.approx(learn.validate(dl=dl)[0], rel=1e-5)
    assert learn.get_preds(ds_idx=0)[1].tolist() == [int(tree.label) for tree in learn.dls.train.items]


@pytest.mark.parametrize("label", [None, "NP"])
def test_trees_without_the_classes_have_no_targets(learn, label):
    trees = [tree.with_labels([label] * tree.n_nodes) for tree in random_trees(7, seed=5)]
    probabilities, targets = learn.get_preds(dl=learn.dls.test_dl(trees))
    assert targets is None
    torch.testing.assert_close(probabilities, root_logits(learn, trees).softmax(1))


def test_one_unknown_label_in_a_test_set_is_reported(learn):
    trees = [Tree.parse("(7 (1 w1) (2 w2))"), *random_trees(3, seed=5)]
    with pytest.warns(UserWarning, match="no targets.*7"):
        learn.dls.test_dl(trees)


def test_predict_and_annotate(learn):
    tree = Tree.parse("( ( w1 w2 ) ( new w3 ) )")
    logits = recursive_logits(learn.model, learn.dls.word_vocab, [tree])
    for item in (tree, str(tree), tree.with_root_label("3")):
        label, index, probabilities = learn.predict(item)
        assert label == str(logits[-1].argmax().item()) == learn.dls.vocab[index]
        torch.testing.assert_close(probabilities, logits[-1].softmax(0))
    assert learn.predict(tree, with_input=True)[0] == tree
    learn.model.train()
    assert learn.annotate(tree) == tree.with_labels(logits.argmax(1).tolist())
    assert learn.annotate([tree, tree]) == [learn.annotate(tree)] * 2
    assert learn.model.training
    with pytest.raises(ValueError, match="Parse the sentence first"):
        learn.predict("a plain sentence")


def test_showing_and_interpreting(learn):
    learn.dls.show_batch(max_n=3)
    assert len(plt.gcf().axes) == 3
    learn.show_results(max_n=2, shuffle=False)
    target, prediction = ([text.get_text() for text in ax.texts if text.get_bbox_patch()] for ax in plt.gcf().axes[:2])
    tree = learn.dls.valid.items[0]
    assert (target[-1], prediction[-1]) == (tree.label, learn.annotate(tree).label)
    if isinstance(learn.loss_func, TreeLoss):
        assert (tuple(target), tuple(prediction)) == (tree.labels, learn.annotate(tree).labels)
    learn.dls.test_dl([Tree.parse("( ( a b ) c )")]).show_batch()

    interpretation = ClassificationInterpretation.from_learner(learn)
    matrix = interpretation.confusion_matrix()
    assert (matrix.shape, matrix.sum()) == ((5, 5), 10)
    assert matrix.trace() / 10 == pytest.approx(learn.validate()[1])
    interpretation.plot_top_losses(3)
    worst = learn.dls.valid.items[interpretation.losses.argmax()]
    assert f"predicted {learn.predict(worst)[0]}, actual {worst.label}" in plt.gcf().axes[0].get_title()
    interpretation.show_results([0, 3])
    assert len(plt.gcf().axes) == 4


def test_summary_counts_the_parameters(learn):
    assert f"Total params: {sum(each.numel() for each in learn.model.parameters()):,}" in learn.summary()


def test_lr_find_leaves_the_model_as_it_was(learn):
    before = learn.get_preds()[0]
    assert learn.lr_find(num_it=30, show_plot=False, suggest_funcs=valley).valley > 0
    torch.testing.assert_close(learn.get_preds()[0], before, rtol=0, atol=0)


def test_export_holds_no_trees_and_predicts_the_same(learn):
    tree = learn.dls.valid.items[0]
    learn.export()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner("export.pkl")
    assert not loaded.dls.train.items
    torch.testing.assert_close(loaded.predict(tree)[2], learn.predict(tree)[2])
    assert loaded.annotate(tree) == learn.annotate(tree)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_files_of_the_first_release_open():
    expected = torch.load(STORED / "expected.pt", weights_only=True)
    tree = torch.load(STORED / "tree.pkl", weights_only=False)
    assert str(tree) == expected["tree"]
    torch.testing.assert_close(load_learner(STORED / "export.pkl").predict(tree)[2], expected["probabilities"])
    learn = small_learner(model_dir=STORED).load("checkpoint")
    torch.testing.assert_close(learn.predict(tree)[2], expected["probabilities"])
    assert learn.opt.state[learn.model.head.weight]["sqr_sum"].any()


def test_loss_and_metrics_count_labelled_nodes_whatever_the_batch_size():
    trees = [t.with_labels(None if x == "2" else x for x in t.labels) for t in random_trees(23)]
    learn = small_learner(dls=TreeDataLoaders.from_trees(trees, trees), metrics=[root_accuracy, node_accuracy])
    logits = recursive_logits(learn.model, learn.dls.word_vocab, trees)
    labels = torch.tensor([-100 if x is None else "0134".index(x) for tree in trees for x in tree.labels])
    roots = torch.tensor([tree.n_nodes for tree in trees]).cumsum(0) - 1
    right, known = logits.argmax(1) == labels, labels >= 0
    loss = F.cross_entropy(logits, labels, reduction="sum") / 23
    expected = [each.item() for each in (loss, right[roots].sum() / known[roots].sum(), right.sum() / known.sum())]
    for bs in (1, 7, 100):
        assert list(learn.validate(dl=learn.dls.valid.new(bs=bs))) == pytest.approx(expected, rel=1e-5)


def test_metrics_on_the_training_batches():
    learn = small_learner(metrics=[root_accuracy, node_accuracy, accuracy])
    learn.recorder.train_metrics = True
    learn.fit(1, 0.0)
    assert list(learn.final_record[1:4]) == pytest.approx(list(learn.validate(0)[1:]))


def test_the_vocabulary_comes_from_the_training_split():
    train, valid = [Tree.parse("(1 (0 Cat) (1 (0 cat) (0 dog)))")], [Tree.parse("(1 (0 bird) (1 fish))")]

    def words(**options):
        return TreeDataLoaders.from_trees(train, valid, block=TreeBlock(**options)).word_vocab.words

    assert words() == ["xxunk", "cat", "dog"]
    assert words(lower=False) == ["xxunk", "Cat", "cat", "dog"]
    assert words(min_freq=2, extra_words=["Fish"]) == ["xxunk", "cat", "fish"]
    assert words(vocab=["bird"]) == ["xxunk", "bird"]
    assert TreeDataLoaders.from_trees(train, valid).valid.one_batch()[0].words.tolist() == [0]


def test_one_block_serves_two_datasets():
    block = DataBlock(blocks=(TreeBlock(), NodeLabelsBlock()), splitter=IndexSplitter([1]))
    first, second = (block.dataloaders([Tree.parse(text)] * 2) for text in ("(1 a)", "(2 b)"))
    assert (first.word_vocab.words[1:], list(first.vocab)) == (["a"], ["1"])
    assert (second.word_vocab.words[1:], list(second.vocab)) == (["b"], ["2"])


def test_workers_give_the_same_batches():
    def epoch(num_workers):
        dl = small_dls(num_workers=num_workers).train
        torch.manual_seed(0)
        return [(x.trees, x.node_rows.tolist(), y.nodes.tolist()) for x, y in dl]

    assert epoch(2) == epoch(0)


def test_new_takes_indices_a_batch_size_and_a_device():
    dl = small_dls().train
    batches = list(dl.new(get_idxs=lambda: [5, 1, 5], bs=2, device="meta"))
    assert [x.trees for x, _ in batches] == [[dl.items[5], dl.items[1]], [dl.items[5]]]
    assert {each.device.type for batch in batches for each in batch} == {"meta"}


def test_item_transforms_run_in_every_epoch():
    class Relabel(Transform):
        label = "0"

        def encodes(self, tree: Tree):
            return tree.with_root_label(self.label)

    relabel = Relabel()
    block = DataBlock(blocks=(TreeBlock(), NodeLabelsBlock()), item_tfms=relabel, splitter=LAST_TEN)
    dls = block.dataloaders(random_trees(40), bs=4)
    for relabel.label in "03":
        assert dls.one_batch()[1].roots.tolist() == [int(relabel.label)] * 4


def test_a_subclass_of_the_loader_makes_its_own_items():
    class Relabelling(TreeDL):
        def create_item(self, index):
            tree, labels = super().create_item(index)
            return tree, labels.with_root_label("3")

    assert Relabelling(small_dls().valid_ds, bs=13).one_batch()[1].roots.tolist() == [3] * 13


def test_a_table_of_brackets_with_a_regression_target():
    trees = random_trees(40, arities=(1, 3))
    table = pd.DataFrame({"parse": map(str, trees), "length": [float(len(tree.words)) for tree in trees]})
    getters = {"get_x": ColReader("parse"), "get_y": ColReader("length")}
    dls = DataBlock((TreeBlock(binarize=True), RegressionBlock), splitter=LAST_TEN, **getters).dataloaders(table, bs=5)
    learn = small_learner(dls=dls)
    before = learn.validate()[0]
    learn.fit(12)
    assert learn.validate()[0] < before / 3
    assert learn.predict(trees[0])[2].shape == (1,)
    learn.show_results(max_n=1)


def test_binarizing_in_the_block_moves_the_labels_too():
    trees = random_trees(6, arities=(1, 3))
    dls = TreeDataLoaders.from_trees(trees, trees, block=TreeBlock(binarize=True))
    assert list(dls.decode_batch(dls.valid.one_batch())) == [(tree.binarize(),) * 2 for tree in trees]


@pytest.mark.parametrize("cell", ["rnn", "rntn", "lstm", "child_sum", GatedCell(12)])
@pytest.mark.parametrize("root_only", [False, True])
def test_each_cell_learns(cell, root_only):
    trees = random_trees(100, max_words=4, words=["a", "b", "c"])
    trees = [tree.with_root_label("a" in tree.words) for tree in trees]
    dls = TreeDataLoaders.from_trees(trees, trees, root_only=root_only, bs=10)
    learn = small_learner(cell, dls, emb_sz=12, hidden_sz=12, metrics=root_accuracy)
    learn.fit(8)
    assert learn.final_record[-1] > 0.9


@pytest.fixture(scope="module")
def chain_dls():
    tree = Tree.parse("(1 (0 a) " * 100_000 + "(0 b)" + ")" * 100_000)
    return TreeDataLoaders.from_trees([tree], [tree])


@pytest.mark.parametrize("cell", ["rnn", "rntn", "lstm", "child_sum"])
def test_a_chain_100000_deep_trains(cell, chain_dls):
    learn = small_learner(cell, chain_dls, metrics=node_accuracy)
    learn.fit(3)
    assert learn.recorder.values[-1][1] < learn.recorder.values[0][1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tree_learner(small_dls(), "gru"), "'rnn', 'rntn', 'lstm', 'child_sum'"),
        (lambda: tree_learner(small_dls(), GatedCell), "instance"),
        (lambda: tree_learner(small_dls(), GatedCell(4)), "Pass emb_sz"),
        (lambda: tree_learner(small_dls(), hidden_sz=0), "at least 1"),
        (lambda: tree_learner(small_dls(), dropout=1), "below 1"),
        (lambda: TreeDataLoaders.from_trees([Tree(word="a")], []), "No training tree has a label"),
        (lambda: TreeDataLoaders.from_trees([Tree(1, word="a")], [Tree(2, word="a")]).valid.one_batch(), "label '2'"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_learner_without_the_callback_says_what_it_lacks():
    bare = quiet(Learner(small_dls(), small_learner().model))
    bare.fit(1)
    with pytest.raises((AttributeError, TypeError), match="TreeCallback"):
        bare.get_preds()


@pytest.mark.slow
def test_a_new_process_resumes_and_loads_the_export():
    def fit(learn, start, stop):
        for epoch in range(start, stop):
            torch.manual_seed(epoch)
            learn.fit(epoch + 1, start_epoch=epoch)

    whole, first = (small_learner(dropout=0.3) for _ in range(2))
    fit(whole, 0, 2)
    fit(first, 0, 1)
    first.save("half")
    first.export()
    script = """if True:
        import torch
        from fastai.learner import load_learner
        annotated = str(load_learner("export.pkl").annotate("( ( w1 w2 ) w3 )"))
        from tests.tree.support import small_learner
        learn = small_learner(dropout=0.3).load("half")
        torch.manual_seed(1)
        learn.fit(2, start_epoch=1)
        torch.save((annotated, learn.model.state_dict()), "resumed.pt")
    """
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, {str(root)!r})\n{script}"], check=True)
    annotated, weights = torch.load("resumed.pt")
    assert annotated == str(first.annotate("( ( w1 w2 ) w3 )"))
    torch.testing.assert_close(weights, whole.model.state_dict(), rtol=0, atol=0)
