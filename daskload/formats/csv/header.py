"""Decides whether a table's first line is a header, by comparing it with the rows under it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from daskload.formats.text.cells import counts_rows, kind_of
from daskload.formats.text.delimited import Row
from daskload.formats.text.name_lists import looks_like_header

_FAR = 20  # a first line whose numbers are all this many times the largest below is no usual row
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_UNIT = re.compile(r" ?[(\[][^)\]]*[)\]]")
_NOTE_SIGN = re.compile(
    r": | \d+([-/.:]\d+)*(\W|$)|[a-z]\.$|\b(the|by|on|from|with|for|and|not|is|are|was|this|made"
    r"|created|generated|exported|saved|written|measured)\b",
    re.IGNORECASE,
)


def is_header(first: Row, body: Sequence[Row]) -> bool | None:
    """Decides whether `first` holds names; None if it could as well be a row.

    All rows must be equally wide.
    """
    cells = first.cells
    numbers = [str(number) for number in range(len(cells))]
    if cells == numbers:  # as pandas names columns that have no names
        is_quoted_alone = body and all(first.quoted) and not all(body[0].quoted)
        return True if is_quoted_alone else None
    columns = list(zip(*(row.cells for row in body[:20]), strict=True)) or [()] * len(cells)
    if not cells[0] and columns[0] and (counts_rows(columns[0]) or holds_text(columns[0])):
        if len(cells) > 1 and all(cells[1:]):  # only the corner above the row names is empty
            return True
    elif cells == ["", *numbers[:-1]]:
        return None
    return _is_header_by_kinds(first, body, columns)


def is_prose(names: Sequence[str], comment: str) -> bool:
    """Checks whether a comment reads like a note, though it has as many cells as a row."""
    if not comment.startswith(("# ", "##")) or comment.startswith("# of "):
        return False
    phrases = [name for name in names if " " in _UNIT.sub("", name)]
    is_punctuated = bool(phrases) and (len(names) == 1 or bool(re.search(r"[,;] ", comment)))
    is_wordy = any(len(_UNIT.sub("", phrase).split()) > 2 for phrase in phrases)
    is_sentence = len(_UNIT.sub("", comment).split()) > 2 and bool(_NOTE_SIGN.search(comment))
    return is_punctuated or is_wordy or is_sentence or bool(re.search(r"\w ?= ?\w", comment))


def holds_text(cells: Sequence[str]) -> bool:
    """Checks whether most of the cells that are not missing are text."""
    kinds = [kind_of(cell) for cell in cells]
    return 2 * kinds.count("text") > len(kinds) - kinds.count("missing")


def starts_like_a_number(cell: str) -> bool:
    return cell.lstrip("+-.")[:1].isdigit()


def _is_header_by_kinds(
    first: Row, body: Sequence[Row], columns: Sequence[Sequence[str]]
) -> bool | None:
    """Lets the cells vote. A word above numbers is a name; other cells may be names or values."""
    n_words = n_odd = n_missing = 0
    numbers: list[int] = []  # the places of numbers
    texts: list[int] = []  # the places of text above text
    for place, (cell, column) in enumerate(zip(first.cells, columns, strict=True)):
        if not cell:
            continue
        kind = kind_of(cell)
        if kind == "text" and holds_text(column):
            texts.append(place)
        elif kind == "missing":
            n_missing += 1
        elif kind == "text" and starts_like_a_number(cell):
            n_odd += 1  # a name like 7SK, or a faulty number
        elif kind == "text":
            n_words += 1
        elif kind == "boolean" and body and "boolean" not in map(kind_of, column):
            n_words += 1  # a column that is called "true"
        else:
            numbers.append(place)

    n_values = len(numbers) + n_missing
    if n_words + n_odd > n_values and (n_words or (n_odd > 1 and body)):
        return True if body or not n_values else None
    if n_words or n_missing:
        return None
    if body and numbers and all(first.quoted[p] and not body[0].quoted[p] for p in numbers):
        return True
    if n_odd:
        return False if numbers or not body else None
    if not numbers:  # all is text, and a name does not recur in its column
        return not any(first.cells[p] in (row.cells[p] for row in body) for p in texts)
    return None if _may_numbers_be_names(first, body, numbers, texts) else False


def _may_numbers_be_names(
    first: Row, body: Sequence[Row], numbers: Sequence[int], texts: Sequence[int]
) -> bool:
    """Judges a first line that has numbers above numbers, and perhaps text above text."""
    names = [first.cells[place] for place in numbers]
    if _are_an_axis(names, [[row.cells[place] for place in numbers] for row in body[:20]]):
        return True
    if not texts or any(_is_like(first.cells[p], [row.cells[p] for row in body]) for p in texts):
        return False
    return len(set(names)) == len(names) or looks_like_header([first.cells[p] for p in texts])


def _are_an_axis(first: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Checks whether numbers stand apart from those below, as wavelengths, years or ids would."""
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
    """Checks whether a cell recurs in its column, or is built like the rest, as cell1 and cell2."""
    shapes = {re.sub(r"[A-Z]+", "A", re.sub(r"\d+", "0", each)) for each in [cell, *column]}
    return cell in column or (len(shapes) == 1 and "0" in shapes.pop())
