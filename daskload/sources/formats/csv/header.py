"""Whether a table's first line holds names, as the lines under it show."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from daskload.sources.text.cells import kind_of
from daskload.sources.text.name_lists import counts_rows, looks_like_header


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
        elif kind == "text" or (kind == "boolean" and "boolean" not in map(kind_of, column)):
            words += 1
        else:
            numbers.append(place)
    n_others = len(numbers) + n_missing
    if words + odd > n_others and (words or (odd > 1 and body)):
        return True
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
    is_titled = looks_like_header([first.cells[place] for place in texts])
    repeats = len(set(names)) < len(names) and not is_titled
    return False if not texts or is_like_a_row or repeats else None


def _is_like(cell: str, column: Sequence[str]) -> bool:
    """It recurs, as a class does; or it is built like the rest, as cell1 is like cell2."""
    shapes = {re.sub(r"[A-Z]+", "A", re.sub(r"\d+", "0", each)) for each in [cell, *column]}
    return cell in column or (len(shapes) == 1 and "0" in shapes.pop())
