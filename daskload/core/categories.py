"""Gives strings their codes, and merges and orders lists of categories.

A row holds its category's code: its place in the list, or -1. Three things complicate a list:

- A copy of a view keeps the codes of categories that none of its rows has, but not their text.
  A **placeholder** stands in the list for each.
- A list is sorted as text, sorted as numbers, or in an order that its source declared.
- `file_field=` names each file by its path from the folder that holds one conversion's sources. So
  `donor1/counts.csv` and `donor2/counts.csv`, converted apart, must be told apart when they meet.
"""

from __future__ import annotations

import logging
import os
import posixpath
import threading
import weakref
import zlib
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.rows import Column, flat_array, numpy_view, text_of
from daskload.core.schema import CategoryType
from daskload.core.string_index import (
    StringIndex,
    text_hashes,
)
from daskload.core.string_sort import sorted_order

LEFT_OUT = 0  # the hash of every placeholder
_BEFORE_CODE = "(left out) "

MAX_CATEGORIES = 50 * 10**6  # that are looked for in a source

# By the id of each array of categories that is alive, as Arrow's arrays cannot be hashed.
_INDEXES: dict[int, StringIndex] = {}
_indexing = threading.Lock()

CategoryOrder = Literal["text", "number"] | list[str]

# An id that is padded with zeros is text.
NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$"


def as_strings(array: pa.Array) -> pa.Array:
    """Converts numbers to their decimal text, and NaN to a null. It may raise ArrowException."""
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
    strings = array if array.type == pa.large_string() else array.cast(pa.large_string())
    strings.validate(full=True)
    return strings


def codes_of(strings: pa.Array, categories: pa.Array) -> Array:
    """Looks up each string's code. An array of categories is indexed once, when first used."""
    key = id(categories)
    if key not in _INDEXES:
        with _indexing:
            if key not in _INDEXES:
                _INDEXES[key] = StringIndex(categories)
                weakref.finalize(categories, _INDEXES.pop, key, None)
    return _INDEXES[key].places(strings)


def _forget_indexing() -> None:
    """Frees the lock in a forked process, which lacks the thread that may have held it."""
    global _indexing
    _indexing = threading.Lock()


os.register_at_fork(after_in_child=_forget_indexing)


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
    """Merges lists: the first's categories keep their codes, and each new one follows."""
    first, *others = lists
    return pa.concat_arrays([filled_in(first, others), *map(without_placeholders, others)]).unique()


def codes_in(column: Column) -> Array:
    """Lists the codes of those rows that have a category."""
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


def as_numbers(strings: pa.Array) -> pa.Array | None:
    """Read strings as integers, or else as floats. None unless all are numbers."""
    import pyarrow.compute as pc  # slow to import

    if pc.match_substring_regex(strings, NUMBER).false_count:
        return None
    try:
        return strings.cast(pa.int64())
    except pa.ArrowInvalid:
        return strings.cast(pa.float64())


def order_of(categories: pa.Array) -> CategoryOrder:
    """Describe the order of a list as briefly as can be."""
    known = without_placeholders(categories)
    rules: list[CategoryOrder] = ["text", "number"]
    for rule in rules:
        if np.array_equal(sorting(known, rule), np.arange(len(known))):
            return rule
    return list(known.to_pylist())


def sorting(strings: pa.Array, order: CategoryOrder) -> Array:
    """Sorts strings in an order, and returns their places from the first to the last."""
    if isinstance(order, list):
        return np.argsort(codes_of(strings, pa.array(order, pa.large_string())), kind="stable")
    numbers = as_numbers(strings) if order == "number" else None
    return sorted_places(strings, numbers)


def sorted_places(strings: pa.Array, numbers: pa.Array | None) -> Array:
    """Sorts strings by their numbers, if they have any, and then as text."""
    places = sorted_order(strings)
    if numbers is None:
        return places
    keys = numpy_view(numbers, "int64" if numbers.type == pa.int64() else "float64")
    return np.asarray(places[np.argsort(keys[places], kind="stable")])


def folder_tag(place: str) -> str:
    """Tells a folder from others without giving its address: its name, and a checksum."""
    return f"{posixpath.basename(place)}#{zlib.crc32(place.encode()):08x}"


def distinct_files(
    field: str, lists: list[pa.Array], types: list[Any], ids: list[str]
) -> list[pa.Array]:
    """Puts its folder before each name that an earlier dataset has for a file elsewhere.

    Each dataset has a list of names, a type and an id. Earlier names never change, so neither
    does a split or a code when a dataset is added.
    """
    if any(type.folder is None for type in types):
        warn_of_shared_files(field, dict(zip(ids, lists, strict=True)).values())
        return lists
    owners: dict[str, tuple[str, str]] = {}  # the folder and own name of each name given out

    def name_for(folder: str, name: str) -> str:
        free = (
            each
            for each in _spellings(folder, name)
            if each not in owners or owners[each] == (folder, name)
        )
        chosen = next(free, name)
        owners[chosen] = folder, name
        return chosen

    renamed = []
    for names, type in zip(lists, types, strict=True):
        pairs = zip(names.to_pylist(), is_placeholder(names), strict=True)
        texts = [name if is_blank else name_for(type.folder, name) for name, is_blank in pairs]
        renamed.append(pa.array(texts, pa.large_string()))
    return renamed


def warn_of_shared_files(field: str, lists: Collection[pa.Array]) -> None:
    """Warns if datasets of release 0.2, which recorded no folder, have files of one name."""
    names = pa.concat_arrays(list(map(without_placeholders, lists)))
    if len(names.unique()) < len(names):
        logging.getLogger("daskload").warning(
            "Several of the datasets have a file of the same name in their field %r, and those get "
            "one code. If they are different files, convert those datasets again with "
            "overwrite=True, which records their folders.",
            field,
        )


def as_known(names: pa.Array, folder: str | None, type: CategoryType, known: pa.Array) -> pa.Array:
    """Spells the names of a folder's files as a field of this type would, which has `known`."""
    if folder is None or type.folder in (None, folder):
        return names
    listed = set(known.to_pylist())
    spellings = (_spellings(folder, name) for name in names.to_pylist())
    texts = [full if full in listed else short for _, short, full in spellings]
    return pa.array(texts, pa.large_string())


def _spellings(folder: str, name: str) -> tuple[str, str, str]:
    return name, f"{folder.rpartition('#')[0]}/{name}", f"{folder}/{name}"
