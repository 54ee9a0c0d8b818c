"""Copies chosen rows out of many blocks at once. Every batch and every `take` comes this way.

A block's columns may be decoded arrays, or a `PackedMatrix` over stored bytes. Kernels cannot take
a list of arrays cheaply, so a `Selection` gives them a table of addresses, and keeps the blocks
alive for as long as the table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from daskload.core import bus_errors
from daskload.core import gather_kernels as kernels
from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.gather_kernels import COLUMNS, N_ROWS, NO_FAULT, PER_COLUMN, ROW_BITS
from daskload.core.packed_matrix import BLOCK_ENTRY_BYTES, Backing, PackedMatrix, Packing
from daskload.core.rows import Column, Rows
from daskload.core.schema import Schema

Result = TypeVar("Result")

_LEAST_KEPT_SHARE = 0.75
_CHUNKS_AT_A_TIME = 4096


@dataclass(frozen=True)
class Block:
    """Rows that wait to be gathered, or those of them at some places."""

    rows: Rows
    places: Array | None = None  # int64
    backing: Backing | None = None  # of the whole, besides any that a packed matrix has

    @property
    def n_rows(self) -> int:
        return len(self.rows if self.places is None else self.places)

    @cached_property
    def column_backings(self) -> dict[int, Backing]:
        """The backing of each column that has one, by the column's number."""
        columns = enumerate(self.rows.columns.values())
        found = {n: getattr(column, "backing", None) or self.backing for n, column in columns}
        return {number: backing for number, backing in found.items() if backing}

    @cached_property
    def backings(self) -> list[Backing]:
        return list(set(self.column_backings.values()))

    @cached_property
    def private_bytes(self) -> int:
        """The memory that it holds besides mapped files."""
        columns = self.rows.columns.values()
        arrays = [self.rows.ids, self.places, *(a for column in columns for a in column.arrays)]
        return sum(
            array.nbytes
            for array in arrays
            if array is not None and not any(backing.maps(array) for backing in self.backings)
        )

    @cached_property
    def line(self) -> Array:
        """Its line in the table of addresses that the kernels read."""
        return np.array(_table_line(self), np.int64)

    def ids(self) -> Array:
        return self.rows.ids if self.places is None else self.rows.ids[self.places]

    def at(self, which: Array) -> Block:
        """Selects some of its rows. A few are copied out, so that the rest can be freed."""
        if len(which) < _LEAST_KEPT_SHARE * len(self.rows):
            return Block(Selection.numbering([self])(which).take())
        places = which.astype(np.int64) if self.places is None else self.places[which]
        return replace(self, places=places)


class Located(NamedTuple):
    """Where the picked rows lie. The lines of columns that are not ragged are left unwritten."""

    ids: Array
    starts: Array  # (columns, rows): each row's first item in its own block
    firsts: Array  # (columns, rows): the index of that item, if indices are stored as differences
    offsets: Array  # (columns, rows + 1): where each would start, were the rows laid end to end


