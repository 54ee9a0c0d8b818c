"""Looks up what a conversion reads: its files or arrays, lists of names, and `like=`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from daskload.core.alignment import AlignBy
from daskload.core.builtin_fields import FEATURES, LABELS, RESERVED_NAMES
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.meaning import Meaning
from daskload.core.schema import Schema
from daskload.dataset.like import unchanged_meaning_of
from daskload.formats.given_names import GivenNames, align_by
from daskload.formats.recipe import DATAFRAME, Recipe, is_table
from daskload.formats.source import Inherited, ReadOptions
from daskload.formats.tables.column_choice import Columns, Hash, Vocabulary, names_in, parts_of
from daskload.formats.tables.field_specs import FieldSpec, checked_name, parse_fields
from daskload.jobs.convert.all_fields import AskedFields, other_fields
from daskload.jobs.convert.options import ConvertOptions, with_recipe
from daskload.jobs.convert.sizes import GroupSizes
from daskload.jobs.inputs import Input
from daskload.storage.location import Location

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
    """What a conversion reads."""

    options: ConvertOptions  # with what `like=` has filled in
    features: Input
    companions: dict[str, Input]  # matrices from other files: the labels, and fields
    fields: list[FieldSpec]
    sizes: list[GroupSizes]  # for the fields that number groups, which are not among `fields`
    names: dict[str, GivenNames]  # of the features and of the labels, where given
    ids: GivenNames | None  # of the features
    align: AlignBy | None
    chosen: dict[str, Any]  # the options that decide the rows, as a manifest records them
    like: Meaning | None  # which the result is to have
    inherited: Inherited | None

    @classmethod
    def find(cls, source: Any, asked: ConvertOptions, dest: Location | None) -> Sources:
        """Look up `source`, and the files and the dataset that the options name."""
        read_options = asked.read_options()
        align = align_by(asked.align, asked.source_options)
        wanted = AskedFields.of(asked.fields)
        fields = parse_fields(wanted.named)
        given_groups = asked.groups
        if isinstance(asked.header, list) and asked.format is None and asked.labels is None:
            asked = replace(asked, format="csv")  # whatever the file is called
        like = inherited = None
        if asked.like is not None:
            like = unchanged_meaning_of(asked.like, asked.storage_options)
        found: dict[str, Input] = {}
        if _wants_table(asked, like) and (tables := Input.of_tables(source, read_options)):
            found[FEATURES] = tables
        if like is not None:
            recipe = Recipe(like)
            if align is not None:
                raise ValueError("like= chooses the features already. Leave out align=.")
            found = _find_by_recipe(recipe, source, asked, read_options, dest, found.get(FEATURES))
            asked, fields, inherited = with_recipe(
                recipe, asked, fields, found[FEATURES], found.get(LABELS)
            )
            may_differ = "align" in found[FEATURES].keywords and len(found[FEATURES].files) > 1
            read_options = replace(asked.read_options(), align=may_differ)
            like = _with_dtype(like, read_options.dtype)
        if asked.rows is not None:
            fields = _with_sequences_of_features(asked.columns, fields)
        if asked.file_field is not None:
            asked = replace(asked, file_field=checked_name(asked.file_field))
        if asked.file_field in [spec.name for spec in fields]:
            raise ValueError(f"fields and file_field both name {asked.file_field!r}. Rename one.")
        named = [asked.file_field, *(spec.name for spec in fields)]
        if isinstance(given_groups, str) and given_groups not in named:
            fields += parse_fields([given_groups])
        sizes = [GroupSizes.read(s, asked.source_options) for s in fields if s.form == "sizes"]
        if sizes and dest is None:
            raise ValueError("A field of 'sizes' must be stored. Use daskload.convert.")
        fields = [spec for spec in fields if spec.form != "sizes"]
        features, companions = _find_inputs(source, asked, read_options, fields, dest, found)
        if wanted.wants_others:
            taken = [asked.file_field, *(each.field for each in sizes)]
            fields += other_fields(features, read_options, fields, taken, wanted.unwanted)
        _refuse_misapplied(asked, fields, features, companions)
        given_names = {FEATURES: "feature_names", LABELS: "label_names"}
        names = {
            matrix: GivenNames.of(keyword, getattr(asked, keyword), asked.source_options)
            for matrix, keyword in given_names.items()
            if getattr(asked, keyword) is not None
        }
        ids = None
        if not isinstance(asked.feature_ids, str | bool | None):
            ids = GivenNames.of("feature_ids", asked.feature_ids, asked.source_options)
        sources = cls(
            asked, features, companions, fields, sizes, names, ids, align, {}, like, inherited
        )
        return replace(sources, chosen=sources._recorded(read_options))

    @property
    def inputs(self) -> list[Input]:
        return [self.features, *self.companions.values()]

    def _recorded(self, read_options: ReadOptions) -> dict[str, Any]:
        # Defaults are left out, so a keyword that a later release adds changes no fingerprint.
        defaults = asdict(ReadOptions())
        chosen = {
            name: value for name, value in asdict(read_options).items() if value != defaults[name]
        }
        chosen["dtype"] = read_options.dtype
        chosen |= {i.options.keyword("format"): i.format.name for i in self.inputs if i.format}
        if self.fields or self.sizes:
            chosen["fields"] = {spec.name: spec.described() for spec in self.fields}
            chosen["fields"] |= {each.field: each.described() for each in self.sizes}
        if self.options.rows is not None:
            chosen["rows"] = self.options.rows
        if self.options.order_by is not None:
            chosen["order"] = self.options.order_by
        if self.options.file_field:
            chosen["file_field"] = self.options.file_field
        if self.options.groups:
            chosen["groups"] = self.options.groups
        if self.options.transpose_labels:
            chosen["transpose_labels"] = True
        chosen |= {each.keyword: checksum(each.texts) for each in self.names.values()}
        if self.ids:
            chosen["feature_ids"] = checksum(self.ids.texts)
        if self.align:
            chosen["align"] = self.align if isinstance(self.align, str) else checksum(self.align)
        if self.like is not None:
            chosen.pop("align", None)
            chosen["like"] = f"{checksum(self.like.to_json()):08x}"
        return chosen


def _wants_table(asked: ConvertOptions, like: Meaning | None) -> bool:
    """Tell whether a DataFrame is read by its columns. Otherwise it is one matrix of numbers."""
    recipe = like.recipe if like is not None and is_table(like.recipe) else {}
    keywords = "columns", "label_columns", "fields"
    is_asked = any(getattr(asked, name) is not None or name in recipe for name in keywords)
    return is_asked or bool(asked.groups)


def _with_sequences_of_features(
    columns: Columns | None, fields: list[FieldSpec]
) -> list[FieldSpec]:
    """Keep a log's items and values in order too, as `HoldOut` needs to make earlier features."""
    kept = {spec.columns[0] for spec in fields if spec.form == "sequence"}
    if not (kept and isinstance(columns, Mapping) and "indices" in columns):
        return fields
    taken = RESERVED_NAMES | {spec.name for spec in fields}
    return fields + [
        FieldSpec(f"{column}_sequence" if column in taken else column, "sequence", (column,))
        for column in names_in(columns)
        if column not in kept
    ]


