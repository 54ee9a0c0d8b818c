"""Stacks sources by rows: finds where each one's rows start, and the one type of each field."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from daskload.core.arrays import offsets_of
from daskload.core.builtin_fields import ROW_ID, column_names
from daskload.core.errors import InputError
from daskload.core.schema import CategoryType, Field, FieldType, MatrixType
from daskload.formats.source import Awaiting, Chunk, Piece, ReadOptions, Shape, Source
from daskload.jobs.sort.interface import Placed


def place(sources: Sequence[Source], names: Mapping[str, str]) -> list[Placed]:
    """Give each source its first row. `names` maps the wanted fields to their new names."""
    first_rows = offsets_of([source.n_rows for source in sources])[:-1].tolist()
    return [
        Placed(
            source, first_row, {field: names[field] for field in source.fields if field in names}
        )
        for source, first_row in zip(sources, first_rows, strict=True)
    ]


def common_shapes(
    placed: Sequence[Placed], options: Mapping[str, ReadOptions]
) -> dict[str, Shape | FieldType]:
    """Find the one type of each field in `options`, with any width that the user gave it."""
    found = defaultdict(list)
    for each in placed:
        for field, name in each.names.items():
            found[name].append((each.source.name, each.source.fields[field]))
    return {name: _common_shape(name, found[name], options[name]) for name in options}


def refuse_shared_columns(shapes: Iterable[tuple[str, Shape | FieldType]]) -> None:
    """Refuse fields that would be stored in Parquet columns of one name."""
    owners = {ROW_ID: ROW_ID}
    for name, shape in shapes:
        type = MatrixType(0, shape.dtype, True) if isinstance(shape, Shape) else shape
        for column in column_names(Field(name, type)):
            if owners.setdefault(column, name) != name:
                raise ValueError(
                    f"The fields {owners[column]!r} and {name!r} would both be stored in a column "
                    f"called {column!r}. Give one another name."
                )
    spellings = {column.casefold(): column for column in owners}
    twins = [column for column in owners if spellings[column.casefold()] != column]
    if twins:
        logging.getLogger("daskload").warning(
            "The columns %r and %r differ only in case, so DuckDB and Spark will confuse them.",
            twins[0],
            spellings[twins[0].casefold()],
        )


def map_chunks(source: Source, change: Callable[[Chunk], Chunk]) -> Source:
    """Make a source's pieces pass each chunk through `change`, which must be picklable."""
    pieces: list[Piece | Awaiting] = [
        piece._replace(make_piece=partial(_make_mapped, piece.make_piece, change))
        if isinstance(piece, Awaiting)
        else MappedPiece(piece, change)
        for piece in source.pieces
    ]
    return replace(source, pieces=pieces)


@dataclass(frozen=True, slots=True)
class MappedPiece:
    piece: Piece
    change: Callable[[Chunk], Chunk]

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        for chunk in self.piece.read():
            chunk = self.change(chunk)  # which frees the one that was read
            yield chunk


def _make_mapped(
    make_piece: Callable[[Any], Piece], change: Callable[[Chunk], Chunk], block: Any
) -> Piece:
    return MappedPiece(make_piece(block), change)


def _common_shape(
    name: str, found: list[tuple[str, Shape | FieldType]], options: ReadOptions
) -> Shape | FieldType:
    first_file, first = found[0]
    matrices = [(file, shape) for file, shape in found if isinstance(shape, Shape)]
    if len(matrices) == len(found):
        return _common_matrix(matrices, options)
    categories = [shape for _, shape in found if isinstance(shape, CategoryType)]
    if len(categories) == len(found):
        return replace(categories[0], is_ordered=all(each.is_ordered for each in categories))
    for file, shape in found:
        if shape != first:
            ours, theirs = ("matrix" if isinstance(s, Shape) else s for s in (first, shape))
            raise InputError(
                f"The field {name!r} is a {ours} in {first_file} but a {theirs} in {file}. Save "
                "the column with one type in every file; or leave it out here, and give add_fields "
                "one table of it. If it holds ids, {'category': column} reads any type."
            )
    return first


def _common_matrix(shapes: list[tuple[str, Shape]], options: ReadOptions) -> Shape:
    width, keyword = options.n_features, options.keyword("n_features")
    declared = [(file, shape.n_columns) for file, shape in shapes if shape.n_columns is not None]
    for file, n_columns in declared:
        if width is not None and n_columns > width:
            raise InputError(
                f"{file} has {n_columns:,} columns, more than {keyword}={width}. Raise {keyword}, "
                "or leave it out."
            )
        if width is None and n_columns != declared[0][1]:
            cure = "" if options.field else "; if one holds labels, pass it as labels="
            raise InputError(
                f"{declared[0][0]} has {declared[0][1]:,} columns but {file} has {n_columns:,}. "
                f"If their columns mean the same, pass {keyword}= to widen them all{cure}."
            )
    for file, shape in shapes:
        if shape.names_checksum != shapes[0][1].names_checksum:
            raise InputError(
                f"{shapes[0][0]} and {file} name the columns of {options.field or 'a matrix'} "
                "differently. Align them first, as anndata.concat does."
            )
    return Shape(
        names_checksum=shapes[0][1].names_checksum,
        n_columns=declared[0][1] if declared and width is None else width,
        has_values=any(shape.has_values for _, shape in shapes),
        is_whole=all(shape.is_whole for _, shape in shapes),
        dtype=options.dtype,
        is_indicator=options.is_labels,
    )
