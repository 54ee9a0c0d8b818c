"""SciPy's `.npz`. Its members cannot be entered midway, so one task reads each file whole."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from daskload.sources.formats.arrays import ArrayPiece, check_structure, source_of
from daskload.sources.interface import Chunk, Format, Reading, ReadOptions, Source
from daskload.sources.text.files import SourceFile
from daskload.sources.values import require_numbers
from daskload.support.errors import DaskloadError, InputError


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    sources = []
    for file in files:
        with _archive(file) as stream, np.load(stream, allow_pickle=False) as members:
            n_rows, n_columns = members["shape"].tolist()
        piece = _WholeFile(file, reading.options)
        sources.append(source_of(str(file), (n_rows, n_columns), "f", reading.options, [piece]))
    return sources


FORMAT = Format("npz", (".npz",), open_files, frozenset({"transpose"}))


@dataclass(frozen=True, slots=True)
class _WholeFile:
    file: SourceFile
    options: ReadOptions

    @property
    def n_bytes(self) -> int:
        return self.file.stamp.n_bytes

    def read(self) -> Iterator[Chunk]:
        from scipy.sparse import load_npz

        name = str(self.file)
        with _archive(self.file) as stream:
            array: Any = load_npz(stream)
        require_numbers(name, array.dtype)
        if array.format in ("csr", "csc", "bsr", "coo"):
            check_structure(name, array)
        return ArrayPiece(
            name, self.options, array if array.format in ("csr", "csc") else array.tocoo()
        ).read()


@contextmanager
def _archive(file: SourceFile) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        try:
            yield stream
        except DaskloadError:
            raise
        except (
            ValueError,
            KeyError,
            TypeError,
            EOFError,
            OSError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            reason = str(error).replace(f" {stream}", "").rstrip(".")
            raise InputError(
                f"{file} is not a whole matrix from scipy.sparse.save_npz: {reason}. Save it with "
                "that function, or load it yourself and pass the array."
            ) from None
