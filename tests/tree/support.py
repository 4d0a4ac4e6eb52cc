"""Random trees, and the oracle: each cell's equations, applied node by node in float64."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.batch import TreeBatch, WordVocab
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.network.cells import ChildSumCell, OrderedCell, RNTNCell, RvNNCell, TreeLSTMCell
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


def rich_trees(n, seed=0, carries="relations features"):
    """Trees of any shape, in which most nodes have a word, a relation and features, and some lack each."""
    rng = random.Random(seed)

    def grow(depth):
        children = [grow(depth + 1) for _ in range(rng.randint(0, 4 - depth))] if depth < 3 else []
        word = rng.choice(WORDS) if not children or rng.random() < 0.6 else None
        relation = rng.choice(["in", "out", f"rare{rng.randrange(20)}", None]) if "relations" in carries else None
        has_features = "features" in carries and (not depth or rng.random() < 0.7)
        features = [rng.gauss(5, 2), rng.lognormvariate(0, 3)] if has_features else None
        return Tree(rng.choice("01234"), children, word, relation, features)

    return [grow(0) for _ in range(n)]


def tiny_transformer():
    """A BERT of width 8 and 16 positions, and a tokenizer that cuts each of `WORDS` into its characters."""
    transformers = pytest.importorskip("transformers")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "w", *(f"##{digit}" for digit in range(10))]
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=16, initializer_range=0.5, **sizes)
    tokenizer = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})
    return transformers.BertModel(config, add_pooling_layer=False), tokenizer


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
    if isinstance(cell, OrderedCell):
        size, kept = cell.hidden_sz, 0
        for_place = cell.child_gates.weight.split(size, 1)
        gates = sum((for_place[k] @ h for k, (h, _) in enumerate(children)), vector.new_zeros(4 * size))
        for (h, c), own in zip(children, cell.child_forget.weight.split(size), strict=False):
            kept = kept + (cell.word_forget(vector) + gates[3 * size :] + own @ h).sigmoid() * c
        return _lstm_state(cell.word_gates(vector) + gates[: 3 * size], kept)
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


def _inputs(model, vocab, tree):
    """What each node gives the cell, in post-order."""
    like, worded = next(model.cell.parameters()), tree.nodes.worded()
    words = None if model.embedding is None else model.embedding.weight[[vocab.number(word) for word in tree.words]]
    if model.leaves is not None:
        words = model.leaves([tree.words]) if words is None else model.leaves([tree.words], words)
    vectors = [like.new_zeros(words.shape[1])] * tree.n_nodes
    for node, vector in zip(worded, words, strict=True):
        vectors[node] = vector
    for vector, relation, features in zip(vectors, tree.relations, tree.features, strict=True):
        if relation and relation in (vocab.relations or ()):
            vector = vector + model.relations.weight[vocab.relations.number(relation)]
        yield vector + model.features(like.new_tensor(vocab.scaling(np.array([features]))[0])) if features else vector


def recursive_logits(model, vocab, trees):
    """The logits of every node of `trees`, in post-order."""
    logits = []

    def visit(tree, vectors):
        children = [visit(child, vectors) for child in tree.children]
        state = _state(model.cell, next(vectors), children)
        logits.append(model.head(state[0]))
        return state

    for tree in trees:
        visit(tree, _inputs(model, vocab, tree))
    return torch.stack(logits)


def model_of(cell, emb_sz=None, vocab=VOCAB, **options):
    sizes = {"n_relations": len(vocab.relations or ()), "n_features": vocab.scaling.n_out if vocab.scaling else 0}
    model = TreeModel(len(vocab), 5, cell, emb_sz, emb_std=0.7, **sizes, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.02)
        if model.relations is not None:
            model.relations.weight[0] = 0
    return model


def assert_matches_recursion(model, trees, tolerance=2e-5, vocab=VOCAB):
    oracle = copy.deepcopy(model).cpu().double()
    expected = recursive_logits(oracle, vocab, trees)
    logits = model(TreeBatch.from_trees(trees, vocab, every_node=True)).cpu()
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=tolerance)
    roots = np.cumsum([tree.n_nodes for tree in trees]) - 1
    torch.testing.assert_close(model(TreeBatch.from_trees(trees, vocab)).cpu(), logits[roots])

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
