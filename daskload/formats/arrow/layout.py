"""Finds the record batches of an Arrow file or stream, and reads chosen ones.

A stream is a schema, and then messages that each hold a dictionary or a record batch. A file is a
stream with a footer that lists those. pyarrow tells a batch's rows only by reading it whole, and
cannot enter a stream midway, so the few numbers needed for that are read here.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

import pyarrow as pa

from daskload.core.arrays import KIB
from daskload.core.errors import DaskloadError, InputError
from daskload.formats.text.files import SourceFile

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"  # before each message

# The numbers of some fields in Arrow's Message.fbs and File.fbs.
_MESSAGE_TYPE, _MESSAGE_HEADER, _MESSAGE_BODY_BYTES = 1, 2, 3
_BATCH_ROWS = 0
_DICTIONARY_ID, _DICTIONARY_IS_DELTA = 0, 2
_FOOTER_BATCHES = 3
_IS_DICTIONARY, _IS_RECORD_BATCH = 2, 3  # types of message
_BLOCK = struct.Struct("<qi4xq")  # the footer's entry for a message, which begins with its place
_BUFFER_BYTES = 64 * KIB


class Message(NamedTuple):
    start: int
    stop: int
    n_rows: int | None  # None for a schema or a dictionary
    dictionary: int | None = None  # its id
    is_delta: bool = False  # it extends that dictionary, and does not replace it


@dataclass(frozen=True, slots=True)
class IpcLayout:
    """Some or all of a file's record batches, and what is needed to read them."""

    file: SourceFile
    batches: Sequence[Message]
    first_batch: int = 0  # its number in the file
    preamble: Sequence[Message] = ()  # of a stream: the schema, and the dictionaries

    @classmethod
    def of(cls, file: SourceFile) -> IpcLayout:
        head = file.head()
        if head.startswith(b"FEA1"):
            raise InputError(
                f"{file} is in the first version of Feather, which is not Arrow's format. Read it "
                "with pandas.read_feather, and save it again."
            )
        if head.startswith(FILE_MAGIC) and file.compression:
            raise InputError(
                f"{file} is an Arrow file, which must be read from its end, and so cannot be "
                "compressed as a whole. Decompress it."
            )
        with _opened(file) as stream:
            if head.startswith(FILE_MAGIC):
                return cls(file, _listed_batches(stream))
            if not head.startswith(CONTINUATION):
                raise ValueError("it does not start as a file or a stream does")
            messages = _messages(stream)
        batches = [message for message in messages if message.n_rows is not None]
        return cls(file, batches, 0, [message for message in messages if message.n_rows is None])

    @property
    def n_rows(self) -> int:
        return sum(batch.n_rows or 0 for batch in self.batches)

    def part(self, span: range) -> IpcLayout:
        batches = self.batches[span.start : span.stop]
        # Each batch may bring its own dictionaries, so those that were replaced are left out.
        earlier = (m for m in self.preamble if m.start < batches[0].start and not m.is_delta)
        current = {message.dictionary: message.start for message in earlier}
        preamble = [
            message
            for message in self.preamble
            if current.get(message.dictionary, 0) <= message.start < batches[-1].start
        ]
        return IpcLayout(self.file, batches, self.first_batch + span.start, preamble)

    def schema(self) -> pa.Schema:
        with _opened(self.file) as stream:
            return (pa.ipc.open_stream if self.preamble else pa.ipc.open_file)(stream).schema

    def read(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yields the batches, checked, with only the columns at these places."""
        options = pa.ipc.IpcReadOptions(included_fields=sorted(columns), use_threads=False)
        with _opened(self.file) as stream:
            if self.preamble:
                spliced = _Spliced(stream, sorted([*self.preamble, *self.batches]))
                batches = pa.ipc.open_stream(io.BufferedReader(spliced), options=options)
            else:
                numbers = range(self.first_batch, self.first_batch + len(self.batches))
                batches = map(pa.ipc.open_file(stream, options=options).get_batch, numbers)
            for batch, message in zip(batches, self.batches, strict=True):
                batch.validate(full=True)  # Arrow and our kernels trust its offsets
                if len(batch) != message.n_rows:
                    raise ValueError("a record batch does not have the rows that it states")
                yield batch


@contextmanager
def _opened(file: SourceFile) -> Iterator[IO[bytes]]:
    with file.open(_BUFFER_BYTES) as stream:
        try:
            yield stream
        except DaskloadError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError, struct.error) as error:
            problem = "its metadata is damaged" if isinstance(error, struct.error) else str(error)
            raise InputError(
                f"{file} cannot be read as Arrow: {problem.strip().rstrip('.'):.300}. If it was "
                "cut short or damaged, fetch it again; if its writer was not closed, close it."
            ) from None


def _listed_batches(stream: IO[bytes]) -> list[Message]:
    """Finds a file's record batches from its footer."""
    end = stream.seek(-4 - len(FILE_MAGIC), io.SEEK_END)
    n_bytes, magic = struct.unpack("<I6s", stream.read())
    if magic != FILE_MAGIC or n_bytes > end:
        raise ValueError("it has no footer")
    stream.seek(end - n_bytes)
    blocks = _Flatbuffer.root(stream.read(n_bytes)).vector(_FOOTER_BATCHES, _BLOCK)
    batches = []
    for start, *_ in blocks:
        message = _message_at(stream, start) if 0 <= start < end else None
        if message is None or message.n_rows is None or message.stop > end:
            raise ValueError("its footer lists a record batch that is not there")
        batches.append(message)
    return batches


def _messages(stream: IO[bytes]) -> list[Message]:
    """Walks through a stream, skipping the data."""
    messages: list[Message] = []
    while message := _message_at(stream, messages[-1].stop if messages else 0):
        messages.append(message)
    if not messages or messages[0].n_rows is not None:
        raise ValueError("it has no schema")
    if stream.read(1):
        raise ValueError("more follows the end of its stream, as when files are joined by cat")
    return messages


def _message_at(stream: IO[bytes], start: int) -> Message | None:
    """Returns None at the mark that ends a stream."""
    stream.seek(start)
    marker, n_bytes = struct.unpack("<4si", _exactly(stream, 8))
    if marker != CONTINUATION or n_bytes < 0:
        raise ValueError(f"no message starts at byte {start:,}")
    if n_bytes == 0:
        return None
    message = _Flatbuffer.root(_exactly(stream, n_bytes))
    type = message.number(_MESSAGE_TYPE, "<B")
    header = message.table(_MESSAGE_HEADER)
    n_rows = header.number(_BATCH_ROWS, "<q") if type == _IS_RECORD_BATCH else None
    n_body_bytes = message.number(_MESSAGE_BODY_BYTES, "<q")
    if min(n_body_bytes, n_rows or 0) < 0:
        raise ValueError(f"the message at byte {start:,} states a negative size")
    stop = start + 8 + n_bytes + n_body_bytes
    if type != _IS_DICTIONARY:
        return Message(start, stop, n_rows)
    is_delta = bool(header.number(_DICTIONARY_IS_DELTA, "<B"))
    return Message(start, stop, None, header.number(_DICTIONARY_ID, "<q"), is_delta)


def _exactly(stream: IO[bytes], n_bytes: int) -> bytes:
    data = stream.read(n_bytes)
    if len(data) < n_bytes:
        raise ValueError("it ends too soon")
    return data


class _Flatbuffer(NamedTuple):
    """A table in the FlatBuffers encoding, which Arrow's metadata has."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> _Flatbuffer:
        return cls(data, struct.unpack_from("<I", data)[0])

    def number(self, field: int, format: str) -> int:
        place = self._place(field)
        return 0 if place is None else self._at(place, format)

    def table(self, field: int) -> _Flatbuffer:
        place = self._place(field)
        if place is None:
            raise ValueError("its metadata is incomplete")
        return _Flatbuffer(self.data, place + self._at(place, "<I"))

    def vector(self, field: int, item: struct.Struct) -> list[tuple[int, ...]]:
        if self._place(field) is None:
            return []
        start = self.table(field).start
        places = range(start + 4, start + 4 + self._at(start, "<I") * item.size, item.size)
        return [item.unpack_from(self.data, place) for place in places]

    def _place(self, field: int) -> int | None:
        """Looks a field up in the table's list of offsets. A default value is left out."""
        offsets = self.start - self._at(self.start, "<i")
        entry = 4 + 2 * field
        offset = self._at(offsets + entry, "<H") if entry < self._at(offsets, "<H") else 0
        return self.start + offset if offset else None

    def _at(self, place: int, format: str) -> int:
        return int(struct.unpack_from(format, self.data, place)[0])


class _Spliced(io.RawIOBase):
    """Some messages of a stream, as a stream of their own."""

    def __init__(self, stream: IO[bytes], messages: Sequence[Message]) -> None:
        self._stream = stream
        self._messages = iter(messages)
        self._n_left = 0  # of the current message

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not self._n_left:
            message = next(self._messages, None)
            if message is None:
                return 0
            self._stream.seek(message.start)
            self._n_left = message.stop - message.start
        n_read: int = self._stream.readinto(buffer[: self._n_left])  # type: ignore[attr-defined]
        self._n_left -= n_read
        return n_read
