"""Works out how large a loader's window must be to mix rows that were never shuffled together."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from daskload.dataset.view import View
from daskload.segments.builtin import label_type
from daskload.support.arrays import GIB, readable_bytes
from daskload.support.errors import InputError
from daskload.support.system import available_memory

_MEMORY_SHARE = 8  # a window takes up to one part in so many, and a loader holds two or three
_PLACES_PER_LABEL, _ENOUGH_PLACES = 8, 128  # in a sorted table, that a window must draw on


def largest_window_bytes() -> int:
    """A power of two, so that machines of one kind agree although their memory differs a little."""
    share = available_memory() // (_MEMORY_SHARE * int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    return min(1 << share.bit_length() - 1, GIB)


def members_of(views: Sequence[View]) -> list[View]:
    """Those that have rows."""
    return [member for view in views for _, member in view.members if member.n_rows]


def bytes_to_mix(views: Sequence[View]) -> int:
    """Two row groups of each member that is mixed, and all of any other. 0 if any will do."""
    members = members_of(views)
    if len(members) == 1 and _is_mixed(members[0]):
        return 0
    sizes = ((member.group_bytes, _is_mixed(member)) for member in members)
    return sum(2 * int(each.max()) if is_mixed else int(each.sum()) for each, is_mixed in sizes)


def refuse_sorted_tables(views: Sequence[View], window_bytes: int) -> None:
    """Those whose footers show an order by labels that such a window cannot undo."""
    for member in members_of(views):
        segment, n_bytes = member.segment, int(member.group_bytes.sum())
        labels, ranges = label_type(segment.schema), segment.label_ranges(member.groups)
        if labels is None or n_bytes <= window_bytes or not _are_sorted(ranges):
            continue
        unit_bytes = max(segment.reader_bytes, int(member.group_bytes.max()))
        n_places = min(len(ranges), window_bytes // unit_bytes)
        if n_places < min(_PLACES_PER_LABEL * labels.n_columns, _ENOUGH_PLACES):
            raise InputError(
                f"{segment.name} is sorted by its labels, and its {readable_bytes(n_bytes)} of "
                f"rows do not fit a shuffle buffer of {readable_bytes(window_bytes)}, so each "
                "batch would have only a few of them. Shuffle it once with daskload.save(dataset, "
                f"dest), or pass buffer_bytes={n_bytes:_} if memory allows."
            )


def _is_mixed(member: View) -> bool:
    """It was shuffled, or all of a table's row groups have some range of labels in common."""
    ranges = member.segment.label_ranges(member.groups)
    if len(ranges) < 2:
        return member.segment.is_shuffled
    return bool(max(least for least, _ in ranges) < min(greatest for _, greatest in ranges))


def _are_sorted(ranges: list[tuple[Any, Any]]) -> bool:
    """Nearly all of them follow one another, and they do not all start alike."""
    ranges = sorted(ranges)
    n_overlaps = sum(before[1] > after[0] for before, after in pairwise(ranges))
    return len(ranges) > 1 and ranges[0][0] < ranges[-1][0] and 10 * n_overlaps < len(ranges)
