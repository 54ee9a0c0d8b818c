"""Rewrites the comparisons in a condition, so that Arrow answers them as pandas would.

A constant takes the type of its field, and an inequality on categories becomes a list of them.

For that, an Arrow expression is taken apart into a tree, and built again from one. It shows its
structure only in its serialised form. That is an Arrow file with one row: its columns hold the
constants, and its schema's metadata lists the tree in prefix order.

    call: less, field_ref: age, literal: 0, end: less

Nothing here recurses, because a condition may chain thousands of alternatives.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.categories import NUMBER, as_numbers, as_strings, codes_of, without_placeholders
from daskload.core.schema import CategoryType, DenseType, FieldType, Schema, TextType
from daskload.dataset.provenance import category_orders
from daskload.storage.segment import Segment

_EQUALITIES = ("equal", "not_equal")
# Each inequality, and the one that says the same with its sides changed.
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negate", "abs")
_FLOAT32 = DenseType("float32")

_YEAR_FIRST = r"^\d{4}[-/.]\d\d[-/.]\d\d([T ]\d\d:|$)"  # which sorts rightly as text
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = (
    r"(?i)^(\d{1,2}[-/.]\d{1,2}[-/.](\d\d){1,2}\b|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}\b"
    rf"|\d{{1,2}}[-. ]+{_MONTH}[-., ]+\d|{_MONTH}[. ]+\d{{1,2}},? \d|\d:\d\d|\d\d:[\d:]+ ?[ap]m)"
)


@dataclass(frozen=True)
class Name:
    """A reference to a field."""

    field: str
    type: FieldType | None = None  # if the schema was given, and has the field


@dataclass(frozen=True, eq=False)
class Constant:
    value: pa.Array  # of one item


@dataclass(frozen=True, eq=False)
class Call:
    function: str
    arguments: tuple[Node, ...]
    options: pa.Array | None = None  # one struct
    # Of the fields beneath it, up to two each: enough to tell one from several without a walk.
    some_fields: tuple[str, ...] = field(init=False)
    some_types: tuple[FieldType | None, ...] = field(init=False)

    def __post_init__(self) -> None:
        names = dict.fromkeys(name for node in self.arguments for name in some_fields_in(node))
        object.__setattr__(self, "some_fields", tuple(names)[:2])
        types = dict.fromkeys(type for node in self.arguments for type in _some_types_in(node))
        object.__setattr__(self, "some_types", tuple(types)[:2])


Node = Name | Constant | Call


def rewritten_tree(expression: Any, segment: Segment) -> Node:
    """Takes a condition apart, and rewrites its comparisons for this segment's fields."""
    return as_tree(expression, partial(_rewritten, segment), segment.schema)


def as_tree(
    expression: Any,
    rewrite: Callable[[Call], Node] = lambda call: call,
    schema: Schema | None = None,
) -> Node:
    """Take an expression apart. `rewrite` may replace each call, after its arguments."""
    try:
        _, [serialised] = expression.__reduce__()
    except pa.ArrowNotImplementedError:
        raise ValueError(f"The condition {expression} must call each field by its name.") from None
    types = dict(schema or ())
    constants = pa.ipc.open_file(serialised).get_batch(0)
    arguments: list[list[Node]] = [[]]  # of each call that has not ended
    options = None
    for key, value in _metadata(constants.schema):
        if key == "call":
            arguments.append([])
        elif key == "field_ref":
            arguments[-1].append(Name(value, types.get(value)))
        elif key == "literal":
            arguments[-1].append(Constant(constants.column(int(value))))
        elif key == "options":
            options = constants.column(int(value))
        elif key == "end":
            call = Call(value, tuple(arguments.pop()), options)
            arguments[-1].append(rewrite(call))
            options = None
        else:
            raise ValueError(f"The condition {expression} must call each field by one name.")
    return arguments[0][0]


