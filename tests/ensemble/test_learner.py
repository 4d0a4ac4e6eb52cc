"""The rest of fastai's Learner, on an ensemble."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import (
    Callback,
    CategoryBlock,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    F1Score,
    Learner,
    TfmdDL,
    accuracy,
    fastuple,
    load_learner,
    set_seed,
)
from fastai.callback.all import GradientClip, MixUp, SaveModelCallback
from fastai.interpret import ClassificationInterpretation
from fastai.losses import BCEWithLogitsLossFlat, MSELossFlat
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, TabularModel
from fastai.vision.all import ImageBlock, PILImageBW
from torch import nn

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.ensemble.averaging import AvgGradientsCallback, AvgWeightsCallback
from fastsparana.ensemble.callback import EnsembleCallback
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.snapshots import FGECallback
from tests.ensemble.support import alone, assert_same_weights, make_dls, mlp, normed_mlp, quiet, together

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
STORED = Path(__file__).parent / "stored"


def numpy_accuracy(prediction, target):
    return float((prediction.numpy().argmax(1) == target.numpy()).mean())


def test_metrics_see_the_mean_probabilities_and_each_member_has_its_own():
    metrics = lambda: [accuracy, numpy_accuracy, F1Score(average="macro")]  # noqa: E731
    learn = together(make_dls(), metrics=metrics())
    learn.recorder.train_metrics = True
    learn.fit(2, 0.01)
    members = [alone(learn.dls, model, metrics=metrics()) for model in learn.model.models()]
    each = torch.stack([member.get_preds()[0] for member in members], dim=1)
    predictions, targets = learn.get_preds()
    torch.testing.assert_close(predictions, each.mean(1))
    torch.testing.assert_close(learn.member_preds()[0], each)
    torch.testing.assert_close(learn.disagreement(), each.var(1, correction=0).mean(1).sqrt())
    assert learn.validate()[1] == pytest.approx(accuracy(predictions, targets).item())

    expected = np.array([member.validate() for member in members])
    history = learn.member_history()
    assert list(history) == ["epoch", "member", "train_loss", "valid_loss", "accuracy", "numpy_accuracy", "f1_score"]
    np.testing.assert_allclose(history.iloc[3:, 3:], expected, atol=1e-6)
    np.testing.assert_allclose(learn.member_scores(), expected, atol=1e-6)
    assert learn.best_member().members == [expected[:, 0].argmin()]
    assert learn.best_member("accuracy").members == [expected[:, 1].argmax()]
    np.testing.assert_allclose(learn.plot_members().lines[1].get_ydata(), history.valid_loss[1::3])
    with pytest.raises(ValueError, match="monitor must be one of"):
        learn.best_member("acuracy")


@pytest.mark.parametrize("cbs", [[], [MixUp]])
def test_each_members_training_loss_is_its_mean_over_the_epoch(cbs):
    class Losses(Callback):
        run_valid, values = False, ()

        def after_loss(self):
            self.values += (self.loss.item(),)

    learn = together(make_dls(), cbs=cbs)
    solo = alone(learn.dls, learn.model.member_model(1), cbs=[Losses, *cbs])
    for each in (learn, solo):
        set_seed(0)
        each.fit(1)
    assert learn.member_history().train_loss[1] == pytest.approx(np.mean(solo.losses.values), abs=1e-5)


@pytest.mark.parametrize("loss_func", [BCEWithLogitsLossFlat(), MSELossFlat(), nn.MSELoss()])
def test_predictions_are_the_mean_of_the_members_for_other_losses(loss_func):
    loader = TfmdDL([(torch.randn(6), torch.rand(3)) for _ in range(9)], bs=3, num_workers=0)
    learn = together(DataLoaders(loader, loader), loss_func=loss_func)
    each = torch.stack([quiet(learn.member(i)).get_preds()[0] for i in range(3)])
    torch.testing.assert_close(learn.get_preds()[0], each.mean(0))


def test_scoring_members_keeps_the_record_of_the_fit():
    learn = together(make_dls(), cbs=SaveModelCallback())
    learn.fit(2)
    learn.best_member()
    assert len(learn.recorder.losses) == 12 and len(learn.member_history()) == 6


def test_lr_find_changes_nothing_and_runs_all_its_steps_on_short_epochs():
    cbs = [AvgWeightsCallback(), EMACallback(), FGECallback()]
    learn = together(make_dls(), normed_mlp, data="shard", cbs=cbs)
    before = {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}
    learn.lr_find(num_it=20, end_lr=0.1, stop_div=False, show_plot=False, suggest_funcs=None)
    assert len(learn.recorder.lrs) == 20
    learn.get_preds()
    torch.testing.assert_close(learn.model.state_dict(), before, atol=0, rtol=0)


def test_summary_describes_one_member():
    summary = together(make_dls(), normed_mlp).summary()
    assert "3 members, with 273 parameters" in summary and "Total params: 91\n" in summary and "8 x 8" in summary


def test_a_checkpoint_of_another_size_is_refused_and_changes_nothing():
    together(make_dls(), n=2).save("two", with_opt=False)
    learn = together(make_dls())
    before = learn.model.member_model(0)
    with pytest.raises(ValueError, match="2 members"):
        learn.load("two", with_opt=False)
    assert_same_weights(learn.model.member_model(0), before, 0)


def image_of(i):
    return PILImageBW.create(np.random.default_rng(i).integers(100 + 100 * (i % 2), size=(6, 6), dtype="uint8"))


def test_images_predict_show_and_interpret():
    block = DataBlock((ImageBlock(PILImageBW), CategoryBlock), get_x=image_of, get_y=lambda i: "ab"[i % 2])
    dls = block.dataloaders(range(40), bs=4, num_workers=0)
    modelfn = lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 2))  # noqa: E731
    learn = together(dls, modelfn, data="bootstrap", loss_func=None, metrics=accuracy)
    learn.fit(4, 0.03)
    label, index, probabilities = learn.predict(3)
    assert (label, index) == ("b", 1)
    torch.testing.assert_close(probabilities, sum(quiet(learn.member(i)).predict(3)[2] for i in range(3)) / 3)
    learn.show_results(max_n=2)
    interpretation = ClassificationInterpretation.from_learner(learn)
    assert interpretation.confusion_matrix().trace() == round(8 * learn.validate()[1])
    assert interpretation.losses.mean().item() == pytest.approx(learn.validate()[0], abs=1e-5)
    interpretation.plot_top_losses(2)


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["fastsparana"] = None
import pandas as pd, torch
from fastai.learner import load_learner
row = pd.read_pickle("row.pkl")
torch.save([load_learner(name).predict(row)[2] for name in ("member.pkl", "averaged.pkl")], "predicted.pt")
"""


