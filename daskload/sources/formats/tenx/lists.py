"""The lists of genes and of barcodes: whether each has a header, and which column has the names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import ROW_NAME
from daskload.sources.interface import Chunk, Tally, Values
from daskload.sources.text import cells
from daskload.sources.text.files import SourceFile, TextChunk, TextRange
from daskload.sources.text.name_lists import (
    OPEN_QUOTE,
    ListStyle,
    counts_rows,
    decoded,
    looks_like_header,
    read_rows,
    split_lines,
)
from daskload.support.errors import InputError
from daskload.table.arrow import large_strings

_MAX_BARCODE_BYTES = 1024
_SYMBOL = re.compile(r"symbol|^sym$|(^|gene|feature|short|external).?names?$", re.IGNORECASE)
_BARCODE = re.compile(
    r"barcode|^(bc|cb|cells?(.?(id|name)s?)?|index)(?![a-z_])|^bc_", re.IGNORECASE
)
_ID = re.compile(r"(\b|_|gene)ids?$|ensembl|accession", re.IGNORECASE)
_ENSEMBL = re.compile(r"ENS[A-Z]+\d{6}")
_UNNAMED = re.compile(r"v?\d|x?", re.IGNORECASE)
_FEATURE_TYPE = re.compile(r"(Gene|Protein) Expression|\w+( Guide)? Capture|Peaks|Custom")
# What a second column holds when it is not the symbols.
_NOT_A_SYMBOL = re.compile(rf"{_FEATURE_TYPE.pattern}|true|false|{cells.NUMBER}", re.IGNORECASE)


class NameList(NamedTuple):
    file: SourceFile
    n_lines: int
    rows: list[list[str]]  # all, or the first ones

    def has_header(self, n_names: int, header: bool | None) -> bool | None:
        """None if the list does not fit that many names either way."""
        first = self.rows[0] if self.rows else []
        if self.n_lines == n_names:  # a gene may well be called X or ID
            second = self.rows[1] if len(self.rows) > 1 else []
            words = [
                cell for cell in first[:3] if len(cell) > 2 and not _NOT_A_SYMBOL.fullmatch(cell)
            ]
            is_doubted = header is None and looks_like_header([w for w in words if w not in second])
            return None if is_doubted else False
        is_short = len(self.rows) > 1 and len(first) == len(self.rows[1]) - 1
        looks_so = looks_like_header(first) or first[:1] == [""] or is_short
        is_header = looks_so if header is None else header
        return True if is_header and self.n_lines == n_names + 1 else None

    def misfit(self, what: str, n_names: int, matrix: str) -> InputError:
        start = f"{self.file} lists {self.n_lines:,} {what}, but {matrix}."
        first = "\t".join(self.rows[0])[:80] if self.rows else ""
        if self.n_lines == n_names:
            return InputError(
                f"{self.file} starts with {first!r}, which looks like a header, and without it the "
                f"list is one short, as {matrix}. If that line is a name, pass header=False."
            )
        if self.n_lines == n_names + 1:
            return InputError(
                f"{start} If its first line, {first!r}, is a header, pass header=True."
            )
        cure = "Use the three files of one run"
        if self.n_lines > n_names:
            cure += f"; or remove any lines of titles and notes. The first is {first!r}"
        return InputError(f"{start} {cure}.")


def gene_list(file: SourceFile) -> NameList:
    rows = read_rows(file)
    if ".bed" in file.location.name:
        rows = [row for row in rows if not row[0].startswith(("#", "track ", "browser "))]
    return NameList(file, len(rows), rows)


def genes_in(genes: NameList, *, has_header: bool) -> list[list[str]]:
    """Each gene's id and its symbol, which may be the same."""
    header, rows = genes.rows[0] if has_header else [], genes.rows[has_header:]
    width = max(map(len, rows), default=1)
    header = [""] * (width - len(header)) + header  # R names no column of row names
    columns = [[row[i] if i < len(row) else "" for row in rows] for i in range(width)]
    has_two_more = width > 2 and not _are_not_symbols(columns[2])
    has_two_more = has_two_more and 2 * len(set(columns[2])) > len(rows)  # else, kinds of gene
    if width > 1 and counts_rows(columns[0]) and (not header[0] if has_header else has_two_more):
        header, columns = header[1:], columns[1:]
    if len(columns) > 2 and all(map(str.isdigit, columns[1] + columns[2])):
        peaks = [f"{c}:{start}-{end}" for c, start, end in zip(*columns[:3], strict=True)]
        return [[peak, peak] for peak in peaks]
    first, second = _unnamed_places(columns)
    ids = next((i for i, name in enumerate(header) if _ID.search(name)), first)
    is_unnamed = second < len(columns) and _UNNAMED.fullmatch(header[second])
    unnamed = second if is_unnamed and not _are_not_symbols(columns[second]) else first
    symbols = next((i for i, name in enumerate(header) if _SYMBOL.search(name)), unnamed)
    return [[a, b or a] for a, b in zip(columns[ids], columns[symbols], strict=True)]


