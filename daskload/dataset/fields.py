"""Presents a dataset's extra fields to users: described, chosen by name, as a table or classes."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import (
    FEATURES,
    ROW_ID,
    ROW_NAME,
    column_names,
    extra_names,
    label_type,
)
from daskload.core.display import FieldMap
from daskload.core.names import Names
from daskload.core.rows import Column, Csr, Rows, flat_array, strings_of
from daskload.core.schema import (
    CategoryType,
    DenseType,
    Field,
    FieldType,
    MatrixType,
    Schema,
    SequenceType,
    has_codes,
    has_vocabulary,
)
from daskload.storage.segment import Segment

CategoriesOf = Callable[[str], pa.Array]


class _ListedWhenRead:
    """A dataclass's field that takes `Names`, and makes a `list` of them when it is first read."""

    def __set__(self, info: FieldInfo, names: Sequence[str] | None) -> None:
        vars(info)["categories"] = names

    def __get__(self, info: FieldInfo | None, _: type) -> list[str] | None:
        if info is None:  # the dataclass asks for the default
            return None
        if isinstance(info._names, Names):
            self.__set__(info, list(info._names))
        return cast("list[str] | None", info._names)


@dataclass(frozen=True, repr=False)
class FieldInfo:
    """What one field holds.

    Attributes:
        kind: "number", "category", "text", "vector", "matrix" or "sequence".
        dtype: Of its values. A category's is that of its codes, and text's is `object`.
        width: The columns of a vector or a matrix; else None.
        categories: The strings of a category or of a sequence, in the order of their codes, or the
            vocabulary that names a matrix's columns; else None.
    """

    kind: str
    dtype: np.dtype[Any]
    width: int | None = None
    categories: _ListedWhenRead = _ListedWhenRead()

    @property
    def _names(self) -> Sequence[str] | None:
        """The categories, without making a list of them."""
        return cast("Sequence[str] | None", vars(self)["categories"])

    def __str__(self) -> str:
        if self._names is not None and self.kind == "category":
            return f"category of {len(self._names):,}: {reprlib.repr(self._names[:7])}"
        if self._names is not None and self.kind == "sequence":
            return f"sequence of {len(self._names):,} categories: {reprlib.repr(self._names[:7])}"
        width = "" if self.width is None else f"{self.width:,} "
        return "text" if self.kind == "text" else f"{self.kind} of {width}{self.dtype}"

    def __repr__(self) -> str:
        return f"<{self}>"


class _Descriptions(Mapping[str, FieldInfo]):
    """Describes a field when it is first looked up, since its categories may be long."""

    def __init__(self, schema: Schema, categories_of: CategoriesOf) -> None:
        self._schema, self._categories_of = schema, categories_of
        self._known: dict[str, FieldInfo] = {}

    def __getitem__(self, name: str) -> FieldInfo:
        if name not in self._known:
            self._known[name] = self._described(name, self._schema[name])
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._schema

    def __iter__(self) -> Iterator[str]:
        return iter(self._schema.names)

    def __len__(self) -> int:
        return len(self._schema.fields)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _described(self, name: str, type: FieldType) -> FieldInfo:
        has_list = has_codes(type) or has_vocabulary(type)
        names = Names(self._categories_of(name)) if has_list else None
        if isinstance(type, MatrixType):
            return FieldInfo(type.kind, np.dtype(type.dtype), type.n_columns, names)
        if isinstance(type, DenseType):
            return FieldInfo(type.kind, np.dtype(type.dtype), type.width)
        if isinstance(type, SequenceType):
            return FieldInfo(type.kind, np.dtype(type.dtype), None, names)
        if isinstance(type, CategoryType):
            return FieldInfo(type.kind, np.dtype("int64"), None, names)
        return FieldInfo(type.kind, np.dtype(object))


def described(schema: Schema, categories_of: CategoriesOf) -> FieldMap[FieldInfo]:
    return FieldMap(_Descriptions(schema.only(extra_names(schema)), categories_of))


