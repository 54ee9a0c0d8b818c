"""Splits a view's rows into pieces: at random, stratified, contiguously or by groups.

A concatenation, or a copy of one, is split original by original (see `provenance.py`), so that new
data moves no row.

A split by groups keeps the rows that share a field's value in one piece. Each value has a seeded
64-bit hash, and a piece takes a range of hashes. Saved splits depend on every bit of that hash,
which docs/format.md specifies.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
import pyarrow as pa

from daskload.core.arguments import flag, whole_number
from daskload.core.arrays import Array
from daskload.core.bijection import Bijection
from daskload.core.builtin_fields import LABELS, extra_names
from daskload.core.categories import CategoryOrder, as_strings, codes_of
from daskload.core.row_set import RowSet, split_sizes
from daskload.core.rows import Column, Rows, text_of
from daskload.core.schema import CategoryType, DenseType, TextType
from daskload.core.string_index import text_hashes
from daskload.dataset.fields import field_type
from daskload.dataset.provenance import Original, originals_of
from daskload.dataset.stratify import Stratifier
from daskload.dataset.view import View

Hashing = Callable[[Rows], Array]  # gives the hash of each row's group
_BUCKET_BITS = 16  # the leading bits of a hash, by which gaps among hashes are found

# Deals some of an original's rows, which start at a row of the member, into pieces of some sizes.
Dealer = Callable[[RowSet, int, Original, list[int]], list[RowSet]]

logger = logging.getLogger("daskload")


@dataclass(frozen=True, slots=True)
class Splitter:
    """The checked keywords of `Dataset.split`, and the split that they ask for."""

    view: View
    seed: int
    stratify: str | None
    groups: str | None
    is_stable: bool
    is_contiguous: bool

    @classmethod
    def of(
        cls,
        view: View,
        seed: int,
        stratify: bool | str,
        groups: str | Literal[False] | None,
        *,
        stable: bool = False,
        contiguous: bool = False,
    ) -> Splitter:
        unrecoded = view.segment.unrecoded
        if unrecoded is not view.segment:  # so it falls into the pieces that its source does
            view = View(unrecoded, view.row_set)
        names = extra_names(view.segment.schema)
        is_name = isinstance(stratify, str) and stratify in (LABELS, *names)
        if not (is_name or isinstance(stratify, bool | np.bool_)):
            raise ValueError(
                f'stratify must be True, "labels" or False, or one of the fields {names}; not '
                f"{stratify!r:.60}. daskload.add_fields makes a field of an array."
            )
        by = None
        if stratify:
            by = stratify if isinstance(stratify, str) else LABELS
        stable, contiguous = flag("stable", stable), flag("contiguous", contiguous)
        field = _group_field(view, groups)
        if groups is None and field is not None and (by is not None or contiguous):
            raise ValueError(
                f"{view.segment.name} is stored by groups of {field!r}, which "
                f"{'contiguous' if contiguous else 'stratify'}= would cut. Leave it out; or, to "
                "split single rows, pass groups=False as well."
            )
        ways = {"stratify": by is not None, "groups": field is not None, "contiguous": contiguous}
        asked = [way for way, is_asked in ways.items() if is_asked]
        if len(asked) > 1:
            raise ValueError(f"A split cannot go by both {asked[0]} and {asked[1]}. Choose one.")
        if stable and field is None:
            raise ValueError("stable=True applies only to a split by groups. Pass groups= as well.")
        return cls(view, whole_number("seed", seed, minimum=0), by, field, stable, contiguous)

    def pieces(self, shares: Sequence[float]) -> list[RowSet]:
        view = self.view
        sizes = split_sizes(shares, view.n_rows)
        is_joined = bool(view.segment.children)
        numbers = np.asarray(shares, float)
        are_counts = abs(numbers.sum() - 1) > 1e-6
        if are_counts and (self.is_stable or (is_joined and self.groups is None)):
            kind = "A stable split" if self.is_stable else "A concatenation"
            raise ValueError(
                f"{kind} takes fractions, not counts of rows, so that new data moves no row. For "
                "exact counts, split what daskload.save gives, without stable=True."
            )
        if self.groups is not None and self.is_stable:
            pieces = _stable_groups(view, self.groups, numbers, self.seed)
        elif self.groups is not None:
            exact = numbers * view.n_rows / (numbers.sum() or 1)
            pieces = _nearest_groups(view, self.groups, exact.tolist(), self.seed)
        elif is_joined:
            pieces = self._by_original(numbers.tolist())
        elif are_counts or self.is_contiguous:
            pieces = self._at_once(sizes)
        else:
            pieces = self._by_original(numbers.tolist())
            if _short(pieces, sizes):  # a copy of members that were too small to be split
                pieces = self._at_once(sizes)
        self._check_empty(pieces, numbers)
        self._warn_of_short(pieces, sizes)
        return pieces

    def _at_once(self, sizes: list[int]) -> list[RowSet]:
        """Splits all rows together, into exactly these sizes."""
        original = _as_one_original(self.view)
        return self._dealer(self.view)(self.view.row_set, 0, original, sizes)

    def _by_original(self, fractions: list[float]) -> list[RowSet]:
        """Split each original's rows by themselves, so that no other's have a say in their pieces.

        A row that comes again, as when a dataset is joined to a view of it, goes where it went.
        """
        dealt: dict[str, list[RowSet]] = {}  # by the original's id
        found = []
        for _, member in self.view.members:
            deal = self._dealer(member)
            first_row = 0
            for original in self._originals(member):
                rows = member.row_set.within(first_row, original.n_source_rows)
                earlier = dealt.get(original.id, [])
                new = reduce(RowSet.without, earlier, rows)
                pieces = deal(new, first_row, original, split_sizes(fractions, len(new)))
                if earlier:
                    pieces = list(map(RowSet.united, earlier, pieces))
                dealt[original.id] = pieces
                found.append([piece.shared(rows) for piece in pieces] if earlier else pieces)
                first_row += original.n_source_rows
        if len(found) == 1:
            return found[0]
        return list(map(RowSet.joined, zip(*found, strict=True)))

    def _originals(self, member: View) -> list[Original]:
        """Lists what is split by itself. A contiguous split takes a copy as one dataset."""
        originals = originals_of(member.segment)
        if self.is_contiguous and len(originals) > 1:
            return [_as_one_original(member)]
        return originals

    def _dealer(self, member: View) -> Dealer:
        field = self.stratify
        if field is not None:
            stratifier = Stratifier(member, field, self.seed)
            return lambda rows, first_row, original, sizes: stratifier.pieces(
                rows, first_row, sizes, _order_for_split(member, original, field)
            )
        if self.is_contiguous:
            return lambda rows, _, __, sizes: _contiguous_pieces(
                View(member.segment, rows), sizes, self.seed
            )
        return lambda rows, _, __, sizes: rows.split(sizes, self.seed)

    def _warn_of_short(self, pieces: list[RowSet], sizes: list[int]) -> None:
        short = _short(pieces, sizes)
        if not short:
            return
        cause = "its shares are rounded in each member. Split what daskload.save gives"
        if self.groups is not None:
            cause = (
                f"the groups of {self.groups!r} are few or uneven. Try another seed, or choose the "
                "groups yourself with dataset.where"
            )
        logger.warning(
            "Piece %d (counting from 0) of this split has %s rows, though its share is %s, "
            "because %s.",
            *(short[0], f"{len(pieces[short[0]]):,}", f"{sizes[short[0]]:,}", cause),
        )

    def _check_empty(self, pieces: list[RowSet], shares: Array) -> None:
        empty = _empty(pieces, shares)
        if not empty:
            return
        cure = "Give it a larger share, or ask for fewer pieces."
        if not self.view.n_rows:
            cure = "There are no rows to split: check the condition that chose them."
        elif self.is_stable:
            cure = f"No value of {self.groups!r} falls in it. Try another seed, or stable=False."
        elif len(self.view.members) > 1:
            cure += " Shares are rounded in each member; daskload.save makes one of them."
        raise ValueError(
            f"Piece {empty[0]} (counting from 0) of this split of {self.view.n_rows:,} rows is "
            f"empty, though its share is {shares[empty[0]]:.3g}. {cure}"
        )


def _group_field(view: View, groups: str | Literal[False] | None) -> str | None:
    """Chooses the field whose groups stay whole: by default, that by which rows are stored."""
    if groups is not None:
        return None if groups is False else groups
    fields = sorted({each.segment.group_field or "" for each in view.segment.members} - {""})
    if len(fields) > 1 or (fields and fields[0] not in view.segment.schema):
        raise ValueError(
            f"Some members of {view.segment.name} are stored by groups of {fields[0]!r}, and "
            "others are not. Split each by itself; or pass groups=, with False or a field of all."
        )
    return fields[0] if fields else None


def _order_for_split(member: View, original: Original, field: str) -> CategoryOrder | None:
    """Finds the order that a field's categories had in an original, if it was recorded."""
    if field in original.merged_fields:
        raise ValueError(
            f"{member.segment.name} was copied with fixed categories of {field!r}, so it lacks "
            "values by which its members were split. Split those, and save each piece; or give "
            "counts of rows, for a new split."
        )
    return original.category_orders.get(field)


