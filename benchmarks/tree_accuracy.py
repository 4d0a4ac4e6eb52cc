"""Accuracy on the Stanford Sentiment Treebank with `tree_learner`'s defaults, the epoch chosen on the dev set.

python benchmarks/tree_accuracy.py [rnn rntn lstm child_sum pretrained] [--glove FILE]

Without --glove, "pretrained" takes DistilBERT's input embeddings, with huggingface_hub, safetensors and tokenizers 1.
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.torch_core import set_seed
from harness import data_file, print_table

from fastsparana.tree.files.sst import read_sst
from fastsparana.tree.files.vectors import WordVectors, read_word_vectors
from fastsparana.tree.learner import tree_learner
from fastsparana.tree.loading.data import TreeBlock, TreeDataLoaders
from fastsparana.tree.metrics import node_accuracy, root_accuracy

EPOCHS = {"rnn": 12, "rntn": 12, "lstm": 10, "child_sum": 10, "pretrained": 10}


def distilbert_vectors(words):
    """The mean of the input embeddings of each word's pieces, centred and scaled to about GloVe's size."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    name = "distilbert/distilbert-base-uncased"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as weights:
        table = weights.get_tensor("distilbert.embeddings.word_embeddings.weight")
    pieces = tokenizer.encode_batch(words, add_special_tokens=False)
    matrix = torch.stack([table[each.ids].mean(0) for each in pieces])
    matrix -= matrix.mean(0)
    return WordVectors(words, matrix * 0.4 / matrix.std())


def pretrained_vectors(archive, glove):
    """Vectors for the words of all three splits. They depend on a word's spelling alone, and on no label."""
    words = {word.lower() for split in read_sst(archive) for tree in split for word in tree.words}
    return read_word_vectors(glove, keep=words) if glove else distilbert_vectors(sorted(words))


def side_accuracy(probabilities, targets):
    """Binary accuracy of a five-class model: whether the positive or the negative classes have more probability."""
    positive = probabilities[:, 3:].sum(1) > probabilities[:, :2].sum(1)
    return (positive == (targets > 2))[targets != 2].float().mean().item()


def accuracies_on_test_set(dls, name, vectors, seed):
    set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        cell = "lstm" if name == "pretrained" else name
        learn = tree_learner(dls, cell, vectors=vectors, metrics=[root_accuracy, node_accuracy], path=folder)
        with learn.no_bar(), learn.no_logging(), contextlib.redirect_stdout(None):
            start = time.process_time()
            learn.fit(EPOCHS[name], cbs=SaveModelCallback("root_accuracy"))
            seconds = time.process_time() - start
            _, root, nodes = learn.validate(dl=dls.test)
            from_five = [side_accuracy(*learn.get_preds(dl=dls.test))] if dls.c == 5 else []
    print(f"{name}, {dls.c} classes, seed {seed}: root {root:.4f}, all nodes {nodes:.4f}, {seconds:.0f} s", flush=True)
    return [100 * each for each in (root, nodes, *from_five)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["rnn", "rntn", "lstm", "pretrained"])
    parser.add_argument("--glove", help="a GloVe text file")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a spread needs at least 2 seeds")
    archive, rows = data_file("trainDevTestTrees_PTB.zip"), []
    for name in args.models:
        vectors = pretrained_vectors(archive, args.glove) if name == "pretrained" else None
        row = [name]
        for binary in (False, True):
            block = TreeBlock(extra_words=vectors.words if vectors else ())
            dls = TreeDataLoaders.from_sst(archive, binary, block=block)
            runs = [accuracies_on_test_set(dls, name, vectors, seed) for seed in range(args.seeds)]
            row += [f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}" for each in zip(*runs, strict=True)]
        rows.append(row)
    five_classes = ["root, 5 classes", "all nodes, 5 classes", "binary root from 5 classes"]
    print_table(["model", *five_classes, "root, binary", "all nodes, binary"], rows)


if __name__ == "__main__":
    main()
