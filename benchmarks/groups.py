"""Loading by groups of skewed sizes, beside loading the same rows one by one."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import daskload
from benchmarks import harness
from benchmarks.contestant import enter
from benchmarks.epochs import BATCH_ROWS, time_epochs
from benchmarks.workloads import WORKLOADS, Files

_CPU_EPOCHS = 4
_WAYS: dict[str, dict[str, Any]] = {
    "groups": {"groups": "query"},
    "groups, cut to 32 rows": {"groups": "query", "group_rows": 32},
    "plain": {},
}


def _queries(n_rows: int) -> Any:
    """Each row's query. Half have 10 rows or fewer, and one has a hundredth of all rows."""
    sizes = np.ceil(np.random.default_rng(0).lognormal(np.log(10), 1.2, n_rows)).astype(np.int64)
    sizes[0] = n_rows // 100
    return np.searchsorted(np.cumsum(sizes), np.arange(n_rows), "right")


def _dataset(files: Files, groups: str | None) -> Path:
    """The plain loader gets a dataset that is shuffled by rows, as its user would have."""
    path = files.folder / f"queries-{'grouped' if groups else 'plain'}"
    if not path.exists():
        columns = {"indices": "indices", "values": "values"}
        table = files.table().append_column("query", [_queries(files.workload.n_rows)])
        daskload.convert(
            table,
            path,
            columns=columns,
            label_columns={"indices": "labels"},
            fields=["query"],
            groups=groups,
        )
    return path


def _whole_groups(loader: Any) -> int:
    """Counts an epoch's groups whose rows are all of one query."""
    padded = (batch.by_group(batch.fields["query"]) for batch in loader)
    return sum(int(((keys == keys[:, :1]) | ~mask).all(1).sum()) for keys, mask in padded)


def load(url: str, way: str, check: str) -> dict[str, Any]:
    from daskload.torch import Loader

    dataset = daskload.open_dataset(url)
    n_items = len(Loader(dataset, 1, **_WAYS[way]))
    # So that every way's batches have equally many rows on average.
    loader = Loader(dataset, round(BATCH_ROWS * n_items / len(dataset)), **_WAYS[way])
    report = time_epochs(
        lambda: ((batch.row_ids, batch.features, batch.labels) for batch in loader),
        check=check == "True",
    )
    if check == "True":
        return report | {"n_groups": _whole_groups(loader) if _WAYS[way] else None}
    started = time.process_time()
    n_rows = sum(len(batch) for _ in range(_CPU_EPOCHS) for batch in loader)
    return report | {"rows_per_cpu_second": n_rows / (time.process_time() - started)}


def _timed(files: Files, way: str, check: bool) -> harness.Run:
    keywords, n_rows = _WAYS[way], files.workload.n_rows
    run = harness.run("groups", "load", _dataset(files, keywords.get("groups")), way, check)
    harness.require_epochs(way, run, n_rows, files.answer["checksums"])
    if check and keywords:
        n_sets = -(-np.bincount(_queries(n_rows)) // keywords.get("group_rows", n_rows))
        harness.require_equal(f"{way}, counting groups,", run["n_groups"], n_sets.sum())
    return run


def main() -> None:
    with harness.arguments(__doc__) as args:
        for name in args.workloads:
            files = Files(WORKLOADS[name].scaled(args.scale), args.folder)
            runs = {way: partial(_timed, files, way) for way in harness.chosen(list(_WAYS), args)}
            results = harness.in_turn(runs, args.rounds)
            for field in "rows_per_second", "rows_per_cpu_second":
                harness.print_table(f"Loading {name}", results, field, ",.0f")


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] == ["load"] else main()
