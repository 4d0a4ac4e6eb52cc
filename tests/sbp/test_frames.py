import copy
import random

import pytest
import torch
import torch.nn.functional as F
from fastai.layers import TimeDistributed
from fastai.torch_core import TensorImage
from torch import nn
from torchvision.models import resnet18
from torchvision.ops import StochasticDepth

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.context import stochastic_backprop
from fastsparana.sbp.frames.layouts import FrameLayout
from tests.sbp.models import (
    Apply,
    Checkpointed,
    Video,
    clips,
    encoder,
    shaken,
)
from tests.sbp.oracles import assert_matches_oracle, assert_same, oracle, step

pytestmark = pytest.mark.usefixtures("float64")
SAMPLERS = ["uniform", "diverse_feature", "diverse_gradient", "checkerboard"]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("layout", [{}, {"low_mem": True}], ids=["folded", "low_mem"])
@pytest.mark.parametrize("norm, dropout", [(False, 0), (True, 0), (False, 0.3), (True, 0.3)])
@pytest.mark.parametrize("ratio", [0.25, 1])
def test_time_distributed(sampler, layout, norm, dropout, ratio):
    model = Video(encoder(norm, dropout), **layout)
    kept = assert_matches_oracle(model, [clips(3)], ratio, steps=3, sampler=sampler)
    assert list(kept) == ["encoder"] and (kept["encoder"].sum(1) == 8 * ratio).all()


@pytest.mark.parametrize("frames", [1, 2, 3, 7, 10])
@pytest.mark.parametrize("ratio", [0.01, 0.3, 0.9])
@pytest.mark.parametrize("norm", [False, True])
def test_any_ratio_and_length(frames, ratio, norm):
    kept = assert_matches_oracle(Video(encoder(norm)), [clips(1, frames)], ratio, steps=3)
    assert kept["encoder"].sum() == max(1, int(frames * ratio + 0.5))


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("tdim", [0, 2])
def test_time_on_another_axis(tdim, sampler):
    model = nn.Sequential(TimeDistributed(encoder(dropout=0.2), tdim=tdim), nn.Tanh())
    assert assert_matches_oracle(model, [clips().movedim(1, tdim)], sampler=sampler)["0"].shape == (2, 8)


@pytest.mark.parametrize("sampler", ["uniform", "diverse_feature", "diverse_gradient"])
@pytest.mark.parametrize("low_mem", [False, True])
@pytest.mark.parametrize("norm", [False, True])
def test_several_inputs_and_outputs(low_mem, norm, sampler):
    def two(self, x, shift):
        y = self.cnn(x) + shift
        return y, self.side(y), y.argmax(1), y * 2

    inner = TimeDistributed(Apply(two, cnn=encoder(norm), side=nn.Linear(6, 2)), low_mem=low_mem)
    model = Apply(lambda self, *inputs: self.inner(*inputs)[:2], inner=inner)
    assert_matches_oracle(model, [clips(), torch.randn(2, 8, 6, requires_grad=True)], steps=3, sampler=sampler)


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("norm", [False, True])
def test_tensor_subclass_is_kept(norm, sampler):
    model, x = Video(encoder(norm, 0.1 * norm)), clips().detach().as_subclass(TensorImage)
    assert_matches_oracle(model, [x], sampler=sampler)
    with stochastic_backprop(model, sampler=sampler):
        assert type(model.encoder(x).relu_()) is TensorImage


LAYERS = {
    "frozen BatchNorm": lambda: nn.BatchNorm2d(3).eval(),
    "cumulative BatchNorm": lambda: nn.BatchNorm2d(3, momentum=None, affine=False),
    "BatchNorm without buffers": lambda: nn.BatchNorm2d(3, track_running_stats=False),
    "tracking InstanceNorm": lambda: nn.InstanceNorm2d(3, track_running_stats=True, affine=True),
    "GroupNorm": lambda: nn.GroupNorm(1, 3),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)),
    "parametrized spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1)),
    "channel dropout": lambda: nn.Dropout2d(0.4),
    "in-place dropout": lambda: nn.Dropout(0.4, inplace=True),
    "alpha dropout": lambda: nn.AlphaDropout(0.4),
    "stochastic depth": lambda: StochasticDepth(0.4, "row"),
    "stochastic depth by batch": lambda: StochasticDepth(0.4, "batch"),
    "RReLU": nn.RReLU,
    "functional dropout": lambda: Apply(lambda self, x: F.dropout(x, 0.3)),
    "the GPU's dropout": lambda: Apply(lambda self, x: torch.native_dropout(x, 0.3, True)[0]),
    "noise": lambda: Apply(lambda self, x: x * torch.randn_like(x) + torch.rand(len(x), 1, 1, 1)),
    "Bernoulli gates": lambda: Apply(lambda self, x: x * torch.bernoulli(x.detach().sigmoid())),
    "attention dropout": lambda: Apply(
        lambda self, x: self.layer(x.flatten(2)).view(x.shape),
        layer=nn.TransformerEncoderLayer(36, 2, 8, dropout=0.3, batch_first=True),
    ),
}


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_with_state_or_randomness(layer, sampler):
    frames = nn.Sequential(nn.Conv2d(3, 3, 1), LAYERS[layer](), encoder(norm=False))
    assert_matches_oracle(Video(frames), [clips()], steps=3, sampler=sampler)


