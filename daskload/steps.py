"""Preprocessing steps, for `daskload.transform`, a loader's `steps=`, or a matrix in memory.

A function from a CSR block to another is a step too.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from daskload.dataset.dataset import Dataset
from daskload.dataset.opening import view_of
from daskload.segments.builtin import FEATURES, features_of
from daskload.step_kinds import fitting, storing
from daskload.step_kinds.base import Step, Steps
from daskload.step_kinds.columns import DropRareLabels, DropRows, SelectFeatures
from daskload.step_kinds.hashing import HashFeatures
from daskload.step_kinds.row_sums import RowSums
from daskload.step_kinds.values import Binarize, Log1p, MaxAbsScale, Normalize, Tfidf, VarianceScale
from daskload.step_kinds.variable_genes import HighlyVariable
from daskload.storage.location import Url
from daskload.table.rows import Csr, Rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

__all__ = [
    "Binarize",
    "DropRareLabels",
    "DropRows",
    "HashFeatures",
    "HighlyVariable",
    "Log1p",
    "MaxAbsScale",
    "Normalize",
    "RowSums",
    "SelectFeatures",
    "Step",
    "Tfidf",
    "VarianceScale",
    "apply",
    "dumps",
    "fit",
    "loads",
]


def fit(
    dataset: Dataset | Url, recipe: Steps, *, scheduler: Any = None, progress: bool | None = None
) -> list[Step]:
    """The steps as `transform` would fit them on this dataset. Nothing is written.

    `scheduler` and `progress` are as in `convert`.
    """
    from daskload.jobs.stats import fit_steps
    from daskload.runtime.runner import running

    view, steps = view_of(dataset), storing.as_steps(recipe)
    title = f"fit {', '.join(map(repr, steps)):.300} on {view.segment.name}"
    with running(scheduler, title, progress=progress, source=view.segment.name) as runner:
        runner.backend.probe(view.landmarks)
        return fit_steps(steps, view, runner)


def apply(fitted: Steps, X: Any) -> csr_array[Any]:
    """A matrix through the fitted steps, in memory and without Dask or torch. X is not changed.

    It has the columns of the dataset that they were fitted on. Steps on rows, labels and fields
    are skipped, so the result has X's rows.

    Raises:
        InputError: A step is not fitted, or X has another width.
    """
    fitting.require_fitted(steps := storing.as_steps(fitted))
    fitting.require_width(steps, (matrix := Csr.copy_of(X, "X")).type.n_columns)
    steps = [step for step in steps if not isinstance(step, DropRows | DropRareLabels | RowSums)]
    rows = Rows(np.arange(len(matrix.offsets) - 1), {FEATURES: matrix})
    return features_of(fitting.apply(steps, rows)[0]).to_scipy()


def dumps(fitted: Steps) -> str:
    """Fitted steps as JSON, to keep beside a model. A function is refused."""
    fitting.require_fitted(steps := storing.as_steps(fitted))
    return storing.to_text(steps)


def loads(text: str | bytes) -> list[Step]:
    """The steps that `dumps` wrote, in this release or an earlier one."""
    return storing.from_text(text)


# A step that a user has pickled names the module where an earlier release defined it.
for _module in ("columns", "hashing", "values"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]
