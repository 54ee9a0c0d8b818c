"""What is to be read, checked, with the files that it names looked up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskload.dataset.encoder import unchanged_meaning_of
from daskload.jobs.convert.align import Alignment, alignment
from daskload.jobs.convert.keywords import find_like, with_recipe
from daskload.jobs.convert.names import Names
from daskload.jobs.convert.options import SourceOptions
from daskload.jobs.inputs import Input
from daskload.segments.builtin import FEATURES, LABELS
from daskload.segments.meaning import Meaning
from daskload.segments.stored.manifest import checksum
from daskload.sources.column_choice import hashed_parts, plain
from daskload.sources.fields.spec import FieldSpec, checked_name, parse_fields
from daskload.sources.interface import Inherited, ReadOptions
from daskload.sources.recipe import Recipe
from daskload.storage.location import Location
from daskload.support.arguments import flag, optional_whole_number
from daskload.table.schema import Schema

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
