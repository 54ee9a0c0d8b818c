"""Categories are strings. A row holds its category's code: its place in the list, or -1."""

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array
from daskload.table.arrow import numpy_view

MAX_CATEGORIES = 10**6


def as_strings(array: pa.Array) -> pa.Array:
    """Numbers become their decimal text, and NaN a null. Raises ArrowException if that fails."""
    if pa.types.is_dictionary(array.type):
        return as_strings(array.dictionary).take(array.indices)
    if pa.types.is_floating(array.type):
        numbers = array.to_numpy(zero_copy_only=False).astype(np.float64)
        is_null = np.isnan(numbers)
        # Integers become floats where pandas meets a null, and must keep their text.
        is_whole = (numbers == np.floor(numbers)) & np.isfinite(numbers)
        if (
            is_whole & (abs(numbers) > 2 ** (np.finfo(f"f{array.type.byte_width}").nmant + 1))
        ).any():
            raise pa.ArrowInvalid("it holds floats so large that ids would have lost digits")
        whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole)
        rest = pa.array(array.to_numpy(zero_copy_only=False), mask=is_null)
        return as_strings(whole).fill_null(rest.cast(pa.large_string()))
    strings = array.cast(pa.large_string())
    strings.validate(full=True)
    return strings


def codes_of(strings: pa.Array, categories: pa.Array) -> Array:
    import pyarrow.compute as pc  # slow to import

    places = pc.index_in(strings, value_set=categories)
    return numpy_view(places.fill_null(-1), "int32").astype(np.int64)
