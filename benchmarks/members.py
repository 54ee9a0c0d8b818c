"""W1 in 100 members against W1 as one: loading, opening and mixing; and a contiguous piece."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

import daskload
from benchmarks import harness, latency
from benchmarks.contestant import enter
from benchmarks.workloads import WORKLOADS, Files
from daskload.loading.options import BUFFER_BYTES

_MEMBERS, _BATCH_ROWS = 100, 1024


def write_members(files: Files) -> list[Path]:
    paths = [files.folder / f"day-{number}" for number in range(_MEMBERS)]
    if not paths[-1].exists():
        features, labels = files.workload.generate()
        cuts = np.linspace(0, files.workload.n_rows, _MEMBERS + 1).astype(int)
        for path, start, stop in zip(paths, cuts, cuts[1:], strict=False):
            daskload.convert(csr_array(features[start:stop]), path, labels=labels[start:stop])
    return paths


def open_all(*urls: str) -> dict[str, Any]:
    """The time includes importing the HTTP client."""
    started = time.perf_counter()
    n_rows = len(daskload.open_dataset(urls))
    return {"seconds_to_open": time.perf_counter() - started, "n_rows": n_rows}


def _opening(urls: list[str], n_rows: int, _: bool) -> harness.Run:
    run = harness.run("members", "open_all", *urls)
    harness.require_equal("open_dataset", run["n_rows"], n_rows)
    return run


def unmixed_share(dataset: daskload.Dataset, n_kinds: int, buffer_bytes: int | None) -> float:
    """How far a batch's rows are from an even mix, were each run of members to have one label.

    It is the mean share of a batch that would have to be exchanged to make it even.
    """
    shares = []
    for batch in daskload.batches(dataset, _BATCH_ROWS, buffer_bytes=buffer_bytes, drop_last=True):
        counts = np.bincount(batch.row_ids * n_kinds // len(dataset), minlength=n_kinds)
        shares.append(np.abs(counts / _BATCH_ROWS - 1 / n_kinds).sum() / 2)
    return float(np.mean(shares))


def _bytes_read(dataset: daskload.Dataset) -> int:
    loader = daskload.batches(dataset, _BATCH_ROWS)
    harness.require_equal("the loader", sum(len(batch.row_ids) for batch in loader), len(dataset))
    return loader.stats.bytes_read


def main() -> None:
    with harness.arguments(__doc__) as args:
        files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
        paths, glob, n_rows = write_members(files), files.folder / "day-*", files.workload.n_rows
        urls = {"100 members": glob, "one dataset": files.dataset()}
        loads = {name: partial(latency.load, files, str(url)) for name, url in urls.items()}
        harness.print_table(
            "Loading", harness.in_turn(loads, args.rounds), "rows_per_second", ",.0f"
        )

        server = latency.serve(files.folder)
        lists = {"100 members": paths, "one dataset": [files.dataset()]}
        opens = {
            name: partial(_opening, [server + path.name for path in some], n_rows)
            for name, some in lists.items()
        }
        results = harness.in_turn(opens, args.rounds)
        harness.print_table("Opening, at 50 ms a request", results, "seconds_to_open", ".2f")

        whole, one = daskload.open_dataset(glob), daskload.open_dataset(files.dataset())
        started = time.perf_counter()
        saved = daskload.save(whole, files.folder / "saved", overwrite=True)
        print(f"\nsave took {time.perf_counter() - started:.1f} s")
        print(
            "\n| Share of a batch that is out of place | 2 labels | 10 | 100 |\n|---|---|---|---|"
        )
        for name, dataset, buffer_bytes in [
            ("members", whole, None),
            ("members, with a buffer of 128 MiB", whole, BUFFER_BYTES),
            ("saved", saved, None),
        ]:
            shares = (f"{unmixed_share(dataset, n, buffer_bytes):.1%}" for n in (2, 10, 100))
            print(f"| {name} | {' | '.join(shares)} |")

        print("\n| Bytes read for 1% of the rows | least | most |\n|---|---|---|")
        for name, dataset, is_contiguous in [
            ("random", one, False),
            ("contiguous", one, True),
            ("contiguous, of 100 members", whole, True),
        ]:
            pieces = (
                dataset.split([0.99, 0.01], contiguous=is_contiguous, seed=s) for s in range(9)
            )
            read = np.array([_bytes_read(valid) for _, valid in pieces]) / _bytes_read(dataset)
            print(f"| {name} | {read.min():.1%} | {read.max():.1%} |")


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] == ["open_all"] else main()
