"""The examples of this manual and of the last release's run, and quoted messages exist."""

import ast
import gzip
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from field_tables import annotated_cells
from formats.test_tenx import write_folder
from helpers import ROOT, python
from manual import blocks_of, matches
from sklearn.datasets import dump_svmlight_file

import daskload

LAST_RELEASE = "26c77fa"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if any(block.runs for block in blocks_of(page))
]


def write_the_files_that_examples_name(folder, source):
    features, labels = source.features, source.labels
    shutil.copy(source.features_path, folder)
    shutil.copy(source.labels_path, folder)
    sp.save_npz(folder / "X.npz", features)
    (folder / "day-1.mtx.gz").write_bytes(gzip.compress(source.features_path.read_bytes()))
    for name in ("ids.txt", "day-1.ids"):
        (folder / name).write_text("3,17\n\n" * 500)
    for name in ("train.svm", "test.svm"):
        dump_svmlight_file(
            features.toarray(),
            labels.toarray(),
            str(folder / name),
            zero_based=False,
            multilabel=True,
        )
    events = {"vector": [[1.0, 0.0]], "site": ["a"], "age": [3], "price": [0.5]}
    pd.DataFrame(events | {"headline": ["b"], "n_clicks": [1]}).to_parquet(folder / "day-1.parquet")
    (folder / "train.txt").write_text("1 2 3\n0,2 1:0.5\n")
    for name in ("sample1", "sample2"):
        write_folder(folder / name, 40, is_new=True)
    pd.DataFrame({"words": [[1, 5]], "counts": [[2, 1]], "tags": [[0]]}).to_parquet(
        folder / "table.parquet"
    )
    annotated_cells(30).write_h5ad(folder / "cells.h5ad")
    pd.DataFrame({"a": np.ones(2), "class": [0, 1]}).to_csv(folder / "table.csv")
    (folder / "flowers.csv").write_text("length,species\n1.5,rose\n2,iris\n")
    (folder / "genes_by_cells.csv").write_text(",AAAC-1,AACG-1\nActb,0,3\n")


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.stem != "tutorial")) for p in PAGES],
    ids=lambda page: page.name,
)
def test_examples_run(page, source, tmp_path):
    follow(page, source, tmp_path)


def released_pages():
    """Lists the last release's pages, or none without git and the repository's history."""
    if not shutil.which("git"):
        return []
    command = ["git", "ls-tree", "-r", "--name-only", LAST_RELEASE, "README.md", "docs"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.split()
    # Extending is for contributors: its examples are private modules of that release.
    return [name for name in names if name.endswith(".md") and name != "docs/extending.md"]


@pytest.fixture(scope="module")
def released_manual(tmp_path_factory):
    command = ["git", "archive", LAST_RELEASE, "README.md", "docs", "pipelines"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    folder = tmp_path_factory.mktemp("manual")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    tutorial = folder / "docs/tutorial.md"  # which shows a new dataset's format and size
    text = tutorial.read_text().replace("(format 2,", "(format 3,")
    tutorial.write_text(text.replace("1.12 MB stored", "1.23 MB stored"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", released_pages())
def test_the_last_releases_examples_run(released_manual, name, source, tmp_path):
    if not any(block.runs for block in blocks_of(released_manual / name)):
        pytest.skip("has no examples")
    # Its scripts for text are gone, and the changelog says to keep a copy.
    checkout = released_manual if name == "docs/guides/text.md" else ROOT
    follow(released_manual / name, source, tmp_path, checkout)


def follow(page, source, tmp_path, checkout=ROOT):
    is_topic = page.parent.name != "guides" and page.stem not in ("README", "tutorial")
    if is_topic:
        write_the_files_that_examples_name(tmp_path, source)
        daskload.convert(tmp_path / "X.mtx", tmp_path / "data/train", labels=tmp_path / "Y.mtx")
    if page.stem == "extending":
        shutil.copytree(ROOT / "daskload", tmp_path / "daskload")
    (tmp_path / "pipelines").symlink_to(checkout / "pipelines")
    python(ROOT / "tests/manual.py", page, cwd=tmp_path)
    if is_topic:
        source.assert_stored_in(daskload.open_dataset(tmp_path / "data/train"))


@pytest.mark.parametrize(
    ("printed", "is_alike"),
    [
        ("12 rows in /a/b\nloss 0.52\n", True),
        ("13 rows in /a/b\nloss 0.50\n", False),
        ("12 rows in /a/b\nloss 0.70\n", False),
        ("12 rows in /a/b\nloss 0.50\nmore\n", False),
    ],
)
def test_shown_output_is_compared(printed, is_alike):
    assert matches("12 rows in ...\nloss 0.50\n", printed) == is_alike


def test_the_messages_that_troubleshooting_quotes_exist():
    code = " ".join(
        node.value
        for path in (ROOT / "daskload").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    cells = re.findall(r'^\| (".*?) \|', (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = re.findall(r'"(.*?)"', " ".join(cell for cell in cells if "from torch" not in cell))
    assert len(quoted) > 15
    assert not [message for message in quoted if message not in code]