def test_pythons_random_numbers_are_replayed():
    model = Video(nn.Sequential(Apply(lambda self, x: x * random.random()), encoder(False)))
    x, reference = clips(), copy.deepcopy(model)
    random.seed(0)
    with stochastic_backprop(model) as sbp:
        actual, following = step(model, [x]), random.random()
    random.seed(0)
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, [x]))
    assert following == random.random()


@pytest.mark.parametrize("frozen_norm", [False, True])
def test_resnet(frozen_norm):
    model = nn.Sequential(TimeDistributed(resnet18(num_classes=4).train(not frozen_norm)), nn.ReLU(inplace=True))
    assert_matches_oracle(model, [torch.randn(1, 4, 3, 16, 16)], tolerance=1e-7)


def folded(self, x):
    return self.cnn(x.flatten(0, 1)).unflatten(0, x.shape[:2]).cumsum(1)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("norm", [False, True])
def test_named_module_with_time_in_the_batch(norm, sampler):
    kept = assert_matches_oracle(Apply(folded, cnn=encoder(norm, 0.2)), [clips()], modules="cnn", sampler=sampler)
    assert kept["cnn"].shape == (2, 8)


def test_model_that_is_given_folded_clips():
    model, x = Apply(lambda self, x: self.cnn(x).view(2, 8, 6).cumsum(1), cnn=encoder()), clips().flatten(0, 1)
    assert assert_matches_oracle(model, [x], modules=model.cnn, n_frames=8)["cnn"].shape == (2, 8)
    assert assert_matches_oracle(copy.deepcopy(model), [x], modules="cnn")["cnn"].shape == (1, 16)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("norm, dropout", [(False, 0), (True, 0.3)])
def test_named_module_with_time_on_axis_one(norm, dropout, sampler):
    inner = Apply(lambda self, x: self.cnn(x.flatten(0, 1)).unflatten(0, x.shape[:2]), cnn=encoder(norm, dropout))
    model = nn.Sequential(inner, Apply(lambda self, x: x.cumsum(1)))
    assert_matches_oracle(model, [clips()], axis=1, steps=3, modules="0", sampler=sampler)


@pytest.mark.parametrize("options", [{}, {"time_dim": 2}, {"time_dim": -3}])
def test_named_module_with_time_on_axis_two(options):
    stem = nn.Sequential(nn.Conv3d(3, 4, (1, 3, 3)), nn.BatchNorm3d(4), nn.Dropout(0.2), nn.Dropout3d(0.2))
    model = nn.Sequential(stem, nn.Conv3d(4, 2, 3))
    assert_matches_oracle(model, [clips().transpose(1, 2)], axis=2, modules="0", **options)


def test_per_clip_encoder():
    cnn = nn.Sequential(nn.Conv3d(3, 4, 3), nn.BatchNorm3d(4), nn.Flatten())
    x = torch.randn(2, 4, 3, 4, 4, 4, requires_grad=True)
    assert assert_matches_oracle(Apply(folded, cnn=cnn), [x], modules="cnn")["cnn"].shape == (2, 4)


@pytest.mark.parametrize("form", ["tuple", "time first", "channels first"])
def test_named_module_in_a_loop(form):
    frames = {"tuple": tuple, "time first": lambda x: x.unbind(1), "channels first": lambda x: x.unbind(2)}[form]
    model = Apply(lambda self, x: torch.stack([self.cnn(each) for each in frames(x)]), cnn=encoder(), loops=True)
    x = {"tuple": clips().unbind(1), "time first": clips(), "channels first": clips().transpose(1, 2)}[form]
    assert assert_matches_oracle(model, [x], modules="cnn")["cnn"].sum(1).tolist() == [2, 2]


