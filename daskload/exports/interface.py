"""What a format gives the exporter.

A format turns each block of rows into bytes for one or more named streams. Then either every
task's part of its one stream is a shard, or its files are cut from the whole streams.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskload.table.row_set import RowSet
from daskload.table.rows import Rows
from daskload.table.schema import Schema

# A name that means nothing but itself in a path or an archive.
PLAIN_NAME = re.compile(r"[^\W_][\w .+-]*")


class Totals(NamedTuple):
    n_rows: int = 0
    n_items: Mapping[str, int] = {}  # of each field

    @classmethod
    def of(cls, rows: Rows) -> "Totals":
        return cls(len(rows), {name: column.n_items for name, column in rows.columns.items()})

    def plus(self, other: "Totals") -> "Totals":
        n_items = {name: self.n_items.get(name, 0) + n for name, n in other.n_items.items()}
        return Totals(self.n_rows + other.n_rows, n_items)


class Block(NamedTuple):
    rows: Rows
    before: Totals
    whole: Totals
    categories: Mapping[str, Any]  # as Arrow's large strings
    row_set: RowSet | None = None  # of the view, if it lacks some rows and the format asks for it


class Description(NamedTuple):
    schema: Schema  # of the fields that are exported
    n_source_rows: int
    totals: Totals
    feature_names: list[str] | None
    categories: Mapping[str, Any]


class Output(NamedTuple):
    """A file: `head`, then bytes `span` of a stream (by default all), passed through `finish`."""

    name: str
    head: bytes = b""
    stream: str | None = None
    span: range | None = None
    finish: Callable[[bytes], Any] | None = None


@dataclass(frozen=True, slots=True)
class Export:
    name: str
    encode: Callable[[Block], Mapping[str, Any]]
    outputs: Callable[[Description], Iterable[Output]] | None = None  # None: streams are shards
    # The fields that it takes, besides the features and the labels.
    holds: Callable[[Schema], list[str]] = lambda schema: []
    shard_trailer: bytes = b""
    row_bytes: int = 0  # what even an empty row takes
    record_folder: str = ""  # where the list of exported files can lie unnoticed
    rivals: tuple[str, ...] = ()  # files that it would hide from their readers
    numbers_rows: bool = False  # by their places in source order, for which it needs `row_set`
    group_field: str | None = None  # readers take a run of its values for a group of rows
