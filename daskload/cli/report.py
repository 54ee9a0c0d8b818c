"""`daskload report`: one page about a dataset, with no scripts and nothing to fetch."""

import math
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import click
import numpy as np

import daskload
from daskload.cli import cluster, options
from daskload.cli.pages import Page
from daskload.support.arrays import Array

_WIDTH, _HEIGHT = 380, 200  # of a plot's data area
_N_COMMONEST = 8
_MARK = b"--accent: #2a6fdb; --quiet: #6f7682;"  # in every release's page


@click.command()
@click.argument("dataset")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@cluster.flags
@options.storage_options
def report(
    dataset: str, out: Path, storage_options: dict[str, Any] | None, **keywords: Any
) -> None:
    """Write an HTML page about DATASET to OUT, with plots and warnings."""
    opened = daskload.open_dataset(dataset, storage_options=storage_options)
    if not out.parent.is_dir():
        raise click.BadParameter(f"there is no folder {out.parent}.", param_hint="OUT")
    (page := Page(str(out), _MARK, "OUT")).check()
    with cluster.scheduler_from(keywords) as scheduler:
        stats = daskload.stats(opened, scheduler=scheduler, **keywords)
    page.save(render(opened, stats).encode())
    click.echo(f"Wrote {out}")


def warnings_of(stats: daskload.Stats) -> list[str]:
    labels = np.empty(0) if stats.label_counts is None else stats.label_counts
    counts = {
        "Values that are NaN or infinite, which will make the loss NaN": stats.n_non_finite,
        "Labels never seen, which cannot be learned": (labels == 0).sum(),
        "Labels seen once, which cannot be both trained on and tested": (labels == 1).sum(),
        "Rows without labels": stats.n_unlabelled_rows * (stats.label_counts is not None),
        "Rows without features": stats.n_empty_rows,
        "Features never used": (stats.feature_counts == 0).sum(),
    }
    return [f"{what}: {count:,}" for what, count in counts.items() if count]


def render(dataset: daskload.Dataset, stats: daskload.Stats) -> str:
    least, median, greatest = stats.row_length_quantiles([0, 0.5, 1])
    facts = {
        "rows": f"{len(dataset):,}",
        "features": f"{dataset.n_features:,}",
        "labels": "none" if dataset.n_labels is None else f"{dataset.n_labels:,}",
        "nonzero values": f"{stats.feature_counts.sum():,}",
        f"features a row (median; {least:,} to {greatest:,})": f"{median:,}",
    }
    sections = [("Feature", stats.feature_counts, dataset.feature_names)]
    if stats.label_counts is not None:
        sections.insert(0, ("Label", stats.label_counts, dataset.label_names))
    figures = [
        _figure(f"{kind} frequency by rank", _by_rank(counts), _commonest(counts, names))
        for kind, counts, names in sections
    ]
    figures.append(_figure("Row lengths", _histogram(stats.row_length_counts), ""))
    return Template(files("daskload.cli").joinpath("report.html").read_text("utf-8")).substitute(
        title=escape(dataset.url),
        facts="".join(f"<div><b>{value}</b>{name}</div>" for name, value in facts.items()),
        warnings="".join(f"<li>{text}</li>" for text in warnings_of(stats))
        or '<li class="fine">No warnings</li>',
        figures="".join(figures),
        fields="".join(
            f"<dt>{escape(n)}</dt><dd>{escape(str(f))}</dd>" for n, f in dataset.fields.items()
        ),
    )


def _figure(title: str, plot: str, note: str) -> str:
    box = f"-62 -12 {_WIDTH + 90} {_HEIGHT + 58}"
    svg = f'<svg role="img" aria-label="{title}" viewBox="{box}">{plot}</svg>'
    return f"<figure><h2>{title}</h2>{svg}<p>{note}</p></figure>"


def _commonest(counts: Array, names: list[str] | None) -> str:
    best = [i for i in np.argsort(-counts, kind="stable")[:_N_COMMONEST] if counts[i]]
    return "Commonest: " + ", ".join(
        f"{escape(names[i]) if names else f'#{i}'} ({counts[i]:,})" for i in best
    )


def _by_rank(counts: Array) -> str:
    ranked = np.sort(counts[counts > 0])[::-1]
    if len(ranked) == 0:
        return ""
    ranks = np.unique(np.geomspace(1, len(ranked), 400).round().astype(int))
    x_decades, y_decades = (max(math.ceil(math.log10(n)), 1) for n in (len(ranked), ranked[0]))
    xs, ys = (
        np.log10(ranks) / x_decades * _WIDTH,
        (1 - np.log10(ranked[ranks - 1]) / y_decades) * _HEIGHT,
    )
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip([0, *xs], [ys[0], *ys], strict=True))
    x_ticks, y_ticks = ({i / n: 10**i for i in range(n + 1)} for n in (x_decades, y_decades))
    return (
        _axes(x_ticks, y_ticks, "rank (both scales logarithmic)") + f'<polyline points="{points}"/>'
    )


def _histogram(counts: Array) -> str:
    step = -(-len(counts) // 60)
    heights = np.add.reduceat(counts, np.arange(0, len(counts), step))
    tallest, width, span = max(int(heights.max()), 1), _WIDTH / len(heights), step * len(heights)
    bars = (
        f'<rect x="{i * width:.1f}" y="{_HEIGHT * (1 - n / tallest):.1f}" '
        f'width="{0.9 * width:.1f}" height="{_HEIGHT * n / tallest:.1f}"/>'
        for i, n in enumerate(heights)
    )
    x_ticks, y_ticks = ({n * i // 4 / n: n * i // 4 for i in range(5)} for n in (span, tallest))
    return _axes(x_ticks, y_ticks, "nonzero features in a row") + "".join(bars)


def _axes(x_ticks: dict[float, int], y_ticks: dict[float, int], x_name: str) -> str:
    """Ticks map a share of the axis to its number."""
    parts = [
        f'<text x="{share * _WIDTH:.0f}" y="{_HEIGHT + 18}">{_short(n)}</text>'
        for share, n in x_ticks.items()
    ]
    for share, n in y_ticks.items():
        y = _HEIGHT * (1 - share)
        parts.append(
            f'<path d="M0 {y:.0f}H{_WIDTH}"/><text x="-22" y="{y + 4:.0f}">{_short(n)}</text>'
        )
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 40}">{x_name}</text>')
    return (
        "".join(parts) + f'<text transform="translate(-50 {_HEIGHT / 2}) rotate(-90)">rows</text>'
    )


def _short(n: int) -> str:
    return f"{n / 1e6:.3g}M" if n >= 10**6 else f"{n / 1e3:.3g}k" if n >= 10**4 else str(n)
