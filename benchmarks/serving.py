"""TF-IDF in a loader and on one row, and writing 74 million results, which needs 12 GB of disk."""

import shutil
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import daskload
from benchmarks import harness, memory
from benchmarks.contestant import enter
from benchmarks.workloads import WORKLOADS, Files
from daskload import steps

_MANY_ROWS, _EPOCHS, _SINGLE_ROWS, _TOP = 74_000_000, 4, 2000, np.arange(5)


def load(url: str, name: str) -> dict[str, Any]:
    from daskload.torch import Loader

    fitted = steps.fit(url, [steps.Tfidf()]) if name == "TF-IDF" else None
    loader = Loader(url, 1024, steps=fitted)
    squares = sum(float(batch.feature_values.square().sum()) for batch in loader)  # it warms up
    started, n_rows = time.perf_counter(), 0
    for _ in range(_EPOCHS):
        for batch in loader:
            n_rows += len(batch)
            _ = batch.features, batch.labels
    return {"rows_per_second": n_rows / (time.perf_counter() - started), "squares": squares}


def one_row(url: str, name: str) -> dict[str, Any]:
    from sklearn.feature_extraction.text import TfidfTransformer

    dataset = daskload.open_dataset(url)
    X = dataset.to_scipy()[0]
    if name == "steps.apply":
        work = partial(steps.apply, steps.fit(dataset, [steps.Tfidf()]))
    else:
        work = TfidfTransformer().fit(X).transform
    seconds, total = [], 0.0
    for row in (X[[number]] for number in range(min(_SINGLE_ROWS, len(dataset)))):
        started, result = time.perf_counter(), work(row)
        seconds.append(time.perf_counter() - started)
        total += float(result.sum())
    return {"microseconds": 1e6 * statistics.median(seconds), "total": total}


def write(url: str, dest: str) -> None:
    """As a model's loop would: with torch, and a loader beside the writer."""
    import torch

    from daskload.torch import Loader

    with daskload.ResultWriter(dest, url, scratch=Path(dest).parent) as out:
        for batch in Loader(url, 4096):
            ids = (batch.row_ids[:, None] * 7919 + torch.from_numpy(_TOP)) % 3200
            out.add(batch, ids=ids, scores=torch.rand(len(batch), 5))


def _loading(files: Files, name: str, _: bool) -> harness.Run:
    run = harness.run("serving", "load", files.dataset(), name)
    is_normalised = abs(run["squares"] / files.workload.n_rows - 1) < 1e-4
    harness.require_equal(name, is_normalised, name == "TF-IDF")
    return run


def _results(folder: Path, n_rows: int) -> None:
    url, dest, n_read = folder / f"one-label-{n_rows}", folder / "results", 0
    if not url.exists():
        memory.write(url, n_rows)
    run = harness.run("serving", "write", url, dest)
    for file in sorted(dest.glob("*.parquet")):
        table = pq.read_table(file)
        rows, n_read = np.arange(n_read, n_read + len(table)), n_read + len(table)
        ids = table["ids"].combine_chunks().flatten().to_numpy().reshape(-1, 5)
        is_right = np.array_equal(ids, (rows[:, None] * 7919 + _TOP) % 3200)
        harness.require_equal(file.name, is_right and np.array_equal(table["row_id"], rows), True)
    harness.require_equal("ResultWriter", n_read, n_rows)
    shutil.rmtree(dest)
    peak = run["peak_bytes"] / 1e6
    print(f"\n{n_rows:,} results: {run['seconds']:.0f} s, and a peak of {peak:,.0f} MB")


def main() -> None:
    with harness.arguments(__doc__) as args:
        files, parts = Files(WORKLOADS["W1"].scaled(args.scale), args.folder), args.only
        if not parts or "loading" in parts:
            loads = {name: partial(_loading, files, name) for name in ("TF-IDF", "plain")}
            results = harness.in_turn(loads, args.rounds)
            harness.print_table("Loading W1", results, "rows_per_second", ",.0f")
        if not parts or "row" in parts:

            def applied(name: str, _: bool) -> harness.Run:
                return harness.run("serving", "one_row", files.dataset(), name)

            names = ("steps.apply", "scikit-learn")
            results = harness.in_turn({n: partial(applied, n) for n in names}, args.rounds)
            ours, theirs = ([run["total"] for run in runs] for runs in results.values())
            harness.require_equal("steps.apply", np.allclose(ours, theirs, 1e-5), True)
            harness.print_table("TF-IDF of one row", results, "microseconds", ".0f")
        if not parts or "results" in parts:
            _results(args.folder, round(_MANY_ROWS * args.scale))


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] in (["load"], ["one_row"], ["write"]) else main()
