"""Compares two meanings: they are the same, or a recoding makes them so, or nothing does.

What one of them has not recorded agrees with anything, as columns without names do.

`match` finds one list of columns in another, by their ids or else by their names.
"""

import re
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, chunks_of
from daskload.core.builtin_fields import FEATURES, LABELS, extra_names
from daskload.core.casting import common_type
from daskload.core.categories import LEFT_OUT, codes_of, hashes_of, places_of
from daskload.core.errors import DatasetError, InputError
from daskload.core.meaning import AppliedStep, Axis, Meaning
from daskload.core.names import Names
from daskload.core.schema import DenseType, FieldType, MatrixType, SequenceType

# A shorter history means what a whole one does, so one model takes what any HoldOut leaves.
_CHANGE_NO_VALUE = ("DropRows", "DropRareLabels", "HoldOut", "RowSums")
_SELECTIONS = ("SelectFeatures", "HighlyVariable")

# In a cure, `other` is the model.
RECODE = "Use dataset.like(other), or daskload.convert(source, dest, like=other)"
READ_AGAIN = "Read its source again, with daskload.convert(source, dest, like=other)"
_SAME_STEPS = (
    "Put both through the same fitted steps, each step once. Start from rows that have been "
    "through none, as daskload.convert(source, dest, like=other) gives them"
)
_ONE_OR_TWO = (
    "If both say yes or no, label 0 is yes where there is one label and no where there are two: "
    "convert both with n_labels=1. If they are ids, use daskload.convert(source, dest, like=other)"
)

ABOUT_IDS = (
    "Features are matched by id. Convert the source with other ids, as feature_ids=; or with "
    "feature_ids=False, to match them by name."
)
_MAKE_UNIQUE = (
    "Make the names unique, as AnnData's var_names_make_unique does; feature_names= takes the new "
    "ones. Or, without like=, pass align= a list without them."
)


class MismatchError(DatasetError, InputError):
    """Two sets of rows meet, and their numbers mean different things."""


class Difference(NamedTuple):
    text: str
    cure: str | None = None  # None if a recoding mends it
    keyword: str | None = None  # with which both could be converted, so that neither loses any
    subject: Literal["field", "hashing", "other"] = "other"

    @property
    def is_recodable(self) -> bool:
        return self.cure is None

    def error(self, name: str, model: str, *, is_joining: bool = False) -> MismatchError:
        message = f"{name} does not mean the same as {model}: {self.text}. "
        cure = self.cure or RECODE
        message += f"{cure}." + (
            f" Here, other stands for {model}." if "other" in cure.replace("another", "") else ""
        )
        if is_joining and self.keyword:
            message += f" To keep what only one has, convert both with the same {self.keyword}."
        return MismatchError(message)


def differences(model: Meaning, other: Meaning, *, may_grow: bool = False) -> list[Difference]:
    """Lists each way in which `other` departs from `model`, in the fields that both have.

    Categories may go on after the model's. With `may_grow`, so may labels.
    """
    found = [steps_difference(model, other), _of_axes(model.features, other.features, "feature")]
    if LABELS in model.schema and LABELS in other.schema:
        found.append(_of_axes(model.labels, other.labels, "label", may_grow=may_grow))
    shared = [name for name in extra_names(model.schema) if name in other.schema]
    for name in shared:
        difference = _of_fields(model, other, name)
        if difference is not None:
            found.append(difference._replace(subject="field"))
    return [difference for difference in found if difference is not None]


def type_difference(name: str, model: FieldType, other: FieldType) -> Difference:
    """Describes two types of a field that have no type in common."""
    text = f"its field {name!r} is a {other}, not a {model}"
    if isinstance(model, DenseType) and isinstance(other, DenseType):
        if model.components and other.components:
            pairs = enumerate(zip(other.components, model.components, strict=False))
            for place, (its, expected) in pairs:
                if its != expected:
                    text = f"in its field {name!r}, component {place} is {its!r}, not {expected!r}"
                    break
            has_all = set(model.components) <= set(other.components)
            return Difference(text, None if has_all else READ_AGAIN)
        if model.timezone and other.timezone:
            return Difference(text)
    if isinstance(model, SequenceType) and isinstance(other, SequenceType):
        in_zones = model.timezone and other.timezone
        if in_zones:
            return Difference(text)
    if isinstance(model, MatrixType) and isinstance(other, MatrixType):
        text += ", so it has another hash or other columns"
    return Difference(text, f"{READ_AGAIN}; or replace the field with daskload.add_fields")