def as_expression(tree: Node) -> Any:
    """Builds an Arrow expression from a tree."""
    import pyarrow.compute as pc  # slow to import

    entries: list[tuple[str, str]] = []
    constants: list[pa.Array] = []
    waiting: list[Node | tuple[str, Any]] = [tree]
    while waiting:
        match waiting.pop():
            case Call(function, arguments, options):
                entries.append(("call", function))
                waiting.append(("end", function))
                if options is not None:
                    waiting.append(("options", options))
                waiting.extend(reversed(arguments))
            case Name(name):
                entries.append(("field_ref", name))
            case Constant(value):
                waiting.append(("literal", value))
            case ("end", function):
                entries.append(("end", function))
            case (key, value):
                entries.append((key, str(len(constants))))
                constants.append(value)
    constants = constants or [pa.nulls(1)]  # for the sake of the one row
    schema = pa.schema([("", each.type) for each in constants], pa.KeyValueMetadata(entries))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as file:
        file.write(pa.record_batch(constants, schema=schema))
    deserialise, _ = pc.scalar(True).__reduce__()
    return deserialise(sink.getvalue())


def fields_in(tree: Node) -> set[str]:
    return {node.field for node in _nodes_in(tree) if isinstance(node, Name)}


def some_fields_in(node: Node) -> tuple[str, ...]:
    if isinstance(node, Call):
        return node.some_fields
    return (node.field,) if isinstance(node, Name) else ()


def constants_in(tree: Node) -> Iterator[pa.Array]:
    """Yields each constant, and each list of values that a call such as `is_in` looks for."""
    for node in _nodes_in(tree):
        if isinstance(node, Constant):
            yield node.value
        elif isinstance(node, Call) and node.function in ("is_in", "index_in"):
            yield _values_sought(node)


def _some_types_in(node: Node) -> tuple[FieldType | None, ...]:
    if isinstance(node, Call):
        return node.some_types
    return (node.type,) if isinstance(node, Name) else ()


def _nodes_in(tree: Node) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, Call):
            waiting.extend(node.arguments)


def _values_sought(call: Call) -> pa.Array:
    """Gives the values that a call of `is_in` looks for."""
    assert call.options is not None
    return call.options.field("value_set").flatten()


def _with_values_sought(call: Call, values: pa.Array) -> Call:
    """Gives a call of `is_in` other values to look for."""
    assert call.options is not None
    options = {each.name: call.options.field(each.name) for each in call.options.type}
    options["value_set"] = pa.ListArray.from_arrays([0, len(values)], values)
    return replace(call, options=pa.StructArray.from_arrays(options.values(), list(options)))


def _metadata(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Read a schema's metadata from its FlatBuffer, since `schema.metadata` drops repeated keys."""
    data = schema.serialize().to_pybytes()[8:]  # after a marker and a length

    def number(code: str, place: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, place)[0])

    def followed(place: int) -> int:
        return place + number("I", place)

    def member(table: int, slot: int) -> int:
        slots = table - number("i", table) + 4
        return followed(table + number("H", slots + 2 * slot))

    def text(place: int) -> str:
        return str(data[place + 4 : place + 4 + number("I", place)].decode())

    header = member(followed(0), 2)  # of the Message
    entries = member(header, 2)  # the Schema's custom_metadata
    for index in range(number("I", entries)):
        entry = followed(entries + 4 + 4 * index)
        yield text(member(entry, 0)), text(member(entry, 1))


def _rewritten(segment: Segment, call: Call) -> Node:
    if call.function == "is_in":
        values = _as_field(segment, call.arguments[0], _values_sought(call))
        return _with_values_sought(call, values)
    is_comparison = call.function in _EQUALITIES or call.function in _MIRRORED
    if len(call.arguments) != 2 or not (is_comparison or _is_arithmetic(call)):
        return call
    left, right = call.arguments
    if is_comparison and isinstance(left, Constant):
        left, right = right, left
        call = Call(_MIRRORED.get(call.function, call.function), (left, right))
    if call.function in _MIRRORED:
        for side, other in ((left, right), (right, left)):
            if isinstance(side, Name) and isinstance(side.type, CategoryType | TextType):
                call = _inequality(segment, call, side.field, other)
        if call.function not in _MIRRORED:
            return call
    if isinstance(right, Constant):
        right = Constant(_as_field(segment, left, right.value))
    elif isinstance(left, Constant):
        left = Constant(_as_field(segment, right, left.value))
    return replace(call, arguments=(left, right))


