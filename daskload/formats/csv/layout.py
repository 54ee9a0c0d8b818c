"""How a file is laid out: its delimiter, what comes before the table, and its columns' names."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from daskload.core.arrays import KIB, MIB
from daskload.formats.csv.header import Row, holds_text, is_header, is_prose
from daskload.formats.csv.splitting import (
    BLANKS,
    OPEN_QUOTE,
    Dialect,
    is_comment,
    unescaped,
    wrong_width,
)
from daskload.formats.text.cells import kind_of
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile
from daskload.formats.text.name_lists import counts_rows

# Finds the delimiter of a file's first lines, and splits those.

_DELIMITERS = ("\t", ";", ",", "|", BLANKS)  # of equals, the first that gives numbers


def find_delimiter(lines: Sequence[str], decimal: str | None) -> str:
    """The one that gives most lines the same number of cells."""
    if decimal == "," and _is_one_column(lines):
        return ";"
    bare = [re.sub(r'"[^"]*"', str(number), line) for number, line in enumerate(lines)]
    below = slice(len(bare) > 1, None)  # the first may be a header
    in_body, in_all = {}, {}
    for delimiter in _DELIMITERS:
        widths = [len(line.split(None if delimiter == BLANKS else delimiter)) for line in bare]
        width = commonest(widths[below])
        in_body[delimiter] = (width > 1) * widths[below].count(width)
        in_all[delimiter] = (width > 1) * (widths.count(width) + (widths[0] == width - 1) / 2)
    # Blanks also split what a tab does, and what a comma does that has padding after it.
    rivals = ["\t", *(d for d in ";,|" if any(f"{d} " in line for line in bare[below]))]
    if max(in_body[d] for d in rivals) >= in_body[BLANKS] or _are_phrases(bare[0], bare[below]):
        del in_all[BLANKS]
    if most := max(in_all.values()):
        best = [delimiter for delimiter, score in in_all.items() if score == most]
        return next((d for d in best if _gives_numbers(bare[below], d)), best[0])
    return next((d for d in _DELIMITERS[:-1] if d in bare[0]), ",")


def _is_one_column(lines: Sequence[str]) -> bool:
    """Of numbers with decimal commas, perhaps under a name."""
    body = lines if re.search(r"[\t,;|]", lines[0]) else lines[1:]
    return all(re.fullmatch(r"[+-]?[\d.]+(,\d+)?([eE][+-]?\d+)?", line.strip()) for line in body)


def _gives_numbers(lines: Sequence[str], delimiter: str) -> bool:
    """If not, it may be only a mark within names."""
    cells = (cell for line in lines for cell in split_line(line, delimiter).cells)
    return any(kind_of(cell) not in ("text", "missing") for cell in cells)


def _are_phrases(first: str, lines: Sequence[str]) -> bool:
    """Such as "T cell" or "cluster 2", which are one cell each."""
    rows = [words for line in lines if (words := line.split())]
    if len(lines) == 1 and first == lines[0]:
        return False
    if 2 * sum(any(kind_of(word) != "text" for word in row) for row in rows) <= len(rows):
        return True
    starts = {row[0] for row in rows}
    are_pairs = all(len(row) == 2 and kind_of(row[0]) == "text" for row in rows)
    return are_pairs and len(starts) < len(rows) and (len(starts) == 1 or " " not in first)


def commonest(widths: Sequence[int]) -> int:
    """Of equals the widest, since titles are short."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def split_line(line: str, delimiter: str) -> Row:
    if '"' not in line:
        cells = [cell.strip() for cell in line.split(None if delimiter == BLANKS else delimiter)]
        return Row(cells or [""], [False] * max(len(cells), 1))
    found = _cell_pattern(delimiter).findall(delimiter + line)
    cells = [(inner.replace('""', '"') or plain).strip() for _, _, inner, plain in found]
    return Row(cells, [bool(quote) for _, quote, _, _ in found])


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    d = re.escape(delimiter)
    if delimiter == BLANKS:
        return re.compile(r'()(?:(")((?:[^"]|"")*)"(?![^ \t])|([^ \t]+))')
    return re.compile(rf'({d})(?: *(")((?:[^"]|"")*)" *(?={d}|$)|([^{d}]*))')


_SAMPLE_LINES, _SAMPLE_BYTES, _LEAST_LINES = 1000, 256 * KIB, 4
_MOST_COMMENTS = 10**5
_MOST_CELL_BYTES = 4 * MIB
_QUOTED = re.compile(rb'(?<![^\s,;|])"(?:[^"]|"")*+"')  # a closed cell
_SEP = re.compile(rb'"?sep=(.)"?[,;]*', re.IGNORECASE)  # tells Excel the delimiter


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]  # without a header, the columns' numbers from 0
    has_header: bool
    body_start: int
    sample: list[list[str]]  # the first rows
    empty_edges: list[int]  # columns without a name or a value, which spreadsheets leave

    def column(self, place: int) -> list[str]:
        return [row[place] for row in self.sample]


