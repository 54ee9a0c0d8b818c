"""Whatever happens to a writer, what was there stays whole, and only its own files are replaced."""

import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import anndata
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from filesystems import Plain
from helpers import assert_clean, parts_of, python, script, signalled, snapshot, wait_until
from servers import Files, serving

import daskload
from daskload.cli.main import main
from daskload.storage.commit import exclusive_folder
from daskload.storage.location import Location


@pytest.mark.parametrize(
    "spelling", ["{}/latest", "{}/sub/../data", "file://{}/data/", "plain://{}/data"]
)
def test_a_dataset_is_known_by_its_place(source, tmp_path, spelling):
    dataset, dest = source.convert(tmp_path / "data"), spelling.format(tmp_path)
    (tmp_path / "latest").symlink_to("data")
    (tmp_path / "sub").mkdir()
    with pytest.raises(daskload.DatasetError, match="would lose its other rows"):
        daskload.transform(dataset.select([1, 2, 3]), dest, [], overwrite=True)
    with pytest.raises(daskload.DatasetError, match="Export elsewhere"):
        daskload.export(dataset, dest, "mtx")
    assert_clean(daskload.open_dataset(tmp_path / "data"), source)


def test_a_view_read_from_a_web_server_cannot_replace_its_dataset_but_can_a_copy(source, tmp_path):
    copy = shutil.copytree(source.convert(tmp_path / "data").url, tmp_path / "copy")
    with serving(Files, tmp_path) as server:
        view = daskload.open_dataset(f"http://{server.address}/data").select([1, 2, 3])
        with pytest.raises(daskload.DatasetError, match="would lose its other rows"):
            daskload.transform(view, tmp_path / "data", [], overwrite=True)
        assert len(daskload.transform(view, copy, [], overwrite=True)) == 3


def test_an_export_into_a_datasets_folder_is_hidden_or_refused(source, tmp_path):
    dataset = source.convert(tmp_path)
    daskload.export(dataset, tmp_path / "_hidden", "mtx")
    with pytest.raises(daskload.DatasetError, match="whose readers would take the new files"):
        daskload.export(dataset, tmp_path / "shown", "mtx")
    assert len(pd.read_parquet(tmp_path)) == 1000


def test_a_reader_finds_a_whole_dataset_at_every_step_of_an_overwrite(
    source, tmp_path, monkeypatch
):
    source.convert(url := f"plain://{tmp_path}/data")
    copies = []

    def copy_as_if_killed(action, path):
        if action in ("remove", "move") and "manifest" in path:
            copies.append(shutil.copytree(tmp_path / "data", tmp_path / str(len(copies))))

    with monkeypatch.context() as patch:
        patch.setattr(Plain, "happened", staticmethod(copy_as_if_killed))
        source.convert(url, seed=1, overwrite=True)
    assert not all((copy / "_manifest.json").exists() for copy in copies)
    for copy in copies:
        source.assert_stored_in(daskload.open_dataset(copy))
        source.assert_stored_in(daskload.open_dataset(f"plain://{copy}"))
        is_new = not (copy / "_manifest.json").exists() or copy == copies[-1]
        source.convert(f"plain://{copy}", seed=1, overwrite=not is_new).verify()
        assert len(pd.read_parquet(copy)) == 1000
        source.convert(f"plain://{copy}", overwrite=True)
        assert_clean(daskload.open_dataset(copy), source)


def test_a_rerun_with_nothing_to_do_leaves_a_writers_manifest_alone(source, tmp_path):
    """Without a lock, it cannot tell a writer that was killed from one between its two steps."""
    source.convert(url := f"plain://{tmp_path}")
    (tmp_path / "_manifest.json").rename(tmp_path / "._manifest.json.next")
    before = snapshot(tmp_path)
    source.assert_stored_in(source.convert(url))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["run-id", "parse-1.json"])
def test_a_writer_whose_scratch_a_rival_removed_is_told_so(source, tmp_path, monkeypatch, name):
    def write_after_a_rival(file, *pieces):
        if file.name == name:
            monkeypatch.undo()
            source.convert(url, scratch=tmp_path / "scratch", seed=1)
        write(file, *pieces)

    url, write = f"plain://{tmp_path}/data", Location.write
    monkeypatch.setattr(Location, "write", write_after_a_rival)
    with pytest.raises(daskload.DatasetError, match="another writer"):
        source.convert(url, scratch=tmp_path / "scratch", scheduler="synchronous")
    source.assert_stored_in(daskload.open_dataset(url))


