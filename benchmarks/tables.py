"""A CSV file of counts against pyarrow's reader, and Cell Ranger's .h5 against the same .h5ad."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.formats import convert
from benchmarks.workloads import WORKLOADS, Files, Workload

# A twentieth of the cells are not zero, and either shape is 1 GB of text.
TABLES = [
    Workload("tall", n_rows=250_000, n_features=2_000, entries_per_row=107, is_counts=True),
    Workload("wide", n_rows=17_000, n_features=30_000, entries_per_row=1_610, is_counts=True),
]


def write_csv(path: Path, counts: Any) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc

    with path.open("w") as file:
        file.write(",".join(f"gene{number}" for number in range(counts.shape[1])) + "\n")
        for first in range(0, counts.shape[0], step := 10**7 // counts.shape[1]):
            cells = pa.array(counts[first : first + step].toarray().astype(np.int32).ravel())
            rows = pa.FixedSizeListArray.from_arrays(cells.cast(pa.string()), counts.shape[1])
            lines = pc.binary_join(rows.cast(pa.list_(pa.string())), ",")
            file.write("\n".join(lines.to_pylist()) + "\n")


def write_cells(h5: Path, h5ad: Path, counts: Any) -> None:
    """Both with Cell Ranger's types and its compression."""
    import anndata
    import h5py

    counts = counts.astype(np.int32)
    counts.indices, counts.indptr = counts.indices.astype(np.int64), counts.indptr.astype(np.int64)
    cells = anndata.AnnData(counts)
    cells.write_h5ad(h5ad, compression="gzip", compression_opts=4)
    genes = np.array(cells.var_names, "S")
    arrays = {name: getattr(counts, name) for name in ("data", "indices", "indptr")}
    arrays |= {"shape": counts.shape[::-1], "barcodes": np.array(cells.obs_names, "S")}
    with h5py.File(h5, "w") as file:
        for name, array in (arrays | {"features/id": genes, "features/name": genes}).items():
            chunks = (min(80_000, len(array)),)
            file.create_dataset(f"matrix/{name}", data=array, chunks=chunks, compression=4)


def read_csv(files: Files, path: Path, check: bool) -> harness.Run:
    harness.warm([path])
    result = harness.run("converters", "read_csv", path)
    harness.require_equal("read_csv", result["n_rows"], files.workload.n_rows)
    return result


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        for workload in TABLES:
            files = Files(workload.scaled(args.scale), args.folder)
            counts = files.workload.generate()[0]
            write_csv(path := files.folder / "counts.csv", counts)
            zeros = 1 - counts.nnz / np.prod(counts.shape)
            title = f"{counts.shape}, {zeros:.1%} zeros, {path.stat().st_size / 1e9:.2f} GB"
            del counts
            contestants = {
                "daskload, whole conversion": partial(convert, files, path, 1),
                "read_csv alone": partial(read_csv, files, path),
            }
            harness.print_table(title, harness.in_turn(contestants, args.rounds), "seconds", ".2f")
            path.unlink()

        files = Files(WORKLOADS["cells"].scaled(args.scale), args.folder)
        paths = files.folder / "cells.h5", files.folder / "cells.h5ad"
        write_cells(*paths, files.workload.generate()[0])
        contestants = {path.suffix: partial(convert, files, path, 1) for path in paths}
        harness.print_table("Cells", harness.in_turn(contestants, args.rounds), "seconds", ".2f")


if __name__ == "__main__":
    main()
