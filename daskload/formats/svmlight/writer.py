"""Writes svmlight and the Extreme Classification text, each with a file of row ids."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from daskload.core.builtin_fields import FEATURES, LABELS, features_of, label_type, labels_of
from daskload.core.errors import InputError
from daskload.core.schema import DenseType, Schema
from daskload.formats.export import (
    Export,
    ExportedRows,
    ExportInfo,
    Output,
    join,
    payload,
    regrouped,
    text,
)

_TARGET, _QID = "target", "qid"


def encode(first_index: int, block: ExportedRows) -> dict[str, Any]:
    """Formats a block's rows as lines, and their ids."""
    features, labels = features_of(block.rows).with_values(), labels_of(block.rows)
    # Readers skip a blank line, so a row that would be one gets an explicit zero.
    is_blank = sum(np.diff(matrix.offsets) for matrix in (features, labels) if matrix) == 0
    places = features.offsets[:-1][is_blank]
    indices, values = (
        np.insert(np.asarray(a), places, 0) for a in (features.indices, features.values)
    )
    offsets = features.offsets + np.r_[0, np.cumsum(is_blank)]
    # Each pair brings its space, as Omikuji refuses a line that ends in one.
    entries = join(b" ", text(indices + np.int64(first_index)), b":", text(values))
    pairs = regrouped(entries, offsets, b"")
    head = regrouped(text(labels.indices), labels.offsets, b",") if labels else b""
    columns = block.rows.columns
    if _TARGET in columns:
        head = text(np.asarray(columns[_TARGET].values))
    query = (b" qid:", text(np.asarray(columns[_QID].values))) if _QID in columns else ()
    return {
        "rows": payload(join(head, *query, pairs, b"\n")),
        "ids": payload(join(text(block.rows.ids), b"\n")),
    }


def outputs(name: str, has_header: bool, data: ExportInfo) -> Iterator[Output]:
    """Names the two files. The xc format starts with a header of sizes."""
    features, labels = data.schema.matrix(FEATURES), label_type(data.schema)
    if labels and labels.has_values:
        raise InputError(
            'Some labels are not 1, and this format has only their ids. Use format="mtx".'
        )
    sizes = f"{data.totals.n_rows} {features.n_columns} {labels.n_columns if labels else 0}\n"
    yield Output(name, sizes.encode() if has_header else b"", "rows")
    yield Output(f"{name}.row_ids", b"", "ids")


def holds(schema: Schema) -> list[str]:
    """Lists the fields that a line can hold: a target in place of labels, and a qid."""

    def is_number(name: str, kinds: str) -> bool:
        if name not in schema:
            return False
        type = schema[name]
        if not isinstance(type, DenseType):
            return False
        return type.width is None and np.dtype(type.dtype).kind in kinds

    fields = [_TARGET] if LABELS not in schema and is_number(_TARGET, "biuf") else []
    return [*fields, _QID] if is_number(_QID, "iu") else fields


EXPORTS = [
    Export(
        "svmlight", partial(encode, 1), partial(outputs, "data.svm", False), holds, group_field=_QID
    ),
    Export("xc", partial(encode, 0), partial(outputs, "data.xc", True)),
]
