"""Puts the report together. Whatever a user has named is escaped here."""

from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files
from string import Template

import numpy as np

from daskload.dataset.dataset import Dataset
from daskload.dataset.notebook import members_of
from daskload.report import plots
from daskload.report.fields import rows_text, summary_of
from daskload.step_kinds.findings import facts_of, warnings_of
from daskload.step_kinds.statistics import Stats
from daskload.support.arrays import Array

MARK = b"--accent: #2a6fdb; --quiet: #6f7682;"  # in every release's page
_N_LISTED = 8


def render(dataset: Dataset, stats: Stats) -> str:
    figures = [
        _frequencies("Feature", stats.feature_counts, dataset.feature_names),
        _figure("Row lengths", _row_lengths(stats.row_length_counts)),
    ]
    if stats.label_counts is not None:
        figures.insert(0, _frequencies("Label", stats.label_counts, dataset.label_names))
    fields = "".join(_field(dataset, name) for name in dataset.fields)
    members = _pairs(members_of(dataset._view))
    return Template(files("daskload.report").joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(dataset.url),
        facts=_pairs(facts_of(stats)),
        warnings="".join(f"<li>{text}</li>" for text in warnings_of(stats))
        or '<li class="fine">No warnings</li>',
        figures="".join(figures),
        fields=fields and f'<h2>Fields</h2><div class="figures">{fields}</div>',
        members=members and f'<h2>Members</h2><dl class="members">{members}</dl>',
    )


def _pairs(pairs: Mapping[str, str]) -> str:
    return "".join(f"<div><dt>{escape(n)}</dt><dd>{escape(v)}</dd></div>" for n, v in pairs.items())


def _figure(title: str, plot: str, *notes: str) -> str:
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes if note)
    return f"<figure><h3>{escape(title)}</h3>{plot}{paragraphs}</figure>"


def _frequencies(kind: str, counts: Array, names: list[str] | None) -> str:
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
    field, found, n_rows = dataset.fields[name], summary_of(dataset._view, name), len(dataset)
    bars = "".join(
        f"<tr><th>{escape(value)}<td><meter value='{count}' max='{n_rows}'></meter><td>{count:,}"
        for value, count in found.commonest
    )
    word = {"text": "Empty", "matrix": "Empty", "vector": "Partly or wholly null"}.get(
        field.kind, "Null"
    )
    nulls = f"{word}: {found.n_null / max(n_rows, 1):.1%} ({rows_text(found.n_null)})."
    plot = f"<table>{bars}</table>" if bars else found.plot
    return _figure(name, plot, str(field).partition(":")[0], f"{found.note} {nulls}")
