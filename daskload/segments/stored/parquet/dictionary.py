"""A category field. Other readers see strings, while daskload never touches one:

    | the code of each dictionary entry | the dictionary: its strings | each row's entry, or null |
     `- a page that the footer omits --'

The dictionary holds only what the row group uses. Entries are 8, 16 or 32 bits wide, in one
bit-packed run, which makes them a plain array.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from daskload.segments.stored.parquet import thrift
from daskload.segments.stored.parquet.leaves import STRING
from daskload.segments.stored.parquet.pages import (
    PLAIN,
    RLE_DICTIONARY,
    ColumnChunk,
    Page,
    StoredPage,
    data_page,
    dictionary_page,
)
from daskload.segments.stored.parquet.strings import plain_strings
from daskload.support.arrays import Array
from daskload.table.arrow import flat_array, large_strings, text_of

_OPTIONAL = {3: 1}


def encode_category(name: str, codes: Array, categories: pa.Array) -> list[Page | ColumnChunk]:
    is_present = codes >= 0
    used, entries = np.unique(codes[is_present], return_inverse=True)
    # Some readers refuse an empty dictionary, and an empty run.
    strings = categories.take(flat_array(used)) if len(used) else large_strings([b""])
    width = np.min_scalar_type(len(strings) - 1).itemsize
    entries = np.pad(entries.astype(f"<u{width}"), (0, -len(entries) % 8 if len(used) else 8))
    bitmap = np.packbits(is_present, bitorder="little").tobytes()
    levels = _run(len(bitmap)) + bitmap
    raw = len(levels).to_bytes(4, "little") + levels
    raw += bytes([8 * width]) + _run(len(entries) // 8) + entries.tobytes()
    pages = [
        dictionary_page(len(strings), plain_strings(text_of(strings))),
        data_page(RLE_DICTIONARY, len(codes), np.frombuffer(raw, np.uint8)),
    ]
    codes_page = data_page(PLAIN, len(used), used.astype("<i4").view(np.uint8))
    return [codes_page, ColumnChunk(name, STRING | _OPTIONAL, False, pages)]


def decode_category(pages: Iterator[StoredPage], n_rows: int) -> Array:
    used = next(pages).inflated(PLAIN).view("<i4").astype(np.int64)
    next(pages)
    raw = next(pages).inflated(RLE_DICTIONARY)
    end = 4 + int.from_bytes(raw[:4].tobytes(), "little")
    bitmap = raw[end + n_rows // -8 : end]
    n_present = int(np.bitwise_count(bitmap).sum())
    _, start = thrift.read_varint(raw.data, end + 1)
    present = used.take(raw[start:].view(f"<u{raw[end] // 8}")[:n_present])
    if len(present) == n_rows:
        return present
    codes = np.full(n_rows, -1, np.int64)
    codes[np.unpackbits(bitmap, count=n_rows, bitorder="little").view(bool)] = present
    return codes


def _run(n_eights: int) -> bytes:
    """The header of a bit-packed run."""
    return thrift.varint(n_eights << 1 | 1)