def is_layer(meaning: Meaning, name: str) -> bool:
    """Whether a field is a matrix with the features' columns, as AnnData's layers are."""
    type = meaning.schema[name]
    if not isinstance(type, MatrixType) or type.names_checksum is None or name == FEATURES:
        return False
    return type.names_checksum == meaning.features.names_checksum


def changed_fields(*steps: AppliedStep) -> list[str]:
    """Lists the fields that these steps act on. A fitted PCA decides what its field means."""
    lists = (
        step.settings.get("fields")
        or [step.settings.get("name" if step.kind == "PCA" else "field")]
        for step in steps
        if step.kind not in _CHANGE_NO_VALUE
    )
    return list(dict.fromkeys(name for names in lists for name in names if name is not None))


def effective_steps(steps: tuple[AppliedStep, ...], field: str | None = None) -> list[AppliedStep]:
    """Keeps the steps on a field; or else those on the features that the columns do not show.

    The columns show a selection that came before any change of values.
    """
    if field is not None:
        return [step for step in steps if field in changed_fields(step)]
    kept: list[AppliedStep] = []
    for step in steps:
        if changed_fields(step) or step.kind in _CHANGE_NO_VALUE:
            continue
        if kept or step.kind not in _SELECTIONS:
            kept.append(step)
    return kept


def steps_difference(model: Meaning, other: Meaning) -> Difference | None:
    """Compares the steps on the features, and those on each field apart from them."""
    fields = [None, *changed_fields(*model.steps, *other.steps)]
    return next(filter(None, (steps_difference_in(field, model, other) for field in fields)), None)


def steps_difference_in(field: str | None, model: Meaning, other: Meaning) -> Difference | None:
    """Compares the steps on one field. None stands for the features."""
    expected, found = effective_steps(model.steps, field), effective_steps(other.steps, field)
    theirs, ours = [step.kind for step in expected], [step.kind for step in found]
    where = "" if field is None else f"in its field {field!r}, "
    if ours != theirs:
        return Difference(f"{where}its steps are {ours}, not {theirs}", _SAME_STEPS)
    for one, step in zip(expected, found, strict=True):
        widths = {one.width, step.width} - {None}
        if step.settings != one.settings:
            text = f"its step {step.kind} has {step.settings!r:.200}, not {one.settings!r:.200}"
        elif step.state_checksum != one.state_checksum:
            text = f"its step {step.kind} was fitted on other data"
        elif step.kind in _SELECTIONS and len(widths) > 1 and "Normalize" in ours:
            text = f"its rows were normalised over {step.width:,} features, not {one.width:,}"
        else:
            continue
        return Difference(where + text, _SAME_STEPS)
    return None


def _of_axes(model: Axis, other: Axis, kind: str, *, may_grow: bool = False) -> Difference | None:
    """Finds the first difference between two matrices' columns."""
    widths = Difference(f"it has {other.n_columns:,} {kind}s, not {model.n_columns:,}", READ_AGAIN)
    if model.is_mixed or other.is_mixed:
        return _of_mixed_axes(model, other, widths)
    if len({model.mixed_names, other.mixed_names} - {None}) > 1:
        return Difference(f"its {kind}s come from other columns, or in another order", READ_AGAIN)

    is_grown = may_grow and other.n_columns > model.n_columns
    is_as_wide = other.n_columns == model.n_columns or is_grown
    if model.names and other.names:
        keyword = "label_names=" if kind == "label" else "align= or columns="
        if text := _other_name(model, other, kind):
            return Difference(text, keyword=keyword)
        if not is_as_wide:
            return Difference(widths.text, keyword=keyword)
        if _may_be_same_numbers(model, other) or Names.of(model.names).are_distinct:
            return None  # repeated names do not tell each column, but their numbers do
    if kind == "label" and {model.n_columns, other.n_columns} == {1, 2}:
        return Difference(widths.text, _ONE_OR_TWO)
    if model.numbers is None and other.numbers is None:
        if model.names or other.names:
            return None if is_as_wide else widths
        return None  # unnamed columns go by their numbers, whatever the width
    if not is_as_wide:
        return Difference(widths.text, _SAME_STEPS)
    if np.array_equal(model.source_numbers(), other.source_numbers()):
        return None
    return Difference(f"it differs in its source_{kind}s", _SAME_STEPS)


