"""Finds the delimiter of a file's first lines, and splits those."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from daskload.sources.formats.csv.header import Row
from daskload.sources.formats.csv.splitting import BLANKS
from daskload.sources.text.cells import kind_of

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