def _as_one_original(member: View) -> Original:
    """Take a copy for a dataset of its own. That is refused if it has a row twice."""
    seen: dict[str, RowSet] = {}
    first_row = 0
    for original in originals_of(member.segment):
        rows = member.row_set.within(first_row, original.n_source_rows)
        earlier = seen.get(original.id)
        if earlier is not None and len(rows.shared(earlier)):
            raise ValueError(
                f"{member.segment.name} has some rows twice, which this split would put in "
                "different pieces. Give larger shares, as fractions, without contiguous=True."
            )
        seen[original.id] = rows if earlier is None else rows.united(earlier)
        first_row += original.n_source_rows
    return Original(member.segment.id, member.segment.n_source_rows, {})


def _short(pieces: list[RowSet], sizes: list[int]) -> list[int]:
    """Lists the numbers of the pieces that have under half of their size."""
    return [n for n, piece in enumerate(pieces) if 2 * len(piece) < sizes[n]]


def _empty(pieces: list[RowSet], shares: Array) -> list[int]:
    """Lists the numbers of the pieces that should have rows, and have none."""
    return [n for n, piece in enumerate(pieces) if shares[n] and not len(piece)]


def _contiguous_pieces(view: View, sizes: list[int], seed: int) -> list[RowSet]:
    """Cuts the view's rows into runs of the stored order. The seed rotates that order."""
    segment = view.segment
    ends = np.cumsum(sizes)
    if not segment.is_shuffled:
        raise ValueError(
            f"{segment.name} was not shuffled, so a run of its rows is no random sample. Split "
            "what daskload.save(dataset, dest) gives, or leave out contiguous=True."
        )
    stored = view.row_set.mapped(segment.positions)
    turn = Bijection(2**62, "contiguous", seed).forward(np.zeros(1))[0] if seed else 0

    def piece_of(rows: Array) -> Array:
        places = (stored.ranks(segment.positions(rows)) + turn) % max(view.n_rows, 1)
        return np.asarray(np.searchsorted(ends, places, "right"))

    found = ((rows, piece_of(rows)) for rows in view.row_set.chunks())
    return RowSet.of_pieces(found, len(sizes), segment.n_source_rows)


