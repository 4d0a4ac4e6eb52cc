import gzip
import random
import re
import zipfile
from pathlib import Path

import pytest

from fastsparana.tree.files.formats import read_conllu, read_parent_trees, read_trees, write_trees
from fastsparana.tree.tree import Tree
from tests.tree.support import random_trees


def saved(content, name="trees.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def conllu(*heads):
    return "".join(f"{i}\tw{i}\t_\tX\t_\t_\t{head}\tdep\t_\t_\n" for i, head in enumerate(heads, 1))


RESPELLINGS = {
    "tight": lambda text: text.replace(" (", "("),
    "padded": lambda text: text.replace("(", "( ").replace(")", " )"),
    "many lines": lambda text: text.replace(" (", "\n\t("),
    "one line": lambda text: text.replace("\n", " "),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "empty outer": lambda text: re.sub(r"(?m)^(.+)$", r"( \1 )", text),
    "ROOT": lambda text: re.sub(r"(?m)^(.+)$", r"(ROOT \1)", text),
    "TOP in empty": lambda text: re.sub(r"(?m)^(.+)$", r"((TOP\n\1))", text),
    "CoreNLP": lambda text: re.sub(r"\((\S+)", r"(@NP|sentiment=\1|prob=0.6", text),
}


@pytest.mark.parametrize("labels", ["01234", ["positive", "negative"]], ids=["digits", "strings"])
@pytest.mark.parametrize("respell", RESPELLINGS.values(), ids=RESPELLINGS)
def test_each_spelling_gives_the_same_trees(respell, labels):
    trees = random_trees(40, arities=(1, 2, 4), labels=labels, words=["3", "é", "語", "a\u00a0b", "(", "x"])
    write_trees(trees, "clean.txt")
    assert read_trees("clean.txt") == trees
    assert read_trees(saved(respell(Path("clean.txt").read_bytes().decode()))) == trees


@pytest.mark.parametrize("respell", RESPELLINGS.values(), ids=RESPELLINGS)
@pytest.mark.parametrize("text", ["(3 (2 It) (4 works))", "(pos (neutral It) (pos works))"])
def test_each_spelling_of_a_single_tree(respell, text):
    assert Tree.parse(respell(text)) == Tree.parse(text)


def unlabelled(tree, pad):
    return tree.word or f"({pad}{' '.join(unlabelled(child, pad) for child in tree.children)}{pad})"


@pytest.mark.parametrize("pad", [" ", ""])
def test_unlabelled_files_are_recognised(pad):
    trees = [tree.with_root_label(None) for tree in random_trees(30, words=["A", "3", "dog", "ROOT", "_", "."])]
    assert read_trees(saved("\n".join(unlabelled(tree, pad) for tree in trees))) == trees


@pytest.mark.parametrize("arities", [(2,), (2, 3)])
def test_no_word_of_an_snli_parse_becomes_a_label(arities):
    outcomes = set()
    for tree in random_trees(
        500, max_words=6, arities=arities, words=["A", "man", "2", "dogs", "run", "the", "Two", "."]
    ):
        text = unlabelled(tree, " ")
        assert Tree.parse(text, labelled=False) == tree.with_root_label(None)
        if 3 in arities and tree.binarize() != tree:
            continue
        try:
            assert Tree.parse(text) == tree.with_root_label(None)
            outcomes.add("read")
        except ValueError as error:
            assert "labelled=False" in str(error)
            outcomes.add("asked")
    assert outcomes == {"read", "asked"}


@pytest.mark.parametrize(
    "text",
    [
        "( Two women )",
        "(the (cat (sat down)))",
        "( saw ( the man ) ( in town ) )",
        "(saw (the man) (in town) today)",
        "(the big dog)",
        "((DT a) (NN b))",
        "(3 (2 It) (works))",
    ],
)
def test_ambiguous_text_names_the_option(text):
    with pytest.raises(ValueError, match=r"ambiguous.*labelled=True.*labelled=False"):
        Tree.parse(text)


def test_particular_forms():
    assert Tree.parse("( ( Two women ) run )").words == ["Two", "women", "run"]
    assert Tree.parse("( ( Two women ) ( run fast ) )").labels == (None,) * 7
    assert Tree.parse("(positive good)") == Tree("positive", word="good")
    assert Tree.parse("(ROOT (A a) (B b))").label == "ROOT"
    assert Tree.parse("((DT a) (NN b))", labelled=True).labels == ("DT", "NN", None)
    assert Tree.parse("(S (NP the dog) (VP ran))").words == ["the", "dog", "ran"]
    assert Tree.parse("(S (-LRB- -LRB-) (X a\\*))").labels[0] == "-LRB-"


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("(1 a)\n\n(1 (2 a) (3 b)\n(1 a)\n", 3, "lacks 1"),
        ("(1 a)\n(1 a))\n", 2, "closes nothing"),
        ("(1 (2 a) (2 b))\nx (1 a)\n", 2, "outside"),
        ("(1 (2 a) (2 b))\n(1 (2 a) ())\n", 2, "holds no word"),
        ("(1 (2 a) (2 b))\n()\n", 2, "holds no word"),
        (b"(1 a)\n(1 caf\xe9)\n", 2, "not UTF-8"),
        ("(1 a)".encode("utf-16"), 1, "not UTF-8"),
        ("(1 a)\n(1\u00a0(2\u00a0a))", 2, "no-break space"),
        ("", 1, "empty"),
        ("\ufeff \n\n", 1, "empty"),
        ("3|3|0\n", 1, "read_parent_trees"),
        (conllu(0) + "\n# text\n" + conllu(0, 3, 2), 4, "cycle"),
        (conllu(0, 0, 4), 1, "parent 4"),
        (conllu(0, "x" * 100_000), 2, r"'x{39}\.\.\."),
        (conllu(0) + "\n" + conllu(0).replace("1", "1.0", 1), 3, "word 1 should come next, not '1.0'"),
        (conllu(0, 7), 1, "parent 7"),
        (conllu(0, "_"), 2, "head"),
        (conllu(0) + conllu(0), 2, "word 2 should come next"),
        (conllu(0) + "2 a _ _ _ _ 1 dep _ _\n", 2, "10 fields"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_malformed_file_is_refused_with_its_name_and_line(content, line, cause):
    with pytest.raises(ValueError, match=rf"bad\.txt, line {line}: .*{cause}"):
        read_trees(saved(content, "bad.txt"))


def test_damaged_text_is_read_whole_or_refused():
    rng = random.Random(0)
    clean = "\n".join(map(str, random_trees(4, max_words=4, arities=(1, 2, 3))))
    for _ in range(1500):
        text = list(clean)
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(["(", ")", " ", "", "\n", "()", ")("])
        text = "".join(text)
        try:
            trees = read_trees(saved(text))
        except ValueError as error:
            assert re.match(r"trees\.txt, line \d+: ", str(error))
        else:
            kept = [each for tree in trees for each in (*tree.node_words, *tree.labels) if each]
            assert sorted(kept) == sorted(re.findall(r"[^\s()]+", text))


def test_conllu_passes_over_comments_ranges_and_empty_nodes():
    rows = conllu(2, 0, 2).splitlines()
    noisy = ["\ufeff# text = a", "1-2\tw1w2" + "\t_" * 8, *rows[:2], "2.1\tgap" + "\t_" * 8, rows[2], "", "", *rows]
    expected = Tree.from_parents([2, 0, 2], ["w1", "w2", "w3"], ["dep"] * 3)
    assert read_trees(saved("\r\n".join(noisy))) == read_conllu("trees.txt") == [expected] * 2
    assert read_conllu("trees.txt", label="upos")[0].labels == ("X",) * 3
    assert read_conllu(saved(conllu(0).replace("w1", "New York")), label=None) == [Tree(word="New York")]


def test_conllu_may_start_with_an_empty_node_and_have_several_roots():
    [tree] = read_trees(saved("0.1\tgap" + "\t_" * 8 + "\n" + conllu(0, 3, 0)))
    assert (tree.word, tree.label, tree.words) == (None, None, ["w1", "w2", "w3"])
    assert [child.words for child in tree.children] == [["w1"], ["w2", "w3"]]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_each_reader_takes_an_encoding(encoding):
    texts = {"b": "(1 é)", "c": conllu(0).replace("w1", "é"), "p": "0", "s": "é"}
    b, c, p, s = (saved(text.encode(encoding), name) for name, text in texts.items())
    for reader, paths in ((read_trees, [b]), (read_conllu, [c]), (read_parent_trees, [p, s])):
        assert reader(*paths, encoding=encoding)[0].words == ["é"]
        with pytest.raises(ValueError, match="encoding="):
            reader(*paths)


@pytest.mark.parametrize(
    ("text", "labelled", "words"),
    [
        ("(S (NNS mice mouse) (VP (VBD ran run)))", None, ["mice", "ran"]),
        ("(S (NNS dogs dog) (VP (VBD ran run)) (. .))", None, ["dogs", "ran", "."]),
        ("(sentence (sn (da El el) (nc perro perro)) (fp .))", True, ["El", "perro", "."]),
        ("(NP (NNS dogs dog))", None, ["dogs"]),
        ("(NNS dogs dog)", True, ["dogs"]),
    ],
)
def test_lemmas_are_not_taken_for_words(text, labelled, words):
    with pytest.raises(ValueError, match=r"line 1: .*lemmas=True"):
        Tree.parse(text, labelled)
    assert read_trees(saved(text), lemmas=True)[0].words == words
    assert len(Tree.parse(text, labelled, lemmas=False).words) > len(words)


def test_two_words_under_a_label_are_words():
    assert len(Tree.parse("(S (NP the theory) (VP held))").words) == 3
    assert len(Tree.parse("(S (NP the dog) (VP chased cats))", labelled=True).words) == 4
    with pytest.raises(ValueError, match="more than a label, a word and its lemma"):
        Tree.parse("(NP the old dog)", lemmas=True)


def test_a_failed_write_keeps_the_old_file():
    def interrupted():
        yield from random_trees(1000)
        raise KeyboardInterrupt

    old = random_trees(3)
    write_trees(old, "trees.txt")
    for trees, error in ((interrupted(), KeyboardInterrupt), ([old, old], TypeError), ("(1 a)", TypeError)):
        with pytest.raises(error):
            write_trees(trees, "trees.txt")
        assert read_trees("trees.txt") == old and len(list(Path().iterdir())) == 1


def as_parent_list(tree):
    """The numbering of the treebank's STree.txt: leaves from left to right, and then the parents."""
    order = sorted(range(tree.n_nodes), key=lambda node: tree.node_words[node] is None)
    number = {node: i for i, node in enumerate(order, 1)} | {-1: 0}
    return [number[tree.parents[node]] for node in order], tree.words, [tree.labels[node] for node in order]


@pytest.mark.parametrize("separator", ["|", " "])
def test_parent_lists_give_the_bracketed_trees(separator):
    trees = random_trees(50, arities=(1, 2, 3), words=["(", "a\u00a0b", "3", "a/b"])
    columns = zip(*map(as_parent_list, trees), strict=True)
    texts = ["\ufeff" + "".join(separator.join(map(str, row)) + "\r\n" for row in column) for column in columns]
    paths = [saved(text, name) for text, name in zip(texts, ["STree.txt", "SOStr.txt", "labels.txt"], strict=True)]
    assert read_parent_trees(*paths) == trees
    assert read_parent_trees(*paths[:2]) == [tree.with_root_label(None) for tree in trees]


@pytest.mark.parametrize("parents", ["3|3|0|", "3\t3\t0", "3,3,0,,", "3;3;0"])
@pytest.mark.parametrize("end", ["", "|"])
def test_parent_lists_as_a_spreadsheet_saves_them(parents, end):
    paths = saved(parents, "p.txt"), saved(f"It|works{end}", "s.txt"), saved(f"2|4|3{end}", "y.txt")
    assert read_parent_trees(*paths) == [Tree.parse("(3 (2 It) (4 works))")]


@pytest.mark.parametrize("text", ["(3 (2 It) (4 works))", conllu(2, 0)], ids=["brackets", "conllu"])
def test_a_compressed_file_gives_the_same_trees(text):
    assert read_trees(saved(gzip.compress(text.encode()), "trees.gz")) == read_trees(saved(text))


@pytest.mark.parametrize(
    ("parents", "words", "message"),
    [
        ("0\n3|3|0", "a\nb|c\nd", "line 3 has no match"),
        ("0\n3|4|4|3", "a\nb|c", "p.txt, line 2: .*cycle"),
        ("0\n3|0|0", "a\nb|c", "p.txt, line 2: .*2 roots"),
        ("4|4|5|5|0", "a|b|c|d", "line 1: the 4 words"),
        ("4|4|5|5|0", "a|b", "line 1: node 3 has neither"),
        ("3|x|0", "a|b", "line 1: 'x'"),
        ("", "a", "p.txt, line 1: it is empty"),
    ],
)
def test_malformed_parent_lists(parents, words, message):
    with pytest.raises(ValueError, match=message):
        read_parent_trees(saved(parents, "p.txt"), saved(words, "s.txt"))


def test_the_gum_sample_in_both_forms(data_dir):
    brackets, dependencies = (read_trees(data_dir / f"trees/GUM_news_iodine.{kind}") for kind in ("ptb", "conllu"))
    assert len(brackets) == len(dependencies) == 41
    assert sum(tree.n_nodes for tree in dependencies) == 1071
    assert [len(tree.words) for tree in brackets] == [len(tree.words) for tree in dependencies]
    assert brackets[0].words == dependencies[0].words
    assert all(Tree.parse(str(tree)) == tree for tree in brackets + dependencies)


def test_the_treebank_prints_as_it_was_written(data_dir):
    with zipfile.ZipFile(data_dir / "trainDevTestTrees_PTB.zip") as archive:
        content = archive.read("trees/train.txt")
    write_trees(read_trees(saved(content)), "copy.txt")
    assert Path("copy.txt").read_bytes() == content
