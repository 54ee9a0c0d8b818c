"""Writes AnnData as one HDF5 file, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from daskload.core.arrays import Array, chunks_of
from daskload.core.errors import InputError
from daskload.core.libraries import library
from daskload.core.rows import Column, strings_of
from daskload.formats.anndata.contents import (
    TEXT,
    Group,
    Known,
    Streamed,
    fields_held,
    nodes_of,
    streams_of,
)
from daskload.formats.containers.opening import opened
from daskload.formats.export import ExportedRows, ExportInfo, FileExport
from daskload.formats.text.files import SourceFile

_MARK = "written-by"  # an attribute of the root, which anndata does not copy to a file of its own


def write(path: str, data: ExportInfo, blocks: Iterable[ExportedRows]) -> None:
    with _h5py().File(path, "w") as root:
        arrays = {}
        for node in nodes_of(data, _is_name):
            if isinstance(node, Group):
                _add_group(root, node)
            elif isinstance(node, Known):
                _add_known(root, node)
            else:
                arrays[node.stream] = _add_array(root, node)
        root.attrs[_MARK] = "daskload"
        n_written = dict.fromkeys(arrays, 0)
        for block in blocks:
            for stream, values in streams_of(block).items():
                if stream in arrays:
                    n_written[stream] += _put(arrays[stream], n_written[stream], values)


def is_ours(file: SourceFile) -> bool:
    """Tells whether an export wrote the file, so that another may replace it."""
    try:
        with opened(file) as root:
            return _MARK in root.attrs
    except InputError:  # it is no HDF5 file
        return False


def _h5py() -> Any:
    return library("h5py", "An .h5ad file can be written")


def _is_name(key: str) -> bool:
    return key not in ("", ".") and not set(key) & set("/\0")


EXPORTS = [FileExport("h5ad", write, is_ours, lambda schema: fields_held(schema, _is_name), _h5py)]


def _add_group(root: Any, node: Group) -> None:
    group = root.create_group(node.path) if node.path else root
    attributes = dict(node.attributes)
    if "column-order" in attributes:  # an empty list would not show that it is of text
        attributes["column-order"] = np.array(attributes["column-order"], _h5py().string_dtype())
    group.attrs.update({"encoding-type": node.kind, "encoding-version": node.version, **attributes})


def _add_array(root: Any, node: Streamed) -> Any:
    is_text = node.dtype == TEXT
    array = root.create_dataset(
        node.path, node.shape, _h5py().string_dtype() if is_text else node.dtype
    )
    kind = "string-array" if is_text else "array"
    array.attrs.update({"encoding-type": kind, "encoding-version": "0.2.0"})
    return array


def _add_known(root: Any, node: Known) -> None:
    values = node.values
    dtype = values.dtype.name if isinstance(values, np.ndarray) else TEXT
    array = _add_array(root, Streamed(node.path, "", dtype, (len(values),)))
    for span in chunks_of(len(values)):
        some = values[span]
        _put(
            array,
            span.start,
            some if isinstance(some, np.ndarray) else np.array(list(map(str, some)), object),
        )


def _put(array: Any, start: int, values: Array | Column) -> int:
    """Writes some items into an array, and counts them."""
    if isinstance(values, Column):
        values = np.asarray(strings_of(values).to_numpy(zero_copy_only=False))
    try:
        array[start : start + len(values)] = values
    except ValueError as error:
        raise InputError(
            f"An .h5ad file cannot hold a value of {array.name}: {error}. Remove the character NUL "
            'from the text, or export to "zarr".'
        ) from None
    return len(values)
