"""Defines the task that turns a run of buckets into one part."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.counting_sort import counting_sort_bytes
from daskload.core.errors import InputError
from daskload.core.jit import i64, kernel, u64
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import FieldType, MatrixType, Schema, SequenceType
from daskload.formats.entries import tidy_rows
from daskload.formats.source import Shape
from daskload.formats.text.numbers import as_values, explain_value_fault, value_rule
from daskload.jobs.sort.interface import Sort
from daskload.jobs.sort.plan import Buckets, cut_into_units, payloads_of, text_from
from daskload.jobs.sort.spill import as_words, read_spills
from daskload.storage.destination import Run


@dataclass(frozen=True, slots=True)
class Assemble:
    number: int
    buckets: Buckets
    schema: Schema
    sort: Sort
    run: Run

    def __call__(self) -> Any:
        target, positions = self.sort.target, self.buckets.positions
        ids, places = target.rows_at(positions)
        n_bytes = np.full(len(positions), self.buckets.row_bytes)  # of each, as in the plan
        dense = self._dense_columns(ids, places)
        columns = {
            name: self._ragged(name, type, ids, places, n_bytes) if type.is_ragged else dense[name]
            for name, type in self.schema
        }
        units = partial(self._units, n_bytes)
        return target.write(self.sort, self.run, self.number, positions, Rows(ids, columns), units)

    def _units(self, n_bytes: Array) -> list[range]:
        positions, sort = self.buckets.positions, self.sort
        edges = np.arange(positions.start, positions.stop + 1)
        cuts = cut_into_units(edges, n_bytes, sort.target.n_positions, sort.sizes.unit_bytes)
        return [range(*cut) for cut in pairwise(cuts)]

    def _ragged(
        self, name: str, type: FieldType, ids: Array, places: Array | None, n_bytes: Array
    ) -> Column:
        """Build one field's column, and add the size of each position's records to `n_bytes`."""
        if isinstance(type, MatrixType):
            matrix = self._matrix(name, type, n_bytes)
            if places is None:
                return matrix
            return replace(matrix, offsets=np.append(matrix.offsets[places], matrix.n_items))
        slices, positions = self.buckets.slices[(name,)], self.buckets.positions
        check_length = self.sort.check_length
        if check_length and len(ids) == 1:  # a row that is too large for a task comes alone
            check_length(int(ids[0]), int(slices.lengths.sum()))
        records = read_spills(self.run, slices)
        rows = slices.type.rows(records, positions.start)
        if isinstance(type, SequenceType):
            offsets, items = _items_by_row(type, records, rows, len(positions))
            if check_length:
                check_length(int(ids[np.diff(offsets).argmax()]), int(np.diff(offsets).max()))
            n_bytes += np.diff(offsets) * slices.type.budget_bytes
            offsets = offsets if places is None else np.append(offsets[places], len(items))
            return Column(type, offsets, None, items)
        n_bytes += np.bincount(rows, minlength=len(positions)) * slices.type.budget_bytes
        rows = rows if places is None else np.searchsorted(places, rows)
        return text_from(records, rows, len(ids))

    def _dense_columns(self, ids: Array, places: Array | None) -> dict[str, Column]:
        """Build the numbers, vectors and categories, from the records that they share."""
        found: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
        for fields, slices in self.buckets.slices.items():
            if slices.type.is_ragged or not slices.names:
                continue
            records = read_spills(self.run, slices)
            rows = slices.type.rows(records, self.buckets.positions.start)
            rows = rows if places is None else np.searchsorted(places, rows)
            order = np.zeros(len(ids), np.int64)  # a row without a record takes any
            order[rows] = np.arange(len(rows))
            records = as_words(records).take(order, axis=0).ravel().view(records.dtype)
            counts = np.bincount(rows, minlength=len(ids))
            types = [self.sort.record_types[name] for name in fields]
            for name, payloads in zip(fields, payloads_of(records, types), strict=True):
                found[name].append((payloads, counts))
        dense = ((name, type) for name, type in self.schema if not type.is_ragged)
        return {name: self._dense(name, type, found[name], ids) for name, type in dense}

    def _dense(
        self, name: str, type: FieldType, found: list[tuple[Array, Array]], ids: Array
    ) -> Column:
        """Take the rows' values from payloads, each with how many records gave each row."""
        values = np.empty((len(ids), *type.value_shape), type.value_dtype)
        counts = sum((own for _, own in found), np.zeros(len(ids), np.int64))
        if counts.max() > 1:
            raise InputError(
                f"{self.sort.source_name} has the row_id "
                f"{self.sort.first_row_id + ids[counts.argmax()]} more than once. Keep one row "
                "for each."
            )
        if counts.min() == 0:
            fill = self.sort.fills[name]
            if isinstance(fill, str):
                raise InputError(
                    f"{self.sort.source_name} gives the field {name!r} no value for the row_id "
                    f"{self.sort.first_row_id + ids[counts.argmin()]}. {fill}"
                )
            values[:] = fill
        for payloads, own in found:
            if self.sort.record_types[name].is_code:
                given = payloads.view(np.int32)
            else:
                given = payloads[:, : type.value_bytes].view(values.dtype)
            np.copyto(values.reshape(given.shape), given, where=own.all() or own[:, None] > 0)
        return Column(type, None, None, values)

    def _matrix(self, name: str, type: MatrixType, n_bytes: Array) -> Csr:
        """Sort a bucket at a time, which keeps the scattered writes in the processor's cache."""
        shape = self.sort.shapes[name]
        assert isinstance(shape, Shape)
        slices, edges = self.buckets.slices[(name,)], self.buckets.edges
        records = read_spills(self.run, slices)
        # Where each bucket starts within each slice, now that the slices lie end to end.
        cuts = (slices.offsets - slices.offsets[:, :1] + offsets_of(slices.lengths)[:-1, None]).T
        cuts = np.ascontiguousarray(cuts)
        first_rows = (edges - edges[0]).tolist()  # of each bucket
        largest_bucket = int(np.diff(cuts.sum(axis=1)).max())
        keys, words, spare_keys, spare_words = (pooled(largest_bucket, np.int64) for _ in range(4))
        offsets = np.zeros(first_rows[-1] + 1, np.int64)
        record_ends = np.empty(first_rows[-1], np.int64)  # before repeats are summed, for `n_bytes`
        n_sorted = 0
        indices = pooled(len(records), type.index_dtype)
        values = pooled(len(records) if type.has_values else 0, type.dtype)
        rule = value_rule(type.dtype, is_whole=shape.is_whole)
        bits, key_mask = slices.type.column_bits, slices.type.key_mask
        for bucket, first in enumerate(edges[:-1].tolist()):
            ends = offsets[first_rows[bucket] + 1 : first_rows[bucket + 1] + 1]
            gather_rows(
                records, cuts[bucket], cuts[bucket + 1], first, bits, key_mask, ends, keys, words
            )
            record_ends[first_rows[bucket] : first_rows[bucket + 1]] = ends + n_sorted
            n_sorted += ends[-1]
            fault, key = tidy_rows(
                ends,
                keys,
                words,
                spare_keys,
                spare_words,
                slices.type.has_values,
                rule,
                shape.is_indicator,
            )
            if fault:
                row, column = divmod(key, 1 << bits)
                raise self._unsummable(name, shape, first + row, column, fault)
            start, n_kept = offsets[first_rows[bucket]], ends[-1]
            entries = slice(start, start + n_kept)
            np.bitwise_and(keys[:n_kept], (1 << bits) - 1, out=indices[entries], casting="unsafe")
            if type.has_values:
                with np.errstate(all="ignore"):  # a value may round to zero
                    values[entries] = as_values(words[:n_kept], type.dtype)
            ends += start
        n_bytes += np.diff(record_ends, prepend=0) * slices.type.budget_bytes
        kept = slice(offsets[-1])
        return Csr(type, offsets, indices[kept], values[kept] if type.has_values else None)

    def _unsummable(
        self, name: str, shape: Shape, position: int, column: int, fault: int
    ) -> InputError:
        (row,), _ = self.sort.target.rows_at(range(position, position + 1))
        return InputError(
            f"{self.sort.source_name}: the {name} at row {row + 1}, column {column + 1} "
            "(counting from 1) are given more than once, and their sum cannot be stored. "
            + explain_value_fault(fault, shape.dtype, shape.is_indicator)
        )


