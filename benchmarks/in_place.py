"""W1 as pyarrow writes it, loaded where it lies, against a loop by hand; and hashing."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.contestant import enter
from benchmarks.epochs import BATCH_ROWS, Batch, Epoch, time_epochs
from benchmarks.workloads import WORKLOADS, Files

_GROUP_ROWS, _HASHED_COLUMNS, _HASHED_ROWS, _WIDTH = 100_000, 26, 500_000, 2**20
_KEYWORDS: dict[str, Any] = {
    "columns": {"indices": "indices", "values": "values"},
    "label_columns": {"indices": "labels"},
}


def write_table(files: Files, group_rows: int = _GROUP_ROWS, copies: int = 1) -> Path:
    if not (path := files.folder / f"table-{group_rows}-{copies}.parquet").exists():
        table = files.table()
        pq.write_table(pa.concat_tables([table] * copies), path, row_group_size=group_rows)
    return path


def in_place(path: str) -> Epoch:
    import daskload
    from daskload.torch import Loader

    loader = Loader(daskload.open_parquet(path, **_KEYWORDS), BATCH_ROWS)
    return lambda: ((batch.row_ids, batch.features, batch.labels) for batch in loader)


def by_hand(path: str) -> Epoch:
    """Row groups in a random order, on Arrow's threads, and the rows of each shuffled."""
    from benchmarks.peers.with_pyarrow import csr_tensor

    file, rng, workload = pq.ParquetFile(path), np.random.default_rng(0), WORKLOADS["W1"]
    sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]

    def epoch() -> Iterator[Batch]:
        for number in rng.permutation(len(sizes)):
            order = rng.permutation(sizes[number])
            table, ids = file.read_row_group(number).take(order), order + sum(sizes[:number])
            for start in range(0, len(order), BATCH_ROWS):
                indices, values, labels = (c.chunk(0) for c in table.slice(start, BATCH_ROWS))
                features = csr_tensor(indices, values, workload.n_features)
                yield (
                    ids[start : start + BATCH_ROWS],
                    features,
                    csr_tensor(labels, None, workload.n_labels),
                )

    return epoch


def epochs(check: str, name: str, path: str) -> dict[str, Any]:
    return time_epochs(globals()[name](path), check=check == "True")


def _loading(files: Files, name: str, path: Path, check: bool) -> harness.Run:
    harness.warm([path])
    run = harness.run("in_place", "epochs", check, name, path)
    harness.require_epochs(name, run, files.workload.n_rows, files.answer["checksums"])
    return run


def write_strings(folder: Path, n_rows: int) -> Path:
    """Like Criteo's: eight hexadecimal digits, from columns of 10 to 10 million values."""
    rng, columns = np.random.default_rng(0), {}
    for number, n_values in enumerate(np.geomspace(10, 10**7, _HASHED_COLUMNS)):
        ids = (n_values * rng.random(n_rows) ** 2).astype(np.int64) * 2654435761 % 2**32
        columns[f"C{number + 1}"] = pa.array(np.char.mod("%08x", ids))
    pq.write_table(pa.table(columns), path := folder / "strings.parquet")
    return path


def hashing(name: str, path: str) -> dict[str, Any]:
    """From strings in memory, in the form that suits each, to a sorted matrix. On one core."""
    table = pq.read_table(path).combine_chunks()
    if name == "daskload":
        from daskload.core.schema import MatrixType
        from daskload.formats.source import ReadOptions
        from daskload.formats.tables.column_choice import Hash
        from daskload.formats.tables.hashing import HashedMatrix

        reader = HashedMatrix(path, ReadOptions(), Hash(tuple(table.column_names), _WIDTH))
        type, [batch] = MatrixType(_WIDTH, "float32", has_values=True), table.to_batches()
        work: Any = lambda: reader.read_tidy(batch, 0, type).to_scipy()  # type: ignore[union-attr]  # noqa: E731
    else:
        from sklearn.feature_extraction import FeatureHasher

        rows = [[f"{name}={value}" for name, value in row.items()] for row in table.to_pylist()]
        work = partial(
            FeatureHasher(_WIDTH, input_type="string", alternate_sign=False).transform, rows
        )
    work()
    started, matrix = time.perf_counter(), work()
    seconds = time.perf_counter() - started
    answer = float(matrix.data.astype(float) @ matrix.indices)
    return {"rows_per_second": len(table) / seconds, "answer": answer}


def main() -> None:
    with harness.arguments(__doc__) as args:
        files, parts = Files(WORKLOADS["W1"].scaled(args.scale), args.folder), args.only
        if not parts or "loading" in parts:
            loads = {
                n: partial(_loading, files, n, write_table(files)) for n in ("in_place", "by_hand")
            }
            results = harness.in_turn(loads, args.rounds)
            harness.print_table("Row groups of 100,000 rows", results, "rows_per_second", ",.0f")
        if not parts or "memory" in parts:
            path = write_table(files, 3 * files.workload.n_rows, copies=3)
            run = harness.run("in_place", "epochs", False, "in_place", path)
            title = f"One row group of {path.stat().st_size / 1e6:,.0f} MB"
            harness.print_table(title, {"in_place": [run]}, "rows_per_second", ",.0f")
        if not parts or "hashing" in parts:
            path = write_strings(args.folder, round(_HASHED_ROWS * args.scale))

            def hashed(name: str, _: bool) -> harness.Run:
                return harness.run("in_place", "hashing", name, path, one_core=True)

            results = harness.in_turn(
                {n: partial(hashed, n) for n in ("daskload", "FeatureHasher")}, args.rounds
            )
            ours, theirs = ([run["answer"] for run in runs] for runs in results.values())
            harness.require_equal("daskload", ours, theirs)
            harness.print_table("Hashing 26 columns", results, "rows_per_second", ",.0f")


if __name__ == "__main__":
    enter(globals()) if sys.argv[1:2] in (["epochs"], ["hashing"]) else main()
