"""What is to be read, checked, with the files that it names looked up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskload.core.arguments import flag, optional_whole_number
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.meaning import Meaning
from daskload.core.schema import Schema
from daskload.dataset.encoder import unchanged_meaning_of
from daskload.formats.recipe import DATAFRAME, Recipe, is_table
from daskload.formats.source import Inherited, ReadOptions
from daskload.formats.tables.column_choice import hashed_parts, names_in, plain
from daskload.formats.tables.field_specs import FieldSpec, checked_name, parse_fields
from daskload.jobs.convert.align import Alignment, Names, alignment
from daskload.jobs.convert.options import SourceOptions
from daskload.jobs.inputs import Input
from daskload.storage.location import Location

# For `like=`: fills in the keywords that the user has left out, from the other's recipe.

_OF_ONE_FORMAT = ("transpose", "feature_base", "header", "delimiter", "decimal")


def find_like(find: Callable[[str | None], Input], given: str | None, own: str | None) -> Input:
    """Finds files in the format that they show; or, failing that, in the recipe's own."""
    if given is not None or own in (None, DATAFRAME):
        return find(given)
    try:
        found = find(None)
    except InputError:
        return find(own)
    # Any text passes for ids, and a 10x matrix for a plain one.
    is_vague = _format_of(found) == "ids" or (_format_of(found), own) == ("mtx", "10x")
    if is_vague and _format_of(found) != own:
        with suppress(InputError):
            return find(own)
    return found


def with_recipe(
    recipe: Recipe,
    asked: SourceOptions,
    given: list[FieldSpec],
    features: Input,
    labels: Input | None,
) -> tuple[SourceOptions, list[FieldSpec], Inherited]:
    """Fills in the keywords that the user has left out, where they apply to these sources."""
    target, format = recipe.meaning, _format_of(features)
    found: dict[str, Any] = {"dtype": target.schema.matrix(FEATURES).dtype}
    if format == recipe.get("format"):
        found |= {name: recipe.get(name) for name in _OF_ONE_FORMAT}
    if format == "svmlight":  # whose files may state their own
        found.pop("feature_base", None)
    if labels is not None and _format_of(labels) == recipe.get("label_format"):
        found["transpose_labels"] = recipe.get("transpose_labels")
    if features.files and recipe.get("file_field") not in [spec.name for spec in given]:
        found["file_field"] = recipe.get("file_field")
    holder = labels or features
    if ("feature_base" if labels else "label_base") in holder.keywords:
        found["label_base"] = recipe.get("label_base")
    # Other widths are left open, since an id past them is only unseen.
    is_yes_or_no = target.labels.n_columns == 1 and not recipe.has_text_labels
    is_yes_or_no &= "indices" not in (recipe.get("label_columns") or ())
    if is_yes_or_no or recipe.get("n_labels") == 0:
        found["n_labels"] = target.labels.n_columns
    found = {name: value for name, value in found.items() if getattr(asked, name) is None}
    filled = replace(asked, **found)

    inherited, own_columns = set[str](), recipe.get("columns")
    if is_table({"format": format, "transpose": filled.transpose}):
        if not target.recipe and asked.columns is None:
            raise InputError(
                f"{target.name} is a copy from an earlier release, and does not record which "
                "columns of a table it was made from. Pass the dataset that it was copied from as "
                "like=, or give columns= and label_columns= too."
            )
        columns, aliases = recipe.columns(plain(asked.columns))
        filled = replace(filled, columns=columns, aliases=aliases or None)
        inherited |= {FEATURES} if asked.columns is None and recipe.has_fixed_columns else set()
    elif asked.columns is None and _shares_matrix_names(recipe, features):
        filled = replace(filled, columns=own_columns)
    has_label_columns = ("columns" if labels else "label_columns") in holder.keywords
    if has_label_columns and not (filled.transpose and labels is None):
        columns, aliases = recipe.label_columns(plain(asked.label_columns))
        filled = replace(filled, label_columns=columns, label_aliases=aliases or None)
    if asked.label_columns is None and labels is None and LABELS in target.schema:
        inherited.add(LABELS)

    fields, named = recipe.fields(given), {spec.name for spec in given}
    if "fields" not in features.keywords or filled.transpose:
        fields = [spec for spec in fields if spec.name in named]
    fields = [spec for spec in fields if spec.name in named or spec.name != filled.file_field]
    is_renumbered = bool(own_columns and asked.columns)
    is_renumbered &= set(names_in(own_columns or ())) != set(names_in(filled.columns or ()))
    names_rows = bool(recipe.get("names_rows")) or (own_columns is None and asked.columns is None)
    inherited |= {spec.name for spec in fields} - named
    return filled, fields, Inherited(recipe, frozenset(inherited), is_renumbered, names_rows)


def _format_of(input: Input) -> str | None:
    return input.format.name if input.format else None


def _shares_matrix_names(recipe: Recipe, features: Input) -> bool:
    """Whether the recipe's `columns` can choose a matrix in this source, as in its own."""
    format = _format_of(features)
    if format == "10x" and not features.files[0].location.name.endswith(".h5"):
        return False
    return format == recipe.get("format") and format in ("anndata", "10x")


