"""Turns Arrow's columns into ours, for rows that no job has checked but that kernels will trust."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.categories import codes_of
from daskload.core.counting_sort import counting_sort
from daskload.core.errors import InputError
from daskload.core.rows import Column, Csr, text_of
from daskload.core.schema import Field, MatrixType, TextType, has_codes
from daskload.formats.entries import tidy_rows
from daskload.formats.source import Entries, FieldReader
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
    """Reads one field of a batch. `rows` are the numbers that its rows have in `file`."""
    name, type = field
    read_tidy = getattr(reader, "read_tidy", None)
    matrix: Csr | None = read_tidy(batch, rows.start, type) if read_tidy else None
    if matrix:
        return matrix
    found = reader.read(batch, rows.start)
    if isinstance(found, Entries):
        assert isinstance(type, MatrixType)
        return tidied(found, type, rows, f"{file}: the {name}", is_indicator)
    if isinstance(type, TextType):
        return text_of(found.data)
    values = codes_of(found.data, categories[name]) if has_codes(type) else found.data
    offsets = None
    if type.is_ragged:
        offsets = np.searchsorted(found.rows, np.arange(rows.start, rows.stop + 1))
    return Column(type, offsets, None, np.ascontiguousarray(values, type.value_dtype))


def tidied(entries: Entries, type: MatrixType, rows: range, what: str, is_indicator: bool) -> Csr:
    """Sorts entries into CSR rows and sums their repeats, as `convert` would."""
    if len(entries.columns) and entries.columns.max() >= type.n_columns:
        first = (entries.columns >= type.n_columns).argmax()
        raise InputError(
            f"{what} of row {entries.rows[first]} (counting from 0) reach column "
            f"{entries.columns[first]}, though the footers allow only {type.n_columns:,} columns. "
            "Give the width, as n_features, n_labels or a field's 'n_columns'."
        )
    bits = column_bits(type)
    own_rows = entries.rows - rows.start
    keys, words = (pooled(len(entries.rows), np.int64) for _ in range(2))
    offsets = counting_sort(own_rows << bits | entries.columns, own_rows, len(rows), keys)
    if entries.values is not None:
        counting_sort(entries.values.view(np.int64), own_rows, len(rows), words)
    return summed_rows(offsets, keys, words, type, rows, what, is_indicator)


def column_bits(type: MatrixType) -> int:
    return max(type.n_columns - 1, 1).bit_length()


def summed_rows(
    offsets: Array,
    keys: Array,
    words: Array,
    type: MatrixType,
    rows: range,
    what: str,
    is_indicator: bool,
) -> Csr:
    """Finishes `tidied`, in place, for entries that are already together by row.

    A key has a row's number above the column's bits, and a word has a 64-bit value's bits.
    """
    bits = column_bits(type)
    longest = int(np.diff(offsets).max(initial=0))
    spare_keys, spare_words = (pooled(longest, np.int64) for _ in range(2))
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
    if not type.has_values:
        return Csr(type, offsets, indices, None)
    with np.errstate(all="ignore"):  # a value may round to zero
        values = as_values(words[: offsets[-1]], type.dtype).astype(type.dtype)
    return Csr(type, offsets, indices, values)
