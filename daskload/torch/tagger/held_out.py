"""Holds out rows, of which nothing is learnt: no weight, no step and no count.

The blend and the thresholds are fitted on them. If a label's count included them, the blend would
learn that a label seen once is never right.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

import daskload
from daskload import steps

_SHARE, _USUAL_ROWS, _MOST_ROWS = 0.1, 10_000, 50_000
_FEWEST_ROWS = 50  # of which any can be spared
_BATCH_ROWS = 1000


def pieces(dataset: daskload.Dataset, seed: int) -> tuple[daskload.Dataset, daskload.Dataset]:
    """Gives the rows to train on, and those to hold out. Groups stay whole, unless they are few."""
    if len(dataset) < _FEWEST_ROWS:
        return dataset, dataset
    share = min(_SHARE, _USUAL_ROWS / len(dataset))
    with suppress(ValueError):  # all rows are one group
        train, valid = dataset.split([1 - share, share], seed=seed)
        if 1 / 3 < len(valid) / (share * len(dataset)) < 3:
            return train, valid
    train, valid = dataset.split([1 - share, share], seed=seed, groups=False)
    return train, valid


def read(valid: daskload.Dataset, fitted: list[steps.Step]) -> list[daskload.ScipyBatch]:
    """Reads the held-out rows into memory, and refuses those on which nothing could be fitted."""
    batches = list(islice(shuffled(valid, fitted, _BATCH_ROWS), _MOST_ROWS // _BATCH_ROWS))
    for batch in batches:
        finite_features(batch, valid.url)
    if not any(batch.labels is not None and (batch.labels.data > 0).any() for batch in batches):
        raise daskload.InputError(
            f"None of the {len(valid):,} held-out rows of {valid.url} has a label of the training "
            "data's. Give valid= rows that have some, spelt as they are there."
        )
    return batches


def shuffled(
    rows: daskload.Dataset, fitted: list[steps.Step], n_rows: int
) -> Iterator[daskload.ScipyBatch]:
    """Gives batches of which the first are a fair sample. Every rank gets the same ones."""
    return iter(daskload.batches(rows, n_rows, fields=[], steps=fitted, rank=0, world_size=1))


def finite_features(batch: daskload.ScipyBatch, name: str) -> Any:
    features = batch.features
    is_finite = np.isfinite(features.data)
    if not is_finite.all():
        row = batch.row_ids[np.searchsorted(features.indptr, is_finite.argmin(), "right") - 1]
        raise daskload.InputError(
            f"Row {row} (counting from 0) of {name} has a feature that is NaN or infinite. Correct "
            "it, or leave the row out."
        )
    return features
