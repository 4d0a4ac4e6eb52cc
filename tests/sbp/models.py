"""Small models and Learners of each kind that SBP applies to."""

from functools import partial

import pytest
import torch
from fastai.callback import progress, schedule  # noqa: F401  (these add methods to Learner)
from fastai.data.core import Datasets
from fastai.layers import TimeDistributed
from fastai.learner import Learner
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from timm.models.vision_transformer import VisionTransformer as TimmViT
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import VisionTransformer
from torchvision.models.video.swin_transformer import SwinTransformer3d


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant=False):
        super().__init__()
        self.inner, self.reentrant, self.enabled = inner, reentrant, True

    def forward(self, *args):
        if not self.enabled:
            return self.inner(*args)
        return checkpoint(self.inner, *args, use_reentrant=self.reentrant)


def encoder(norm=True, dropout=0.0):
    first, second = (nn.BatchNorm2d(n) if norm else nn.Identity() for n in (4, 6))
    for parameter in (*first.parameters(), *second.parameters()):
        nn.init.uniform_(parameter, 0.5, 1.5)
    layers = [nn.Conv2d(3, 4, 3), first, nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Conv2d(4, 6, 3), second]
    return nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveMaxPool2d(1), nn.Flatten())


class Video(nn.Module):
    """A per-frame encoder, a recurrent layer, and a label on every frame."""

    def __init__(self, frames=None, **options):
        super().__init__()
        self.head = TimeDistributed(nn.Linear(5, 3))
        self.encoder = TimeDistributed(encoder() if frames is None else frames, **options)
        self.rnn = nn.GRU(6, 5, batch_first=True)

    def forward(self, x):
        x = torch.stack(x, 1) if isinstance(x, tuple) else x
        return self.head(self.rnn(self.encoder(x))[0].contiguous())


def clips(batch=2, frames=8):
    return torch.randn(batch, frames, 3, 6, 6, requires_grad=True)


def shaken(model):
    """Zero-initialised heads and biases would hide wrong gradients."""
    with torch.no_grad():
        for each in model.parameters():
            each += 0.05 * torch.randn_like(each)
    return model


def image(*shape):
    return [torch.randn(*shape, requires_grad=True)]


def torchvision_vit(p):
    return VisionTransformer(16, 4, 3, 2, 8, 16, dropout=p, attention_dropout=p, num_classes=3), image(2, 3, 16, 16)


def timm_vit(p, **options):
    rates = {"proj_drop_rate": p, "attn_drop_rate": p, "drop_path_rate": p}
    return TimmViT(16, 4, num_classes=3, embed_dim=8, depth=3, num_heads=2, **rates, **options), image(2, 3, 16, 16)


def swin(p, attention_dropout=None):
    rates = {"dropout": p, "attention_dropout": p if attention_dropout is None else attention_dropout}
    model = SwinTransformer3d([2, 2, 2], 4, [2, 4], [2, 2], [4, 3, 2], stochastic_depth_prob=p, num_classes=3, **rates)
    return model, image(2, 3, 16, 8, 4)


def encoder_stack(p, **options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, p, **options)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), image(12, 12, 8)


def downloadable(name, p=0.0, **options):
    """A small model from transformers, whose outputs are its logits, and its inputs."""
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
    rates = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p}
    words = [torch.randint(1, 20, (2, 12)), (torch.arange(12) < torch.tensor([[12], [9]])).long()]
    vocabulary = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    config, inputs = {
        "VideoMAE": ({"image_size": 8, "patch_size": 4, "num_frames": 8, **rates}, image(2, 8, 3, 8, 8)),
        "ViT": ({"image_size": 16, "patch_size": 4, **rates}, image(2, 3, 16, 16)),
        "Bert": (vocabulary | rates, words),
        "GPT2": (vocabulary | {"resid_pdrop": p, "attn_pdrop": p, "embd_pdrop": p}, words[:1]),
        "Llama": (vocabulary | {"num_key_value_heads": 1, "attention_dropout": p}, words),
    }[kind.config_class.__name__.removesuffix("Config")]

    def logits(self, x, *mask):
        return self.inner(x, **({"attention_mask": mask[0]} if mask else {})).logits

    return Apply(logits, inner=kind(kind.config_class(**sizes, **config, **options))).train(), inputs


DOWNLOADABLE = [
    "VideoMAEForVideoClassification",
    "ViTForImageClassification",
    "BertForSequenceClassification",
    "GPT2LMHeadModel",
    "LlamaForCausalLM",
]

MODELS = {
    "torchvision ViT": torchvision_vit,
    "timm ViT": timm_vit,
    "swin": swin,
    "post-norm": encoder_stack,
    "pre-norm": lambda p: encoder_stack(p, norm_first=True, batch_first=True, activation="gelu"),
}


KINDS = {"video": lambda p: (Video(encoder(dropout=p)), [clips()]), **MODELS}
del KINDS["post-norm"]  # whose batch is not its first axis


def data_for(kind):
    model, (x,) = KINDS[kind](0)
    x = torch.randn(20, *x.shape[1:])
    y = torch.randn_like(model(x))
    columns = [[lambda i: x[i]], [lambda i: y[i]]]
    return Datasets(range(20), columns, splits=[range(16), range(16, 20)]).dataloaders(bs=4, num_workers=0)


def squared_error(prediction, target):
    return (prediction - target).square().mean().to(torch.get_default_dtype())


def learner(kind, p=0.1, **options):
    set_seed(0)
    model = shaken(KINDS[kind](p)[0])
    return Learner(data_for(kind), model, squared_error, partial(SGD, mom=0.9), lr=0.02, **options)
