"""Defines `RangedFile`, for libraries that want a file to read and seek in."""

import io
from collections.abc import Callable
from typing import Any


class RangedFile(io.RawIOBase):
    """A stream whose every read is a ranged one, so it is checked and retried like the rest."""

    def __init__(self, read_into: Callable[[Any, int], object], n_bytes: int) -> None:
        self._read_into = read_into
        self._n_bytes = n_bytes
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._n_bytes}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(self._n_bytes - self._position, 0)]
        self._read_into(target, self._position)
        self._position += len(target)
        return len(target)
