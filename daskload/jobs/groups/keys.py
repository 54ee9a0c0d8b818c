"""Finds the groups in a pass that reads their keys alone, and puts them in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, chunks_of
from daskload.core.bijection import Bijection
from daskload.core.counting_sort import counting_sort
from daskload.core.errors import InputError
from daskload.core.grouped_order import GroupedOrder, row_dtype
from daskload.core.row_set import RowSet
from daskload.core.rows import flat_array, numpy_view
from daskload.core.schema import CategoryType, DenseType, TextType
from daskload.core.string_index import StringSet, buffers_of
from daskload.formats.source import Piece, Values
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task

MAX_GROUP_ROWS = 1_000_000
SMALLER_GROUPS = "Choose a field with smaller groups, or cut that one into several keys."


class KeyPiece(NamedTuple):
    """A piece that reads the keys, with its source's name and first row."""

    piece: Piece
    source_name: str
    first_row: int


@dataclass(frozen=True, slots=True)
class FoundGroups:
    """The groups that were found, in stored order."""

    field: str
    seed: int | None
    order: GroupedOrder
    keys: pa.Array  # as text


def require_key_type(field: str, type: object) -> None:
    is_exact = isinstance(type, DenseType) and type.width is None and "float" not in type.dtype
    if not (is_exact or isinstance(type, CategoryType | TextType)):
        kind = type if isinstance(type, DenseType) else getattr(type, "kind", "matrix")
        raise InputError(
            f"groups takes a field of integers, categories or text, and {field!r} is a {kind}. If "
            f"its column holds ids, convert it with fields={{{field!r}: {{'category': column}}}}."
        )


def find_groups(
    pieces: Sequence[KeyPiece], field: str, seed: int | None, n_source_rows: int, runner: Runner
) -> FoundGroups:
    """Read the keys, and order the groups: by their first rows, and then shuffled by any seed."""
    collector = _RunCollector(field, n_source_rows)
    tasks = [Task(partial(_read_runs, p, field, n_source_rows), p.piece.n_bytes) for p in pieces]
    runner.each("groups", tasks, lambda _, runs: collector.add(runs))
    runs = _by_first_row(collector.joined(), n_source_rows)
    n_groups = len(runs.keys)
    first_of_group = np.full(n_groups, n_source_rows, runs.first_rows.dtype)
    np.minimum.at(first_of_group, runs.codes, runs.first_rows)
    stored_codes = np.argsort(first_of_group)
    if seed is not None:
        stored_codes = stored_codes[Bijection(n_groups, "groups", seed).permutation()]
    numbers = np.empty(n_groups, runs.codes.dtype)
    numbers[stored_codes] = np.arange(n_groups)

    run_groups = numbers[runs.codes]
    first_rows, run_rows = np.empty_like(runs.first_rows), np.empty_like(runs.n_rows)
    counting_sort(runs.first_rows, run_groups, n_groups, first_rows)
    offsets = counting_sort(runs.n_rows, run_groups, n_groups, run_rows)
    starts_group = np.zeros(len(first_rows), bool)
    starts_group[offsets[:-1]] = True
    order = GroupedOrder(first_rows, run_rows, starts_group, n_source_rows)
    return FoundGroups(field, seed, order, runs.keys.take(flat_array(stored_codes)))


class _Runs(NamedTuple):
    """Runs of consecutive rows that share a key."""

    first_rows: Array
    n_rows: Array
    codes: Array  # places in `keys`
    keys: pa.Array

    def merged(self) -> _Runs:
        """Join each run to the one before it, if it goes on from that one."""
        is_new = np.ones(len(self.codes), bool)
        is_new[1:] = self.codes[1:] != self.codes[:-1]
        is_new[1:] |= self.first_rows[1:] != self.first_rows[:-1] + self.n_rows[:-1]
        if is_new.all():
            return self
        n_rows = np.add.reduceat(self.n_rows, np.flatnonzero(is_new), dtype=self.n_rows.dtype)
        return _Runs(self.first_rows[is_new], n_rows, self.codes[is_new], self.keys)


class _RunCollector:
    """Unites runs under one list of keys, and refuses a group as soon as it is too large."""

    def __init__(self, field: str, n_source_rows: int) -> None:
        self._field = field
        self._dtype = row_dtype(n_source_rows)
        self._keys = StringSet()
        self._sizes = np.zeros(0, np.int64)
        self._arrays = [[np.empty(0, self._dtype)] for _ in range(3)]

    def add(self, runs: _Runs) -> None:
        places = self._keys.add(runs.keys)
        if len(self._keys) > len(self._sizes):
            self._sizes = np.pad(self._sizes, (0, 2 * len(self._keys) - len(self._sizes)))
        self._sizes[places] += np.bincount(runs.codes, runs.n_rows, len(places)).astype(np.int64)
        is_too_large = self._sizes[places] > MAX_GROUP_ROWS
        if is_too_large.any():
            raise InputError(
                f"Over {MAX_GROUP_ROWS:,} rows have the value "
                f"{runs.keys[is_too_large.argmax()].as_py()!r:.200} of {self._field!r}, and that "
                f"is the most that a group may have. {SMALLER_GROUPS}"
            )
        found = runs.first_rows, runs.n_rows, places[runs.codes]
        for arrays, array in zip(self._arrays, found, strict=True):
            arrays.append(array.astype(self._dtype, copy=False))

    def joined(self) -> _Runs:
        """Give all the runs, and let go of them."""
        first_rows, n_rows, codes = (np.concatenate(self._arrays.pop(0)) for _ in range(3))
        return _Runs(first_rows, n_rows, codes, self._keys.strings())


def _read_runs(placed: KeyPiece, field: str, n_source_rows: int) -> _Runs:
    collector = _RunCollector(field, n_source_rows)
    for chunk in placed.piece.read():
        values = chunk.fields.get(field)
        if isinstance(values, Values) and len(values.rows):
            codes, keys = _coded(values, placed.source_name, field)
            rows = values.rows + placed.first_row
            collector.add(_Runs(rows, np.ones(len(rows), np.int32), codes, keys).merged())
        report(chunk.done)
    return collector.joined()


def _coded(values: Values, source_name: str, field: str) -> tuple[Array, pa.Array]:
    """Give each row's place among the chunk's distinct keys, and those keys as text."""
    keys = values.data
    if isinstance(keys, np.ndarray):
        keys = flat_array(np.ascontiguousarray(keys))
    else:
        is_null = np.diff(buffers_of(keys.fill_null("") if keys.null_count else keys)[0]) == 0
        if is_null.any():
            raise InputError(
                f"{source_name}: row {values.rows[is_null].min():,} (counting from 0) has no value "
                f"of {field!r}, so it belongs to no group. Give every row one, or leave out those "
                "that have none."
            )
    encoded = keys.dictionary_encode()
    return numpy_view(encoded.indices, "int32"), encoded.dictionary.cast(pa.large_string())


def _by_first_row(runs: _Runs, n_source_rows: int) -> _Runs:
    """Sort and join the runs, so that neither the pieces' sizes nor their order shows."""

    def starts(some: slice) -> Array:
        return runs.first_rows[some].astype(np.int64)

    chunks = list(chunks_of(len(runs.codes)))
    all_starts = RowSet.of_chunks(map(starts, chunks), n_source_rows)
    places = np.empty_like(runs.first_rows)
    for some in chunks:
        places[some] = all_starts.ranks(starts(some))
    for array in (runs.first_rows, runs.n_rows, runs.codes):
        array[places] = array.copy()
    return runs.merged()
