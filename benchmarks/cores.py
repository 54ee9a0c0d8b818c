"""The loader on W1: its rate by the number of threads, and the time to its first batch."""

from argparse import Namespace
from functools import partial

from benchmarks import harness
from benchmarks.harness import Results, Run
from benchmarks.workloads import WORKLOADS, Files
from daskload.core.system import available_cores


def _load(files: Files, threads: int, check: bool) -> Run:
    harness.warm(list(files.dataset().iterdir()))
    result = harness.run("loaders", "epochs", check, "loader", files.dataset(), 1024, "", threads)
    harness.require_epochs("Loader", result, files.workload.n_rows, files.answer["checksums"])
    return result


def measure(args: Namespace) -> Results:
    files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
    counts = [n for n in (1, 2, 4, 8, 16) if n <= available_cores()]
    contestants = {f"threads={n}": partial(_load, files, n) for n in counts}
    rates = harness.in_turn(contestants, min(args.rounds, 3))
    harness.print_table("Loading W1", rates, "rows_per_second", ",.0f")

    firsts = [harness.run("loaders", "first_batch", files.dataset()) for _ in range(args.rounds)]
    harness.print_table("The first batch", {"Loader": firsts}, "first_batch_seconds", ".2f")
    return {**rates, "first batch": firsts}


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
