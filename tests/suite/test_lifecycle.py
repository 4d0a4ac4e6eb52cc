"""Every callback through what fastai users do, on a real vision_learner and a real tabular_learner."""

from contextlib import chdir
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    EarlyStoppingCallback,
    GradientAccumulation,
    ImageBlock,
    IndexSplitter,
    SaveModelCallback,
    accuracy,
    vision_learner,
)
from torchvision.models.resnet import BasicBlock, ResNet

import fastsparana.all as fs
from tests.suite import techniques
from tests.suite.exported import predict
from tests.suite.processes import run_module

pytestmark = pytest.mark.filterwarnings("ignore:.*(rewired|stopped before)")

CALLBACKS = techniques.CALLBACKS | {
    "gradients": fs.AvgGradientsCallback,
    "l1": fs.L1Callback,
    "separation": fs.SeparationCallback,
}
ENSEMBLES = techniques.ENSEMBLES | {"gradients"}
NAMES = ["ensemble", *(name for name in CALLBACKS if name != "sbp")]
CASES = [(task, name) for task in ("vision", "tabular") for name in NAMES] + [("clips", "sbp"), ("trees", "trees")]


def narrow_resnet(pretrained=False):
    model = ResNet(BasicBlock, [1, 1, 1, 1])
    model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
    return model


def image(i):
    return np.random.default_rng(i).integers(0, 100 + 150 * (i % 2), (16, 16, 3), dtype=np.uint8)


def parity(i):
    return i % 2


def vision(**options):
    block = DataBlock((ImageBlock, CategoryBlock), get_x=image, get_y=parity, splitter=IndexSplitter(range(8)))
    dls = block.dataloaders(range(40), bs=8, num_workers=0)
    return vision_learner(dls, narrow_resnet, pretrained=False, lin_ftrs=[16], **options), image(0)


def tabular(**options):
    sizes = np.random.default_rng(0).normal(size=40)
    table = pd.DataFrame({"size": sizes, "colour": list("rgby") * 10, "big": sizes > 0})
    columns = {"cat_names": ["colour"], "cont_names": ["size"], "y_names": "big", "y_block": CategoryBlock}
    dls = TabularDataLoaders.from_df(table, procs=[Categorify, Normalize], valid_idx=list(range(8)), bs=8, **columns)
    return tabular_learner(dls, layers=[16, 8], **options), table.iloc[0]


def build(task, name):
    if task in ("clips", "trees"):
        learn = techniques.build(name)
        return learn, learn.dls.valid.one_batch()[0] if task == "clips" else fs.Tree.parse("(3 (x MAX) (3 3))")
    make, cbs = {"vision": vision, "tabular": tabular}[task], [CALLBACKS[name]()] if name in CALLBACKS else []
    learn, item = make(metrics=accuracy, cbs=[] if name in ENSEMBLES else cbs)
    if name in ENSEMBLES:
        options = {"splitter": learn.splitter, "metrics": accuracy, "cbs": cbs, "learner_cls": type(learn)}
        learn = fs.ensemble_learner(learn.dls, partial(model_of, make), n=2, **options)
    if name in techniques.SPARSE:
        fs.sparsify(learn, 0.5)
    return techniques.quiet(learn), item


def model_of(make):
    return make()[0].model


def weights(learn):
    return {name: each.clone() for name, each in learn.model.state_dict().items()}


def parameters(learn):
    return {name: each.detach().clone() for name, each in learn.model.named_parameters()}


def differ(before, after):
    return any(not torch.equal(before[name], after[name]) for name in before)


def go_through_everything(learn):
    start = weights(learn)
    learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
    assert not differ(start, weights(learn))

    for fit in (
        partial(learn.fit_one_cycle, 2, 1e-2),
        partial(learn.fine_tune, 1, 1e-2),
        partial(learn.fit, 2, 1e-2, cbs=GradientAccumulation(2 * learn.dls.bs)),
    ):
        before = parameters(learn)  # BatchNorm's statistics would move with no training at all
        fit()
        assert differ(before, parameters(learn))
        assert np.isfinite(learn.final_record[:2]).all()

    saver = SaveModelCallback()
    learn.fit(2, 1e-2, cbs=saver)
    if "member_bests" in vars(saver):  # Each member of an ensemble has its own best epoch.
        assert learn.member_scores().valid_loss.tolist() == pytest.approx(saver.member_bests.tolist(), rel=1e-4)
    else:
        assert learn.validate()[0] == pytest.approx(saver.best, rel=1e-4)

    stopper = EarlyStoppingCallback(min_delta=1e9, patience=1)
    learn.fit(4, 1e-2, cbs=stopper)
    assert len(learn.recorder.values) == 2

    trained, predictions = weights(learn), learn.get_preds()[0]
    assert torch.equal(learn.get_preds()[0], predictions)
    assert not differ(trained, weights(learn))
    torch.testing.assert_close(predictions.sum(1), torch.ones(len(learn.dls.valid_ds)), check_dtype=False)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Takes a case through everything, once for both tests, and gives the folder of the exports."""
    folder = tmp_path_factory.mktemp("exports")

    @cache
    def run(task, name):
        torch.manual_seed(0)
        with chdir(tmp_path_factory.mktemp(name)):
            learn, item = build(task, name)
            go_through_everything(learn)
        learn.export(folder / f"{task}_{name}.pkl")
        torch.save((item, predict(learn, item)), folder / f"{task}_{name}.pt")
        return folder

    return run


@pytest.mark.parametrize(("task", "name"), CASES)
def test_a_callback_goes_through_everything(task, name, exported):
    assert (exported(task, name) / f"{task}_{name}.pkl").exists()


@pytest.mark.slow
def test_the_exports_predict_the_same_in_a_new_process(exported):
    (folder,) = {exported(*case) for case in CASES}
    run_module("tests.suite.exported", cwd=folder)
    assert len((folder / "checked.txt").read_text().split()) == len(CASES)
