"""Chooses how a split is made, and makes that of a concatenation or its copy member by member."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskload.dataset.groups import nearest_groups, stable_groups
from daskload.dataset.stratify import Stratifier
from daskload.dataset.view import View
from daskload.kernels.bijection import Bijection
from daskload.segments.builtin import LABELS, extra_names
from daskload.segments.concatenation import Concatenation
from daskload.segments.provenance import Original, originals_of
from daskload.segments.recoded import Recoded
from daskload.support.arguments import flag, whole_number
from daskload.support.arrays import Array
from daskload.table.category_order import CategoryOrder
from daskload.table.row_set import RowSet, split_sizes

# Deals some of an original's rows, which start at a row of the member, into pieces of some sizes.
Dealer = Callable[[RowSet, int, Original, list[int]], list[RowSet]]


@dataclass(frozen=True, slots=True)
class Splitter:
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
        groups: str | None,
        *,
        stable: bool = False,
        contiguous: bool = False,
    ) -> Splitter:
        while isinstance(view.segment, Recoded):  # so it falls into the pieces that its source does
            view = View(view.segment.source, view.row_set)
        names = extra_names(view.segment.schema)
        is_name = isinstance(stratify, str) and stratify in (LABELS, *names)
        if not (is_name or isinstance(stratify, bool | np.bool_)):
            raise ValueError(
                f'stratify must be True, "labels" or False, or one of the fields {names}; not '
                f"{stratify!r:.60}. daskload.add_fields makes a field of an array."
            )
        by = stratify if isinstance(stratify, str) else LABELS if stratify else None
        stable, contiguous = flag("stable", stable), flag("contiguous", contiguous)
        ways = {"stratify": by is not None, "groups": groups is not None, "contiguous": contiguous}
        if len(asked := [way for way, is_asked in ways.items() if is_asked]) > 1:
            raise ValueError(f"A split cannot go by both {asked[0]} and {asked[1]}. Choose one.")
        if stable and groups is None:
            raise ValueError("stable=True applies only to a split by groups. Pass groups= as well.")
        return cls(view, whole_number("seed", seed, minimum=0), by, groups, stable, contiguous)

    def pieces(self, shares: Sequence[float]) -> list[RowSet]:
        view, sizes = self.view, split_sizes(shares, self.view.n_rows)
        is_joined, numbers = isinstance(view.segment, Concatenation), np.asarray(shares, float)
        are_counts = abs(numbers.sum() - 1) > 1e-6
        if are_counts and (self.is_stable or (is_joined and self.groups is None)):
            kind = "A stable split" if self.is_stable else "A concatenation"
            raise ValueError(
                f"{kind} takes fractions, not counts of rows, so that new data moves no row. For "
                "exact counts, split what daskload.save gives, without stable=True."
            )
        if self.groups is not None and self.is_stable:
            pieces = stable_groups(view, self.groups, numbers, self.seed)
        elif self.groups is not None:
            exact = numbers * view.n_rows / (numbers.sum() or 1)
            pieces = nearest_groups(view, self.groups, exact.tolist(), self.seed)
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
        original = _as_one_original(self.view)
        return self._dealer(self.view)(self.view.row_set, 0, original, sizes)

    def _by_original(self, fractions: list[float]) -> list[RowSet]:
        """Split each original's rows by themselves, so that no other's have a say in their pieces.

        A row that comes again, as when a dataset is joined to a view of it, goes where it went.
        """
        dealt: dict[str, list[RowSet]] = {}  # by the original's id
        found = []
        for _, member in self.view.members:
            deal, first_row = self._dealer(member), 0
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
        """A contiguous piece is a run of a member's stored rows, whatever they were copied from."""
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
            return lambda rows, _, __, sizes: _runs(View(member.segment, rows), sizes, self.seed)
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
        logging.getLogger("daskload").warning(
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


def _order_for_split(member: View, original: Original, field: str) -> CategoryOrder | None:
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
    """The numbers of the pieces that have under half of their size."""
    return [n for n, piece in enumerate(pieces) if 2 * len(piece) < sizes[n]]


def _empty(pieces: list[RowSet], shares: Array) -> list[int]:
    """The numbers of the pieces that should have rows, and have none."""
    return [n for n, piece in enumerate(pieces) if shares[n] and not len(piece)]


def _runs(view: View, sizes: list[int], seed: int) -> list[RowSet]:
    """Of the view's rows in stored order. A seed turns that order, like a wheel."""
    segment, ends = view.segment, np.cumsum(sizes)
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
