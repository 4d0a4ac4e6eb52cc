"""scripts/gpu.sh puts each part's tables in the manual."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = "| a | b |\n| --- | --- |\n| 1 | 2 |\n"


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("publish")


def test_each_part_of_the_script_replaces_its_own_tables_alone(publish):
    page = publish.PAGE.read_text("utf-8")
    parts = re.findall(r"publish\.py (\w+)", (ROOT / "scripts/gpu.sh").read_text("utf-8"))
    assert len(parts) == 4
    for caption in ("old", "new"):
        for part in parts:
            page = publish.with_tables(page, part, f"{caption} {part}", f"a progress bar\n{TABLE}")
    assert re.findall(r"(?s)<!-- (\w+) -->\n(.*?)\n<!-- end -->", page) == [(p, f"new {p}\n\n{TABLE}") for p in parts]


def test_a_run_without_a_table_changes_nothing(publish):
    with pytest.raises(SystemExit, match="no table"):
        publish.with_tables(publish.PAGE.read_text("utf-8"), "sparse", "caption", "Traceback")
