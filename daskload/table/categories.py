"""Categories are strings. A row holds its category's code: its place in the list, or -1."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array, offsets_of
from daskload.table.left_out import filled_in, without_placeholders
from daskload.table.string_index import StringIndex

MAX_CATEGORIES = 10**6  # that are looked for in a source

# By the id of each array of categories that is alive, as Arrow's arrays cannot be hashed.
_INDEXES: dict[int, StringIndex] = {}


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
    """Looks up each string's code. An array of categories is indexed once, when first used."""
    key = id(categories)
    if key not in _INDEXES:
        _INDEXES[key] = StringIndex(categories)
        weakref.finalize(categories, _INDEXES.pop, key, None)
    return _INDEXES[key].places(strings)


def given_categories(field: str, categories: Any) -> pa.Array:
    """Checks a user's list. It is in memory already, so it may have any length."""
    if isinstance(categories, str | set) or not hasattr(categories, "__len__"):
        raise ValueError(
            f"The categories of the field {field!r} must be a list, not {categories!r:.80}."
        )
    try:
        strings = as_strings(pa.array(list(categories)))
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(
            f"The categories of the field {field!r} cannot be read: {error}. List only strings, "
            "or only numbers."
        ) from None
    if strings.null_count or len(strings.unique()) < len(strings):
        raise ValueError(
            f"The categories of the field {field!r} hold a null or a repeat. Remove it."
        )
    return strings


class Union(NamedTuple):
    """Several lists of categories as one."""

    categories: pa.Array
    codes: list[Array]  # for each list: the new code of each of its own, and last of -1

    @classmethod
    def of(cls, lists: Sequence[pa.Array], fixed: pa.Array | None = None) -> Union:
        """Unless `fixed`, the categories are those that `united` gives."""
        strings = pa.concat_arrays(lists)
        categories = united(lists) if fixed is None else fixed
        codes = np.split(codes_of(strings, categories), offsets_of(list(map(len, lists)))[1:-1])
        return cls(categories, [np.append(each, -1) for each in codes])


def united(lists: Sequence[pa.Array]) -> pa.Array:
    """The first list's categories with their codes, and then each new one."""
    first, *others = lists
    return pa.concat_arrays([filled_in(first, others), *map(without_placeholders, others)]).unique()


def warn_of_shared_files(field: str, lists: Collection[pa.Array]) -> None:
    """Each list names the files of a different dataset. Release 0.2 did not record their folder."""
    names = pa.concat_arrays(list(map(without_placeholders, lists)))
    if len(names.unique()) < len(names):
        logging.getLogger("daskload").warning(
            "Several of the datasets have a file of the same name in their field %r, and those get "
            "one code. If they are different files, convert those datasets again with "
            "overwrite=True, which records their folders.",
            field,
        )
