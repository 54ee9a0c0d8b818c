"""Reads row groups from parts: fetched, mapped, or a chunk at a time. Every byte is checked first.

A row group is extents that lie end to end, each with its own checksum:

    | the size of each row | row_id | a field | another field | ... | perhaps checksums |

In a dataset that is stored by groups, the first extent also has the size of each group.

Those last are of each chunk of the rest, so that a few rows can be checked alone. Format 2 has an
index there instead. In format 1 the sizes are absent, and the rest is one extent.
"""

from __future__ import annotations

import io
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import KIB, Array
from daskload.core.errors import CorruptDatasetError, DatasetError
from daskload.core.gather import confirmed, take_rows, unpacked
from daskload.core.grouped_order import GroupedOrder
from daskload.core.names import Names, decode_stream
from daskload.core.packed_matrix import CHUNK_BYTES, Backing, PackedMatrix
from daskload.core.rows import Column, Rows
from daskload.core.schema import MatrixType, Schema
from daskload.storage.errors import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.storage.manifest import (
    ORDER,
    RESTORE,
    Extent,
    Manifest,
    Part,
    RowGroup,
    SideFile,
    as_dataset_error,
)
from daskload.storage.mapping import Mapping, Stamps, can_map
from daskload.storage.parquet.encodings import decode_integers
from daskload.storage.parquet.fields import decode_field, n_pages
from daskload.storage.parquet.matrices import is_in_place, open_matrix, open_unindexed
from daskload.storage.parquet.pages import MOST_HEADER_BYTES, StoredPage, pages_in
from daskload.storage.upgrade import read_format_2_rows

_SIZES, _IDS, _FIRST_FIELD = range(3)
# What could be read in the time that one row takes alone, from a mapped file and from another.
_MAPPED_ROW_BYTES, _ROW_COST_BYTES = 32 * KIB, 256 * KIB
_LEAST_MAPPED_BYTES = 256 * KIB  # fewer are quicker to copy than to map and to watch


