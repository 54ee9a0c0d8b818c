"""Mixes rows that were never shuffled together, such as the members of a concatenation.

`Mixing` works out how large a window that takes, and `spread` arranges the row groups so that every
member gives rows to every window.
"""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import GIB, Array, offsets_of, readable_bytes
from daskload.core.bijection import Bijection
from daskload.core.builtin_fields import LABELS
from daskload.core.errors import InputError
from daskload.core.system import available_memory
from daskload.dataset.view import View

LARGEST_WINDOW_BYTES = GIB
_WINDOWS_IN_MEMORY = 8  # so many of the largest would fill it; a loader holds two or three
# A window mixes a sorted table if it draws on so many places, or has this share of the labels.
_ENOUGH_PLACES, _ENOUGH_LABELS = 100, 0.9
_MOST_SAMPLED_SLICES = 1024


class _Sorting(Enum):
    """What is known of the order of a member's labels. A run is a row group of a table."""

    RANDOM = auto()
    UNKNOWN = auto()
    ACROSS_RUNS = auto()
    WITHIN_RUNS = auto()


def largest_window_bytes() -> int:
    """Sizes a window by memory, to a power of two, so that machines seldom differ in order."""
    affordable = available_memory() // _WINDOWS_IN_MEMORY
    return min(1 << (affordable.bit_length() - 1), LARGEST_WINDOW_BYTES)


def members_of(views: Sequence[View]) -> list[View]:
    """Lists the views' members that have rows."""
    return [member for view in views for _, member in view.members if member.n_rows]


