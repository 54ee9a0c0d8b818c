"""Counts and reads lines in svmlight's grammar, for the formats svmlight, xc and ids."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from daskload.core.arrays import offsets_of, pooled
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import InputError
from daskload.formats.source import (
    Chunk,
    Entries,
    FieldReader,
    Reading,
    ReadOptions,
    Shape,
    Tally,
    Values,
)
from daskload.formats.svmlight import parser
from daskload.formats.svmlight.parser import SvmlightDialect
from daskload.formats.tables.table import columns_of
from daskload.formats.text.files import SourceFile, TextChunk, TextRange
from daskload.formats.text.numbers import (
    DECIMAL_COMMA,
    NOT_A_NUMBER,
    as_values,
    explain_value_fault,
    value_rule,
)

NO_LIMIT = 2**63 - 1
TARGET, QID = "target", "qid"
HEADS = {TARGET: pa.float64(), QID: pa.int64()}  # what may stand before a line's features


@dataclass(frozen=True)
class Counted:
    """A file's ranges, and what the counting pass found in each."""

    file: SourceFile
    ranges: list[TextRange]
    tallies: list[Tally]

    @property
    def total(self) -> Tally:
        return sum(self.tallies, Counter[str]())

    def blanks_are_rows(self, n_rows: int, authority: str, *, is_strict: bool = True) -> bool:
        """Decides by a known number of rows whether blank lines are empty rows, or only noise."""
        filled, blanks = self.total["rows"], self.total["blanks"]
        if is_strict and n_rows not in (filled, filled + blanks):
            also = f" and {blanks:,} blank lines" if blanks else ""
            raise InputError(
                f"{self.file} holds {filled:,} rows{also}, but {authority} {n_rows:,}. Give it one "
                "line for each row; if it was cut short, fetch it again."
            )
        return n_rows != filled

    def pieces(self, dialect: SvmlightDialect, options: ReadOptions) -> tuple[int, list[Lines]]:
        """Gives the number of rows, and the pieces that read them."""
        lengths = [
            t["rows"] + (t["blanks"] if dialect.blanks_are_rows else 0) for t in self.tallies
        ]
        *firsts, n_rows = offsets_of(lengths).tolist()
        return n_rows, [
            Lines(r, dialect, options, n) for r, n in zip(self.ranges, firsts, strict=True)
        ]


def count_files(
    files: Sequence[SourceFile], starts: Sequence[int], reading: Reading, *, has_features: bool
) -> list[Counted]:
    """Counts the rows and the kinds of label in each file, from its byte in `starts`."""
    ranges = [f.ranges(start, reading.range_bytes) for f, start in zip(files, starts, strict=True)]
    count = partial(_count, int(has_features))
    tallies = iter(reading.count(count, [text for texts in ranges for text in texts]))
    return [
        Counted(f, texts, list(islice(tallies, len(texts))))
        for f, texts in zip(files, ranges, strict=True)
    ]


def dialect_of(options: ReadOptions, *, feature_base: int) -> SvmlightDialect:
    return SvmlightDialect(
        has_features=1,
        skips_labels=int(options.skips_labels or options.is_labels),
        blanks_are_rows=0,
        is_binary=0,
        label_base=options.label_base or 0,
        n_labels=NO_LIMIT if options.n_labels is None else options.n_labels,
        feature_base=feature_base if options.feature_base is None else options.feature_base,
        n_features=NO_LIMIT if options.n_features is None else options.n_features,
        rule=value_rule(options.dtype),
    )


def label_shape(counted: list[Counted], n_labels: int | None, base: int | None) -> Shape:
    """Decides whether labels are ids, or say yes and no in a single column.

    They say yes and no if they are -1 and +1; or 0 and 1, where `n_labels` is 1. Ones without a
    sign are otherwise the id 1. Zeros stay the id 0 if `base` is given, or if there are no ones and
    other rows say no by having no label.
    """
    total = sum((each.total for each in counted), Counter[str]())
    ids = Shape(None, has_values=False)
    if not total["others"] and (total["minus_ones"] or total["plus_ones"] or n_labels == 1):
        return ids._replace(n_columns=1)
    has_ones = total["labels"] > total["zeros"]
    lacks_some = total["rows"] + total["blanks"] > total["labels"]
    is_zero_one = total["others"] == total["zeros"] and not total["minus_ones"]
    if is_zero_one and n_labels == 1 and base is None and (has_ones or not lacks_some):
        return ids._replace(n_columns=1)
    return ids._replace(zero_may_mean_no=not lacks_some)


def _count(has_features: int, text: TextRange) -> Tally:
    counts = np.zeros(len(parser.COUNTS), np.int64)
    for chunk in text.chunks():
        parser.count_lines(chunk.data, has_features, counts)
    return Counter(dict(zip(parser.COUNTS, counts.tolist(), strict=True)))