def _unnamed_places(columns: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Where the ids and the symbols are, if no header says: first and second, as Cell Ranger has
    them, unless Ensembl's ids stand in the next column, or its kinds of feature in the first."""
    places = list(range(len(columns) + 2))
    if len(columns) > 1 and columns[0] and all(map(_FEATURE_TYPE.fullmatch, set(columns[0]))):
        del places[0]
    first, second = places[:2]
    if second < len(columns) and _are_ensembl(columns[second]) and not _are_ensembl(columns[first]):
        return second, first
    return first, second


def _are_ensembl(column: Sequence[str]) -> bool:
    return 2 * sum(bool(_ENSEMBL.match(cell)) for cell in column) > len(column)


def feature_types(genes: NameList, *, has_header: bool) -> pa.Table | None:
    """From the first column that holds one of Cell Ranger's, such as "Gene Expression"."""
    for column in zip_longest(*genes.rows[has_header:]):
        if any(_FEATURE_TYPE.fullmatch(cell) for cell in set(column) - {None}):
            return pa.table({"feature_type": pa.array(column, pa.large_string())})
    return None


def _are_not_symbols(column: Sequence[str]) -> bool:
    return all(map(_NOT_A_SYMBOL.fullmatch, set(column)))


def count_barcodes(text: TextRange) -> Tally:
    return Counter(lines=sum(len(_lines(text.file, chunk)) for chunk in text.chunks()))


def barcode_list(file: SourceFile, n_lines: int) -> tuple[NameList, ListStyle]:
    lines = islice((line for line in file.lines() if line.text.strip()), 1000)
    style, rows = split_lines(file, list(lines))
    return NameList(file, n_lines, rows), style


@dataclass(frozen=True, slots=True)
class Barcodes:
    """They may be millions, so a task reads them."""

    range: TextRange
    style: ListStyle
    column: int
    has_header: bool

    @classmethod
    def of(cls, text: TextRange, found: NameList, style: ListStyle, has_header: bool) -> Barcodes:
        rows = found.rows[has_header:]
        has_text_next = all(len(row) > 1 and not row[1].isdigit() for row in rows)
        is_named = has_header and found.rows[0][0] and len(found.rows[0]) == len(found.rows[-1])
        is_numbered = has_text_next and not is_named and counts_rows([row[0] for row in rows])
        titled = (i for i, name in enumerate(found.rows[0]) if _BARCODE.search(name))
        return cls(text, style, next(titled, 0) if is_named else int(is_numbered), has_header)

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        import pyarrow.compute as pc  # slow to import

        file, row = self.range.file, -int(self.has_header)
        for chunk in self.range.chunks():
            lines = _lines(file, chunk)
            first, row = max(row, 0), row + len(lines)
            lines = lines[len(lines) - max(row - first, 0) :]
            names = self.style.column(large_strings(lines), self.column)
            if names.null_count:
                place = chunk.data.tobytes().find(lines[names.is_null().index(True).as_py()])
                raise file.error_in(chunk, place, OPEN_QUOTE)
            if len(names) and pc.max(pc.binary_length(names)).as_py() > _MAX_BARCODE_BYTES:
                raise InputError(
                    f"{file} is not a list of barcodes: text of up to {_MAX_BARCODE_BYTES} bytes "
                    "on each line. Check the file."
                )
            yield Chunk({ROW_NAME: Values(first + np.arange(len(names)), names)}, chunk.done)


def _lines(file: SourceFile, chunk: TextChunk) -> list[bytes]:
    text = chunk.data.tobytes()
    decoded(file, chunk.start, text)
    return list(filter(bytes.strip, text.splitlines()))
