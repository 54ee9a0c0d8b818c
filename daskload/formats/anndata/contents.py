"""Lays an export out as AnnData's groups and arrays, which Zarr and HDF5 then store."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, LABELS, ROW_ID, ROW_NAME, extra_names
from daskload.core.categories import as_strings
from daskload.core.meaning import padded
from daskload.core.names import Names
from daskload.core.rows import Column, Csr, text_of
from daskload.core.schema import CategoryType, MatrixType, Schema
from daskload.formats.anndata.genes import ID_COLUMNS
from daskload.formats.export import ExportedRows, ExportInfo, text

TEXT = "string"  # as a dtype

_INDEX = "obs/_index"
_ONE_LABEL = "label"  # the column of `obs` with each row's label, if none has several

IsName = Callable[[str], object]  # tells whether a store can have a key of this name


class Group(NamedTuple):
    path: str
    kind: str  # AnnData's encoding-type
    version: str
    attributes: dict[str, Any]


class Known(NamedTuple):
    """An array that is at hand. A range stands for its numbers as text."""

    path: str
    values: Array | Sequence[str] | range


class Streamed(NamedTuple):
    """An array that is joined from what `streams_of` gives for each block."""

    path: str
    stream: str
    dtype: str
    shape: tuple[int, ...]
    field: str | None = None  # if it is a field of text


Node = Group | Known | Streamed


def streams_of(block: ExportedRows) -> dict[str, Array | Column]:
    """Gives a block's share of each array. A field goes by its number, as its name is any text."""
    rows = block.rows
    streams: dict[str, Array | Column] = {ROW_ID: rows.ids}
    if ROW_NAME not in rows.columns:
        streams["index"] = text_of(text(rows.ids))
    for number, (name, column) in enumerate(rows.columns.items()):
        if isinstance(column, Csr):
            # A block's first offset is the last of the block before it.
            offsets = column.offsets[1:] if block.before.n_rows else column.offsets
            streams[f"{number}-indptr"] = offsets + block.before.n_items.get(name, 0)
            streams[f"{number}-indices"] = column.indices
            streams[f"{number}-data"] = np.asarray(column.with_values().values)
        else:
            streams[str(number)] = column if column.type.is_ragged else np.asarray(column.values)
    if LABELS in rows.columns:
        streams[_ONE_LABEL] = _last_labels(rows.matrix(LABELS))
    return streams


def fields_held(schema: Schema, is_name: IsName) -> list[str]:
    """Lists the fields that have a place: those with a free name, and no sequence.

    AnnData reads lists of any length only with the library awkward.
    """
    keys: dict[tuple[bool, str], str] = {}
    for name in extra_names(schema):
        key, kind = _key(name), schema[name].kind
        if is_name(key) and key not in (ROW_ID, "_index", LABELS) and kind != "sequence":
            keys.setdefault((kind in ("vector", "matrix"), key), name)
    return [*keys.values(), *([ROW_NAME] if ROW_NAME in schema else [])]


def nodes_of(data: ExportInfo, is_name: IsName) -> Iterator[Node]:
    """Yields every group before what it holds."""
    n_rows = data.totals.n_rows
    label_names = data.labels.names and padded(data.labels.names, data.labels.n_columns)
    shows_label = label_names and data.most_labels <= 1
    paths = {name: _path(data, name) for name in data.schema.names}
    for name in [
        name for name, path in paths.items() if shows_label and path == f"obs/{_ONE_LABEL}"
    ]:
        while paths[name] == f"obs/{_ONE_LABEL}" or list(paths.values()).count(paths[name]) > 1:
            paths[name] = paths[name].replace("obs/", "obs/source_")
    columns = [path[4:] for path in paths.values() if path.startswith("obs/") and path != _INDEX]

    yield Group("", "anndata", "0.1.0", {})
    yield _dict("obsm")
    if any(path.startswith("layers/") for path in paths.values()):
        yield _dict("layers")
    yield _table("obs", [ROW_ID, *columns, *([_ONE_LABEL] if shows_label else [])])
    yield Streamed(f"obs/{ROW_ID}", ROW_ID, "int64", (n_rows,))
    if ROW_NAME not in data.schema:
        yield Streamed(_INDEX, "index", TEXT, (n_rows,))
    for number, name in enumerate(data.schema.names):
        if name != FEATURES or data.has_features:
            yield from _field(data, name, paths[name], str(number))
    if label_names:
        yield _dict("uns")
        yield Known("uns/label_names", label_names)
    if label_names and shows_label:
        codes = Streamed(f"obs/{_ONE_LABEL}/codes", _ONE_LABEL, "int64", (n_rows,))
        yield from _categorical(f"obs/{_ONE_LABEL}", codes, label_names)
    yield from _var(data, is_name)


