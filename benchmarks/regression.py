"""CPU time to convert and to load, beside that of another checkout of daskload.

    python -m benchmarks.regression --against FOLDER --workloads W1 cells

Each side reads the dataset that it wrote. Loading leaves out the import and the first epoch.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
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
n_rows = sum(map(len, loader))
started = time.process_time()
for _ in range(4):
    for batch in loader:
        batch.features, batch.labels
print(json.dumps({"cpu_seconds": (time.process_time() - started) / 4, "n_rows": n_rows}))
"""


def _python(checkout: Path, code: str, *arguments: Path) -> str:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.check_output(command, cwd=checkout, env=environment, text=True)


def _convert(checkout: Path, files: Files, dest: Path, checks: bool) -> harness.Run:
    shutil.rmtree(dest, ignore_errors=True)
    harness.warm(sources := files.mtx())
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = Path(_python(checkout, _CONVERT, *sources, dest).strip())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if checks:
        harness.require_equal("the checkout", used.parents[1], checkout)
        harness.require_equal(str(checkout), parquet_checksums(dest), files.answer["checksums"])
    return {"cpu_seconds": sum(after[:2]) - sum(before[:2])}


def _load(checkout: Path, files: Files, dest: Path, _: bool) -> harness.Run:
    run: harness.Run = json.loads(_python(checkout, _LOAD, dest))
    harness.require_equal(str(checkout), run["n_rows"], files.workload.n_rows)
    return run


def main() -> None:
    with harness.arguments(__doc__, rounds=15) as args:
        if args.against is None:
            raise SystemExit("Name the other checkout with --against.")
        checkouts = {"this": harness.ROOT, "other": args.against.resolve()}
        print("\n| CPU seconds | this | other | this / other |\n|---|---|---|---|")
        for workload in args.workloads:
            files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
            for title, work in {"Converting": _convert, "An epoch of": _load}.items():
                sides = {n: partial(work, c, files, files.folder / n) for n, c in checkouts.items()}
                results = harness.in_turn(sides, args.rounds)
                this, other = (harness.median(runs, "cpu_seconds") for runs in results.values())
                print(
                    f"| {title} {workload} | {this:.3f} | {other:.3f} | {this / other:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
