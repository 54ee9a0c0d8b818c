"""Loaders on mixtures of many members, and on very many labels."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp

import daskload
from benchmarks import harness
from benchmarks.growth import Work, case

_MEMBER_ROWS = 100


def _weighted_epoch(n_members: int, folder: Path, *, has_row_weights: bool) -> Work:
    members = [daskload.convert(np.ones((_MEMBER_ROWS, 8)), folder / "member")] * n_members
    n_rows = n_members * _MEMBER_ROWS
    weights = np.arange(n_rows) % 7 + 1 if has_row_weights else None

    def work() -> None:
        mixture = daskload.mix(members, np.arange(n_members) % 5 + 1)
        loader = daskload.batches(mixture, 256, weights=weights)
        harness.require_equal("mix", sum(len(batch.row_ids) for batch in loader), n_rows)

    return work


@case("an epoch of a mix with shares, by the number of members", size=600)
def mix_with_shares(size: int, folder: Path) -> Work:
    return _weighted_epoch(size, folder, has_row_weights=False)


@case("an epoch of a mix with shares and row weights, by the number of members", size=600)
def mix_with_row_weights(size: int, folder: Path) -> Work:
    return _weighted_epoch(size, folder, has_row_weights=True)


@case("a loader's source_labels, by the number of labels", size=2**31, job_grows=False)
def source_labels(size: int, folder: Path) -> Work:
    labels = sp.csr_array(([1.0], ([0], [size - 1])), shape=(1, size))
    dataset = daskload.convert(np.ones((1, 1)), folder / "wide", labels=labels)

    def work() -> None:
        is_listed = daskload.batches(dataset, 1).source_labels is not None
        harness.require_equal("source_labels", is_listed, size < 2**31)

    return work
