"""Holds an epoch's items in memory. An item is a row, or with `groups=` a group of rows.

Plans, windows and checkpoints count items, and never ask which kind. Only here does a group's
number become the numbers of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from daskload.core.arrays import Array, offsets_of
from daskload.core.gather import Block, Selection


@dataclass(frozen=True, slots=True)
class ItemBlock:
    """The items of a piece that has been read. `group_sizes` is None if they are rows."""

    block: Block
    group_sizes: Array | None = None

    def __len__(self) -> int:
        return self.block.n_rows if self.group_sizes is None else len(self.group_sizes)

    def at(self, which: Array) -> ItemBlock:
        """Selects some of its items."""
        if self.group_sizes is None:
            return ItemBlock(self.block.at(which))
        rows, sizes = _rows_of(offsets_of(self.group_sizes), which)
        return ItemBlock(self.block.at(rows), sizes)


@dataclass(frozen=True, slots=True)
class Items:
    """Chosen items, in their order. `group_sizes` is None if they are rows."""

    rows: Selection
    group_sizes: Array | None = None

    @classmethod
    def numbering(cls, pieces: Sequence[ItemBlock]) -> Callable[[Array], Items]:
        """Makes a function that selects items by their numbers, from 0 across all the pieces."""
        numbered_rows = Selection.numbering([piece.block for piece in pieces])
        sizes = _joined_sizes(pieces)
        if sizes is None:
            return lambda numbers: cls(numbered_rows(numbers))
        offsets = offsets_of(sizes)

        def numbered_groups(numbers: Array) -> Items:
            rows, own_sizes = _rows_of(offsets, numbers)
            return cls(numbered_rows(rows), own_sizes)

        return numbered_groups

    @classmethod
    def joined(cls, parts: Sequence[Items]) -> Items:
        return cls(Selection.joined([part.rows for part in parts]), _joined_sizes(parts))

    def __len__(self) -> int:
        return len(self.rows if self.group_sizes is None else self.group_sizes)

    def copied(self) -> Items:
        """Copies the rows out, so that they keep no blocks alive."""
        return Items(Selection.of([self.rows.take()]), self.group_sizes)

    def batch_rows(self, batch_sizes: list[int]) -> list[int]:
        """Counts the rows in consecutive batches of so many items."""
        if self.group_sizes is None:
            return batch_sizes
        return list(np.diff(offsets_of(self.group_sizes)[offsets_of(batch_sizes)]).tolist())


def _joined_sizes(parts: Sequence[ItemBlock] | Sequence[Items]) -> Array | None:
    sizes = [part.group_sizes for part in parts if part.group_sizes is not None]
    return np.concatenate(sizes) if sizes else None


def _rows_of(offsets: Array, groups: Array) -> tuple[Array, Array]:
    """Lists the rows of some groups, one group after another, and the groups' sizes."""
    starts = offsets[groups]
    sizes = offsets[groups + 1] - starts
    new_offsets = offsets_of(sizes)
    rows = np.repeat(starts - new_offsets[:-1], sizes)
    rows += np.arange(len(rows))
    return rows, sizes
