"""`memory=`, and what the callback says of its choice."""

import re

import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.budget import bytes_in, highest_fitting, size_text
from fastsparana.sbp.callback import SBPCallback
from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import Video, encoder, learner, squared_error
from tests.sbp.oracles import assert_same, trained


def long_clips():
    torch.manual_seed(0)
    items = [(torch.randn(32, 3, 16, 16), torch.randn(32, 3)) for _ in range(4)]
    dls = DataLoaders.from_dsets(items, items[:1], bs=2, num_workers=0)
    return Learner(dls, Video(encoder(norm=False)), squared_error)


def step_peak(learn, ratio):
    x, y = learn.dls.one_batch()
    with stochastic_backprop(learn.model, ratio):
        return max(peak_memory(lambda: learn.loss_func(learn.model(x), y).backward()) for _ in range(2))


@pytest.mark.slow
def test_the_highest_ratio_that_fits_is_taken_and_training_is_as_with_that_ratio(capsys):
    limit = (step_peak(long_clips(), 10 / 16) + step_peak(long_clips(), 11 / 16)) // 2
    actual = trained(long_clips(), sbp := SBPCallback(memory=limit))
    assert sbp.keep_ratio == 10 / 16 and all(each["encoder"].sum() == 2 * 20 for each in sbp.kept_history)
    (line,) = capsys.readouterr().out.splitlines()
    assert "20 of 32 frames" in line and f"within {size_text(limit)}" in line
    assert_same(actual, trained(long_clips(), SBPCallback(10 / 16)), 0)


def test_the_least_that_a_refusal_names_is_enough():
    learn = long_clips()
    before = {name: each.clone() for name, each in learn.model.state_dict().items()}
    with pytest.raises(ValueError, match="No ratio fits a step in 2kB") as error:
        learn.fit(1, cbs=SBPCallback(memory="2kB"))
    assert_same(learn.model.state_dict(), before, 0)
    least = re.search("memory='(.+)'", str(error.value))[1]
    trained(learn, SBPCallback(memory=least), 1)
    with pytest.raises(ValueError, match="No ratio fits"):
        trained(learn, SBPCallback(memory=0.95 * bytes_in(least)), 1)


@pytest.mark.slow
def test_each_fit_measures_the_batch_as_callbacks_leave_it():
    class Enlarge(Callback):
        def before_batch(self):
            self.learn.xb = (self.x.repeat(1, 1, 1, 2, 2),)

    learn = long_clips()
    learn.add_cb(SBPCallback(memory=2 * step_peak(learn, 1)))
    trained(learn, [], 1)
    assert learn.sbp.keep_ratio == 1
    trained(learn, Enlarge(), 1)
    assert 0.25 <= learn.sbp.keep_ratio <= 0.5


@pytest.mark.parametrize("sixteenths", [0.5, *range(1, 17)])
def test_the_search_never_tries_more_than_twice_what_fits(sixteenths):
    tried = []
    assert highest_fitting(lambda ratio: tried.append(ratio) or 1600 * ratio, 100 * sixteenths + 1) == sixteenths / 16
    assert max(tried) <= sixteenths / 8


def test_sizes():
    sizes = {"2GB": 2e9, " 1.5 gib": 3 * 2**29, "512M": 512e6, "4096B": 4096, 5e6: 5e6}
    assert {text: bytes_in(text) for text in sizes} == sizes
    assert all(n <= bytes_in(size_text(n)) <= 1.01 * n for n in (1024, 8110, 999_999, 4_100_000, 8_200_000, 10**13 + 1))
    for bad in ("2", 2, True, "-1GB", "1,5GB", "lots", "0GB", float("inf"), [4096]):
        with pytest.raises(ValueError, match="memory must be a size"):
            SBPCallback(memory=bad)
    with pytest.raises(ValueError, match="either"):
        SBPCallback(0.25, memory="2GB")


@pytest.mark.parametrize(
    "kind, options, words",
    [
        ("video", {}, "2 of 8 frames .* in 'encoder': a per-frame encoder under TimeDistributed"),
        ("video", {"modules": "encoder"}, "'encoder': named"),
        ("timm ViT", {}, "5 of 17 tokens .* in 'blocks.0', 'blocks.1': repeated blocks.* top, in 'blocks.2'"),
    ],
)
def test_the_choice_is_said_once(kind, options, words, capsys):
    learn = learner(kind, cbs=SBPCallback(**options))
    trained(learn, []), trained(learn, [], 1)
    (line,) = capsys.readouterr().out.splitlines()
    assert re.search(words, line)


def test_another_choice_is_said_too(capsys):
    learn = learner("pre-norm", cbs=SBPCallback())
    learn.model.layers[0].requires_grad_(False)
    trained(learn, [], 1)
    learn.model.requires_grad_(True)
    learn.opt = None
    trained(learn, [], 1)
    frozen, whole = capsys.readouterr().out.splitlines()
    assert "frozen: 'layers.0'" in frozen and "in 'layers.0', 'layers.1'" in whole
