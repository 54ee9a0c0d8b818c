"""Fits a list of steps in as few passes as their statistics allow, and applies them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Protocol

import numpy as np

from daskload.core.builtin_fields import features_of
from daskload.core.errors import InputError
from daskload.core.meaning import Meaning
from daskload.core.rows import Rows
from daskload.core.schema import Schema
from daskload.steps.base import COUNTS, LABEL_COUNTS, OWN_PASS, VALUES, Function, Step
from daskload.steps.checks import (
    applied,
    checked,
    features_after,
    names_checksum,
    refuse_taken_names,
    require_fields,
    without_inputs,
)
from daskload.steps.columns import DropRareLabels, DropRows, HashFeatures, KeepsFeatures
from daskload.steps.field_fitting import FieldTotals, fit_on_fields
from daskload.steps.hold_out import Histories, HoldOut, hold_out_in, refuse_recoding_items
from daskload.steps.passes import Samples
from daskload.steps.statistics import Stats
from daskload.steps.value_step import with_float32_fields
from daskload.steps.variable_genes import HighlyVariable

logger = logging.getLogger("daskload")

UNEVEN_BLOCKS = "A function gave blocks of different widths or dtypes. It must treat all alike."


class Measure(Protocol):
    """Reads the data, and measures what some fitted steps make of it."""

    def stats(self, before: list[Step]) -> Stats: ...

    def samples(self, before: list[Step], by: Sequence[str]) -> Iterator[Samples]:
        """Yields the samples of these fields' values, in rounds; or else one of all rows."""

    def fields(self, plan: list[Step], n_categories: Mapping[str, int]) -> FieldTotals: ...

    def histories(self, step: HoldOut) -> Histories: ...


def fit(steps: Sequence[Step], meaning: Meaning, measure: Measure) -> list[Step]:
    """Fits the steps that need it on rows of this meaning, and checks the others against it."""
    steps = _fit_hold_out(steps, meaning, measure)
    checked(list(takewhile(attrgetter("is_fitted"), steps)), meaning)  # before any long pass
    refuse_taken_names(steps, meaning)
    require_fields(steps, meaning.schema, meaning.name)
    _refuse_changed_samples(steps)
    fitted = _fit_on_matrices(steps, meaning, measure)
    return checked(fit_on_fields(fitted, meaning, measure.fields), meaning)


def _fit_hold_out(steps: Sequence[Step], meaning: Meaning, measure: Measure) -> list[Step]:
    """Gives any `HoldOut` its number of labels, and counts the histories that are too short."""
    refuse_recoding_items(steps)
    steps = list(steps)
    for index, step in enumerate(steps):
        if isinstance(step, HoldOut):
            step._check(meaning, earlier=[applied(each) for each in steps[:index]])
            found = measure.histories(step)
            if found.n_too_short:
                rows = f"the {found.n_rows:,} rows of {meaning.name}"
                logger.warning(step._too_short(found, rows))
            steps[index] = step._for(meaning, found.largest_item)
    return steps


def _fit_on_matrices(steps: Sequence[Step], meaning: Meaning, measure: Measure) -> list[Step]:
    """Fits the steps on features and labels, none of which depends on a step on fields."""
    hold_out = hold_out_in(steps)
    features, labels = meaning.features, hold_out._labels(meaning) if hold_out else meaning.labels
    fitted: dict[int, Step] = {}
    stats: Stats | None = None
    known: set[str] = set()  # the kinds of statistics that `stats` still has right
    for index in _fitting_order(steps):
        step = steps[index]._named(features)
        if not step.is_fitted:
            before = step._measured_after(without_inputs(fitted.values()))
            if step._needs == OWN_PASS:
                step = step._fitted_in(partial(measure.samples, before), features)
            else:
                if stats is None or step._needs not in known:
                    stats = measure.stats(before)
                    known = {COUNTS, VALUES, LABEL_COUNTS}
                step = step._fitted(stats)
            columns = labels if isinstance(step, DropRareLabels) else features
            step = replace(step, _names_checksum=names_checksum(columns.fitting_names()))
            selects = isinstance(step, KeepsFeatures | DropRareLabels)
            if selects and not np.any(np.asarray(step.state)):
                raise InputError(f"{step} would keep no columns. Loosen it.")
        # Statistics that still hold after a step, or follow from it, need no new pass.
        changed = LABEL_COUNTS if isinstance(step, DropRareLabels) else COUNTS
        if stats is not None and changed in known:
            stats = step._carried(stats)
        known &= step._keeps
        features, labels = features_after(step, features), step._labels_after(labels)
        fitted[index] = step
    return [fitted.get(index, step) for index, step in enumerate(steps)]


def apply(steps: Sequence[Step], rows: Rows) -> tuple[Rows, bool]:
    """Applies the steps, and tells whether each feature is still one of the input's.

    A function that keeps the width is taken to keep the columns. None is given an empty block.
    """
    keeps_columns = True
    for step in steps:
        if len(rows) == 0 and isinstance(step, Function):
            break
        width = features_of(rows).type.n_columns
        rows = step._apply(rows)
        is_resized = isinstance(step, Function) and features_of(rows).type.n_columns != width
        if is_resized or isinstance(step, HashFeatures):
            keeps_columns = False
    return with_float32_fields(steps, rows), keeps_columns


def with_changed_fields(steps: Sequence[Step], schema: Schema) -> Schema:
    """Gives the fields that the steps act on the types that they have afterwards."""
    rows, _ = apply([step for step in steps if step._changed_fields], Rows.empty(schema))
    return rows.schema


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
    """Checks a matrix's width against the fitted one, even if the steps would take any."""
    first = next((step for step in steps if not isinstance(step, DropRareLabels)), None)
    if first and first._width is not None and first._width != n_columns:
        error = first._other_width(first._width, n_columns)
        if first._changed_fields:
            raise InputError(
                f"{error} steps.apply takes only the features, and skips steps on fields. To "
                "apply those, use daskload.Encoder(dataset, steps)."
            )
        raise error


def _refuse_changed_samples(steps: Sequence[Step]) -> None:
    """Refuses HighlyVariable after a step on its `by`, as it groups rows by the stored values."""
    changed: set[str] = set()
    for step in steps:
        by = step._by if isinstance(step, HighlyVariable) and not step.is_fitted else []
        for name in changed.intersection(by):
            raise InputError(
                f"{step} comes after a step that changes the field {name!r}. Put it first."
            )
        changed.update(step._changed_fields)


def _fitting_order(steps: Sequence[Step]) -> list[int]:
    """Puts steps on labels after the steps on features around them, so that they share a pass."""
    order: list[int] = []
    waiting: list[int] = []
    for index, step in enumerate(steps):
        if isinstance(step, DropRows | HoldOut):  # it depends on both, and both depend on it
            order += waiting
            waiting = []
        if isinstance(step, DropRareLabels):
            waiting.append(index)
        elif not step._changed_fields:
            order.append(index)
    return order + waiting
