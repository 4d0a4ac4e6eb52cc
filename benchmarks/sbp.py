"""Peak memory and time of a training step: SBP against ordinary training and torch.utils.checkpoint.

python benchmarks/sbp.py [CASE ...] [--device cuda]

On a GPU the batches are larger, VideoMAE has its base size, and the steps run under bfloat16 autocast, but for
videomae-float32. Most cases need transformers or timm.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from importlib import import_module

import torch
from fastai.layers import TimeDistributed
from harness import hardware, interleaved_medians, print_table
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet18, video

from fastsparana.core.memory import peak_memory
from fastsparana.core.overrides import override_forward
from fastsparana.sbp.context import stochastic_backprop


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
    model = FrameClassifier(nn.Sequential(blocks, net.avgpool, nn.Flatten()))
    for module in model.modules():
        if frozen_norm and isinstance(module, nn.BatchNorm2d):
            module.eval()
    return model, blocks, torch.randn(32, 3, 112, 112)


def swin(on_gpu):
    model = video.swin3d_t(num_classes=10)
    return model, [block for stage in model.features[::2] for block in stage], torch.randn(3, 32, 112, 112)


def resnet_3d(name, on_gpu):
    model = getattr(video, name)(num_classes=10)
    blocks = [model.stem, *model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return model, blocks, torch.randn(3, 16, 112, 112)


def timm_vit(on_gpu):
    model = import_module("timm").create_model("vit_small_patch16_224", num_classes=10)
    return model, model.blocks, torch.randn(3, 224, 224)


def convnext(on_gpu):
    model = import_module("timm").create_model("convnext_tiny", num_classes=10)
    return model, [block for stage in model.stages for block in stage.blocks], torch.randn(3, 224, 224)


def from_transformers(name, **config):
    """A model with random weights, and its list of blocks."""
    kind = getattr(import_module("transformers"), name)
    model = kind(kind.config_class(num_labels=10, **config)).train()
    return model, next(each for each in model.modules() if isinstance(each, nn.ModuleList))


SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}


def videomae(on_gpu):
    model, blocks = from_transformers(
        "VideoMAEForVideoClassification", **{} if on_gpu else {"image_size": 112, **SMALL}
    )
    return model, blocks, torch.randn(16, 3, model.config.image_size, model.config.image_size)


def vit(on_gpu):
    return *from_transformers("ViTForImageClassification", **SMALL), torch.randn(3, 224, 224)


def bert(on_gpu):
    return *from_transformers("BertForSequenceClassification", vocab_size=1000, **SMALL), torch.randint(1, 1000, (256,))


def gpt2(on_gpu):
    tokens = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    return *from_transformers("GPT2LMHeadModel", n_embd=384, n_head=6, use_cache=False, **tokens), torch.randint(
        1000, (256,)
    )


def whisper(on_gpu):
    """The encoder of whisper-tiny, on 30 seconds of sound."""
    return *from_transformers("WhisperForAudioClassification"), torch.randn(80, 3000)


# The title, the model, and the batch on a CPU (0 leaves the case out) and on a GPU.
CASES = {
    "videomae": ("VideoMAE", videomae, (2, 32)),
    "videomae-float32": ("VideoMAE", videomae, (0, 8)),
    "vit": ("ViT, transformers", vit, (4, 256)),
    "bert": ("BERT", bert, (3, 128)),
    "timm-vit": ("ViT, timm", timm_vit, (4, 256)),
    "gpt2": ("GPT-2", gpt2, (2, 128)),
    "whisper": ("Whisper's encoder", whisper, (1, 64)),
    "convnext": ("ConvNeXt-T", convnext, (2, 128)),
    "r3d": ("r3d_18", partial(resnet_3d, "r3d_18"), (1, 64)),
    "r2plus1d": ("r2plus1d_18", partial(resnet_3d, "r2plus1d_18"), (1, 32)),
    "swin": ("swin3d_t", swin, (1, 32)),
    "resnet": ("ResNet-18 per frame", resnet, (1, 64)),
    "resnet-frozen": ("ResNet-18 per frame, BatchNorm frozen", partial(resnet, frozen_norm=True), (1, 64)),
}


def training_step(model, x, autocast, ratio, checkpointed):
    with ExitStack() as stack:
        for block in checkpointed:
            stack.enter_context(override_forward(block, partial(checkpoint, use_reentrant=False)))
        if ratio:
            stack.enter_context(stochastic_backprop(model, ratio))
        with torch.autocast(x.device.type, torch.bfloat16, autocast):
            output = model(x)
            scores = getattr(output, "logits", output).flatten(0, -2)
            loss = nn.functional.cross_entropy(scores, x.new_zeros(len(scores), dtype=torch.long))
        loss.backward()


def measure(case, device, batch, rounds):
    title, build, batches = CASES[case]
    on_gpu = torch.device(device).type != "cpu"
    batch, autocast = batch or batches[on_gpu] or 2, on_gpu and not case.endswith("float32")
    torch.manual_seed(0)
    model, blocks, item = build(on_gpu)
    x = torch.stack([item.roll(i, -1) for i in range(batch)]).to(device)
    step = partial(training_step, model.to(device), x, autocast)
    steps = {
        "ordinary": partial(step, None, []),
        "checkpointing": partial(step, None, blocks),
        "SBP": partial(step, 0.25, []),
    }
    # The gradients exist after the warm-up, so the peaks are those above the weights and their gradients.
    seconds = interleaved_medians(steps, rounds, warmup=1 + on_gpu, device=device)
    peaks = {name: peak_memory(function, device) for name, function in steps.items()}
    ordinary = f"{peaks['ordinary'] / 2**20:.0f} MiB, {seconds['ordinary']:.2f} s"
    ratios = [f"{peaks[name] / peaks['ordinary']:.3f}×, {seconds[name] / seconds['ordinary']:.2f}×" for name in steps]
    return title, tuple(x.shape), "bfloat16" if autocast else "float32", ordinary, *ratios[1:]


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
    cases = arguments.cases or [name for name, (*_, batches) in CASES.items() if batches[on_gpu]]
    rows = [measure(case, arguments.device, arguments.batch, arguments.rounds) for case in cases]
    print_table(("model", "batch", "precision", "ordinary: peak, time", "checkpointing", "SBP 0.25"), rows)
