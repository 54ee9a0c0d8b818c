"""Splits a view's rows so that those which share some fields' values stay in one piece.

Each group has a seeded 64-bit hash, and a piece takes a range of hashes; or, with strata, groups
are dealt in the order of their hashes. Saved splits depend on every bit of that hash, which
docs/format.md specifies.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.categories import as_strings, codes_of
from daskload.core.jit import kernel
from daskload.core.row_set import RowSet
from daskload.core.rows import Column, Rows, text_of
from daskload.core.schema import CategoryType, DenseType, TextType
from daskload.core.string_index import text_hashes
from daskload.dataset.fields import field_type
from daskload.dataset.provenance import originals_of
from daskload.dataset.stratify import classes_or_labels, labels_in
from daskload.dataset.view import View

logger = logging.getLogger("daskload")

Hashing = Callable[[Rows], Array]  # gives the hash of each row's group
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bit
_BUCKET_BITS = 16  # the leading bits of a hash, by which gaps among hashes are found


def stable_groups(view: View, fields: list[str], fractions: Array, seed: int) -> list[RowSet]:
    """Gives each piece its share of all possible hashes, so no row has a say in another's piece."""
    ends = np.cumsum(fractions / fractions.sum())[:-1]
    firsts = [int(end * 2**64) for end in ends.tolist() if end < 1]
    hashing = _hashing(view, fields, seed)
    is_hit = np.zeros(2**_BUCKET_BITS, bool)

    def noting(rows: Rows) -> Array:
        hashes = hashing(rows)
        is_hit[hashes >> np.uint64(64 - _BUCKET_BITS)] = True
        return hashes

    pieces = _dealt(view, fields, noting, firsts, len(fractions))
    if _has_a_gap(np.flatnonzero(is_hit)):
        raise ValueError(
            f"These rows are one piece of a split by {named(fields)} with seed={seed}, so the same "
            "seed would not give the sizes asked for. Pass another seed, or make all pieces at "
            "once."
        )
    return pieces


def nearest_groups(
    view: View, fields: list[str], sizes: Sequence[float], seed: int
) -> list[RowSet]:
    """Cuts the sorted hashes where the pieces come nearest to these sizes."""
    hashing = _hashing(view, fields, seed)
    hashes = np.empty(view.n_rows, np.uint64)
    n_read = 0
    for found in view.scan(fields, hashing):
        hashes[n_read : n_read + len(found)] = found
        n_read += len(found)
    hashes.sort()
    is_edge = np.ones(len(hashes) + 1, bool)
    np.not_equal(hashes[1:], hashes[:-1], out=is_edge[1:-1])
    edges = np.flatnonzero(is_edge)
    if len(edges) - 1 < np.count_nonzero(sizes):
        raise ValueError(
            f"{named(fields)} has {len(edges) - 1} value(s) here, so some of the "
            f"{len(sizes)} pieces would be empty. Ask for fewer, group by another field, or pass "
            "groups=False."
        )
    cuts = edges[_nearest_edges(edges, sizes)]
    firsts = hashes[cuts[cuts < len(hashes)]].tolist()
    del hashes, is_edge, edges
    return _matched(_dealt(view, fields, hashing, firsts, len(sizes)), sizes)


def stratified_groups(
    view: View, fields: list[str], strata: list[str], fractions: Array, seed: int
) -> list[RowSet]:
    """Deals whole groups, so that each piece nears its share of each stratum.

    `strata` is [LABELS], or the fields whose values make them.
    """
    hashing = _hashing(view, fields, seed)
    classes = classes_or_labels(view, strata, "stratify")

    def tally(rows: Rows) -> _Tally:
        # Stratum 0 is that of the rows without labels.
        hashes = hashing(rows)
        offsets, labels = labels_in(rows, classes)
        lengths = np.diff(offsets)
        hashes = np.concatenate([np.repeat(hashes, lengths), hashes[lengths == 0]])
        numbers = np.pad(labels + np.int64(1), (0, len(hashes) - len(labels)))
        return _Tally(hashes, numbers, np.ones(len(hashes), np.int64)).summed()

    if not view.n_rows:
        return [view.row_set] * len(fractions)
    tallies = view.scan(list(dict.fromkeys([*fields, *strata])), tally)
    whole = _Tally(*map(np.concatenate, zip(*tallies, strict=True))).summed()
    hashes, starts = np.unique(whole.hashes, return_index=True)
    _, numbers = np.unique(whole.strata, return_inverse=True)
    pieces = np.empty(len(hashes), np.int64)
    have = np.zeros((numbers.max() + 2, len(fractions)))
    totals, n_groups = np.bincount(numbers, whole.n_rows), np.bincount(numbers)
    offsets = np.append(starts, len(numbers))
    _deal_groups(offsets, numbers, whole.n_rows, totals, n_groups.copy(), fractions, have, pieces)
    n_uncut = np.count_nonzero(n_groups < np.count_nonzero(fractions))
    if n_uncut and classes is not None:
        logger.warning(
            "%s of the %s values of %s have fewer groups of %s than there are pieces, so some "
            "pieces have none of their rows.",
            *(f"{n_uncut:,}", f"{len(n_groups):,}", named(strata), named(fields)),
        )
    found = view.scan(
        fields, lambda rows: (rows.ids, pieces[np.searchsorted(hashes, hashing(rows))])
    )
    return RowSet.of_pieces(found, len(fractions), view.segment.n_source_rows)


