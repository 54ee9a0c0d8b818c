"""A file that globs, lists or links name more than once is read once."""

import shutil
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pytest
from helpers import dense, label_lists, write_mtx

import daskload

ROWS = [[1], [2], [3], [4]]


@pytest.fixture
def table(tmp_path):
    rows = pd.DataFrame({"a": [1, 2, 3, 4], "day": [1, 1, 2, 2], "row_id": [0, 1, 2, 3]})
    rows.to_parquet(tmp_path / "t", partition_cols=["day"], index=False)
    return tmp_path / "t"


def assert_each_row_once(source, dest):
    keywords = {"columns": "a", "fields": ["day"]}
    stored = daskload.convert(source, dest, **keywords)
    for dataset in (stored, daskload.open_parquet(source, **keywords)):
        assert dense(dataset) == ROWS
        assert dataset.table("day")["day"].to_pylist() == [1, 1, 2, 2]
    added = daskload.add_fields(stored, source, fields={"again": "a"})
    assert added.table("again")["again"].to_pylist() == [1, 2, 3, 4]


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("names", [["**"], ["", "day=2"], ["day=1/*", "*/*.parquet"]], ids=str)
def test_addresses_that_overlap(table, tmp_path, names, is_remote):
    if is_remote:
        remote = f"memory://{tmp_path.parent.name}/{tmp_path.name}"
        fsspec.filesystem("memory").put(str(table), remote, recursive=True)
        table, names = remote, [*names, "day=1"]
    assert_each_row_once([f"{table}/{name}" for name in names], tmp_path / "out")


@pytest.mark.parametrize("glob", ["", "*"])
@pytest.mark.parametrize("link", ["current", "latest", "day=latest", "latest.parquet"])
def test_a_link_beside_its_target(table, tmp_path, link, glob):
    target = next(table.glob("day=2/*")) if link.endswith(".parquet") else table / "day=2"
    (table / link).symlink_to(target)
    assert_each_row_once(table / glob, tmp_path / "out")


def test_equal_files_that_a_cache_links_to_one_stay_in_their_partitions(tmp_path):
    pd.DataFrame({"a": [1]}).to_parquet(blob := tmp_path / "blob")
    for day in (1, 2):
        (tmp_path / f"t/day={day}").mkdir(parents=True)
        (tmp_path / f"t/day={day}/0.parquet").symlink_to(blob)
    (tmp_path / "t/latest").symlink_to("day=2")
    assert dense(daskload.open_parquet(tmp_path / "t")) == [[1, 1], [1, 2]]


def test_matrices_and_their_labels(tmp_path):
    for day in (1, 2):
        write_mtx(tmp_path / f"day-{day}.mtx", np.array([[day]]))
        (tmp_path / f"day-{day}.ids").write_text(f"{day}\n")
    features, labels = (
        [tmp_path / f"day-2.{suffix}", tmp_path / f"day-*.{suffix}"] for suffix in ("mtx", "ids")
    )
    both = daskload.convert(features, tmp_path / "both", labels=labels)
    assert (dense(both), label_lists(both)) == ([[2], [1]], [[2], [1]])
    shared = daskload.convert(features, tmp_path / "shared", labels=[tmp_path / "day-1.ids"] * 2)
    assert label_lists(shared) == [[1], [1]]


@pytest.mark.parametrize("format", [None, "10x"])
def test_samples_may_share_their_genes(tmp_path, format):
    (tmp_path / "genes").write_text("g1\tA\ng2\tB\n")
    for number in (1, 2):
        (folder := tmp_path / f"s{number}").mkdir()
        write_mtx(folder / "matrix.mtx", np.array([[number], [0]]))
        (folder / "features.tsv").symlink_to(tmp_path / "genes")
        (folder / "barcodes.tsv").write_text("AAAC-1\n")
    cells = daskload.convert([tmp_path / "s*", tmp_path / "s1"], tmp_path / "out", format=format)
    assert dense(cells) == [[1, 0], [2, 0]]


def test_members_of_two_archives_are_two_files(tmp_path):
    for number in (1, 2):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.write(write_mtx(tmp_path / "X.mtx", np.array([[number]])), "X.mtx")
    shutil.copy(tmp_path / "1.zip", tmp_path / "copy.zip")
    addresses = [f"zip://X.mtx::{tmp_path}/{name}.zip" for name in (1, 2, 1, "copy")]
    assert dense(daskload.convert(addresses, tmp_path / "out")) == [[1], [2], [1]]


def test_equal_files_that_a_cache_links_to_one_stay_apart_in_one_folder(tmp_path):
    (tmp_path / "blob").write_text("x\n1\n")
    for name, target in {"day1": "blob", "day2": "blob", "latest": "day2.csv"}.items():
        (tmp_path / f"{name}.csv").symlink_to(target)
    dataset = daskload.convert(tmp_path / "*.csv", tmp_path / "out", file_field="file")
    assert dataset.table()["file"].to_pylist() == ["day1.csv", "day2.csv"]
