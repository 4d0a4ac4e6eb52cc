"""Pruning pretrained models from Hugging Face.

    perplexity [METHOD...]   distilgpt2 at --sparsity of its blocks' weights, in one shot, on WikiText-2
    recovery                 DistilBERT for SST-2 at 90% of its blocks' weights: SparseGPT, then distillation
    flops                    the multiply-adds that ResNet-18 keeps at 90%, with and without a budget

Settings are chosen with --split valid. Times are CPU seconds, so run on one thread.
"""

import argparse
import time
import warnings
import zipfile
from copy import deepcopy
from itertools import chain, islice, product, repeat

import torch
import torch.nn.functional as F
from fastai.callback.schedule import ParamScheduler
from fastai.data.core import DataLoaders
from fastai.learner import Learner, Recorder
from harness import data_file, hardware, print_table
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from fastsparana.pruning.analysis.statistics import layer_table, model_sparsity
from fastsparana.pruning.distillation.callback import DistillCallback
from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import to_dense, to_sparse
from fastsparana.tree.files.sst import read_sst

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WINDOW = 256


def windows(name):
    with zipfile.ZipFile(data_file("wikitext2.zip")) as archive:
        text = archive.read(next(each for each in archive.namelist() if each.endswith(name))).decode()
    tokens = AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)


