"""A page of integers that are not negative, as differences."""

import numpy as np

from daskload.segments.stored.parquet.delta import most_delta_bytes, read_deltas, write_deltas
from daskload.segments.stored.parquet.levels import NO_LEVELS
from daskload.segments.stored.parquet.pages import (
    DELTA_BINARY_PACKED,
    Page,
    StoredPage,
    data_page,
)
from daskload.support.arrays import Array, pooled


def encode_integers(
    values: Array, n_slots: int, levels: Array = NO_LEVELS, spare_bytes: int | None = None
) -> tuple[Page, Array]:
    """The page, and the encoded integers that end it. `spare_bytes` is as in `data_page`."""
    raw = pooled(len(levels) + most_delta_bytes(values), np.uint8)
    raw[: len(levels)] = levels
    raw = raw[: write_deltas(values, raw, len(levels))]
    page = data_page(DELTA_BINARY_PACKED, n_slots, raw, len(levels), spare_bytes)
    return page, raw[len(levels) :]


def decode_integers(page: StoredPage, n_values: int) -> Array:
    values = pooled(n_values, np.int64)
    read_deltas(page.inflated(DELTA_BINARY_PACKED), 0, values)
    return values