def test_a_manifest_cut_short_on_its_way_still_marks_a_dataset(source, tmp_path, monkeypatch):
    view, cat_file, calls = source.convert(tmp_path).select([1, 2, 3]), Plain.cat_file, count()
    monkeypatch.setattr(Plain, "cat_file", lambda *a: cat_file(*a)[: None if next(calls) else 9])
    with pytest.raises(daskload.DatasetError, match="would lose its other rows"):
        daskload.transform(view, f"plain://{tmp_path}", [], overwrite=True)


def test_a_move_that_was_given_up_does_not_undo_its_retry(tmp_path, monkeypatch):
    def stall_once(fs, path):
        if not next(calls):
            second_try_began.wait()
            time.sleep(0.3)
        rm_file(fs, path)

    rm_file, calls, second_try_began = Plain.rm_file, count(), threading.Event()
    monkeypatch.setattr(Plain, "rm_file", stall_once)
    monkeypatch.setattr("daskload.storage.retries.pause", lambda _: second_try_began.set())
    monkeypatch.setattr("daskload.storage.retries.SILENCE_SECONDS", 0.25)
    monkeypatch.setattr("daskload.storage.retries._SLOWEST_BYTES_PER_SECOND", 10**9)
    (tmp_path / "new").write_text("new")
    folder = Location.parse(f"plain://{tmp_path}")
    (folder / "new").move_to(folder / "record")
    wait_until(lambda: all(thread.name != "daskload-request" for thread in threading.enumerate()))
    assert snapshot(tmp_path) == {"record": b"new"}


def test_an_export_that_cannot_be_undone_keeps_the_old_files(
    dataset, tmp_path, monkeypatch, caplog
):
    def fail_from_the_third(file, target):
        if next(calls) >= 2:
            raise daskload.DatasetError("The storage is gone.")
        move_to(file, target)

    daskload.export(dataset, tmp_path, "mtx")
    before, move_to, calls = snapshot(tmp_path), Location.move_to, count()
    with monkeypatch.context() as patch:
        patch.setattr(Location, "move_to", fail_from_the_third)
        for _ in range(2):
            with pytest.raises(daskload.DatasetError, match="is gone"):
                daskload.export(dataset.select([1]), tmp_path, "mtx", overwrite=True)
            assert {before["features.mtx"], before["labels.mtx"]} < {*snapshot(tmp_path).values()}
    assert "_daskload_export" in caplog.text
    daskload.export(dataset, tmp_path, "mtx")
    assert snapshot(tmp_path) == before


def test_an_export_spares_files_behind_a_link(dataset, tmp_path):
    for name in ("out", "mine"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine/zarr.json").write_text("mine")
    (tmp_path / "out/X").symlink_to(tmp_path / "mine")
    with pytest.raises(daskload.DatasetError, match="is in the way"):
        daskload.export(dataset, tmp_path / "out", "zarr")
    assert snapshot(tmp_path / "mine") == {"zarr.json": b"mine"}


def test_an_asynchronous_filesystem_may_have_folders(source, tmp_path):
    source.convert(f"dir://new::file://{tmp_path}").verify()


def test_other_readers_see_only_the_old_rows_after_a_killed_overwrite(source, tmp_path):
    source.convert(tmp_path)
    python("-c", script(source, tmp_path, signalled("part-", 3), overwrite=True), check=False)
    assert sorted(pd.read_parquet(tmp_path).row_id) == list(range(1000))
    assert len(pq.read_table(list(tmp_path.rglob("*.parquet")))) == 1000


def test_a_kill_while_parts_are_moved_loses_no_work(source, tmp_path, written):
    killer = signalled("part-", 2, method="move_to")
    assert python("-c", script(source, tmp_path, killer), check=False).returncode == -signal.SIGKILL
    assert_clean(source.convert(tmp_path), source)
    assert not [name for name in written if "part-" in name]


WRITERS = {
    "dataset": lambda rows, dest: daskload.transform(rows, dest, [], overwrite=True),
    "export": lambda rows, dest: daskload.export(rows, dest, "mtx", overwrite=True),
}


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_failed_flush_is_a_failed_write(dataset, tmp_path, monkeypatch, kind, exists):
    def files():
        return {name: data for name, data in snapshot(tmp_path).items() if "scratch" not in name}

    if exists:
        WRITERS[kind](dataset, tmp_path)
    before, fsync = files(), os.fsync
    for first_failing in count():
        calls = count()

        def failing(descriptor, calls=calls, first_failing=first_failing):
            if next(calls) >= first_failing:
                raise OSError(errno.EIO, "Input/output error")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)
        try:
            WRITERS[kind](dataset.select([1, 2, 3]), tmp_path)
        except daskload.DaskloadError as error:
            message = str(error)
        else:
            break
        assert "Input/output error" in message
        assert files() == before
    assert next(calls) == first_failing >= 4  # the files, the record, and the folder after each


