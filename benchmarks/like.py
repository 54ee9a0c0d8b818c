"""Reading data like other data: an encoder beside FeatureHasher, a recoded view, and like=."""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from benchmarks import harness
from benchmarks.contestant import enter
from benchmarks.workloads import WORKLOADS, Files

_COLUMNS, _HASH_WIDTH, _EPOCHS = [f"C{number}" for number in range(39)], 2**20, 4


def _records(n_records: int) -> list[dict[str, str]]:
    ids = np.random.default_rng(0).zipf(1.2, (n_records, len(_COLUMNS))) % 2**32
    return [{c: f"{id:08x}" for c, id in zip(_COLUMNS, row, strict=True)} for row in ids.tolist()]


def encode(file: str, name: str, n_records: str) -> dict[str, Any]:
    from sklearn.feature_extraction import FeatureHasher

    records = _records(2000)
    requests = [records[n : n + int(n_records)] for n in range(0, 2000, int(n_records))]
    work: Callable[[Any], Any] = FeatureHasher(_HASH_WIDTH, alternate_sign=False).transform
    if name == "Encoder":
        encoder = daskload.Encoder.load(file)
        work = lambda request: encoder(request).features  # noqa: E731
    total = sum(float(matrix.indices @ matrix.data.astype(float)) for matrix in map(work, requests))
    seconds = []
    for request in requests * max(40 // len(requests), 1):
        started = time.perf_counter()
        work(request)
        seconds.append(time.perf_counter() - started)
    return {"microseconds": 1e6 * statistics.median(seconds), "total": total}


def load(url: str, other: str) -> dict[str, Any]:
    from daskload.torch import Loader

    dataset = daskload.open_dataset(url)
    loader = Loader(dataset.like(other) if other else dataset, 1024)
    numbers = np.array([int(name) for name in loader.feature_names or ()])
    total = sum(
        float(numbers[b.feature_indices] @ b.feature_values.double().numpy()) for b in loader
    )
    started, n_rows = time.perf_counter(), 0
    for _ in range(_EPOCHS):
        for batch in loader:
            n_rows += len(batch)
            _ = batch.features, batch.labels
    return {"rows_per_second": n_rows / (time.perf_counter() - started), "total": total}


def convert(source: str, labels: str, dest: str, names: str, other: str) -> dict[str, Any]:
    dataset = daskload.convert(source, dest, labels=labels, feature_names=names, like=other or None)
    return {"total": len(dataset)}


def _compare(title: str, contestants: dict[str, Any], rounds: int, field: str, style: str) -> None:
    results = harness.in_turn(contestants, rounds)
    totals = [run["total"] for runs in results.values() for run in runs]
    harness.require_equal(title, np.allclose(totals, totals[:1], 1e-9), True)
    harness.print_table(title, results, field, style)


def _encoding(folder: Path, rounds: int) -> None:
    pq.write_table(pa.Table.from_pylist(_records(10)), folder / "clicks.parquet")
    columns = {"hash": _COLUMNS, "n_columns": _HASH_WIDTH}
    dataset = daskload.convert(
        folder / "clicks.parquet", folder / "clicks", columns=columns, overwrite=True
    )
    daskload.Encoder(dataset).save(folder / "encoder.bin")

    def timed(name: str, n_records: int, _: bool) -> harness.Run:
        return harness.run("like", "encode", folder / "encoder.bin", name, n_records)

    for n_records in 1, 1000:
        runs = {name: partial(timed, name, n_records) for name in ("Encoder", "FeatureHasher")}
        _compare(f"{n_records:,} record(s) of 39 columns", runs, rounds, "microseconds", ",.0f")


def _other_order(files: Files) -> tuple[Path, Path]:
    """A file of the features' names, and a dataset that has them in another order."""
    width, names = files.workload.n_features, files.folder / "names.txt"
    names.write_text("".join(f"{number}\n" for number in range(width)))
    other = daskload.convert(
        np.ones((1, width)),
        files.folder / "other-order",
        labels=np.ones((1, files.workload.n_labels)),
        feature_names=np.random.default_rng(0).permutation(width).tolist(),
    )
    return names, Path(other.url)


def _loading(files: Files, rounds: int) -> None:
    (names, other), (X, Y) = _other_order(files), files.mtx()
    if not (named := files.folder / "named").exists():
        daskload.convert(X, named, labels=Y, feature_names=names)
    runs = {
        name: lambda _, like=like: harness.run("like", "load", named, like)
        for name, like in (("like", other), ("plain", ""))
    }
    _compare(f"Loading {files.workload.name}", runs, rounds, "rows_per_second", ",.0f")


def _converting(files: Files, rounds: int) -> None:
    (names, other), sources, dest = _other_order(files), files.mtx(), files.folder / "converted"

    def timed(like: Any, _: bool) -> harness.Run:
        harness.warm(sources)
        run = harness.run("like", "convert", *sources, dest, names, like)
        shutil.rmtree(dest)
        return run

    if not (named := files.folder / "named").exists():
        daskload.convert(sources[0], named, labels=sources[1], feature_names=names)
    ways = {"plain": "", "like, in the same order": named, "like, in another order": other}
    runs = {name: partial(timed, like) for name, like in ways.items()}
    _compare(f"Converting {files.workload.name}", runs, rounds, "seconds", ".2f")


def main() -> None:
    with harness.arguments(__doc__) as args:
        parts = args.only or ["encoding", "loading", "converting"]
        if "encoding" in parts:
            _encoding(args.folder, args.rounds)
        for name in (name for name in ("W1", "cells") if name in args.workloads):
            files = Files(WORKLOADS[name].scaled(args.scale), args.folder)
            if "loading" in parts:
                _loading(files, args.rounds)
            if "converting" in parts:
                _converting(files, args.rounds)


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] in (["encode"], ["load"], ["convert"]) else main()