class _Tally(NamedTuple):
    """How many rows each group has in each stratum."""

    hashes: Array
    strata: Array
    n_rows: Array

    def summed(self) -> _Tally:
        """Sorts it by group and stratum, with each pair once."""
        order = np.lexsort((self.strata, self.hashes))
        hashes, strata = self.hashes[order], self.strata[order]
        is_first = np.ones(len(order), bool)
        is_first[1:] = (hashes[1:] != hashes[:-1]) | (strata[1:] != strata[:-1])
        firsts = np.flatnonzero(is_first)
        n_rows = np.diff(offsets_of(self.n_rows[order])[np.append(firsts, len(order))])
        return _Tally(hashes[firsts], strata[firsts], n_rows)


@kernel
def _deal_groups(
    offsets: Array,
    strata: Array,
    n_rows: Array,
    totals: Array,
    n_groups_left: Array,
    fractions: Array,
    have: Array,
    pieces: Array,
) -> None:
    """Gives each group in turn to the piece that is least filled in the group's strata.

    A stratum's last groups are kept for the pieces that have none of it yet, the largest first.
    `have` counts each piece's rows in each stratum, and in its last line over all strata.
    """
    for group in range(len(pieces)):
        pairs = range(offsets[group], offsets[group + 1])
        best, least = -1, (0.0, 0.0, 0.0)
        for piece in range(len(fractions)):
            if fractions[piece] == 0:
                continue
            urgency = fill = 0.0
            for pair in pairs:
                stratum = strata[pair]
                n_without = 0
                for other in range(len(fractions)):
                    n_without += (have[stratum, other] == 0) & (fractions[other] > 0)
                if have[stratum, piece] == 0 and n_groups_left[stratum] <= n_without:
                    urgency += fractions[piece]
                share = (have[stratum, piece] + n_rows[pair] / 2) / totals[stratum]
                fill += n_rows[pair] / totals[stratum] * share / fractions[piece]
            rank = -urgency, fill, have[-1, piece]
            if best < 0 or rank < least:
                best, least = piece, rank
        pieces[group] = best
        for pair in pairs:
            have[strata[pair], best] += n_rows[pair]
            have[-1, best] += n_rows[pair]
            n_groups_left[strata[pair]] -= 1


def _has_a_gap(buckets: Array) -> bool:
    """Tells whether the hashes have a gap that chance would leave less than once in 10^12 times."""
    widest = (np.diff(buckets, prepend=-1, append=2**_BUCKET_BITS).max() - 1) / 2**_BUCKET_BITS
    return bool((len(buckets) + 1) * (1 - widest) ** len(buckets) < 1e-12)


def _matched(runs: list[RowSet], sizes: Sequence[float]) -> list[RowSet]:
    """Lets the pieces trade their ranges by size, where a large group fell to a small piece."""
    lengths = np.array([len(run) for run in runs])
    by_size = np.empty(len(runs), int)
    by_size[np.argsort(sizes, kind="stable")] = np.argsort(lengths, kind="stable")
    gain = np.abs(lengths - sizes).sum() - np.abs(lengths[by_size] - sizes).sum()
    return [runs[number] for number in by_size] if gain >= 1 else runs


