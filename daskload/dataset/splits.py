"""Splits a view's rows into pieces: at random, stratified, contiguously or by groups.

A concatenation, or a copy of one, is split original by original (see `provenance.py`), so that new
data moves no row.
Splits by groups are in `group_splits.py`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from daskload.core.arguments import field_names, flag, whole_number
from daskload.core.arrays import Array
from daskload.core.bijection import Bijection
from daskload.core.builtin_fields import LABELS, extra_names
from daskload.core.categories import CategoryOrder
from daskload.core.row_set import RowSet, split_sizes
from daskload.core.schema import Schema
from daskload.dataset.classes import require_classes
from daskload.dataset.concatenation import Concatenation
from daskload.dataset.group_splits import (
    named,
    nearest_groups,
    stable_groups,
    stratified_groups,
)
from daskload.dataset.provenance import Original, originals_of
from daskload.dataset.stratify import Stratifier
from daskload.dataset.view import View
from daskload.storage.segment import Member

# Deals some of an original's rows, which start at a row of the member, into pieces of some sizes.
Dealer = Callable[[RowSet, int, Original, list[int]], list[RowSet]]

logger = logging.getLogger("daskload")


@dataclass(frozen=True, slots=True)
class Splitter:
    """The checked keywords of `Dataset.split`, and the split that they ask for."""

    view: View
    seed: int
    stratify: list[str]  # [LABELS], or fields, or none
    groups: list[str]
    is_stable: bool
    is_contiguous: bool

    @classmethod
    def of(
        cls,
        view: View,
        seed: int,
        stratify: bool | str | Sequence[str],
        groups: str | Sequence[str] | Literal[False] | None,
        *,
        stable: bool = False,
        contiguous: bool = False,
    ) -> Splitter:
        unrecoded = view.segment.unrecoded
        if unrecoded is not view.segment:  # so it falls into the pieces that its source does
            view = View(unrecoded, view.row_set)
        strata = _strata(view, stratify)
        stable, contiguous = flag("stable", stable), flag("contiguous", contiguous)
        fields = _group_fields(view, groups)
        if groups is None and fields and contiguous:
            raise ValueError(
                f"{view.segment.name} is stored by groups of {named(fields)}, which contiguous= "
                "would cut. Leave it out; or, to split single rows, pass groups=False as well."
            )
        if contiguous and (strata or fields):
            other = "stratify" if strata else "groups"
            raise ValueError(f"A split cannot go by both {other} and contiguous. Choose one.")
        if stable and not fields:
            raise ValueError("stable=True applies only to a split by groups. Pass groups= as well.")
        if stable and strata:
            raise ValueError(
                "A stable split places each group by its own value, so it cannot be stratified. "
                "Leave out one of the two."
            )
        return cls(view, whole_number("seed", seed, minimum=0), strata, fields, stable, contiguous)

    def pieces(self, shares: Sequence[float]) -> list[RowSet]:
        view = self.view
        sizes = split_sizes(shares, view.n_rows)
        is_joined = bool(view.segment.children)
        numbers = np.asarray(shares, float)
        are_counts = abs(numbers.sum() - 1) > 1e-6
        if are_counts and (self.is_stable or (is_joined and not self.groups)):
            kind = "A stable split" if self.is_stable else "A concatenation"
            raise ValueError(
                f"{kind} takes fractions, not counts of rows, so that new data moves no row. For "
                "exact counts, split what daskload.save gives, without stable=True."
            )
        if self.groups and self.stratify:
            fractions = numbers / (numbers.sum() or 1)
            pieces = stratified_groups(view, self.groups, self.stratify, fractions, self.seed)
        elif self.groups and self.is_stable:
            pieces = stable_groups(view, self.groups, numbers, self.seed)
        elif self.groups:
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
        fields = self.stratify
        if fields:
            stratifier = Stratifier(self._with_null_strata(member), fields, self.seed)
            return lambda rows, first_row, original, sizes: stratifier.pieces(
                rows, first_row, sizes, _order_for_split(member, original, fields)
            )
        if self.is_contiguous:
            return lambda rows, _, __, sizes: _contiguous_pieces(
                View(member.segment, rows), sizes, self.seed
            )
        return lambda rows, _, __, sizes: rows.split(sizes, self.seed)

    def _with_null_strata(self, member: View) -> View:
        """Gives a member, as nulls, the fields that `keep_fields` has kept though it lacks them."""
        own, whole = member.segment, self.view.segment.schema
        lacking = [(n, whole[n]) for n in self.stratify if n in whole and n not in own.schema]
        if not lacking:
            return member
        schema = Schema.of([*own.schema, *lacking])
        return View(Concatenation([Member(0, own)], schema, {}, own.name), member.row_set)

    def _warn_of_short(self, pieces: list[RowSet], sizes: list[int]) -> None:
        short = _short(pieces, sizes)
        if not short:
            return
        cause = "its shares are rounded in each member. Split what daskload.save gives"
        if self.groups:
            cause = (
                f"the groups of {named(self.groups)} are few or uneven. Try another seed, or "
                "choose the groups yourself with dataset.where"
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
            cure = (
                f"No value of {named(self.groups)} falls in it. Try another seed, or stable=False."
            )
        elif self.groups:
            cure = (
                f"Each value of {named(self.stratify)} has too few groups to spare one. Leave out "
                "stratify, and whole values are held out."
            )
        elif len(self.view.members) > 1:
            cure += " Shares are rounded in each member; daskload.save makes one of them."
        raise ValueError(
            f"Piece {empty[0]} (counting from 0) of this split of {self.view.n_rows:,} rows is "
            f"empty, though its share is {shares[empty[0]]:.3g}. {cure}"
        )


def _strata(view: View, stratify: bool | str | Sequence[str]) -> list[str]:
    if isinstance(stratify, bool | np.bool_):
        return [LABELS] if stratify else []
    known = extra_names(view.segment.schema)
    names = [stratify] if isinstance(stratify, str) else stratify
    if isinstance(names, list | tuple) and list(names) == [LABELS]:
        return [LABELS]
    if not (isinstance(names, list | tuple) and names and all(name in known for name in names)):
        raise ValueError(
            f'stratify must be True, "labels" or False, or one of the fields {known}, or a list '
            f"of them; not {stratify!r:.60}. daskload.add_fields makes a field of an array."
        )
    require_classes(view.segment, names, "stratify")
    return list(dict.fromkeys(names))


def _group_fields(view: View, groups: str | Sequence[str] | Literal[False] | None) -> list[str]:
    """Chooses the fields whose groups stay whole: by default, that by which rows are stored."""
    if groups is not None:
        return [] if groups is False else field_names("groups", groups)
    fields = sorted({each.segment.group_field or "" for each in view.segment.members} - {""})
    if len(fields) > 1 or (fields and fields[0] not in view.segment.schema):
        raise ValueError(
            f"Some members of {view.segment.name} are stored by groups of {fields[0]!r}, and "
            "others are not. Split each by itself; or pass groups=, with False or a field of all."
        )
    return fields


def _order_for_split(member: View, original: Original, fields: list[str]) -> CategoryOrder | None:
    """Finds the order that the first field's categories had in an original, if it was recorded."""
    for field in (field for field in fields if field in original.merged_fields):
        raise ValueError(
            f"{member.segment.name} was copied with fixed categories of {field!r}, so it lacks "
            "values by which its members were split. Split those, and save each piece; or give "
            "counts of rows, for a new split."
        )
    return original.category_orders.get(fields[0])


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
