"""Does SBP learn as well? A pretrained ResNet-18 on surveillance clips, and DistilBERT on SST's binary roots.

python benchmarks/sbp_finetuning.py fights|sst [--runs 5] [--split valid] [--methods ...] [--log FILE]

To fit one core, clips have 16 frames of 64 pixels, each seed draws 960 training sentences, and the models run under
bfloat16 autocast, which is quick only on a CPU with AMX or AVX-512 BF16: otherwise give --float32.
In one run all methods get the same batches, which are read beforehand, so the times are those of training alone.
Each finished run is appended to the log, and is not run again. A run of fights is a fold, and a run of sst is a seed.
Settings are chosen with --split valid: for fights, that trains on three folds and scores the fold after the test fold.
It needs PyAV, timm and transformers, and downloads the two models.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
import zipfile
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path

import pandas as pd
import torch
from fastai.vision.all import (
    Callback,
    CancelValidException,
    CategoryBlock,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoader,
    DataLoaders,
    FlipItem,
    IndexSplitter,
    Learner,
    Normalize,
    OptimWrapper,
    TimeDistributed,
    accuracy,
    imagenet_stats,
    params,
    set_seed,
)
from harness import data_file, hardware, print_table
from torch import nn

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.callback import SBPCallback
from fastsparana.sbp.context import stochastic_backprop
from fastsparana.tree.files.sst import read_sst
from fastsparana.video.data import VideoBlock

ADAM = partial(OptimWrapper, opt=partial(torch.optim.AdamW, fused=True, betas=(0.9, 0.99), eps=1e-5))


class InPrecision(nn.Module):
    def __init__(self, inner, is_half):
        super().__init__()
        self.inner, self.is_half = inner, is_half

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, self.is_half, cache_enabled=False):
            return self.inner(x).float()


class SkipValidation(Callback):
    order = 70

    def before_validate(self):
        raise CancelValidException


class PatchConv2d(nn.Conv2d):
    """A 3×3 convolution as one product. On maps of 2×2, oneDNN is several times as slow at the weight's gradient."""

    def forward(self, x):
        x, step = nn.functional.pad(x.movedim(1, -1), (0, 0, 1, 1, 1, 1)), self.stride[0]
        height, width = x.shape[1] - 2, x.shape[2] - 2
        patches = torch.cat([x[:, i : i + height : step, j : j + width : step] for i in range(3) for j in range(3)], -1)
        return nn.functional.linear(patches, self.weight.movedim(1, -1).flatten(1)).movedim(-1, 1)


class ClipClassifier(nn.Module):
    """ResNet-18 on each frame, and a convolution over time on its features and their changes."""

    def __init__(self):
        import timm

        super().__init__()
        encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        for block in encoder.layer4:
            block.conv1.__class__ = block.conv2.__class__ = PatchConv2d
        self.encoder = TimeDistributed(encoder.to(memory_format=torch.channels_last))
        self.temporal = nn.Sequential(nn.BatchNorm1d(1024), nn.Conv1d(1024, 128, 3, padding=1), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.25), nn.Linear(128, 2))

    def forward(self, clips):
        features = self.encoder(clips).mT
        return self.head(self.temporal(torch.cat([features[..., 1:], features.diff().abs()], 1)).mean(-1))


@lru_cache(maxsize=1)
def fight_batches(folder, fold, split):
    """Six epochs of training batches, one after another, and the batches to score."""
    if not (folder / "clips.csv").exists():
        with zipfile.ZipFile(data_file("fights.zip")) as archive:
            archive.extractall(folder)
    clips = pd.read_csv(folder / "clips.csv")
    folds = sorted(clips.fold.unique())
    if split == "valid":
        clips, fold = clips[clips.fold != folds[fold]].reset_index(), (fold + 1) % len(folds)
    dls = DataBlock(
        blocks=(VideoBlock(16, size=64), CategoryBlock),
        get_x=ColReader("file", pref=folder),
        get_y=ColReader("label"),
        splitter=IndexSplitter(clips.index[clips.fold == folds[fold]]),
        item_tfms=FlipItem(),
        batch_tfms=Normalize.from_stats(*imagenet_stats),
    ).dataloaders(clips, bs=16, num_workers=0, device="cpu")
    return [
        [tuple(each.as_subclass(torch.Tensor) for each in batch) for loader in loaders for batch in loader]
        for loaders in ([dls.train] * 6, [dls.valid])
    ]


