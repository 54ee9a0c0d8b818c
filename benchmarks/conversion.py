"""Whole conversions against in-memory scripts, on each workload, and W1 in both entry orders."""

import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Results, Run
from benchmarks.workloads import WORKLOADS, Files, parquet_checksums

OURS = {
    "daskload": "daskload_convert",
    "daskload, the command": "daskload_command",
    "daskload on one core": "daskload_convert",
}
SCRIPTS = {
    "SciPy script": "scipy_script",
    "Polars script": "polars_script",
    "DuckDB script": "duckdb_script",
}
CEILINGS = {
    "mmread + tocsr alone": "mmread_alone",
    "daskload on one entry": "daskload_start",
    "reading the bytes": "read_bytes",
}
_FUNCTIONS = OURS | SCRIPTS | CEILINGS
_ONLY_ON_W1 = "daskload on one core", "daskload on one entry"


def contest(name: str, files: Files, paths: list[Path], args: Namespace, check: bool) -> Run:
    python = None if "daskload" in name else harness.python_of("peers", args)
    (dest := files.folder / "converted").mkdir()
    try:
        harness.warm(paths)
        result = harness.run(
            "converters", _FUNCTIONS[name], *paths, dest, one_core="one core" in name, python=python
        )
        if "n_entries" in result:
            harness.require_equal(name, result["n_entries"], sum(files.answer["n_entries"]))
        elif check and name not in CEILINGS:
            harness.require_equal(name, parquet_checksums(dest), files.answer["checksums"])
    finally:
        shutil.rmtree(dest)
    return result


def measure(args: Namespace) -> dict[str, Results]:
    tables = {}
    for workload in args.workloads:
        files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
        for by_column in (False, True) if workload == "W1" else (False,):
            title, paths = workload + " by column" * by_column, files.mtx(column_major=by_column)
            names = [n for n in _FUNCTIONS if title == "W1" or n not in _ONLY_ON_W1]
            contestants = {
                n: partial(contest, n, files, paths, args) for n in harness.chosen(names, args)
            }
            tables[title] = harness.in_turn(contestants, harness.rounds_on(workload, args))
            size = f"{sum(path.stat().st_size for path in paths) / 1e9:.2f} GB"
            harness.print_table(f"Converting {title}, {size}", tables[title], "seconds", ".2f")
    return tables


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
