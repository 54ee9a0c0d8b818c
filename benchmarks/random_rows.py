"""256 random rows at a time, against Lance's `take`."""

import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import harness
from benchmarks.contestant import enter
from benchmarks.workloads import WORKLOADS, Files

_N_ROWS, _N_TAKES = 256, 30

Take = Callable[[list[int]], Any]  # gives the rows' feature indices, end to end


def _map_style(path: str) -> Take:
    from daskload.torch import SparseDataset

    rows = SparseDataset(path)
    rows[::100]  # meets every row group
    return lambda places: rows.collate(rows.__getitems__(places)).features.col_indices()


def _uncached(path: str) -> Take:
    import daskload

    dataset = daskload.open_dataset(path)
    return lambda places: dataset.take(places)[0].indices


def _lance(path: str) -> Take:
    import lance

    dataset = lance.dataset(path)
    return lambda places: dataset.take(places)["indices"].combine_chunks().flatten()


def write_lance(table: str, dest: str) -> None:
    import lance

    lance.write_dataset(pa.ipc.open_file(table).read_all(), dest)


def takes(name: str, path: str, n_rows: str) -> dict[str, Any]:
    take, rng, seconds, answer = globals()[name](path), np.random.default_rng(0), [], 0
    for _ in range(10 * _N_TAKES):
        places = rng.choice(int(n_rows), _N_ROWS, replace=False).tolist()
        started = time.perf_counter()
        indices = take(places)
        seconds.append(time.perf_counter() - started)
        answer += int(np.asarray(indices) @ np.arange(len(indices)))
    # The first call loads code. Later ones find more and more of their bytes checked already.
    return {
        "milliseconds": 1000 * statistics.median(seconds[:_N_TAKES]),
        "second_call_milliseconds": 1000 * seconds[1],
        "later_milliseconds": 1000 * statistics.median(seconds[-_N_TAKES:]),
        "answer": answer,
    }


def _as_lance(files: Files, python: Path) -> Path:
    if not (path := files.folder / "table.lance").exists():
        table = files.table()
        with pa.ipc.new_file(str(arrow := path.with_suffix(".arrow")), table.schema) as writer:
            writer.write_table(table)
        harness.run("random_rows", "write_lance", arrow, path, python=python)
        arrow.unlink()
    return path


def _timed(name: str, path: Path, n_rows: int, python: Path | None, _: bool) -> harness.Run:
    harness.warm([file for file in path.rglob("*") if file.is_file()])
    return harness.run("random_rows", "takes", name, path, n_rows, python=python)


def measure(args: Namespace) -> dict[str, harness.Results]:
    python, tables = harness.python_of("peers", args), {}
    for workload in args.workloads:
        files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
        n_rows = files.workload.n_rows
        contestants = {
            "Lance": partial(_timed, "_lance", _as_lance(files, python), n_rows, python),
            "SparseDataset": partial(_timed, "_map_style", files.dataset(), n_rows, None),
            "take": partial(_timed, "_uncached", files.dataset(), n_rows, None),
        }
        tables[workload] = results = harness.in_turn(contestants, harness.rounds_on(workload, args))
        for name, runs in results.items():
            for run, peers in zip(runs, results["Lance"], strict=True):
                harness.require_equal(name, run["answer"], peers["answer"])
        harness.print_table(f"Random rows of {workload}", results, "milliseconds", ".2f")
        harness.print_table("The second call alone", results, "second_call_milliseconds", ".2f")
        harness.print_table("The last calls", results, "later_milliseconds", ".2f")
    return tables


if __name__ == "__main__":
    if sys.argv[1:2] in (["takes"], ["write_lance"]):
        enter(globals())
    else:
        with harness.arguments(__doc__) as arguments:
            measure(arguments)
