"""Fits a list of steps in as few passes as their statistics allow, and applies them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from daskload.segments.builtin import FEATURES, LABELS, column_names, features_of
from daskload.segments.interface import Segment
from daskload.segments.lineage import Lineage
from daskload.segments.stored.manifest import checksum
from daskload.step_kinds.base import COUNTS, LABEL_COUNTS, VALUES, Function, Step
from daskload.step_kinds.columns import DropRareLabels, DropRows
from daskload.step_kinds.expression import Expression
from daskload.step_kinds.hashing import HashFeatures
from daskload.step_kinds.row_sums import RowSums
from daskload.step_kinds.statistics import Stats
from daskload.step_kinds.variable_genes import HighlyVariable
from daskload.support.errors import InputError
from daskload.table.rows import Rows
from daskload.table.schema import Schema

UNEVEN_BLOCKS = "A function gave blocks of different widths or dtypes. It must treat all alike."


class Measure(Protocol):
    """Reads the data, and measures what some fitted steps make of it."""

    def stats(self, before: list[Step]) -> Stats: ...

    def expression(self, before: list[Step], by: str | None) -> Iterator[Expression]:
        """One for each value of the field `by`, or else one for all rows."""


def fit(steps: Sequence[Step], segment: Segment, measure: Measure | None = None) -> list[Step]:
    """Fitted steps are only checked against the segment's columns, and need no `measure`."""
    _refuse_taken_names(steps, segment.schema, segment.name)
    features, labels = map(segment.lineage, (FEATURES, LABELS))
    fitted: dict[int, Step] = {}
    stats, known = None, set[str]()
    for index in _fitting_order(steps):
        step = steps[index]._named(features)
        columns = labels if isinstance(step, DropRareLabels) else features
        _require_same_names(step, columns)
        if not step.is_fitted:
            assert measure is not None
            before = list(fitted.values())
            if isinstance(step, HighlyVariable):
                step = step._fitted_on(measure.expression(before, step.by), features.names)
            else:
                if stats is None or step._needs not in known:
                    stats, known = measure.stats(before), {COUNTS, VALUES, LABEL_COUNTS}
                step = step._fitted(stats)
            step = replace(step, _names_checksum=_checksum_of(columns.fitting_names()))
            if not np.any(np.asarray(step.state)):
                raise InputError(f"{step} would keep no columns. Loosen it.")
        # Statistics that still hold after a step, or follow from it, need no new pass.
        if stats is not None and known & (
            {LABEL_COUNTS} if isinstance(step, DropRareLabels) else {COUNTS}
        ):
            stats = step._carried(stats)
        known &= step._keeps
        is_width_known = not any(isinstance(earlier, Function) for earlier in steps[:index])
        if not isinstance(step, DropRareLabels):
            step = replace(step, _width=features.n_columns if is_width_known else None)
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
        if len(rows) == 0 and isinstance(step, Function):
            break
        width, rows = features_of(rows).type.n_columns, step._apply(rows)
        is_resized = isinstance(step, Function) and features_of(rows).type.n_columns != width
        keeps_columns &= not (is_resized or isinstance(step, HashFeatures))
    return rows, keeps_columns


def require_fitted(steps: Sequence[Step]) -> None:
    for step in steps:
        if not step.is_fitted:
            raise InputError(
                f"{step} is not fitted. Pass what steps.fit(dataset, recipe) returns, or the "
                ".steps of a transformed dataset."
            )
        if isinstance(step, Function):
            step.require_code()


def require_width(steps: Sequence[Step], n_columns: int) -> None:
    """That of the features which they were fitted on, even if they would take any."""
    first = next((step for step in steps if not isinstance(step, DropRareLabels)), None)
    if first and first._width is not None and first._width != n_columns:
        raise first._other_width(first._width, n_columns)


def new_fields(steps: Sequence[Step]) -> list[str]:
    return [step.name for step in steps if isinstance(step, RowSums)]


def _require_same_names(step: Step, columns: Lineage) -> None:
    if step._names_checksum is None:
        return
    if _checksum_of(columns.fitting_names()) in (None, step._names_checksum):
        return
    # Release 0.2 knew a transformed table's columns by their numbers, though they had names.
    if columns.is_transformed and _checksum_of(columns.numbers_as_names()) == step._names_checksum:
        return
    raise InputError(
        f"{step} was fitted on columns with other names, or in another order. Put them in that "
        "order first, with steps.SelectFeatures(names)."
    )


def _checksum_of(names: list[str] | None) -> int | None:
    return checksum(names) if names else None


def _refuse_taken_names(steps: Sequence[Step], schema: Schema, owner: str) -> None:
    taken = {name for field in schema for name in (field.name, *column_names(field))}
    for name in new_fields(steps):
        if name in taken:
            raise InputError(
                f"RowSums would add the field {name!r}, which {owner} or an earlier step has "
                "already. Give it another name, or leave the step out."
            )
        taken.add(name)


def _fitting_order(steps: Sequence[Step]) -> list[int]:
    """Label steps wait for the feature steps around them, to share their pass."""
    order, waiting = list[int](), list[int]()
    for index, step in enumerate(steps):
        if isinstance(step, DropRows):  # it depends on both, and both depend on it
            order, waiting = order + waiting, []
        (waiting if isinstance(step, DropRareLabels) else order).append(index)
    return order + waiting
