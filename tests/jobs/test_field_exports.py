"""Exports carry fields, or say which they cannot hold."""

import re

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
import webdataset
from field_tables import FieldTable, annotated_cells
from helpers import SMALL, assert_same, read_mtx

import daskload
from daskload import steps


@pytest.fixture(scope="module")
def table():
    return FieldTable(200)


@pytest.fixture(scope="module")
def rows(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    keywords = table.keywords | SMALL | {"row_group_bytes": 9000}
    dataset = daskload.convert(
        table.write(folder / "in"), folder / "out", fields=table.specs, **keywords
    )
    return dataset.split([0.8, 0.2])[0]


def test_zarr_holds_every_kind(rows, table, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("daskload.formats.anndata.zarr_writer._CHUNK_ITEMS", 128)
    monkeypatch.setattr("daskload.formats.anndata.zarr_writer._CHUNK_BYTES", 1000)
    for module in "rows", "folder":
        monkeypatch.setattr(f"daskload.jobs.export.{module}.PIECE_BYTES", 30_000)
    daskload.export(rows, tmp_path, "zarr")
    sequences = [name for name, field in rows.fields.items() if field.kind == "sequence"]
    assert f"The fields {sequences} are left out" in caplog.text
    cells, fields = anndata.read_zarr(tmp_path), {}
    for name, field in rows.fields.items():
        if field.kind == "category":
            held = set(table.made[name].expected[rows.row_ids])
            assert list(cells.obs[name].cat.categories) == [
                c for c in field.categories if c in held
            ]
            column = cells.obs[name].cat.set_categories(field.categories)
            fields[name] = column.cat.codes.to_numpy("int64")
        elif name not in sequences:
            fields[name] = cells.obsm[name] if field.width else cells.obs[name].to_numpy()
    table.assert_fields(rows.fields, cells.obs["row_id"].to_numpy(), fields)


def test_a_name_never_becomes_a_path(tmp_path, caplog):
    table = {"layers/twin": sp.eye_array(2), "../../up": sp.eye_array(2)}
    dataset = daskload.add_fields(daskload.convert(np.eye(2), tmp_path / "data"), table)
    for format in ("zarr", "mtx", "webdataset"):
        caplog.clear()
        daskload.export(dataset, tmp_path / "out" / format, format)
        assert "'../../up'] are left out" in caplog.text
    assert anndata.read_zarr(tmp_path / "out/zarr").obsm["twin"].nnz == 2
    assert not list(tmp_path.rglob("up*"))


def test_a_layer_stays_with_its_own_genes(tmp_path):
    cells = annotated_cells(20)
    cells.write_h5ad(tmp_path / "a.h5ad")
    cells[:, ::-1].copy().write_h5ad(tmp_path / "b.h5ad")
    a, b = (
        daskload.convert(tmp_path / f"{n}.h5ad", tmp_path / n, fields=["layers/spliced"])
        for n in "ab"
    )
    scaled = daskload.transform(a, tmp_path / "scaled", [steps.Log1p()])
    aligned = daskload.transform(b, tmp_path / "aligned", [steps.SelectFeatures(a.feature_names)])
    assert list(daskload.mix([a, daskload.save(a, tmp_path / "saved")]).fields) == [
        "layers/spliced"
    ]
    with pytest.raises(ValueError, match=r"'layers/spliced' is a matrix .* with names"):
        daskload.mix([a, aligned])
    for dataset, group in (scaled, "layers"), (aligned, "obsm"):
        daskload.export(dataset, tmp_path / group, "zarr")
        assert "spliced" in getattr(anndata.read_zarr(tmp_path / group), group)


def test_webdataset_holds_every_kind(rows, table, tmp_path):
    shards = daskload.export(rows, tmp_path, "webdataset")
    samples = [
        sample["npz"] for sample in webdataset.WebDataset(shards, shardshuffle=False).decode()
    ]
    ids = [sample["row_id"][0] for sample in samples]
    assert sorted(ids) == list(rows.row_ids)
    for name, made in table.made.items():
        expected = made.expected[ids]
        if made.kind == "matrix":
            assert [list(s[f"{name}_indices"]) for s in samples] == list(expected.tolil().rows)
        elif made.kind == "sequence":
            assert [len(sample[name]) for sample in samples] == list(map(len, expected))
            found, items = np.concatenate([s[name] for s in samples]), np.concatenate(expected)
            if items.dtype == object:
                items = np.array([(item or "").encode() for item in items], found.dtype)
            np.testing.assert_array_equal(found, items, strict=True)
        elif made.kind in ("text", "category"):
            assert [s[name].tobytes().decode() for s in samples] == [e or "" for e in expected]
        else:
            found = np.stack([sample[name] for sample in samples]).reshape(expected.shape)
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("format", ["mtx", "svmlight", "xc"])
def test_text_formats_say_what_they_leave_out(rows, table, tmp_path, format, caplog):
    daskload.export(rows, tmp_path, format)
    [warning] = [text for text in caplog.messages if re.search("'int8'.*are left out", text)]
    assert ("'counts'" in warning) == (format != "mtx")
    if format == "mtx":
        found = read_mtx(tmp_path / "counts.mtx")
        assert_same(found, table.made["counts"].expected[rows.row_ids])
