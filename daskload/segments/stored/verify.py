"""Checks every byte of a dataset, and every rule of the format."""

import io
import os
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import ROW_ID, column_names
from daskload.segments.stored.manifest import CATEGORIES, Manifest, Part, is_data_file
from daskload.segments.stored.parquet.footer import MAGIC
from daskload.segments.stored.parquet.leaves import leaf_of
from daskload.segments.stored.parts import Parts
from daskload.segments.stored.segment import StoredSegment
from daskload.support.arrays import offsets_of
from daskload.support.errors import DatasetError
from daskload.support.threads import in_parallel
from daskload.table.arrow import numpy_view, strings_of
from daskload.table.rows import Column, Csr
from daskload.table.schema import DenseType, Field


def verify(segment: StoredSegment, *, on_progress: Callable[[int], object]) -> None:
    """`on_progress` receives the number of rows in each file that passes."""
    manifest = segment.manifest
    if Manifest.read(segment.folder).id != manifest.id:
        raise DatasetError(f"{segment.folder} was replaced after it was opened; open it again.")
    segment.check_sizes()
    for layer, write in zip(segment.layers, manifest.writes, strict=True):
        sides = {
            subject: segment.files.read_side_file(s) for subject, s in write.side_files.items()
        }
        categories = {
            n: pa.array(c, pa.large_string()) for n, c in sides.get(CATEGORIES, {}).items()
        }
        firsts = offsets_of([len(part.row_groups) for part in layer.parts])[:-1].tolist()
        check = partial(_verify_part, segment, layer, categories)
        for n_rows in in_parallel(
            check, zip(layer.parts, firsts, strict=True), segment.default_threads
        ):
            on_progress(n_rows)
    _refuse_strays(segment)


def _verify_part(
    segment: StoredSegment, layer: Parts, categories: dict[str, pa.Array], placed: tuple[Part, int]
) -> int:
    import pyarrow.parquet as pq

    files, (part, first_group) = segment.files, placed
    with files.blaming(part.name):
        magic = bytearray(len(MAGIC))
        if not (files.folder / part.name).read_into(magic, 0, lambda read: read == MAGIC):
            raise ValueError("it does not start as a Parquet file does")
        footer = pq.read_metadata(pa.BufferReader(files.fetch(part.name, [part.footer])))
        for index, group in enumerate(part.row_groups):
            data = files.fetch(part.name, group.extents)
            excerpt = _Excerpt(data, group.edges[0], part.n_bytes)
            table = pq.ParquetFile(
                excerpt, metadata=footer, pre_buffer=False, page_checksum_verification=True
            ).read_row_group(index, use_threads=False)
            rows, sizes = layer.decode_whole(data, first_group + index)
            if sizes is not None and not np.array_equal(sizes, rows.row_bytes()):
                raise ValueError("its rows have other sizes than it states")
            is_placed = segment.groups_of(rows.ids) == first_group + index
            is_placed &= segment.row_set.contains(rows.ids)
            if not is_placed.all() or (np.diff(segment.positions(rows.ids)) <= 0).any():
                raise ValueError("its rows are not in the order that the manifest states")
            if not all(map(_is_canonical, rows.columns.values())):
                raise ValueError("a row's indices do not ascend")
            is_same = np.array_equal(numpy_view(table[ROW_ID].combine_chunks(), "int64"), rows.ids)
            if not (
                is_same
                and all(_agrees(table, n, c, categories.get(n)) for n, c in rows.columns.items())
            ):
                raise ValueError("Arrow reads other rows from it than daskload does")
            if not layer.is_indexed_rightly(data, first_group + index, rows):
                raise ValueError("its index of rows gives other rows than its columns hold")
    return sum(group.n_rows for group in part.row_groups)


def _is_canonical(column: Column) -> bool:
    if not isinstance(column, Csr):
        return True
    descents = np.flatnonzero(np.diff(column.indices) <= 0) + 1
    return bool(np.isin(descents, column.offsets).all())


def _agrees(table: pa.Table, name: str, column: Column, categories: pa.Array | None) -> bool:
    if isinstance(column, Csr):
        return _matrix_agrees(table, name, column)
    found, values = table.column(name).combine_chunks(), np.asarray(column.values)
    if isinstance(type := column.type, DenseType):
        found = found if type.width is None else found.flatten()
        found = found.view(f"int{found.type.bit_width}") if type.is_time else found
        expected = values.ravel() * leaf_of(type.dtype).scale if type.is_time else values.ravel()
        return np.array_equal(found.to_numpy(zero_copy_only=False), expected, equal_nan=True)
    if categories is not None:
        return bool(
            found.cast(categories.type).equals(categories.take(pa.array(values, mask=values < 0)))
        )
    return bool(found.cast(pa.large_string()).equals(strings_of(column)))


def _matrix_agrees(table: pa.Table, name: str, column: Csr) -> bool:
    names, arrays = column_names(Field(name, column.type)), (column.indices, column.values)
    pairs = [
        (table[n].combine_chunks(), a) for n, a in zip(names, arrays, strict=True) if a is not None
    ]
    return all(
        np.array_equal(numpy_view(lists.offsets, "int32"), column.offsets)
        and numpy_view(lists.values, items.dtype).tobytes() == items.tobytes()
        for lists, items in pairs
    )


def _refuse_strays(segment: StoredSegment) -> None:
    folder = segment.folder
    if folder.is_web:  # a web server need not list its folders
        return
    parts = {name for name in folder.names() if is_data_file(name) and name[0] != "_"}
    if strays := sorted(parts - segment.manifest.file_names):
        raise DatasetError(
            f"The dataset in {folder} is whole, but the folder also holds {len(strays)} "
            f"part(s) of an unfinished run, such as {strays[0]}, which other Parquet readers would "
            "take for more rows. Delete them, or write the dataset again with overwrite=True."
        )


class _Excerpt(io.RawIOBase):
    """Shows Arrow some fetched bytes at their offset in the file that they came from."""

    def __init__(self, data: pa.Buffer, start: int, file_bytes: int) -> None:
        self._data, self._start, self._file_bytes, self._position = data, start, file_bytes, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file_bytes)[whence]
        return self._position

    def read_buffer(self, n_bytes: int) -> pa.Buffer:
        self._position += n_bytes
        return self._data.slice(self._position - n_bytes - self._start, n_bytes)
