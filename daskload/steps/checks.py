"""Checks fitted steps against the rows that they are about to meet, and works out what they give.

Each step keeps the meaning of its own input, since users cut lists of steps apart and join them.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import LABELS, column_names, extra_names
from daskload.core.categories import after_known, hashes_of
from daskload.core.compatibility import (
    RECODE,
    MismatchError,
    category_difference,
    changed_fields,
    differences,
    effective_steps,
    steps_difference_in,
)
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.meaning import AppliedStep, Axis, Meaning
from daskload.core.schema import DenseType, Schema, has_codes, is_ordered
from daskload.steps.base import AddsField, Function, Step
from daskload.steps.categories import DropRareCategories
from daskload.steps.columns import DropRareLabels, SelectFeatures
from daskload.steps.hold_out import HoldOut, refuse_recoding_items
from daskload.steps.serialization import settings_of

_FITTED_ON = "the data that the steps were fitted on"


def checked(steps: Sequence[Step], meaning: Meaning) -> list[Step]:
    """Returns the steps ready for rows of this meaning. One that has met no rows records it.

    Raises MismatchError if any was fitted on rows of another meaning.
    """
    refuse_taken_names(steps, meaning)
    refuse_recoding_items(steps)
    is_recorded = all(step._input is not None for step in steps)
    hashes = {} if is_recorded else meaning.without_text().categories
    compared: list[object] = []  # lists of categories, which the steps of one fit share
    ready: list[Step] = []
    for step in steps:
        if step._input is not None:
            expected = step._input
            if any(expected.categories is each for each in compared):
                expected = replace(expected, categories={})
            compared.append(step._input.categories)
            _require_same(step, expected, meaning)
        else:
            _require_same_names(step, meaning)
            step = replace(step, _input=replace(meaning, name="", categories=hashes))
        step = step._named(meaning.features)._labelled(meaning.labels)
        if isinstance(step, HoldOut):
            step = step._for(meaning)
            schema = Schema.of([*meaning.schema, (LABELS, step._label_type)])
            meaning = replace(meaning, schema=schema, labels=step._labels(meaning))
        if not isinstance(step, DropRareLabels):
            is_width_known = not any(isinstance(earlier, Function) for earlier in ready)
            step = replace(step, _width=meaning.features.n_columns if is_width_known else None)
        ready.append(step)
        features = features_after(step, meaning.features)
        if features.is_mixed and not meaning.features.is_mixed and step._input is not None:
            # The columns have just been found the same, though one side may know more of them.
            known = step._input.features.mixed(0).mixed_names
            features = replace(features, mixed_names=known or features.mixed_names)
        meaning = replace(
            meaning,
            features=features,
            labels=step._labels_after(meaning.labels),
            steps=(*meaning.steps, applied(step)),
            schema=_with_new_fields([step], meaning.schema),
        )
        if isinstance(step, DropRareCategories):  # from here on, its checksums stand for those
            hashes = _without(hashes, step.fields)
            meaning = replace(meaning, categories=_without(meaning.categories, step.fields))
    return ready


def require_fields(steps: Sequence[Step], schema: Schema, owner: str) -> None:
    """Raises InputError unless each step's fields are there, and of a type that it takes.

    A step that has met its field in other data may go without it, as test rows lack a target.
    """
    for step in steps:
        for name in step._changed_fields:
            if name in extra_names(schema):
                step._check_field(name, schema[name])
            elif step._input is None:
                raise InputError(
                    f"{type(step).__name__} acts on the field {name!r}, which {owner} lacks. "
                    f"Choose from {extra_names(schema)}; or add it with daskload.add_fields."
                )
        schema = _with_new_fields([step], schema)


def categories_after(steps: Sequence[Step], name: str, categories: pa.Array) -> pa.Array:
    """Works out the categories that the steps leave in a field."""
    for step in steps:
        if name in step._changed_fields:
            categories = step._categories_after(name, categories)
    return categories


def categories_before(steps: Sequence[Step], name: str, categories: pa.Array) -> pa.Array:
    """Gives the categories that the steps have left the codes that they had before."""
    for step in reversed(steps):
        if name in step._changed_fields:
            categories = step._categories_before(name, categories)
    return categories


def fitted_categories(steps: Sequence[Step], meaning: Meaning) -> dict[str, pa.Array]:
    """Gives the categories whose codes are not the fitted ones, in an order in which they are.

    An ordered field's codes are ranks, so it is left for `checked` to refuse. So is a vocabulary.
    """
    first = next((step._input for step in steps if step._input is not None), None)
    if first is None:
        return {}
    known = _without(first.categories, _fields_with_other_steps(first, meaning))
    reordered = {}
    for name, own in meaning.categories.items():
        type = meaning.schema[name]
        is_unordered = has_codes(type) and not is_ordered(type)
        if name in known and is_unordered and category_difference(name, known[name], own):
            reordered[name] = after_known(own, hashes_of(known[name]))
    return reordered


def without_inputs(steps: Iterable[Step]) -> list[Step]:
    """Drops the recorded inputs, whose lists of names tasks and workers do not need."""
    return [replace(step, _input=None) for step in steps]


def features_after(step: Step, features: Axis) -> Axis:
    """Works out a step's output columns. Those of a function are unknown until it has run."""
    return features.mixed(0) if isinstance(step, Function) else step._features_after(features)


