"""Checks on the arguments of public functions."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np


def whole_number(name: str, value: object, *, minimum: int) -> int:
    """Return `value` as a plain int, which JSON can hold where a NumPy integer cannot."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be {minimum} or more, not {value}.")
    return int(value)


def optional_whole_number(name: str, value: object, *, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum=minimum)


def flag(name: str, value: object) -> bool:
    """Returns a plain bool. It is strict, since `header=0` and "False" would be misread."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def refuse_sorted_series(name: str, values: object, row_names: Callable[[], Any]) -> None:
    """Refuse a pandas series whose index shows that it is not in the order of the rows.

    pandas would line it up by that index, where daskload goes by position.
    """
    index: Any = getattr(values, "index", None)
    if not hasattr(index, "is_monotonic_increasing"):
        return
    if index.dtype.kind in "iu":
        numbers = index.to_numpy()
        # Frames that were stacked count from the start again.
        is_stacked = (np.diff(numbers) == 1) | (numbers[1:] == numbers[:1])
        is_sorted = not (index.is_monotonic_increasing or is_stacked.all())
    else:
        names = row_names() or []
        is_sorted = len(names) == len(index) and index.isin(names).all() and list(index) != names
    if is_sorted:
        raise ValueError(
            f"The index of {name} is in another order than the rows, as after sorting, and they "
            "match by position. Put it in their order, with sort_index() or "
            "loc[dataset.row_names]; or, if it is right as it stands, pass its to_numpy()."
        )


def field_or_false(name: str, value: Any) -> str | bool | None:
    """Checks a keyword that names a field, or is False for none, or None for the default."""
    if value is None or value is False or (isinstance(value, str) and value):
        return value
    raise TypeError(f"{name} is the name of one field, or False for none; not {value!r:.80}.")


def field_names(name: str, value: object) -> list[str]:
    """Checks a keyword that names one field or several."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value):
        return list(dict.fromkeys(value))
    raise TypeError(
        f"{name} takes a field's name, or a list of names; not {value!r:.60}. "
        "daskload.add_fields makes a field of an array."
    )
