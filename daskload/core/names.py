"""Holds a list of names, such as a vocabulary, without a Python object for each."""

from __future__ import annotations

import base64
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import Array, chunks_of
from daskload.core.digests import LongList
from daskload.core.jit import inlined, kernel
from daskload.core.rows import flat_array, large_strings
from daskload.core.string_index import StringSet, buffers_of

STREAM_SCHEMA = pa.schema([pa.field("string", pa.large_string(), nullable=False)])

_MOST_SPELLED_OUT = 1000  # names in JSON
_CHUNK_NAMES = 2**14
_MOST_JSON_BYTES_A_BYTE = 6  # as in \u0000

# By their text. Fitted steps each store their input, and so come to share one list.
_decoded: weakref.WeakValueDictionary[str, Names] = weakref.WeakValueDictionary()


class Names(Sequence[str], LongList):
    """A read-only list of strings over an Arrow array. It equals a `list` of the same strings.

    Attributes:
        strings: Large strings, without nulls.
    """

    def __init__(self, strings: pa.Array) -> None:
        self.strings = strings

    @classmethod
    def of(cls, texts: Sequence[str]) -> Names:
        if isinstance(texts, Names):
            return texts
        return cls(large_strings(list(map(str.encode, texts))))

    def __len__(self) -> int:
        return len(self.strings)

    @overload
    def __getitem__(self, place: int) -> str: ...

    @overload
    def __getitem__(self, place: slice) -> list[str]: ...

    def __getitem__(self, place: int | slice) -> Any:
        found = self.strings[place]
        return found.to_pylist() if isinstance(place, slice) else found.as_py()

    def __iter__(self) -> Iterator[str]:
        for span in chunks_of(len(self), _CHUNK_NAMES):
            yield from self[span]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Names):
            return self.strings is other.strings or bool(self.strings.equals(other.strings))
        return isinstance(other, list) and len(self) == len(other) and list(self) == other

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        first = ", ".join(map(repr, self[:6]))
        return f"[{first}, ...]" if len(self) > 6 else f"[{first}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return Names, (self.strings,)

    def padded(self, length: int) -> Names:
        """Names each further column n `#n`."""
        if length <= len(self):
            return self
        more = Names.numbered(np.arange(len(self), length))
        return Names(pa.concat_arrays([self.strings, more.strings]))

    def at(self, columns: Array) -> Names:
        """Takes the names of some columns. Column n past the end is `#n`."""
        is_listed = columns < len(self)
        if is_listed.all():
            return Names(self.strings.take(flat_array(np.ascontiguousarray(columns))))
        more = Names.numbered(columns[~is_listed])
        places = np.where(is_listed, columns, len(self) + np.cumsum(~is_listed) - 1)
        return Names(pa.concat_arrays([self.strings, more.strings]).take(flat_array(places)))

    @classmethod
    def numbered(cls, numbers: Array) -> Names:
        """Names column n `#n`."""
        import pyarrow.compute as pc  # slow to import

        digits = flat_array(np.ascontiguousarray(numbers)).cast(pa.large_string())
        return cls(pc.utf8_replace_slice(digits, 0, 0, "#"))

    @cached_property
    def are_distinct(self) -> bool:
        seen = StringSet()
        for span in chunks_of(len(self)):
            seen.add(self.strings[span])
        return len(seen) == len(self)

    @cached_property
    def checksum(self) -> int:
        """What `digests.checksum` gives for a list of these strings."""
        return self.crc32_of_json(b",")

    def crc32_of_json(self, separator: bytes) -> int:
        """Computes the CRC-32 of what `json.dumps` would write, with this between the strings."""
        checksum = crc32(b"[")
        for span in chunks_of(len(self), _CHUNK_NAMES):
            offsets, text = buffers_of(self.strings[span])
            n_bytes = _MOST_JSON_BYTES_A_BYTE * len(text) + (2 + len(separator)) * len(offsets)
            out = np.empty(n_bytes, np.uint8)
            end = _write_json(offsets, text, np.frombuffer(separator, np.uint8), out)
            start = 0 if span.start else len(separator)
            checksum = crc32(out[start:end], checksum)
        return int(crc32(b"]", checksum))

    def to_json(self) -> list[str] | dict[str, str]:
        """Spells out a short list, and gives a long one as an Arrow stream in base64."""
        return list(self) if len(self) <= _MOST_SPELLED_OUT else {"arrow": self._text}

    @classmethod
    def from_json(cls, stored: list[str] | dict[str, str]) -> Names:
        if isinstance(stored, list):
            return cls.of(stored)
        text = stored["arrow"]
        names = _decoded.get(text)
        if names is None:
            names = _decoded[text] = cls(decode_stream(base64.b64decode(text)))
        return names

    @cached_property
    def _text(self) -> str:
        return base64.b64encode(encode_stream(self.strings)).decode()


def encode_stream(strings: pa.Array) -> pa.Buffer:
    """Encodes strings as an Arrow stream, in which each record batch is compressed by itself."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, STREAM_SCHEMA, options=options) as writer:
        for span in chunks_of(len(strings)):
            # A copy, since a slice is written with some bytes of the strings that follow it.
            own = pa.concat_arrays([strings[span]])
            writer.write_batch(pa.record_batch([own], STREAM_SCHEMA))
    return sink.getvalue()


def decode_stream(data: Any) -> pa.Array:
    """Raises ValueError or OSError if the stream is damaged."""
    table = pa.ipc.open_stream(data).read_all()
    if table.schema.types != STREAM_SCHEMA.types:
        raise ValueError("it is not a list of strings")
    table.validate(full=True)
    return table.column(0).combine_chunks()


@kernel
def _write_json(offsets: Array, text: Array, separator: Array, out: Array) -> int:
    """Writes the separator and a JSON string in ASCII for each UTF-8 string. Returns the end."""
    end = 0
    for row in range(len(offsets) - 1):
        for byte in separator:
            out[end] = byte
            end += 1
        out[end] = ord('"')
        end += 1
        place = offsets[row]
        while place < offsets[row + 1]:
            point = np.int64(text[place])
            n_bytes = 1 if point < 0x80 else 2 if point < 0xE0 else 3 if point < 0xF0 else 4
            if n_bytes > 1:
                point &= 0x7F >> n_bytes
                for byte in text[place + 1 : place + n_bytes]:
                    point = point << 6 | np.int64(byte) & 0x3F
            place += n_bytes
            end = _write_character(point, out, end)
        out[end] = ord('"')
        end += 1
    return end


@inlined
def _write_character(point: Any, out: Array, end: int) -> int:
    if point == ord('"') or point == ord("\\"):
        out[end], out[end + 1] = ord("\\"), point
        return end + 2
    if ord(" ") <= point <= ord("~"):
        out[end] = point
        return end + 1
    for control, letter in (8, "b"), (9, "t"), (10, "n"), (12, "f"), (13, "r"):
        if point == control:
            out[end], out[end + 1] = ord("\\"), ord(letter)
            return end + 2
    if point < 0x10000:
        return _write_escape(point, out, end)
    end = _write_escape(0xD800 | (point - 0x10000) >> 10, out, end)
    return _write_escape(0xDC00 | point & 0x3FF, out, end)


@inlined
def _write_escape(unit: Any, out: Array, end: int) -> int:
    out[end], out[end + 1] = ord("\\"), ord("u")
    for place in range(4):
        digit = unit >> (12 - 4 * place) & 15
        out[end + 2 + place] = digit + (ord("0") if digit < 10 else ord("a") - 10)
    return end + 6
