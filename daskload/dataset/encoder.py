"""Defines `Encoder`, which turns raw records into a batch by a dataset's recipe and steps."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS, extra_names
from daskload.core.compatibility import differences
from daskload.core.display import batch_fields
from daskload.core.errors import DatasetError
from daskload.core.meaning import Axis, Meaning, for_every_column
from daskload.core.rows import Column, Rows, column_data
from daskload.core.schema import Schema
from daskload.dataset.dataset import Dataset
from daskload.dataset.fields import FieldInfo, HasWidths, described
from daskload.dataset.like import (
    ENCODER_NAME,
    HasMeaning,
    explaining_encoder_errors,
    read_encoder,
    write_encoder,
)
from daskload.dataset.log_records import LogReader
from daskload.dataset.lookup import Options
from daskload.dataset.opening import view_of
from daskload.dataset.record_reader import RecordReader
from daskload.dataset.scipy_batch import ScipyBatch
from daskload.steps.base import Function, HoldsSteps, Step, Steps
from daskload.steps.checks import (
    axes_after,
    categories_after,
    categories_before,
    checked,
    new_fields,
    refuse_repeating,
    require_fields,
    without_inputs,
)
from daskload.steps.columns import DropRows
from daskload.steps.fitting import apply, require_fitted, with_changed_fields
from daskload.steps.hold_out import hold_out_in
from daskload.steps.serialization import as_steps, from_json, refuse_functions
from daskload.storage.location import Location, Url

_OF_FIELDS = "fields", "file_field"  # in a recipe


class Encoder(HasWidths, HasMeaning, HoldsSteps):
    """Turns raw records into the batch that a loader would give for them, as a server needs to.

    It holds a dataset's recipe, columns, label names, categories and fitted steps, but no rows. It
    imports neither Dask nor torch, and any number of threads may call it. Its widths and names are
    those after the steps.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL: usually the training rows. If
            `transform` made it, the encoder applies those steps too.
        steps: What `steps.fit` returned for it. `DropRows` is skipped, so every record has a row.
            So is `HoldOut`, so a record's whole history is its input, and it has no labels.

    Example:
        >>> encoder = daskload.Encoder(dataset, steps.fit(dataset, [steps.MaxAbsScale()]))
        >>> batch = encoder([{"a": 1, "b": 1, "site": "y"}])
        >>> batch.features.toarray().tolist(), batch.fields["site"].tolist()
        ([[0.5, 0.25]], [1])
    """

    def __init__(self, dataset: Dataset | Url, steps: Steps | None = None) -> None:
        dataset = dataset if isinstance(dataset, Dataset) else Dataset(view_of(dataset))
        meaning = dataset._meaning_to_match()
        fitted = [] if steps is None else as_steps(steps)
        require_fitted(fitted)
        require_fields(fitted, meaning.schema, meaning.name)
        refuse_repeating(fitted, meaning)
        fitted = checked(fitted, meaning)
        if meaning.steps:
            meaning, own = _before_steps(dataset, meaning)
            fitted = [*own, *fitted]
        kept = [step for step in without_inputs(fitted) if not isinstance(step, DropRows)]
        self._set_up(meaning, [replace(step, _names_checksum=None) for step in kept])

    def _set_up(self, meaning: Meaning, steps: list[Step]) -> None:
        """Prepares to read records, given steps that are known to fit the meaning."""
        self._meaning = replace(meaning, name=ENCODER_NAME)
        self._steps = without_inputs(checked(steps, replace(self._meaning, categories={})))
        schema = meaning.schema.only(n for n, type in meaning.schema if type.kind != "text")
        # Only a row shows what a function gives, and one without entries is sure to be valid.
        n_rows = 1 if any(isinstance(step, Function) for step in steps) else 0
        matrices = {name: type for name, type in schema if type.kind == "matrix"}
        columns = {name: Column.of_nulls(type, n_rows) for name, type in matrices.items()}
        self._hold_out = hold_out_in(self._steps)
        self._applied = [step for step in self._steps if step is not self._hold_out]
        if self._hold_out:
            columns[LABELS] = Column.of_nulls(self._hold_out._label_type, n_rows)
        sample, self._keeps_columns = apply(self._applied, Rows(np.arange(n_rows), columns))
        self._schema = with_changed_fields(self._steps, Schema.of([*schema, *sample.schema]))
        self._fields = extra_names(self._schema)
        reader = LogReader if meaning.recipe.get("rows") else RecordReader
        self._reader: LogReader | RecordReader = reader(self._meaning, self._axes[0])

    def __call__(self, records: Any) -> ScipyBatch:
        """Encode records, and return a batch as `daskload.batches` gives them.

        An unseen feature is dropped, an unseen category is -1, and an unseen label is left out.
        Labels or a field that no record has are left out of the batch.

        Args:
            records: A list of dicts, a pandas or Arrow table, or an AnnData; or a SciPy or NumPy
                matrix, if the dataset's source was one.

        Raises:
            InputError: A record is not a mapping, lacks a column, or holds the wrong type.
        """
        rows = self._reader.read(records)
        if self._hold_out:  # any labels of the records are not those that the model predicts
            rows = rows.only(name for name in rows.columns if name not in (LABELS, MISSED_LABELS))
        rows, _ = apply(self._applied, rows)
        columns = rows.columns
        n_rows = len(rows)
        labels, missed = (
            column_data(columns[name]) if name in columns else None
            for name in (LABELS, MISSED_LABELS)
        )
        fields = {name: column_data(columns[name]) for name in self._fields if name in columns}
        return ScipyBatch(
            column_data(columns[FEATURES]),
            labels,
            rows.ids,
            np.zeros(n_rows, np.int64),
            np.ones(n_rows, np.float32),
            batch_fields(fields),
            _missed_labels=missed,
        )

    def __repr__(self) -> str:
        labels = "no" if self.n_labels is None else f"{self.n_labels:,}"
        fields = f", fields {self._fields}" if self._fields else ""
        steps = f", steps {[type(step).__name__ for step in self._steps]}" if self._steps else ""
        return f"<Encoder: {self.n_features:,} features, {labels} labels{fields}{steps}>"

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the features after the steps, or None if they have no names."""
        features, _ = self._axes
        return for_every_column(features.names, self.n_features)

    @property
    def label_names(self) -> list[str] | None:
        """The names of those labels, or None if they have no names."""
        _, labels = self._axes
        return for_every_column(labels.names, self.n_labels or 0)

    @cached_property
    def fields(self) -> Mapping[str, FieldInfo]:
        """The fields that a batch can have after the steps, described as in `Dataset.fields`."""
        return described(self._schema, self._categories)

    @property
    def steps(self) -> list[Step]:
        """Its fitted steps, for a loader on data that was converted `like=` this encoder."""
        return checked(self._steps, replace(self._meaning, recipe={}))

    def save(self, path: Url | BinaryIO, *, storage_options: Options = None) -> None:
        """Write it as one file, which replaces any that is there.

        The file holds the names of features and labels, and every category. It holds no code, no
        credentials and no address.

        Args:
            path: A path, any fsspec URL, or an open binary file.
            storage_options: Passed to fsspec.
        """
        cure = "Use built-in steps; or make it the last, leave it out, and apply it yourself."
        refuse_functions(self._steps, cure)
        write_encoder(_file(path, storage_options), self._meaning, self._steps)

    @classmethod
    def load(cls, path: Url | BinaryIO, *, storage_options: Options = None) -> Encoder:
        """Read a file that `save` wrote, in this release or an earlier one.

        Args:
            path: A path, any fsspec URL, or an open binary file.
            storage_options: Passed to fsspec.

        Raises:
            InputError: The file is missing or damaged, or a newer daskload wrote it.
        """
        file = _file(path, storage_options)
        encoder = cls.__new__(cls)
        with explaining_encoder_errors(file):
            encoder._set_up(*read_encoder(file))
        return encoder

    def _without_fields(self) -> Encoder:
        """Gives one that knows no field, and so no category, unless steps or a log need them."""
        meaning, steps = self._meaning, self._steps
        uses_fields = any(step._changed_fields for step in steps) or new_fields(steps)
        if uses_fields or self._hold_out or meaning.recipe.get("rows"):
            return self
        fields = extra_names(meaning.schema)
        schema = meaning.schema.only(name for name, _ in meaning.schema if name not in fields)
        recipe = {key: each for key, each in meaning.recipe.items() if key not in _OF_FIELDS}
        encoder = Encoder.__new__(Encoder)
        encoder._set_up(replace(meaning, schema=schema, categories={}, recipe=recipe), steps)
        return encoder

    def _without_labels(self) -> Encoder:
        """Gives one that reads no column of labels, unless the labels come from a log."""
        meaning = self._meaning
        if not meaning.recipe.get("label_columns") or self._hold_out or meaning.recipe.get("rows"):
            return self
        kept = (name for name, _ in meaning.schema if name not in (LABELS, MISSED_LABELS))
        encoder = Encoder.__new__(Encoder)
        encoder._set_up(replace(meaning, schema=meaning.schema.only(kept)), self._steps)
        return encoder

    def _meaning_to_match(self) -> Meaning:
        return self._meaning

    def _categories(self, field: str) -> pa.Array:
        return categories_after(self._steps, field, self._meaning.categories[field])

    @cached_property
    def _axes(self) -> tuple[Axis, Axis]:
        """The features and the labels after the steps."""
        return _axes_after(self._steps, self._meaning, keeps_columns=self._keeps_columns)


