"""Encodes a long list of strings, such as a vocabulary, as an Arrow stream with one column.

Each record batch is compressed by itself. So tasks can encode the batches of one list apart, and
nobody need hold the whole of it to write it.
"""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from daskload.core.arrays import chunks_of

_SCHEMA = pa.schema([pa.field("string", pa.large_string(), nullable=False)])
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def encode_batches(strings: pa.Array) -> bytes:
    """Encodes some consecutive strings of a list."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, _SCHEMA, options=options) as writer:
        for span in chunks_of(len(strings)):
            writer.write_batch(pa.record_batch([strings[span]], _SCHEMA))
    return bytes(sink.getvalue()[_SCHEMA.serialize().size : -len(_END_OF_STREAM)])


def stream_of(batches: Iterable[Any]) -> list[Any]:
    """Lists the pieces of a whole file, given what `encode_batches` made."""
    return [_SCHEMA.serialize().to_pybytes(), *batches, _END_OF_STREAM]


def decode_stream(data: Any) -> pa.Array:
    """Raises ValueError or OSError if the stream is damaged."""
    strings = pa.ipc.open_stream(data).read_all().column(0).combine_chunks()
    strings.validate(full=True)
    return strings
