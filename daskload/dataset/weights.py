"""Computes row weights that even out labels."""

from collections.abc import Sequence

import numpy as np

from daskload.core.arguments import field_names
from daskload.core.arrays import Array, chunks_of, summed
from daskload.core.builtin_fields import LABELS
from daskload.core.jit import i64, kernel
from daskload.dataset.dataset import Dataset
from daskload.dataset.opening import view_of
from daskload.dataset.stratify import read_labels
from daskload.storage.location import Url


def balanced_weights(
    dataset: Dataset | Url, *, power: float = 0.5, by: str | Sequence[str] | None = None
) -> Array:
    """Weights for a loader's `weights=`, with which rows of rare labels are drawn more often.

    A row's weight is `1 / count ** power`, where `count` is the number of rows that have its rarest
    label. A row without labels is weighted as the commonest label is. The result is in source
    order, and is scaled to a mean of 1.

    Args:
        dataset: A `Dataset` or view. Its labels, or the field `by`, are read into memory.
        power: 0 changes nothing, and 1 draws the labels of single-label data equally often.
        by: The name of a field of categories, integers or booleans, to balance instead of labels.
            With a list of fields, each combination of their values counts as a label.

    Example:
        >>> weights = daskload.balanced_weights(dataset, power=1)
        >>> round(float(weights[1] / weights[0]))  # there are three cats for the one dog
        3
    """
    starts, rarest, labels, counts, _, _ = read_labels(
        view_of(dataset), [LABELS] if by is None else field_names("by", by), "by"
    )
    counts = np.append(counts, counts.max(initial=1))  # for a row without labels
    _find_rarest(starts, rarest, labels, counts)
    del starts, labels
    by_label = np.maximum(counts, 1) ** -float(power)
    mean = summed(lambda rows: by_label[rarest[rows]], len(rarest)) / max(len(rarest), 1)
    weights = np.empty(len(rarest), np.float32)
    for rows in chunks_of(len(weights)):
        weights[rows] = by_label[rarest[rows]] / mean
    return weights


@kernel
def _find_rarest(starts: Array, lengths: Array, labels: Array, counts: Array) -> None:
    """Replaces each row's length by its rarest label."""
    for row in range(len(starts)):
        rarest = len(counts) - 1
        for label in labels[i64(starts[row]) : i64(starts[row]) + i64(lengths[row])]:
            rarest = i64(label) if counts[label] < counts[rarest] else rarest
        lengths[row] = rarest
