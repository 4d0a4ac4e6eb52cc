import copy
from functools import partial

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import load_learner
from fastai.metrics import accuracy
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from torch import nn

from fastsparana.tree import callback
from fastsparana.tree.loading.batch import WordVocab
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.metrics import TreeLoss, node_accuracy, root_accuracy
from fastsparana.tree.network import levels
from fastsparana.tree.network.cells import ChildSumCell, OrderedCell, TreeLSTMCell
from fastsparana.tree.network.leaves import BiLSTMLeaves, TransformerLeaves
from fastsparana.tree.optimizer import Adagrad
from fastsparana.tree.tree import Tree
from tests.tree.support import (
    CELLS,
    GatedCell,
    assert_matches_recursion,
    assert_same_weights,
    model_of,
    random_trees,
    recursive_logits,
    rich_trees,
    small_dls,
    small_learner,
    tiny_transformer,
)

NAMED_CELLS = pytest.mark.parametrize("cell", ["rnn", "rntn", "lstm", "child_sum", "own"])
close = partial(torch.testing.assert_close, check_device=False, check_dtype=False, rtol=0, atol=2e-5)


def chain(depth):
    return Tree.parse("(1 (0 w1) " * depth + "(2 w2)" + ")" * depth)


def learner_on(device, cell="lstm", dls=None, **options):
    torch.manual_seed(0)
    cell = GatedCell(8) if cell == "own" else cell
    learn = small_learner(cell, dls or small_dls(16, shuffle=False, device=device), **options)
    learn.model.to(device)
    return learn


def oracle_logits(learn, trees):
    return recursive_logits(copy.deepcopy(learn.model).cpu().double(), learn.dls.word_vocab, trees).detach()


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("max_words", [1, 9])
def test_cells_match_recursion(device, kind, max_words):
    assert_matches_recursion(model_of(kind(8, 6)).to(device), random_trees(20, max_words=max_words))


@pytest.mark.parametrize("in_order", [False, True])
def test_a_users_cell_and_trees_of_any_arity_match_recursion(device, in_order, monkeypatch):
    monkeypatch.setattr(levels, "_sums_in_order", lambda states: in_order)
    assert_matches_recursion(model_of(GatedCell(5), 5).to(device), random_trees(8))
    trees = random_trees(8, arities=(1, 2, 5), head_words=True)
    assert_matches_recursion(model_of(ChildSumCell(4, 5)).to(device), trees)


@pytest.mark.parametrize("encoder", [None, "bilstm", "transformer", "frozen"])
def test_node_data_ordered_children_and_words_in_context_match_recursion(device, encoder):
    trees, leaves = rich_trees(4), BiLSTMLeaves(5, 4) if encoder == "bilstm" else None
    if encoder in ("transformer", "frozen"):
        leaves = TransformerLeaves(*tiny_transformer()).requires_grad_(encoder != "frozen")
    vocab = WordVocab.from_trees(trees)
    model = model_of(OrderedCell(8, 5, 4), vocab=vocab, leaves=leaves).train(encoder == "bilstm")
    assert_matches_recursion(model.to(device), trees, vocab=vocab)


@pytest.mark.parametrize("target", ["pairs", "weighted nodes"])
def test_pairs_and_class_weights_train_as_on_the_cpu(device, target):
    trees, found = rich_trees(16), []
    table = pd.DataFrame({"a": trees[:8], "b": trees[8:], "size": [float(tree.n_nodes) for tree in trees[:8]]})
    columns = {"tree_col": [0, 1], "label_col": 2} if target == "pairs" else {"label_col": None}
    for place in (torch.device("cpu"), device):
        dls = TreeDataLoaders.from_df(table, seed=0, bs=4, shuffle=False, device=place, **columns)
        loss = None if target == "pairs" else TreeLoss(weight=[1, 2, 3, 4, 5])
        learn = learner_on(place, "child_sum", dls, opt_func=partial(Adagrad, initial_sum=0.1), loss_func=loss)
        learn.fit(1, 0.1)
        found.append((learn.get_preds()[0], learn.embed(trees)))
    close(*found)


def test_cells_match_recursion_in_float64(device):
    assert_matches_recursion(model_of(TreeLSTMCell(8, 6)).double().to(device), random_trees(5), tolerance=1e-12)


