"""Loaders side by side: rows a second, shuffled, with CSR features and labels built."""

from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Run
from benchmarks.workloads import WORKLOADS, Files

OURS = {
    "Loader": ("loader", "1024"),
    "Loader, batch 256": ("loader", "256"),
    "Loader, warm cache": ("loader", "1024", "memory"),
    "SciPy indexing in RAM": ("scipy_in_memory", "1024"),
    "copying the arrays": ("scipy_in_memory", "1024", "in order"),
    "2 workers": ("workers", "1024", "packed"),
    "2 workers, a tensor an array": ("workers", "1024", "apart"),
}


def ours(name: str, files: Files, dataset: Path, check: bool) -> Run:
    function, *arguments = OURS[name]
    harness.warm(list(dataset.iterdir()))
    result = harness.run("loaders", "epochs", check, function, dataset, *arguments)
    if check:
        harness.require_equal(name, result["checksums"], files.answer["checksums"])
    return result


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        for workload in args.workloads:
            files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
            dataset = files.dataset()
            contestants = {name: partial(ours, name, files, dataset) for name in OURS}
            chosen = {name: contestants[name] for name in args.only or contestants}
            harness.print_table(
                workload, harness.in_turn(chosen, args.rounds), "rows_per_second", ",.0f"
            )
            seconds = harness.run("loaders", "first_batch", dataset)["first_batch_seconds"]
            print(f"\nFirst batch after {seconds:.2f} s")


if __name__ == "__main__":
    main()
