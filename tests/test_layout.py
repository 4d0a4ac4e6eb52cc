"""The rules of nbs/architecture.ipynb, read off the source."""

import ast
import json
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROWS = [
    {"__main__"},
    {"demo"},
    {"all"},
    {"tabular"},
    {"ensemble", "sbp", "dropout", "pruning", "tree", "video"},
    {"averaging", "distributed", "sparse"},
    {"kernels"},
    {"core"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in sorted((ROOT / "fastsparana").rglob("*.py"))
    if path.stem not in ("__init__", "_modidx")
}


def imported_names(module, walk=ast.walk):
    """The full name of everything that `module` imports, by default also inside functions."""
    for node in walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{each.name}" for each in node.names)


def own_imports(module):
    return {each for name in imported_names(module) for each in (name, name.rpartition(".")[0]) if each in MODULES}


def part_of(module):
    return module.split(".")[1]


def row_of(module):
    return next(i for i, row in enumerate(ROWS) if part_of(module) in row)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def test_imports_point_down():
    imports = [(module, other) for module in MODULES for other in own_imports(module)]
    assert len(imports) > len(MODULES)
    assert [(a, b) for a, b in imports if part_of(a) != part_of(b) and row_of(a) >= row_of(b)] == []


def test_no_modules_import_each_other():
    order = TopologicalSorter({module: own_imports(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_the_torch_half_imports_without_fastai():
    half = {name for name in MODULES if re.match(r"\w+\.(kernels|sparse|core(?!\.learner))\.", name)}
    assert {other for module in half for other in own_imports(module)} <= half
    at_import = [name for module in half for name in imported_names(module, ast.iter_child_nodes)]
    assert "torch" in at_import and [name for name in at_import if name.startswith("fastai")] == []


def test_no_private_name_is_imported():
    names = [(module, name) for module in MODULES for name in imported_names(module)]
    assert [(module, name) for module, name in names if any(map(is_private, name.split(".")))] == []


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def test_private_attributes_are_read_in_their_own_file_alone():
    of_fastai = {"_call_one", "_with_events", "_split"}
    of_libraries = {"_replace", "_asdict", "_fields", "_make", "_new"}  # named tuples, and fastcore's L
    strays = []
    for module, tree in MODULES.items():
        allowed = {*defined_names(tree), *of_libraries, *(of_fastai if ".core.learner." in module else ())}
        read = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        strays += [(module, name) for name in read - allowed if is_private(name)]
    assert strays == []


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def prose_of(page):
    if page.suffix == ".md":
        return page.read_text("utf-8")
    cells = json.loads(page.read_text("utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


@pytest.mark.parametrize("pattern", ["*.md", "nbs/**/*.ipynb"])
def test_links_lead_to_files(pattern):
    pages = [page for page in ROOT.glob(pattern) if ".ipynb_checkpoints" not in page.parts]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", prose_of(page))]
    assert links
    assert [(page, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_sidebar_lists_pages_that_exist():
    pages = re.findall(r"- (\S+\.(?:ipynb|md))", (ROOT / "nbs/_quarto.yml").read_text("utf-8"))
    assert pages
    assert [page for page in pages if not (ROOT / "nbs" / page).exists()] == []
