"""What users stored with release 0.1 opens whole: exported Learners, pickled models, checkpoints and patches."""

import io
import pickle
import pickletools
import shutil
import sys
import zipfile
from functools import partial
from importlib import import_module
from pathlib import Path

import cloudpickle
import pytest
import torch
from fastai.learner import load_learner

import fastsparana.all as fs
from tests.suite import stored_runs as runs
from tests.suite import techniques
from tests.suite.processes import run_module

pytestmark = pytest.mark.filterwarnings("ignore:.*(load_learner|rewired|stopped before|did not start from)")

STORED = Path(__file__).with_name("stored")
EXPORTS = [
    *runs.RUNS,
    *(f"{name}.after_{when}" for name in runs.MID_FIT for when in ("batch", "epoch")),
    *(f"{name}.on_ranks" for name in runs.ON_RANKS),
    *(f"{name}.{kind}" for kind, name in runs.TAKEN.items()),
]
if sys.version_info[:2] != (3, 11):
    EXPORTS.remove("rigl.after_batch")  # 0.1 left byte code in it
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(STORED / "release_0.1.tar.xz", folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return torch.load(folder / "expected.pt", weights_only=True)


def paths_in(file):
    """The module and name of each class or function of this package that a saved file names."""
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    named = {tuple(text.split()) for opcode, text, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    return {(module, name) for module, name in named if module.startswith("fastsparana")}


def assert_only_todays_paths(file):
    for module, name in paths_in(file):
        assert name in vars(import_module(module)), (module, name)
        assert "migration" not in module, name


@pytest.mark.parametrize("file", EXPORTS)
def test_an_export_predicts_the_same_exports_again_and_trains_on(folder, expected, file):
    name, learn = file.partition(".")[0], load_learner(folder / f"{file}.pkl")
    learn.export("again.pkl")
    assert_only_todays_paths("again.pkl")
    assert_close(runs.predictions(learn, name), expected[file]["predictions"])

    trained = runs.predictions(runs.trained_on(load_learner("again.pkl"), name), name)
    assert trained.isfinite().all()
    assert not torch.allclose(trained, expected[file]["predictions"])
    if name in runs.EXACT and "trained_on" in expected[file]:
        assert_close(trained, expected[file]["trained_on"])


def attributes_in(learn):
    """The attributes of the Learner and of this package's objects in it, but for those that their class has too."""
    found = set()

    class Walk(cloudpickle.Pickler):
        def persistent_id(self, value):
            kind = type(value)
            if value is learn or (kind.__module__.startswith("fastsparana") and hasattr(value, "__dict__")):
                found.update(f"{kind.__name__}.{name}" for name in vars(value) if not hasattr(kind, name))
            return "tensor" if torch.is_tensor(value) else None

    Walk(io.BytesIO()).dump(learn)
    return found


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_loaded_export_has_the_attributes_and_orders_of_one_made_today(folder, name):
    learn = runs.build(name)
    learn.fit(runs.EPOCHS)
    learn.export("today.pkl")
    today, old = load_learner("today.pkl"), load_learner(folder / f"{name}.pkl")
    for each in (today, old):  # a callback may set some attributes as it runs
        runs.trained_on(each, name)
    assert attributes_in(old) - {"DPEMLoss._latest"} == attributes_in(today)  # which nothing reads
    assert [(type(each), each.order) for each in old.cbs] == [(type(each), each.order) for each in today.cbs]
    for stored, new in zip(old.cbs, today.cbs, strict=True):
        for key, value in vars(new).items() if new is not today.recorder else ():
            if isinstance(value, bool | int | float | str) and not key.startswith("_"):
                assert getattr(stored, key) == value, key


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_checkpoint_resumes_as_it_did(folder, expected, name):
    learn = runs.build(name)
    learn.model_dir, stored = folder, torch.load(folder / f"{name}.pth", weights_only=False)
    torch.testing.assert_close(learn.load(name).model.state_dict(), stored["model"], rtol=0, atol=0)
    predictions = runs.predictions(runs.resumed(name, folder), name)
    assert predictions.isfinite().all()
    if name in runs.EXACT:
        assert_close(predictions, expected[name]["resumed"])


@pytest.mark.parametrize("name", ["ensemble", "ensemble_recurrent", "sparse", "masked", "tree_lstm"])
def test_a_pickled_model_opens_without_a_learner(folder, name):
    model, exported = torch.load(folder / f"{name}.model", weights_only=False), load_learner(folder / f"{name}.pkl")
    x = runs.build(name).dls.valid.one_batch()[0]
    torch.testing.assert_close(model.eval()(x), exported.model.eval()(x), rtol=0, atol=0)
    model.train()(x).square().sum().backward()
    for parameter in model.parameters():
        assert parameter.grad is not None
        assert name != "masked" or not parameter.grad[parameter == 0].any()
    torch.save(model, "again.pt")
    assert_only_todays_paths("again.pt")


@pytest.mark.parametrize("name", ["subset_given", "ensemble"])
def test_a_patch_applies_and_comes_off(folder, name):
    model, base = runs.build(name).model, torch.load(folder / f"{name}.base", weights_only=True)
    model.load_state_dict(base)
    with fs.WeightPatch.load(folder / f"{name}.patch").applied(model):
        tuned = load_learner(folder / f"{name}.pkl").model.state_dict()
        torch.testing.assert_close(model.state_dict(), tuned, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), base, rtol=0, atol=0)


def reachable_names():
    rows = [line.split() for line in (STORED / "names_0.1.txt").read_text().splitlines() if not line.startswith("#")]
    return {(f"fastsparana.{module}", name) for module, *names in rows for name in names}


def test_every_name_that_a_file_can_hold_resolves(folder):
    assert set().union(*map(paths_in, folder.glob("*.pkl"))) <= reachable_names()
    missing = []
    for module, name in sorted(reachable_names()):
        try:
            found = pickle.Unpickler(io.BytesIO(f"\x80\x04c{module}\n{name}\n.".encode("latin-1"))).load()
        except (ImportError, AttributeError):
            missing.append(f"{module} {name}")
        else:
            assert name not in fs.__all__ or found is getattr(fs, name)
    assert missing == []


def test_a_users_subclass_keeps_its_own_attributes(folder):
    class Mine(fs.EMACallback):
        pass

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Mine if name == "EMACallback" else super().find_class(module, name)

    module = type("module", (), {"Unpickler": Unpickler})
    (callback,) = (each for each in load_learner(folder / "ema.pkl", pickle_module=module).cbs if type(each) is Mine)
    assert (callback.decay, callback.warmup) == (0.7, True)


@pytest.mark.slow
def test_exports_open_in_a_process_that_has_not_imported_the_package(folder, expected, tmp_path):
    for name in ("average_papa", "swa.on_ranks", "fge", "sbp", "masked", "rigl", "dropout", "tree_lstm"):
        shutil.copy(folder / f"{name}.pkl", tmp_path)
        x, predictions = runs.build(name.partition(".")[0]).dls.valid.one_batch()[0], expected[name]["predictions"]
        torch.save((runs.TREES[0], predictions[0]) if "tree" in name else (x, predictions), f"{name}.pt")
    run_module("tests.suite.exported", "--apart", cwd=tmp_path)
    assert len((tmp_path / "checked.txt").read_text().split()) == 8


@pytest.mark.parametrize("name", ["dense_v1", "sparse_v1", "ensemble_v1"])
def test_an_export_with_many_callbacks_predicts_the_same_and_trains_on(name):
    learn, dls = load_learner(STORED / f"{name}.pkl"), techniques.clip_dls()
    expected = torch.load(STORED / "predictions.pt", weights_only=True)[name]
    torch.testing.assert_close(learn.get_preds(dl=dls.valid)[0], expected, rtol=1e-5, atol=1e-6)
    learn.dls = dls
    learn.fit(4)
    assert not torch.allclose(learn.get_preds()[0], expected)
