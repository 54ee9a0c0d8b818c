"""What a format gives the converter.

A format opens files and returns a `Source` for each: its shape, and the `Piece`s that tasks will
read. A piece yields entries in any order. Sorting, summing, shuffling and stacking are the
converter's work, and the same for every format.
"""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from daskload.core.arrays import Array
from daskload.core.errors import DaskloadError
from daskload.core.schema import FieldType
from daskload.formats.tables.column_choice import Columns
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location

if TYPE_CHECKING:
    from daskload.formats.recipe import Recipe
    from daskload.formats.tables.field_readers import FieldReader
    from daskload.formats.tables.field_specs import FieldSpec
    from daskload.formats.text.files import SourceFile, TextRange

ALIGN = 'Pass align="union" or align="intersection" to match them by name.'

Tally = Counter[str]
Counted = TypeVar("Counted")


class CountingPass(Protocol):
    """Runs a function on each range, in parallel: for formats whose lines carry no row number."""

    def __call__(
        self, work: Callable[[TextRange], Counted], ranges: Sequence[TextRange]
    ) -> list[Counted]: ...


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The keywords of `convert` that say how to read a source; None leaves it to the format."""

    dtype: str = "float32"
    n_features: int | None = None
    n_labels: int | None = None
    feature_base: int | None = None
    label_base: int | None = None
    transpose: bool = False
    check_counts: bool = True
    columns: Columns | None = None
    label_columns: Columns | None = None
    # For renamed columns: the name that each had in the dataset that this one is to be like.
    aliases: Mapping[str, str] | None = None
    label_aliases: Mapping[str, str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    align: bool = False  # the job will align the features, so files may differ in them
    skips_labels: bool = False  # because they are given apart
    # Set when the source is the `labels` argument. Its one matrix is still called FEATURES.
    is_labels: bool = False
    field: str | None = None  # likewise, when the matrix is this extra field
    expected_rows: tuple[int, ...] | None = None  # of each labels file, where that is known

    def for_labels(self) -> ReadOptions:
        """The options under which labels are read as a matrix of their own."""
        return ReadOptions(
            n_features=self.n_labels,
            feature_base=self.label_base,
            check_counts=self.check_counts,
            columns=self.label_columns,
            header=self.header,
            delimiter=self.delimiter,
            decimal=self.decimal,
            is_labels=True,
        )

    def keyword(self, name: str) -> str:
        """What the user calls an option, for messages."""
        if self.field is not None:
            return f"fields[{self.field!r}][{'n_columns' if name == 'n_features' else name!r}]"
        return _LABEL_KEYWORDS.get(name, name) if self.is_labels else name


_LABEL_KEYWORDS = {
    "format": "label_format",
    "n_features": "n_labels",
    "feature_base": "label_base",
    "transpose": "transpose_labels",
    "columns": "label_columns",
}


class Entries(NamedTuple):
    rows: Array  # int64, from 0 within the source
    columns: Array  # int64, from 0
    values: Array | None  # int64 if that is the dtype, else float64; None for all ones

    @staticmethod
    def joined(parts: Sequence[Entries]) -> Entries:
        """Of parts that have values."""
        return Entries(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def where(self, keep: Array) -> Entries:
        values = None if self.values is None else self.values[keep]
        return Entries(self.rows[keep], self.columns[keep], values)

    def transposed(self) -> Entries:
        return Entries(self.columns, self.rows, self.values)


class Values(NamedTuple):
    """Whole rows of a field that is not a matrix. Each row comes once, except in a label column."""

    rows: Array  # int64, from 0 within the source
    data: Any  # NumPy, of the field's type; or for text and categories, Arrow's large strings
    declared: Any = None  # the categories in the source's own order, if it has one
    is_numeric: bool = False  # whether categories were numbers, and so sort as numbers


class Chunk(NamedTuple):
    fields: Mapping[str, Entries | Values]
    done: float  # the share of the piece that has been read
    tally: Mapping[str, int] = {}  # summed over the source and handed to its `check`


class Piece(Protocol):
    """One task's share of a source. It is pickled to a worker."""

    @property
    def n_bytes(self) -> int: ...

    def read(self) -> Iterator[Chunk]: ...


class Awaiting(NamedTuple):
    """A piece that can be made only on a worker, from a block of a Dask collection."""

    n_bytes: int
    block: Any  # a dask Delayed
    make_piece: Callable[[Any], Piece]


class Shape(NamedTuple):
    """A matrix, before it has been read."""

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


@dataclass(frozen=True)
class Source:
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
    # Of each matrix that is a table's columns side by side. Unlike other names, they bind nothing.
    column_names: Mapping[str, list[str]] = field(default_factory=dict)
    feature_table: Any = None  # an Arrow table of what it says of its features besides names
    layout: Mapping[str, Any] = field(default_factory=dict)  # what a recipe must know of the file
    # If it is a table, what `pieces` were made from. With these it can be read where it lies.
    table: Any = None
    readers: Mapping[str, FieldReader] = field(default_factory=dict)

    def shape(self, matrix: str) -> Shape:
        shape = self.fields[matrix]
        assert isinstance(shape, Shape)
        return shape


@dataclass(frozen=True, slots=True)
class Inherited:
    """What a format must know when it reads by another dataset's recipe."""

    recipe: Recipe
    fields: frozenset[str]  # those whose columns only the recipe names
    is_renumbered: bool  # the features' columns are other ones, so other numbers may be too
    names_rows: bool  # by the table's index, as when no columns are given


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


@dataclass(frozen=True, slots=True)
class Format:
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


# Libraries that only some formats need.


def library(name: str, user: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DaskloadError(
            f"{user} can be read only with {name}. Run `pip install {name}`, on workers too."
        ) from None
