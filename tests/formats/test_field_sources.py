"""Fields from AnnData and from files of their own, and input that cannot give them."""

from datetime import datetime
from decimal import Decimal

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from field_tables import annotated_cells
from helpers import SMALL, assert_same, from_rows, random_matrix, snapshot, write_mtx
from test_tenx import write_folder

import daskload
from daskload.formats.tables import field_readers

pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr v2")


def matrix_field(dataset, name):
    table = dataset.table(name).to_pydict()
    return from_rows(table[f"{name}_indices"], table[f"{name}_values"], dataset.fields[name].width)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_converts_in_one_call(tmp_path, suffix):
    cells = annotated_cells(120)
    obs = cells.obs
    obs["age"] = pd.array([None, 30, 2**53 + 1] * 40, "Int64")
    obs["is_doublet"], obs["dose"] = [True, False] * 60, pd.Categorical([0.5, 10, 2] * 40)
    obs["note"] = [f"célula {n}" for n in range(120)]
    cells.layers["by gene"], cells.layers["dense"] = cells.X.tocsc(), cells.X.toarray()
    getattr(cells, f"write_{suffix}")(path := tmp_path / f"cells.{suffix}")
    fields = {name: name for name in ("donor", "library_size", "is_doublet", "dose", "obsm/pca")}
    fields |= {"age": {"number": "age", "fill": -1}, "note": {"text": "note"}}
    fields |= {name: f"layers/{name}" for name in cells.layers if name}
    fields["both"] = ["library_size", "obsm/pca"]
    dataset = daskload.convert(
        path, tmp_path / "out", label_columns="cell_type", fields=fields, **SMALL
    )
    found = dataset.table([*dataset.table().column_names, "row_name"]).to_pandas()
    assert dataset.fields["donor"].categories == ["d3", "d1", "unused", "d2"]
    assert dataset.fields["dose"].categories == ["0.5", "2", "10"]
    assert list(found.age) == [-1, 30, 2**53 + 1] * 40
    assert list(found.row_name) == list(obs.index)
    for name in ("donor", "library_size", "is_doublet", "note"):
        assert list(found[name]) == list(obs[name])
    assert found.library_size.dtype == obs.library_size.dtype
    np.testing.assert_array_equal(np.stack(found["obsm/pca"]), cells.obsm["pca"], strict=True)
    np.testing.assert_array_equal(np.stack(found.dense), cells.layers["dense"])
    np.testing.assert_array_equal(np.stack(found.both), np.c_[obs.library_size, cells.obsm["pca"]])
    for name in ("spliced", "by gene"):
        assert_same(matrix_field(dataset, name), cells.layers[name])
    with pytest.raises(daskload.InputError, match="values, not indices"):
        daskload.convert(path, tmp_path / "bad", fields={"x": {"indices": "layers/dense"}})
    for column in ("absent", "obsm/absent", "layers/absent", "var/_index"):
        with pytest.raises(daskload.InputError, match=rf"cells.*no column '{column}'.*'x'.*donor"):
            daskload.convert(path, tmp_path / "bad", fields={"x": column})


def test_categories_are_sorted_where_files_declare_different_ones(tmp_path):
    donors = {
        "a": pd.Categorical(["z", None], ["z", "m"]),
        "b": pd.Categorical(["b", "z"], ["z", "b"]),
    }
    for name, donor in donors.items():
        obs = pd.DataFrame({"donor": donor}, index=["1", "2"])
        anndata.AnnData(np.eye(2), obs).write_h5ad(tmp_path / f"{name}.h5ad")
    dataset = daskload.convert(
        tmp_path / "*.h5ad", tmp_path / "out", fields=["donor"], file_field="sample"
    )
    assert dataset.fields["donor"].categories == ["b", "m", "z"]
    assert dataset.table().to_pydict() == {
        "row_id": [0, 1, 2, 3],
        "donor": ["z", None, "b", "z"],
        "sample": ["a.h5ad", "a.h5ad", "b.h5ad", "b.h5ad"],
    }


def test_pandas_categories_in_parquet(tmp_path):
    size = pd.Categorical(["S", "L", None], ["S", "M", "L"])
    frame = pd.DataFrame(
        {"x": 1.0, "size": size, "shop": pd.Categorical([10, 9, 10]), "id": [7, np.nan, 1e15]}
    )
    for name in "ab":
        frame.to_parquet(tmp_path / f"{name}.parquet", row_group_size=2)
    fields = {"size": "size", "shop": "shop", "id": {"category": "id"}}
    fields["few"] = {"category": "shop", "categories": [3, 10]}
    dataset = daskload.convert(tmp_path / "*.parquet", tmp_path / "out", columns="x", fields=fields)
    categories = [field.categories for field in dataset.fields.values()]
    assert categories == [["S", "M", "L"], ["9", "10"], ["7", str(10**15)], ["3", "10"]]
    assert dataset.table()["few"].to_pylist() == ["10", None, "10"] * 2


