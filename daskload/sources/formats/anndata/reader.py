"""AnnData as a source: its matrices, names and labels."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME
from daskload.segments.stored.destination import is_written_by_jobs
from daskload.segments.stored.manifest import checksum
from daskload.sources.fields.table import field_readers, table_source
from daskload.sources.formats.anndata.obs import ObsTable, find_array, is_sparse
from daskload.sources.formats.anndata.opening import ROOT_FILES, opened
from daskload.sources.formats.arrays import ENTRY_BYTES, ArrayPiece, check_structure
from daskload.sources.interface import (
    Chunk,
    Entries,
    Format,
    Piece,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.sources.tables import names_in
from daskload.sources.text.files import SourceFile
from daskload.sources.values import checked_indices, require_numbers
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location
from daskload.support.arrays import Array, cut_by_size
from daskload.support.errors import InputError
from daskload.table.arrow import large_strings
from daskload.table.schema import FieldType, TextType

_OBS_ROWS = 2**18  # read at once


def files_in(folder: Location) -> list[Location]:
    """A store is known by its root's metadata."""
    names = folder.names()
    return [folder / name for name in ROOT_FILES if name in names][:1]


def stamp(file: Location) -> Stamp:
    """An edit in place leaves the root alone, so a store's stamp covers all its files."""
    root = file.stamp()
    if file.name not in ROOT_FILES or file.is_web:  # a web server need not list its folders
        return root
    entries = file.parent.walk(skip=lambda name: is_written_by_jobs(name) or name == ".DS_Store")
    stamps = sorted(
        (entry.location.path.removeprefix(file.parent.path), entry.stamp)
        for entry in entries
        if not entry.is_folder
    )
    versions = [(path, each.n_bytes, each.version) for path, each in stamps]
    marks = root.change_mark and _digest([each.change_mark for _, each in stamps])
    return root._replace(fine_version=_digest(versions), change_mark=marks)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    sources = [_open_file(file, reading) for file in files]
    for source in sources:
        for subject, names in source.side_files.items():
            if names != sources[0].side_files.get(subject):
                raise InputError(
                    f"{source.name} and {sources[0].name} differ in their {subject}, or in their "
                    "order. Align them first, as anndata.concat does."
                )
    return sources


FORMAT = Format(
    "anndata",
    (".h5ad",),
    open_files,
    frozenset({"columns", "label_columns", "fields"}),
    files_in,
    stamp,
)


def _open_file(file: SourceFile, reading: Reading) -> Source:
    options = reading.options
    with opened(file) as root:
        n_rows, shape, pieces = _matrix(
            file, root, FEATURES, _one(options.columns or "X"), options, reading
        )
        shapes: dict[str, Shape | FieldType] = {FEATURES: shape, ROW_NAME: TextType()}
        index = f"obs/{root['obs'].attrs['_index']}"
        spans = [
            range(first, min(first + _OBS_ROWS, n_rows)) for first in range(0, n_rows, _OBS_ROWS)
        ]
        pieces += [_Names(file, index, span) for span in spans]
        genes = _genes(root, _one(options.columns or "X"))
        names = {} if genes is None else {"feature_names": genes}
        column = _one(options.label_columns) if options.label_columns else ""
        if column and column.startswith("obsm/"):
            _, shapes[LABELS], more = _matrix(
                file, root, LABELS, column, options.for_labels(), reading
            )
            pieces += more
        elif column:
            if column not in (known := list(root["obs"].attrs["column-order"])):
                raise InputError(
                    f"{file} has no obs column {column!r}. It has: {', '.join(known)}."
                )
            categories = _categories(root[f"obs/{column}"])
            shapes[LABELS] = Shape(
                None if categories is None else len(categories), has_values=False
            )
            names |= {} if categories is None else {"label_names": categories.tolist()}
            pieces += [
                _Labels(file, f"obs/{column}", span, categories, options.for_labels())
                for span in spans
            ]
        cells = _fields(file, root, n_rows, reading)
    return replace(
        cells,
        fields={**shapes, **cells.fields},
        pieces=[*pieces, *cells.pieces],
        side_files=names,
        folder=str(file.location.parent) if file.location.name in ROOT_FILES else None,
    )


def _fields(file: SourceFile, root: Any, n_rows: int, reading: Reading) -> Source:
    table = ObsTable(file, root, n_rows, [c for spec in reading.fields for c in spec.columns])
    sparse = [s for s in reading.fields if not s.form and is_sparse(find_array(root, s.columns[0]))]
    for spec in reading.fields:
        if (
            spec.form == "indices"
            and not spec.columns[0].startswith(("obs/", "obsm/"))
            and find_array(root, spec.columns[0]) is not None
        ):
            raise InputError(
                f"{file}: {spec.columns[0]!r} holds values, not indices. Give the field "
                f"{spec.name!r} that path alone; a dense layer then becomes a vector."
            )
    others = [spec for spec in reading.fields if spec.name not in {s.name for s in sparse}]
    readers = field_readers(table, others, reading.options.dtype)
    source = table_source(table, readers, reading.range_bytes)
    for spec in sparse:
        options = spec.read_options(reading.options.dtype)
        n_found, shape, pieces = _matrix(file, root, spec.name, spec.columns[0], options, reading)
        if n_found != n_rows:
            raise InputError(
                f"{file}: {spec.columns[0]!r} has {n_found:,} rows, and the features have "
                f"{n_rows:,}. Write the file again with anndata."
            )
        fields = {**source.fields, spec.name: shape}
        source = replace(source, fields=fields, pieces=[*source.pieces, *pieces])
    return source


