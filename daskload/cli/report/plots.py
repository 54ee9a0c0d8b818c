"""Draws plots as SVG, whose text is only numbers and our own words."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from daskload.core.arrays import Array

_WIDTH, _HEIGHT = 380, 200  # of the data area
NOTHING = '<p class="nothing">Nothing to plot</p>'


def round_step(span: float, most_steps: int, *, is_whole: bool) -> float:
    """Find the least of 1, 2 and 5 times a power of ten whose steps cover the span.

    >>> round_step(93, 5, is_whole=True), round_step(0.3, 5, is_whole=False)
    (20, 0.1)
    """
    if span <= 0 or (is_whole and span <= most_steps):
        return 1
    power: float = 10 ** math.floor(math.log10(span / most_steps))
    return next(n * power for n in (1, 2, 5, 10, 20) if n * power * most_steps >= span)


def by_rank(counts: Array) -> str:
    """Plot counts against their rank, on logarithmic scales."""
    ranked = np.sort(counts[counts > 0])[::-1]
    if len(ranked) == 0:
        return NOTHING
    ranks = np.unique(np.geomspace(1, len(ranked), 400).round().astype(int))
    x_decades, y_decades = (max(math.ceil(math.log10(n)), 1) for n in (len(ranked), ranked[0]))
    xs = np.log10(ranks) / x_decades * _WIDTH
    ys = (1 - np.log10(ranked[ranks - 1]) / y_decades) * _HEIGHT
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip([0, *xs], [ys[0], *ys], strict=True))
    x_ticks, y_ticks = (
        {i / n: _short(10**i) for i in range(0, n + 1, n // 7 + 1)} for n in (x_decades, y_decades)
    )
    line = f'<polyline points="{points}"/>'
    return _plot(line, x_ticks, y_ticks, "rank (both scales logarithmic)")


def histogram(
    heights: Array,
    first: float,
    step: float,
    x_name: str,
    *,
    is_whole: bool,
    as_text: Callable[[float], str] | None = None,
) -> str:
    """Plot bars that are `step` wide, from `first`. With `as_text`, two places are marked."""
    if not heights.any():
        return NOTHING
    y_step = round_step(int(heights.max()), 5, is_whole=True)
    n_lines = math.ceil(heights.max() / y_step)
    width = _WIDTH / len(heights)
    tops = np.maximum(heights / (n_lines * y_step) * _HEIGHT, 1)  # so that a rare one shows
    bars = "".join(
        f'<rect x="{i * width:.1f}" y="{_HEIGHT - tops[i]:.1f}" width="{0.92 * width:.1f}" '
        f'height="{tops[i]:.1f}"/>'
        for i in np.flatnonzero(heights)
    )
    span = step * len(heights)
    # A bar for a single whole number is marked at its middle.
    single_width = 1 if is_whole and step == 1 else 0
    x_step = round_step(span, 5, is_whole=is_whole)
    last = first + span - single_width
    marks = np.arange(math.ceil(first / x_step), last // x_step + 1) * x_step
    digits = max(math.ceil(math.log10(np.abs(marks).max(initial=x_step) / x_step)) + 1, 3)
    x_ticks = {(x - first + single_width / 2) / span: _short(x, digits) for x in marks}
    if as_text or digits > 6:
        values = {share: first + share * span for share in (0.2, 0.8)}
        if is_whole:
            values = {share: math.floor(value) for share, value in values.items()}
        x_ticks = {share: (as_text or "{:.12g}".format)(value) for share, value in values.items()}
    y_ticks = {n / n_lines: _short(n * y_step) for n in range(n_lines + 1)}
    return _plot(bars, x_ticks, y_ticks, x_name)


def _plot(data: str, x_ticks: Mapping[float, str], y_ticks: Mapping[float, str], name: str) -> str:
    """Put axes around the data. Ticks map a share of an axis to its text."""
    parts = [
        f'<text x="{s * _WIDTH:.0f}" y="{_HEIGHT + 20}">{t}</text>' for s, t in x_ticks.items()
    ]
    for share, text in y_ticks.items():
        y = _HEIGHT * (1 - share)
        parts.append(f'<path d="M0 {y:.0f}H{_WIDTH}"/><text x="-22" y="{y + 4:.0f}">{text}</text>')
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 42}">{name}</text>')
    parts.append(f'<text transform="translate(-50 {_HEIGHT / 2}) rotate(-90)">rows</text>')
    box = f"-64 -12 {_WIDTH + 92} {_HEIGHT + 60}"
    return (
        f'<svg role="img" aria-label="Rows by {name}" viewBox="{box}">{"".join(parts)}{data}</svg>'
    )


def _short(number: float, digits: int = 3) -> str:
    for size, suffix in ((1e15, ""), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size and abs(number) >= 1e4:
            return f"{number / size if suffix else number:.{digits}g}{suffix}"
    return f"{number + 0:.{max(digits, 4)}g}"