def _key(field: str) -> str:
    return re.sub("^(obs|obsm|layers)/", "", field)


def _path(data: ExportInfo, name: str) -> str:
    fixed = {FEATURES: "X", LABELS: "obsm/labels", ROW_NAME: _INDEX}
    if name in fixed:
        return fixed[name]
    type = data.schema[name]
    if isinstance(type, MatrixType) and type.names_checksum is not None:
        # Steps leave a layer alone, so it is one only while the features have the same genes.
        features = data.features
        if type.names_checksum == features.names_checksum and type.n_columns == features.n_columns:
            return f"layers/{_key(name)}"
    return f"{'obsm' if type.kind in ('vector', 'matrix') else 'obs'}/{_key(name)}"


def _field(data: ExportInfo, name: str, path: str, stream: str) -> Iterator[Node]:
    type, n_rows = data.schema[name], data.totals.n_rows
    if isinstance(type, MatrixType):
        n_entries = data.totals.n_items.get(name, 0)
        yield Group(path, "csr_matrix", "0.1.0", {"shape": [n_rows, type.n_columns]})
        yield Streamed(f"{path}/indptr", f"{stream}-indptr", "int64", (n_rows + 1,))
        yield Streamed(f"{path}/indices", f"{stream}-indices", type.index_dtype, (n_entries,))
        yield Streamed(f"{path}/data", f"{stream}-data", type.dtype, (n_entries,))
    elif isinstance(type, CategoryType):
        codes = Streamed(f"{path}/codes", stream, type.value_dtype, (n_rows,))
        yield from _categorical(path, codes, Names(data.categories[name]), type.is_ordered)
    elif type.is_ragged:
        yield Streamed(path, stream, TEXT, (n_rows,), name)
    else:
        yield Streamed(path, stream, type.value_dtype, (n_rows, *type.value_shape))


def _var(data: ExportInfo, is_name: IsName) -> Iterator[Node]:
    """Names the features as scanpy does: the symbols are the index, and the ids `gene_ids`."""
    features, table = data.features, data.feature_table
    names = [] if table is None else table.column_names
    columns = {n: table[n].combine_chunks() for n in names if is_name(n) and n != "_index"}
    if features.ids:
        columns[ID_COLUMNS[0]] = padded(features.ids, features.n_columns).strings
    yield _table("var", list(columns))
    index = features.names and padded(features.names, features.n_columns)
    yield Known("var/_index", index or range(features.n_columns))
    for name, column in columns.items():
        yield from _known_column(f"var/{name}", column)


def _known_column(path: str, column: pa.Array) -> Iterator[Node]:
    type = column.type
    is_whole = pa.types.is_integer(type) or pa.types.is_boolean(type)
    if is_whole and column.null_count:
        kind = "boolean" if pa.types.is_boolean(type) else "integer"
        values = column.fill_null(pa.scalar(0).cast(type))
        yield Group(path, f"nullable-{kind}", "0.1.0", {})
        yield Known(f"{path}/values", values.to_numpy(zero_copy_only=False))
        yield Known(f"{path}/mask", column.is_null().to_numpy(zero_copy_only=False))
    elif is_whole or pa.types.is_floating(type):
        yield Known(path, column.to_numpy(zero_copy_only=False))
    elif pa.types.is_dictionary(type) or column.null_count:
        coded = column if pa.types.is_dictionary(type) else column.dictionary_encode()
        codes = Known(f"{path}/codes", coded.indices.cast(pa.int32()).fill_null(-1).to_numpy())
        yield from _categorical(
            path, codes, Names(as_strings(coded.dictionary)), coded.type.ordered
        )
    else:
        yield Known(path, Names(as_strings(column)))


def _categorical(
    path: str, codes: Node, categories: Sequence[str], is_ordered: bool = False
) -> Iterator[Node]:
    yield Group(path, "categorical", "0.2.0", {"ordered": is_ordered})
    yield codes
    yield Known(f"{path}/categories", categories)


def _dict(path: str) -> Group:
    return Group(path, "dict", "0.1.0", {})


def _table(path: str, columns: list[str]) -> Group:
    return Group(path, "dataframe", "0.2.0", {"_index": "_index", "column-order": columns})


def _last_labels(labels: Csr) -> Array:
    """Gives each row's last label, or -1 if that is not positive or there is none."""
    has_any = np.diff(labels.offsets) > 0
    found = np.full(len(has_any), -1)
    lasts = labels.offsets[1:][has_any] - 1
    is_positive = np.asarray(labels.with_values().values)[lasts] > 0
    found[has_any] = np.where(is_positive, labels.indices[lasts], -1)
    return found
