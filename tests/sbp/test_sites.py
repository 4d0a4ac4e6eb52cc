import pytest
import torch
from fastai.layers import TimeDistributed
from torch import nn

from fastsparana.sbp.callback import SBPCallback, sbp_splitter
from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import (
    Apply,
    Video,
    clips,
    encoder,
    swin,
    timm_vit,
)


def applied_to(model, x, *args, **options):
    with stochastic_backprop(model, *args, **options) as sbp:
        model(x)
    return list(sbp.kept)


def layers(n):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), n)


def dense():
    return TimeDistributed(nn.Linear(6, 6))


def test_the_temporal_part_keeps_all_gradients():
    assert applied_to(nn.Sequential(TimeDistributed(encoder()), layers(3), dense()), clips()) == ["0"]
    assert applied_to(nn.Sequential(dense(), layers(3), dense()), torch.randn(2, 8, 6)) == ["0"]
    assert applied_to(nn.Sequential(dense().requires_grad_(False), dense()), torch.randn(2, 8, 6)) == ["0"]
    assert applied_to(nn.Sequential(layers(3), dense()), torch.randn(2, 8, 6)) == ["0.layers.0", "0.layers.1"]


def test_a_decoder_after_the_encoder_is_a_head():
    decoder = TimeDistributed(nn.Sequential(nn.Unflatten(1, (6, 1, 1)), nn.ConvTranspose2d(6, 3, 4)))
    assert applied_to(nn.Sequential(TimeDistributed(encoder()), decoder), clips()) == ["0"]


@pytest.mark.parametrize(
    "blocks, whole, expected", [(1, None, 1), (2, None, 1), (6, None, 4), (12, None, 10), (4, 0, 4), (4, 3, 1)]
)
def test_the_top_blocks_are_left_whole(blocks, whole, expected):
    assert len(applied_to(layers(blocks), torch.randn(2, 8, 6), whole_blocks=whole)) == expected


def test_a_list_of_ratios_and_the_splitter_divide_a_deep_model_by_thirds():
    model = layers(12)
    with stochastic_backprop(model, [0.25] * 8) as sbp:
        model(torch.randn(2, 8, 6))
    lower, upper = sbp_splitter(model)
    assert len(sbp.kept) == 8 and len(lower) == 2 * len(upper)


def test_ways_to_name_blocks():
    model, (x,) = timm_vit(0)
    assert applied_to(model, x, modules="blocks") == ["blocks.0", "blocks.1", "blocks.2"]
    assert applied_to(model, x, modules=model.blocks[:2]) == ["blocks.0", "blocks.1"]
    assert applied_to(model, x, modules=["blocks.2", model.blocks[0]]) == ["blocks.0", "blocks.2"]
    assert applied_to(model, x, {model.blocks[1]: 0.5}) == ["blocks.1"]


def test_a_named_head_is_obeyed():
    assert applied_to(Video(), clips(), modules="head") == ["head"]


def test_nothing_found_says_how_to_name_modules():
    with pytest.raises(ValueError, match="modules='encoder'"):
        applied_to(encoder(), clips()[0])
    with pytest.raises(ValueError, match=r"only as a head.*modules='encoder'"):
        applied_to(nn.Sequential(nn.Conv1d(8, 8, 1), dense()), torch.randn(2, 8, 6))
    with pytest.raises(ValueError, match="'unused' did not run"):
        applied_to(Apply(lambda self, x: x, unused=encoder()), clips(), modules="unused")


