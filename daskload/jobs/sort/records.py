"""What goes through the sort: records of a fixed size, each a key and then some of a row.

| Field                    | Key                                  | Then                         |
|--------------------------|--------------------------------------|------------------------------|
| matrix                   | `(position << column_bits) + column` | the value's 64 bits, if any  |
| number, vector, category | the position                         | the row's bytes              |
| text                     | the position                         | a count, and that many bytes |

A matrix's values stay that wide so that duplicates are summed before any rounding. A long text
takes several records, which the sort keeps in order.

Where a bucket's rows and the columns fit in 32 bits, only those bits of the key are kept: whoever
reads a record knows its bucket. Keys are thus compared by their distance from the bucket's first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskload.sources.interface import Shape
from daskload.support.arrays import Array, offsets_of
from daskload.table.rows import Column
from daskload.table.schema import FieldType, TextType

_TEXT_BYTES = 27  # with its key and count, a record takes 32


class RecordType(NamedTuple):
    key_bits: int
    column_bits: int = 0
    has_values: bool = False
    payload_bytes: int = 0  # for all but a matrix
    is_ragged: bool = True

    @classmethod
    def of(cls, shape: Shape | FieldType, bucket_bits: int, most_column_bits: int) -> RecordType:
        """A bucket has 2**bucket_bits rows."""
        if isinstance(shape, FieldType):
            n_bytes = 1 + _TEXT_BYTES if shape.is_ragged else -(-shape.value_bytes // 4) * 4
            return cls(32 if bucket_bits <= 32 else 64, 0, False, n_bytes, shape.is_ragged)
        if shape.n_columns is not None and shape.n_columns << bucket_bits <= 2**32:
            return cls(32, 32 - bucket_bits, shape.has_values)
        return cls(64, most_column_bits, shape.has_values)

    @property
    def dtype(self) -> np.dtype[Any]:
        """A pattern's `value` is an array of no items, so one kernel serves all matrices."""
        value = ("u1", (self.payload_bytes,)) if self.payload_bytes else ("i8", (+self.has_values,))
        return np.dtype([("key", f"u{self.key_bits // 8}"), ("value", *value)])

    @property
    def budget_bytes(self) -> int:
        """What a record counts for in a task's size. Sorting widens its key again."""
        return 8 * (1 + self.has_values) + self.payload_bytes

    @property
    def key_mask(self) -> int:
        return (1 << min(self.key_bits, 63)) - 1

    def rows(self, records: Array, first_position: int) -> Array:
        """Each record's row, counted from the start of the bucket that holds them all."""
        first_key = first_position << self.column_bits & self.key_mask
        rows: Array = records["key"] - first_key  # which wraps, as the keys did
        rows >>= self.column_bits
        return rows


def dense_records(type: RecordType, positions: Array, values: Array) -> Array:
    records, rows = np.zeros(len(positions), type.dtype), values.reshape(len(positions), -1)
    records["key"] = positions
    records["value"][:, : rows[0].nbytes] = np.ascontiguousarray(rows).view(np.uint8)
    return records


def text_records(type: RecordType, positions: Array, text: Column) -> tuple[Array, Array]:
    """The records, and each one's position."""
    lengths = np.diff(np.asarray(text.offsets))
    n_records = -(-lengths // _TEXT_BYTES)
    counts = np.full(n_records.sum(), _TEXT_BYTES, np.uint8)
    counts[np.cumsum(n_records)[lengths > 0] - 1] = (lengths[lengths > 0] - 1) % _TEXT_BYTES + 1
    records, positions = np.zeros(len(counts), type.dtype), np.repeat(positions, n_records)
    records["key"], records["value"][:, 0] = positions, counts
    records["value"][:, 1:][np.arange(_TEXT_BYTES) < counts[:, None]] = text.values
    return records, positions


def text_from(records: Array, rows: Array, n_rows: int) -> Column:
    lengths = np.bincount(rows, records["value"][:, 0], n_rows).astype(np.int64)
    payloads = records["value"][np.argsort(rows, kind="stable")]
    data = payloads[:, 1:][np.arange(_TEXT_BYTES) < payloads[:, :1]]
    return Column(TextType(), offsets_of(lengths), None, data)
