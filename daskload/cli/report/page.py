"""Puts the report together. Whatever a user has named is escaped here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files
from string import Template
from typing import NamedTuple

import numpy as np

from daskload.cli.report import plots
from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.meaning import Axis, padded
from daskload.core.rows import Column
from daskload.core.schema import CategoryType, DenseType
from daskload.dataset.dataset import Dataset, members_of
from daskload.dataset.view import View
from daskload.steps.statistics import Stats, facts_of, warnings_of

_MOST_BARS = 40
_N_COMMONEST = 12

MARK = b"--accent: #2a6fdb; --quiet: #6f7682;"  # in every release's page
_N_LISTED = 8


def render(dataset: Dataset, stats: Stats) -> str:
    figures = [
        _frequencies("Feature", stats.feature_counts, dataset._segment.axis(FEATURES)),
        _figure("Row lengths", _row_lengths(stats.row_length_counts)),
    ]
    if stats.label_counts is not None:
        figures.insert(0, _frequencies("Label", stats.label_counts, dataset._segment.axis(LABELS)))
    fields = "".join(_field(dataset, name) for name in dataset.fields)
    members = _pairs(members_of(dataset._view))
    return Template(
        files("daskload.cli.report").joinpath("page.html").read_text("utf-8")
    ).substitute(
        title=escape(dataset.url),
        facts=_pairs(facts_of(stats)),
        warnings="".join(f"<li>{text}</li>" for text in warnings_of(stats))
        or '<li class="fine">No warnings</li>',
        figures="".join(figures),
        fields=f'<h2>Fields</h2><div class="figures">{fields}</div>' if fields else "",
        members=f'<h2>Members</h2><dl class="members">{members}</dl>' if members else "",
    )


def _pairs(pairs: Mapping[str, str]) -> str:
    return "".join(f"<div><dt>{escape(n)}</dt><dd>{escape(v)}</dd></div>" for n, v in pairs.items())


def _figure(title: str, plot: str, *notes: str) -> str:
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes if note)
    return f"<figure><h3>{escape(title)}</h3>{plot}{paragraphs}</figure>"


def _frequencies(kind: str, counts: Array, axis: Axis) -> str:
    names = axis.names and padded(axis.names, axis.n_columns)

    def listed(heading: str, columns: Iterable[int]) -> str:
        items = [f"{names[n] if names else f'#{n}'} ({counts[n]:,})" for n in columns]
        return f"{heading}: {', '.join(items)}" if items else ""

    seen = np.flatnonzero(counts)
    commonest, rarest = (seen[np.argsort(s * counts[seen], kind="stable")] for s in (-1, 1))
    notes = listed("Commonest", commonest[:_N_LISTED]), listed("Rarest", rarest[:_N_LISTED])
    return _figure(f"{kind} frequency by rank", plots.by_rank(counts), *notes)


def _row_lengths(counts: Array) -> str:
    step = int(plots.round_step(len(counts), 60, is_whole=True))
    heights = np.add.reduceat(counts, np.arange(0, len(counts), step))
    return plots.histogram(heights, 0, step, "nonzero features in a row", is_whole=True)


def _field(dataset: Dataset, name: str) -> str:
    field = dataset.fields[name]
    found = _summarise(dataset._view, name)
    n_rows = len(dataset)
    bars = "".join(
        f"<tr><th>{escape(value)}<td><meter value='{count}' max='{n_rows}'></meter><td>{count:,}"
        for value, count in found.commonest
    )
    word = "Partly or wholly null" if field.kind == "vector" else "Null"
    word = "Empty" if dataset._schema[name].is_ragged else word
    nulls = f"{word}: {found.n_null / max(n_rows, 1):.1%} ({_rows_text(found.n_null)})."
    plot = f"<table>{bars}</table>" if bars else found.plot
    return _figure(name, plot, str(field).partition(":")[0], f"{found.note} {nulls}")


class _FieldSummary(NamedTuple):
    n_null: int
    plot: str = ""
    note: str = ""  # plain text
    commonest: tuple[tuple[str, int], ...] = ()


def _summarise(view: View, name: str) -> _FieldSummary:
    """Find what a field holds, in passes over that field alone."""
    type = view.segment.schema[name]
    if isinstance(type, CategoryType):
        return _of_category(view, name)
    if isinstance(type, DenseType) and type.width is None:
        return _of_number(view, name, type)
    return _FieldSummary(sum(view.scan([name], lambda rows: _count_null(rows.columns[name]))))


def _rows_text(n_rows: int) -> str:
    return "1 row" if n_rows == 1 else f"{n_rows:,} rows"


def _count_null(column: Column) -> int:
    if column.offsets is not None:
        return int(np.count_nonzero(np.diff(column.offsets) == 0))
    return int(np.isnan(np.asarray(column.values)).any(axis=1).sum())


def _values(view: View, name: str) -> Iterator[Array]:
    return view.scan([name], lambda rows: np.asarray(rows.columns[name].values))


def _of_category(view: View, name: str) -> _FieldSummary:
    categories = view.segment.categories(name)
    counts = np.zeros(len(categories) + 1, np.int64)  # the last is for -1
    for codes in _values(view, name):
        np.add.at(counts, codes, 1)
    best = [n for n in np.argsort(-counts[:-1], kind="stable")[:_N_COMMONEST] if counts[n]]
    commonest = tuple((categories[int(n)].as_py(), int(counts[n])) for n in best)
    notes = []
    n_used = int(np.count_nonzero(counts[:-1]))
    if n_used > len(best):
        n_other_rows = int(counts[:-1].sum() - counts[best].sum())
        notes.append(f"These are the {len(best)} commonest.")
        notes.append(f"Not listed: {n_used - len(best):,} more ({_rows_text(n_other_rows)}).")
    if n_used < len(categories):
        notes.append(f"Categories without rows: {len(categories) - n_used:,}.")
    return _FieldSummary(int(counts[-1]), note=" ".join(notes), commonest=commonest)


def _of_number(view: View, name: str, type: DenseType) -> _FieldSummary:
    def finite_values() -> Iterator[tuple[Array, int]]:
        for values in _values(view, name):
            is_null = np.isnan(values.view(type.dtype))
            yield values[~is_null & np.isfinite(values)], int(is_null.sum())

    def as_text(number: float) -> str:
        if type.is_time:
            return str(np.array(int(number)).view(type.dtype).astype(time_unit))
        # A value may be a year, a postcode or an id, so its digits are not grouped.
        if isinstance(number, float):
            n_digits = 12 if abs(number) >= 1e6 else 6
            return f"{number:.{n_digits}g}"
        return str(number)

    time_unit = "M8[s]" if type.dtype.startswith("datetime") else type.dtype
    least, greatest = math.inf, -math.inf
    n_null = n_finite = 0
    for values, n_more in finite_values():
        n_null += n_more
        n_finite += len(values)
        if len(values):
            least, greatest = min(least, values.min().item()), max(greatest, values.max().item())
    n_infinite = view.n_rows - n_null - n_finite
    zone = " UTC" if type.timezone else ""
    note = f"From {as_text(least)} to {as_text(greatest)}{zone}. " if n_finite else ""
    if n_infinite:
        note += f"Infinite: {n_infinite:,}."
    if not math.isfinite(greatest - least):
        return _FieldSummary(n_null, plots.NOTHING, note)
    is_whole = np.dtype(type.value_dtype).kind != "f"
    span = max(greatest - least or 1, abs(greatest) * 1e-12, 1e-300)  # which a float can divide
    step = float(plots.round_step(span, _MOST_BARS, is_whole=is_whole))
    # 0.3 is stored as a little less, and belongs in the bar that starts there all the same.
    error = 0 if is_whole else 2 * float(np.finfo(type.value_dtype).eps) * max(-least, greatest)
    slack = min(error / step, 0.01)
    first = math.floor(least / step + slack) * step

    def bar_of(values: Array) -> Array:
        return np.floor((values - first) / step + slack)

    heights = np.zeros(max(int(bar_of(np.array(float(greatest)))), 0) + 1, np.int64)
    for values, _ in finite_values():
        bars = bar_of(values.astype(np.float64)).clip(0, len(heights) - 1)
        heights += np.bincount(bars.astype(np.int64), minlength=len(heights))
    marks = as_text if type.is_time else None
    plot = plots.histogram(heights, first, step, "value", is_whole=is_whole, as_text=marks)
    return _FieldSummary(n_null, plot, note)
