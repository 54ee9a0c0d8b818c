"""Arranges row groups so that every member of a concatenation gives rows to every window.

The plan spaces each member's slots evenly through the epoch, so a member needs as many slots as
there are windows. A small one gets them by having its groups divided. A dataset that was not
shuffled differs from place to place, so each stretch of it counts as a member.
"""

from typing import NamedTuple

import numpy as np

from daskload.support.arrays import Array, offsets_of


class Groups(NamedTuple):
    """Each array has a number for each row group."""

    members: Array  # ascending
    is_shuffled: Array
    n_rows: Array  # that it gives to the epoch
    n_bytes: Array  # of those rows
    n_slots: Array  # that they are divided among


def spread(groups: Groups, n_shares: int, window_bytes: int) -> tuple[Array, Array] | None:
    """Each group's new member, and its new number of slots. None if there is only one window."""
    n_slots = np.minimum(groups.n_slots, groups.n_rows)
    n_windows = n_shares * _windows_in_a_share(groups, n_slots, n_shares, window_bytes)
    if n_windows == 1:
        return None

    slots_before = offsets_of(n_slots)[:-1]
    first_of_member = np.searchsorted(groups.members, groups.members)
    slots_before -= slots_before[first_of_member]
    stretches = np.where(groups.is_shuffled, 0, slots_before // n_windows)
    is_new = (np.diff(groups.members, prepend=0) != 0) | (np.diff(stretches, prepend=0) != 0)
    members = np.cumsum(is_new)

    slots_of_member = np.maximum(np.bincount(groups.members, n_slots).astype(np.int64), 1)
    slot_bytes = np.bincount(groups.members, groups.n_bytes) / slots_of_member
    # A divided group is read for each of its slots, which must not outweigh the window itself.
    if slot_bytes[slots_of_member < n_windows].sum() <= window_bytes:
        n_pieces = -(-n_windows // slots_of_member)
        n_slots = np.minimum(n_slots * n_pieces[groups.members], groups.n_rows)
    return members, n_slots


def _windows_in_a_share(groups: Groups, n_slots: Array, n_shares: int, window_bytes: int) -> int:
    """As `EpochPlan.windows` will cut it."""
    share_bytes = int(groups.n_bytes.sum()) // n_shares
    if share_bytes <= window_bytes:
        return 1
    largest = int(np.max(-(-groups.n_bytes // np.maximum(n_slots, 1))))
    return -(-share_bytes // max(window_bytes - largest, largest))