ORDERS = {
    "time first": lambda cnn, x: cnn(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (8, -1)).transpose(0, 1),
    "clip by clip": lambda cnn, x: torch.stack([cnn(clip) for clip in x]),
    "in runs": lambda cnn, x: torch.cat([cnn(run) for run in x.flatten(0, 1).split(4)]).unflatten(0, (-1, 8)),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("n_clips", [4, 8])
@pytest.mark.parametrize("sampler", ["uniform", "checkerboard", "diverse_feature"])
def test_every_clip_keeps_its_share_in_layouts_of_one_shape(order, n_clips, sampler):
    model, x = Apply(lambda self, x: ORDERS[order](self.cnn, x).cumsum(1), cnn=encoder(norm=False)), clips(n_clips)
    (ordinary,) = torch.autograd.grad(model(x).square().sum(), x)
    with stochastic_backprop(model, 0.25, modules="cnn", sampler=sampler):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x)
    kept = grad.flatten(2).any(2)
    assert kept.sum(1).tolist() == [2] * n_clips
    torch.testing.assert_close(grad[kept], ordinary[kept])


def test_norms_follow_a_fold_that_has_time_first():
    x = torch.randn(3, 8, 5)
    norms = FrameLayout(3, 8, time_first=True).norms([x.transpose(0, 1).flatten(0, 1)])
    torch.testing.assert_close(norms.float(), x.norm(dim=2).float())


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("low_mem", [False, True])
def test_a_ratio_for_each_layer_gives_nested_sets(sampler, low_mem):
    cnn = encoder(dropout=0.2)
    model = Video(nn.Sequential(cnn[:4], cnn[4:]), low_mem=low_mem)
    ratios = {"encoder.module.0": 0.25, "encoder.module.1": 0.5}
    lower, upper = assert_matches_oracle(model, [clips()], ratios, sampler=sampler).values()
    assert (lower.sum(), upper.sum()) == (4, 8) and (upper >= lower).all()


def test_two_streams_keep_the_same_frames():
    rgb, flow = TimeDistributed(encoder()), TimeDistributed(encoder())
    model = Apply(lambda self, x, y: self.rgb(x) * self.flow(y), rgb=rgb, flow=flow)
    kept = assert_matches_oracle(model, [clips(), clips()], rescale=True, factor=4)
    assert torch.equal(kept["rgb"], kept["flow"])


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("low_mem", [False, True])
def test_rescale_weights_the_kept_frames(sampler, low_mem):
    assert_matches_oracle(Video(low_mem=low_mem), [clips()], sampler=sampler, rescale=True, factor=4)


@pytest.mark.parametrize("ratios", [(0.25, 0.5), (0.5, 0.25), (0.5, 0.5)])
def test_rescale_is_unbiased_through_chained_modules(ratios):
    cnn = encoder(norm=False)
    model, x = Video(nn.Sequential(cnn[:1], nn.Conv2d(4, 4, 1), cnn[1:])), clips(1, 4)
    expected, total = copy.deepcopy(step(model, [x])["grads"]), []
    # These eight pairs of draws are all that the uniform sampler can make, and equally likely.
    for first in ([0, 2], [0, 3], [1, 2], [1, 3]):
        for second in ([0], [1]):
            modules, answers = ["encoder.module.0", "encoder.module.2"], {4: first, 2: second}
            with stochastic_backprop(model, list(ratios), modules, lambda n, k, known=answers: known[n], rescale=True):
                total.append(step(model, [x])["grads"])
    assert_same({name: sum(each[name] for each in total) / 8 for name in expected}, expected)