@pytest.mark.parametrize("ratio", [0, -0.1, 1.5, 25, float("nan"), "0.25", True, [], {}, [0.5, 2], {"encoder": 0}])
def test_bad_ratios(ratio):
    with pytest.raises(ValueError, match=r"in \(0, 1\]"):
        SBPCallback(ratio)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"modules": "encodr"}, "no submodule 'encodr'. It has 'encoder'"),
        ({"modules": nn.Linear(1, 1)}, "this Linear is neither"),
        ({"modules": []}, "modules is empty"),
        ({"modules": ["encoder", "encoder.module.0"]}, "lies inside"),
        ({"modules": ["encoder", "encoder"]}, "named twice"),
        ({"keep_ratio": [0.5, 0.5, 0.5], "modules": "encoder"}, "3 ratios for 1 modules"),
        ({"keep_ratio": {"encoder": 0.5}, "modules": "encoder"}, "leave modules= out"),
        ({"sampler": "random"}, "one of uniform"),
        ({"sampler": lambda n: [0]}, r"sampler\(n, k\)"),
        ({"n_frames": 0}, "n_frames must be"),
        ({"whole_blocks": 1, "modules": "encoder"}, "finds itself"),
    ],
)
def test_bad_arguments(options, message):
    model = Video()
    with pytest.raises((ValueError, TypeError), match=message):
        applied_to(model, clips(), **options)
    assert not any("forward" in vars(each) for each in model.modules())


def test_layouts_that_do_not_fit():
    model = Apply(lambda self, x: self.cnn(x.flatten(0, 1)), cnn=encoder())
    with pytest.raises(ValueError, match="does not divide"):
        applied_to(model, clips(), modules="cnn", n_frames=5)
    with pytest.raises(ValueError, match="time_dim is 4"):
        applied_to(model, clips(), modules="cnn", time_dim=4)
    loop = Apply(lambda self, x: [self.cnn(each) for each in x.unbind(1)[::2]], cnn=encoder())
    with pytest.raises(ValueError, match="called 4 times"):
        applied_to(loop, clips(), modules="cnn")
    assert applied_to(loop, clips(), modules="cnn", n_frames=4) == ["cnn"]
    with pytest.raises(ValueError, match="one time step after another"):
        applied_to(loop, clips(), modules="cnn", sampler="diverse_feature")
    with pytest.raises(ValueError, match="has 8 tokens"):
        applied_to(layers(2), torch.randn(2, 8, 6), token_grid=(3, 3))
    with pytest.raises(ValueError, match="leaves none"):
        applied_to(layers(2), torch.randn(2, 8, 6), whole_blocks=2)


def test_sbp_twice_is_refused():
    model = Video()
    with stochastic_backprop(model), pytest.raises(RuntimeError, match="already"):
        applied_to(model, clips())


def test_a_part_of_the_model_may_be_called_directly():
    model, (x,) = timm_vit(0)
    with stochastic_backprop(model) as sbp:
        masks = [(model.forward_features(x), sbp.kept)[1] for _ in range(2)]
    assert torch.equal(masks[0]["blocks.0"], masks[0]["blocks.1"])
    assert not torch.equal(masks[0]["blocks.0"], masks[1]["blocks.0"])


def test_passes_without_gradients_are_ordinary():
    model, x = Video().eval(), clips()
    state = torch.get_rng_state()
    with stochastic_backprop(model) as sbp, torch.inference_mode():
        output = model(x)
    assert torch.equal(output, model(x)) and not sbp.kept and torch.equal(state, torch.get_rng_state())


def spatial_names(model, **options):
    spatial, rest = sbp_splitter(model, **options)
    assert len(spatial) + len(rest) == len(list(model.parameters()))
    return {name for name, each in model.named_parameters() if any(each is other for other in spatial)}


def test_splitter():
    assert {name.split(".")[0] for name in spatial_names(Video())} == {"encoder"}
    assert spatial_names(Video(), modules="encoder.module.0") == {"encoder.module.0.weight", "encoder.module.0.bias"}
    names = spatial_names(timm_vit(0)[0])
    assert {"pos_embed", "patch_embed.proj.weight", "blocks.1.mlp.fc2.bias"} < names
    assert not any(name.startswith(("blocks.2", "head", "norm")) for name in names)
    assert "features.1.reduction.weight" in spatial_names(swin(0)[0])
    head_first = Apply(lambda self, x: self.head(self.encoder(x)), head=dense(), encoder=TimeDistributed(encoder()))
    assert not any("head" in name for name in spatial_names(head_first))