class Parts:
    """The parts of one write: a dataset's first, or those that one `add_fields` wrote.

    Row groups are numbered from 0, across all parts, in stored order.
    """

    def __init__(self, files: Files, schema: Schema, parts: list[Part], version: int) -> None:
        """`version` is the manifest's. Parts may be older, if fields were added to them."""
        self._may_map = version >= 3  # earlier pages must all be decompressed
        self.files, self.schema, self.parts = files, schema, parts
        self.groups = [group for part in parts for group in part.row_groups]
        self._parts = [part for part in parts for _ in part.row_groups]
        self._numbers = {name: number for number, name in enumerate(schema.names)}
        self.is_format_1 = any(group.longest_row is None for group in self.groups)
        self.group_rows = np.array([group.n_rows for group in self.groups], np.int64)

    def part_with(self, group: int) -> Part:
        """Describes the group's part as if it held no other group."""
        return replace(self._parts[group], row_groups=[self.groups[group]])

    def n_items(self, field: str) -> Array:
        number = self._numbers[field]
        return np.array([group.n_items[number] or 0 for group in self.groups], np.int64)

    def decoded_bytes(self, fields: Sequence[str]) -> Array:
        """Sizes each row group, without its ids or any field whose items were not counted."""
        n_bytes = np.zeros_like(self.group_rows)
        for name in fields:
            if self.groups and self.groups[0].n_items[self._numbers[name]] is not None:
                n_bytes += self.schema[name].n_bytes(self.group_rows, self.n_items(name))
        return n_bytes

    def stored_bytes(self, group: int, fields: Sequence[str]) -> int:
        edges = self.groups[group].edges
        return sum(edges[span.stop] - edges[span.start] for span in self._requests(fields))

    def read(self, group: int, fields: Sequence[str], *, packed: bool = False) -> Rows:
        name, requests = self._parts[group].name, self._requests(fields)
        with self.files.blaming(name):
            if not packed or self.is_format_1:
                return self._decode(self._pages(group, requests), group, fields, packed=packed)
            # Other fields are decoded at once, and a mapping would keep their bytes resident.
            matrices = [field for field in fields if isinstance(self.schema[field], MatrixType)]
            is_large = self.stored_bytes(group, matrices) >= _LEAST_MAPPED_BYTES
            mapped = self._map(group) if is_large else None
            if mapped is None:
                extents = self._fetch(group, requests)
                return self._open(extents, group, fields, GroupBytes(self.files, name))

            def open_mapped() -> Rows:
                for span in requests:
                    mapped.load_extents(span)
                extents = {number: mapped.extent(number) for span in requests for number in span}
                return self._open(extents, group, fields, mapped)

            return confirmed([mapped], open_mapped)

    def mapped(self, group: int, fields: Sequence[str]) -> dict[str, PackedMatrix]:
        """Maps those of the fields that can be gathered in place. Rows are checked when picked."""
        mapped = self._map(group) if self._has_last_extent(group) else None
        if mapped is None:
            return {}
        with self.files.blaming(self._parts[group].name):
            return confirmed([mapped], partial(self._open_lazily, mapped, group, fields))

    def pick(self, group: int, places: Array, fields: Sequence[str]) -> dict[str, Column]:
        """Reads single rows from a disk, for those fields where that is quicker than the group."""
        row_group, name = self.groups[group], self._parts[group].name
        n_bytes = self.stored_bytes(group, fields)
        matrices = self.mapped(group, fields) if len(places) * _MAPPED_ROW_BYTES <= n_bytes else {}
        if matrices:
            return {f: unpacked(each, row_group.n_rows, places) for f, each in matrices.items()}
        is_few = len(places) * _ROW_COST_BYTES <= n_bytes
        if not (is_few and self._has_last_extent(group)):
            return {}
        # It is opened once for many small reads. After any fault, `read` will name it.
        with (
            suppress(OSError, ValueError, LookupError),
            io.FileIO(f"{self.files.folder.path}/{name}") as file,
        ):
            local = UnmappedGroup(self.files, name, row_group, file)
            matrices = self._open_lazily(local, group, fields)
            if local.is_checked is not None:
                return {f: unpacked(each, row_group.n_rows, places) for f, each in matrices.items()}
            *extents, _ = row_group.extents[_FIRST_FIELD:]
            indexes = pages_in(local.extent(_FIRST_FIELD + len(extents)))
            return {
                field: read_format_2_rows(
                    file,
                    range(extent.start, extent.stop),
                    index,
                    type,
                    row_group.n_rows,
                    places.tolist(),
                )
                for (field, type), extent, index in zip(self.schema, extents, indexes, strict=True)
                if field in fields and index.n_slots and isinstance(type, MatrixType)
            }
        return {}

    def decode_whole(self, data: pa.Buffer, group: int) -> tuple[Rows, Array | None]:
        """Decodes all of a row group's extents. Returns its rows, and their sizes."""
        pages, n_rows = pages_in(data), self.groups[group].n_rows
        sizes = None if self.is_format_1 else decode_integers(next(pages), n_rows)
        if self.groups[group].n_groups is not None:
            next(pages)
        return self._decode(pages, group, self.schema.names), sizes

    def is_indexed_rightly(self, data: pa.Buffer, group: int, rows: Rows) -> bool:
        """Whether the gather finds, in all of a row group's extents, the rows decoded from them."""
        if self.is_format_1:
            return True
        edges = np.array(self.groups[group].edges)
        extents = np.split(np.frombuffer(data, np.uint8), edges[1:-1] - edges[0])
        if self._has_last_extent(group):
            last = next(pages_in(extents[-1]))
            if last.is_index and last.body != chunk_checksums(each.data for each in extents[:-1]):
                return False
        names = [name for name, type in self.schema if isinstance(type, MatrixType)]
        backing = GroupBytes(self.files, self._parts[group].name)
        gathered = take_rows(
            self._open(dict(enumerate(extents)), group, names, backing), slice(None)
        )
        return all(
            found is None or found.tobytes() == np.asarray(decoded).tobytes()
            for name, matrix in gathered.columns.items()
            for found, decoded in zip(matrix.arrays, rows.columns[name].arrays, strict=True)
        )

    def row_bytes(self, group: int) -> tuple[Array, Array]:
        n_rows = self.groups[group].n_rows
        with self.files.blaming(self._parts[group].name):
            sizes, *_, ids = self._pages(group, [range(_SIZES, _IDS + 1)])
            return decode_integers(ids, n_rows), decode_integers(sizes, n_rows)

    def group_sizes(self, row_group: int) -> Array:
        stated = self.groups[row_group]
        assert stated.n_groups is not None
        with self.files.blaming(self._parts[row_group].name):
            _, page = self._pages(row_group, [range(_SIZES, _SIZES + 1)])
            sizes = decode_integers(page, stated.n_groups)
            if sizes.min() < 1 or sizes.sum() != stated.n_rows:
                raise ValueError("the sizes of its groups do not add up to its rows")
            return sizes

    def _has_last_extent(self, group: int) -> bool:
        n_extents = len(self.groups[group].crc32s)
        return not self.is_format_1 and n_extents > _FIRST_FIELD + len(self._numbers)

    def _map(self, group: int) -> MappedGroup | None:
        """Maps a row group. None after any fault, which reading the bytes will then name."""
        folder = self.files.folder
        if self._may_map and folder.is_local and can_map(folder.path):
            with suppress(OSError):
                return MappedGroup(self.files, self._parts[group].name, self.groups[group])
        return None

    def _decode(
        self,
        pages: Iterator[StoredPage],
        group: int,
        fields: Sequence[str],
        *,
        packed: bool = False,
    ) -> Rows:
        n_rows, wanted, columns = self.groups[group].n_rows, set(fields), {}
        ids = decode_integers(next(pages), n_rows)
        for name, type in self.schema:
            if name in wanted and packed and isinstance(type, MatrixType):
                columns[name] = open_unindexed(type, pages, n_rows)
            elif name in wanted:
                columns[name] = decode_field(type, pages, n_rows)
            elif self.is_format_1:
                for _ in range(n_pages(type)):
                    next(pages)
        return Rows(ids, columns)

    def _open(
        self, extents: dict[int, Array], group: int, fields: Sequence[str], backing: GroupBytes
    ) -> Rows:
        """Leaves matrices packed, and decodes the rest."""
        n_rows, columns = self.groups[group].n_rows, {}
        for name in fields:
            type, extent = self.schema[name], extents[_FIRST_FIELD + self._numbers[name]]
            if isinstance(type, MatrixType):
                columns[name] = open_matrix(type, extent, n_rows, backing)
            else:
                columns[name] = decode_field(type, pages_in(extent), n_rows)
        return Rows(decode_integers(next(pages_in(extents[_IDS])), n_rows), columns)

    def _open_lazily(
        self, local: LocalGroup, group: int, fields: Sequence[str]
    ) -> dict[str, PackedMatrix]:
        """Opens the matrices that lie uncompressed, with only their indexes checked so far."""
        matrices = {}
        if not local.check_lazily():
            return {}
        for name in fields:
            type, number = self.schema[name], _FIRST_FIELD + self._numbers[name]
            if not isinstance(type, MatrixType):
                continue
            local.load_start(number, MOST_HEADER_BYTES)
            index = next(pages_in(local.extent(number)))
            local.load_start(number, index.end)
            if is_in_place(index):
                matrix = open_matrix(type, local.extent(number), self.groups[group].n_rows, local)
                assert isinstance(matrix, PackedMatrix)
                matrices[name] = matrix
        return matrices

    def _requests(self, fields: Sequence[str]) -> list[range]:
        """Lists the numbers of the extents to fetch, with neighbours joined."""
        if self.is_format_1:
            return [range(1)]
        spans = [range(_IDS, _IDS + 1)]
        for number in sorted(_FIRST_FIELD + self._numbers[name] for name in fields):
            start = spans.pop().start if spans[-1].stop == number else number
            spans.append(range(start, number + 1))
        return spans

    def _pages(self, group: int, requests: list[range]) -> Iterator[StoredPage]:
        extents = self.groups[group].extents
        for span in requests:
            data = self.files.fetch(self._parts[group].name, extents[span.start : span.stop])
            yield from pages_in(data)

    def _fetch(self, group: int, requests: list[range]) -> dict[int, Array]:
        """Fetches the bytes of each extent, by its number."""
        extents, found = self.groups[group].extents, dict[int, Array]()
        types = [None] * _FIRST_FIELD + self.schema.types
        for span in requests:
            some = extents[span.start : span.stop]
            data = np.frombuffer(self.files.fetch(self._parts[group].name, some), np.uint8)
            cuts = [extent.start - some[0].start for extent in some[1:]]
            found |= zip(span, np.split(data, cuts), strict=True)
            matrices = [number for number in span if isinstance(types[number], MatrixType)]
            # They are kept, and would keep with them the bytes of fields that have been decoded.
            if sum(len(found[number]) for number in matrices) < len(data) // 2:
                found |= {number: found[number].copy() for number in matrices}
        return found


