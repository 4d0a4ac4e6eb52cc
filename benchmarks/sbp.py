"""Peak memory and time of a training step: SBP against ordinary training and torch.utils.checkpoint.

python benchmarks/sbp.py [resnet] [resnet-frozen] [swin] [vit] [--device cuda]
"""

import argparse
from contextlib import nullcontext
from functools import partial

import torch
from fastai.layers import TimeDistributed
from harness import hardware, interleaved_medians, print_table
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import VisionTransformer, resnet18
from torchvision.models.video import swin3d_t

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.context import stochastic_backprop


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.enabled = inner, False

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.enabled else self.inner(x)


def wrap_children(container):
    for name, child in container.named_children():
        setattr(container, name, Checkpointed(child))


class FrameClassifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.rnn, self.head = (
            TimeDistributed(encoder),
            nn.GRU(512, 128, batch_first=True),
            nn.Linear(128, 10),
        )

    def forward(self, x):
        return self.head(self.rnn(self.encoder(x))[0][:, -1])


def resnet(frozen_norm=False):
    net = resnet18()
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    blocks = nn.Sequential(stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4)
    wrap_children(blocks)
    model = FrameClassifier(nn.Sequential(blocks, net.avgpool, nn.Flatten()))
    for module in model.modules():
        if frozen_norm and isinstance(module, nn.BatchNorm2d):
            module.eval()
    return model, (32, 3, 112, 112)


def swin():
    model = swin3d_t(num_classes=10)
    for stage in model.features[::2]:
        wrap_children(stage)
    return model, (3, 32, 112, 112)


def vit():
    model = VisionTransformer(224, 8, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536, num_classes=10)
    # The head starts at zero, which would make every gradient below it zero.
    nn.init.normal_(model.heads.head.weight, std=0.02)
    wrap_children(model.encoder.layers)
    return model, (3, 224, 224)


CASES = {
    "resnet": ("ResNet-18 per frame, 32 frames of 112², BatchNorm training", resnet, 0.25),
    "resnet-frozen": ("ResNet-18 per frame, 32 frames of 112², BatchNorm frozen", partial(resnet, True), 0.125),
    "swin": ("swin3d_t, 32 frames of 112²", swin, 0.25),
    "vit": ("ViT, 12 blocks of width 384, 784 tokens", vit, 0.25),
}


def training_step(model, x, ratio, checkpointed):
    for module in model.modules():
        if isinstance(module, Checkpointed):
            module.enabled = checkpointed
    # Each step enters the context afresh, so it pays for the checks that training makes only now and then.
    with stochastic_backprop(model, ratio) if ratio else nullcontext():
        nn.functional.cross_entropy(model(x), x.new_zeros(len(x), dtype=torch.long)).backward()


def measure(case, device, batch, rounds):
    title, build, ratio = CASES[case]
    torch.manual_seed(0)
    model, shape = build()
    step = partial(training_step, model.to(device), torch.randn(batch, *shape, device=device))
    steps = {
        "ordinary": partial(step, None, False),
        "checkpointing": partial(step, None, True),
        f"SBP {ratio}": partial(step, ratio, False),
        f"SBP {ratio} with checkpointing": partial(step, ratio, True),
    }
    # The gradients exist after the warm-up, so the peaks are those above the weights and their gradients.
    seconds = interleaved_medians(steps, rounds, device=device)
    peaks = {name: peak_memory(function, device) for name, function in steps.items()}
    print(f"{title}, batch {batch}\n")
    rows = [
        (
            name,
            f"{peaks[name] / 2**20:.1f}",
            f"{peaks[name] / peaks['ordinary']:.3f}×",
            f"{seconds[name]:.3f}",
            f"{seconds[name] / seconds['ordinary']:.2f}×",
        )
        for name in steps
    ]
    print_table(("method", "peak MiB", "peak", "seconds", "time"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    if torch.device(arguments.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(hardware(arguments.device), end="\n\n")
    for case in arguments.cases or CASES:
        measure(case, arguments.device, arguments.batch, arguments.rounds)
