"""Row weights that even out labels."""

import numpy as np

from daskload.core.arrays import Array
from daskload.dataset.dataset import Dataset, view_of
from daskload.dataset.stratify import label_blocks
from daskload.store.location import Url


def balanced_weights(dataset: Dataset | Url, *, power: float = 0.5) -> Array:
    """Weights for a loader's `weights=` that draw rows with rare labels more often.

    A row weighs its rarest label's count to the minus `power`; a row without labels weighs as the
    commonest label does. The result is in source order, and has a mean of 1.

    Args:
        dataset: A dataset with labels, which are read into memory.
        power: 0 changes nothing, and 1 draws the labels of single-label data equally often.
    """
    blocks = label_blocks(view_of(dataset))
    if not blocks:
        return np.empty(0, np.float32)
    matrices = [block.features.to_scipy() > 0 for block in blocks]
    counts = sum(np.bincount(matrix.indices, minlength=matrix.shape[1]) for matrix in matrices)
    rarest = []
    for matrix in matrices:
        rarest.append(np.full(matrix.shape[0], np.max(counts, initial=1)))
        np.minimum.at(rarest[-1], matrix.tocoo().row, np.take(counts, matrix.indices))
    by_source_row = np.argsort(np.concatenate([block.ids for block in blocks]))
    weights = np.concatenate(rarest)[by_source_row] ** -float(power)
    return np.asarray(weights / weights.mean(), np.float32)
