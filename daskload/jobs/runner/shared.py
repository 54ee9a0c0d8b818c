"""Gives every task of a job something large, such as a list, without sending it along with each."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import KIB
from daskload.core.threads import in_background
from daskload.storage.commit import new_token
from daskload.storage.destination import Run, ScratchError
from daskload.storage.location import Location
from daskload.storage.string_lists import decode_stream, encode_batches, stream_of

Content = TypeVar("Content")

_CARRIED_BYTES = 64 * KIB
# A cluster's workers are not told when a job ends, so they forget a list that no task asks for.
_IDLE_SECONDS = 60

_lock = threading.Lock()
_loaded: WeakValueDictionary[str, Any] = WeakValueDictionary()  # by their files' names
_last_asked: dict[str, float] = {}


class _Stored(NamedTuple):
    file: Location
    checksum: int


class Shared(Generic[Content]):
    """Something that each process loads once.

    It is written to the run's scratch when it is first pickled, so never for threads. Without a
    run, it travels in the pickle.
    """

    def __init__(
        self,
        content: Content,
        run: Run | None,
        encode: Callable[[Content], bytes],
        decode: Callable[[bytes], Content],
    ) -> None:
        self._content: Content | None = content
        self._run = run
        self._encode = encode
        self._decode = decode
        self._stored: _Stored | None = None

    def get(self) -> Content:
        """Gives the same object each time, so that `codes_of` indexes a list once."""
        if self._content is None:
            assert self._stored is not None
            self._content = _load(self._stored, self._decode)
        return self._content

    def __getstate__(self) -> dict[str, Any]:
        with _lock:
            if self._run is not None and self._stored is None:
                self._stored = _store(self.get(), self._encode, self._run)
        carried = self._content if self._stored is None else None
        return self.__dict__ | {"_content": carried, "_run": None}


class SharedStrings(Shared[pa.Array]):
    """A list without nulls. A short one travels in the pickle."""

    def __init__(self, strings: pa.Array, run: Run | None) -> None:
        is_long = strings.nbytes > _CARRIED_BYTES
        super().__init__(strings, run if is_long else None, _encode_strings, decode_stream)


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


def _encode_strings(strings: pa.Array) -> bytes:
    return b"".join(stream_of([encode_batches(strings.cast(pa.large_string()))]))


def _store(content: Content, encode: Callable[[Content], bytes], run: Run) -> _Stored:
    file = run.scratch / f"shared-{new_token()}"
    data = encode(content)
    run.write(file, data)
    _loaded[file.name] = content
    return _Stored(file, crc32(data))


def _load(stored: _Stored, decode: Callable[[bytes], Content]) -> Content:
    name = stored.file.name
    with _lock:
        content: Content | None = _loaded.get(name)
        if content is None:
            content = _loaded[name] = decode(_read(stored))
            _last_asked[name] = time.monotonic()
            in_background(lambda: _keep(name, content), "shared")
        elif name in _last_asked:
            _last_asked[name] = time.monotonic()
    return content


def _read(stored: _Stored) -> bytes:
    def is_sound(data: bytes) -> bool:
        return bool(crc32(data) == stored.checksum)

    data = stored.file.read(is_sound)
    if not is_sound(data):
        raise ScratchError(f"{stored.file} is damaged. Run the job again.")
    return data


def _keep(name: str, content: object) -> None:
    """Holds on to the content between tasks, until none has asked for it in a while."""
    while True:
        with _lock:
            seconds_left = _last_asked[name] + _IDLE_SECONDS - time.monotonic()
            if seconds_left <= 0:
                del _last_asked[name]
                return
        time.sleep(seconds_left)
