"""A recipe: the keywords that made a dataset's numbers from its source, used for another source."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from daskload.core.builtin_fields import FEATURES, LABELS, extra_names
from daskload.core.errors import InputError
from daskload.core.meaning import Meaning
from daskload.core.schema import CategoryType, DenseType, FieldType
from daskload.formats.source import Reading, ReadOptions
from daskload.formats.tables.column_choice import Columns, hashed_parts, names_in
from daskload.formats.tables.field_specs import FieldSpec

DATAFRAME = "dataframe"  # a recipe's format, if its source was a table in memory
# Of the options that a manifest records, those that a recipe keeps. The lists of names and of
# align= are there as checksums, and only show that they were given.
KEYWORDS = (
    *("format", "transpose", "feature_base", "header", "delimiter", "decimal"),
    *("label_format", "transpose_labels", "label_base", "n_labels"),
    *("columns", "aliases", "label_columns", "label_aliases", "fields", "file_field"),
    *("feature_names", "label_names", "align"),
)

Aliases = dict[str, str]  # a column's name in the source, and the one that the dataset knows it by

logger = logging.getLogger("daskload")


def is_table(recipe: Mapping[str, Any]) -> bool:
    """Whether its source had a column for each feature, or some that make them."""
    return recipe.get("format") in ("csv", "parquet", DATAFRAME) and not recipe.get("transpose")


@dataclass(frozen=True)
class Recipe:
    meaning: Meaning

    def get(self, keyword: str) -> Any:
        return self.meaning.recipe.get(keyword)

    @property
    def has_fixed_columns(self) -> bool:
        """Whether every table must have the features' columns. Listed features may be lacking."""
        return is_table(self.meaning.recipe) and not (
            self.get("align") or self.get("lists_features")
        )

    @property
    def has_text_labels(self) -> bool:
        if (is_text := self.get("text_labels")) is not None:
            return bool(is_text)
        # Earlier releases did not say, but then the labels have names that nobody gave.
        columns = names_in(self.get("label_columns") or ())
        is_unexplained = self.meaning.labels.names != columns and not self.get("label_names")
        return bool(self.meaning.labels.names) and is_unexplained and len(columns) <= 1

    def is_shifted(self, n_columns: int) -> bool:
        """Whether so many columns without a header cannot have the numbers that the source's had.

        They can if only the labels are gone, and those were the last.
        """
        n_numbered = self.get("n_numbered")
        if n_numbered in (None, n_columns):
            return False
        gone = set(map(str, range(n_columns, n_numbered)))
        return not gone or gone != set(names_in(self.get("label_columns") or ()))

    def are_whole(self, aliases: Aliases, columns: Iterable[str]) -> dict[str, bool]:
        """Tells for each column whether 7.0 stands for 7 in its text. Empty if none is known."""
        if self.get("whole_columns") is None:
            return {}
        known = set(self.get("whole_columns"))
        return {column: aliases.get(column, column) in known for column in columns}

    def shown(self, keyword: str, aliases: Aliases) -> dict[str, Any]:
        """What the source showed of some columns, under their names in the last source."""
        found = self.get(keyword) or {}
        found = found if isinstance(found, Mapping) else dict.fromkeys(found)
        names = {known: name for name, known in aliases.items()}
        return {names.get(known, known): value for known, value in found.items()}

    @property
    def labels_are_names(self) -> bool:
        """Whether even a number in the labels' column is a name, and not an id."""
        names = self.meaning.labels.names or ()
        return self.has_text_labels and any(
            name.lstrip("-")[:1].isdecimal() or name == "NA" for name in names
        )

    def columns(self, given: Columns | None = None) -> tuple[Columns | None, Aliases]:
        """Chooses the features' columns in a table. Those that the user gives are renamings."""
        if not self.has_fixed_columns:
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
        if not own or not given or _form_of(own) != _form_of(given):
            return given, {}
        olds, news = names_in(own), names_in(given)
        pairs = self._pairs(olds, news)
        renamed = {new: aliases.get(old, old) for old, new in pairs.items()}
        is_by_place = self._are_numbers(olds) and not hashed_parts(own)
        columns = given if is_by_place else _with_names(own, pairs.__getitem__)
        return columns, {new: known for new, known in renamed.items() if new != known}

    def _pairs(self, olds: Sequence[str], news: Sequence[str]) -> dict[str, str]:
        """What each old column is called now. A name stays, and the others pair up in order."""
        if self._are_numbers(olds) and set(olds) != set(news):
            return dict(zip(olds, news, strict=True))
        shared = set(olds) & set(news)
        others = (name for name in news if name not in shared)
        pairs = {old: old if old in shared else next(others, old) for old in olds}
        if len(olds) - len(shared) > 1:  # only their order tells which is which
            read_as = ", ".join(f"{new!r} as {old!r}" for old, new in pairs.items() if new != old)
            logger.warning("To be like %s, this reads %.1000s.", self.meaning.name, read_as)
        return pairs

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
    inherited, options = reading.inherited, reading.options
    if inherited is None:
        return reading
    recipe = inherited.recipe
    is_shifted = is_numbered and (inherited.is_renumbered or recipe.is_shifted(len(columns)))
    if FEATURES in inherited.fields:
        if is_shifted:
            raise InputError(
                f"{table} has {len(columns):,} columns and no header, and the source of "
                f"{recipe.meaning.name} had {recipe.get('n_numbered'):,}, so their numbers do not "
                "mean the same. Give this file's own numbers in columns=, label_columns= and "
                "fields=, in the same form and order as for that source, which had "
                f"columns={options.columns!r:.500}."
            )
        names = names_in(options.columns or ())
        if lacking := [name for name in names if name not in columns]:
            apart = "; or convert the table by itself, and use dataset.like(other)"
            raise InputError(
                f"{table} lacks the column {lacking[0]!r}, from which {recipe.meaning.name} has "
                f"features. If it was renamed, give columns={options.columns!r:.500}, with this "
                "table's own names in their places. Otherwise add it"
                f"{'' if recipe.meaning.features.is_mixed else apart}."
            )
    present = () if is_shifted else columns
    fields = [
        spec
        for spec in reading.fields
        if spec.name not in inherited.fields or any(column in present for column in spec.columns)
    ]
    absent = [spec.name for spec in reading.fields if spec.name not in {s.name for s in fields}]
    if LABELS in inherited.fields and options.label_columns:
        label_columns = present_labels(options.label_columns, present)
        absent += [] if label_columns else [LABELS]
        options = replace(options, label_columns=label_columns)
    if absent:
        level = logging.WARNING if is_shifted or absent != [LABELS] else logging.INFO
        message = "%s has no columns for the %s of %s, so they are left out."
        logger.log(level, message, table, absent, recipe.meaning.name)
    return replace(reading, options=options, fields=fields)


def present_labels(columns: Columns, present: Collection[str]) -> Columns | None:
    """Those of the labels' columns that a source has; None if it has none."""
    names = names_in(columns)
    found = [name for name in names if name in present]
    if found and (len(found) == len(names) or isinstance(columns, Mapping)):
        return columns
    # One column alone would be taken for ids.
    return {"dense": found[0]} if len(found) == 1 else found or None


def known_names(options: ReadOptions, specs: Sequence[FieldSpec]) -> Aliases:
    """Every renamed column of the features and the fields."""
    aliases = dict(options.aliases or {})
    for spec in specs:
        aliases |= zip(spec.columns, spec.aliases, strict=False)
    return aliases


def _with_names(columns: Any, rename: Callable[[str], str]) -> Any:
    """The same choice of columns under other names."""
    if isinstance(columns, str):
        return rename(columns)
    if isinstance(columns, Mapping):
        return {key: _with_names(value, rename) for key, value in columns.items()}
    if isinstance(columns, Sequence):
        return [_with_names(item, rename) for item in columns]
    return columns


def _form_of(columns: Columns) -> Any:
    return _with_names(columns, lambda _: "")
