"""Finds principal components in one pass, from the Gram matrix of the sparse rows.

Centring would make the rows dense. So the means are taken out of the Gram matrix afterwards, and
out of each row's projection.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from daskload.core.arguments import whole_number
from daskload.core.arrays import Array, chunks_of
from daskload.core.builtin_fields import features_of
from daskload.core.errors import InputError
from daskload.core.jit import kernel, u64
from daskload.core.meaning import Axis
from daskload.core.rows import Column, Rows
from daskload.core.schema import DenseType
from daskload.steps.base import OWN_PASS, AddsField, float_values
from daskload.steps.passes import Passes
from daskload.steps.serialization import storable

MAX_FEATURES = 10_000  # whose Gram matrix takes 800 MB
_DENSE_SHARE = 0.2  # of the entries, above which a dense product is the quicker


@storable
@dataclass(frozen=True, eq=False)
class PCA(AddsField):
    """Add a float32 vector field with each row's first `n` principal components.

    The features stay. The field is what scikit-learn's `PCA` gives: centred, and not whitened. It
    takes up to 10,000 features, so put `HighlyVariable` or `SelectFeatures` before it.

    Args:
        n: The number of components.
        name: The name of the new field.

    Example:
        >>> fitted = steps.fit(dataset, [steps.PCA(1)])
        >>> daskload.Encoder(dataset, fitted)([{"a": 0, "b": 4}]).fields["pca"].round(1)
        array([[1.9]], dtype=float32)
    """

    n: int
    name: str = "pca"

    _needs = OWN_PASS

    def __post_init__(self) -> None:
        whole_number("n", self.n, minimum=1)
        self._check_name()

    @property
    def components(self) -> Array:
        """The fitted components, as `n` rows with a column for each feature."""
        return self._parts[1].T.copy()

    @property
    def explained_variance_ratio(self) -> Array:
        """Each fitted component's share of the features' variance."""
        return self._parts[2].copy()

    @property
    def _new_type(self) -> DenseType:
        return DenseType("float32", self.n)

    def _fitted_in(self, passes: Passes, features: Axis) -> Self:
        if not features.is_mixed or features.n_columns:  # a function's width is not known yet
            _check_width(self.n, features.n_columns)
        [rows] = passes(())
        totals = rows.add_up(_GramTotals, 8 * features.n_columns)
        _check_width(self.n, len(totals.sums))
        if totals.n_rows < max(self.n, 2):
            raise InputError(
                f"{self} needs at least {max(self.n, 2):,} rows, and has {totals.n_rows:,}. Ask "
                "for fewer components, or give more rows."
            )
        means = totals.sums / totals.n_rows
        weights, shares = _leading_components(totals, self.n)
        return replace(self, state=np.concatenate([means, weights.ravel(), shares]))

    def _apply(self, rows: Rows) -> Rows:
        features = features_of(rows)
        means, weights, _ = self._parts
        if len(means) != features.type.n_columns:
            raise self._other_width(len(means), features.type.n_columns)
        scores = (features.to_scipy() @ weights - self._projected_mean).astype(np.float32)
        return rows.with_column(self.name, Column(self._new_type, None, None, scores))

    @cached_property
    def _parts(self) -> tuple[Array, Array, Array]:
        """Cuts `state` into the means, the weights (features, n), and the shares of variance."""
        if self.state is None:
            raise InputError(f"{self} is not fitted. Use what steps.fit(dataset, recipe) returns.")
        width = (len(self.state) - self.n) // (self.n + 1)
        means, weights, shares = np.split(self.state, [width, len(self.state) - self.n])
        return means, weights.reshape(width, self.n), shares

    @cached_property
    def _projected_mean(self) -> Array:
        means, weights, _ = self._parts
        return np.asarray(means @ weights)


def _check_width(n_components: int, n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise InputError(
            f"PCA takes up to {MAX_FEATURES:,} features, and this data has {n_features:,}. Put "
            "steps.HighlyVariable(2000) or steps.SelectFeatures(top_k=2000) before it."
        )
    if n_features < n_components:
        raise InputError(
            f"PCA is to find {n_components:,} components, and this data has {n_features:,} "
            "features. Ask for fewer components, or keep more features."
        )


def _leading_components(totals: _GramTotals, n: int) -> tuple[Array, Array]:
    """Gives the components as columns, and their shares of the variance. `totals` is used up."""
    from scipy.linalg import eigh

    scatter, width = totals.gram, len(totals.sums)
    for span in chunks_of(width, 256):  # all at once would take as much memory again
        scatter[span] -= np.outer(totals.sums[span], totals.sums / totals.n_rows)
    whole = np.trace(scatter)
    variances, vectors = eigh(scatter.T, subset_by_index=(width - n, width - 1), overwrite_a=True)
    variances, vectors = np.maximum(variances[::-1], 0), vectors[:, ::-1]
    # Either sign is right. As in scikit-learn, the weight of greatest magnitude is positive.
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(n)])
    return vectors * signs, variances / (whole if whole > 0 else 1)


class _GramTotals:
    """The rows' number and sum, and the upper triangle of the sum of their outer products."""

    def __init__(self, n_samples: int, n_features: int) -> None:
        _check_width(1, n_features)
        self.n_rows = 0
        self.sums = np.zeros(n_features)
        self.gram = np.zeros((n_features, n_features))

    def add(self, rows: Rows, samples: Array) -> None:
        from scipy.linalg.blas import dsyrk
        from scipy.sparse import csr_array

        features, values = features_of(rows), float_values(rows).astype(np.float64)
        _require_finite(values, rows)
        indices, offsets = features.indices, features.offsets
        shape = len(rows), len(self.sums)
        self.n_rows += len(rows)
        self.sums += np.bincount(indices, values, len(self.sums))
        if len(values) > _DENSE_SHARE * shape[0] * shape[1]:
            dense = csr_array((values, indices, offsets), shape).toarray()
            dsyrk(1.0, dense.T, beta=1.0, c=self.gram.T, lower=True, overwrite_c=True)
            return
        entries = csr_array((np.arange(len(values)), indices, offsets), shape).tocsc()
        _add_products(
            offsets, indices, values, entries.indptr, entries.indices, entries.data, self.gram
        )

    def merge(self, other: _GramTotals) -> None:
        self.n_rows += other.n_rows
        self.sums += other.sums
        self.gram += other.gram


def _require_finite(values: Array, rows: Rows) -> None:
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row = np.searchsorted(features_of(rows).offsets, is_finite.argmin(), "right") - 1
        raise InputError(
            f"Row {rows.ids[row]} holds {values[is_finite.argmin()]}, and PCA needs finite values. "
            "Correct it in the source, or leave the row out with dataset.select."
        )


@kernel
def _add_products(
    offsets: Array,
    indices: Array,
    values: Array,
    column_offsets: Array,
    rows: Array,
    entries: Array,
    gram: Array,
) -> None:
    """Goes column by column, so that the one line of `gram` in use stays in the cache."""
    for column in range(len(gram)):
        line = gram[column]
        for place in range(column_offsets[column], column_offsets[column + 1]):
            first = entries[place]
            value = values[first]
            for i in range(first, offsets[rows[place] + 1]):
                line[u64(indices[u64(i)])] += value * values[u64(i)]
