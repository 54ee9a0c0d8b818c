"""Writes Zarr 3 in AnnData's layout, in stored order, with `obs/row_id`."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, LABELS, ROW_ID, ROW_NAME, extra_names
from daskload.core.rows import Column, Csr, large_strings, text_of
from daskload.core.schema import CategoryType, MatrixType, Schema
from daskload.formats.export import (
    PLAIN_NAME,
    Export,
    ExportedRows,
    ExportInfo,
    Output,
    Totals,
    text,
)
from daskload.storage.parquet.strings import plain_strings

_INDEX = "obs/_index"
_CHUNK_ITEMS = 2**19
_CHUNK_BYTES = 2**24  # about, for text
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}


def encode(block: ExportedRows) -> dict[str, Any]:
    """Encodes each field as streams named by its number, since its name may be any text."""
    rows = block.rows
    first_row = block.before.n_rows
    streams: dict[str, Any] = {ROW_ID: rows.ids}
    if ROW_NAME not in rows.columns:
        streams |= _text_streams("index", text_of(text(rows.ids)), first_row, _CHUNK_ITEMS)
    for number, (name, column) in enumerate(rows.columns.items()):
        if isinstance(column, Csr):
            n_before = block.before.n_items.get(name, 0)
            # A block's first offset is the last of the block before it.
            offsets = column.offsets[1:] if first_row else column.offsets
            streams[f"{number}-indptr"] = offsets + n_before
            streams[f"{number}-indices"] = column.indices
            streams[f"{number}-data"] = column.with_values().values
        elif column.offsets is None:
            streams[str(number)] = np.asarray(column.values).ravel()
        else:
            streams |= _text_streams(str(number), column, first_row, _text_rows(block.whole, name))
    return streams


def outputs(data: ExportInfo) -> Iterator[Output]:
    n_rows = data.totals.n_rows
    paths = _paths_of(data.schema)
    yield _node("", "anndata", "0.1.0")
    yield _node("obsm", "dict", "0.1.0")
    if any(path.startswith("layers/") for path in paths.values()):
        yield _node("layers", "dict", "0.1.0")
    columns = [
        p.removeprefix("obs/") for p in paths.values() if p.startswith("obs/") and p != _INDEX
    ]
    yield _table("obs", [ROW_ID, *columns])
    yield from _numbers(f"obs/{ROW_ID}", ROW_ID, "int64", n_rows)
    if ROW_NAME not in data.schema:
        yield from _texts(_INDEX, "index", n_rows, _CHUNK_ITEMS)
    for number, (name, type) in enumerate(data.schema):
        path = paths[name]
        if isinstance(type, MatrixType):
            n_entries = data.totals.n_items.get(name, 0)
            yield _node(path, "csr_matrix", "0.1.0", shape=[n_rows, type.n_columns])
            yield from _numbers(f"{path}/indptr", f"{number}-indptr", "int64", n_rows + 1)
            yield from _numbers(f"{path}/indices", f"{number}-indices", type.index_dtype, n_entries)
            yield from _numbers(f"{path}/data", f"{number}-data", type.dtype, n_entries)
        elif isinstance(type, CategoryType):
            yield _node(path, "categorical", "0.2.0", ordered=type.is_ordered)
            yield from _numbers(f"{path}/codes", str(number), type.value_dtype, n_rows)
            yield from _known_texts(f"{path}/categories", data.categories[name].to_pylist())
        elif not type.is_ragged:
            yield from _numbers(path, str(number), type.value_dtype, n_rows, *type.value_shape)
        else:
            yield from _texts(path, str(number), n_rows, _text_rows(data.totals, name))
    yield _table("var", [])
    n_features = data.schema.matrix(FEATURES).n_columns
    yield from _known_texts("var/_index", data.feature_names or range(n_features))


EXPORTS = [
    Export(
        "zarr",
        encode,
        outputs,
        holds=lambda schema: [name for name in _paths_of(schema) if name not in (FEATURES, LABELS)],
        record_folder="obs/row_id/",
        rivals=(".zgroup", ".zarray"),
    )
]


def _paths_of(schema: Schema) -> dict[str, str]:
    """Chooses each field's path in the store. A field without a free, plain name is left out.

    So is a sequence, as AnnData reads lists of any length only with the library awkward.
    """
    paths = {FEATURES: "X", LABELS: "obsm/labels", ROW_NAME: _INDEX}
    for name in extra_names(schema):
        key = re.sub("^(obs|obsm|layers)/", "", name)
        path = f"{_group_for(schema, name)}/{key}"
        is_taken = key in (ROW_ID, "zarr.json") or path in paths.values()
        if PLAIN_NAME.fullmatch(key) and not is_taken and schema[name].kind != "sequence":
            paths[name] = path
    return {name: paths[name] for name in schema.names if name in paths}


def _group_for(schema: Schema, name: str) -> str:
    type = schema[name]
    if isinstance(type, MatrixType) and type.names_checksum is not None:
        # Steps leave a layer alone, so it is one only while the features have the same genes.
        features = schema.matrix(FEATURES)
        if type.names_checksum == features.names_checksum and type.n_columns == features.n_columns:
            return "layers"
    return "obsm" if type.kind in ("vector", "matrix") else "obs"


def _node(
    path: str, kind: str, version: str, array: dict[str, Any] | None = None, **more: Any
) -> Output:
    attributes = {"encoding-type": kind, "encoding-version": version, **more}
    node = {"zarr_format": 3, "node_type": "array" if array else "group", "attributes": attributes}
    return Output(f"{path}/zarr.json".lstrip("/"), json.dumps(node | (array or {})).encode())


def _table(path: str, columns: list[str]) -> Output:
    return _node(path, "dataframe", "0.2.0", None, **{"_index": "_index", "column-order": columns})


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


def _text_rows(totals: Totals, name: str) -> int:
    fitting = _CHUNK_BYTES * totals.n_rows // max(totals.n_items.get(name, 0), 1)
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


def _known_texts(path: str, texts: Sequence[str] | range) -> Iterator[Output]:
    """Lays out an array of strings that are at hand, and so need no stream."""
    size = max(min(len(texts), _CHUNK_ITEMS), 1)
    yield _metadata(path, "string", [len(texts)], size)
    for number, first in enumerate(range(0, len(texts), size)):
        strings = large_strings([str(item).encode() for item in texts[first : first + size]])
        chunk = _text_chunk(size, len(strings), plain_strings(text_of(strings)).tobytes())
        yield Output(f"{path}/c.{number}", bytes(chunk))


def _text_chunk(size: int, n_left: int, data: bytes) -> Any:
    """Compresses a chunk of text, filling up the last with empty strings."""
    return pa.compress(size.to_bytes(4, "little") + data + bytes(4 * max(size - n_left, 0)), "zstd")
