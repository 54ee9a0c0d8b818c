"""The statistics job: one pass over a view, perhaps through some steps."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from daskload.dataset.classes import Classes
from daskload.dataset.view import Portion, View
from daskload.runtime.progress import report
from daskload.runtime.runner import Runner, Task
from daskload.segments.builtin import FEATURES, features_of, label_type, labels_of, matrix_names
from daskload.step_kinds.base import Step
from daskload.step_kinds.fitting import UNEVEN_BLOCKS, apply, fit
from daskload.step_kinds.hashing import HashFeatures
from daskload.step_kinds.statistics import Stats, merged, no_stats, with_rows
from daskload.support.arrays import GIB, MIB, offsets_of
from daskload.support.errors import InputError
from daskload.table.gather import take_rows
from daskload.table.rows import Rows

_TASK_BYTES = 64 * MIB
_BYTES_PER_FEATURE = 64  # in each task's result
_MOST_TOTALS = 2**24  # over all classes, which is 1 GiB
_NO_ROWS = "No rows are left to fit the steps on. Loosen DropRows, or give more rows."


def fit_steps(steps: Sequence[Step], view: View, runner: Runner) -> list[Step]:
    def measure_for_fitting(before: list[Step], by: str | None) -> list[Stats]:
        if by is None:
            found = [measure(view, runner, before, "fit")]
        else:
            by_class = measure_by(view, by, runner, before, "fit")
            found = [stats for key, stats in by_class.items() if key is not None]
        if not any(stats.n_rows for stats in found):
            raise InputError(_NO_ROWS + (f" They need a value of {by!r}." if by else ""))
        return found

    return fit(steps, view.segment, measure_for_fitting)


def measure(view: View, runner: Runner, steps: Sequence[Step] = (), stage: str = "stats") -> Stats:
    schema = view.segment.schema
    n_features, labels = schema.matrix(FEATURES).n_columns, label_type(schema)
    hashed = [step.n_features for step in steps if isinstance(step, HashFeatures)]
    portions = _portions(view, matrix_names(schema), hashed[-1] if hashed else n_features)
    tasks = [
        Task(partial(_measure, portion, steps), portion.n_bytes, portion.n_rows)
        for portion in portions
    ]
    results = [stats for stats in runner.run(stage, tasks) if stats]
    if len({len(stats.feature_counts) for stats in results}) > 1:
        raise InputError(UNEVEN_BLOCKS)
    if not results:
        return no_stats(n_features, labels.n_columns if labels else None)
    return reduce(merged, results)


def measure_by(
    view: View, field: str, runner: Runner, steps: Sequence[Step] = (), stage: str = "stats"
) -> dict[Any, Stats]:
    """For each class of the field that has any row."""
    schema, classes = view.segment.schema, Classes.of(view, field, "by")
    width = sum(schema.matrix(name).n_columns for name in matrix_names(schema))
    if len(classes) * width > _MOST_TOTALS:
        raise ValueError(
            f"{field!r} has {len(classes):,} classes of {width:,} columns, and statistics are kept "
            f"for {_MOST_TOTALS:,} in all. Choose fewer classes with where."
        )
    fields = [*matrix_names(schema), field]
    tasks = [
        Task(partial(_measure_by, portion, fields, classes, steps), portion.n_bytes, portion.n_rows)
        for portion in _portions(view, fields, len(classes) * width)
    ]
    results = runner.run(stage, tasks)
    return {
        key: reduce(merged, (result.pop(number) for result in results if number in result))
        for number, key in enumerate(classes.keys(view.segment))
        if any(number in result for result in results)
    }


def _portions(view: View, fields: list[str], width: int) -> list[Portion]:
    """A task streams its share, so a wide dataset gets fewer and longer ones, and results fit."""
    most_tasks = max(GIB // (2 * _BYTES_PER_FEATURE * max(width, 1)), 4)
    return view.portions(fields, max(_TASK_BYTES, int(view.group_bytes.sum()) // most_tasks))


def _measure_by(
    portion: Portion, fields: list[str], classes: Classes, steps: Sequence[Step]
) -> dict[int, Stats]:
    found, n_done = dict[int, Stats](), 0
    for rows in portion.blocks(fields):
        n_done, rows = n_done + len(rows), apply(steps, rows)[0]
        numbers = classes.numbers(rows)
        by_class, cuts = (
            take_rows(rows, np.argsort(numbers, kind="stable")),
            offsets_of(np.bincount(numbers)),
        )
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            found[number] = _with_rows(
                found.get(number), by_class.slice(range(*cuts[number : number + 2]))
            )
        report(n_done / portion.n_rows)
    return found


def _with_rows(stats: Stats | None, rows: Rows) -> Stats:
    if stats and len(stats._totals) != features_of(rows).type.n_columns:
        raise InputError(UNEVEN_BLOCKS)
    n_labels = labels.type.n_columns if (labels := labels_of(rows)) else None
    return with_rows(stats or no_stats(features_of(rows).type.n_columns, n_labels), rows)


def _measure(portion: Portion, steps: Sequence[Step]) -> Stats | None:
    stats, n_done, types = None, 0, set()
    for rows in portion.blocks(matrix_names(portion.segment.schema)):
        n_done, rows = n_done + len(rows), apply(steps, rows)[0]
        if len(rows):
            types.add(features_of(rows).type)
            if len(types) > 1:
                raise InputError(UNEVEN_BLOCKS)
            stats = _with_rows(stats, rows)
        report(n_done / portion.n_rows)
    return stats