def spread(rows, count, offset=0):
    return rows[offset :: len(rows) // count][:count]


@torch.no_grad()
def perplexity_of(model, rows):
    return torch.stack([model(row[None], labels=row[None]).loss for row in rows]).mean().exp().item()


def perplexity(arguments):
    """Calibration and scoring windows are spread evenly over the validation text and the test text."""
    dense, valid = AutoModelForCausalLM.from_pretrained(GPT2).eval(), windows("valid.tokens.txt")
    scored = spread(windows("test.raw.txt") if arguments.split == "test" else valid, arguments.windows, offset=1)
    base, rows = perplexity_of(dense, scored), []
    for method in arguments.words or ["magnitude", "wanda", "sparsegpt", "sparsegpt 2:4"]:
        options = {"pattern": (2, 4)} if "2:4" in method else {}
        model, start = deepcopy(dense), time.process_time()
        batches = spread(valid, 32).split(4)
        prune(model, arguments.sparsity, method.split()[0], dl=batches, layers="transformer.h", **options)
        seconds, found = time.process_time() - start, perplexity_of(model, scored)
        sparsity = model_sparsity(model, "transformer.h")
        rows.append([method, f"{sparsity:.1%}", f"{found:.1f}", f"{found / base:.2f}×", f"{seconds:.0f}"])
        print(rows[-1], flush=True)
    print_table(
        ["method", "sparsity", "perplexity", "over dense", "CPU seconds"], [["dense", "", f"{base:.1f}", "", ""], *rows]
    )


class Sentences:
    """Batches of sentences of about one length, in a new order each epoch if `shuffle`."""

    def __init__(self, trees, bs, shuffle=False):
        self.tokenizer, self.bs, self.shuffle = AutoTokenizer.from_pretrained(BERT), bs, shuffle
        self.tokens = self.tokenizer([" ".join(tree.words) for tree in trees]).input_ids
        self.labels = torch.tensor([int(tree.label == "positive") for tree in trees])

    def __len__(self):
        return -(-len(self.tokens) // self.bs)

    def __iter__(self):
        lengths = torch.tensor([len(each) for each in self.tokens])
        parts = (lengths + self.shuffle * torch.rand(len(lengths))).argsort().split(self.bs)
        for number in torch.randperm(len(parts)) if self.shuffle else range(len(parts)):
            rows = parts[number]
            padded = self.tokenizer.pad({"input_ids": [self.tokens[row] for row in rows]}, return_tensors="pt")
            yield dict(padded), self.labels[rows]


class Repeated:
    """The first `count` batches of as many passes over `batches` as that takes."""

    def __init__(self, batches, count):
        self.batches, self.count = batches, count

    def __len__(self):
        return self.count

    def __iter__(self):
        return islice(chain.from_iterable(repeat(self.batches)), self.count)


class TakingDictionaries(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch)


@torch.no_grad()
def percent_correct(model, sentences):
    return 100 * torch.cat([model.eval()(**x).logits.argmax(1) == y for x, y in sentences]).double().mean().item()


def one_shot(dense, train):
    torch.manual_seed(0)
    batches = [x for x, _ in Sentences(train[::14], 32)]
    return prune(deepcopy(dense), 0.9, "sparsegpt", dl=batches, layers="distilbert.transformer")


def student_learner(model, teacher, train, steps):
    """The student trains in sparse storage, with frozen embeddings and no dropout."""
    torch.manual_seed(0)
    model.distilbert.embeddings.requires_grad_(False)
    for each in model.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0.0
    matched = [*(f"model.distilbert.transformer.layer.{i}" for i in range(5)), "model.pre_classifier"]
    distill = DistillCallback(TakingDictionaries(teacher), layers=matched, cache=True)
    dls = DataLoaders(Repeated(Sentences(train, 16, shuffle=True), steps), [], device="cpu")
    student = TakingDictionaries(to_sparse(model, min_sparsity=0.7, report=False))
    learn = Learner(dls, student, lambda output, y: F.cross_entropy(output.logits, y), wd=0, cbs=distill)
    return learn.remove_cbs([each for each in learn.cbs if each.order >= Recorder.order])


def recovery(arguments):
    """The seconds count everything from the dense model on: calibration, the teacher and training."""
    train, valid, test = read_sst(data_file("trainDevTestTrees_PTB.zip"), binary=True)
    scored, rows = Sentences(test if arguments.split == "test" else valid, 32), []
    dense = AutoModelForSequenceClassification.from_pretrained(BERT).eval()

    def report(name, model, seconds):
        sparsity = model_sparsity(model, "distilbert.transformer")
        rows.append([name, f"{sparsity:.1%}", f"{percent_correct(model, scored):.2f}", f"{seconds:.0f}"])
        print(rows[-1], flush=True)

    start = time.process_time()
    model = one_shot(dense, train)
    pruned, seconds, start = deepcopy(model), time.process_time() - start, time.process_time()
    teacher = deepcopy(dense).to(torch.bfloat16 if arguments.bfloat16 else torch.float32)
    schedule = ParamScheduler({"lr": lambda done: arguments.lr * min(done * arguments.steps / 30, 1, (1 - done) / 0.5)})
    student_learner(model, teacher, train, arguments.steps).fit(1, cbs=schedule)
    report("recovered", model, seconds + time.process_time() - start)
    if arguments.save:
        torch.save(to_dense(model).state_dict(), arguments.save)
    report("SparseGPT alone", to_sparse(pruned, min_sparsity=0.7, report=False), seconds)
    report("dense", dense, 0)
    print_table(["model", "sparsity of the blocks", "accuracy, %", "CPU seconds"], rows[::-1])


def flops(_):
    import timm

    torch.manual_seed(0)
    images, rows = torch.randn(1, 3, 224, 224), []
    for pretrained, budget in product((True, False), (None, 0.2, 0.1)):
        model = prune(timm.create_model("resnet18.a1_in1k", pretrained=pretrained), 0.9, flops=budget, dl=[images])
        total = layer_table(model, images).loc["total"]
        weights = "pretrained" if pretrained else "random"
        rows.append([weights, budget, f"{total.sparsity:.1%}", f"{total.useful_flops / total.flops:.1%}"])
    print_table(["weights", "flops=", "sparsity", "multiply-adds kept"], rows)


if __name__ == "__main__":
    commands = {each.__name__: each for each in (perplexity, recovery, flops)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, to score")
    parser.add_argument("--steps", type=int, default=433, help="of recovery; 433 make an epoch")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument(
        "--bfloat16", action="store_true", help="run the teacher in it, on a CPU that has instructions for it"
    )
    parser.add_argument("--save", help="a file for the recovered model's state dict")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_flush_denormal(True)
    print(hardware(), flush=True)
    commands[arguments.command](arguments)
