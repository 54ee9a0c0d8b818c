"""Describes what a dataset's numbers stand for: its columns, categories and steps, without rows.

`compatibility.py` compares two such meanings.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, array_from_json
from daskload.core.builtin_fields import FEATURES, LABELS, N_MISSED_COLUMNS
from daskload.core.categories import hashes_of
from daskload.core.names import Names
from daskload.core.rows import flat_array, numpy_view, text_of
from daskload.core.schema import Schema, field_as_json, field_from_json
from daskload.core.string_index import text_hashes

_MAX_LISTED_COLUMNS = 2**26
_LISTS = "names", "ids"  # of an axis


@dataclass(frozen=True, eq=False)
class Meaning:
    """The columns, categories and steps of some rows, and the keywords that made them.

    Attributes:
        name: What messages call its owner.
        schema: The fields, whose types name a vector's components and a matrix field's hash.
        labels: It has no columns if there are no labels.
        categories: For those fields that were asked for: their strings, or else their hashes. A
            matrix field's are its vocabulary.
        recipe: As docs/format.md lists it. Empty if it is not known.
    """

    name: str
    schema: Schema
    features: Axis
    labels: Axis
    steps: tuple[AppliedStep, ...] = ()
    categories: Mapping[str, pa.Array] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)

    def axis(self, matrix: str) -> Axis:
        return self.features if matrix == FEATURES else self.labels

    def with_axis(self, matrix: str, axis: Axis) -> Meaning:
        return replace(self, features=axis) if matrix == FEATURES else replace(self, labels=axis)

    def without_text(self) -> Meaning:
        """Replaces categories by their hashes, for fitted steps: they may be people's ids."""
        hashes = {name: flat_array(hashes_of(each)) for name, each in self.categories.items()}
        return replace(self, name="", categories=hashes, recipe={})

    def side_files(self, schema: Schema) -> dict[str, Any]:
        """Makes the side files of the features, and of the labels if `schema` has them too."""
        contents = self.features.side_files("feature")
        if LABELS in schema and LABELS in self.schema:
            contents |= self.labels.side_files("label")
        return contents

    def to_json(self) -> dict[str, Any]:
        """Leaves out the name, which may be an address."""
        return {
            "fields": list(map(field_as_json, self.schema)),
            "features": self.features.to_json(),
            "labels": self.labels.to_json(),
            "steps": [step._asdict() for step in self.steps],
            "categories": {name: _encoded(each) for name, each in self.categories.items()},
            "recipe": dict(self.recipe),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], name: str = "") -> Meaning:
        return cls(
            name,
            Schema.of(map(field_from_json, stored["fields"])),
            Axis.from_json(stored["features"]),
            Axis.from_json(stored["labels"]),
            tuple(AppliedStep(*map(step.get, AppliedStep._fields)) for step in stored["steps"]),
            {field: _decoded(each) for field, each in stored["categories"].items()},
            stored["recipe"],
        )


