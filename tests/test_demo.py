import os
import subprocess
import sys

import pytest

from fastsparana.__main__ import DEMOS


def demo(*args):
    command, on_cpu = [sys.executable, "-m", "fastsparana", "demo", *args], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=on_cpu, capture_output=True, text=True)


def test_help_names_the_demos_and_options():
    run = demo("--help")
    assert run.returncode == 0
    assert all(word in run.stdout for word in (*DEMOS, "--out", "--sst"))


@pytest.mark.parametrize(
    ("args", "message"), [(["forests"], "no demo 'forests'"), (["sbp", "--sst", "x"], "trees demo")]
)
def test_wrong_arguments_are_named(args, message):
    run = demo(*args)
    assert run.returncode == 2
    assert message in run.stderr


def test_a_wrong_treebank_path_gets_one_line():
    run = demo("trees", "--sst", "no/such.zip")
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert "no/such.zip" in line


@pytest.mark.slow
def test_every_job_does_well_and_saves_its_plot_and_a_file_gets_no_progress_bars(tmp_path):
    run = demo("--out", "plots")
    assert run.returncode == 0, run.stderr
    assert len(run.stdout + run.stderr) < 4000
    tables, shrunk, trained = (
        [line.split() for line in each.splitlines()[2:]] for each in run.stdout.split("\n\n")[-3:]
    )
    assert all(float(ours[-2]) < float(theirs[-2]) for theirs, ours in zip(tables[::2], tables[1::2], strict=True))
    assert float(shrunk[2][1]) > 0.9 and float(shrunk[2][2]) < 0.2 * float(shrunk[0][2])
    assert [row[0] for row in trained[::2]] == ["ensemble", "sbp", "sparse", "trees"]
    for name, row in zip(("ensemble", "sbp", "sparse", "trees"), trained[1::2], strict=True):
        accuracy, _, _, _, memory = row[-5:]
        assert float(accuracy.rstrip("%")) > 75
        assert name in ("ensemble", "trees") or float(memory.rstrip("x")) < 0.6
    assert all((tmp_path / "plots" / f"{name}.png").stat().st_size > 0 for name in DEMOS)
