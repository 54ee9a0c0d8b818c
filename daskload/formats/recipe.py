"""Reads a new source the way that a dataset's own source was read, for `like=`.

A dataset's recipe is the keywords that converted it. The user may rename columns, and a new source
may lack the labels or some fields.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from daskload.core.builtin_fields import FEATURES, LABELS, extra_names
from daskload.core.errors import InputError
from daskload.core.meaning import Meaning
from daskload.core.schema import CategoryType, DenseType, FieldType, MatrixType, SequenceType
from daskload.formats.options import ReadOptions
from daskload.formats.tables.column_choice import (
    Columns,
    Cut,
    Vocabulary,
    has_hash,
    names_in,
    parts_of,
    with_names,
)
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.tables.spelling import Spelling

DATAFRAME = "dataframe"  # a recipe's format, if its source was a table in memory
_TABLES = ("csv", "parquet", "jsonl", "arrow", DATAFRAME)
# Of the options that a manifest records, those that a recipe keeps. The lists of names and of
# align= are there as checksums, and only show that they were given.
KEYWORDS = (
    *("format", "transpose", "feature_base", "header", "delimiter", "decimal"),
    *("label_format", "transpose_labels", "label_base", "n_labels"),
    *("columns", "aliases", "label_columns", "label_aliases", "fields", "file_field"),
    *("rows", "order", "feature_names", "feature_ids", "label_names", "align"),
)

# Keys of `columns=` that a renaming inherits, unless it gives them itself.
_SETTINGS = ("separator", "fill", "ngrams", "min_count", "max_columns")

_NAME_THE_COLUMNS = "For a CSV file without a header, give its columns' names as header=."

Aliases = dict[str, str]  # a column's name in the source, and the one that the dataset knows it by

logger = logging.getLogger("daskload")


@dataclass(frozen=True)
class Recipe:
    """A dataset's recipe, which chooses the columns of a new source."""

    meaning: Meaning

    def get(self, keyword: str) -> Any:
        return self.meaning.recipe.get(keyword)

    @property
    def has_fixed_columns(self) -> bool:
        """Whether every table must have the features' columns. Listed features may be lacking."""
        may_lack_some = self.get("align") or self.get("lists_features")
        return is_table(self.meaning.recipe) and not may_lack_some

    @property
    def has_text_labels(self) -> bool:
        is_text = self.get("text_labels")
        if is_text is not None:
            return bool(is_text)
        # Earlier releases did not say, but then the labels have names that nobody gave.
        columns = names_in(self.get("label_columns") or ())
        is_unexplained = self.meaning.labels.names != columns and not self.get("label_names")
        return bool(self.meaning.labels.names) and is_unexplained and len(columns) <= 1

    def is_shifted(self, n_columns: int) -> bool:
        """Tells whether a headerless table of `n_columns` is numbered unlike the source.

        The numbers still hold if only the labels are gone, and those were the last columns.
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

    def spellings(self, aliases: Aliases, columns: Iterable[str]) -> dict[str, Spelling]:
        """Tells how a CSV source wrote these columns. Empty for any other source."""
        if self.get("format") != "csv":
            return {}
        columns = list(columns)
        are_whole = self.are_whole(aliases, columns)
        booleans, padded = (self.shown(key, aliases) for key in ("booleans", "padded_columns"))
        return {
            name: Spelling(are_whole.get(name, True), booleans.get(name, "True"), name in padded)
            for name in columns
        }

    def shown(self, keyword: str, aliases: Aliases) -> dict[str, Any]:
        """Returns what the recipe records of some columns, with the aliases undone."""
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
        own = self.get("columns")
        names = self.meaning.features.names or []
        names_are_columns = bool(names) and not self.get("feature_names")
        if own is None and names_are_columns and len(set(names)) == len(names):
            own = list(names)
        if self.get("vocabulary") and isinstance(own, Mapping):
            own = {"min_count": 1} | dict(own)  # so that integers are names too
        return self._renamed(own, self.get("aliases") or {}, given)

    def label_columns(self, given: Columns | None = None) -> tuple[Columns | None, Aliases]:
        """Chooses the labels' columns in a table, as `columns` does the features'."""
        own = self.get("label_columns")
        aliases = self.get("label_aliases") or {}
        if LABELS not in self.meaning.schema:
            return given, {}
        # Beside a known label, a new column is more likely a new label than a renamed one.
        olds, news = names_in(own or ()), names_in(given or ())
        if set(olds) & set(news) and not (self._are_numbers(olds) or parts_of(own)):
            return given, dict(aliases)
        return self._renamed(own, aliases, given)

    def fields(self, given: Sequence[FieldSpec] = ()) -> list[FieldSpec]:
        """Lists the recipe's fields. A given one replaces its namesake, or else comes last."""
        schema = self.meaning.schema
        specs = {spec.name: spec for spec in given}
        found = []
        for name in extra_names(schema):
            own = self._spec(name)
            spec = self._overridden(own, specs.pop(name)) if name in specs else own
            if spec is not None:
                found.append(self._typed(spec, schema[name]))
        return [*found, *specs.values()]

    def _spec(self, name: str) -> FieldSpec | None:
        """Returns how a field was read, or None if it came from no column.

        A field that was added later is sought in the column of its own name.
        """
        if name == self.get("file_field"):
            return None
        stored = (self.get("fields") or {}).get(name)
        type = self.meaning.schema[name]
        if stored is not None:
            is_of_a_file = stored.get("form") in ("file", "sizes")
            return None if is_of_a_file else FieldSpec.from_json(name, stored)
        if isinstance(type, DenseType) and type.components:
            return FieldSpec(name, "dense", type.components)
        return FieldSpec(name, "text" if type.kind == "text" else None, (name,))

    def _overridden(self, own: FieldSpec | None, given: FieldSpec) -> FieldSpec:
        """Applies the user's spec to the recipe's, keeping the old names as aliases."""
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
        ngrams = given.cut.ngrams if given.cut.ngrams > 1 else own.cut.ngrams  # 1 is the default
        cut = Cut(given.cut.separator or own.cut.separator, ngrams)
        aliases = () if aliases == given.columns else aliases
        return replace(given, aliases=aliases, fill=fill, cut=cut, keys=given.keys or own.keys)

    def _typed(self, spec: FieldSpec, type: FieldType) -> FieldSpec:
        """Pins the spec to the stored type, which an empty column, say, would not show."""
        if isinstance(type, CategoryType) and spec.form in (None, "category"):
            categories = self.meaning.categories[spec.name]
            spec = replace(spec, form="category", is_ordered=type.is_ordered)
            return replace(spec, categories=categories, is_pinned=True)
        if isinstance(type, SequenceType) and spec.form in (None, "sequence"):
            categories = self.meaning.categories[spec.name] if type.has_categories else None
            spec = replace(spec, form="sequence", sequence_type=replace(type, feature_role=None))
            return replace(spec, categories=categories, is_pinned=True)
        if isinstance(type, MatrixType) and type.has_categories and not spec.is_hashed:
            categories = self.meaning.categories[spec.name]
            spec = replace(spec, form=spec.form or "indices", min_count=1)
            return replace(spec, categories=categories, is_pinned=True)
        if spec.form == "indices":  # an index past the width is unseen, which is no error
            return replace(spec, n_columns=None)
        if spec.form is None and isinstance(type, DenseType) and type.width is None:
            is_plain = not type.is_time and type.dtype != "bool"
            return replace(spec, form="number") if is_plain else spec
        return spec

    def _renamed(
        self, own: Columns | None, aliases: Mapping[str, str], given: Columns | None
    ) -> tuple[Columns | None, Aliases]:
        """Takes `given` as new names for `own`, if both have the same form."""
        if given is None:
            return own, dict(aliases)
        is_one_name = _form_of(given) == [""] and len(names_in(own or ())) == 1
        if is_one_name and parts_of(own):  # a bare name stands for the same use of that column
            [name] = names_in(given)
            given = with_names(own, lambda _: name)
        if not own or not given or _form_of(own) != _form_of(given):
            return given, {}
        olds, news = names_in(own), names_in(given)
        pairs = self._pairs(olds, news)
        renamed = {new: aliases.get(old, old) for old, new in pairs.items()}
        is_by_place = self._are_numbers(olds) and not has_hash(own)
        columns = given if is_by_place else with_names(own, pairs.__getitem__)
        columns = _with_settings(_with_settings(_without_settings(columns), given), own)
        return columns, {new: known for new, known in renamed.items() if new != known}

    def _pairs(self, olds: Sequence[str], news: Sequence[str]) -> dict[str, str]:
        """Maps old column names to new. Equal names stay, and the rest pair up in order."""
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
        """Tells whether the names are positions of columns in a file without a header."""
        has_header = self.get("format") != "csv" or self.get("header")
        return not has_header and all(map(str.isdecimal, names))


