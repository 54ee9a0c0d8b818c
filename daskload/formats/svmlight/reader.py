"""Opens svmlight files, which have a line for each row: its labels, and then its features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import NoReturn

import pyarrow as pa

from daskload.core.arrays import KIB
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import InputError
from daskload.core.threads import in_parallel
from daskload.formats.source import FieldReader, Format, Piece, Reading, ReadOptions, Shape, Source
from daskload.formats.svmlight.lines import (
    HEADS,
    QID,
    TARGET,
    Counted,
    Lines,
    count_files,
    dialect_of,
    label_shape,
)
from daskload.formats.tables.table import field_readers, table_source
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile

_LINE = re.compile(
    rb"\s*+(?:[+-]?[\d.][\d.eE+,-]*+(?!:))?(?:\s*qid:\d+)?((?:\s*+\d++:[^\s#]++)*+)\s*+(?:#.*)?"
)
_BASE = re.compile(rb"column indices are (zero|one)-based", re.IGNORECASE)
_WEIGHTED = re.compile(rb"([+-]?\d{1,2})(?:\.0*)?:[\d.eE+-]+(?:\s+qid:\d+)?(?:\s+(\d{1,18}):)?")
_HEAD_BYTES = 16 * KIB
_PARALLEL_REQUESTS = 8


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    heads = list(in_parallel(_first_lines, files, _PARALLEL_REQUESTS))
    reading = reading.for_table(str(files[0]), _heads_in(heads))
    options = reading.options
    may_lack_labels = reading.inherited is not None and LABELS in reading.inherited.fields
    counted = count_files(files, [file.text_start() for file in files], reading, has_features=True)
    if not any(each.total["rows"] for each in counted):
        _refuse_empty(files[0])
    for each, head in zip(counted, heads, strict=True):
        _refuse_weights(each, head, options)
    bases = _feature_bases(counted, heads, reading)

    has_labels = options.n_labels is not None or options.label_base is not None
    has_labels |= reading.label_names is not None or may_lack_labels
    if any(TARGET in spec.columns for spec in reading.fields) and not has_labels:
        options = replace(options, skips_labels=True)
    names = reading.label_names
    n_labels = len(names) if names and options.n_labels is None else options.n_labels
    labels = label_shape(counted, n_labels, options.label_base)
    is_binary = int(labels.n_columns == 1)
    needs_qid = any(QID in spec.columns and spec.fill is None for spec in reading.fields)
    shapes = {FEATURES: Shape(None)}
    has_any = any(each.total["labels"] for each in counted)
    has_any |= n_labels is not None and not may_lack_labels
    if has_any and not options.skips_labels:
        shapes[LABELS] = labels

    sources = []
    for each, base in zip(counted, bases, strict=True):
        dialect = dialect_of(options, feature_base=base)._replace(is_binary=is_binary)
        n_rows, lines = each.pieces(dialect, options)
        table = _HeadTable(str(each.file), n_rows, [replace(x, needs_qid=needs_qid) for x in lines])
        readers = field_readers(table, reading.fields, options.dtype)
        source = table_source(table, readers, reading.range_bytes)
        pieces = table.pieces(readers, reading.range_bytes)
        fields = {**shapes, **source.fields}
        layout = {"feature_base": dialect.feature_base}
        sources.append(replace(source, fields=fields, pieces=pieces, layout=layout))
    return sources


def recognises(file: SourceFile, head: bytes) -> bool:
    """Checks that the first lines keep to the grammar, up to one that has a feature."""
    if b"\0" in head or not re.match(rb"[\s#+\-.\d]", head):
        return False
    for line in islice(file.lines(), 1000):
        start = line.text if len(line.text) < 200 else line.text[:200].rpartition(b" ")[0]
        after_first = start.partition(b" ")[2]
        if _WEIGHTED.match(start) and b":" in after_first:  # refused later, by name
            start = after_first
        match = _LINE.fullmatch(start)
        if not match:
            return False
        if match[1]:  # the features
            return True
    return False


FORMAT = Format(
    "svmlight",
    (".svm", ".svmlight", ".libsvm"),
    open_files,
    frozenset({"feature_base", "label_base", "fields"}),
    recognises=recognises,
    has_parts=True,
)


def _refuse_empty(file: SourceFile) -> NoReturn:
    """Refuses a file without rows, which may be one long comment if its lines end in bare CRs."""
    for line in file.lines():
        if b"\r" in line.text:
            raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
    raise InputError(f"{file} holds no rows. If it was cut short, fetch or write it again.")


def _first_lines(file: SourceFile) -> list[Line]:
    lines = takewhile(lambda line: line.start < _HEAD_BYTES, file.lines())
    return [line for line in lines if line.text.strip()]


def _heads_in(heads: Sequence[list[Line]]) -> list[str]:
    """Finds which of a target and a qid the files' first lines have."""
    lines = [line.text.partition(b"#")[0] for head in heads for line in head]
    firsts = [line.split()[0] for line in lines if line.strip()]
    found = {TARGET: any(b":" not in first for first in firsts), QID: b"qid:" in b" ".join(lines)}
    return [name for name, is_found in found.items() if is_found]


