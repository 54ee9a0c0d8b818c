"""How a value of each dtype is declared in Parquet's schema, and laid out in a PLAIN page.

Field numbers are those of parquet.thrift: 1 physical type, 6 converted type, 10 logical type.
"""

from daskload.segments.stored.parquet.thrift import Struct

STRING: Struct = {1: 6, 6: 0, 10: {1: {}}}
_PHYSICAL_TYPES = {"int32": 1, "int64": 2, "float32": 4, "float64": 5}


def leaf_of(dtype: str) -> Struct:
    return {1: _PHYSICAL_TYPES[dtype]}
