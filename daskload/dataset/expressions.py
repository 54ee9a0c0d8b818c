"""Takes an Arrow expression apart into a tree, and builds one from a tree.

An expression shows its parts only in its serialised form. That is an Arrow file with one row: its
columns hold the constants, and its schema's metadata lists the tree in prefix order.

    call: less, field_ref: age, literal: 0, end: less

Nothing here recurses, because a condition may chain thousands of alternatives.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Name:
    """A reference to a field."""

    field: str


@dataclass(frozen=True, eq=False)
class Constant:
    value: pa.Array  # of one item


@dataclass(frozen=True, eq=False)
class Call:
    function: str
    arguments: tuple[Node, ...]
    options: pa.Array | None = None  # one struct
    some_fields: tuple[str, ...] = field(init=False)  # up to two: enough to tell one from several

    def __post_init__(self) -> None:
        names = dict.fromkeys(name for node in self.arguments for name in some_fields_in(node))
        object.__setattr__(self, "some_fields", tuple(names)[:2])


Node = Name | Constant | Call


def some_fields_in(node: Node) -> tuple[str, ...]:
    if isinstance(node, Call):
        return node.some_fields
    return (node.field,) if isinstance(node, Name) else ()


def fields_in(tree: Node) -> set[str]:
    found, waiting = set(), [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Name):
            found.add(node.field)
        elif isinstance(node, Call):
            waiting.extend(node.arguments)
    return found


def as_tree(expression: Any, rewrite: Callable[[Call], Node] = lambda call: call) -> Node:
    """Take an expression apart. `rewrite` may replace each call, after its arguments."""
    try:
        _, [serialised] = expression.__reduce__()
    except pa.ArrowNotImplementedError:
        raise ValueError(f"The condition {expression} must call each field by its name.") from None
    constants = pa.ipc.open_file(serialised).get_batch(0)
    arguments: list[list[Node]] = [[]]  # of each call that has not ended
    options = None
    for key, value in _metadata(constants.schema):
        if key == "call":
            arguments.append([])
        elif key == "field_ref":
            arguments[-1].append(Name(value))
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


def with_value_set(call: Call, values: pa.Array) -> Call:
    """The same call of `is_in`, with other values to look for."""
    assert call.options is not None
    options = {each.name: call.options.field(each.name) for each in call.options.type}
    options["value_set"] = pa.ListArray.from_arrays([0, len(values)], values)
    return replace(call, options=pa.StructArray.from_arrays(options.values(), list(options)))


def value_set(call: Call) -> pa.Array:
    """The values that a call of `is_in` looks for."""
    assert call.options is not None
    return call.options.field("value_set").flatten()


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
