"""The ratios that daskload is held to, from one run's figures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import bzip2, latency, training
from benchmarks.conversion import SCRIPTS
from benchmarks.harness import Results, Run, median

# On each workload, against each contestant, the least multiple of its rows a second.
_LOADING = [
    ("W1", "Loader", "annbatch", 2.2),
    ("cells", "Loader", "annbatch", 2.8),
    ("short", "Loader", "annbatch", 1),
    ("W1", "2 workers", "annbatch", 1.2),
    ("cells", "2 workers", "annbatch", 1.2),
    ("W1", "Loader, batch 256", "Loader", 0.7),
    ("W1", "Loader, three fields", "Loader", 0.85),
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
    for targets_of in _of_loading, _of_random_rows, _of_conversion, _of_the_rest:
        for target in targets_of(figures):
            print(target)


def _ratio(results: Results, field: str, name: str, other: str) -> tuple[float, list[float]]:
    """Of the medians, and within each round."""
    rounds = [a[field] / b[field] for a, b in zip(results[name], results[other], strict=True)]
    return median(results[name], field) / median(results[other], field), rounds


def _figure(runs: list[Run], field: str) -> tuple[float, list[float]]:
    return median(runs, field), [run[field] for run in runs]


def _of_loading(figures: dict[str, Any]) -> Iterator[Target]:
    for title, name, other, bound in _LOADING:
        results = figures.get("loading", {}).get(title, {})
        if name in results and other in results:
            ratio = _ratio(results, "rows_per_second", name, other)
            yield Target(f"Loading {title}: {name} over {other}", *ratio, bound, False)


def _of_random_rows(figures: dict[str, Any]) -> Iterator[Target]:
    if "random_rows" in figures:
        ratio = _ratio(figures["random_rows"]["W1"], "milliseconds", "Lance", "take")
        yield Target("256 random rows of W1: times as fast as Lance", *ratio, 10, False)
        ratio = _ratio(figures["random_rows"]["W1"], "later_milliseconds", "Lance", "take")
        yield Target("The same after 270 calls", *ratio, 10, False)


def _of_conversion(figures: dict[str, Any]) -> Iterator[Target]:
    for title, results in figures.get("conversion", {}).items():
        scripts = (name for name in SCRIPTS if name in results)
        fastest = min(scripts, key=lambda name: median(results[name], "seconds"))
        bounds = {fastest: 0.55, "mmread + tocsr alone": 1} if "W1" in title else {fastest: 1}
        for other in (name for name in bounds if name in results):
            ratio = _ratio(results, "seconds", "daskload", other)
            yield Target(f"Converting {title}: time over {other}", *ratio, bounds[other], True)
        if "daskload on one core" in results:
            speedup = _ratio(results, "seconds", "daskload on one core", "daskload")
            yield Target(
                f"Converting {title}: one core's time over all cores'", *speedup, 1.7, False
            )
        if title == "W1":
            peak = max(run["peak_bytes"] for run in results["daskload"])
            yield Target("Converting W1: peak, MB", peak / 1e6, [], 500, True)


def _of_the_rest(figures: dict[str, Any]) -> Iterator[Target]:
    if "latency" in figures:
        ratio = _ratio(figures["latency"], "rows_per_second", latency.REMOTE, "local")
        yield Target(f"Loading W1: {latency.REMOTE} over local", *ratio, 0.7, False)
    if "cores" in figures:
        held = _figure(figures["cores"]["under the GIL"], "microseconds_a_batch")
        yield Target("Under the GIL, µs a batch", *held, 40, True)
        first = _figure(figures["cores"]["first batch"], "first_batch_seconds")
        yield Target("First batch, s", *first, 1, True)
    if "training" in figures:
        ratio = _ratio(figures["training"], "rows_per_second", training.STEP, training.PRODUCTS)
        yield Target(f"Training: {training.STEP} over {training.PRODUCTS}", *ratio, 0.5, False)
        wait = _figure(figures["training"][training.STEP], "wait_share")
        yield Target("Training: share of the time spent waiting for data", *wait, 0.02, True)
    if "stacked" in figures:
        peak = figures["stacked"]["peak_bytes"]
        yield Target("Ten times the rows: peak, MB", peak / 1e6, [], 625, True)
    if "scale" in figures:
        growth = _ratio(figures["scale"], "seconds_a_row", "all", "a tenth")
        yield Target("Time an entry at 74 million rows, over that at a tenth", *growth, 1.2, True)
    if bzip2.OTHER in figures.get("bzip2", {}):
        speedup = _ratio(figures["bzip2"], "seconds", bzip2.OTHER, "daskload")
        yield Target("One .bz2 file: times as fast as the other checkout", *speedup, 1.7, False)
