"""Categories that none of a copy's rows has. The copy keeps their codes, but not their text."""

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array
from daskload.table.arrow import flat_array
from daskload.table.rows import Column

_BEFORE_CODE = "(left out) "


def codes_in(column: Column) -> Array:
    """The codes of those rows that have a category."""
    codes = np.asarray(column.values)
    return codes[codes >= 0]


def blanked(categories: pa.Array, is_used: Array) -> pa.Array:
    """Replace each category that is not used by a placeholder with its code."""
    import pyarrow.compute as pc  # slow to import

    codes = flat_array(np.arange(len(categories))).cast(pa.large_string())
    placeholders = pc.utf8_replace_slice(codes, 0, 0, _BEFORE_CODE)
    return pc.if_else(flat_array(is_used), categories, placeholders)


def without_placeholders(categories: pa.Array) -> pa.Array:
    import pyarrow.compute as pc  # slow to import

    return categories.filter(pc.invert(pc.starts_with(categories, _BEFORE_CODE)))
