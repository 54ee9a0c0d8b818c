"""A part's footer: the schema, and where each page lies.

Field numbers are those of parquet.thrift, the format's own definition.
"""

from collections.abc import Sequence
from typing import NamedTuple

from daskload.segments.stored.parquet import thrift
from daskload.segments.stored.parquet.pages import RLE, Page
from daskload.segments.stored.parquet.thrift import Long, Struct

MAGIC = b"PAR1"
_PHYSICAL_TYPES = {"int32": 1, "int64": 2, "float32": 4, "float64": 5, "string": 6}
_REQUIRED, _REPEATED = 0, 2
_UTF8, _LIST = 0, 3
_LZ4_RAW = 7


class EncodedGroup(NamedTuple):
    start: int  # in the file
    n_rows: int
    id_range: tuple[int, int]  # the least and the greatest source row
    pages: Sequence[Page]


def encode_footer(groups: Sequence[EncodedGroup]) -> bytes:
    columns = groups[0].pages
    root = {4: "schema", 5: len(columns)}  # name, children
    footer = thrift.encode(
        {
            1: 1,  # the version, which writers should give whatever features they use
            2: [root, *(element for page in columns for element in _schema(page))],
            3: Long(sum(group.n_rows for group in groups)),
            4: [_row_group(group) for group in groups],
            6: "daskload version 1",  # created by
            7: [{1: {}} for _ in columns],  # each column orders its statistics by its type
        }
    )
    return footer + len(footer).to_bytes(4, "little") + MAGIC


def _schema(page: Page) -> list[Struct]:
    """Fields: 1 type, 3 repetition, 4 name, 5 children, 6 converted type, 10 logical type."""
    leaf = {1: _PHYSICAL_TYPES[page.dtype], 3: _REQUIRED}
    if page.is_list:
        outer = {3: _REQUIRED, 4: page.column, 5: 1, 6: _LIST, 10: {3: {}}}
        return [outer, {3: _REPEATED, 4: "list", 5: 1}, {**leaf, 4: "element"}]
    return [{**leaf, 4: page.column} | ({6: _UTF8, 10: {1: {}}} if page.dtype == "string" else {})]


def _row_group(group: EncodedGroup) -> Struct:
    chunks, position = [], group.start
    for page in group.pages:
        n_bytes = len(page.header) + len(page.body)
        metadata: Struct = {
            1: _PHYSICAL_TYPES[page.dtype],
            2: [RLE, page.encoding],
            3: [page.column, "list", "element"] if page.is_list else [page.column],
            4: _LZ4_RAW,
            5: Long(page.n_slots),
            6: Long(len(page.header) + page.n_raw_bytes),
            7: Long(n_bytes),
            9: Long(position),  # of its first data page
        }
        if page.column == "row_id":  # statistics: nulls, greatest, least
            least, greatest = (row.to_bytes(8, "little") for row in group.id_range)
            metadata[12] = {3: Long(0), 5: greatest, 6: least}
        chunks.append({2: Long(0), 3: metadata})
        position += n_bytes
    return {
        1: chunks,
        2: Long(sum(len(page.header) + page.n_raw_bytes for page in group.pages)),
        3: Long(group.n_rows),
        5: Long(group.start),
        6: Long(position - group.start),
    }
