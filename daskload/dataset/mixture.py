"""Several datasets of one shape, to be loaded as one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from daskload.core.arrays import Array
from daskload.core.rows import MatrixType
from daskload.dataset.dataset import Dataset, view_of
from daskload.dataset.view import View
from daskload.store.location import Url

_COLUMN_SUBJECTS = ("feature_names", "label_names", "source_features", "source_labels")


class Mixture:
    """What `mix` returns. Any loader takes it in place of a dataset."""

    def __init__(self, views: list[View], shares: Array | None) -> None:
        self._views, self._shares = views, shares
        schemas = [view.store.manifest.schema.matrices for view in views]
        shapes = [[(type.n_columns, type.dtype) for type in schema] for schema in schemas]
        for view, shape in zip(views, shapes, strict=True):
            if shape != shapes[0]:
                raise ValueError(
                    f"Mixed datasets need the same widths and dtype, but {views[0].store.folder} "
                    f"has {shapes[0]} and {view.store.folder} has {shape}. Convert them with the "
                    "same n_features, n_labels and dtype."
                )
        for subject in _COLUMN_SUBJECTS if len(views) > 1 else ():
            known = [(view, own) for view in views if (own := view.store.read_side_file(subject))]
            if differing := [view for view, own in known if own != known[0][1]]:
                raise ValueError(
                    f"{known[0][0].store.folder} and {differing[0].store.folder} differ in their "
                    f"{subject}, so their columns mean different things. Give both the same "
                    "columns, as by applying one's fitted steps to the other."
                )
        self._types: list[MatrixType] = [
            replace(alike[0], has_values=any(type.has_values for type in alike))
            for alike in zip(*schemas, strict=True)
        ]

    def __len__(self) -> int:
        return sum(view.n_rows for view in self._views)

    @property
    def n_features(self) -> int:
        return self._types[0].n_columns

    @property
    def n_labels(self) -> int | None:
        return self._types[1].n_columns if len(self._types) > 1 else None


def mix(datasets: Sequence[Dataset | Url], weights: ArrayLike | None = None) -> Mixture:
    """Load several datasets of one shape together, which also adds new data without a rewrite.

    `batch.dataset_ids` says which dataset each of `batch.row_ids` belongs to.

    Args:
        datasets: Datasets, views or URLs.
        weights: Each dataset's share of an epoch. Without them, every row comes exactly once.
    """
    if isinstance(datasets, str | Dataset) or not datasets:
        raise ValueError("mix takes a list of one or more datasets.")
    shares = None if weights is None else checked_weights(weights, len(datasets), "dataset")
    return Mixture([view_of(dataset) for dataset in datasets], shares)


def checked_weights(given: ArrayLike, length: int, of_each: str) -> Array:
    weights = np.asarray(given, np.float64)
    if weights.shape != (length,):
        raise ValueError(
            f"weights needs one number for each {of_each}: {length:,}, not shape {weights.shape}."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError("weights must be finite and not negative, and some must be above 0.")
    return weights
