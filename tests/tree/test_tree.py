import copy
import pickle
import random
import xml.etree.ElementTree as ElementTree

import pytest

from fastsparana.tree.tree import Tree
from tests.tree.support import random_tree, random_trees

ODD_WORDS = [
    *("(", ")", "a b", "a\tb", "a\nb", "a\r", "8\u00a01/2", "-LRB-", "-RCB-x", "\\/", "\\", "\\x20", "\\*", "a/b", "*"),
    *("0=a", "1=b", "_", "ROOT", "3", "語", "é", "$x$", "<&>", "[", "{", "\u2028", "\x1c", "\ufeff", "#", "-LRB)"),
    *("(LRB-", ")RRB-", "\\(", "\\ "),
]
ODD_LABELS = [
    None,
    "3",
    "NP",
    "ROOT",
    "top",
    "Top",
    "_",
    "a b",
    "(",
    "-LRB-",
    "\\x20",
    "x|sentiment=3",
    "pos",
    "neg",
    "語",
]


def chain(depth, binary):
    if binary:
        return "(1 (0 a) " * depth + "(0 b)" + ")" * depth
    return "(1 " * depth + "(0 a)" + ")" * depth


def test_the_example_of_the_manual():
    tree = Tree.parse("(3 (2 It) (4 works))")
    assert (tree.words, tree.label, tree.height, tree.n_nodes) == (["It", "works"], "3", 1, 3)
    assert tree == Tree(3, [Tree(2, word="It"), Tree(4, word="works")])
    assert tree != Tree.parse("(3 (4 works) (2 It))")
    assert len({tree, eval(repr(tree))}) == 1


@pytest.mark.parametrize("head_words", [False, True])
def test_any_tree_prints_and_parses_back(head_words):
    options = {"arities": (1, 1, 2, 3), "words": ODD_WORDS, "labels": ODD_LABELS, "head_words": head_words}
    for tree in random_trees(1500, max_words=4, **options):
        assert Tree.parse(str(tree)) == tree, str(tree)
        assert str(Tree.parse(str(tree))) == str(tree)
        assert pickle.loads(pickle.dumps(tree)) == tree


def test_unary_chains_with_any_labels_parse_back():
    rng = random.Random(0)
    for _ in range(1000):
        tree = Tree(rng.choice(ODD_LABELS), word=rng.choice(ODD_WORDS))
        for _ in range(rng.randint(1, 4)):
            tree = Tree(rng.choice(ODD_LABELS), [tree])
        assert Tree.parse(str(tree)) == tree, str(tree)


def random_dependencies(rng, n_words):
    order = rng.sample(range(1, n_words + 1), n_words)
    heads = {word: rng.choice(order[:i]) if i else 0 for i, word in enumerate(order)}
    words = [f"w{i}" for i in range(n_words)]
    return Tree.from_parents([heads[i + 1] for i in range(n_words)], words, [rng.choice("abc") for _ in words]), words


def test_crossing_dependencies_keep_the_sentence_order():
    rng = random.Random(0)
    for _ in range(200):
        tree, words = random_dependencies(rng, rng.randint(1, 9))
        assert tree.words == tree.binarize().words == tree.binarize("left").words == words
        assert tree.n_nodes == len(words)
        assert Tree.parse(str(tree)) == tree
        assert tree.binarize().is_binary
        assert Tree.parse(str(tree.binarize())) == tree.binarize()


@pytest.mark.parametrize("direction", ["left", "right"])
def test_binarize_keeps_words_phrases_and_the_root_label(direction):
    def phrases(tree):
        return {tuple(tree.words)}.union(*map(phrases, tree.children))

    for tree in random_trees(100, arities=(1, 2, 3, 5)):
        binary = tree.binarize(direction)
        assert binary.is_binary
        assert (binary.words, binary.label, binary.n_nodes) == (tree.words, tree.label, 2 * len(tree.words) - 1)
        assert phrases(tree) <= phrases(binary)
        assert binary.binarize() == binary


def test_collapse_keeps_a_label_where_the_chosen_end_has_none():
    tree = Tree.parse("(_ (A (B (_ w))))")
    assert (tree.collapse_unary().label, tree.collapse_unary("bottom").label) == ("A", "B")


