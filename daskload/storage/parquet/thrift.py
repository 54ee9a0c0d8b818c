"""Thrift's compact protocol, in which Parquet writes its headers and footer.

A struct is a dict from field numbers to values, and a value's Python type gives its Thrift type.
"""

from typing import Any

Struct = dict[int, Any]


class Long(int):
    """An i64; a plain int is an i32."""


_TYPES = {int: 5, Long: 6, bytes: 8, str: 8, list: 9, dict: 12}


def encode(value: Any) -> bytes:
    data = bytearray()
    _append(data, value)
    return bytes(data)


def _append(data: bytearray, value: Any) -> None:
    if isinstance(value, int):
        _append_varint(data, value << 1 ^ value >> 63)
    elif isinstance(value, dict):
        before = 0
        for number, item in sorted(value.items()):
            if isinstance(item, bool):  # its type is its value
                data.append(number - before << 4 | 2 - item)
            else:
                data.append(number - before << 4 | _TYPES[type(item)])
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


def decode(data: memoryview, position: int) -> tuple[Struct, int]:
    """Read a struct of integers and structs, such as a page header. Returns it, and its end."""
    struct: Struct = {}
    number = 0
    while header := data[position]:
        number, position = number + (header >> 4), position + 1
        if header & 15 == _TYPES[dict]:
            struct[number], position = decode(data, position)
        elif header & 15 == _TYPES[int]:
            zigzag, position = read_varint(data, position)
            struct[number] = zigzag >> 1 ^ -(zigzag & 1)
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
