"""Reads AnnData as a source: its matrices, names, labels and fields.

Each matrix has pieces of its own. All else with a row for each cell is read as one table.
"""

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
from daskload.core.counts import CHOSEN, refuse_fractions, require_same_scale
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.formats.anndata import layout
from daskload.formats.anndata.genes import Genes, genes_of, inherited_id_column
from daskload.formats.containers.arrays import StoredMatrix
from daskload.formats.containers.opening import folder_of, is_store, opened, root_file, stamp
from daskload.formats.source import (
    ALIGN,
    Chunk,
    FieldReader,
    Format,
    Piece,
    Reading,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tables.field_readers import reader_for
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import TableMatrix, is_list, is_text
from daskload.formats.tables.table import columns_of, field_readers, row_bytes, table_source
from daskload.formats.text.files import SourceFile

_BATCH_BYTES = 16 * MIB


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    if reading.inherited:
        columns = {column for file in files for column in _columns_in(file, reading)}
        reading = reading.for_table(str(files[0]), columns)
    sources = []
    for file in files:
        with opened(file) as root:
            sources.append(_SourceBuilder(file, root, reading).source())
    _require_same_columns(sources, will_align=reading.options.align)
    require_same_scale({source.name: source.layout for source in sources})
    return sources


def obs_columns(file: SourceFile) -> dict[str, bool]:
    """Lists the plain columns of `obs`, each with whether it is of numbers that have gaps."""
    found = {}
    with opened(file) as root:
        for name in _ObsTable(file, root, []).obs_columns:
            column = layout.find_column(root, f"obs/{name}")
            if column and len(column.shape) == 1 and column.dtype.kind in "biufOSUT":
                is_masked = column.mask is not None and column.dtype.kind in "biu"
                found[name] = is_masked and bool(column.mask[:].any())
    return found


def recognises(file: SourceFile, head: bytes) -> bool:
    """Claims any group that is not Cell Ranger's, so that the message can say what it lacks."""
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
    keywords=frozenset({"columns", "label_columns", "fields", "align"}),
    files_in=partial(root_file, is_array=False),
    stamp=stamp,
    recognises=recognises,
)


def _columns_in(file: SourceFile, reading: Reading) -> list[str]:
    """Lists those of the labels' and fields' columns or paths that the file has."""
    paths = [column for spec in reading.fields for column in spec.columns]
    paths += names_in(reading.options.label_columns or ())
    with opened(file) as root:
        own = _ObsTable(file, root, paths).columns
        return [path for path in paths if path in own or layout.table_columns(root, path)]


def _require_same_columns(sources: list[Source], *, will_align: bool) -> None:
    first = sources[0]
    for source in sources:
        shared = source.side_files.keys() & first.side_files.keys() | {"feature_names"}
        differ = [s for s in sorted(shared) if source.side_files.get(s) != first.side_files.get(s)]
        if differ and not will_align:
            raise InputError(
                f"{source.name} and {first.name} differ in their {differ[-1]}, or in their "
                f"order. {ALIGN}"
            )
        if source.column_names != first.column_names:
            raise InputError(
                f"{source.name} and {first.name} differ in their columns, or in their order. Give "
                "them the same ones."
            )