@dataclass(frozen=True, slots=True)
class Inherited:
    """What a format must know when it reads by another dataset's recipe."""

    recipe: Recipe
    fields: frozenset[str]  # those whose columns the recipe names, and the user does not
    is_renumbered: bool  # the features have other column numbers, so the rest may have too
    names_rows: bool  # by the table's index, as when no columns are given
    expects_counts: bool = False  # the other's source held counts, and the user names no matrix

    def narrow(
        self,
        options: ReadOptions,
        fields: Sequence[FieldSpec],
        table: str,
        columns: Collection[str],
        *,
        is_numbered: bool,
    ) -> tuple[ReadOptions, list[FieldSpec]]:
        """Returns the options and fields without the inherited ones that `columns` lack."""
        is_shifted = is_numbered and (self.is_renumbered or self.recipe.is_shifted(len(columns)))
        if FEATURES in self.fields:
            self._require_features(options, table, columns, is_shifted=is_shifted)
        present = () if is_shifted else columns
        kept, absent = [], []
        for spec in fields:
            if spec.name not in self.fields or any(column in present for column in spec.columns):
                kept.append(spec)
            else:
                absent.append(spec.name)
        if LABELS in self.fields and options.label_columns:
            options = replace(options, label_columns=present_labels(options.label_columns, present))
            if not options.label_columns:
                absent.append(LABELS)
        if options.columns == [] and absent and absent != [LABELS] and not kept:
            raise InputError(
                f"{table} has none of the columns of the fields of {self.recipe.meaning.name}, "
                f"such as {fields[0].columns[0]!r}. {_NAME_THE_COLUMNS} If they were renamed, "
                "give fields= with this table's own names."
            )
        if absent:
            level = logging.WARNING if is_shifted or absent != [LABELS] else logging.INFO
            message = "%s has no columns for the %s of %s, so they are left out."
            logger.log(level, message, table, absent, self.recipe.meaning.name)
        return options, kept

    def _require_features(
        self, options: ReadOptions, table: str, columns: Collection[str], *, is_shifted: bool
    ) -> None:
        recipe = self.recipe
        if is_shifted:
            raise InputError(
                f"{table} has {len(columns):,} columns and no header, and the source of "
                f"{recipe.meaning.name} had {recipe.get('n_numbered'):,}, so their numbers do not "
                "mean the same. Give this file's own numbers in columns=, label_columns= and "
                "fields=, in the same form and order as for that source, which had "
                f"columns={options.columns!r:.500}."
            )
        lacking = [name for name in names_in(options.columns or ()) if name not in columns]
        if lacking:
            apart = "; or convert the table by itself, and use dataset.like(other)"
            raise InputError(
                f"{table} lacks the column {lacking[0]!r}, from which {recipe.meaning.name} has "
                f"features. If it was renamed, give columns={options.columns!r:.500}, with this "
                "table's own names in their places. Otherwise add it"
                f"{'' if recipe.meaning.features.is_mixed else apart}. {_NAME_THE_COLUMNS}"
            )


