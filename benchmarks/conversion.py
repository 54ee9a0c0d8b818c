"""Whole conversions against in-memory scripts, on each workload in both entry orders."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Run
from benchmarks.workloads import WORKLOADS, Files, parquet_checksums

# Each contestant's function, and how it is run.
CONTESTANTS = {
    "daskload": ("daskload_convert", {}),
    "daskload on one core": ("daskload_convert", {"one_core": True}),
    "SciPy script": ("scipy_script", {}),
    "Polars script": ("polars_script", {}),
    "DuckDB script": ("duckdb_script", {}),
    "mmread + tocsr alone": ("mmread_alone", {}),
    "reading the bytes": ("read_bytes", {}),
}


def contest(name: str, files: Files, paths: list[Path], check: bool) -> Run:
    function, keywords = CONTESTANTS[name]
    dest = files.folder / "converted"
    dest.mkdir()
    try:
        harness.warm(paths)
        result = harness.run("converters", function, *paths, dest, **keywords)
        if "n_entries" in result:
            harness.require_equal(name, result["n_entries"], sum(files.answer["n_entries"]))
        elif check and function != "read_bytes":
            harness.require_equal(name, parquet_checksums(dest), files.answer["checksums"])
    finally:
        shutil.rmtree(dest)
    return result


def main() -> None:
    with harness.arguments(__doc__) as args:
        names = args.only or list(CONTESTANTS)
        for workload in args.workloads:
            files = Files(WORKLOADS[workload].scaled(args.scale), args.folder)
            for order in ("row", "column") if workload == "W1" else ("row",):
                paths = files.mtx(column_major=order == "column")
                contestants = {name: partial(contest, name, files, paths) for name in names}
                n_bytes = sum(path.stat().st_size for path in paths)
                title = f"{workload}, {order}-major, {n_bytes / 1e9:.2f} GB"
                harness.print_table(
                    title, harness.in_turn(contestants, args.rounds), "seconds", ".2f"
                )


if __name__ == "__main__":
    main()