class Mixing:
    """Finds the window that mixes some views. For a large Parquet table, it samples the labels."""

    def __init__(self, views: Sequence[View], usual_bytes: int) -> None:
        """`usual_bytes` is the window that would be used anyway."""
        self._members = [(member, _sorting_of(member, usual_bytes)) for member in members_of(views)]

    @cached_property
    def n_bytes(self) -> int:
        """The window's size: two row groups of each member in a random order, and all of others.

        It is 0 for a single one in a random order, which any window mixes.
        """
        if [sorting for _, sorting in self._members] == [_Sorting.RANDOM]:
            return 0
        return sum(
            int(
                2 * view.group_bytes.max() if sorting is _Sorting.RANDOM else view.group_bytes.sum()
            )
            for view, sorting in self._members
        )

    def refuse_sorted_tables(self, window_bytes: int) -> None:
        """Refuses a table that is sorted by its labels, if such a window cannot undo that."""
        for member, sorting in self._members:
            segment = member.segment
            n_bytes = int(member.group_bytes.sum())
            if sorting not in (_Sorting.ACROSS_RUNS, _Sorting.WITHIN_RUNS):
                continue
            n_labels = segment.schema.matrix(LABELS).n_columns
            n_places = 0
            if sorting is _Sorting.ACROSS_RUNS:
                lane_bytes = max(segment.reader_bytes, int(member.group_bytes.max()))
                n_places = min(len(segment.runs_of(member.groups)), window_bytes // lane_bytes)
            share_of_labels = n_places / n_labels + window_bytes / n_bytes
            if n_places < _ENOUGH_PLACES and share_of_labels < _ENOUGH_LABELS:
                raise InputError(
                    f"{segment.name} is sorted by its labels. Its rows take up to "
                    f"{readable_bytes(n_bytes)} and the shuffle buffer "
                    f"{readable_bytes(window_bytes)}, so each batch would lack many labels. "
                    "Shuffle it once with daskload.save(dataset, dest), or pass "
                    f"buffer_bytes={n_bytes:_} if memory allows."
                )


def _sorting_of(member: View, usual_bytes: int) -> _Sorting:
    segment = member.segment
    if segment.is_shuffled:
        return _Sorting.RANDOM
    if segment.group_runs is None or LABELS not in segment.schema:
        return _Sorting.UNKNOWN
    if member.group_bytes.sum() <= usual_bytes:  # so it is mixed whatever its order
        return _Sorting.UNKNOWN
    ranges = sorted(segment.label_ranges(member.groups))
    n_overlaps = sum(before[1] > after[0] for before, after in pairwise(ranges))
    if ranges and ranges[0][0] < ranges[-1][0] and 10 * n_overlaps < len(ranges):
        return _Sorting.ACROSS_RUNS
    runs = segment.runs_of(member.groups)
    if _is_sorted_within(member, max(runs, key=len)[:_MOST_SAMPLED_SLICES]):
        return _Sorting.WITHIN_RUNS
    have_labels_in_common = bool(ranges) and ranges[-1][0] < min(top for _, top in ranges)
    is_all_sampled = len(runs) == 1 and len(runs[0]) <= _MOST_SAMPLED_SLICES
    is_random = is_all_sampled or (len(runs) > 1 and have_labels_in_common)
    return _Sorting.RANDOM if is_random else _Sorting.UNKNOWN


def _is_sorted_within(member: View, run: list[int]) -> bool:
    """Whether its first or last slice lacks labels that as many entries from all over it have."""
    read = member.reader([LABELS])
    slices = [read(group).matrix(LABELS).indices for group in run]
    labels = np.concatenate(slices)
    if len(slices) < 2 or len(labels) < 2 * len(slices):
        return False
    mixed = labels[Bijection(len(labels), "sample").forward(np.arange(len(labels) // len(run) * 2))]
    sample, other = np.array_split(mixed, 2)
    by_chance = np.isin(sample, other).mean()
    return any(np.isin(sample, end).mean() < by_chance - 0.25 for end in (slices[0], slices[-1]))


class DrawnGroups(NamedTuple):
    """What an epoch takes from the row groups. Each array has a number for each group."""

    members: Array  # ascending
    is_shuffled: Array
    n_rows: Array  # that it gives to the epoch
    n_bytes: Array  # of those rows
    n_pieces: Array  # that they are divided among


def spread(groups: DrawnGroups, n_shards: int, window_bytes: int) -> tuple[Array, Array] | None:
    """Returns each group's new member and new number of pieces; None if there is only one window.

    The plan spaces each member's pieces evenly through the epoch, so a member needs as many pieces
    as there are windows. A small one gets them by having its groups divided. A dataset that was not
    shuffled differs from place to place, so each stretch of it counts as a member.
    """
    n_pieces = np.minimum(groups.n_pieces, groups.n_rows)
    n_windows = n_shards * _windows_in_a_shard(groups, n_pieces, n_shards, window_bytes)
    if n_windows == 1:
        return None

    pieces_before = offsets_of(n_pieces)[:-1]
    first_of_member = np.searchsorted(groups.members, groups.members)
    pieces_before -= pieces_before[first_of_member]
    stretches = np.where(groups.is_shuffled, 0, pieces_before // n_windows)
    is_new = (np.diff(groups.members, prepend=0) != 0) | (np.diff(stretches, prepend=0) != 0)
    members = np.cumsum(is_new)

    pieces_of_member = np.maximum(np.bincount(groups.members, n_pieces).astype(np.int64), 1)
    piece_bytes = np.bincount(groups.members, groups.n_bytes) / pieces_of_member
    # A divided group is read for each of its pieces, which must not outweigh the window itself.
    if piece_bytes[pieces_of_member < n_windows].sum() <= window_bytes:
        n_cuts = -(-n_windows // pieces_of_member)
        n_pieces = np.minimum(n_pieces * n_cuts[groups.members], groups.n_rows)
    return members, n_pieces


def _windows_in_a_shard(
    groups: DrawnGroups, n_pieces: Array, n_shards: int, window_bytes: int
) -> int:
    """Estimates how many windows `EpochPlan.windows` will cut a shard into."""
    shard_bytes = int(groups.n_bytes.sum()) // n_shards
    if shard_bytes <= window_bytes:
        return 1
    largest = int(np.max(-(-groups.n_bytes // np.maximum(n_pieces, 1))))
    return -(-shard_bytes // max(window_bytes - largest, largest))
