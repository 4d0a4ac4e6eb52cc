from functools import partial

import pytest
import torch
from fastai.basics import Callback
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.core.learner.passes import side_pass, side_scores
from tests.devices.support_single import learner, normed_mlp, state, waits_per_step

AVERAGES = pytest.mark.parametrize("average", [partial(SWACallback, 0, lr=0.05), EMACallback], ids=["swa", "ema"])


@AVERAGES
@pytest.mark.without_float64
def test_an_average_is_that_of_the_cpu(device, average):
    def build():
        return nn.Sequential(spectral_norm(nn.Linear(8, 8)), normed_mlp())

    ours, cpus = (learner(each, average(), build=build) for each in (device, "cpu"))
    for learn in (ours, cpus):
        learn.fit(3)
    assert next(ours.model.parameters()).device == device
    torch.testing.assert_close(state(ours), state(cpus), rtol=1e-3, atol=1e-4)


@AVERAGES
def test_a_fit_resumes_from_a_checkpoint(device, average):
    whole, resumed = (learner(device, average()) for _ in range(2))
    whole.dls.train.shuffle = resumed.dls.train.shuffle = False
    whole.fit(3, cbs=Callback(after_epoch=lambda cb: cb.learn.save(f"epoch{cb.epoch}")))
    resumed.load("epoch1").fit(3, start_epoch=2)
    torch.testing.assert_close(state(resumed), state(whole))


@AVERAGES
def test_a_step_waits_no_more_than_a_plain_one(device, count_waits, average):
    plain = waits_per_step(count_waits, partial(learner, device))
    assert waits_per_step(count_waits, lambda **size: learner(device, average(bn_batches=2), **size)) <= plain


@AVERAGES
def test_statistics_are_recomputed_in_fp16_and_autocast_is_left(device, average):
    half, full = learner(device, average()).to_fp16(init_scale=8.0), learner(device, average())
    dtypes = set()
    half.model[0].register_forward_hook(lambda layer, args, output: dtypes.add(output.dtype))
    for learn in (half, full):
        learn.fit(2)
    assert dtypes == {torch.float16} and not torch.is_autocast_enabled(device.type)
    torch.testing.assert_close(state(half), state(full), rtol=0.02, atol=0.01)


def test_a_side_pass_moves_a_new_model_and_sets_up_fp16(device):
    learn = learner(device).to_fp16()
    scores = side_scores(learn)
    assert next(learn.model.parameters()).device == device and "scaler" not in vars(learn)
    assert scores["valid_loss"] == learn.validate()[0] != learn.to_fp32().validate()[0]


def test_a_side_pass_leaves_the_devices_generator(device):
    learn = learner(device, build=lambda: nn.Sequential(nn.Dropout(), nn.Linear(8, 3)))
    torch.manual_seed(1)
    expected = torch.rand(3, device=device)
    torch.manual_seed(1)
    with side_pass(learn, train_model=True) as steps:
        assert next(steps).pred.device == device
    assert torch.equal(torch.rand(3, device=device), expected)


def test_a_gradient_passes_through_a_recurrent_layer_in_evaluation(device):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x[None])[0][0]

    def gradient(device):
        learn = learner(device, build=lambda: Recurrent(8, 3, 2, dropout=0.5))
        with side_pass(learn, gradients=True) as steps:
            return torch.autograd.grad(next(steps).loss, learn.model.weight_ih_l0)[0].cpu()

    torch.testing.assert_close(gradient(device), gradient("cpu"), rtol=1e-3, atol=1e-5)
