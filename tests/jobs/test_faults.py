"""Faults that really happen. The outcome is the right dataset or a clear error."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SMALL, assert_clean, parts_of, python, script, signalled, snapshot, stored_order

import daskload
from daskload.storage.location import Location


@pytest.mark.integration
@pytest.mark.parametrize(
    ("word", "name"), [("parse-", "SIGKILL"), ("assemble-", "SIGKILL"), ("assemble-", "SIGINT")]
)
def test_a_killed_job_is_taken_up_where_it_stopped(source, dataset, tmp_path, written, word, name):
    killer = signalled(word, 6 if word == "parse-" else 2, name)
    done = python("-c", script(source, tmp_path, killer, scheduler="synchronous"), check=False)
    assert done.returncode == -getattr(signal, name)
    assert not (tmp_path / "_manifest.json").exists()
    finished = {
        path.name for path in tmp_path.rglob("*.json") if name == "SIGKILL" or "parse" in path.name
    }
    again = source.convert(tmp_path)
    assert len(finished) >= 2
    assert not finished & set(written)
    assert_clean(again, source)
    assert stored_order(again) == stored_order(dataset)


@pytest.mark.integration
@pytest.mark.parametrize("word", ["parse-", "part-", "_manifest"])
def test_a_kill_during_overwrite_leaves_the_old_or_the_new(source, tmp_path, word):
    old = source.convert(tmp_path)
    done = python(
        "-c", script(source, tmp_path, signalled(word, 1), overwrite=True, seed=1), check=False
    )
    assert done.returncode == -signal.SIGKILL
    source.assert_stored_in(old)
    source.assert_stored_in(daskload.open_dataset(tmp_path))
    assert_clean(source.convert(tmp_path, seed=1, overwrite=word != "_manifest"), source)


@pytest.fixture(scope="module")
def killed(source, tmp_path_factory):
    """A destination whose conversion was killed at its first part."""
    folder = tmp_path_factory.mktemp("killed")
    python("-c", script(source, folder, signalled("part-", 1)), check=False)
    return folder


@pytest.mark.integration
@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda p: p.write_bytes(bytes(p.stat().st_size)), lambda p: p.write_bytes(b"")],
)
def test_damaged_scratch_is_never_trusted(source, killed, tmp_path, damage):
    shutil.copytree(killed, tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.rglob("parse-0-0-0")))
    with pytest.raises(daskload.DaskloadError, match="run the conversion again"):
        source.convert(tmp_path)
    assert_clean(source.convert(tmp_path), source)


@pytest.mark.parametrize(
    "change", [lambda text: text.replace(b"5E-1", b"6E-1"), lambda text: text[:9999]]
)
def test_a_source_that_changes_during_the_run(source, tmp_path, monkeypatch, change):
    path, write = tmp_path / "X.mtx", Location.write
    path.write_bytes(original := source.features_path.read_bytes())
    os.utime(path, (1, 1))

    def write_and_meddle(file, *pieces):
        write(file, *pieces)
        if file.name.startswith("parse-"):
            path.write_bytes(change(original))

    monkeypatch.setattr(Location, "write", write_and_meddle)
    with pytest.raises(daskload.InputError, match="changed while it was being read"):
        daskload.convert(path, tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


@pytest.mark.integration
def test_work_on_a_source_that_has_since_changed_is_not_reused(source, tmp_path):
    moved = source._replace(features_path=tmp_path / "X.mtx")
    moved.features_path.write_bytes(source.features_path.read_bytes().replace(b"5E-1", b"6E-1"))
    python("-c", script(moved, tmp_path / "out", signalled("part-", 1)), check=False)
    moved.features_path.write_bytes(source.features_path.read_bytes())
    assert_clean(moved.convert(tmp_path / "out"), source)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=160k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("is_scratch_full", [True, False])
def test_a_full_disk(source, small_disk, tmp_path, is_scratch_full):
    old = source.convert(small_disk, scratch=tmp_path / "roomy")
    (ballast := small_disk / "ballast").write_bytes(
        bytes(shutil.disk_usage(small_disk).free - 30_000)
    )
    before = snapshot(small_disk)
    with pytest.raises(daskload.DaskloadError, match="disk is full"):
        source.convert(
            small_disk, overwrite=True, scratch=None if is_scratch_full else tmp_path / "roomy"
        )
    assert snapshot(small_disk) == before
    ballast.unlink()
    assert_clean(old, source)


@pytest.mark.integration
def test_a_file_size_quota(source, tmp_path):
    quota = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    done = python("-B", "-c", script(source, tmp_path / "out", quota), check=False)
    assert "disk is full" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.integration
def test_writers_on_one_destination_take_turns(source, tmp_path):
    commands = [
        [sys.executable, "-c", script(source, tmp_path, seed=seed, range_bytes=999)]
        for seed in (0, 0, 1)
    ]
    writers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    errors = [writer.communicate()[1] for writer in writers]
    assert [writer.returncode for writer in writers] in ([0, 0, 1], [1, 1, 0])
    assert all(
        "holds another dataset" in e for e, w in zip(errors, writers, strict=True) if w.returncode
    )
    assert_clean(daskload.open_dataset(tmp_path), source)


@pytest.mark.integration
def test_a_spoilt_part_of_a_killed_run_is_written_again(source, tmp_path):
    python("-c", script(source, tmp_path, signalled("assemble-", 2)), check=False)
    parts = list(tmp_path.glob("*part-*"))
    assert parts
    for part in parts:
        part.write_bytes(bytes(part.stat().st_size))
    assert_clean(source.convert(tmp_path), source)


def test_a_rerun_notices_a_truncated_dataset(source, tmp_path):
    parts_of(source.convert(tmp_path))[0].write_bytes(b"PAR1")
    with pytest.raises(daskload.DatasetError, match=r"has 4 bytes.*overwrite=True"):
        source.convert(tmp_path)


def test_a_linked_scratch_folder_is_not_emptied(source, tmp_path):
    (tmp_path / "_daskload_scratch").symlink_to(source.features_path.parent)
    with pytest.raises(daskload.DatasetError, match="is a link"):
        source.convert(tmp_path)
    assert source.features_path.exists()


def test_an_idle_rerun_without_locks_leaves_a_running_overwrite_alone(source, monkeypatch):
    dest, write = "memory://overwritten", Location.write
    source.convert(dest)

    def rerun_before_the_manifest(file, *pieces):
        if file.name == "_manifest.json":
            source.convert(dest)
        write(file, *pieces)

    monkeypatch.setattr(Location, "write", rerun_before_the_manifest)
    source.convert(dest, overwrite=True, seed=1).verify()


@pytest.mark.timeout(60)
def test_a_header_with_more_rows_than_the_disk_could_hold(convert_text, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**11)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr("daskload.jobs.sort.job._split_to_fit", lambda *_: pytest.fail("began"))
    header = f"%%MatrixMarket matrix coordinate real general\n{2**35} 3 3\n"
    with pytest.raises(daskload.InputError, match=r"34,359,738,368 rows.*correct the header"):
        convert_text(header + "1 1 1\n2 2 1\n3 3 1\n")
    assert not (tmp_path / "out").exists()