class _Head(NamedTuple):
    """A file's first lines that are not blank."""

    delimiter: str
    comments: list[Line]  # those above the others
    lines: list[Line]
    rows: list[Row]  # of `lines`


def find_layout(
    file: SourceFile, header: bool | None, delimiter: str | None, decimal: str | None
) -> Layout | None:
    """None if the file has no line that could be a row."""
    delimiter, comments, lines, rows = _head(file, delimiter, decimal)
    if not lines:  # NumPy may save no rows under a header
        names = _names_in_comment(comments[-1], delimiter, None) if comments else None
        is_table = names and len(names.cells) > 1 and header is not False
        return _layout(delimiter, names, comments[-1].stop, []) if is_table else None
    width = _width(rows)
    n_titles = _count_titles(rows, width) if header is not False else 0
    lines, rows = lines[n_titles:], rows[n_titles:]
    if _is_open(lines[0].text):
        raise file.error(lines[0].start, lines[0].text, OPEN_QUOTE)

    body = _like_rows(rows[1:], width)
    if (first := _as_wide(rows[0], body)) is None:  # the others will be refused, each at its line
        width, body, first = len(rows[0].cells), [], rows[0]
    evidence = is_header(first, body)
    has_header = evidence if header is None else header
    if len(rows[0].cells) < width and not has_header:
        raise file.error(lines[1].start, lines[1].text, wrong_width(width, len(rows[0].cells)))
    may_be_named_above = comments and header is not False and not evidence and not n_titles
    names = _names_in_comment(comments[-1], delimiter, width) if may_be_named_above else None
    if names and is_prose(names.cells, _text(comments[-1])):
        if header is None:
            problem = (
                "That could name the columns, or be a comment. Pass header=True or header=False."
            )
            raise file.error(comments[-1].start, comments[-1].text, problem)
        if evidence is None:  # the next line is the likelier header
            names = None
    if names or has_header is False:
        return _layout(delimiter, names, lines[0].start or file.text_start(), [first, *body])
    if has_header is None:
        problem = "That could be a header or a row. Pass header=True or header=False."
        raise file.error(lines[0].start, lines[0].text, problem)
    return _layout(delimiter, first, lines[0].stop, body)


def _layout(delimiter: str, header: Row | None, start: int, body: list[Row]) -> Layout:
    width = len((header or body[0]).cells)
    names = header.cells if header else [str(number) for number in range(width)]
    sample, edges = [row.cells for row in body], set[int]()
    for places in (range(width), range(width - 1, -1, -1)) if sample else ():
        for place in places:
            if (header and names[place]) or any(row[place] for row in sample):
                break
            edges.add(place)
    dialect = Dialect(delimiter, width, _quotes_text(header, body), _starts_with_text(body))
    return Layout(dialect, names, header is not None, start, sample, sorted(edges))


def _quotes_text(header: Row | None, body: Sequence[Row]) -> bool:
    """As R does: all of it, and nothing else."""
    if header:
        return all(quoted or not cell for cell, quoted in zip(*header, strict=True))
    cells = (cell for row in body[:20] for cell in zip(*row, strict=True))
    return {quoted for cell, quoted in cells if kind_of(cell) == "text"} == {True}


def _starts_with_text(rows: Sequence[Row]) -> bool:
    return holds_text([row.cells[0] for row in rows])


def _width(rows: Sequence[Row]) -> int:
    filled = [row for row in rows[len(rows) > 1 :] if any(row.cells)] or rows
    return commonest([len(row.cells) for row in filled])


def _like_rows(rows: Sequence[Row], width: int) -> list[Row]:
    return [row for row in rows if len(row.cells) == width and any(row.cells)]


def _head(file: SourceFile, delimiter: str | None, decimal: str | None) -> _Head:
    """The table's shape tells comments from rows whose first cell starts with #."""
    top, below, stated = _first_lines(file)
    plain = [line for line in below if not line.text.startswith(b"#")]
    # With at most a header to go by, the lines with # are the table, if there is one.
    shown = plain if len(plain) > 1 else below or top[-100:]
    if not shown:
        return _Head(",", [], [], [])
    delimiter = delimiter or stated or find_delimiter(list(map(_text, shown[:100])), decimal)
    rows = {line.start: split_line(_text(line), delimiter) for line in (*shown, *below)}
    width = _width([rows[line.start] for line in shown])
    body = [
        row for line in shown[len(shown) > 1 :] if len((row := rows[line.start]).cells) == width
    ]
    bare = [Row([row.cells[0].lstrip("# ") or "#"], []) for row in body]
    dialect = Dialect(delimiter, width, False, _starts_with_text(bare))
    lines = deque(line for line in below if not is_comment(line.text, dialect))
    first = rows[shown[0].start]
    is_named = shown is plain and len(first.cells) == width and is_header(first, body)
    while top and not is_named and not is_comment(top[-1].text, dialect):
        cells = rows.setdefault(top[-1].start, split_line(_text(top[-1]), delimiter)).cells
        has_numbers = any(kind_of(cell) != "text" and cell for cell in cells[1:] or cells)
        if len(cells) != width or not has_numbers:
            break
        lines.appendleft(top.pop())
    kept = list(islice(lines, _SAMPLE_LINES))
    return _Head(delimiter, top, kept, [rows[line.start] for line in kept])


