"""The runs behind `stored/release_0.1.tar.xz`, written with the names that every release keeps.

The archive was made once, with release 0.1 on the path, by `python stored_runs.py release_0.1`. A later release gets an
archive of its own. The files name no test module and hold no byte code, so they outlive both.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir
from copy import deepcopy
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.callback.schedule import SchedCos
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.block import CategoryBlock
from fastai.data.core import DataLoaders, TfmdLists
from fastai.data.load import DataLoader
from fastai.layers import Lambda, TimeDistributed
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat, MSELossFlat
from fastai.metrics import accuracy
from fastai.optimizer import SGD, Adam, Lamb, OptimWrapper, ranger
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, TabularModel
from fastai.torch_core import set_seed
from fastcore.basics import noop
from torch import nn

import fastsparana.all as fs
from fastsparana.demo.clips import ClipModel

EPOCHS, SAVED_EPOCHS = 4, 2
TREES = [
    "(2 (1 (0 not) (1 a)) (2 (2 good) (1 film)))",
    "(0 (1 a) (0 (0 bad) (1 film)))",
    "(2 (2 good) (2 (2 fine) (1 plot)))",
    "(0 (0 (1 a) (0 dull)) (1 plot))",
    "(1 (1 a) (1 film))",
    "(2 (0 not) (0 (0 bad) (0 dull)))",
]


def items(count, shape):
    x = torch.from_numpy(np.random.RandomState(count).randn(count, *shape)).float()
    return TfmdLists(list(zip(x, x.flatten(1)[:, :3].argmax(1), strict=True)), [])


def tensor_dls(*shape):
    return DataLoaders(DataLoader(items(24, shape), bs=8), DataLoader(items(10, shape), bs=10))


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def normed():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def convnet():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))


def recurrent():
    return nn.Sequential(nn.GRU(6, 4, batch_first=True), Lambda(itemgetter(0)), nn.Flatten(), nn.Linear(16, 3))


def framewise():
    return nn.Sequential(TimeDistributed(nn.Sequential(nn.Linear(6, 4), nn.Tanh())), nn.Flatten(), nn.Linear(16, 3))


def clip_model():
    return ClipModel(3, width=2)


SHAPES = {convnet: (2, 4, 4), recurrent: (4, 6), framewise: (4, 6), clip_model: (4, 1, 8, 8)}


def options(cbs, given):
    usual = {"loss_func": CrossEntropyLossFlat(), "opt_func": partial(SGD, mom=0.9), "metrics": accuracy}
    return usual | ({} if "lrs" in given else {"lr": 0.05}) | {"cbs": list(cbs)} | given


def single(*cbs, model=mlp, **given):
    return Learner(tensor_dls(*SHAPES.get(model, (6,))), model(), **options(cbs, given))


def ensemble(*cbs, model=mlp, **given):
    return fs.ensemble_learner(tensor_dls(*SHAPES.get(model, (6,))), model, n=2, **options(cbs, given))


def by_hand(*cbs):
    "An ensemble in an ordinary Learner, whose callbacks imply or displace one another."
    return Learner(tensor_dls(6), fs.DataParallelEnsembleModule(2, mlp), **options(cbs, {}))


def side_by_side(loss_func, *cbs):
    dls = DataLoaders(*(DataLoader(fs.DPEMSynthDataset(n, bs=8), bs=8) for n in (3, 1)))
    model = fs.DataParallelEnsembleModule(2, partial(nn.Linear, 1, 1))
    return Learner(dls, model, loss_func=loss_func, opt_func=SGD, lr=0.05, cbs=list(cbs))


def table():
    sizes = np.random.RandomState(0).randn(32)
    return pd.DataFrame({"size": sizes, "colour": list("rgby") * 8, "big": np.where(sizes > 0, "yes", "no")})


def tabular():
    columns = {"cat_names": ["colour"], "cont_names": ["size"], "y_names": "big", "y_block": CategoryBlock}
    dls = TabularDataLoaders.from_df(
        table(), procs=[Categorify, Normalize], valid_idx=list(range(8)), bs=8, shuffle=False, **columns
    )
    return fs.ensemble_learner(dls, partial(TabularModel, [(5, 2)], 1, 2, [4]), n=2, opt_func=SGD, lr=0.05)


def tree_dls(**given):
    trees = [fs.Tree.parse(each) for each in TREES]
    return fs.TreeDataLoaders.from_trees(trees, trees[:4], trees[2:], bs=2, shuffle=False, **given)


def trees(cell, *cbs, **given):
    metrics = [fs.root_accuracy, fs.node_accuracy]
    return fs.tree_learner(tree_dls(**given), cell, 4, 3, dropout=0, emb_dropout=0, metrics=metrics, cbs=list(cbs))


def tree_ensemble():
    dls = tree_dls()
    modelfn = partial(fs.tree_model, dls, "lstm", 4, 3, dropout=0, emb_dropout=0)
    return fs.ensemble_learner(dls, modelfn, n=2, **fs.tree_learner_args("lstm", metrics=fs.node_accuracy))


def sparse(learn):
    fs.sparsify(learn, 0.5, distribution="uniform")
    return learn


def pruned(learn):
    fs.prune(learn, 0.5)
    return learn


def subset_of_second_task():
    learn = single(fs.TrainSubsetCallback(0.25, also="2.bias"))
    quiet(learn).fit(1)
    learn.train_subset.next_task()
    return learn


# Runs that draw no random number once the model is built, so that any release must train them alike.
EXACT = {
    "ensemble": lambda: ensemble(GradientClip(0.5), model=normed, opt_func=Adam),
    "ensemble_sweep": lambda: ensemble(lrs=[0.02, 0.05], wds=[0.0, 0.1], opt_func=Lamb),
    "ensemble_loop": lambda: ensemble(model=convnet, backend="loop"),
    "ensemble_recurrent": lambda: ensemble(model=recurrent),
    "ensemble_tabular": tabular,
    "ensemble_implied": lambda: by_hand(fs.AvgWeightsCallback(every=2)),
    "ensemble_displaced": lambda: by_hand(fs.AvgGradientsCallback(), fs.EnsembleCallback(wds=[0.0, 0.1])),
    "ensemble_side_by_side": lambda: side_by_side(MSELossFlat(), fs.EnsembleCallback()),
    "ensemble_loss_alone": lambda: side_by_side(fs.DPEMLoss(MSELossFlat())),
    "ensemble_loss_function": lambda: side_by_side(partial(fs.dpemloss, lossfn=nn.MSELoss())),
    "average_weighted": lambda: ensemble(fs.AvgWeightsCallback("epoch", weights=[1, 3]), lrs=[0.02, 0.05]),
    "average_papa": lambda: ensemble(fs.AvgWeightsCallback(2, rule=fs.PAPA(0.8)), lrs=[0.02, 0.05]),
    "average_diloco": lambda: ensemble(fs.AvgWeightsCallback(2, rule=fs.DiLoCo(0.5)), lrs=[0.02, 0.05]),
    "fge": lambda: single(fs.FGECallback(cycle=1)),
    "fge_ensemble": lambda: ensemble(fs.FGECallback(0.1, 0.01, cycle=1)),
    "swa": lambda: single(fs.SWACallback(0.25, lr=0.02), model=normed),
    "ema": lambda: single(fs.EMACallback(0.7, warmup=True), opt_func=partial(OptimWrapper, opt=torch.optim.AdamW)),
    "sparse": lambda: sparse(single(model=convnet, opt_func=ranger, metrics=fs.SparsityMetric())),
    "sparse_ensemble": lambda: sparse(ensemble(fs.RigLCallback(every=2), fs.EMACallback(0.7, warmup=False))),
    "masked": lambda: pruned(single(model=convnet, opt_func=Adam)),
    "masked_ensemble": lambda: pruned(ensemble()),
    "prune": lambda: single(fs.PruneCallback(0.75, schedule=SchedCos), GradientAccumulation(16), opt_func=Adam),
    "prune_rewind": lambda: single(fs.PruneCallback([0.5, 0.25], score="gradient", rewind=0.1, scope="layer")),
    "prune_sparse": lambda: sparse(single(fs.PruneCallback(0.75, layers="0"))),
    "rigl": lambda: sparse(single(fs.RigLCallback(every=2))),
    "subset": subset_of_second_task,
    "subset_given": lambda: sparse(single(fs.TrainSubsetCallback(mask={"0": torch.arange(48).view(8, 6) % 3 == 0}))),
    "penalty": lambda: single(fs.L1Callback(0.01, layers="0")),
    "separation": lambda: single(fs.SeparationCallback()),
    "sbp_whole": lambda: single(fs.SBPCallback(1.0), model=framewise, splitter=fs.sbp_splitter),
    **{f"tree_{cell}": partial(trees, cell) for cell in ("rnn", "rntn", "lstm", "child_sum")},
    "tree_clipped": lambda: trees("rnn", GradientClip(0.5), block=fs.TreeBlock(binarize=True, min_freq=2)),
    "tree_ensemble": tree_ensemble,
}
RANDOM = {
    **{f"ensemble_{mode}": partial(ensemble, data=mode) for mode in ("shuffle", "shard", "bootstrap", "kfold")},
    "ensemble_sources": lambda: ensemble(fs.AvgWeightsCallback(2, rule="weighted"), data=sources()),
    "sbp": lambda: single(fs.SBPCallback(0.5, sampler="diverse_feature", rescale=True), model=clip_model),
    "dropout": lambda: single(fs.DropoutCallback({"2": 0.3})),
    "dropconnect": lambda: single(fs.DropConnectCallback([0.3, 0.1])),
    "backdrop": lambda: single(fs.BackdropCallback(0.3)),
    "set": lambda: sparse(single(fs.SETCallback(every="epoch"))),
}
RUNS = EXACT | RANDOM
# Exports that a callback wrote while the fit ran, or that were written inside `distributed_ctx`.
MID_FIT = ["ensemble", "average_diloco", "fge", "prune", "rigl", "subset", "penalty", "sbp_whole", "tree_clipped"]
ON_RANKS = ["swa", "average_papa"]
# Plain Learners taken from an ensemble.
TAKEN = {"member": "ensemble_tabular", "tree_member": "tree_ensemble", "soup": "average_papa"}


def sources():
    return [items(16, (6,)), items(24, (6,))]


def quiet(learn):
    learn.logger = noop
    return learn.remove_cb(learn.progress) if hasattr(learn, "progress") else learn


def build(name):
    set_seed(0)
    return quiet(RUNS[name]())


def predictions(learn, name):
    "On new data, through the Learner's own transforms where it has any."
    if name.startswith("tree"):
        return learn.get_preds(dl=learn.dls.test_dl([fs.Tree.parse(each) for each in TREES]))[0].as_subclass(
            torch.Tensor
        )
    if name == "ensemble_tabular":
        return learn.get_preds(dl=learn.dls.test_dl(table()))[0].as_subclass(torch.Tensor)
    return learn.get_preds(dl=build(name).dls.valid)[0].as_subclass(torch.Tensor)


def trained_on(learn, name):
    learn.dls = build(name).dls
    if name == "ensemble_sources":  # an export holds none
        learn.add_cb(fs.EnsembleCallback(sources()))
    learn.fit(SAVED_EPOCHS)
    return learn


def resumed(name, folder):
    learn = build(name)
    learn.model_dir = folder
    learn.load(name).fit(EPOCHS, start_epoch=SAVED_EPOCHS)
    return learn


def store_run(name, expected):
    def half_way(callback):
        if callback.epoch == SAVED_EPOCHS - 1:
            learn.save(Path(name).resolve())

    learn = build(name)
    learn.fit(EPOCHS, cbs=type("Last", (Callback,), {"order": 61})(after_epoch=half_way))
    store_export(learn, name, name, expected)
    expected[name]["resumed"] = predictions(resumed(name, "."), name)
    return learn


def store_export(learn, file, name, expected):
    if learn is not None:
        learn.export(f"{file}.pkl")
    expected[file] = {
        "predictions": predictions(load_learner(f"{file}.pkl"), name),
        "trained_on": predictions(trained_on(load_learner(f"{file}.pkl"), name), name),
    }


def store_mid_fit(name, expected):
    def export(when, callback):
        if callback.train_iter == (4 if when == "batch" else 9) and not Path(f"{name}.after_{when}.pkl").exists():
            with learn.removed_cbs([callback]):
                learn.export(f"{name}.after_{when}.pkl")

    learn = build(name)
    last = type("Last", (Callback,), {"order": 61})
    learn.fit(EPOCHS, cbs=last(after_batch=lambda cb: export("batch", cb), after_epoch=lambda cb: export("epoch", cb)))
    for when in ("batch", "epoch"):
        store_export(None, f"{name}.after_{when}", name, expected)


def export_on_ranks():
    for name in ON_RANKS:
        learn = build(name)
        with learn.distributed_ctx():
            learn.fit(EPOCHS)
            learn.export(f"{name}.on_ranks.pkl" if os.environ.get("LOCAL_RANK") == "0" else os.devnull)


def store_everything():
    expected = {}
    learners = {name: store_run(name, expected) for name in RUNS}
    for name in MID_FIT:
        store_mid_fit(name, expected)
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29611", __file__]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *launch], check=True)
    for name in ON_RANKS:
        file = f"{name}.on_ranks"  # 0.1 cannot train these on outside the context
        expected[file] = {"predictions": predictions(load_learner(f"{file}.pkl"), name)}
    for kind, name in TAKEN.items():
        plain = learners[name].averaged() if kind == "soup" else learners[name].member(1)
        store_export(quiet(plain), f"{name}.{kind}", name, expected)
    for name in ("ensemble", "ensemble_recurrent", "sparse", "masked", "tree_lstm"):
        torch.save(learners[name].model, f"{name}.model")
    for name in ("subset_given", "ensemble"):
        base = build(name).model
        torch.save(deepcopy(base.state_dict()), f"{name}.base")
        fs.WeightPatch(base, learners[name]).save(f"{name}.patch")
    torch.save(expected, "expected.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "LOCAL_RANK" in os.environ:
        export_on_ranks()
    else:
        archive = os.path.abspath(sys.argv[1])
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            store_everything()
            shutil.rmtree("models", ignore_errors=True)
            shutil.make_archive(archive, "xztar")
