"""The code is laid out as docs/architecture.md says."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT

PACKAGE = ROOT / "daskload"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
# These only gather public names from wherever they are defined.
FACADES = {"daskload", "daskload.__main__", "daskload.steps"}


def nodes_of(module):
    return ast.walk(ast.parse(MODULES[module].read_text()))


def imports_of(module):
    """All of them, also those within functions and under TYPE_CHECKING."""
    found = set()
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found


def layer_of(module):
    return module.split(".")[1]


def test_the_package_has_the_ten_documented_entries():
    entries = {layer_of(module) for module in MODULES.keys() - {"daskload", "daskload.__main__"}}
    assert len(LAYERS) == 10
    assert entries == set(LAYERS)


def test_imports_point_down_the_layers():
    upward = [
        (module, other)
        for module in MODULES.keys() - FACADES
        for other in imports_of(module) & MODULES.keys()
        if (
            layer_of(module) not in ("cli", "torch")
            if other in FACADES
            else LAYERS.index(layer_of(other)) < LAYERS.index(layer_of(module))
        )
    ]
    assert not upward


def test_no_imports_form_a_circle():
    TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()


@pytest.mark.parametrize(
    ("library", "layers"),
    [
        ("torch", {"torch"}),
        ("dask", {"jobs", "cli"}),
        ("distributed", {"jobs", "cli", "dashboard"}),
    ],
)
def test_large_libraries_stay_in_their_layers(library, layers):
    users = (m for m in MODULES if any(i.split(".")[0] == library for i in imports_of(m)))
    assert set(map(layer_of, users)) <= layers


def test_each_class_has_a_name_of_its_own():
    classes = (n for m in MODULES for n in nodes_of(m) if isinstance(n, ast.ClassDef))
    assert not [name for name, count in Counter(n.name for n in classes).items() if count > 1]


def test_nothing_walks_the_call_stack():
    pattern = re.compile(r"_getframe|currentframe|inspect\.stack|walk_stack|\.f_back\b")
    assert not [module for module, path in MODULES.items() if pattern.search(path.read_text())]


def test_the_gather_the_epoch_and_the_sort_treat_all_fields_alike():
    core = "schema", "rows", "row_set", "gather", "gather_kernels", "packed_matrix", "batch_buffers"
    paths = [PACKAGE / f"core/{name}.py" for name in core]
    paths += (PACKAGE / "jobs/sort").glob("*.py")
    know_labels = {"batch_schema", "mixing", "scipy_loader"}
    paths += (path for path in (PACKAGE / "loading").glob("*.py") if path.stem not in know_labels)
    assert not [p for p in paths if re.search(r"(?i:label)|builtin_fields", p.read_text())]


@pytest.mark.parametrize("page", ["architecture", "development", "extending"])
def test_the_files_that_contributors_are_sent_to_exist(page):
    text = re.sub(r"```.*?```", "", (ROOT / f"docs/{page}.md").read_text(), flags=re.S)
    paths = set(re.findall(r"`([\w/]+(?:\.py|/))`", text))
    assert len(paths) > 5
    folders = [ROOT, *(path for path in PACKAGE.rglob("*") if path.is_dir()), PACKAGE]
    missing = {path for path in paths if not any((each / path).exists() for each in folders)}
    assert missing <= {"build/"}
