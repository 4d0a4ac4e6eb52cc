import copy
from contextlib import nullcontext

import pytest
import timm
import torch
import torch.nn.functional as F
from fastai.torch_core import TensorImage
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import vit_b_16
from torchvision.models.swin_transformer import SwinTransformer
from torchvision.models.video import swin3d_t

from fastsparana.core.memory import peak_memory
from fastsparana.core.overrides import override_attribute
from fastsparana.sbp.blocks.finding import blocks_of
from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import (
    MODELS,
    Checkpointed,
    encoder_stack,
    image,
    shaken,
    swin,
    timm_vit,
)
from tests.sbp.oracles import assert_matches_oracle, assert_same, oracle, step

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("sampler", ["uniform", "diverse_feature", "diverse_gradient", "checkerboard"])
@pytest.mark.parametrize("p", [0, 0.2])
@pytest.mark.parametrize("name", MODELS)
def test_blocks(name, p, sampler):
    model, inputs = MODELS[name](p)
    kept = assert_matches_oracle(shaken(model), inputs, sampler=sampler)
    assert len(kept) == (4 if name == "swin" else 2)
    assert all(0.2 < mask.double().mean() < 0.35 for mask in kept.values())
    first, second, *_ = kept.values()
    assert torch.equal(first, second)


@pytest.mark.parametrize("p", [0, 0.2])
@pytest.mark.parametrize("name", MODELS)
def test_everything_kept_gives_the_ordinary_gradient(name, p):
    model, inputs = MODELS[name](p)
    assert_matches_oracle(shaken(model), inputs, 1, whole_blocks=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_ratio_for_each_block_and_frozen_layers(name):
    model, inputs = MODELS[name](0.1)
    for each in list(shaken(model).parameters())[:12]:
        each.requires_grad_(False)
    ratios = [0.125, 0.125, 0.5, 0.5] if name == "swin" else [0.125, 0.5]
    lower, *_, upper = assert_matches_oracle(model, [inputs[0].detach()], ratios).values()
    lower, upper = (each.view(8, -1).any(1) if name == "swin" else each for each in (lower, upper))
    assert (upper >= lower).all() and upper.sum() > lower.sum()


@pytest.mark.parametrize("name", ["swin", "post-norm"])
def test_rescale(name):
    model, inputs = MODELS[name](0)
    assert_matches_oracle(shaken(model), inputs, rescale=True, factor=4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["torchvision ViT", "timm ViT", "swin"])
def test_checkpointed_blocks(name, reentrant):
    model, inputs = MODELS[name](0.2)
    for each in blocks_of(shaken(model)):
        model.set_submodule(each, Checkpointed(model.get_submodule(each), reentrant))
    assert_matches_oracle(model, inputs)


def test_timms_own_checkpointing():
    model, inputs = timm_vit(0.2)
    model.set_grad_checkpointing()
    assert_matches_oracle(shaken(model), inputs)


@pytest.mark.parametrize("name", MODELS)
def test_autocast(name):
    torch.set_default_dtype(torch.float32)
    model, inputs = MODELS[name](0.1)
    reference = copy.deepcopy(shaken(model))
    with stochastic_backprop(model) as sbp, torch.autocast("cpu"):
        actual = step(model, inputs)
    with oracle(reference, sbp.kept), torch.autocast("cpu"):
        expected = step(reference, inputs)
    assert_same(actual["outputs"], expected["outputs"], 0.02)
    found, wanted = (torch.cat([grad.flatten() for grad in each["grads"].values()]) for each in (actual, expected))
    assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "options, prefix",
    [
        ({"qk_norm": True, "init_values": 0.5, "qkv_bias": False, "scale_attn_norm": True}, 1),
        ({"reg_tokens": 2}, 3),
        ({"class_token": False, "global_pool": "avg"}, 0),
    ],
)
def test_timm_variants_keep_their_class_tokens(options, prefix, fused):
    model, inputs = timm_vit(0.2, **options)
    for block in model.blocks:
        block.attn.fused_attn = fused
    mask = assert_matches_oracle(shaken(model), inputs)["blocks.0"][0]
    assert mask[:prefix].all() and mask.sum() == prefix + 4


class Masked(nn.Module):
    def __init__(self, inner, *names, **fixed):
        super().__init__()
        self.inner, self.names, self.fixed = inner, names, fixed

    def forward(self, x, *masks):
        return self.inner(x, **dict(zip(self.names, masks, strict=True)), **self.fixed)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mask", ["causal", "bool", "padding", "learned"])
def test_timm_masks(mask, fused):
    block = shaken(timm_vit(0.2)[0].blocks[1])
    block.attn.fused_attn = fused
    masks = {
        "causal": [],
        "bool": [torch.ones(12, 12).triu().bool()],
        "padding": [torch.randn(2, 1, 1, 12)],
        "learned": image(2, 2, 12, 12),
    }[mask]
    model = Masked(block, "attn_mask") if masks else Masked(block, is_causal=True)
    assert_matches_oracle(model, image(2, 12, 8) + masks)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "norm_first": True, "bias": False}])