def fights(batches, is_half, stride=1, frozen=False):
    batches = [[(x[:, stride // 2 :: stride].contiguous(), y) for x, y in each] for each in batches]
    dls, model = DataLoaders(*(DataLoader(each, bs=None) for each in batches), device="cpu"), ClipClassifier()
    model.encoder.requires_grad_(not frozen)
    groups = [params(model.encoder), params(model.temporal) + params(model.head)]
    options = {"opt_func": ADAM, "metrics": accuracy, "splitter": lambda _: groups}
    return Learner(dls, InPrecision(model, is_half), CrossEntropyLossFlat(), **options), slice(3e-3)


class SentenceClassifier(nn.Module):
    def __init__(self):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.bert = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased").train()
        # Adam's step on this table is slow on a CPU.
        self.bert.get_input_embeddings().requires_grad_(False)

    def forward(self, tokens):
        return self.bert(tokens, attention_mask=tokens != 0).logits


@lru_cache(maxsize=1)
def sst_batches(folder, seed, split):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    train, valid, test = read_sst(data_file("trainDevTestTrees_PTB.zip"), binary=True)

    def batches(trees, shuffle):
        """Batches of 32 sentences of about one length, padded to the longest."""
        order = torch.randperm(len(trees))[:960].tolist() if shuffle else range(len(trees))
        items = [(tokenizer(" ".join(trees[i].words))["input_ids"], trees[i].label == "positive") for i in order]
        items.sort(key=lambda item: len(item[0]))
        parts = [zip(*items[at : at + 32], strict=True) for at in range(0, len(items), 32)]
        made = [
            (nn.utils.rnn.pad_sequence(list(map(torch.tensor, x)), batch_first=True), torch.tensor(y).long())
            for x, y in parts
        ]
        return [made[i] for i in torch.randperm(len(made))]

    return batches(train, True), batches(test if split == "test" else valid, False)


def sst(batches, is_half):
    dls = DataLoaders(*(DataLoader(each, bs=None) for each in batches), device="cpu")
    model = InPrecision(SentenceClassifier(), is_half)
    return Learner(dls, model, CrossEntropyLossFlat(), opt_func=ADAM, metrics=accuracy), 1e-4


# For each method, the arguments of its study and those of SBPCallback.
SBP = {"SBP 0.5": ({}, {"keep_ratio": 0.5}), "SBP 0.25": ({}, {"keep_ratio": 0.25})}
STUDIES = {
    "fights": {
        "full": ({}, None),
        **SBP,
        "quarter of the frames": ({"stride": 4}, None),
        "frozen encoder": ({"frozen": True}, None),
    },
    "sst": {"full": ({}, None), "SBP 0.25": SBP["SBP 0.25"]},
}
VARIANTS = {
    "rescale": {"rescale": True},
    "diverse_feature": {"sampler": "diverse_feature"},
    "whole_blocks=1": {"whole_blocks": 1},
}


def step_mebibytes(learn, sbp):
    """The peak of a forward and backward pass on the largest batch, above the weights and their gradients."""
    x, y = max(learn.dls.train, key=lambda batch: batch[0].numel())

    def step():
        learn.loss_func(learn.model.train()(x), y).backward()

    with stochastic_backprop(learn.model, **sbp) if sbp else nullcontext():
        step(), step()
        return peak_memory(step) / 2**20


def train(study, method, run, split, folder, is_half):
    options, sbp = STUDIES[study].get(method) or ({}, {"keep_ratio": 0.25, **VARIANTS[method]})
    gc.collect()  # a Learner holds itself in a cycle
    set_seed(run)
    read, build = {"fights": (fight_batches, fights), "sst": (sst_batches, sst)}[study]
    batches = read(folder, run, split)
    set_seed(run)
    learn, rate = build(batches, is_half, **options)
    start = time.process_time()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1, rate, cbs=[SkipValidation(), *([SBPCallback(**sbp)] if sbp else [])])
        seconds, (loss, score) = time.process_time() - start, learn.validate()
    set_seed(0)
    peak = step_mebibytes(learn, sbp) if run == 0 else None
    return {"accuracy": 100 * score, "loss": loss, "seconds": seconds, "peak": peak}


def spread(values):
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values) if len(values) > 1 else 0:.1f}"


def report(results, split):
    table = pd.DataFrame(results).set_index("run")
    first = table[table.method == table.method.iloc[0]]
    rows = [
        (
            method,
            len(runs),
            spread(runs.accuracy.tolist()),
            spread((runs.accuracy - first.accuracy).dropna().tolist()),
            f"{runs.loss.mean():.3f}",
            f"{runs.seconds.median():.0f}",
            f"{runs.peak.max():.0f}",
        )
        for method, runs in table.groupby("method", sort=False)
    ]
    header = f"{split} accuracy, %", f"against {first.method.iloc[0]}", "loss", "CPU seconds", "peak MiB"
    print_table(("method", "runs", *header), rows)


def main(study, runs, split, methods, log, is_half):
    results = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    results = [each for each in results if (each["study"], each["split"]) == (study, split)]
    with tempfile.TemporaryDirectory() as folder:
        for run in range(runs):
            for method in methods:
                if not any((each["method"], each["run"]) == (method, run) for each in results):
                    names = {"study": study, "split": split, "method": method, "run": run}
                    results.append(names | train(study, method, run, split, Path(folder), is_half))
                    with log.open("a") as file:
                        print(json.dumps(results[-1]), file=file)
                    print(results[-1], flush=True)
    report(results, split)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--runs", type=int, choices=range(6), default=5)
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--methods", nargs="+", choices=[*STUDIES["fights"], *VARIANTS])
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir()) / "sbp_finetuning.jsonl")
    parser.add_argument("--float32", action="store_true")
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    methods = arguments.methods or STUDIES[arguments.study]
    main(arguments.study, arguments.runs, arguments.split, methods, arguments.log, not arguments.float32)
