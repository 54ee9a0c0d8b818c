"""A partition key's value does not depend on which other partitions there are."""

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dense

import daskload

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitioned(folder, key, texts):
    for number, text in enumerate(texts):
        (folder / f"{key}={text}").mkdir(parents=True)
        pq.write_table(pa.table({"a": [number + 1]}), folder / f"{key}={text}/0.parquet")
    return folder


def values_of(dataset, field):
    """In the order in which the rows were written."""
    rows = zip(dense(dataset), dataset.table(field)[field].to_pylist(), strict=True)
    return [value for _, value in sorted(rows)]


@pytest.mark.parametrize(
    "texts",
    [["NA", "1"], ["none", "true"], ["NULL", HIVE_NULL, "x"], ["NULL", "2.5"], ["", "a?b"]],
    ids=str,
)
def test_only_the_null_of_hive_is_a_null(tmp_path, texts):
    table = partitioned(tmp_path / "t", "k", texts)
    expected = [None if text == HIVE_NULL else text for text in texts]
    assert values_of(daskload.open_parquet(table, fields=["k"]), "k") == expected
    assert values_of(daskload.convert(table, tmp_path / "out", fields=["k"]), "k") == expected
    labelled = daskload.open_parquet(table, label_columns="k")
    assert labelled.label_names == sorted(set(expected) - {None})


def test_the_null_of_duckdb_goes_by_its_version(tmp_path):
    rows = pa.table({"a": [1, 2], "k": ["NULL", "x"]})
    duckdb.from_arrow(rows).write_parquet(str(tmp_path / "t"), partition_by=["k"])
    assert values_of(daskload.open_parquet(tmp_path / "t", fields=["k"]), "k") == ["NULL", "x"]
    [file] = tmp_path.glob("t/k=NULL/*")
    writer = pq.read_metadata(file).created_by.encode()
    older = b"DuckDB version v1.4.0".ljust(len(writer))
    file.write_bytes(file.read_bytes().replace(writer, older))
    assert values_of(daskload.open_parquet(tmp_path / "t", fields=["k"]), "k") == [None, "x"]


@pytest.mark.parametrize("width", [3, 8])
def test_a_stable_split_of_padded_ids_survives_a_word(tmp_path, width):
    users = [str(number).zfill(width) for number in range(20)]

    def held_out():
        table = daskload.open_parquet(tmp_path / "t", fields=["user"])
        piece = table.split([0.5, 0.5], groups="user", stable=True)[1]
        return set(piece.table("user")["user"].to_pylist()) - {"guest"}

    partitioned(tmp_path / "t", "user", users)
    before = held_out()
    partitioned(tmp_path / "t", "user", ["guest"])
    assert held_out() == before
    assert set() < before < set(users)


def test_ids_that_were_floats_are_the_same_ids(tmp_path):
    keywords = {
        "columns": ["a", {"hash": "user", "n_columns": 64}],
        "fields": {"user": {"category": "user"}},
    }
    whole, floats = (
        daskload.open_parquet(partitioned(tmp_path / texts[0], "user", texts), **keywords)
        for texts in (["7", "12"], ["7.0", "12.0"])
    )
    assert values_of(floats, "user") == ["7", "12"]
    assert dense(floats) == dense(whole)


def test_padding_is_dropped_where_a_number_is_meant(tmp_path):
    months = daskload.open_parquet(
        partitioned(tmp_path / "m", "month", ["01", "11"]), fields="month"
    )
    assert dense(months.where([("month", "<", 2)])) == [[1]]
    shops = partitioned(tmp_path / "s", "shop", ["007", "010"])
    assert dense(daskload.open_parquet(shops)) == [[1, 7], [2, 10]]
    numbered = daskload.open_parquet(shops, fields={"shop": {"number": "shop"}})
    assert values_of(numbered, "shop") == [7, 10]


def test_add_fields_keeps_padded_ids(tmp_path):
    rows = pd.DataFrame({"a": [1, 2], "row_id": [0, 1], "zip": ["007", "010"]})
    rows.to_parquet(tmp_path / "t", partition_cols=["zip"], index=False)
    stored = daskload.convert(tmp_path / "t", tmp_path / "out", columns="a")
    assert values_of(daskload.add_fields(stored, tmp_path / "t"), "zip") == ["007", "010"]
    again = daskload.add_fields(stored, tmp_path / "t", fields={"number": {"number": "zip"}})
    assert values_of(again, "number") == [7, 10]


@pytest.mark.parametrize("null", ["None", "NULL"])
def test_a_key_that_is_asked_for_as_a_number_may_be_filled(tmp_path, null):
    for key in ("1", null):
        (tmp_path / f"k={key}").mkdir()
        pq.write_table(pa.table({"x": [1.0]}), tmp_path / f"k={key}/part.parquet")
    table = daskload.open_parquet(tmp_path, columns="x", fields={"k": {"number": "k", "fill": 0}})
    assert table.table()["k"].to_pylist() == [1, 0]
