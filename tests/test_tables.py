"""Foreign Parquet and CSV."""

import numpy as np
import pandas as pd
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
        ({"a": [1]}, {}, r"columns= from: a \(int64\)"),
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


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from(",;\t"), st.booleans(), st.integers(1, 300))
def test_csv_against_pandas_writer(convert_text, seed, delimiter, index, range_bytes):
    matrix = random_matrix(8, 3, per_row=2, seed=seed, dtype="float64")
    table = pd.DataFrame(matrix.toarray(), columns=["a", "b, c", "d"]).assign(y=np.arange(8) % 3)
    text = table.to_csv(sep=delimiter, index=index)
    dataset = convert_text(
        text, "x.csv", label_columns="y", dtype="float64", range_bytes=range_bytes
    )
    assert_same(dataset.to_scipy()[0], matrix)
    assert label_lists(dataset) == [[row % 3] for row in range(8)]
    assert dataset.feature_names == ["a", "b, c", "d"]


@pytest.mark.parametrize(
    "text",
    [
        "1,0\n0,2.5",
        '\ufeff"1", 0\r\n\r\n0 ,25D-1\r\n',
        "1 0\n0 2.5\n",
        "1,0\n  \n0,2.5\n ",
        "\na;b\n1;0\n0;2.5\n",
    ],
)
def test_untidy_csv(convert_text, text):
    for range_bytes in (1, None):
        assert dense(convert_text(text, "x.csv", range_bytes=range_bytes)) == [[1, 0], [0, 2.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,\n", r"line 4 .*Column 'b' holds ''"),
        ("a,b\n1,2\n \n3\n", "line 4 .*has 1 fields"),
        ("a;b\n1,5;2\n", "decimal comma"),
        ("1,NA\n1,2\n", "header=True or header=False"),
        ("0,1,2\n5,6,7\n", "header=True or header=False"),
        ("NA,NA\n1,2\n", "header=True or header=False"),
        ("0\n1.5\n", "header=True or header=False"),
        ("a\n1\n\n3\n", "line 3 .*empty field"),
        ("1,0x10\n", "not a number"),
        ("1,1e999\n", "too large"),
        ("1,2\n3,4\r5,6\n", "carriage return"),
    ],
)
def test_csv_refusals(convert_text, text, message):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, "x.csv")


def test_csv_columns_by_number_and_labels_as_indicators(convert_text):
    dataset = convert_text("0,1,2\n0,1,7\n1,1,8\n", "x.csv", header=True, label_columns=[0, 1])
    assert (dense(dataset), label_lists(dataset)) == ([[7], [8]], [[1], [0, 1]])


def test_mistakes_that_would_give_other_data(convert_text, dataset, tmp_path):
    with pytest.raises(TypeError, match="header must be True or False"):
        convert_text("0,1\n2,3\n", "x.csv", header=0)
    with pytest.raises(daskload.InputError, match="several columns named 'a'"):
        convert_text("a,a\n2,3\n", "x.csv", columns="a")
    with pytest.raises(daskload.InputError, match="part of a daskload dataset"):
        daskload.convert(dataset.url, tmp_path / "copy", columns={"indices": "feature_indices"})
    (tmp_path / "y.csv").write_text("y\n2\n0\n")
    stored = convert_text(
        "Unnamed: 0,a\n0,5\n1,6\n", "x.csv", labels=tmp_path / "y.csv", label_format="csv"
    )
    assert (dense(stored), label_lists(stored)) == ([[5], [6]], [[2], [0]])
