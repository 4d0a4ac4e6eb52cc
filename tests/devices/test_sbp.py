import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    Learner,
    Normalize,
    TimeDistributed,
    aug_transforms,
    parent_label,
)
from torch import nn

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.callback import SBPCallback
from fastsparana.sbp.context import stochastic_backprop
from fastsparana.sbp.report import measure_sbp
from fastsparana.video.data import VideoBlock, get_video_files
from tests.sbp.models import (
    DOWNLOADABLE,
    KINDS,
    Apply,
    Video,
    clips,
    downloadable,
    encoder,
    encoder_stack,
    learner,
    shaken,
)
from tests.sbp.oracles import OracleCallback, assert_matches_oracle, assert_same, oracle, step, trained
from tests.sbp.test_convolutions import assert_follows_the_table, network


def placed(model, inputs, device):
    return shaken(model).to(device), [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]


def learner_on(device, kind, **options):
    learn = learner(kind, **options)
    learn.dls.to(device)
    return learn


def on_cpu(results):
    return {name: each.cpu() for name, each in results.items()}


def gradient_error(actual, expected):
    found, wanted = (
        torch.cat([grad.flatten().float() for grad in each["grads"].values()]) for each in (actual, expected)
    )
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    "kind, sampler",
    [*((kind, "uniform") for kind in KINDS), ("video", "diverse_gradient"), ("swin", "diverse_gradient")],
)
@pytest.mark.without_float64
def test_gradients_are_the_oracles(device, kind, sampler):
    assert_matches_oracle(*placed(*KINDS[kind](0.2), device), sampler=sampler, tolerance=1e-3)


@pytest.mark.parametrize("name", DOWNLOADABLE)
def test_models_from_transformers(device, name):
    assert_matches_oracle(*placed(*downloadable(name, 0.2), device), tolerance=1e-3)


@pytest.mark.parametrize("kind", ["video", "timm ViT"])
@pytest.mark.without_float64
def test_rescaling(device, kind):
    model, inputs = placed(*KINDS[kind](0), device)
    reference = copy.deepcopy(model)
    with stochastic_backprop(model, rescale=True) as sbp:
        actual = step(model, inputs)
    factors = {name: 4.0 * mask for name, mask in sbp.kept.items()}
    for each in factors.values() if kind != "video" else ():
        each[:, 0] = 1
    with oracle(reference, factors):
        assert gradient_error(actual, step(reference, inputs)) < 1e-4


def wide_transformer(p):
    """Heads wide enough for every fused kernel."""
    layer = nn.TransformerEncoderLayer(64, 2, 64, p, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)


def attention_in_frames(p, tokens=16):
    frames = nn.Sequential(wide_transformer(p), Apply(lambda self, x: x.mean(1)), nn.Linear(64, 6))
    return Video(frames), [torch.randn(2, 8, tokens, 64)]


MIXED = KINDS | {
    "fused attention": lambda p: (wide_transformer(p), [torch.randn(2, 32, 64)]),
    "fused attention in frames": attention_in_frames,
    "VideoMAE": lambda p: downloadable(DOWNLOADABLE[0], p),
}


@pytest.mark.parametrize(
    "kind, dtype",
    [(kind, torch.bfloat16) for kind in MIXED if kind != "pre-norm"]
    + [(kind, dtype) for kind in MIXED if "fused" in kind for dtype in (torch.float16, None)],
)
def test_dropout_in_each_precision(device, kind, dtype):
    def cast(self, *inputs):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            return self.inner(*inputs).float()

    model, inputs = MIXED[kind](0.2)
    model, inputs = placed(Apply(cast, inner=model), inputs, device)
    reference = copy.deepcopy(model)
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept):
        expected = step(reference, inputs)
    tolerance = {torch.float16: 0.03, torch.bfloat16: 0.1, None: 1e-3}[dtype]
    assert gradient_error(actual, expected) < tolerance
    assert_same(actual["outputs"], expected["outputs"], tolerance)


def test_attention_with_dropout_stays_fused(device):
    if device.type != "cuda":
        pytest.skip("the stand-in has no fused attention")

    def peak(context):
        with context:
            return peak_memory(lambda: model(*inputs).sum().backward(), device)

    for built in (attention_in_frames(0.1, 1024), (wide_transformer(0.1), [torch.randn(8, 2048, 64)])):
        model, inputs = placed(*built, device)
        peak(stochastic_backprop(model))
        assert peak(stochastic_backprop(model)) < peak(nullcontext())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_dropout_is_replayed(device, kind):
    rows = Apply(lambda self, x: self.rnn(x.flatten(2))[0][:, -1], rnn=kind(36, 6, 2, dropout=0.5, batch_first=True))
    model, inputs = placed(Video(rows), [clips()], device)
    reference = copy.deepcopy(model)
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept), torch.backends.cudnn.flags(enabled=False):
        assert gradient_error(actual, step(reference, inputs)) < 1e-3