@dataclass(frozen=True, slots=True)
class Lines:
    """The piece that reads a range of lines."""

    range: TextRange
    dialect: SvmlightDialect
    options: ReadOptions
    first_row: int
    readers: Mapping[str, FieldReader] | None = None  # of HEADS, in a format that offers them
    needs_qid: bool = False

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        row = self.first_row
        for chunk in self.range.chunks():
            features = pooled(3 * (len(chunk.data) // 4 + 1), np.int64).reshape(3, -1)
            labels = pooled(2 * (len(chunk.data) // 2 + 1), np.int64).reshape(2, -1)
            first_row = row
            row, n_features, n_labels, fault, position = parser.parse_lines(
                chunk.data, self.dialect, row, features, labels
            )
            if fault:
                raise self.range.file.error_in(
                    chunk, position, self._explain(fault, chunk, position)
                )
            rows, columns, values = features[:, :n_features]
            matrices: dict[str, Entries | Values] = {
                FEATURES: Entries(rows, columns, as_values(values, self.options.dtype)),
                LABELS: Entries(labels[0, :n_labels], labels[1, :n_labels], None),
            }
            if self.readers:
                heads = self._heads(chunk, first_row, row - first_row)
                matrices |= {name: r.read(heads, first_row) for name, r in self.readers.items()}
            yield Chunk(
                matrices if self.dialect.has_features else {FEATURES: matrices[LABELS]}, chunk.done
            )

    def _heads(self, chunk: TextChunk, first_row: int, n_rows: int) -> pa.RecordBatch:
        """Reads the target and the qid before each line's features, as a table."""
        wanted = np.isin(list(HEADS), columns_of(self.readers or {}))
        heads = np.zeros((2, n_rows), np.int64)
        found = np.zeros((2, n_rows), bool)
        _, fault, position = parser.read_heads(chunk.data, wanted, heads, found)
        if fault:
            problem = (
                "A target is one number" if fault == parser.BAD_TARGET else "A qid is an integer"
            )
            raise self.range.file.error_in(
                chunk, position, f"{problem}. Correct the line, or leave that field out."
            )
        if self.needs_qid and not found[1].all():
            raise InputError(
                f"{self.range.file}, row {first_row + found[1].argmin()} (counting from 0) has no "
                "qid. Write each row's query after its label, as in '1 qid:7 3:0.5'. If queries "
                "are in another file, leave that field out, and pass them to daskload.add_fields."
            )
        columns = heads[0].view(np.float64), heads[1]
        arrays = [pa.array(c, mask=~is_found) for c, is_found in zip(columns, found, strict=True)]
        return pa.record_batch(arrays, list(HEADS))

    def _explain(self, fault: int, chunk: TextChunk, position: int) -> str:
        dialect = self.dialect
        keyword = self.options.keyword
        if re.match(rb"\d+:\d+:", chunk.data[position:][:60].tobytes()):
            return (
                "That is libffm's field:index:value, and svmlight has no field. Drop each field "
                "number, as sed -E 's/ [0-9]+:([0-9]+:)/ \\1/g' does, and pass feature_base=0."
            )
        if fault == parser.BAD_LABEL and not dialect.has_features:
            return (
                "A line lists its row's label ids, as whole numbers. For a name on each line, or a "
                'header, pass label_format="csv"; for a file in another format, its label_format=.'
            )
        if fault == parser.BAD_LABEL:
            return "A line starts with its labels: whole numbers, joined by commas. Correct it."
        is_svmlight = self.readers is not None
        if fault == parser.FRACTIONAL_LABEL:
            cure = 'Keep it as a field, with fields=["target"]; or give' if is_svmlight else "Give"
            return (
                "The label is fractional, like a regression target, and labels here are ids. "
                f"{cure} targets as a matrix of one column, in labels=."
            )
        if fault == parser.LABEL_OUTSIDE:
            as_field = ' If they are targets, pass fields=["target"].' if is_svmlight else ""
            return (
                f"Labels run {_span(dialect.label_base, dialect.n_labels)}, or are all -1 and +1. "
                f"Renumber them, or change label_base or n_labels.{as_field}"
            )
        if fault == parser.BAD_PAIR:
            return (
                "Features are written index:value, and several labels are joined by commas. "
                'Correct the line; if it is a header of sizes, pass format="xc".'
            )
        if fault == parser.INDEX_OUTSIDE:
            other_base = 1 - dialect.feature_base
            return (
                f"Feature indices run {_span(dialect.feature_base, dialect.n_features)}. If they "
                f"count from {other_base}, pass {keyword('feature_base')}={other_base}; otherwise "
                f"correct the index or {keyword('n_features')}."
            )
        if fault == NOT_A_NUMBER and b"," in chunk.data[position:][:99].tobytes().split()[0]:
            return DECIMAL_COMMA
        return explain_value_fault(fault, self.options.dtype, is_labels=self.options.is_labels)


def _span(base: int, size: int) -> str:
    return f"from {base} to " + ("2^63 - 1" if size == NO_LIMIT else f"{size - 1 + base}")
