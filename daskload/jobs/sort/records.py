"""An entry on its way through the sort.

A record is a key, `position << column_bits | column`, followed by the value's 64 bits if the
matrix has values. Values stay that wide so that duplicates are summed before any rounding.

Where a bucket's rows and the columns fit in 32 bits, only those bits of the key are kept: whoever
reads a record knows its bucket. Keys are thus compared by their distance from the bucket's first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from daskload.support.arrays import Array
from daskload.sources.interface import Shape


class RecordType(NamedTuple):
    key_bits: int
    column_bits: int
    has_values: bool

    @classmethod
    def of(cls, shape: Shape, bucket_bits: int, most_column_bits: int) -> RecordType:
        """A bucket has 2**bucket_bits rows."""
        if shape.n_columns is not None and shape.n_columns << bucket_bits <= 2**32:
            return cls(32, 32 - bucket_bits, shape.has_values)
        return cls(64, most_column_bits, shape.has_values)

    @property
    def dtype(self) -> np.dtype[Any]:
        """A pattern's `value` is an array of no items, so one kernel serves both kinds."""
        return np.dtype([("key", f"u{self.key_bits // 8}"), ("value", "i8", (+self.has_values,))])

    @property
    def budget_bytes(self) -> int:
        """What a record counts for in a task's size. Sorting widens its key again."""
        return 8 * (1 + self.has_values)

    @property
    def key_mask(self) -> int:
        return (1 << min(self.key_bits, 63)) - 1

    def rows(self, records: Array, first_position: int) -> Array:
        """Each record's row, counted from the start of the bucket that holds them all."""
        first_key = first_position << self.column_bits & self.key_mask
        rows: Array = records["key"] - first_key  # which wraps, as the keys did
        rows >>= self.column_bits
        return rows
