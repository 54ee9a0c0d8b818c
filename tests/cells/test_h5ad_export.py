"""Exports that anndata reads, with all that is known of cells and genes."""

import anndata
import fsspec
import numpy as np
import pandas as pd
import pytest
import studies
from helpers import dense, python, snapshot

import daskload
from daskload import DatasetError, InputError


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("atlas")
    first, second = (
        studies.as_cellxgene(studies.cells(1, range(50))),
        studies.cells(2, range(10, 60)),
    )
    first.raw.var["length"] = np.arange(50)
    first.raw.var["is_coding"] = np.arange(50) % 2 == 0
    first.raw.var["score"] = np.arange(50) / 2
    first.obs["_age (years)"] = np.arange(90)
    members = [
        daskload.convert(
            studies.written(study, folder / f"{number}.h5ad"),
            folder / str(number),
            columns=counts,
            label_columns="type",
            fields=True,
            row_group_bytes=3000,
        )
        for number, (study, counts) in enumerate([(first, "raw/X"), (second, None)])
    ]
    joined = daskload.concat(members, align="union", keep_fields=True)
    return daskload.add_fields(joined, {"X_pca": np.arange(360.0).reshape(180, 2)})


def read(dataset, path, format, **keywords):
    daskload.export(dataset, path, format, **keywords)
    cells = anndata.read_h5ad(path) if format == "h5ad" else anndata.read_zarr(path)
    return cells if format == "h5ad" else cells[np.argsort(cells.obs["row_id"].to_numpy())]


@pytest.mark.parametrize("format", ["h5ad", "zarr"])
@pytest.mark.parametrize("features", [True, False])
def test_it_has_obs_var_and_embeddings(atlas, tmp_path, format, features):
    view = atlas.where([("donor", "!=", "D1")])
    cells = read(view, tmp_path / "out", format, features=features)
    assert cells.shape == (len(view), 60)
    assert cells.X.toarray().tolist() == dense(view) if features else cells.X is None
    assert list(cells.obs_names) == view.row_names
    table = view.table().to_pandas()
    assert list(cells.obs["donor"]) == list(table["donor"])
    assert "D1" not in cells.obs["donor"].cat.categories
    assert list(cells.obs["label"]) == list(table["type"])
    assert list(cells.uns["label_names"]) == view.label_names
    np.testing.assert_array_equal(cells.obsm["X_pca"], np.stack(table["X_pca"]))
    if format == "h5ad":
        np.testing.assert_array_equal(cells.obs["_age (years)"], table["_age (years)"])

    assert (list(cells.var_names), list(cells.var["gene_ids"])) == (
        view.feature_names,
        view.feature_ids,
    )
    var = cells.var.loc[studies.SYMBOLS]
    assert var["length"].tolist() == [*range(50), *[pd.NA] * 10]
    assert var["is_coding"].tolist() == [True, False] * 25 + [pd.NA] * 10
    np.testing.assert_array_equal(var["score"], [*np.arange(50) / 2, *[np.nan] * 10])
    assert var["feature_name"].dropna().tolist() == list(studies.SYMBOLS[:50])


def test_an_export_converts_to_the_same_dataset(atlas, tmp_path):
    [path] = daskload.export(atlas, tmp_path / "atlas.h5ad", "h5ad")
    assert [each.name for each in tmp_path.iterdir()] == ["atlas.h5ad"]
    again = daskload.convert(path, tmp_path / "again", label_columns="label", fields=True)
    assert dense(again) == dense(atlas)
    assert (again.feature_ids, again.label_names) == (atlas.feature_ids, atlas.label_names)
    assert again.table()["source_row_id"].to_pylist() == atlas.row_ids.tolist()
    assert anndata.read_h5ad(path, backed="r").X[5].toarray().tolist() == dense(atlas)[5:6]


def test_layers_stay_layers(tmp_path):
    study = studies.as_scanpy(studies.cells(0))
    path = studies.written(study, tmp_path / "study.h5ad")
    dataset = daskload.convert(path, tmp_path / "data", fields={"counts": "layers/counts"})
    cells = read(daskload.concat([dataset], align=["G9", "G3"]), tmp_path / "out.h5ad", "h5ad")
    assert (cells.layers["counts"] != study[:, ["G9", "G3"]].layers["counts"]).nnz == 0