def _with_dtype(meaning: Meaning, dtype: str) -> Meaning:
    features = replace(meaning.schema.matrix(FEATURES), dtype=dtype)
    return replace(meaning, schema=Schema.of([*meaning.schema, (FEATURES, features)]))


def _find_by_recipe(
    recipe: Recipe,
    source: Any,
    asked: ConvertOptions,
    options: ReadOptions,
    dest: Location | None,
    table: Input | None,
) -> dict[str, Input]:
    """Find the features and labels early, since their formats decide which keywords apply."""

    def find(source: Any, options: ReadOptions, n_paired: int, format: str | None) -> Input:
        storage = asked.source_options
        return Input.find(source, format, options, dest, storage, asked.compression, n_paired)

    features = table or _find_like(
        partial(find, source, options, 0), asked.format, recipe.get("format")
    )
    if asked.labels is None:
        return {FEATURES: features}
    columns = options.label_columns or recipe.get("label_columns")
    for_labels = replace(options.for_labels(), columns=columns)
    find_labels = partial(find, asked.labels, for_labels, len(features.files))
    labels = _find_like(find_labels, asked.label_format, recipe.get("label_format"))
    return {FEATURES: features, LABELS: labels}


def _find_like(find: Callable[[str | None], Input], given: str | None, own: str | None) -> Input:
    """Find files in the format that they show; or, failing that, in the recipe's `own`."""
    if given is not None or own in (None, DATAFRAME):
        return find(given)
    try:
        found = find(None)
    except InputError:
        return find(own)
    # Any text passes for ids, and a 10x matrix for a plain one.
    is_vague = found.format_name == "ids" or (found.format_name, own) == ("mtx", "10x")
    if is_vague and found.format_name != own:
        with suppress(InputError):
            return find(own)
    return found


