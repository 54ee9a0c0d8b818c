"""CPU time to convert and to load, beside that of another checkout of daskload.

    python -m benchmarks.regression --against FOLDER --workloads W1 cells

Each side reads the dataset that it wrote. The two loaders stay open and take turns, an epoch each,
so that the machine's changing speed touches both alike.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.workloads import WORKLOADS, Files, parquet_checksums

# These run in either checkout, so they use only what every release has.
_CONVERT = """
import sys, daskload
daskload.convert(sys.argv[1], sys.argv[3], labels=sys.argv[2])
print(daskload.__file__)
"""
_LOAD = """
import json, sys, time
from daskload.torch import Loader
loader = Loader(sys.argv[1], 1024)
for _ in sys.stdin:
    started, n_rows = time.process_time(), 0
    for batch in loader:
        n_rows += min(batch.features.shape[0], batch.labels.shape[0])
    print(json.dumps({"cpu_seconds": time.process_time() - started, "n_rows": n_rows}), flush=True)
"""


def _python(checkout: Path, code: str, *arguments: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment, pipe = os.environ | {"PYTHONPATH": str(checkout)}, subprocess.PIPE
    return subprocess.Popen(
        command, cwd=checkout, env=environment, stdin=pipe, stdout=pipe, text=True
    )


def _convert(checkout: Path, files: Files, dest: Path, checks: bool) -> harness.Run:
    shutil.rmtree(dest, ignore_errors=True)
    harness.warm(sources := files.mtx())
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = Path(_python(checkout, _CONVERT, *sources, dest).communicate()[0].strip())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if checks:
        harness.require_equal("the checkout", used.parents[1], checkout)
        harness.require_equal(str(checkout), parquet_checksums(dest), files.answer["checksums"])
    return {"cpu_seconds": sum(after[:2]) - sum(before[:2])}


def _epoch(process: subprocess.Popen[str], files: Files, _: bool) -> harness.Run:
    assert process.stdout is not None
    print(file=process.stdin, flush=True)
    run: harness.Run = json.loads(process.stdout.readline())
    harness.require_equal("the loader", run["n_rows"], files.workload.n_rows)
    return run


def _print_row(title: str, results: harness.Results) -> None:
    this, other = (harness.median(runs, "cpu_seconds") for runs in results.values())
    print(f"| {title} | {this:.3f} | {other:.3f} | {this / other:.3f} |", flush=True)


def main() -> None:
    with harness.arguments(__doc__, rounds=15) as args:
        if args.against is None:
            raise SystemExit("Name the other checkout with --against.")
        checkouts = {"this": harness.ROOT, "other": args.against.resolve()}
        print("\n| CPU seconds | this | other | this / other |\n|---|---|---|---|")
        for workload in args.workloads:
            files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
            if args.only != ["loading"]:  # which takes the datasets of an earlier run
                sides = {
                    n: partial(_convert, c, files, files.folder / n) for n, c in checkouts.items()
                }
                _print_row(f"Converting {workload}", harness.in_turn(sides, args.rounds))
            with ExitStack() as stack:
                started = (_python(c, _LOAD, files.folder / n) for n, c in checkouts.items())
                epochs = [partial(_epoch, stack.enter_context(p), files) for p in started]
                results = harness.in_turn(dict(zip(checkouts, epochs, strict=True)), args.rounds)
            _print_row(f"An epoch of {workload}", results)


if __name__ == "__main__":
    main()
