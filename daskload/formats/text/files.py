"""Cuts source files into byte ranges, and reads those as chunks of whole lines.

A line belongs to the range that holds its first byte:

    ranges  |---- 0 ----|---- 1 ----|
    lines   [ a ][    b    ][   c   ]    range 0 reads past its end to finish b

A compressed file, or a member of an archive, cannot be entered midway. So it is one range, cut up
as it inflates.
"""

from __future__ import annotations

import bz2
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import numpy as np
from fsspec.compression import compr

from daskload.core.arrays import KIB, MIB, Array
from daskload.core.errors import DaskloadError, InputError
from daskload.core.system import available_cores
from daskload.core.threads import Threads, ahead
from daskload.storage.errors import StorageError, UnavailableError
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location
from daskload.storage.ranged_file import RangedFile

BOM = b"\xef\xbb\xbf"
MAX_LINE_BYTES = 64 * MIB
_LOCAL_CHUNK_BYTES = MIB  # a chunk and its entries stay in the processor's cache
_REMOTE_CHUNK_BYTES = 8 * MIB  # worth a request's latency
_BZIP2_BLOCK = b"1AY&SY"  # how one starts
_PEEK_BYTES = 16 * KIB
_COUNT_LINES_WITHIN = 256 * MIB  # past this, a byte offset alone must do: errors come quickly

BARE_CARRIAGE_RETURNS = (
    "A line ends in a bare carriage return. Save the file with LF or CRLF line ends "
    "(tr '\\r' '\\n' does that)."
)


class UnreadableSourceError(InputError, StorageError):
    """A source could not be read. What it holds is not at fault, so work done on it is kept."""


@contextmanager
def reading_source() -> Iterator[None]:
    """Turns a lasting fault of storage into an `UnreadableSourceError`."""
    try:
        yield
    except UnavailableError:
        raise
    except StorageError as error:
        raise UnreadableSourceError(str(error)) from None


class Line(NamedTuple):
    start: int
    stop: int  # where the next line starts
    text: bytes  # without its line end or a byte order mark


class TextChunk(NamedTuple):
    """Whole lines. The bytes are valid only until the next chunk is asked for."""

    data: Array
    start: int  # in the file, once inflated
    done: float  # the fraction of the range that has been read


class Membership(NamedTuple):
    """What is known of a file because it is one part of a table."""

    root: str  # the path of the table's folder
    keys: Mapping[str, Any] | None = None  # Arrow scalars, if a log gives the partition's values
    schema: Any = None  # of the whole table, if a log gives it


