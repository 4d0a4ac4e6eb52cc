"""Accuracy of SBP against ordinary training, dropped frames and a frozen encoder, and the CKA of their layers.

python benchmarks/sbp_accuracy.py digits|weizmann [--seeds 5] [--plot FILE]
"""

import argparse
import statistics
import time
from collections import defaultdict

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback import schedule  # noqa: F401  (adds fit_one_cycle)
from fastai.callback.core import Callback, CancelValidException
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from harness import data_file, hardware, print_table

from fastsparana.demo.clips import ClipModel, moving_digits
from fastsparana.sbp.callback import SBPCallback


class DropFrames(Callback):
    """One frame of every `stride`: a random one in training, and the middle one in validation."""

    def __init__(self, stride):
        self.stride = stride

    def before_batch(self):
        starts = torch.arange(0, self.x.shape[1], self.stride)
        offsets = torch.randint(self.stride, starts.shape) if self.training else self.stride // 2
        self.learn.xb = (self.x[:, starts + offsets],)


class FreezeEncoder(Callback):
    def before_fit(self):
        self.model.encoder.requires_grad_(False)


class SkipValidation(Callback):
    order = 70

    def before_validate(self):
        raise CancelValidException


METHODS = {
    "ordinary": list,
    "SBP 0.25": lambda: SBPCallback(0.25),
    "SBP 0.125": lambda: SBPCallback(0.125),
    "dropped frames 0.25": lambda: DropFrames(4),
    "frozen encoder": FreezeEncoder,
}


def digits(split):
    return moving_digits(1800), moving_digits(1200, split), {}


class ActionClips:
    """Every second frame of 32, from each fourth starting frame of the videos of some people."""

    def __init__(self, videos, labels, mirrored):
        self.items = [
            (video[start : start + 32 : 2], label)
            for video, label in zip(videos, labels, strict=True)
            for start in range(0, len(video) - 31, 4)
        ]
        self.mirrored = mirrored

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        clip, label = self.items[i]
        return clip.flip(-1) if self.mirrored and np.random.rand() < 0.5 else clip, label


def weizmann(split):
    """Six people against the other three. For tuning, four of the six against the other two."""
    data = np.load(data_file("weizmann4.npz"))
    grey = F.avg_pool2d(torch.from_numpy(data["frames"]).float().mean(-1)[:, None], 2)
    # Without its mean frame, a video shows the motion and little of the person or the wall.
    videos = [video - video.mean(0) for video in grey.split(np.diff(data["offsets"]).tolist())]
    videos = [video / video.std() for video in videos]
    labels = torch.from_numpy(data["labels"])
    people = data["subjects"]
    seen, held_out = (people < 6, people >= 6) if split == "test" else (people < 4, people // 2 == 2)
    train, test = (
        ActionClips([videos[i] for i in members], labels[members], mirrored)
        for members, mirrored in ((np.flatnonzero(seen), True), (np.flatnonzero(held_out), False))
    )
    return train, test, {"n_classes": 4}


DATA = {"digits": (digits, 5), "weizmann": (weizmann, 10)}


@torch.no_grad()
def layer_grams(model, test):
    """The centred, normalised Gram matrix of each encoder layer's output on 400 test frames."""
    clips = (test[i * len(test) // 400][0] for i in range(400))
    x, grams = torch.stack([clip[i % len(clip)] for i, clip in enumerate(clips)]), []
    for layer in model.eval().encoder.module[:-2]:
        x = layer(x)
        features = (x - x.mean(0)).flatten(1)
        grams.append(F.normalize((features @ features.T).flatten(), dim=0))
    return torch.stack(grams)


def train(method, seed, train_set, test_set, options, epochs):
    set_seed(seed)
    dls = DataLoaders.from_dsets(train_set, test_set, bs=16, num_workers=0)
    learn = Learner(dls, ClipModel(**options), CrossEntropyLossFlat(), metrics=accuracy, cbs=METHODS[method]())
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, 1e-2, cbs=SkipValidation())
        return learn.validate()[1], layer_grams(learn.model, test_set)


def plot_similarity(similarity, title, path):
    _, axis = plt.subplots(figsize=(5.5, 3.4), layout="constrained")
    for method, runs in similarity.items():
        values = torch.stack(runs)
        axis.errorbar(range(1, values.shape[1] + 1), values.mean(0), values.std(0), marker="o", capsize=3, label=method)
    axis.set(xlabel="encoder layer", ylabel="linear CKA with ordinary training", title=title, xticks=range(1, 6))
    axis.legend()
    plt.savefig(path, dpi=110)
    plt.close()


def report(name, split, scores, similarity, plot):
    rows = [
        (
            method,
            f"{statistics.mean(values):.1f} ± {statistics.stdev(values) if len(values) > 1 else 0:.1f}",
            f"{min(values):.1f} to {max(values):.1f}",
            ", ".join(f"{each:.2f}" for each in torch.stack(similarity[method]).mean(0))
            if method in similarity
            else "",
        )
        for method, values in scores.items()
    ]
    print_table(("method", f"{split} accuracy, %", "range", "CKA by layer"), rows)
    if plot:
        plot_similarity(similarity, {"digits": "Moving digits", "weizmann": "Weizmann"}[name], plot)


def main(name, seeds, split, methods, plot):
    data, epochs = DATA[name][0](split), DATA[name][1]
    scores, similarity = defaultdict(list), defaultdict(list)
    for seed in range(seeds):
        reference = []
        for method in methods:
            start = time.process_time()
            score, grams = train(method, seed, *data, epochs)
            scores[method].append(100 * score)
            if method == "ordinary":
                reference = grams
            elif len(reference):
                similarity[method].append((grams * reference).sum(-1))
            print(
                f"seed {seed}, {method}: {scores[method][-1]:.1f}% in {time.process_time() - start:.0f} s", flush=True
            )
        report(name, split, scores, similarity, plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", choices=DATA)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--split", choices=("valid", "test"), default="test", help="settings are chosen on valid")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--plot", help="where to save the plot of CKA")
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    main(arguments.data, arguments.seeds, arguments.split, arguments.methods, arguments.plot)
