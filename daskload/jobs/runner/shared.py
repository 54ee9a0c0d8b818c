"""Gives a long list of strings to every task of a job, without sending it along with each."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import KIB
from daskload.core.threads import in_background
from daskload.storage.commit import new_token
from daskload.storage.destination import Run, ScratchError
from daskload.storage.location import Location
from daskload.storage.string_lists import decode_stream, encode_batches, stream_of

_CARRIED_BYTES = 64 * KIB
# A cluster's workers are not told when a job ends, so they forget a list that no task asks for.
_IDLE_SECONDS = 60

_lock = threading.Lock()
_lists: WeakValueDictionary[str, pa.Array] = WeakValueDictionary()  # by their files' names
_last_asked: dict[str, float] = {}


class _Stored(NamedTuple):
    file: Location
    checksum: int


class SharedStrings:
    """A list without nulls, which each process loads once.

    It is written to the run's scratch when it is first pickled, so never for threads. A short
    list, or one without a run, travels in the pickle.
    """

    def __init__(self, strings: pa.Array, run: Run | None) -> None:
        self._strings: pa.Array | None = strings
        self._run = run if strings.nbytes > _CARRIED_BYTES else None
        self._stored: _Stored | None = None

    def get(self) -> pa.Array:
        """Gives the same array each time, so that `codes_of` indexes it once."""
        if self._strings is None:
            assert self._stored is not None
            self._strings = _load(self._stored)
        return self._strings

    def __getstate__(self) -> dict[str, Any]:
        with _lock:
            if self._run is not None and self._stored is None:
                self._stored = _store(self._strings, self._run)
        carried = self._strings if self._stored is None else None
        return {"_strings": carried, "_run": None, "_stored": self._stored}


class SharedLists(Mapping[str, pa.Array]):
    """Named lists, each of which is shared."""

    def __init__(self, lists: Mapping[str, pa.Array], run: Run | None) -> None:
        self._lists = {name: SharedStrings(strings, run) for name, strings in lists.items()}

    def __getitem__(self, name: str) -> pa.Array:
        return self._lists[name].get()

    def __iter__(self) -> Iterator[str]:
        return iter(self._lists)

    def __len__(self) -> int:
        return len(self._lists)


def _store(strings: pa.Array, run: Run) -> _Stored:
    file = run.scratch / f"strings-{new_token()}"
    data = b"".join(stream_of([encode_batches(strings.cast(pa.large_string()))]))
    run.write(file, data)
    _lists[file.name] = strings
    return _Stored(file, crc32(data))


def _load(stored: _Stored) -> pa.Array:
    name = stored.file.name
    with _lock:
        strings = _lists.get(name)
        if strings is None:
            strings = _lists[name] = _read(stored)
            _last_asked[name] = time.monotonic()
            in_background(lambda: _keep(name, strings), "strings")
        elif name in _last_asked:
            _last_asked[name] = time.monotonic()
    return strings


def _read(stored: _Stored) -> pa.Array:
    def is_sound(data: bytes) -> bool:
        return bool(crc32(data) == stored.checksum)

    data = stored.file.read(is_sound)
    if not is_sound(data):
        raise ScratchError(f"{stored.file} is damaged. Run the job again.")
    return decode_stream(data)


def _keep(name: str, strings: pa.Array) -> None:
    """Holds on to a list between tasks, until none has asked for it in a while."""
    while True:
        with _lock:
            seconds_left = _last_asked[name] + _IDLE_SECONDS - time.monotonic()
            if seconds_left <= 0:
                del _last_asked[name]
                return
        time.sleep(seconds_left)
