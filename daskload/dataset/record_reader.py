"""Reads records in memory by a dataset's recipe, with the readers that `convert` uses."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS
from daskload.core.categories import codes_of
from daskload.core.column_moves import MISSED_TYPE
from daskload.core.compatibility import match
from daskload.core.errors import InputError
from daskload.core.meaning import Axis, Meaning
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import DenseType, FieldType, MatrixType, Schema
from daskload.dataset.recoding import Recoding, require_half
from daskload.formats import arrays
from daskload.formats.anndata.layout import InMemoryAnnData, is_anndata
from daskload.formats.recipe import Recipe, known_names, present_labels
from daskload.formats.source import Entries, FieldReader, ReadOptions, Shape
from daskload.formats.tables import records
from daskload.formats.tables.checks import read_column, tidied
from daskload.formats.tables.column_choice import (
    Columns,
    Hash,
    Numbers,
    Vocabulary,
    hashed_names,
    names_in,
    parts_of,
)
from daskload.formats.tables.field_specs import FieldSpec, hashed_columns
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.labels import LabelReader, by_id, by_name, yes_or_no
from daskload.formats.tables.matrices import is_text, tidy_csr
from daskload.formats.tables.matrix_readers import column_names, matrix_readers
from daskload.formats.tables.named_matrix import NamedMatrix
from daskload.formats.tables.records import NAME, Holds, Records
from daskload.formats.tables.table import field_readers

_MOST_PLANS = 64
_OPEN_WIDTH = 2**36  # of a matrix that states none. With a row's number, an index fits 63 bits.


class _Request(NamedTuple):
    """What is read of records that have some of the optional columns."""

    options: ReadOptions
    specs: list[FieldSpec]
    wanted: dict[str, Holds]


class _RecordPlan(NamedTuple):
    """How to read columns of some names and types."""

    readers: dict[str, FieldReader]
    schema: Schema  # of what they give
    recoding: Recoding


class RecordReader:
    """Turns records into rows. Any thread may use it: its only state is a cache of fixed plans."""

    def __init__(self, meaning: Meaning, kept: Axis) -> None:
        """`kept` are the features after the steps, which are those that a model sees."""
        self._meaning = meaning
        self._kept = kept
        self._recipe = Recipe(meaning)
        self._type = meaning.schema.matrix(FEATURES)
        columns, aliases = self._recipe.columns()
        label_columns, self._label_aliases = self._recipe.label_columns()
        feature_base = self._recipe.get("feature_base") if self._recipe.has_fixed_columns else None
        self._options = ReadOptions(
            self._type.dtype,
            feature_base=feature_base,
            label_base=self._recipe.get("label_base"),
            columns=columns,
            label_columns=label_columns,
            aliases=aliases,
        )
        self._specs = [spec for spec in self._recipe.fields() if spec.form != "text"]
        self._optional = [
            *names_in(label_columns or ()),
            *(c for s in self._specs for c in s.columns),
        ]
        parts = parts_of(columns)
        is_one_hash = len(parts) == 1 and isinstance(parts[0], Hash) and not parts[0].cut.splits
        is_one_hash = is_one_hash and not self._recipe.get("list_columns")
        known = known_names(self._options, self._specs)
        self._padded = self._recipe.shown("padded_columns", known)
        self._lists = self._recipe.shown("list_columns", known)
        self._hash = HashedMatrix(NAME, self._options, parts[0]) if is_one_hash else None  # type: ignore[arg-type]
        # A CSV file's cells were text, which its reader tidied before it hashed or coded them.
        self._is_of_csv = self._recipe.get("format") == "csv"
        textual = [*hashed_names(columns), *self._optional]
        self._spellings = self._recipe.spellings(known, textual)
        self._categorical = {spec.columns[0] for spec in self._specs if spec.form == "category"}
        self._categorical -= hashed_names(columns) | hashed_columns(self._specs)
        self._requests: dict[Any, _Request] = {}
        self._plans: dict[Any, _RecordPlan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordReader, (self._meaning, self._kept)

    def read(self, given: Any) -> Rows:
        """Reads the features, and any labels and fields that the records hold."""
        if is_anndata(given):
            return self._of_cells(InMemoryAnnData(given)) if given.n_obs else self._no_rows()
        if hasattr(given, "tocsr") or isinstance(given, np.ndarray):
            return self._of_matrix(given)
        if not isinstance(given, list | tuple) and not hasattr(given, "columns"):
            cure = "Put a single record in a list." if isinstance(given, Mapping) else ""
            raise InputError(
                "An encoder takes a list of dicts, a pandas or Arrow table, an AnnData or a "
                f"matrix; not a {type(given).__name__}. {cure}".strip()
            )
        table = Records(given)
        if table.n_rows == 0:
            return self._no_rows()
        if self._recipe.get("n_numbered"):
            self._refuse_shifted(table.first_columns)
        if self._options.columns == []:
            if self._specs and not table.present(self._optional):
                raise InputError(
                    "The records have none of the columns that this encoder reads: "
                    f"{self._optional!r:.500}. Give them those."
                )
            nothing = Column.of_nulls(self._type, table.n_rows)
            return self._of_table(table, None).with_column(FEATURES, nothing)
        if self._hash is not None:
            cells = table.strings(self._hash.columns, self._padded, only_tidy=self._is_of_csv)
            if cells is not None:
                features = self._hash.read_cells(cells, self._type)
                return self._of_table(table, None).with_column(FEATURES, features)
        return self._of_table(table, self._options.columns or self._listed(table))

    @property
    def columns(self) -> list[str]:
        """All columns that it may read."""
        return [*names_in(self._options.columns or ()), *self._optional]

    def reads_any(self, table: Records) -> bool:
        return bool(self._options.columns or table.present(self._optional))

    def _no_rows(self) -> Rows:
        schema = self._meaning.schema
        return Rows.empty(Schema.of(field for field in schema if field.type.kind != "text"))

    def _refuse_shifted(self, columns: Collection[str]) -> None:
        """Refuses numbered columns, as of a file without a header, if some are missing or extra."""
        n_columns = len(columns)
        if self._recipe.is_shifted(n_columns) and set(columns) == set(map(str, range(n_columns))):
            raise InputError(
                f"The records have {n_columns:,} numbered columns, and the training file had "
                f"{self._recipe.get('n_numbered'):,}, so their numbers do not mean the same. Give "
                "each column the number that it had there."
            )

    def _listed(self, table: Records) -> list[str]:
        """Picks the table's columns that are among the features' names or ids, as genes are."""
        features = self._meaning.features
        if not features.names:
            raise InputError(
                "This encoder's features have no names, and came from no named columns, so it "
                f"cannot find them in records. Give it a matrix of {features.n_columns:,} columns."
            )
        columns = pa.array([c for c in table.columns if isinstance(c, str)], pa.large_string())
        is_known = np.any([codes_of(columns, keys) >= 0 for keys in features.keys], axis=0)
        return columns.filter(is_known).to_pylist() or list(features.names[:1])

    def _of_matrix(self, matrix: Any) -> Rows:
        columns = self._options.columns
        features = self._meaning.features
        if columns and (features.is_mixed or features.names) and "indices" not in columns:
            raise InputError(
                f"This encoder reads the columns {names_in(columns)!r:.200}, and a matrix does not "
                "show which is which. Give it a list of dicts, or a table."
            )
        column = self._matrix(FEATURES, matrix, self._type)
        if column.type.n_columns != features.n_columns:
            raise InputError(
                f"The matrix has {column.type.n_columns:,} columns, and this encoder takes "
                f"{features.n_columns:,}. Give it that many, in the training data's order."
            )
        return Rows(np.arange(len(column.offsets) - 1), {FEATURES: column})

    def _of_cells(self, cells: InMemoryAnnData) -> Rows:
        is_own = self._recipe.get("format") == "anndata" and self._recipe.get("columns")
        paths = names_in(self._recipe.get("columns")) if is_own else ["X"]
        if len(paths) > 1 or paths[0] in cells.obs_columns:
            return self._of_table(Records(cells.table([*paths, *self._optional])), paths)
        matrix, axis = cells.features(paths[0], self._meaning.recipe)
        features = self._matrix(FEATURES, matrix, self._type)
        features = replace(
            features, type=replace(features.type, names_checksum=axis.names_checksum)
        )
        columns: dict[str, Column] = {FEATURES: features}
        for spec in self._specs:
            type = self._meaning.schema[spec.name]
            path = spec.columns[0]
            if not isinstance(type, MatrixType):
                continue
            matrix = cells.sparse(path)
            if matrix is not None:
                own = self._matrix(spec.name, matrix, type)
                checksum = None if path.startswith("obsm/") else axis.names_checksum
                columns[spec.name] = replace(own, type=replace(own.type, names_checksum=checksum))
        rows = self._recoded_cells(Rows(np.arange(cells.n_rows), columns), axis)
        others = self._of_table(Records(cells.table(self._optional)), None)
        return Rows(rows.ids, {**others.columns, **rows.columns})

    def _recoded_cells(self, rows: Rows, axis: Axis) -> Rows:
        """Moves an AnnData's genes, which `axis` describes, to the encoder's columns."""
        source = Meaning("The AnnData", rows.schema, axis, Axis(0))
        if not (axis.names and self._meaning.features.names):
            self._require_width(source, FEATURES)
        recoding = Recoding.between(source, self._meaning)
        if axis.names and self._kept.names:
            places, _ = match(source.name, axis, self._kept)
            kept = replace(self._meaning, name="the encoder's steps", features=self._kept)
            require_half(source.name, kept, axis, int(np.count_nonzero(places >= 0)))
        recoding.log()
        return recoding.apply(rows)

    def _matrix(self, name: str, matrix: Any, type: MatrixType) -> Csr:
        options = ReadOptions(type.dtype)
        [array] = arrays.accept(matrix, options)
        own = replace(type, n_columns=array.shape[1], has_values=True)
        if getattr(array, "format", None) == "csr":
            copies = array.indptr.astype(np.int64), array.indices.copy(), array.data.copy()
            if tidy := tidy_csr(*copies, own):
                return tidy
        chunks = arrays.ArrayPiece("The matrix", options, array).read()
        found: list[Any] = [chunk.fields[FEATURES] for chunk in chunks]
        nothing = np.empty(0, np.int64)
        entries = Entries.joined(found) if found else Entries(nothing, nothing, nothing)
        return tidied(entries, own, range(array.shape[0]), f"The {name}", is_indicator=False)

    def _of_table(self, table: Records, columns: Columns | None) -> Rows:
        """Reads a table. Without `columns`, it reads only the labels and the fields."""
        ids = np.arange(table.n_rows)
        present = table.present(self._optional)
        if columns is None and not present:
            return Rows(ids, {})
        is_usual = columns is self._options.columns
        key: Any = frozenset(present), is_usual, () if is_usual else tuple(columns or ())
        request = self._requests.get(key) or self._request(columns, present)
        if len(self._requests) < _MOST_PLANS:
            self._requests[key] = request
        options, specs, wanted = request
        label_columns = options.label_columns
        batch = pa.record_batch(
            {name: self._array(table, name, holds) for name, holds in wanted.items()}
        )
        are_blank = all(
            batch[name].null_count == len(batch) for name in names_in(label_columns or ())
        )
        if are_blank and not self._recipe.has_text_labels:  # a number has no null
            options = replace(options, label_columns=None)

        key = batch.schema, columns is None, options.label_columns is None
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plan(_BatchTable(batch), options, specs)
            if len(self._plans) < _MOST_PLANS:
                self._plans[key] = plan
        found = {
            field.name: read_column(
                *(field, plan.readers[field.name], batch, range(len(batch)), NAME),
                self._meaning.categories,
                is_indicator=field.name == LABELS,
            )
            for field in plan.schema
        }
        rows = plan.recoding.apply(Rows(ids, found))
        labels = plan.readers.get(LABELS)
        return self._with_labels(rows, labels, batch) if isinstance(labels, LabelReader) else rows

    def _request(self, columns: Columns | None, present: set[str]) -> _Request:
        label_columns = present_labels(self._options.label_columns or (), present)
        options = replace(self._options, columns=columns, label_columns=label_columns)
        specs = [spec for spec in self._specs if not present.isdisjoint(spec.columns)]
        return _Request(options, specs, self._holds(options, specs))

    def _array(self, table: Records, column: str, holds: Holds) -> pa.Array:
        """Converts a column to Arrow, spelt as the training source had it."""
        if holds is records.TOKENS and column in self._lists:
            return table.array(column, records.TOKEN_LISTS)
        is_cut = holds is records.TEXT or holds.is_sequence
        if is_cut or not (self._is_of_csv and holds.is_textual):
            return table.array(column, holds)
        if holds in (records.TOKENS, records.CATEGORY):
            holds = records.PADDED if column in self._padded else records.CATEGORY
        array = table.array(column, holds)
        if holds is records.LABEL_NAMES and not is_text(array.type):
            return array
        if pa.types.is_temporal(array.type) and column in self._categorical:
            return array  # which the field's reader finds among the categories as a time
        return self._spellings[column].text(array)

    def _holds(self, options: ReadOptions, specs: list[FieldSpec]) -> dict[str, Holds]:
        """Says what each column must hold. If it has several uses, the strictest counts."""
        meaning = self._meaning
        columns = options.columns or ()
        hashed = hashed_names(columns)
        wanted = dict.fromkeys(sorted(hashed), records.TOKENS)
        label_columns = names_in(options.label_columns or ())
        own_names = [self._label_aliases.get(name, name) for name in label_columns]
        are_dense = isinstance(options.label_columns, Mapping) and "dense" in options.label_columns
        have_other_names = meaning.labels.names not in (None, own_names)
        may_be_names = len(label_columns) == 1 and have_other_names and not are_dense
        wanted |= dict.fromkeys(
            label_columns, records.LABEL_NAMES if may_be_names else records.NUMBERS
        )
        parts = [*parts_of(columns), *parts_of(options.label_columns)]
        for part in parts:
            if not isinstance(part, Numbers) and part.cut.splits:
                wanted |= dict.fromkeys(part.names, records.TEXT)
                if isinstance(part, Vocabulary) and part.values:
                    wanted[part.values] = records.TEXT
        numbers = [name for name in names_in(columns) if name not in hashed]
        hashes = [part for part in parts if isinstance(part, Hash)]
        n_beside = meaning.features.n_columns - sum(part.n_columns for part in hashes)
        are_plain = n_beside == len(numbers) if hashes else bool(meaning.features.names)
        are_plain = are_plain and not isinstance(columns, Mapping)
        wanted |= dict.fromkeys(numbers, records.NUMBER if are_plain else records.NUMBERS)
        for spec in specs:
            for column in spec.columns:
                holds = _holds_of(spec, column, meaning.schema[spec.name])
                if column not in wanted or _strictness(holds) > _strictness(wanted[column]):
                    wanted[column] = holds
        return wanted

    def _plan(
        self, table: _BatchTable, options: ReadOptions, specs: list[FieldSpec]
    ) -> _RecordPlan:
        target = self._meaning
        readers = matrix_readers(table, options, labels_are_names=self._recipe.labels_are_names)
        names = column_names(table, readers)
        readers |= field_readers(table, specs, options.dtype)  # type: ignore[arg-type]
        readers = {name: self._with_names(name, reader) for name, reader in readers.items()}
        schema = Schema.of(
            (name, _type_of(reader, target.schema[name]))
            for name, reader in readers.items()
            if not isinstance(reader, LabelReader)
        )
        source = Meaning("This request", schema, target.features, target.labels)
        by_number = []
        for matrix, aliases in (FEATURES, options.aliases or {}), (LABELS, self._label_aliases):
            if matrix not in schema:
                continue
            width = schema.matrix(matrix).n_columns
            if matrix in names and target.axis(matrix).names:
                own = [aliases.get(name, name) for name in names[matrix]]
                source = source.with_axis(matrix, Axis(width, own))
            elif width == _OPEN_WIDTH:
                source = source.with_axis(matrix, Axis(width))
                by_number.append(matrix)
            else:
                self._require_width(source, matrix)
        return _RecordPlan(readers, schema, Recoding.between(source, target, by_number))

    def _with_names(self, field: str, reader: FieldReader) -> FieldReader:
        """Gives a reader of words or strings the names to look them up in."""
        if not isinstance(reader, NamedMatrix):
            return reader
        meaning = self._meaning
        names = meaning.features.keys[-1] if field == FEATURES else meaning.categories.get(field)
        if names is None or not len(names):
            raise InputError(
                f"The records have strings in the column {reader.columns[0]!r}, where the training "
                "data had indices. Give numbers there."
            )
        return reader.with_names(lambda: names)

    def _require_width(self, source: Meaning, matrix: str) -> None:
        found, wanted = (each.schema.matrix(matrix).n_columns for each in (source, self._meaning))
        if found != wanted:
            raise InputError(
                f"Record 0 (counting from 0) has {found:,} {matrix}, and this encoder takes "
                f"{wanted:,}. Give each column as many numbers as it had in the training data."
            )

    def _with_labels(self, rows: Rows, reader: LabelReader, batch: pa.RecordBatch) -> Rows:
        """Adds labels that are one column of ids or names."""
        axis = self._meaning.labels
        values = reader.read(batch, 0)
        options = self._options.for_labels()
        width = _OPEN_WIDTH
        places = {}
        missed_columns = None
        if reader.is_text:
            distinct = values.data.unique().drop_null()
            entries = by_name(distinct, NAME, reader.column, values)
            width = len(distinct)
            places = {LABELS: codes_of(distinct, axis.keys[-1]).astype(np.int32)}
            missed_columns = Axis(width, distinct.to_pylist()).missed_columns()
        elif axis.n_columns == 1 and options.feature_base is None:
            entries = yes_or_no(-1 if (values.data == -1).any() else 0, NAME, reader.column, values)
        else:
            entries = by_id(options, NAME, reader.column, values)
        own = MatrixType(width, "float32", has_values=False)
        labels = tidied(entries, own, range(len(rows)), f"{NAME}: the labels", is_indicator=True)
        types = {LABELS: replace(own, n_columns=axis.n_columns), MISSED_LABELS: MISSED_TYPE}
        recoding = Recoding(NAME, Schema.of(types.items()), places, missed_columns)
        recoded = recoding.apply(Rows(rows.ids, {LABELS: labels}))
        return Rows(rows.ids, {**rows.columns, **recoded.columns})


class _BatchTable:
    """A batch of records, as the readers see a table."""

    name = NAME
    metadata = None

    def __init__(self, batch: pa.RecordBatch) -> None:
        self._batch = batch
        self.n_rows = len(batch)
        self.columns = batch.schema.names
        self.types = dict(zip(self.columns, batch.schema.types, strict=True))

    def no_rows(self, column: str) -> pa.Array:
        return self._batch[column][:0]

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        array = self._batch[column]
        return array.drop_null()[:1] if array.null_count < len(array) else array[:1]


def _type_of(reader: FieldReader, wanted: FieldType) -> FieldType:
    shape = reader.shape
    if isinstance(reader, NamedMatrix) and isinstance(wanted, MatrixType):
        return replace(wanted, dtype=reader.dtype, has_values=reader.shape.has_values)
    if not isinstance(shape, Shape):
        return shape
    width = _OPEN_WIDTH if shape.n_columns is None else shape.n_columns
    return MatrixType(width, shape.dtype, shape.has_values, shape.names_checksum)


def _holds_of(spec: FieldSpec, column: str, type: FieldType) -> Holds:
    if spec.form == "sequence":
        return records.sequences(spec.cut.separator)
    if column in spec.token_columns:
        return records.TEXT if spec.cut.splits else records.TOKENS
    if spec.form == "category" or spec.parses_text:
        return records.CATEGORY
    if not isinstance(type, DenseType):
        return records.NUMBERS
    own = pa.from_numpy_dtype(np.dtype(type.dtype))
    if type.is_time:
        return records.times(pa.timestamp(own.unit, type.timezone) if type.timezone else own)
    if type.width is None or len(spec.columns) == len(type.components or ()):
        return records.values_of(own)
    if len(spec.columns) == 1 and type.width > 1:
        return records.values_of(own, type.width)
    return records.NUMBERS._replace(blank=own)


def _strictness(holds: Holds) -> tuple[bool, ...]:
    return holds.cast is not None, not holds.is_textual, holds.fits is not records.NUMBERS.fits
