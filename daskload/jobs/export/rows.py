"""Prepares a view's rows for any export: puts them in order, counts them, and closes up codes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskload.core import feature_table
from daskload.core.arrays import MIB
from daskload.core.bijection import RowOrder
from daskload.core.builtin_fields import FEATURES, LABELS, labels_of
from daskload.core.categories import codes_in
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.dataset.concatenation import Concatenation
from daskload.dataset.view import View, ViewPiece
from daskload.formats.export import ExportInfo, Totals
from daskload.jobs.runner.runner import Runner, Task
from daskload.jobs.transform.job import save
from daskload.storage.destination import Run
from daskload.storage.errors import BrokenStreamError
from daskload.storage.retries import with_retries
from daskload.storage.segment import Member
from daskload.storage.writer import Categories

PIECE_BYTES = 128 * MIB  # about a shard


class CountedRows(NamedTuple):
    info: ExportInfo
    pieces: list[ViewPiece]
    befores: list[Totals]  # of the pieces before each
    kept_codes: dict[str, RowSet]  # of the fields whose other categories are left out


def count_rows(
    view: View, fields: list[str], runner: Runner, *, has_features: bool, row_bytes: int = 0
) -> CountedRows:
    """Count each piece's rows and entries, which headers and offsets need."""
    segment = view.segment
    pieces = view.pieces(fields, PIECE_BYTES, row_bytes)
    counts = runner.run(
        "count", [Task(partial(_count, p, fields), p.n_bytes, p.n_rows) for p in pieces]
    )
    *befores, whole = accumulate((each.totals for each in counts), Totals.plus, initial=Totals())
    categories = segment.all_categories(fields)
    kept_codes = _kept_codes(categories, counts) if view.n_rows < segment.n_source_rows else {}
    features, table = segment.axis(FEATURES), segment.feature_table()
    info = ExportInfo(
        segment.schema.only(fields),
        segment.n_source_rows,
        whole,
        features,
        segment.axis(LABELS),
        None if table is None else feature_table.at(table, np.arange(features.n_columns)),
        only_kept(categories, kept_codes),
        max((each.most_labels for each in counts), default=0),
        has_features,
    )
    return CountedRows(info, pieces, befores, kept_codes)


def without_features(view: View) -> View:
    """Give the same rows with no entries, so that their features are neither read nor sorted."""
    segment = view.segment
    return View(_Emptied([Member(0, segment)], segment.schema, {}, segment.name), view.row_set)


class _Emptied(Concatenation):
    def held(self, number: int, fields: Sequence[str]) -> list[str]:
        return [field for field in super().held(number, fields) if field != FEATURES]


Result = TypeVar("Result")


def repeating(write: Callable[..., Result], *arguments: Any) -> Result:
    """Call `write` again if its stream breaks, since a broken one cannot be taken up."""
    return with_retries(
        partial(write, *arguments), lambda error: str(error).rstrip("."), only=BrokenStreamError
    )


def in_source_order(view: View, run: Run, scheduler: Any, progress: bool | None) -> View:
    """Give the same rows by ascending id, by way of a copy in scratch if they lie otherwise."""
    if not view.n_rows or view.segment.is_in_source_order:
        return view
    copy = save(
        view,
        run.scratch / "sorted",
        RowOrder("identity"),
        groups=False,
        overwrite=True,
        scheduler=scheduler,
        progress=progress,
        keeps_every_field=False,
    )
    return View(copy)


class _PieceCounts(NamedTuple):
    totals: Totals
    codes: dict[str, RowSet]  # those that the rows have, of each category field
    most_labels: int


def _count(piece: ViewPiece, fields: list[str]) -> _PieceCounts:
    categories = piece.segment.all_categories(fields)
    totals, most_labels = Totals(), 0
    codes = {name: RowSet.of_chunks([], len(strings)) for name, strings in categories.items()}
    for rows in piece.blocks(fields):
        totals = totals.plus(Totals.of(rows))
        if labels := labels_of(rows):
            most_labels = int(np.diff(labels.offsets).max(initial=most_labels))
        for name, found in codes.items():
            found.insert(codes_in(rows.columns[name]))
    return _PieceCounts(totals, codes, most_labels)


def _kept_codes(categories: Categories, counts: list[_PieceCounts]) -> dict[str, RowSet]:
    """Unite the codes that the pieces have, for each category field."""
    return {
        name: reduce(
            RowSet.united, (c.codes[name] for c in counts), RowSet.of_chunks([], len(each))
        )
        for name, each in categories.items()
    }


def only_kept(categories: Categories, kept_codes: Mapping[str, RowSet]) -> Categories:
    kept = {name: categories[name].filter(codes.mask()) for name, codes in kept_codes.items()}
    return {**categories, **kept}


def recoded(rows: Rows, kept_codes: Mapping[str, RowSet]) -> Rows:
    """Close up the codes over the categories that are left out."""
    columns = dict(rows.columns)
    for name, kept in kept_codes.items():
        codes = np.array(columns[name].values)
        codes[codes >= 0] = kept.ranks(codes[codes >= 0])
        columns[name] = replace(columns[name], values=codes)
    return Rows(rows.ids, columns)