def test_rescale_refuses_a_path_around_a_chained_module():
    def skip(self, x):
        y = self.lower(x.flatten(0, 1))
        return y + self.upper(y)

    model = Apply(skip, lower=encoder(), upper=nn.Linear(6, 6))
    with (
        stochastic_backprop(model, modules=["lower", "upper"], rescale=True),
        pytest.raises(ValueError, match="no single weight"),
    ):
        model(clips())


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("frozen", ["encoder", "encoder.module.0", "encoder.module.4", "rnn"])
def test_frozen_layers(frozen, sampler):
    model = Video()
    model.get_submodule(frozen).requires_grad_(False)
    reference, x = copy.deepcopy(model), clips().detach()
    with stochastic_backprop(model, sampler=sampler) as sbp:
        actual = step(model, [x])
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, [x]))
    assert "head" not in sbp.kept
    assert all(each.grad is None for each in model.get_submodule(frozen).parameters())


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("sampler", ["uniform", "diverse_feature", "diverse_gradient"])
@pytest.mark.parametrize("low_mem", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around", "whole", "between"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_checkpointing(where, reentrant, low_mem, sampler, dropout):
    cnn, options = encoder(dropout=dropout), {"sampler": sampler}
    if where == "inside":
        cnn = nn.Sequential(Checkpointed(cnn[:4], reentrant), Checkpointed(cnn[4:], reentrant))
    if where == "between":
        cnn, options["modules"] = Checkpointed(cnn, reentrant), "encoder.module.inner"
    model = Video(cnn, low_mem=low_mem)
    if where == "around":
        model.encoder = Checkpointed(model.encoder, reentrant)
    model = Checkpointed(model, reentrant) if where == "whole" else model
    reference, x = copy.deepcopy(model), clips()
    for each in reference.modules():
        each.enabled = False
    with stochastic_backprop(model, **options) as sbp:
        actual = step(model, [x])
    with oracle(reference, sbp.kept):
        expected = step(reference, [x])
    assert [mask.sum() for mask in sbp.kept.values()] == [4]
    assert_same([actual["outputs"], actual["grads"]], [expected["outputs"], expected["grads"]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_module_is_never_patched(reentrant):
    model, seen = Video(Checkpointed(encoder(dropout=0.2), reentrant)), []
    note = seen.append  # which SBP cannot undo
    model.encoder.module.inner.insert(0, Apply(lambda self, x: note(dict(vars(torch.utils.checkpoint))) or x))
    before = dict(vars(torch.utils.checkpoint))
    with stochastic_backprop(model):
        step(model, [clips()])
    assert len(seen) == 3  # all frames, the kept ones, and the checkpoint's own repeat
    assert all(during[name] is value for during in seen for name, value in before.items())


def test_two_forward_passes_before_one_checkpointed_backward():
    model, x, masks = Video(), clips(1, 16), []
    model.encoder = Checkpointed(model.encoder)
    inputs = [x.detach().clone().requires_grad_() for _ in range(2)]
    with stochastic_backprop(model) as sbp:
        losses = [(model(each).sum(), masks.append(sbp.kept["encoder.inner"]))[0] for each in inputs]
        sum(losses).backward()
    assert not torch.equal(*masks)
    assert all(torch.equal(each.grad.flatten(2).any(2), mask) for each, mask in zip(inputs, masks, strict=True))


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("low_mem", [False, True])
def test_autocast(norm, sampler, low_mem):
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(TimeDistributed(encoder(norm, 0.2 * norm), low_mem=low_mem), nn.Linear(6, 2))
    plain, x = copy.deepcopy(model), clips(4)
    with torch.autocast("cpu"):
        ordinary = step(plain, [x])
    for ratio in (1, 0.25):
        trial = copy.deepcopy(model)
        with stochastic_backprop(trial, ratio, sampler=sampler), torch.autocast("cpu"):
            actual = step(trial, [x])
        assert_same([actual["outputs"], actual["buffers"]], [ordinary["outputs"], ordinary["buffers"]], 0)
        found, wanted = (each["grads"]["0.module.0.weight"] for each in (actual, ordinary))
        assert (found - wanted).norm() < 0.03 * wanted.norm() if ratio == 1 else found.any()


AFTER_NORM = {
    "ReLU": lambda self, y: self.conv(y.relu()) * y,
    "ReLU in place": lambda self, y: F.max_pool2d(F.relu(y, inplace=True), 2) + self.conv(y)[..., :3, :3],
    "no ReLU": lambda self, y: self.conv(y),
    "changed before the ReLU": lambda self, y: self.conv(y.sub_(0.5).relu()),
    "changed after it": lambda self, y: self.conv(y.relu().clone().mul_(2)),
}


@pytest.mark.parametrize("kind", [torch.Tensor, TensorImage])
@pytest.mark.parametrize("name", AFTER_NORM)
def test_what_follows_a_batchnorm_is_made_again_exactly(name, kind):
    after = Apply(AFTER_NORM[name], conv=nn.Conv2d(4, 4, 3, padding=1))
    model = nn.Sequential(TimeDistributed(shaken(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), after))))
    assert_matches_oracle(model, [torch.randn(2, 8, 3, 6, 6).as_subclass(kind)], steps=2)


def test_the_relu_of_a_batchnorm_is_not_stored():
    def peak(activation):
        layers = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), activation) for _ in range(16)]
        model = nn.Sequential(TimeDistributed(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))))
        with stochastic_backprop(model):
            return peak_memory(lambda: model(x).sum().backward())

    x = torch.randn(2, 16, 3, 16, 16)
    assert peak(nn.ReLU(inplace=True)) < 0.65 * peak(nn.Tanh())


