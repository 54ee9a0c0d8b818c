"""The ratios that daskload is held to, from one run's figures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import bzip2, latency, training
from benchmarks.conversion import SCRIPTS
from benchmarks.harness import Results, Run, median

# On each workload, against each contestant, the least multiple of its rows a second.
_LOADING = [
    ("cells", "Loader", "annbatch", 2),
    ("W1", "Loader", "annbatch", 1.8),
    ("short", "Loader", "annbatch", 1),
    ("cells", "2 workers", "annbatch", 1),
    ("W1", "2 workers", "annbatch", 0.75),
    ("W1", "Loader", "Vortex, plain scan", 0.75),
    ("W1", "Loader, batch 256", "Loader", 0.8),
    ("W1", "Loader, warm cache", "SciPy indexing in RAM", 2),
    ("W1", "2 workers", "2 workers, a tensor an array", 2),
]


class Target(NamedTuple):
    subject: str
    found: float
    rounds: list[float]
    bound: float
    is_ceiling: bool

    def __str__(self) -> str:
        is_met = self.found <= self.bound if self.is_ceiling else self.found >= self.bound
        spread = f" ({min(self.rounds):.3g}-{max(self.rounds):.3g})" if self.rounds else ""
        bound = f"{'≤' if self.is_ceiling else '≥'} {self.bound:g}"
        verdict = "met" if is_met else "**missed**"
        return f"| {self.subject} | {self.found:.3g}{spread} | {bound} | {verdict} |"


def print_table(figures: dict[str, Any]) -> None:
    print("\n| | Measured | Target | |\n|---|---|---|---|")
    print(*_of_loading(figures), *_of_training(figures), *_of_conversion(figures), sep="\n")


def _ratio(results: Results, field: str, name: str, other: str) -> tuple[float, list[float]]:
    """Of the medians, and within each round."""
    rounds = [a[field] / b[field] for a, b in zip(results[name], results[other], strict=True)]
    return median(results[name], field) / median(results[other], field), rounds


def _figure(runs: list[Run], field: str) -> tuple[float, list[float]]:
    return median(runs, field), [run[field] for run in runs]


def _of_conversion(figures: dict[str, Any]) -> Iterator[Target]:
    for title, results in figures["conversion"].items():
        fastest = min(SCRIPTS, key=lambda name: median(results[name], "seconds"))
        bounds = {fastest: 0.5, "mmread + tocsr alone": 1} if "W1" in title else {fastest: 1}
        for other, bound in bounds.items():
            ratio = _ratio(results, "seconds", "daskload", other)
            yield Target(f"Converting {title}: time over {other}", *ratio, bound, True)
    own = figures["conversion"]["W1"]
    speedup = _ratio(own, "seconds", "daskload on one core", "daskload")
    yield Target("Converting W1: one core's time over all cores'", *speedup, 1.7, False)
    peak = max(run["peak_bytes"] for run in own["daskload"])
    yield Target("Converting W1: peak, MB", peak / 1e6, [], 500, True)
    yield Target(
        "Ten times the rows: peak, MB", figures["stacked"]["peak_bytes"] / 1e6, [], 625, True
    )
    growth = _ratio(figures["scale"], "seconds_a_row", "all", "a tenth")
    yield Target("Time an entry at 74 million rows, over that at a tenth", *growth, 1.2, True)
    if bzip2.OTHER in figures["bzip2"]:
        speedup = _ratio(figures["bzip2"], "seconds", bzip2.OTHER, "daskload")
        yield Target("One .bz2 file: times as fast as the other checkout", *speedup, 1.7, False)


def _of_loading(figures: dict[str, Any]) -> Iterator[Target]:
    for title, name, other, bound in _LOADING:
        if title in figures["loading"]:
            ratio = _ratio(figures["loading"][title], "rows_per_second", name, other)
            yield Target(f"Loading {title}: {name} over {other}", *ratio, bound, False)
    ratio = _ratio(figures["latency"], "rows_per_second", latency.REMOTE, "local")
    yield Target(f"Loading W1: {latency.REMOTE} over local", *ratio, 0.7, False)
    held = _figure(figures["cores"]["under the GIL"], "microseconds_a_batch")
    yield Target("Under the GIL, µs a batch", *held, 40, True)
    first = _figure(figures["cores"]["first batch"], "first_batch_seconds")
    yield Target("First batch, s", *first, 1, True)


def _of_training(figures: dict[str, Any]) -> Iterator[Target]:
    ratio = _ratio(figures["training"], "rows_per_second", training.STEP, training.PRODUCTS)
    yield Target(f"Training: {training.STEP} over {training.PRODUCTS}", *ratio, 0.5, False)
    wait = _figure(figures["training"][training.STEP], "wait_share")
    yield Target("Training: share of the time spent waiting for data", *wait, 0.02, True)
