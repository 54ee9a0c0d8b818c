"""Defines the step that makes the end of each history its labels, and hides it from every input.

With `last=2` and `skip=1`, a history of six items is cut so:

    a  b  c | d  e | f
    inputs  |labels| left out
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import numpy as np

from daskload.core.arguments import whole_number
from daskload.core.arrays import Array, offsets_of
from daskload.core.builtin_fields import (
    FEATURES,
    LABELS,
    MISSED_LABELS,
    UNSCORED_COLUMN,
    extra_names,
    features_of,
)
from daskload.core.column_moves import MISSED_TYPE
from daskload.core.compatibility import category_difference, changed_fields
from daskload.core.errors import InputError
from daskload.core.meaning import AppliedStep, Axis, Meaning
from daskload.core.names import Names
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import MatrixType, Schema, SequenceType
from daskload.formats.source import Entries
from daskload.formats.tables.checks import tidied
from daskload.steps.base import Step
from daskload.steps.serialization import storable


class Histories(NamedTuple):
    """What a pass over a sequence has found."""

    n_rows: int = 0
    n_too_short: int = 0
    largest_item: int = -1

    def merged(self, other: "Histories") -> "Histories":
        largest = max(self.largest_item, other.largest_item)
        return Histories(self.n_rows + other.n_rows, self.n_too_short + other.n_too_short, largest)


@storable
@dataclass(frozen=True, eq=False)
class HoldOut(Step):
    """Make the last items of each row's sequence its labels, and keep only what came before them.

    Every sequence is cut alike, and a log's features are made anew from the lines that are left.
    Any earlier labels are replaced. A held-out item that has no column counts as missed. A row
    that would have no item left has empty inputs and no labels, and the metrics do not count it.

    It comes first in a recipe. It needs fitting only for integer items that are not the features'
    indices, to find how many there are. An `Encoder` skips it, but knows the labels' names.

    Args:
        field: A sequence of categories or of integers.
        last: How many items become labels.
        skip: How many items after those are left out, such as 2 to train and 1 to validate.

    Example:
        >>> lists = pa.table({"seen": [["a", "b", "c"], ["c", "a"]]})
        >>> fields = {"seen": {"sequence": "seen"}}
        >>> users = daskload.convert(lists, "users", columns=[], fields=fields)
        >>> loader = Loader(users, 2, steps=[steps.HoldOut("seen")], shuffle=False)
        >>> [loader.label_names[label] for label in next(iter(loader)).label_indices]
        ['c', 'a']
    """

    field: str
    last: int = 1
    skip: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.field, str):
            raise TypeError(f"field is the name of a sequence, not {self.field!r:.80}.")
        whole_number("last", self.last, minimum=1)
        whole_number("skip", self.skip, minimum=0)

    @property
    def _keeps(self) -> set[str]:
        return set()

    @property
    def _label_type(self) -> MatrixType:
        return MatrixType(int(self._state_for(None)[0]), "float32", has_values=False)

    def _check(self, meaning: Meaning, earlier: Iterable[AppliedStep] = ()) -> None:
        """Raises InputError unless it can cut such rows, after their own steps and the earlier."""
        schema = meaning.schema
        choices = [name for name, type in schema if _lists_items(type)]
        if self.field not in choices:
            found = f"a {schema[self.field]}" if self.field in schema else f"not in {meaning.name}"
            raise InputError(
                f"HoldOut takes a sequence of categories or of integers, and {self.field!r} is "
                f"{found}. Choose from {choices}; or convert the data with "
                f"fields={{{self.field!r}: {{'sequence': column}}}}."
            )
        _refuse_earlier_steps([*meaning.steps, *earlier], schema)
        _refuse_unexplained_features(meaning)

    def _for(self, meaning: Meaning, largest_item: int | None = None) -> Self:
        """Returns the step with its number of labels, for rows of this meaning."""
        self._check(meaning)
        if _by_role(meaning.schema).get("indices") == self.field:
            n_labels = meaning.features.n_columns
        elif self.state is not None:
            return self
        elif self.field in meaning.categories:
            n_labels = len(meaning.categories[self.field])
        elif largest_item is not None:
            n_labels = largest_item + 1
        else:
            raise InputError(
                f"{self} is not fitted, and nothing tells how many integers {self.field!r} can "
                "hold. Pass what steps.fit(dataset, recipe) returns."
            )
        return replace(self, state=np.array([n_labels]))

    def _labels(self, meaning: Meaning) -> Axis:
        """Describes the labels that it makes of rows of this meaning. They are named as the items.

        No earlier step changes the features or the labels, so these may stand for the first labels.
        """
        n_labels = self._label_type.n_columns
        if _by_role(meaning.schema).get("indices") == self.field:
            return Axis(n_labels, meaning.features.names, meaning.features.ids)
        names = meaning.categories.get(self.field)
        return Axis(n_labels, None if names is None else Names(names[:n_labels]))

    def _histories(self, rows: Rows) -> Histories:
        items = rows.columns[self.field]
        lengths = np.diff(np.asarray(items.offsets))
        n_too_short = int(np.count_nonzero(lengths <= self.last + self.skip))
        largest = int(np.asarray(items.values).max()) if items.n_items else -1
        return Histories(len(rows), n_too_short, largest)

    def _too_short(self, histories: Histories, rows: str) -> str:
        """Tells of the short histories among some rows, which `rows` names."""
        return (
            f"{histories.n_too_short:,} of {rows} have fewer than the {self.last + self.skip + 1} "
            f"items that {self} needs. They have empty inputs and no labels, and the metrics do "
            "not count them."
        )

    def _apply(self, rows: Rows) -> Rows:
        self._refuse_what_cannot_be_cut(rows)
        items = rows.columns[self.field]
        offsets = np.asarray(items.offsets)
        n_kept = np.maximum(np.diff(offsets) - self.last - self.skip, 0)
        new_offsets = offsets_of(n_kept)
        kept = np.arange(new_offsets[-1]) + np.repeat(offsets[:-1] - new_offsets[:-1], n_kept)
        fields = {}
        for name, column in rows.columns.items():
            if isinstance(column.type, SequenceType):
                fields[name] = Column(column.type, new_offsets, None, _values(column)[kept])
            elif name not in (FEATURES, LABELS, MISSED_LABELS):
                fields[name] = column
        features = _features_of(Rows(rows.ids, fields), features_of(rows))
        labels, missed = self._held_out(items, n_kept)
        return Rows(rows.ids, {FEATURES: features, LABELS: labels, **fields, MISSED_LABELS: missed})

    def _held_out(self, items: Column, n_kept: Array) -> tuple[Csr, Csr]:
        """Makes the labels, and the missed ones, of the items after each row's first `n_kept`."""
        type, n_rows = self._label_type, len(n_kept)
        long_enough, too_short = np.flatnonzero(n_kept), np.flatnonzero(n_kept == 0)
        starts = np.asarray(items.offsets)[long_enough] + n_kept[long_enough]
        rows = np.repeat(long_enough, self.last)
        places = np.arange(len(rows)) % self.last
        held = _values(items)[np.repeat(starts, self.last) + places].astype(np.int64)
        has_column = (held >= 0) & (held < type.n_columns)
        labels = _matrix(type, n_rows, rows[has_column], held[has_column])

        # Nothing tells two unseen items apart, so each is missed in a column of its own.
        columns = np.where(held < 0, UNSCORED_COLUMN - 1 - places, held % UNSCORED_COLUMN)
        missed = _matrix(
            replace(MISSED_TYPE, has_values=False),
            n_rows,
            np.concatenate([rows[~has_column], too_short]),
            np.concatenate([columns[~has_column], np.full(len(too_short), UNSCORED_COLUMN)]),
        )
        values = np.where(missed.indices == UNSCORED_COLUMN, -1, 1).astype(MISSED_TYPE.dtype)
        return labels, replace(missed, type=MISSED_TYPE, values=values)

    def _refuse_what_cannot_be_cut(self, rows: Rows) -> None:
        lengths = np.diff(np.asarray(rows.columns[self.field].offsets))
        for name in extra_names(rows.schema):
            column = rows.columns[name]
            if isinstance(column, Csr):
                raise _cannot_cut(name, "a matrix has no order")
            if isinstance(column.type, SequenceType):
                differs = np.diff(np.asarray(column.offsets)) != lengths
                if differs.any():
                    row = rows.ids[differs][0]
                    raise _cannot_cut(name, f"in row {row} it is not as long as {self.field!r}")


