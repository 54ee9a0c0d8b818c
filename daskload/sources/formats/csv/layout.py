"""How a file is laid out: its delimiter, what comes before the table, and its columns' names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from daskload.sources.formats.csv.header import Row, holds_text, is_header
from daskload.sources.formats.csv.splitting import (
    BLANKS,
    OPEN_QUOTE,
    Dialect,
    unescaped,
    wrong_width,
)
from daskload.sources.text.cells import NUMBER, kind_of
from daskload.sources.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile
from daskload.sources.text.name_lists import counts_rows
from daskload.support.arrays import KIB

_DELIMITERS = ("\t", ";", ",", "|", BLANKS)  # where several fit, the first
_SAMPLE_LINES, _SAMPLE_BYTES, _LEAST_LINES = 1000, 256 * KIB, 4
_MOST_COMMENTS = 10**5
_SEP = re.compile(rb'"?sep=(.)"?[,;]*', re.IGNORECASE)  # tells Excel the delimiter
# A spreadsheet's error, or a name such as #1 before its numbers.
_ROW_WITH_HASH = re.compile(
    rf"#(N/A|[A-Z/0]+[!?])|#[^\s#][^,;\t]*([,;\t]\s*{NUMBER})+\s*$".encode(), re.IGNORECASE
)


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]  # without a header, the columns' numbers from 0
    has_header: bool
    body_start: int
    sample: list[list[str]]  # the first rows
    empty_edges: list[int]  # columns without a name or a value, which spreadsheets leave

    def column(self, place: int) -> list[str]:
        return [row[place] for row in self.sample]


def find_layout(file: SourceFile, header: bool | None) -> Layout | None:
    """None if the file has no line that could be a row."""
    comments, lines, declared = _first_lines(file)
    if not lines and not comments:
        return None
    texts = [_text(line) for line in lines or comments[-1:]]
    delimiter = declared or _delimiter(texts)
    rows = [_split(text, delimiter) for text in texts]
    if not lines:  # as NumPy saves no rows under a header
        if len(rows[0].cells) == 1:
            return None
        rows = []
    filled = [row for row in rows[len(rows) > 1 :] if any(row.cells)] or rows
    width = _commonest([len(row.cells) for row in filled]) if filled else 0
    n_titles = _count_titles(rows, width) if header is not False else 0
    lines, rows = lines[n_titles:], rows[n_titles:]
    body = [row for row in rows[1:] if len(row.cells) == width and any(row.cells)]
    if (
        rows
        and texts[n_titles].count('"') % 2
        and re.search(r'(^|[\s,;|])"[^"]*$', texts[n_titles])
    ):
        raise file.error(lines[0].start, lines[0].text, OPEN_QUOTE)

    first, names = (_as_wide(rows[0], body) if rows else None), None
    if first is None and rows:  # the rows that differ from it will be refused, each at its line
        width, body, first = len(rows[0].cells), [], rows[0]
    has_header = header if header is not None or first is None else is_header(first, body)
    if first and len(rows[0].cells) < width and not has_header:
        raise file.error(lines[1].start, lines[1].text, wrong_width(width, len(rows[0].cells)))
    is_evident = first is not None and is_header(first, body)
    if comments and header is not False and not is_evident and not n_titles:
        names = _names_in_comment(comments[-1], delimiter, width)
    if names is None and (first is None or has_header is None):
        line = (lines or comments)[0]
        problem = "That could be a header or a row. Pass header=True or header=False."
        raise file.error(line.start, line.text, problem)
    if names is None and has_header:
        assert first is not None
        names, start = first.cells, lines[0].stop
    else:
        body = [first, *body] if first else []
        start = (lines[0].start or file.text_start()) if lines else comments[-1].stop
    return _layout(delimiter, names, start, body, len(names) if names else width)


def _layout(
    delimiter: str, names: list[str] | None, start: int, body: list[Row], width: int
) -> Layout:
    sample, edges = [row.cells for row in body], list[int]()
    for places in (range(width), range(width - 1, -1, -1)) if sample else ():
        for place in places:
            if (names and names[place]) or any(row[place] for row in sample) or place in edges:
                break
            edges.append(place)
    dialect = Dialect(
        delimiter,
        width,
        quotes_text=any(any(row.quoted) and not all(row.quoted) for row in body),
        starts_with_text=holds_text([row[0] for row in sample]),
    )
    numbers = [str(number) for number in range(width)]
    return Layout(dialect, names or numbers, names is not None, start, sample, sorted(edges))


def _first_lines(file: SourceFile) -> tuple[list[Line], list[Line], str | None]:
    """The comments at the top, the first other lines that are not blank, and a stated delimiter."""
    comments, lines, declared = list[Line](), list[Line](), None
    for line in file.lines():
        if b"\r" in line.text:
            raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
        if not line.text.strip():
            continue
        if not lines and (sep := _SEP.fullmatch(line.text)):
            declared = sep[1].decode(errors="replace") if sep[1].isascii() else None
        elif not lines and line.text.startswith(b"#") and not _ROW_WITH_HASH.match(line.text):
            comments.append(line)
        elif not (lines and line.text.startswith((b"# ", b"##"))):
            lines.append(line)
        is_enough = len(lines) >= _LEAST_LINES and line.stop - lines[0].start > _SAMPLE_BYTES
        if is_enough or len(lines) == _SAMPLE_LINES or len(comments) == _MOST_COMMENTS:
            break
    return comments, lines, declared


def _text(line: Line) -> str:
    return unescaped(line.text).decode(errors="backslashreplace")


def _delimiter(lines: Sequence[str]) -> str:
    """The one that gives most lines the same number of cells."""
    bare = [re.sub(r'"[^"]*"', "_", line) if '"' in line else line for line in lines[:100]]

    def agreement(delimiter: str) -> float:
        widths = [len(line.split(None if delimiter == BLANKS else delimiter)) for line in bare]
        width = _commonest(widths[len(widths) > 1 :])
        return (width > 1) * (widths.count(width) + (widths[0] == width - 1) / 2)

    if agreement(best := max(_DELIMITERS, key=agreement)):
        return best
    return next((d for d in _DELIMITERS[:-1] if d in bare[0]), ",")


def _commonest(widths: Sequence[int]) -> int:
    """Of equals the widest, since titles are short."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    d = re.escape(delimiter)
    if delimiter == BLANKS:
        return re.compile(r'()(?:(")((?:[^"]|"")*)"(?![^ \t])|([^ \t]+))')
    return re.compile(rf'({d})(?: *(")((?:[^"]|"")*)" *(?={d}|$)|([^{d}]*))')


