"""Fits the steps on fields. Those on different fields share a pass.

A **plan** is the steps of one pass, in order. Its fitted steps are applied, and each of the others
has its fields measured at that point.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES
from daskload.core.intrinsics import prefetch
from daskload.core.jit import i64, kernel, u64
from daskload.core.meaning import Meaning
from daskload.core.rows import Csr, Rows
from daskload.steps.base import Step
from daskload.steps.categories import DropRareCategories
from daskload.steps.checks import categories_after, new_fields, without_inputs
from daskload.steps.columns import DropRows
from daskload.steps.hold_out import HoldOut
from daskload.steps.statistics import Stats, merged, no_stats, of_table, with_rows
from daskload.steps.value_step import table_of


@dataclass(frozen=True, slots=True)
class FieldTotals:
    """What a pass has found: statistics of values, and the rows that have each category."""

    stats: dict[str, Stats] = field(default_factory=dict)
    counts: dict[str, Array] = field(default_factory=dict)


# Runs a plan. It is also given the number of categories of each field whose codes it counts.
MeasureFields = Callable[[list[Step], Mapping[str, int]], FieldTotals]


def fit_on_fields(steps: Sequence[Step], meaning: Meaning, measure: MeasureFields) -> list[Step]:
    """Fits the steps on fields. All others are fitted already."""
    steps = list(steps)
    while ready := _ready(steps):
        categories = {
            name: categories_after(steps[:index], name, meaning.categories[name])
            for index in ready
            if isinstance(steps[index], DropRareCategories)
            for name in steps[index]._changed_fields
        }
        sizes = {name: len(each) for name, each in categories.items()}
        totals = measure(without_inputs(_plan(steps, ready)), sizes)
        for index in ready:
            step = steps[index]
            if isinstance(step, DropRareCategories):
                steps[index] = step._fitted_on(totals.counts, categories)
            else:
                steps[index] = step._fitted(totals.stats[step._changed_fields[0]])
    return steps


def measured_fields(plan: Iterable[Step]) -> list[str]:
    return [name for step in plan if not step.is_fitted for name in step._changed_fields]


def add_block(totals: FieldTotals, plan: Sequence[Step], rows: Rows) -> None:
    """Puts a block through a plan. `totals` has room for the counts of categories."""
    for step in plan:
        if len(rows) == 0:
            return
        if step.is_fitted:
            rows = step._apply(rows)
            continue
        for name in step._changed_fields:
            _add_field(totals, name, rows)


def _add_field(totals: FieldTotals, name: str, rows: Rows) -> None:
    column, so_far = rows.columns[name], totals.stats.get(name)
    if name in totals.counts:
        _count_codes(np.asarray(column.values), totals.counts[name])
    elif isinstance(column, Csr):
        so_far = so_far or no_stats(column.type.n_columns, None)
        totals.stats[name] = with_rows(so_far, Rows(rows.ids, {FEATURES: column}))
    else:
        stats = of_table(table_of(column))
        totals.stats[name] = merged(so_far, stats) if so_far else stats


def _ready(steps: Sequence[Step]) -> list[int]:
    """Finds the unfitted steps whose fields no earlier unfitted step changes."""
    ready = []
    waiting: set[str] = set()
    for index, step in enumerate(steps):
        if not step.is_fitted:
            if waiting.isdisjoint(step._changed_fields):
                ready.append(index)
            waiting.update(step._changed_fields)
    return ready


def _plan(steps: Sequence[Step], ready: Sequence[int]) -> list[Step]:
    """Picks the ready steps, and the fitted ones that their input depends on."""
    plan = []
    needed: set[str] = set()
    needs_features = False
    for index in reversed(range(ready[-1] + 1)):
        step = steps[index]
        if index in ready:
            needed.update(step._changed_fields)
            plan.append(step)
        elif step._changed_fields:
            if not needed.isdisjoint(step._changed_fields):
                plan.append(step)
        elif (
            needs_features
            or isinstance(step, DropRows | HoldOut)
            or needed & set(new_fields([step]))
        ):
            needs_features = True
            plan.append(step)
    return plan[::-1]


@kernel
def _count_codes(codes: Array, counts: Array) -> None:
    if len(counts):
        for row, code in enumerate(codes):
            prefetch(i64(counts.ctypes.data) + 8 * codes[u64(min(row + 32, len(codes) - 1))])
            counts[u64(max(code, 0))] += code >= 0  # a branch on nulls would often miss