def n_labels_in(schema: Schema) -> int | None:
    labels = label_type(schema)
    return labels.n_columns if labels else None


def chosen(
    schema: Schema, names: str | Iterable[str] | None, *, but: str, owner: object
) -> list[str]:
    """Checks the field names that a user gave. None means all but those of the kind `but`."""
    if names is None:
        return [name for name in extra_names(schema) if schema[name].kind != but]
    known = extra_names(schema)
    if ROW_NAME in schema:
        known = [*known, ROW_NAME]
    names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in names:
        if name not in known:
            raise ValueError(
                f"{owner} has no field {name!r}. Choose from {known}; or add it with "
                "daskload.add_fields, and use the dataset that that returns."
            )
    return names


def members_without(segment: Segment, field: str) -> str:
    """Makes a sentence for an error, if only some members of a concatenation have the field."""
    lacking = [member.name for _, member in segment.members if field not in member.schema]
    if not 0 < len(lacking) < len(segment.members):
        return ""
    return f" {len(lacking):,} of its members lack that field, such as {lacking[0]}."


def field_type(segment: Segment, name: object) -> FieldType:
    """Looks up the type of a field that a user has named."""
    if not isinstance(name, str):
        raise TypeError(
            f"This takes a field's name, not a {type(name).__name__}. daskload.add_fields makes a "
            "field of an array."
        )
    chosen(segment.schema, name, but="", owner=segment.name)
    return segment.schema[name]


def as_table(rows: Rows, categories_of: CategoriesOf) -> pa.Table:
    columns = {ROW_ID: flat_array(rows.ids)}
    for name, column in rows.columns.items():
        if isinstance(column, Csr):
            offsets = flat_array(column.offsets)
            names = column_names(Field(name, column.type))
            for column_name, items in zip(names, column.with_values().arrays[1:], strict=True):
                columns[column_name] = pa.LargeListArray.from_arrays(
                    offsets, flat_array(np.asarray(items))
                )
        else:
            columns[name] = _as_arrow(name, column, categories_of)
    return pa.table(columns)


def _as_arrow(name: str, column: Column, categories_of: CategoriesOf) -> pa.Array:
    """Converts any column but a matrix."""
    type = column.type
    if isinstance(type, SequenceType):
        items = _as_arrow(name, Column(type.item_type, None, None, column.values), categories_of)
        return pa.LargeListArray.from_arrays(flat_array(np.asarray(column.offsets)), items)
    if isinstance(type, CategoryType):
        codes = np.asarray(column.values, np.int32)
        categories = narrowed(categories_of(name))
        return pa.DictionaryArray.from_arrays(
            pa.array(codes, mask=codes < 0), categories, ordered=type.is_ordered
        )
    return _plain(column)


def _plain(column: Column) -> pa.Array:
    """Converts a column of text, numbers, times or vectors to Arrow."""
    type = column.type
    if not isinstance(type, DenseType):
        return narrowed(strings_of(column))
    values = np.asarray(column.values).ravel()
    if type.is_time:
        time = pa.from_numpy_dtype(np.dtype(type.dtype))
        time = pa.timestamp(time.unit, type.timezone) if type.timezone else time
        return flat_array(values.astype(f"i{time.byte_width}")).view(time)
    items = flat_array(values)
    return items if type.width is None else pa.FixedSizeListArray.from_arrays(items, type.width)


def narrowed(strings: pa.Array) -> pa.Array:
    """Casts large strings to Arrow's usual strings, if they fit."""
    return strings.cast(pa.string()) if strings.nbytes < 2**31 else strings


class HasWidths:
    """Gives the widths of the rows that a dataset, a mixture or an encoder hands out."""

    _schema: Schema

    @property
    def n_features(self) -> int:
        """The number of columns of the features."""
        return self._schema.matrix(FEATURES).n_columns

    @property
    def n_labels(self) -> int | None:
        """The number of possible labels; None if there are no labels."""
        return n_labels_in(self._schema)
