import copy
import gc
import pickle
from contextlib import nullcontext

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.callback.hook import ActivationStats
from fastai.vision.all import (
    BnFreeze,
    Callback,
    CategoryBlock,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    GradientAccumulation,
    IntToFloatTensor,
    Learner,
    PILImage,
    TimeDistributed,
    TransformBlock,
    fastuple,
    load_learner,
)
from torch import nn

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.callback import SBPCallback, sbp_splitter
from fastsparana.sbp.context import stochastic_backprop
from fastsparana.sbp.plots import plot_kept_frames
from fastsparana.sbp.report import checkpointed, measure_sbp
from fastsparana.sbp.sites import find_sites
from tests.sbp.models import (
    KINDS,
    Video,
    encoder,
    learner,
)
from tests.sbp.oracles import OracleCallback, assert_same, trained

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_fit_follows_the_oracle(kind, accumulate):
    def extra():
        return [GradientAccumulation(8)] * accumulate

    sbp = SBPCallback(0.25)
    actual = trained(learner(kind), [sbp, *extra()])
    assert_same(actual, trained(learner(kind), [OracleCallback(sbp.kept_history), *extra()]))
    assert len(sbp.kept_history) == 8


@pytest.mark.parametrize("kind", KINDS)
def test_keeping_everything_is_ordinary_training(kind):
    assert_same(trained(learner(kind), SBPCallback(1)), trained(learner(kind), []))


class Interrupt(Callback):
    def __init__(self, event):
        self.event = event

    def __call__(self, event):
        if event == self.event and self.learn.training:
            raise KeyboardInterrupt


def assert_plain(learn, attributes):
    assert [set(vars(each)) for each in learn.model.modules()] == attributes
    assert not torch.overrides._get_current_function_mode_stack() and not torch._C._len_torch_dispatch_stack()
    assert torch.is_grad_enabled() and torch.is_autocast_cache_enabled()
    assert torch.utils.checkpoint.CheckpointFunction.__name__ == "CheckpointFunction"
    assert all(isinstance(each, nn.Parameter) for each in learn.model.parameters())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("event", ["after_pred", "before_step", 1, 2])
def test_ctrl_c_leaves_a_plain_model_that_trains_on(kind, event):
    learn = learner(kind, cbs=SBPCallback())
    attributes, calls = [set(vars(each)) for each in learn.model.modules()], []

    def interrupt_inside(*_):
        """The first call is the pass over everything, and the second the pass over the kept part."""
        calls.append(None)
        if len(calls) == event:
            raise KeyboardInterrupt

    lowest = find_sites(learn.model, learn.sbp.sbp_settings)[0].module
    layer = [each for each in lowest.modules() if isinstance(each, nn.Linear | nn.Conv2d)][-1]
    with layer.register_forward_hook(interrupt_inside), pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Interrupt(event))
    assert_plain(learn, attributes)
    pickle.dumps(learn.model)
    before = layer.weight.clone()
    learn.fit(1)
    assert not torch.equal(before, layer.weight)


@pytest.mark.parametrize("kind", KINDS)
def test_validation_and_export_are_untouched(kind):
    learn = learner(kind, cbs=SBPCallback(sampler=lambda n, k: range(k)))
    keys, attributes = list(learn.model.state_dict()), [set(vars(each)) for each in learn.model.modules()]
    learn.fit(1)
    assert list(learn.model.state_dict()) == keys
    assert_plain(learn, attributes)
    predictions = learn.get_preds()[0]
    learn.export()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner("export.pkl")
    assert torch.equal(loaded.get_preds(dl=learn.dls.valid)[0], predictions) and not loaded.sbp.kept_history
    assert torch.equal(learn.remove_cb(SBPCallback).get_preds()[0], predictions)


def test_lr_find_fine_tune_and_a_second_fit():
    learn = learner("video", cbs=[SBPCallback(modules="encoder"), ActivationStats()], splitter=sbp_splitter)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert not learn.sbp.kept_history
    first = learn.model.encoder.module[0].weight
    before = first.clone()
    learn.freeze()
    learn.fit(1)
    assert torch.equal(first, before)
    learn.fine_tune(1)
    assert not torch.equal(first, before) and len(learn.sbp.kept_history) == 12


def test_nothing_to_apply_to_stops_the_fit_before_it_starts():
    learn = Learner(learner("video").dls, nn.Linear(6, 3), nn.MSELoss(), cbs=SBPCallback())
    with pytest.raises(ValueError, match="modules='encoder'"):
        learn.fit(1)


