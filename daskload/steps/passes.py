"""Defines what a step may ask of the job that fits it, if `Stats` does not hold what it needs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

from daskload.core.arrays import Array
from daskload.core.rows import Rows


class PassTotals(Protocol):
    """What a step adds up. Each task has one of its own."""

    def add(self, rows: Rows, samples: Array) -> None:
        """Adds some rows. `samples` has the number of each row's sample, from 0."""

    def merge(self, other: Self) -> None:
        """Adds the totals of other rows."""


Found = TypeVar("Found", bound=PassTotals)


class Samples(Protocol):
    """The rows of some samples, such as donors: as many as one pass can keep totals for."""

    def name(self, sample: int) -> str:
        """Says which rows a sample has, for a message."""

    def source_of(self, row_id: int) -> str:
        """Names the dataset that has a row, for a message."""

    def add_up(self, start: Callable[[int, int], Found], n_bytes: int) -> Found:
        """Makes a pass. `start(n_samples, n_features)` gives the totals of no rows.

        `n_bytes` is their size for each sample and feature.
        """


# Gives the samples of these fields' values, in rounds. Without fields, all rows are one sample.
Passes = Callable[[Sequence[str]], Iterator[Samples]]
