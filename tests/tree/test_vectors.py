import bz2
import gzip
from pathlib import Path

import pandas as pd
import pytest
import torch

from fastsparana.tree.files.vectors import WordVectors, read_word_vectors
from fastsparana.tree.loading.batch import WordVocab
from fastsparana.tree.loading.data import TreeBlock
from tests.tree.support import small_dls, small_learner

WORDS = [". . .", "the", "3", "at name@domain.com", "route 66", "a\u00a0b", "語", "\u00a0", "\x85"]
MATRIX = torch.arange(27.0).view(9, 3) / 4 - 1
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, MATRIX.tolist(), strict=True))


def saved(content, name="vectors.txt"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    "text",
    [
        GLOVE,
        "9 3\n" + GLOVE.replace("\n", " \n"),
        "\ufeff\n" + GLOVE.replace("\n", "\r\n\r\n"),
        GLOVE.replace(" ", "\t"),
        "  " + GLOVE.replace("\n", "\n  "),
        *(pd.DataFrame(MATRIX.numpy(), WORDS).to_csv(sep="\t", index_label=name) for name in ("word", None, False)),
        pd.DataFrame(MATRIX.numpy(), WORDS, ["x", "y", "z"]).to_csv(sep="\t", index_label="name"),
        "word 0E+00 1E+00 2E+00\n" + GLOVE,
    ],
    ids=[
        "glove",
        "word2vec",
        "windows",
        "tabs",
        "indented",
        "pandas",
        "blank corner",
        "no corner",
        "named",
        "exponents",
    ],
)
def test_each_form_gives_the_same_vectors(text):
    vectors = read_word_vectors(saved(text))
    assert vectors.words == WORDS
    assert torch.equal(vectors.matrix, MATRIX)
    assert read_word_vectors("vectors.txt", keep=WordVocab(["THE", "other"])).words == ["the"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a 1.0 2.0\nb 1.0 2.0\nc 1.0\n", "line 3: there are 1 numbers"),
        ("a 1.0 2.0\nb 1.0 2.0\nc 1.0 2.0 3.0\n", "line 3: there are more than the 2"),
        ("a 1.0 2.0\nb 1.0 2.0\nc 1.0 x\n", "line 3: .*'x'"),
        ("a 1.0 2.0\nb 1.0 2.0\nc 1.0 nan\n", "line 3: .*NaN"),
        ("3 2\na 1.0 2.0\nb 1.0 2.0\n", "line 3: .*announces 3"),
        (b"1 2\na \x00\x00\x80\xbf\x00\x00\x80\x3f", "line 2: .*binary format"),
        ("a,1.0,2.0\n", "line 1: a word and then its numbers"),
        ("\n", "line 1: it is empty"),
        ("dog 0 1 2\na 0.5 0.5 0.5\n", "line 1: this may name the columns"),
        ("my words\t0\t1\t2\na\t0.5\t0.5\t0.5\n", "line 1: this may name the columns"),
        ("\t0\t1\t2\n\t0.5\t1.5\t1.0\n\t-0.5\t2.5\t1.0\n", "line 1: the lines hold only numbers"),
        ("0.5\t1.5\n-0.5\t2.5\n", "line 1: the lines hold only numbers"),
        ("a \u22120.5 1.5\nb \u22121.5 0.5\n", "line 1: .*convert"),
        ("a 0,418 1e-3\nb 0,5 -2\n", "line 1: .*'0,418'"),
        ("a nan nan\nb 0.5 0.5\n", "line 1: .*NaN"),
        (f"1 {10**25}\na 0.1 0.2\n", "line 1: the header"),
        (f"{'9' * 5000} 2\na 0.1 0.2\n", "line 1: the header"),
        ("a 0.1 0.2\nb 0.3 " + "x" * 100_000, "line 2: .{1,100}$"),
        ("a " + "1" * 300_000 + "x", "line 1: a word and then"),
        (b"2 1\na 0.5\ncaf\xe9 0.5\n", "line 3: .*encoding="),
        ("a 0.5\n".encode("utf-16"), "line 1: .*encoding="),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_malformed_file_is_refused_with_its_name_and_line(content, message):
    with pytest.raises(ValueError, match=rf"vectors\.txt, {message}"):
        read_word_vectors(saved(content))


@pytest.mark.parametrize(("name", "compress"), [("a.vec.gz", gzip.compress), ("a.txt.bz2", bz2.compress)])
def test_a_compressed_file_is_read_whole_or_refused(name, compress):
    packed = compress(GLOVE.encode())
    assert torch.equal(read_word_vectors(Path(saved(packed, name))).matrix, MATRIX)
    for damaged in (packed[:-9], packed[:30] + b"xx" + packed[32:], GLOVE):
        with pytest.raises(ValueError, match=rf"{name}, line"):
            read_word_vectors(saved(damaged, name))


@pytest.mark.parametrize(
    ("line", "word"),
    [
        (b"  1.5 2.5", " "),
        (b"\t\t1.5\t2.5", " "),
        (b"version 2.0 1.5 2.5", None),
    ],
)
@pytest.mark.parametrize("header", [b"", b"3 2\n"])
def test_an_odd_word_costs_no_other(line, word, header):
    saved(header + line + b"\nthe 0.5 1.0\ndog 2.0 3.0\n")
    kept = read_word_vectors("vectors.txt", keep={"the", "dog"})
    assert (kept.words, kept.matrix.tolist()) == (["the", "dog"], [[0.5, 1], [2, 3]])
    if word:
        assert read_word_vectors("vectors.txt").words == [word, "the", "dog"]
    else:
        with pytest.raises(ValueError, match=f"line {1 + bool(header)}"):
            read_word_vectors("vectors.txt", keep={"version"})


@pytest.mark.parametrize("keep", [None, {"the"}])
@pytest.mark.parametrize(
    ("cut", "word"), [("語語".encode()[:-1], "語\ufffd"), (b"a" * 98 + b"\xc3", "a" * 98 + "\ufffd")], ids=["3", "2"]
)
def test_a_word_that_word2vec_cut_inside_a_character_is_read(cut, word, keep):
    vectors = read_word_vectors(saved(b"3 1\ndog 0.25\n" + cut + b" 1.5\nthe 0.5\n"), keep)
    assert (vectors.words[-2:], vectors.matrix[-1].item()) == (["the"] if keep else [word, "the"], 0.5)


@pytest.mark.parametrize("line", [b"caf\xe9 1.5 2.5", b"\xff\xfe 1.5 2.5", b"caf\xc3\xa9 1.5", b"caf\xc3\xa9 nan x"])
def test_a_bad_word_stops_only_a_read_that_asks_for_it(line):
    saved(b"3 2\nthe 0.5 1.0\n" + line + b"\ndog 2.0 3.0\n")
    assert read_word_vectors("vectors.txt", keep={"the", "dog"}).matrix.tolist() == [[0.5, 1], [2, 3]]
    for keep in (None, {"the", "café", "ÿþ"}):
        with pytest.raises(ValueError, match="line 3"):
            read_word_vectors("vectors.txt", keep)


def test_a_read_of_some_words_notices_a_wrong_encoding_and_a_cut_file():
    with pytest.raises(ValueError, match="encoding="):
        read_word_vectors(saved(("the 0.5\n" + "слово 0.5\n" * 20).encode("cp1251")), keep={"the", "слово"})
    with pytest.raises(ValueError, match="line 3: the file ends"):
        read_word_vectors(saved("the 0.5 1.0\na 0.5 1.0\nb 0.5"), keep={"the"})


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_another_encoding(encoding):
    assert read_word_vectors(saved("été 0.5\n".encode(encoding)), encoding=encoding).words == ["été"]


@pytest.mark.parametrize(("written", "known"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_accents_match_whether_composed_or_not(written, known):
    vocab = WordVocab([known])
    numbers, rows = read_word_vectors(saved(f"{written} 0.5\n"), keep=vocab).rows_for(vocab)
    assert (numbers.tolist(), rows.tolist()) == ([vocab.number(written)], [[0.5]])


def test_gloves_header_does_not_count_its_unknown_word():
    assert read_word_vectors(saved("1 2\nthe 0.5 1.0\n<unk> 0.0 0.5\n")).words == ["the", "<unk>"]


def test_a_first_vector_of_small_integers_is_a_vector():
    assert read_word_vectors(saved("word 1 2 3\ndog 4 5 6\n")).words == ["word", "dog"]


def test_spellings_are_matched_exactly_first():
    vectors = WordVectors({"Apple": 2, "apple": 1, "-lrb-": 3, "Paris": 0}, torch.arange(4.0)[:, None])
    numbers, rows = vectors.rows_for(WordVocab(["apple", "paris", "(", "none"]))
    assert (numbers.tolist(), rows.flatten().tolist()) == ([1, 2, 3], [1, 0, 3])
    assert vectors.rows_for(WordVocab(["Apple", "paris"], lower=False))[1].tolist() == [[2]]


@pytest.mark.parametrize("cell", ["rnn", "lstm"])
@pytest.mark.parametrize("frozen", [False, True])
def test_vectors_start_the_embedding_frozen_or_tuned(cell, frozen):
    vectors = WordVectors(["w3", "new"], torch.randn(2, 5).numpy())
    dls = small_dls(block=TreeBlock(extra_words=vectors.words))
    learn = small_learner(cell, dls, emb_sz=None, vectors=vectors, freeze_vectors=frozen)
    table, rows = learn.model.embedding.weight, [dls.word_vocab.number(word) for word in vectors.words]
    assert torch.equal(table[rows], vectors.matrix)
    learn.fit(1)
    assert (table[rows] == vectors.matrix).all(1).tolist() == [frozen, True]


def test_vectors_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="2 words for a matrix"):
        WordVectors(["a", "b"], torch.zeros(3, 2))
    with pytest.raises(ValueError, match="emb_sz is 8"):
        small_learner(vectors=WordVectors(["w1"], torch.ones(1, 2)))
    with pytest.raises(ValueError, match="None of the words"):
        small_learner(vectors=WordVectors(["other"], torch.ones(1, 8)))
