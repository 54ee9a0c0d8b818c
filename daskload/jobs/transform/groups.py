"""Finds the groups of a copy: those that a view has, or those of a field's values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from daskload.core.arrays import offsets_of
from daskload.core.rows import strings_of
from daskload.core.schema import CategoryType
from daskload.dataset.fields import field_type
from daskload.dataset.view import View, ViewPiece
from daskload.formats.source import Chunk, Piece, Values
from daskload.jobs.groups.keys import FoundGroups, KeyPiece, find_groups, require_key_type
from daskload.jobs.runner.runner import Runner
from daskload.jobs.runner.shared import SharedStrings
from daskload.jobs.sort.plan import Sizes
from daskload.storage.destination import Run


def groups_for_copy(
    view: View, groups: str | bool | None, seed: int | None, sizes: Sizes, run: Run, runner: Runner
) -> FoundGroups | None:
    """Group the rows by the field `groups`; with None, as they are stored; with False, not."""
    segment = view.segment
    field = segment.group_field if groups is None else groups
    grouped = [member for _, member in segment.members if member.group_field]
    if groups is None and field is None and grouped:
        raise ValueError(
            f"{grouped[0].name} is stored in groups by {grouped[0].group_field!r}, and not all the "
            "other members are, so a copy would split its groups. Pass groups= a field that all "
            "have; or groups=False, to store plain rows."
        )
    if not isinstance(field, str) or not view.n_rows:
        return None
    type = field_type(segment, field)
    of_view = view.pieces([field], sizes.range_bytes)
    pieces: list[Piece]
    if groups is None:
        pieces = [_StoredGroups(piece, field) for piece in of_view]
    else:
        require_key_type(field, type)
        categories = None
        if isinstance(type, CategoryType):
            categories = SharedStrings(segment.categories(field), run)
        pieces = [_FieldKeys(piece, field, categories) for piece in of_view]
    placed = [KeyPiece(piece, segment.name, 0) for piece in pieces]
    return find_groups(placed, field, seed, segment.n_source_rows, runner)


@dataclass(frozen=True, slots=True)
class _FieldKeys:
    """Reads a field's values as keys."""

    piece: ViewPiece
    field: str
    categories: SharedStrings | None

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        n_read = 0
        for rows in self.piece.blocks([self.field]):
            column = rows.columns[self.field]
            keys = strings_of(column) if column.type.is_ragged else np.asarray(column.values)
            if self.categories is not None:
                keys = self.categories.get().take(pa.array(keys, mask=keys < 0))
            n_read += len(rows)
            yield Chunk({self.field: Values(rows.ids, keys)}, n_read / self.piece.n_rows)


@dataclass(frozen=True, slots=True)
class _StoredGroups:
    """Takes each group's first row for its key, as two members may have groups of one value."""

    piece: ViewPiece
    field: str

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        segment, keep = self.piece.segment, self.piece.keep
        for row_group, rows in enumerate(replace(self.piece, keep=None).blocks([self.field])):
            sizes = segment.group_sizes(row_group)
            ids, keys = rows.ids, np.repeat(rows.ids[offsets_of(sizes)[:-1]], sizes)
            if keep:
                is_kept = np.unpackbits(keep[row_group], count=len(ids)).view(bool)
                ids, keys = ids[is_kept], keys[is_kept]
            yield Chunk({self.field: Values(ids, keys)}, (row_group + 1) / len(segment.group_rows))