def _one(columns: Any) -> str:
    if len(names := names_in(columns)) != 1:
        raise ValueError(f"For AnnData, name one matrix or obs column, not {columns!r}.")
    return names[0]


def _matrix(
    file: SourceFile, root: Any, field: str, path: str, options: ReadOptions, reading: Reading
) -> tuple[int, Shape, list[Piece]]:
    node = root[path]
    is_dense = hasattr(node, "dtype")
    n_rows, n_columns = map(int, node.shape if is_dense else node.attrs["shape"])
    require_numbers(f"{file}, {path},", dtype := (node if is_dense else node["data"]).dtype)
    sizes = ENTRY_BYTES * (
        np.full(n_rows, n_columns) if is_dense else np.diff(node["indptr"][:]).astype(int)
    )
    runs = cut_by_size(sizes, reading.range_bytes)
    pieces: list[Piece] = [
        _Slab(file, field, path, run, options, int(sizes[run.start : run.stop].sum()))
        for run in runs
    ]
    genes = _genes(root, path)
    return (
        n_rows,
        Shape(n_columns, True, dtype.kind != "f", checksum(genes) if genes else None),
        pieces,
    )


def _genes(root: Any, path: str) -> list[str] | None:
    """The names of a matrix's columns."""
    if path.startswith("obsm/"):
        return None
    variables = root["raw/var" if path == "raw/X" else "var"]
    return list(_strings(variables[variables.attrs["_index"]]).tolist())


def _strings(node: Any, span: slice = slice(None)) -> Array:
    node = node if hasattr(node, "dtype") else node["values"]
    is_encoded = hasattr(node, "asstr") and node.dtype.kind in "OS"
    return np.array((node.asstr() if is_encoded else node)[span].tolist(), str)


def _categories(node: Any) -> Array | None:
    """None for a column of numbers, which are ids as they stand."""
    if not hasattr(node, "dtype") and "categories" in node:
        return _strings(node["categories"])
    values = node if hasattr(node, "dtype") else node["values"]
    return (
        None
        if values.dtype.kind in "biuf"
        else np.unique(_strings(values)[_is_present(node, slice(None))])
    )


def _is_present(node: Any, span: slice) -> Any:
    return slice(None) if hasattr(node, "dtype") else ~node["mask"][span]


@dataclass(frozen=True, slots=True)
class _Slab:
    """Some rows of a matrix, or some columns if it is CSC."""

    file: SourceFile
    field: str
    path: str
    span: range
    options: ReadOptions
    n_bytes: int

    def read(self) -> Iterator[Chunk]:
        from scipy.sparse import csr_array

        name, first, stop = f"{self.file}, {self.path}", self.span.start, self.span.stop
        with opened(self.file) as root:
            node = root[self.path]
            if hasattr(node, "dtype"):
                block = ArrayPiece(name, self.options, node[first:stop], first)
            else:
                is_csc, offsets = (
                    node.attrs["encoding-type"] == "csc_matrix",
                    node["indptr"][first : stop + 1],
                )
                parts = (node[part][offsets[0] : offsets[-1]] for part in ("data", "indices"))
                shape = len(self.span), int(node.attrs["shape"][0 if is_csc else 1])
                check_structure(
                    name, array := csr_array((*parts, offsets - offsets[0]), shape=shape)
                )
                block = (
                    ArrayPiece(name, self.options, array.T, 0, first)
                    if is_csc
                    else ArrayPiece(name, self.options, array, first)
                )
        return (Chunk({self.field: chunk.fields[FEATURES]}, chunk.done) for chunk in block.read())


@dataclass(frozen=True, slots=True)
class _Names:
    file: SourceFile
    path: str
    span: range

    @property
    def n_bytes(self) -> int:
        return ENTRY_BYTES * len(self.span)

    def read(self) -> Iterator[Chunk]:
        with opened(self.file) as root:
            names = _strings(root[self.path], slice(self.span.start, self.span.stop))
        strings = large_strings(np.strings.encode(names, "utf-8").tolist())
        yield Chunk({ROW_NAME: Values(np.arange(self.span.start, self.span.stop), strings)}, 1)


@dataclass(frozen=True, slots=True)
class _Labels(_Names):
    categories: Array | None
    options: ReadOptions

    def read(self) -> Iterator[Chunk]:
        span, rows = slice(self.span.start, self.span.stop), np.array(self.span)
        with opened(self.file) as root:
            node = root[self.path]
            if not hasattr(node, "dtype") and "codes" in node:
                ids = node["codes"][span]
                present = ids >= 0
            elif self.categories is None:
                ids, present = (
                    (node if hasattr(node, "dtype") else node["values"])[span],
                    _is_present(node, span),
                )
            else:
                ids, present = (
                    np.searchsorted(self.categories, _strings(node, span)),
                    _is_present(node, span),
                )
        options = (
            self.options
            if self.categories is None
            else ReadOptions(n_features=len(self.categories), is_labels=True)
        )
        columns = checked_indices(
            rows[present],
            ids[present],
            options,
            lambda row, _: f"{self.file}, {self.path}, row {row}",
        )
        yield Chunk({LABELS: Entries(rows[present], columns, None)}, 1)