def test_folders_name_their_rows_and_matrices_come_from_other_files(tmp_path):
    folders = [tmp_path / name / "outs" for name in ("s2", "s10")]
    for folder in folders:
        folder.parent.mkdir()
        write_folder(folder, 40, is_new=True)
    others = [random_matrix(7, 40, per_row=9, seed=n) for n in range(2)]
    for folder, matrix in zip(folders, others, strict=True):
        write_mtx(folder.parent / "spliced.mtx", matrix)
    spec = {"file": tmp_path / "s*/spliced.mtx"}
    with pytest.raises(daskload.InputError, match=r"spliced.mtx has 7.*\['transpose'\]=True"):
        daskload.convert(folders, tmp_path / "out", fields={"spliced": spec})
    keywords = {"fields": {"spliced": spec | {"transpose": True}}, "file_field": "sample"}
    dataset = daskload.convert(folders, tmp_path / "out", **keywords)
    assert dataset.table()["sample"].to_pylist() == ["s2/outs"] * 40 + ["s10/outs"] * 40
    assert_same(matrix_field(dataset, "spliced"), sp.hstack(others).T)
    before = snapshot(tmp_path / "out")
    daskload.convert(folders, tmp_path / "out", **keywords)
    assert snapshot(tmp_path / "out") == before
    with pytest.raises(daskload.DatasetError, match="its file_field was 'sample'"):
        daskload.convert(folders, tmp_path / "out", **keywords | {"file_field": "run"})
    write_mtx(tmp_path / "s2/spliced.mtx", others[1])
    with pytest.raises(daskload.DatasetError, match=r"s2/spliced\.mtx has changed"):
        daskload.convert(folders, tmp_path / "out", **keywords)


