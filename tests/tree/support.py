"""Random trees, and the oracle: each cell's equations, applied node by node in float64."""

import copy
import random

import numpy as np
import torch
from torch import nn

from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.batch import TreeBatch, WordVocab
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.network.cells import ChildSumCell, RNTNCell, RvNNCell, TreeLSTMCell
from fastsparana.tree.network.model import TreeModel
from fastsparana.tree.tree import Tree

WORDS = [f"w{i}" for i in range(30)]
VOCAB = WordVocab([*WORDS[:25], *map(str, range(400))])
CELLS = [RvNNCell, RNTNCell, TreeLSTMCell, ChildSumCell]


def random_tree(rng, n_words, arities=(2,), words=WORDS, labels="01234", head_words=False):
    forest = [Tree(rng.choice(labels), word=rng.choice(words)) for _ in range(n_words)]
    while len(forest) > 1:
        size = min(rng.choice(arities), len(forest))
        at = rng.randrange(len(forest) - size + 1)
        word = rng.choice(words) if head_words and rng.random() < 0.7 else None
        forest[at : at + size] = [Tree(rng.choice(labels), forest[at : at + size], word)]
    return forest[0]


def random_trees(n, seed=0, max_words=9, **options):
    rng = random.Random(seed)
    return [random_tree(rng, rng.randint(1, max_words), **options) for _ in range(n)]


def small_dls(n=40, bs=8, **options):
    return TreeDataLoaders.from_trees(random_trees(n), random_trees(13, seed=1), bs=bs, val_bs=5, **options)


def small_learner(cell="lstm", dls=None, **options):
    """The same start, and no dropout, on every call."""
    torch.manual_seed(0)
    options = {"dropout": 0, "emb_dropout": 0, "emb_sz": 8, "hidden_sz": 6, **options}
    learn = tree_learner(dls or small_dls(), cell, **options)
    return quiet(learn)


def quiet(learn):
    learn.logger = ignore
    return learn.remove_cb(learn.progress)


def ignore(*_):
    pass


def assert_same_weights(model, other, **tolerances):
    torch.testing.assert_close(dict(model.named_parameters()), dict(other.named_parameters()), **tolerances)


def _lstm_state(gates, kept):
    size = len(gates) // 3
    memory = gates[:size].sigmoid() * gates[2 * size :].tanh() + kept
    return gates[size : 2 * size].sigmoid() * memory.tanh(), memory


def _state(cell, vector, children):
    if isinstance(cell, ChildSumCell):
        summed = sum((hidden for hidden, _ in children), vector.new_zeros(cell.hidden_sz))
        kept = sum((cell.word_forget(vector) + cell.child_forget(h)).sigmoid() * c for h, c in children)
        return _lstm_state(cell.word_gates(vector) + cell.child_gates(summed), kept)
    if isinstance(cell, TreeLSTMCell):
        if not children:
            return _lstm_state(cell.word_gates(vector), 0)
        size, gates = cell.hidden_sz, cell.child_gates(torch.cat([children[0][0], children[1][0]]))
        left, right = gates[3 * size : 4 * size].sigmoid(), gates[4 * size :].sigmoid()
        return _lstm_state(gates[: 3 * size], left * children[0][1] + right * children[1][1])
    if isinstance(cell, RvNNCell):
        if not children:
            return (cell.project(vector),)
        pair = torch.cat([children[0][0], children[1][0]])
        total = cell.compose(pair)
        if isinstance(cell, RNTNCell):
            total = total + torch.einsum("i,kij,j->k", pair, cell.tensor.weight.view(-1, len(pair), len(pair)), pair)
        return (total.tanh(),)
    return (cell(children[0][0][None], children[1][0][None])[0] if children else vector,)


def recursive_logits(model, vocab, trees):
    """The logits of every node of `trees`, in post-order."""
    table, logits = model.embedding.weight, []

    def visit(tree):
        children = [visit(child) for child in tree.children]
        vector = torch.zeros_like(table[0]) if tree.word is None else table[vocab.number(tree.word)]
        state = _state(model.cell, vector, children)
        logits.append(model.head(state[0]))
        return state

    for tree in trees:
        visit(tree)
    return torch.stack(logits)


def model_of(cell, emb_sz=None):
    model = TreeModel(len(VOCAB), 5, cell, emb_sz, emb_std=0.7)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.02)
    return model


def assert_matches_recursion(model, trees, tolerance=2e-5):
    oracle = copy.deepcopy(model).cpu().double()
    expected = recursive_logits(oracle, VOCAB, trees)
    logits = model(TreeBatch.from_trees(trees, VOCAB, every_node=True)).cpu()
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=tolerance)
    roots = np.cumsum([tree.n_nodes for tree in trees]) - 1
    torch.testing.assert_close(model(TreeBatch.from_trees(trees, VOCAB)).cpu(), logits[roots])

    weights = torch.randn_like(expected)
    (logits * weights).sum().backward()
    (expected * weights).sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), oracle.parameters(), strict=True):
        got, wanted = (torch.zeros_like(p) if p.grad is None else p.grad for p in (ours, theirs))
        scale = max(1, wanted.abs().max().item())
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=tolerance * scale, msg=name)


class GatedCell(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gate, self.candidate = nn.Linear(size, size), nn.Linear(2 * size, size)

    def forward(self, left, right):
        return self.gate(left).sigmoid() * right + self.candidate(torch.cat([left, right], 1)).tanh()
