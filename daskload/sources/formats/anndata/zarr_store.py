"""Lets zarr read through a `Location`: from any storage, with its credentials and retries."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import zarr
from zarr.abc.store import Store

from daskload.storage.failures import MissingFileError
from daskload.storage.location import Location
from daskload.support.threads import Threads

_PARALLEL_REQUESTS = 8


@contextmanager
def open_group(folder: Location) -> Iterator[Any]:
    with Threads() as threads:
        store = _Store(folder, threads.pool(_PARALLEL_REQUESTS, "zarr"))
        # Consolidated metadata is a copy, which an edit in place leaves stale.
        yield zarr.open_group(store, mode="r", use_consolidated=False)


class _Store(Store):  # type: ignore[misc]
    supports_writes = supports_partial_writes = supports_deletes = supports_listing = False

    def __init__(self, folder: Location, pool: Executor) -> None:
        super().__init__(read_only=True)
        self._folder, self._pool = folder, pool

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            data = await asyncio.wrap_future(self._pool.submit(self._read, key, byte_range))
        except MissingFileError:
            return None
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.wrap_future(self._pool.submit((self._folder / key).exists))

    def _read(self, key: str, byte_range: Any) -> bytes:
        file = self._folder / key
        n_bytes = file.stamp().n_bytes  # without it, an answer cut short would pass for damage
        if byte_range is None:
            start, stop = 0, n_bytes
        elif hasattr(byte_range, "suffix"):
            start, stop = max(n_bytes - byte_range.suffix, 0), n_bytes
        elif hasattr(byte_range, "offset"):
            start, stop = byte_range.offset, n_bytes
        else:
            start, stop = byte_range.start, byte_range.end
        file.read_into(data := bytearray(max(min(stop, n_bytes) - start, 0)), start)
        return bytes(data)

    def _unsupported(self, *_: Any) -> AsyncIterator[str]:
        raise NotImplementedError("This store only reads, by key.")

    set = set_partial_values = delete = list = list_prefix = list_dir = _unsupported
