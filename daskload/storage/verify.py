"""Checks every byte of a dataset, and every rule of the format."""

import io
import os
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from daskload.core.arrays import offsets_of
from daskload.core.builtin_fields import ROW_ID, column_names
from daskload.core.errors import DatasetError
from daskload.core.names import Names
from daskload.core.rows import Column, Csr, numpy_view, strings_of
from daskload.core.schema import DenseType, Field, SequenceType
from daskload.core.threads import in_parallel
from daskload.storage.location import Location
from daskload.storage.manifest import CATEGORIES, Addition, Manifest, Part, is_data_file
from daskload.storage.parquet.footer import MAGIC, leaf_of
from daskload.storage.parts import Parts
from daskload.storage.segment import Segment


def verify_layer(segment: Segment, write: Manifest | Addition, layer: Parts) -> Iterator[int]:
    """Checks the files of one write. Yields the number of rows in each part that passes."""
    categories: dict[str, pa.Array] = {}
    for subject, side in write.side_files.items():
        content = layer.files.read_side_file(side)
        if subject == CATEGORIES:
            categories |= {name: Names.of(texts).strings for name, texts in content.items()}
        elif subject.startswith(CATEGORIES):
            categories[subject.partition("/")[2]] = content.strings
    firsts = offsets_of([len(part.row_groups) for part in layer.parts])[:-1].tolist()
    check = partial(_verify_part, segment, layer, categories)
    return in_parallel(check, zip(layer.parts, firsts, strict=True), segment.default_threads)


def _verify_part(
    segment: Segment, layer: Parts, categories: dict[str, pa.Array], placed: tuple[Part, int]
) -> int:
    import pyarrow.parquet as pq

    files, (part, first_group) = layer.files, placed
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
    type = column.type
    if isinstance(type, SequenceType):
        if not np.array_equal(numpy_view(found.offsets, "int32"), np.asarray(column.offsets)):
            return False
        found, type = found.flatten(), type.item_type
    if isinstance(type, DenseType):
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


def refuse_stray_parts(folder: Location, manifest: Manifest) -> None:
    if folder.is_web:  # a web server need not list its folders
        return
    parts = {name for name in folder.names() if is_data_file(name) and name[0] != "_"}
    if strays := sorted(parts - manifest.file_names):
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
