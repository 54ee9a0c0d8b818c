"""How a value of each dtype is declared in Parquet's schema, and what a PLAIN page holds for it.

Field numbers are those of parquet.thrift: 1 physical type, 6 converted type, 10 logical type.
"""

from typing import NamedTuple

import numpy as np

from daskload.segments.stored.parquet.thrift import Struct
from daskload.support.arrays import Array
from daskload.support.errors import InputError

STRING: Struct = {1: 6, 6: 0, 10: {1: {}}}
_PHYSICAL_TYPES = {"bool": 0, "int32": 1, "int64": 2, "float32": 4, "float64": 5}
# The physical type, and the converted one. Spark cannot read a float16, so it is widened.
_NUMBERS = {
    "int8": ("int32", 15),
    "int16": ("int32", 16),
    "uint8": ("int32", 11),
    "uint16": ("int32", 12),
    "uint32": ("int32", 13),
    "uint64": ("int64", 14),
    "datetime64[D]": ("int32", 6),
    "float16": ("float32", None),
}
_TIME_UNITS = {"s": 1, "ms": 1, "us": 2, "ns": 3}  # Parquet has no seconds


class Leaf(NamedTuple):
    element: Struct
    physical: str
    scale: int = 1

    def encode(self, name: str, values: Array) -> Array:
        if self.physical == "bool":
            return np.packbits(values, bitorder="little")
        stored = values.astype(self.physical, copy=False)
        stored = stored * self.scale if self.scale > 1 else stored
        if values.dtype == "int64" and (stored // self.scale != values).any():
            raise InputError(f"The field {name!r} has a time beyond Parquet's range. Correct it.")
        return stored

    def decode(self, data: Array, n_values: int, dtype: str) -> Array:
        if self.physical == "bool":
            return np.unpackbits(data, count=n_values, bitorder="little").view(bool)
        values = data.view(self.physical)
        return (values // self.scale if self.scale > 1 else values).astype(dtype, copy=False)


def leaf_of(dtype: str, *, is_utc: bool = False) -> Leaf:
    if dtype in _NUMBERS:
        physical, converted = _NUMBERS[dtype]
        return Leaf(
            {1: _PHYSICAL_TYPES[physical]} | ({6: converted} if converted else {}), physical
        )
    if dtype.startswith("datetime64"):
        unit = np.datetime_data(dtype)[0]
        timestamp = {8: {1: is_utc, 2: {_TIME_UNITS[unit]: {}}}}
        return Leaf(
            {1: _PHYSICAL_TYPES["int64"], 10: timestamp}, "int64", 1000 if unit == "s" else 1
        )
    physical = "int64" if dtype.startswith("timedelta64") else dtype  # it has no durations either
    return Leaf({1: _PHYSICAL_TYPES[physical]}, physical)
