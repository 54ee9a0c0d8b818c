"""Splits a line of delimited text into cells, and guesses the delimiter from a file's first lines.

Tables and lists of names share one splitter. Their delimiters are guessed apart, since they start
from opposite assumptions: a table has several columns, so its best delimiter wins; a list has one
name on each line, commas and all, until something proves that it has columns.

This is for the first and last lines of a table. `csv/splitting.py` splits the others, in bulk.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from daskload.formats.text.cells import counts_rows, kind_of

T = TypeVar("T")

BLANKS = " "  # as a table's delimiter: any run of spaces and tabs
QUOTED_TEXT = '[^"]*(?:""[^"]*)*'  # what stands between a cell's quotes
ENSEMBL_ID = re.compile(r"ENS[A-Z]+\d{6,}(?:\.\d+)?([ ,;])\S")  # and the delimiter after it
_DELIMITERS = ("\t", ";", ",", "|", BLANKS)  # in a tie, the first that gives numbers wins
_QUOTED_WITH_SPACES = re.compile(r'("[^"]*"|\d+)( "([^"\\]|\\.)*")+( \S+)*|"[^"]*"( [^\s"]+)+')


class Row(NamedTuple):
    """A line's cells, without their padding, and whether each was in quotes."""

    cells: list[str]
    quoted: list[bool]


class StrayQuoteError(ValueError):
    """A quote is left open, or text follows the quote that closes a cell."""


def split_line(line: str, delimiter: str, *, is_strict: bool = False) -> Row:
    """Splits a line into cells.

    By default spaces may surround a quoted cell, and a stray quote is text. With `is_strict` the
    line must keep to RFC 4180: a stray quote raises, and each space is a delimiter of its own.
    """
    if '"' not in line:
        separator = None if delimiter == BLANKS and not is_strict else delimiter
        cells = [cell.strip() for cell in line.split(separator)] or [""]
        return Row(cells, [False] * len(cells))
    cells, quoted = [], []
    for quote, inner, plain in _cell_pattern(delimiter, is_strict).findall(delimiter + line):
        if is_strict and plain.startswith('"'):
            raise StrayQuoteError
        cells.append((inner.replace('""', '"') or plain).strip())
        quoted.append(bool(quote))
    return Row(cells, quoted)


@cache
def _cell_pattern(delimiter: str, is_strict: bool) -> re.Pattern[str]:
    """Matches one cell. The groups are its opening quote, its quoted text and its plain text."""
    quoted = f'(")({QUOTED_TEXT})"'
    if delimiter == BLANKS and not is_strict:
        return re.compile(rf"{quoted}(?![^ \t])|([^ \t]+)")
    escaped = re.escape(delimiter)
    padding = "" if is_strict else " *"
    return re.compile(f"{escaped}(?:{padding}{quoted}{padding}(?={escaped}|$)|([^{escaped}]*))")


def find_table_delimiter(lines: Sequence[str], decimal: str | None) -> str:
    """Finds the delimiter that gives the most lines the same number of cells."""
    if decimal == "," and _is_one_column_of_numbers(lines):
        return ";"
    # A number stands in for each quoted cell, which may hold any delimiter.
    bare = [re.sub(r'"[^"]*"', str(number), line) for number, line in enumerate(lines)]
    body = below_header(bare)
    scores = {delimiter: _score(bare, delimiter) for delimiter in _DELIMITERS}
    if not _may_be_split_by_blanks(bare[0], body):
        del scores[BLANKS]
    best_score = max(scores.values())
    if not best_score:
        return next((d for d in _DELIMITERS if d != BLANKS and d in bare[0]), ",")
    best = [delimiter for delimiter, score in scores.items() if score == best_score]
    return next((d for d in best if _gives_numbers(body, d)), best[0])


