"""Packs a log's lines into records for the sort, and makes rows of the records that it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, cut_by_size, offsets_of, pooled
from daskload.core.builtin_fields import FEATURES, ROW_NAME
from daskload.core.categories import codes_of
from daskload.core.errors import InputError
from daskload.core.jit import kernel, u64
from daskload.core.rows import Column, Csr, Rows, flat_array, text_of
from daskload.core.schema import CategoryType, DenseType, FieldType, MatrixType, Schema
from daskload.formats.entries import checked, checked_indices, sort_pairs
from daskload.formats.source import Chunk, Entries, ReadOptions, Values
from daskload.formats.tables.checks import column_bits, summed_rows
from daskload.jobs.log.request import KEY, NO_NULL
from daskload.jobs.sort.spill import as_words

LINES = "lines of the log"  # the field that the sort sees
MAX_LINES = 5_000_000  # of one key
_CHUNK_LINES = 2**16  # that are sorted at a time, in the cache
# Keys of a piece's tally, before a number or a field's name. Tallies are only ever summed.
WIDTH, UNSEEN = "width ", "unseen lines of "


@dataclass(frozen=True)
class LineFormat:
    """What a line's record holds, and what becomes of it."""

    types: Mapping[str, FieldType]  # of the line's fields, without the key
    columns: Mapping[str, str]  # the column of each, and of the key, for messages
    categories: Mapping[str, pa.Array]  # likewise
    options: ReadOptions
    order: str | None
    item: str | None
    value: str | None
    sequences: Mapping[str, str]
    constants: tuple[str, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        fields = [
            (
                name,
                "int32" if isinstance(type, CategoryType) else type.value_dtype,
                type.value_shape,
            )
            for name, type in self.types.items()
        ]
        unpadded = np.dtype(fields, align=True)
        n_bytes = max(-(-unpadded.itemsize // 4) * 4, 4)  # records are moved as whole words
        formats = [unpadded[name] for name in self.types]
        return np.dtype(
            {"names": list(self.types), "formats": formats, "itemsize": n_bytes}, align=True
        )

    def pack(self, file: str, chunk: Chunk) -> Chunk:
        """Moves a chunk's lines, and its matrices' entries, to the rows of their keys."""
        keys = chunk.fields[KEY]
        assert isinstance(keys, Values)
        if not len(keys.rows):
            return Chunk({}, chunk.done)
        rows = codes_of(keys.data, self.categories[KEY])
        if rows.min() < 0:
            raise InputError(
                f"{self._place(file, KEY, keys.rows[rows.argmin()])}: the key is null. {NO_NULL}"
            )
        records = np.zeros(len(rows), self.dtype)
        tally: dict[str, int] = {}
        for name in self.types:
            values = chunk.fields[name]
            assert isinstance(values, Values)
            records[name] = self._checked(file, name, values, tally)
        fields: dict[str, Entries | Values] = {
            name: found._replace(rows=rows[found.rows - keys.rows[0]])
            for name, found in chunk.fields.items()
            if isinstance(found, Entries)
        }
        fields[LINES] = Values(rows, records.view(f"V{records.itemsize}"))
        return Chunk(fields, chunk.done, tally)

    def unpack(self, source_name: str, rows: Rows, schema: Schema) -> Rows:
        """Makes the fields of `schema` from each row's records, which are in source order."""
        offsets, records = np.asarray(rows.columns[LINES].offsets), rows.columns[LINES].values
        records = np.asarray(records).view(self.dtype)
        if self.order is not None:
            places = _order_within_rows(offsets, _sortable(records[self.order]))
            records = as_words(records).take(places, axis=0).ravel().view(self.dtype)

        columns = {name: column for name, column in rows.columns.items() if name in schema}
        if self.item is not None:
            columns[FEATURES] = self._features(
                source_name, records, offsets, schema.matrix(FEATURES)
            )
        for name, own in self.sequences.items():
            items = records[own].astype(schema[name].value_dtype)
            columns[name] = Column(schema[name], offsets, None, items)
        for name in self.constants:
            self._require_constant(source_name, name, records[name], offsets, rows.ids)
            values = records[name][offsets[:-1]].astype(schema[name].value_dtype)
            columns[name] = Column(schema[name], None, None, values)
        columns[ROW_NAME] = text_of(self.categories[KEY].take(flat_array(rows.ids)))
        return Rows(rows.ids, columns).only(schema.names)

    def check_length(self, source_name: str, row: int, n_lines: int) -> None:
        if n_lines <= MAX_LINES:
            return
        raise InputError(
            f"{source_name} has {n_lines:,} lines with {self._key(row)}, and a key may have "
            f"{MAX_LINES:,}. If that stands for unknown users or a robot, remove its lines. Or "
            "choose a finer key for rows=, such as a session."
        )

    def _checked(self, file: str, name: str, values: Values, tally: dict[str, int]) -> Array:
        """Gives a field's numbers or codes, and refuses those that its uses cannot take."""
        if isinstance(self.types[name], CategoryType):
            if name == self.item and values.data.null_count:
                row = values.rows[values.data.is_null().index(True).as_py()]
                raise InputError(
                    f"{self._place(file, name, row)}: the item is null here. {NO_NULL}"
                )
            codes = codes_of(values.data, self.categories[name])
            if n_unseen := int(np.count_nonzero(codes < 0)) - values.data.null_count:
                tally[UNSEEN + self.columns[name]] = n_unseen
            return codes
        place = partial(self._place, file, name)
        numbers: Array = values.data
        if name == self.item:
            indices = checked_indices(values.rows, numbers, self.options, place)
            tally[f"{WIDTH}{indices.max() + 1}"] = 1
            return indices
        if name == self.value:
            nowhere = np.zeros(len(numbers), np.int64)
            checked(Entries(values.rows, nowhere, numbers), self.options, place)
        return numbers

    def _features(self, source_name: str, records: Array, offsets: Array, type: MatrixType) -> Csr:
        assert self.item is not None
        keys = records[self.item].astype(np.int64)
        places = _order_within_rows(offsets, keys)
        keys = keys.take(places)
        words = keys  # which are ignored, without values
        if self.value is not None:
            wide = np.int64 if type.dtype == "int64" else np.float64
            words = records[self.value].astype(wide).take(places).view(np.int64)
        if keys.min() < 0:  # unseen items
            is_known = keys >= 0
            offsets, keys, words = offsets_of(is_known)[offsets], keys[is_known], words[is_known]
        rows = range(len(offsets) - 1)
        keys |= np.repeat(np.arange(len(rows)) << column_bits(type), np.diff(offsets))
        what = f"{source_name}: the features"
        return summed_rows(offsets.copy(), keys, words, type, rows, what, is_indicator=False)

    def _require_constant(
        self, source_name: str, name: str, values: Array, offsets: Array, ids: Array
    ) -> None:
        later, earlier = values[1:], values[:-1]
        is_same = (later == earlier) | ((later != later) & (earlier != earlier))  # or both NaN
        is_same = is_same.all(axis=tuple(range(1, is_same.ndim)))
        is_same[offsets[1:-1] - 1] = True  # where the next key starts
        if not is_same.all():
            row = np.searchsorted(offsets, is_same.argmin(), "right") - 1
            column = self.columns[name]
            raise InputError(
                f"{source_name}: the lines with {self._key(ids[row])} differ in the column "
                f"{column!r}, and the field {name!r} has one value for a row. To keep them all, "
                f"make it {{'sequence': {column!r}}}."
            )

    def _key(self, row: int) -> str:
        return f"{self.columns[KEY]!r} = {self.categories[KEY][int(row)].as_py()!r:.200}"

    def _place(self, file: str, name: str, row: int, _: int | None = None) -> str:
        return f"{file}, row {row} (counting from 0), column {self.columns[name]!r}"


def is_ordinal(type: FieldType) -> bool:
    return isinstance(type, DenseType) and type.width is None


def _sortable(times: Array) -> Array:
    """Gives integers that are in the order of these numbers."""
    if times.dtype == np.uint64:
        return times.astype(np.int64) ^ np.iinfo(np.int64).min
    if times.dtype.kind != "f":
        return times.astype(np.int64)
    keys = (times.astype(np.float64) + 0.0).view(np.int64)  # the sum makes -0.0 equal 0.0
    return np.asarray(keys ^ (keys >> 63) & np.iinfo(np.int64).max)


def _order_within_rows(offsets: Array, keys: Array) -> Array:
    """Gives the lines' places by row and then by key. Ties stay in their order."""
    places = np.arange(len(keys))
    for rows in cut_by_size(np.diff(offsets), _CHUNK_LINES):
        own = offsets[rows.start : rows.stop + 1] - offsets[rows.start]
        lines = slice(offsets[rows.start], offsets[rows.stop])
        if own[-1]:
            _sort_chunk(own, keys[lines], places[lines])
    return places


def _sort_chunk(offsets: Array, keys: Array, places: Array) -> None:
    """Sorts `places` in place. NumPy sorts plain integers with vector code, several times faster
    than any stable sort, so a row, a key and a place are packed into one where they fit."""
    least, place_bits = int(keys.min()), len(keys).bit_length()
    key_bits = (int(keys.max()) - least).bit_length()
    if (len(offsets) - 2).bit_length() + key_bits + place_bits > 63:
        spares = (pooled(len(keys), np.int64) for _ in range(2))
        _sort_rows(offsets, keys.copy(), places, *spares)
        return
    packed = pooled(len(keys), np.int64)
    _pack(offsets, keys, least, key_bits, place_bits, packed)
    packed.sort()
    packed &= (1 << place_bits) - 1
    np.add(packed, places[0], out=places)


@kernel
def _pack(
    offsets: Array, keys: Array, least: int, key_bits: int, place_bits: int, packed: Array
) -> None:
    for row in range(len(offsets) - 1):
        for place in range(offsets[row], offsets[row + 1]):
            packed[u64(place)] = (row << key_bits | keys[u64(place)] - least) << place_bits | place


@kernel
def _sort_rows(
    offsets: Array, keys: Array, places: Array, spare: Array, spare_places: Array
) -> None:
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        sort_pairs(keys[start:stop], places[start:stop], spare, spare_places)