def test_a_filesystem_that_cannot_flush_is_no_failure(source, tmp_path, monkeypatch):
    def unsupported(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", unsupported)
    assert_clean(source.convert(tmp_path), source)


def test_colons_in_a_path_are_part_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n_rows, dest in enumerate([tmp_path / "run::1", f"{tmp_path}/run::2", "run::3"], 1):
        daskload.convert(np.eye(n_rows), dest, overwrite=True)
    assert {path.name: len(daskload.open_dataset(path)) for path in tmp_path.iterdir()} == {
        f"run::{n}": n for n in (1, 2, 3)
    }


@pytest.mark.parametrize("dest", ["memory://run::1", "hdfs://127.0.0.1:1/run#1"])
def test_an_address_that_fsspec_would_shorten_is_refused(dest):
    with pytest.raises(daskload.DaskloadError, match="would drop what follows"):
        daskload.convert(np.eye(2), dest)


def test_the_lock_outlives_a_failed_writer_that_removes_its_new_folder(tmp_path, caplog):
    folder, is_inside, may_leave = (
        Location.parse(tmp_path / "new"),
        threading.Event(),
        threading.Event(),
    )

    def hold():
        with exclusive_folder(folder):
            is_inside.set()
            may_leave.wait()

    def overlaps():
        with exclusive_folder(folder):
            return not may_leave.is_set()

    def fail_once_waited_for():
        with exclusive_folder(folder):
            pool.submit(hold)
            wait_until(lambda: "Waiting" in caplog.text)
            raise ZeroDivisionError

    with ThreadPoolExecutor() as pool:
        with pytest.raises(ZeroDivisionError):
            fail_once_waited_for()
        is_inside.wait()
        third = pool.submit(overlaps)
        wait_until(lambda: third.done() or caplog.text.count("Waiting") == 2)
        may_leave.set()
        assert not third.result()


@pytest.mark.parametrize(("format", "nth"), [("mtx", 1), ("zarr", 9)])
def test_a_first_export_killed_while_it_moves_is_simply_run_again(dataset, tmp_path, format, nth):
    export = (
        f"import daskload; daskload.export({dataset.url!r}, {str(tmp_path / 'out')!r}, {format!r})"
    )
    done = python("-c", signalled("", nth, method="move_to") + export, check=False)
    assert done.returncode == -signal.SIGKILL
    if format == "zarr":  # a missing chunk would read as zeros, so half a store must not open
        with pytest.raises(FileNotFoundError):
            anndata.read_zarr(tmp_path / "out")
    for name in ("out", "fresh"):
        daskload.export(dataset, tmp_path / name, format)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


def test_a_report_replaces_only_an_earlier_report(source, tmp_path):
    dataset, labels = source.convert(tmp_path / "data"), shutil.copy(source.labels_path, tmp_path)
    (tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    (tmp_path / "link").symlink_to("data")
    before = snapshot(tmp_path)
    for out, problem in [
        (labels, "not an earlier report"),
        (tmp_path / "index.html", "not an earlier report"),
        (tmp_path / "data/report.html", "holds a dataset"),
        (tmp_path / "link/report.html", "holds a dataset"),
    ]:
        assert problem in report(dataset.url, out).stderr
        assert problem in report(dataset.url, tmp_path / "new.html", "--report", out).stderr
    assert snapshot(tmp_path) == before
    assert [report(dataset.url, tmp_path / "new.html").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_dasks_report_replaces_an_earlier_one(dataset, client, tmp_path):
    flags = ["--scheduler", client.scheduler.address, "--report", tmp_path / "new/dask.html"]
    assert [report(dataset.url, tmp_path / "a.html", *flags).exit_code for _ in range(2)] == [0, 0]
    assert os.listdir(tmp_path / "new") == ["dask.html"]


def test_the_footer_states_version_1(dataset):
    assert pq.read_metadata(parts_of(dataset)[0]).format_version == "1.0"