def find_list_delimiter(lines: Sequence[str], *, is_named_csv: bool) -> str:
    """Finds the delimiter of a list of names. Without proof of another it is a tab."""
    body = [line.strip() for line in below_header(lines)]
    if not body or any("\t" in line for line in body):
        return "\t"
    if all(map(_QUOTED_WITH_SPACES.fullmatch, body)):  # as R's write.table saves it
        return " "
    if match := ENSEMBL_ID.match(body[0]):
        return match[1]
    is_csv = is_named_csv or body[-1].startswith('"')
    outside_quotes = ["".join(line.split('"')[::2]) for line in body]
    for delimiter in ",; ":
        is_on_each_line = all(delimiter in text for text in outside_quotes)
        if is_on_each_line and (_is_numbered(lines, delimiter) or (is_csv and delimiter != " ")):
            return delimiter
    return "\t"


def below_header(lines: Sequence[T]) -> Sequence[T]:
    """Leaves out the first line, which may be a header, unless it is the only one."""
    return lines[1:] if len(lines) > 1 else lines


def commonest(widths: Sequence[int]) -> int:
    """Picks the commonest width. In a tie the widest wins, since titles are short."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _widths(lines: Sequence[str], delimiter: str) -> list[int]:
    """Counts each line's cells, without regard to quotes."""
    return [len(line.split(None if delimiter == BLANKS else delimiter)) for line in lines]


def _score(lines: Sequence[str], delimiter: str) -> float:
    """Counts the lines that are as wide as most. A header that is one short, as R's, adds half."""
    widths = _widths(lines, delimiter)
    width = commonest(below_header(widths))
    if width <= 1:
        return 0
    return widths.count(width) + (0.5 if widths[0] == width - 1 else 0)


def _may_be_split_by_blanks(first: str, body: Sequence[str]) -> bool:
    """Checks that blanks do better than a tab or a padded comma, whose lines they also split."""

    def count_alike(delimiter: str) -> int:
        widths = _widths(body, delimiter)
        width = commonest(widths)
        return widths.count(width) if width > 1 else 0

    rivals = ["\t", *(d for d in ";,|" if any(f"{d} " in line for line in body))]
    return count_alike(BLANKS) > max(map(count_alike, rivals)) and not _are_phrases(first, body)


def _are_phrases(first: str, body: Sequence[str]) -> bool:
    """Checks for lines such as "T cell" or "cluster 2", which are one cell each."""
    if len(body) == 1 and first == body[0]:
        return False
    rows = [words for words in map(str.split, body) if words]
    n_with_numbers = sum(any(kind_of(word) != "text" for word in row) for row in rows)
    if 2 * n_with_numbers <= len(rows):
        return True
    starts = {row[0] for row in rows}
    are_pairs = all(len(row) == 2 and kind_of(row[0]) == "text" for row in rows)
    return are_pairs and len(starts) < len(rows) and (len(starts) == 1 or " " not in first)


def _is_one_column_of_numbers(lines: Sequence[str]) -> bool:
    """Checks for one number with a decimal comma on each line, perhaps under a name."""
    body = lines if re.search(r"[\t,;|]", lines[0]) else lines[1:]
    return all(re.fullmatch(r"[+-]?[\d.]+(,\d+)?([eE][+-]?\d+)?", line.strip()) for line in body)


def _gives_numbers(lines: Sequence[str], delimiter: str) -> bool:
    """Checks that splitting gives a number. If not, the delimiter may be a mark within names."""
    cells = (cell for line in lines for cell in split_line(line, delimiter).cells)
    return any(kind_of(cell) not in ("text", "missing") for cell in cells)


def _is_numbered(lines: Sequence[str], delimiter: str) -> bool:
    """Checks that each line starts with its number. The first of three or more may be a header."""
    body = lines[1:] if len(lines) > 2 else lines
    numbers = [line.partition(delimiter)[0].strip('" ') for line in body]
    return len(numbers) > 1 and counts_rows(numbers, (0, 1, 2))