class _SourceBuilder:
    """Gathers what one open file gives: matrices of their own, and readers of the cells' table."""

    def __init__(self, file: SourceFile, root: Any, reading: Reading) -> None:
        self._file, self._root, self._reading = file, root, reading
        options = reading.options
        self._wanted = {FEATURES: replace(options, columns=options.columns or "X")}
        if options.label_columns:
            self._wanted[LABELS] = options.for_labels()
        named = [c for each in self._wanted.values() for c in names_in(each.columns or ())]
        named += [column for spec in reading.fields for column in spec.columns]
        self._table = _ObsTable(file, root, [c for path in named for c in self._expanded(path)])
        self._shapes: dict[str, Shape] = {}
        self._pieces: list[Piece] = []
        self._readers: dict[str, FieldReader] = {}
        self._genes: dict[str, list[str]] = {}
        self._ids: list[str] | None = None
        self._var: pa.Table | None = None
        self._layout: dict[str, bool | str] = {}
        self._column_names: dict[str, list[str]] = {}

    def source(self) -> Source:
        table = self._table
        dtype = self._reading.options.dtype
        for name, options in self._wanted.items():
            self._add_features_or_labels(name, options)
        specs = []
        for spec in self._reading.fields:
            matrix = self._sparse_matrix_for(spec)
            if matrix:
                self._add_matrix(spec.name, matrix, spec.read_options(dtype))
            else:
                specs.append(spec)
        self._readers |= field_readers(table, [self._with_columns(spec) for spec in specs], dtype)
        for spec in specs:
            self._name_dense_layer(spec)
        names = FieldSpec(ROW_NAME, "text", (table.index,))
        self._readers[ROW_NAME] = reader_for(names, table.name, table.sample, None)
        cells = table_source(table, self._readers, self._reading.range_bytes)
        side_files = {}
        if FEATURES in self._genes:
            side_files["feature_names"] = self._genes[FEATURES]
            if self._ids:
                side_files["feature_ids"] = self._ids
        return replace(
            cells,
            fields={**self._shapes, **cells.fields},
            pieces=[*self._pieces, *cells.pieces],
            side_files=side_files,
            folder=folder_of(self._file),
            column_names=self._column_names,
            feature_table=self._var,
            layout=self._layout,
        )

    def _add_features_or_labels(self, name: str, options: ReadOptions) -> None:
        asked = options.columns or ()
        table = self._table
        paths = names_in(asked)
        if isinstance(asked, Mapping) and len(paths) > 1:
            raise ValueError(f"For AnnData, name one matrix or some obs columns, not {asked!r}.")
        is_obs_column = options.is_labels and paths[0] in table.obs_columns
        matrix = None if is_obs_column or len(paths) > 1 else self._matrix(paths[0])
        if matrix and len(matrix.shape) != 1:
            self._add_matrix(name, matrix, options)
            return
        columns = [column for path in paths for column in self._expanded(path)]
        missing = [column for column in columns if column not in table.columns]
        if missing:
            raise self._missing(missing[0], options)
        samples = {column: table.sample(column) for column in columns}
        type = samples[columns[0]].type
        is_dense = isinstance(asked, Mapping) and "dense" in asked
        is_one_column = columns == paths and len(columns) == 1 and not is_list(type)
        if options.is_labels and is_one_column and (is_text(type) or not is_dense):
            are_names = is_text(type) or pa.types.is_dictionary(type)
            are_names |= self._reading.labels_are_names
            self._readers[name] = _ObsLabels(table.name, columns[0], are_names)
            return
        dense = replace(options, columns={"dense": columns[0]} if len(columns) == 1 else columns)
        self._readers[name] = TableMatrix.find(table.name, samples, dense)
        if not any(is_list(sample.type) for sample in samples.values()):
            self._column_names[name] = [c.removeprefix(f"{paths[0]}/") for c in columns]

    def _sparse_matrix_for(self, spec: FieldSpec) -> StoredMatrix | None:
        """Finds the sparse matrix that a field names, or None if it is to be read from columns."""
        path = spec.columns[0]
        matrix = self._matrix(path) if _has_row_per_cell(path) else None
        if matrix is None:
            return None
        is_by_gene = not path.startswith(("obs/", "obsm/"))
        if is_by_gene and spec.form == "indices":
            raise InputError(
                f"{self._file}: {path!r} holds values, not indices. Give the field "
                f"{spec.name!r} that path alone; a dense layer then becomes a vector."
            )
        if is_by_gene and matrix.layout == "dense" and self._reading.options.align:
            raise InputError(
                f"{self._file}: {path!r} is dense, so the field {spec.name!r} would be a vector, "
                "which cannot be aligned. Save it as a sparse matrix, or leave the field out."
            )
        return None if matrix.layout == "dense" or spec.form else matrix

    def _name_dense_layer(self, spec: FieldSpec) -> None:
        """Names the components of a dense layer's vector after the genes."""
        reader: Any = self._readers[spec.name]
        genes = self._genes.get(FEATURES)
        path = spec.columns[0]
        if genes and path.startswith("layers/") and getattr(reader.shape, "width", 0) == len(genes):
            shape = replace(reader.shape, components=tuple(genes))
            self._readers[spec.name] = replace(reader, shape=shape)

    def _add_matrix(self, name: str, matrix: StoredMatrix, options: ReadOptions) -> None:
        n_rows, shape, pieces = matrix.open(self._root, name, options, self._reading.range_bytes)
        self._table.require_rows(matrix.path, n_rows)
        if not matrix.path.startswith("obsm/"):
            var, genes = self._genes_of(matrix)
            if genes.names:
                self._genes[name] = genes.names
                shape = shape._replace(names_checksum=checksum(genes.names))
            if name == FEATURES:
                self._var, self._ids = var, genes.ids
                self._note_counts(matrix)
        self._shapes[name] = shape
        self._pieces += pieces

    def _genes_of(self, matrix: StoredMatrix) -> tuple[pa.Table | None, Genes]:
        path = "raw/var" if matrix.path in ("raw/X", "raw.X") else "var"
        var = layout.read_table(self._root, path)
        asked, inherited = self._reading.options.feature_ids, self._reading.inherited
        if asked is None and inherited and var is not None:
            asked = inherited_id_column(inherited.recipe.meaning.recipe, var.column_names)
        return var, genes_of(str(self._file), layout.index_names(self._root, path), var, asked)

    def _note_counts(self, matrix: StoredMatrix) -> None:
        """Records whether the features are counts. Fractions that the user has chosen may be."""
        holds_counts = layout.holds_counts(self._root, matrix)
        if holds_counts:
            self._layout["counts"] = True
        if holds_counts is not False:
            return
        elsewhere = self._place_of_counts()
        # scanpy's usual workflow leaves logarithms in raw, where CELLxGENE has the counts.
        is_mistaken = elsewhere and matrix.path in ("raw/X", "raw.X")
        is_chosen = self._reading.options.columns and not is_mistaken
        self._layout["counts"] = CHOSEN if is_chosen else False
        if elsewhere:
            self._layout["counts_at"] = elsewhere
        inherited = self._reading.inherited
        if inherited and inherited.expects_counts:
            refuse_fractions(str(matrix), inherited.recipe.meaning.name, elsewhere)

    def _place_of_counts(self) -> str | None:
        for path in ("X", "raw/X", *layout.names_in_group(self._root, "layers")):
            other = self._matrix(path)
            if other and layout.holds_counts(self._root, other):
                return path
        return None

    def _matrix(self, path: str) -> StoredMatrix | None:
        return layout.find_matrix(self._file, self._root, path)

    def _expanded(self, path: str) -> list[str]:
        """Expands the path of a table in `obsm` into the paths of its columns."""
        table = layout.table_columns(self._root, path) if path.startswith("obsm/") else None
        return [f"{path}/{column}" for column in table[1]] if table and table[1] else [path]

    def _with_columns(self, spec: FieldSpec) -> FieldSpec:
        columns = tuple(column for path in spec.columns for column in self._expanded(path))
        if columns == spec.columns or spec.form not in (None, "dense"):
            return spec
        return replace(spec, form="dense", columns=columns)

    def _missing(self, path: str, options: ReadOptions) -> InputError:
        table = self._table
        keyword = options.keyword("columns")
        others = [c for c in table.columns if c not in table.obs_columns]
        if options.is_labels:
            listed = ", ".join([*table.obs_columns, *(c for c in others if c.startswith("obsm/"))])
            return InputError(f"{self._file} has no obs column {path!r}. It has: {listed}.")
        listed = ", ".join([*filter(self._matrix, ("X", "raw/X")), *others]) or "nothing"
        return InputError(f"{self._file} has no matrix {path!r}. Pass {keyword}= from: {listed}.")


