"""Selects the fields that a loader reads, and applies its steps to each block."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from daskload.dataset.fields import chosen
from daskload.dataset.mixture import Mixture
from daskload.segments.builtin import FEATURES, LABELS, MISSED_LABELS, label_type, matrix_names
from daskload.segments.lineage import Lineage, for_every_column
from daskload.step_kinds.base import Function, Step, Steps
from daskload.step_kinds.columns import DropRareLabels, DropRows
from daskload.step_kinds.fitting import UNEVEN_BLOCKS, apply, fit, new_fields, require_fitted
from daskload.step_kinds.storing import as_steps, from_json, identity, to_json
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table.casting import cast
from daskload.table.gather import Selection
from daskload.table.rows import Rows
from daskload.table.schema import DenseType, Schema


class Delivery:
    """Steps apply to batches, after the shuffle. So they change no order, buffer or cache.

    Attributes:
        stored: The fields that are read.
        schema: Those that a batch has.
    """

    def __init__(
        self, mixture: Mixture, fields: str | Iterable[str] | None, steps: Steps | None
    ) -> None:
        self._views, whole = mixture._views, mixture._schema
        self._steps = _checked(as_steps(steps), mixture) if steps is not None else []
        made = [(name, DenseType("float64")) for name in new_fields(self._steps)]
        owner = self._views[0].segment.name if len(self._views) == 1 else "The mixture"
        extra = chosen(Schema.of([*whole, *made]), fields, but="text", owner=owner)
        self._names = matrix_names(whole) + extra
        drops_labels = any(isinstance(step, DropRareLabels) for step in self._steps)
        if MISSED_LABELS in whole or (drops_labels and LABELS in whole):
            self._names.append(MISSED_LABELS)
        self.stored = whole.only(name for name in self._names if name in whole)
        self.schema = self._after_steps(self._sample()).schema if self._steps else self.stored

    def prepared(self, rows: Selection) -> Selection:
        if not self._steps:
            return rows
        if len(rows) == 0:
            return Selection.of([Rows.empty(self.schema)])
        after = self._after_steps(rows.take())
        if after.matrix(FEATURES).type != self.schema[FEATURES]:
            raise InputError(UNEVEN_BLOCKS)
        return Selection.of([after])

    @cached_property
    def labels(self) -> Lineage:
        lineages = [view.segment.lineage(LABELS) for view in self._views]
        labels = max(lineages, key=lambda lineage: bool(lineage.names))
        for step in self._steps:
            labels = step._labels_after(labels)
        return labels

    def _after_steps(self, rows: Rows) -> Rows:
        # A block has its own dataset's types. The mixture's may lack a checksum of the columns'
        # names, or have values where this dataset has a pattern.
        for name, type in self.stored:
            if type.kind == "matrix":
                rows = rows.with_column(name, cast(rows.matrix(name), type))
        return apply(self._steps, rows)[0].only(self._names)

    def _sample(self) -> Rows:
        """Reads rows to try any function on, since only that shows the type of its result."""
        wholes = [view.whole for view in self._views]  # in case no row has been chosen
        views = [view for view in (*self._views, *wholes) if view.n_rows]
        if not (views and any(isinstance(step, Function) for step in self._steps)):
            return Rows.empty(self.stored)
        return views[0].reader(self.stored.names)(views[0].groups[0])


class Delivers:
    """What every loader says of its batches: as they are after its steps."""

    _delivery: Delivery

    @property
    def n_features(self) -> int:
        """The number of features in a batch, after any steps."""
        return self._delivery.schema.matrix(FEATURES).n_columns

    @property
    def n_labels(self) -> int | None:
        """The number of labels in a batch, after any steps; None without labels."""
        return labels.n_columns if (labels := label_type(self._delivery.schema)) else None

    @property
    def label_names(self) -> list[str] | None:
        """The names of those labels, or None if they have no names."""
        if self.n_labels is None:
            return None
        return for_every_column(self._delivery.labels.names, self.n_labels)

    @property
    def source_labels(self) -> Array | None:
        """Each label's number in the original source.

        None without labels, and for 2^31 labels or more, which are too many to list.
        """
        if self.n_labels is None or self.n_labels >= 2**31:
            return None
        numbers = self._delivery.labels.numbers
        return np.arange(self.n_labels) if numbers is None else numbers.copy()


def _checked(steps: list[Step], mixture: Mixture) -> list[Step]:
    if any(isinstance(step, DropRows) for step in steps):
        raise InputError(
            "A loader cannot apply DropRows, as it counts an epoch's rows beforehand. Leave that "
            "step out, and choose the rows with dataset.where or dataset.select; or write them "
            "with daskload.transform."
        )
    require_fitted(steps)
    segments = list({view.segment.id: view.segment for view in mixture._views}.values())
    own = segments[0].side_file("steps") or []
    if steps and [identity(from_json(s)) for s in own[-len(steps) :]] == list(map(identity, steps)):
        logging.getLogger("daskload").warning(
            "%s was transformed by these steps already, and steps= applies them again. Leave that "
            "out, or load the dataset that transform was given.",
            segments[0].name,
        )
    first, *others = (fit(steps, segment) for segment in segments)
    for segment, other in zip(segments[1:], others, strict=True):
        if list(map(to_json, other)) != list(map(to_json, first)):
            raise InputError(
                f"The features that these steps name lie in other columns in {segment.name} than "
                f"in {segments[0].name}. Convert both with the same columns=."
            )
    return first
