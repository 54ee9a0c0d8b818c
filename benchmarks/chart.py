"""Draws the charts in docs/pictures. It runs in the peers' environment, which has matplotlib."""

import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.contestant import enter

_OURS, _PEER, _CEILING = "#1f6fb5", "#8a8f98", "#d3d6db"
_CEILINGS = (
    "mmread + tocsr alone",
    "daskload on one entry",
    "reading the bytes",
    "copying the arrays",
)
_HEADLINE = {"Loader": "daskload", "datasets": "Hugging Face datasets"} | {
    name: name for name in ("annbatch", "litdata", "WebDataset")
}
_NO_METADATA = {"Date": None, "Creator": None}


def draw(figures_path: str) -> None:
    """The charts go beside the figures."""
    figures = json.loads(Path(figures_path).read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, (top, bottom) = plt.subplots(
        2, figsize=(8, 8), height_ratios=(9, 16), layout="constrained"
    )
    _bars(top, figures["conversion"]["W1"], "seconds", 1, "Converting W1: seconds (less is better)")
    title = "Loading W1: million rows a second (more is better)"
    _bars(bottom, figures["loading"]["W1"], "rows_per_second", 1e6, title)
    figure.savefig(Path(figures_path).with_name("performance.svg"), metadata=_NO_METADATA)

    figure, sides = plt.subplots(1, 2, figsize=(9, 2.6), layout="constrained")
    titles = {"W1": "50 values a row", "cells": "Single cells"}
    for axes, (workload, title) in zip(sides, titles.items(), strict=True):
        found = figures["loading"][workload]
        results = {shown: found[name] for name, shown in _HEADLINE.items() if name in found}
        _bars(axes, results, "rows_per_second", 1e3, title)
        axes.set_xlabel("thousand shuffled rows a second")
    figure.savefig(Path(figures_path).with_name("headline.svg"), metadata=_NO_METADATA)


def _bars(axes: Any, results: dict[str, Any], field: str, unit: float, title: str) -> None:
    """A bar is a median, and its line the range."""
    values = {name: [run[field] / unit for run in runs] for name, runs in results.items()}
    names = sorted(values, key=lambda name: statistics.median(values[name]))
    for name in names[:: -1 if field == "seconds" else 1]:
        own, middle = values[name], statistics.median(values[name])
        is_ours = name.startswith(("daskload", "Loader")) or name == "2 workers"
        axes.barh(
            name, middle, color=_CEILING if name in _CEILINGS else _OURS if is_ours else _PEER
        )
        axes.plot([min(own), max(own)], [name, name], color="black", linewidth=0.8)
        axes.annotate(
            f"{middle:.3g}" if middle < 1000 else f"{middle:,.0f}",
            (max(own), name),
            (4, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set_title(title, loc="left")
    axes.margins(x=0.14, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    enter(globals())
