"""Plans the external sort: its records, task sizes, buckets and parts. It touches no file.

Stored positions are cut into buckets, and every spill file holds its records bucket by bucket:

                 bucket 0   bucket 1   bucket 2   bucket 3
    spill a     |--------|----------|--|------------------------|
    spill b     |------|------------|----|--------------------------|
                 `------- part 0 -------' `--- too large: split again

So a part, which is a run of buckets, is one slice of each spill.

Where parts begin depends on the machine's memory, and where row groups begin must not. So positions
are first halved again and again, until each **unit** is small. A part is whole units, and each unit
is cut into row groups by itself.

A record has a fixed size, and is a key and then some of a row:

| Field                    | Key                                  | Then                         |
|--------------------------|--------------------------------------|------------------------------|
| matrix                   | `(position << column_bits) + column` | the value's 64 bits, if any  |
| number, vector, category | the position                         | the row's bytes              |
| sequence                 | the position                         | one item's bytes             |
| text                     | the position                         | a count, and that many bytes |

Numbers, vectors and categories that a source gives for the same rows share one record. With a spill
for each, a table of many fields would have as many times the files, and each part would read all.

A matrix's values stay that wide so that duplicates are summed before any rounding. A sequence or a
long text takes several records, which the sort keeps in order.

Where a bucket's rows and the columns fit in 32 bits, only those bits of the key are kept: whoever
reads a record knows its bucket. Keys are thus compared by their distance from the bucket's first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import GIB, MIB, Array, cut_by_size, offsets_of
from daskload.core.rows import Column
from daskload.core.schema import CategoryType, FieldType, SequenceType, TextType
from daskload.formats.source import Shape

_TEXT_BYTES = 27  # with its key and count, a record takes 32

MAX_FAN_OUT = 512  # more buckets would make slices too small to be worth a request
ROW_BYTES = 40  # what assembling costs for a row, even an empty one
TASK_MEMORY_FACTOR = 3  # a task's peak, in units of part_bytes
_USUAL_PART_BYTES = 48 * MIB
_GROUPS_IN_A_UNIT = 8  # by their bytes, though records take more room than rows


@dataclass(frozen=True, slots=True)
class Sizes:
    range_bytes: int  # of text in a parse task
    part_bytes: int  # of records in an assemble task
    fan_out: int
    unit_bytes: int = 0  # of records. With 0, a part may begin anywhere.

    @property
    def spill_bytes(self) -> int:
        """A spill is held twice while it is grouped. Tiny ones would only multiply files."""
        return max(self.part_bytes * 2 // 3, 4096)

    @classmethod
    def choose(
        cls,
        n_input_bytes: int,
        thread_memory: int,
        range_bytes: int | None,
        part_bytes: int | None,
        row_group_bytes: int = 0,
    ) -> Sizes:
        """Grow tasks until one round of buckets will do, as far as a thread's memory allows."""
        unit_bytes = min(_GROUPS_IN_A_UNIT * row_group_bytes, part_bytes or _USUAL_PART_BYTES)
        wanted = min(max(n_input_bytes // 200, _USUAL_PART_BYTES), GIB)
        part_bytes = part_bytes or max(
            min(wanted, affordable_part_bytes(thread_memory)), unit_bytes
        )
        range_bytes = range_bytes or max(part_bytes * 2 // 3, MIB)
        return cls(range_bytes, part_bytes, MAX_FAN_OUT, unit_bytes)


def affordable_part_bytes(thread_memory: int) -> int:
    """Fit a task into half a thread's memory. The rest is for Python and the libraries."""
    return max(thread_memory // (2 * TASK_MEMORY_FACTOR), MIB)


class Grid(NamedTuple):
    """Stored positions `start` up to `stop`, in buckets of 2**shift."""

    start: int
    stop: int
    shift: int

    @classmethod
    def over(cls, positions: range, fan_out: int) -> Grid:
        rows_per_bucket = -(-len(positions) // fan_out)
        return cls(positions.start, positions.stop, max(rows_per_bucket - 1, 0).bit_length())

    @property
    def edges(self) -> Array:
        return np.append(np.arange(self.start, self.stop, 1 << self.shift), self.stop)


class SpillIndex(NamedTuple):
    """Where a spill's buckets lie. Both lists run over the grid's edges."""

    name: str
    fields: Sequence[str]  # that share its records
    offsets: list[int]  # in records
    sums: list[int]  # of the 32-bit words before the edge: a checksum for any run of buckets


@dataclass(frozen=True, slots=True)
class SpillSlices:
    """Some fields' records for a run of buckets: a slice of each spill, in source order."""

    type: RecordType
    names: list[str]
    offsets: Array  # (spills, edges)
    sums: Array

    @classmethod
    def of(cls, spills: Sequence[SpillIndex], type: RecordType, n_edges: int) -> SpillSlices:
        offsets = np.array([spill.offsets for spill in spills], np.int64).reshape(-1, n_edges)
        sums = np.array([spill.sums for spill in spills], np.int64).reshape(-1, n_edges)
        return cls(type, [spill.name for spill in spills], offsets, sums)

    @property
    def lengths(self) -> Array:
        """The records in each slice."""
        return np.subtract(self.offsets[:, -1], self.offsets[:, 0])

    @property
    def n_bytes(self) -> int:
        return int(self.lengths.sum()) * self.type.budget_bytes

    def narrowed(self, buckets: range) -> SpillSlices:
        edges = slice(buckets.start, buckets.stop + 1)
        used = np.flatnonzero(self.offsets[:, buckets.stop] > self.offsets[:, buckets.start])
        names = [self.names[i] for i in used]
        return SpillSlices(self.type, names, self.offsets[used, edges], self.sums[used, edges])

    def split(self, n_bytes: int) -> Iterator[SpillSlices]:
        """Group the slices into runs that each fit in `n_bytes`."""
        for span in cut_by_size(self.lengths * self.type.budget_bytes, n_bytes):
            some = slice(span.start, span.stop)
            yield SpillSlices(self.type, self.names[some], self.offsets[some], self.sums[some])


@dataclass(frozen=True, slots=True)
class Buckets:
    """A run of buckets, and where their records lie."""

    edges: Array  # stored positions
    slices: Mapping[tuple[str, ...], SpillSlices]  # by the fields that share records
    row_bytes: int  # what a row takes, though it has no record

    @classmethod
    def of(
        cls, grid: Grid, spills: Sequence[SpillIndex], types: Mapping[str, RecordType]
    ) -> Buckets:
        edges = grid.edges
        by_fields: dict[tuple[str, ...], list[SpillIndex]] = {
            (field,): [] for field, type in types.items() if type.is_ragged
        }
        for spill in spills:
            by_fields.setdefault(tuple(spill.fields), []).append(spill)
        slices = {
            fields: SpillSlices.of(own, RecordType.shared([types[f] for f in fields]), len(edges))
            for fields, own in by_fields.items()
        }
        return cls(edges, slices, row_bytes_of(types))

    @property
    def positions(self) -> range:
        return range(self.edges[0], self.edges[-1])

    @property
    def n_bytes(self) -> int:
        return int(self._bucket_bytes().sum())

    def cut(self, sizes: Sizes, n_positions: int) -> list[Buckets]:
        """Cut into runs of units that fit `part_bytes`. A bucket that is too large comes alone."""
        n_bytes = self._bucket_bytes()
        cuts = cut_into_units(self.edges, n_bytes, n_positions, sizes.unit_bytes)
        runs = cut_by_size(np.diff(offsets_of(n_bytes)[cuts]), sizes.part_bytes)
        return [
            Buckets(
                self.edges[span.start : span.stop + 1],
                {fields: slices.narrowed(span) for fields, slices in self.slices.items()},
                self.row_bytes,
            )
            for span in (range(cuts[run.start], cuts[run.stop]) for run in runs)
        ]

    def _bucket_bytes(self) -> Array:
        n_bytes = np.diff(self.edges) * self.row_bytes
        for slices in self.slices.values():
            if slices.type.is_ragged:
                n_bytes += np.diff(slices.offsets.sum(axis=0)) * slices.type.budget_bytes
        return n_bytes


def row_bytes_of(types: Mapping[str, RecordType]) -> int:
    """Gives what any row counts for in a task's size, before its entries and texts."""
    return ROW_BYTES + sum(type.budget_bytes for type in types.values() if not type.is_ragged)


def cut_into_units(edges: Array, n_bytes: Array, n_positions: int, unit_bytes: int) -> list[int]:
    """Find which edges, between buckets or single positions, lie between units.

    The first and the last do. So an interval that reaches beyond them has been halved.

    >>> cut_into_units(np.arange(9), np.array([1, 1, 1, 1, 5, 1, 1, 1]), 8, unit_bytes=4)
    [0, 4, 5, 6, 8]
    """
    totals = offsets_of(n_bytes)
    cuts = [0]
    intervals = [(0, 1 << (n_positions - 1).bit_length())]
    while intervals:
        start, stop = intervals.pop()
        end = min(stop, n_positions)
        if end <= edges[0] or start >= edges[-1]:
            continue
        first, last = np.searchsorted(edges, [start, end]).tolist()
        is_inside = edges[0] <= start and end <= edges[-1]
        if is_inside and (last - first == 1 or totals[last] - totals[first] <= unit_bytes):
            cuts.append(last)
        else:
            middle = (start + stop) // 2
            intervals += (middle, stop), (start, middle)
    return cuts


class RecordType(NamedTuple):
    key_bits: int
    column_bits: int = 0
    has_values: bool = False
    payload_bytes: int = 0  # for all but a matrix
    is_ragged: bool = True
    is_code: bool = False  # which is widened again when it is assembled

    @classmethod
    def of(cls, shape: Shape | FieldType, bucket_bits: int, most_column_bits: int) -> RecordType:
        """Choose a field's records, for buckets of 2**bucket_bits rows."""
        if isinstance(shape, SequenceType):
            return cls.of(shape.item_type, bucket_bits, most_column_bits)._replace(is_ragged=True)
        if isinstance(shape, CategoryType):
            return cls(32 if bucket_bits <= 32 else 64, 0, False, 4, is_ragged=False, is_code=True)
        if isinstance(shape, FieldType):
            n_bytes = 1 + _TEXT_BYTES if shape.is_ragged else -(-shape.value_bytes // 4) * 4
            return cls(32 if bucket_bits <= 32 else 64, 0, False, n_bytes, shape.is_ragged)
        if shape.n_columns is not None and shape.n_columns << bucket_bits <= 2**32:
            return cls(32, 32 - bucket_bits, shape.has_values)
        return cls(64, most_column_bits, shape.has_values)

    @classmethod
    def shared(cls, types: Sequence[RecordType]) -> RecordType:
        """Give the record that holds each of these payloads, one after another."""
        return types[0]._replace(payload_bytes=sum(type.payload_bytes for type in types))

    @property
    def dtype(self) -> np.dtype[Any]:
        """A pattern's `value` is an array of no items, so one kernel serves all matrices."""
        value = ("u1", (self.payload_bytes,)) if self.payload_bytes else ("i8", (self._n_values,))
        return np.dtype([("key", f"u{self.key_bits // 8}"), ("value", *value)])

    @property
    def budget_bytes(self) -> int:
        """What a record counts for in a task's size. Sorting widens its key again."""
        return 8 * (1 + self._n_values) + self.payload_bytes + (4 if self.is_code else 0)

    @property
    def _n_values(self) -> int:
        return 1 if self.has_values else 0

    @property
    def key_mask(self) -> int:
        return (1 << min(self.key_bits, 63)) - 1

    def rows(self, records: Array, first_position: int) -> Array:
        """Give each record's row, counted from the start of the bucket that holds them all."""
        first_key = first_position << self.column_bits & self.key_mask
        rows: Array = records["key"] - first_key  # which wraps, as the keys did
        rows >>= self.column_bits
        return rows


def dense_records(types: Sequence[RecordType], positions: Array, fields: Sequence[Array]) -> Array:
    """Make a record for each row of some fields, whose own records are of these types."""
    records = np.zeros(len(positions), RecordType.shared(types).dtype)
    records["key"] = positions
    for values, payload in zip(fields, payloads_of(records, types), strict=True):
        rows = np.ascontiguousarray(values).reshape(len(positions), -1)
        payload[:, : rows[0].nbytes].view(rows.dtype)[:] = rows
    return records


def payloads_of(records: Array, types: Sequence[RecordType]) -> list[Array]:
    """View each field's bytes in the records that they share."""
    edges = accumulate((type.payload_bytes for type in types), initial=0)
    payloads = records["value"]
    return [payloads[:, start:stop] for start, stop in pairwise(edges)]


def text_records(type: RecordType, positions: Array, text: Column) -> tuple[Array, Array]:
    """Cut texts into records. Also returns each record's position."""
    lengths = np.diff(np.asarray(text.offsets))
    n_records = -(-lengths // _TEXT_BYTES)
    counts = np.full(n_records.sum(), _TEXT_BYTES, np.uint8)
    counts[np.cumsum(n_records)[lengths > 0] - 1] = (lengths[lengths > 0] - 1) % _TEXT_BYTES + 1
    positions = np.repeat(positions, n_records)
    records = np.zeros(len(counts), type.dtype)
    records["key"] = positions
    records["value"][:, 0] = counts
    records["value"][:, 1:][np.arange(_TEXT_BYTES) < counts[:, None]] = text.values
    return records, positions


def text_from(records: Array, rows: Array, n_rows: int) -> Column:
    """Join records to a column of texts again."""
    lengths = np.bincount(rows, records["value"][:, 0], n_rows).astype(np.int64)
    payloads = records["value"][np.argsort(rows, kind="stable")]
    data = payloads[:, 1:][np.arange(_TEXT_BYTES) < payloads[:, :1]]
    return Column(TextType(), offsets_of(lengths), None, data)
