import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastsparana.core.memory import peak_memory
from fastsparana.tree.loading.batch import EncodedTrees, NodeLabels, TreeBatch
from fastsparana.tree.metrics import TreeLoss
from fastsparana.tree.network.cells import ChildSumCell, RvNNCell, TreeLSTMCell
from fastsparana.tree.network.fused import fused_dropout, run_fused
from fastsparana.tree.network.model import TreeModel
from fastsparana.tree.tree import Tree
from tests.tree.support import CELLS, VOCAB, GatedCell, assert_matches_recursion, model_of, random_trees


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(("emb_sz", "hidden_sz", "n_trees"), [(1, 1, 3), (7, 7, 70), (5, 24, 6), (35, 35, 9)])
def test_compiled_cells_match_recursion(kind, emb_sz, hidden_sz, n_trees):
    model, trees = model_of(kind(emb_sz, hidden_sz)), random_trees(n_trees, seed=hidden_sz)
    layout = TreeBatch.from_trees(trees, VOCAB).layout
    assert run_fused(model.cell, torch.zeros(layout.n_words, emb_sz), layout) is not None
    assert_matches_recursion(model, trees)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("n_threads", [1, 2])
def test_compiled_cells_with_many_words_on_one_thread_or_two(kind, n_threads):
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(n_threads)
        assert_matches_recursion(model_of(kind(50, 17)), random_trees(50, words=VOCAB.words))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", CELLS)
def test_called_cells_match_recursion_in_float64(kind):
    assert_matches_recursion(model_of(kind(4, 5)).double(), random_trees(15), tolerance=1e-12)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("head_words", [False, True])
def test_child_sum_matches_recursion_on_any_tree(seed, head_words):
    trees = random_trees(6, seed, arities=(1, 2, 3, 7), head_words=head_words)
    assert_matches_recursion(model_of(ChildSumCell(4, 5 + 12 * seed)), trees)
    assert_matches_recursion(model_of(ChildSumCell(4, 5)).double(), trees, tolerance=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_a_users_cell_matches_recursion(seed):
    assert_matches_recursion(model_of(GatedCell(5), 5), random_trees(8, seed))


@pytest.mark.parametrize("kind", CELLS)
def test_a_batch_of_single_words(kind):
    assert_matches_recursion(model_of(kind(4, 5)), random_trees(4, max_words=1))


def test_saturated_and_undefined_values_pass_through_the_kernels():
    cell, layout = RvNNCell(4, 4), TreeBatch.from_trees([Tree.parse("(1 (1 w0) (1 w1))")], VOCAB).layout
    vectors = torch.tensor([[1e4, -1e4, 30.0, 1e-5]] * 2)
    torch.testing.assert_close(run_fused(cell, vectors, layout)[2], cell(*vectors), rtol=0, atol=1e-6)
    assert run_fused(cell, vectors * torch.nan, layout)[2].isnan().all()


@pytest.mark.parametrize("kind", CELLS)
def test_backward_can_run_twice(kind):
    model = model_of(kind(4, 4))
    loss = model(TreeBatch.from_trees(random_trees(5), VOCAB)).square().sum()
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CELLS)
def test_hooks_and_subclasses_are_not_bypassed(kind):
    batch, model = TreeBatch.from_trees(random_trees(5), VOCAB), model_of(kind(4, 5))
    plain = model(batch)
    for layer in (module for module in model.cell.modules() if isinstance(module, nn.Linear)):
        with layer.register_forward_hook(lambda module, inputs, output: output * 2):
            assert not torch.allclose(model(batch), plain)

    def changed(self, first, second, *parents):
        return kind.forward(self, first + 1, second, *parents) if parents else kind.forward(self, second, first)

    model.cell.__class__ = type("Changed", (kind,), {"forward": changed})
    assert not torch.allclose(model(batch), plain)


def test_autocast_and_vmap_take_the_called_path():
    batch, model = TreeBatch.from_trees(random_trees(5), VOCAB), model_of(TreeLSTMCell(4, 5))
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(batch).float(), model.forward(batch).float(), rtol=0, atol=0.05)
    stacked = {name: torch.stack([each, each]) for name, each in model.named_parameters()}
    outputs = torch.vmap(lambda weights: torch.func.functional_call(model, weights, (batch,)))(stacked)
    torch.testing.assert_close(outputs[1], model(batch))