@dataclass(frozen=True, slots=True)
class Selection:
    """Some rows of some blocks, in some order. Nothing is copied until it is asked for."""

    blocks: Sequence[Block]
    table: Array
    picks: Array  # block << 32 | row
    backings: Sequence[Backing]  # of at least the picked blocks
    ids: Array | None = None  # of the picked rows, if the blocks do not have them

    @classmethod
    def of(cls, blocks: Sequence[Rows]) -> Selection:
        """Selects every row of `blocks`, in order."""
        none = cls.none_of(list(map(Block, blocks)))
        picks = pooled(none.table[:, N_ROWS].sum(), np.int64)
        kernels.pick_all(none.table, picks)
        return none._picking(picks)

    @classmethod
    def none_of(cls, blocks: Sequence[Block]) -> Selection:
        table = np.array([block.line for block in blocks])
        backings = [backing for block in blocks for backing in block.backings]
        return cls(blocks, table, np.empty(0, np.int64), backings)

    @classmethod
    def numbering(cls, blocks: Sequence[Block]) -> Callable[[Array], Selection]:
        """Makes a function that selects rows by their numbers, from 0 across all the blocks."""
        none = cls.none_of(blocks)
        starts = offsets_of([block.n_rows for block in blocks])
        shift = (int(starts[-1]) // (32 * len(starts))).bit_length()
        guesses = np.searchsorted(starts, np.arange(0, starts[-1], 1 << shift), "right") - 1

        def numbered(numbers: Array) -> Selection:
            picks = numbers.astype(np.int64)
            kernels.pick_numbered(none.table, starts, guesses, shift, picks)
            return none._picking(picks)

        return numbered

    @classmethod
    def joined(cls, parts: Sequence[Selection]) -> Selection:
        """Joins selections, one after another. The blocks must have their own ids."""
        first_blocks = offsets_of([len(part.blocks) for part in parts])[:-1]
        picks = (
            p.picks + (first << ROW_BITS) for p, first in zip(parts, first_blocks, strict=True)
        )
        return cls(
            [block for part in parts for block in part.blocks],
            np.concatenate([part.table for part in parts]),
            np.concatenate(list(picks)),
            [backing for part in parts for backing in part.backings],
        )

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, which: slice | Array) -> Selection:
        ids = None if self.ids is None else self.ids[which]
        return Selection(self.blocks, self.table, self.picks[which], self.backings, ids)

    @property
    def schema(self) -> Schema:
        return self.blocks[0].rows.schema

    def gathered(self, gather: Callable[[Located], Result]) -> Result:
        """Runs `gather`, which calls `copy_items`. It runs again if a file is touched meanwhile."""
        return confirmed(self.backings, lambda: gather(self._locate()))

    def lengths(self, name: str | None = None) -> Array:
        """Counts the items in each row of a ragged column; by default, of the first."""
        number = 0 if name is None else self.schema.names.index(name)
        return np.asarray(self.gathered(lambda located: np.diff(located.offsets[number])))

    def take(self) -> Rows:
        """Copies the rows into arrays of their own."""
        return self.take_runs([len(self)])[0]

    def take_runs(self, sizes: Sequence[int]) -> list[Rows]:
        """Copies each of some consecutive runs of rows into arrays of its own."""
        return self.gathered(partial(self.copy_runs, offsets_of(sizes), self.schema.names))

    def copy_runs(self, cuts: Array, names: Sequence[str], located: Located) -> list[Rows]:
        """Copies some columns of each run of rows between `cuts`."""
        schema, wanted, runs = self.schema, set(names), []
        targets = np.zeros((len(cuts) - 1, len(schema.fields), 2), np.int64)
        for run, (start, stop) in enumerate(pairwise(cuts.tolist())):
            columns = {}
            for number, (name, type) in enumerate(schema):
                if name in wanted:
                    offsets = located.offsets[number, start : stop + 1]
                    offsets = offsets - offsets[0] if type.is_ragged else offsets
                    columns[name] = column = Column.allocate(type, stop - start, offsets)
                    targets[run, number] = _address(column.indices), _address(column.values)
            runs.append(Rows(located.ids[start:stop], columns))
        self.copy_items(located, cuts, targets, schema)
        return runs

    def copy_items(self, located: Located, cuts: Array, targets: Array, schema: Schema) -> None:
        """Copies each run of rows between `cuts` to addresses with room for it.

        `targets[run, column]` has one for the indices and one for the values; 0 copies nothing.
        """
        places = located.starts, located.firsts, located.offsets, cuts
        fault = kernels.copy(self.table, self.picks, *places, targets, _item_types(schema))
        self._raise_for(*fault, "a row's indices are out of range")

    def _picking(self, picks: Array) -> Selection:
        return Selection(self.blocks, self.table, picks, self.backings)

    def _locate(self) -> Located:
        n_columns, n_rows = (self.table.shape[1] - COLUMNS) // PER_COLUMN, len(self)
        starts, firsts = pooled(2 * n_columns * n_rows, np.int64).reshape(2, n_columns, n_rows)
        offsets = pooled(n_columns * (n_rows + 1), np.int64).reshape(n_columns, n_rows + 1)
        ids = np.empty(n_rows, np.int64) if self.ids is None else self.ids.astype(np.int64)
        unknown_ids = ids if self.ids is None else ids[:0]
        fault = kernels.locate(self.table, self.picks, unknown_ids, starts, firsts, offsets)
        self._raise_for(*fault, "a row lies outside its column")
        if any(backing.is_checked is not None for backing in self.backings):
            self._check_chunks(starts, offsets)
        return Located(ids, starts, firsts, offsets)

    def _check_chunks(self, starts: Array, offsets: Array) -> None:
        found, item_types = np.empty((_CHUNKS_AT_A_TIME, 3), np.int64), _item_types(self.schema)
        n_found = len(found)
        while n_found == len(found):
            n_found = kernels.list_chunks(
                self.table, self.picks, starts, offsets, item_types, found
            )
            for block, column, chunk in found[:n_found].tolist():
                self.blocks[block].column_backings[column].check_chunk(chunk)

    def _raise_for(self, column: int, pick: int, cause: str) -> None:
        if pick == NO_FAULT:
            return
        backing = self.blocks[self.picks[pick] >> ROW_BITS].column_backings.get(column)
        raise ValueError(cause) if backing is None else backing.damage(cause)


