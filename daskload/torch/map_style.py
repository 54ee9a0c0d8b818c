"""Gathers rows by their number, for any `Sampler`: `SparseDataset`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike

from daskload.core.arguments import optional_whole_number
from daskload.core.arrays import Array
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture
from daskload.dataset.opening import view_of
from daskload.dataset.provenance import identity_for_batches
from daskload.dataset.random_access import RandomAccess
from daskload.loading.batch_schema import BatchSchema, DescribesBatches
from daskload.loading.caches import CachedGroups, open_cache
from daskload.loading.row_source import Origins
from daskload.loading.stats import ReadCounts
from daskload.steps.base import Steps
from daskload.storage.location import Url
from daskload.torch.batch import SparseBatch
from daskload.torch.collate import checked_transform, collate_on_cpu


@dataclass(frozen=True)
class _WholeBatch:
    """Wraps a batch for `collate`. In a list, any other `collate_fn` would take it for one row."""

    batch: Any

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "A SparseDataset gathers a whole batch at once. Pass collate_fn=rows.collate to the "
            "DataLoader, and give the dataset a transform= for anything more."
        )

    __getitem__ = __iter__ = __len__ = _refuse


class SparseDataset(DescribesBatches, torch.utils.data.Dataset[SparseBatch]):
    """A map-style dataset: `DataLoader(rows, 256, shuffle=True, collate_fn=rows.collate)`.

    An index is a place in `dataset.row_ids`. One index or a list of them gives a `SparseBatch`.

    Args:
        dataset: A `Dataset`, a view of one, or a URL.
        fields: The extra fields to deliver; by default all but text.
        steps: Fitted steps, applied to each batch.
        cache: Where row groups are kept, once for all workers: "memory", a folder on a local disk,
            or None. Rows that it has no room for are read when they are asked for. "memory" leaves
            out row groups that can be gathered straight from a local file.
        cache_bytes: Its size; by default, a quarter of free memory or half of the free disk.
        transform: Called on each batch, in the workers.

    Example:
        >>> rows = daskload.torch.SparseDataset(dataset)
        >>> from torch.utils.data import DataLoader
        >>> loader = DataLoader(rows, 2, sampler=[3, 0, 1], collate_fn=rows.collate)
        >>> [batch.row_ids.tolist() for batch in loader]
        [[3, 0], [1]]
    """

    def __init__(
        self,
        dataset: Dataset | Url,
        *,
        fields: str | Sequence[str] | None = None,
        steps: Steps | None = None,
        cache: Url | None = "memory",
        cache_bytes: int | None = None,
        transform: Callable[[SparseBatch], Any] | None = None,
    ) -> None:
        self._view = view = view_of(dataset)
        self._batch_schema = BatchSchema(Mixture([view], None), fields, steps)
        names = self._batch_schema.stored.names
        cache_bytes = optional_whole_number("cache_bytes", cache_bytes, minimum=0)
        opened = open_cache(cache, cache_bytes, across_processes=True)
        cached = None if opened is None else CachedGroups(view, names, opened, ReadCounts())
        # What can be mapped from its part is in memory already. A folder may be a faster disk.
        self._rows = RandomAccess(view, names, cached, maps_parts=cache in (None, "memory"))
        self._identities = (identity_for_batches(view.segment),)
        self._transform = checked_transform(transform)
        view.segment.prepare(names)  # these two once, and not in every worker
        self._batch(np.empty(0, np.int64))

    def __len__(self) -> int:
        return self._view.n_rows

    def __getitem__(self, index: ArrayLike | slice) -> Any:
        return self._transform(self._batch(self._checked(index)))

    def __getitems__(self, indices: Sequence[int]) -> _WholeBatch:
        """The batch, for `collate` to unwrap."""
        return _WholeBatch(self[indices])

    @staticmethod
    def collate(items: Any) -> Any:
        """The `collate_fn`. The batch is made already, so this only unwraps it.

        Args:
            items: What the `DataLoader` has fetched.
        """
        if not isinstance(items, _WholeBatch):
            raise TypeError(
                "These rows were fetched one by one, as ConcatDataset does. Join the datasets with "
                "daskload.concat; in a wrapper of your own, pass __getitems__ on. With "
                "batch_size=None, leave collate_fn out."
            )
        return items.batch

    def _batch(self, indices: Array) -> SparseBatch:
        is_all = len(self) == self._view.segment.n_source_rows
        rows = self._rows.rows(indices if is_all else self._view.row_set.at(indices))
        rows = self._batch_schema.apply_steps(rows)
        return next(collate_on_cpu(rows, [len(rows)], self._origins))

    def _origins(self, ids: Array) -> Origins:
        return Origins(ids, None, None, self._identities)

    def _checked(self, index: Any) -> Array:
        indices = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        indices = np.atleast_1d(indices)
        if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(
                f"An index is an integer or a list of them, not {indices.dtype} of shape "
                f"{indices.shape}."
            )
        is_outside = (indices < -len(self)) | (indices >= len(self))
        if is_outside.any():
            raise IndexError(
                f"Index {indices[is_outside][0]} lies outside these {len(self):,} rows. An index "
                "is a place in row_ids, not an id."
            )
        return np.asarray(indices.astype(np.int64) % max(len(self), 1))
