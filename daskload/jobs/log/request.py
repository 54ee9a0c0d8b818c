"""Works out from `convert`'s keywords what to read of each line of a log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from daskload.core.builtin_fields import FEATURES
from daskload.formats.tables.column_choice import Vocabulary, parts_of
from daskload.formats.tables.field_specs import FieldSpec, parse_fields
from daskload.jobs.convert.sources import Sources

# The fields of a line that are not the user's. Messages show these names.
KEY, ORDER = "rows=", "order="
NO_NULL = "Every line of a log needs one. Fill it in, or remove the line."


@dataclass(frozen=True)
class LogRequest:
    """Each column is one field of a line, however many uses it has, so all share its codes."""

    lines: Sources  # which reads those fields, and any other matrices, with a row for each line
    order: str | None  # this and the following are names of a line's fields
    item: str | None  # the features' indices
    value: str | None
    sequences: Mapping[str, str]  # by the names of the result's fields
    constants: tuple[str, ...]  # which are the same in all of a key's lines

    @classmethod
    def of(cls, asked: Sources) -> LogRequest:
        _refuse_misapplied(asked)
        options = asked.options
        assert options.rows is not None
        by_column: dict[str, FieldSpec] = {}
        for spec in asked.fields:
            if spec.form == "sequence":
                by_column.setdefault(spec.columns[0], _of_sequence(spec))

        def field_of(column: str, name: str) -> FieldSpec:
            return by_column.setdefault(column, FieldSpec(name, None, (column,)))

        item = value = order = None
        features = asked.features
        columns = options.columns
        if isinstance(columns, Mapping) and "indices" in columns:
            features = replace(
                features, options=replace(features.options, columns=[], n_features=None)
            )
            item = _of_items(asked, field_of(columns["indices"], "indices"))
            by_column[columns["indices"]] = item
            if "values" in columns:
                value = field_of(columns["values"], "values")
                value = replace(value, form="number", null_cure=NO_NULL)
                by_column[columns["values"]] = value
        if options.order_by is not None:
            [given] = parse_fields({ORDER: options.order_by})
            order = field_of(given.columns[0], ORDER)
            order = replace(order, form=given.form or order.form, format=given.format)
            order = by_column[given.columns[0]] = replace(order, null_cure=NO_NULL)

        others = [spec for spec in asked.fields if spec.form != "sequence"]
        specs = [FieldSpec(KEY, "category", (options.rows,)), *by_column.values(), *others]
        names = asked.names
        inherited = asked.inherited
        if item is not None:
            names = {matrix: each for matrix, each in names.items() if matrix != FEATURES}
        if inherited is not None:  # only what is constant may be absent
            needed = {spec.name for spec in by_column.values()} | {FEATURES}
            inherited = replace(inherited, fields=inherited.fields - needed)
        return cls(
            replace(asked, features=features, fields=specs, names=names, inherited=inherited),
            order=order.name if order else None,
            item=item.name if item else None,
            value=value.name if value else None,
            sequences={
                spec.name: by_column[spec.columns[0]].name
                for spec in asked.fields
                if spec.form == "sequence"
            },
            constants=tuple(spec.name for spec in others),
        )


def _of_sequence(spec: FieldSpec) -> FieldSpec:
    """Describes one item of a sequence, which is one cell of the log."""
    if spec.cut.splits:
        raise ValueError(
            f"In a log, the sequence {spec.name!r} has one item from each line, so it takes no "
            "'separator'. Leave that out; or leave out rows=, if each line is a whole row."
        )
    form = None if spec.categories is None else "category"
    cure = "Fill it in, or give the sequence a 'fill', such as 0, to stand for it."
    return FieldSpec(spec.name, form, spec.columns, spec.fill, spec.categories, null_cure=cure)


def _of_items(asked: Sources, spec: FieldSpec) -> FieldSpec:
    """Makes the items names, with any list that is known for them, unless they may be indices."""
    if FEATURES in asked.names:
        known = pa.array(asked.names[FEATURES].texts, pa.large_string())
        return replace(spec, form="category", categories=known)
    if asked.like is not None and asked.like.features.names:
        return replace(spec, form="category", categories=asked.like.features.keys[-1])
    if parts_of(asked.options.columns):
        return replace(spec, form="category")
    return replace(spec, null_cure=NO_NULL)


def _refuse_misapplied(asked: Sources) -> None:
    options = asked.options
    if "hash" not in asked.features.keywords or options.transpose:
        raise ValueError("rows= is for tables, such as CSV, Parquet and JSON Lines.")
    if options.groups:
        raise ValueError(
            "rows= makes one row of a key's lines, and groups= keeps them as rows. Choose one; or "
            "convert with rows=, and then pass groups= to daskload.save."
        )
    if asked.companions or options.file_field or asked.align:
        raise ValueError(
            "With rows=, all comes from the log's own columns, so labels=, file_field=, align= and "
            "fields from other files do not apply. Convert first, and use daskload.add_fields."
        )
    for part in parts_of(options.columns):
        is_plain = isinstance(options.columns, Mapping) and isinstance(part, Vocabulary)
        is_plain = is_plain and part == Vocabulary(part.names, getattr(part, "values", None))
        if isinstance(part, Vocabulary) and not is_plain:
            raise ValueError(
                "A log's features are {'indices': item}, with or without 'values'; or numbers and "
                f"hashes, which are added up. They cannot be {options.columns!r:.200}. To drop "
                "rare items, use steps.SelectFeatures."
            )
