"""Reads MatrixMarket files: coordinate and array, general or with any real symmetry."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.builtin_fields import FEATURES
from daskload.core.errors import InputError
from daskload.formats.entries import COMPLEX
from daskload.formats.mtx import parser
from daskload.formats.source import (
    Chunk,
    Entries,
    Format,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Tally,
)
from daskload.formats.text.files import (
    BARE_CARRIAGE_RETURNS,
    Line,
    SourceFile,
    TextChunk,
    TextRange,
    quoted,
)
from daskload.formats.text.numbers import (
    DECIMAL_COMMA,
    NOT_A_NUMBER,
    as_values,
    explain_value_fault,
    value_rule,
)

_MAX_LINES = 10**6
_EXAMPLE = "'%%MatrixMarket matrix coordinate real general'"
NO_BANNER = (
    "That is not a MatrixMarket banner. If the file is MatrixMarket, start it with a line like "
    + _EXAMPLE
    + "; if it is another format, pass {keyword}=, which is 'csv' for any table of text; if it is "
    "compressed under a name that does not say so, pass compression=."
)
BANNER = re.compile(rb"\s*%+\s*matrixmarket\b", re.IGNORECASE)
_SIZE = re.compile(rb"\+?(\d{1,40})(?:\.(\d{0,40}))?(?:[eE]\+?(\d{1,2}))?")
_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("real", "double", "float", "integer", "unsigned-integer", "pattern"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


@dataclass(frozen=True, slots=True)
class Header:
    """What a file's banner and size line say."""

    is_array: bool
    has_values: bool
    is_whole: bool
    mirror: int  # what an entry is multiplied by across the diagonal; 0 in a general matrix
    n_rows: int
    n_columns: int
    n_entries: int  # as stored in the file
    body_start: int


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    headers = [read_header(file, options.keyword("format")) for file in files]
    ranges = [
        f.ranges(h.body_start, reading.range_bytes) for f, h in zip(files, headers, strict=True)
    ]
    # An array's values get their row and column from their place in the file.
    to_count = [r for h, texts in zip(headers, ranges, strict=True) if h.is_array for r in texts]
    tallies = iter(reading.count(_count_entries, to_count))
    sources = []
    for file, header, texts in zip(files, headers, ranges, strict=True):
        firsts = offsets_of([next(tallies)["entries"] if header.is_array else 0 for _ in texts])
        if header.is_array:
            _check_count(file, header, int(firsts[-1]))
        pieces = [
            _MtxPiece(r, header, options, int(n)) for r, n in zip(texts, firsts, strict=False)
        ]
        n_rows, n_columns = header.n_rows, header.n_columns
        if options.transpose:
            n_rows, n_columns = n_columns, n_rows
        shape = Shape(n_columns, header.has_values, header.is_whole)
        check = partial(_check_totals, file, header, options)
        n_entries = header.n_entries * (2 if header.mirror else 1)
        sources.append(
            Source(str(file), n_rows, {FEATURES: shape}, pieces, check, n_entries=n_entries)
        )
    return sources


FORMAT = Format(
    "mtx", (".mtx", ".mm"), open_files, frozenset({"transpose", "check_counts", "feature_base"})
)


def read_header(file: SourceFile, format_keyword: str) -> Header:
    lines = (line for line in islice(file.lines(), _MAX_LINES) if line.text.strip())
    banner = next(lines, None)
    if banner is None:
        raise InputError(f"{file} is empty. A MatrixMarket file starts with {_EXAMPLE}.")
    layout, field, symmetry = _read_banner(file, banner, format_keyword)
    size = next((line for line in lines if not line.text.lstrip().startswith(b"%")), None)
    if size is None:
        raise InputError(
            f"{file} ends, or has {_MAX_LINES:,} lines, before its size line, 'rows columns "
            "entries'. If it was cut short, fetch or write it again."
        )
    n_rows, n_columns, *claimed = _read_size(file, size, is_array=layout == "array")
    mirror = {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)
    if mirror and n_rows != n_columns:
        problem = f"A {symmetry} matrix must be square. Correct the size, or declare it general."
        raise file.error(size.start, size.text, problem)
    n_cells = n_rows * (n_rows + mirror) // 2 if mirror else n_rows * n_columns
    return Header(
        is_array=layout == "array",
        has_values=field != "pattern",
        is_whole=field.endswith("integer"),
        mirror=mirror,
        n_rows=n_rows,
        n_columns=n_columns,
        n_entries=claimed[0] if claimed else n_cells,
        body_start=size.stop,
    )


