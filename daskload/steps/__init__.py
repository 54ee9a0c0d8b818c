"""Preprocessing steps, for `daskload.transform`, a loader's `steps=`, or a matrix in memory.

A function from a CSR block to another is a step too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from daskload.core.builtin_fields import FEATURES, features_of
from daskload.core.compatibility import MismatchError
from daskload.core.errors import InputError
from daskload.core.meaning import Axis, Meaning
from daskload.core.rows import Csr, Rows
from daskload.core.schema import Schema
from daskload.formats.arrays import column_names_of
from daskload.jobs.api import fit
from daskload.steps import fitting, serialization
from daskload.steps.base import AddsField, Step, Steps
from daskload.steps.categories import DropRareCategories
from daskload.steps.checks import checked
from daskload.steps.columns import DropRareLabels, DropRows, HashFeatures, SelectFeatures
from daskload.steps.hold_out import HoldOut
from daskload.steps.pca import PCA
from daskload.steps.row_sums import RowSums
from daskload.steps.values import (
    Binarize,
    Clip,
    Log1p,
    MaxAbsScale,
    Normalize,
    Standardize,
    Tfidf,
    VarianceScale,
)
from daskload.steps.variable_genes import HighlyVariable

if TYPE_CHECKING:
    from scipy.sparse import csr_array

__all__ = [
    "PCA",
    "Binarize",
    "Clip",
    "DropRareCategories",
    "DropRareLabels",
    "DropRows",
    "HashFeatures",
    "HighlyVariable",
    "HoldOut",
    "Log1p",
    "MaxAbsScale",
    "Normalize",
    "RowSums",
    "SelectFeatures",
    "Standardize",
    "Step",
    "Tfidf",
    "VarianceScale",
    "apply",
    "dumps",
    "fit",
    "loads",
]


def apply(fitted: Steps, X: Any) -> csr_array[Any]:
    """Apply fitted steps to a matrix in memory, and return a new CSR array.

    It imports neither Dask nor torch. Steps on rows, labels and fields are skipped, so the result
    has as many rows as `X`. A `daskload.Encoder` applies those on fields too, and adds the fields
    of `PCA` and `RowSums`.

    Args:
        fitted: What `fit` or `loads` returned.
        X: A SciPy or NumPy matrix, or a DataFrame, with the columns of the dataset that the steps
            were fitted on. For raw records, use a `daskload.Encoder`.

    Raises:
        InputError: A step is not fitted, or `X` has another width or other column names.

    Example:
        >>> fitted = steps.fit(dataset, [steps.MaxAbsScale()])
        >>> steps.apply(fitted, np.array([[1.0, 1.0]])).toarray().tolist()
        [[0.5, 0.25]]
    """
    steps = serialization.as_steps(fitted)
    fitting.require_fitted(steps)
    steps = [step for step in steps if not isinstance(step, HoldOut)]
    matrix = Csr.copy_of(X, "X")
    if all(step._changed_fields or isinstance(step, DropRareLabels) for step in steps):
        fitting.require_width(steps, matrix.type.n_columns)  # perhaps X was meant for a field
    steps = [step for step in steps if not step._changed_fields]
    steps = _for_columns(steps, column_names_of(X), matrix)
    steps = [step for step in steps if not isinstance(step, DropRows | DropRareLabels | AddsField)]
    rows = Rows(np.arange(len(matrix.offsets) - 1), {FEATURES: matrix})
    return features_of(fitting.apply(steps, rows)[0]).to_scipy()


def _for_columns(steps: list[Step], names: list[str] | None, matrix: Csr) -> list[Step]:
    """Checks what a matrix can show, which is its width, and the names if it was a DataFrame."""
    expected = steps[0]._input if steps else None
    if names is None or (expected is not None and not expected.features.names):
        fitting.require_width(steps, matrix.type.n_columns)
        return steps
    schema, features = Schema.of([(FEATURES, matrix.type)]), Axis(len(names), names)
    earlier = expected.steps if expected else ()
    try:
        return checked(steps, Meaning("X", schema, features, Axis(0), earlier))
    except MismatchError as error:
        raise InputError(
            f"{error} For a table in memory, daskload.Encoder(other, steps) does the same."
        ) from None


def dumps(fitted: Steps) -> str:
    """Turn fitted steps into JSON text, to keep beside a model.

    Args:
        fitted: What `fit` returned. A function among the steps is refused, as code is not stored.

    Example:
        >>> text = steps.dumps(steps.fit(dataset, [steps.Tfidf()]))
        >>> steps.loads(text)
        [Tfidf(norm='l2', smooth_idf=True, sublinear_tf=False)]
    """
    steps = serialization.as_steps(fitted)
    fitting.require_fitted(steps)
    return serialization.to_text(steps)


def loads(text: str | bytes) -> list[Step]:
    """Turn JSON back into a list of fitted steps.

    Args:
        text: What `dumps` returned, in this release or an earlier one.
    """
    return serialization.from_text(text)
