"""A field whose column has another type in each file."""

from datetime import UTC, date, datetime

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dense

import daskload

NOON = datetime(2026, 3, 15, 12)


def write_parts(folder, *columns):
    folder.mkdir()
    for number, column in enumerate(columns):
        rows = pa.table({"a": [number + 1], "row_id": [number], "x": column})
        pq.write_table(rows, folder / f"{number}.parquet")
    return folder


@pytest.mark.parametrize(
    "columns",
    [
        [pa.array([3]), pa.array([0.5])],
        [pa.array([3], pa.int32()), pa.array([2**40]), pa.array([7], pa.uint8())],
        [pa.array([0.5], pa.float32()), pa.array([0.1])],
        [pa.array([NOON], pa.timestamp("ms")), pa.array([NOON.replace(microsecond=1)])],
        [pa.array([[1, 2]]), pa.array([[0.5, 2]])],
    ],
    ids=lambda columns: str(columns[0].type),
)
def test_files_give_what_arrow_promotes_them_to(tmp_path, columns):
    table = write_parts(tmp_path / "t", *columns)
    parts = [pa.table({"x": column}) for column in columns]
    expected = pa.concat_tables(parts, promote_options="permissive")["x"].to_pylist()
    in_place = daskload.open_parquet(table, columns="a", fields=["x"])
    converted = daskload.convert(table, tmp_path / "out", columns="a", fields=["x"])
    added = daskload.add_fields(converted, table, fields={"y": "x"})
    for dataset, field in ((in_place, "x"), (converted, "x"), (added, "y")):
        assert dataset.table(field)[field].to_pylist() == expected
    for number, value in enumerate(expected if not isinstance(expected[0], list) else ()):
        assert dense(in_place.where([("x", "==", value)])) == [[number + 1]]


def test_days_beside_times_and_flags_beside_counts(tmp_path):
    times = write_parts(tmp_path / "times", [date(2026, 3, 14)], [NOON])
    times = daskload.open_parquet(times, columns="a", fields=["x"])
    assert dense(times.where([("x", "==", datetime(2026, 3, 14))])) == [[1]]
    counts = write_parts(tmp_path / "counts", [True], [5])
    counts = daskload.open_parquet(counts, columns="a", fields=["x"])
    assert dense(counts.where([("x", "==", 1)])) == [[1]]


def test_int96_takes_the_zone_of_the_other_files(tmp_path):
    instant = NOON.replace(tzinfo=UTC)
    table = write_parts(tmp_path / "t", [instant], [instant])
    as_spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pq.read_table(table / "0.parquet"), table / "0.parquet", **as_spark)
    dataset = daskload.open_parquet(table, columns="a", fields=["x"])
    assert dataset.table("x")["x"].to_pylist() == [instant, instant]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ([[2**53 + 1], [0.5]], "would not stay exact"),
        ([[NOON], [NOON.replace(tzinfo=UTC)]], "one type in every file"),
        ([[datetime(9999, 1, 1)], pa.array([NOON], pa.timestamp("ns"))], "in microseconds"),
    ],
)
def test_values_that_no_one_type_holds_are_refused(tmp_path, columns, problem):
    table = write_parts(tmp_path / "t", *columns)
    with pytest.raises(daskload.InputError, match=f"0.parquet.*{problem}"):
        daskload.convert(table, tmp_path / "out", columns="a", fields=["x"])


def test_the_values_of_an_added_matrix(tmp_path):
    table = write_parts(tmp_path / "t", [[2]], [[0.5]])
    stored = daskload.convert(table, tmp_path / "out", columns="a")
    added = daskload.add_fields(stored, table, fields={"m": {"indices": "a", "values": "x"}})
    [batch] = daskload.batches(added, 2, fields=["m"], shuffle=False)
    assert sorted(batch.fields["m"].data) == [0.5, 2]


def test_obs_columns(tmp_path):
    for name, age in (("a", 30), ("b", np.nan), ("c", np.float32(0.5))):
        cells = anndata.AnnData(np.ones((1, 2)), obs=pd.DataFrame({"age": [age]}, [name]))
        cells.write_h5ad(tmp_path / f"{name}.h5ad")
    dataset = daskload.convert(tmp_path / "*.h5ad", tmp_path / "out", fields=["age"])
    np.testing.assert_array_equal(dataset.table("age")["age"], [30, np.nan, 0.5])


@pytest.mark.parametrize("suffix", ["h5ad", "zarr", "parquet"])
@pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore:Writing zarr v2")
def test_ordered_categories_keep_their_order(tmp_path, suffix):
    grades = pd.Categorical(["high", "low", "medium"], ["low", "medium", "high"], ordered=True)
    frame = pd.DataFrame({"grade": grades, "a": [1, 2, 3]}, list("xyz"))
    file = tmp_path / f"rows.{suffix}"
    if suffix == "parquet":
        frame.to_parquet(file)
    else:
        getattr(anndata.AnnData(frame[["a"]].to_numpy(), obs=frame), f"write_{suffix}")(file)
    dataset = daskload.convert(file, tmp_path / "out", fields=["grade"])
    expected = frame[frame.grade < "high"][["a"]].to_numpy().tolist()
    assert dense(dataset.where([("grade", "<", "high")])) == expected
