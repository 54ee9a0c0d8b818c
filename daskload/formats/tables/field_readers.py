"""Reads an extra field from Arrow columns: numbers, vectors, times, categories or text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.categories import as_strings
from daskload.core.errors import InputError
from daskload.core.schema import CategoryType, DenseType, FieldType, TextType
from daskload.formats.entries import is_rounded
from daskload.formats.source import FieldReader, Values
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.matrices import (
    TableMatrix,
    as_floats,
    decoded,
    is_list,
    is_spark_vector,
    list_lengths,
)
from daskload.formats.tables.named_matrix import NamedMatrix, TokenReader
from daskload.formats.tables.spelling import Spelling
from daskload.formats.tables.tokens import first_not_text, holds_strings, spelled
from daskload.formats.text.cells import present

# The first row of a column that is not null, or no row.
Sample = Callable[[str], pa.Array]

_NO_VECTOR = (
    "Pad the lists, or keep them as they are with {'sequence': column}; or, if they hold indices, "
    "pass {'indices': ..., 'values': ...}."
)


def reader_for(spec: FieldSpec, file: str, sample: Sample, dtype: str | None) -> FieldReader:
    """Chooses a field's reader. `dtype` is for a matrix's values; None keeps what they have."""
    samples = {column: sample(column) for column in spec.columns}
    types = {column: first.type for column, first in samples.items()}
    if spec.is_hashed:
        return HashedMatrix.of(file, types, spec.read_options(dtype or "float32"), spec.hash)
    if spec.token_columns or (spec.form == "indices" and holds_strings(types[spec.columns[0]])):
        return _named_reader(spec, file, types, dtype)
    type = samples[spec.columns[0]].type
    form = spec.form or _form_of(type)
    if form == "indices" or (spec.form is None and is_spark_vector(type)):
        return _matrix_reader(spec, file, samples, dtype)
    if form == "text" and not pa.types.is_nested(type):
        return _Strings(file, spec.name, spec.columns, TextType())
    if form == "category" and not pa.types.is_nested(type):
        is_ordered = spec.is_ordered or (pa.types.is_dictionary(type) and type.ordered)
        shape = CategoryType(is_ordered=is_ordered)
        booleans = _boolean_categories(spec.categories)
        times = _time_categories(spec.categories, type)
        spelling = (spec.spellings or {}).get(spec.columns[0])
        return _Strings(file, spec.name, spec.columns, shape, booleans, times, spelling)
    if form == "time" and not pa.types.is_temporal(type):
        return _WrittenTimes.of(spec, file, type)
    if form in ("number", "dense", "time"):
        return _Numbers.of(spec, file, samples, is_vector=form == "dense")
    raise _unfit(file, spec, spec.columns[0], type)


def fill_for(type: FieldType, fill: float | None) -> float | None:
    """Returns what stands for a null in a field that is not ragged, or None if nothing can."""
    if isinstance(type, CategoryType):
        return -1
    return np.nan if fill is None and np.dtype(type.value_dtype).kind == "f" else fill


def no_null(name: str, type: FieldType, columns: tuple[str, ...]) -> str:
    """Words the advice for a null in a field that has no fill."""
    spec = {"number": columns[0]} if type.kind == "number" else {"dense": list(columns)}
    if isinstance(type, DenseType) and type.dtype.startswith("datetime"):
        fields = json.dumps({name: {"time": columns[0], "fill": 0}}, ensure_ascii=False)
        return (
            f"A time has no null. Say what stands for one, as in fields={fields}, where 0 is the "
            f"start of 1970; or read it as {{'category': {columns[0]!r}}}."
        )
    fields = json.dumps({name: spec | {"fill": 0}}, ensure_ascii=False)
    return f"A {type} has no null. Say what stands for one, as in fields={fields}."


def _form_of(type: pa.DataType) -> str:
    if is_list(type):
        return "dense"
    return "category" if pa.types.is_dictionary(type) or _is_string(type) else "number"


def _is_string(type: pa.DataType) -> bool:
    return bool(type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()))


def _unfit(file: str, spec: FieldSpec, column: str, type: pa.DataType) -> InputError:
    return InputError(
        f"{file}: the field {spec.name!r} cannot be made from the column {column!r}, which holds "
        f"{type}. A number needs numbers, booleans or times; a vector, numbers or lists of them; "
        "and {'category': column} or {'text': column}, strings or integers. Any list can be "
        "{'sequence': column} or {'indices': column}. Choose one that fits, or change the column."
    )


def _matrix_reader(
    spec: FieldSpec, file: str, samples: dict[str, pa.Array], dtype: str | None
) -> TableMatrix:
    options = spec.read_options(dtype or _own_dtype(spec, samples[spec.columns[-1]].type))
    if spec.form is None:  # Spark ML vectors
        return TableMatrix.find(file, samples, replace(options, columns=spec.columns))
    columns = dict(zip(("indices", "values"), spec.columns, strict=False))
    return TableMatrix.find(file, samples, replace(options, columns=columns))


def _named_reader(
    spec: FieldSpec, file: str, types: dict[str, pa.DataType], dtype: str | None
) -> NamedMatrix:
    if spec.n_columns is not None:
        raise InputError(
            f"{file}: the column {spec.columns[0]!r} holds strings, so the field {spec.name!r} has "
            "a column for each. Limit them with 'max_columns', or use 'hash' with 'n_columns'."
        )
    options = spec.read_options(dtype or "float32")
    return NamedMatrix.of([TokenReader.of(file, types, options, spec.vocabulary)], options.dtype)


def _own_dtype(spec: FieldSpec, type: pa.DataType) -> str:
    """Chooses the dtype that keeps a matrix's values, given the type of its last column."""
    type = type.field("values").type if is_spark_vector(type) else type
    type = type.value_type if is_list(type) else type
    has_only_indices = spec.form is not None and len(spec.columns) == 1
    if has_only_indices or type in (pa.float16(), pa.float32()):
        return "float32"
    return "int64" if pa.types.is_integer(type) else "float64"


