"""Networks of 3-D convolutions, against the table of their page written out with autograd."""

import copy
from contextlib import ExitStack, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import video

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import Apply, Checkpointed, image, shaken
from tests.sbp.oracles import assert_same, step

pytestmark = pytest.mark.usefixtures("float64")


def every_third(n, k):
    return range(n)[min(1, n - 1) :: 3]


def gradient_of(x):
    return x - x.detach()


def oracle(model, stages, rescale):
    def hook(layer, args, y):
        x, kept = args[0], list(every_third(args[0].shape[2], None))
        factor = x.new_zeros(x.shape[2], 1, 1)
        factor[kept] = x.shape[2] / len(kept) if rescale else 1
        if isinstance(layer, nn.Conv3d):
            through_weight = layer._conv_forward(x.detach() * factor, layer.weight, None)
            return layer._conv_forward(x, layer.weight.detach(), layer.bias) + gradient_of(through_weight)
        axes, shape = (0, 2, 3, 4), (-1, 1, 1, 1)
        mean, variance = layer.running_mean.view(shape), layer.running_var.view(shape)
        if layer.training:
            mean = x.mean(axes).view(shape)
            variance = x.var(axes, correction=0).view(shape).detach()
            squares = (x[:, :, kept] - mean.detach()).square().mean(axes).view(shape)
            scale = (variance + gradient_of(squares) + layer.eps).rsqrt()
            is_kept = factor > 0
            normed = (x - mean) * torch.where(is_kept, scale, scale.detach())
        else:
            normed = (x - mean) * (variance + layer.eps).rsqrt()
        if not layer.affine:
            return normed
        weight = layer.weight.view(shape)
        return normed * weight.detach() + normed.detach() * factor * gradient_of(weight) + layer.bias.view(shape)

    stack = ExitStack()
    for layer in (each for name in stages for each in model.get_submodule(name).modules()):
        if isinstance(layer, nn.Conv3d | nn.BatchNorm3d):
            stack.enter_context(layer.register_forward_hook(hook))
    return stack


def network(**options):
    def stage(n_in, **options):
        layers = nn.Conv3d(n_in, 4, **{"kernel_size": 3, "padding": 1} | options), nn.BatchNorm3d(4), nn.ReLU(True)
        return nn.Sequential(*layers)

    return shaken(nn.Sequential(stage(2), stage(4, **options), stage(4), nn.AdaptiveAvgPool3d(2)))


def assert_follows_the_table(model, inputs, reference=None, rescale=False, tolerance=1e-9):
    reference = reference or copy.deepcopy(model)
    with stochastic_backprop(model, sampler=every_third, rescale=rescale) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept, rescale):
        assert_same(actual, step(reference, inputs), tolerance)
    return list(sbp.kept)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "bias": False},
        {"kernel_size": (5, 1, 1), "stride": (3, 1, 2), "padding": (2, 0, 0)},
        {"dilation": (2, 1, 1), "groups": 2},
        {"kernel_size": (4, 2, 3), "padding": "same"},
        {"kernel_size": 2, "padding": "valid"},
        {"padding_mode": "replicate", "padding": (0, 1, 1)},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_of_any_geometry(options, training):
    assert assert_follows_the_table(network(**options).train(training), image(2, 2, 9, 5, 4)) == ["0", "1"]


def test_rescaling_frozen_layers_and_a_norm_without_weights():
    model = network()
    model[0][0].requires_grad_(False)
    model[1][1] = nn.BatchNorm3d(4, affine=False)
    assert_follows_the_table(model, image(2, 2, 9, 5, 4), rescale=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_network(reentrant):
    model = Checkpointed(Apply(lambda self, x: self.net(x), net=network()), reentrant).eval()
    (reference := copy.deepcopy(model)).enabled = False
    assert_follows_the_table(model, image(2, 2, 9, 5, 4), reference)


def test_everything_kept_gives_the_ordinary_gradient():
    model, inputs = network(stride=2), image(2, 2, 7, 5, 4)
    reference = copy.deepcopy(model)
    with stochastic_backprop(model, 1):
        assert_same(step(model, inputs), step(reference, inputs))


def test_a_residual_network():
    sizes = {"block": video.resnet.BasicBlock, "conv_makers": [video.resnet.Conv2Plus1D] * 4, "layers": [1] * 4}
    model = video.VideoResNet(**sizes, stem=video.resnet.R2Plus1dStem)
    model.layer3, model.layer4, model.fc = nn.Conv3d(128, 4, 1), nn.Identity(), nn.Linear(4, 2)
    assert assert_follows_the_table(model, image(2, 3, 6, 8, 8), tolerance=1e-7)[0] == "stem"


def test_autocast():
    model, (x,) = network().float(), image(2, 2, 8, 6, 6)
    found = []
    for is_half in (False, True):
        with stochastic_backprop(model, sampler=every_third), torch.autocast("cpu", enabled=is_half):
            found.append(torch.cat([each.flatten() for each in step(model, [x.float()])["grads"].values()]))
    assert F.cosine_similarity(*found, 0) > 0.98


def test_less_is_stored():
    model, (x,) = nn.Sequential(*network()[:2], *(network()[1] for _ in range(10))).float(), image(4, 2, 16, 8, 8)

    def peak(context):
        with context:
            return peak_memory(lambda: model(x.float()).sum().backward())

    assert peak(stochastic_backprop(model)) < 0.65 * peak(nullcontext())
