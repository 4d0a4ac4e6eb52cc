"""Pruning pretrained models from Hugging Face.

    perplexity [METHOD...]   distilgpt2 at --sparsity of its blocks' weights, in one shot, on WikiText-2
    memory                   what SparseGPT allocates for that, beside the model
    recovery                 DistilBERT for SST-2 at 90% of its blocks' weights: SparseGPT, then distillation
    flops                    the multiply-adds that ResNet-18 keeps at 90%, with and without a budget

Settings are chosen with --split valid. OMP_NUM_THREADS sets the number of threads.
"""

import argparse
import time
import warnings
import zipfile
from collections import defaultdict
from copy import deepcopy
from itertools import count, islice, product

import torch
import torch.nn.functional as F
from fastai.callback.schedule import ParamScheduler
from fastai.data.core import DataLoaders
from fastai.learner import Learner, Recorder
from harness import data_file, hardware, print_table
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from fastsparana.core.memory import peak_memory
from fastsparana.pruning.analysis.statistics import layer_table, model_sparsity
from fastsparana.pruning.distillation.callback import DistillCallback
from fastsparana.pruning.prune import prune
from fastsparana.sparse.convert import to_dense, to_sparse
from fastsparana.tree.files.sst import read_sst

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WINDOW = 256
TOKENS = 400  # in a batch of recovery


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
        options = {"pattern": (2, 4)} if "2:4" in method else {"block": arguments.block}
        model, start = deepcopy(dense), time.perf_counter()
        batches = spread(valid, 32).split(4)
        prune(model, arguments.sparsity, method.split()[0], dl=batches, layers="transformer.h", **options)
        seconds, found = time.perf_counter() - start, perplexity_of(model, scored)
        sparsity = model_sparsity(model, "transformer.h")
        rows.append([method, f"{sparsity:.1%}", f"{found:.1f}", f"{found / base:.2f}×", f"{seconds:.0f}"])
        print(rows[-1], flush=True)
    print_table(
        ["method", "sparsity", "perplexity", "over dense", "seconds"], [["dense", "", f"{base:.1f}", "", ""], *rows]
    )


def memory(arguments):
    model, batches = AutoModelForCausalLM.from_pretrained(GPT2), spread(windows("valid.tokens.txt"), 32).split(4)
    peak = peak_memory(lambda: prune(model, arguments.sparsity, "sparsegpt", dl=batches, layers="transformer.h"))
    sizes = sum(each.nbytes for each in model.parameters()), peak
    print_table(["model, MB", "peak beside it, MB"], [[f"{each / 1e6:.0f}" for each in sizes]])


def sentences(trees, bs=32):
    """Batches of sentences of about one length, with their labels."""
    tokenizer, trees = AutoTokenizer.from_pretrained(BERT), sorted(trees, key=lambda tree: len(tree.words))
    for start in range(0, len(trees), bs):
        part = trees[start : start + bs]
        tokens = tokenizer([" ".join(tree.words) for tree in part], padding=True, return_tensors="pt")
        yield dict(tokens), torch.tensor([int(tree.label == "positive") for tree in part])


def subtrees(tree):
    yield tree
    for child in tree.children:
        yield from subtrees(child)


class Phrases:
    """`steps` batches of the trees' phrases, of one length each, in which random words replace a share of the tokens.

    The teacher labels them, so the targets are placeholders.
    """

    def __init__(self, trees, steps, replaced):
        tokenizer, self.steps, self.replaced = AutoTokenizer.from_pretrained(BERT), steps, replaced
        texts = {" ".join(each.words) for tree in trees for each in subtrees(tree) if len(each.words) >= 3}
        self.phrases, vocab = tokenizer(sorted(texts)).input_ids, tokenizer.get_vocab()
        self.words = torch.tensor(sorted(vocab[w] for w in vocab if w.isalpha() and w.isascii() and len(w) > 2))

    def __len__(self):
        return self.steps

    def __iter__(self):
        return islice(self.batches(), self.steps)

    def batches(self):
        waiting = defaultdict(list)
        for index in (each for _ in count() for each in torch.randperm(len(self.phrases)).tolist()):
            length = len(self.phrases[index])
            waiting[length].append(self.phrases[index])
            if len(waiting[length]) * length >= TOKENS:
                ids = torch.tensor(waiting.pop(length))
                inner = ids[:, 1:-1]
                swaps = torch.rand(inner.shape) < self.replaced
                inner[swaps] = self.words[torch.randint(len(self.words), (int(swaps.sum()),))]
                yield {"input_ids": ids}, torch.zeros(len(ids), dtype=torch.long)