def _may_be_same_numbers(model: Axis, other: Axis) -> bool:
    if model.numbers is None or other.numbers is None:
        return True
    return np.array_equal(model.numbers, other.numbers)


def _of_mixed_axes(model: Axis, other: Axis, widths: Difference) -> Difference | None:
    """Does the same where a hash or a function has made the columns of one or both."""
    hashings = model.hashing, other.hashing
    # An unknown hashing may be any, but it is not none.
    is_other_hash = ([] in hashings) if None in hashings else model.hashing != other.hashing
    cure = _SAME_STEPS if model.is_transformed or other.is_transformed else READ_AGAIN
    if is_other_hash:
        theirs, ours = (
            "unknown hashing" if each is None else " beside ".join(each or ["no hash"])
            for each in hashings
        )
        text = f"in its hashing, it has {ours:.300}, not {theirs:.300}"
        return Difference(text, cure, subject="hashing")
    if len({model.mixed_names, other.mixed_names} - {None}) > 1:
        return Difference("its features had other names before they were mixed", READ_AGAIN)
    # What a function makes has no width until it has run.
    if len({model.n_columns, other.n_columns} - {0}) > 1:
        return widths._replace(cure=cure)
    return None


def _other_name(model: Axis, other: Axis, kind: str) -> str | None:
    """Describes the first column that differs. Ids decide, since a gene's symbol may change."""
    if model.names == other.names and model.ids == other.ids:
        return None
    start = 0 if model.ids or other.ids else _n_same_at_start(model.keys[-1], other.keys[-1])
    columns = zip(other.names_and_ids(start), model.names_and_ids(start), strict=False)
    for number, ((name, id), (expected_name, expected_id)) in enumerate(columns, start):
        if id and expected_id:
            if id != expected_id:
                return f"in its {kind}_ids, {kind} {number} is {id!r}, not {expected_id!r}"
        # A file may have its ids in the place of names.
        elif name not in (expected_name, expected_id or None) and expected_name != (id or None):
            return f"in its {kind}_names, {kind} {number} is {name!r}, not {expected_name!r}"
    return None


def _n_same_at_start(one: pa.Array, other: pa.Array) -> int:
    """Counts some leading strings that are equal, so that a vocabulary need not be walked."""
    n_shared = min(len(one), len(other))
    spans = chunks_of(n_shared, 2**12)
    return next((span.start for span in spans if not one[span].equals(other[span])), n_shared)


def _of_fields(model: Meaning, other: Meaning, name: str) -> Difference | None:
    expected, type = model.schema[name], other.schema[name]
    if common_type(expected, type) is None:
        difference = type_difference(name, expected, type)
        are_layers = is_layer(model, name) and is_layer(other, name)
        return Difference(difference.text) if are_layers else difference
    if name in model.categories and name in other.categories:
        return category_difference(name, model.categories[name], other.categories[name])
    return None


def category_difference(name: str, model: pa.Array, other: pa.Array) -> Difference | None:
    """Finds a value that has another code, or a code that has another value."""
    if model is other:
        return None
    expected, found = hashes_of(model), hashes_of(other)
    n_shared = min(len(expected), len(found))
    is_other = np.ones(len(found), bool)
    is_other[:n_shared] = found[:n_shared] != expected[:n_shared]
    codes = np.flatnonzero(is_other & (found != LEFT_OUT))
    if len(codes) == 0:
        return None
    is_taken = np.append(expected, np.uint64(LEFT_OUT))[codes.clip(max=len(expected))] != LEFT_OUT
    faulty = codes[is_taken] if is_taken.any() else codes[places_of(found[codes], expected) >= 0]
    if len(faulty) == 0:
        return None
    code = int(faulty[0])
    places = np.flatnonzero(expected == found[code])
    instead = f"not {places[0]}" if len(places) else "which is another value's"
    value = other[code].as_py()
    return Difference(f"in its field {name!r}, {value!r:.200} has the code {code}, {instead}")