@dataclass(frozen=True, slots=True)
class SourceFile:
    """An input file of any format, with the size and version that it had when it was found."""

    location: Location
    stamp: Stamp
    compression: str | None = None
    membership: Membership | None = None
    ends_lines_in_cr: bool = False  # then each carriage return is read as a line feed

    def __str__(self) -> str:
        return str(self.location)

    @property
    def chunk_bytes(self) -> int:
        return _LOCAL_CHUNK_BYTES if self.location.is_local else _REMOTE_CHUNK_BYTES

    @property
    def is_sequential(self) -> bool:
        return bool(self.compression) or self.location.kind.is_sequential

    def ranges(self, start: int, range_bytes: int) -> list[TextRange]:
        """Cuts all from `start`, the first byte of a line, into ranges."""
        n_bytes = self.stamp.n_bytes
        if self.is_sequential:
            return [TextRange(self, start, None, n_bytes)]
        starts = range(start, n_bytes, range_bytes)
        stops = [*starts[1:], n_bytes]
        return [TextRange(self, a, b, b - a) for a, b in zip(starts, stops, strict=False)]

    def lines(self) -> Iterator[Line]:
        """Yields the file's lines one by one. That is slow: it is for headers and short lists."""
        for chunk in self._from_start(_PEEK_BYTES):
            start = chunk.start
            for raw in io.BytesIO(chunk.data.tobytes()):
                text = raw.removeprefix(BOM) if start == 0 else raw
                yield Line(start, start + len(raw), text.rstrip(b"\r\n"))
                start += len(raw)

    def with_any_line_ends(self) -> SourceFile:
        """Detects lines that end in a bare CR, as Excel for Mac saves them, so as to read those."""
        with self.open(_PEEK_BYTES) as stream:
            for _ in range(MAX_LINE_BYTES // _PEEK_BYTES):
                content = stream.read(_PEEK_BYTES)
                n_returns = len(re.findall(rb"\r[^\r\n]", content))
                n_feeds = content.count(b"\n")
                if n_returns or n_feeds or not content:
                    break
        return replace(self, ends_lines_in_cr=n_returns > n_feeds)

    def head(self) -> bytes:
        """Reads the first few hundred bytes."""
        with self.open(_PEEK_BYTES) as stream:
            return stream.read(512)

    def text_start(self) -> int:
        """Finds where the text starts, after any byte order mark."""
        return len(BOM) if self.head().startswith(BOM) else 0

    @contextmanager
    def open(self, buffer_bytes: int = 0) -> Iterator[IO[bytes]]:
        """Opens the file as a stream, inflated."""
        with self._streams(buffer_bytes or self.chunk_bytes) as (_, stream):
            yield stream

    def read_into(self, buffer: Any, start: int) -> None:
        with reading_source():
            self.location.read_into(buffer, start)
        if self.ends_lines_in_cr:
            data = np.frombuffer(buffer, np.uint8)
            data[data == ord("\r")] = ord("\n")

    def error(self, start: int, text: bytes, problem: str) -> InputError:
        """Makes an error about the line `text`, which begins at byte `start`."""
        place = f"byte {start:,}"
        if start <= _COUNT_LINES_WITHIN:
            place = f"line {self._line_number(start)} ({place})"
        return InputError(f"{self}, {place}: found {quoted(text)}. {problem}")

    def error_in(self, chunk: TextChunk, position: int, problem: str) -> InputError:
        """Makes an error about the line that holds byte `position` of `chunk`."""
        data = chunk.data.tobytes()
        start = data.rfind(b"\n", 0, position) + 1
        line = data[start:].partition(b"\n")[0].rstrip(b"\r")
        if b"\r" in line:
            problem = BARE_CARRIAGE_RETURNS
        elif position - start > 60:  # show the fault, not the start of a long line
            line = b"..." + line[position - start - 20 :]
        return self.error(chunk.start + start, line, problem)

    def _line_number(self, start: int) -> int:
        with self.open() as stream:
            sizes = (min(MIB, start - done) for done in range(0, start, MIB))
            line_end = b"\r" if self.ends_lines_in_cr else b"\n"
            return 1 + sum(stream.read(size).count(line_end) for size in sizes)

    def _from_start(self, chunk_bytes: int) -> Iterator[TextChunk]:
        if self.is_sequential:
            return _inflated_chunks(self, 0, chunk_bytes)
        return _plain_chunks(self, 0, self.stamp.n_bytes, chunk_bytes)

    @contextmanager
    def _streams(
        self, buffer_bytes: int, *, is_read_whole: bool = False
    ) -> Iterator[tuple[Callable[[], int], IO[bytes]]]:
        """Opens the inflated stream, after a function that counts the stored bytes read so far."""
        with (
            self.location.reading() as read_into,
            io.BufferedReader(_RawFile(read_into, self.stamp.n_bytes), buffer_bytes) as raw,
        ):
            if not self.compression:
                yield raw.tell, raw
                return
            try:
                # Its threads read all over the file, which only a disk makes cheap.
                if is_read_whole and self.compression == "bz2" and self.location.is_local:
                    with _parallel_bzip2(self.location.path) as stream:
                        yield lambda: stream.tell_compressed() // 8, stream
                else:
                    with compr[self.compression](raw, mode="rb") as stream:
                        yield raw.tell, stream
            except (DaskloadError, MemoryError):
                raise
            except Exception as error:  # each codec has error classes of its own
                raise InputError(
                    f"{self} cannot be decompressed as {self.compression}: {error}. If it was cut "
                    "short, fetch it again; if its name misleads, pass compression= (None for "
                    "plain text)."
                ) from None


@dataclass(frozen=True, slots=True)
class TextRange:
    """The lines of a file that start within a range of bytes."""

    file: SourceFile
    start: int
    stop: int | None  # exclusive; None in a sequential file
    n_bytes: int  # as stored

    def chunks(self, scale: int = 1) -> Iterator[TextChunk]:
        """`scale` enlarges the chunks, for a reader that makes many calls for each."""
        file = self.file
        wanted_bytes = scale * _LOCAL_CHUNK_BYTES
        if self.stop is None:
            # zlib and its kin release the GIL, so inflating overlaps parsing.
            with Threads() as threads:
                chunks = _inflated_chunks(file, self.start, max(wanted_bytes, 2 * MIB))
                yield from ahead(chunks, threads, depth=3)
        else:
            start = _next_line_start(file, self.start, self.stop)
            yield from _plain_chunks(file, start, self.stop, max(wanted_bytes, file.chunk_bytes))


def quoted(text: bytes) -> str:
    """Quotes input for a message: cut short, and with control characters escaped."""
    shown = text[:80].decode(errors="replace")
    return repr(f"{shown}..." if len(text) > 80 else shown)


def _next_line_start(file: SourceFile, start: int, stop: int) -> int:
    """Finds the first line that starts from `start` on. Gives `stop` if none does before that."""
    if start == 0:
        return 0
    if start == len(BOM) and file.text_start():
        return start
    position = start - 1
    n_bytes = _PEEK_BYTES
    while position < stop:
        content = bytearray(min(n_bytes, stop - position))
        file.read_into(content, position)
        newline = content.find(b"\n")
        if newline >= 0:
            return position + newline + 1
        position += len(content)
        n_bytes = file.chunk_bytes
    return stop


def _plain_chunks(file: SourceFile, start: int, stop: int, chunk_bytes: int) -> Iterator[TextChunk]:
    """Reads a range of an uncompressed file. A line that a chunk cuts is read again in the next."""
    position = start
    file_bytes = file.stamp.n_bytes
    buffer = bytearray(min(chunk_bytes, max(stop - start, 0) + _PEEK_BYTES))
    while position < stop:
        n_read = min(len(buffer), file_bytes - position)
        file.read_into(memoryview(buffer)[:n_read], position)
        end = buffer.find(b"\n", stop - 1 - position, n_read) + 1
        if not end:
            is_last = position + n_read == file_bytes
            end = n_read if is_last else buffer.rfind(b"\n", 0, n_read) + 1
        if end:
            done = min((position + end - start) / (stop - start), 1)
            yield TextChunk(np.frombuffer(buffer, np.uint8, end), position, done)
            position += end
        else:
            _refuse_endless_line(file, position, buffer)
            buffer = bytearray(min(4 * len(buffer), MAX_LINE_BYTES))


@contextmanager
def _parallel_bzip2(path: str) -> Iterator[Any]:
    """Inflates with rapidgzip's threads. indexed_bzip2's like class skips some damaged blocks."""
    from rapidgzip import IndexedBzip2File

    with open(path, "rb") as file:  # by its number, since its name need not be UTF-8
        with IndexedBzip2File(file.fileno(), parallelization=min(available_cores(), 8)) as stream:
            yield stream
            end = file.seek(0, io.SEEK_END) if stream.read(1) else stream.tell_compressed() // 8
        # rapidgzip takes a later stream for padding if that is cut or damaged in its first bytes.
        file.seek(end)
        rest = file.read(MIB)
        if _BZIP2_BLOCK in rest:
            raise OSError(f"the stream after byte {end:,} is damaged")
        bz2.decompress(bz2.compress(b"") + rest)  # raises unless it is padding, or empty streams


def _inflated_chunks(file: SourceFile, start: int, chunk_bytes: int) -> Iterator[TextChunk]:
    """Reads a compressed or sequential file from `start` to its end."""
    buffer_bytes = max(chunk_bytes, file.chunk_bytes)
    is_read_whole = chunk_bytes > _PEEK_BYTES
    with file._streams(buffer_bytes, is_read_whole=is_read_whole) as (n_read, stream):
        stream.seek(start)
        position = start
        rest = bytearray()  # of a line that the last read cut short
        while content := stream.read(max(chunk_bytes, len(rest))):
            data = rest + (content.replace(b"\r", b"\n") if file.ends_lines_in_cr else content)
            end = data.rfind(b"\n") + 1
            rest = data[end:]
            _refuse_endless_line(file, position + end, rest)
            if end:
                done = n_read() / file.stamp.n_bytes
                yield TextChunk(np.frombuffer(data, np.uint8, end), position, done)
                position += end
        if rest:
            yield TextChunk(np.frombuffer(rest, np.uint8), position, 1)


def _refuse_endless_line(file: SourceFile, start: int, line: bytearray) -> None:
    if len(line) < MAX_LINE_BYTES:
        return
    problem = f"No line may be longer than {MAX_LINE_BYTES // MIB} MiB. Check that this is text."
    raise file.error(start, bytes(line[:99]), BARE_CARRIAGE_RETURNS if b"\r" in line else problem)


class _RawFile(RangedFile):
    def readinto(self, buffer: Any) -> int:
        with reading_source():
            return super().readinto(buffer)