@pytest.mark.parametrize("kind", [TreeLSTMCell, ChildSumCell])
def test_a_batch_follows_the_model_to_its_device(kind):
    logits = model_of(kind(4, 5)).to("meta")(TreeBatch.from_trees(random_trees(5), VOCAB))
    assert (logits.device.type, logits.shape) == ("meta", (5, 5))


def test_a_binary_cell_says_how_to_fix_other_trees():
    for text in ("(1 (1 a) (1 b) (1 c))", "(1 (1 a))", "(1 (1 0=a) 1=b (1 2=c))"):
        with pytest.raises(ValueError, match=r"binarize\(\).*child_sum"):
            model_of(RvNNCell(4, 4))(TreeBatch.from_trees([*random_trees(2), Tree.parse(text)], VOCAB))


def test_a_cell_whose_parents_differ_from_its_leaves_is_refused():
    cell = nn.Bilinear(4, 4, 3)
    with pytest.raises(ValueError, match="`leaf` method"):
        model_of(cell, 4)(TreeBatch.from_trees(random_trees(3), VOCAB))


@pytest.mark.parametrize("seed", range(20))
def test_the_layout_of_any_selection_describes_its_trees(seed):
    trees = random_trees(12, seed, arities=(1, 2, 3), head_words=seed % 2)
    chosen = np.random.default_rng(seed).integers(12, size=1 + seed % 7)
    batch = pickle.loads(pickle.dumps(EncodedTrees(trees, VOCAB).batch(chosen, every_node=True)[0]))
    layout, rows = batch.layout, iter(batch.node_rows.tolist())
    assert batch.trees == [trees[i] for i in chosen]
    assert batch.words.tolist() == sorted({VOCAB.number(word) for tree in batch.trees for word in tree.words})

    def check(tree):
        children, row = [check(child) for child in tree.children], next(rows)
        parent = row - layout.n_words
        assert np.searchsorted(layout.level_starts, row, side="right") == tree.height
        if children:
            assert layout.children[layout.child_starts[parent] : layout.child_starts[parent + 1]].tolist() == children
        word_row = layout.parent_words[parent] if children else row
        assert word_row == -1 if tree.word is None else batch.words[word_row] == VOCAB.number(tree.word)
        return row

    assert [check(tree) for tree in batch.trees] == batch.root_rows.tolist()
    assert torch.equal(batch[-2:].words, TreeBatch.from_trees(batch.trees[-2:], VOCAB).words)


def test_dropout_drops_its_fraction_and_keeps_the_mean():
    dropped = fused_dropout(torch.ones(999, 101), 0.3)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert dropped.max().item() == pytest.approx(1 / 0.7, rel=1e-4)


@pytest.mark.parametrize("n_out", [2, 60])
def test_the_compiled_classifier_and_loss_match_torch_under_dropout(n_out):
    trees, results = random_trees(30), []
    batch, model = (
        TreeBatch.from_trees(trees, VOCAB, every_node=True),
        TreeModel(len(VOCAB), n_out, RvNNCell(50, 50), dropout=0.3),
    )
    classes = torch.randint(-1, n_out, batch.node_rows.shape)
    labels = NodeLabels(classes.masked_fill(classes < 0, -100), torch.arange(len(trees)))
    for loss_func in (TreeLoss(), lambda logits, y: F.cross_entropy(logits, y.nodes, reduction="sum") / len(trees)):
        torch.manual_seed(1)
        loss = loss_func(model(batch) * 30, labels) / 30
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        model.head.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(*results)


def test_the_loss_has_a_second_derivative_and_passes_nan_on():
    logits, classes = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 2, -100, 1, 0])

    def curvature(loss):
        return torch.autograd.grad(torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum(), logits)

    torch.testing.assert_close(
        curvature(TreeLoss("sum")(logits, classes)), curvature(F.cross_entropy(logits, classes, reduction="sum"))
    )
    assert TreeLoss()(torch.tensor([[0, torch.nan]]), torch.tensor([0])).isnan()
    with pytest.raises(IndexError, match="class"):
        TreeLoss()(logits, classes + 3)


def test_the_memory_of_a_called_cell_is_linear_in_the_depth():
    model = model_of(GatedCell(16), 16)

    def peak(depth):
        batch = TreeBatch.from_trees([Tree.parse("(1 (0 a) " * depth + "(0 b)" + ")" * depth)], VOCAB)
        return peak_memory(lambda: model(batch).sum().backward())

    assert peak(400) < 4.4 * peak(100)
