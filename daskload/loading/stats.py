"""Counts what a loader has read and delivered, and how long its loop has waited."""

import os
import threading
from dataclasses import dataclass
from typing import Any


class ReadCounts:
    """What a loader's threads have read."""

    def __init__(self) -> None:
        self.bytes_read = self.cache_hits = self.cache_misses = 0
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy a held one

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_locks": {}}

    def add(self, bytes_read: int = 0, *, cache_hits: int = 0, cache_misses: int = 0) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self.bytes_read += bytes_read
            self.cache_hits += cache_hits
            self.cache_misses += cache_misses


@dataclass(frozen=True, slots=True)
class LoaderStats:
    """A loader's totals since it was made. Time runs only while an epoch is being iterated.

    Attributes:
        rows: The rows delivered.
        batches: The batches delivered.
        seconds: The time of the loops, with your own steps.
        seconds_waited: The part of it for which your loop waited for a batch.
        bytes_read: From the dataset's storage, as they are stored.
        cache_hits: The row groups that came from the cache.
        cache_misses: Those that the cache lacked.
    """

    rows: int
    batches: int
    seconds: float
    seconds_waited: float
    bytes_read: int
    cache_hits: int
    cache_misses: int

    @property
    def rows_per_second(self) -> float:
        """The rate of the loops, with your own steps."""
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        """The share of the time spent waiting. It is near 1 when loading sets the pace."""
        return self.seconds_waited / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.rows_per_second:,.0f} rows/s, waited {self.wait_share:.1%} of the time, "
            f"read {self.bytes_read / 1e6:,.1f} MB, {self.cache_hits:,} cache hits"
        )
