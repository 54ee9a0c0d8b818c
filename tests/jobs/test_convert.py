"""Conversion as a whole: its laws, reruns, and what a failure leaves behind."""

import json
import os
import tempfile
from pathlib import Path

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import (
    assert_same,
    dense,
    label_lists,
    parts_of,
    python,
    snapshot,
    stored_order,
    write_mtx,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload.jobs.sort import plan

REAL = "%%MatrixMarket matrix coordinate real general\n"


@st.composite
def matrix_files(draw, n_rows, is_labels):
    """A file's text, with entries in any order and some repeated, and the cells that it means."""
    n_columns = draw(st.integers(1, 9))
    field = draw(st.sampled_from(["real", "integer", "pattern"]))
    values = st.integers(-99, 99) if field == "integer" else st.floats(-1e6, 1e6)
    values = st.just(1) if field == "pattern" else st.integers(0, 1) if is_labels else values
    cell = st.tuples(st.integers(1, max(n_rows, 1)), st.integers(1, n_columns), values)
    entries = draw(st.lists(cell, max_size=25 if n_rows else 0))
    lines = [" ".join(map(repr, entry[: 2 if field == "pattern" else 3])) for entry in entries]
    cells = {}
    for row, column, value in entries:
        cells[row - 1, column - 1] = cells.get((row - 1, column - 1), 0.0) + value
    if is_labels or field == "pattern":
        cells = {place: 1 for place, value in cells.items() if value}
    header = [REAL.replace("real", field).strip(), f"{n_rows} {n_columns} {len(entries)}"]
    places = tuple(np.array(list(cells), int).reshape(-1, 2).T)
    expected = sp.coo_array((list(cells.values()), places), shape=(n_rows, n_columns), dtype=float)
    return "\n".join(header + lines) + draw(st.sampled_from(["", "\n"])), expected


def check_any_conversion(data, scheduler, smallest_range):
    n_rows = data.draw(st.integers(0, 12))
    (x_text, x), (y_text, y) = (data.draw(matrix_files(n_rows, flag)) for flag in (False, True))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "X.mtx").write_text(x_text)
        (folder / "Y.mtx").write_text(y_text)
        dataset = daskload.convert(
            folder / "X.mtx",
            folder / "out",
            labels=folder / "Y.mtx",
            dtype=data.draw(st.sampled_from(["float32", "float64"])),
            shuffle=data.draw(st.booleans()),
            seed=data.draw(st.integers(0, 2**70)),
            scheduler=scheduler,
            range_bytes=data.draw(st.sampled_from([smallest_range, smallest_range + 6, 50, 10**6])),
            part_bytes=data.draw(st.sampled_from([1, 100, 300, 10**6])),
            row_group_bytes=data.draw(st.sampled_from([1, 100, 10**6])),
        )
        features, labels = dataset.to_scipy()
        assert_same(features, x)
        assert_same(labels, y)
        dataset.verify()


@settings(max_examples=60)
@given(data=st.data())
def test_result_equals_source_for_any_order_and_sizes(data):
    scheduler = data.draw(st.sampled_from(["synchronous", "threads"]))
    check_any_conversion(data, scheduler, smallest_range=1)


@pytest.mark.integration
@settings(max_examples=10)
@given(data=st.data())
def test_result_equals_source_on_a_cluster(client, data):
    check_any_conversion(data, client, smallest_range=1)


@pytest.mark.slow
@settings(max_examples=3)
@given(data=st.data())
def test_result_equals_source_on_processes(data):
    check_any_conversion(data, "processes", smallest_range=1)


@pytest.mark.integration
def test_order_depends_on_the_seed_alone(source, dataset, client, tmp_path):
    expected = stored_order(dataset)
    assert sorted(expected) == list(range(1000)) != expected
    for number, scheduler in enumerate(
        ["synchronous", "processes", client, client.scheduler.address]
    ):
        other = source.convert(
            tmp_path / str(number), scheduler=scheduler, part_bytes=9000 * (number + 1)
        )
        assert stored_order(other) == expected
        source.assert_stored_in(other)
    assert stored_order(source.convert(tmp_path / "seed", seed=1)) != expected
    assert stored_order(source.convert(tmp_path / "plain", shuffle=False)) == list(range(1000))


