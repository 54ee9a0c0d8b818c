"""The arguments of `convert`, checked, with the files that they name looked up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from daskload.jobs.convert.align import Alignment, alignment
from daskload.jobs.convert.names import Names
from daskload.jobs.convert.options import ConvertOptions
from daskload.jobs.inputs import Input
from daskload.segments.builtin import FEATURES, LABELS
from daskload.segments.order import RowOrder
from daskload.segments.stored.manifest import checksum
from daskload.segments.stored.origin import Origin
from daskload.segments.stored.writer import MAX_ROW_GROUP_BYTES, ROW_GROUP_BYTES
from daskload.sources.discovery.finding import Search
from daskload.sources.fields.spec import FieldSpec, checked_name, parse_fields
from daskload.sources.interface import ReadOptions
from daskload.storage.location import Location, Url
from daskload.support.arguments import flag, optional_whole_number, whole_number

READERS = 2  # raised when sources that were misread are first read rightly
DTYPES = ("float32", "float64", "int64")
_FORMAT_KEYWORDS = (
    "feature_base",
    "label_base",
    "transpose",
    "columns",
    "label_columns",
    "header",
    "align",
)


@dataclass(frozen=True)
class Request:
    features: Input
    companions: dict[str, Input]  # matrices from other files: the labels, and fields
    fields: list[FieldSpec]
    file_field: str | None
    names: dict[str, Names]  # of the features and of the labels, where given
    align: Alignment | None
    order: RowOrder
    folder: Location
    scratch: Location | None
    range_bytes: int | None
    part_bytes: int | None
    row_group_bytes: int
    origin: Origin

    @classmethod
    def of(
        cls, source: Any, dest: Url, asked: ConvertOptions, search: type[Search] = Search
    ) -> Request:
        options = _read_options(asked)
        align = alignment(asked.align, asked.source_options)
        seed = whole_number("seed", asked.seed, minimum=0)
        range_bytes, part_bytes, row_group_bytes = (
            optional_whole_number(name, getattr(asked, name), minimum=1)
            for name in ("range_bytes", "part_bytes", "row_group_bytes")
        )
        storage, scratch = asked.storage_options, asked.scratch
        folder = Location.parse(dest, storage)
        fields = parse_fields(asked.fields)
        file_field = None if asked.file_field is None else checked_name(asked.file_field)
        if file_field in [spec.name for spec in fields]:
            raise ValueError(f"fields and file_field both name {file_field!r}. Rename one.")
        features, companions = _find_inputs(source, asked, options, fields, folder, search)
        names = {
            matrix: Names.of(keyword, given, asked.source_options)
            for matrix, keyword in ((FEATURES, "feature_names"), (LABELS, "label_names"))
            if (given := getattr(asked, keyword)) is not None
        }
        inputs = [features, *companions.values()]
        # Defaults are left out, so a keyword that a later release adds changes no fingerprint.
        defaults = asdict(ReadOptions())
        chosen = {name: value for name, value in asdict(options).items() if value != defaults[name]}
        chosen |= {"dtype": options.dtype, "shuffle": flag("shuffle", asked.shuffle)}
        chosen |= {"seed": seed} if asked.shuffle else {}
        chosen |= {i.options.keyword("format"): i.format.name for i in inputs if i.format}
        chosen |= {"fields": {spec.name: spec.described() for spec in fields}} if fields else {}
        chosen |= {"file_field": file_field} if file_field else {}
        chosen |= {"transpose_labels": True} if asked.transpose_labels else {}
        chosen |= {"row_group_bytes": row_group_bytes} if row_group_bytes else {}
        chosen |= {each.keyword: checksum(each.texts) for each in names.values()}
        chosen |= {"align": align if isinstance(align, str) else checksum(align)} if align else {}
        sources = [source for input in inputs for source in input.fingerprints()]
        return cls(
            features=features,
            companions=companions,
            fields=fields,
            file_field=file_field,
            names=names,
            align=align,
            order=RowOrder("feistel", seed) if asked.shuffle else RowOrder("identity"),
            folder=folder,
            scratch=None if scratch is None else Location.parse(scratch, storage),
            range_bytes=range_bytes,
            part_bytes=part_bytes,
            row_group_bytes=min(row_group_bytes or ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES),
            origin={"sources": sources, "options": chosen, "readers": READERS},
        )

    @property
    def inputs(self) -> list[Input]:
        return [self.features, *self.companions.values()]


def _read_options(asked: ConvertOptions) -> ReadOptions:
    try:
        dtype = np.dtype(asked.dtype).name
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
    return ReadOptions(
        dtype=dtype,
        n_features=numbers["n_features"],
        n_labels=numbers["n_labels"],
        feature_base=numbers["feature_base"],
        label_base=numbers["label_base"],
        transpose=flag("transpose", asked.transpose),
        check_counts=flag("check_counts", asked.check_counts),
        columns=_plain(asked.columns),
        label_columns=_plain(asked.label_columns),
        align=asked.align is not None,
        header=None if asked.header is None else flag("header", asked.header),
    )


def _plain(columns: Any) -> Any:
    """Columns as JSON gives them back, so that a rerun's compare equal."""
    if columns is None or isinstance(columns, Mapping):
        return columns and dict(columns)
    return [str(name) for name in ([columns] if np.isscalar(columns) else columns)]


def _find_inputs(
    source: Any,
    asked: ConvertOptions,
    options: ReadOptions,
    fields: list[FieldSpec],
    dest: Location,
    search: type[Search],
) -> tuple[Input, dict[str, Input]]:
    def find(source: Any, format: str | None, options: ReadOptions) -> Input:
        storage = asked.source_options
        return Input.find(source, format, options, dest, storage, asked.compression, search)

    companions = {}
    if asked.labels is None:
        for name in ("label_format", "transpose_labels"):
            if getattr(asked, name):
                raise ValueError(f"{name} describes labels=, which was not given.")
        features = find(source, asked.format, options)
    else:
        no_labels = replace(
            options, n_labels=None, label_base=None, label_columns=None, skips_labels=True
        )
        transpose = flag("transpose_labels", asked.transpose_labels)
        features = find(source, asked.format, no_labels)
        companions[LABELS] = find(
            asked.labels, asked.label_format, replace(options.for_labels(), transpose=transpose)
        )
    for spec in (spec for spec in fields if spec.form == "file"):
        field_options = spec.read_options(options.dtype, check_counts=options.check_counts)
        companions[spec.name] = find(spec.file, spec.format, field_options)
    _refuse_idle_keywords([features, *companions.values()])
    if "fields" not in features.keywords and (specs := [s for s in fields if s.form != "file"]):
        raise ValueError(
            f"The field {specs[0].name!r} names a column, and fields are not read from "
            f"{_kind_of(features)}. Convert without it, then call daskload.add_fields."
        )
    if asked.file_field is not None and not features.files:
        raise ValueError("file_field does not apply to arrays. Use daskload.add_fields.")
    return features, companions


def _kind_of(input: Input) -> str:
    return f"the {input.format.name} format" if input.format else "arrays"


def _refuse_idle_keywords(inputs: list[Input]) -> None:
    """A keyword that is silently ignored would leave its user with other data than they meant."""
    for input in inputs:
        for name in _FORMAT_KEYWORDS:
            is_set = getattr(input.options, name) is not getattr(ReadOptions(), name)
            users = inputs if name == "header" else [input]
            if is_set and not any(name in user.keywords for user in users):
                raise ValueError(
                    f"{input.options.keyword(name)} does not apply to {_kind_of(input)}."
                )
