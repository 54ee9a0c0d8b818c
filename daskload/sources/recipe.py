"""A recipe: the keywords that made a dataset's numbers from its source, used for another source."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from daskload.segments.builtin import FEATURES, LABELS, extra_names
from daskload.segments.meaning import Meaning
from daskload.sources.column_choice import Columns, hashed_parts, names_in
from daskload.sources.fields.spec import FieldSpec
from daskload.sources.interface import Reading
from daskload.support.errors import InputError
from daskload.table.schema import CategoryType, DenseType, FieldType

TABLE_FORMATS = ("csv", "parquet")
# Of the options that a manifest records, those that say how to read a source.
KEYWORDS = (
    *("format", "transpose", "feature_base", "header", "delimiter", "decimal", "align"),
    *("label_format", "transpose_labels", "label_base", "n_labels"),
    *("columns", "aliases", "label_columns", "label_aliases", "fields", "file_field"),
    "feature_names",  # as a checksum
)

Aliases = dict[str, str]  # a column's name in the source, and the one that the dataset knows it by


@dataclass(frozen=True)
class Recipe:
    meaning: Meaning

    def get(self, keyword: str) -> Any:
        return self.meaning.recipe.get(keyword)

    @property
    def is_of_table(self) -> bool:
        """Whether the features are a table's columns, and not a list that the source gave."""
        is_listed = self.get("transpose") or self.get("align")
        return self.get("format") in TABLE_FORMATS and not is_listed

    @property
    def labels_are_names(self) -> bool:
        """Whether even a number in the labels' column is a name, and not an id."""
        names, columns = self.meaning.labels.names or (), self.get("label_columns") or ()
        was_text = self.get("text_labels")
        if was_text is None:  # earlier releases did not say
            was_text = not self.get("label_names") and len(names_in(columns)) <= 1
        return bool(was_text) and any(name.lstrip("-")[:1].isdecimal() for name in names)

    def columns(self, given: Columns | None = None) -> tuple[Columns | None, Aliases]:
        """Chooses the features' columns in a table. Those that the user gives are renamings."""
        if not self.is_of_table:
            return given, {}
        names, own = self.meaning.features.names or [], self.get("columns")
        are_its_own = names and not self.get("feature_names")
        if own is None and are_its_own and len(set(names)) == len(names):
            own = names
        return self._renamed(own, self.get("aliases") or {}, given)

    def label_columns(self, given: Columns | None = None) -> tuple[Columns | None, Aliases]:
        own, aliases = self.get("label_columns"), self.get("label_aliases") or {}
        if LABELS not in self.meaning.schema:
            return given, {}
        # Beside a known label, a new column is more likely a new label than a renamed one.
        olds, news = names_in(own or ()), names_in(given or ())
        if set(olds) & set(news) and not self._are_numbers(olds):
            return given, dict(aliases)
        return self._renamed(own, aliases, given)

    def fields(self, given: Sequence[FieldSpec] = ()) -> list[FieldSpec]:
        """The recipe's fields, with those that the user gives in their place, or else after."""
        schema, specs = self.meaning.schema, {spec.name: spec for spec in given}
        found = []
        for name in extra_names(schema):
            own = self._spec(name)
            spec = self._overridden(own, specs.pop(name)) if name in specs else own
            if spec is not None:
                found.append(self._typed(spec, schema[name]))
        return [*found, *specs.values()]

    def _spec(self, name: str) -> FieldSpec | None:
        """None if no column holds the field. One that was added is sought under its own name."""
        if name == self.get("file_field"):
            return None
        stored, type = (self.get("fields") or {}).get(name), self.meaning.schema[name]
        if stored is not None:
            return None if stored.get("form") == "file" else FieldSpec.from_json(name, stored)
        if isinstance(type, DenseType) and type.components:
            return FieldSpec(name, "dense", type.components)
        return FieldSpec(name, "text" if type.kind == "text" else None, (name,))

    def _overridden(self, own: FieldSpec | None, given: FieldSpec) -> FieldSpec:
        if own is None or len(own.columns) != len(given.columns):
            return given
        if given.form is None and own.form is not None:  # only the column's name has changed
            given = replace(own, columns=given.columns)
        if given.form != own.form:
            return given
        known = dict(zip(own.columns, own.aliases or own.columns, strict=True))
        olds = {new: old for old, new in self._pairs(own.columns, given.columns).items()}
        aliases = tuple(known[olds[column]] for column in given.columns)
        fill = own.fill if given.fill is None else given.fill
        return replace(given, aliases=() if aliases == given.columns else aliases, fill=fill)

    def _typed(self, spec: FieldSpec, type: FieldType) -> FieldSpec:
        """The new column may look like another type than the first did, as when it is empty."""
        if isinstance(type, CategoryType) and spec.form in (None, "category"):
            categories = self.meaning.categories[spec.name]
            return replace(spec, form="category", categories=categories, is_ordered=type.is_ordered)
        if spec.form == "indices":  # an index past the width is unseen, which is no error
            return replace(spec, n_columns=None)
        if spec.form is None and isinstance(type, DenseType) and type.width is None:
            is_plain = not type.is_time and type.dtype != "bool"
            return replace(spec, form="number") if is_plain else spec
        return spec

    def _renamed(
        self, own: Columns | None, aliases: Mapping[str, str], given: Columns | None
    ) -> tuple[Columns | None, Aliases]:
        if given is None:
            return own, dict(aliases)
        if not own or not given or _with_names(own, None) != _with_names(given, None):
            return given, {}
        olds, news = names_in(own), names_in(given)
        pairs = self._pairs(olds, news)
        renamed = {new: aliases.get(old, old) for old, new in pairs.items()}
        is_by_place = self._are_numbers(olds) and not hashed_parts(own)
        columns = given if is_by_place else _with_names(own, pairs)
        return columns, {new: known for new, known in renamed.items() if new != known}

    def _pairs(self, olds: Sequence[str], news: Sequence[str]) -> dict[str, str]:
        """What each old column is called now. A name stays, and the others pair up in order."""
        if self._are_numbers(olds) and set(olds) != set(news):
            return dict(zip(olds, news, strict=True))
        shared = set(olds) & set(news)
        others = (name for name in news if name not in shared)
        return {old: old if old in shared else next(others, old) for old in olds}

    def _are_numbers(self, names: Sequence[str]) -> bool:
        """Whether they are the places of columns in a file without a header."""
        has_header = self.get("format") != "csv" or self.get("header")
        return not has_header and all(map(str.isdecimal, names))


