"""A wheel, an sdist and a git URL each give the whole package, which runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*args, **variables):
    run = subprocess.run([sys.executable, *args], env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    return run.stdout


def shipped(folder):
    return {
        path.relative_to(folder) for path in (folder / "fastsparana").rglob("*") if path.suffix in (".py", ".typed")
    }


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    source, dist = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("dist")
    shutil.copytree(ROOT / "fastsparana", source / "fastsparana", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    python("-m", "build", "--outdir", dist, source)
    return {"wheel": next(dist.glob("*.whl")), "sdist": next(dist.glob("*.tar.gz")), "git": f"git+{source.as_uri()}"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_installed_package_runs_the_demo(sources, kind, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, sources[kind])

    assert shipped(site) == shipped(ROOT)
    assert Path("fastsparana/py.typed") in shipped(site)
    assert python("-c", "import fastsparana; print(fastsparana.__file__)", PYTHONPATH=str(site)).startswith(str(site))
    assert "95% sparse" in python("-m", "fastsparana", "demo", "sparse", PYTHONPATH=str(site)).splitlines()[-1]
