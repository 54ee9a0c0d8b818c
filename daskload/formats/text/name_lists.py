"""Reads lists of genes, cells or labels, one on each line, as R, pandas and pipelines save them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from daskload.formats.text.delimited import (
    ENSEMBL_ID,
    QUOTED_TEXT,
    StrayQuoteError,
    below_header,
    find_list_delimiter,
    split_line,
)
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile

SAMPLE_LINES = 1000  # which decide a list's style
_HEADER_WORDS = re.compile(
    r"(x|v\d|0|unnamed: 0|(row)?\W?names?|index|ids?|symbols?|ensembl|labels?|class(es)?|words?"
    r"|terms?|tokens?|peaks?|chr(om)?|seqnames|bc|cb|bc_wells|genes?|features?|cells?|barcodes?"
    r"|samples?|otu id"
    r"|(gene|feature|cell|barcode|ensembl|label|class|hgnc|mgi|peak|sample)s?[ ._-]?"
    r"(gene[ ._-]?)?(ids?|names?|symbols?|short[ ._-]name|barcodes?|index))",
    re.IGNORECASE,
)
OPEN_QUOTE = "A quote is left open, text follows one, or a column is missing. Correct the line."
_BARE_RETURN = re.compile(rb"\r[^\r\n]")
_QUOTED_LINE = re.compile(r'"(?:[^"\\]|""|\\.)*"')


def read_rows(file: SourceFile, *, is_strict: bool = False) -> list[list[str]]:
    """Reads each line's cells. `is_strict` refuses a blank line, which would shift later ones."""
    file = file.with_any_line_ends()
    lines = list(file.lines())
    while lines and not lines[-1].text.strip():
        lines.pop()
    if is_strict:
        for line in lines:
            if not line.text.strip():
                problem = "Give each line a name, or remove the line."
                raise file.error(line.start, line.text, problem)
    return split_lines(file, [line for line in lines if line.text.strip()])[1]


def split_lines(file: SourceFile, lines: Sequence[Line]) -> tuple[ListStyle, list[list[str]]]:
    """Finds the style of these lines, and splits each."""
    texts = [decoded(file, line.start, line.text) for line in lines]
    style = ListStyle.of(file, texts[:SAMPLE_LINES])
    rows = []
    for line, text in zip(lines, texts, strict=True):
        try:
            rows.append(style.split(text))
        except StrayQuoteError:
            raise file.error(line.start, line.text, OPEN_QUOTE) from None
    return style, rows


class ListStyle(NamedTuple):
    """How a list's lines are delimited and quoted, as its first lines show."""

    delimiter: str = "\t"
    escapes: bool = False  # a quote within quotes has a backslash before it, as R writes
    quotes_lines: bool = False  # as a writer does that takes each whole line for one cell

    @classmethod
    def of(cls, file: SourceFile, lines: Sequence[str]) -> ListStyle:
        body = [line.strip() for line in below_header(lines)]
        escapes = any(re.search(r'\\"(?![\t,;]|$)', line) for line in lines)
        if body and all(map(_QUOTED_LINE.fullmatch, body)):
            style = cls(escapes=escapes, quotes_lines=True)
            unquoted = [style._unquoted(line) for line in lines]
            if all("\t" in line for line in body) or ENSEMBL_ID.match(unquoted[-1]):
                return style._replace(delimiter=cls.of(file, unquoted).delimiter)
        is_named_csv = ".csv" in file.location.name.lower()
        return cls(find_list_delimiter(lines, is_named_csv=is_named_csv), escapes)

    def split(self, line: str) -> list[str]:
        """Splits a line, and drops empty cells from its end. May raise `StrayQuoteError`."""
        line = self._unquoted(line).strip(" ")
        if self.escapes:
            line = line.replace('\\"', '""')
        cells = split_line(line, self.delimiter, is_strict=True).cells
        while len(cells) > 1 and not cells[-1]:
            cells.pop()
        return cells

    def column(self, lines: pa.Array, number: int) -> pa.Array:
        """Takes one cell from each of many lines, in Arrow. It is null where `split` would fail."""
        import pyarrow.compute as pc  # slow to import

        lines = pc.ascii_trim(lines, " ")
        if self.escapes:
            lines = pc.replace_substring(lines, '\\"', '""')
        if self.quotes_lines:
            inner = pc.replace_substring(pc.utf8_slice_codeunits(lines, 1, -1), '""', '"')
            is_quoted = pc.match_substring_regex(lines, f"^{_QUOTED_LINE.pattern}$")
            lines = pc.if_else(is_quoted, inner, lines)
        if number or pc.any(pc.match_substring_regex(lines, f'["{self.delimiter}]')).as_py():
            found = pc.extract_regex(lines, _column_pattern(self.delimiter, number))
            inner = pc.replace_substring(pc.struct_field(found, "quoted"), '""', '"')
            lines = pc.if_else(pc.equal(inner, ""), pc.struct_field(found, "plain"), inner)
        return pc.utf8_trim_whitespace(lines)

    def _unquoted(self, line: str) -> str:
        if not (self.quotes_lines and _QUOTED_LINE.fullmatch(line.strip())):
            return line
        inner = line.strip()[1:-1].replace('""', '"')
        return inner.replace('\\"', '"') if self.escapes else inner


def looks_like_header(cells: Sequence[str]) -> bool:
    """Checks whether one of the first cells is a usual title of a column of names."""
    return any(_HEADER_WORDS.fullmatch(cell.lstrip("#")) for cell in cells[:3])


def decoded(file: SourceFile, start: int, text: bytes) -> str:
    """Decodes lines that begin at byte `start`, or refuses one that is not plain UTF-8."""
    if 0 in text:
        position, problem = text.index(0), "That is not a list of names in UTF-8. Save it as one."
    elif match := _BARE_RETURN.search(text):
        position, problem = match.start(), BARE_CARRIAGE_RETURNS
    else:
        try:
            return text.decode()
        except UnicodeDecodeError as error:
            position, problem = error.start, "That is not UTF-8. Save it as UTF-8."
    line_start = text.rfind(b"\n", 0, position) + 1
    raise file.error(start + line_start, text[line_start:].partition(b"\n")[0], problem)


def _column_pattern(delimiter: str, number: int) -> str:
    """Builds a pattern that skips `number` cells, and captures the next."""
    plain = f'(?:[^"{delimiter}][^{delimiter}]*)?'
    before = f'(?:(?:"{QUOTED_TEXT}"|{plain}){delimiter}){{{number}}}'
    return f'^{before}(?:"(?P<quoted>{QUOTED_TEXT})"|(?P<plain>{plain}))(?:{delimiter}|$)'
