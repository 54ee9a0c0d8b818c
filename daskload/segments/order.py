"""The order in which rows are stored."""

from dataclasses import dataclass

from daskload.kernels.bijection import Bijection
from daskload.support.arrays import Array


@dataclass(frozen=True, slots=True)
class RowOrder:
    """The map between source rows and positions. Rows are stored by ascending position."""

    kind: str  # "identity" or "feistel"
    seed: int | None = None

    def positions(self, source_rows: Array, n_rows: int) -> Array:
        if self.seed is None:
            return source_rows
        return Bijection(n_rows, "store", self.seed).forward(source_rows)

    def source_rows(self, positions: Array, n_rows: int) -> Array:
        if self.seed is None:
            return positions
        return Bijection(n_rows, "store", self.seed).inverse(positions)
