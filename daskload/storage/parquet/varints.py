"""The variable-length integers within a page: seven bits to a byte, the lowest first."""

from typing import Any

from daskload.core.arrays import Array
from daskload.core.jit import called, i64, u64


@called
def write_varint(page: Array, position: int, value: Any) -> int:
    rest = u64(value)
    while rest >= u64(128):
        page[position] = rest & u64(127) | u64(128)
        rest, position = rest >> u64(7), position + 1
    page[position] = rest
    return position + 1


@called
def read_varint(page: Array, position: int) -> tuple[int, Any]:
    value = 0
    for shift in range(0, 64, 7):
        byte, position = i64(page[position]), position + 1
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return position, value


@called
def write_signed(page: Array, position: int, value: int) -> int:
    return write_varint(page, position, value << 1 ^ value >> 63)


@called
def read_signed(page: Array, position: int) -> tuple[int, Any]:
    position, zigzag = read_varint(page, position)
    return position, i64(u64(zigzag) >> u64(1)) ^ -(zigzag & 1)
