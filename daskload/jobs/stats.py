"""Measures a view in passes over its rows: for `stats`, and to fit steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskload.core.arrays import GIB, MIB, Array, chunks_of, offsets_of
from daskload.core.builtin_fields import FEATURES, features_of, label_type, labels_of, matrix_names
from daskload.core.errors import InputError
from daskload.core.gather import take_rows
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.core.schema import MatrixType, Schema
from daskload.dataset.fields import Classes
from daskload.dataset.view import View, ViewPiece
from daskload.jobs.refitting import note_fitting
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.steps import fitting
from daskload.steps.base import Step
from daskload.steps.columns import HashFeatures
from daskload.steps.field_fitting import FieldTotals, add_block, measured_fields
from daskload.steps.fitting import UNEVEN_BLOCKS, apply
from daskload.steps.hold_out import Histories, HoldOut, sequences_read_by
from daskload.steps.statistics import Stats, merged, no_stats, with_rows
from daskload.steps.variable_genes import Expression, ExpressionTotals

Measured = TypeVar("Measured")

_TASK_BYTES = 64 * MIB
_BYTES_PER_FEATURE = 64  # in each task's result
_MOST_TOTALS = 2**24  # of a pass, over all classes. As `Stats` they take 1 GiB.
_NO_ROWS = "No rows are left to fit the steps on. Loosen DropRows, or give more rows."


def stats(
    view: View, by: str | None, *, scheduler: Any, progress: bool | None
) -> Stats | dict[Any, Stats]:
    title = f"stats of {view.name}" + ("" if by is None else f" by {by}")
    with running(scheduler, title, progress=progress, source=view.segment.name) as runner:
        runner.backend.probe(view.landmarks)
        return measure(view, runner) if by is None else measure_by(view, by, runner)


def fit(view: View, steps: list[Step], *, scheduler: Any, progress: bool | None) -> list[Step]:
    title = f"fit {', '.join(map(repr, steps)):.300} on {view.name}"
    with running(scheduler, title, progress=progress, source=view.segment.name) as runner:
        runner.backend.probe(view.landmarks)
        fitted = fit_steps(steps, view, runner)
    note_fitting(steps, view)
    return fitted


def fit_steps(steps: Sequence[Step], view: View, runner: Runner) -> list[Step]:
    """Fit steps within a job that is running already."""
    return fitting.fit(
        steps, view.segment.meaning(view.segment.schema.names), _FittingPasses(view, runner)
    )


def measure(view: View, runner: Runner, steps: Sequence[Step] = (), stage: str = "stats") -> Stats:
    """Count the statistics of a view's rows, after any steps."""
    schema = view.segment.schema
    n_features = schema.matrix(FEATURES).n_columns
    labels = label_type(schema)
    pieces = _pieces(view, _read_for(steps, schema), _width_after(view, steps))
    tasks = [Task(partial(_measure, piece, steps), piece.n_bytes, piece.n_rows) for piece in pieces]
    results = [stats for stats in runner.run(stage, tasks) if stats]
    if len({len(stats.feature_counts) for stats in results}) > 1:
        raise InputError(UNEVEN_BLOCKS)
    if not results:
        return no_stats(n_features, labels.n_columns if labels else None)
    return reduce(merged, results)


def measure_by(view: View, field: str, runner: Runner) -> dict[Any, Stats]:
    """Count the statistics of each class of a field that has any row."""
    schema = view.segment.schema
    classes = Classes.of(view, field, "by")
    width = sum(schema.matrix(name).n_columns for name in matrix_names(schema))
    if len(classes) * width > _MOST_TOTALS:
        raise ValueError(
            f"{field!r} has {len(classes):,} classes of {width:,} columns, and statistics are kept "
            f"for {_MOST_TOTALS:,} in all. Choose fewer classes with where."
        )
    fields = [*matrix_names(schema), field]
    tasks = [
        Task(partial(_measure_by, piece, fields, classes), piece.n_bytes, piece.n_rows)
        for piece in _pieces(view, fields, len(classes) * width)
    ]
    found = _by_class(runner.run("stats", tasks))
    keys = classes.keys(view.segment)
    return {keys[number]: reduce(merged, found.pop(number)) for number in list(found)}