def axes_after(
    steps: Sequence[Step], features: Axis, labels: Axis, *, keeps_columns: bool
) -> tuple[Axis, Axis]:
    """Works out the features and labels that the steps give.

    `keeps_columns` tells whether every function among the steps has kept the width.
    """
    for step in steps:
        if isinstance(step, Function) and not keeps_columns:
            features = features.mixed(features.n_columns)
        features, labels = step._features_after(features), step._labels_after(labels)
    return features, labels


def refuse_repeating(steps: Sequence[Step], meaning: Meaning) -> None:
    """Refuses steps that the rows have been through, where no recorded input would show that."""
    if any(step._input is not None or not step.is_fitted for step in steps):
        return
    asked = tuple(map(applied, steps))
    fields = [None, *changed_fields(*asked)]
    if any(_repeats(asked, meaning.steps, field) for field in fields):
        raise MismatchError(
            f"{meaning.name} was transformed by these steps already, and would go through them "
            "again. Leave them out; or start from the dataset that transform was given, or from "
            "one that was converted like= it. If you do mean them twice, pass "
            "steps.fit(dataset, these_steps)."
        )


def _repeats(
    new: tuple[AppliedStep, ...], earlier: tuple[AppliedStep, ...], field: str | None
) -> bool:
    """Whether the new steps on a field, or on the features, are the earlier ones again."""
    # Where a step stood does not make it another.
    asked, done = (
        [step._replace(width=None, knows_input=False) for step in effective_steps(some, field)]
        for some in (new, earlier)
    )
    if not asked or any(step.settings == {"name": "<lambda>"} for step in asked):
        return False
    was_fitted_so = any(step in done for step in asked if step.state_checksum is not None)
    return was_fitted_so or done[-len(asked) :] == asked


def new_fields(steps: Sequence[Step]) -> dict[str, DenseType]:
    return {step.name: step._new_type for step in steps if isinstance(step, AddsField)}


def refuse_taken_names(steps: Sequence[Step], meaning: Meaning) -> None:
    taken = {name for field in meaning.schema for name in (field.name, *column_names(field))}
    for step in (step for step in steps if isinstance(step, AddsField)):
        if step.name in taken:
            raise InputError(
                f"{type(step).__name__} would add the field {step.name!r}, which {meaning.name} or "
                "an earlier step has already. Give it another name, or leave the step out."
            )
        taken.add(step.name)


