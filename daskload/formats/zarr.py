"""Reads a plain Zarr array of two dimensions."""

from collections.abc import Sequence
from functools import partial

from daskload.core.builtin_fields import FEATURES
from daskload.core.errors import InputError
from daskload.formats.containers.arrays import StoredMatrix
from daskload.formats.containers.opening import folder_of, is_store, opened, root_file, stamp
from daskload.formats.source import Format, Reading, Source
from daskload.formats.text.files import SourceFile


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    return [_open(file, reading) for file in files]


def recognises(file: SourceFile, head: bytes) -> bool:
    if not is_store(file, head):
        return False
    with opened(file) as root:
        return hasattr(root, "dtype")


FORMAT = Format(
    "zarr",
    (),
    open_files,
    keywords=frozenset({"transpose"}),
    files_in=partial(root_file, is_array=True),
    stamp=stamp,
    recognises=recognises,
)


def _open(file: SourceFile, reading: Reading) -> Source:
    with opened(file) as root:
        if not hasattr(root, "dtype"):
            raise InputError(f"{file} is a group of arrays. Give the address of one of them.")
        matrix = StoredMatrix(file, "", "dense", root.shape)
        n_rows, shape, pieces = matrix.open(root, FEATURES, reading.options, reading.range_bytes)
    return Source(str(file), n_rows, {FEATURES: shape}, pieces, folder=folder_of(file))
