"""What an average needs besides its weights, and how it fits in with fastai's habits."""

from functools import partial

import pytest
import torch
from fastai.basics import Callback, DataLoaders, set_seed
from fastai.callback.all import ReduceLROnPlateau
from torch import nn
from torch.nn.utils import parametrizations

from fastsparana.averaging.batchnorm import recompute_batchnorm, refit_spectral_norms
from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.ensemble.module import DataParallelEnsembleModule
from tests.ensemble.support import alone, assert_same_weights, make_dls, mlp, normed_mlp, together
from tests.tracing import is_interrupted

AVERAGES = [partial(SWACallback, 0), partial(EMACallback, 0.9)]


class Standardizes(Callback):
    def before_fit(self):
        self.shift = 128

    def before_batch(self):
        self.learn.xb = (self.x - self.shift,)


@pytest.mark.parametrize("average", AVERAGES)
def test_statistics_are_those_of_the_inputs_that_callbacks_prepare(average):
    x, y = torch.randint(256, (24, 6)).float(), torch.arange(24) % 3

    def fitted(x, *cbs):
        set_seed(0)
        batches = list(zip(x.split(8), y.split(8), strict=True))
        learn = alone(DataLoaders(batches, batches, device="cpu"), normed_mlp(), cbs=[average(), *cbs])
        learn.fit(2)
        return learn.model

    assert_same_weights(fitted(x, Standardizes()), fitted(x - 128), 0)


@pytest.mark.parametrize(("size", "bs", "counted"), [(5, 1, 5), (9, 4, 8), (10, 4, 10)])
def test_each_item_counts_once_unless_it_is_left_over_alone(size, bs, counted):
    dls = make_dls(lambda size: [torch.randn(size, 3, 4)], size, bs)
    learn = alone(dls, nn.Sequential(nn.BatchNorm1d(3), nn.Flatten()))
    recompute_batchnorm(learn, learn.model)
    torch.testing.assert_close(learn.model[0].running_mean, dls.train_ds.tensors[0][:counted].mean((0, 2)))
    assert learn.model[0].momentum == 0.1 and learn.model[0].num_batches_tracked == 0


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_an_average_is_spectrally_normalised_and_training_is_undisturbed(normalise):
    def fitted(*cbs):
        set_seed(0)
        ends = []
        watch = Callback(after_train=lambda cb: ends.append(cb.model[1].weight.detach().clone()))
        learn = alone(
            make_dls(), nn.Sequential(normalise(nn.Linear(6, 6, bias=False)), nn.Linear(6, 3)), cbs=[*cbs, watch]
        )
        learn.fit(3, 0.2)
        return learn.model[0], ends

    (layer, ends), (_, plain_ends) = fitted(EMACallback(0.99, warmup=False)), fitted()
    assert torch.linalg.matrix_norm(layer(torch.eye(6)), 2).item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(ends, plain_ends, rtol=0, atol=0)


def test_each_member_gets_its_own_spectral_norm():
    model = DataParallelEnsembleModule(3, lambda: parametrizations.spectral_norm(nn.ConvTranspose1d(4, 5, 2)))
    model.stacked.parametrizations.weight.original.data.normal_()
    refit_spectral_norms(model)
    for member in model.models():
        norm = torch.linalg.matrix_norm(member.eval().weight.transpose(0, 1).flatten(1), 2)
        assert norm.item() == pytest.approx(1, abs=0.01)


def test_an_ensemble_with_its_own_data_is_measured_on_that_data():
    sources = [make_dls(lambda size, mean=mean: [torch.randn(size, 3) + mean]).train_ds for mean in (-5, 5)]
    dls = make_dls(lambda size: [torch.randn(size, 3)])
    learn = together(dls, lambda: nn.BatchNorm1d(3), 2, data=sources, cbs=SWACallback(0))
    learn.fit(1)
    torch.testing.assert_close(
        learn.model.stacked.running_mean, torch.stack([each.tensors[0].mean(0) for each in sources])
    )


@pytest.mark.parametrize("swap", ["_swap_in", "_swap_out"])
def test_ctrl_c_at_any_line_of_a_swap_leaves_one_whole_model(swap):
    def state():
        return torch.cat([each.flatten() for each in learn.model.state_dict().values()])

    learn = alone(make_dls(size=8), normed_mlp(), cbs=EMACallback(0.9))
    learn.fit(1, 0.1)
    averaged = state()
    learn.ema._swap_out()
    trained, lines = state(), 0

    def trace(frame, event, _):
        nonlocal lines
        lines -= event == "line"
        if event == "line" and lines == 0:
            raise KeyboardInterrupt
        return trace if "averaging" in frame.f_code.co_filename or frame.f_code.co_name in ("write", "keep") else None

    for stop in range(1, 1000, 3):
        lines = stop
        learn.ema._swap_out()
        if swap == "_swap_out":
            learn.ema._swap_in()
        is_interrupted(getattr(learn.ema, swap), trace)
        assert torch.equal(state(), averaged) or torch.equal(state(), trained)
        if lines > 0:
            break
    assert stop > 20 and lines > 0


def test_the_default_ema_forgets_the_random_start():
    learn = alone(make_dls(), mlp(), cbs=EMACallback())
    start = learn.validate()[0]
    learn.fit(8, 0.05)
    assert learn.validate()[0] < 0.6 * start


def test_swa_blends_from_the_rate_that_a_plateau_set():
    learn = alone(make_dls(size=8), mlp(), cbs=[SWACallback(10, lr=1.0), ReduceLROnPlateau(min_delta=100, factor=2)])
    learn.fit(11, 0.1)
    own = [0.1 / 2 ** max(epoch - 1, 0) for epoch in range(11)]
    shares = [0] * 6 + [0.25, 0.5, 0.75, 1, 1]
    assert learn.recorder.lrs == pytest.approx([(1 - s) * rate + s for rate, s in zip(own, shares, strict=True)])


def test_a_start_in_epochs_counts_the_unfrozen_epochs_of_fine_tune():
    biases = []
    watch = Callback(after_train=lambda cb: biases.append(cb.model[2].bias.detach().clone()))
    learn = alone(make_dls(), mlp(), cbs=[SWACallback(2), watch])
    learn.fine_tune(4, 0.1)
    torch.testing.assert_close(learn.model[2].bias, torch.stack(biases[-2:]).mean(0))
    with pytest.raises(ValueError, match="has only 2"):
        learn.fine_tune(2)