class _ObsTable:
    """Presents the `obs` columns, and other columns by their paths, as a `Table`."""

    metadata: Mapping[bytes, bytes] | None = None

    def __init__(self, file: SourceFile, root: Any, paths: list[str]) -> None:
        """`paths` are all that the user has named, which may lie outside `obs`."""
        obs = layout.table_columns(root, "obs")
        if obs is None:
            raise _not_anndata(file, root)
        self.name = str(file)
        self._file, self._root = file, root
        index_name, self.obs_columns = obs
        self.index = f"obs/{index_name}"
        found = [path for path in paths if _has_row_per_cell(path) and self._exists(path)]
        self._paths = {name: f"obs/{name}" for name in self.obs_columns}
        self._paths = {path: path for path in [self.index, *found]} | self._paths
        self.columns = list(dict.fromkeys([*self.obs_columns, *found]))
        if not set(paths) <= set(self.columns):  # so that the message can offer the others
            listed = [path for g in ("obsm", "layers") for path in layout.names_in_group(root, g)]
            self.columns = list(dict.fromkeys([*self.columns, *listed]))
        index = layout.find_column(root, self.index)
        self.n_rows = index.shape[0] if index else 0
        self._samples: dict[str, pa.Array] = {}  # so that pieces can be made after the file is shut

    def sample(self, column: str) -> pa.Array:
        if column not in self._samples:
            self._samples[column] = self._first_row(column)
        return self._samples[column]

    def _first_row(self, column: str) -> pa.Array:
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
        return [_ObsPiece(self._file, paths, readers, span, n_bytes) for span in spans]

    def _exists(self, path: str) -> bool:
        found = layout.find_column(self._root, path)
        return bool(found or layout.find_matrix(self._file, self._root, path))


