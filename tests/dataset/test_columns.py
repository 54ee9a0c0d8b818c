"""What columns and labels mean: through widening, transforms and mixtures."""

from copy import deepcopy

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from formats.test_tenx import write_folder
from helpers import label_lists

import daskload
from daskload.steps import DropRareLabels, HashFeatures, Log1p, SelectFeatures, Tfidf

REVERSE = SelectFeatures(np.arange(60)[::-1])


def padded(X):
    return sp.hstack([X, 0 * X])


@pytest.fixture
def after(dataset, tmp_path_factory):
    def transformed(steps):
        rows = dataset
        for step in steps:
            rows = daskload.transform(rows, tmp_path_factory.mktemp("step"), [deepcopy(step)])
        return rows

    return transformed


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], [REVERSE]),
        ([], [REVERSE, Log1p()]),
        ([], [HashFeatures(60)]),
        ([Log1p()], [HashFeatures(60), Tfidf()]),
        ([HashFeatures(60)], [HashFeatures(60, alternate_sign=False)]),
        ([HashFeatures(60)], [HashFeatures(60), REVERSE]),
        ([], [Tfidf()]),
        ([HashFeatures(9)], [HashFeatures(9), Tfidf()]),
        ([], [SelectFeatures(range(30)), padded]),
    ],
    ids=lambda steps: " ".join(getattr(step, "__name__", None) or repr(step) for step in steps),
)
def test_columns_that_mean_other_things_are_not_mixed(after, ours, theirs):
    pair = [after(ours), after(theirs)]
    for datasets in (pair, pair[::-1]):
        with pytest.raises(ValueError, match="does not mean the same as"):
            daskload.mix(datasets)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], [REVERSE, REVERSE]),
        ([Tfidf()], [Tfidf()]),
        ([HashFeatures(9), Tfidf()], [HashFeatures(9), Tfidf()]),
        ([SelectFeatures(range(30)), padded], [SelectFeatures(range(30)), padded]),
    ],
    ids=["reversed twice", "scaled alike", "hashed alike", "padded by a function"],
)
def test_columns_that_may_mean_the_same_are_mixed(after, ours, theirs):
    assert len(daskload.mix([after(ours), after(theirs)])) == 2000


def test_steps_fitted_after_a_transform_know_their_columns(after, tmp_path):
    with pytest.raises(daskload.InputError, match="differs in its source_features"):
        daskload.transform(after([REVERSE, Log1p()]), tmp_path, after([Log1p(), Tfidf()]).steps)


def test_widening_gives_the_added_features_names(tmp_path):
    write_folder(tmp_path / "run", 9, is_new=True)
    wide = daskload.convert(tmp_path / "run", tmp_path / "wide", n_features=5)
    scaled = daskload.transform(wide, tmp_path / "scaled", [Tfidf()])
    assert wide.feature_names == scaled.feature_names == ["MT-1", "Ä2", "B", "#3", "#4"]
    chosen = daskload.transform(scaled, tmp_path / "chosen", [SelectFeatures([4, 2])])
    assert (chosen.feature_names, chosen.feature_ids) == (["#4", "B"], ["#4", "id3"])
    daskload.export(wide, tmp_path / "cells.zarr", "zarr")
    assert list(anndata.read_zarr(tmp_path / "cells.zarr").var_names) == wide.feature_names


def test_widening_gives_the_added_labels_names(tmp_path):
    obs = pd.DataFrame({"kind": ["T", "B", "T"]}, index=list("abc"))
    anndata.AnnData(np.eye(3), obs).write_h5ad(path := tmp_path / "cells.h5ad")
    wide = daskload.convert(path, tmp_path / "wide", label_columns="kind", n_labels=3)
    assert daskload.transform(wide, tmp_path / "log", [Log1p()]).label_names == ["B", "T", "#2"]
    assert daskload.transform(wide, tmp_path / "common", [DropRareLabels(2)]).label_names == ["T"]


@pytest.mark.parametrize("entries", ["1\n1 1 123456789", "2\n1 1 16777216\n1 1 1", None])
def test_a_label_that_float32_would_round_is_refused_with_a_cure_that_works(tmp_path, entries):
    def convert(field):
        path = tmp_path / f"{field}.mtx"
        path.write_text(f"%%MatrixMarket matrix coordinate {field} general\n1 1 {entries}\n")
        array = np.array([[123456789]], "int64" if field == "integer" else "float64")
        labels = path if entries else array
        return daskload.convert(np.eye(1), tmp_path / "out", labels=labels, dtype="float64")

    with pytest.raises(daskload.InputError, match=r"always float32.*as reals") as caught:
        convert("integer")
    assert "dtype=" not in str(caught.value)
    assert convert("real").to_scipy()[1].data[0] in (123456792, 16777216)


@pytest.mark.parametrize("form", ["array", "csv", "parquet", "svm"])
def test_a_column_of_zeros_as_labels_needs_their_number(tmp_path, recwarn, form):
    table, path = pd.DataFrame({"a": [1, 2], "y": [0, 0]}), tmp_path / f"day.{form}"
    table.to_csv(tmp_path / "day.csv", index=False)
    table.to_parquet(tmp_path / "day.parquet")
    (tmp_path / "day.svm").write_text("0 1:1\n0 1:2\n")
    keywords = {"array": {"labels": table.y}, "svm": {}}.get(
        form, {"columns": "a", "label_columns": "y"}
    )
    source = np.eye(2) if form == "array" else path
    with pytest.raises(daskload.InputError, match=r"all alike.*n_labels="):
        daskload.convert(source, tmp_path / "one", **keywords)
    assert daskload.convert(source, tmp_path / "two", n_labels=2, **keywords).n_labels == 2
    column = daskload.convert(np.eye(2), tmp_path / "column", labels=table[["y"]])
    assert (label_lists(column), len(recwarn)) == ([[], []], 0)


def test_so_does_one_in_place_but_not_a_list_of_ids(tmp_path):
    pd.DataFrame({"a": [1, 2], "y": [0, 0], "ids": [[0], [0]]}).to_parquet(
        path := tmp_path / "t.pq"
    )
    with pytest.raises(daskload.InputError, match=r"all alike.*n_labels="):
        daskload.open_parquet(path, columns="a", label_columns="y")
    listed = daskload.convert(path, tmp_path / "out", columns="a", label_columns={"indices": "ids"})
    assert label_lists(listed) == [[0], [0]]