@pytest.mark.parametrize("shuffle", [True, False])
def test_skewed_rows_are_split_until_parts_fit(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(plan, "MAX_FAN_OUT", 4)  # so that it takes several passes
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(300), 3000 // np.arange(1, 301)))
    matrix = sp.coo_array((rng.random(len(rows)), (rows, rng.integers(5000, size=len(rows)))))
    path = write_mtx(tmp_path / "X.mtx", matrix)
    dataset = daskload.convert(path, tmp_path / "out", shuffle=shuffle, part_bytes=10_000)
    assert_same(dataset.to_scipy()[0], matrix)
    for part in json.loads((tmp_path / "out/_manifest.json").read_text())["parts"]:
        n_rows = sum(group["n_rows"] for group in part["row_groups"])
        assert n_rows == 1 or 16 * sum(g["n_items"][0] for g in part["row_groups"]) <= 10_000


@pytest.mark.parametrize("n_columns", [2**24, 2**24 + 1])
@pytest.mark.parametrize("field", ["real", "pattern"])
def test_keys_at_the_limit_of_32_bits(convert_text, monkeypatch, n_columns, field):
    monkeypatch.setattr(plan, "MAX_FAN_OUT", 4)  # buckets of 2**8 rows, which are split again
    cells = [(row, column) for row in range(1024) for column in (row, n_columns - 1)]
    lines = (f"{row + 1} {column + 1}{' 1' * (field == 'real')}\n" for row, column in cells[::-1])
    text = f"{REAL.replace('real', field)}1024 {n_columns} 2048\n{''.join(lines)}"
    features = convert_text(text, part_bytes=10_000).to_scipy()[0].tocoo()
    assert list(zip(features.row, features.col, strict=True)) == cells
    assert (features.data == 1).all()


def test_duplicates_are_summed_in_source_order_before_rounding(convert_text):
    text = REAL + "1 2 6\n1 1 100000001\n1 2 1e17\n1 2 1\n1 1 -100000000\n1 2 -1e17\n1 2 0.5\n"
    assert dense(convert_text(text, range_bytes=1)) == [[1, 0.5]]


def test_label_values_are_kept_only_when_some_is_not_one(convert_text, tmp_path):
    labels = tmp_path / "Y.mtx"
    labels.write_text(REAL + "2 3 4\n1 1 1\n1 1 1\n1 2 0\n2 3 1\n")
    dataset = convert_text(REAL + "2 1 0\n", labels=labels)
    assert label_lists(dataset) == [[0], [2]]
    assert b"label_values" not in parts_of(dataset)[0].read_bytes()
    labels.write_text(REAL + "2 3 5\n1 1 1\n1 1 1\n1 2 0\n2 3 0.5\n2 3 2\n")
    weighted = convert_text(REAL + "2 1 0\n", labels=labels)
    assert_same(weighted.to_scipy()[1], [[1, 0, 0], [0, 0, 2.5]])


@pytest.mark.parametrize("n_columns", [2**31 - 1, 2**31, 2**61])
def test_wide_matrices(convert_text, n_columns):
    dataset = convert_text(REAL + f"3 {n_columns} 3\n1 {n_columns} 2\n1 1 3\n3 2 4\n")
    dataset.verify()
    features, _ = dataset.to_scipy()
    assert features.indices.tolist() == [0, n_columns - 1, 1]
    assert features.indices.dtype == ("int32" if n_columns < 2**31 else "int64")


@pytest.mark.parametrize(
    ("size", "message"), [(f"{2**40} 1 0", "rows, and"), (f"99 {2**62} 0", "Hash or")]
)
def test_sizes_past_the_limits_are_refused(convert_text, size, message):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(REAL + size)


def test_unequal_row_counts_are_refused_from_the_headers(convert_text, tmp_path):
    labels = tmp_path / "Y.mtx"
    labels.write_text(REAL + "4 2 1\nnever parsed\n")
    with pytest.raises(daskload.InputError, match=r"input.mtx has 3 rows but .*Y.mtx has 4"):
        convert_text(REAL + "3 5 1\nnever parsed\n", labels=labels)
    assert not (tmp_path / "out").exists()


def test_a_rerun_returns_the_finished_dataset_untouched(source, tmp_path):
    source.convert(tmp_path)
    before = snapshot(tmp_path)
    source.assert_stored_in(source.convert(tmp_path, part_bytes=12345))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, not 1"),
        ({"dtype": "float64"}, "dtype"),
        ({"n_labels": 20}, "n_labels"),
    ],
)
def test_another_dataset_is_in_the_way_until_overwritten(source, tmp_path, change, message):
    old = source.convert(tmp_path)
    with pytest.raises(daskload.DatasetError, match=f"{message}.*overwrite=True"):
        source.convert(tmp_path, **change)
    source.convert(tmp_path, overwrite=True, **change).verify()
    with pytest.raises(daskload.DatasetError, match="replaced after it was opened"):
        old.to_scipy()


