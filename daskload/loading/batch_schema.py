"""Selects the fields that a loader reads, and applies its steps to each block."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS, label_type, matrix_names
from daskload.core.errors import InputError
from daskload.core.gather import Selection
from daskload.core.meaning import Axis, for_every_column
from daskload.core.rows import Rows
from daskload.core.schema import Schema
from daskload.dataset.fields import FieldInfo, chosen, described
from daskload.dataset.mixture import Mixture
from daskload.steps.base import AddsField, Function, Step, Steps
from daskload.steps.checks import (
    axes_after,
    categories_after,
    checked,
    new_fields,
    refuse_repeating,
    refuse_taken_names,
    require_fields,
    without_inputs,
)
from daskload.steps.columns import DropRows
from daskload.steps.fitting import UNEVEN_BLOCKS, apply, require_fitted
from daskload.steps.hold_out import hold_out_in, sequences_read_by
from daskload.steps.serialization import as_steps

logger = logging.getLogger("daskload")


class BatchSchema:
    """The fields of a loader's rows before and after its steps.

    Steps apply to batches, after the shuffle. So they change no order, buffer or cache.

    Attributes:
        stored: The fields that are read.
        delivered: Those that a batch has.
    """

    def __init__(
        self, mixture: Mixture, fields: str | Iterable[str] | None, steps: Steps | None
    ) -> None:
        self._mixture = mixture
        segment = mixture._segment
        self._steps = [] if steps is None else _for_loading(as_steps(steps))
        whole = segment.schema
        made = new_fields(self._steps).items()
        extra = chosen(Schema.of([*whole, *made]), fields, but="text", owner=segment.name)
        self._untold = hold_out_in(self._steps)  # until its short histories have been logged
        self._names = ([FEATURES, LABELS] if self._untold else matrix_names(whole)) + extra
        read = [*self._names, *sequences_read_by(self._steps, whole), MISSED_LABELS]
        self.stored = whole.only(name for name in read if name in whole)
        self.delivered = self.stored
        self._keeps_columns = True
        if self._steps:
            meaning = segment.meaning(self.stored.names)
            refuse_taken_names(self._steps, meaning)
            require_fields(self._steps, whole, segment.name)
            if self._untold:
                self._untold._check(replace(meaning, schema=whole))
            refuse_repeating(self._steps, meaning)
            self._steps = without_inputs(checked(self._steps, replace(meaning, schema=self.stored)))
            self._steps = [step for step in self._steps if not _adds_only_others(step, extra)]
            sample, self._keeps_columns = self._after_steps(self._sample())
            self.delivered = sample.schema

    def apply_steps(self, rows: Selection) -> Selection:
        if not self._steps:
            return rows
        if len(rows) == 0:
            return Selection.of([Rows.empty(self.delivered)])
        before = rows.take()
        self._tell_of_short_histories(before)
        after, _ = self._after_steps(before)
        if after.matrix(FEATURES).type != self.delivered[FEATURES]:
            raise InputError(UNEVEN_BLOCKS)
        return Selection.of([after])

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        """The features and the labels, after the steps."""
        segment = self._mixture._segment
        features, labels = segment.axis(FEATURES), segment.axis(LABELS)
        if hold_out := hold_out_in(self._steps):
            labels = hold_out._labels(segment.meaning([hold_out.field]))
        return axes_after(self._steps, features, labels, keeps_columns=self._keeps_columns)

    @cached_property
    def fields(self) -> Mapping[str, FieldInfo]:
        return described(self.delivered, self._categories)

    def _categories(self, field: str) -> pa.Array:
        return categories_after(self._steps, field, self._mixture._segment.categories(field))

    def _tell_of_short_histories(self, rows: Rows) -> None:
        """Logs the first that it meets. Counting all would take a pass, as `steps.fit` makes."""
        step = self._untold
        if step is None:
            return
        found = step._histories(rows)
        if found.n_too_short:
            self._untold = None
            told = step._too_short(found, f"some {found.n_rows:,} rows that a loader has read")
            logger.warning("%s steps.fit counts them all.", told)

    def _after_steps(self, rows: Rows) -> tuple[Rows, bool]:
        after, keeps_columns = apply(self._steps, rows)
        missed = [MISSED_LABELS] if MISSED_LABELS in after.columns else []
        return after.only(self._names + missed), keeps_columns

    def _sample(self) -> Rows:
        """Reads rows to try any function on, since only that shows the type of its result."""
        views, joined = self._mixture._views, self._mixture._joined
        if any(isinstance(step, Function) for step in self._steps):
            wholes = [view.whole for view in views]  # in case no row has been chosen
            for number, view in chain(enumerate(views), enumerate(wholes)):
                if view.n_rows:
                    names = joined.held(number, self.stored.names) if joined else self.stored.names
                    rows = view.reader(names)(view.groups[0])
                    return joined.adapted(number, rows, self.stored.names) if joined else rows
        return Rows.empty(self.stored)


class DescribesBatches:
    """Gives every loader the properties that describe its batches, after its steps."""

    _batch_schema: BatchSchema

    @property
    def n_features(self) -> int:
        """The number of features in a batch, after any steps."""
        return self._batch_schema.delivered.matrix(FEATURES).n_columns

    @property
    def n_labels(self) -> int | None:
        """The number of labels in a batch, after any steps; None without labels."""
        labels = label_type(self._batch_schema.delivered)
        return labels.n_columns if labels else None

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the features in a batch, or None if they have no names."""
        return for_every_column(self._batch_schema.axes[0].names, self.n_features)

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """The fields that a batch has after any steps, described as in `Dataset.fields`."""
        return self._batch_schema.fields

    @property
    def label_names(self) -> list[str] | None:
        """The names of the labels in a batch, or None if they have no names."""
        if self.n_labels is None:
            return None
        return for_every_column(self._batch_schema.axes[1].names, self.n_labels)

    @property
    def source_labels(self) -> Array | None:
        """Each label's number in the original source.

        None without labels, and for 2^31 labels or more, which are too many to list.
        """
        if self.n_labels is None or self.n_labels >= 2**31:
            return None
        numbers = self._batch_schema.axes[1].numbers
        return np.arange(self.n_labels) if numbers is None else numbers.copy()


def _adds_only_others(step: Step, wanted: list[str]) -> bool:
    """Whether the step's work would be thrown away."""
    return isinstance(step, AddsField) and step.name not in wanted


def _for_loading(steps: list[Step]) -> list[Step]:
    if any(isinstance(step, DropRows) for step in steps):
        raise InputError(
            "A loader cannot apply DropRows, as it counts an epoch's rows beforehand. Leave that "
            "step out, and choose the rows with dataset.where or dataset.select; or write them "
            "with daskload.transform."
        )
    require_fitted(steps)
    return steps
