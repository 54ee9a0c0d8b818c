"""Stores a model or a checkpoint as one file: a zip of JSON and NumPy arrays, with no pickle."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from daskload.core.arrays import Array, readable_bytes
from daskload.core.errors import InputError
from daskload.core.system import available_memory
from daskload.storage.errors import StorageError
from daskload.storage.filesystems.base import temporary_name
from daskload.storage.location import Location
from daskload.storage.ranged_file import RangedFile
from daskload.storage.retries import cleaning_up

_VERSION = 1
_HEADER = "header.json"
_BUFFER_BYTES = 2**23
_LEAST_BYTES = 100  # zipfile seeks back from the end


def write(file: Location, kind: str, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Replaces the file at once, when the new one is whole."""
    header = {"format": f"daskload {kind}", "version": _VERSION, **facts}
    with _beside(file) as temporary:
        with temporary.streaming() as append, zipfile.ZipFile(_Stream(append), "w") as archive:
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        temporary.flush()
        temporary.move_to(file)


def require_writable(file: Location) -> None:
    if file.is_folder():
        raise InputError(f"{file} is a folder. Name a file, such as {file / 'model.bin'}.")
    with _beside(file) as temporary:
        temporary.write(b"")


@contextmanager
def reading(
    file: Location, kind: str, cure: str
) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
    """Gives the facts and the arrays. If the block cannot use them, the file is called damaged."""
    try:
        n_bytes = file.stamp().n_bytes
        if n_bytes < _LEAST_BYTES:
            raise ValueError("it is too short")
        if n_bytes > available_memory():
            raise InputError(
                f"Reading {file} takes {readable_bytes(n_bytes)} of memory, and there is "
                f"{readable_bytes(available_memory())}. Use a machine with more, or train a model "
                "with a smaller hidden= or max_features=."
            )
        with file.reading() as read_into:
            stream = io.BufferedReader(RangedFile(read_into, n_bytes), _BUFFER_BYTES)
            with zipfile.ZipFile(stream) as archive:
                facts = _facts(archive, file, kind)
                names = (name for name in archive.namelist() if name != _HEADER)
                arrays = {name.removesuffix(".npy"): _array(archive, name) for name in names}
        yield facts, arrays
    except StorageError as error:
        raise InputError(f"{error} {cure}") from None
    except InputError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds for damaged bytes
        raise InputError(
            f"{file} is damaged, or is not a {kind}'s file: {error!s:.300}. {cure}"
        ) from None


def _facts(archive: zipfile.ZipFile, file: Location, kind: str) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(archive.read(_HEADER))
    if header["format"] != f"daskload {kind}":
        raise ValueError(f"it holds a {header['format']}")
    if header["version"] > _VERSION:
        raise InputError(
            f"{file} is in format {header['version']}, from a newer daskload. Upgrade daskload."
        )
    return header


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # the checksum is compared only at the end
            raise ValueError(f"{name} is longer than it says")
    return array


@contextmanager
def _beside(file: Location) -> Iterator[Location]:
    """Gives a temporary name. It is always the same, so a killed writer leaves nothing for good."""
    temporary = file.parent / temporary_name(file.name, "00000000")
    try:
        file.parent.make_folder()
        yield temporary
    except StorageError as error:
        raise InputError(f"{error} Choose a place that can be written, and has room.") from None
    finally:
        with cleaning_up():
            temporary.remove()


class _Stream(io.RawIOBase):
    def __init__(self, append: Callable[[Any], None]) -> None:
        self._append = append

    def write(self, data: Any) -> int:
        self._append(data)
        return len(data)