@pytest.mark.parametrize("mask", ["causal", "bool", "by head", "learned", None])
@pytest.mark.parametrize("padded", [False, True])
def test_encoder_layer_masks(mask, padded, options):
    layer = shaken(nn.TransformerEncoderLayer(8, 2, 16, 0.2, **options))
    masks = {
        "causal": nn.Transformer.generate_square_subsequent_mask(12),
        "bool": torch.ones(12, 12).triu(3).bool(),
        "by head": torch.randn(6, 12, 12),
        "learned": image(12, 12)[0],
    }
    padding = torch.arange(12) >= torch.tensor([12, 7, 9])[:, None] if padded else None
    model = Masked(layer, "src_mask", "src_key_padding_mask", is_causal=mask == "causal")
    assert_matches_oracle(model, [*(image(3, 12, 8) if options else image(12, 3, 8)), masks.get(mask), padding])


@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_short_and_unbatched_sequences(tokens):
    assert_matches_oracle(shaken(nn.TransformerEncoderLayer(8, 2, 16, 0.2)), image(tokens, 8), 0.1)


@pytest.mark.parametrize("size", [(2, 4, 4), (10, 12, 20), (24, 6, 6)])
def test_swin_on_any_grid(size):
    assert_matches_oracle(shaken(swin(0.2, attention_dropout=0)[0]), image(1, 3, *size), 0.4, whole_blocks=0)


def test_swins_checkerboard_keeps_the_same_places_in_every_stage():
    model, _ = swin(0)
    kept = assert_matches_oracle(shaken(model), image(1, 3, 8, 16, 16), sampler="checkerboard")
    fine, coarse = kept["features.0.0"].view(4, 8, 8), kept["features.2.0"].view(4, 4, 4)
    assert torch.equal(fine, coarse.repeat_interleave(2, 1).repeat_interleave(2, 2)) and (coarse.sum(0) == 1).all()


def test_image_swin():
    model = SwinTransformer([2, 2], 4, [2, 2], [2, 2], [3, 3], dropout=0.1, num_classes=3)
    assert_matches_oracle(shaken(model), image(2, 3, 16, 16))


def test_token_grid_keeps_whole_time_steps():
    model, _ = encoder_stack(0, batch_first=True)
    mask = assert_matches_oracle(model, image(2, 25, 8), class_tokens=1, token_grid=(4, 2, 3))["layers.0"][0]
    assert mask[0] and sorted(mask[1:].view(4, 6).sum(1).tolist()) == [0, 0, 0, 6]


@pytest.mark.parametrize("name", MODELS)
def test_hooks_on_any_layer_take_their_ordinary_effect(name):
    model, inputs = MODELS[name](0)
    for module in shaken(model).modules():
        if isinstance(module, nn.Linear) or "Attention" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, args: (F.dropout(args[0], 0.2), *args[1:]))
    assert_matches_oracle(model, inputs)


@pytest.mark.parametrize(
    "build, shape",
    [
        (lambda: swin3d_t(num_classes=3), (1, 3, 8, 32, 32)),
        (lambda: vit_b_16(image_size=48, num_classes=3), (1, 3, 48, 48)),
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=48, num_classes=3), (1, 3, 48, 48)),
    ],
    ids=["swin3d_t", "vit_b_16", "timm"],
)
@pytest.mark.slow
def test_the_real_models(build, shape):
    torch.set_default_dtype(torch.float32)
    model, inputs = build(), image(*shape)
    nn.init.normal_(list(model.parameters())[-2], std=0.02)
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(model, sbp.kept):
        assert_same(actual, step(model, inputs), 1e-3)
    assert len(sbp.kept) == 10


@pytest.mark.parametrize("name", MODELS)
def test_attention_is_computed_for_the_kept_queries_alone(name):
    model, inputs = MODELS[name](0.1)

    def attention_flops():
        with FlopCounterMode(display=False) as counter:
            step(model, inputs)
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    ordinary = attention_flops()
    with stochastic_backprop(model, whole_blocks=0):
        assert attention_flops() < 0.7 * ordinary


def test_less_is_stored():
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(16, 2, 64, 0.0, batch_first=True, norm_first=True) for _ in range(12))
    )
    x = torch.randn(8, 64, 16)
    ordinary = peak_memory(lambda: model(x).sum().backward())
    with stochastic_backprop(model):
        assert peak_memory(lambda: model(x).sum().backward()) < 0.5 * ordinary


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_whose_forward_is_replaced_by_a_checkpoint(reentrant):
    model, inputs = encoder_stack(0.2)
    reference = copy.deepcopy(shaken(model))
    for layer in model.layers:
        layer.forward = lambda x, own=layer.forward, **_: checkpoint(own, x, use_reentrant=reentrant)
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, inputs))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_a_hook_computes():
    model, inputs = encoder_stack(0)
    reference = copy.deepcopy(shaken(model))
    for each in (model, reference):
        nn.utils.weight_norm(each.layers[0].linear1)
        step(each, inputs)
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, inputs))


def test_a_weight_that_shadows_its_parameter():
    model, inputs = encoder_stack(0)
    layer, results = shaken(model).layers[0].linear1, []
    parameter = layer.weight
    for context in (lambda: stochastic_backprop(model, 1), nullcontext):
        with override_attribute(layer, "weight", parameter.tanh()), context():
            results.append(step(model, inputs))
    assert_same(*results)


@pytest.mark.parametrize("name", MODELS)
def test_fastais_tensor_classes(name):
    model, (x,) = MODELS[name](0.1)
    assert_matches_oracle(shaken(model), [x.detach().as_subclass(TensorImage)])
