"""A column of labels means the same in every format; and names that are given apart."""

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from helpers import label_lists
from sklearn.datasets import dump_svmlight_file

import daskload
from daskload.cli.main import main

TABLES = ["csv", "parquet", "h5ad", "array", "labels.csv", "labels.parquet"]


@pytest.fixture
def convert(tmp_path):
    """Saves each of some columns of labels as a file in one format, and stacks them."""

    def convert(format, *columns, **keywords):
        paths = [tmp_path / f"{number}.{format}" for number in range(len(columns))]
        for path, column in zip(paths, columns, strict=True):
            frame = pd.DataFrame({"a": np.ones(len(column)), "y": column})
            if format.endswith("csv"):
                frame.to_csv(path, index=False)
            elif format.endswith("parquet"):
                frame.to_parquet(path, row_group_size=2)
            elif format == "h5ad":
                anndata.AnnData(frame[["a"]].to_numpy(), frame.rename(str)).write_h5ad(path)
            elif format == "svm":
                dump_svmlight_file(frame[["a"]], frame["y"], str(path), zero_based=False)
            elif format == "ids":
                np.savetxt(path, column, "%d")
        arrays = {"array": list(map(pd.Series, columns)), "ids": paths}
        if format == "dask":
            arrays["dask"] = [da.from_array(np.array(column), 2) for column in columns]
        if format in arrays or format.startswith("labels"):
            keywords["labels"] = arrays.get(format, paths)
            paths = np.ones((sum(map(len, columns)), 1))
        if format not in (*arrays, "svm"):
            keywords = {"label_columns": "y"} | keywords
        return daskload.convert(paths, tmp_path / "out", overwrite=True, range_bytes=9, **keywords)

    return convert


@pytest.mark.parametrize("format", TABLES)
def test_text_labels_are_united_over_files(convert, format):
    columns = ["T", "B", None, "T"], ["é", "NK", "T"]
    dataset = convert(format, *columns)
    assert dataset.label_names == ["B", "NK", "T", "é"]
    assert label_lists(dataset) == [[2], [0], [], [2], [3], [1], [2]]
    fixed = convert(format, *columns, label_names=["é", "T", "unseen", "B", "NK"])
    assert (fixed.n_labels, label_lists(fixed)) == (5, [[1], [3], [], [1], [0], [4], [1]])
    with pytest.raises(daskload.InputError, match=r"row 1 .*'NK', which is not among label_names"):
        convert(format, *columns, label_names=["é", "T", "B"])


@pytest.mark.parametrize("format", ["parquet", "h5ad", "array"])
def test_categories_keep_an_order_that_all_declare(convert, format):
    one, other = (pd.Categorical([name], ["z", "unused", "a"]) for name in "az")
    assert convert(format, one, other).label_names == ["z", "unused", "a"]
    assert convert(format, one, pd.Categorical(["m"])).label_names == ["a", "m", "unused", "z"]