def test_tables_cross_validate_predict_and_export():
    x = np.random.default_rng(0).normal(size=80)
    table = pd.DataFrame({"kind": list("uvwx") * 20, "x": x, "y": np.where(x > 0, "high", "low")})
    names = {"cat_names": ["kind"], "cont_names": ["x"], "y_names": "y"}
    dls = TabularDataLoaders.from_df(table, procs=[Categorify, Normalize], valid_idx=list(range(16)), bs=8, **names)
    modelfn = lambda: TabularModel([(5, 2)], 1, 2, [8])  # noqa: E731
    learn = together(dls, modelfn, 4, data="kfold", loss_func=None, metrics=accuracy, cbs=SWACallback())
    learn.model.sync_members()
    learn.fit(4, 0.03)
    predictions, targets = learn.oof_preds()
    assert targets.flatten().tolist() == dls.train.ys.y.tolist()
    assert accuracy(predictions, targets) == pytest.approx(learn.oof_scores().accuracy.mean())
    assert accuracy(predictions, targets) > 0.8

    row = table.iloc[0]
    row.to_pickle("row.pkl")
    learn.export()
    torch.testing.assert_close(load_learner("export.pkl").predict(row)[2], learn.predict(row)[2])
    plain = {"member": learn.member(1), "averaged": learn.averaged()}
    for name, each in plain.items():
        each.export(f"{name}.pkl")
    subprocess.run([sys.executable, "-W", "ignore", "-c", WITHOUT_THE_PACKAGE], check=True)
    torch.testing.assert_close(torch.load("predicted.pt"), [each.predict(row)[2] for each in plain.values()])


class Pair(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0] - pair[1])


@pytest.mark.parametrize("data", ["shared", "shuffle"])
def test_a_fastuple_is_one_input_with_several_parts(data):
    items = [(fastuple(torch.randn(6), torch.randn(6)), i % 3) for i in range(8)]
    loader = TfmdDL(items, bs=8, num_workers=0)
    learn = together(DataLoaders(loader, loader), lambda: Pair(6, 3), n=2, data=data)
    solo = quiet(learn.member(1))
    for each in (learn, solo):
        each.fit(3)
    assert_same_weights(learn.model.member_model(1), solo.model)


class Interrupt(Callback):
    order = 5

    def __init__(self, event):
        self.event = event

    def __call__(self, event):
        if event == self.event:
            raise KeyboardInterrupt


