"""Peak memory and time of a training step: SBP against ordinary training and torch.utils.checkpoint.

python benchmarks/sbp.py [videomae] [resnet] [resnet-frozen] [swin] [vit] [--device cuda]

On a GPU the batches are larger, VideoMAE has its base size, and the steps run under bfloat16 autocast, but for
videomae-float32. VideoMAE needs transformers.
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

    def forward(self, x, **options):
        return checkpoint(self.inner, x, use_reentrant=False, **options) if self.enabled else self.inner(x, **options)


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


def resnet(on_gpu, frozen_norm=False):
    net = resnet18()
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    blocks = nn.Sequential(stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4)
    wrap_children(blocks)
    model = FrameClassifier(nn.Sequential(blocks, net.avgpool, nn.Flatten()))
    for module in model.modules():
        if frozen_norm and isinstance(module, nn.BatchNorm2d):
            module.eval()
    return model, (32, 3, 112, 112)


def swin(on_gpu):
    model = swin3d_t(num_classes=10)
    for stage in model.features[::2]:
        wrap_children(stage)
    return model, (3, 32, 112, 112)


def vit(on_gpu):
    model = VisionTransformer(224, 8, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536, num_classes=10)
    # The head starts at zero, which would make every gradient below it zero.
    nn.init.normal_(model.heads.head.weight, std=0.02)
    wrap_children(model.encoder.layers)
    return model, (3, 224, 224)


def videomae(on_gpu):
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    small = {"image_size": 112, "hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    model = VideoMAEForVideoClassification(VideoMAEConfig(num_labels=10, **({} if on_gpu else small))).train()
    wrap_children(model.videomae.encoder.layer)
    return model, (16, 3, model.config.image_size, model.config.image_size)


# The title, the model, the keep ratio, and the batch on a CPU (0 leaves the case out) and on a GPU.
CASES = {
    "videomae": ("VideoMAE, 12 blocks", videomae, 0.25, (2, 32)),
    "videomae-float32": ("VideoMAE, 12 blocks", videomae, 0.25, (0, 8)),
    "resnet": ("ResNet-18 per frame, BatchNorm training", resnet, 0.25, (1, 64)),
    "resnet-frozen": ("ResNet-18 per frame, BatchNorm frozen", partial(resnet, frozen_norm=True), 0.125, (1, 64)),
    "swin": ("swin3d_t", swin, 0.25, (1, 32)),
    "vit": ("ViT, 12 blocks of width 384, 784 tokens", vit, 0.25, (1, 128)),
}


def training_step(model, x, autocast, ratio, checkpointed):
    for module in model.modules():
        if isinstance(module, Checkpointed):
            module.enabled = checkpointed
    with stochastic_backprop(model, ratio) if ratio else nullcontext():
        with torch.autocast(x.device.type, torch.bfloat16, autocast):
            output = model(x)
            loss = nn.functional.cross_entropy(getattr(output, "logits", output), x.new_zeros(len(x), dtype=torch.long))
        loss.backward()


def measure(case, device, batch, rounds):
    title, build, ratio, batches = CASES[case]
    on_gpu = torch.device(device).type != "cpu"
    batch, autocast = batch or batches[on_gpu] or 2, on_gpu and not case.endswith("float32")
    torch.manual_seed(0)
    model, shape = build(on_gpu)
    step = partial(training_step, model.to(device), torch.randn(batch, *shape, device=device), autocast)
    steps = {
        "ordinary": partial(step, None, False),
        "checkpointing": partial(step, None, True),
        f"SBP {ratio}": partial(step, ratio, False),
        f"SBP {ratio} with checkpointing": partial(step, ratio, True),
    }
    # The gradients exist after the warm-up, so the peaks are those above the weights and their gradients.
    seconds = interleaved_medians(steps, rounds, warmup=1 + on_gpu, device=device)
    peaks = {name: peak_memory(function, device) for name, function in steps.items()}
    print(f"{title}, batches of {(batch, *shape)}, {'bfloat16 autocast' if autocast else 'float32'}\n")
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
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    if torch.device(arguments.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(hardware(arguments.device), end="\n\n")
    on_gpu = torch.device(arguments.device).type != "cpu"
    for case in arguments.cases or [name for name, (*_, batches) in CASES.items() if batches[on_gpu]]:
        measure(case, arguments.device, arguments.batch, arguments.rounds)
