"""A training step on W1 against its arithmetic, and with `--device cuda` the cost of the copy."""

from argparse import Namespace
from functools import partial

from benchmarks import harness
from benchmarks.harness import Results, Run
from benchmarks.workloads import WORKLOADS, Files

STEP, PRODUCTS = "a step with LazyAdam", "the output layer's three products"
_TRAINING = {
    STEP: ("train", "LazyAdam"),
    "a step with SparseAdam and Adam": ("train", "SparseAdam"),
    PRODUCTS: ("products",),
}


def _contest(files: Files, way: tuple[str, ...], check: bool) -> Run:
    function, *arguments = way
    harness.warm(list(files.dataset().iterdir()))
    return harness.run("trainers", function, files.dataset(), *arguments)


def measure(args: Namespace) -> Results:
    files, device = Files(WORKLOADS["W1"].scaled(args.scale), args.folder), args.device
    ways = {name: (function, device, *rest) for name, (function, *rest) in _TRAINING.items()}
    if device != "cpu":
        ways |= {
            "loading on the CPU": ("deliver", "cpu", "cpu"),
            "loading with Loader(device=)": ("deliver", device, device),
            "loading with batch.to()": ("deliver", device, "cpu"),
        }
    contestants = {name: partial(_contest, files, way) for name, way in ways.items()}
    results = harness.in_turn(contestants, args.rounds)
    harness.print_table(f"Training on {device}", results, "rows_per_second", ",.0f")
    if args.rounds:
        print(f"\nThe step waits {harness.median(results[STEP], 'wait_share'):.2%} of the time.")
    return results


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
