"""Whether time and memory follow the job: each case runs at one size, and at ten times that.

A module here defines its cases with `case`, and is found by itself:

    @case("where, by the number of fields", size=500)
    def where(size: int, folder: Path) -> Work:
        dataset = ...  # not measured
        return lambda: harness.require_equal("where", len(dataset.where(...)), 10)
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

# What is measured. It checks its answer, and may return counts of its own, such as of requests.
Work = Callable[[], Mapping[str, int] | None]
Prepare = Callable[[int, Path], Work]


class Case(NamedTuple):
    title: str
    size: int  # the smaller of the two
    job_grows: bool  # False where the size only changes how the same data is laid out
    prepare: Prepare


CASES: dict[str, Case] = {}


def case(title: str, *, size: int, job_grows: bool = True) -> Callable[[Prepare], Prepare]:
    """Register a function that makes data of some size in a folder, and returns the work."""

    def register(prepare: Prepare) -> Prepare:
        name = f"{prepare.__module__.rpartition('.')[2]}.{prepare.__name__}"
        CASES[name] = Case(title, size, job_grows, prepare)
        return prepare

    return register