def test_lists_of_names(tmp_path):
    table = pl.DataFrame({"a": [1, 2, 3], "tags": [["y", "x", "y"], [], None]})
    table.write_parquet(path := tmp_path / "x.parquet")
    for number, keywords in enumerate(
        [
            {"label_columns": "tags"},
            {"label_columns": {"indices": "tags"}},
            {"labels": table["tags"]},
        ]
    ):
        dataset = daskload.convert(path, tmp_path / str(number), columns="a", **keywords)
        assert dataset.label_names == ["x", "y"]
        assert dataset.to_scipy()[1].toarray().tolist() == [[1, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize("format", [*TABLES, "svm", "ids", "dask"])
def test_yes_and_no(convert, format):
    for no, keywords in [(-1, {}), (0, {"n_labels": 1}), (0, {"label_names": ["click"]})]:
        dataset = convert(format, [1, 1, 1], [1, no, no], **keywords)
        assert (dataset.n_labels, label_lists(dataset)) == (1, [[0]] * 4 + [[]] * 2)
    assert label_lists(convert(format, [1, 1, 1], [0, 1])) == [[1], [1], [1], [0], [1]]
    for keywords in ({}, {"n_labels": 1}):
        with pytest.raises(daskload.InputError):
            convert(format, [1, 1, 1], [-1, 0], **keywords)


@pytest.mark.parametrize("format", ["csv", "array", "svm"])
def test_zeros_alone_need_a_number_of_labels(convert, format):
    with pytest.raises(daskload.InputError, match="pass n_labels=1"):
        convert(format, [0, 0])
    assert label_lists(convert(format, [0, 0], n_labels=1)) == [[], []]
    assert label_lists(convert(format, [0, 0], n_labels=2)) == [[0], [0]]
    assert label_lists(convert(format, [0, 0], n_labels=1, label_base=0)) == [[0], [0]]


@pytest.mark.parametrize("format", TABLES)
@pytest.mark.parametrize("other", [2, -1])
def test_one_label_refuses_another_number_long_after_a_zero(convert, format, other):
    with pytest.raises(daskload.InputError, match="found"):
        convert(format, [0, 1, 0], [1, 0, other], n_labels=1)


@pytest.mark.parametrize("format", ["csv", "parquet", "h5ad"])
def test_a_target_is_a_field_or_a_dense_label(convert, format):
    with pytest.raises(daskload.InputError, match=r"row 1 .*fields=\['y'\].*\{'dense': 'y'\}"):
        convert(format, [2, 0.5])
    as_field = convert(format, [2, 0.5], fields=["y"], label_columns=None)
    assert as_field.table("y")["y"].to_pylist() == [2, 0.5]
    as_label = convert(format, [35, 62], label_columns={"dense": "y"})
    assert as_label.to_scipy()[1].toarray().tolist() == [[35], [62]]


def test_names_that_look_like_numbers(convert):
    with pytest.raises(daskload.InputError, match=r"holds 'X'.*label_names="):
        convert("csv", ["2", "1", "X"])
    assert label_lists(convert("csv", ["2", "1", "X"], label_names=["X", "1", "2"])) == [
        [2],
        [1],
        [0],
    ]
    assert label_lists(convert("csv", [0, 2], label_names=["a", "b", "c"])) == [[0], [2]]
    with pytest.raises(daskload.InputError, match=r"text in .*1\.parquet but numbers in"):
        convert("parquet", [1], ["a"])


def test_a_file_with_a_name_on_each_line(tmp_path):
    (path := tmp_path / "y.txt").write_text("cat\ndog\ncat\n")
    with pytest.raises(daskload.InputError, match='label_format="csv"'):
        daskload.convert(np.eye(3), tmp_path / "out", labels=path)
    dataset = daskload.convert(np.eye(3), tmp_path / "out", labels=path, label_format="csv")
    assert (dataset.label_names, label_lists(dataset)) == (["cat", "dog"], [[0], [1], [0]])


@pytest.mark.parametrize(
    "text",
    [
        "a\nb, c\n",
        "a\rb, c\r",
        '\ufeff"a"\r\n"b, c"\r\n\r\n',
        "name\na\nb, c",
        '"x"\n"a"\n"b, c"\n',
    ],
)
def test_names_from_a_file(tmp_path, text):
    (path := tmp_path / "names.txt").write_bytes(text.encode())
    dataset = daskload.convert(
        np.eye(2), tmp_path / "out", labels=np.eye(2), feature_names=path, label_names=path
    )
    assert dataset.feature_names == dataset.label_names == ["a", "b, c"]


def test_names_give_the_width_and_are_part_of_the_request(tmp_path):
    (source := tmp_path / "x.svm").write_text("0 1:1\n")
    (names := tmp_path / "names.txt").write_text("word\nof\nmouth\n")
    flags = ["convert", str(source), str(tmp_path / "out"), "--feature-names", str(names)]
    flags += ["--label-names", str(names), "--n-labels", "3"]
    assert "On the command line: --n-features" in CliRunner().invoke(main, flags).output
    assert CliRunner().invoke(main, [*flags, "--n-features", "3"]).exit_code == 0
    assert daskload.open_dataset(tmp_path / "out").feature_names == ["word", "of", "mouth"]
    given = {"feature_names": np.array(["a", "b"]), "label_names": pd.Index(["x", "y", "z"])}
    assert daskload.convert(source, tmp_path / "two", **given).to_scipy()[1].shape == (1, 3)
    assert daskload.convert(source, tmp_path / "two", **given).n_features == 2
    with pytest.raises(daskload.DatasetError, match="its feature_names was"):
        daskload.convert(source, tmp_path / "two", **given | {"feature_names": ["b", "a"]})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"feature_names": ["a"]}, "1 names, and .* has 2 columns"),
        ({"feature_names": ["a", "b", "c"]}, "3 names, and .* has 2 columns"),
        ({"feature_names": {"a": 0, "b": 1}}, "not a dict"),
        ({"feature_names": "a\n\nb\n"}, "line 2 .*Give each line a name"),
        ({"feature_names": "a\t1\nb\t2\n"}, "several columns"),
        ({"label_names": ["a"]}, "has no labels"),
        ({"label_names": ["a", "a"], "labels": [0, 1]}, "'a' twice"),
        ({"label_names": ["a", "b"], "labels": [0, 2]}, "from 0 to 1"),
        ({"label_names": ["no", "yes"], "labels": [-1, 1]}, "2 names, and .* has 1 columns"),
    ],
)
def test_names_that_do_not_fit(tmp_path, keywords, message):
    if isinstance(text := keywords.get("feature_names"), str):
        (path := tmp_path / "names").write_text(text)
        keywords = {"feature_names": path}
    with pytest.raises((ValueError, TypeError), match=message):
        daskload.convert(np.eye(2), tmp_path / "out", **keywords)


@pytest.mark.parametrize("name", ["cells.csv", "genes.csv", "cells.h5ad"])
def test_labels_whose_rows_are_named_in_another_order(tmp_path, name):
    counts = pd.DataFrame(np.eye(3), ["p", "q", "r"], ["a", "b", "c"])
    counts.to_csv(tmp_path / "cells.csv")
    counts.T.to_csv(tmp_path / "genes.csv")
    anndata.AnnData(counts).write_h5ad(tmp_path / "cells.h5ad")
    types = pd.DataFrame({"type": ["T", "B", "NK"]}, counts.index)
    keywords = {"labels": tmp_path / "y.csv", "label_columns": "type", "overwrite": True}
    keywords["transpose"] = name == "genes.csv"
    types.sort_values("type").to_csv(tmp_path / "y.csv")
    with pytest.raises(daskload.InputError, match=r"another order: row 0 .*'q', and not 'p'"):
        daskload.convert(tmp_path / name, tmp_path / "out", **keywords)
    for table in (types, types.rename(str.upper)):
        table.to_csv(tmp_path / "y.csv")
        dataset = daskload.convert(tmp_path / name, tmp_path / "out", **keywords)
        assert label_lists(dataset) == [[2], [0], [1]]