@NAMED_CELLS
def test_a_step_matches_adagrad_on_the_recursive_loss(device, cell):
    trees = random_trees(8)
    dls = TreeDataLoaders.from_trees(trees, trees, bs=8, device=device)
    learn = learner_on(device, cell, dls, opt_func=partial(Adagrad, initial_sum=0.1))
    oracle = copy.deepcopy(learn.model).cpu().double()
    opt = torch.optim.Adagrad(oracle.parameters(), lr=0.1, eps=1e-8, initial_accumulator_value=0.1)
    labels = torch.tensor([int(label) for tree in trees for label in tree.labels])
    for _ in range(2):
        opt.zero_grad()
        F.cross_entropy(recursive_logits(oracle, dls.word_vocab, trees), labels, reduction="sum").div(8).backward()
        opt.step()
    learn.fit(2, 0.1)
    assert learn.model.head.weight.device == device
    assert_same_weights(learn.model, oracle, check_device=False, check_dtype=False, rtol=0, atol=2e-5)


@pytest.mark.parametrize("by_rows", [False, True])
def test_accumulation_clipping_and_decay_train_as_on_the_cpu(device, by_rows, monkeypatch):
    monkeypatch.setattr(callback, "_rows_pay", lambda table: by_rows)
    models = []
    for place in (torch.device("cpu"), device):
        learn = learner_on(place, opt_func=partial(Adagrad, initial_sum=0.1))
        learn.fit(2, 0.1, wd=0.1, cbs=[GradientAccumulation(16), GradientClip(0.5)])
        models.append(learn.model.state_dict())
    close(*models)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_optimizer_does_not_wait_for_the_device(device, sparse, count_waits):
    tables = [nn.Embedding.from_pretrained(torch.ones(9, 3), False, sparse=s) for s in (sparse, False)]
    opt, oracle = Adagrad(tables[0].to(device).parameters(), 0.1), torch.optim.Adagrad(tables[1].parameters(), 0.1)
    for rows in ([4, 1, 4, 4], [2, 4]):
        for table in tables:
            table(torch.tensor(rows, device=table.weight.device)).square().sum().backward()
        assert count_waits(opt.step) == 0
        oracle.step(), opt.zero_grad(), oracle.zero_grad()
    close(tables[0].weight, tables[1].weight)


def test_the_optimizer_follows_its_model_to_the_device(device):
    moved, still = learner_on(torch.device("cpu"), "rnn"), learner_on(torch.device("cpu"), "rnn")
    moved.fit(1), still.fit(2)
    moved.dls.to(device)
    moved.fit(1)
    assert moved.model.head.weight.device == device
    close(moved.model.state_dict(), still.model.state_dict(), atol=1e-4)


@pytest.mark.without_float64
def test_the_loss_metrics_and_predictions_match_recursion(device):
    learn = learner_on(device, metrics=[root_accuracy, node_accuracy, accuracy])
    learn.fit(1)
    trees = list(learn.dls.valid.items)
    logits, sizes = oracle_logits(learn, trees), [tree.n_nodes for tree in trees]
    labels = torch.tensor([int(label) for tree in trees for label in tree.labels])
    losses = torch.stack([each.sum() for each in F.cross_entropy(logits, labels, reduction="none").split(sizes)])
    correct, roots = (logits.argmax(1) == labels).double(), torch.tensor(sizes).cumsum(0) - 1
    expected = [losses.mean(), correct[roots].mean(), correct.mean(), correct[roots].mean()]
    close(torch.tensor(list(learn.validate())), torch.stack(expected))
    close(learn.get_preds(), (logits[roots].softmax(1), labels[roots]))
    close(learn.predict(trees[1])[2], logits[roots[1]].softmax(0))
    assert [int(label) for tree in learn.annotate(trees) for label in tree.labels] == logits.argmax(1).tolist()
    x, y = learn.dls.valid.one_batch()
    close(TreeLoss("none")(learn.model(x), y), losses[:5])
    assert learn.get_preds(with_input=True, with_loss=True)[0] == trees
    learn.show_results(max_n=1), learn.dls.show_batch(max_n=1)


def test_root_labels_train_as_on_the_cpu(device):
    models = []
    for place in (torch.device("cpu"), device):
        learn = learner_on(place, dls=small_dls(16, shuffle=False, root_only=True, device=place), opt_func=SGD)
        learn.fit(1, 0.5)
        models.append(learn.model.state_dict())
    close(*models)