def _read_banner(file: SourceFile, line: Line, format_keyword: str) -> list[str]:
    """Checks the banner, and returns its format, field and symmetry."""

    def refuse(problem: str) -> InputError:
        return file.error(line.start, line.text, problem)

    start = BANNER.match(line.text)
    if not start:
        raise refuse(NO_BANNER.format(keyword=format_keyword))
    if b"\r" in line.text.strip():
        raise refuse(BARE_CARRIAGE_RETURNS)
    words = line.text[start.end() :].lower().split()
    if b"complex" in words:
        raise refuse(COMPLEX)
    for word, (kind, known) in zip(words, _WORDS.items(), strict=False):
        if word.decode(errors="replace") not in known:
            raise refuse(
                f"The banner's {kind} is {quoted(word)}; write one of: {', '.join(known)}."
            )
    if len(words) != len(_WORDS):
        raise refuse(f"A banner has five words, as in {_EXAMPLE}.")
    _, layout, field, symmetry = (word.decode() for word in words)
    if field == "pattern" and (layout == "array" or symmetry == "skew-symmetric"):
        raise refuse("A pattern has no values, so it must be coordinate and cannot be skew.")
    return [layout, field, symmetry]


def _read_size(file: SourceFile, line: Line, *, is_array: bool) -> list[int]:
    names = "rows columns" if is_array else "rows columns entries"
    sizes = [_whole_number(field) for field in line.text.partition(b"%")[0].split()]
    if len(sizes) != len(names.split()) or not all(0 <= size < 2**63 for size in sizes):
        problem = (
            f"The size line must come here: '{names}', as whole numbers from 0 to 2^63 - 1. "
            "Add or correct it."
        )
        raise file.error(line.start, line.text, problem)
    return sizes


def _whole_number(field: bytes) -> int:
    """Parses a size, which R may write as 1e+05. Gives -1 for anything but a whole number."""
    match = _SIZE.fullmatch(field)
    if not match:
        return -1
    whole, fraction, exponent = match.groups(b"")
    size, rest = divmod(int(whole + fraction) * 10 ** int(exponent or 0), 10 ** len(fraction))
    return -1 if rest else int(size)