def names_checksum(names: Sequence[str] | None) -> int | None:
    return checksum(names) if names else None


def _with_new_fields(steps: Sequence[Step], schema: Schema) -> Schema:
    return Schema.of([*schema, *new_fields(steps).items()])


def _without(categories: Mapping[str, pa.Array], names: Collection[str]) -> dict[str, pa.Array]:
    return {name: each for name, each in categories.items() if name not in names}


def _fields_with_other_steps(one: Meaning, other: Meaning) -> list[str]:
    names = changed_fields(*one.steps, *other.steps)
    return [name for name in names if steps_difference_in(name, one, other)]


def applied(step: Step) -> AppliedStep:
    stored = {"kind": type(step).__name__, "settings": settings_of(step), "state": step.state}
    return AppliedStep.of(stored | {"width": step._width, "input": step._input})


def _require_same(step: Step, expected: Meaning, meaning: Meaning) -> None:
    """Raises MismatchError unless the rows mean what the step was fitted on."""
    if isinstance(step, SelectFeatures) and step._is_by_name and meaning.features.names:
        expected = replace(expected, features=meaning.features)  # it finds its columns anywhere
    # Steps on labels, on features and on each field may be left out, or joined, independently.
    expected, meaning = _without_steps_on_fields(step, expected, meaning)
    is_on_labels = isinstance(step, DropRareLabels)
    if (is_on_labels or step._changed_fields) and expected.steps != meaning.steps:
        expected = replace(expected, features=meaning.features, steps=meaning.steps)
    are_chosen = expected.labels.numbers is not None or meaning.labels.numbers is not None
    if are_chosen and not is_on_labels:
        shared = np.intersect1d(expected.labels.source_numbers(), meaning.labels.source_numbers())
        expected, meaning = (_with_labels(each, shared) for each in (expected, meaning))
    if found := differences(expected, meaning, may_grow=True):
        raise found[0].error(meaning.name, _FITTED_ON)


def _without_steps_on_fields(
    step: Step, expected: Meaning, meaning: Meaning
) -> tuple[Meaning, Meaning]:
    """Compares the steps so far on the step's own fields, and then drops all steps on fields.

    Another field that has been through other steps is dropped too, so that it is not compared.
    """
    for name in step._changed_fields:
        if difference := steps_difference_in(name, expected, meaning):
            raise difference.error(meaning.name, _FITTED_ON)
    apart = _fields_with_other_steps(expected, meaning)
    schema = expected.schema.only(name for name in expected.schema.names if name not in apart)
    theirs, ours = (
        tuple(done for done in each.steps if not changed_fields(done))
        for each in (expected, meaning)
    )
    return replace(expected, schema=schema, steps=theirs), replace(meaning, steps=ours)


def _with_labels(meaning: Meaning, source_numbers: Array) -> Meaning:
    """Narrows a meaning to the labels that have these numbers in the source."""
    labels = meaning.labels
    columns = np.flatnonzero(np.isin(labels.source_numbers(), source_numbers))
    return replace(meaning, labels=labels.selected(columns))


def _require_same_names(step: Step, meaning: Meaning) -> None:
    """Checks a step of an earlier release, which recorded only a checksum of the names."""
    if step._names_checksum is None:
        return
    columns = meaning.labels if isinstance(step, DropRareLabels) else meaning.features
    names = columns.fitting_names()
    checksums = [names_checksum(names)]
    if names and isinstance(step, DropRareLabels):  # others may go on after the fitted ones
        checksums.append(names_checksum(names[: len(step._state_for(None))]))
    if columns.is_transformed:  # release 0.2 knew a transformed table's columns by their numbers
        checksums.append(names_checksum(columns.numbers_as_names()))
    if names and step._names_checksum not in checksums:
        raise MismatchError(
            f"{step} was fitted on columns with other names than {meaning.name} has, or in another "
            f"order. {RECODE}, where other is the dataset that it was fitted on."
        )
