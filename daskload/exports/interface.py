"""What a format gives the exporter.

A format turns each block of rows into bytes for one or more named streams. Then either every
task's part of its one stream is a shard, or its files are cut from the whole streams.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskload.support.arrays import Array
from daskload.table.rows import MatrixType, Rows


class Totals(NamedTuple):
    n_rows: int = 0
    n_entries: tuple[int, ...] = (0, 0)  # of features, and of labels
    name_bytes: int = 0  # the longest row name's

    def plus(self, other: "Totals") -> "Totals":
        n_entries = tuple(a + b for a, b in zip(self.n_entries, other.n_entries, strict=True))
        return Totals(self.n_rows + other.n_rows, n_entries, max(self.name_bytes, other.name_bytes))


class Block(NamedTuple):
    rows: Rows
    names: Array | None
    before: Totals
    whole: Totals


class Description(NamedTuple):
    types: list[MatrixType]
    n_source_rows: int
    totals: Totals
    feature_names: list[str] | None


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
    shard_trailer: bytes = b""
    row_bytes: int = 0  # what even an empty row takes
    record_folder: str = ""  # where the list of exported files can lie unnoticed
    rivals: tuple[str, ...] = ()  # files that it would hide from their readers