def _type(node: Node) -> FieldType | None:
    """Gives the type of a field, or of arithmetic on float32 fields alone; otherwise None."""
    if isinstance(node, Name):
        return node.type
    if isinstance(node, Call) and _is_arithmetic(node) and node.some_types == (_FLOAT32,):
        return _FLOAT32
    return None


def _is_arithmetic(call: Call) -> bool:
    return call.function.removesuffix("_checked") in _ARITHMETIC


def _is_number(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())


def _as_field(segment: Segment, node: Node, values: pa.Array) -> pa.Array:
    """Give constants the type of what they meet. Any that do not suit it are left for Arrow."""
    type = _type(node)
    if isinstance(type, CategoryType) and isinstance(node, Name) and _is_number(values):
        return _as_categories(values, segment.categories(node.field))
    if not isinstance(type, DenseType):
        return values
    if type.dtype in ("float16", "float32") and _is_number(values):
        with np.errstate(over="ignore"):
            rounded = values.to_numpy(zero_copy_only=False).astype(type.dtype)
        return pa.array(rounded.astype(np.float32), mask=np.asarray(values.is_null()))
    if type.dtype.startswith("datetime64") and _is_text(values):
        return _as_times(values, type)
    return values


def _as_categories(numbers: pa.Array, categories: pa.Array) -> pa.Array:
    """Spells numbers as categories: 7 becomes "7", or "7.0" where only that is known."""
    import pyarrow.compute as pc  # slow to import

    if len(categories) and not pc.match_substring_regex(categories, NUMBER).true_count:
        return numbers
    texts = as_strings(numbers).cast(pa.string())
    is_known = codes_of(texts.cast(pa.large_string()), categories) >= 0
    return pc.if_else(is_known, texts, pc.binary_join_element_wise(texts, ".0", ""))


def _as_times(texts: pa.Array, type: DenseType) -> pa.Array:
    """Read ISO times. One without an offset is in the field's time zone."""
    import pyarrow.compute as pc  # slow to import

    own = pa.from_numpy_dtype(np.dtype(type.dtype))
    unit = getattr(own, "unit", "us")
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.timestamp(unit, type.timezone) if type.timezone else own)
    with suppress(pa.ArrowInvalid):
        times = texts.cast(pa.timestamp(unit if unit == "ns" else "us"))
        return pc.assume_timezone(times, type.timezone) if type.timezone else times
    return texts


def _inequality(segment: Segment, call: Call, field: str, other: Node) -> Call:
    """Compare strings by the order that they stand for; or return `call` if that is their own."""
    import pyarrow.compute as pc  # slow to import

    type = segment.schema[field]
    bound = other.value if isinstance(other, Constant) else None
    if bound is not None and (bound.null_count or not (_is_text(bound) or _is_number(bound))):
        return call
    if not isinstance(type, CategoryType):
        if bound is not None and _is_text(bound):
            _refuse_times(field, bound)
        return call
    categories = without_placeholders(segment.categories(field))
    numbers = as_numbers(categories)
    if not type.is_ordered and numbers is None:
        _refuse_times(field, categories)
        _refuse_numbers_among_text(call, field, categories, bound)
        _refuse_declared_order(segment, call, field, bound)
        return call
    if bound is None:
        raise ValueError(
            f"The categories of {field!r} do not sort as text, so they can be compared by size "
            "only with a constant. Compare dataset.table()'s columns, and pass the rows to select."
        )
    if type.is_ordered:
        keys = pa.array(np.arange(len(categories)))
        limit = _rank(field, categories, bound)
    else:
        keys = numbers
        limit = _number(field, bound)
    chosen = categories.filter(pc.call_function(call.function, [keys, limit]))
    column = pc.field(field)
    is_chosen = column.isin(chosen.cast(pa.string()))
    listed = as_tree(pc.if_else(column.is_valid(), is_chosen, pa.scalar(None, pa.bool_())))
    assert isinstance(listed, Call)
    return listed


