"""A seeded permutation of range(size) that is computed, never tabulated.

It is a Feistel network over the fewest bits that hold `size`. A result that falls outside the
range is fed through again until it falls inside ("cycle walking"), which keeps it a bijection.

Stored datasets and checkpoints depend on every bit of it: docs/format.md specifies it, and it
must never change. That is also why shuffles use it and not NumPy's generators, whose streams may
differ between releases.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from daskload.core.arrays import Array
from daskload.core.jit import i64, inlined, kernel, u32, u64

_ROUNDS = 6
_MIN_BITS = 8  # narrower halves mix poorly


class Bijection:
    """The permutation of range(size) that `key`, some integers and words, chooses.

    >>> order = Bijection(5, 0, "example")
    >>> order.inverse(order.forward(np.arange(5))).tolist()
    [0, 1, 2, 3, 4]
    """

    def __init__(self, size: int, *key: int | str) -> None:
        digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
        self.size = size
        self._keys = tuple(np.frombuffer(digest, "<u4", _ROUNDS).tolist())
        self._bits = max((size - 1).bit_length(), _MIN_BITS)

    def forward(self, values: Array) -> Array:
        return self._apply(values, inverse=False)

    def inverse(self, values: Array) -> Array:
        return self._apply(values, inverse=True)

    def permutation(self) -> Array:
        return self.forward(np.arange(self.size))

    def _apply(self, values: Array, *, inverse: bool) -> Array:
        values = np.require(values, np.int64, ["C", "W"])  # so that one compiled form serves all
        result = np.empty(len(values), np.int64)
        scratch = np.empty((3, min(len(result), 2048)), np.uint32)
        _permute(values, result, self.size, self._bits, self._keys, inverse, *scratch)
        return result


@inlined
def _mix_into(target: Array, source: Array, key: int, bits: int) -> None:
    """One round over many values. It has no branches, so it becomes vector code."""
    own_key, shift = u32(key), u32((32 - bits) & 31)
    for i in range(min(len(target), len(source))):
        mixed = u32(u32(source[i] ^ own_key) * u32(0x9E3779B1))
        mixed = u32(u32(mixed ^ (mixed >> u32(15))) * u32(0x85EBCA6B))
        target[i] ^= mixed >> shift


@kernel
def _permute(
    values: Array,
    results: Array,
    size: int,
    bits: int,
    keys: tuple[int, ...],
    inverse: bool,
    places: Array,
    highs: Array,
    lows: Array,
) -> None:
    """A block at a time. The last three arrays are scratch space."""
    low_bits = bits // 2
    low_mask = (1 << low_bits) - 1
    for start in range(0, len(values), max(len(places), 1)):
        inputs, block = values[start : start + len(places)], results[start : start + len(places)]
        # Sorted input repeats itself, so only the first of a run takes the walk.
        n_walking, previous = u64(0), ~inputs[0]
        for i in range(len(inputs)):
            value = inputs[i]
            if value != previous:
                if u64(value) >= u64(size):  # its walk might never end
                    raise IndexError("a value lies outside the bijection's range")
                places[n_walking] = i
                highs[n_walking], lows[n_walking] = value >> low_bits, value & low_mask
                n_walking, previous = n_walking + u64(1), value
        has_runs, block[:] = n_walking < len(inputs), -1
        while n_walking:
            for step in range(_ROUNDS):
                number = _ROUNDS - 1 - step if inverse else step
                if number % 2:
                    _mix_into(lows[:n_walking], highs, keys[number], low_bits)
                else:
                    _mix_into(highs[:n_walking], lows, keys[number], bits - low_bits)
            n_outside = u64(0)
            for i in range(n_walking):
                place, high, low = places[i], highs[i], lows[i]
                block[place] = value = i64(high) << low_bits | i64(low)
                places[n_outside], highs[n_outside], lows[n_outside] = place, high, low
                n_outside += u64(value >= size)
            n_walking = n_outside
        for i in range(len(block) if has_runs else 0):
            block[i] = previous = previous if block[i] < 0 else block[i]


@dataclass(frozen=True, slots=True)
class RowOrder:
    """The map between source rows and positions. Rows are stored by ascending position."""

    kind: str  # "identity" or "feistel"
    seed: int | None = None

    def positions(self, source_rows: Array, n_rows: int) -> Array:
        if self.seed is None:
            return source_rows
        return Bijection(n_rows, "store", self.seed).forward(source_rows)

    def source_rows(self, positions: Array, n_rows: int) -> Array:
        if self.seed is None:
            return positions
        return Bijection(n_rows, "store", self.seed).inverse(positions)