STAGES = ["fit", "epoch", "train", "batch", "backward", "step", "validate"]
EVENTS = ["after_pred", "after_loss", *(f"{when}_{stage}" for when in ("before", "after") for stage in STAGES)]


@pytest.mark.parametrize("event", EVENTS)
def test_an_interrupt_leaves_nothing_behind(event):
    cbs = [AvgWeightsCallback(2), AvgGradientsCallback(), GradientClip(), MixUp(), EMACallback(), FGECallback(cycle=1)]
    learn = together(make_dls(size=24), normed_mlp, data="shuffle", cbs=cbs)
    learn.fit(1)
    owners = [learn, learn.opt, learn.gradient_clip, *learn.model.modules()]
    names, stacks, loss_func = [set(vars(each)) for each in owners], list(learn.model.parameters()), learn.loss_func
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Interrupt(event))
    assert [set(vars(each)) for each in owners] == names and learn.loss_func is loss_func
    assert all(a is b for a, b in zip(learn.model.parameters(), stacks, strict=True))
    before = stacks[0].detach().clone()
    learn.fit(1)
    assert not torch.equal(stacks[0], before) and learn.get_preds()[0].shape == (20, 3)


def test_removing_the_callback_restores_the_learner():
    loss_func = CrossEntropyLossFlat()
    learn = Learner(make_dls(), DataParallelEnsembleModule(2, mlp), loss_func)
    splitter = learn.splitter
    quiet(learn).fit(1, cbs=AvgWeightsCallback())
    assert learn.loss_func is loss_func and learn.splitter is splitter and not hasattr(learn, "ensemble")


def test_an_explicit_callback_replaces_the_implied_one():
    cbs = [AvgWeightsCallback(), EnsembleCallback("shard")]
    learn = alone(make_dls(), DataParallelEnsembleModule(2, mlp), cbs=cbs)
    learn.fit(1)
    assert len(learn.recorder.losses) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "at least 1"),
        ({"data": "shards"}, "data must be one of"),
        ({"lrs": [0.1, 0.2]}, "lrs has 2 entries"),
        ({"lrs": [0.1, -1, 1]}, "lrs must be"),
        ({"lrs": [0.1] * 3, "lr": 0.1}, "either lr"),
        ({"wds": 0.1}, "wds must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        together(make_dls(), **options)


def test_fastais_distributed_trainer_is_refused():
    class DistributedTrainer(Callback):  # the real one needs Accelerate and CUDA
        pass

    with pytest.raises(RuntimeError, match=r"overwrite.*distributed_ctx"):
        together(make_dls()).fit(1, cbs=DistributedTrainer())


def stored_learner():
    set_seed(0)
    cbs = [AvgWeightsCallback(2, rule="diloco"), SWACallback(0), FGECallback(0.1, cycle=1)]
    return together(make_dls(size=16), lambda: nn.Linear(6, 3), n=2, data="shuffle", cbs=cbs)


def test_the_stored_checkpoint_still_loads():
    """`stored/ensemble_v1.pth` is `stored_learner()` after one epoch."""
    learn = stored_learner()
    learn.model_dir = STORED
    learn.load("ensemble_v1", weights_only=True)
    assert learn.model.is_trained and learn.model.data_position()[1] == 1 and len(learn.fge.snapshots) == 1
    expected = torch.load(STORED / "ensemble_v1.pth", weights_only=False)["model"]["stacked.weight"]
    assert torch.equal(learn.model.stacked.weight, expected)
    learn.fit(2, start_epoch=1)
    assert len(learn.fge.snapshots) == 2


def test_the_stored_export_still_predicts():
    """`stored/export_v1.pkl` is the same Learner, and `export_v1_predictions.pt` its predictions for a row of ones."""
    learn = load_learner(STORED / "export_v1.pkl")
    predictions = learn.get_preds(dl=[(torch.ones(1, 6),)])[0]
    torch.testing.assert_close(predictions, torch.load(STORED / "export_v1_predictions.pt"))


def test_a_callback_given_to_one_fit_hands_back_to_the_learners_own():
    learn = together(make_dls(), lrs=[0.1, 0.2, 0.3])
    learn.fit(1, cbs=EnsembleCallback("shard"))
    assert len(learn.recorder.losses) == 2
    learn.fit(1)
    assert len(learn.recorder.losses) == 6 and learn.member_history().lr.tolist() == [0.1, 0.2, 0.3]


def test_settings_reach_the_loss_of_one_model():
    loss_func = BCEWithLogitsLossFlat()
    learn = together(make_dls(), loss_func=loss_func)
    learn.loss_func.thresh = 0.2
    assert loss_func.thresh == learn.loss_func.thresh == 0.2
    assert learn.loss_func.func is loss_func.func