def is_table(recipe: Mapping[str, Any]) -> bool:
    """Tells whether the recipe's source was a table whose columns made the features."""
    return recipe.get("format") in _TABLES and not recipe.get("transpose")


def token_difference(model: Mapping[str, Any], other: Mapping[str, Any], field: str) -> str | None:
    """Says how two recipes make a vocabulary's tokens differently, so that a 0 is not "none"."""
    expected, found = (_tokens_of(recipe, field) for recipe in (model, other))
    if expected and found and expected != found:
        return f"its {field!r} count {' and '.join(found):.300}, not {' and '.join(expected):.300}"
    return None


def _tokens_of(recipe: Mapping[str, Any], field: str) -> list[str]:
    """Describes each part of a matrix that has a vocabulary. Empty if the recipe does not tell."""

    def kind(ngrams: int) -> str:
        return f"n-grams of up to {ngrams} word(s)" if ngrams else "whole strings"

    if field != FEATURES:
        spec = recipe.get("fields", {}).get(field, {})
        return [kind(spec.get("ngrams", 0))] if spec.get("form") in ("words", "indices") else []
    if not recipe.get("vocabulary"):
        return []
    parts = parts_of(recipe["columns"]) or [Vocabulary(())]
    if len(parts) == 1 and isinstance(parts[0], Vocabulary):
        return [kind(parts[0].cut.ngrams)]
    found = []
    for part in parts:
        names = [recipe.get("aliases", {}).get(name, name) for name in part.names]
        if isinstance(part, Vocabulary):
            found.append(f"{kind(part.cut.ngrams)} of {'+'.join(names)!r}")
        else:
            found += map(repr, names)
    return sorted(found)


def present_labels(columns: Columns, present: Collection[str]) -> Columns | None:
    """Keeps the label columns that a source has. Returns None if it has none."""
    names = names_in(columns)
    found = [name for name in names if name in present]
    if found and (len(found) == len(names) or isinstance(columns, Mapping)):
        return columns
    if len(found) == 1:
        return {"dense": found[0]}  # one column alone would be taken for ids
    return found or None


def known_names(options: ReadOptions, specs: Sequence[FieldSpec]) -> Aliases:
    """Collects the aliases of the features' and the fields' columns."""
    aliases = dict(options.aliases or {})
    for spec in specs:
        aliases |= zip(spec.columns, spec.aliases, strict=False)
    return aliases


def _form_of(columns: Columns) -> Any:
    """Blanks the names in a `columns=` value and drops its settings, so that the rest compares."""
    if isinstance(columns, Mapping):
        blank = with_names(columns, lambda _: "")
        return {key: value for key, value in blank.items() if key not in _SETTINGS}
    return "" if isinstance(columns, str) else [_form_of(item) for item in columns]


def _with_settings(columns: Any, other: Any) -> Any:
    """Adds the settings of a `columns=` value of the same form, where `columns` has none."""
    if isinstance(columns, Mapping):
        return {key: other[key] for key in _SETTINGS if key in other} | dict(columns)
    if isinstance(columns, str):
        return columns
    return [_with_settings(*pair) for pair in zip(columns, other, strict=True)]


def _without_settings(columns: Any) -> Any:
    if isinstance(columns, Mapping):
        return {key: value for key, value in columns.items() if key not in _SETTINGS}
    return columns if isinstance(columns, str) else [_without_settings(item) for item in columns]
