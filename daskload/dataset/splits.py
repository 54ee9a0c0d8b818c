"""Chooses how a split is made, and makes that of a concatenation member by member."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskload.dataset.groups import nearest_groups, stable_groups
from daskload.dataset.stratify import stratified
from daskload.dataset.view import View
from daskload.kernels.bijection import Bijection
from daskload.segments.builtin import LABELS, extra_names
from daskload.segments.concatenation import Concatenation
from daskload.support.arguments import flag, whole_number
from daskload.support.arrays import Array
from daskload.table.row_set import RowSet, split_sizes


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
        names = extra_names(view.segment.schema)
        if np.ndim(stratify) or stratify not in (True, False, None, LABELS, *names):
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
        if abs(numbers.sum() - 1) > 1e-6 and (
            self.is_stable or (is_joined and self.groups is None)
        ):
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
            each = [
                self._dealt(v, split_sizes(numbers.tolist(), v.n_rows)) for _, v in view.members
            ]
            pieces = list(map(RowSet.joined, zip(*each, strict=True)))
        else:
            pieces = self._dealt(view, sizes)
        # The first release gave empty pieces, so its kinds of split still do.
        is_new = (
            is_joined or self.is_contiguous or self.groups or self.stratify not in (None, LABELS)
        )
        self._check_empty(pieces, numbers, may_be_empty=not is_new)
        if self.groups is not None:
            self._warn_of_short(pieces, sizes)
        return pieces

    def _dealt(self, view: View, sizes: list[int]) -> list[RowSet]:
        if self.stratify is not None:
            return stratified(view, self.stratify, sizes, self.seed)
        if self.is_contiguous:
            return _runs(view, sizes, self.seed)
        return view.row_set.split(sizes, self.seed)

    def _warn_of_short(self, pieces: list[RowSet], sizes: list[int]) -> None:
        if short := [n for n, piece in enumerate(pieces) if 2 * len(piece) < sizes[n]]:
            logging.getLogger("daskload").warning(
                "Piece %d (counting from 0) of this split has %s rows, though its share is %s, "
                "because the groups of %r are few or uneven. Try another seed, or choose the "
                "groups yourself with dataset.where.",
                *(short[0], f"{len(pieces[short[0]]):,}", f"{sizes[short[0]]:,}", self.groups),
            )

    def _check_empty(self, pieces: list[RowSet], shares: Array, *, may_be_empty: bool) -> None:
        empty = [n for n, piece in enumerate(pieces) if shares[n] and not len(piece)]
        if not empty:
            return
        cure = "Give it a larger share, or ask for fewer pieces."
        if not self.view.n_rows:
            cure = "There are no rows to split: check the condition that chose them."
        elif self.is_stable:
            cure = f"No value of {self.groups!r} falls in it. Try another seed, or stable=False."
        elif len(self.view.members) > 1:
            cure += " Shares are rounded in each member; daskload.save makes one of them."
        message = (
            f"Piece {empty[0]} (counting from 0) of this split of {self.view.n_rows:,} rows is "
            f"empty, though its share is {shares[empty[0]]:.3g}. {cure}"
        )
        if not may_be_empty:
            raise ValueError(message)
        logging.getLogger("daskload").warning(message)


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
