"""Finds the rows whose fields meet a condition. Arrow evaluates it, a row group at a time.

Row groups whose bounds rule the condition out are not read (filter pushdown).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import and_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.builtin_fields import ROW_ID
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.dataset.expressions import (
    Call,
    Name,
    Node,
    as_expression,
    as_tree,
    constants_in,
    fields_in,
    rewritten_tree,
    some_fields_in,
)
from daskload.dataset.fields import as_table, members_without
from daskload.dataset.view import View
from daskload.storage.segment import Bounds, Segment

_MOST_CASES = 64  # for one group. Each float field doubles them, as it may hold NaN.

_EXAMPLES = """pyarrow.compute.field("age") > 30, or [("age", ">", 30)]"""


class _Lookup(NamedTuple):
    """A column that follows from a category field."""

    field: str
    by_code: pa.Array  # the last is for rows without a category


def rows_where(view: View, condition: Any) -> RowSet:
    segment = view.segment
    asked = _expression(condition)
    tree = rewritten_tree(asked, segment)
    fields = _checked_fields(segment, tree)
    strings = {
        name: _Lookup(name, pa.concat_arrays([categories, pa.nulls(1, categories.type)]))
        for name, categories in segment.all_categories(fields).items()
        if segment.schema[name].kind == "category"
    }
    no_rows = _columns(Rows.empty(segment.schema.only(fields)), strings, segment)
    expression = as_expression(tree)
    _check(expression, asked, no_rows)
    groups = _groups_that_may_match(view, tree, no_rows.select(fields).schema)
    quick, lookups = _with_lookups(expression, strings)

    def kept(rows: Rows) -> Array:
        try:
            return np.asarray(_filtered(_columns(rows, lookups, segment), quick)[ROW_ID])
        except pa.ArrowException as error:
            raise ValueError(f"The condition {asked} fails on some rows: {error}") from None

    return RowSet.of_chunks(view.scan(fields, kept, groups), segment.n_source_rows)


def _expression(condition: Any) -> Any:
    """Turns what a user passed to `where` into an Arrow expression."""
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
    filters = [condition] if is_one else condition
    _refuse_traps(filters)
    try:
        return filters_to_expression(filters)
    except (ValueError, TypeError, LookupError, pa.ArrowException) as error:
        raise ValueError(
            f"{condition!r:.200} is not a list of filters: {error}. Write it like {_EXAMPLES}."
        ) from None


def _refuse_traps(filters: Sequence[Any]) -> None:
    """Refuses filters that Arrow would take, but answer with other rows than were meant."""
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


def _checked_fields(segment: Segment, tree: Node) -> list[str]:
    """Lists the fields that a condition reads, and refuses any that it cannot use."""
    usable = [name for name, type in segment.schema if type.kind != "matrix"]
    used = fields_in(tree)
    if unknown := sorted(used - {ROW_ID, *usable}):
        raise ValueError(
            f"{segment.name} has no field {unknown[0]!r} that a condition can use. Choose "
            f"from {[ROW_ID, *usable]}.{members_without(segment, unknown[0])}"
        )
    return [name for name in usable if name in used]


def _check(expression: Any, asked: Any, no_rows: pa.Table) -> None:
    """Tries the condition on no rows, to refuse one that does not suit its fields' types."""
    try:
        _filtered(no_rows, expression)
    except (pa.ArrowException, TypeError) as error:
        names = fields_in(as_tree(asked))
        used = [f"{field.name} is {field.type}" for field in no_rows.schema if field.name in names]
        raise ValueError(
            f"The condition {asked} does not suit its fields ({', '.join(used)}): "
            f"{str(error).splitlines()[0]}. Compare each with a value of its own kind; a category "
            "compares as its strings, and a time with a datetime or its ISO text."
        ) from None


