"""The peak memory that sampling, filtering, splitting and loading add, on 74 million rows.

Each use runs in a process of its own. It needs Linux, 3 GB of disk, and 6 GB of memory.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

import daskload
from benchmarks import harness

_ROWS, _LABELS, _USERS = 74_000_000, 3200, 1_000_000


def _epoch(dataset: daskload.Dataset, _: Any) -> None:
    harness.require_equal(
        "the loader",
        sum(len(b.row_ids) for b in daskload.batches(dataset, 1024, fields=[])),
        len(dataset),
    )


# Each with its target in bytes a row. A loader's buffer does not follow the rows, and stands apart.
_USES: dict[str, tuple[float | None, Callable[[daskload.Dataset, Any], object]]] = {
    "epoch_rows": (2, lambda rows, _: daskload.batches(rows, 1024, epoch_rows=len(rows) // 2)),
    "shares": (2, lambda rows, _: daskload.batches(daskload.mix([rows], [1]), 1024)),
    "weights": (6, lambda rows, weights: daskload.batches(rows, 1024, weights=weights)),
    "balanced_weights": (16, lambda rows, _: daskload.balanced_weights(rows)),
    "stratified split": (20, lambda rows, _: rows.split([0.9, 0.1], stratify=True)),
    "where": (20, lambda rows, _: rows.where([("user", "<", _USERS // 2)])),
    "split by groups": (20, lambda rows, _: rows.split([0.9, 0.1], groups="user")),
    "split by a category": (20, lambda rows, _: rows.split([0.9, 0.1], groups="visitor")),
    "an epoch": (None, _epoch),
}


def write(dest: Path, n_rows: int) -> None:
    """One feature a row too. The labels' popularity is skewed."""
    rng, offsets = np.random.default_rng(0), np.arange(n_rows + 1, dtype=np.int32)
    features, labels = (
        csr_array(
            (np.ones(n_rows, np.float32), (rng.random(n_rows) ** 3 * n).astype(np.int32), offsets),
            shape=(n_rows, n),
        )
        for n in (1000, _LABELS)
    )
    daskload.convert(features, dest, labels=labels)


def measure(name: str, url: str, small_url: str) -> dict[str, Any]:
    use, dataset = _USES[name][1], daskload.open_dataset(url)
    weights = np.random.default_rng(0).random(len(dataset), np.float32)
    small = daskload.open_dataset(small_url)
    use(small, weights[: len(small)])  # loads its kernels
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, started = _status_bytes("VmRSS"), time.perf_counter()
    use(dataset, weights)
    return {"added_bytes": _status_bytes("VmHWM") - before, "took": time.perf_counter() - started}


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def main() -> None:
    with harness.arguments(__doc__, rounds=1) as args:
        n_rows = round(_ROWS * args.scale)
        urls = [args.folder / f"one-label-{n}" for n in (n_rows, 1000)]
        for url, n in zip(urls, (n_rows, 1000), strict=True):
            write(url, n)
            users = {"user": np.random.default_rng(1).integers(_USERS, size=n)}
            daskload.add_fields(
                url, users, fields={"user": "user", "visitor": {"category": "user"}}
            )
        print("\n| | MB added | bytes a row | target | seconds |\n|---|---|---|---|---|")
        for name, (target, _) in _USES.items():
            if args.only and name not in args.only:
                continue
            run = harness.run("memory", "measure", name, *urls)
            per_row = run["added_bytes"] / n_rows
            verdict = f"under {target}: {'met' if per_row < target else 'missed'}" if target else ""
            print(
                f"| {name} | {run['added_bytes'] / 1e6:,.0f} | {per_row:.1f} | {verdict} | "
                f"{run['took']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
