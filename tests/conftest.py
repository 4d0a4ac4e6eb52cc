import os
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
import torch

matplotlib.use("Agg")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["standin", "cuda"], help="run tests/devices on this device")
    parser.addoption("--slow", action="store_true", help="also run the tests that are slow or download")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[each for each in items if each.get_closest_marker("slow")])
        items[:] = [each for each in items if not each.get_closest_marker("slow")]


def pytest_ignore_collect(collection_path, config):
    return (collection_path == Path(__file__).parent / "devices" and not config.getoption("device")) or None


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test starts seeded, in a folder of its own, and leaves no figure open."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("FASTSPARANA_DATA")
    if not folder:
        pytest.skip("FASTSPARANA_DATA is unset")
    return Path(folder)
