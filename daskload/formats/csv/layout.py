"""Finds a CSV file's layout: its delimiter, what comes before the table, and its columns' names."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from daskload.core.arrays import KIB, MIB
from daskload.core.errors import InputError
from daskload.formats.csv.header import holds_text, is_header, is_prose, starts_like_a_number
from daskload.formats.csv.splitting import (
    OPEN_QUOTE,
    Dialect,
    is_comment,
    unescaped,
    wrong_width,
)
from daskload.formats.text.cells import counts_rows, kind_of
from daskload.formats.text.delimited import (
    BLANKS,
    Row,
    below_header,
    commonest,
    find_table_delimiter,
    split_line,
)
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile

_SAMPLE_LINES = 1000
_SAMPLE_BYTES = 256 * KIB
_LEAST_LINES = 4  # however long they are
_MOST_COMMENTS = 10**5
_MOST_CELL_BYTES = 4 * MIB
_QUOTED = re.compile(rb'(?<![^\s,;|])"(?:[^"]|"")*+"')  # a closed cell
_SEP = re.compile(rb'"?sep=(.)"?[,;]*', re.IGNORECASE)  # tells Excel the delimiter


class Layout(NamedTuple):
    """What a file's first lines show."""

    dialect: Dialect
    names: list[str]  # without a header, the columns' numbers from 0
    has_header: bool
    body_start: int
    sample: list[list[str]]  # the first rows
    empty_edges: list[int]  # columns without a name or a value, which spreadsheets leave
    is_named: bool = False  # by the user, in place of a header

    @property
    def has_names(self) -> bool:
        return self.has_header or self.is_named

    def column(self, place: int) -> list[str]:
        """Takes one column of the sample."""
        return [row[place] for row in self.sample]


class Expected(NamedTuple):
    """What the keywords tell of a file's columns."""

    texts: Collection[str] = ()  # those that are cut into words or items
    optional: Collection[str] = ()  # of the names in `header=`: a file may lack all of these
    had_tabs: bool = False  # the source of `like=`


class _Head(NamedTuple):
    """A file's first lines that are not blank."""

    delimiter: str
    comments: list[Line]  # those above the others
    lines: list[Line]
    rows: list[Row]  # of `lines`


def find_layout(
    file: SourceFile, header: bool | None, delimiter: str | None, decimal: str | None
) -> Layout | None:
    """Finds a file's layout; None if it has no line that could be a row."""
    delimiter, comments, lines, rows = _read_head(file, delimiter, decimal, header)
    if not lines:
        if not comments or header is False:
            return None
        return _layout_without_rows(comments[-1], delimiter)
    width = _width(rows)
    n_titles = 0 if header is False else _count_titles(rows, width)
    lines, rows = lines[n_titles:], rows[n_titles:]
    may_be_raw = delimiter == "\t" and len(rows[0].cells) == width  # the survey will tell
    if _is_open(lines[0].text) and not may_be_raw:
        raise file.error(lines[0].start, lines[0].text, OPEN_QUOTE)

    body = _full_rows(rows[1:], width)
    first = _fitted_to_body(rows[0], body)
    if first is None:  # the other lines will be refused, each at its place
        first = rows[0]
        width = len(first.cells)
        body = []
    evidence = is_header(first, body)
    has_header = evidence if header is None else header
    if len(rows[0].cells) < width and not has_header:
        raise file.error(lines[1].start, lines[1].text, wrong_width(width, len(rows[0].cells)))

    names = None
    if comments and header is not False and not evidence and not n_titles:
        names = _header_in_comment(file, comments[-1], delimiter, width, header, evidence)
    if names or has_header is False:
        return _layout(delimiter, names, lines[0].start or file.text_start(), [first, *body])
    if has_header is None:
        problem = "That could be a header or a row. Pass header=True or header=False."
        raise file.error(lines[0].start, lines[0].text, problem)
    return _layout(delimiter, first, lines[0].stop, body)


def is_one_column(file: SourceFile, texts: Collection[str]) -> bool:
    """Checks whether the first line is only a text column's name. Its cells may hold any mark."""
    if not texts:
        return False
    first = next((line for line in file.lines() if line.text.strip()), None)
    return first is not None and _text(first).strip(' "').casefold() in map(str.casefold, texts)


def named_layout(
    file: SourceFile,
    names: Sequence[str],
    expected: Expected,
    delimiter: str | None,
    decimal: str | None,
) -> Layout | None:
    """Finds the layout of a file whose columns the user names."""
    required = [name for name in names if name not in expected.optional]
    if delimiter is None and (len(names) == 1 or (len(required) == 1 and expected.had_tabs)):
        delimiter = "\t"  # or the commas in a lone column of text would be taken for delimiters
    head = _read_head(file, delimiter, decimal)
    known = {name.casefold() for name in names}
    first = head.rows[0].cells if head.rows else []
    if 2 * sum(cell.casefold() in known for cell in first) > len(first):
        return find_layout(file, True, delimiter, decimal)  # it has those names as a header
    layout = find_layout(file, False, delimiter, decimal)
    if layout is None:
        return None
    for chosen in list(names), required:
        if len(chosen) == layout.dialect.width:
            return layout._replace(names=chosen, is_named=True)
    raise InputError(
        f"{file} has {layout.dialect.width:,} columns, and header= has {len(names):,} names: "
        f"{list(names)!r:.300}. Give header= one name for each of this file's columns. If its "
        "lines are split wrongly, pass delimiter=."
    )