@pytest.mark.parametrize("norm, limit", [(True, 0.4), (False, 0.35)])
def test_less_is_stored(norm, limit):
    layers = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3).train(norm), nn.Tanh()) for _ in range(8)]
    model = nn.Sequential(TimeDistributed(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))))
    x = torch.randn(2, 16, 3, 16, 16)
    ordinary = peak_memory(lambda: model(x).sum().backward())
    with stochastic_backprop(model):
        assert peak_memory(lambda: model(x).sum().backward()) < limit * ordinary


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("mix", [lambda self, x: x + x.roll(1, 0), lambda self, x: x.mean(0, keepdim=True)])
def test_an_encoder_that_mixes_frames_is_refused(mix, norm):
    model = Apply(lambda self, x: self.cnn(x[0]), cnn=nn.Sequential(encoder(norm), Apply(mix)))
    with stochastic_backprop(model, modules="cnn"), pytest.raises(RuntimeError, match=r"'cnn'.*each frame alone"):
        model(clips(1, 16))


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_slight_mixing_of_frames_is_noticed_in_bfloat16(dropout):
    torch.set_default_dtype(torch.float32)
    mix = Apply(lambda self, x: x + 0.03 * x.roll(1, 1))
    model = nn.Sequential(nn.Sequential(nn.Linear(16, 16), mix, nn.Dropout(dropout)))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="each frame alone"), stochastic_backprop(model, modules="0"):
            torch.autocast("cpu")(model)(torch.randn(4, 16, 16))


def test_an_empty_batch_is_ordinary():
    model = Apply(lambda self, x: self.cnn(x.flatten(0, 1)), cnn=encoder(norm=False))
    with stochastic_backprop(model, modules="cnn"):
        assert model(clips(0)).shape == (0, 6)


def test_an_encoder_that_overwrites_its_input():
    frames = nn.Sequential(Apply(lambda self, x: x.mul_(0.5)), encoder())
    assert_matches_oracle(Video(frames), [clips().detach()])


def test_backward_after_the_block_and_twice():
    model, x = Video(encoder(dropout=0.2)), clips()
    for sampler in ("uniform", "diverse_gradient"):
        with stochastic_backprop(model, sampler=sampler) as sbp:
            loss = model(x).square().sum()
        first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second) and torch.equal(first.flatten(2).any(2), sbp.kept["encoder"])


def test_the_model_may_be_the_time_distributed_itself():
    assert list(assert_matches_oracle(TimeDistributed(encoder()), [clips()])) == [""]


@pytest.mark.parametrize("part", ["model", "encoder"])
def test_a_compiled_model(part):
    model, x = nn.Sequential(TimeDistributed(encoder(dropout=0.2)), nn.Linear(6, 2)), clips()
    reference = copy.deepcopy(model)
    (model if part == "model" else model[0].module).compile(backend="eager")
    for seed in range(3):
        with stochastic_backprop(model) as sbp:
            actual = step(model, [x], seed)
        with oracle(reference, sbp.kept):
            assert_same(actual, step(reference, [x], seed))


@pytest.mark.filterwarnings("ignore:.*jit")
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript"), stochastic_backprop(Video(torch.jit.script(nn.Linear(2, 2)))):
        pass


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_low_precision_and_channels_last(dtype):
    model = nn.Sequential(TimeDistributed(encoder())).to(dtype, memory_format=torch.channels_last)
    plain, x = copy.deepcopy(model), clips().to(dtype)
    with stochastic_backprop(model, 1):
        found = step(model, [x])["grads"]["0.module.4.weight"]
    wanted = step(plain, [x])["grads"]["0.module.4.weight"]
    assert (found - wanted).norm() < 20 * torch.finfo(dtype).eps * wanted.norm()


def test_rounding_errors_do_not_grow_where_batchnorm_has_few_samples():
    torch.set_default_dtype(torch.float32)
    layers = [each for _ in range(30) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())]
    model, x, seen = TimeDistributed(nn.Sequential(*layers)), torch.randn(1, 2, 64), []
    note = seen.append  # which SBP cannot undo
    model.module.append(Apply(lambda self, x: note(x.detach()) or x))
    with stochastic_backprop(model) as sbp:
        model(x)
    assert_same(seen[1], seen[0][sbp.kept[""][0]], 1e-4)
