"""Loaders side by side: rows a second, shuffled, with CSR features and labels built."""

import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import daskload
from benchmarks import harness
from benchmarks.harness import Results, Run
from benchmarks.tuning import PEERS, tuned
from benchmarks.workloads import WORKLOADS, Files
from daskload.loading.options import BUFFER_BYTES
from daskload.storage.location import Location
from daskload.storage.stored_segment import StoredSegment

OURS = {
    "Loader": ("loader", "1024"),
    "Loader, mapping anew": ("loader_mapping_anew", "1024"),
    "Loader, three fields": ("loader_of_fields", "1024"),
    "Loader, batch 256": ("loader", "256"),
    "Loader, warm cache": ("loader", "1024", "memory"),
    "2 workers": ("workers", "1024", "packed"),
    "2 workers, a tensor an array": ("workers", "1024", "apart"),
    "SciPy indexing in RAM": ("scipy_in_memory", "1024"),
    "copying the arrays": ("scipy_in_memory", "1024", "in order"),
}
_ON_EVERY_WORKLOAD = [
    "Loader",
    "Loader, mapping anew",
    "2 workers",
    "SciPy indexing in RAM",
    "copying the arrays",
    "annbatch",
    "datasets",
    "litdata",
    "WebDataset",
]


def contest(name: str, files: Files, check: bool) -> Run:
    function, *arguments = OURS[name]
    dataset = with_fields(files) if function == "loader_of_fields" else files.dataset()
    harness.warm(list(dataset.iterdir()))
    result = harness.run("loaders", "epochs", check, function, dataset, *arguments)
    expected = files.workload.n_rows, files.answer["checksums"]
    harness.require_epochs(name, result, *expected, shuffles="in order" not in arguments)
    return result


def _contestant(name: str, files: Files, args: Namespace) -> Callable[[bool], Run]:
    if name in OURS:
        return partial(contest, name, files)
    decoded_bytes = int(StoredSegment.open(Location.parse(files.dataset())).group_bytes.sum())
    return tuned(name, files, BUFFER_BYTES * files.workload.n_rows // decoded_bytes, args)


def measure(args: Namespace) -> dict[str, Results]:
    tables = {}
    for workload in args.workloads:
        files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
        names = harness.chosen([*OURS, *PEERS] if workload == "W1" else _ON_EVERY_WORKLOAD, args)
        try:
            contestants = {name: _contestant(name, files, args) for name in names}
            tables[workload] = harness.in_turn(contestants, harness.rounds_on(workload, args))
        finally:
            shutil.rmtree(files.folder / "peers", ignore_errors=True)
        harness.print_table(f"Loading {workload}", tables[workload], "rows_per_second", ",.0f")
    return tables


def with_fields(files: Files) -> Path:
    """Writes the dataset with two numbers and a category, each a function of the row."""
    if not (dest := files.folder / "with-fields").exists():
        rows, scratch = np.arange(files.workload.n_rows), files.folder / "added"
        sites = pa.array(rows % 1000).cast(pa.string())
        table = {"weight": np.sqrt(rows, dtype=np.float32), "time": rows * 7919, "site": sites}
        copy = daskload.transform(files.dataset(), scratch, [], overwrite=True)
        daskload.transform(daskload.add_fields(copy, table), dest, [])
    return dest


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
