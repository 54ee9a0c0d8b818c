"""Defines what a job tells the sort: what to read, what the fields are, and where the rows go."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.core.rows import Rows
from daskload.core.schema import FieldType
from daskload.formats.source import Shape, Source
from daskload.jobs.sort.plan import Grid, RecordType, Sizes
from daskload.storage.destination import Run

Units = Callable[[], list[range]]  # gives a part's units, counted from its first position


class Placed(NamedTuple):
    """A source, with its place among the rows of the result."""

    source: Source
    first_row: int
    names: Mapping[str, str]  # what each of its fields is called in the result


class Target(Protocol):
    """Gives each row a position, by which it is sorted, and writes the sorted rows."""

    @property
    def n_positions(self) -> int: ...

    @property
    def unit_bits(self) -> int:
        """Each 2**unit_bits positions must reach one task."""

    def positions(self, source_rows: Array) -> Array: ...

    def rows_at(self, positions: range) -> tuple[Array, Array | None]:
        """Give the source rows at these positions and, if some hold no row, the others' places."""

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Any:
        """Write a part, and describe it in what JSON can hold."""

    def from_json(self, run: Run, fields: Any) -> Any:
        """Read that description again. Raises MissingFileError if the part is gone."""


@dataclass(frozen=True)
class Sort:
    """What every task of one sort must agree on."""

    source_name: str
    shapes: Mapping[str, Shape | FieldType]
    target: Target
    sizes: Sizes
    categories: Mapping[str, pa.Array] = field(default_factory=dict)
    # For a row that the sources lack: what a dense field holds, or else what to tell the user.
    fills: Mapping[str, float | str] = field(default_factory=dict)
    first_row_id: int = 0  # what the user calls source row 0
    # Takes a source row and the length of its sequence, and raises if that is too long.
    check_length: Callable[[int, int], None] | None = None
    # Gives `unit_bits` for some positions, where that can be less than the target's for all.
    unit_bits_in: Callable[[range], int] | None = None

    def __post_init__(self) -> None:
        for name, shape in self.shapes.items():
            if isinstance(shape, Shape):
                require_width(self.source_name, name, shape.n_columns or 0, self.column_bits)

    @property
    def column_bits(self) -> int:
        """A position and a column share one int64."""
        return 63 - max(self.target.n_positions - 1, 1).bit_length()

    def grid(self, positions: range | None = None) -> Grid:
        everywhere = range(self.target.n_positions)
        grid = Grid.over(everywhere if positions is None else positions, self.sizes.fan_out)
        return grid._replace(shift=max(grid.shift, self.unit_bits(positions)))

    def unit_bits(self, positions: range | None = None) -> int:
        if positions is None or self.unit_bits_in is None:
            return self.target.unit_bits
        return self.unit_bits_in(positions)

    @cached_property
    def record_types(self) -> dict[str, RecordType]:
        bits = self.grid().shift, self.column_bits
        return {name: RecordType.of(shape, *bits) for name, shape in self.shapes.items()}


def require_width(source_name: str, field: str, n_columns: int, column_bits: int) -> None:
    if n_columns > 2**column_bits:
        raise InputError(
            f"{source_name} needs {n_columns:,} columns of {field}, and a dataset with this many "
            f"rows holds up to {2**column_bits:,}. Hash or renumber the columns."
        )
