import os
import subprocess
import sys

import pytest


def demo(*args):
    command, on_cpu = [sys.executable, "-m", "fastsparana", "demo", *args], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=on_cpu, capture_output=True, text=True)


def test_help_names_the_demos_and_options():
    run = demo("--help")
    assert run.returncode == 0
    assert all(word in run.stdout for word in ("ensemble", "sbp", "sparse", "trees", "--out", "--sst"))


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


def test_all_four_learn_and_save_their_plots(tmp_path):
    run = demo("--out", "plots")
    assert run.returncode == 0, run.stderr
    rows = [line.split() for line in run.stdout.splitlines()[-8:]]
    assert [row[0] for row in rows[::2]] == ["ensemble", "sbp", "sparse", "trees"]
    for name, row in zip(("ensemble", "sbp", "sparse", "trees"), rows[1::2], strict=True):
        accuracy, _, _, _, memory = row[-5:]
        assert float(accuracy.rstrip("%")) > 75
        assert name in ("ensemble", "trees") or float(memory.rstrip("x")) < 0.6
        assert (tmp_path / "plots" / f"{name}.png").stat().st_size > 0