@pytest.mark.parametrize("kind", ["video", "torchvision ViT"])
def test_a_fit_follows_the_oracle(device, kind):
    sbp = SBPCallback(0.25)
    actual = trained(learner_on(device, kind), [sbp], 1)
    assert_same(on_cpu(actual), on_cpu(trained(learner_on(device, kind), [OracleCallback(sbp.kept_history)], 1)), 2e-3)


@pytest.mark.parametrize("kind", ["video", "timm ViT"])
def test_a_fit_in_fp16_and_its_report(device, kind):
    def half():
        return MixedPrecision(AMPMode.FP16, init_scale=16.0)

    learn = learner_on(device, kind, cbs=[sbp := SBPCallback(0.25), half()])
    actual = trained(learn, [], 1)
    expected = trained(learner_on(device, kind), [OracleCallback(sbp.kept_history), half()], 1)
    assert_same(on_cpu(actual), on_cpu(expected), 0.02)
    table = measure_sbp(learn, [0.25], repeats=1, plot=False)
    assert (table.seconds > 0).all() and (table.peak_mib > 0).all() == (device.type == "cuda")


def folded(p, norm):
    model = Apply(lambda self, x: self.cnn(x.flatten(0, 1)).view(len(x), 8, 6), cnn=encoder(norm, p))
    model.cnn.register_buffer("constant", torch.ones(1))
    return model, [clips()]


STEADY = {
    **{kind: (build, {}) for kind, build in MIXED.items() if "ViT" not in kind and kind != "pre-norm"},
    "rescaled frames": (KINDS["video"], {"rescale": True, "keep_ratio": 0.4}),
    "rescaled tokens": (KINDS["timm ViT"], {"rescale": True, "sampler": "checkerboard"}),
    "post-norm": (lambda p: encoder_stack(p, batch_first=True), {"whole_blocks": 2}),
    "3-D convolutions": (lambda p: (network(), [torch.randn(2, 2, 8, 4, 4)]), {"rescale": True}),
    "one step at a time": (lambda p: (Video(low_mem=True), [clips()]), {}),
    "folded": (lambda p: folded(p, True), {"modules": "cnn"}),
    "in chunks": (lambda p: folded(0, False), {"modules": "cnn"}),
}


@pytest.mark.parametrize("case", STEADY)
@pytest.mark.without_float64
def test_a_steady_step_waits_no_more_than_an_ordinary_one(device, count_waits, case):
    def steps(n, context):
        for _ in range(n):
            with context():
                F.mse_loss(output := model(*inputs), torch.ones_like(output)).backward()

    def sbp():
        return stochastic_backprop(model, **options)

    build, options = STEADY[case]
    model, inputs = placed(*build(0.1), device)
    steps(2, sbp)
    assert count_waits(lambda: steps(2, sbp)) <= count_waits(lambda: steps(2, nullcontext))


@pytest.mark.parametrize("kind", ["video", "timm ViT"])
def test_a_second_fit_waits_no_more_than_a_plain_learners(device, count_waits, kind):
    def waits(callback):
        trained(learn := learner_on(device, kind, cbs=callback), [], 1)
        return count_waits(lambda: trained(learn, [], 1))

    assert waits(SBPCallback()) <= waits(Callback())


@pytest.mark.without_float64
def test_3d_convolutions_have_the_oracles_gradients(device):
    assert assert_follows_the_table(*placed(network(), [torch.randn(2, 2, 8, 4, 4)], device), tolerance=1e-3)


@pytest.mark.parametrize("layout", ["TCHW", "CTHW"])
def test_a_fit_on_video_files_waits_no_more_than_a_plain_learners(device, count_waits, tmp_path, layout):
    from tests.video.files import write

    def waits(callback):
        model = nn.Sequential(TimeDistributed(encoder()), nn.Flatten(), nn.Linear(48, 2))
        if layout == "CTHW":
            model = nn.Sequential(nn.Conv3d(3, 2, 1), *network(), nn.Flatten(), nn.Linear(32, 2))
        trained(learn := Learner(dls, model, cbs=callback), [], 1)
        return count_waits(lambda: trained(learn, [], 1))

    for i in range(5):
        (folder := tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        write(folder / f"{i}.avi", np.random.default_rng(i).integers(256, size=(8, 8, 8, 3), dtype=np.uint8), "ffv1")
    dls = DataBlock(
        (VideoBlock(8, 8, layout=layout), CategoryBlock),
        get_items=get_video_files,
        get_y=parent_label,
        batch_tfms=[*aug_transforms(max_warp=0), Normalize()],
    ).dataloaders(tmp_path, bs=2, num_workers=0, device=device)
    assert dls.one_batch()[0].device.type == device.type
    assert waits(sbp := SBPCallback()) <= waits(Callback())
    assert all(mask.float().mean() == 0.25 for mask in sbp.kept_history[-1].values()) and sbp.kept_history[-1]


def test_a_memory_budget_is_measured_on_the_device_or_refused(device):
    learn = learner_on(device, "video", cbs=(sbp := SBPCallback(memory="1GB")))
    if device.type == "cuda":
        trained(learn, [], 1)
        assert sbp.keep_ratio == 1
    else:
        with pytest.raises(ValueError, match="where the allocator reports"):
            trained(learn, [], 1)