@dataclass(frozen=True, slots=True)
class Files:
    """Reads a dataset's files. Bytes are checked before use, and a fault names its file."""

    folder: Location
    dataset_id: str

    def fetch(self, name: str, extents: Sequence[Extent]) -> pa.Buffer:
        """Fetches extents that lie end to end, in one request. Call it within `blaming`."""
        start, stop, file = extents[0].start, extents[-1].stop, self.folder / name

        def is_sound(read: Any) -> bool:
            view = memoryview(read)
            return all(crc32(view[e.start - start : e.stop - start]) == e.crc32 for e in extents)

        if file.names_a_cache:  # a part never changes, so a copy will do if it is sound
            with suppress(StorageError):
                copy = replace(file, is_cached=True)
                data = copy.read_range(start, stop, is_sound)
                if data is not None:
                    return pa.py_buffer(data)
        data = file.read_range(start, stop, is_sound)
        if data is None:
            raise ValueError(f"bytes {start:,} to {stop:,} fail their checksum")
        return pa.py_buffer(data)

    def read_side_file(self, side: SideFile) -> Any:
        with self.blaming(side.name):
            data = (self.folder / side.name).read(lambda data: crc32(data) == side.crc32)
            if crc32(data) != side.crc32:
                raise ValueError("its checksum does not match")
            if side.name.startswith(f"_{ORDER}-"):
                return GroupedOrder.decode(data)
            if side.name.endswith(".arrows"):
                return Names(decode_stream(data))
            return json.loads(data)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn what goes wrong with one of the files into an error that names it."""
        try:
            yield
        except MissingFileError as error:
            raise CorruptDatasetError(f"{error} {self._cure(name)}") from None
        except StorageError as error:
            raise as_dataset_error(error) from None
        except NotImplementedError as error:
            raise DatasetError(f"{self.folder / name} {error}. Upgrade daskload.") from None
        except (ValueError, OSError, LookupError, StopIteration, struct.error) as error:
            raise self.damage(name, str(error)) from None

    def damage(self, name: str, cause: str) -> CorruptDatasetError:
        return CorruptDatasetError(f"{self.folder / name} is damaged: {cause}. {RESTORE}")

    def _cure(self, name: str) -> str:
        try:
            manifest = Manifest.read(self.folder)
        except DatasetError:
            return "Check that the dataset is still there and can be reached."
        if manifest.id != self.dataset_id:
            return "The dataset was replaced after it was opened; open it again."
        if name not in manifest.file_names:
            return "Its fields were replaced after the dataset was opened; open it again."
        return RESTORE


class GroupBytes(Backing):
    """Bytes that were fetched and checked, and are now this process's own."""

    def __init__(self, files: Files, name: str) -> None:
        self._files, self._name = files, name

    def damage(self, cause: str) -> Exception:
        return self._files.damage(self._name, cause)


