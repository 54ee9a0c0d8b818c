"""Checks on the arguments of public functions."""

from numbers import Integral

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
    """Strict, because pandas' `header=0` and the text "False" mean the opposite of their truth."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
