"""What a matrix's columns are, and how transforms made them from the source's.

Nothing here takes memory for a column that was neither named nor chosen.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskload.support.arrays import Array

_MAX_LISTED_COLUMNS = 2**26


@dataclass(frozen=True, slots=True, eq=False)
class Lineage:
    n_columns: int
    names: list[str] | None = None  # too few, if the matrix was made wider than its source
    ids: list[str] | None = None
    numbers: Array | None = None  # in the source; None if each column has its own
    is_mixed: bool = False  # by hashing or a function, so that no column is one of the source's
    hashing: list[str] | None = None  # each hash, and each selection after one; None if unknown
    is_transformed: bool = False
    mixed_names: int | None = None  # a checksum of the names that mixing has taken away

    @classmethod
    def read(cls, kind: str, n_columns: int, side_file: Callable[[str], Any]) -> Lineage:
        """`kind` is "feature" or "label"."""
        numbers, steps = side_file(f"source_{kind}s"), side_file("steps")
        kinds = {step["kind"] for step in steps or ()}
        hashing = side_file(f"{kind}_hashing")
        is_mixed = numbers is not None and len(numbers) != n_columns
        if is_mixed and hashing is None and "HashFeatures" not in kinds:
            # The first release kept no such record, and listed no columns of a very wide matrix.
            is_unexplained = "Function" not in kinds and n_columns <= _MAX_LISTED_COLUMNS
            hashing = None if is_unexplained else []
        return cls(
            n_columns,
            side_file(f"{kind}_names"),
            side_file(f"{kind}_ids"),
            np.array(numbers, np.int64) if numbers and not is_mixed else None,
            is_mixed,
            hashing if is_mixed else [],
            is_transformed=steps is not None,
            mixed_names=side_file(f"{kind}_mixed_names"),
        )

    def side_files(self, kind: str) -> dict[str, Any]:
        numbers = None if self.numbers is None else self.numbers.tolist()
        contents = {
            f"{kind}_names": self.names,
            f"{kind}_mixed_names": self.mixed_names,
            f"{kind}_ids": self.ids,
            f"source_{kind}s": [] if self.is_mixed else numbers,
            f"{kind}_hashing": self.hashing if self.is_mixed else None,
        }
        return {subject: content for subject, content in contents.items() if content is not None}

    def selected(self, columns: Array) -> Lineage:
        if self.is_mixed:
            entry = f"selection {zlib.crc32(columns.astype('<i8').tobytes()):08x}"
            hashing = self.hashing and [*self.hashing, entry]
            return replace(self, n_columns=len(columns), hashing=hashing)
        names, ids = (texts and _at(texts, columns) for texts in (self.names, self.ids))
        numbers = columns if self.numbers is None else self.numbers[columns]
        return replace(self, n_columns=len(columns), names=names, ids=ids, numbers=numbers)

    def mixed(self, n_columns: int, hash: str | None = None) -> Lineage:
        hashing = None if self.hashing is None else [*self.hashing, *([hash] if hash else [])]
        texts = self.ids or self.names
        names = zlib.crc32(json.dumps(texts).encode()) if texts else self.mixed_names
        return Lineage(
            n_columns, is_mixed=True, hashing=hashing, is_transformed=True, mixed_names=names
        )

    def fitting_names(self) -> list[str] | None:
        """What fitted steps know the columns by. Failing names, a transform's result goes by its
        numbers in the source, so that other selections are told apart."""
        if self.names or self.is_mixed or not self.is_transformed:
            return self.names or None
        return self.numbers_as_names()

    def numbers_as_names(self) -> list[str] | None:
        """`#n` for the source's column n. A step that was fitted without names recorded these."""
        if self.is_mixed or (self.numbers is None and self.n_columns > _MAX_LISTED_COLUMNS):
            return None
        return _at([], np.arange(self.n_columns) if self.numbers is None else self.numbers)

    def difference(self, other: Lineage, kind: str) -> str | None:
        """What shows that equally many columns mean different things, if any."""
        if self.names and other.names and self.names != other.names:
            return f"{kind}_names"
        if self.is_mixed or other.is_mixed:
            hashings = self.hashing, other.hashing
            differs = [] in hashings if None in hashings else self.hashing != other.hashing
            return "hashing" if differs else None
        if self.numbers is None and other.numbers is None:
            return None
        ours, theirs = (
            np.arange(self.n_columns) if each is None else each
            for each in (self.numbers, other.numbers)
        )
        is_settled = (
            self.names
            and other.names
            and (
                self.numbers is None
                or other.numbers is None
                or len(set(self.names)) == len(self.names)
            )
        )
        return None if is_settled or np.array_equal(ours, theirs) else f"source_{kind}s"


def for_every_column(texts: list[str] | None, n_columns: int) -> list[str] | None:
    """Names or ids, with a number for each column that widening has added."""
    if not texts or n_columns > _MAX_LISTED_COLUMNS:
        return texts
    return texts + _at([], np.arange(len(texts), n_columns))


def _at(texts: list[str], columns: Array) -> list[str]:
    return [texts[column] if column < len(texts) else f"#{column}" for column in columns.tolist()]
