"""Thrift's compact protocol, in which Parquet writes its headers and footer.

A struct is a dict from field numbers to values, and a value's Python type gives its Thrift type.
"""

from functools import lru_cache
from typing import Any

Struct = dict[int, Any]


class Long(int):
    """An i64; a plain int is an i32."""


_I32, _STRUCT = 5, 12
_TYPES = {int: _I32, Long: 6, bytes: 8, str: 8, list: 9, dict: _STRUCT}


def encode(value: Any) -> bytes:
    data = bytearray()
    _append(data, value)
    return bytes(data)


def _append(data: bytearray, value: Any) -> None:
    if isinstance(value, int):
        data += _integer(value)
    elif isinstance(value, dict):
        before = 0
        for number in sorted(value):
            item, step = value[number], number - before << 4
            kind = type(item)
            if kind is int or kind is Long:  # as most are, so they are spared a call
                data.append(step | _TYPES[kind])
                data += _integer(item)
            elif kind is bool:  # its type is its value
                data.append(step | 2 - item)
            else:
                data.append(step | _TYPES[kind])
                _append(data, item)
            before = number
        data.append(0)
    elif isinstance(value, list):
        data.append(min(len(value), 15) << 4 | _TYPES[type(value[0])])
        if len(value) >= 15:
            _append_varint(data, len(value))
        for item in value:
            _append(data, item)
    else:
        text = value.encode() if isinstance(value, str) else value
        _append_varint(data, len(text))
        data += text


@lru_cache(maxsize=1024)  # types, encodings and numbers of rows repeat
def _integer(value: int) -> bytes:
    return varint(value << 1 ^ value >> 63)


def decode(data: memoryview, position: int) -> tuple[Struct, int]:
    """Read a struct of integers and structs, such as a page header. Returns it, and its end."""
    struct: Struct = {}
    number = 0
    while header := data[position]:
        number, position = number + (header >> 4), position + 1
        if header & 15 == _I32:
            zigzag = data[position]
            if zigzag < 128:
                position += 1
            else:
                zigzag, position = read_varint(data, position)
            struct[number] = zigzag >> 1 ^ -(zigzag & 1)
        elif header & 15 == _STRUCT:
            struct[number], position = decode(data, position)
        else:
            raise ValueError("a page header has a field that daskload never writes")
    return struct, position + 1


def varint(value: int) -> bytes:
    data = bytearray()
    _append_varint(data, value)
    return bytes(data)


def _append_varint(data: bytearray, value: int) -> None:
    while value >= 128:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] >= 128:
        value |= (data[position] & 127) << shift
        shift += 7
        position += 1
    return value | data[position] << shift, position + 1