def _layout(delimiter: str, header: Row | None, start: int, body: list[Row]) -> Layout:
    width = len((header or body[0]).cells)
    names = header.cells if header else [str(number) for number in range(width)]
    sample = [row.cells for row in body]
    starts_with_text = holds_text([cells[0] for cells in sample])
    dialect = Dialect(delimiter, width, _quotes_text(header, body), starts_with_text)
    return Layout(dialect, names, header is not None, start, sample, _empty_edges(header, sample))


def _layout_without_rows(comment: Line, delimiter: str) -> Layout | None:
    """Takes a last comment for the header of an empty table, as NumPy saves one."""
    names = _names_in_comment(comment, delimiter)
    if names is None or len(names.cells) <= 1:
        return None
    return _layout(delimiter, names, comment.stop, [])


def _empty_edges(header: Row | None, sample: list[list[str]]) -> list[int]:
    """Finds the columns at either side that have neither a name nor a value."""
    if not sample:
        return []
    rows = [header.cells, *sample] if header else sample

    def is_empty(place: int) -> bool:
        return not any(row[place] for row in rows)

    places = range(len(sample[0]))
    return sorted({*takewhile(is_empty, places), *takewhile(is_empty, reversed(places))})


def _quotes_text(header: Row | None, body: Sequence[Row]) -> bool:
    """Checks whether all text is in quotes, as R writes it."""
    if header:
        pairs = zip(header.cells, header.quoted, strict=True)
        return all(quoted or not cell for cell, quoted in pairs)
    cells = (pair for row in body[:20] for pair in zip(row.cells, row.quoted, strict=True))
    return {quoted for cell, quoted in cells if kind_of(cell) == "text"} == {True}


def _read_head(
    file: SourceFile, delimiter: str | None, decimal: str | None, header: bool | None = None
) -> _Head:
    """Reads and splits the first lines. The table's shape tells comments from rows with a #."""
    top, below, stated = _first_lines(file)
    plain = [line for line in below if not line.text.startswith(b"#")]
    has_plain_rows = len(plain) > 1
    # With at most a header to go by, the lines with # are the table, if there is one.
    shown = plain if has_plain_rows else below or top[-100:]
    if not shown:
        return _Head(",", [], [], [])
    delimiter = delimiter or stated
    if not delimiter:
        delimiter = find_table_delimiter([_text(line) for line in shown[:100]], decimal)
    row_at = {line.start: split_line(_text(line), delimiter) for line in (*shown, *below)}
    rows = [row_at[line.start] for line in shown]
    width = _width(rows)
    body = [row for row in below_header(rows) if len(row.cells) == width]
    starts_with_text = holds_text([row.cells[0].lstrip("# ") or "#" for row in body])
    dialect = Dialect(delimiter, width, quotes_text=False, starts_with_text=starts_with_text)

    lines = deque(line for line in below if not is_comment(line.text, dialect))
    has_header = has_plain_rows and len(rows[0].cells) == width and is_header(rows[0], body)
    # Unless a header follows them, the last lines with # at the top may be rows.
    is_all_text = header is False and all(
        map(holds_text, zip(*(r.cells for r in body[:20]), strict=True))
    )
    while top and (header is False or not has_header) and not is_comment(top[-1].text, dialect):
        row = split_line(_text(top[-1]), delimiter)
        has_numbers = any(cell and kind_of(cell) != "text" for cell in row.cells[1:] or row.cells)
        if len(row.cells) != width or not (has_numbers or is_all_text):
            break
        row_at[top[-1].start] = row
        lines.appendleft(top.pop())
    kept = list(islice(lines, _SAMPLE_LINES))
    return _Head(delimiter, top, kept, [row_at[line.start] for line in kept])


def _first_lines(file: SourceFile) -> tuple[list[Line], list[Line], str | None]:
    """Reads the lines with # at the top, the first others that are not blank, and any `sep=`."""
    top: list[Line] = []
    lines: list[Line] = []
    stated = None
    for line in _joined_in_quotes(file.lines()):
        if b"\r" in line.text and b"\r" in _QUOTED.sub(b"", line.text):
            raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
        if not line.text.strip():
            continue
        if lines:
            lines.append(line)
        elif match := _SEP.fullmatch(line.text):
            stated = match[1].decode() if match[1].isascii() else None
        elif line.text.startswith(b"#"):
            top.append(line)
        else:
            lines.append(line)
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
        joined = [line]
        is_open = True
        for following in lines:
            joined.append(following)
            is_open = _is_open(b'"' + following.text)
            if not is_open or following.stop - line.start > _MOST_CELL_BYTES:
                break
        n_tabs = {each.text.count(b"\t") for each in joined}
        are_rows = len(n_tabs) == 1 and 0 not in n_tabs  # of a file that quotes nothing
        if is_open or are_rows:  # the survey will read them so, or refuse them by line
            yield from joined
        else:
            yield Line(line.start, joined[-1].stop, b"\n".join(each.text for each in joined))


