"""A set of source rows, a bit to a row: 9 MB for 74 million."""

from __future__ import annotations

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from daskload.core.arrays import Array
from daskload.core.bijection import Bijection

_CHUNK_ROWS = 2**20  # rows handled at once, so no step needs 8 bytes for every row


class Members:
    def __init__(self, bits: Array, n_source_rows: int) -> None:
        self._bits = bits
        self._n_source_rows = n_source_rows

    @classmethod
    def of_mask(cls, mask: Array) -> Members:
        return cls(np.packbits(mask, bitorder="little"), len(mask))

    @classmethod
    def everything(cls, n_source_rows: int) -> Members:
        return cls.of_mask(np.ones(n_source_rows, bool))

    @classmethod
    def of_rows(cls, rows: Array, n_source_rows: int) -> Members:
        mask = np.zeros(n_source_rows, bool)
        mask[rows] = True
        return cls.of_mask(mask)

    @classmethod
    def from_text(cls, text: str, n_source_rows: int) -> Members:
        return cls(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8), n_source_rows)

    def to_text(self) -> str:
        return base64.b64encode(zlib.compress(self._bits.data, 1)).decode()

    def mapped(self, bijection: Callable[[Array], Array]) -> Members:
        mask = np.zeros(self._n_source_rows, bool)
        for rows in self.chunks():
            mask[bijection(rows)] = True
        return Members.of_mask(mask)

    def at(self, ranks: Array) -> Array:
        """The members that have these places, which ascend, among all members."""
        found, n_before = [np.empty(0, np.int64)], 0
        for rows in self.chunks():
            first, stop = np.searchsorted(ranks, [n_before, n_before + len(rows)])
            found.append(rows[ranks[first:stop] - n_before])
            n_before += len(rows)
        return np.concatenate(found)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._bits.data).hexdigest()[:16]

    def __len__(self) -> int:
        return int(np.bitwise_count(self._bits).sum())

    def mask(self) -> Array:
        return np.unpackbits(self._bits, count=self._n_source_rows, bitorder="little").view(bool)

    def contains(self, source_rows: Array) -> Array:
        return ((self._bits[source_rows >> 3] >> (source_rows & 7)) & 1).astype(bool)  # type: ignore[no-any-return]

    def chunks(self) -> Iterator[Array]:
        """The members, ascending, some at a time."""
        for start in range(0, self._n_source_rows, _CHUNK_ROWS):
            bits = self._bits[start // 8 : (start + _CHUNK_ROWS) // 8]
            yield np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool)) + start

    def split(self, sizes: Sequence[int], seed: int) -> list[Members]:
        """Deal the members at random into pieces of exactly these sizes."""
        order, ends = Bijection(len(self), "split", seed, self.digest), np.cumsum(sizes)
        pieces = np.zeros(self._n_source_rows, np.min_scalar_type(len(sizes)))
        n_dealt = 0
        for rows in self.chunks():
            places = order.forward(np.arange(n_dealt, n_dealt + len(rows)))
            pieces[rows] = np.searchsorted(ends, places, side="right") + 1
            n_dealt += len(rows)
        return [Members.of_mask(pieces == number + 1) for number in range(len(sizes))]


def split_sizes(shares: Sequence[float], n_rows: int) -> list[int]:
    """Counts that sum to `n_rows` stay; fractions are rounded by largest remainder.

    >>> split_sizes([0.5, 0.25, 0.25], 10)
    [5, 3, 2]
    """
    given = np.asarray(shares)
    if given.ndim == 1 and given.dtype.kind in "iuf" and (given >= 0).all():
        if given.dtype.kind != "f" and given.sum() == n_rows:
            return list(given.tolist())
        if abs(given.sum() - 1) < 1e-6:
            exact = given / given.sum(dtype=float) * n_rows
            sizes = exact.astype(np.int64)
            sizes[np.argsort(sizes - exact, kind="stable")[: n_rows - sizes.sum()]] += 1
            return list(sizes.tolist())
    raise ValueError(
        f"split takes fractions that sum to 1, or counts that sum to {n_rows:,}; not {shares!r}."
    )
