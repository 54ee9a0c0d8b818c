"""HDF5 files that keep arrays in other files, or compress them with a plugin."""

import gzip
import subprocess
import sys

import anndata
import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_same, python
from servers import Files, serving

import daskload

COUNTS = np.arange(1, 13, dtype="float32").reshape(4, 3)


def write_cells(path, matrix):
    anndata.AnnData(matrix, layers={"other": matrix * 2}).write_h5ad(path)
    return path


def link_matrix(file):
    del file["X"]
    file["X"] = h5py.ExternalLink("counts.h5ad", "layers/other")


def link_by_way_of_a_soft_link(file):
    del file["X"]
    file["uns/elsewhere"] = h5py.ExternalLink("counts.h5ad", "layers")
    file["X"] = h5py.SoftLink("/uns/elsewhere/other")


def make_virtual(file):
    path = "X/data" if isinstance(file["X"], h5py.Group) else "X"
    shape, attributes = file[path].shape, dict(file[path].attrs)
    layout = h5py.VirtualLayout(shape, "float32")
    layout[:] = h5py.VirtualSource("counts.h5ad", path.replace("X", "layers/other"), shape)
    del file[path]
    file.create_virtual_dataset(path, layout).attrs.update(attributes)


@pytest.fixture(params=[link_matrix, link_by_way_of_a_soft_link, make_virtual])
def edit(request):
    return request.param


def write_linked(folder, edit, layout=np.array):
    write_cells(folder / "counts.h5ad", layout(COUNTS))
    with h5py.File(write_cells(folder / "cells.h5ad", layout(COUNTS + 100)), "r+") as file:
        edit(file)
    return folder / "cells.h5ad"


@pytest.mark.parametrize("layout", [np.array, sp.csr_matrix])
def test_arrays_in_other_files_are_read_as_anndata_does(tmp_path, edit, layout):
    file = write_linked(tmp_path, edit, layout)
    matrix = daskload.convert(file, tmp_path / "out").to_scipy()[0]
    assert_same(matrix, anndata.read_h5ad(file).X)
    assert_same(matrix, COUNTS * 2)


def test_a_rerun_sees_that_the_other_file_has_changed(tmp_path, edit):
    file = write_linked(tmp_path, edit).rename(tmp_path / "cells.h5")
    daskload.convert(file, tmp_path / "out")
    daskload.convert(file, tmp_path / "out")
    write_cells(tmp_path / "counts.h5ad", COUNTS + 1)
    with pytest.raises(daskload.DatasetError, match="overwrite=True"):
        daskload.convert(file, tmp_path / "out")


def test_a_file_that_cannot_be_reached_is_refused_only_if_it_is_needed(tmp_path, edit):
    file = write_linked(tmp_path, edit)
    (packed := tmp_path / "cells.h5ad.gz").write_bytes(gzip.compress(file.read_bytes()))
    (tmp_path / "counts.h5ad").unlink()
    for source, problem in ((file, "not there.*beside"), (packed, "plain file on a local disk")):
        with pytest.raises(daskload.InputError, match=problem):
            daskload.convert(source, tmp_path / "out")
        layer = daskload.convert(source, tmp_path / f"{source.name}-layer", columns="layers/other")
        assert_same(layer.to_scipy()[0], (COUNTS + 100) * 2)


@pytest.mark.slow
def test_compression_by_plugins(tmp_path):
    """In a new process, since this one has loaded the plugins in order to write."""
    matrix = np.ones((300, 3), "float32")
    for name, filter in (("zstd", hdf5plugin.Zstd()), ("blosc", hdf5plugin.Blosc())):
        with h5py.File(write_cells(tmp_path / f"{name}.h5ad", matrix), "r+") as file:
            del file["X"]
            file.create_dataset("X", data=matrix, **filter)
    command = [sys.executable, "-m", "daskload", "convert", tmp_path / "*.h5ad", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_same(daskload.open_dataset(tmp_path / "out").to_scipy()[0], np.vstack([matrix] * 2))


def test_a_filter_that_nobody_knows_is_named(tmp_path):
    with h5py.File(write_cells(tmp_path / "cells.h5ad", COUNTS), "r+") as file:
        del file["X"]
        unknown = {"compression": 300, "allow_unknown_filter": True, "chunks": COUNTS.shape}
        array = file.create_dataset("X", COUNTS.shape, "float32", **unknown)
        array.id.write_direct_chunk((0, 0), b"packed")
    with pytest.raises(daskload.InputError, match=r"/X .* filter 300.*HDF5_PLUGIN_PATH"):
        daskload.convert(tmp_path / "cells.h5ad", tmp_path / "out")


@pytest.mark.integration
def test_collecting_an_h5py_object_on_a_requests_thread_cannot_deadlock(tmp_path):
    """h5py's lock is held while the request runs, and freeing any h5py object takes it."""
    anndata.AnnData(sp.csr_matrix(np.eye(3, dtype="f4"))).write_h5ad(tmp_path / "a.h5ad")
    script = """
import gc, sys, h5py, daskload
from daskload.storage.filesystems.objects import Web

file, read_range = h5py.File(sys.argv[1]), Web.read_range
cycles = [[file["X"]] for _ in range(200)]
for cycle in cycles:
    cycle.append(cycle)
del cycle

def making_garbage(*arguments):
    del cycles[-1:]
    if gc.isenabled():
        gc.collect()  # as any allocation may
    return read_range(*arguments)

Web.read_range = making_garbage
print(len(daskload.convert(sys.argv[2], sys.argv[3])), gc.isenabled())
"""
    with serving(Files, tmp_path) as server:
        arguments = tmp_path / "a.h5ad", f"http://{server.address}/a.h5ad", tmp_path / "out"
        assert python("-c", script, *arguments, timeout=120).stdout == "3 True\n"