def _columns(rows: Rows, lookups: Mapping[str, _Lookup], segment: Segment) -> pa.Table:
    """Makes a table of the rows, with the lookups in place of the category fields."""
    plain = rows.only(name for name, type in rows.schema if type.kind != "category")
    table = as_table(plain, segment.categories)
    columns = {
        name: column.cast(pa.float32()) if column.type == pa.float16() else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    for name, (field, by_code) in lookups.items():
        found = by_code.take(np.asarray(rows.columns[field].values) % len(by_code))
        columns[name] = found.cast(pa.string()) if found.type == pa.large_string() else found
    return pa.table(columns)


def _with_lookups(
    expression: Any, strings: Mapping[str, _Lookup]
) -> tuple[Any, dict[str, _Lookup]]:
    """Work out, once for each category, the parts of a condition that read only one such field.

    So no string is copied for each row, and no list of them is hashed for each row group.
    """
    lookups = dict(strings)

    def is_of_one_category(node: Node) -> bool:
        names = some_fields_in(node)
        return len(names) == 1 and names[0] in strings

    def looked_up(node: Node) -> Node:
        if not (isinstance(node, Call) and is_of_one_category(node)):
            return node
        [field] = node.some_fields
        try:
            by_code = _evaluated(as_expression(node), field, strings[field].by_code)
        except pa.ArrowInvalid:  # perhaps only on categories that none of the view's rows has
            return node
        name = f"\0{len(lookups)}"  # which no field is called
        lookups[name] = _Lookup(field, by_code)
        return Name(name)

    def with_largest_parts_looked_up(call: Call) -> Node:
        if is_of_one_category(call):
            return call
        return replace(call, arguments=tuple(map(looked_up, call.arguments)))

    tree = looked_up(as_tree(expression, with_largest_parts_looked_up))
    return as_expression(tree), {name: lookups[name] for name in fields_in(tree) & lookups.keys()}


def _evaluated(expression: Any, field: str, strings: pa.Array) -> pa.Array:
    import pyarrow.dataset as ds  # slow to import

    table = pa.table({field: strings.cast(pa.string())})
    found = ds.dataset(table).to_table(columns={field: expression}, use_threads=False)
    return found[field].combine_chunks()


def _filtered(table: pa.Table, expression: Any) -> pa.Table:
    """Filters on this thread. `Table.filter` uses Arrow's threads, which can outlive Python."""
    from pyarrow import acero  # slow to import

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("filter", acero.FilterNodeOptions(expression)),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False)


def _groups_that_may_match(view: View, tree: Node, used: pa.Schema) -> list[int]:
    """Lists the row groups whose bounds allow the condition. `used` has its fields' types."""
    by_field = [view.segment.bounds(name) for name in used.names]
    if not any(any(bounds) for bounds in by_field):
        return view.groups
    if any(_has_nan(values) for values in constants_in(tree)):
        return view.groups  # Arrow's reasoning takes NaN for a large number
    alike: dict[tuple[Bounds | None, ...], list[int]] = {}
    for group in view.groups:
        alike.setdefault(tuple(bounds[group] for bounds in by_field), []).append(group)
    cases = [(key, case) for key in alike for case in _cases(key, used)]
    numbers = _possible([case for _, case in cases], as_expression(tree), used)
    possible = {cases[number][0] for number in numbers}
    return sorted(group for key in possible for group in alike[key])


def _has_nan(values: pa.Array) -> bool:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary
    if pa.types.is_floating(values.type):
        return bool(np.isnan(values.drop_null().to_numpy()).any())
    is_text = values.type in (pa.string(), pa.large_string())
    return is_text and "nan" in values.to_pylist()  # which the condition may cast


def _cases(bounds: Sequence[Bounds | None], used: pa.Schema) -> list[Any]:
    """Turns a group's bounds into expressions, of which each of its rows meets at least one."""
    import pyarrow.compute as pc  # slow to import

    choices = [[pc.scalar(True)]]
    for field, known in zip(used, bounds, strict=True):
        if known is None or math.prod(map(len, choices)) > _MOST_CASES // 2:
            continue
        column = pc.field(field.name)
        least, greatest, others = known
        choice = [
            column.is_null() if v is None else column == _scalar(v, field.type) for v in others
        ]
        if least is not None:
            low, high = _scalar(least, field.type), _scalar(greatest, field.type)
            # Both 0.0 and -0.0 lie within bounds of zero, and `isin` tells them apart.
            is_one = least == greatest and not (isinstance(least, float) and least == 0)
            choice.append(column == low if is_one else (column >= low) & (column <= high))
        choices.append(choice)
    return [reduce(and_, case) for case in product(*choices)]


def _scalar(value: Any, type: pa.DataType) -> pa.Scalar:
    if pa.types.is_temporal(type):
        return pa.array([value], f"int{type.bit_width}").view(type)[0]
    return pa.scalar(value, type)


def _possible(cases: list[Any], expression: Any, schema: pa.Schema) -> list[int]:
    """Lists the numbers of the cases in which the expression can be true.

    Arrow offers this reasoning only for a dataset's files, so each case poses as one.
    """
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    names = list(map(str, range(len(cases))))
    files = ds.FileSystemDataset.from_paths(
        names, schema, ds.ParquetFileFormat(), LocalFileSystem(), cases
    )
    try:
        return [int(file.path) for file in files.get_fragments(expression)]
    except pa.ArrowException:  # a bound may fail a cast that no row in use would
        return list(range(len(cases)))