def _feature_bases(
    counted: Sequence[Counted], heads: Sequence[list[Line]], reading: Reading
) -> list[int]:
    """Finds each file's first index: 1, unless scikit-learn's comment or a recipe says 0."""
    options = reading.options
    stated = [_stated_base(head) for head in heads]
    recipe = reading.inherited.recipe if reading.inherited else None
    if recipe and recipe.get("format") == "svmlight" and recipe.get("feature_base") is not None:
        stated = [recipe.get("feature_base") if base is None else base for base in stated]
    silent = [
        c.file for c, base in zip(counted, stated, strict=True) if base is None and c.total["rows"]
    ]
    if 0 in stated and silent and options.feature_base is None:
        raise InputError(
            f"{counted[stated.index(0)].file} says that its indices count from 0, and {silent[0]} "
            f"does not say. If they do in all, pass {options.keyword('feature_base')}=0; otherwise "
            "start that file with the line '# Column indices are one-based'."
        )
    return [1 if base is None else base for base in stated]


def _stated_base(head: list[Line]) -> int | None:
    for line in takewhile(lambda line: line.text.lstrip().startswith(b"#"), head):
        if match := _BASE.search(line.text):
            return 0 if match[1].lower() == b"zero" else 1
    return None


def _refuse_weights(counted: Counted, head: list[Line], options: ReadOptions) -> None:
    """Refuses XGBoost's label:weight, which looks like the first feature of a row without labels.

    Writers start such a row with a space. Where no labels are wanted, only a pair that is out of
    order gives the weights away.
    """
    rows = [line for line in head if not line.text.lstrip().startswith(b"#")]
    starts = list(filter(None, (_WEIGHTED.match(line.text) for line in rows)))
    if counted.total["labels"] and starts and not options.skips_labels:
        _refuse_weights_on_some_lines(counted.file, rows)
    if counted.total["labels"] or not rows or len(starts) < len(rows):
        return
    is_out_of_order = any(start[2] and int(start[1]) >= int(start[2]) for start in starts)
    wants_no_labels = options.skips_labels or options.is_labels or options.n_labels == 0
    if wants_no_labels and (not is_out_of_order or options.n_labels == 0):
        return
    as_features = "start each line with a space" if wants_no_labels else "pass n_labels=0"
    raise counted.file.error(
        rows[0].start,
        rows[0].text,
        "Each line starts with a pair, which could be XGBoost's label:weight, or a feature of a "
        "row without labels. If it is a weight, drop it, as sed -E 's/^([^ :]+):[^ ]+/\\1/' does, "
        f"and keep it by daskload.add_fields; if it is a feature, {as_features}.",
    )


def _refuse_weights_on_some_lines(file: SourceFile, rows: list[Line]) -> None:
    """Refuses a line that starts with a pair, where all other lines have exactly one label."""
    others = [line.text for line in rows if not _WEIGHTED.match(line.text)]
    if others and not any(text[:1].isspace() or b"," in text.split()[0] for text in others):
        line = next(line for line in rows if _WEIGHTED.match(line.text))
        raise file.error(
            line.start,
            line.text,
            "The other lines have one label each, and this one starts with a pair. If that is "
            "XGBoost's label:weight, drop the weight; if the row has no label, start the line "
            "with a space.",
        )


@dataclass(frozen=True)
class _HeadTable:
    """Presents the target and the qid before each line's features as a table."""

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