DTYPES = ("float32", "float64", "int64")
_DELIMITERS = "\t ,;|:~^!@$%&*/=\x01"  # the last is Hive's
_FORMAT_KEYWORDS = (
    "feature_base",
    "label_base",
    "transpose",
    "columns",
    "label_columns",
    "header",
    "delimiter",
    "decimal",
    "align",
)
_SHARED_KEYWORDS = ("header", "delimiter", "decimal")  # for the features' and the labels' files


@dataclass(frozen=True)
class Sources:
    features: Input
    companions: dict[str, Input]  # matrices from other files: the labels, and fields
    fields: list[FieldSpec]
    file_field: str | None
    names: dict[str, Names]  # of the features and of the labels, where given
    align: Alignment | None
    chosen: dict[str, Any]  # the options, as a manifest records them
    like: Meaning | None  # which the result is to have
    inherited: Inherited | None

    @classmethod
    def find(
        cls,
        source: Any,
        asked: SourceOptions,
        dest: Location | None,
        storage_options: Mapping[str, Any] | None,
    ) -> Sources:
        options = _read_options(asked)
        align, fields = alignment(asked.align, asked.source_options), parse_fields(asked.fields)
        like, inherited, found = None, None, dict[str, Input]()
        if asked.like is not None:
            like = unchanged_meaning_of(asked.like, storage_options)
            recipe = Recipe(like)
            if align is not None:
                raise ValueError("like= chooses the features already. Leave out align=.")
            found = _find_by_recipe(recipe, source, asked, options, dest)
            asked, fields, inherited = with_recipe(
                recipe, asked, fields, found[FEATURES], found.get(LABELS)
            )
            may_differ = "align" in found[FEATURES].keywords and len(found[FEATURES].files) > 1
            options = replace(_read_options(asked), align=may_differ)
            like = _with_dtype(like, options.dtype)
        file_field = None if asked.file_field is None else checked_name(asked.file_field)
        if file_field in [spec.name for spec in fields]:
            raise ValueError(f"fields and file_field both name {file_field!r}. Rename one.")
        features, companions = _find_inputs(source, asked, options, fields, dest, found)
        names = {
            matrix: Names.of(keyword, given, asked.source_options)
            for matrix, keyword in ((FEATURES, "feature_names"), (LABELS, "label_names"))
            if (given := getattr(asked, keyword)) is not None
        }
        inputs = [features, *companions.values()]
        # Defaults are left out, so a keyword that a later release adds changes no fingerprint.
        defaults = asdict(ReadOptions())
        chosen = {name: value for name, value in asdict(options).items() if value != defaults[name]}
        chosen |= {"dtype": options.dtype}
        chosen |= {i.options.keyword("format"): i.format.name for i in inputs if i.format}
        chosen |= {"fields": {spec.name: spec.described() for spec in fields}} if fields else {}
        chosen |= {"file_field": file_field} if file_field else {}
        chosen |= {"transpose_labels": True} if asked.transpose_labels else {}
        chosen |= {each.keyword: checksum(each.texts) for each in names.values()}
        chosen |= {"align": align if isinstance(align, str) else checksum(align)} if align else {}
        if like is not None:
            chosen.pop("align", None)
            chosen["like"] = f"{checksum(like.to_json()):08x}"
        return cls(features, companions, fields, file_field, names, align, chosen, like, inherited)

    @property
    def inputs(self) -> list[Input]:
        return [self.features, *self.companions.values()]


def _read_options(asked: SourceOptions) -> ReadOptions:
    try:
        dtype = np.dtype("float32" if asked.dtype is None else asked.dtype).name
    except TypeError:
        dtype = ""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; not {asked.dtype!r}.")
    numbers = {
        name: optional_whole_number(name, getattr(asked, name), minimum=0)
        for name in ("n_features", "n_labels", "feature_base", "label_base")
    }
    for name in ("feature_base", "label_base"):
        if numbers[name] not in (None, 0, 1):
            raise ValueError(f"{name} must be 0 or 1, not {numbers[name]}.")
    columns = plain(asked.columns)
    if columns == []:
        raise ValueError(
            "columns= is empty. Name the columns that hold the features; or leave it out, to take "
            "all that are not labels or fields."
        )
    if asked.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ","; not {asked.decimal!r}.')
    if asked.delimiter not in (None, *_DELIMITERS):
        raise ValueError(
            'delimiter must be one mark, such as ";" or "\\t", or " " for any run of blanks; not '
            f"{asked.delimiter!r}."
        )
    return ReadOptions(
        dtype=dtype,
        n_features=numbers["n_features"],
        n_labels=numbers["n_labels"],
        feature_base=numbers["feature_base"],
        label_base=numbers["label_base"],
        transpose=flag("transpose", asked.transpose is not None and asked.transpose),
        check_counts=flag("check_counts", asked.check_counts),
        columns=columns,
        label_columns=plain(asked.label_columns),
        aliases=asked.aliases,
        label_aliases=asked.label_aliases,
        align=asked.align is not None,
        header=None if asked.header is None else flag("header", asked.header),
        delimiter=asked.delimiter,
        decimal=asked.decimal,
    )


