"""Gives a field one type, where tables store its column in several, such as int32 and float64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.casting import common_type, ticks_per_unit
from daskload.core.errors import InputError
from daskload.core.schema import DenseType
from daskload.formats.source import Entries, FieldReader, Source, Values
from daskload.formats.tables.matrices import TableMatrix, decoded


def widened(sources: Sequence[Source]) -> list[Source]:
    """Changes the sources' readers to the types that `concat` would choose.

    A field that has no such type is left as it is, for the job to refuse.
    """
    wider: dict[str, DenseType | str] = {}
    for name in sources[0].readers if sources else ():
        readers = [source.readers[name] for source in sources if name in source.readers]
        type = _common_number(readers) or _common_matrix_dtype(readers)
        if type:
            wider[name] = type
    return [_with_types(source, wider) for source in sources] if wider else list(sources)


def _common_number(readers: list[FieldReader]) -> DenseType | None:
    """Returns the type that holds all their numbers, or None if they agree or none does."""
    first, *others = {reader.shape for reader in readers}
    if not others or not isinstance(first, DenseType):
        return None
    for other in others:
        if not isinstance(other, DenseType) or common_type(first, other) is None:
            return None
    # All at once, as promotion pair by pair depends on the order.
    dtypes = [shape.dtype for shape in (first, *others) if isinstance(shape, DenseType)]
    return replace(first, dtype=np.result_type(*dtypes).name)


def _common_matrix_dtype(readers: list[FieldReader]) -> str | None:
    dtypes = {reader.options.dtype for reader in readers if isinstance(reader, TableMatrix)}
    return np.result_type(*dtypes).name if len(dtypes) > 1 else None


def _with_types(source: Source, types: Mapping[str, DenseType | str]) -> Source:
    changed = {
        name: _with_type(source.name, reader, types[name])
        for name, reader in source.readers.items()
        if name in types
    }

    def with_readers(piece: Any) -> Any:
        if not hasattr(piece, "readers"):  # it reads a matrix of its own
            return piece
        return replace(piece, readers={n: changed.get(n, r) for n, r in piece.readers.items()})

    return replace(
        source,
        fields={**source.fields, **{name: reader.shape for name, reader in changed.items()}},
        pieces=[with_readers(piece) for piece in source.pieces],
        readers={**source.readers, **changed},
    )


def _with_type(file: str, reader: Any, type: DenseType | str) -> FieldReader:
    """Makes a reader convert to `type`. It then refuses a value that would not stay exact."""
    unchanged: FieldReader = reader
    if isinstance(type, str):
        if isinstance(reader, TableMatrix):
            return replace(reader, options=replace(reader.options, dtype=type))
        return unchanged
    if reader.shape == type or not hasattr(reader, "fill"):
        return unchanged
    wide: FieldReader = replace(reader, shape=type)
    if not type.is_time:
        return wide
    return _FinerTime(file, wide, ticks_per_unit(np.datetime_data(reader.shape.dtype)[0], type))


@dataclass(frozen=True, slots=True)
class _FinerTime:
    """Reads a time in a smaller unit than its file's."""

    file: str
    reader: FieldReader
    factor: int

    @property
    def columns(self) -> tuple[str, ...]:
        return self.reader.columns

    @property
    def shape(self) -> Any:
        return self.reader.shape

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries | Values:
        import pyarrow.compute as pc  # slow to import

        [column] = self.columns
        times = decoded(batch[column])
        ticks = times.view(f"int{times.type.bit_width}").cast(pa.int64())
        try:
            ticks = pc.multiply_checked(ticks, self.factor)
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.file}: the column {column!r} has a time that does not fit a {self.shape}, "
                "as another file stores it. Save the column in microseconds in every file."
            ) from None
        return self.reader.read(pa.record_batch({column: ticks}), first_row)
