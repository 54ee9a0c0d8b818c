"""The order of a list of categories: sorted as text, sorted as numbers, or declared."""

from typing import Literal

import numpy as np
import pyarrow as pa

from daskload.support.arrays import Array
from daskload.table.categories import codes_of
from daskload.table.left_out import without_placeholders

CategoryOrder = Literal["text", "number"] | list[str]

# An id that is padded with zeros is text.
NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$"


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
    """The places of these strings, from the first in that order to the last."""
    import pyarrow.compute as pc  # slow to import

    if isinstance(order, list):
        return np.argsort(codes_of(strings, pa.array(order, pa.large_string())), kind="stable")
    numbers = as_numbers(strings) if order == "number" else None
    keys = {"text": strings} if numbers is None else {"number": numbers, "text": strings}
    return np.asarray(pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]))
