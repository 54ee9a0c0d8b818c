"""From Arrow's columns to ours. Nobody has checked these rows, and kernels will trust them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from daskload.core.arrays import pooled
from daskload.core.categories import codes_of
from daskload.core.counting_sort import counting_sort
from daskload.core.errors import InputError
from daskload.core.rows import Column, Csr, text_of
from daskload.core.schema import CategoryType, Field, MatrixType
from daskload.formats.entries import tidy_rows
from daskload.formats.source import Entries
from daskload.formats.tables.field_readers import FieldReader
from daskload.formats.text.numbers import as_values, explain_value_fault, value_rule


def read_column(
    field: Field,
    reader: FieldReader,
    batch: pa.RecordBatch,
    rows: range,
    file: str,
    categories: Mapping[str, pa.Array],
    *,
    is_indicator: bool,
) -> Column:
    """`rows` are the batch's, in its file."""
    name, type = field
    read_tidy = getattr(reader, "read_tidy", None)
    if read_tidy and (matrix := read_tidy(batch, rows.start, type)):
        return matrix  # type: ignore[no-any-return]
    found = reader.read(batch, rows.start)
    if isinstance(found, Entries):
        assert isinstance(type, MatrixType)
        return tidied(found, type, rows, f"{file}: the {name}", is_indicator)
    if isinstance(type, CategoryType):
        return Column(type, None, None, codes_of(found.data, categories[name]))
    if type.is_ragged:
        return text_of(found.data)
    return Column(type, None, None, np.ascontiguousarray(found.data, type.value_dtype))


def tidied(entries: Entries, type: MatrixType, rows: range, what: str, is_indicator: bool) -> Csr:
    """As `convert` would store them."""
    if len(entries.columns) and entries.columns.max() >= type.n_columns:
        first = (entries.columns >= type.n_columns).argmax()
        raise InputError(
            f"{what} of row {entries.rows[first]} (counting from 0) reach column "
            f"{entries.columns[first]}, though the footers allow only {type.n_columns:,} columns. "
            "Give the width, as n_features, n_labels or a field's 'n_columns'."
        )
    bits, own_rows = max(type.n_columns - 1, 1).bit_length(), entries.rows - rows.start
    keys, words, spare_keys, spare_words = (pooled(len(entries.rows), np.int64) for _ in range(4))
    offsets = counting_sort(own_rows << bits | entries.columns, own_rows, len(rows), keys)
    if entries.values is not None:
        counting_sort(entries.values.view(np.int64), own_rows, len(rows), words)
    rule = value_rule(type.dtype)
    fault, key = tidy_rows(
        offsets[1:], keys, words, spare_keys, spare_words, type.has_values, rule, is_indicator
    )
    if fault:
        row, column = divmod(key, 1 << bits)
        raise InputError(
            f"{what} of row {rows[row]} (counting from 0) hold column {column} more than once, and "
            f"the sum cannot be stored. {explain_value_fault(fault, type.dtype, is_indicator)}"
        )
    indices = (keys[: offsets[-1]] & (1 << bits) - 1).astype(type.index_dtype)
    with np.errstate(all="ignore"):  # a value may round to zero
        kept = as_values(words[: offsets[-1] * type.has_values], type.dtype).astype(type.dtype)
    return Csr(type, offsets, indices, kept if type.has_values else None)
