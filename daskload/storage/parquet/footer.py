"""Writes a part's footer: the schema, and where each page lies.

Field numbers are those of parquet.thrift, the format's own definition. In a column's element, 1 is
its physical type, 6 its converted type, and 10 its logical type.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.storage.parquet import thrift
from daskload.storage.parquet.pages import RLE, ColumnChunk
from daskload.storage.parquet.thrift import Long, Struct

MAGIC = b"PAR1"
_REQUIRED, _REPEATED = 0, 2
_LIST = 3
_LZ4_RAW = 7

STRING: Struct = {1: 6, 6: 0, 10: {1: {}}}
_PHYSICAL_TYPES = {"bool": 0, "int32": 1, "int64": 2, "float32": 4, "float64": 5}
# The physical type, and the converted one. Spark cannot read a float16, so it is widened.
_NUMBERS = {
    "int8": ("int32", 15),
    "int16": ("int32", 16),
    "uint8": ("int32", 11),
    "uint16": ("int32", 12),
    "uint32": ("int32", 13),
    "uint64": ("int64", 14),
    "datetime64[D]": ("int32", 6),
    "float16": ("float32", None),
}
_TIME_UNITS = {"s": 1, "ms": 1, "us": 2, "ns": 3}  # Parquet has no seconds


class EncodedGroup(NamedTuple):
    n_rows: int
    id_range: tuple[int, int]  # the least and the greatest source row
    chunks: Sequence[tuple[int, ColumnChunk]]  # each after its place in the file


def encode_footer(groups: Sequence[EncodedGroup]) -> bytes:
    columns = [chunk for _, chunk in groups[0].chunks]
    root = {4: "schema", 5: len(columns)}  # name, children
    footer = thrift.encode(
        {
            1: 1,  # the version, which writers should give whatever features they use
            2: [root, *(element for chunk in columns for element in _schema(chunk))],
            3: Long(sum(group.n_rows for group in groups)),
            4: [_row_group(group) for group in groups],
            6: "daskload version 1",  # created by
            7: [{1: {}} for _ in columns],  # each column orders its statistics by its type
        }
    )
    return footer + len(footer).to_bytes(4, "little") + MAGIC


def _schema(chunk: ColumnChunk) -> list[Struct]:
    """Fields: 3 repetition, 4 name, 5 children, 6 converted type, 10 logical type."""
    leaf = {3: _REQUIRED} | chunk.leaf
    if chunk.is_list:
        outer = {3: _REQUIRED, 4: chunk.name, 5: 1, 6: _LIST, 10: {3: {}}}
        return [outer, {3: _REPEATED, 4: "list", 5: 1}, {**leaf, 4: "element"}]
    return [{**leaf, 4: chunk.name}]


def _row_group(group: EncodedGroup) -> Struct:
    chunks = [_metadata(start, chunk) for start, chunk in group.chunks]
    least, greatest = (row.to_bytes(8, "little") for row in group.id_range)
    chunks[0][12] = {3: Long(0), 5: greatest, 6: least}  # the ids' statistics: nulls first
    return {
        1: [{2: Long(0), 3: metadata} for metadata in chunks],
        2: Long(sum(metadata[6] for metadata in chunks)),
        3: Long(group.n_rows),
        5: Long(group.chunks[0][0]),
        6: Long(sum(metadata[7] for metadata in chunks)),
    }


def _metadata(start: int, chunk: ColumnChunk) -> Struct:
    return {
        1: chunk.leaf[1],
        2: [RLE, *(page.encoding for page in chunk.pages)],
        3: [chunk.name, "list", "element"] if chunk.is_list else [chunk.name],
        4: _LZ4_RAW,
        5: Long(chunk.pages[-1].n_slots),
        6: Long(sum(len(page.header) + page.n_raw_bytes for page in chunk.pages)),
        7: Long(sum(page.n_bytes for page in chunk.pages)),
        9: Long(start + sum(page.n_bytes for page in chunk.pages[:-1])),  # of its data page
    } | ({11: Long(start)} if len(chunk.pages) > 1 else {})  # and of its dictionary


class Leaf(NamedTuple):
    """How a dtype is declared in Parquet's schema, and what a PLAIN page holds for it."""

    element: Struct
    physical: str
    scale: int = 1

    def encode(self, name: str, values: Array) -> Array:
        if self.physical == "bool":
            return np.packbits(values, bitorder="little")
        stored = values.astype(self.physical, copy=False)
        stored = stored * self.scale if self.scale > 1 else stored
        if values.dtype == "int64" and (stored // self.scale != values).any():
            raise InputError(f"The field {name!r} has a time beyond Parquet's range. Correct it.")
        return stored

    def decode(self, data: Array, n_values: int, dtype: str) -> Array:
        if self.physical == "bool":
            return np.unpackbits(data, count=n_values, bitorder="little").view(bool)
        values = data.view(self.physical)
        return (values // self.scale if self.scale > 1 else values).astype(dtype, copy=False)


def leaf_of(dtype: str, *, is_utc: bool = False) -> Leaf:
    if dtype in _NUMBERS:
        physical, converted = _NUMBERS[dtype]
        return Leaf(
            {1: _PHYSICAL_TYPES[physical]} | ({6: converted} if converted else {}), physical
        )
    if dtype.startswith("datetime64"):
        unit = np.datetime_data(dtype)[0]
        timestamp = {8: {1: is_utc, 2: {_TIME_UNITS[unit]: {}}}}
        return Leaf(
            {1: _PHYSICAL_TYPES["int64"], 10: timestamp}, "int64", 1000 if unit == "s" else 1
        )
    physical = "int64" if dtype.startswith("timedelta64") else dtype  # it has no durations either
    return Leaf({1: _PHYSICAL_TYPES[physical]}, physical)
