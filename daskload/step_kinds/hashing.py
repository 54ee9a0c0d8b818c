"""The hashing trick, over column numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskload.kernels.jit import inlined, kernel, u32
from daskload.segments.builtin import FEATURES, features_of
from daskload.segments.lineage import Lineage
from daskload.step_kinds.base import Step
from daskload.support.arguments import flag, whole_number
from daskload.support.arrays import Array
from daskload.table.rows import Csr, Rows


@dataclass(frozen=True, eq=False)
class HashFeatures(Step):
    """Fold any number of features into `n_features`, summing those that collide.

    Column 17 goes where scikit-learn's `FeatureHasher` puts the feature named "17".
    """

    n_features: int = 2**20
    alternate_sign: bool = True

    def __post_init__(self) -> None:
        whole_number("n_features", self.n_features, minimum=1)
        flag("alternate_sign", self.alternate_sign)

    def _features_after(self, features: Lineage) -> Lineage:
        signs = "signed" if self.alternate_sign else "unsigned"
        return features.mixed(self.n_features, f"hash {self.n_features} {signs}")

    def _apply(self, rows: Rows) -> Rows:
        from scipy.sparse import csr_array

        features = features_of(rows).with_values()
        hashes = np.empty(len(features.indices), np.int32)
        _hash_numbers(features.indices, np.empty(20, np.uint32), hashes)
        values = np.array(features.values)
        values *= np.where((hashes < 0) & self.alternate_sign, -1, 1)
        columns = np.abs(hashes, dtype=np.int64) % self.n_features
        matrix = csr_array(
            (values, columns, features.offsets.copy()), shape=(len(rows), self.n_features)
        )
        return rows.with_column(FEATURES, Csr.from_scipy(matrix))


@inlined
def _rotated(word: Any, bits: int) -> Any:
    return u32(word << u32(bits) | word >> u32(32 - bits))


@kernel
def _hash_numbers(numbers: Array, digits: Array, hashes: Array) -> None:
    """MurmurHash3 (32 bits, seed 0) of each number's decimal text."""
    for i in range(len(numbers)):
        rest, first = numbers[i], len(digits)
        while rest or first == len(digits):
            first -= 1
            digits[first], rest = 48 + rest % 10, rest // 10
        state = u32(0)
        for start in range(first, len(digits), 4):
            word = u32(0)
            for place in range(start, min(start + 4, len(digits))):
                word = u32(word | digits[place] << u32(8 * (place - start)))
            state = u32(state ^ _rotated(u32(word * u32(0xCC9E2D51)), 15) * u32(0x1B873593))
            if start + 4 <= len(digits):
                state = u32(_rotated(state, 13) * u32(5) + u32(0xE6546B64))
        state = u32(state ^ u32(len(digits) - first))
        state = u32((state ^ state >> u32(16)) * u32(0x85EBCA6B))
        state = u32((state ^ state >> u32(13)) * u32(0xC2B2AE35))
        hashes[i] = state ^ state >> u32(16)
