"""Copy chosen rows out of many blocks at once, without joining the blocks first.

Kernels cannot take a list of arrays cheaply, so a `Selection` gives them a table of addresses,
and keeps the blocks alive for as long as the table. Blocks must be well formed; every row number
is checked against its block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskload.kernels.intrinsics import copy_bytes, load_word, prefetch, widen
from daskload.kernels.jit import inlined, kernel, u64
from daskload.support.arrays import Array, offsets_of, pooled
from daskload.table.rows import NARROW, Column, Csr, Rows
from daskload.table.schema import Schema

# A block's line in the table: its rows and its ids. Then, for each column, the addresses of its
# offsets, indices and values, and whether each of the last two is narrow. An array that a column
# lacks has the address 0.
_N_ROWS, _IDS, _COLUMNS = range(3)
_OFFSETS, _ITEMS, _IS_NARROW, _PER_COLUMN = 0, 1, 3, 5
_ROW_BITS = 32
_ROW_MASK = 2**_ROW_BITS - 1
# Rows lie all over memory, so cache lines are asked for this many before they are needed. The
# processor follows a long row by itself, once it has been shown the first few.
_LINE_BYTES, _LINES_AHEAD, _LINES_OF_A_ROW = 64, 48, 8


class Located(NamedTuple):
    """The lines of columns that are not ragged are left unwritten."""

    ids: Array
    starts: Array  # (columns, rows): each row's first item in its own block
    offsets: Array  # (columns, rows + 1): the same, were the rows laid end to end


@dataclass(frozen=True, slots=True)
class Selection:
    """Some rows of some blocks, in some order. Nothing is copied until it is asked for."""

    blocks: Sequence[Rows]
    table: Array
    picks: Array  # block << 32 | row

    @classmethod
    def of(cls, blocks: Sequence[Rows]) -> Selection:
        """Every row of `blocks`, in order."""
        table = cls.none_of(blocks).table
        picks = pooled(table[:, _N_ROWS].sum(), np.int64)
        _pick_all(table, picks)
        return cls(blocks, table, picks)

    @classmethod
    def none_of(cls, blocks: Sequence[Rows]) -> Selection:
        table = np.array([_table_line(block) for block in blocks], np.int64)
        return cls(blocks, table, np.empty(0, np.int64))

    @classmethod
    def numbering(cls, blocks: Sequence[Rows]) -> Callable[[Array], Selection]:
        """Selects rows by their numbers, from 0 across all the blocks."""
        table = cls.none_of(blocks).table
        starts = offsets_of(table[:, _N_ROWS])
        shift = (int(starts[-1]) // (32 * len(starts))).bit_length()
        guesses = np.searchsorted(starts, np.arange(0, starts[-1], 1 << shift), "right") - 1

        def numbered(numbers: Array) -> Selection:
            _pick_numbered(starts, guesses, shift, picks := numbers.astype(np.int64))
            return cls(blocks, table, picks)

        return numbered

    @classmethod
    def of_slots(cls, n_blocks: int, schema: Schema) -> Selection:
        """Empty blocks, to be replaced by `fill`."""
        one = cls.none_of([Rows.empty(schema)])
        return cls([*one.blocks] * n_blocks, np.repeat(one.table, n_blocks, axis=0), one.picks)

    def fill(self, number: int, block: Rows) -> None:
        """Only an empty block may be replaced, as other selections may point into the rest."""
        assert isinstance(self.blocks, list)
        assert not len(self.blocks[number])
        self.blocks[number], self.table[number] = block, _table_line(block)

    def at(self, blocks: Array, rows: Array) -> Selection:
        return Selection(self.blocks, self.table, blocks << _ROW_BITS | rows)

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, which: slice | Array) -> Selection:
        return Selection(self.blocks, self.table, self.picks[which])

    @property
    def schema(self) -> Schema:
        return self.blocks[0].schema

    def only(self, names: Sequence[str]) -> Selection:
        blocks = [block.only(names) for block in self.blocks]
        return Selection(blocks, Selection.none_of(blocks).table, self.picks)

    def locate(self) -> Located:
        n_columns, n_rows = len(self.blocks[0].columns), len(self)
        shapes = n_rows, (n_columns, n_rows), (n_columns, n_rows + 1)
        located = Located(*(np.empty(shape, np.int64) for shape in shapes))
        _locate(self.table, self.picks, *located)
        return located

    def take(self) -> Rows:
        """Copy the rows into arrays of their own."""
        located, schema = self.locate(), self.schema
        columns = {
            name: Column.allocate(type, len(self), offsets.copy() if type.is_ragged else offsets)
            for (name, type), offsets in zip(schema, located.offsets, strict=True)
        }
        targets = [(_address(c.indices), _address(c.values)) for c in columns.values()]
        cuts = offsets_of([len(self)])
        self.copy_items(located, cuts, np.array(targets, np.int64).reshape(1, -1, 2), schema)
        return Rows(located.ids, columns)

    def copy_items(self, located: Located, cuts: Array, targets: Array, schema: Schema) -> None:
        """Copy each run of rows between `cuts` to addresses with room for it.

        `targets[run, column]` has one for the indices and one for the values; 0 copies nothing.
        """
        places = located.starts, located.offsets, cuts
        _copy(self.table, self.picks, *places, targets, _item_types(schema))


def take_rows(block: Rows, which: slice | Array) -> Rows:
    return Selection.of([block])[which].take()


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def _table_line(block: Rows) -> list[int]:
    line = [len(block), _address(block.ids)]
    for column in block.columns.values():
        line += map(_address, column.arrays)
        line += (
            a is not None and a.dtype == NARROW and isinstance(column, Csr)
            for a in column.arrays[1:]
        )
    return line


@lru_cache
def _item_types(schema: Schema) -> Array:
    """For each column's indices and its values: the bytes of one, and whether it is a float."""
    types = [
        [(type.index_bytes, False), (type.value_bytes, type.value_dtype.startswith("float"))]
        for type in schema.types
    ]
    return np.array(types, np.int64).reshape(-1, 2, 2)