def _nearest_edges(edges: Array, sizes: Sequence[float]) -> list[int]:
    """Chooses the edge between groups at which each piece but the first starts.

    A piece that should have rows gets at least one group.
    """
    last_edge = len(edges) - 1
    starts = [0]
    n_after = int(np.count_nonzero(sizes))  # later pieces that should have rows
    for size, end in zip(sizes[:-1], np.cumsum(sizes), strict=False):
        if size > 0:
            n_after -= 1
        if not n_after:
            starts.append(last_edge)
        elif not size:
            starts.append(starts[-1])
        else:
            after = int(np.clip(np.searchsorted(edges, int(end), "right"), 1, last_edge))
            nearest = after - 1 if end - edges[after - 1] <= edges[after] - end else after
            starts.append(min(max(nearest, starts[-1] + 1), last_edge - n_after))
    return starts[1:]


def _dealt(
    view: View, fields: list[str], hashing: Hashing, firsts: list[int], n_pieces: int
) -> list[RowSet]:
    """Deals rows into pieces by hash. `firsts` has the least hash of each piece but the first."""
    starts = np.array(firsts, np.uint64)
    found = view.scan(fields, lambda r: (r.ids, np.searchsorted(starts, hashing(r), "right")))
    return RowSet.of_pieces(found, n_pieces, view.segment.n_source_rows)


def named(fields: list[str]) -> str:
    return " with ".join(map(repr, fields))


def _hashing(view: View, fields: list[str], seed: int) -> Hashing:
    """Makes the function that hashes each row's values. The order of the fields has no say."""
    first, *others = (_hashing_of(view, field, seed) for field in sorted(fields))

    def hashing(rows: Rows) -> Array:
        hashes = first(rows)
        for other in others:
            hashes = hashes * _GOLDEN + other(rows)
        return hashes

    return hashing


def _hashing_of(view: View, field: str, seed: int) -> Hashing:
    """Makes the function that hashes each row's value.

    A value hashes as its text, so neither its type nor its code matters. A null is "".
    """
    type = field_type(view.segment, field)
    if view.segment.fixes(field):
        raise ValueError(
            f"The categories of {field!r} were fixed, which makes one group of all other values. "
            "Split first, and then fix each piece's, with like or concat."
        )
    originals = (each for _, member in view.segment.members for each in originals_of(member))
    if any(field in original.merged_fields for original in originals):
        raise ValueError(
            f"Some categories of {field!r} were dropped in this copy, which makes one group of "
            "them all. Split the dataset that it was made from, and then copy each piece."
        )
    if isinstance(type, CategoryType):
        _refuse_two_spellings(view, field)
        strings = pa.concat_arrays(
            [view.segment.categories(field), pa.array([""], pa.large_string())]
        )
        by_code = _hashes(text_of(strings), seed)
        return lambda rows: by_code[rows.columns[field].values]
    if isinstance(type, TextType):
        return lambda rows: _hashes(rows.columns[field], seed)
    if isinstance(type, DenseType) and type.width is None:
        return lambda rows: _hashes(_as_text(rows.columns[field], type, field), seed)
    raise ValueError(f"groups takes a field with one value a row, and {field!r} is a {type}.")


def _refuse_two_spellings(view: View, field: str) -> None:
    """Refuses members that spell one number in two ways.

    Release 0.2 kept `7.0` in a CSV file as that text, where `7` is stored for it today.
    """
    import pyarrow.compute as pc  # slow to import

    members = view.segment.members
    if len(members) == 1:
        return
    for member in (member for _, member in members if field in member.schema):
        own = member.categories(field)
        if not pc.all(pc.match_substring_regex(own, r"^-?\d+\.0$")).as_py():
            continue
        places = codes_of(pc.utf8_slice_codeunits(own, 0, -2), view.segment.categories(field))
        if places.max() >= 0:
            text = own[places.argmax()].as_py()
            raise ValueError(
                f"The field {field!r} has {text!r} in {member.name} and {text[:-2]!r} in another "
                "member, which would be two groups. Convert the first again, with overwrite=True."
            )


def _as_text(column: Column, type: DenseType, field: str) -> Column:
    values = np.asarray(column.values).view(type.dtype)
    if type.is_time:
        values = values.astype(f"{values.dtype.kind}8[ns]").view(np.int64)
    elif values.dtype.kind in "bf":
        values = values.astype(np.float64)
    try:
        return text_of(as_strings(pa.array(values)).fill_null(""))
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"The field {field!r} cannot name groups: {error}. Store it as integers or text."
        ) from None


def _hashes(text: Column, seed: int) -> Array:
    key = np.frombuffer(hashlib.sha256(f"groups/{seed}".encode()).digest(), "<u8")[0]
    return text_hashes(text, int(key))
