"""svmlight, or LIBSVM: a line for each row, with its labels and then its features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import pyarrow as pa

from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.fields.columns import FieldReader
from daskload.sources.fields.table import field_readers, table_source
from daskload.sources.interface import Format, Piece, Reading, Shape, Source
from daskload.sources.text.files import BARE_CARRIAGE_RETURNS, SourceFile
from daskload.sources.text.row_lines import (
    HEADS,
    TARGET,
    Lines,
    count_files,
    dialect_of,
    label_shape,
)
from daskload.support.errors import InputError

_LINE = re.compile(
    rb"\s*+(?:[+-]?[\d.][\d.eE+,-]*+(?!:))?(?:\s*qid:\d+)?((?:\s*+\d++:[^\s#]++)*+)\s*+(?:#.*)?"
)


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    counted = count_files(files, [file.text_start() for file in files], reading, has_features=True)
    if not any(each.total["rows"] for each in counted):
        if line := next((line for line in files[0].lines() if b"\r" in line.text), None):
            raise files[0].error(line.start, line.text, BARE_CARRIAGE_RETURNS)
        raise InputError(f"{files[0]} holds no rows. If it was cut short, fetch or write it again.")
    has_labels = options.n_labels is not None or options.label_base is not None
    has_labels |= reading.label_names is not None
    if any(TARGET in spec.columns for spec in reading.fields) and not has_labels:
        options = replace(options, skips_labels=True)
    names = reading.label_names
    n_labels = len(names) if names and options.n_labels is None else options.n_labels
    labels = label_shape(counted, n_labels, options.label_base)
    dialect = dialect_of(options, feature_base=1)._replace(is_binary=int(labels.n_columns == 1))
    shapes = {FEATURES: Shape(None)}
    has_any = n_labels is not None or any(each.total["labels"] for each in counted)
    if has_any and not options.skips_labels:
        shapes[LABELS] = labels
    sources = []
    for each in counted:
        table = _Heads(str(each.file), *each.pieces(dialect, options))
        readers = field_readers(table, reading.fields, options.dtype)
        source = table_source(table, readers, reading.range_bytes)
        pieces = table.pieces(readers, reading.range_bytes)
        sources.append(replace(source, fields={**shapes, **source.fields}, pieces=pieces))
    return sources


def recognises(file: SourceFile, head: bytes) -> bool:
    """Its first lines keep to the grammar, and one has a feature."""
    if b"\0" in head or not re.match(rb"[\s#+\-.\d]", head):
        return False
    for line in islice(file.lines(), 1000):
        start = line.text if len(line.text) < 200 else line.text[:200].rpartition(b" ")[0]
        if not (match := _LINE.fullmatch(start)) or match[1]:
            return bool(match)
    return False


FORMAT = Format(
    "svmlight",
    (".svm", ".svmlight", ".libsvm"),
    open_files,
    frozenset({"feature_base", "label_base", "fields"}),
    recognises=recognises,
    has_parts=True,
)


@dataclass(frozen=True)
class _Heads:
    """What stands before each line's features, as a table."""

    name: str
    n_rows: int
    lines: Sequence[Lines]
    metadata = None

    @property
    def columns(self) -> list[str]:
        return list(HEADS)

    def sample(self, column: str) -> pa.Array:
        return pa.nulls(0, HEADS[column])

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        return [replace(lines, readers=readers) for lines in self.lines]