@kernel
def _pick_all(table: Array, picks: Array) -> None:
    n_picked = 0
    for block in range(len(table)):
        for row in range(table[block, _N_ROWS]):
            picks[n_picked] = block << _ROW_BITS | row
            n_picked += 1


@kernel
def _pick_numbered(starts: Array, guesses: Array, shift: int, picks: Array) -> None:
    """`guesses` has the block of every 2**shift-th row, and is nearly always right."""
    for i in range(len(picks)):
        block = guesses[u64(picks[i] >> shift)]
        while starts[u64(block + 1)] <= picks[i]:
            block += 1
        picks[i] = block << _ROW_BITS | picks[i] - starts[u64(block)]


@inlined
def _address_of(sources: Array, pick: int, n_bytes: int) -> Any:
    """So many bytes into the array of the pick's block."""
    return sources[u64(pick >> _ROW_BITS)] + n_bytes


@inlined
def _word_of(sources: Array, picks: Array, i: int) -> Any:
    """The address of a row's word, in arrays that have one for each row."""
    coming = picks[u64(min(i + _LINES_AHEAD, len(picks) - 1))]
    prefetch(_address_of(sources, coming, 8 * (coming & _ROW_MASK)))
    return _address_of(sources, picks[i], 8 * (picks[i] & _ROW_MASK))


@kernel
def _locate(table: Array, picks: Array, ids: Array, starts: Array, offsets: Array) -> None:
    n_rows, sources = table[:, _N_ROWS], table[:, _IDS]
    for i in range(len(picks)):
        if picks[i] & _ROW_MASK >= n_rows[u64(picks[i] >> _ROW_BITS)]:
            raise IndexError("a picked row lies outside its block")
        ids[i] = load_word(_word_of(sources, picks, i))
    for column in range(len(starts)):
        sources, firsts, ends = (
            table[:, _COLUMNS + _PER_COLUMN * column],
            starts[column],
            offsets[column][1:],
        )
        total = offsets[column, 0] = 0
        for i in range(len(picks) if sources[0] else 0):
            address = _word_of(sources, picks, i)
            start = load_word(address)
            total += load_word(address + 8) - start
            firsts[i], ends[i] = start, total


@inlined
def _copy_fixed(sources: Array, picks: Array, target: int, width: int) -> None:
    """One item for each row. A copy whose size is a constant compiles to a single move."""
    for i in range(len(picks)):
        coming = picks[u64(min(i + _LINES_AHEAD, len(picks) - 1))]
        prefetch(_address_of(sources, coming, width * (coming & _ROW_MASK)))
        source = _address_of(sources, picks[i], width * (picks[i] & _ROW_MASK))
        if width == 8:
            copy_bytes(target + 8 * i, source, 8)
        elif width == 4:
            copy_bytes(target + 4 * i, source, 4)
        else:
            copy_bytes(target + width * i, source, width)


@inlined
def _copy_ragged(
    lines: Array, picks: Array, starts: Array, offsets: Array, target: int, item_type: Array
) -> None:
    """`lines` is the table, from this array's address on."""
    sources, are_narrow = lines[:, 0], lines[:, _IS_NARROW - _ITEMS]
    width, is_float = item_type[0], item_type[1] != 0
    typical = (offsets[-1] - offsets[0]) * width // max(len(picks), 1)
    n_lines = min(typical // _LINE_BYTES + 2, _LINES_OF_A_ROW)
    distance = _LINES_AHEAD // n_lines
    for i in range(len(picks)):
        ahead = u64(min(i + distance, len(picks) - 1))
        held = 2 if are_narrow[u64(picks[ahead] >> _ROW_BITS)] else width
        coming = _address_of(sources, picks[ahead], starts[ahead] * held)
        last = (offsets[ahead + u64(1)] - offsets[ahead]) * held - 1
        for line in range(n_lines):
            prefetch(coming + min(line * _LINE_BYTES, last))
        n_items = offsets[u64(i + 1)] - offsets[i]
        if are_narrow[u64(picks[i] >> _ROW_BITS)]:
            widen(target, _address_of(sources, picks[i], starts[i] * 2), n_items, width, is_float)
        else:
            copy_bytes(target, _address_of(sources, picks[i], starts[i] * width), n_items * width)
        target += n_items * width


@kernel
def _copy(
    table: Array,
    picks: Array,
    starts: Array,
    offsets: Array,
    cuts: Array,
    targets: Array,
    item_types: Array,
) -> None:
    for run in range(len(targets)):
        first, stop = cuts[run], cuts[run + 1]
        for column in range(len(starts)):
            lines = table[:, _COLUMNS + _PER_COLUMN * column :]
            for array in range(2):
                target, width = targets[run, column, array], item_types[column, array, 0]
                if target and width and lines[0, _OFFSETS]:
                    _copy_ragged(
                        lines[:, _ITEMS + array :],
                        picks[first:stop],
                        starts[column][first:stop],
                        offsets[column][first : stop + 1],
                        target,
                        item_types[column, array],
                    )
                elif target and width:
                    _copy_fixed(lines[:, _ITEMS + array], picks[first:stop], target, width)
