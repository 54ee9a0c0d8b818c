"""Text files with a line for each gene, cell or label, as R, pandas and pipelines save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile

_HEADER_WORDS = re.compile(
    r"(x|v\d|0|unnamed: 0|(row)?\W?names?|index|ids?|symbols?|ensembl|labels?|class(es)?|words?"
    r"|terms?|tokens?|peaks?|chr(om)?|seqnames|bc|cb|bc_wells|genes?|features?|cells?|barcodes?"
    r"|samples?|otu id"
    r"|(gene|feature|cell|barcode|ensembl|label|class|hgnc|mgi|peak|sample)s?[ ._-]?"
    r"(gene[ ._-]?)?(ids?|names?|symbols?|short[ ._-]name|barcodes?|index))",
    re.IGNORECASE,
)
OPEN_QUOTE = "A quote is left open, text follows one, or a column is missing. Correct the line."
_QUOTED_WITH_SPACES = re.compile(r'("[^"]*"|\d+)( "([^"\\]|\\.)*")+( \S+)*|"[^"]*"( [^\s"]+)+')
_QUOTED_LINE = re.compile(r'"(?:[^"\\]|""|\\.)*"')
_ENSEMBL_ID = re.compile(r"ENS[A-Z]+\d{6,}(?:\.\d+)?([ ,;])\S")


class ListStyle(NamedTuple):
    """How each line is split, as the first lines show."""

    delimiter: str = "\t"
    escapes: bool = False  # a quote within quotes has a backslash before it, as R writes
    quotes_lines: bool = False  # as a writer does that takes each whole line for one cell

    @classmethod
    def of(cls, file: SourceFile, lines: Sequence[str]) -> ListStyle:
        body = [line.strip() for line in lines[len(lines) > 1 :]]  # the first may be a header
        escapes = any(re.search(r'\\"(?![\t,;]|$)', line) for line in lines)
        if body and all(map(_QUOTED_LINE.fullmatch, body)):
            inner = cls(escapes=escapes, quotes_lines=True)
            unquoted = list(map(inner._unquoted, lines))
            if all("\t" in line for line in body) or _ENSEMBL_ID.match(unquoted[-1]):
                return cls.of(file, unquoted)._replace(escapes=escapes, quotes_lines=True)
        if not body or any("\t" in line for line in body):
            return cls("\t", escapes)
        if all(map(_QUOTED_WITH_SPACES.fullmatch, body)):
            return cls(" ", escapes)
        if id := _ENSEMBL_ID.match(body[0]):
            return cls(id[1], escapes)
        for delimiter in ",; ":
            if all(delimiter in "".join(line.split('"')[::2]) for line in body):
                firsts = [line.partition(delimiter)[0].strip('" ') for line in lines]
                numbers = firsts[len(firsts) > 2 :]
                is_numbered = len(numbers) > 1 and counts_rows(numbers, (0, 1, 2))
                is_csv = ".csv" in file.location.name.lower() or body[-1].startswith('"')
                if is_numbered or (is_csv and delimiter != " "):
                    return cls(delimiter, escapes)
        return cls("\t", escapes)

    def split(self, line: str) -> list[str]:
        """Raises csv.Error for a quote that is not closed."""
        line = self._unquoted(line).strip(" ")
        if '"' not in line:
            cells = line.split(self.delimiter)
        else:
            text = line.replace('\\"', '""') if self.escapes else line
            cells = next(csv.reader([text], delimiter=self.delimiter, strict=True))
        cells = [cell.strip() for cell in cells]
        while len(cells) > 1 and not cells[-1]:
            cells.pop()
        return cells

    def column(self, lines: pa.Array, number: int) -> pa.Array:
        """One of the cells that `split` gives, for many lines. Null where it would fail."""
        import pyarrow.compute as pc  # slow to import

        lines, d = pc.ascii_trim(lines, " "), self.delimiter
        if self.escapes:
            lines = pc.replace_substring(lines, '\\"', '""')
        if self.quotes_lines:
            inner = pc.replace_substring(pc.utf8_slice_codeunits(lines, 1, -1), '""', '"')
            is_quoted = pc.match_substring_regex(lines, f"^{_QUOTED_LINE.pattern}$")
            lines = pc.if_else(is_quoted, inner, lines)
        plain, quoted = f'(?:[^"{d}][^{d}]*)?', '(?:[^"]|"")*'
        before = f'(?:(?:"{quoted}"|{plain}){d}){{{number}}}'
        pattern = f'^{before}(?:"(?P<quoted>{quoted})"|(?P<plain>{plain}))(?:{d}|$)'
        if number or pc.any(pc.match_substring_regex(lines, f'["{d}]')).as_py():
            found = pc.extract_regex(lines, pattern)
            inner = pc.replace_substring(pc.struct_field(found, "quoted"), '""', '"')
            lines = pc.if_else(pc.equal(inner, ""), pc.struct_field(found, "plain"), inner)
        return pc.utf8_trim_whitespace(lines)

    def _unquoted(self, line: str) -> str:
        if not (self.quotes_lines and _QUOTED_LINE.fullmatch(line.strip())):
            return line
        inner = line.strip()[1:-1].replace('""', '"')
        return inner.replace('\\"', '"') if self.escapes else inner


def counts_rows(cells: Sequence[str], firsts: Sequence[int] = (0, 1)) -> bool:
    """Whether these are row numbers, as pandas and R write them."""
    return any(all(c == str(n) for n, c in enumerate(cells, first)) for first in firsts)


def looks_like_header(cells: Sequence[str]) -> bool:
    return any(_HEADER_WORDS.fullmatch(cell.lstrip("#")) for cell in cells[:3])


def read_rows(file: SourceFile, *, is_strict: bool = False) -> list[list[str]]:
    """Each line's cells. `is_strict` refuses a blank line that would shift the later ones."""
    file = file.with_any_line_ends()
    lines = list(file.lines())
    while lines and not lines[-1].text.strip():
        lines.pop()
    if is_strict and (blank := next((line for line in lines if not line.text.strip()), None)):
        raise file.error(blank.start, blank.text, "Give each line a name, or remove the line.")
    return split_lines(file, [line for line in lines if line.text.strip()])[1]


def split_lines(file: SourceFile, lines: Sequence[Line]) -> tuple[ListStyle, list[list[str]]]:
    texts = [decoded(file, line.start, line.text) for line in lines]
    style, rows = ListStyle.of(file, texts[:1000]), []
    for line, text in zip(lines, texts, strict=True):
        try:
            rows.append(style.split(text))
        except csv.Error:
            raise file.error(line.start, line.text, OPEN_QUOTE) from None
    return style, rows


def decoded(file: SourceFile, start: int, text: bytes) -> str:
    """Lines that begin at byte `start`."""
    problem, fault = "That is not a list of names in UTF-8. Save it as one.", text.find(b"\0")
    try:
        if fault < 0 and (bare := re.search(rb"\r[^\r\n]", text)):
            problem, fault = BARE_CARRIAGE_RETURNS, bare.start()
        if fault < 0:
            return text.decode()
    except UnicodeDecodeError as error:
        problem, fault = "That is not UTF-8. Save it as UTF-8.", error.start
    line_start = text.rfind(b"\n", 0, fault) + 1
    raise file.error(start + line_start, text[line_start:].partition(b"\n")[0], problem)
