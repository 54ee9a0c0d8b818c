"""Finds a file's decimal mark and thousands separators, and rewrites its numbers without them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

_OTHER = {".": ",", ",": "."}
_SWAP = bytes.maketrans(b".,", b",.")

CHOOSE_DECIMAL = 'Pass decimal="," if it has decimal commas, or decimal="." if it has points.'


class Marks(NamedTuple):
    """How a file punctuates its numbers."""

    decimal: str = "."
    has_groups: bool = False  # of thousands, as in 1,234.5 or 1 234,5

    def plain(self, cells: pa.Array) -> pa.Array:
        """Rewrites numbers with a decimal point and no groups. Wrongly marked ones stay invalid."""
        import pyarrow.compute as pc  # slow to import

        if self == Marks() or not len(cells):
            return cells
        data = cells.cast(pa.large_binary())
        if self.has_groups:
            is_grouped = pc.match_substring_regex(data, f"^ *{_grouped(self.decimal)} *$")
            joined = pc.replace_substring_regex(data, _separator(self.decimal), "")
            data = pc.if_else(is_grouped, joined, data)
        if self.decimal == ",":
            validity, offsets, text = data.buffers()
            swapped = pa.py_buffer(bytes(text or b"").translate(_SWAP))
            buffers = [validity, offsets, swapped]
            numbers = pa.Array.from_buffers(data.type, len(data), buffers, offset=data.offset)
            is_time = pc.match_substring(data, ":")  # whose fraction has a point all the same
            data = pc.if_else(is_time, data, numbers)
        return data.cast(cells.type)

    def explain(self, cell: bytes) -> str | None:
        """Says why a cell is no number, if that is because of its marks."""
        if not re.fullmatch(rb"[+-]?\d+(([., ']|\xc2\xa0|\xe2\x80\xaf)\d+)+([eE][+-]?\d+)?", cell):
            return None
        return (
            f"The file is read with {self.decimal!r} as its decimal mark. {CHOOSE_DECIMAL} Either "
            "allows separators between groups of three digits."
        )


def shown_marks(sample: Sequence[Sequence[str]], delimiter: str) -> Marks | None:
    """Finds the marks that a file's first rows prove; None if no number there does.

    Decimal commas are expected only beside semicolons. Elsewhere 3,17 is as likely a list of ids.
    """
    distinct = set[str]().union(*sample)
    text = "\n".join(cell for cell in distinct if "," in cell or "." in cell).encode()
    shown = [marks for marks in (_shown(text, "."), _shown(text, ",")) if marks]
    if not shown:
        return None
    is_certain = len(shown) == 1 and (shown[0].decimal == "." or delimiter == ";")
    return shown[0] if is_certain else Marks()


def _shown(text: bytes, decimal: str) -> Marks | None:
    """Looks for a number that proves this decimal mark. 1,234 does not: its comma may be either."""
    if re.search(rf"(?m)^(?=.*[{decimal}]){_grouped(decimal)}$".encode(), text):
        return Marks(decimal, has_groups=True)
    fraction = rf"[+-]?\d+[{decimal}]\d+([eE][+-]?\d+)?"
    is_shown = re.search(rf"(?m)^(?!{_grouped(_OTHER[decimal])}$){fraction}$".encode(), text)
    return Marks(decimal) if is_shown else None


def _separator(decimal: str) -> str:
    """Builds a pattern of bytes for a thousands separator. The last two are no-break spaces."""
    return rf"(?:[{_OTHER[decimal]} ']|\xc2\xa0|\xe2\x80\xaf)"


def _grouped(decimal: str) -> str:
    """Builds a pattern for a number that has thousands separators."""
    return rf"[+-]?[1-9]\d{{0,2}}(?:{_separator(decimal)}\d{{3}})+(?:[{decimal}]\d+)?"
