"""The rows whose fields meet a condition. Arrow evaluates it, a row group at a time."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.dataset.fields import as_table, members_without
from daskload.dataset.skipping import groups_that_may_match
from daskload.dataset.view import View
from daskload.segments.builtin import ROW_ID
from daskload.support.arrays import Array
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows

_EXAMPLES = """pyarrow.compute.field("age") > 30, or [("age", ">", 30)]"""
_UNKNOWN = re.compile(r"No match for FieldRef\.\w+\((.*?)\) in ", re.DOTALL)


def rows_where(view: View, condition: Any) -> RowSet:
    expression, segment = _expression(condition), view.segment
    schema = segment.schema.only(name for name, type in segment.schema if type.kind != "matrix")
    no_categories = pa.nulls(0, pa.string())
    no_rows = _decoded(Rows.empty(schema), dict.fromkeys(schema.names, no_categories))
    _check(expression, no_rows, view)
    fields = [name for name in schema.names if _is_used(expression, no_rows, name)]
    categories = {
        name: segment.categories(name) for name in fields if schema[name].kind == "category"
    }

    def kept(rows: Rows) -> Array:
        try:
            return np.asarray(_decoded(rows, categories).filter(expression)[ROW_ID])
        except pa.ArrowException as error:
            raise ValueError(f"The condition {expression} fails on some rows: {error}") from None

    groups = groups_that_may_match(view, expression, no_rows.select(fields).schema)
    return RowSet.of_chunks(view.scan(fields, kept, groups), segment.n_source_rows)


def _expression(condition: Any) -> Any:
    import pyarrow.compute as pc  # slow to import
    from pyarrow.parquet import filters_to_expression

    if isinstance(condition, pc.Expression):
        return condition
    if not isinstance(condition, list | tuple):
        raise TypeError(
            f"A condition is like {_EXAMPLES}; not a {type(condition).__name__}. Text is never "
            "evaluated, and a mask goes to select."
        )
    is_one = len(condition) == 3 and isinstance(condition[0], str)
    _refuse_traps([condition] if is_one else condition)
    try:
        return filters_to_expression([condition] if is_one else condition)
    except (ValueError, TypeError, LookupError, pa.ArrowException) as error:
        raise ValueError(
            f"{condition!r:.200} is not a list of filters: {error}. Write it like {_EXAMPLES}."
        ) from None


def _refuse_traps(filters: Sequence[Any]) -> None:
    """Arrow takes these, and gives other rows than were meant."""
    for item in (item for item in filters if isinstance(item, list | tuple)):
        if len(item) != 3 or not isinstance(item[0], str):
            _refuse_traps(item)
        elif item[1] in ("in", "not in") and isinstance(item[2], str | bytes):
            raise ValueError(f"The filter {item!r} needs a list, such as [{item[2]!r}].")
        elif item[2] is None:
            raise ValueError(
                f"No row meets the filter {item!r}. Ask for missing values with "
                f"pyarrow.compute.field({item[0]!r}).is_null(nan_is_null=True)."
            )


def _decoded(rows: Rows, categories: Mapping[str, pa.Array]) -> pa.Table:
    """Categories as their strings."""
    table = as_table(rows.only(n for n, t in rows.schema if t.kind != "category"), categories.get)
    for name, column in rows.columns.items():
        if column.type.kind == "category":
            codes = np.asarray(column.values)
            strings = categories[name].take(pa.array(codes, mask=codes < 0))
            table = table.append_column(name, strings.cast(pa.string()))
    return table


def _check(expression: Any, no_rows: pa.Table, view: View) -> None:
    try:
        no_rows.filter(expression)
    except (pa.ArrowException, TypeError) as error:
        if unknown := _UNKNOWN.search(str(error)):
            raise ValueError(
                f"{view.segment.name} has no field {unknown[1]!r} that a condition can use. Choose "
                f"from {no_rows.column_names}.{members_without(view.segment, unknown[1])}"
            ) from None
        used = [f"{f.name} is {f.type}" for f in no_rows.schema if _mentions(expression, f.name)]
        raise ValueError(
            f"The condition {expression} does not suit its fields ({', '.join(used)}): "
            f"{str(error).splitlines()[0]}. Compare each with a value of its own kind; a category "
            "compares as its strings, and a time with a datetime."
        ) from None


def _mentions(expression: Any, field: str) -> bool:
    return bool(re.search(rf"(?<![\w\"]){re.escape(field)}(?![\w\"])", str(expression)))


def _is_used(expression: Any, no_rows: pa.Table, field: str) -> bool:
    """An expression does not list its fields, but it fails without any one of them."""
    try:
        no_rows.rename_columns({field: ROW_ID + "_" + field}).filter(expression)
    except pa.ArrowInvalid:
        return True
    return False
