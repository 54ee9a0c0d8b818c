"""What the rows of a dataset hold: named fields, each of one type.

Every type comes down to items of a fixed size, so one set of kernels serves them all. A ragged
type has offsets, and any number of items in a row. The others have one item in a row.

| Type           | Ragged | An item                       |
|----------------|--------|-------------------------------|
| `MatrixType`   | yes    | an index, and perhaps a value |
| `TextType`     | yes    | a byte of UTF-8               |
| `SequenceType` | yes    | a number, or a code           |
| `DenseType`    | no     | a number, or a vector of them |
| `CategoryType` | no     | a code                        |
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np


@dataclass(frozen=True)
class FieldType:
    is_ragged: ClassVar[bool] = False

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def value_dtype(self) -> str:
        """The dtype of the array that holds the values."""
        raise NotImplementedError

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one item's value."""
        return ()

    @property
    def index_bytes(self) -> int:
        return 0

    @property
    def value_bytes(self) -> int:
        return np.dtype(self.value_dtype).itemsize * math.prod(self.value_shape)

    def n_bytes(self, n_rows: Any, n_items: Any) -> Any:
        """Computes the memory that a column of this type takes."""
        offset_bytes = 8 * n_rows if self.is_ragged else 0
        return offset_bytes + n_items * (self.index_bytes + self.value_bytes)

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class MatrixType(FieldType):
    n_columns: int
    dtype: str
    has_values: bool  # without them, every entry is 1
    names_checksum: int | None = None  # of the columns' names, where a source had them
    has_categories: bool = False  # a vocabulary names its columns, and is kept as categories are

    kind = "matrix"
    is_ragged = True

    @property
    def index_dtype(self) -> str:
        return "int32" if self.n_columns < 2**31 else "int64"

    @property
    def value_dtype(self) -> str:
        return self.dtype

    @property
    def index_bytes(self) -> int:
        return 4 if self.n_columns < 2**31 else 8

    @property
    def value_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize if self.has_values else 0

    def __str__(self) -> str:
        named = "" if self.names_checksum is None else f" with names {self.names_checksum:08x}"
        named += " with a vocabulary" if self.has_categories else ""
        return f"matrix of {self.n_columns:,} {self.dtype}{named}"


@dataclass(frozen=True)
class TextType(FieldType):
    kind = "text"
    value_dtype = "uint8"
    is_ragged = True


@dataclass(frozen=True)
class DenseType(FieldType):
    dtype: str  # as NumPy names it, such as "float32" or "datetime64[us]"
    width: int | None = None  # None for a single number
    timezone: str | None = None
    components: tuple[str, ...] | None = None  # of a vector that several columns make

    @property
    def kind(self) -> str:
        return "number" if self.width is None else "vector"

    @property
    def is_time(self) -> bool:
        return self.dtype.endswith("]")

    @property
    def value_dtype(self) -> str:
        return "int64" if self.is_time else self.dtype

    @property
    def value_shape(self) -> tuple[int, ...]:
        return () if self.width is None else (self.width,)

    def __str__(self) -> str:
        if self.width is not None:
            return f"vector of {self.width:,} {self.dtype}"
        return f"number of {self.dtype}" + (f" in {self.timezone}" if self.timezone else "")


@dataclass(frozen=True)
class CategoryType(FieldType):
    """Codes from 0, or -1 for none. The categories are kept apart, as they can be many."""

    names_files: bool = False  # by paths that hold within one conversion
    is_ordered: bool = False  # the source ranks them, in the order of their codes
    folder: str | None = None  # which those paths start from, as `folder_tag` gives it

    kind = "category"
    value_dtype = "int64"


@dataclass(frozen=True)
class SequenceType(FieldType):
    """A list that keeps its order and its repeats."""

    dtype: str  # as a `DenseType` has it; "int64" for codes
    has_categories: bool = False  # its items are codes, or -1 for none
    timezone: str | None = None
    # Of a log whose features were made from this column too: "indices" or "values".
    feature_role: str | None = None

    kind = "sequence"
    is_ragged = True

    @property
    def is_time(self) -> bool:
        return self.dtype.endswith("]")

    @property
    def value_dtype(self) -> str:
        return "int64" if self.is_time else self.dtype

    @property
    def item_type(self) -> DenseType | CategoryType:
        """The type of a field that has one such item in each row."""
        return CategoryType() if self.has_categories else DenseType(self.dtype, None, self.timezone)

    def __str__(self) -> str:
        items = "categories" if self.has_categories else self.dtype
        return f"sequence of {items}" + (f" in {self.timezone}" if self.timezone else "")


class Field(NamedTuple):
    name: str
    type: FieldType


@dataclass(frozen=True)
class Schema:
    """An ordered list of fields, which can be looked up by name."""

    fields: tuple[Field, ...]

    @classmethod
    def of(cls, types: Iterable[tuple[str, FieldType]]) -> Schema:
        """Makes a schema. A name that comes again keeps its place, and takes the later type."""
        return cls(tuple(map(Field._make, dict(types).items())))

    def __iter__(self) -> Iterator[Field]:
        return iter(self.fields)

    def __contains__(self, name: str) -> bool:
        return name in self._types

    def __getitem__(self, name: str) -> FieldType:
        return self._types[name]

    def get(self, name: str, default: FieldType) -> FieldType:
        return self._types.get(name, default)

    @cached_property
    def _types(self) -> dict[str, FieldType]:
        return dict(self.fields)

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    @property
    def types(self) -> list[FieldType]:
        return [field.type for field in self.fields]

    def matrix(self, name: str) -> MatrixType:
        type = self[name]
        assert isinstance(type, MatrixType)
        return type

    def only(self, names: Iterable[str]) -> Schema:
        """Selects these fields, in this order."""
        return Schema.of((name, self._types[name]) for name in names)


FIELD_TYPES: dict[str, type[FieldType]] = {
    "matrix": MatrixType,
    "dense": DenseType,
    "category": CategoryType,
    "text": TextType,
    "sequence": SequenceType,
}
_OPTIONAL_KEYS: dict[str, Any] = {
    "is_ordered": False,
    "has_categories": False,
    "folder": None,
    "components": None,
}
_TYPE_NAMES = {kind: name for name, kind in FIELD_TYPES.items()}


def has_vocabulary(type: FieldType) -> bool:
    """Tells whether a field is a matrix whose columns are named by categories."""
    return isinstance(type, MatrixType) and type.has_categories


def has_codes(type: object) -> bool:
    """Tells whether a field's values are codes of categories: a category, or a sequence of them."""
    return isinstance(type, CategoryType) or (
        isinstance(type, SequenceType) and type.has_categories
    )


def is_ordered(type: object) -> bool:
    """Tells whether a field is a category whose codes are ranks."""
    return isinstance(type, CategoryType) and type.is_ordered


def field_as_json(field: Field) -> dict[str, Any]:
    stored = {"name": field.name, "type": _TYPE_NAMES[type(field.type)], **asdict(field.type)}
    # Unset ones are left out, so that a manifest from before those keys keeps its checksum.
    return {key: value for key, value in stored.items() if value or key not in _OPTIONAL_KEYS}


def field_from_json(stored: dict[str, Any]) -> Field:
    stored = _OPTIONAL_KEYS | stored
    if stored["components"]:
        stored["components"] = tuple(stored["components"])
    return Field(stored["name"], record_from_json(FIELD_TYPES[stored["type"]], stored))


def record_from_json(kind: Any, stored: dict[str, Any]) -> Any:
    """Builds a dataclass from its JSON, and ignores keys that a later release has added."""
    return kind(*(stored[name] for name in kind.__match_args__))