def match(source_name: str, source: Axis, target: Axis) -> tuple[Array, bool]:
    """Gives each of the source's columns its number in the target, or -1. Both have names.

    Also tells whether the source's ids were used.
    """
    if source.names == target.names and source.ids == target.ids:
        return np.arange(source.n_listed, dtype=np.int32), bool(source.ids)
    # A file may have ids in the place of names, so every pairing is tried.
    pairings = list(product(*(map(without_versions, axis.keys) for axis in (source, target))))
    found = [codes_of(ours, theirs) for ours, theirs in pairings]
    counts = [np.count_nonzero(places >= 0) for places in found]
    # Ids are surer than names, even where they find fewer.
    has_ids = bool(source.ids and target.ids) and 2 * counts[0] >= max(counts) > 0
    best = 0 if has_ids else int(np.argmax(counts))
    keys, places = pairings[best][0], found[best]
    is_by_id = bool(source.ids) and best < len(target.keys)
    if keys.equals(pairings[best][1]):  # so even repeats are told apart
        return np.arange(len(keys), dtype=np.int32), is_by_id
    if not is_by_id:
        theirs = _made_unique(pairings[best][1])
        if _made_unique(keys).equals(theirs):
            return np.arange(len(keys), dtype=np.int32), is_by_id
        if theirs is not pairings[best][1]:
            places = codes_of(keys, theirs)
    _refuse_repeats(source_name, keys, places, ABOUT_IDS if is_by_id else _MAKE_UNIQUE)
    if has_ids:
        _match_the_rest(places, source, target, by_name=found[-1])
    return places.astype(np.int32), is_by_id


def without_versions(ids: pa.Array) -> pa.Array:
    """Drops the `.7` of Ensembl's ids, which differs between releases for the same gene."""
    if not re.search(rb"ENS[A-Z]*G\d+\.\d", ids.buffers()[2] or b""):
        return ids
    import pyarrow.compute as pc  # slow to import

    return pc.replace_substring_regex(ids, r"^(ENS[A-Z]*G\d+)\.\d+$", r"\1")


def _made_unique(names: pa.Array) -> pa.Array:
    """Renames repeats to A-1, A-2 and so on, as AnnData does. Returns `names` if it has none."""
    if names.null_count or len(names.unique()) == len(names):
        return names
    listed = names.to_pylist()
    taken, counts = set(listed), dict[str, int]()
    for place, name in enumerate(listed):
        if name not in counts:
            counts[name] = 0
            continue
        while listed[place] in taken:
            counts[name] += 1
            listed[place] = f"{name}-{counts[name]}"
        taken.add(listed[place])
    return pa.array(listed, names.type)


def _match_the_rest(places: Array, source: Axis, target: Axis, by_name: Array) -> None:
    """Matches by name the columns of which either side does not know the id."""
    ours, theirs = (np.asarray(axis.keys[0].is_null()) for axis in (source, target))
    columns = np.flatnonzero((places < 0) & (by_name >= 0))
    columns = columns[ours[columns] | theirs[by_name[columns]]]
    columns = columns[~np.isin(by_name[columns], places)]
    free, firsts = np.unique(by_name[columns], return_index=True)
    places[columns[firsts]] = free


def _refuse_repeats(source_name: str, keys: pa.Array, places: Array, cure: str) -> None:
    _, firsts, counts = np.unique(places, return_index=True, return_counts=True)
    firsts = np.sort(firsts[(counts > 1) & (places[firsts] >= 0)])
    if len(firsts):
        listed = ", ".join(map(repr, keys.take(firsts[:10]).to_pylist()))
        more = f" and {len(firsts) - 10:,} more" if len(firsts) > 10 else ""
        raise InputError(
            f"{source_name} has several features named {listed}{more}, so they cannot be aligned. "
            f"{cure}"
        )