def _is_open(text: bytes) -> bool:
    """Checks whether a line ends within a quoted cell, under any of the usual delimiters."""
    if b'"' not in text:
        return False
    bare = _QUOTED.sub(b"", unescaped(text))
    has_marks = re.search(rb"[\t,;|]", bare.partition(b'"')[0])
    return bool(re.search(rb'[\t,;|]"' if has_marks else rb'(^| )"', bare))


def _text(line: Line) -> str:
    return unescaped(line.text).decode(errors="backslashreplace")


def _header_in_comment(
    file: SourceFile,
    comment: Line,
    delimiter: str,
    width: int,
    header: bool | None,
    evidence: bool | None,
) -> Row | None:
    """Takes the comment above a table for its header, if it can be one.

    `header` is what the user said, and `evidence` what `is_header` says of the next line.
    """
    names = _names_in_comment(comment, delimiter)
    if names is None or len(names.cells) != width:
        return None
    if not is_prose(names.cells, _text(comment)):
        return names
    if header is None:
        problem = "That could name the columns, or be a comment. Pass header=True or header=False."
        raise file.error(comment.start, comment.text, problem)
    return None if evidence is None else names  # in doubt, the next line is the likelier header


def _width(rows: Sequence[Row]) -> int:
    """Finds the commonest number of cells among the rows that are not empty."""
    filled = [row for row in below_header(rows) if any(row.cells)] or rows
    return commonest([len(row.cells) for row in filled])


def _full_rows(rows: Sequence[Row], width: int) -> list[Row]:
    """Keeps the rows that are `width` cells wide and not empty."""
    return [row for row in rows if len(row.cells) == width and any(row.cells)]


def _count_titles(rows: Sequence[Row], width: int) -> int:
    """Counts the title lines above a plain header. Each holds less than it, and none is a row."""
    for number, row in enumerate(rows[:100]):
        filled = [cell for cell in row.cells if cell]
        values = filled[1:] if len(filled) > 2 else filled  # the first may be a row's name
        if filled and all(kind_of(cell) != "text" for cell in values):
            break
        if not all(_may_be_title(above, len(filled), width) for above in rows[:number]):
            continue
        body = _full_rows(rows[number + 1 :][:20], width)
        if body and all(kind_of(cell) in ("text", "missing") for cell in body[0].cells):
            continue  # the next line may be the header
        header = _fitted_to_body(row, body)
        if header and is_header(header, body):
            return number
    return 0


def _may_be_title(title: Row, n_names: int, width: int) -> bool:
    """Checks whether a line may be a title above a header that has `n_names` names.

    A full line that names most columns is rather the header itself, above a line of units.
    """
    n_filled = sum(map(bool, title.cells))
    is_a_setting = len(title.cells) < width or title.cells[0].endswith(":")
    return n_filled < n_names and (is_a_setting or 2 * n_filled <= n_names)


def _fitted_to_body(row: Row, body: Sequence[Row]) -> Row | None:
    """Pads or trims a header to the width of the rows below it; None if it cannot be fitted."""
    width = len(body[0].cells) if body else len(row.cells)
    if len(row.cells) >= width:
        return None if any(row.cells[width:]) else Row(row.cells[:width], row.quoted[:width])
    n_more = width - len(row.cells)
    if not any(cell for below in body for cell in below.cells[-n_more:]):
        return Row(row.cells + [""] * n_more, row.quoted + [False] * n_more)
    # R has no name for its column of row names. Other numbers there could be anything.
    firsts = [below.cells[0] for below in body]
    is_numbered = counts_rows(firsts) and len(body) > 1 and width > 2
    is_faulty_number = len(body) == 1 and starts_like_a_number(firsts[0])
    are_texts = holds_text(firsts) and not is_faulty_number
    are_names = are_texts or all(below.quoted[0] for below in body) or is_numbered
    return Row(["", *row.cells], [False, *row.quoted]) if n_more == 1 and are_names else None


def _names_in_comment(line: Line, delimiter: str) -> Row | None:
    """Splits a comment into names, since NumPy writes its header as one. None without a word."""
    text = _text(line)
    is_hash_in_name = delimiter != BLANKS and (text[1:2] == delimiter or text.startswith("# of "))
    names = split_line(text if is_hash_in_name else text.lstrip("#").lstrip(" "), delimiter)
    return names if any(kind_of(name) == "text" for name in names.cells) else None