@dataclass(frozen=True, slots=True)
class _MtxPiece:
    """A range of a file's entries, which a task reads."""

    range: TextRange
    header: Header
    options: ReadOptions
    first_entry: int  # known only in an array file

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    @property
    def _base(self) -> int:
        return 1 if self.options.feature_base is None else self.options.feature_base

    def read(self) -> Iterator[Chunk]:
        first_entry = self.first_entry
        for chunk in self.range.chunks():
            entries = self._parse(chunk)
            tally = {"entries": len(entries.rows)}
            if self.header.is_array:
                assert entries.values is not None
                entries = _place_values(entries.values, first_entry, self.header)
                first_entry += tally["entries"]
            if self.header.mirror:
                tally["upper"] = int((entries.rows < entries.columns).sum())
                tally["lower"] = int((entries.rows > entries.columns).sum())
                entries = self._mirrored(entries)
            if self.options.transpose:
                entries = entries.transposed()
            yield Chunk({FEATURES: entries}, chunk.done, tally)

    def _parse(self, chunk: TextChunk) -> Entries:
        header = self.header
        dtype = self.options.dtype
        most = len(chunk.data) // (2 if header.is_array else 4) + 2
        rows, columns, values = (pooled(most, np.int64) for _ in range(3))
        n_entries, fault, position = parser.parse_entries(
            chunk.data,
            (header.n_rows, header.n_columns),
            self._base,
            not header.is_array,
            header.has_values,
            value_rule(dtype, is_whole=header.is_whole),
            parser.no_layouts(),
            rows,
            columns,
            values,
        )
        if fault:
            raise self.range.file.error_in(chunk, position, self._explain(fault, chunk, position))
        own_values = as_values(values[:n_entries], dtype) if header.has_values else None
        return Entries(rows[:n_entries], columns[:n_entries], own_values)

    def _explain(self, fault: int, chunk: TextChunk, position: int) -> str:
        header = self.header
        data = chunk.data.tobytes()
        line = data[data.rfind(b"\n", 0, position) + 1 :].partition(b"\n")[0]
        fields = [] if header.is_array else ["row", "column"]
        if header.has_values:
            fields.append("value")
        layout = f"Under this banner an entry is '{' '.join(fields)}', separated by spaces"
        if fault == parser.OUTSIDE:
            return self._explain_outside(line.split()[:2])
        if fault == parser.BAD_INDEX:
            return f"An index is not a whole number. {layout}; correct the line."
        if fault == parser.TOO_FEW_FIELDS:
            return f"The line is too short. {layout}; was the file cut, or is it a pattern?"
        if fault == parser.TOO_MANY_FIELDS:
            return f"The line has too many fields. {layout}; correct the line or the banner."
        if fault == NOT_A_NUMBER and b"," in line:
            return DECIMAL_COMMA
        return explain_value_fault(fault, self.options.dtype, is_labels=self.options.is_labels)

    def _explain_outside(self, fields: list[bytes]) -> str:
        n_rows, n_columns = self.header.n_rows, self.header.n_columns
        base = self._base
        outside = (
            f"An index lies outside the matrix: rows run from {base} to {n_rows - 1 + base} and "
            f"columns from {base} to {n_columns - 1 + base}."
        )
        indices = [int(field) - base for field in fields if field.isdigit() and len(field) < 20]
        if -1 in indices:
            keyword = self.options.keyword("feature_base")
            return f"{outside} The file looks zero-based; if so, pass {keyword}=0."
        if len(indices) == 2 and indices[0] < n_columns and indices[1] < n_rows:
            return (
                f"{outside} Correct the entry; or, if rows and columns are swapped throughout, "
                "exchange the first two numbers of the size line, and pass "
                f"{self.options.keyword('transpose')}=True."
            )
        return f"{outside} Correct the entry or the size line."

    def _mirrored(self, entries: Entries) -> Entries:
        """Adds the entries across the diagonal, which a symmetric file leaves out."""
        is_diagonal = entries.rows == entries.columns
        rows, columns, values = entries.where(~is_diagonal).transposed()
        if entries.values is not None and values is not None:
            if self.header.mirror < 0:
                self._check_skew(entries, is_diagonal)
                values = -values
            values = np.concatenate([entries.values, values])
        return Entries(np.r_[entries.rows, rows], np.r_[entries.columns, columns], values)

    def _check_skew(self, entries: Entries, is_diagonal: Array) -> None:
        assert entries.values is not None
        is_faulty = is_diagonal & (entries.values != 0)
        if self.options.dtype == "int64":
            is_faulty |= entries.values == -(2**63)
        if is_faulty.any():
            row, column, value = (array[is_faulty.argmax()] for array in entries)  # type: ignore[index]
            raise InputError(
                f"{self.range.file}: the entry '{row + self._base} {column + self._base} {value}' "
                "cannot be negated across the diagonal, as a skew-symmetric matrix needs. Correct "
                "it, or write the matrix as general."
            )


def _count_entries(text: TextRange) -> Tally:
    return Counter(entries=sum(parser.count_entries(chunk.data) for chunk in text.chunks()))


def _place_values(values: Array, first_entry: int, header: Header) -> Entries:
    """Places an array's values. It lists each column whole, or from the diagonal down."""
    places = np.flatnonzero(values)
    values = values[places]
    places = places + first_entry
    if not header.mirror:
        columns, rows = np.divmod(places, max(header.n_rows, 1))
        return Entries(rows, columns, values)
    first_rows = np.arange(header.n_rows)
    if header.mirror < 0:  # a skew-symmetric array leaves out its diagonal
        first_rows += 1
    column_starts = offsets_of(header.n_rows - first_rows)
    columns = np.searchsorted(column_starts, places, side="right") - 1
    return Entries(first_rows[columns] + places - column_starts[columns], columns, values)


def _check_count(file: SourceFile, header: Header, n_found: int) -> None:
    if n_found != header.n_entries:
        cause = (
            "It looks truncated: fetch or write it again"
            if n_found < header.n_entries
            else "Correct the size line"
        )
        accept = "" if header.is_array else ", or pass check_counts=False to accept what it holds"
        raise InputError(
            f"{file} declares {header.n_entries:,} entries but holds {n_found:,}. {cause}{accept}."
        )


def _check_totals(file: SourceFile, header: Header, options: ReadOptions, tally: Tally) -> None:
    if tally["upper"] and tally["lower"]:
        raise InputError(
            f"{file} is declared symmetric but stores both triangles ({tally['lower']:,} entries "
            f"below the diagonal, {tally['upper']:,} above), so mirroring could double values. "
            "Change the banner's last word to 'general', or keep one triangle."
        )
    if options.check_counts:
        _check_count(file, header, tally["entries"])
