"""AnnData as a source: its matrices, names, labels and fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, chunks_of
from daskload.core.builtin_fields import FEATURES, LABELS, ROW_NAME
from daskload.core.categories import as_strings
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.formats.anndata import layout
from daskload.formats.containers.arrays import StoredMatrix
from daskload.formats.containers.opening import folder_of, is_store, opened, root_file, stamp
from daskload.formats.recipe import for_table
from daskload.formats.source import (
    ALIGN,
    Chunk,
    Format,
    Piece,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tables.field_readers import FieldReader, reader_for
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import TableMatrix, is_list, is_text
from daskload.formats.tables.table import columns_of, field_readers, row_bytes, table_source
from daskload.formats.text.files import SourceFile

# What AnnData holds for each cell, as a table: `obs` columns, and other columns by their path.

_BATCH_BYTES = 16 * MIB


def is_of_cells(path: str) -> bool:
    return path in ("X", "raw/X") or path.startswith(("obs/", "obsm/", "layers/"))


class ObsTable:
    metadata: Mapping[bytes, bytes] | None = None

    def __init__(self, file: SourceFile, root: Any, paths: list[str]) -> None:
        """`paths` are what else the user has named."""
        if (obs := layout.table_columns(root, "obs")) is None:
            example = next((n for n in root if hasattr(root[n], "dtype")), "NAME")
            is_zarr = not hasattr(root, "filename")
            raise InputError(
                f"{file} is not AnnData, as it has no obs table. "
                + f"For one of its arrays, add the name to the address: .../{example}. " * is_zarr
                + "Or load the matrix yourself, and pass it as an array."
            )
        self.name, self._file, self._root = str(file), file, root
        self.index, self.obs_columns = f"obs/{obs[0]}", obs[1]
        found = [path for path in paths if is_of_cells(path) and self._exists(path)]
        self._paths = {name: f"obs/{name}" for name in self.obs_columns}
        self._paths = {path: path for path in [self.index, *found]} | self._paths
        self.columns = list(dict.fromkeys([*self.obs_columns, *found]))
        if not set(paths) <= set(self.columns):  # so that the message can offer the others
            listed = [path for g in ("obsm", "layers") for path in layout.names_in_group(root, g)]
            self.columns = list(dict.fromkeys([*self.columns, *listed]))
        index = layout.find_column(root, self.index)
        self.n_rows = index.shape[0] if index else 0

    def sample(self, column: str) -> pa.Array:
        found = layout.find_column(self._root, self._paths[column])
        if found is None or len(found.shape) > 2 or found.dtype.kind not in "biufOSUT":
            raise InputError(
                f"{self.name}: {column!r} is not a column of numbers, strings or categories, nor a "
                "dense array of two dimensions. Name a sparse matrix by its path alone."
            )
        self.require_rows(column, found.shape[0])
        return found.read(slice(0, 1))

    def require_rows(self, path: str, n_rows: int) -> None:
        if n_rows != self.n_rows:
            raise InputError(
                f"{self.name}: {path!r} has {n_rows:,} rows, and obs has {self.n_rows:,}. Write "
                "the file again with anndata."
            )

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]:
        paths = {column: self._paths[column] for column in columns_of(readers)}
        n_bytes = row_bytes(pa.table({column: self.sample(column) for column in paths})) + 32
        spans = chunks_of(self.n_rows, range_bytes // n_bytes + 1)
        return [_Cells(self._file, paths, readers, span, n_bytes) for span in spans]

    def _exists(self, path: str) -> bool:
        found = layout.find_column(self._root, path)
        return bool(found or layout.find_matrix(self._file, self._root, path))


class ObsLabels(LabelReader):
    """Categories are names whatever they hold, booleans are ids, and a null is no label."""

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        array, rows = batch[self.column], np.arange(first_row, first_row + len(batch))
        if pa.types.is_dictionary(array.type):
            names = pa.array(map(str, array.dictionary.to_pylist()), pa.large_string())
            is_numeric = pa.types.is_integer(array.type.value_type)
            return Values(rows, names.take(array.indices), names, is_numeric)
        if self.is_text:
            return Values(rows, as_strings(array))
        is_present = array.is_valid().to_numpy(zero_copy_only=False)
        return Values(rows[is_present], array.drop_null().to_numpy(zero_copy_only=False))


@dataclass(frozen=True, slots=True)
class _Cells:
    file: SourceFile
    paths: Mapping[str, str]
    readers: Mapping[str, FieldReader]
    span: slice
    row_bytes: int

    @property
    def n_bytes(self) -> int:
        return int(self.row_bytes * (self.span.stop - self.span.start))

    def read(self) -> Iterator[Chunk]:
        first, n_rows = self.span.start, self.span.stop - self.span.start
        for chunk in chunks_of(n_rows, _BATCH_BYTES // self.row_bytes + 1):
            span = slice(first + chunk.start, first + chunk.stop)
            with opened(self.file) as root:
                found = {c: layout.find_column(root, path) for c, path in self.paths.items()}
                batch = pa.record_batch({c: each.read(span) for c, each in found.items() if each})
            fields = {name: reader.read(batch, span.start) for name, reader in self.readers.items()}
            yield Chunk(fields, chunk.stop / n_rows)


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    if reading.inherited:
        columns = {column for file in files for column in _columns_in(file, reading)}
        reading = for_table(reading, str(files[0]), columns)
    sources = []
    for file in files:
        with opened(file) as root:
            sources.append(_AnnData(file, root, reading).source())
    first = sources[0]
    for source in sources:
        shared = source.side_files.keys() & first.side_files.keys() | {"feature_names"}
        differ = [s for s in sorted(shared) if source.side_files.get(s) != first.side_files.get(s)]
        if differ and not reading.options.align:
            raise InputError(
                f"{source.name} and {first.name} differ in their {differ[-1]}, or in their "
                f"order. {ALIGN}"
            )
        if source.column_names != first.column_names:
            raise InputError(
                f"{source.name} and {first.name} differ in their columns, or in their order. Give "
                "them the same ones."
            )
    return sources


def _columns_in(file: SourceFile, reading: Reading) -> list[str]:
    """Those of the labels' and fields' columns or paths that the file has."""
    paths = [column for spec in reading.fields for column in spec.columns]
    paths += names_in(reading.options.label_columns or ())
    with opened(file) as root:
        own = ObsTable(file, root, paths).columns
        return [path for path in paths if path in own or layout.table_columns(root, path)]


def recognises(file: SourceFile, head: bytes) -> bool:
    """Any group that is not Cell Ranger's, so that the message says what it lacks."""
    if not is_store(file, head):
        return False
    with opened(file) as root:
        if hasattr(root, "dtype"):
            return False
        return "obs" in root or not any(f"{name}/barcodes" in root for name in root)


