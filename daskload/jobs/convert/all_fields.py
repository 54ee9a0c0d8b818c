"""Lists the fields that `fields=True` stands for: every plain column of `obs`, or of a table."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.core.builtin_fields import RESERVED_NAMES
from daskload.formats.anndata.reader import obs_columns
from daskload.formats.csv.reader import UNNAMED
from daskload.formats.csv.table import CsvTable
from daskload.formats.options import ReadOptions
from daskload.formats.recipe import is_table
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tables.field_specs import Fields, FieldSpec
from daskload.formats.tables.matrices import is_number, is_text
from daskload.formats.tables.opening import index_columns
from daskload.jobs.inputs import Input
from daskload.jobs.tables import tables_in

_OTHERS = "*"  # as a key of fields=: every column that no other key names

logger = logging.getLogger("daskload")


class AskedFields(NamedTuple):
    named: Fields | None
    wants_others: bool
    unwanted: list[str]  # columns

    @classmethod
    def of(cls, fields: Fields | bool | None) -> AskedFields:
        """Takes `fields=` apart."""
        if isinstance(fields, bool):
            return cls(None, fields, [])
        if not isinstance(fields, Mapping):
            return cls(fields, False, [])
        wants_others = fields.get(_OTHERS) in (True, _OTHERS)
        unwanted = [name for name, spec in fields.items() if spec is False]
        not_named = [*unwanted, _OTHERS] if wants_others else unwanted
        named = {name: spec for name, spec in fields.items() if name not in not_named}
        return cls(named, wants_others, unwanted)


def other_fields(
    features: Input,
    options: ReadOptions,
    named: list[FieldSpec],
    taken: Collection[str | None],
    unwanted: Collection[str],
) -> list[FieldSpec]:
    """Makes a field of each plain column that all files have, and that nothing else uses.

    `taken` has the names of any fields that come from no column.
    """
    # The categories of like= would lose this source's own values, so such a column is kept twice.
    used = {column for spec in named if not spec.is_pinned for column in spec.columns}
    used.update(unwanted)
    if features.format_name == "anndata":
        found = [obs_columns(file) for file in features.files]
    elif is_table({"format": features.format_name, "transpose": options.transpose}):
        if options.columns is None:
            raise ValueError(
                "fields=True makes fields of the columns that are not features. Say which those "
                "are, with columns=; [] is none."
            )
        used.update(names_in(options.columns), names_in(options.label_columns or ()))
        found = [dict.fromkeys(_plain_columns(table), False) for table in tables_in(features, None)]
    else:
        return []
    names = {spec.name for spec in named}.union(taken)
    listed = dict.fromkeys(c for columns in found for c in columns if c not in used)
    shared = [column for column in listed if all(column in columns for columns in found)]
    if len(shared) < len(listed):
        logger.warning(
            "Some files lack the columns %.300s, so those are left out. To keep them, convert each "
            "file by itself, and use daskload.concat(datasets, keep_fields=True).",
            [column for column in listed if column not in shared],
        )
    specs = []
    for column in shared:
        name = column
        while name in RESERVED_NAMES or name in names or (name != column and name in listed):
            name = f"source_{name}"
        has_gaps = any(columns[column] for columns in found)
        specs.append(FieldSpec(name, None, (column,), fill=math.nan if has_gaps else None))
    return specs


def _plain_columns(table: Any) -> list[str]:
    """Lists the columns of single numbers, times or strings, without any index of pandas'."""
    if isinstance(table, CsvTable):
        return [column for column in table.columns if column not in UNNAMED]
    indexes = index_columns(table)
    types = table.types
    return [c for c in table.columns if c in types and c not in indexes and _is_plain(types[c])]


def _is_plain(type: pa.DataType) -> bool:
    is_time = pa.types.is_timestamp(type) or pa.types.is_date(type) or pa.types.is_duration(type)
    return bool(is_time or is_number(type) or is_text(type) or pa.types.is_dictionary(type))
