"""Memory follows the data. These count allocations, which are the same on every machine."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import dense, row_ids
from released.behaviour import write_long

import daskload
from daskload import steps
from daskload.core.arrays import summed

SIZES = 2**21, 2**22


def allocated(work):
    work()  # loads its kernels
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def wide(folder, width):
    cells = [0, 1, 2, 3, 3], [0, width - 1, 5, 0, width - 1]
    matrix = sp.coo_array(([1, 2, 3, 4, 5], cells), shape=(4, width))
    return daskload.convert(matrix, folder, labels=matrix.sign())


def test_a_transform_keeps_nothing_for_each_column(tmp_path):
    dataset = wide(tmp_path / "wide", 2**25)

    def transform():
        first = daskload.transform(dataset, tmp_path / "log", [steps.Log1p()], overwrite=True)
        return daskload.transform(
            first, tmp_path / "two", [steps.SelectFeatures([5, 0])], overwrite=True
        )

    assert allocated(transform) < 2**22
    assert sum(path.stat().st_size for path in Path(tmp_path / "log").iterdir()) < 9999
    assert transform().source_features.tolist() == [5, 0]


def test_columns_and_labels_far_too_many_to_list(tmp_path):
    dataset = wide(tmp_path / "wide", 2**40)
    ends = daskload.transform(dataset, tmp_path / "ends", [steps.SelectFeatures([2**40 - 1, 0, 0])])
    assert dense(ends) == [[0, 1, 1], [2, 0, 0], [0, 0, 0], [5, 4, 4]]
    assert ends.source_features.tolist() == [2**40 - 1, 0, 0]
    assert (dataset.source_features, dataset.source_labels) == (None, None)
    np.testing.assert_allclose(daskload.balanced_weights(dataset, power=1), [0.8, 0.8, 1.6, 0.8])
    narrow = wide(tmp_path / "narrow", 7)
    for seed in range(5):
        ours, expected = (
            each.split([2, 2], seed=seed, stratify=True) for each in (dataset, narrow)
        )
        assert row_ids(ours) == row_ids(expected)


@pytest.mark.parametrize("scale", [2.0**1022, 2.0**-1074])
def test_only_the_ratios_of_weights_matter(dataset, scale):
    weights, pair = np.arange(1000) % 4, dataset.split([0.5, 0.5])

    def epoch(scale):
        mixed = daskload.mix(pair, np.array([2, 3]) * scale)
        return [row_ids(daskload.batches(d, 99, weights=weights * scale)) for d in (dataset, mixed)]

    assert epoch(scale) == epoch(1)


@pytest.mark.parametrize("length", [0, 5, 2**18 + 1, 3_000_001])
def test_a_sum_in_chunks_is_numpys_to_the_last_bit(length):
    values = np.random.default_rng(length).random(length) ** 3
    assert summed(values.__getitem__, length) == values.sum()


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return [write_long(tmp_path_factory.mktemp("long"), n_rows) for n_rows in SIZES]


USES = {
    "epoch_rows": (2, lambda rows, _: daskload.batches(rows, 9, epoch_rows=9)),
    "shares": (2, lambda rows, _: daskload.batches(daskload.mix([rows], [1]), 9)),
    "weights": (6, lambda rows, weights: daskload.batches(rows, 9, weights=weights)),
    "balanced_weights": (16, lambda rows, _: daskload.balanced_weights(rows)),
    "stratify": (20, lambda rows, _: rows.split([0.9, 0.1], stratify=True)),
}


@pytest.mark.parametrize("name", USES)
def test_each_further_row_takes_a_few_bytes(long, monkeypatch, name):
    monkeypatch.setattr("daskload.storage.segment.Segment.default_threads", 1)
    (most, use), weights = USES[name], np.ones(max(SIZES), np.float32)
    small, large = (allocated(lambda d=d: use(d, weights[: len(d)])) for d in long)
    assert (large - small) / (SIZES[1] - SIZES[0]) < most


def test_shuffling_short_rows_takes_nothing_for_each_row_of_the_buffer(long):
    def first_batch():
        return next(iter(daskload.batches(long[0], 16)))

    assert allocated(first_batch) < len(long[0])
