"""AnnData of every age, and plain Zarr arrays."""

import shutil
import time
import zipfile

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from field_tables import annotated_cells
from helpers import assert_same, dense, label_lists

import daskload

CELLS = annotated_cells(12, 5)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore:Writing zarr v2")


def write_as_0_7(path):
    CELLS.write_h5ad(path)
    with h5py.File(path, "r+") as file:
        file.attrs.clear()
        file["obs"].attrs["encoding-version"] = "0.1.0"
        for name in ("donor", "cell_type"):
            file.move(f"obs/{name}/categories", f"obs/__categories/{name}")
            file[f"obs/__categories/{name}"].attrs["ordered"] = False
            codes = file.pop(f"obs/{name}/codes")[:]
            del file[f"obs/{name}"]
            file[f"obs/{name}"] = codes
            file[f"obs/{name}"].attrs["categories"] = file[f"obs/__categories/{name}"].ref


def write_as_0_6(path):
    obs, columns = CELLS.obs, {"index": np.array(CELLS.obs_names, "S")}
    with h5py.File(path, "w") as file:
        for name in ("donor", "cell_type"):
            columns[name] = obs[name].cat.codes
            file[f"uns/{name}_categories"] = np.array(obs[name].cat.categories, "S")
        file["obs"] = np.rec.fromarrays(list(columns.values()), names=list(columns))
        file["obsm"] = np.array([(row,) for row in CELLS.obsm["pca"]], [("pca", "f4", 5)])
        for prefix, genes in (("", CELLS.var_names), ("raw.", "raw" + CELLS.var_names)):
            file[f"{prefix}var"] = np.rec.fromarrays([np.array(genes, "S")], names=["index"])
            group = file.create_group(f"{prefix}X")
            group.attrs.update(h5sparse_format="csr", h5sparse_shape=CELLS.shape)
            group.update({part: getattr(CELLS.X, part) for part in ("data", "indices", "indptr")})


def write_zipped(path, inside):
    CELLS.write_zarr(folder := path.parent / "inner.zarr")
    top = (folder, None) if inside else (folder.parent, folder.name)
    shutil.make_archive(str(path.with_suffix("")), "zip", *top)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("0.7.h5ad", write_as_0_7),
        ("0.6.h5ad", write_as_0_6),
        ("renamed.h5", CELLS.write_h5ad),
        ("flat.zarr.zip", lambda path: write_zipped(path, inside=True)),
        ("nested.zarr.zip", lambda path: write_zipped(path, inside=False)),
    ],
)
def test_every_layout_gives_the_same(tmp_path, name, write):
    write(path := tmp_path / name)
    if name.startswith("0."):  # anndata confirms that the imitation is true
        with pytest.warns(anndata.OldFormatWarning) if "7" in name else np.errstate():
            pd.testing.assert_series_equal(
                anndata.read_h5ad(path).obs.donor, CELLS.obs.donor, check_index=False
            )
    fields = {"donor": "donor", "pca": "obsm/pca"}
    dataset = daskload.convert(
        path, tmp_path / "out", label_columns="cell_type", fields=fields, range_bytes=400
    )
    assert_same(dataset.to_scipy()[0], CELLS.X)
    assert (dataset.row_names, dataset.feature_names) == ([*CELLS.obs_names], [*CELLS.var_names])
    assert dataset.label_names == ["T", "B", "NK"]
    assert label_lists(dataset) == [[code] for code in CELLS.obs.cell_type.cat.codes]
    table = dataset.table(["donor", "pca"])
    assert table["donor"].to_pylist() == list(CELLS.obs.donor)
    assert table["pca"].to_pylist() == CELLS.obsm["pca"].tolist()


def test_the_raw_counts_of_an_old_file(tmp_path):
    write_as_0_6(path := tmp_path / "old.h5ad")
    dataset = daskload.convert(path, tmp_path / "out", columns="raw/X")
    assert dataset.feature_names == [f"raw{number}" for number in range(5)]