class ImageTuple(fastuple):
    @classmethod
    def create(cls, i):
        frames = torch.randint(256, (8, 6, 6, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(i))
        return cls(tuple(PILImage.create(frame.numpy()) for frame in frames))


class TutorialModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = TimeDistributed(encoder(dropout=0.1)), TimeDistributed(nn.Linear(6, 2))

    def forward(self, x):
        return self.head(self.encoder(torch.stack(x, dim=1))).mean(dim=1)


@pytest.mark.slow
def test_the_image_tuples_of_fastais_video_tutorial():
    torch.set_default_dtype(torch.float32)
    block = TransformBlock(type_tfms=ImageTuple.create, batch_tfms=IntToFloatTensor)
    dls = DataBlock((block, CategoryBlock), get_y=lambda i: i % 2).dataloaders(range(20), bs=4, num_workers=0)
    model, sbp = TutorialModel(), SBPCallback()
    learn, reference = (Learner(dls, copy.deepcopy(model), opt_func=learner("video").opt_func) for _ in range(2))
    assert_same(trained(learn, sbp), trained(reference, OracleCallback(sbp.kept_history)), 1e-4)
    assert list(sbp.kept_history[-1]) == ["encoder"]
    assert learn.add_cb(sbp).predict(3)[2].shape == (2,)
    assert measure_sbp(learn, repeats=1).notna().all().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_measuring_changes_nothing(kind):
    learn, untouched = learner(kind, cbs=SBPCallback()), learner(kind, cbs=SBPCallback())
    learn.model.eval()
    state = torch.get_rng_state()
    table = measure_sbp(learn, (0.5, 0.125), repeats=1)
    assert torch.equal(state, torch.get_rng_state()) and not learn.model.training
    assert all(each.grad is None for each in learn.model.parameters())
    assert list(table.index) == ["ordinary", "checkpointing", "SBP 0.5", "SBP 0.125"]
    assert table.peak["SBP 0.125"] < table.peak["SBP 0.5"] and (table > 0).all().all()
    assert [len(ax.images) for ax in plt.gcf().axes] == [0, 0, 1]
    assert_same(trained(learn, []), trained(untouched, []), 0)


@pytest.mark.slow
def test_measuring_follows_frozen_batchnorm_and_survives_running_out_of_memory():
    x, y = torch.randn(2, 32, 3, 16, 16), torch.zeros(2, 32, dtype=torch.long)
    dls = DataLoaders.from_dsets(list(zip(x, y, strict=True)), [], bs=2, num_workers=0)
    learn = Learner(dls, Video(), CrossEntropyLossFlat())
    learn.model.encoder.module[1].requires_grad_(False)
    learn.model.encoder.module[5].requires_grad_(False)
    training = measure_sbp(learn, [0.125], repeats=1, plot=False).peak_mib["SBP 0.125"]
    assert measure_sbp(learn.add_cb(BnFreeze()), [0.125], repeats=1, plot=False).peak_mib["SBP 0.125"] < training / 2

    def small_device(module, grads):
        if len(grads[0]) > 32:
            raise torch.OutOfMemoryError

    learn.model.encoder.module[4].register_full_backward_pre_hook(small_device)
    assert measure_sbp(learn, [0.25], repeats=1).peak_mib.isna().tolist() == [True, True, False]


def test_the_picture_shows_what_was_kept():
    learn = learner("video", cbs=SBPCallback(sampler=lambda n, k: [1, 6]))
    with pytest.raises(ValueError, match="Nothing to show"):
        plot_kept_frames(learn)
    learn.fit(1)
    assert plot_kept_frames(learn.sbp).images[0].get_array().sum(0).tolist() == [0, 4, 0, 0, 0, 0, 4, 0]
    with pytest.raises(ValueError, match="but to 'encoder'"):
        plot_kept_frames(learn, "head")


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_activation_or_gradient_waits_for_the_garbage_collector(kind, sampler):
    model, inputs = KINDS[kind](0.1)

    def steps(n):
        for _ in range(n):
            with (
                stochastic_backprop(model, sampler=sampler),
                checkpointed(model, sites) if kind != "video" else nullcontext(),
            ):
                model(*inputs).sum().backward()

    sites = find_sites(model, SBPCallback().sbp_settings)
    steps(1)
    gc.disable()
    try:
        assert peak_memory(lambda: steps(3)) < 1.1 * peak_memory(lambda: steps(1))
    finally:
        gc.enable()