def _split(line: str, delimiter: str) -> Row:
    if '"' not in line:
        cells = [cell.strip() for cell in line.split(None if delimiter == BLANKS else delimiter)]
        return Row(cells, [False] * len(cells))
    found = _cell_pattern(delimiter).findall(delimiter + line)
    cells = [(inner.replace('""', '"') or plain).strip() for _, _, inner, plain in found]
    return Row(cells, [bool(quote) for _, quote, _, _ in found])


def _count_titles(rows: Sequence[Row], width: int) -> int:
    """Lines above a header that is plainly one, each with less in it, and none like a row."""
    for number, row in enumerate(rows[:100]):
        filled = [cell for cell in row.cells if cell]
        if filled and all(kind_of(cell) != "text" for cell in filled[len(filled) > 2 :]):
            break
        body = [below for below in rows[number + 1 :][:20] if len(below.cells) == width]
        is_widest = all(sum(map(bool, above.cells)) < len(filled) for above in rows[:number])
        is_last = not body or any(kind_of(c) not in ("text", "missing") for c in body[0].cells)
        if is_widest and is_last and (wide := _as_wide(row, body)) and is_header(wide, body):
            return number
    return 0


def _as_wide(row: Row, body: Sequence[Row]) -> Row | None:
    """With an empty name for each column that a header leaves out; None if it cannot be that."""
    width = len(body[0].cells) if body else len(row.cells)
    if len(row.cells) >= width:
        return None if any(row.cells[width:]) else Row(row.cells[:width], row.quoted[:width])
    n_more = width - len(row.cells)
    if not any(cell for below in body for cell in below.cells[-n_more:]):
        return Row(row.cells + [""] * n_more, row.quoted + [False] * n_more)
    # R has no name for its column of row names. Other numbers there could be anything.
    firsts = [below.cells[0] for below in body]
    is_numbered = counts_rows(firsts) and len(body) > 1 and width > 2
    are_names = holds_text(firsts) or all(below.quoted[0] for below in body) or is_numbered
    return Row(["", *row.cells], [False, *row.quoted]) if n_more == 1 and are_names else None


def _names_in_comment(line: Line, delimiter: str, width: int) -> list[str] | None:
    """NumPy writes its header as a comment."""
    text = _text(line)
    is_a_name = delimiter != BLANKS and text[1:2] == delimiter
    names = _split(text if is_a_name else text.lstrip("#").lstrip(" "), delimiter).cells
    has_words = any(kind_of(name) == "text" for name in names)
    return names if has_words and width in (0, len(names)) else None
