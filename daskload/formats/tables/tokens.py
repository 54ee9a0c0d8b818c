"""Cuts a column's cells into tokens: the items of lists, the parts between separators, or words."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.categories import as_strings
from daskload.core.errors import InputError
from daskload.core.rows import flat_array, text_of
from daskload.core.string_index import StringSet
from daskload.formats.tables.column_choice import Cut
from daskload.formats.tables.matrices import (
    as_floats,
    decoded,
    is_list,
    is_number,
    is_text,
    list_lengths,
)
from daskload.formats.tables.spelling import Spelling
from daskload.formats.text.words import ngrams_in

Place = Callable[[int], str]  # names a row's cell, for a message


class Tokens(NamedTuple):
    """Some tokens, in the order of their rows."""

    rows: Array
    items: pa.Array
    weights: Array | None = None

    @classmethod
    def of(cls, cells: pa.Array, first_row: int, spelling: Spelling | None = None) -> Tokens:
        """Takes each cell for a token; or the items of lists, or the keys and weights of maps."""
        rows = first_row + np.arange(len(cells))
        cells = spelled(cells, spelling)
        if pa.types.is_map(cells.type):
            cells = cells.view(pa.list_(pa.struct([cells.type.key_field, cells.type.item_field])))
        if is_list(cells.type):
            rows, cells = np.repeat(rows, list_lengths(cells)), cells.flatten()
        if not pa.types.is_struct(cells.type):
            return cls(rows, cells)
        keys, weights = cells.flatten()
        weights = as_floats(weights) if pa.types.is_decimal(weights.type) else weights
        weights = weights.fill_null(pa.scalar(0).cast(weights.type))
        return cls(rows, keys, np.asarray(weights.to_numpy(zero_copy_only=False)))

    @classmethod
    def joined(cls, several: Sequence[Tokens]) -> Tokens:
        """Merges the strings of several columns, which have no weights."""
        if len(several) == 1:
            return several[0]
        rows = np.concatenate([each.rows for each in several])
        order = np.argsort(rows, kind="stable")
        return cls(rows[order], pa.concat_arrays([each.items for each in several]).take(order))

    def as_text(self, place: Place) -> Tokens:
        """Converts the tokens to large strings, and refuses bytes that are not UTF-8."""
        try:
            return self._replace(items=as_strings(self.items))
        except pa.ArrowException as error:
            raise InputError(
                f"{place(self.rows[first_not_text(self.items)])}: that cannot be read as text: "
                f"{error}. Save it as strings in UTF-8, or as integers."
            ) from None

    def split(self, cut: Cut) -> Tokens:
        """Cuts large strings further. Empty tokens may remain."""
        if not cut.splits:
            return self
        texts = self.items.fill_null("") if self.items.null_count else self.items
        if cut.separator is None:
            counts, items = ngrams_in(texts, cut.ngrams)
        else:
            counts, items = _between(cut.separator, texts)
        weights = None if self.weights is None else np.repeat(self.weights, counts)
        return Tokens(np.repeat(self.rows, counts), items, weights)

    def distinct(self) -> Tokens:
        """Keeps each row's large strings once. They must have no weights."""
        keys = (self.rows - self.rows[:1]) << 32 | StringSet().add(self.items)
        _, firsts = np.unique(keys, return_index=True)
        return Tokens(self.rows[firsts], self.items.take(flat_array(firsts)))

    def present(self) -> Tokens:
        """Leaves out the large strings that are null or empty."""
        is_kept = np.diff(np.asarray(text_of(self.items).offsets)) > 0
        if self.items.null_count:
            is_kept &= np.asarray(self.items.is_valid())
        if is_kept.all():
            return self
        weights = None if self.weights is None else self.weights[is_kept]
        return Tokens(self.rows[is_kept], self.items.filter(flat_array(is_kept)), weights)


def spelled(cells: pa.Array, spelling: Spelling | None) -> pa.Array:
    if spelling is not None:
        with suppress(pa.ArrowException):  # the reader meets the fault too, and names its row
            return spelling.text(cells)
    return cells


def holds_tokens(type: pa.DataType) -> bool:
    if pa.types.is_map(type):
        return _is_token(type.key_type) and is_number(type.item_type)
    return _is_token(type.value_type if is_list(type) else type)


def holds_strings(type: pa.DataType) -> bool:
    if pa.types.is_map(type):
        return is_text(type.key_type)
    return is_text(type.value_type if is_list(type) else type)


def first_not_text(column: pa.Array) -> int:
    """Finds the first cell that `as_strings` refuses."""

    def is_refused(n_cells: int) -> bool:
        with suppress(pa.ArrowException):
            as_strings(decoded(column)[: n_cells + 1])
            return False
        return True

    return min(bisect_left(range(len(column)), True, key=is_refused), len(column) - 1)


def _is_token(type: pa.DataType) -> bool:
    type = type.value_type if pa.types.is_dictionary(type) else type
    kinds = (is_text, pa.types.is_integer, pa.types.is_floating, pa.types.is_date, pa.types.is_null)
    return any(is_kind(type) for is_kind in kinds) or getattr(type, "scale", None) == 0


def _between(separator: str, texts: pa.Array) -> tuple[Array, pa.Array]:
    """Splits texts, and trims the parts. Returns their number in each text, and all of them."""
    import pyarrow.compute as pc  # slow to import

    if separator == " ":
        lists = pc.utf8_split_whitespace(texts)
    else:
        lists = pc.split_pattern(texts, separator)
    if separator.strip() in ("", ",") and pc.starts_with(texts, "[").true_count:
        lists = _with_written_lists(lists, texts, has_commas=separator != " ")
    return list_lengths(lists), pc.utf8_trim_whitespace(lists.flatten())


def _with_written_lists(lists: pa.Array, texts: pa.Array, *, has_commas: bool) -> pa.Array:
    """Splits anew the texts like ['a', 'b'], ["a", "b"] and ['a' 'b'], as pandas writes lists."""
    import pyarrow.compute as pc  # slow to import

    bare = r"""[^\s,'"\[\]][^,\[\]]*""" if has_commas else r"[-+.\d][-+.\deE]*"
    item = rf"""\s*(?:'([^']*)'|"([^"]*)"|({bare}))\s*,?"""
    is_written = pc.match_substring_regex(texts, rf"^\[(?:{item})*\s*\]$")
    inner = pc.utf8_slice_codeunits(texts, 1, -1)
    items = pc.split_pattern(pc.replace_substring_regex(inner, item, "\\1\\2\\3\x1f"), "\x1f")
    return pc.if_else(is_written, items, lists)