class LocalGroup(GroupBytes):
    """A row group on a disk. Call its methods within `Files.blaming`, except those of a `Backing`.

    Attributes:
        data: All its bytes. Only those that have been loaded may be used.
    """

    data: Array

    def __init__(self, files: Files, name: str, group: RowGroup) -> None:
        super().__init__(files, name)
        self._path, self._group = f"{files.folder.path}/{name}", group
        self._checksums: list[int] = []

    def extent(self, number: int) -> Array:
        edges = self._group.edges
        return self.data[edges[number] - edges[0] : edges[number + 1] - edges[0]]

    def load_extents(self, numbers: range) -> None:
        edges = self._group.edges
        self._load(edges[numbers.start] - edges[0], edges[numbers.stop] - edges[0])
        self._check(numbers)

    def check_lazily(self) -> bool:
        """From now on chunks are loaded as rows need them. False if they have no checksums."""
        last = len(self._group.crc32s) - 1
        self.load_extents(range(last, last + 1))
        page = next(pages_in(self.extent(last)))
        if not page.is_index:
            return False
        self._checksums = np.frombuffer(page.body, "<u4").tolist()
        self._chunks = self.data.data[: self._group.edges[last] - self._group.edges[0]]
        if len(self._checksums) != -(-len(self._chunks) // CHUNK_BYTES):
            raise ValueError("it lacks some checksums")
        self.is_checked = np.zeros(len(self._checksums), bool)
        self.address = self.data.ctypes.data
        return True

    def load_start(self, number: int, n_bytes: int) -> None:
        """Loads the chunks that hold the first bytes of an extent."""
        edges = self._group.edges
        start = edges[number] - edges[0]
        stop = min(start + n_bytes, edges[number + 1] - edges[0])
        for chunk in range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES)):
            self.check_chunk(chunk)

    def check_chunk(self, chunk: int) -> None:
        assert self.is_checked is not None
        if self.is_checked[chunk]:
            return
        start = chunk * CHUNK_BYTES
        data = self._chunks[start : start + CHUNK_BYTES]
        if crc32(data) != self._checksums[chunk]:
            first = self._group.edges[0] + start
            raise self.damage(_failure(first, first + len(data)))
        self.is_checked[chunk] = True

    def _check(self, numbers: Sequence[int]) -> None:
        edges = self._group.edges
        for number in numbers:
            if crc32(self.extent(number)) != self._group.crc32s[number]:
                raise ValueError(_failure(edges[number], edges[number + 1]))

    def _load(self, start: int, stop: int) -> None:
        raise NotImplementedError