def test_a_source_that_changed_between_runs_is_named(tmp_path):
    path = write_mtx(tmp_path / "X.mtx", np.eye(3))
    daskload.convert(path, tmp_path / "out")
    write_mtx(path, 2 * np.eye(3))
    os.utime(path, (1, 1))
    with pytest.raises(daskload.DatasetError, match=r"X\.mtx has changed"):
        daskload.convert(path, tmp_path / "out")


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_bad_input_harms_nothing(source, request, tmp_path, on_cluster):
    dest, bad = tmp_path / "out [1]", tmp_path / "bad.mtx"
    source.convert(dest)
    (dest / "part-0.parquet").write_text("the user's own")
    before = snapshot(dest)
    bad.write_bytes(source.features_path.read_bytes() + b"1 1 oops\n")
    scheduler = request.getfixturevalue("client") if on_cluster else None
    keywords = {"overwrite": True, "range_bytes": 5000, "scheduler": scheduler}
    for folder in (dest, tmp_path / "new"):
        with pytest.raises(daskload.InputError, match="'1 1 oops'"):
            daskload.convert(bad, folder, **keywords)
    assert snapshot(dest) == before
    assert not (tmp_path / "new").exists()
    source.convert(dest, overwrite=True)
    assert (dest / "part-0.parquet").read_text() == "the user's own"


def test_a_foreign_manifest_is_never_overwritten(source, tmp_path):
    (tmp_path / "_manifest.json").write_text("{}")
    with pytest.raises(daskload.DatasetError, match="not a daskload manifest"):
        source.convert(tmp_path, overwrite=True)
    assert snapshot(tmp_path) == {"_manifest.json": b"{}"}


def test_scratch_is_gone_after_success(source, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/mine").write_text("kept")
    for name, scratch in (("a", None), ("b", tmp_path / "scratch")):
        dataset = source.convert(tmp_path / name, scratch=scratch)
        assert set(snapshot(tmp_path / name)) == {"_manifest.json"} | {
            p.name for p in parts_of(dataset)
        }
    assert snapshot(tmp_path / "scratch") == {"mine": b"kept"}


@pytest.mark.parametrize(
    "keywords",
    [
        {"dtype": "int8"},
        {"seed": -1},
        {"scheduler": "gpu"},
        {"format": "xls"},
        {"columns": "a"},
        {"part_bytes": 0},
    ],
)
def test_bad_arguments_are_named(source, tmp_path, keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        source.convert(tmp_path / "out", **keywords)
    assert not (tmp_path / "out").exists()


def test_progress_is_quiet_off_a_terminal_unless_asked(source, tmp_path, capfd):
    source.convert(tmp_path / "quiet")
    assert capfd.readouterr() == ("", "")
    source.convert(tmp_path / "loud", progress=True)
    shown = capfd.readouterr().err
    assert all(text in shown for text in ("parse: 100%", "assemble: 100%", "B/s", "<00:00"))


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(numba.config, "CACHE_LOCATOR_CLASSES"),
    reason="needs Numba 0.62",
)
def test_imports_stay_light_and_kernels_need_no_cache_folder(source, tmp_path):
    script = f"""
import sys, daskload
assert not {{"torch", "dask"}} & set(sys.modules)
from daskload.core.bijection import _permute
assert _permute.stats.cache_path is None
assert sum(len(b.row_ids) for b in daskload.batches({source.convert(tmp_path).url!r}, 100)) == 1000
assert not {{"torch", "dask"}} & set(sys.modules)
import daskload.jobs.convert.job
assert "torch" not in sys.modules
"""
    nowhere = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "/dev/null/x",
    }
    python("-c", script, env=os.environ | nowhere)