def _rank(field: str, categories: pa.Array, bound: pa.Array) -> Any:
    """Finds a constant's place among ordered categories."""
    [rank] = codes_of(as_strings(bound), categories)
    if rank < 0:
        raise ValueError(
            f"{bound[0].as_py()!r} has no place among the ordered categories of {field!r}. "
            f"Compare with one of {categories[:20].to_pylist()}."
        )
    return pa.scalar(rank)


def _number(field: str, bound: pa.Array) -> Any:
    numbers = bound if _is_number(bound) else as_numbers(bound)
    if numbers is None:
        raise ValueError(
            f"The categories of {field!r} are numbers, and {bound[0].as_py()!r} is none. Compare "
            "them with a number."
        )
    return numbers[0]


def _refuse_times(field: str, strings: pa.Array) -> None:
    """Refuse text that looks like times, unless it sorts as those times do."""
    import pyarrow.compute as pc  # slow to import

    others = strings.filter(pc.invert(pc.match_substring_regex(strings, _YEAR_FIRST)))
    times = others.filter(pc.match_substring_regex(others, _TIME))
    if len(times):
        example = times[0].as_py()
        mark = next((mark for mark in "/.-" if mark in example), " ")
        format = mark.join(["%d", "%m", "%Y"])
        raise ValueError(
            f"The field {field!r} is text, and a time like {example!r} does not sort as "
            f"text does. Convert or add it as a time, with a format like: fields={{{field!r}: "
            f"{{'time': column, 'format': {format!r}}}}}."
        )


def _refuse_numbers_among_text(
    call: Call, field: str, categories: pa.Array, bound: pa.Array | None
) -> None:
    """Refuse where the categories that are numbers give other rows by their size."""
    import pyarrow.compute as pc  # slow to import

    limit = as_numbers(bound) if bound is not None and _is_text(bound) else None
    if bound is None or limit is None:
        return
    is_number = pc.match_substring_regex(categories, NUMBER)
    texts = categories.filter(is_number)
    by_text = pc.call_function(call.function, [texts, bound[0]])
    if not by_text.equals(pc.call_function(call.function, [as_numbers(texts), limit[0]])):
        other = categories.filter(pc.invert(is_number))[0].as_py()
        raise ValueError(
            f"The categories of {field!r} are numbers and also text, such as {other!r}, so their "
            "order is unclear. Leave out the rows with text first, and then compare "
            f'pyarrow.compute.field({field!r}).cast("float64") with a number.'
        )


def _refuse_declared_order(
    segment: Segment, call: Call, field: str, bound: pa.Array | None
) -> None:
    """Refuse where the source listed its categories in an order that gives other rows."""
    import pyarrow.compute as pc  # slow to import

    if bound is None or not _is_text(bound):
        return
    text = bound[0].as_py()
    if re.match(_YEAR_FIRST, text):
        return
    for order in category_orders(segment, field):
        if not isinstance(order, list) or text not in order:
            continue
        by_text = pc.call_function(call.function, [pa.array(order), pa.scalar(text)])
        places = [pa.array(np.arange(len(order))), pa.scalar(order.index(text))]
        if not by_text.equals(pc.call_function(call.function, places)):
            raise ValueError(
                f"The categories of {field!r} are listed as {order[:20]}, but are not known to be "
                f"ordered, so what comes before {text!r} is unclear. List those that you want, as "
                f"in ({field!r}, 'in', [...]); or convert the field with {{'category': column, "
                "'categories': [...], 'ordered': True}. Where members are ordered differently, "
                "give daskload.concat the order in categories=."
            )