@pytest.mark.parametrize("cpu", [False, True])
def test_an_export_predicts_the_same(device, cpu):
    learn, tree = learner_on(device), chain(3)
    learn.fit(1)
    learn.export("trees.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner("trees.pkl", cpu=cpu)
    close(loaded.predict(tree)[2], oracle_logits(learn, [tree])[-1].softmax(0))
    assert loaded.annotate(tree) == learn.annotate(tree)
    assert loaded.model.head.weight.is_cpu == cpu


@NAMED_CELLS
@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_mixed_precision_follows_float32(device, cell, mode):
    full, mixed = (learner_on(device, cell, opt_func=partial(Adagrad, initial_sum=1.0)) for _ in range(2))
    start = copy.deepcopy(full.model.state_dict())
    full.fit(1, 0.1), mixed.fit(1, 0.1, cbs=MixedPrecision(mode, init_scale=64.0))
    for name, weights in full.model.state_dict().items():
        step = (weights - start[name]).abs().max().item()
        close(mixed.model.state_dict()[name], weights, atol=step * (0.01 if mode == "fp16" else 0.08))


@NAMED_CELLS
def test_a_batch_makes_the_host_wait_a_few_times_whatever_its_depth(device, cell, count_waits):
    def waits(depth, n_batches):
        trees = [chain(depth)] * 2 * n_batches
        dls = TreeDataLoaders.from_trees(trees, trees[:1], bs=2, device=device)
        learn = learner_on(device, cell, dls, dropout=0.1, emb_dropout=0.1)
        learn.fit(1)
        return count_waits(lambda: learn.fit(1))

    shallow, deep = (waits(depth, 2) - waits(depth, 1) for depth in (1, 6))
    # fastai's Recorder reads the loss. The stand-in also counts the uploads that CUDA does not wait for.
    assert shallow == deep <= (1 if device.type == "cuda" else 6)


def chain_with_data(depth):
    tree = Tree(2, word="w2", features=[0.0])
    for level in range(depth):
        tree = Tree(1, [Tree(0, word="w1", relation="left"), tree], "w3", features=[level + 1.0])
    return tree


@pytest.mark.parametrize(
    ("path", "most"),
    [("number", 8), ("labels", 8), ("pairs", 13), ("ordered", 8), ("weights", 8), ("bilstm", 13), ("frozen", 12)],
)
def test_waits_with_any_input_or_target_grow_with_neither_depth_nor_batch_size(device, path, most, count_waits):
    columns = {"labels": {"label_col": "tags", "label_delim": " "}, "weights": {"label_col": None}}
    columns["pairs"] = {"tree_col": ["a", "b"], "label_col": "size"}

    def waits(depth, bs, n_batches):
        trees = [chain_with_data(depth)] * (bs * n_batches + 1)
        table = pd.DataFrame({"a": trees, "size": 1.5, "b": trees, "tags": "x y"})
        table["last"] = table.index == bs * n_batches
        dls = TreeDataLoaders.from_df(table, valid_col="last", bs=bs, device=device, **columns.get(path, {}))
        options = {"loss_func": TreeLoss(weight=[1, 2, 3])} if path == "weights" else {}
        if path in ("bilstm", "frozen"):
            leaves = BiLSTMLeaves(8, 4) if path == "bilstm" else TransformerLeaves(*tiny_transformer())
            options = {"leaves": leaves, "freeze_vectors": path == "frozen"}
        learn = learner_on(device, "ordered" if path == "ordered" else "child_sum", dls, dropout=0.1, **options)
        learn.fit(1)
        return count_waits(lambda: learn.fit(1))

    small, large = (waits(depth, bs, 2) - waits(depth, bs, 1) for depth, bs in ((1, 2), (4, 5)))
    assert 0 < small == large <= most


@NAMED_CELLS
def test_a_reproducible_seed_gives_the_same_bits(device, cell, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    trees = random_trees(200 if device.type == "cuda" else 4, arities=(2, 5) if cell == "child_sum" else (2,))
    dls, models = TreeDataLoaders.from_trees(trees, trees[:1], bs=100, device=device), []
    for _ in range(2):
        set_seed(0, reproducible=True)
        learn = learner_on(device, cell, dls, dropout=0.1, emb_dropout=0.1)
        learn.fit(2)
        models.append(learn.model.state_dict())
    close(*models, atol=0)
