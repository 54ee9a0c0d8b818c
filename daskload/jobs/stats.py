"""Measures a view in passes over its rows: for `stats`, and to fit steps."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arguments import field_names
from daskload.core.arrays import GIB, MIB, Array, chunks_of, offsets_of
from daskload.core.builtin_fields import FEATURES, features_of, label_type, labels_of, matrix_names
from daskload.core.errors import InputError
from daskload.core.gather import take_rows
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.core.schema import MatrixType, Schema
from daskload.dataset.classes import Classes
from daskload.dataset.view import View, ViewPiece
from daskload.jobs.refitting import note_fitting
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.steps import fitting
from daskload.steps.base import Step
from daskload.steps.columns import HashFeatures, KeepsFeatures
from daskload.steps.field_fitting import FieldTotals, add_block, measured_fields
from daskload.steps.fitting import UNEVEN_BLOCKS, apply
from daskload.steps.hold_out import Histories, HoldOut, sequences_read_by
from daskload.steps.passes import Found, Samples
from daskload.steps.statistics import Stats, merged, no_stats, with_rows

logger = logging.getLogger("daskload")

_TASK_BYTES = 64 * MIB
_BYTES_PER_FEATURE = 64  # in each task's result
_MOST_TOTALS = 2**24  # of a pass, over all classes. As `Stats` they take 1 GiB.
_NO_ROWS = "No rows are left to fit the steps on. Loosen DropRows, or give more rows."


def stats(
    view: View, by: str | Sequence[str] | None, *, scheduler: Any, progress: bool | None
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


def measure_by(view: View, by: str | Sequence[str], runner: Runner) -> dict[Any, Stats]:
    """Count the statistics of each class that has any row. Several fields give tuples as keys."""
    schema = view.segment.schema
    classes = Classes.of(view, field_names("by", by), "by")
    width = sum(schema.matrix(name).n_columns for name in matrix_names(schema))
    if len(classes) * width > _MOST_TOTALS:
        raise ValueError(
            f"{by!r} has {len(classes):,} classes of {width:,} columns, and statistics are kept "
            f"for {_MOST_TOTALS:,} in all. Choose fewer classes with where."
        )
    fields = [*matrix_names(schema), *classes.fields]
    tasks = [
        Task(partial(_measure_by, piece, fields, classes), piece.n_bytes, piece.n_rows)
        for piece in _pieces(view, fields, len(classes) * width)
    ]
    found = _by_class(runner.run("stats", tasks))
    keys = [key[0] if isinstance(by, str) else key for key in classes.keys(view.segment)]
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

    def samples(self, before: list[Step], by: Sequence[str]) -> Iterator[Samples]:
        """Cuts the samples into rounds whose totals fit in memory, each with only its rows."""
        view, segment = self.view, self.view.segment
        if not by:
            yield _Samples(view, self.runner, before, None, [f"the rows of {segment.name}"])
            return
        classes = Classes.of(view, by, "by")
        keys = classes.keys(segment)
        known = np.flatnonzero([set(key) != {None} for key in keys])
        if 0 < len(known) < len(keys):
            logger.warning("The rows of %s without a value of %r have no say.", segment.name, by)
        if not len(known):
            raise InputError(f"{_NO_ROWS} They need a value of {' and '.join(map(repr, by))}.")
        for span in chunks_of(
            len(known), max(_MOST_TOTALS // max(_width_after(view, before), 1), 1)
        ):
            numbers = known[span]
            numbering = _Numbering(classes, np.full(len(classes), -1))
            numbering.places[numbers] = np.arange(len(numbers))
            rows = RowSet.of_chunks(view.scan(by, numbering.ids_in), segment.n_source_rows)
            names = [_sample_name(by, keys[number]) for number in numbers]
            yield _Samples(View(segment, rows), self.runner, before, numbering, names)

    def fields(self, plan: list[Step], n_categories: Mapping[str, int]) -> FieldTotals:
        return _measure_fields(self.view, self.runner, plan, n_categories)

    def histories(self, step: HoldOut) -> Histories:
        tasks = [
            Task(partial(_measure_histories, piece, step), piece.n_bytes, piece.n_rows)
            for piece in _pieces(self.view, [step.field], 0)
        ]
        return reduce(Histories.merged, self.runner.run("fit", tasks), Histories())


@dataclass(frozen=True, slots=True)
class _Numbering:
    """Numbers the samples of one round, from 0."""

    classes: Classes
    places: Array  # of each class, or -1 if it is not in this round

    def __call__(self, rows: Rows) -> Array:
        return np.asarray(self.places[self.classes.numbers(rows)])

    def ids_in(self, rows: Rows) -> Array:
        return np.asarray(rows.ids[self(rows) >= 0])


@dataclass(frozen=True, slots=True)
class _Samples:
    """Makes passes over the rows of some samples, after some steps."""

    view: View
    runner: Runner
    steps: list[Step]
    numbering: _Numbering | None  # None if all rows are one sample
    names: list[str]

    def name(self, sample: int) -> str:
        return self.names[sample]

    def source_of(self, row_id: int) -> str:
        _, member = [each for each in self.view.segment.members if each.first_row <= row_id][-1]
        files = member.source_files
        return member.name + (f", from {files[0].name}" if len(files) == 1 else "")

    def add_up(self, start: Callable[[int, int], Found], n_bytes: int) -> Found:
        view, n_samples = self.view, len(self.names)
        fields = _read_for(self.steps, view.segment.schema)
        fields += self.numbering.classes.fields if self.numbering else ()
        size = n_samples * _width_after(view, self.steps) * n_bytes
        work = partial(_add_up, partial(start, n_samples), fields, self.numbering, self.steps)
        tasks = [
            Task(partial(work, piece), piece.n_bytes, piece.n_rows)
            for piece in _pieces(view, fields, size // _BYTES_PER_FEATURE)
        ]
        results = [result for result in self.runner.run("fit", tasks) if result]
        if not results:
            raise InputError(_NO_ROWS)
        (width, totals), *others = results
        for other_width, other in others:
            if other_width != width:
                raise InputError(UNEVEN_BLOCKS)
            totals.merge(other)
        return totals


def _sample_name(fields: Sequence[str], key: tuple[Any, ...]) -> str:
    values = (f"{field!r} is {value!r}" for field, value in zip(fields, key, strict=True))
    return f"the rows whose {' and '.join(values)}"


def _add_up(
    start: Callable[[int], Found],
    fields: list[str],
    numbering: _Numbering | None,
    steps: Sequence[Step],
    piece: ViewPiece,
) -> tuple[int, Found] | None:
    """Returns the width of a piece's rows and their totals; None if the steps leave no row."""
    totals, width = None, 0
    for rows in _blocks_after(steps, piece, fields):
        if totals is None:
            width = features_of(rows).type.n_columns
            totals = start(width)
        totals.add(rows, numbering(rows) if numbering else np.zeros(len(rows), np.int64))
    return None if totals is None else (width, totals)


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


def _by_class(results: list[dict[int, Stats]]) -> dict[int, list[Stats]]:
    """Gathers what the tasks found of each class, in the classes' order."""
    found = defaultdict[int, list[Stats]](list)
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
    width = view.segment.schema.matrix(FEATURES).n_columns
    for step in steps:
        if isinstance(step, HashFeatures):
            width = step.n_features
        elif isinstance(step, KeepsFeatures):
            width = len(step._kept(None))
    return width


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