def _with_dtype(meaning: Meaning, dtype: str) -> Meaning:
    features = replace(meaning.schema.matrix(FEATURES), dtype=dtype)
    return replace(meaning, schema=Schema.of([*meaning.schema, (FEATURES, features)]))


def _find_by_recipe(
    recipe: Recipe, source: Any, asked: SourceOptions, options: ReadOptions, dest: Location | None
) -> dict[str, Input]:
    """Which of a recipe's keywords apply depends on the sources' formats, so they come first."""

    def find(source: Any, options: ReadOptions, n_paired: int, format: str | None) -> Input:
        storage = asked.source_options
        return Input.find(source, format, options, dest, storage, asked.compression, n_paired)

    features = find_like(partial(find, source, options, 0), asked.format, recipe.get("format"))
    if asked.labels is None:
        return {FEATURES: features}
    columns = options.label_columns or recipe.get("label_columns")
    for_labels = replace(options.for_labels(), columns=columns)
    find_labels = partial(find, asked.labels, for_labels, len(features.files))
    labels = find_like(find_labels, asked.label_format, recipe.get("label_format"))
    return {FEATURES: features, LABELS: labels}


def _find_inputs(
    source: Any,
    asked: SourceOptions,
    options: ReadOptions,
    fields: list[FieldSpec],
    dest: Location | None,
    found: Mapping[str, Input],
) -> tuple[Input, dict[str, Input]]:
    """`found` has any that a recipe has needed already."""

    def find(source: Any, format: str | None, options: ReadOptions, n_paired: int = 0) -> Input:
        role = options.field or (LABELS if options.is_labels else FEATURES)
        if role in found:
            return replace(found[role], options=options)
        storage = asked.source_options
        return Input.find(source, format, options, dest, storage, asked.compression, n_paired)

    companions = {}
    if asked.labels is None:
        for name in ("label_format", "transpose_labels"):
            if getattr(asked, name):
                raise ValueError(f"{name} describes labels=, which was not given.")
        features = find(source, asked.format, options)
    else:
        _refuse_other_index(source, asked.labels)
        no_labels = replace(
            options, n_labels=None, label_base=None, label_columns=None, skips_labels=True
        )
        transpose = flag(
            "transpose_labels", asked.transpose_labels is not None and asked.transpose_labels
        )
        features = find(source, asked.format, no_labels)
        for_labels = replace(options.for_labels(), transpose=transpose)
        companions[LABELS] = find(asked.labels, asked.label_format, for_labels, len(features.files))
    for spec in (spec for spec in fields if spec.form == "file"):
        field_options = spec.read_options(options.dtype, check_counts=options.check_counts)
        companions[spec.name] = find(spec.file, spec.format, field_options, len(features.files))
    inputs = [features, *companions.values()]
    if asked.feature_names is not None:  # which align= can go by in any format
        inputs[0] = replace(features, options=replace(features.options, align=False))
    _refuse_idle_keywords(inputs)
    if hashed_parts(options.label_columns):
        raise ValueError(
            "A hash makes features or a field. For labels that are text, name the column."
        )
    if hashed_parts(options.columns) and "hash" not in features.keywords:
        raise ValueError(f"A hash in columns= is for Parquet and CSV, not {_kind_of(features)}.")
    if "fields" not in features.keywords and (specs := [s for s in fields if s.form != "file"]):
        raise ValueError(
            f"The field {specs[0].name!r} names a column, and fields are not read from "
            f"{_kind_of(features)}. Convert without it, then call daskload.add_fields."
        )
    if asked.file_field is not None and not features.files:
        raise ValueError("file_field does not apply to arrays. Use daskload.add_fields.")
    return features, companions


def _refuse_other_index(source: Any, labels: Any) -> None:
    """pandas would line two frames up by their indexes, where `convert` goes by position."""
    ours: Any = getattr(source, "index", None)
    theirs: Any = getattr(labels, "index", None)
    if not (hasattr(ours, "isin") and hasattr(theirs, "isin")):
        return
    if len(ours) == len(theirs) and ours.isin(theirs).all() and not ours.equals(theirs):
        raise ValueError(
            "labels has the index of the source in another order, and they match by position. "
            "Pass labels.loc[source.index]; or, if it is right as it stands, its to_numpy()."
        )


def _kind_of(input: Input) -> str:
    return f"the {input.format.name} format" if input.format else "arrays"


def _refuse_idle_keywords(inputs: list[Input]) -> None:
    """A keyword that is silently ignored would leave its user with other data than they meant."""
    for input in inputs:
        for name in _FORMAT_KEYWORDS:
            is_set = getattr(input.options, name) is not getattr(ReadOptions(), name)
            users = inputs if name in _SHARED_KEYWORDS else [input]
            if is_set and not any(name in user.keywords for user in users):
                raise ValueError(
                    f"{input.options.keyword(name)} does not apply to {_kind_of(input)}."
                    + (f" {input.files[0]} is read as that." if input.files else "")
                )