def test_a_plain_matrix_with_several_labels_a_row_or_no_rows(dataset, source, tmp_path):
    cells = read(dataset, tmp_path / "all.h5ad", "h5ad")
    assert (source.features != cells.X).nnz == (cells.obsm["labels"] != source.labels).nnz == 0
    assert list(cells.obs.columns) == ["row_id"]
    assert read(dataset.select([]), tmp_path / "none.h5ad", "h5ad").shape == (0, dataset.n_features)


def test_only_an_earlier_export_is_replaced(atlas, tmp_path):
    path = tmp_path / "atlas.h5ad"
    daskload.export(atlas, path, "h5ad")
    with pytest.raises(DatasetError, match=r"earlier export\. Pass overwrite=True"):
        daskload.export(atlas, path, "h5ad")
    cells = read(atlas.select([3]), path, "h5ad", overwrite=True)
    assert len(cells) == 1
    cells.write_h5ad(path)  # as after work in scanpy
    (tmp_path / "notes.h5ad").write_text("notes")
    before = snapshot(tmp_path)
    for name in "atlas.h5ad", "notes.h5ad":
        with pytest.raises(DatasetError, match="daskload did not write it"):
            daskload.export(atlas, tmp_path / name, "h5ad", overwrite=True)
    with pytest.raises(DatasetError, match="is a folder, and h5ad is one file"):
        daskload.export(atlas, tmp_path, "h5ad")
    assert snapshot(tmp_path) == before


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    dataset = daskload.convert(np.eye(2), tmp_path / "data")
    daskload.export(dataset, tmp_path / "out/cells.h5ad", "h5ad")
    before = snapshot(tmp_path / "out")
    dataset = daskload.add_fields(
        dataset, {"note": ["a", "b\0"]}, fields={"note": {"text": "note"}}
    )
    with pytest.raises(InputError, match="cannot hold a value of /obs/note"):
        daskload.export(dataset, tmp_path / "out/cells.h5ad", "h5ad", overwrite=True)
    assert snapshot(tmp_path / "out") == before


def test_on_other_storage(atlas, tmp_path):
    url = f"memory://{tmp_path.name}/atlas.h5ad"
    for overwrite in False, True:
        daskload.export(atlas, url, "h5ad", overwrite=overwrite)
    storage = fsspec.filesystem("memory")
    assert storage.find(tmp_path.name) == [f"/{tmp_path.name}/atlas.h5ad"]
    storage.get(url, str(tmp_path / "fetched.h5ad"))
    assert anndata.read_h5ad(tmp_path / "fetched.h5ad").X.toarray().tolist() == dense(atlas)


@pytest.mark.integration
def test_on_a_cluster_and_from_the_command_line(atlas, tmp_path, client):
    cells = read(atlas, tmp_path / "a.h5ad", "h5ad", scheduler=client, features=False)
    assert list(cells.obs_names) == atlas.row_names
    run = ["-m", "daskload"]
    python(
        *run,
        "convert",
        studies.written(studies.cells(0), tmp_path / "s.h5ad"),
        tmp_path / "s",
        "--field",
        "*",
    )
    python(*run, "export", tmp_path / "s", tmp_path / "b.h5ad", "--format", "h5ad", "--no-features")
    assert list(anndata.read_h5ad(tmp_path / "b.h5ad").obs) == ["row_id", "donor", "type"]


def test_other_formats_need_their_features(atlas, tmp_path):
    with pytest.raises(ValueError, match="features=False is for h5ad and zarr"):
        daskload.export(atlas, tmp_path, "mtx", features=False)


def test_a_column_called_label_does_not_hide_the_labels(tmp_path):
    labels = np.array([[0, 1], [-1, 0], [1, 0]])
    dataset = daskload.convert(np.eye(3), tmp_path / "data", labels=labels, label_names=["a", "b"])
    cells = read(daskload.add_fields(dataset, {"label": [7, 8, 9]}), tmp_path / "a.h5ad", "h5ad")
    assert cells.obs["source_label"].tolist() == [7, 8, 9]
    assert cells.obs["label"].cat.codes.tolist() == [1, -1, 0]