def test_sparks_last_day_a_filled_nan_and_names_that_others_confuse(tmp_path, caplog):
    table = {"x": [np.nan], "X": pa.array([datetime(9999, 12, 31)])}
    pq.write_table(
        pa.table(table),
        tmp_path / "in.parquet",
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    fields = {"X": "X", "x": {"number": "x", "fill": 3}}
    dataset = daskload.convert(
        tmp_path / "in.parquet", tmp_path / "out", columns="x", fields=fields
    )
    assert dataset.table().to_pylist() == [{"row_id": 0, "X": datetime(9999, 12, 31), "x": 3}]
    assert "differ only in case" in caplog.text


def test_a_decimal_becomes_the_nearest_float(tmp_path):
    prices = [Decimal(n).scaleb(-2) for n in range(1000)]
    pq.write_table(pa.table({"p": prices}), tmp_path / "in.parquet")
    dataset = daskload.convert(
        tmp_path / "in.parquet", tmp_path / "out", columns="p", fields="p", dtype="float64"
    )
    features = dataset.to_scipy()[0].toarray().ravel()
    assert dataset.table()["p"].to_pylist() == list(features) == list(map(float, prices))


def test_one_file_that_was_converted_twice_is_one_file_in_a_mixture(source, tmp_path, caplog):
    one, other = (source.convert(tmp_path / name, file_field="sample") for name in "ab")
    assert daskload.mix([one, other]).fields["sample"] == one.fields["sample"]
    assert not caplog.text


def test_long_repeated_strings_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    sizes, as_strings = [], field_readers.as_strings
    monkeypatch.setattr(
        field_readers, "as_strings", lambda array: sizes.append(len(array)) or as_strings(array)
    )
    table = pa.table({"x": np.ones(9000), "c": pa.array(["a" * 9999]).take([0] * 9000)})
    pq.write_table(table, tmp_path / "in.parquet")
    dataset = daskload.convert(tmp_path / "in.parquet", tmp_path / "out", columns="x", fields=["c"])
    daskload.add_fields(dataset, {"d": table["c"].dictionary_encode()})
    assert 0 < max(sizes) * 9999 < 2**25


NOT_UTF8 = pa.array([b"a", b"\xff"]).view(pa.string())
BAD_COLUMNS = {
    "an unknown column": (
        [[1, 2]],
        "d",
        r"0\.parquet has no column 'd' for the field 'f'\. Choose from: x, c",
    ),
    "a null integer": ([[1, None]], "c", r"0\.parquet, row 1 .*field 'f' is null.*.fill.: 0"),
    "a null boolean": ([[None, True]], "c", r"0\.parquet, row 0 .*field 'f' is null.*.fill.: 0"),
    "a null time": ([pa.array([0, None], pa.timestamp("us"))], "c", r"row 1 .*'f' is null.*fill"),
    "a null in a list": (
        [[[1, 2], [3, None]]],
        "c",
        r"row 1 .*'f' is null.*dense.: \[.c.\], .fill",
    ),
    "unequal lists": ([[[1.0, 2], [3]]], "c", r"0\.parquet, row 1 .*'f' is a vector of 2.*Pad"),
    "empty lists": ([[[], [1]]], "c", r"0\.parquet.*'f'.*empty.*'indices'"),
    "unequal files": (
        [[[1], [2]], [[1, 2], [3, 4]]],
        "c",
        r"'f' is a vector of 1 .*0\.parquet.* of 2 .*1\.parquet",
    ),
    "two kinds": (
        [[1, 2], ["a", "b"]],
        "c",
        r"'f' is a number .* but a category in .*1\.parquet.*'category'",
    ),
    "strings as numbers": ([["a", "b"]], {"number": "c"}, r"0\.parquet.*'f'.*holds string.*'text'"),
    "lists as categories": ([[["a"], ["b"]]], {"category": "c"}, r"0\.parquet.*'f'.*holds list"),
    "ids that floats have rounded": (
        [[2.0**60, None]],
        {"category": "c"},
        r"'f'.*lost digits.*integers",
    ),
    "lists of strings": ([[[], ["b"]]], "c", r"0\.parquet.*'f'.*holds list<.*string"),
    "bad bytes": ([NOT_UTF8], {"text": "c"}, r"0\.parquet.*'f'.*UTF-8"),
    "a fill that is too large": (
        [pa.array([1, 2], pa.int8())],
        {"number": "c", "fill": 999},
        r"'f'.*another fill",
    ),
    "a fill that is a fraction": ([[1, 2]], {"number": "c", "fill": 0.5}, r"'f'.*another fill"),
    "an inexact vector": ([[1, 2**53 + 1]], ["x", "c"], r"row 1 .*'f'.*not stay exact.*of its own"),
    "an index too large": (
        [[[1], [5]]],
        {"indices": "c", "n_columns": 5},
        r"row 1 .*'f'.*\['n_columns'\]",
    ),
    "too many categories": (
        [["a", "b"], ["c", "d"]],
        "c",
        r"\.parquet brings the field 'f' to over 3 .*'text'.*hash",
    ),
}


@pytest.mark.parametrize("case", BAD_COLUMNS)
def test_bad_columns_are_named_and_nothing_is_lost(tmp_path, monkeypatch, case):
    monkeypatch.setattr("daskload.jobs.categories.MAX_CATEGORIES", 3)
    files, spec, message = BAD_COLUMNS[case]
    for number, column in enumerate(files):
        pq.write_table(pa.table({"x": [1.0, 2.0], "c": column}), tmp_path / f"{number}.parquet")
    daskload.convert(np.eye(2), tmp_path / "out")
    before = snapshot(tmp_path)
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(
            tmp_path / "*.parquet",
            tmp_path / "out",
            columns="x",
            fields={"f": spec},
            overwrite=True,
        )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fields": ["labels"]}, "cannot be called 'labels'"),
        ({"fields": {"feature_values": "x"}}, "another name"),
        ({"file_field": "row_id"}, "another name"),
        ({"fields": {"m": {"indices": "i"}, "m_values": "x"}}, "both be stored"),
        ({"fields": {"feature": {"indices": "i"}}}, "both be stored"),
        ({"fields": {"f": {"numbr": "x"}}}, "has the keys"),
        ({"fields": {"f": {"text": "x", "fill": 0}}}, "has the keys"),
        ({"fields": {"f": {"category": "x", "categories": [1, 1]}}}, "a repeat"),
        ({"fields": ["x"], "file_field": "x"}, "both name"),
    ],
)
def test_bad_specifications(tmp_path, keywords, message):
    pq.write_table(pa.table({"x": [1.0], "i": [[1]]}), tmp_path / "in.parquet")
    with pytest.raises(ValueError, match=message):
        daskload.convert(tmp_path / "in.parquet", tmp_path / "out", columns="x", **keywords)


def test_a_format_without_columns_points_to_add_fields(source, tmp_path):
    with pytest.raises(ValueError, match=r"mtx format.*add_fields"):
        source.convert(tmp_path, fields=["donor"])
