"""Writes Zarr 3 in AnnData's layout, in stored order, with `obs/row_id`."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.rows import Column, large_strings, text_of
from daskload.formats.anndata.contents import TEXT, Group, Known, fields_held, nodes_of, streams_of
from daskload.formats.export import (
    PLAIN_NAME,
    Export,
    ExportedRows,
    ExportInfo,
    Output,
    Totals,
)
from daskload.storage.parquet.strings import plain_strings

_CHUNK_ITEMS = 2**19
_CHUNK_BYTES = 2**24  # about, for text
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}


def encode(block: ExportedRows) -> dict[str, Any]:
    encoded: dict[str, Any] = {}
    fields = list(block.rows.columns)
    for stream, values in streams_of(block).items():
        if isinstance(values, Column):
            size = _text_rows(block.whole, fields[int(stream)] if stream.isdecimal() else None)
            encoded |= _text_streams(stream, values, block.before.n_rows, size)
        else:
            encoded[stream] = values.ravel()
    return encoded


def outputs(data: ExportInfo) -> Iterator[Output]:
    for node in nodes_of(data, _is_name):
        if isinstance(node, Group):
            yield _node(node.path, node.kind, node.version, None, **node.attributes)
        elif isinstance(node, Known):
            yield from _known(node.path, node.values)
        elif node.dtype == TEXT:
            size = _text_rows(data.totals, node.field)
            yield from _texts(node.path, node.stream, node.shape[0], size)
        else:
            yield from _numbers(node.path, node.stream, node.dtype, *node.shape)


def _is_name(key: str) -> bool:
    return bool(PLAIN_NAME.fullmatch(key)) and key != "zarr.json"


EXPORTS = [
    Export(
        "zarr",
        encode,
        outputs,
        holds=lambda schema: fields_held(schema, _is_name),
        record_folder="obs/row_id/",
        rivals=(".zgroup", ".zarray"),
    )
]


def _node(
    path: str, kind: str, version: str, array: dict[str, Any] | None = None, **more: Any
) -> Output:
    attributes = {"encoding-type": kind, "encoding-version": version, **more}
    node = {"zarr_format": 3, "node_type": "array" if array else "group", "attributes": attributes}
    return Output(f"{path}/zarr.json".lstrip("/"), json.dumps(node | (array or {})).encode())


def _metadata(path: str, data_type: str, shape: list[int], chunk_rows: int) -> Output:
    is_text = data_type == "string"
    encoding = {
        "name": "vlen-utf8" if is_text else "bytes",
        "configuration": {} if is_text else {"endian": "little"},
    }
    array = {
        "shape": shape,
        "data_type": data_type,
        "fill_value": "" if is_text else np.zeros(1, data_type).item(),
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [chunk_rows, *shape[1:]]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [encoding, _ZSTD],
    }
    return _node(path, "string-array" if is_text else "array", "0.2.0", array)


def _numbers(path: str, stream: str, dtype: str, length: int, *width: int) -> Iterator[Output]:
    row_items = width[0] if width else 1
    size = max(min(length, _CHUNK_ITEMS // row_items), 1)
    n_bytes = size * row_items * np.dtype(dtype).itemsize
    yield _metadata(path, dtype, [length, *width], size)
    for number in range(-(-length // size)):
        name = f"{path}/c.{number}" + ".0" * len(width)
        span = range(number * n_bytes, (number + 1) * n_bytes)
        yield Output(name, stream=stream, span=span, finish=partial(_number_chunk, n_bytes))


def _number_chunk(n_bytes: int, data: bytes) -> Any:
    return pa.compress(data.ljust(n_bytes, b"\0"), "zstd")


def _text_rows(totals: Totals, field: str | None) -> int:
    fitting = _CHUNK_BYTES * totals.n_rows // max(totals.n_items.get(field or "", 0), 1)
    return max(min(fitting, _CHUNK_ITEMS), 1)


def _text_streams(stream: str, column: Column, first_row: int, size: int) -> dict[str, Any]:
    """Encodes text as a stream for each chunk, since its rows do not start at known bytes."""
    stop = first_row + len(np.asarray(column.offsets)) - 1
    return {
        f"{stream}-{start // size}": plain_strings(
            column.slice(range(max(start - first_row, 0), min(start + size, stop) - first_row))
        )
        for start in range(first_row // size * size, stop, size)
    }


def _texts(path: str, stream: str, length: int, size: int) -> Iterator[Output]:
    size = max(min(length, size), 1)
    yield _metadata(path, "string", [length], size)
    for number, first in enumerate(range(0, length, size)):
        finish = partial(_text_chunk, size, length - first)
        yield Output(f"{path}/c.{number}", stream=f"{stream}-{number}", finish=finish)


def _known(path: str, values: Array | Sequence[str] | range) -> Iterator[Output]:
    """Lays out an array that is at hand, and so needs no stream."""
    if not isinstance(values, np.ndarray):
        yield from _known_texts(path, values)
        return
    size = max(min(len(values), _CHUNK_ITEMS), 1)
    yield _metadata(path, values.dtype.name, [len(values)], size)
    for number, first in enumerate(range(0, len(values), size)):
        chunk = _number_chunk(size * values.itemsize, values[first : first + size].tobytes())
        yield Output(f"{path}/c.{number}", bytes(chunk))


def _known_texts(path: str, texts: Sequence[str] | range) -> Iterator[Output]:
    size = max(min(len(texts), _CHUNK_ITEMS), 1)
    yield _metadata(path, "string", [len(texts)], size)
    for number, first in enumerate(range(0, len(texts), size)):
        strings = large_strings([str(item).encode() for item in texts[first : first + size]])
        chunk = _text_chunk(size, len(strings), plain_strings(text_of(strings)).tobytes())
        yield Output(f"{path}/c.{number}", bytes(chunk))


def _text_chunk(size: int, n_left: int, data: bytes) -> Any:
    """Compresses a chunk of text, filling up the last with empty strings."""
    return pa.compress(size.to_bytes(4, "little") + data + bytes(4 * max(size - n_left, 0)), "zstd")
