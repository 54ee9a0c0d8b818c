"""Hashes a row's strings, integers and lists of them into one sparse row.

The hash is the one that scikit-learn's FeatureHasher gives to `column=value`, and that its
HashingVectorizer gives to a word.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, chunks_of, pooled
from daskload.core.categories import as_strings
from daskload.core.errors import InputError
from daskload.core.intrinsics import absorbed, finished, load_byte, load_uint32
from daskload.core.jit import i32, i64, inlined, kernel, u32, u64
from daskload.core.rows import Csr, large_strings
from daskload.core.schema import MatrixType
from daskload.formats.entries import checked
from daskload.formats.source import Entries, ReadOptions, Shape
from daskload.formats.tables.column_choice import Hash
from daskload.formats.tables.matrices import decoded, is_text, row_place
from daskload.formats.tables.tokens import Tokens, holds_tokens, spelled

_NOTHING = -1  # the column of a null or empty token
_CHUNK_TOKENS = 2**16  # hashed a column at a time, then sorted a row at a time, in the cache


@dataclass(frozen=True)
class HashedMatrix:
    """Reads a matrix that counts the tokens of some columns, by their hash."""

    file_name: str
    options: ReadOptions
    hash: Hash
    list_columns: tuple[str, ...] = ()  # those with any number of tokens in a cell

    @classmethod
    def of(
        cls, file_name: str, types: Mapping[str, pa.DataType], options: ReadOptions, hash: Hash
    ) -> HashedMatrix:
        typed = [name for name in hash.names if name not in (options.spellings or {})]
        unfit = next((name for name in typed if not holds_tokens(types[name])), None)
        if unfit:
            raise InputError(
                f"{file_name}: column {unfit!r} holds {types[unfit]}. A hash takes strings, "
                "integers and dates, lists of them, and maps from them to numbers. Leave the "
                "column out of the hash; a number can stand beside it in columns=, or be a field."
            )
        lists = tuple(name for name in hash.names if pa.types.is_nested(types[name]))
        return cls(file_name, options, hash, () if hash.cut.ngrams else lists)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.hash.names

    @property
    def shape(self) -> Shape:
        """A field's carries a checksum, to tell it from other hashes. Features have their axis."""
        described = str(self.hash.under(self.options.aliases)).encode()
        checksum = zlib.crc32(described) if self.options.field else None
        return Shape(self.hash.n_columns, names_checksum=checksum, dtype=self.options.dtype)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        return Entries.joined([self._entries(batch[c], c, first_row) for c in self.columns])

    def read_tidy(self, batch: pa.RecordBatch, first_row: int, type: MatrixType) -> Csr | None:
        """Hashes straight into CSR rows. Returns None unless each cell is one token."""
        has_lists = any(pa.types.is_nested(batch[name].type) for name in self.columns)
        if has_lists or self.hash.cut.splits:
            return None
        rows = np.arange(len(batch))
        n_names = len(self.columns)
        tokens = [self._tokens(batch[name], name, first_row + rows) for name in self.columns]
        offsets = np.zeros(len(batch) + 1, np.int64)
        indices = pooled(len(batch) * n_names, type.index_dtype)
        counts = pooled(len(batch) * n_names, type.dtype)
        for span in chunks_of(len(batch), _CHUNK_TOKENS // n_names + 1):
            block = np.empty((span.stop - span.start, n_names), np.int32)
            for place, each in enumerate(tokens):
                each.hash(span, self.hash.n_columns, block, place)
            block.sort()
            _count_columns(block, offsets[span.start :], indices, counts)
        return Csr(type, offsets, indices[: offsets[-1]], counts[: offsets[-1]])

    def read_cells(self, cells: pa.Array, type: MatrixType) -> Csr:
        """Does as `read_tidy`, for large strings that lie row after row, as records' do."""
        tokens = _Buffers.of("", cells)
        prefixes = self._prefixes
        block = np.empty((len(cells) // len(self.columns), len(self.columns)), np.int32)
        text = tokens.text.ctypes.data
        _hash_cells(prefixes.text, prefixes.offsets, text, tokens.offsets, type.n_columns, block)
        block.sort()
        offsets = np.zeros(len(block) + 1, np.int64)
        indices = np.empty(block.size, type.index_dtype)
        counts = np.empty(block.size, type.dtype)
        _count_columns(block, offsets, indices, counts)
        return Csr(type, offsets, indices[: offsets[-1]], counts[: offsets[-1]])

    @cached_property
    def _prefixes(self) -> _Buffers:
        return _Buffers.of("", large_strings([each.encode() for each in self._prefix_of.values()]))

    @cached_property
    def _prefix_of(self) -> dict[str, str]:
        return dict(zip(self.columns, self.hash.under(self.options.aliases).prefixes, strict=True))

    def _entries(self, array: pa.Array, name: str, first_row: int) -> Entries:
        tokens = Tokens.of(array, first_row)
        if self.hash.cut.splits:
            tokens = tokens.as_text(lambda row: self._place(row, name)).split(self.hash.cut)
        rows, items, weights = tokens
        columns = np.empty((len(rows), 1), np.int32)
        self._tokens(items, name, rows).hash(slice(0, len(rows)), self.hash.n_columns, columns, 0)
        values = np.ones(len(rows), bool) if weights is None else weights
        entries = Entries(rows, columns[:, 0], values)
        entries = entries.where((entries.columns != _NOTHING) & (values != 0))
        return checked(entries, self.options, lambda row, _: self._place(row, name))

    def _tokens(self, array: pa.Array, name: str, rows: Array) -> _Buffers:
        array = decoded(array)
        if not self.hash.cut.splits:
            array = spelled(array, (self.options.spellings or {}).get(name))
        if pa.types.is_floating(array.type):  # pandas' integers, where some are null
            self._require_whole(array.to_numpy(zero_copy_only=False), name, rows)
        array = array if is_text(array.type) else as_strings(array)
        return _Buffers.of(self._prefix_of[name], array)

    def _require_whole(self, numbers: Array, name: str, rows: Array) -> None:
        bits = np.finfo(numbers.dtype).nmant + 1  # from there on, it may have been rounded
        is_exact = (numbers == np.floor(numbers)) & (abs(numbers) < 2**bits)
        is_faulty = ~is_exact & ~np.isnan(numbers)
        if is_faulty.any():
            raise InputError(
                f"{self._place(rows[is_faulty.argmax()], name)}: found {numbers[is_faulty][0]}, "
                f"and a float is hashed only if it is exactly an integer, below 2^{bits}. Save the "
                "column as integers or strings; or take it out of the hash, to keep it as a number."
            )

    def _place(self, row: int, name: str) -> str:
        return row_place(self.file_name, row, name, self.options)


class _Buffers(NamedTuple):
    """The buffers of an Arrow array of strings, and the prefix that is hashed before each."""

    prefix: Array
    text: Array
    offsets: Array

    @classmethod
    def of(cls, prefix: str, strings: pa.Array) -> _Buffers:
        if strings.type not in (pa.string(), pa.binary(), pa.large_string()):
            strings = strings.cast(pa.large_binary())
        if strings.null_count:  # Arrow lets a null keep some bytes
            strings = strings.fill_null(pa.scalar("").cast(strings.type))
        _, offsets, text = strings.buffers()
        dtype = np.int32 if strings.type in (pa.string(), pa.binary()) else np.int64
        n_bytes = np.dtype(dtype).itemsize
        return cls(
            np.frombuffer(prefix.encode(), np.uint8),
            np.frombuffer(text or b"", np.uint8),
            np.frombuffer(offsets or bytes(8), dtype, len(strings) + 1, n_bytes * strings.offset),
        )

    def hash(self, span: slice, n_columns: int, block: Array, place: int) -> None:
        offsets = self.offsets[span.start : span.stop + 1]
        _hash_tokens(self.prefix, self.text.ctypes.data, offsets, n_columns, block, place)


@inlined
def _fed(state: Any, pending: Any, n_bits: int, address: int, stop: int) -> tuple[Any, Any, int]:
    """Feeds bytes to the hash. `pending` holds the `n_bits` that do not fill a word yet."""
    while address + 4 <= stop:
        pending |= u64(load_uint32(address)) << u64(n_bits)
        state, pending, address = absorbed(state, pending), pending >> u64(32), address + 4
    while address < stop:
        pending |= u64(load_byte(address)) << u64(n_bits)
        n_bits, address = n_bits + 8, address + 1
    if n_bits >= 32:
        return absorbed(state, pending), pending >> u64(32), n_bits - 32
    return state, pending, n_bits


@kernel
def _hash_tokens(
    prefix: Array, text: int, offsets: Array, n_columns: int, block: Array, place: int
) -> None:
    _hash_column(prefix, text, offsets, 1, n_columns, block, place)


@kernel
def _hash_cells(
    prefixes: Array, prefix_offsets: Array, text: int, offsets: Array, n_columns: int, block: Array
) -> None:
    n_names = block.shape[1]
    for place in range(n_names):
        prefix = prefixes[prefix_offsets[place] : prefix_offsets[place + 1]]
        _hash_column(prefix, text, offsets[place:], n_names, n_columns, block, place)


@inlined
def _hash_column(
    prefix: Array, text: int, offsets: Array, step: int, n_columns: int, block: Array, place: int
) -> None:
    """Fills a column of the block. Its tokens are every `step`-th of those in `offsets`."""
    first = i64(prefix.ctypes.data)
    state, pending, n_bits = _fed(u32(0), u64(0), 0, first, first + len(prefix))
    for row in range(len(block)):
        start, stop = text + offsets[u64(row * step)], text + offsets[u64(row * step + 1)]
        last_state, tail, _ = _fed(state, pending, n_bits, start, stop)
        hash = i64(i32(finished(last_state, tail, len(prefix) + stop - start)))
        block[row, place] = u32(abs(hash)) % u32(n_columns) if stop > start else _NOTHING


@kernel
def _count_columns(block: Array, offsets: Array, indices: Array, counts: Array) -> None:
    """Appends sorted rows to a matrix, with each column once."""
    n_entries = offsets[0]
    for row in range(len(block)):
        previous = _NOTHING
        for column in block[row]:
            if column != previous:
                indices[u64(n_entries)], counts[u64(n_entries)] = column, 1
                n_entries, previous = n_entries + 1, column
            elif column != _NOTHING:
                counts[u64(n_entries - 1)] += 1
        offsets[row + 1] = n_entries