def hold_out_in(steps: Iterable[Step]) -> HoldOut | None:
    return next((step for step in steps if isinstance(step, HoldOut)), None)


def refuse_recoding_items(steps: Sequence[Step]) -> None:
    """Refuses a step on the sequence that is held out, whose codes must stay the labels' ids."""
    hold_out = hold_out_in(steps)
    for step in steps:
        if hold_out and hold_out.field in step._changed_fields:
            raise InputError(
                f"{type(step).__name__} would give {hold_out.field!r} other codes than the labels "
                "that HoldOut makes of it. Leave that field out of the step. To have fewer "
                "labels, put DropRareLabels after HoldOut."
            )


def sequences_read_by(steps: Iterable[Step], schema: Schema) -> list[str]:
    """Lists the sequences without which these steps cannot make the features and the labels."""
    step = hold_out_in(steps)
    needed = [] if step is None else [step.field, *_by_role(schema).values()]
    return [name for name in schema.names if name in needed]


def _lists_items(type: object) -> bool:
    return isinstance(type, SequenceType) and np.dtype(type.dtype).kind in "iu"


def _values(column: Column) -> Array:
    return np.asarray(column.values)


def _by_role(schema: Schema) -> dict[str, str]:
    """Finds the sequences that the features were made of: their "indices" and their "values"."""
    return {
        type.feature_role: name
        for name, type in schema
        if isinstance(type, SequenceType) and type.feature_role
    }


