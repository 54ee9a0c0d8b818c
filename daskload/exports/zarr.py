"""Zarr 3 in AnnData's layout: CSR `X` and `obsm/labels`, in stored order, with `obs/row_id`."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.exports.interface import Block, Description, Export, Output
from daskload.segments.stored.parquet.pages import length_prefixed

_MATRICES = ("X", "obsm/labels")
_CHUNK_ITEMS = 2**19
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}


def encode(block: Block) -> dict[str, Any]:
    streams: dict[str, Any] = {"row_id": block.rows.ids}
    if block.names is not None:
        streams["names"] = block.names.astype(f"S{block.whole.name_bytes}").view(np.uint8)
    for path, matrix, n_before in zip(
        _MATRICES, block.rows.matrices, block.before.n_entries, strict=False
    ):
        streams[f"{path}/indptr"] = matrix.offsets[bool(block.before.n_rows) :] + n_before
        streams[f"{path}/indices"] = matrix.indices
        streams[f"{path}/data"] = matrix.with_values().values
    return streams


def outputs(data: Description) -> Iterator[Output]:
    n_rows, name_bytes, n_features = (
        data.totals.n_rows,
        data.totals.name_bytes,
        data.types[0].n_columns,
    )
    yield _node("", "anndata", "0.1.0")
    yield _node("obsm", "dict", "0.1.0")
    for path, type, n_entries in zip(_MATRICES, data.types, data.totals.n_entries, strict=False):
        yield _node(path, "csr_matrix", "0.1.0", shape=[n_rows, type.n_columns])
        yield from _numbers(f"{path}/indptr", f"{path}/indptr", "int64", n_rows + 1)
        yield from _numbers(f"{path}/indices", f"{path}/indices", type.index_dtype, n_entries)
        yield from _numbers(f"{path}/data", f"{path}/data", type.dtype, n_entries)
    yield _node(
        "obs", "dataframe", "0.2.0", None, **{"_index": "_index", "column-order": ["row_id"]}
    )
    yield from _numbers("obs/row_id", "row_id", "int64", n_rows)
    stream, dtype = ("names", f"S{name_bytes}") if name_bytes else ("row_id", "int64")
    yield from _array("obs/_index", stream, dtype, n_rows, partial(_string_chunk, dtype))
    yield _node("var", "dataframe", "0.2.0", None, **{"_index": "_index", "column-order": []})
    names = (
        np.strings.encode(data.feature_names, "utf-8")
        if data.feature_names
        else np.arange(n_features)
    )
    size = min(max(n_features, 1), _CHUNK_ITEMS)
    yield _metadata("var/_index", "string", n_features, size)
    for number, first in enumerate(range(0, n_features, size)):
        chunk = _string_chunk(names.dtype.str, size, names[first : first + size].tobytes())
        yield Output(f"var/_index/c.{number}", bytes(chunk))


EXPORTS = [
    Export("zarr", encode, outputs, record_folder="obs/row_id/", rivals=(".zgroup", ".zarray"))
]


def _node(
    path: str, kind: str, version: str, array: dict[str, Any] | None = None, **more: Any
) -> Output:
    attributes = {"encoding-type": kind, "encoding-version": version, **more}
    node = {"zarr_format": 3, "node_type": "array" if array else "group", "attributes": attributes}
    return Output(f"{path}/zarr.json".lstrip("/"), json.dumps(node | (array or {})).encode())


def _metadata(path: str, data_type: str, length: int, size: int) -> Output:
    is_text = data_type == "string"
    encoding = {
        "name": "vlen-utf8" if is_text else "bytes",
        "configuration": {} if is_text else {"endian": "little"},
    }
    array = {
        "shape": [length],
        "data_type": data_type,
        "fill_value": "" if is_text else 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [size]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [encoding, _ZSTD],
    }
    return _node(path, "string-array" if is_text else "array", "0.2.0", array)


def _numbers(path: str, stream: str, dtype: str, length: int) -> Iterator[Output]:
    return _array(path, stream, dtype, length, partial(_number_chunk, dtype), dtype)


def _array(
    path: str,
    stream: str,
    dtype: str,
    length: int,
    finish: Callable[[int, bytes], Any],
    data_type: str = "string",
) -> Iterator[Output]:
    size, width = min(max(length, 1), _CHUNK_ITEMS), np.dtype(dtype).itemsize
    yield _metadata(path, data_type, length, size)
    for number, first in enumerate(range(0, length, size)):
        span = range(first * width, (first + size) * width)
        yield Output(f"{path}/c.{number}", b"", stream, span, partial(finish, size))


def _number_chunk(dtype: str, size: int, data: bytes) -> Any:
    return pa.compress(data.ljust(size * np.dtype(dtype).itemsize, b"\0"), "zstd")


def _string_chunk(dtype: str, size: int, data: bytes) -> Any:
    strings = np.frombuffer(data, dtype).astype("S")
    padded = np.concatenate([strings, np.zeros(size - len(strings), strings.dtype)])
    return pa.compress(size.to_bytes(4, "little") + length_prefixed(padded).tobytes(), "zstd")
