from pathlib import Path

import pytest
import torch

from fastsparana.tree.files.vectors import WordVectors, read_word_vectors
from fastsparana.tree.loading.batch import WordVocab
from fastsparana.tree.loading.data import TreeBlock
from tests.tree.support import small_dls, small_learner

WORDS = [". . .", "the", "3", "at name@domain.com", "route 66", "a\u00a0b", "語", "\u00a0", "\x85"]
MATRIX = torch.arange(27.0).view(9, 3) / 4 - 1
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, MATRIX.tolist(), strict=True))


def saved(content):
    Path("vectors.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "vectors.txt"


@pytest.mark.parametrize(
    "text",
    [
        GLOVE,
        "9 3\n" + GLOVE.replace("\n", " \n"),
        "\ufeff\n" + GLOVE.replace("\n", "\r\n\r\n"),
        GLOVE.replace(" ", "\t"),
    ],
    ids=["glove", "word2vec", "windows", "tabs"],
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
    ],
)
def test_a_malformed_file_is_refused_with_its_name_and_line(content, message):
    with pytest.raises(ValueError, match=rf"vectors\.txt, {message}"):
        read_word_vectors(saved(content))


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
