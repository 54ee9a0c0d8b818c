"""Scratch outside the destination is for its owner's eyes only."""

import os
import stat
import tempfile

import pytest

import daskload
from daskload.storage.location import Location


@pytest.fixture(params=["the temporary folder", "scratch="])
def convert(request, source, tmp_path, monkeypatch):
    """Converts with its scratch in `tmp_path`, which stands for a folder that all users share."""
    keywords = {"scratch": tmp_path}
    if request.param == "the temporary folder":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        keywords = {}
    tmp_path.chmod(0o777)
    destination = f"memory://{os.urandom(4).hex()}"
    return lambda **more: source.convert(destination, scheduler="synchronous", **keywords | more)


def interrupted(convert, tmp_path):
    """The scratch folder that a run leaves when it is stopped before its first part."""
    write = Location.write

    def stop_at_a_part(file, *pieces):
        if "part-" in file.name:
            raise KeyboardInterrupt
        write(file, *pieces)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "write", stop_at_a_part)
        with pytest.raises(KeyboardInterrupt):
            convert()
    (folder,) = tmp_path.iterdir()
    return folder


def test_scratch_is_private(convert, tmp_path):
    folder = interrupted(convert, tmp_path)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o755)  # as earlier releases left it
    assert stat.S_IMODE(interrupted(convert, tmp_path).stat().st_mode) == 0o700
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o777


def test_another_users_scratch_is_refused(convert, source, tmp_path, monkeypatch):
    folder = interrupted(convert, tmp_path)
    files = set(folder.rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
        with pytest.raises(daskload.DaskloadError, match=r"another user.*scratch="):
            convert()
    assert set(folder.rglob("*")) == files
    source.assert_stored_in(convert(scratch=tmp_path / "mine"))
