"""Windows and tasks follow the bytes that a view or its weights touch."""

import shutil

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import ROOT, flat, parts_of, row_ids

import daskload
from daskload.loading import windows

N_ROWS, BUFFER_BYTES = 40_000, 2**19
IS_LONG = np.arange(N_ROWS) % 200 == 0


def skewed_matrix():
    lengths = np.where(IS_LONG, 2000, 2)
    offsets = np.cumsum([0, *lengths])
    indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    return sp.csr_array((np.ones(len(indices), np.float32), indices, offsets))


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return daskload.convert(
        skewed_matrix(), tmp_path_factory.mktemp("skewed"), row_group_bytes=2**17
    )


@pytest.fixture
def window_bytes(monkeypatch):
    sizes, make = [], windows.ShuffledWindow

    def measured(window, read, order):
        sizes.append(read.numbered(np.arange(len(window.places))).rows.take().n_bytes)
        return make(window, read, order)

    monkeypatch.setattr(windows, "ShuffledWindow", measured)
    return sizes


def test_a_view_of_the_long_rows_fits_the_buffer(skewed, window_bytes):
    batches = daskload.batches(skewed.select(IS_LONG), 10, buffer_bytes=BUFFER_BYTES)
    assert sorted(flat(row_ids(batches))) == list(np.flatnonzero(IS_LONG))
    assert BUFFER_BYTES / 2 < max(window_bytes) <= BUFFER_BYTES


def test_weights_that_favour_the_long_rows_fit_the_buffer(skewed, window_bytes):
    loader = daskload.batches(skewed, 100, weights=IS_LONG, epoch_rows=6000, buffer_bytes=2**21)
    counts = np.bincount(flat(row_ids(loader)), minlength=N_ROWS)
    assert abs(counts - 30 * IS_LONG).max() <= 2
    assert 2**20 < max(window_bytes) <= 2**21


def test_tasks_fit_their_budget(skewed, tmp_path, monkeypatch):
    monkeypatch.setattr("daskload.jobs.transform.job._PART_BYTES", BUFFER_BYTES)
    result = daskload.transform(skewed.select(IS_LONG), tmp_path, [])
    assert len(parts_of(result)) > 200 * 2000 * 8 / BUFFER_BYTES


def test_format_1_warns_once_and_its_cure_works(tmp_path, caplog):
    """The release wrote `skewed_matrix` as the fixture above does."""
    old = daskload.open_dataset(
        shutil.copytree(ROOT / "tests/fixtures/format-1-skewed", tmp_path / "old")
    )
    list(daskload.batches(old, 100, buffer_bytes=BUFFER_BYTES))
    assert not caplog.text
    loader = daskload.batches(old.select(IS_LONG), 10, buffer_bytes=BUFFER_BYTES)
    assert len(flat(row_ids([*loader, *loader]))) == 400
    assert caplog.text.count("daskload.transform(dataset, dest, [])") == 1
    caplog.clear()
    new = daskload.transform(old, tmp_path / "new", [])
    list(daskload.batches(new.select(IS_LONG), 10, buffer_bytes=BUFFER_BYTES))
    assert not caplog.text