def _file(path: Url | BinaryIO, storage_options: Options) -> Location | BinaryIO:
    return Location.parse(path, storage_options) if isinstance(path, str | os.PathLike) else path


def _axes_after(steps: list[Step], meaning: Meaning, *, keeps_columns: bool) -> tuple[Axis, Axis]:
    hold_out = hold_out_in(steps)
    labels = hold_out._labels(meaning) if hold_out else meaning.labels
    return axes_after(steps, meaning.features, labels, keeps_columns=keeps_columns)


def _before_steps(dataset: Dataset, meaning: Meaning) -> tuple[Meaning, list[Step]]:
    """Gives the meaning that a transformed dataset had at first, and the steps since then."""
    steps = [*from_json(dataset._segment.side_file("earlier_steps") or ()), *dataset.steps]
    require_fitted(steps)
    first = steps[0]._input
    made = list(new_fields(steps))
    if first is not None and not first.steps:
        if LABELS not in first.schema and hold_out_in(steps):
            made += [LABELS, MISSED_LABELS]
        types = {name: type for name, type in meaning.schema if name not in made}
        types |= {
            name: first.schema[name]
            for name in (FEATURES, LABELS)
            if name in types and name in first.schema
        }
        for step in reversed(steps):  # so that the first step on a field gives its type
            if step._input is not None:
                changed = [name for name in step._changed_fields if name in types]
                types |= {name: step._input.schema.get(name, types[name]) for name in changed}
        categories = {
            name: categories_before(steps, name, each) for name, each in meaning.categories.items()
        }
        before = replace(
            meaning,
            schema=Schema.of(types.items()),
            features=first.features,
            labels=first.labels,
            steps=(),
            categories=categories,
        )
        features, labels = _axes_after(steps, before, keeps_columns=True)
        after = replace(meaning, features=features, labels=labels)
        if meaning.features.is_mixed or not differences(meaning, after):
            return before, steps
    raise DatasetError(
        f"{meaning.name} does not record what it was before its steps. Give the Encoder the "
        "dataset that transform was given, and the steps: daskload.Encoder(source, dataset.steps)."
    )
