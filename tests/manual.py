"""Follows a page of the manual in the current folder: `python tests/manual.py PAGE`.

docs/development.md lists the comments that may come before a block. This needs only the standard
library, so that it also runs where daskload alone is installed.
"""

import contextlib
import io
import math
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_DECIMAL = r"\d+\.\d+"
_TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"


class Block(NamedTuple):
    note: str
    language: str
    text: str

    @property
    def runs(self):
        return self.language in ("python", "sh") and not self.note.startswith("not run: ")


def blocks_of(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text())]


def matches(shown, printed):
    pieces = re.split(rf"({_DECIMAL}|\.\.\.)", shown)
    pattern = "".join(
        re.escape(piece) if n % 2 == 0 else ".*?" if piece == "..." else f"({_DECIMAL})"
        for n, piece in enumerate(pieces)
    )
    found = re.fullmatch(pattern, printed, re.DOTALL)
    return bool(found) and all(
        math.isclose(float(a), float(b), rel_tol=0.05, abs_tol=0.03)
        for a, b in zip(re.findall(_DECIMAL, shown), found.groups(), strict=True)
    )


def run(block, names):
    """Returns what it printed."""
    if block.language == "sh":
        command = ["bash", "-ec", block.text]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(block.text, names)
    return printed.getvalue()


def has_what_it_needs(block):
    if not block.note.startswith("needs "):
        return True
    needed = block.note.removeprefix("needs ")
    return Path(needed).exists() if needed.endswith("/") else bool(find_spec(needed))


def follow(page):
    if "tutorial.md#1-make-some-data" in page.read_text():
        run(blocks_of(_TUTORIAL)[0], {})
    names, printed = {"__name__": "__main__"}, ""
    for block in blocks_of(page):
        if block.note == "output":
            if not matches(block.text, printed):
                raise SystemExit(f"{page} shows:\n{block.text}\nbut this was printed:\n{printed}")
        elif block.note.startswith("save as "):
            Path(block.note.removeprefix("save as ")).write_text(block.text)
        elif block.runs and has_what_it_needs(block):
            printed = run(block, names)


if __name__ == "__main__":
    sys.path[0] = os.getcwd()  # as in a user's session
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    follow(Path(sys.argv[1]))
