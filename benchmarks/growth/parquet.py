"""Parquet tables with many fields, and with many columns of features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from benchmarks import harness
from benchmarks.growth import Work, case

N_ROWS = 2000


def _write_fields(n_fields: int, folder: Path) -> list[str]:
    """Writes numbers, categories and vectors in turn, with the metadata that pandas adds."""
    numbers = np.arange(N_ROWS) % 7
    kinds = [numbers, pd.Categorical(numbers), [[number, 1.0] for number in numbers]]
    fields = {f"field_{number}": kinds[number % len(kinds)] for number in range(n_fields)}
    pd.DataFrame({"x": numbers + 1, **fields}).to_parquet(folder / "table.parquet")
    return list(fields)


def _write_columns(n_columns: int, folder: Path) -> None:
    ones = (np.arange(N_ROWS) % 100 == 0).astype("float32")
    table = pa.table({f"gene_{number}": ones for number in range(n_columns)})
    pq.write_table(table, folder / "table.parquet")


@case("open_parquet and a scan, by the number of fields", size=200)
def fields_in_place(size: int, folder: Path) -> Work:
    fields = _write_fields(size, folder)

    def work() -> None:
        table = daskload.open_parquet(folder / "table.parquet", fields=fields, progress=False)
        harness.require_equal("rows", len(table.table(fields)), N_ROWS)

    return work


@case("convert of Parquet, by the number of fields", size=200)
def fields_converted(size: int, folder: Path) -> Work:
    fields = _write_fields(size, folder)

    def work() -> None:
        source, dest = folder / "table.parquet", folder / "out"
        dataset = daskload.convert(source, dest, fields=fields, overwrite=True, progress=False)
        harness.require_equal("fields", len(dataset.fields), size)

    return work


@case("convert of Parquet, by the number of columns of features", size=2000)
def columns_converted(size: int, folder: Path) -> Work:
    _write_columns(size, folder)

    def work() -> None:
        source, dest = folder / "table.parquet", folder / "out"
        dataset = daskload.convert(source, dest, overwrite=True, progress=False)
        harness.require_equal("entries", dataset.to_scipy()[0].nnz, size * N_ROWS // 100)

    return work


@case("open_parquet and a scan, by the number of columns of features", size=2000)
def columns_in_place(size: int, folder: Path) -> Work:
    _write_columns(size, folder)

    def work() -> None:
        table = daskload.open_parquet(folder / "table.parquet", progress=False)
        harness.require_equal("entries", table.to_scipy()[0].nnz, size * N_ROWS // 100)

    return work
