"""Makes a matrix of a column of labels: ids, names, or a yes and a no.

Which of these it holds, and each name's id, must be settled for all sources at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.errors import InputError
from daskload.formats.source import (
    Awaiting,
    Chunk,
    Entries,
    Piece,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.labels import by_id, by_name, yes_or_no
from daskload.jobs.categories import distinct_strings
from daskload.jobs.runner.runner import Runner, Task

# Takes a source's name and a column's, with some values of that column.
Encoding = Callable[[str, str | None, Values], Entries]
_OTHER = 2  # stands for any number but -1, 0 and 1


def encode_labels(
    sources: list[Source],
    field: str,
    options: ReadOptions,
    names: Sequence[str] | None,
    runner: Runner,
) -> tuple[list[Source], list[str] | None]:
    """Also returns the labels' names, if they were found in the column."""
    columns = [(source, source.label_column) for source in sources if source.label_column]
    if not columns:
        return sources, None
    pieces = [(source.name, piece) for source, column in columns for piece in column.pieces]
    spans = [column.span for _, column in columns]
    shape, found = Shape(None, has_values=False), None
    encoding: Encoding
    if texts := [source for source, column in columns if column.is_text]:
        if other := next((s for s in sources if not any(s is text for text in texts)), None):
            raise InputError(
                f"The labels are text in {texts[0].name} but numbers in {other.name}. Save them "
                "alike in every file."
            )
        known = distinct_strings(pieces, field, runner) if names is None else names
        known = pa.array(known, pa.large_string())
        encoding, found = partial(by_name, known), known.to_pylist()
        shape = shape._replace(n_columns=len(known))
    elif (no := _number_for_no(spans, pieces, field, options, runner)) is not None:
        encoding = partial(yes_or_no, no)
        shape = shape._replace(n_columns=1)
    else:
        encoding = partial(by_id, options)
        shape = shape._replace(zero_may_mean_no=True)
    return [_encoded(source, field, shape, encoding) for source in sources], found


def _number_for_no(
    spans: list[tuple[float, float] | None],
    pieces: list[tuple[str, Piece | Awaiting]],
    field: str,
    options: ReadOptions,
    runner: Runner,
) -> int | None:
    """-1, beside +1; or 0, if there is one label and no sign that 0 is its id. None for ids."""
    answers = [{-1, 1}, *[{0, 1}] * (options.n_features == 1 and options.feature_base is None)]
    if len(ends := [end for span in spans for end in span or ()]) == 2 * len(spans):
        if not any(set(ends) <= each for each in answers):
            return None
        if -1 not in ends:
            return 0 if len(answers) > 1 else None
    first = pieces[0][1] if pieces else None
    if first is not None and not isinstance(first, Awaiting):
        seen = _numbers_in(first, field, most_chunks=1)
        if not any(seen <= each for each in answers):  # as nearly always, which spares the pass
            return None
    tasks = [
        Task(partial(_numbers_in_block, piece.make_piece, field), piece.n_bytes, needs=piece.block)
        if isinstance(piece, Awaiting)
        else Task(partial(_numbers_in, piece, field), piece.n_bytes)
        for _, piece in pieces
    ]
    seen = set[int]().union(*runner.run("labels", tasks))
    if not any(seen <= each for each in answers):
        return None
    return -1 if -1 in seen else 0 if len(answers) > 1 else None


def _numbers_in(piece: Piece, field: str, most_chunks: int | None = None) -> set[int]:
    seen = set[int]()
    for number, chunk in enumerate(piece.read(), 1):
        values = chunk.fields[field]
        assert isinstance(values, Values)
        numbers = values.data.astype(np.float64)
        seen.update(np.unique(np.where(np.isin(numbers, (-1, 0, 1)), numbers, _OTHER)).tolist())
        if number == most_chunks or _OTHER in seen:
            break
    return seen


def _numbers_in_block(make_piece: Callable[[Any], Piece], field: str, block: Any) -> set[int]:
    return _numbers_in(make_piece(block), field)


def _encoded(source: Source, field: str, shape: Shape, encoding: Encoding) -> Source:
    if source.label_column is None:
        return source
    encode = partial(encoding, source.name, source.label_column.name)
    pieces: list[Piece | Awaiting] = [
        piece._replace(make_piece=partial(_encoded_block, piece.make_piece, field, encode))
        if isinstance(piece, Awaiting)
        else _Encoded(piece, field, encode)
        for piece in source.pieces
    ]
    readers = {**source.readers}
    if field in readers:
        readers[field] = _EncodedReader(readers[field].columns, shape, readers[field].read, encode)
    return replace(source, fields={**source.fields, field: shape}, pieces=pieces, readers=readers)


def _encoded_block(
    make_piece: Callable[[Any], Piece], field: str, encode: Callable[[Values], Entries], block: Any
) -> Piece:
    return _Encoded(make_piece(block), field, encode)


@dataclass(frozen=True, slots=True)
class _EncodedReader:
    columns: tuple[str, ...]
    shape: Shape
    read_values: Callable[[pa.RecordBatch, int], Any]
    encode: Callable[[Values], Entries]

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        return self.encode(self.read_values(batch, first_row))


@dataclass(frozen=True, slots=True)
class _Encoded:
    piece: Piece
    field: str
    encode: Callable[[Values], Entries]

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        for chunk in self.piece.read():
            if isinstance(values := chunk.fields.get(self.field), Values):
                chunk = chunk._replace(fields={**chunk.fields, self.field: self.encode(values)})
            yield chunk