def _features_of(rows: Rows, whole: Csr) -> Csr:
    """Makes the features of these sequences, in the type that those of the whole history have."""
    if whole.type.n_columns == 0:
        return whole
    names = _by_role(rows.schema)
    items = rows.columns[names["indices"]]
    columns = _values(items).astype(np.int64)
    row_numbers = np.repeat(np.arange(len(rows)), np.diff(np.asarray(items.offsets)))
    has_column = (columns >= 0) & (columns < whole.type.n_columns)
    values = _values(rows.columns[names["values"]])[has_column] if whole.type.has_values else None
    return _matrix(whole.type, len(rows), row_numbers[has_column], columns[has_column], values)


def _matrix(
    type: MatrixType, n_rows: int, rows: Array, columns: Array, values: Array | None = None
) -> Csr:
    """Makes a matrix as `convert` does, so repeats are summed, or are 1 without values."""
    if len(rows) == 0:
        return cast(Csr, Column.of_nulls(type, n_rows))
    wide = np.int64 if type.dtype == "int64" else np.float64
    entries = Entries(rows, columns, None if values is None else values.astype(wide))
    return tidied(entries, type, range(n_rows), "After HoldOut, the features", is_indicator=False)


def _cannot_cut(name: str, reason: str) -> InputError:
    return InputError(
        f"HoldOut cannot cut the field {name!r}, since {reason}, and it may tell of the held-out "
        "items. Leave it out of the loader's fields=, or convert the data without it."
    )


def _refuse_unexplained_features(meaning: Meaning) -> None:
    features, names = meaning.features, _by_role(meaning.schema)
    if features.n_columns == 0:
        return
    lacks_values = meaning.schema.matrix(FEATURES).has_values and "values" not in names
    if "indices" not in names or lacks_values:
        raise InputError(
            f"HoldOut cannot cut the features of {meaning.name}, since no sequence tells their "
            "order, and they may hold the held-out items. Convert the data with columns=[], and "
            "keep any facts about the user as fields; or convert a log, with rows= and "
            "columns={'indices': item}."
        )
    items = names["indices"]
    categories = meaning.categories.get(items) if features.names else None
    if categories is not None and category_difference(items, features.keys[-1], categories):
        raise InputError(
            f"HoldOut cannot cut the features of {meaning.name}, since their columns are not "
            f"the codes of {items!r}. Convert all of the log's files in one call."
        )


def _refuse_earlier_steps(steps: Iterable[AppliedStep], schema: Schema) -> None:
    """Refuses the steps that have seen whole histories, but for those that only choose rows."""
    for step in steps:
        types = [schema[name] for name in changed_fields(step) if name in schema]
        is_of_plain_fields = changed_fields(step) and not any(type.is_ragged for type in types)
        if step.kind != "DropRows" and not is_of_plain_fields:
            raise InputError(
                f"HoldOut comes after {step.kind}, whose result it cannot cut. Put one HoldOut "
                "first in the recipe, and start from the dataset that convert made, not from one "
                "that transform did."
            )
