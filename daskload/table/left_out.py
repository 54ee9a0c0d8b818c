"""Categories that none of a copy's rows has. The copy keeps their codes, but not their text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array
from daskload.table.arrow import flat_array, numpy_view, text_of
from daskload.table.rows import Column
from daskload.table.string_index import text_hashes

LEFT_OUT = 0  # the hash of every placeholder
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
    is_blank = is_placeholder(categories)
    return categories.filter(~is_blank) if is_blank.any() else categories


def hashes_of(categories: pa.Array) -> Array:
    """Gives 64 bits for each. The array may hold those already."""
    if categories.type == pa.uint64():
        return numpy_view(categories, "uint64")
    hashes = text_hashes(text_of(categories))
    hashes[is_placeholder(categories)] = LEFT_OUT
    return hashes


def places_of(hashes: Array, among: Array) -> Array:
    """Finds each hash among others, or gives -1. NumPy's `isin` is many times slower."""
    import pyarrow.compute as pc  # slow to import

    wanted, known = (flat_array(np.ascontiguousarray(each)) for each in (hashes, among))
    return numpy_view(pc.index_in(wanted, known).fill_null(-1), "int32")


def after_known(categories: pa.Array, known: Array) -> pa.Array:
    """Gives each category the code that its hash has in `known`. New ones go on after."""
    own = without_placeholders(categories)
    hashes = hashes_of(own)
    origins = places_of(known, hashes)
    found = own.take(pa.array(origins, mask=origins < 0))
    new = own.filter(places_of(hashes, known) < 0)
    return pa.concat_arrays([blanked(found, origins >= 0), new])


def filled_in(categories: pa.Array, others: Sequence[pa.Array]) -> pa.Array:
    """Give placeholders their text back, from any other lists that agree on every known code.

    So the pieces of one dataset, saved apart and joined again, have the codes that it had.
    """
    import pyarrow.compute as pc  # slow to import

    is_blank = is_placeholder(categories)
    for other in others:
        if not is_blank.any():
            break
        if len(other) < len(categories):
            continue
        same_codes = other[: len(categories)]
        is_told = ~is_placeholder(same_codes)
        filled = pc.if_else(flat_array(is_blank & is_told), same_codes, categories)
        agrees = filled.filter(is_told).equals(same_codes.filter(is_told))
        if agrees and len(filled.unique()) == len(filled):
            categories, is_blank = filled, is_blank & ~is_told
    return categories


def is_placeholder(categories: pa.Array) -> Array:
    import pyarrow.compute as pc  # slow to import

    return numpy_view(pc.starts_with(categories, _BEFORE_CODE).cast(pa.uint8()), "uint8") > 0