FORMAT = Format(
    "anndata",
    (".h5ad",),
    open_files,
    frozenset({"columns", "label_columns", "fields", "align"}),
    partial(root_file, is_array=False),
    stamp,
    recognises,
)


class _AnnData:
    """Gathers what one open file gives: matrices of their own, and readers of the cells' table."""

    def __init__(self, file: SourceFile, root: Any, reading: Reading) -> None:
        self._file, self._root, self._reading = file, root, reading
        options = reading.options
        self._wanted = {FEATURES: replace(options, columns=options.columns or "X")}
        if options.label_columns:
            self._wanted[LABELS] = options.for_labels()
        named = [c for each in self._wanted.values() for c in names_in(each.columns or ())]
        named += [column for spec in reading.fields for column in spec.columns]
        self._table = ObsTable(file, root, [c for path in named for c in self._expanded(path)])
        self._shapes: dict[str, Shape] = {}
        self._pieces: list[Piece] = []
        self._readers: dict[str, FieldReader] = {}
        self._genes: dict[str, list[str]] = {}
        self._var: pa.Table | None = None
        self._column_names: dict[str, list[str]] = {}

    def source(self) -> Source:
        table, dtype = self._table, self._reading.options.dtype
        for name, options in self._wanted.items():
            self._add_features_or_labels(name, options)
        specs = [spec for spec in self._reading.fields if not self._add_sparse_field(spec)]
        self._readers |= field_readers(table, list(map(self._with_columns, specs)), dtype)
        for spec in specs:
            self._name_dense_layer(spec)
        names = FieldSpec(ROW_NAME, "text", (table.index,))
        self._readers[ROW_NAME] = reader_for(names, table.name, table.sample, None)
        cells = table_source(table, self._readers, self._reading.range_bytes)
        genes, side_files = self._genes.get(FEATURES), {}
        if genes is not None:
            side_files["feature_names"] = genes
            if ids := layout.gene_ids(self._var):
                side_files["feature_ids"] = ids
        return replace(
            cells,
            fields={**self._shapes, **cells.fields},
            pieces=[*self._pieces, *cells.pieces],
            side_files=side_files,
            folder=folder_of(self._file),
            column_names=self._column_names,
            feature_table=self._var,
        )

    def _add_features_or_labels(self, name: str, options: ReadOptions) -> None:
        asked, table = options.columns or (), self._table
        paths = names_in(asked)
        if isinstance(asked, Mapping) and len(paths) > 1:
            raise ValueError(f"For AnnData, name one matrix or some obs columns, not {asked!r}.")
        is_obs_column = options.is_labels and paths[0] in table.obs_columns
        matrix = None if is_obs_column or len(paths) > 1 else self._matrix(paths[0])
        if matrix and len(matrix.shape) != 1:
            self._add_matrix(name, matrix, options)
            return
        columns = [column for path in paths for column in self._expanded(path)]
        if missing := [column for column in columns if column not in table.columns]:
            raise self._missing(missing[0], options)
        samples = {column: table.sample(column) for column in columns}
        type, is_dense = samples[columns[0]].type, isinstance(asked, Mapping) and "dense" in asked
        is_one_column = columns == paths and len(columns) == 1 and not is_list(type)
        if options.is_labels and is_one_column and (is_text(type) or not is_dense):
            are_names = is_text(type) or pa.types.is_dictionary(type)
            are_names |= self._reading.labels_are_names
            self._readers[name] = ObsLabels(table.name, columns[0], are_names)
            return
        dense = replace(options, columns={"dense": columns[0]} if len(columns) == 1 else columns)
        self._readers[name] = TableMatrix.find(table.name, samples, dense)
        if not any(is_list(sample.type) for sample in samples.values()):
            self._column_names[name] = [c.removeprefix(f"{paths[0]}/") for c in columns]

    def _add_sparse_field(self, spec: FieldSpec) -> bool:
        """Says whether it was one."""
        path = spec.columns[0]
        matrix = self._matrix(path) if is_of_cells(path) else None
        if matrix and spec.form == "indices" and not path.startswith(("obs/", "obsm/")):
            raise InputError(
                f"{self._file}: {path!r} holds values, not indices. Give the field "
                f"{spec.name!r} that path alone; a dense layer then becomes a vector."
            )
        is_by_gene = matrix and not path.startswith(("obs/", "obsm/"))
        if matrix and is_by_gene and matrix.layout == "dense" and self._reading.options.align:
            raise InputError(
                f"{self._file}: {path!r} is dense, so the field {spec.name!r} would be a vector, "
                "which cannot be aligned. Save it as a sparse matrix, or leave the field out."
            )
        if matrix is None or matrix.layout == "dense" or spec.form:
            return False
        self._add_matrix(spec.name, matrix, spec.read_options(self._reading.options.dtype))
        return True

    def _name_dense_layer(self, spec: FieldSpec) -> None:
        """It is a vector, whose components are the genes."""
        reader: Any = self._readers[spec.name]
        genes, path = self._genes.get(FEATURES), spec.columns[0]
        if genes and path.startswith("layers/") and getattr(reader.shape, "width", 0) == len(genes):
            shape = replace(reader.shape, components=tuple(genes))
            self._readers[spec.name] = replace(reader, shape=shape)

    def _add_matrix(self, name: str, matrix: StoredMatrix, options: ReadOptions) -> None:
        n_rows, shape, pieces = matrix.open(self._root, name, options, self._reading.range_bytes)
        self._table.require_rows(matrix.path, n_rows)
        if not matrix.path.startswith("obsm/"):
            var = "raw/var" if matrix.path in ("raw/X", "raw.X") else "var"
            index = layout.table_columns(self._root, var)
            column = index and layout.find_column(self._root, f"{var}/{index[0]}")
            if column and (genes := column.texts()):
                self._genes[name], shape = genes, shape._replace(names_checksum=checksum(genes))
            if name == FEATURES:
                self._var = layout.read_table(self._root, var)
        self._shapes[name] = shape
        self._pieces += pieces

    def _matrix(self, path: str) -> StoredMatrix | None:
        return layout.find_matrix(self._file, self._root, path)

    def _expanded(self, path: str) -> list[str]:
        """A table in `obsm` stands for its columns."""
        table = layout.table_columns(self._root, path) if path.startswith("obsm/") else None
        return [f"{path}/{column}" for column in table[1]] if table and table[1] else [path]

    def _with_columns(self, spec: FieldSpec) -> FieldSpec:
        columns = tuple(column for path in spec.columns for column in self._expanded(path))
        if columns == spec.columns or spec.form not in (None, "dense"):
            return spec
        return replace(spec, form="dense", columns=columns)

    def _missing(self, path: str, options: ReadOptions) -> InputError:
        table, keyword = self._table, options.keyword("columns")
        others = [c for c in table.columns if c not in table.obs_columns]
        if options.is_labels:
            listed = ", ".join([*table.obs_columns, *(c for c in others if c.startswith("obsm/"))])
            return InputError(f"{self._file} has no obs column {path!r}. It has: {listed}.")
        listed = ", ".join([*filter(self._matrix, ("X", "raw/X")), *others]) or "nothing"
        return InputError(f"{self._file} has no matrix {path!r}. Pass {keyword}= from: {listed}.")
