"""The items of a `columns=` list, as one matrix."""

from dataclasses import dataclass
from typing import Any

from daskload.sources.interface import Entries, Shape


@dataclass(frozen=True, slots=True)
class SideBySide:
    """Hashes and columns of numbers as one matrix. Its readers all take batches, or all cells."""

    readers: tuple[Any, ...]
    widths: tuple[int, ...]
    dtype: str

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for reader in self.readers for column in reader.columns)

    @property
    def shape(self) -> Shape:
        return Shape(sum(self.widths), dtype=self.dtype)

    def read(self, rows: Any, first_row: int) -> Entries:
        parts, first_column = [], 0
        for reader, width in zip(self.readers, self.widths, strict=True):
            entries = reader.read(rows, first_row)
            parts.append(entries._replace(columns=entries.columns + first_column))
            first_column += width
        return Entries.joined(parts)