@dataclass(frozen=True, slots=True)
class _Strings:
    """Reads text or categories."""

    file: str
    name: str
    columns: tuple[str, ...]
    shape: FieldType
    booleans: pa.Array | None = None  # the categories, if they spell true and false
    times: tuple[pa.Array, pa.Array] | None = None  # the categories as times, and as they are
    spelling: Spelling | None = None

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        column = batch[self.columns[0]]
        try:
            strings = as_strings(spelled(column, self.spelling))
        except pa.ArrowException as error:
            row = first_not_text(column)
            raise InputError(
                f"{self.file}, row {first_row + row} (counting from 0): the field {self.name!r} "
                f"cannot read the column {self.columns[0]!r} "
                f"as text: {error}. Save it as integers, or as strings in UTF-8."
            ) from None
        rows = np.arange(first_row, first_row + len(batch))
        if isinstance(self.shape, TextType):
            return Values(rows, strings.fill_null(""))
        if self.times is not None:
            return Values(rows, _same_times(column, *self.times).fill_null(strings))
        if self.booleans is not None:
            return Values(rows, _spelled_as(self.booleans, strings))
        is_declared = pa.types.is_dictionary(column.type)
        type = column.type.value_type if is_declared else column.type
        is_numeric = pa.types.is_integer(type) or pa.types.is_floating(type)
        declared = as_strings(column.dictionary) if is_declared else None
        return Values(rows, strings, declared, is_numeric)


def _boolean_categories(categories: pa.Array | None) -> pa.Array | None:
    if categories is None or not 0 < len(categories) <= 2:
        return None
    words = {category.lower() for category in categories.to_pylist()}
    return categories if len(words) == len(categories) and words <= {"true", "false"} else None


def _time_categories(
    categories: pa.Array | None, type: pa.DataType
) -> tuple[pa.Array, pa.Array] | None:
    """Reads known categories as times, if the column has those: their text depends on the unit."""
    if categories is not None and (pa.types.is_timestamp(type) or pa.types.is_date(type)):
        with suppress(pa.ArrowException):
            return categories.cast(pa.timestamp("ns", getattr(type, "tz", None))), categories
    return None


def _same_times(column: pa.Array, times: pa.Array, categories: pa.Array) -> pa.Array:
    import pyarrow.compute as pc  # slow to import

    return categories.take(pc.index_in(column.cast(times.type, safe=False), times))


def _spelled_as(booleans: pa.Array, strings: pa.Array) -> pa.Array:
    """Respells true and false as in `booleans`: pandas writes True, R TRUE and Arrow true."""
    import pyarrow.compute as pc  # slow to import

    places = pc.index_in(pc.ascii_lower(strings), pc.ascii_lower(booleans))
    return pc.coalesce(booleans.take(places), strings)


