import subprocess
import sys
from pathlib import Path

import fastai.tabular.all
import fastai.text.all
import fastai.vision.all
import pytest
from fastai.basics import Datasets, Learner, tensor
from torch import nn

import fastsparana.all

DESIGN_NAMES = """
DataParallelEnsembleModule DPEMLoss dpemloss DPEMSynthDataset ensemble_learner EnsembleCallback AvgWeightsCallback
AvgGradientsCallback SWACallback EMACallback FGECallback SBPCallback stochastic_backprop DropoutCallback
DropConnectCallback BackdropCallback SparseLinear SparseConv2d sparsify to_sparse to_dense PruneCallback RigLCallback
SETCallback TrainSubsetCallback Tree read_trees TreeBlock NodeLabelsBlock TreeDataLoaders tree_learner root_accuracy
node_accuracy tabular_ensemble
"""

WATCH_THE_IMPORT = """
import sys
import fastai.tabular.all, fastai.text.all, fastai.vision.all, torch
from fastai.vision.all import Callback, DataLoader, DataLoaders, Learner, Optimizer, Recorder

def snapshot(owners):
    return {(owner.__name__, name): value for owner in owners for name, value in vars(owner).items()}

in_torch = [torch.Tensor, torch.nn.Module, torch.nn.Linear, torch.nn.functional]
in_fastai = [Callback, DataLoader, DataLoaders, Learner, Optimizer, Recorder]
torch_before, fastai_before, modules_before = snapshot(in_torch), snapshot(in_fastai), set(sys.modules)
random_before = torch.get_rng_state()

import fastsparana.all

torch_after, fastai_after = snapshot(in_torch), snapshot(in_fastai)
assert torch_after.keys() == torch_before.keys()
after = torch_after | fastai_after
changed = [key for key, value in (torch_before | fastai_before).items() if after[key] is not value]
assert not changed, changed
assert torch.equal(torch.get_rng_state(), random_before)
heavy = {"numba", "llvmlite", "triton", "timm", "nltk"} & (set(sys.modules) - modules_before)
assert not heavy, heavy
"""


def star_import(module):
    names = {}
    exec(f"from {module.__name__} import *", names)
    return names


def test_the_star_import_has_the_core_names():
    assert set(DESIGN_NAMES.split()) <= star_import(fastsparana.all).keys()


@pytest.mark.parametrize("application", [fastai.vision.all, fastai.text.all, fastai.tabular.all])
def test_the_star_import_shadows_nothing_of_fastai(application):
    ours, theirs = star_import(fastsparana.all), star_import(application)
    assert [name for name in ours.keys() & theirs.keys() if ours[name] is not theirs[name]] == []


def test_importing_only_adds_methods_and_loads_no_compiler():
    run = subprocess.run([sys.executable, "-c", WATCH_THE_IMPORT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_export_of_a_plain_learner_does_not_name_the_package():
    datasets = Datasets(range(8), [[tensor], [tensor]], splits=[[0, 1, 2, 3], [4, 5, 6, 7]])
    Learner(datasets.dataloaders(bs=2), nn.Linear(1, 1), nn.MSELoss()).export()
    assert b"fastsparana" not in Path("export.pkl").read_bytes()