class MappedGroup(LocalGroup):
    """A row group that is mapped, and watched for changes."""

    def __init__(self, files: Files, name: str, group: RowGroup) -> None:
        super().__init__(files, name, group)
        self._mapping = Mapping(self._path, group.edges[0], group.edges[-1])
        self.data = self._mapping.data

    @property
    def version(self) -> int:
        return self._mapping.version

    def maps(self, array: Array) -> bool:
        return np.may_share_memory(array, self.data)

    def confirm(self, stamps: Stamps) -> None:
        if self._mapping.is_touched(stamps):
            with self._files.blaming(self._name):
                (self._files.folder / self._name).stamp()  # names the cause, if the file is gone
                self._mapping.renew(lambda: self._check(range(len(self._group.crc32s))))

    def _load(self, start: int, stop: int) -> None:
        if stop - start > CHUNK_BYTES:  # or its one fault is the quicker way
            self._mapping.load(start, stop)


class UnmappedGroup(LocalGroup):
    """For a few rows where files are not mapped. Only the chunks that are read take memory."""

    def __init__(self, files: Files, name: str, group: RowGroup, file: io.FileIO) -> None:
        super().__init__(files, name, group)
        self._file = file
        self.data = np.empty(group.edges[-1] - group.edges[0], np.uint8)

    def check_chunk(self, chunk: int) -> None:
        assert self.is_checked is not None
        if not self.is_checked[chunk]:
            self._load(chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES)
        super().check_chunk(chunk)

    def _load(self, start: int, stop: int) -> None:
        self._file.seek(self._group.edges[0] + start)
        self._file.readinto(self.data.data[start:stop])


def chunk_checksums(pieces: Iterable[Any]) -> bytes:
    """Computes the CRC-32 of each chunk of some bytes, which come in pieces."""
    checksums, n_bytes = list[int](), 0
    # Not `memoryview`: that of a buffer from `pa.compress` has the length before it was shrunk.
    for piece in (np.frombuffer(each, np.uint8) for each in pieces):
        rest = -n_bytes % CHUNK_BYTES  # of the chunk that earlier pieces began
        if rest:
            checksums[-1] = crc32(piece[:rest], checksums[-1])
        starts = range(rest, len(piece), CHUNK_BYTES)
        checksums += (crc32(piece[start : start + CHUNK_BYTES]) for start in starts)
        n_bytes += len(piece)
    return np.array(checksums, "<u4").tobytes()


def _failure(start: int, stop: int) -> str:
    return f"bytes {start:,} to {stop:,} fail their checksum"