@dataclass(frozen=True, slots=True)
class _Numbers:
    """Reads a number, or a vector of columns side by side."""

    file: str
    name: str
    columns: tuple[str, ...]
    widths: tuple[int, ...]
    shape: DenseType
    fill: float | None
    null_cure: str | None = None

    @classmethod
    def of(
        cls, spec: FieldSpec, file: str, samples: dict[str, pa.Array], *, is_vector: bool
    ) -> _Numbers:
        dtypes, widths = [], []
        for column in spec.columns:
            type = samples[column].type
            has_lists = is_vector and is_list(type)
            type = type.value_type if has_lists else type
            dtype = dtype_of(type)
            if dtype is None or (is_vector and dtype.kind in "mM"):
                raise _unfit(file, spec, column, samples[column].type)
            width = _width_of(file, spec, column, samples[column]) if has_lists else 1
            dtypes.append(dtype)
            widths.append(width)
        common = np.result_type(*dtypes).name
        if spec.fill is not None and np.isnan(spec.fill) and np.dtype(common).kind in "biu":
            common = "float64"
        shape = DenseType(common, sum(widths) if is_vector else None, getattr(type, "tz", None))
        if len(widths) > 1:
            shape = replace(shape, components=_components(spec.aliases or spec.columns, widths))
        if spec.fill is not None and not can_hold(shape.value_dtype, spec.fill):
            raise InputError(
                f"{file}: the field {spec.name!r} is a {shape}, which cannot hold its fill of "
                f"{spec.fill}. Choose another fill."
            )
        return cls(file, spec.name, spec.columns, tuple(widths), shape, spec.fill, spec.null_cure)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        values = np.empty((len(batch), sum(self.widths)), self.shape.value_dtype)
        start = 0
        for column, width in zip(self.columns, self.widths, strict=True):
            values[:, start : start + width] = self._read(batch[column], column, width, first_row)
            start += width
        rows = np.arange(first_row, first_row + len(batch))
        return Values(rows, values.reshape(len(batch), *self.shape.value_shape))

    def _read(self, array: pa.Array, column: str, width: int, first_row: int) -> Array:
        def refuse(is_faulty: Array, problem: str) -> None:
            if is_faulty.any():
                row = first_row + int(is_faulty.reshape(len(array), -1).any(axis=1).argmax())
                raise InputError(
                    f"{self.file}, row {row} (counting from 0), column {column!r}: the field "
                    f"{self.name!r} {problem}"
                )

        has_list = np.ones(len(array), bool)
        if is_list(array.type):
            has_list = ~nulls_in(array)
            refuse(
                has_list & (list_lengths(array) != width),
                f"is a vector of {width}, as in the first row, and this list has another length. "
                f"{_NO_VECTOR}",
            )
        items = array.flatten() if is_list(array.type) else array
        try:
            numbers = numbers_of(items)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{self.file}, column {column!r}: the field {self.name!r} cannot hold a value: "
                f"{error}. Read it as {{'text': {column!r}}}."
            ) from None
        found = numbers.reshape(-1, width)
        is_null = nulls_in(items).reshape(-1, width)
        if not has_list.all():  # a null list takes a row of nulls, which is put in at the top
            places = np.where(has_list, np.cumsum(has_list), 0)
            found, is_null = (np.insert(a, 0, 1, axis=0)[places] for a in (found, is_null))
        values = found.astype(self.shape.value_dtype, copy=False)
        if found.dtype.kind in "iu" and values.dtype.kind == "f":
            refuse(
                is_rounded(found, values) & ~is_null,
                f"is a {self.shape}, in which this integer would not stay exact. Make the column a "
                "field of its own, and save it as integers in every file.",
            )
        minds_nulls = self.fill is not None or self.null_cure is not None
        if minds_nulls and values.dtype.kind == "f":  # as AnnData and NumPy write a null
            is_null = is_null | np.isnan(values)
        if not is_null.any():
            return values
        fill = fill_for(self.shape, self.fill)
        if self.fill is None and self.null_cure is not None:
            refuse(is_null, f"is null here. {self.null_cure}")
        if fill is None:
            refuse(is_null, f"is null here. {no_null(self.name, self.shape, self.columns)}")
        return np.where(is_null, np.array(fill, values.dtype), values)


def _components(columns: Sequence[str], widths: Sequence[int]) -> tuple[str, ...]:
    return tuple(
        column if width == 1 else f"{column}[{place}]"
        for column, width in zip(columns, widths, strict=True)
        for place in range(width)
    )


def dtype_of(type: pa.DataType) -> np.dtype[Any] | None:
    if pa.types.is_dictionary(type):
        return dtype_of(type.value_type)
    if pa.types.is_decimal(type):
        return np.dtype("float64" if type.scale > 0 else "int64")
    if pa.types.is_date(type):
        return np.dtype("M8[D]" if type == pa.date32() else "M8[ms]")
    if pa.types.is_timestamp(type) or pa.types.is_duration(type) or pa.types.is_time(type):
        return np.dtype(f"{'M' if pa.types.is_timestamp(type) else 'm'}8[{type.unit}]")
    if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type):
        return np.dtype(type.to_pandas_dtype())  # type: ignore[no-any-return]
    return None


