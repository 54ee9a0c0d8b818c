"""The tutorial and the guides, outside the checkout, with only what a user would install."""

import subprocess
import sys

import pytest
from helpers import ROOT

# Each page, with what it tells the reader to install besides.
PAGES = {
    "tutorial": [],
    "guides/text": [],
    "guides/clicks": ["torchmetrics"],
    "guides/in_place": [],
    "guides/daily": [],
    "guides/cells": ["daskload[anndata]", "anndata"],
}

pytestmark = pytest.mark.timeout(1200)


def call(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def install(python, *wanted):
    call(
        python,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        *wanted,
        cwd=python.parent,
    )


@pytest.fixture(scope="module", params=["wheel", "git"])
def python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    url = f"git+file://localhost{ROOT}"  # older pips refuse a URL without a host
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    python, wanted = folder / "env/bin/python", f"daskload @ {url}"
    if request.param == "wheel":
        call(python, "-m", "pip", "wheel", "-q", "--no-deps", url, cwd=folder)
        [wanted] = folder.glob("*.whl")
    install(python, wanted)
    return python


@pytest.mark.parametrize("page", PAGES)
def test_it_works_as_typed(python, page, tmp_path):
    if PAGES[page]:
        install(python, *PAGES[page])
    call(python, ROOT / "tests/manual.py", ROOT / f"docs/{page}.md", cwd=tmp_path)
