"""Reads arrays that are given directly (SciPy, NumPy, `sparse`, Dask), and SciPy's `.npz` files.

An array of one dimension is a column of labels.
"""

from __future__ import annotations

import hashlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, Array, cut_by_size, offsets_of
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import DaskloadError, InputError
from daskload.formats.entries import checked, dense_entries, require_numbers
from daskload.formats.source import (
    Awaiting,
    Chunk,
    Entries,
    Format,
    LabelColumn,
    Piece,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.in_memory import MemoryTable
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import is_list, is_text
from daskload.formats.tables.table import table_source
from daskload.formats.text.files import SourceFile

KEYWORDS = frozenset({"transpose", "feature_base"})
ENTRY_BYTES = 24  # about what an entry takes as text, which is what task sizes count
_CHUNK_BYTES = 4 * MIB


def accept(source: Any, options: ReadOptions) -> list[Any]:
    """Checks the arrays to stack, and returns each as Dask, NumPy, or SciPy's CSR, CSC or COO.

    Labels that are text become a table of one column.
    """
    are_several = isinstance(source, list | tuple) and all(getattr(a, "ndim", 0) for a in source)
    return [
        _text_labels(array, options) or _normalised(array, options)
        for array in (source if are_several else [source])
    ]


def open_array(array: Any, reading: Reading) -> Source:
    if isinstance(array, MemoryTable):
        reader = LabelReader(array.name, LABELS, is_text=True)
        return table_source(array, {FEATURES: reader}, reading.range_bytes)
    options = reading.options
    name = _name(array)
    pieces: list[Piece | Awaiting]
    if _is_lazy(array):
        corners = [offsets_of(sizes).tolist() for sizes in array.chunks]
        pieces = []
        for place, block in np.ndenumerate(array.to_delayed()):
            corner = [corners[axis][i] for axis, i in enumerate(place)]
            pieces.append(Awaiting(_CHUNK_BYTES, block, partial(_computed, name, options, corner)))
    else:
        pieces = list(ArrayPiece(name, options, array).split(reading.range_bytes))
    return source_of(name, array.shape, array.dtype.kind, options, pieces)


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    sources = []
    for file in files:
        with _archive(file) as stream, np.load(stream, allow_pickle=False) as members:
            n_rows, n_columns = members["shape"].tolist()
        piece = _NpzPiece(file, reading.options)
        sources.append(source_of(str(file), (n_rows, n_columns), "f", reading.options, [piece]))
    return sources


FORMAT = Format("npz", (".npz",), open_files, frozenset({"transpose"}))


def column_names_of(array: Any) -> list[str] | None:
    """Returns a DataFrame's or an Arrow table's column names, if all are strings."""
    columns = getattr(array, "column_names", None) or getattr(array, "columns", ())
    names = list(columns) if len(getattr(array, "shape", ())) == 2 else []
    return names if names and all(isinstance(name, str) for name in names) else None


def size_of(array: Any) -> int:
    if isinstance(array, MemoryTable):
        return ENTRY_BYTES * array.n_rows
    if _is_lazy(array):  # its entries cannot be known without computing it
        return int(array.npartitions) * _CHUNK_BYTES
    return ENTRY_BYTES * int(array.size)  # SciPy's size counts stored entries


def stamp_of(array: Any) -> tuple[str, int, str]:
    """Returns an array's name, size and version.

    A Dask array has no version, since it may read files that have changed.
    """
    if isinstance(array, MemoryTable):
        return array.name, size_of(array), array.digest(list(array.types))
    if _is_lazy(array):
        return _name(array), 0, ""
    digest = hashlib.sha256(getattr(array, "format", "").encode())
    n_bytes = 0
    for buffer in _buffers_of(array):
        digest.update(buffer.dtype.str.encode())
        digest.update(np.ascontiguousarray(buffer).data)
        n_bytes += buffer.nbytes
    return _name(array), n_bytes, digest.hexdigest()


def check_structure(name: str, array: Any) -> None:
    """Refuses a sparse array with indices outside its shape, which SciPy allows."""
    try:
        if array.format == "coo":
            type(array)((array.data, array.coords), shape=array.shape)
        else:
            array.check_format(full_check=True)
    except ValueError as error:
        raise InputError(f"{name} is malformed: {error}. Build it again.") from None


def source_of(
    name: str,
    shape: tuple[int, ...],
    kind: str,
    options: ReadOptions,
    pieces: list[Piece | Awaiting],
) -> Source:
    if len(shape) == 1:
        column = LabelColumn(None, is_text=False, pieces=pieces)
        return Source(name, shape[0], {FEATURES: LabelReader.shape}, pieces, label_column=column)
    if options.feature_base is not None:
        raise ValueError(f"{options.keyword('feature_base')} does not apply to a matrix.")
    n_rows, n_columns = map(int, reversed(shape) if options.transpose else shape)
    return Source(name, n_rows, {FEATURES: Shape(n_columns, is_whole=kind != "f")}, pieces)


@dataclass(frozen=True, slots=True)
class ArrayPiece:
    """A rectangle of an array, or some of a COO array's entries."""

    name: str
    options: ReadOptions
    array: Any
    first_row: int = 0
    first_column: int = 0

    @property
    def n_bytes(self) -> int:
        return size_of(self.array)

    def split(self, n_bytes: int) -> Iterator[ArrayPiece]:
        """Cuts it into pieces of about `n_bytes`, which share its memory."""
        array = self.array
        format = getattr(array, "format", "dense")
        n_entries = max(n_bytes // ENTRY_BYTES, 1)
        if format == "dense":
            step = max(n_entries // max(array[:1].size, 1), 1)
            for start in range(0, len(array), step):
                yield self._piece_of(array[start : start + step], rows=start)
        elif format == "coo":
            for start in range(0, array.nnz, n_entries):
                data, rows, columns = (b[start : start + n_entries] for b in _buffers_of(array))
                yield self._piece_of(type(array)((data, (rows, columns)), shape=array.shape))
        elif format == "csr":
            for run in cut_by_size(np.diff(array.indptr), n_entries):
                yield self._piece_of(
                    _view_of(array, run, (len(run), array.shape[1])), rows=run.start
                )
        else:
            for run in cut_by_size(np.diff(array.indptr), n_entries):
                view = _view_of(array, run, (array.shape[0], len(run)))
                yield self._piece_of(view, columns=run.start)

    def read(self) -> Iterator[Chunk]:
        n_done = 0
        for chunk in self.split(_CHUNK_BYTES):
            n_done += chunk.n_bytes
            yield Chunk({FEATURES: chunk._entries()}, n_done / max(self.n_bytes, 1))

    def _piece_of(self, array: Any, rows: int = 0, columns: int = 0) -> ArrayPiece:
        corner = self.first_row + rows, self.first_column + columns
        return ArrayPiece(self.name, self.options, array, *corner)

    def _entries(self) -> Entries | Values:
        array, options = self.array, self.options
        if array.ndim == 1:
            return Values(self.first_row + np.arange(len(array)), array)
        if isinstance(array, np.ndarray):
            entries = dense_entries(array)
        else:
            coo = array.tocoo(copy=False)
            entries = Entries(coo.row, coo.col, coo.data)
        rows, columns, values = checked(entries, options, self._place)
        entries = Entries(rows + self.first_row, columns + self.first_column, values)
        return entries.transposed() if options.transpose else entries

    def _place(self, row: int, column: int | None) -> str:
        columns = "" if column is None else f", column {column + self.first_column}"
        return f"{self.name}, row {row + self.first_row}{columns} (counting from 0)"


@dataclass(frozen=True, slots=True)
class _NpzPiece:
    """A whole `.npz` file, whose members cannot be entered midway."""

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
        if array.format not in ("csr", "csc"):
            array = array.tocoo()
        return ArrayPiece(name, self.options, array).read()


def _view_of(array: Any, run: range, shape: tuple[int, int]) -> Any:
    """Takes a run of a CSR array's rows, or of a CSC array's columns, without a copy."""
    offsets = array.indptr[run.start : run.stop + 1]
    entries = slice(offsets[0], offsets[-1])
    # Assigned, because SciPy's constructor copies a small view of a large array.
    view = type(array)(shape)
    view.data = array.data[entries]
    view.indices = array.indices[entries]
    view.indptr = offsets - offsets[0]
    return view


def _computed(name: str, options: ReadOptions, corner: list[int], block: Any) -> ArrayPiece:
    return ArrayPiece(name, options, _normalised(block, options), *corner)


def _is_lazy(array: Any) -> bool:
    return hasattr(array, "to_delayed") and hasattr(array, "chunks")


def _name(array: Any) -> str:
    return f"the array of shape {tuple(map(int, array.shape))}"


def _buffers_of(array: Any) -> list[Array]:
    if isinstance(array, np.ndarray):
        return [array]
    if array.format == "coo":
        return [array.data, *array.coords]
    return [array.data, array.indices, array.indptr]


def _text_labels(array: Any, options: ReadOptions) -> MemoryTable | None:
    """Returns labels that are text as a table, and None for any other array."""
    kind = getattr(getattr(array, "dtype", None), "kind", "O")
    if not options.is_labels or options.transpose or _is_lazy(array) or kind not in "OSUT":
        return None
    if not (isinstance(array, pa.Array | pa.ChunkedArray) or len(getattr(array, "shape", ())) == 1):
        return None
    table = MemoryTable({LABELS: array.to_arrow() if hasattr(array, "to_arrow") else array})
    table.name = f"the array of shape ({table.n_rows},)"
    type = table.sample(LABELS).type
    return table if is_text(type.value_type if is_list(type) else type) else None


def _normalised(array: Any, options: ReadOptions) -> Any:
    """Checks an array, and converts it to one of the kinds that `accept` returns."""
    if _is_lazy(array):
        if np.isnan(array.shape).any():
            raise InputError(
                "The Dask array's chunk sizes are unknown. Call compute_chunk_sizes()."
            )
    elif hasattr(array, "to_scipy_sparse") and array.ndim == 2:
        if array.fill_value != 0:
            raise InputError(f"{_name(array)} has fill_value {array.fill_value}; it must be 0.")
        array = array.to_scipy_sparse()
    elif not hasattr(array, "tocoo"):
        array = _as_numpy(array)
    if array.ndim != 2 and not (array.ndim == 1 and options.is_labels and not options.transpose):
        raise InputError(
            f"{_name(array)} must have two dimensions, or be labels with an id for each row."
        )
    require_numbers(_name(array), array.dtype)
    if hasattr(array, "tocoo"):
        if array.ndim == 1:
            return array.toarray()
        array = array if array.format in ("csr", "csc") else array.tocoo(copy=False)
        check_structure(_name(array), array)
    return array


def _as_numpy(source: Any) -> Array:
    if np.ma.is_masked(source):
        raise InputError("The array has masked values. Say what they are, with array.filled().")
    if isinstance(source, list | tuple) and any(np.ndim(item) for item in source[:1]):
        raise InputError(
            "A list of lists could hold ids or dense rows. Pass a SciPy or NumPy matrix; "
            "scikit-learn's MultiLabelBinarizer makes one from ids."
        )
    if not isinstance(source, list | tuple | range) and not hasattr(source, "__array__"):
        raise TypeError(f"A source is a path, a list of paths or an array, not {type(source)}.")
    return np.asarray(source)


@contextmanager
def _archive(file: SourceFile) -> Iterator[IO[bytes]]:
    """Opens an `.npz` file, and reports any failure to read it as bad input."""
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
