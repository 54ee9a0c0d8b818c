"""Fits a list of steps in as few passes as their statistics allow."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from daskload.segments.builtin import features_of
from daskload.segments.lineage import Lineage
from daskload.segments.stored.manifest import checksum
from daskload.step_kinds.base import COUNTS, LABEL_COUNTS, VALUES, Function, Step
from daskload.step_kinds.columns import DropRareLabels, DropRows
from daskload.step_kinds.hashing import HashFeatures
from daskload.step_kinds.statistics import Stats
from daskload.support.errors import InputError
from daskload.table.rows import Rows


def fit(
    steps: Sequence[Step],
    features: Lineage,
    labels: Lineage,
    measure: Callable[[list[Step]], Stats],
) -> list[Step]:
    """`measure` makes a pass: it gives the statistics of the data after some fitted steps."""
    fitted: dict[int, Step] = {}
    stats, known = None, set[str]()
    for index in _fitting_order(steps):
        step, names_checksum = steps[index]._named(features), None
        if not step.is_fitted or step._names_checksum is not None:
            names = (labels if isinstance(step, DropRareLabels) else features).fitting_names()
            names_checksum = checksum(names) if names else None
        if step._names_checksum is not None and names_checksum not in (None, step._names_checksum):
            raise InputError(
                f"{step} was fitted on columns with other names, or in another order. Put them in "
                "that order first, with steps.SelectFeatures(names)."
            )
        if not step.is_fitted:
            if stats is None or step._needs not in known:
                stats, known = measure(list(fitted.values())), {COUNTS, VALUES, LABEL_COUNTS}
            step = replace(step._fitted(stats), _names_checksum=names_checksum)
            if not np.any(np.asarray(step.state)):
                raise InputError(f"{step} would keep no columns. Loosen it.")
        # Statistics that still hold after a step, or follow from it, need no new pass.
        if stats is not None and known & (
            {LABEL_COUNTS} if isinstance(step, DropRareLabels) else {COUNTS}
        ):
            stats = step._carried(stats)
        known &= step._keeps
        if isinstance(step, Function):  # it may change the columns
            features = features.mixed(features.n_columns)
        features, labels = step._features_after(features), step._labels_after(labels)
        fitted[index] = step
    return [fitted[index] for index in range(len(steps))]


def apply(steps: Sequence[Step], rows: Rows) -> tuple[Rows, bool]:
    """Also says whether each feature is still one of the input's. A function that keeps the
    width is taken to keep the columns, and none is ever given an empty block."""
    keeps_columns = True
    for step in steps:
        if len(rows) == 0:
            break
        width, rows = features_of(rows).type.n_columns, step._apply(rows)
        is_resized = isinstance(step, Function) and features_of(rows).type.n_columns != width
        keeps_columns &= not (is_resized or isinstance(step, HashFeatures))
    return rows, keeps_columns


def _fitting_order(steps: Sequence[Step]) -> list[int]:
    """Label steps wait for the feature steps around them, to share their pass."""
    order, waiting = list[int](), list[int]()
    for index, step in enumerate(steps):
        if isinstance(step, DropRows):  # it depends on both, and both depend on it
            order, waiting = order + waiting, []
        (waiting if isinstance(step, DropRareLabels) else order).append(index)
    return order + waiting
