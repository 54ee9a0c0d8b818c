"""Taking, selecting and splitting the rows of one dataset."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, flat, row_ids
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload


@settings(max_examples=25)
@given(st.lists(st.integers(0, 999), max_size=30))
def test_take_and_select(dataset, source, rows):
    features, labels = dataset.take(rows)
    assert_same(features, source.features[rows])
    assert_same(labels, source.labels[rows])
    view, members = pickle.loads(pickle.dumps(dataset.select(rows))), sorted(set(rows))
    assert (len(view), view.row_ids.tolist()) == (len(members), members)
    assert_same(view.to_scipy()[0], source.features[members])
    assert sorted(flat(row_ids(daskload.batches(view, 4)))) == members


def test_masks_cover_the_view_or_the_source(dataset):
    view = dataset.select(np.arange(1000) % 250 == 0)
    assert view.select([True, False, False, True]).row_ids.tolist() == [0, 750]
    assert view.select(np.arange(1000) > 400).row_ids.tolist() == [500, 750]


def test_rows_that_are_not_there(dataset):
    for holder, row in [(dataset, 1000), (dataset, -1), (dataset.select([5]), 6)]:
        for method in (holder.take, holder.select):
            with pytest.raises(IndexError, match=f"Row {row} is not in"):
                method([row])
    with pytest.raises(TypeError, match="integers"):
        dataset.take([0.5])
    for mask in ([True], np.arange(1000) % 2):
        with pytest.raises(ValueError, match="mask"):
            dataset.select(mask)


def test_splits_are_exact_and_ignore_the_write_shuffle(dataset, source, tmp_path):
    def members(whole, seed):
        train, valid = whole.split([0.9, 0.1], seed=seed)
        return [piece.row_ids.tolist() for piece in (valid, *train.split([1 / 3] * 3, seed=seed))]

    pieces = members(dataset, 0)
    assert list(map(len, pieces)) == [100, 300, 300, 300]
    assert sorted(flat(pieces)) == list(range(1000))
    assert members(source.convert(tmp_path, seed=5), 0) == pieces != members(dataset, 1)
    assert list(map(len, dataset.split([999, 1, 0]))) == [999, 1, 0]


@pytest.mark.parametrize("shares", [[0.5, 0.4], [1.5, -0.5], [10, 20], [], 0.9])
def test_bad_shares(dataset, shares):
    with pytest.raises(ValueError, match="sum to 1"):
        dataset.split(shares)


def test_a_dataset_without_labels_or_names(tmp_path):
    dataset = daskload.convert(np.eye(2), tmp_path, dtype=np.int64)
    features, labels = dataset.to_scipy()
    assert features.dtype == dataset.dtype == np.int64
    assert [labels, dataset.n_labels, dataset.feature_names, dataset.row_names] == [None] * 4


@pytest.mark.parametrize("stratify", ["no such field", "False", [0, 1] * 500, np.arange(1000)])
def test_a_split_is_stratified_by_the_labels_or_refused(dataset, stratify):
    with pytest.raises(ValueError, match='stratify must be True, "labels" or False'):
        dataset.split([0.5, 0.5], stratify=stratify)
    by_name, by_flag = (dataset.split([0.5, 0.5], stratify=s)[0] for s in ("labels", True))
    assert by_name.row_ids.tolist() == by_flag.row_ids.tolist()


@pytest.mark.parametrize("index", [[0, 1, 2, 3], ["AC-1", "AG-1", "AT-1", "CC-1"]])
def test_a_sorted_series_is_not_matched_by_position(tmp_path, index):
    frame = pd.DataFrame({"x": [3.0, 1, 4, 2], "y": [1, 0, 0, 0]}, index)
    cells = anndata.AnnData(frame[["x"]].to_numpy(), frame[[]].set_axis(list(map(str, index))))
    cells.write_h5ad(tmp_path / "cells.h5ad")
    dataset, y = (
        daskload.convert(tmp_path / "cells.h5ad", tmp_path / "data"),
        frame.sort_values("x").y,
    )
    with pytest.raises(ValueError, match="index of the mask is in another order"):
        dataset.select(y > 0)
    with pytest.raises(ValueError, match="index of weights is in another order"):
        daskload.batches(dataset, 4, weights=y)
    with pytest.raises(ValueError, match="index of the source in another order"):
        daskload.convert(frame[["x"]], tmp_path / "labelled", labels=y)
    y = y.loc[frame.index]
    assert dataset.select(y > 0).row_ids.tolist() == [0]
    assert next(iter(daskload.batches(dataset, 4, weights=y))).row_ids.tolist() == [0] * 4
    assert dataset.select(pd.concat([y[:2].reset_index(drop=True)] * 2) > 0).row_ids.tolist() == [
        0,
        2,
    ]
