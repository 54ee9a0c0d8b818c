"""Makes a `Source` of a table, in a file or in memory, and chooses the readers of its fields."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import pyarrow as pa

from daskload.core.builtin_fields import ROW_NAME
from daskload.core.errors import InputError
from daskload.core.schema import has_codes
from daskload.formats.source import FieldReader, LabelColumn, Piece, Source
from daskload.formats.tables.field_readers import reader_for
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.labels import LabelReader
from daskload.formats.tables.matrices import NoColumns
from daskload.formats.tables.named_matrix import NamedMatrix
from daskload.formats.tables.sequences import SequenceReader

# In the metadata of what `ResultWriter` writes.
WIDTH_KEY = "daskload.n_columns."  # before the name of a matrix that lies in two list columns
SOURCE_ROWS_KEY = b"daskload.n_source_rows"  # of the dataset that its row ids belong to


class Table(Protocol):
    """What a format provides so that its columns can be fields."""

    @property
    def name(self) -> str: ...

    @property
    def n_rows(self) -> int: ...

    @property
    def columns(self) -> list[str]: ...

    @property
    def metadata(self) -> Mapping[bytes, bytes] | None:
        """The metadata of its Arrow schema."""

    def sample(self, column: str) -> pa.Array:
        """Returns the first row that is not null, or no row. Only a list's must be real."""

    def pieces(self, readers: Mapping[str, FieldReader], range_bytes: int) -> list[Piece]: ...


class TypedTable(Table, Protocol):
    """What a format provides so that its columns can be features and labels too."""

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        """The type of each column, or at least of those that a reading may use."""

    @property
    def own_columns(self) -> list[str]:
        """The columns that are features, if nothing else uses them and none are named."""

    def no_rows(self, column: str) -> pa.Array:
        """Returns an empty array of the column's type."""

    def sample(self, column: str, *, as_stored: bool = False) -> pa.Array:
        """With `as_stored`, numbers that pandas calls categorical stay plain numbers."""


def field_readers(
    table: Table, specs: Sequence[FieldSpec], dtype: str | None
) -> dict[str, FieldReader]:
    counts = Counter(table.columns)
    for spec in specs:
        for column in spec.columns:
            count = counts[column]
            if count != 1:
                how_many = f"{count} columns" if count else "no column"
                raise InputError(
                    f"{table.name} has {how_many} {column!r} for the field {spec.name!r}. Choose "
                    f"from: {', '.join(table.columns)[:1000]}."
                )
    # A matrix's rows differ in length, so one of them would show nothing.
    no_rows = getattr(table, "no_rows", table.sample)
    readers: dict[str, FieldReader] = {}
    for spec in specs:
        if spec.form == "sequence":
            readers[spec.name] = SequenceReader.of(spec, table.name, no_rows(spec.columns[0]).type)
            continue
        sample = no_rows if spec.form in ("indices", "hash", "words") else table.sample
        readers[spec.name] = reader_for(spec, table.name, sample, dtype)
    return readers


def table_source(table: Table, readers: Mapping[str, FieldReader], range_bytes: int) -> Source:
    ready = ready_readers(readers)
    categorical = {n: r for n, r in readers.items() if has_codes(r.shape)}
    names = {name: reader for name, reader in readers.items() if name == ROW_NAME}
    labels = [
        LabelColumn(r.column, r.is_text, table.pieces({name: r}, range_bytes))
        for name, r in readers.items()
        if isinstance(r, LabelReader)
    ]
    return Source(
        table.name,
        table.n_rows,
        {name: reader.shape for name, reader in readers.items()},
        table.pieces(ready, range_bytes) if ready else [],
        category_pieces=table.pieces(categorical, range_bytes) if categorical else [],
        name_pieces=table.pieces(names, range_bytes) if names else [],
        label_column=labels[0] if labels else None,
        table=table,
        readers=readers,
    )


def ready_readers(readers: Mapping[str, FieldReader]) -> dict[str, FieldReader]:
    """Picks those that a source's pieces use. A job adds a `NamedMatrix` once it has the names."""
    return {n: r for n, r in readers.items() if not isinstance(r, NamedMatrix | NoColumns)}


def pandas_metadata(table: Table, key: str) -> list[Any]:
    """Returns a list from the metadata that pandas left in the table, or an empty one."""
    with suppress(KeyError, TypeError, ValueError):
        return list(json.loads((table.metadata or {})[b"pandas"])[key])
    return []


def row_bytes(sample: pa.RecordBatch | pa.Table) -> int:
    """Estimates a row's size once read. For repeated strings, that is far more than is stored."""
    n_bytes = 0.0
    for column in sample.columns:
        for array in getattr(column, "chunks", [column])[:1]:
            array = array.dictionary if pa.types.is_dictionary(array.type) else array
            n_bytes += max(array.nbytes / max(len(array), 1), 8)
    return int(n_bytes) + 1


def columns_of(readers: Mapping[str, FieldReader]) -> list[str]:
    return list(dict.fromkeys(column for reader in readers.values() for column in reader.columns))
