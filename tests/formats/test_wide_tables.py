"""The work for each column of a Parquet table does not grow with the number of columns."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from daskload.formats.tables.matrices import TableMatrix


def count_calls(monkeypatch, calls, owner, name):
    function = getattr(owner, name)

    def counted(*arguments, **keywords):
        calls[name] += 1
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)


def test_more_fields_open_a_file_no_more_often(tmp_path, monkeypatch):
    calls, found = Counter(), []
    count_calls(monkeypatch, calls, pq, "ParquetFile")
    count_calls(monkeypatch, calls, json, "loads")  # of pandas' description of all columns
    for n_fields in (2, 2, 20):  # the first imports what it needs
        fields = {f"n{n}": [n] for n in range(n_fields)} | {f"v{n}": [[n]] for n in range(n_fields)}
        pd.DataFrame({"a": [1], **fields}).to_parquet(tmp_path / "x.parquet")
        calls.clear()
        daskload.open_parquet(tmp_path / "x.parquet", columns="a", fields=list(fields))
        found.append(dict(calls))
    assert found[1] == found[2]


def test_more_columns_do_not_make_batches_shorter(tmp_path, monkeypatch):
    calls, found = Counter(), []
    count_calls(monkeypatch, calls, TableMatrix, "read")
    for n_columns in (1024, 3072):
        table = pa.table({f"c{n}": np.zeros(500, "int8") for n in range(n_columns)})
        pq.write_table(table, file := tmp_path / f"{n_columns}.parquet")
        calls.clear()
        daskload.convert(file, tmp_path / str(n_columns), scheduler="sync")
        found.append(calls["read"])
    assert found == [1, 1]


def test_the_slices_of_a_wide_table_are_decoded_together(tmp_path, monkeypatch):
    matrix = np.random.default_rng(0).poisson(0.1, (70, 1024)).astype("float32")
    columns = {f"c{n}": column for n, column in enumerate(matrix.T)}
    pq.write_table(pa.table(columns), file := tmp_path / "x.parquet", row_group_size=40)
    table = daskload.open_parquet(file, row_group_bytes=2**15)
    calls = Counter()
    count_calls(monkeypatch, calls, TableMatrix, "read_tidy")
    np.testing.assert_array_equal(table.to_scipy()[0].toarray(), matrix)
    assert calls["read_tidy"] <= 8  # of over 20 slices
    rows = np.array([69, 3, 39, 17, 40])
    np.testing.assert_array_equal(table.take(rows)[0].toarray(), matrix[rows])
