"""Parquet that other programs wrote."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, dense, label_lists, random_matrix
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload

PAIR = {"indices": "indices", "values": "values"}


def frame(matrix, labels):
    """The matrix in every layout that is read."""
    lists, rows = matrix.tolil(), matrix.toarray()
    vectors = [
        {"type": 0, "size": len(row), "indices": i, "values": v}
        if number % 2
        else {"type": 1, "size": None, "indices": None, "values": list(row)}
        for number, (row, i, v) in enumerate(zip(rows, lists.rows, lists.data, strict=True))
    ]
    columns = {"indices": lists.rows, "values": lists.data, "dense": list(rows), "vector": vectors}
    return pd.DataFrame(
        columns | {"tags": labels.tolil().rows} | {f"c{i}": c for i, c in enumerate(rows.T)}
    )


@settings(max_examples=30)
@given(
    st.integers(0, 999),
    st.sampled_from([PAIR, "dense", "vector", ["c0", "c1", "c2", "c3"]]),
    st.integers(1, 30),
)
def test_parquet_against_pandas_writer(convert_text, seed, columns, group_rows):
    matrix = random_matrix(30, 4, per_row=2, seed=seed, dtype="float64")
    labels = random_matrix(30, 3, per_row=1, seed=seed + 1).sign()
    content = frame(matrix, labels).to_parquet(row_group_size=group_rows)
    told = {
        "label_columns": {"indices": "tags"},
        "n_features": 4,
        "n_labels": 3,
        "dtype": "float64",
    }
    stored = convert_text(
        content, "x.parquet", columns=columns, range_bytes=4000, **told
    ).to_scipy()
    assert_same(stored[0], matrix)
    assert_same(stored[1], labels)


def test_a_folder_as_spark_leaves_it(tmp_path):
    folder = tmp_path / "job"
    (folder / "_temporary").mkdir(parents=True)
    (folder / "_SUCCESS").touch()
    table = pa.table({"v": [[1.0, 0], [0, 2.0]], "w": [5, 6], "label": [2.0, 0.0]})
    pq.write_table(table[:0], folder / "part-0.parquet")
    pq.write_table(table[1:], folder / "part-10.parquet")
    pq.write_table(table[:1], folder / "part-9.parquet")
    pq.write_table(table, folder / "_temporary/part-1.parquet")
    dataset = daskload.convert(folder, tmp_path / "out", columns=["v", "w"], label_columns="label")
    assert (dense(dataset), label_lists(dataset)) == ([[1, 0, 5], [0, 2, 6]], [[2], [0]])


@pytest.mark.parametrize(
    ("table", "keywords", "message"),
    [
        ({"a": [[1]]}, {}, r"'a' is not a number. Pass columns= from: a \(list"),
        ({"a": [1]}, {"columns": "b"}, "no column 'b'"),
        ({"a": ["x"]}, {"columns": "a"}, "holds .*string"),
        ({"a": [1, None]}, {"columns": "a"}, "row 1 .*null"),
        ({"a": [[1.0], [1.0, 2.0]]}, {"columns": "a"}, "row 1 .*length is not 1"),
        ({"a": [2**24 + 1]}, {"columns": "a"}, "dtype"),
        ({"a": [[1]]}, {"columns": "a", "label_columns": "a"}, "could hold label ids"),
        (
            {"indices": [[0], [1, 2]], "values": [[1, 2], [3]]},
            {"columns": PAIR},
            "row 0 .*differ in number",
        ),
        ({"indices": [[-1]], "values": [[1]]}, {"columns": PAIR}, "found -1"),
        ({"indices": [[0.5]], "values": [[1]]}, {"columns": PAIR}, "found 0.5"),
    ],
)
def test_parquet_refusals(convert_text, table, keywords, message):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(pd.DataFrame(table).to_parquet(), "x.parquet", **keywords)


def test_truncated_parquet(convert_text):
    with pytest.raises(daskload.InputError, match="cannot be read as Parquet"):
        convert_text(pd.DataFrame({"a": [1]}).to_parquet()[:-9], "x.parquet", columns="a")


def test_our_own_parts_are_refused(dataset, tmp_path):
    with pytest.raises(daskload.InputError, match="part of a daskload dataset"):
        daskload.convert(dataset.url, tmp_path / "copy", columns={"indices": "feature_indices"})


TABLE = pd.DataFrame(
    {"a": [1.0, 0, 3, 4], "b": [0, 2, 0, 5], "year": [2023, 2023, 2024, 2024]}
    | {"shop": ["x y", "x y", "a/b", None]}
)


def with_duckdb(folder):
    duckdb.from_df(TABLE).write_parquet(str(folder), partition_by=["year", "shop"])


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: TABLE.to_parquet(folder, partition_cols=["year", "shop"], index=False),
        lambda folder: pl.from_pandas(TABLE).write_parquet(folder, partition_by=["year", "shop"]),
        with_duckdb,
    ],
    ids=["pandas", "Polars", "DuckDB"],
)
def test_partition_keys_are_features_labels_and_fields(tmp_path, write):
    write(tmp_path / "table")
    dataset = daskload.convert(
        tmp_path / "table", tmp_path / "out", label_columns="shop", fields={"when": "year"}
    )
    rows = zip(dense(dataset), label_lists(dataset), dataset.table("when")["when"], strict=True)
    assert (dataset.feature_names, dataset.label_names) == (["a", "b"], ["a/b", "x y"])
    assert sorted((x, y, year.as_py()) for x, y, year in rows) == [
        ([0, 2], [1], 2023),
        ([1, 0], [1], 2023),
        ([3, 0], [0], 2024),
        ([4, 5], [], 2024),
    ]
    keyed = daskload.convert(tmp_path / "table/*/*/*", tmp_path / "keyed", columns=["year", "a"])
    assert sorted(dense(keyed)) == [[2023, 0], [2023, 1], [2024, 3], [2024, 4]]
    inner = daskload.convert(tmp_path / "table/year=2023", tmp_path / "inner", fields=["shop"])
    is_stored = "year" in pq.read_schema(next(tmp_path.glob("table/*/*/*"))).names  # by Polars
    assert inner.feature_names == ["a", "b", *["year"] * is_stored]


def test_a_key_that_is_asked_for_as_text_keeps_its_zeros(tmp_path):
    pd.DataFrame({"a": [1], "zip": ["007"]}).to_parquet(tmp_path / "t", partition_cols=["zip"])
    fields = {"code": {"text": "zip"}}
    dataset = daskload.convert(tmp_path / "t", tmp_path / "out", fields=fields)
    assert dataset.table("code")["code"].to_pylist() == ["007"]


def test_parts_are_known_by_their_content(tmp_path, caplog):
    names = ["000000_0", "000001_0.gz.parquet", "data_2.parquet.gz", "part-3.c000", "x.bin"]
    (folder := tmp_path / "table").mkdir()
    for number, name in enumerate([*names, "x.parquet.bak", "y.parquet._COPYING_"]):
        pq.write_table(pa.table({"a": [number + 1]}), folder / name)
    for name, text in {"000009_0": "", "README": "hello", "part-9.csv": "a\n1\n"}.items():
        (folder / name).write_text(text)
    assert dense(daskload.convert(folder, tmp_path / "out")) == [[1], [2], [3], [4], [5]]
    assert "part-9.csv is named like a part" in caplog.text
    (folder / "000009_0").write_text("damaged")
    with pytest.raises(daskload.InputError, match="000009_0 cannot be read as Parquet"):
        daskload.convert(folder, tmp_path / "again")


@pytest.mark.parametrize(
    "write_blank",
    [
        lambda path: pd.DataFrame({"a": [3], "y": [None], "i": [[]]}).to_parquet(path),
        lambda path: pd.DataFrame({"a": [3], "y": [np.nan], "i": [None]}).to_parquet(path),
        lambda path: pl.DataFrame({"a": [3], "y": [None], "i": [None]}).write_parquet(path),
        lambda path: duckdb.sql("select 3::long a, null y, null i").write_parquet(str(path)),
    ],
)
@pytest.mark.parametrize("blank", ["0.parquet", "2.parquet"])
def test_a_part_whose_column_is_all_null(tmp_path, write_blank, blank):
    (folder := tmp_path / "table").mkdir()
    pd.DataFrame({"a": [1], "y": ["cat"], "i": [[0, 2]]}).to_parquet(folder / "1.parquet")
    write_blank(folder / blank)
    dataset = daskload.convert(
        folder, tmp_path / "out", columns={"indices": "i"}, label_columns="y", fields=["y"]
    )
    found = dense(dataset), label_lists(dataset), dataset.table("y")["y"].to_pylist()
    assert sorted(zip(*found, strict=True)) == [([0, 0, 0], [], None), ([1, 0, 1], [0], "cat")]


@pytest.mark.parametrize(("index", "row_names"), [([7, 3], None), (["x", "y"], ["x", "y"])])
def test_the_index_of_pandas_is_no_feature(convert_text, index, row_names):
    content = pd.DataFrame({"a": [1, 0], "b": [True, True]}, index).to_parquet()
    dataset = convert_text(content, "x.parquet")
    assert (dense(dataset), dataset.row_names) == ([[1, 1], [0, 1]], row_names)


def test_parts_with_other_columns_need_them_named(tmp_path):
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"b": [5], "a": [2]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(daskload.InputError, match=r"differ in the column 'b'. Pass columns="):
        daskload.convert(tmp_path / "*.parquet", tmp_path / "out")
    assert dense(daskload.convert(tmp_path / "*.parquet", tmp_path / "out", columns="a")) == [
        [1],
        [2],
    ]


def test_column_names_bind_mixtures_and_fitted_steps(tmp_path):
    datasets = []
    for names in ("ab", "xy"):
        pd.DataFrame(np.eye(2), columns=list(names)).to_parquet(path := tmp_path / f"{names}.pq")
        datasets.append(daskload.convert(path, tmp_path / names))
    steps = [daskload.steps.SelectFeatures(["b"]), daskload.steps.Tfidf()]
    assert daskload.transform(datasets[0], tmp_path / "b", steps).feature_names == ["b"]
    fitted = daskload.transform(datasets[0], tmp_path / "one", steps[1:])
    with pytest.raises(daskload.InputError, match="feature 0 is 'x', not 'a'"):
        daskload.transform(datasets[1], tmp_path / "two", fitted.steps)
    with pytest.raises((ValueError, daskload.DaskloadError), match="name"):
        daskload.mix(datasets)


def test_keys_that_differ_only_as_text_stay_apart(tmp_path):
    for key in ("007", "7"):
        (folder := tmp_path / f"table/k={key}").mkdir(parents=True)
        pd.DataFrame({"a": [1]}).to_parquet(folder / "0.parquet")
    dataset = daskload.convert(folder.parent, tmp_path / "out", label_columns="k")
    assert dataset.label_names == ["007", "7"]