class _ObsLabels(LabelReader):
    """Reads labels from `obs`: categories are names, booleans ids, and a null is no label."""

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        array = batch[self.column]
        rows = np.arange(first_row, first_row + len(batch))
        if pa.types.is_dictionary(array.type):
            names = pa.array(map(str, array.dictionary.to_pylist()), pa.large_string())
            is_numeric = pa.types.is_integer(array.type.value_type)
            return Values(rows, names.take(array.indices), names, is_numeric)
        if self.is_text:
            return Values(rows, as_strings(array))
        is_present = array.is_valid().to_numpy(zero_copy_only=False)
        return Values(rows[is_present], array.drop_null().to_numpy(zero_copy_only=False))


@dataclass(frozen=True, slots=True)
class _ObsPiece:
    file: SourceFile
    paths: Mapping[str, str]
    readers: Mapping[str, FieldReader]
    span: slice
    row_bytes: int

    @property
    def n_bytes(self) -> int:
        return int(self.row_bytes * (self.span.stop - self.span.start))

    def read(self) -> Iterator[Chunk]:
        first = self.span.start
        n_rows = self.span.stop - first
        for chunk in chunks_of(n_rows, _BATCH_BYTES // self.row_bytes + 1):
            span = slice(first + chunk.start, first + chunk.stop)
            with opened(self.file) as root:
                found = {c: layout.find_column(root, path) for c, path in self.paths.items()}
                batch = pa.record_batch({c: each.read(span) for c, each in found.items() if each})
            fields = {name: reader.read(batch, span.start) for name, reader in self.readers.items()}
            yield Chunk(fields, chunk.stop / n_rows)


def _has_row_per_cell(path: str) -> bool:
    return path in ("X", "raw/X") or path.startswith(("obs/", "obsm/", "layers/"))


def _not_anndata(file: SourceFile, root: Any) -> InputError:
    example = next((name for name in root if hasattr(root[name], "dtype")), "NAME")
    is_zarr = not hasattr(root, "filename")
    hint = f"For one of its arrays, add the name to the address: .../{example}. " if is_zarr else ""
    return InputError(
        f"{file} is not AnnData, as it has no obs table. {hint}Or load the matrix yourself, and "
        "pass it as an array."
    )
