"""The site that `make docs` has built."""

import re

from helpers import ROOT
from public import PUBLIC

from daskload.cli.main import main

SITE = ROOT / "build/docs"


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in SITE.glob("reference/*.html"))
    assert not PUBLIC.keys() - set(re.findall(r'id="([\w.]+)"', pages))


def test_the_reference_has_every_command_and_flag():
    anchors = set(re.findall(r'id="([\w-]+)"', (SITE / "reference/commands.html").read_text()))
    for name, command in main.commands.items():
        flags = [p.opts[0].lstrip("-") for p in command.params if p.opts[0].startswith("--")]
        assert not {f"cmdoption-daskload-{name}-{flag}" for flag in flags} - anchors


def test_the_readmes_links_lead_somewhere():
    links = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    assert len(links) > 20
    assert not [link for link in links if not (ROOT / link).exists()]
