"""The work for each column of a Parquet table does not grow with the number of columns."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import daskload
from daskload.sources.tables import TableMatrix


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
