"""Turns steps into JSON and back, and keeps the register of their kinds."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from daskload.core.arrays import array_as_json, array_from_json
from daskload.core.errors import DatasetError, InputError
from daskload.core.meaning import Meaning
from daskload.steps.base import Function, HoldsSteps, Step

_TEXT_VERSION = 1
_LONGEST_LIST = 4096  # a longer state is stored as its bytes

Kind = TypeVar("Kind", bound=type[Step])

KINDS: dict[str, Any] = {}  # the built-in steps by name, as `storable` has met them


def storable(kind: Kind) -> Kind:
    """Registers a class of step, so that JSON and the command line can name it."""
    KINDS[kind.__name__] = kind
    return kind


def as_steps(recipe: Any) -> list[Step]:
    """Checks what a user passed as `steps`, and wraps each function as a step."""
    if isinstance(recipe, str):
        raise TypeError("steps is a list of steps, not text. steps.loads reads what dumps wrote.")
    steps = []
    for item in recipe if isinstance(recipe, Iterable) else [recipe]:
        if isinstance(item, type) or not (isinstance(item, Step) or callable(item)):
            raise TypeError(
                f"A step is like steps.Tfidf(), with its brackets, or a function; not {item!r}."
            )
        if isinstance(item, HoldsSteps):
            raise TypeError("An Encoder is not a step. Pass its steps: steps=encoder.steps.")
        name = getattr(item, "__name__", type(item).__name__)
        steps.append(item if isinstance(item, Step) else Function(name, item))
    return steps


def settings_of(step: Step) -> dict[str, Any]:
    """Lists its settings as JSON holds them."""
    return {name: np.asarray(value).tolist() for name, value in step._settings.items()}


def identity(step: Step) -> dict[str, Any]:
    """Describes a step, so that a rerun of `transform` can tell whether it is the same."""
    state = None if step.state is None else step.state.tolist()
    return {
        "kind": type(step).__name__,
        "settings": settings_of(step),
        "state": state,
        "names": step._names_checksum,
    }


def to_json(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """Lists the steps. Each one's input has only the keys that differ from the one before."""
    listed = []
    last: dict[str, Any] = {}
    categories = None  # which the steps share, and which are encoded once
    for step in steps:
        listed.append(_step_as_json(step))
        if step._input is not None:
            if step._input.categories is categories:
                whole = replace(step._input, categories={}).to_json()
                whole["categories"] = last["categories"]
            else:
                whole, categories = step._input.to_json(), step._input.categories
            listed[-1]["input"] = {k: value for k, value in whole.items() if last.get(k) != value}
            last = whole
    return listed


def from_json(listed: Sequence[Mapping[str, Any]]) -> list[Step]:
    steps = []
    last: dict[str, Any] = {}
    categories: Mapping[str, Any] = {}  # which the steps share, as they may be long
    for stored in listed:
        step = _step_from_json(stored)
        if "input" in stored:
            last |= stored["input"]
            if "categories" in stored["input"]:
                categories = Meaning.from_json(last).categories
            meaning = Meaning.from_json(last | {"categories": {}})
            step = replace(step, _input=replace(meaning, categories=categories))
        steps.append(step)
    return steps


def _step_as_json(step: Step) -> dict[str, Any]:
    if step.state is not None and len(step.state) > _LONGEST_LIST:
        stored = identity(replace(step, state=None)) | {"state": array_as_json(step.state)}
    else:
        stored = identity(step)
    if step._width is not None:
        stored["width"] = step._width
    numbers = getattr(step, "_numbers", None)  # of the columns that it lists, if it lists any
    if numbers is not None:
        stored["numbers"] = numbers.tolist()
    tables = getattr(step, "_tables", None)  # of new codes, if it gives any
    if tables is not None:
        stored["tables"] = {name: array_as_json(table) for name, table in tables.items()}
    return stored


def _step_from_json(stored: Mapping[str, Any]) -> Step:
    kind = Function if stored["kind"] == "Function" else KINDS.get(stored["kind"])
    if kind is None:
        raise DatasetError(f"This daskload has no step {stored['kind']!r}. Upgrade daskload.")
    if unknown := stored["settings"].keys() - {field.name for field in fields(kind) if field.repr}:
        raise DatasetError(
            f"This daskload's {stored['kind']} has no setting {min(unknown)!r}. Upgrade daskload."
        )
    found: dict[str, Any] = {"state": array_from_json(stored["state"])}
    if "tables" in stored:
        found["_tables"] = {name: array_from_json(each) for name, each in stored["tables"].items()}
    if "numbers" in stored or stored["settings"].get("columns") == []:
        found["_numbers"] = np.array(stored.get("numbers", []), np.int64)
    return kind(
        **stored["settings"], **found, _names_checksum=stored["names"], _width=stored.get("width")
    )


def refuse_functions(steps: Sequence[Step], cure: str) -> None:
    for step in steps:
        if isinstance(step, Function):
            raise InputError(
                f"One of these steps is the function {step.name}, and code is never stored. {cure}"
            )


def to_text(steps: Sequence[Step]) -> str:
    refuse_functions(
        steps, "Leave it out, and put it back in its place in the list that steps.loads returns."
    )
    return json.dumps({"version": _TEXT_VERSION, "steps": to_json(steps)})


def from_text(text: str | bytes) -> list[Step]:
    try:
        stored = json.loads(text)
        version = stored["version"]
        if version > _TEXT_VERSION:
            raise DatasetError(
                f"These steps are in format {version}, from a newer daskload. Upgrade daskload."
            )
        steps = from_json(stored["steps"])
        for state in (step.state for step in steps if step.state is not None):
            if state.ndim != 1 or state.dtype.kind not in "bif":
                raise ValueError("a state is not a list of numbers")
    except DatasetError as error:
        raise InputError(str(error)) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{text!r:.60} is not what steps.dumps wrote ({error!r:.200}). Pass that text, whole."
        ) from None
    return steps
