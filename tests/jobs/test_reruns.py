"""Which files an address means, and whether they are the ones that a dataset was made from."""

import os
import shutil
import zipfile

import anndata
import numpy as np
import pandas as pd
import pytest
import zarr
from filesystems import Plain
from helpers import (
    ROOT,
    SMALL,
    assert_same,
    dense,
    label_lists,
    python,
    script,
    signalled,
    write_mtx,
)

import daskload


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Each file holds one row, with its own number."""
    names = ["exp1/d1.mtx", "exp[1]/d1.mtx", "exp[1]/d2.mtx", "exp[1]/a/b/d3.mtx", "exp2/d1.mtx"]
    for number, name in enumerate(names, 1):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_mtx(tmp_path / name, [[number]])
    (tmp_path / "exp3").symlink_to("exp2")
    monkeypatch.chdir(tmp_path / "exp[1]")


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("d*.mtx", [2, 3]),
        ("{}/exp[1]/d*.mtx", [2, 3]),
        ("plain://{}/exp[1]/d?.mtx", [2, 3]),
        ("**/d[13].mtx", [4, 2]),
        ("../exp[123]/*.mtx", [1, 5]),  # exp3 is a link to exp2
    ],
)
def test_a_folder_that_exists_is_never_a_pattern(tree, tmp_path, pattern, numbers):
    dataset = daskload.convert(pattern.format(tmp_path), tmp_path / "out")
    assert dense(dataset) == [[number] for number in numbers]


@pytest.mark.parametrize("source", ["table", "table/*/*.parquet"])
def test_a_folder_that_cannot_be_listed_is_not_skipped(tmp_path, monkeypatch, source):
    for day in ("1", "2"):
        (tmp_path / "table" / day).mkdir(parents=True)
        pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "table" / day / "rows.parquet")

    def deny(action, path):
        if action == "list" and path.endswith("/2"):
            raise PermissionError(path)

    monkeypatch.setattr(Plain, "happened", staticmethod(deny))
    with pytest.raises(daskload.InputError, match="table/2: permission denied"):
        daskload.convert(f"plain://{tmp_path}/{source}", tmp_path / "out", columns="a")


@pytest.mark.integration
@pytest.mark.parametrize("protocol", ["", "plain://"])
def test_an_overwrite_reuses_no_work_on_a_source_rewritten_in_its_old_size_and_time(
    source, tmp_path, protocol
):
    path, text = tmp_path / "X.mtx", source.features_path.read_bytes()
    moved = source._replace(features_path=f"{protocol}{path}")
    path.write_bytes(text.replace(b"5E-1", b"6E-1"))
    os.utime(path, (1, 1))
    killer = f"import filesystems\n{signalled('.json', 3)}"
    python("-c", script(moved, tmp_path / "out", killer), check=False, cwd=ROOT / "tests")
    assert list(tmp_path.rglob("parse-*.json"))
    path.write_bytes(text)
    os.utime(path, (1, 1))
    source.assert_stored_in(moved.convert(tmp_path / "out", overwrite=True))


def test_a_copy_of_a_source_with_its_time_is_the_same_source(source, tmp_path):
    moved = source._replace(features_path=shutil.copy2(source.features_path, tmp_path))
    first = moved.convert(tmp_path / "out")
    os.replace(shutil.copy2(source.features_path, tmp_path / "copy"), moved.features_path)
    moved.convert(tmp_path / "out")
    first.verify()


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_in_an_address_never_serves_old_bytes(web, tmp_path, cache):
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    for value in (1, 2):
        write_mtx(web.root / "X.mtx", [[value]])
        url = f"{cache}::http://{web.address}/"
        daskload.convert(f"{url}X.mtx", web.root / "out", overwrite=True, source_options=options)
        assert dense(daskload.open_dataset(web.root / "out")) == [[value]]
        assert dense(daskload.open_dataset(f"{url}out", storage_options=options)) == [[value]]


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
def test_a_zarr_store_edited_in_place_is_noticed(tmp_path):
    def convert(**keywords):
        return daskload.convert(store, tmp_path / "out", label_columns="kind", **keywords)

    obs = pd.DataFrame({"kind": [0, 1, 2]}, index=list("abc"))
    anndata.AnnData(np.eye(3), obs).write_zarr(store := tmp_path / "cells.zarr")
    assert label_lists(convert()) == label_lists(convert()) == [[0], [1], [2]]
    zarr.open_array(store / "obs/kind", mode="r+")[:] = [2, 1, 0]
    with pytest.raises(daskload.DatasetError, match="has changed since"):
        convert()
    assert label_lists(convert(overwrite=True)) == [[2], [1], [0]]


def test_a_member_of_a_zip_is_inflated_once_and_known_by_its_checksum(
    source, tmp_path, monkeypatch
):
    def convert(content):
        with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("X.mtx", content)
        return daskload.convert(
            f"zip://X.mtx::{tmp_path}/a.zip", tmp_path / "out", range_bytes=2**18
        )

    matrix = np.random.default_rng(0).integers(1, 9, (1000, 900))
    text, sizes = write_mtx(tmp_path / "X.mtx", matrix).read_bytes(), []
    inflate = zipfile.ZipExtFile._read1
    monkeypatch.setattr(
        zipfile.ZipExtFile, "_read1", lambda *a: sizes.append(len(data := inflate(*a))) or data
    )
    monkeypatch.setattr("daskload.formats.text.files._REMOTE_CHUNK_BYTES", 2**18)
    assert_same(convert(text).to_scipy()[0], matrix)
    assert len(text) <= sum(sizes) < 1.5 * len(text)
    convert(text)
    with pytest.raises(daskload.DatasetError, match="has changed since"):
        convert(text.replace(b" 5\n", b" 6\n"))


def test_a_file_on_a_model_hub_is_known_by_its_blob(source, tmp_path, monkeypatch):
    monkeypatch.setattr(Plain, "version_field", "blob_id")
    first = daskload.convert(f"plain://{source.features_path}", tmp_path, **SMALL)
    daskload.convert(f"plain://{source.features_path}", tmp_path, **SMALL)
    first.verify()


def test_a_rerun_may_spell_its_source_another_way(tree, tmp_path):
    first = daskload.convert(tmp_path / "exp2/d1.mtx", tmp_path / "out")
    scaled = daskload.transform(first, tmp_path / "scaled", [daskload.steps.Log1p()])
    for spelling in ("../exp2/d1.mtx", "a/../../exp3/./d1.mtx"):
        daskload.convert(spelling, "../out")
    daskload.transform("../exp1/../out", "../scaled", [daskload.steps.Log1p()])
    first.verify()
    scaled.verify()


@pytest.mark.parametrize(("source", "dest"), [("", "_out"), ("*", "out"), ("**/*.parquet", "out")])
def test_a_destination_among_its_sources_is_not_one_of_them(tmp_path, source, dest):
    pd.DataFrame({"a": [1, 2]}).to_parquet(tmp_path / "rows.parquet")
    for overwrite in (False, False, True):
        dataset = daskload.convert(
            tmp_path / source, tmp_path / dest, columns="a", overwrite=overwrite
        )
        assert dense(dataset) == [[1], [2]]
