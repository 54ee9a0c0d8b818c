"""Encodes a long list of strings, such as a vocabulary, as an Arrow stream with one column.

Each record batch is compressed by itself. So tasks can encode the batches of one list apart, and
nobody need hold the whole of it to write it.
"""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from daskload.core.names import STREAM_SCHEMA, decode_stream, encode_stream

__all__ = ["decode_stream", "encode_batches", "stream_of"]

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def encode_batches(strings: pa.Array) -> bytes:
    """Encodes some consecutive strings of a list."""
    return bytes(encode_stream(strings)[STREAM_SCHEMA.serialize().size : -len(_END_OF_STREAM)])


def stream_of(batches: Iterable[Any]) -> list[Any]:
    """Lists the pieces of a whole file, given what `encode_batches` made."""
    return [STREAM_SCHEMA.serialize().to_pybytes(), *batches, _END_OF_STREAM]