def numbers_of(array: pa.Array) -> Array:
    """Converts to NumPy without rounding. A null becomes an arbitrary number."""
    array = decoded(array)
    if pa.types.is_null(array.type):
        return np.zeros(len(array))
    if pa.types.is_decimal(array.type):
        array = as_floats(array) if array.type.scale > 0 else array.cast(pa.int64())
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    if array.null_count and not pa.types.is_floating(array.type):  # or they would become floats
        array = array.fill_null(pa.scalar(0).cast(array.type))
    return np.asarray(array.to_numpy(zero_copy_only=False))


def nulls_in(array: pa.Array) -> Array:
    if array.null_count == 0:
        return np.zeros(len(array), bool)
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def _width_of(file: str, spec: FieldSpec, column: str, sample: pa.Array) -> int:
    width = getattr(sample.type, "list_size", None) or int(list_lengths(sample).sum())
    if width == 0:
        raise InputError(
            f"{file}: the field {spec.name!r} is a vector as long as the first list in the column "
            f"{column!r}, but that is empty, or all are null. {_NO_VECTOR}"
        )
    return width


def can_hold(dtype: str, number: float) -> bool:
    if np.dtype(dtype).kind == "f":
        return not float(np.finfo(dtype).max) < abs(number) < np.inf
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least <= number <= most and number == int(number)


@dataclass(frozen=True, slots=True)
class _WrittenTimes:
    """Reads times that are text, or numbers like 20260315, in a format that the user gives."""

    numbers: _Numbers
    format: str

    @classmethod
    def of(cls, spec: FieldSpec, file: str, type: pa.DataType) -> _WrittenTimes:
        column = spec.columns[0]
        if pa.types.is_nested(type):
            raise _unfit(file, spec, column, type)
        if spec.format is None:
            raise InputError(
                f"{file}: the field {spec.name!r} needs to know how the column {column!r} writes "
                f"its times. Give strptime's codes, as in {{'time': {column!r}, 'format': "
                "'%d/%m/%Y %H:%M'}."
            )
        samples = {column: pa.nulls(0, _time_type(spec.format))}
        return cls(_Numbers.of(spec, file, samples, is_vector=False), spec.format)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.numbers.columns

    @property
    def shape(self) -> DenseType:
        return self.numbers.shape

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        file, name, column = self.numbers.file, self.numbers.name, self.columns[0]
        texts = present(_Strings(file, name, self.columns, TextType()).read(batch, first_row).data)
        found = _parse_times(texts, self.format)
        is_faulty = nulls_in(found) & ~nulls_in(texts)
        if is_faulty.any():
            row = int(is_faulty.argmax())
            raise InputError(
                f"{file}, row {first_row + row} (counting from 0), column {column!r}: found "
                f"{texts[row].as_py()!r:.80}, which is no time in the format {self.format!r} of "
                f"the field {name!r}. Correct the format, or the row."
            )
        return self.numbers.read(pa.record_batch({column: found}), first_row)


def _time_type(format: str) -> pa.DataType:
    """Gives the type that times in a format of strptime's would have in ISO 8601."""
    codes = set(re.findall("%(.)", format))
    if "z" in codes:
        return pa.timestamp("us", "UTC")
    return pa.timestamp("us") if codes & set("HIMSfcXTRr") else pa.date32()


def _parse_times(texts: pa.Array, format: str) -> pa.Array:
    """Gives a null for each text that does not keep to the format."""
    import pyarrow.compute as pc  # slow to import

    type = _time_type(format)
    parsed_type = pa.timestamp("us", getattr(type, "tz", None))
    found = pc.strptime(texts, format, "us", error_is_null=True).cast(parsed_type)
    # Arrow is quick, but it has no %f, reads 31 February as 3 March, and 26 as a whole year.
    # So Python decides wherever one of those may have happened.
    local = found.cast(pa.timestamp("us"))
    is_doubtful = pc.or_(pc.less_equal(pc.day(local), 3), pc.less(pc.year(local), 1000))
    is_doubtful = is_doubtful.fill_null(True)
    doubtful = texts.filter(is_doubtful).unique().drop_null()
    checked = pa.array([_parse_time(text, format) for text in doubtful.to_pylist()], parsed_type)
    return pc.if_else(is_doubtful, checked.take(pc.index_in(texts, doubtful)), found).cast(type)


def _parse_time(text: str, format: str) -> datetime | None:
    try:
        return datetime.strptime(text, format)
    except ValueError:
        return None