@dataclass(frozen=True, slots=True)
class _FittingPasses:
    """The passes that steps ask for. Each measures what the steps `before` give."""

    view: View
    runner: Runner

    def stats(self, before: list[Step]) -> Stats:
        stats = measure(self.view, self.runner, before, "fit")
        if not stats.n_rows:
            raise InputError(_NO_ROWS)
        return stats

    def expression(self, before: list[Step], by: str | None) -> Iterator[Expression]:
        widths = set()
        for view, classes in self._rounds(by, _width_after(self.view, before)):
            for sample in _measure_expression(view, classes, self.runner, before):
                widths.add(len(sample.genes))
                if len(widths) > 1:
                    raise InputError(UNEVEN_BLOCKS)
                yield sample
        if not widths:
            raise InputError(_NO_ROWS + (f" They need a value of {by!r}." if by else ""))

    def fields(self, plan: list[Step], n_categories: Mapping[str, int]) -> FieldTotals:
        return _measure_fields(self.view, self.runner, plan, n_categories)

    def histories(self, step: HoldOut) -> Histories:
        tasks = [
            Task(partial(_measure_histories, piece, step), piece.n_bytes, piece.n_rows)
            for piece in _pieces(self.view, [step.field], 0)
        ]
        return reduce(Histories.merged, self.runner.run("fit", tasks), Histories())

    def _rounds(self, by: str | None, width: int) -> Iterator[tuple[View, Classes | None]]:
        """Cuts the classes into runs whose totals fit in memory, and gives each with its rows."""
        if by is None:
            yield self.view, None
            return
        values = Classes.of(self.view, by, "by").values
        if self.view.segment.schema[by].kind == "category":
            values = values[values >= 0]
        for span in chunks_of(len(values), max(_MOST_TOTALS // max(width, 1), 1)):
            classes = Classes(by, values[span])
            ids = self.view.scan([by], partial(_ids_in, classes))
            segment = self.view.segment
            yield View(segment, RowSet.of_chunks(ids, segment.n_source_rows)), classes


class _FieldsOfPiece(NamedTuple):
    """What a task has found. It lists only the categories that it has met, as all may be many."""

    stats: dict[str, Stats]
    codes_and_counts: dict[str, tuple[Array, Array]]


def _measure_fields(
    view: View, runner: Runner, plan: list[Step], n_categories: Mapping[str, int]
) -> FieldTotals:
    schema = view.segment.schema
    measured = measured_fields(plan)
    fields = [name for name in measured if name in schema]  # a step makes the others
    width = sum(
        type.n_columns for type in schema.only(fields).types if isinstance(type, MatrixType)
    )
    if not all(step._changed_fields for step in plan):
        fields = list(dict.fromkeys([*_read_for(plan, schema), *fields]))
    tasks = [
        Task(partial(_add_fields, piece, fields, plan, n_categories), piece.n_bytes, piece.n_rows)
        for piece in _pieces(view, fields, width)
    ]
    totals = _no_totals(n_categories)
    stats_by_task: dict[int, dict[str, Stats]] = {}

    def add(number: int, found: _FieldsOfPiece) -> None:
        stats_by_task[number] = found.stats
        for name, (codes, counts) in found.codes_and_counts.items():
            totals.counts[name][codes] += counts

    runner.each("fit", tasks, add)
    for number in sorted(stats_by_task):  # since sums of floats depend on their order
        for name, stats in stats_by_task.pop(number).items():
            totals.stats[name] = (
                merged(totals.stats[name], stats) if name in totals.stats else stats
            )
    if not tasks or any(name not in totals.stats for name in measured - n_categories.keys()):
        raise InputError(_NO_ROWS)
    return totals


def _add_fields(
    piece: ViewPiece, fields: list[str], plan: list[Step], n_categories: Mapping[str, int]
) -> _FieldsOfPiece:
    totals = _no_totals(n_categories)
    n_done = 0
    for block in piece.blocks(fields):
        add_block(totals, plan, block)
        n_done += len(block)
        report(n_done / piece.n_rows)
    codes = {name: np.flatnonzero(counts != 0) for name, counts in totals.counts.items()}
    met = {name: (each, totals.counts[name][each]) for name, each in codes.items()}
    return _FieldsOfPiece(totals.stats, met)


def _no_totals(n_categories: Mapping[str, int]) -> FieldTotals:
    return FieldTotals(counts={name: np.zeros(n, np.int64) for name, n in n_categories.items()})


def _ids_in(classes: Classes, rows: Rows) -> Array:
    values = np.asarray(rows.columns[classes.field].values)
    return np.asarray(rows.ids[(values >= classes.values[0]) & (values <= classes.values[-1])])


def _measure_expression(
    view: View, classes: Classes | None, runner: Runner, steps: Sequence[Step]
) -> Iterator[Expression]:
    fields = _read_for(steps, view.segment.schema)
    n_totals = _width_after(view, steps)
    if classes is not None:
        fields.append(classes.field)
        n_totals *= len(classes)
    tasks = [
        Task(
            partial(_add_expression, piece, fields, classes, steps),
            piece.n_bytes,
            piece.n_rows,
        )
        for piece in _pieces(view, fields, n_totals)
    ]
    for parts in _by_class(runner.run("fit", tasks)).values():
        if len({len(part.genes) for part in parts}) > 1:
            raise InputError(UNEVEN_BLOCKS)
        whole = reduce(Expression.merged, parts)
        # A copy, or the one that the caller still holds would keep all of this round's totals.
        yield Expression(whole.tallies, whole.genes.copy())


def _add_expression(
    piece: ViewPiece, fields: list[str], classes: Classes | None, steps: Sequence[Step]
) -> dict[int, Expression]:
    totals = None
    for rows in _blocks_after(steps, piece, fields):
        if totals is None:
            width = features_of(rows).type.n_columns
            totals = ExpressionTotals(1 if classes is None else len(classes), width)
        totals.add(
            rows, np.zeros(len(rows), np.int64) if classes is None else classes.numbers(rows)
        )
    return {} if totals is None else totals.by_sample()


def _by_class(results: list[dict[int, Measured]]) -> dict[int, list[Measured]]:
    """Gathers what the tasks found of each class, in the classes' order."""
    found = defaultdict[int, list[Measured]](list)
    for result in results:
        for number, totals in result.items():
            found[number].append(totals)
    return dict(sorted(found.items()))


def _measure_histories(piece: ViewPiece, step: HoldOut) -> Histories:
    return reduce(Histories.merged, map(step._histories, piece.blocks([step.field])), Histories())


def _read_for(steps: Sequence[Step], schema: Schema) -> list[str]:
    """List the fields of which the steps make the features and the labels."""
    return [*matrix_names(schema), *sequences_read_by(steps, schema)]


def _width_after(view: View, steps: Sequence[Step]) -> int:
    """Give the most features that the steps leave, unless a function adds some."""
    hashed = [step.n_features for step in steps if isinstance(step, HashFeatures)]
    return hashed[-1] if hashed else view.segment.schema.matrix(FEATURES).n_columns


def _pieces(view: View, fields: list[str], width: int) -> list[ViewPiece]:
    """Cut a view into pieces: fewer and longer ones if it is wide, so that all results fit."""
    most_tasks = max(GIB // (2 * _BYTES_PER_FEATURE * max(width, 1)), 4)
    return view.pieces(fields, max(_TASK_BYTES, int(view.group_bytes.sum()) // most_tasks))


def _measure_by(piece: ViewPiece, fields: list[str], classes: Classes) -> dict[int, Stats]:
    found = dict[int, Stats]()
    for rows in _blocks_after([], piece, fields):
        numbers = classes.numbers(rows)
        by_class = take_rows(rows, np.argsort(numbers, kind="stable"))
        cuts = offsets_of(np.bincount(numbers))
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            of_class = by_class.slice(range(cuts[number], cuts[number + 1]))
            found[number] = _with_rows(found.get(number), of_class)
    return found


def _with_rows(stats: Stats | None, rows: Rows) -> Stats:
    labels = labels_of(rows)
    n_labels = labels.type.n_columns if labels else None
    return with_rows(stats or no_stats(features_of(rows).type.n_columns, n_labels), rows)


def _measure(piece: ViewPiece, steps: Sequence[Step]) -> Stats | None:
    stats = None
    for rows in _blocks_after(steps, piece, _read_for(steps, piece.segment.schema)):
        stats = _with_rows(stats, rows)
    return stats


def _blocks_after(steps: Sequence[Step], piece: ViewPiece, fields: list[str]) -> Iterator[Rows]:
    """Applies the steps to each block, and yields those that have rows left. All have one type."""
    n_done = 0
    types = set()
    for block in piece.blocks(fields):
        rows, _ = apply(steps, block)
        if len(rows):
            types.add(features_of(rows).type)
            if len(types) > 1:
                raise InputError(UNEVEN_BLOCKS)
            yield rows
        n_done += len(block)
        report(n_done / piece.n_rows)