def test_codes_without_their_categories_are_refused(tmp_path):
    write_as_0_7(path := tmp_path / "old.h5ad")
    with h5py.File(path, "r+") as file:
        file["obs/donor"][5] = 99
    with pytest.raises(daskload.InputError, match="99"):
        daskload.convert(path, tmp_path / "out", fields=["donor"])


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_tables_in_obsm_and_a_missing_x(tmp_path, suffix):
    index = ["p", "q"]
    tags = pd.DataFrame({"CD3": [True, False], "CD8": [0.0, 1.0]}, index)
    cells = anndata.AnnData(
        obs=pd.DataFrame({"dose": pd.Categorical([10, 1]), "flag": [True, False]}, index),
        var=pd.DataFrame(index=pd.CategoricalIndex(["g", "g", "a"])),
        obsm={"tags": tags},
        layers={"counts": sp.csc_matrix([[1.0, 0, 2], [0, 3, 0]])},
    )
    getattr(cells, f"write_{suffix}")(path := tmp_path / f"x.{suffix}")

    def convert(**keywords):
        keywords = {"columns": "layers/counts"} | keywords
        return daskload.convert(path, tmp_path / "out", overwrite=True, **keywords)

    with pytest.raises(daskload.InputError, match=r"no matrix 'X'. Pass columns= .*layers/counts"):
        convert(columns=None)
    dataset = convert(
        label_columns="obsm/tags", fields={"all": "obsm/tags", "one": "obsm/tags/CD8"}
    )
    assert (dense(dataset), dataset.feature_names) == ([[1, 0, 2], [0, 3, 0]], ["g", "g", "a"])
    assert (label_lists(dataset), dataset.label_names) == ([[0], [1]], ["CD3", "CD8"])
    assert dataset.table(["all", "one"]).to_pylist()[1] == {"row_id": 1, "all": [0, 1], "one": 1}
    assert dense(convert(columns="obsm/tags")) == [[1, 0], [0, 1]]
    assert convert(label_columns="dose").label_names == ["1", "10"]
    assert convert(label_columns={"dense": "dose"}).to_scipy()[1].data.tolist() == [10, 1]
    assert label_lists(convert(label_columns="flag")) == [[1], [0]]


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (4, 3), "zarr_format": 2},
        {"chunks": (30, 1)},
        {"chunks": (2, 2), "shards": (8, 4)},
    ],
)
def test_a_plain_zarr_array(tmp_path, layout):
    counts = np.random.default_rng(0).poisson(0.5, (30, 7))
    group = zarr.open_group(tmp_path / "g.zarr", zarr_format=layout.get("zarr_format", 3))
    group.create_array("counts", data=counts, chunks=layout["chunks"], shards=layout.get("shards"))
    with pytest.raises(daskload.InputError, match=r"not AnnData.*\.\.\./counts"):
        daskload.convert(tmp_path / "g.zarr", tmp_path / "out")
    path = tmp_path / "g.zarr/counts"
    assert dense(daskload.convert(path, tmp_path / "out", range_bytes=200)) == counts.tolist()
    assert dense(daskload.convert(path, tmp_path / "t", transpose=True)) == counts.T.tolist()


def test_a_zarr_array_of_three_dimensions(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((2, 2, 2)))
    with pytest.raises(daskload.InputError, match=r"shape \(2, 2, 2\)"):
        daskload.convert(tmp_path / "a.zarr", tmp_path / "out")


@pytest.mark.parametrize("shards", [(8, 6), (4, 6)])
def test_threads_take_turns_in_a_zip_file(tmp_path, monkeypatch, shards):
    """Python 3.12.1 seeks in a member from wherever another thread has left their one file."""
    matrix = np.arange(1, 193, dtype="float32").reshape(32, 6)
    with zarr.storage.ZipStore(file := tmp_path / "x.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=matrix, chunks=(2, 6), shards=shards)
    seek, n_open = zipfile.ZipExtFile.seek, []

    def counting_seek(member, *arguments):
        time.sleep(0.001)  # so that other threads run
        n_open.append(member._fileobj._close.__self__._fileRefCnt - 1)
        return seek(member, *arguments)

    monkeypatch.setattr(zipfile.ZipExtFile, "seek", counting_seek)
    assert dense(daskload.convert(file, tmp_path / "out")) == matrix.tolist()
    assert set(n_open) == {1}
