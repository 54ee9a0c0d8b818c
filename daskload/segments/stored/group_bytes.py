"""A row group's bytes, as the gather reads them: fetched, mapped, or read a chunk at a time."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from daskload.segments.stored.files import Files
from daskload.segments.stored.manifest import RowGroup
from daskload.segments.stored.parquet.pages import pages_in
from daskload.storage.mapping import Mapping, Stamps
from daskload.support.arrays import Array
from daskload.table.packed import CHUNK_BYTES, Backing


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
    """The CRC-32 of each chunk of some bytes, which come in pieces."""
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
