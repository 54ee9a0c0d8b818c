"""Mixes several datasets, to be loaded as one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from daskload.core.arrays import Array
from daskload.dataset.common_schema import one_after_another
from daskload.dataset.dataset import Dataset
from daskload.dataset.fields import FieldInfo, HasWidths, described
from daskload.dataset.opening import view_of
from daskload.dataset.view import View
from daskload.storage.location import Url


class Mixture(HasWidths):
    """Several datasets that are loaded together, each with its share of an epoch.

    You get one from `mix`, and give it to `Loader`, `SparseIterableDataset` or `batches` in place
    of a dataset. `len()` gives the number of rows in all its datasets. Each row keeps the id that
    it has in its own dataset, and `batch.dataset_ids` says which dataset that is.
    """

    def __init__(self, views: list[View], shares: Array | None) -> None:
        self._views = views
        self._shares = shares
        segments = [view.segment for view in views]
        # A mixture's rows are a concatenation's, but for their ids and their shares.
        self._joined = (
            one_after_another(segments, {}, "the mixture", is_mixture=True)
            if len(views) > 1
            else None
        )
        self._segment = self._joined or segments[0]
        self._schema = self._segment.schema

    def __len__(self) -> int:
        return sum(view.n_rows for view in self._views)

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """The fields that every dataset has, described as in `Dataset.fields`.

        A category field has the first dataset's categories, and then each new one.
        """
        return described(self._schema, self._segment.categories)


def mix(datasets: Sequence[Dataset | Url], weights: ArrayLike | None = None) -> Mixture:
    """Load several datasets together, each with its share. They must fit as for `concat`.

    `batch.dataset_ids` says which dataset each of `batch.row_ids` belongs to.

    Args:
        datasets: Datasets, views or URLs.
        weights: Each dataset's share of an epoch. Without them, every row comes exactly once.

    Example:
        >>> mixture = daskload.mix([dataset, dataset.select([1])], [0.5, 0.5])
        >>> [batch] = Loader(mixture, 8, epoch_rows=8)
        >>> batch.dataset_ids.bincount().tolist()
        [4, 4]
    """
    if isinstance(datasets, str | Dataset) or not datasets:
        raise ValueError("mix takes a list of one or more datasets.")
    shares = None
    if weights is not None:
        checked = checked_weights(weights, len(datasets), "dataset")
        shares = near_one(checked, checked.max())
    return Mixture([view_of(dataset) for dataset in datasets], shares)


def checked_weights(numbers: ArrayLike, length: int, of_each: str) -> Array:
    """Checks a user's weights. An array of numbers is not copied."""
    weights = np.asarray(numbers)
    weights = weights if weights.dtype.kind in "biuf" else weights.astype(np.float64)
    if weights.shape != (length,):
        raise ValueError(
            f"weights needs one number for each {of_each}: {length:,}, not shape {weights.shape}."
        )
    if not (length and weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ValueError("weights must be finite and not negative, and some must be above 0.")
    return weights


def near_one(weights: Array, greatest: float) -> Array:
    """Scales weights to float64 whose sums cannot overflow, by a power of two, which is exact."""
    return np.asarray(np.ldexp(weights.astype(np.float64), -math.frexp(greatest)[1]))
