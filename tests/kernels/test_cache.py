"""The cache of compiled kernels never serves stale or damaged code, and no failure of it costs more than a compile."""

import re
import resource
import runpy
import sys
from pathlib import Path

import numba
import pytest

from fastsparana.kernels import jit

HELPER = """
from fastsparana.kernels.jit import helper
@helper
def step(): return {}
"""
KERNELS = """
from __future__ import annotations
import os, runpy
from fastsparana.kernels.jit import Native, jit
step = runpy.run_path(os.path.dirname(__file__) + "/helpers.py")["step"]
@jit
def called(x): return x + step()
@Native
def native(x: int) -> int: return x + step()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "helpers.py").write_text(HELPER.format(1))
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path


def run(folder):
    """As in a new process: what both kinds of kernel make of 10, and whether they came from the cache."""
    jit._sources_digest.cache_clear()
    kernels = runpy.run_path(str(folder / "kernels.py"), run_name=__name__)
    called, native = kernels["called"], kernels["native"]
    assert native.address
    (compiled,) = native._compiled
    results = called(10), compiled.ctypes(10)
    return *results, sum(called.stats.cache_hits.values()) + compiled.cache_hits


def test_a_change_to_a_helper_reaches_the_kernels_and_other_changes_cost_nothing(folder):
    assert run(folder) == (11, 11, 0)
    (folder / "on_cuda.py").write_text("import triton")
    assert run(folder) == (11, 11, 2)
    (folder / "helpers.py").write_text(HELPER.format(2))
    assert run(folder) == (12, 12, 0)
    assert len(list(folder.rglob("*.nbc"))) == 2


def test_kernels_import_only_what_the_digest_covers():
    root = Path(jit.__file__).parent
    for path in root.rglob("*.py"):
        if jit.NUMBA_SOURCE.search(path.read_bytes()):
            for source, names in re.findall(r"^from fastsparana\.kernels\.?(\S*) import (.*)", path.read_text(), re.M):
                place = root.joinpath(*source.split("."))
                for module in [place / name for name in names.split(", ")] if place.is_dir() else [place]:
                    assert module.parent in (root, path.parent), path
                    assert jit.NUMBA_SOURCE.search(module.with_suffix(".py").read_bytes()), path


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"H", b"I")])
def test_a_damaged_file_is_replaced(folder, damage):
    run(folder)
    for path in folder.rglob("*.nbc"):
        path.write_bytes(damage(path.read_bytes()))
    assert [run(folder), run(folder)] == [(11, 11, 0), (11, 11, 2)]


def test_a_full_disk_does_not_bring_back_old_code(folder):
    run(folder)
    (folder / "helpers.py").write_text(HELPER.format(2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        while_full = run(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert while_full == run(folder) == (12, 12, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the user's cache folder as on Linux")
def test_a_read_only_install_uses_the_users_cache_folder_or_none(folder, monkeypatch):
    # Permissions do not bind root, so files stand where the folders would have to be made.
    (folder / "__pycache__").touch()
    (folder / "no home").touch()
    for home, hits in (("home", 2), ("no home", 0)):
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / home))
        assert [run(folder), run(folder)] == [(11, 11, 0), (11, 11, hits)]
