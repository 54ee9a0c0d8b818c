"""Exports through their real readers, AnnData as a source, and our Parquet in other tools."""

import io
import tarfile

import anndata
import dask.dataframe
import duckdb
import numpy as np
import pandas as pd
import polars
import pytest
import scipy.io
import scipy.sparse as sp
import tensorstore
import webdataset
from click.testing import CliRunner
from helpers import (
    SMALL,
    assert_exported,
    assert_same,
    from_rows,
    label_lists,
    python,
    snapshot,
)
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import daskload
from daskload.cli.main import main
from daskload.formats.anndata import zarr_writer as zarr_export
from daskload.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Writing zarr v2")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module in "rows", "folder":
        monkeypatch.setattr(f"daskload.jobs.export.{module}.PIECE_BYTES", 30_000)
    monkeypatch.setattr(zarr_export, "_CHUNK_ITEMS", 3001)


def read_mtx(files, dataset):
    matrices = [sp.csr_array(scipy.io.mmread(file)) for file in files if file.endswith(".mtx")]
    is_view = files[-1].endswith("row_ids.txt")
    return np.loadtxt(files[-1], int) if is_view else np.arange(len(dataset)), *matrices


def read_svmlight(files, dataset):
    with open(files[0], "rb") as file:
        if is_xc := files[0].endswith("xc"):
            assert (
                file.readline().decode()
                == f"{len(dataset)} {dataset.n_features} {dataset.n_labels}\n"
            )
        text = io.BytesIO(file.read())
    features, labels = load_svmlight_file(
        text, n_features=dataset.n_features, multilabel=True, zero_based=is_xc
    )
    if np.diff(dataset.to_scipy()[0].indptr).min() == 0:
        features.eliminate_zeros()  # which stand in for empty rows
    return (
        np.loadtxt(files[1], int),
        features,
        from_rows(labels, map(np.ones_like, labels), dataset.n_labels),
    )


def read_zarr(files, dataset):
    store = files[0].removesuffix("zarr.json")
    data = anndata.read_zarr(store)
    for name in ("data", "indices", "indptr"):
        array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{store}X/{name}"}).result()
        np.testing.assert_array_equal(array.read().result(), getattr(data.X, name))
    assert list(data.obs_names) == list(map(str, data.obs.row_id))
    return data.obs.row_id.to_numpy(), data.X, data.obsm["labels"]


def read_webdataset(files, dataset):
    samples = list(webdataset.WebDataset(files, shardshuffle=False).decode())
    assert [int(sample["__key__"]) for sample in samples] == [
        sample["npz"]["row_id"][0] for sample in samples
    ]
    with tarfile.open(files[0], "r:") as shard:  # uncompressed, and as tar itself reads it
        assert shard.getnames()[0] == samples[0]["__key__"] + ".npz"
    matrices = (
        from_rows(
            *(
                [sample["npz"][f"{kind}_{part}"] for sample in samples]
                for part in ("indices", "values")
            ),
            width,
        )
        for kind, width in (("feature", dataset.n_features), ("label", dataset.n_labels))
    )
    return [int(sample["__key__"]) for sample in samples], *matrices


READERS = {
    "mtx": read_mtx,
    "svmlight": read_svmlight,
    "xc": read_svmlight,
    "zarr": read_zarr,
    "webdataset": read_webdataset,
}


@pytest.mark.parametrize("format", READERS)
def test_round_trips(exportable, tmp_path, format):
    assert_exported(
        exportable, *READERS[format](daskload.export(exportable, tmp_path, format), exportable)
    )


