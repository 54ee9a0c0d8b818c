"""Gives a field one type, where tables store its column in several, such as int32 and float64."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.casting import common_type, ticks_per_unit
from daskload.core.errors import InputError
from daskload.core.schema import DenseType, SequenceType, has_codes
from daskload.formats.source import CountingPass, Entries, FieldReader, Source, Values
from daskload.formats.tables.matrices import TableMatrix, decoded
from daskload.formats.tables.sequences import (
    OF_CATEGORIES,
    SequenceReader,
    item_kinds,
    type_of_items,
)
from daskload.formats.text.cells import CellKind

_Wider = DenseType | SequenceType | str  # a field's type, or a matrix's dtype


def widened(sources: Sequence[Source], count: CountingPass) -> list[Source]:
    """Changes the sources' readers to the types that `concat` would choose.

    A field that has no such type is left as it is, for the job to refuse. `count` runs the pass
    that finds what separated items are.
    """
    wider: dict[str, _Wider] = {}
    for name in sources[0].readers if sources else ():
        readers = [source.readers[name] for source in sources if name in source.readers]
        if isinstance(readers[0], SequenceReader):
            type: _Wider | None = _common_sequence(name, sources, count)
        else:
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


def _common_sequence(
    name: str, sources: Sequence[Source], count: CountingPass
) -> SequenceType | None:
    """Returns the type that holds all their items, or None if none does."""
    shapes = set[SequenceType]()
    pieces: list[Any] = []
    for source in sources:
        reader = source.readers.get(name)
        if isinstance(reader, SequenceReader) and reader.is_open:
            pieces += [_reading_only({name}, piece) for piece in source.category_pieces]
        elif isinstance(reader, SequenceReader):
            shapes.add(reader.shape)
    if pieces and OF_CATEGORIES not in shapes:
        kinds = reduce(or_, count(partial(_kinds_in, name), pieces))
        if kinds or not shapes:
            shapes.add(type_of_items(kinds))
    first, *others = shapes or [OF_CATEGORIES]
    if any(common_type(first, other) is None for other in others):
        return None
    return replace(first, dtype=np.result_type(*(each.dtype for each in (first, *others))).name)


def _kinds_in(name: str, piece: Any) -> CellKind:
    kinds = CellKind(0)
    for chunk in piece.read():
        kinds |= item_kinds(chunk.fields[name].data)
        if CellKind.TEXT in kinds:
            break
    return kinds


def _common_matrix_dtype(readers: list[FieldReader]) -> str | None:
    dtypes = {reader.options.dtype for reader in readers if isinstance(reader, TableMatrix)}
    return np.result_type(*dtypes).name if len(dtypes) > 1 else None


def _with_types(source: Source, types: Mapping[str, _Wider]) -> Source:
    changed = {
        name: _with_type(source.name, reader, types[name])
        for name, reader in source.readers.items()
        if name in types
    }
    # A CSV file's pieces read cells, and so wrap each reader.
    adapted = getattr(source.table, "typed", lambda reader: reader)
    of_pieces = {name: adapted(reader) for name, reader in changed.items()}
    readers = {**source.readers, **changed}
    coded = {name for name, reader in readers.items() if has_codes(reader.shape)}

    def with_readers(piece: Any) -> Any:
        if not hasattr(piece, "readers"):  # it reads a matrix of its own
            return piece
        return replace(piece, readers={n: of_pieces.get(n, r) for n, r in piece.readers.items()})

    return replace(
        source,
        fields={**source.fields, **{name: reader.shape for name, reader in changed.items()}},
        pieces=[with_readers(piece) for piece in source.pieces],
        category_pieces=[_reading_only(coded, piece) for piece in source.category_pieces],
        readers=readers,
    )


def _reading_only(names: Collection[str], piece: Any) -> Any:
    return replace(piece, readers={n: r for n, r in piece.readers.items() if n in names})


def _with_type(file: str, reader: Any, type: _Wider) -> FieldReader:
    """Makes a reader convert to `type`. It then refuses a value that would not stay exact."""
    unchanged: FieldReader = reader
    if isinstance(type, SequenceType):
        return reader.with_type(type)  # type: ignore[no-any-return]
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
