"""Whether a table's first line holds names, as the lines under it show."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from daskload.formats.text.cells import kind_of
from daskload.formats.text.name_lists import counts_rows, looks_like_header

_FAR = 20  # a first line whose numbers are all this many times the largest below is no usual row
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_UNIT = re.compile(r" ?[(\[][^)\]]*[)\]]")
_NOTE_SIGN = re.compile(
    r": | \d+([-/.:]\d+)*(\W|$)|[a-z]\.$|\b(the|by|on|from|with|for|and|not|is|are|was|this|made"
    r"|created|generated|exported|saved|written|measured)\b",
    re.IGNORECASE,
)


class Row(NamedTuple):
    cells: list[str]
    quoted: list[bool]


def is_header(first: Row, body: Sequence[Row]) -> bool | None:
    """None if it could as well be a row. All rows are equally wide."""
    cells, numbers = first.cells, [str(number) for number in range(len(first.cells))]
    if cells == numbers:  # as pandas names columns that have no names
        return True if body and all(first.quoted) and not all(body[0].quoted) else None
    below = list(zip(*(row.cells for row in body[:20]), strict=True)) or [()] * len(cells)
    if not cells[0] and below[0] and (counts_rows(below[0]) or holds_text(below[0])):
        return True if len(cells) > 1 and all(cells[1:]) else _by_kinds(first, body, below)
    return None if cells == ["", *numbers[:-1]] else _by_kinds(first, body, below)


def holds_text(cells: Sequence[str]) -> bool:
    kinds = [kind_of(cell) for cell in cells]
    return 2 * kinds.count("text") > len(kinds) - kinds.count("missing")


def _by_kinds(first: Row, body: Sequence[Row], below: Sequence[Sequence[str]]) -> bool | None:
    """Text above numbers is a name. A number above numbers may be either, and so may text."""
    words, odd, numbers, n_missing, texts = 0, 0, list[int](), 0, list[int]()
    for place, (cell, column) in enumerate(zip(first.cells, below, strict=True)):
        kind = kind_of(cell)
        if not cell:
            continue
        if kind == "text" and holds_text(column):
            texts.append(place)
        elif kind == "missing":
            n_missing += 1
        elif kind == "text" and cell.lstrip("+-.")[:1].isdigit():
            odd += 1  # a name like 7SK, or a faulty number
        elif kind == "text":
            words += 1
        elif kind == "boolean" and body and "boolean" not in map(kind_of, column):
            words += 1  # a column that is called "true"
        else:
            numbers.append(place)
    n_others = len(numbers) + n_missing
    if words + odd > n_others and (words or (odd > 1 and body)):
        return True if body or not n_others else None
    if words or n_missing:
        return None
    if body and numbers and all(first.quoted[p] and not body[0].quoted[p] for p in numbers):
        return True
    if odd:
        return False if numbers or not body else None
    is_like_a_row = any(_is_like(first.cells[p], [row.cells[p] for row in body]) for p in texts)
    if not numbers:
        return not any(first.cells[p] in (row.cells[p] for row in body) for p in texts)
    names = [first.cells[place] for place in numbers]
    if _are_an_axis(names, [[row.cells[place] for place in numbers] for row in body[:20]]):
        return None
    is_titled = looks_like_header([first.cells[place] for place in texts])
    repeats = len(set(names)) < len(names) and not is_titled
    return False if not texts or is_like_a_row or repeats else None


def is_prose(names: Sequence[str], comment: str) -> bool:
    """Whether a comment reads like a note, though it splits into as many cells as a row has."""
    if not comment.startswith(("# ", "##")) or comment.startswith("# of "):
        return False
    phrases = [name for name in names if " " in _UNIT.sub("", name)]
    is_punctuated = bool(phrases) and (len(names) == 1 or bool(re.search(r"[,;] ", comment)))
    is_wordy = any(len(_UNIT.sub("", phrase).split()) > 2 for phrase in phrases)
    is_sentence = len(_UNIT.sub("", comment).split()) > 2 and bool(_NOTE_SIGN.search(comment))
    return is_punctuated or is_wordy or is_sentence or bool(re.search(r"\w ?= ?\w", comment))


def _are_an_axis(first: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Whether numbers stand apart from those below them, as wavelengths, years or ids would."""
    if len(first) < 2 or len(set(first)) < len(first):
        return False
    names = _numbers(first)
    rows = [row for row in map(_numbers, body) if len(row) == len(first)]
    if len(names) < len(first) or not rows:
        return False
    largest = max(abs(number) for row in rows for number in row)
    if 0 < _FAR * largest < min(names):
        return True
    if not _is_monotonic(names):
        return False
    if len(names) > 2 and 0 < 4 * largest < min(names):
        return True
    are_whole = [all(map(float.is_integer, row)) for row in (names, *rows)]
    if are_whole[0] and not any(are_whole[1:]) and (len(names) > 2 or min(names) >= 100):
        return True
    is_even = len({round(b - a, 6) for a, b in pairwise(names)}) == 1
    is_long = len(names) >= 8 or (is_even and len(names) >= (3 if min(names) >= 100 else 5))
    return is_long and not all(map(_is_monotonic, rows))


def _numbers(cells: Sequence[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if _PLAIN_NUMBER.fullmatch(cell)]


def _is_monotonic(numbers: Sequence[float]) -> bool:
    steps = [b - a for a, b in pairwise(numbers)]
    return min(steps) > 0 or max(steps) < 0


def _is_like(cell: str, column: Sequence[str]) -> bool:
    """It recurs, as a class does; or it is built like the rest, as cell1 is like cell2."""
    shapes = {re.sub(r"[A-Z]+", "A", re.sub(r"\d+", "0", each)) for each in [cell, *column]}
    return cell in column or (len(shapes) == 1 and "0" in shapes.pop())