@pytest.mark.parametrize("format", ["mtx", "zarr"])
def test_integers_and_weights_come_back_through_convert(tmp_path, format):
    features, labels = np.array([[2**62 + 1, 0], [0, -3]]), np.array([[0.1, 0], [0, 1]], np.float32)
    dataset = daskload.convert(
        features, tmp_path / "in", labels=labels, dtype="int64", shuffle=False
    )
    files = daskload.export(dataset, tmp_path / "out", format)
    path, told = (
        (files[0], {"labels": files[1]})
        if format == "mtx"
        else (tmp_path / "out", {"label_columns": "obsm/labels"})
    )
    for ours, expected in zip(
        daskload.convert(path, tmp_path / "back", dtype="int64", **told).to_scipy(),
        (features, labels),
        strict=True,
    ):
        assert_same(ours, expected)
    with pytest.raises(daskload.InputError, match="only their ids"):
        daskload.export(dataset, tmp_path / "text", "svmlight")


@pytest.mark.parametrize("format", [*READERS, "tfrecord"])
def test_exports_replace_only_their_own_files(dataset, tmp_path, format):
    (tmp_path / "notes").write_text("mine")
    assert (
        CliRunner()
        .invoke(main, ["export", dataset.url, str(tmp_path), "--format", format])
        .exit_code
        == 0
    )
    with pytest.raises(daskload.DatasetError, match="overwrite=True"):
        daskload.export(dataset, tmp_path, format)
    files = daskload.export(dataset.select([]), tmp_path, format, overwrite=True)
    left = {
        str(path) for path in tmp_path.rglob("*") if path.is_file() and "_export-" not in path.name
    }
    assert left == {*files, str(tmp_path / "notes")}


@pytest.mark.integration
def test_a_failed_export_harms_nothing(source, tmp_path, monkeypatch):
    dataset, out = source.convert(tmp_path / "in"), tmp_path / "out"
    daskload.export(dataset, out, "mtx")
    (out / "data.svm").write_text("mine")
    (out / ".zgroup").write_text("{}")
    before = snapshot(out)
    with pytest.raises(daskload.DatasetError, match="did not write it"):
        daskload.export(dataset, out, "svmlight", overwrite=True)
    quota = "import daskload, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    done = python(
        "-B",
        "-c",
        f"{quota}; daskload.export({dataset.url!r}, {str(out)!r}, 'mtx', overwrite=True)",
        check=False,
    )
    assert "disk is full" in done.stderr
    with pytest.raises(daskload.DatasetError, match="zgroup is in the way"):
        daskload.export(dataset, out, "zarr")
    move_to = Location.move_to

    def lose_the_new_labels(file, target):
        if file.path.endswith("-files/labels.mtx"):
            file.remove()
        move_to(file, target)

    monkeypatch.setattr(Location, "move_to", lose_the_new_labels)
    with pytest.raises(daskload.DaskloadError, match="Cannot move"):
        daskload.export(dataset.select([1]), out, "mtx", overwrite=True)
    assert snapshot(out) == before


@pytest.mark.parametrize("layout", [sp.csr_matrix, sp.csc_matrix, sp.csr_array.toarray])
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_as_a_source(source, tmp_path, layout, suffix):
    kinds, path = (
        np.array(["T", "Bé", None], object)[np.arange(1000) % 3],
        tmp_path / f"cells.{suffix}",
    )
    obs = pd.DataFrame(
        {
            "kind": pd.Categorical(kinds),
            "number": np.arange(1000) % 4,
            "own": [f"{n:04d}" for n in range(1000)],
        }
    )
    data = anndata.AnnData(
        layout(source.features),
        obs.rename("cell-é{}".format),
        layers={"doubled": layout(2 * source.features)},
    )
    data.var_names = [f"gene{n}" for n in range(60)]
    getattr(data, f"write_{suffix}")(path)
    dataset = daskload.convert(path, tmp_path / "out", label_columns="kind", **SMALL)
    assert_same(dataset.to_scipy()[0], source.features)
    assert [[dataset.label_names[n] for n in row] for row in label_lists(dataset)] == [
        [k] if k else [] for k in kinds
    ]
    assert (dataset.row_names, dataset.feature_names) == (
        list(data.obs_names),
        list(data.var_names),
    )
    for column, n_classes in (("number", 4), ("own", 1000)):
        other = daskload.convert(
            path, tmp_path / column, columns="layers/doubled", label_columns=column
        )
        assert_same(other.to_scipy()[0], 2 * source.features)
        assert label_lists(other) == [[row % n_classes] for row in range(1000)]
    with pytest.raises(daskload.InputError, match="It has: kind, number, own"):
        daskload.convert(path, tmp_path / "bad", label_columns="type")
    daskload.export(dataset, tmp_path / "again.zarr", "zarr")
    again = anndata.read_zarr(tmp_path / "again.zarr")[data.obs_names]
    assert_same(sp.csr_array(again.X), source.features)
    assert list(again.var_names) == list(data.var_names)


