"""Delivers batches as SciPy arrays, for any framework: `daskload.batches`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from daskload.core.arguments import flag
from daskload.core.arrays import offsets_of
from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS
from daskload.core.display import batch_fields
from daskload.core.gather import Selection
from daskload.core.rows import column_data
from daskload.dataset.dataset import Dataset
from daskload.dataset.mixture import Mixture
from daskload.dataset.scipy_batch import Fixed, ScipyBatch
from daskload.loading.epochs import Epochs
from daskload.loading.options import LoaderOptions
from daskload.loading.row_source import Trace
from daskload.loading.stream import Collate, Stream
from daskload.steps.base import Steps
from daskload.storage.location import Url

if TYPE_CHECKING:
    from scipy.sparse import csr_array


_LEAST_FIXED_ENTRIES = 1024


class ScipyBatches(Epochs[ScipyBatch]):
    def __init__(
        self, stream: Stream, threads: int | None, restart: bool | None, *, fixed_shapes: bool
    ) -> None:
        super().__init__(stream, threads, restart)
        self._fixed_rows = stream.batch_size if flag("fixed_shapes", fixed_shapes) else None

    def _collator(self) -> Collate[ScipyBatch]:
        return partial(_collate, self._fixed_rows)


def _fixed(features: csr_array[Any], n_rows: int) -> Fixed:
    """Pads to a power of two, which wastes under half and leaves an epoch only a few lengths."""
    n_extra = max(1 << (features.nnz - 1).bit_length(), _LEAST_FIXED_ENTRIES) - features.nnz
    indices, values = (np.pad(each, (0, n_extra)) for each in (features.indices, features.data))
    return Fixed(indices, values, np.pad(features.indptr, (0, n_rows - features.shape[0]), "edge"))


def _collate(
    fixed_rows: int | None, rows: Selection, sizes: list[int], trace: Trace
) -> list[ScipyBatch]:
    batches = []
    blocks = rows.take_runs(sizes)
    origins = trace(np.concatenate([block.ids for block in blocks]))
    for block, own in zip(blocks, origins.split(offsets_of(sizes).tolist()), strict=True):
        row_ids, dataset_ids, weights, identities, group_offsets = own
        dataset_ids = np.zeros_like(row_ids) if dataset_ids is None else dataset_ids
        weights = np.ones(len(block), np.float32) if weights is None else weights
        arrays = {name: column_data(column) for name, column in block.columns.items()}
        features, labels = arrays.pop(FEATURES), arrays.pop(LABELS, None)
        missed = arrays.pop(MISSED_LABELS, None)
        fixed = None if fixed_rows is None else _fixed(features, fixed_rows)
        public = features, labels, row_ids, dataset_ids, weights, batch_fields(arrays), fixed
        batches.append(ScipyBatch(*public, group_offsets, missed, identities))
    return batches


def batches(
    dataset: Dataset | Mixture | Url,
    batch_size: int,
    *,
    fields: str | Sequence[str] | None = None,
    steps: Steps | None = None,
    shuffle: bool | Literal["stored"] = True,
    seed: int = 0,
    drop_last: bool = False,
    buffer_bytes: int | None = None,
    bucket_by_length: bool | str = False,
    groups: str | None = None,
    group_rows: int | None = None,
    weights: ArrayLike | None = None,
    epoch_rows: int | None = None,
    cache: Url | None = None,
    cache_bytes: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    threads: int | None = None,
    restart: bool | None = None,
    fixed_shapes: bool = False,
) -> ScipyBatches:
    """A loader whose batches are SciPy CSR arrays. It does not import torch.

    Each loop over the result is the next epoch. It has `len()`, `set_epoch`, `state_dict`,
    `load_state_dict` and `stats`, as a `Loader` has. A batch has `features`, `labels`, `fields`,
    `row_ids`, `dataset_ids`, `weights` and `group_offsets`, and also unpacks as `X, Y`.

    The other arguments are as in `daskload.torch.Loader`.

    Args:
        fixed_shapes: Also give each batch a `fixed`, for compilers such as JAX. That has the
            features' `indices` and `values`, padded with zeros to a power of two, and always
            `batch_size + 1` `offsets`.

    Example:
        >>> [(X.shape, Y.shape) for X, Y in daskload.batches(dataset, 2)]
        [((2, 2), (2, 2)), ((2, 2), (2, 2))]
    """
    options = LoaderOptions.from_arguments(locals())
    if groups is not None and flag("fixed_shapes", fixed_shapes):
        raise ValueError(
            "fixed_shapes pads to batch_size rows, but with groups= a batch has any number. Leave "
            "it out, and pad by batch.group_offsets."
        )
    return ScipyBatches(Stream(dataset, options), threads, restart, fixed_shapes=fixed_shapes)