def _first_lines(file: SourceFile) -> tuple[list[Line], list[Line], str | None]:
    """The lines with # at the top, the first others that are not blank, and a stated delimiter."""
    top, lines, stated = list[Line](), list[Line](), None
    for line in _joined_in_quotes(file.lines()):
        if b"\r" in line.text and b"\r" in _QUOTED.sub(b"", line.text):
            raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
        if not line.text.strip():
            continue
        if not lines and (sep := _SEP.fullmatch(line.text)):
            stated = sep[1].decode() if sep[1].isascii() else None
        else:
            (lines if lines or not line.text.startswith(b"#") else top).append(line)
        is_enough = len(lines) >= _LEAST_LINES and line.stop - lines[0].start > _SAMPLE_BYTES
        if is_enough or len(lines) == _SAMPLE_LINES or len(top) == _MOST_COMMENTS:
            break
    return top, lines, stated


def _joined_in_quotes(lines: Iterator[Line]) -> Iterator[Line]:
    """Joins the lines of each row that has a line break within quotes."""
    for line in lines:
        if line.text.startswith((b"# ", b"##")) or not _is_open(line.text):
            yield line
            continue
        parts, is_open = [line], True
        for following in lines:
            parts.append(following)
            is_open = _is_open(b'"' + following.text)
            if not is_open or following.stop - line.start > _MOST_CELL_BYTES:
                break
        if is_open:  # it will be refused at its line
            yield from parts
        else:
            yield Line(line.start, parts[-1].stop, b"\n".join(part.text for part in parts))


def _is_open(text: bytes) -> bool:
    """Whether it ends within a quoted cell, with any of the usual delimiters."""
    if b'"' not in text:
        return False
    bare = _QUOTED.sub(b"", unescaped(text))
    has_marks = re.search(rb"[\t,;|]", bare.partition(b'"')[0])
    return bool(re.search(rb'[\t,;|]"' if has_marks else rb'(^| )"', bare))


def _text(line: Line) -> str:
    return unescaped(line.text).decode(errors="backslashreplace")


def _count_titles(rows: Sequence[Row], width: int) -> int:
    """Lines above a header that is plainly one, each with less in it, and none like a row."""
    for number, row in enumerate(rows[:100]):
        filled = [cell for cell in row.cells if cell]
        if filled and all(kind_of(cell) != "text" for cell in filled[len(filled) > 2 :]):
            break
        body = _like_rows(rows[number + 1 :][:20], width)
        is_widest = all(_is_slighter(above, len(filled), width) for above in rows[:number])
        is_last = not body or any(kind_of(c) not in ("text", "missing") for c in body[0].cells)
        if is_widest and is_last and (wide := _as_wide(row, body)) and is_header(wide, body):
            return number
    return 0


def _is_slighter(title: Row, n_names: int, width: int) -> bool:
    """A full line that names most columns is rather the header, above a line of units."""
    n_filled = sum(map(bool, title.cells))
    is_a_setting = len(title.cells) < width or title.cells[0].endswith(":")
    return n_filled < n_names and (is_a_setting or 2 * n_filled <= n_names)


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
    is_faulty_number = len(body) == 1 and firsts[0].lstrip("+-.")[:1].isdigit()
    are_texts = holds_text(firsts) and not is_faulty_number
    are_names = are_texts or all(below.quoted[0] for below in body) or is_numbered
    return Row(["", *row.cells], [False, *row.quoted]) if n_more == 1 and are_names else None


def _names_in_comment(line: Line, delimiter: str, width: int | None) -> Row | None:
    """NumPy writes its header as a comment."""
    text = _text(line)
    is_a_name = delimiter != BLANKS and (text[1:2] == delimiter or text.startswith("# of "))
    names = split_line(text if is_a_name else text.lstrip("#").lstrip(" "), delimiter)
    has_words = any(kind_of(name) == "text" for name in names.cells)
    return names if has_words and width in (None, len(names.cells)) else None