class TakingDictionaries(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch)


@torch.no_grad()
def predictions(model, batches):
    return torch.cat([model.eval()(**x).logits.argmax(1) for x, _ in batches])


def student_learner(model, teacher, phrases):
    """The student trains in sparse storage, with frozen embeddings and no dropout."""
    model.distilbert.embeddings.requires_grad_(False)
    for each in model.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0.0
    matched = [*(f"model.distilbert.transformer.layer.{i}" for i in range(5)), "model.pre_classifier"]
    distill = DistillCallback(TakingDictionaries(teacher), weight=1, layers=matched, layer_weight=8)
    dls, student = DataLoaders(phrases, [], device="cpu"), TakingDictionaries(model)
    learn = Learner(dls, student, lambda output, y: F.cross_entropy(output.logits, y), wd=0, cbs=distill)
    return learn.remove_cbs([each for each in learn.cbs if each.order >= Recorder.order])


def recovery(arguments):
    """The seconds count everything from the dense model on: calibration, the teacher and training."""
    train, valid, test = read_sst(data_file("trainDevTestTrees_PTB.zip"), binary=True)
    scored, rows = list(sentences(test if arguments.split == "test" else valid)), []
    dense = AutoModelForSequenceClassification.from_pretrained(BERT).eval()
    torch.manual_seed(0)

    start, calibration = time.process_time(), [x for x, _ in sentences(train[::14])]
    options = {"dl": calibration, "layers": "distilbert.transformer", "block": arguments.block}
    model = to_sparse(prune(deepcopy(dense), 0.9, "sparsegpt", **options), report=False)
    stages = {"dense": (dense, 0), "SparseGPT": (deepcopy(model), time.process_time() - start)}

    teacher = deepcopy(dense).to(torch.bfloat16 if arguments.bfloat16 else torch.float32)
    phrases = Phrases(read_sst(data_file("trainDevTestTrees_PTB.zip"))[0], arguments.steps, arguments.replaced)
    schedule = ParamScheduler({"lr": lambda done: arguments.lr * min(done * arguments.steps / 30, 1, (1 - done) / 0.5)})
    student_learner(model, teacher, phrases).fit(1, cbs=schedule)
    stages["SparseGPT and distillation"] = model, time.process_time() - start

    found = {name: predictions(each, scored) for name, (each, _) in stages.items()}
    for name, (each, seconds) in stages.items():
        matches = (found[name] == wanted for wanted in (torch.cat([y for _, y in scored]), found["dense"]))
        sparsity = model_sparsity(each, "distilbert.transformer")
        rows.append([name, f"{sparsity:.1%}", *(f"{100 * m.double().mean():.2f}" for m in matches), f"{seconds:.0f}"])
    print_table(["model", "sparsity of the blocks", "accuracy, %", "agrees with dense, %", "CPU seconds"], rows)
    if arguments.save:
        torch.save(to_dense(model).state_dict(), arguments.save)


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
    commands = {each.__name__: each for each in (perplexity, memory, recovery, flops)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, to score")
    parser.add_argument("--steps", type=int, default=3400, help="of recovery")
    parser.add_argument("--lr", type=float, default=4e-4)
    parser.add_argument("--replaced", type=float, default=0.1, help="the share of the tokens that random words replace")
    parser.add_argument("--block", type=int, default=1, help="as for `prune`")
    parser.add_argument(
        "--bfloat16", action="store_true", help="run the teacher in it, on a CPU that has instructions for it"
    )
    parser.add_argument("--save", help="a file for the recovered model's state dict")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_flush_denormal(True)
    print(hardware(), flush=True)
    commands[arguments.command](arguments)
