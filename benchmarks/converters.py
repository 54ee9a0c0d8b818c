"""Ways from two MatrixMarket files to Parquet. Only daskload shuffles, or bounds its memory."""

from typing import Any

from benchmarks.contestant import enter


def daskload_convert(features: str, labels: str, dest: str) -> None:
    import daskload

    daskload.convert(features, dest, labels=labels or None)


def daskload_command(features: str, labels: str, dest: str) -> None:
    from daskload.cli.main import main

    main(["convert", features, dest, "--labels", labels], standalone_mode=False)


def daskload_start(features: str, labels: str, dest: str) -> None:
    """All that a conversion does whatever its size: importing, loading kernels and exiting."""
    with open(tiny := f"{dest}/tiny.mtx", "w") as file:
        file.write("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 1\n")
    daskload_convert(tiny, tiny, f"{dest}/dataset")


def _mmread(path: str) -> Any:
    import scipy.io

    return scipy.io.mmread(path)


def _read_with_scipy(path: str) -> Any:
    return _mmread(path).tocsr()


def mmread_alone(features: str, labels: str, dest: str) -> dict[str, Any]:
    return {"n_entries": sum(_read_with_scipy(path).nnz for path in (features, labels))}


def read_bytes(features: str, labels: str, dest: str) -> None:
    buffer = bytearray(2**20)
    for path in (features, labels):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def write_tuned_parquet(features: Any, labels: Any, dest: str) -> None:
    """With daskload's encodings, codec, checksums and row group size."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    def flat(values: Any) -> Any:  # `pa.array` would spend time importing pandas
        type = pa.from_numpy_dtype(values.dtype)
        return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(values)])

    def lists(matrix: Any, values: Any) -> Any:
        type = pa.list_(pa.field("element", flat(values).type, nullable=False))
        return pa.ListArray.from_arrays(
            flat(matrix.indptr.astype("i4", copy=False)), flat(values), type
        )

    columns = {
        "row_id": flat(np.arange(features.shape[0])),
        "feature_indices": lists(features, features.indices),
        "feature_values": lists(features, features.data.astype("f4", copy=False)),
        "label_indices": lists(labels, labels.indices),
    }
    schema = pa.schema([pa.field(name, own.type, nullable=False) for name, own in columns.items()])
    integers = ["row_id", "feature_indices.list.element", "label_indices.list.element"]
    pq.write_table(
        pa.Table.from_arrays(list(columns.values()), schema=schema),
        f"{dest}/part.parquet",
        row_group_size=2**19 * features.shape[0] // features.nnz + 1,
        use_dictionary=False,
        write_statistics=False,
        column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        compression="lz4",
        write_page_checksum=True,
        write_batch_size=16384,
    )


def scipy_script(features: str, labels: str, dest: str) -> None:
    write_tuned_parquet(_read_with_scipy(features), _read_with_scipy(labels), dest)


def polars_script(features: str, labels: str, dest: str) -> None:
    import polars as pl

    def rows(path: str, **lists: str) -> Any:
        schema = {"row_id": pl.Int32, "index": pl.Int32, "value": pl.Float32}
        entries = pl.scan_csv(
            path, separator=" ", has_header=False, skip_lines=3, schema=schema, quote_char=None
        )
        return entries.with_columns(pl.col("row_id", "index") - 1).group_by("row_id").agg(**lists)

    table = rows(features, feature_indices="index", feature_values="value")
    table = table.join(rows(labels, label_indices="index"), on="row_id", how="full", coalesce=True)
    table.collect().write_parquet(f"{dest}/part.parquet", compression="lz4", statistics=False)


def duckdb_script(features: str, labels: str, dest: str) -> None:
    import duckdb

    def rows(path: str, lists: str) -> Any:
        columns = {"r": "INTEGER", "c": "INTEGER", "v": "FLOAT"}
        entries = duckdb.read_csv(
            path, sep=" ", header=False, skiprows=3, columns=columns, auto_detect=False
        )
        return entries.aggregate(f"r - 1 AS row_id, {lists}", "r")

    duckdb.execute("SET preserve_insertion_order = false")
    table = rows(features, "list(c - 1) AS feature_indices, list(v) AS feature_values").set_alias(
        "x"
    )
    table = table.join(
        rows(labels, "list(c - 1) AS label_indices").set_alias("y"), "row_id", "outer"
    )
    table.write_parquet(f"{dest}/part.parquet", compression="lz4")


if __name__ == "__main__":
    enter(globals())
