"""Defines what a format gives the converter. A new format imports what it needs from here.

    Format.open(files, Reading) -> a Source for each file -> Pieces -> Chunks of Entries or Values

A `Source` has a file's shape, and the `Piece`s that tasks will read. A piece yields entries in any
order. Sorting, summing, shuffling and stacking are the converter's work, and the same for every
format.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.schema import FieldType
from daskload.formats.options import ReadOptions
from daskload.formats.recipe import Inherited
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.text.files import SourceFile, TextRange
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location

__all__ = [
    "ALIGN",
    "Awaiting",
    "Chunk",
    "Counted",
    "CountingPass",
    "Entries",
    "FieldReader",
    "Format",
    "Inherited",
    "LabelColumn",
    "Piece",
    "ReadOptions",
    "Reading",
    "Shape",
    "Source",
    "Tally",
    "Values",
]

ALIGN = 'Pass align="union" or align="intersection" to match them by name.'

Tally = Counter[str]
Counted = TypeVar("Counted")


@dataclass(frozen=True, slots=True)
class Format:
    """A format that can be read. The registry finds it as its module's `FORMAT`."""

    name: str
    suffixes: tuple[str, ...]
    open: Callable[[Sequence[SourceFile], Reading], list[Source]]
    keywords: frozenset[str] = frozenset()  # the optional ReadOptions it honours; "fields", "hash"
    # For formats kept as folders: the files that one holds, or none if it is another kind.
    files_in: Callable[[Location], list[Location]] | None = None
    stamp: Callable[[Location], Stamp] = Location.stamp  # for a file that stands for others too
    # Whether a file whose name does not tell, and which starts with these bytes, is in this format.
    recognises: Callable[[SourceFile, bytes], bool] | None = None
    has_parts: bool = False  # whether a folder of such files can be one table
    # For a format of several files: those named, each followed by the others that it needs.
    companions: Callable[[list[Location]], list[Location]] | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """All that a format needs besides its files."""

    options: ReadOptions
    range_bytes: int
    count: CountingPass
    fields: Sequence[FieldSpec] = ()
    label_names: Sequence[str] | None = None  # as the user gave them
    inherited: Inherited | None = None

    @property
    def labels_are_names(self) -> bool:
        return self.inherited is not None and self.inherited.recipe.labels_are_names

    def for_table(
        self, table: str, columns: Collection[str], *, is_numbered: bool = False
    ) -> Reading:
        """Drops the inherited labels and fields that a table lacks. Its features must be there.

        With `is_numbered`, the table has no header, so its columns are named by their positions.
        """
        if self.inherited is None:
            return self
        options, fields = self.inherited.narrow(
            self.options, self.fields, table, columns, is_numbered=is_numbered
        )
        return replace(self, options=options, fields=fields)


class CountingPass(Protocol):
    """Runs a function on each range, in parallel: for formats whose lines carry no row number."""

    def __call__(
        self, work: Callable[[TextRange], Counted], ranges: Sequence[TextRange]
    ) -> list[Counted]: ...


@dataclass(frozen=True)
class Source:
    """One opened file or array: its size, its fields, and the pieces that read them."""

    name: str
    n_rows: int
    fields: Mapping[str, Shape | FieldType]
    pieces: Sequence[Piece | Awaiting]
    check: Callable[[Tally], None] | None = None  # raises if the totals show a fault
    side_files: Mapping[str, list[str]] = field(default_factory=dict)  # such as feature_names
    n_entries: int | None = None  # as a header claims: for estimates, and nothing else
    category_pieces: Sequence[Piece] = ()  # which read the category fields, and no others
    name_pieces: Sequence[Piece] = ()  # which read the row names alone, and in order
    folder: str | None = None  # if the source is a folder, of which `name` is one file
    label_column: LabelColumn | None = None
    # Of each matrix made of a table's columns. Unlike other names, they need not match elsewhere.
    column_names: Mapping[str, list[str]] = field(default_factory=dict)
    feature_table: Any = None  # an Arrow table with a row for each feature, as AnnData's var
    layout: Mapping[str, Any] = field(default_factory=dict)  # what the recipe records of the file
    # For a table, what `pieces` were made from, so that it can also be read in place.
    table: Any = None
    readers: Mapping[str, FieldReader] = field(default_factory=dict)

    def shape(self, matrix: str) -> Shape:
        shape = self.fields[matrix]
        assert isinstance(shape, Shape)
        return shape


class Shape(NamedTuple):
    """What is known of a matrix before it is read."""

    n_columns: int | None  # None: as wide as its largest index
    has_values: bool = True
    is_whole: bool = False  # declared to hold integers, so sums must stay exact
    names_checksum: int | None = None  # of the columns' names
    zero_may_mean_no: bool = False  # its labels are ids, each the one number of its row
    # The job sets these. An indicator has no zeros, and has values only if some are not 1.
    dtype: str = "float32"
    is_indicator: bool = False


class LabelColumn(NamedTuple):
    """Labels that a source gives as `Values`, ids or names, for the job to make a matrix of."""

    name: str | None  # for messages
    is_text: bool
    pieces: Sequence[Piece | Awaiting]  # which read it, and little else
    span: tuple[float, float] | None = None  # the least and greatest number, as a footer claims


class Piece(Protocol):
    """What one task reads of a source. It is pickled to a worker."""

    @property
    def n_bytes(self) -> int: ...

    def read(self) -> Iterator[Chunk]: ...


class Awaiting(NamedTuple):
    """A piece that can be made only on a worker, from a block of a Dask collection."""

    n_bytes: int
    block: Any  # a dask Delayed
    make_piece: Callable[[Any], Piece]


class Chunk(NamedTuple):
    """What a piece yields at a time: some entries or values of each field."""

    fields: Mapping[str, Entries | Values]
    done: float  # the share of the piece that has been read
    tally: Mapping[str, int] = {}  # summed over the source and handed to its `check`


class Entries(NamedTuple):
    """Entries of a sparse matrix, as coordinates in any order."""

    rows: Array  # int64, from 0 within the source
    columns: Array  # int64, from 0
    values: Array | None  # None for all ones. They must be integers if the dtype is int64.

    @staticmethod
    def joined(several: Sequence[Entries]) -> Entries:
        """Concatenates entries. All of them must have values."""
        return Entries(*(np.concatenate(arrays) for arrays in zip(*several, strict=True)))

    def where(self, keep: Array) -> Entries:
        values = None if self.values is None else self.values[keep]
        return Entries(self.rows[keep], self.columns[keep], values)

    def transposed(self) -> Entries:
        return Entries(self.columns, self.rows, self.values)


class Values(NamedTuple):
    """Whole rows of a field that is not a matrix. Only labels and tokens may repeat a row.

    A sequence repeats it for each of its items, which keep the order that they come in.
    """

    rows: Array  # int64, from 0 within the source
    data: Any  # NumPy, of the field's type; or for text and categories, Arrow's large strings
    declared: Any = None  # the categories in the source's own order, if it has one
    is_numeric: bool = False  # whether categories were numbers, and so sort as numbers
    weights: Array | None = None  # of tokens, where they are not all 1


class FieldReader(Protocol):
    """Reads one field from some columns of an Arrow batch."""

    @property
    def columns(self) -> tuple[str, ...]: ...

    @property
    def shape(self) -> Shape | FieldType: ...

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries | Values: ...