@pytest.mark.parametrize("binary", [False, True])
def test_nothing_recurses(binary):
    text = chain(100_000, binary)
    tree = Tree.parse(text)
    assert tree.height == 100_000
    assert str(tree) == text
    assert pickle.loads(pickle.dumps(tree)) == tree == copy.deepcopy(tree)
    assert tree.binarize().words == tree.words
    assert len(repr(tree)) < 200
    assert tree._repr_svg_() is None
    with pytest.raises(ValueError, match="too large to draw"):
        tree.show()


@pytest.mark.parametrize("text", ["(" * 5_000_000, "( " + "a " * 1_000_010 + ")"], ids=["deep", "wide"])
def test_a_tree_past_the_limit_is_refused(text):
    with pytest.raises(ValueError, match="1,000,000 nodes"):
        Tree.parse(text)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Tree("(3 good)"), "Tree.parse"),
        (lambda: Tree(1, word=""), "at least one character"),
        (lambda: Tree.parse("(1 a) (2 b)"), "holds 2 trees"),
        (lambda: Tree.parse("(1 a)").with_labels([1, 2]), "2 labels for 1 nodes"),
        (lambda: Tree.parse("(1 a)").binarize("up"), "'right' or 'left'"),
        (lambda: Tree.from_parents([2, 1], ["a", "b"]), "cycle"),
        (lambda: Tree.from_parents([0, 2], ["a", "b"]), "cycle"),
        (lambda: Tree.from_parents([0, 0], ["a", "b"]), "2 roots"),
        (lambda: Tree.from_parents([-1, 0], ["a", "b"]), "parent -1"),
        (lambda: Tree.from_parents([3, 3, 0], ["a"]), "neither a word nor children"),
        (lambda: Tree.from_parents([0] * 1_000_001, ["a"]), "1,000,000"),
    ],
)
def test_bad_trees_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_from_nltk_agrees_with_parse():
    nltk = pytest.importorskip("nltk")
    texts = [str(tree) for tree in random_trees(30, arities=(1, 2, 3), words=["a", "(", "b"])]
    for text in [*texts, "(ROOT (S (NP the dog) (VP ran)))", "( (S (NN a) (NN b)))"]:
        assert Tree.from_nltk(nltk.Tree.fromstring(text)) == Tree.parse(text)
    chunked = nltk.Tree("S", [nltk.Tree("NP", [("dogs", "NNS")]), ("bark", "VBP")])
    assert str(Tree.from_nltk(chunked)) == "(S (NP (NNS dogs)) (VBP bark))"


def test_from_spacy_reads_each_sentence():
    spacy = pytest.importorskip("spacy")
    words, heads, deps = ["It", "works", "Try", "it"], [1, 1, 2, 2], ["nsubj", "ROOT", "ROOT", "dobj"]
    doc = spacy.tokens.Doc(spacy.vocab.Vocab(), words=words, heads=heads, deps=deps)
    trees = [Tree.from_spacy(sentence) for sentence in doc.sents]
    assert trees == [Tree.from_parents([2, 0], words[:2], deps[:2]), Tree.from_parents([0, 1], words[2:], deps[2:])]
    assert [Tree.parse(str(tree)) for tree in trees] == trees
    with pytest.raises(ValueError, match=r"doc\.sents"):
        Tree.from_spacy(doc)


def test_words_stay_text_in_drawings():
    words = ["$a_{$", "<script>", "&amp;", "\\frac", "a\x00b"]
    tree = Tree("$^$", [Tree("<", word=word) for word in words])
    shown = [*words[:-1], "a\ufffdb"]
    texts = [each.text for each in ElementTree.fromstring(tree._repr_svg_()).iter() if each.tag.endswith("text")]
    assert texts == [*shown, *"<<<<<", "$^$"]
    ax = tree.show(title="$_$")
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts][:5] == shown


def test_nodes_are_coloured_by_label():
    ax = random_tree(random.Random(0), 20).show()
    pairs = {(text.get_text(), text.get_bbox_patch().get_facecolor()) for text in ax.texts if text.get_bbox_patch()}
    assert len(pairs) == len({colour for _, colour in pairs}) == 5
