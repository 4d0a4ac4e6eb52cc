"""Trees from dictionaries and objects, and what their nodes carry."""

import ast
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastsparana.tree.files.formats import read_conllu, read_parent_trees, write_trees
from fastsparana.tree.loading.batch import TreeBatch, WordVocab
from fastsparana.tree.loading.data import TreeDataLoaders
from fastsparana.tree.loading.scaling import FeatureScaling, scaled_features
from fastsparana.tree.tree import Tree
from tests.tree.support import rich_trees


def plan(**changes):
    scans = [{"type": "Scan", "side": "Outer", "rows": 5}, {"type": "Hash", "side": "Inner", "rows": 7, **changes}]
    return {"type": "Join", "rows": 35, "slow": True, "Plans": scans}


def read(root, **fields):
    return Tree.from_nested(root, **{"children": "Plans", "token": "type", "features": "rows", **fields})


def test_keys_and_functions_give_the_same_tree():
    tree = read(plan(), relation="side", label="slow")
    leaves = [Tree(word="Scan", relation="Outer", features=[5]), Tree(word="Hash", relation="Inner", features=[7])]
    assert tree == Tree(True, leaves, "Join", features=[35]) == pickle.loads(pickle.dumps(tree))
    assert tree.children == leaves and tree != read(plan(rows=8), relation="side", label="slow")
    assert (tree.relations, tree.features) == (("Outer", "Inner", None), ((5,), (7,), (35,)))
    getters = (lambda node, key=key: node.get(key) for key in ("Plans", "type", "side", "slow", "rows"))
    assert hash(Tree.from_nested(plan(), *getters)) == hash(tree)
    for features in (
        ["rows", lambda node: 1],
        lambda n: np.array([n["rows"], 1]),
        lambda n: torch.tensor([n["rows"], 1]),
    ):
        assert read(plan(), features=features).features == ((5, 1), (7, 1), (35, 1))


def test_pythons_syntax_trees_may_share_a_node():
    tree = Tree.from_nested(ast.parse("a + b", mode="eval").body, ast.iter_child_nodes, lambda n: type(n).__name__)
    assert tree.node_words == ("Load", "Name", "Add", "Load", "Name", "BinOp")
    assert tree.parents == (1, 5, 5, 4, 5, -1)


def test_objects_bare_leaves_and_nodes_without_tokens():
    root = SimpleNamespace(children=[SimpleNamespace(title=0), None, "word", SimpleNamespace()])
    assert Tree.from_nested(root, token="title").node_words == ("0", "word", "_", None)
    assert Tree.from_nested(("+", [("x", []), ("y", [])]), 1, 0).node_words == ("x", "y", "+")
    assert Tree.from_nested(0, {0: [1, 2], 1: [], 2: []}.get).parents == (2, 2, -1)
    read(plan(), token=None).show()


def test_depth_needs_no_recursion():
    root = None
    for _ in range(5000):
        root = {"type": "Sort", "rows": 1, "Plans": [root]}
    assert read(root).height == 4999


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": float("nan")}, "feature 0 is NaN"),
        ({"rows": [float("inf")]}, "feature 0 is infinite"),
        ({"rows": [1, 2]}, "length 2, and those of other nodes 1"),
        ({"rows": []}, "length 0"),
        ({"rows": "many"}, "str and no number"),
        ({"rows": [None]}, "NoneType and no number"),
        ({"Plans": {"type": "Scan"}}, "a dict as its children"),
    ],
)
def test_a_fault_names_the_tree_and_the_node(changes, message):
    with pytest.raises(ValueError, match=f"tree of '.*Join'.*node 'Hash' at root/1.*{message}"):
        read(plan(**changes))


def test_cycles_and_wrong_keys_are_named():
    looped = plan()
    looped["Plans"][1]["Plans"] = [looped]
    with pytest.raises(ValueError, match=r"tree of 'Join', the node 'Join' at root/1/0.*cycle"):
        read(looped)
    with pytest.raises(ValueError, match=r"No node has a token under 'Type'.*'type'"):
        read(plan(), token="Type")
    with pytest.raises(ValueError, match="no 'plans', and 'Plans' holds nodes"):
        read(plan(), children="plans")
    with pytest.raises(ValueError, match="at root: feature 1 is missing"):
        read(plan(), features=["rows", "cost"])
    with pytest.raises(TypeError, match="Parse JSON first"):
        read('{"type": "Scan"}')


@pytest.mark.parametrize("features", [None, ["rows", "rows"]])
def test_trees_must_agree_in_their_features(features):
    good, odd = read(plan(), label="slow"), read(plan(), label="slow", features=features)
    with pytest.raises(ValueError, match=r"tree of 'Scan Hash Join', tree 1 of its split, the node .* length [02]"):
        TreeDataLoaders.from_trees([good, odd], [good])
    with pytest.raises(ValueError, match="length"):
        TreeBatch.from_trees([good], WordVocab.from_trees([odd]))


def test_scaling_ignores_units_and_compresses_long_tails():
    rng = random.Random(0)
    rows = np.array([[rng.gauss(0, 1), rng.lognormvariate(0, 3), 4] for _ in range(200)])
    found = []
    for numbers in (rows, rows * 1e3 + 1.7e9):
        trees = [Tree(word="a", features=row) for row in numbers]
        found.append(scaled_features(trees, FeatureScaling.of(trees)))
    np.testing.assert_allclose(*found, atol=1e-4)
    np.testing.assert_allclose(found[0][:, :2], (rows - rows.mean(0))[:, :2] / rows.std(0)[:2], atol=1e-5)
    assert not found[0][:, 2].any() and np.corrcoef(found[0][:, 3], np.log(rows[:, 1]))[0, 1] > 0.98


def test_reshaping_loses_nothing_that_a_node_carries():
    def carried(tree):
        columns = zip(tree.node_words, tree.relations, tree.features, strict=True)
        return sorted((word or "_", str(name), row or ()) for word, name, row in columns if word or name or row)

    for tree in rich_trees(30):
        assert tree.binarize().is_binary
        assert carried(tree.binarize()) == carried(tree.collapse_unary()) == carried(tree)
    with pytest.raises(ValueError, match="brackets cannot hold"):
        write_trees([read(plan())], "plans.txt")


def test_the_readers_give_relations(tmp_path):
    files = {
        "p": "2 0 2",
        "w": "It works well",
        "r": "nsubj root _",
        "c": "1\tIt\t_\t_\t_\t_\t0\ta\n2\tso\t_\t_\t_\t_\t0\tb",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    [tree] = read_parent_trees(tmp_path / "p", tmp_path / "w", relations=tmp_path / "r")
    assert tree == Tree.from_parents([2, 0, 2], ["It", "works", "well"], relations=["nsubj", "root", None])
    assert (tree.relations, tree.labels) == (("nsubj", None, "root"), (None,) * 3)
    assert read_conllu(tmp_path / "c", None, relation="deprel")[0].relations == ("a", "b", None)
