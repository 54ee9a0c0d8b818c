"""A format is found by its module alone."""

from dataclasses import replace

import pytest
import scipy.sparse as sp
from helpers import assert_same, random_matrix

import daskload
from daskload.formats import arrays, tfrecord
from daskload.formats.registry import export_named, readable_formats


def test_an_export_is_found_by_its_name():
    assert export_named("tfrecord") is tfrecord.EXPORTS[0]
    with pytest.raises(ValueError, match=r"format must be one of mtx, .*zarr; not 'csv'"):
        export_named("csv")


def test_a_new_format_that_is_kept_as_a_folder_is_recognised(tmp_path, monkeypatch):
    def files_in(folder):
        return [folder / name for name in folder.names() if name == "matrix.npz"]

    boxed = replace(arrays.FORMAT, name="boxed", suffixes=(), files_in=files_in)
    monkeypatch.setitem(readable_formats(), boxed.name, boxed)
    matrix = random_matrix(20, 9, per_row=2, seed=0)
    (tmp_path / "box").mkdir()
    sp.save_npz(tmp_path / "box/matrix.npz", matrix)
    assert_same(daskload.convert(tmp_path / "box", tmp_path / "out").to_scipy()[0], matrix)
