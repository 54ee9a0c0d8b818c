"""A format is found by its module alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_same, random_matrix

import daskload
from daskload.formats import arrays, registry, tfrecord
from daskload.formats.registry import export_named, readable_formats
from daskload.formats.source import Chunk, Entries, Format, Shape, Source


def test_an_export_is_found_by_its_name():
    assert export_named("tfrecord") is tfrecord.EXPORTS[0]
    with pytest.raises(ValueError, match=r"format must be one of h5ad, mtx, .*zarr; not 'csv'"):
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


@pytest.mark.parametrize("given", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_formats_values_are_cast_or_refused_and_never_misread(
    tmp_path, monkeypatch, given, dtype
):
    class Piece:
        n_bytes = 1

        def read(self):
            entries = Entries(np.array([0, 1]), np.array([1, 0]), np.array([3, 4], given))
            yield Chunk({"features": entries}, done=1)

    def open_files(files, reading):
        return [Source("mine", 2, {"features": Shape(2, has_values=True, dtype=dtype)}, [Piece()])]

    mine = Format("mine", (".mine",), open_files)
    monkeypatch.setitem(registry.readable_formats(), "mine", mine)
    (tmp_path / "a.mine").write_text("-")
    convert = partial(daskload.convert, tmp_path / "a.mine", tmp_path / "out", dtype=dtype)
    if dtype == "int64" and "float" in given:
        with pytest.raises(TypeError, match="Cannot cast"):
            convert()
    else:
        assert convert().to_scipy()[0].toarray().tolist() == [[0, 3], [4, 0]]