def _find_inputs(
    source: Any,
    asked: ConvertOptions,
    options: ReadOptions,
    fields: list[FieldSpec],
    dest: Location | None,
    found: Mapping[str, Input],
) -> tuple[Input, dict[str, Input]]:
    """Find the features, and any other files of matrices. Those in `found` are not sought again."""

    def find(source: Any, format: str | None, options: ReadOptions, n_paired: int = 0) -> Input:
        role = options.field or (LABELS if options.is_labels else FEATURES)
        if role in found:
            return replace(found[role], options=options)
        storage = asked.source_options
        return Input.find(source, format, options, dest, storage, asked.compression, n_paired)

    companions = {}
    if asked.labels is None:
        features = find(source, asked.format, options)
    else:
        _refuse_other_index(source, asked.labels)
        no_labels = replace(
            options, n_labels=None, label_base=None, label_columns=None, skips_labels=True
        )
        features = find(source, asked.format, no_labels)
        for_labels = replace(options.for_labels(), transpose=bool(asked.transpose_labels))
        companions[LABELS] = find(asked.labels, asked.label_format, for_labels, len(features.files))
    for spec in (spec for spec in fields if spec.form == "file"):
        field_options = spec.read_options(options.dtype, check_counts=options.check_counts)
        companions[spec.name] = find(spec.file, spec.format, field_options, len(features.files))
    return features, companions


def _refuse_misapplied(
    asked: ConvertOptions, fields: list[FieldSpec], features: Input, companions: dict[str, Input]
) -> None:
    """Refuse keywords that these sources' formats have no use for."""
    inputs = [features, *companions.values()]
    if asked.feature_names is not None:  # which align= can go by in any format
        inputs[0] = replace(features, options=replace(features.options, align=False))
    _refuse_idle_keywords(inputs)
    _refuse_unfit_labels(asked.label_columns)
    if (parts_of(asked.columns) or asked.columns == []) and "hash" not in features.keywords:
        raise ValueError(
            f"columns={asked.columns!r:.200} is for tables, such as Parquet and CSV, not "
            f"{_kind_of(features)}."
        )
    specs = [spec for spec in fields if spec.form != "file"]
    if specs and "fields" not in features.keywords:
        raise ValueError(
            f"The field {specs[0].name!r} names a column, and fields are not read from "
            f"{_kind_of(features)}. Convert without it, then call daskload.add_fields."
        )
    if isinstance(asked.feature_ids, str) and features.format_name != "anndata":
        raise ValueError(
            f"feature_ids={asked.feature_ids!r:.80} names a column of AnnData's var, which does "
            f"not apply to {_kind_of(features)}. Pass a list, or the pathlib.Path of a file."
        )
    if asked.file_field is not None and not features.files:
        raise ValueError(
            f"file_field does not apply to {_kind_of(features)}. Use daskload.add_fields."
        )


def _refuse_unfit_labels(columns: Columns | None) -> None:
    for part in parts_of(columns):
        if isinstance(part, Hash):
            raise ValueError(
                "A hash makes features or a field. For labels that are text, name the column."
            )
        is_list_of_names = isinstance(columns, Mapping) and set(columns) == {"indices", "separator"}
        if isinstance(part, Vocabulary) and not is_list_of_names:
            raise ValueError(
                "Labels that are text are one column, or {'indices': column, 'separator': '|'} for "
                f"several in a cell; not {columns!r:.200}. steps.DropRareLabels drops rare ones."
            )


def _refuse_other_index(source: Any, labels: Any) -> None:
    """Refuse frames that pandas would line up by index, where `convert` goes by position."""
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
    if input.format_name == DATAFRAME:
        return "a table in memory"
    return f"the {input.format.name} format" if input.format else "arrays"


def _refuse_idle_keywords(inputs: list[Input]) -> None:
    """Refuse a keyword that would be ignored, and so give other data than the user meant."""
    for input in inputs:
        for name in _FORMAT_KEYWORDS:
            is_set = getattr(input.options, name) is not getattr(ReadOptions(), name)
            users = inputs if name in _SHARED_KEYWORDS else [input]
            if is_set and not any(name in user.keywords for user in users):
                raise ValueError(
                    f"{input.options.keyword(name)} does not apply to {_kind_of(input)}."
                    + (f" {input.files[0]} is read as that." if input.files else "")
                )