def _items_by_row(
    type: SequenceType, records: Array, rows: Array, n_rows: int
) -> tuple[Array, Array]:
    """Sorts the items of a sequence's records by row, and keeps their order within each."""
    items = pooled(len(records), "int32" if type.has_categories else type.value_dtype)
    offsets = counting_sort_bytes(records["value"], rows, n_rows, items)
    return offsets, items.astype(type.value_dtype, copy=False)


@kernel
def gather_rows(
    records: Array,
    starts: Array,
    stops: Array,
    first_position: int,
    column_bits: int,
    key_mask: int,
    ends: Array,
    keys: Array,
    words: Array,
) -> None:
    """Counting-sort records `starts[i]` up to `stops[i]` by row, keeping source order in each.

    `keys` count from the bucket's first, and `words` are the values' bits. `ends`, all zeros,
    receives where each row's entries end.
    """
    first_key = first_position << column_bits
    for span in range(len(starts)):
        some = records[starts[span] : stops[span]]
        for i in range(len(some)):
            ends[u64(((i64(some[i].key) - first_key) & key_mask) >> column_bits)] += 1
    total = 0
    for row in range(len(ends)):
        ends[row], total = total, total + ends[row]
    for span in range(len(starts)):
        some = records[starts[span] : stops[span]]
        for i in range(len(some)):
            key = (i64(some[i].key) - first_key) & key_mask
            row = u64(key >> column_bits)
            place = u64(ends[row])
            ends[row], keys[place] = place + u64(1), key
            for word in range(len(some[i].value)):
                words[place] = some[i].value[word]
