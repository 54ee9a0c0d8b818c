"""The ratios that daskload is held to, from one run's figures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.conversion import SCRIPTS
from benchmarks.harness import Results, median
from benchmarks.tuning import PEERS

# Against each contestant, the least multiple of its rows a second.
_LOADING = [
    ("Loader", "annbatch", 1.5),
    ("Loader", "datasets", 15),
    ("Loader", "litdata", 30),
    ("Loader", "WebDataset", 400),
    ("Loader, batch 256", "Loader", 0.8),
    ("Loader, warm cache", "SciPy indexing in RAM", 2),
    ("2 workers", "2 workers, a tensor an array", 2),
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
    print(*_of_conversion(figures), *_of_loading(figures), sep="\n")


def _ratio(results: Results, field: str, name: str, other: str) -> tuple[float, list[float]]:
    """Of the medians, and within each round."""
    rounds = [a[field] / b[field] for a, b in zip(results[name], results[other], strict=True)]
    return median(results[name], field) / median(results[other], field), rounds


def _of_conversion(figures: dict[str, Any]) -> Iterator[Target]:
    for title, results in figures["conversion"].items():
        fastest = min(SCRIPTS, key=lambda name: median(results[name], "seconds"))
        bounds = {fastest: 0.6, "mmread + tocsr alone": 1} if "W1" in title else {fastest: 1}
        for other, bound in bounds.items():
            ratio = _ratio(results, "seconds", "daskload", other)
            yield Target(f"Converting {title}: time over {other}", *ratio, bound, True)
    own = figures["conversion"]["W1"]
    speedup = _ratio(own, "seconds", "daskload on one core", "daskload")
    yield Target("Converting W1: one core's time over all cores'", *speedup, 1.7, False)
    peak = max(run["peak_bytes"] for run in own["daskload"])
    yield Target("Converting W1: peak, MB", peak / 1e6, [], 500, True)
    yield Target(
        "Ten times the rows: peak, MB", figures["growth"]["peak_bytes"] / 1e6, [], 625, True
    )


def _of_loading(figures: dict[str, Any]) -> Iterator[Target]:
    for title, results in figures["loading"].items():
        fastest = max(
            PEERS.keys() & results, key=lambda name: median(results[name], "rows_per_second")
        )
        for name, other, bound in _LOADING if title == "W1" else [("Loader", fastest, 1)]:
            ratio = _ratio(results, "rows_per_second", name, other)
            yield Target(f"Loading {title}: {name} over {other}", *ratio, bound, False)
    first = figures["first_batch"]
    seconds = [run["first_batch_seconds"] for run in first]
    yield Target("First batch, s", median(first, "first_batch_seconds"), seconds, 1, True)
    yield Target("Training's wait for data, %", 100 * figures["wait_share"], [], 2, True)