def _stable_groups(view: View, field: str, fractions: Array, seed: int) -> list[RowSet]:
    """Gives each piece its share of all possible hashes, so no row has a say in another's piece."""
    ends = np.cumsum(fractions / fractions.sum())[:-1]
    firsts = [int(end * 2**64) for end in ends.tolist() if end < 1]
    hashing = _hashing(view, field, seed)
    is_hit = np.zeros(2**_BUCKET_BITS, bool)

    def noting(rows: Rows) -> Array:
        hashes = hashing(rows)
        is_hit[hashes >> np.uint64(64 - _BUCKET_BITS)] = True
        return hashes

    pieces = _dealt(view, field, noting, firsts, len(fractions))
    if _has_a_gap(np.flatnonzero(is_hit)):
        raise ValueError(
            f"These rows are one piece of a split by {field!r} with seed={seed}, so the same seed "
            "would not give the sizes asked for. Pass another seed, or make all pieces at once."
        )
    return pieces


def _nearest_groups(view: View, field: str, sizes: Sequence[float], seed: int) -> list[RowSet]:
    """Cuts the sorted hashes where the pieces come nearest to these sizes."""
    hashing = _hashing(view, field, seed)
    hashes = np.empty(view.n_rows, np.uint64)
    n_read = 0
    for found in view.scan([field], hashing):
        hashes[n_read : n_read + len(found)] = found
        n_read += len(found)
    hashes.sort()
    is_edge = np.ones(len(hashes) + 1, bool)
    np.not_equal(hashes[1:], hashes[:-1], out=is_edge[1:-1])
    edges = np.flatnonzero(is_edge)
    if len(edges) - 1 < np.count_nonzero(sizes):
        raise ValueError(
            f"The field {field!r} has {len(edges) - 1} value(s) here, so some of the "
            f"{len(sizes)} pieces would be empty. Ask for fewer, group by another field, or pass "
            "groups=False."
        )
    cuts = edges[_nearest_edges(edges, sizes)]
    firsts = hashes[cuts[cuts < len(hashes)]].tolist()
    del hashes, is_edge, edges
    return _matched(_dealt(view, field, hashing, firsts, len(sizes)), sizes)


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
    view: View, field: str, hashing: Hashing, firsts: list[int], n_pieces: int
) -> list[RowSet]:
    """Deals rows into pieces by hash. `firsts` has the least hash of each piece but the first."""
    starts = np.array(firsts, np.uint64)
    found = view.scan([field], lambda r: (r.ids, np.searchsorted(starts, hashing(r), "right")))
    return RowSet.of_pieces(found, n_pieces, view.segment.n_source_rows)


def _hashing(view: View, field: str, seed: int) -> Hashing:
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
    for _, member in members:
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
