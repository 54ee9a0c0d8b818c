"""Steps as plain data, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from daskload.step_kinds import columns, hashing, values
from daskload.step_kinds.base import Function, Step
from daskload.support.errors import DatasetError

KINDS: dict[str, Any] = {
    name: kind
    for module in (columns, hashing, values)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and kind.__module__ == module.__name__ and name[0] != "_"
}


def as_steps(recipe: Any) -> list[Step]:
    """What a user passes as `steps`: steps and functions, or a single one."""
    steps = []
    for item in recipe if isinstance(recipe, Iterable) else [recipe]:
        if isinstance(item, type) or not (isinstance(item, Step) or callable(item)):
            raise TypeError(
                f"A step is like steps.Tfidf(), with its brackets, or a function; not {item!r}."
            )
        name = getattr(item, "__name__", type(item).__name__)
        steps.append(item if isinstance(item, Step) else Function(name, item))
    return steps


def to_json(step: Step) -> dict[str, Any]:
    settings = {f.name: getattr(step, f.name) for f in fields(step) if f.repr}
    plain = {name: np.asarray(value).tolist() for name, value in settings.items()}
    state = None if step.state is None else step.state.tolist()
    return {
        "kind": type(step).__name__,
        "settings": plain,
        "state": state,
        "names": step._names_checksum,
    }


def from_json(stored: Mapping[str, Any]) -> Step:
    kind = Function if stored["kind"] == "Function" else KINDS.get(stored["kind"])
    if kind is None:
        raise DatasetError(f"This daskload has no step {stored['kind']!r}. Upgrade daskload.")
    state = None if stored["state"] is None else np.array(stored["state"])
    return kind(**stored["settings"], state=state, _names_checksum=stored["names"])
