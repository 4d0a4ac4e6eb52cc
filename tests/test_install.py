"""The sdist, and the wheel built from it, are whole and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*args, **variables):
    run = subprocess.run([sys.executable, *args], env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    return run.stdout


def shipped(folder):
    return {
        path.relative_to(folder) for path in (folder / "fastsparana").rglob("*") if path.suffix in (".py", ".typed")
    }


def test_the_built_package_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "fastsparana", source / "fastsparana", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--outdir", "dist", source)
    python("-m", "pip", "install", "--no-deps", "--target", site, *Path("dist").glob("*.whl"))

    assert shipped(site) == shipped(ROOT)
    assert Path("fastsparana/py.typed") in shipped(site)
    assert python("-c", "import fastsparana; print(fastsparana.__file__)", PYTHONPATH=str(site)).startswith(str(site))
    assert "95% sparse" in python("-m", "fastsparana", "demo", "sparse", PYTHONPATH=str(site)).splitlines()[-1]