def confirmed(backings: Sequence[Backing], read: Callable[[], Result]) -> Result:
    """Calls `read`, again if need be, until none of the backings' files has changed meanwhile."""
    while backings:
        if bus_errors.is_in_use():
            bus_errors.install_handler()
        versions = [backing.version for backing in backings]
        try:
            result = read()
        except Exception:
            if _are_unchanged(backings, versions):
                raise
        else:
            if _are_unchanged(backings, versions):
                return result
    return read()


def _are_unchanged(backings: Sequence[Backing], versions: list[int]) -> bool:
    stamps: dict[bytes, bytes] = {}
    for backing in backings:
        backing.confirm(stamps)
    return versions == [backing.version for backing in backings]


def take_rows(rows: Rows, which: slice | Array) -> Rows:
    return Selection.of([rows])[which].take()


def unpacked(matrix: PackedMatrix, n_rows: int, places: Array | None = None) -> Column:
    """Decodes all of a packed matrix's rows, or those at some places."""
    block = Block(without_ids(n_rows, {"": matrix}))
    places = np.arange(n_rows) if places is None else places
    return replace(Selection.none_of([block]), picks=places, ids=places).take().columns[""]


def without_ids(n_rows: int, columns: dict[str, Column]) -> Rows:
    """Makes rows whose ids take no memory. A selection from them must be given the ids."""
    return Rows(np.broadcast_to(np.int64(0), n_rows), columns)


def _table_line(block: Block) -> list[int]:
    """Describes a block as `gather_kernels.py` lays it out."""
    line = [len(block.rows), _address(block.rows.ids), _address(block.places)]
    for column in block.rows.columns.values():
        addresses = list(map(_address, column.arrays))
        sizes = [0 if array is None else array.nbytes for array in column.arrays]
        n_columns = blocks = states = origin = 0
        if isinstance(column, PackedMatrix):
            packing, backing, n_columns = column.packing, column.backing, column.type.n_columns
            if column.has_deltas:
                blocks = addresses[0]
                addresses[0] += BLOCK_ENTRY_BYTES * packing.n_blocks
                sizes[0] -= BLOCK_ENTRY_BYTES * packing.n_blocks
            if backing:
                states, origin = _address(backing.is_checked), backing.address
        else:
            packing = Packing(column.n_items)
        line += *addresses, *sizes, *packing, n_columns, blocks, states, origin
    return line


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


@lru_cache
def _item_types(schema: Schema) -> Array:
    """For each column's indices and its values: the bytes of one, and whether it is a float."""
    types = [
        [(type.index_bytes, False), (type.value_bytes, type.value_dtype.startswith("float"))]
        for type in schema.types
    ]
    return np.array(types, np.int64).reshape(-1, 2, 2)
