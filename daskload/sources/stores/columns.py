"""A column in a store, read as Arrow."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa


class StoredColumn(NamedTuple):
    """Valid while its store is open."""

    values: Any  # an array of one dimension, or of two for vectors
    member: str | None = None  # if the array holds records
    mask: Any = None
    categories: StoredColumn | None = None  # if the values are their codes
    is_ordered: bool = False  # whether the categories' order is that of their meaning, as in grades

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.values.dtype
        return dtype if self.member is None else dtype[self.member].base

    @property
    def shape(self) -> tuple[int, ...]:
        inner = () if self.member is None else self.values.dtype[self.member].shape
        return (*self.values.shape, *inner)

    def read(self, span: slice = slice(None)) -> pa.Array:
        values = np.atleast_1d(self.values[span if self.values.shape else ()])
        values = values if self.member is None else values[self.member]
        if self.categories is not None:
            codes = pa.array(values, mask=values < 0)
            return pa.DictionaryArray.from_arrays(
                codes, self.categories.read(), ordered=self.is_ordered
            )
        mask = None if self.mask is None else self.mask[span]
        if values.dtype.kind in "OSUT":  # h5py gives bytes, which are checked when they are cast
            items = pa.array(values.ravel().tolist(), pa.large_binary(), mask=mask)
            items = items.cast(pa.large_string())
        else:
            items = pa.array(values.astype(values.dtype.newbyteorder("=")).ravel(), mask=mask)
        if values.ndim == 1:
            return items
        return pa.FixedSizeListArray.from_arrays(items, values.shape[1])

    def texts(self) -> list[str]:
        return [str(item) for item in self.read().to_pylist()]
