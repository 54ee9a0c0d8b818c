"""The hashing trick, over column numbers."""

from dataclasses import dataclass

import numpy as np

from daskload.kernels.jit import kernel, u32
from daskload.kernels.murmur import absorbed, finished
from daskload.segments.axis import Axis
from daskload.segments.builtin import FEATURES, features_of
from daskload.step_kinds.base import Step
from daskload.support.arguments import flag, whole_number
from daskload.support.arrays import Array
from daskload.table.rows import Csr, Rows


@dataclass(frozen=True, eq=False)
class HashFeatures(Step):
    """Fold any number of features into `n_features`, summing those that collide.

    Column 17 goes where scikit-learn's `FeatureHasher` puts the feature named "17".

    Args:
        n_features: The number of columns of the result.
        alternate_sign: Negate about half of the features, so that collisions tend to cancel.
    """

    n_features: int = 2**20
    alternate_sign: bool = True

    def __post_init__(self) -> None:
        if whole_number("n_features", self.n_features, minimum=1) >= 2**63:
            raise ValueError(f"n_features must be under 2**63, not {self.n_features}.")
        flag("alternate_sign", self.alternate_sign)

    def _features_after(self, features: Axis) -> Axis:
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


@kernel
def _hash_numbers(numbers: Array, digits: Array, hashes: Array) -> None:
    """MurmurHash3 (32 bits, seed 0) of each number's decimal text."""
    for i in range(len(numbers)):
        rest, first = numbers[i], len(digits)
        while rest or first == len(digits):
            first -= 1
            digits[first], rest = 48 + rest % 10, rest // 10
        state = word = u32(0)
        for place in range(len(digits) - first):
            word = u32(word | digits[first + place] << u32(8 * (place % 4)))
            if place % 4 == 3:
                state, word = absorbed(state, word), u32(0)
        hashes[i] = finished(state, word, len(digits) - first)
