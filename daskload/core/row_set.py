"""A set of source rows, a bit to a row: 9 MB for 74 million."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from daskload.core.arrays import Array, offsets_of
from daskload.core.bijection import Bijection
from daskload.core.digests import digest
from daskload.core.intrinsics import trailing_zeros
from daskload.core.jit import kernel, u64

_CHUNK_ROWS = 2**20  # rows handled at once, so no step needs 8 bytes for every row


class RowSet:
    def __init__(self, bits: Array, n_source_rows: int) -> None:
        self._bits = bits
        self._n_source_rows = n_source_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSet, (self._bits, self._n_source_rows)  # without what it has worked out

    @classmethod
    def everything(cls, n_source_rows: int) -> RowSet:
        bits = np.full(-(-n_source_rows // 8), 255, np.uint8)
        bits[-1:] >>= -n_source_rows % 8
        return cls(bits, n_source_rows)

    @classmethod
    def of_rows(cls, rows: Array, n_source_rows: int) -> RowSet:
        return cls.of_chunks([rows], n_source_rows)

    @classmethod
    def of_chunks(cls, chunks: Iterable[Array], n_source_rows: int) -> RowSet:
        bits = np.zeros(-(-n_source_rows // 8), np.uint8)
        for rows in chunks:
            _set_bits(bits, rows)
        return cls(bits, n_source_rows)

    @classmethod
    def of_pieces(
        cls, chunks: Iterable[tuple[Array, Array]], n_pieces: int, n_source_rows: int
    ) -> list[RowSet]:
        """Builds several sets at once. A chunk has some rows, and the number of each one's set."""
        pieces = np.zeros((n_pieces, -(-n_source_rows // 8)), np.uint8)
        for rows, numbers in chunks:
            _set_bits(pieces.ravel(), rows + 8 * pieces.shape[1] * numbers.astype(np.int64))
        return [cls(bits, n_source_rows) for bits in pieces]

    @classmethod
    def joined(cls, sets: Sequence[RowSet]) -> RowSet:
        """Joins the sets of sources that follow one another."""
        *firsts, n_source_rows = offsets_of([each._n_source_rows for each in sets]).tolist()
        pairs = zip(firsts, sets, strict=True)
        return cls.of_chunks((first + c for first, s in pairs for c in s.chunks()), n_source_rows)

    @classmethod
    def from_text(cls, text: str, n_source_rows: int) -> RowSet:
        return cls(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8), n_source_rows)

    def to_text(self) -> str:
        return base64.b64encode(zlib.compress(self._bits.data, 1)).decode()

    def mapped(self, bijection: Callable[[Array], Array]) -> RowSet:
        """Sends every member through a bijection of the source rows."""
        return RowSet.of_chunks(map(bijection, self.chunks()), self._n_source_rows)

    def within(self, first: int, n_source_rows: int) -> RowSet:
        """Takes the members among so many source rows from `first`, and numbers them from 0."""
        if n_source_rows == self._n_source_rows:
            return self
        bits = np.unpackbits(
            self._bits[first // 8 :], count=first % 8 + n_source_rows, bitorder="little"
        )
        return RowSet(np.packbits(bits[first % 8 :], bitorder="little"), n_source_rows)

    def insert(self, rows: Array) -> None:
        """Adds rows, while the set is being built: `ranks`, `at` and `digest` cache their work."""
        _set_bits(self._bits, rows)

    def without(self, other: RowSet) -> RowSet:
        return RowSet(self._bits & ~other._bits, self._n_source_rows)

    def united(self, other: RowSet) -> RowSet:
        return RowSet(self._bits | other._bits, self._n_source_rows)

    def shared(self, other: RowSet) -> RowSet:
        return RowSet(self._bits & other._bits, self._n_source_rows)

    def ranks(self, members: Array) -> Array:
        """Finds each member's place among all members, from 0."""
        if self._counts[-1] == self._n_source_rows:
            return members
        earlier_bits = self._words[members >> 6] & (1 << (members & 63).astype(np.uint64)) - 1
        return self._counts[members >> 6] + np.bitwise_count(earlier_bits)  # type: ignore[no-any-return]

    @cached_property
    def _words(self) -> Array:
        return np.pad(self._bits, (0, -len(self._bits) % 8)).view("<u8")

    @cached_property
    def _counts(self) -> Array:
        """The number of members before each word."""
        return offsets_of(np.bitwise_count(self._words))

    def spread(self, values_of: Callable[[Array], Array], dtype: Any) -> Iterator[Array]:
        """Yields a value for every source row, in chunks. One that is no member gets 0."""
        starts = range(0, self._n_source_rows, _CHUNK_ROWS)
        for start, rows in zip(starts, self.chunks(), strict=True):
            values = np.zeros(min(_CHUNK_ROWS, self._n_source_rows - start), dtype)
            values[rows - start] = values_of(rows)
            yield values

    def at(self, ranks: Array) -> Array:
        """Finds the members that have these places among all members."""
        if self._counts[-1] == self._n_source_rows or len(ranks) == 0:
            return ranks
        words = np.searchsorted(self._counts, ranks, "right") - 1
        found = ranks - self._counts[words]
        _find_bits(self._words, words, found)
        return found

    @cached_property
    def digest(self) -> str:
        return digest(self._bits.data)

    def __len__(self) -> int:
        return int(np.bitwise_count(self._bits).sum())

    def mask(self) -> Array:
        return np.unpackbits(self._bits, count=self._n_source_rows, bitorder="little").view(bool)

    def contains(self, source_rows: Array) -> Array:
        return ((self._bits[source_rows >> 3] >> (source_rows & 7)) & 1).astype(bool)  # type: ignore[no-any-return]

    def chunks(self) -> Iterator[Array]:
        """Yields the members in ascending order, a chunk at a time."""
        return map(self._chunk, range(0, self._n_source_rows, _CHUNK_ROWS))

    def _chunk(self, start: int) -> Array:
        bits = self._bits[start // 8 : (start + _CHUNK_ROWS) // 8]
        return np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool)) + start

    def split(self, sizes: Sequence[int], seed: int) -> list[RowSet]:
        """Deal the members at random into pieces of exactly these sizes."""
        order = Bijection(len(self), "split", seed, self.digest)
        ends = np.cumsum(sizes)
        return self.dealt(len(sizes), lambda r: np.searchsorted(ends, order.forward(r), "right"))

    def dealt(self, n_pieces: int, piece_of: Callable[[Array], Array]) -> list[RowSet]:
        """Deals the members into sets. `piece_of` gives each its set, by its rank."""
        chunks = ((rows, piece_of(self.ranks(rows))) for rows in self.chunks())
        return RowSet.of_pieces(chunks, n_pieces, self._n_source_rows)


@kernel
def _set_bits(bits: Array, places: Array) -> None:
    for place in places:
        bits[place >> 3] |= 1 << (place & 7)


@kernel
def _find_bits(words: Array, numbers: Array, places: Array) -> None:
    """Finds a set bit in each word. `places` comes with how many set bits to pass over."""
    for i in range(len(places)):
        word = words[numbers[i]]
        for _ in range(places[i]):
            word &= word - u64(1)
        places[i] = 64 * numbers[i] + trailing_zeros(word)


def split_sizes(shares: Sequence[float], n_rows: int) -> list[int]:
    """Counts that sum to `n_rows` stay; fractions are rounded by largest remainder.

    >>> split_sizes([0.5, 0.25, 0.25], 10)
    [5, 3, 2]
    """
    numbers = np.asarray(shares)
    if numbers.ndim == 1 and numbers.dtype.kind in "iuf" and (numbers >= 0).all():
        if numbers.dtype.kind != "f" and numbers.sum() == n_rows:
            return list(numbers.tolist())
        if abs(numbers.sum() - 1) < 1e-6:
            exact = numbers / numbers.sum(dtype=float) * n_rows
            sizes = exact.astype(np.int64)
            sizes[np.argsort(sizes - exact, kind="stable")[: n_rows - sizes.sum()]] += 1
            return list(sizes.tolist())
    raise ValueError(
        f"split takes fractions that sum to 1, or counts that sum to {n_rows:,}; not {shares!r}."
    )