def for_table(
    reading: Reading, table: str, columns: Collection[str], *, is_numbered: bool = False
) -> Reading:
    """Leaves out the recipe's labels and fields that a source lacks. Its features must be there.

    With `is_numbered`, the columns have no names but their places.
    """
    like, options = reading.like, reading.options
    if like is None:
        return reading
    is_shifted = is_numbered and (like.is_renumbered or like.n_numbered not in (None, len(columns)))
    if FEATURES in like.inherited:
        if is_shifted:
            raise InputError(
                f"{table} has {len(columns):,} columns and no header, and the source of "
                f"{like.name} had {like.n_numbered:,}, so their numbers do not mean the same. Give "
                "this file's own numbers in columns=, label_columns= and fields=, in the same "
                "order as for that source."
            )
        if lacking := [name for name in names_in(options.columns or ()) if name not in columns]:
            raise InputError(
                f"{table} lacks the column {lacking[0]!r}, from which {like.name} has features. If "
                "it was renamed, list this table's own names in columns=. Otherwise add it; or "
                "convert the table by itself, and use dataset.like(other)."
            )
    present = () if is_shifted else columns
    fields = [
        spec
        for spec in reading.fields
        if spec.name not in like.inherited or any(column in present for column in spec.columns)
    ]
    absent = [spec.name for spec in reading.fields if spec.name not in {s.name for s in fields}]
    if LABELS in like.inherited and options.label_columns:
        label_columns = present_labels(options.label_columns, present)
        absent += [] if label_columns else [LABELS]
        options = replace(options, label_columns=label_columns)
    if absent:
        level = logging.WARNING if is_shifted or absent != [LABELS] else logging.INFO
        message = "%s has no columns for the %s of %s, so they are left out."
        logging.getLogger("daskload").log(level, message, table, absent, like.name)
    return replace(reading, options=options, fields=fields)


def present_labels(columns: Columns, present: Collection[str]) -> Columns | None:
    """Those of the labels' columns that a source has; None if it has none."""
    names = names_in(columns)
    found = [name for name in names if name in present]
    if found and (len(found) == len(names) or isinstance(columns, Mapping)):
        return columns
    # One column alone would be taken for ids.
    return {"dense": found[0]} if len(found) == 1 else found or None


def _with_names(columns: Any, names: Mapping[str, str] | None) -> Any:
    """The same choice of columns under other names. With None, only its form is left."""
    if isinstance(columns, str):
        return names[columns] if names else None
    if isinstance(columns, Mapping):
        return {key: _with_names(value, names) for key, value in columns.items()}
    if isinstance(columns, Sequence):
        return [_with_names(item, names) for item in columns]
    return columns