def test_a_missing_library_is_named_with_its_install_command(convert_text, monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "h5py", None)
    with pytest.raises(daskload.DaskloadError, match="pip install h5py"):
        convert_text("", "x.h5ad")


TABLE_READERS = {
    "pandas": pd.read_parquet,
    "dask": lambda url: dask.dataframe.read_parquet(url).compute(scheduler="synchronous"),
    "polars": lambda url: polars.read_parquet(f"{url}/part-*.parquet").to_pandas(),
    "duckdb": lambda url: (
        duckdb.read_parquet(f"{url}/part-*.parquet").arrow().read_all().to_pandas()
    ),
}


@pytest.mark.parametrize("reader", TABLE_READERS)
def test_our_parquet_needs_no_export(dataset, reader):
    with dask.config.set({"dataframe.convert-string": False}):
        table = TABLE_READERS[reader](dataset.url)
    features = from_rows(table.feature_indices, table.feature_values, 60)
    assert_exported(
        dataset,
        table.row_id,
        features,
        from_rows(table.label_indices, map(np.ones_like, table.label_indices), 12),
    )


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_view_in_matrixmarket_has_only_its_rows(source, dataset, tmp_path, is_saved):
    rows = np.arange(7, 1000, 50)
    view = dataset.select(rows)
    view = daskload.save(view, tmp_path / "saved") if is_saved else view
    features, labels, ids = daskload.export(view, tmp_path / "out", "mtx")
    assert np.loadtxt(ids, int).tolist() == rows.tolist()
    assert_same(sp.csr_array(scipy.io.mmread(features), dtype="f4"), source.features[rows])
    assert_same(sp.csr_array(scipy.io.mmread(labels)), source.labels[rows])


@pytest.mark.parametrize("rows", [np.arange(60), np.arange(1, 60, 3)])
def test_svmlight_keeps_targets_and_whole_queries(tmp_path, rows, caplog):
    X, targets, queries = (
        np.arange(1, 121).reshape(60, 2),
        np.arange(60) / 4 - 3,
        np.arange(60) // 7,
    )
    path = str(tmp_path / "ranks.svm")
    dump_svmlight_file(X, targets, path, zero_based=False, query_id=queries)
    dataset = daskload.convert(path, tmp_path / "data", fields=["target", "qid"])
    file, ids = daskload.export(dataset.select(rows), tmp_path / "out", "svmlight")
    assert "are left out" not in caplog.text
    found = load_svmlight_file(file, zero_based=False, query_id=True)
    assert np.loadtxt(ids, int).tolist() == rows.tolist()  # so a query's lines are together
    for ours, theirs in zip((found[0].toarray(), *found[1:]), (X, targets, queries), strict=True):
        assert ours.tolist() == theirs[rows].tolist()
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_no_line_ends_in_a_space(tmp_path):
    """Omikuji refuses such a file."""
    rows = daskload.convert(np.diag([0, 2]), tmp_path / "rows", labels=[1, 0], shuffle=False)
    file, _ = daskload.export(rows, tmp_path / "out", "xc")
    with open(file) as lines:
        assert lines.read() == "2 2 2\n1\n0 1:2\n"
