"""The docstrings explain every public name and keyword, and their examples run."""

import doctest
import importlib
import inspect
import re
from functools import cached_property

import click
import pytest
from helpers import ROOT
from manual import blocks_of
from public import PUBLIC

from daskload.cli.main import main

# Users get these from daskload, and never call their constructors.
NOT_CONSTRUCTED = {"Dataset", "Stats", "SparseBatch", "Step"}
NOT_CONSTRUCTED |= {"FieldInfo", "LoaderStats", "Mixture", "ScipyBatch", "Tagger"}


def keywords_of(name):
    thing = PUBLIC[name]
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if not callable(thing) or is_error or name.rpartition(".")[2] in NOT_CONSTRUCTED:
        return set()
    hidden = {"self", "state"} if name.startswith("daskload.steps.") else {"self"}
    return {each for each in inspect.signature(thing).parameters if each[0] != "_"} - hidden


def explained(name):
    """Under Args, or by saying that they are "as in" another call."""
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    listed = re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE)
    found = set(re.findall(r"^    (\w+): \S", listed[1] if listed else "", re.MULTILINE))
    for other in re.findall(r"(?:are|is)\s+as\s+in\s+`([\w.]+)`", text):
        sibling = f"{name.rpartition('.')[0]}.{other}"
        found |= explained(
            next(n for n in (other, sibling, f"daskload.torch.{other}") if n in PUBLIC)
        )
    return found


def test_every_public_name_and_keyword_is_explained():
    assert len(PUBLIC) > 150
    assert not [name for name, thing in PUBLIC.items() if not thing.__doc__]
    assert not {name: left for name in PUBLIC if (left := keywords_of(name) - explained(name))}


def test_no_property_has_a_colon_in_its_first_line():
    """Sphinx would take what stands before it for the property's type."""
    first_lines = {
        name: inspect.getdoc(thing).splitlines()[0]
        for name, thing in PUBLIC.items()
        if isinstance(thing, property | cached_property)
    }
    assert not [name for name, line in first_lines.items() if ":" in re.sub("`.*?`", "", line)]


def test_every_command_and_flag_is_explained():
    for command in main, *main.commands.values():
        assert command.help
        assert not [p.name for p in command.params if isinstance(p, click.Option) and not p.help]


def examples():
    for path in sorted((ROOT / "daskload").rglob("*.py")):
        if ">>>" in path.read_text():
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            found = doctest.DocTestFinder().find(importlib.import_module(name))
            yield from (each for each in found if each.examples)


@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_a_docstrings_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "Example:" in example.docstring:  # it is in the reference, and has only what that sets up
        example.globs = {}
        exec(blocks_of(ROOT / "docs/reference/index.md")[0].text, example.globs)
    assert doctest.DocTestRunner().run(example).failed == 0