@dataclass(frozen=True, eq=False)
class Axis:
    """What a matrix's columns are, and how transforms made them from the source's.

    It takes no memory for a column that was neither named nor chosen. It holds its names and ids
    as `Names`, whatever lists it is given.
    """

    n_columns: int
    names: Sequence[str] | None = None  # too few, if the matrix was made wider than its source
    ids: Sequence[str] | None = None
    numbers: Array | None = None  # in the source; None if each column has its own
    is_mixed: bool = False  # by hashing or a function, so that no column is one of the source's
    # Each hash, and each selection after one; None if that is not known.
    hashing: list[str] | None = field(default_factory=list)
    is_transformed: bool = False
    mixed_names: int | None = None  # a checksum of the names that mixing has taken away

    def __post_init__(self) -> None:
        for key in _LISTS:
            if getattr(self, key) is not None:
                object.__setattr__(self, key, Names.of(getattr(self, key)))

    @classmethod
    def read(cls, kind: str, n_columns: int, side_file: Callable[[str], Any]) -> Axis:
        """Reads an axis from a dataset's side files. `kind` is "feature" or "label"."""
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

    def selected(self, columns: Array) -> Axis:
        """Describes a selection of its columns."""
        if self.is_mixed:
            entry = f"selection {zlib.crc32(columns.astype('<i8').tobytes()):08x}"
            hashing = [*self.hashing, entry] if self.hashing else self.hashing
            return replace(self, n_columns=len(columns), hashing=hashing)
        names, ids = (texts and Names.of(texts).at(columns) for texts in (self.names, self.ids))
        numbers = columns if self.numbers is None else self.numbers[columns]
        return replace(self, n_columns=len(columns), names=names, ids=ids, numbers=numbers)

    def mixed(self, n_columns: int, hash: str | None = None) -> Axis:
        """Describes the columns that a hash or a function makes of these."""
        hashing = self.hashing
        if hashing is not None and hash:
            hashing = [*hashing, hash]
        texts = self.ids or self.names
        names = Names.of(texts).crc32_of_json(b", ") if texts else self.mixed_names
        return Axis(
            n_columns, is_mixed=True, hashing=hashing, is_transformed=True, mixed_names=names
        )

    def fitting_names(self) -> Sequence[str] | None:
        """Gives the names that fitted steps know the columns by.

        Without names, a transform's result goes by its numbers in the source, so that different
        selections are told apart.
        """
        if self.names or self.is_mixed or not self.is_transformed:
            return self.names or None
        return self.numbers_as_names()

    def numbers_as_names(self) -> Sequence[str] | None:
        """Names the source's column n `#n`, as a step that was fitted without names does."""
        if self.is_mixed or (self.numbers is None and self.n_columns > _MAX_LISTED_COLUMNS):
            return None
        return Names.numbered(self.source_numbers())

    @property
    def what_is_known(self) -> tuple[bool, ...]:
        told = bool(self.names), bool(self.ids), self.numbers is not None, self.is_mixed
        return *told, self.hashing is not None, self.mixed_names is not None

    def source_numbers(self) -> Array:
        return np.arange(self.n_columns) if self.numbers is None else self.numbers

    @cached_property
    def names_checksum(self) -> int | None:
        return Names.of(self.names).checksum if self.names else None

    @property
    def n_listed(self) -> int:
        """How many columns `keys` has. That is all, unless they are too many to list."""
        return len(self.keys[-1])

    @cached_property
    def keys(self) -> list[pa.Array]:
        """What columns can be found by: any ids, with nulls for unknown ones, and the names."""
        names = padded(self.names or (), self.n_columns)
        lists = [names.strings]
        if self.ids:
            ids = [id or None for id in self.ids] + [None] * (len(names) - len(self.ids))
            lists.insert(0, pa.array(ids, pa.large_string()))
        return lists

    def names_and_ids(self, start: int) -> Iterator[tuple[str, str]]:
        """Lists them from column `start` on. An id that is not known is empty."""
        return zip_longest(Names(self.keys[-1][start:]), (self.ids or ())[start:], fillvalue="")

    def missed_columns(self) -> Array:
        """Gives each label the column that stands for it wherever it is missed."""
        if not self.names:
            return self.source_numbers()
        return (text_hashes(text_of(self.keys[-1])) % np.uint64(N_MISSED_COLUMNS)).astype(np.int64)

    def to_json(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        stored |= {key: stored[key].to_json() for key in _LISTS if stored[key] is not None}
        return stored | {"numbers": None if self.numbers is None else self.numbers.tolist()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Axis:
        known = {each.name: stored[each.name] for each in fields(cls)}
        known |= {key: Names.from_json(known[key]) for key in _LISTS if known[key] is not None}
        numbers = None if stored["numbers"] is None else np.array(stored["numbers"], np.int64)
        return replace(cls(**known), numbers=numbers)


class AppliedStep(NamedTuple):
    """A step that rows have been through, as far as it takes to tell it from another."""

    kind: str
    settings: dict[str, Any]
    state_checksum: int | None
    width: int | None  # of its input, if that is known
    knows_input: bool = True  # an earlier release did not record what that meant

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> AppliedStep:
        """From a step's JSON."""
        state = array_from_json(stored["state"])
        checksum = None if state is None else zlib.crc32(np.asarray(state, "<f8").tobytes())
        return cls(
            stored["kind"], stored["settings"], checksum, stored.get("width"), "input" in stored
        )


def is_of_axis(subject: str, matrix: str) -> bool:
    """Whether `Axis.side_files` gives a side file of this subject."""
    kind = matrix.removesuffix("s")
    own = ("names", "ids", "mixed_names", "hashing")
    return subject in (f"source_{kind}s", *(f"{kind}_{each}" for each in own))


def for_every_column(texts: Sequence[str] | None, n_columns: int) -> list[str] | None:
    """Lists names or ids for a user, with a number for each column that widening has added."""
    return None if texts is None else list(padded(texts, n_columns))


def padded(texts: Sequence[str], n_columns: int) -> Names:
    """Does the same without a Python object for each."""
    names = Names.of(texts)
    return names.padded(n_columns) if names and n_columns <= _MAX_LISTED_COLUMNS else names


def _encoded(categories: pa.Array) -> Any:
    if categories.type == pa.uint64():
        return base64.b64encode(numpy_view(categories, "uint64").astype("<u8").tobytes()).decode()
    return Names(categories).to_json()


def _decoded(stored: Any) -> pa.Array:
    if isinstance(stored, str):
        return flat_array(np.frombuffer(base64.b64decode(stored), "<u8"))
    return Names.from_json(stored).strings
