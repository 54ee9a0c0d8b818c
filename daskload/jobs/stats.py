"""The statistics job: one pass over a view, perhaps through some steps."""

from collections.abc import Sequence
from functools import partial, reduce

from daskload.dataset.view import Portion, View
from daskload.runtime.progress import report
from daskload.runtime.runner import Runner, Task
from daskload.segments.builtin import FEATURES, features_of, label_type, labels_of, matrix_names
from daskload.step_kinds.base import Step
from daskload.step_kinds.fitting import apply
from daskload.step_kinds.hashing import HashFeatures
from daskload.step_kinds.statistics import Stats, merged, no_stats, with_rows
from daskload.support.arrays import GIB, MIB
from daskload.support.errors import InputError

_TASK_BYTES = 64 * MIB
_BYTES_PER_FEATURE = 64  # in each task's result


def measure(view: View, runner: Runner, steps: Sequence[Step] = (), stage: str = "stats") -> Stats:
    n_features, labels = (
        view.segment.schema.matrix(FEATURES).n_columns,
        label_type(view.segment.schema),
    )
    # A task streams its share, so a wide dataset gets fewer and longer ones, and the results fit.
    hashed = [step.n_features for step in steps if isinstance(step, HashFeatures)]
    width = hashed[-1] if hashed else max(n_features, 1)
    most_tasks = max(GIB // (2 * _BYTES_PER_FEATURE * width), 4)
    portions = view.portions(max(_TASK_BYTES, int(view.group_bytes.sum()) // most_tasks))
    tasks = [
        Task(partial(_measure, portion, steps), portion.n_bytes, portion.n_rows)
        for portion in portions
    ]
    results = [stats for stats in runner.run(stage, tasks) if stats]
    if steps and not results:
        raise InputError(
            "No rows are left to fit the steps on. Loosen DropRows, or give more rows."
        )
    if len({len(stats.feature_counts) for stats in results}) > 1:
        raise InputError(UNEVEN_BLOCKS)
    if not results:
        return no_stats(n_features, labels.n_columns if labels else None)
    return reduce(merged, results)


UNEVEN_BLOCKS = "A function gave blocks of different widths or dtypes. It must treat all alike."


def _measure(portion: Portion, steps: Sequence[Step]) -> Stats | None:
    stats, n_done, types = None, 0, set()
    for rows in portion.blocks(matrix_names(portion.segment.schema)):
        n_done, rows = n_done + len(rows), apply(steps, rows)[0]
        if len(rows):
            types.add(features_of(rows).type)
            if len(types) > 1:
                raise InputError(UNEVEN_BLOCKS)
            n_labels = labels.type.n_columns if (labels := labels_of(rows)) else None
            stats = with_rows(stats or no_stats(features_of(rows).type.n_columns, n_labels), rows)
        report(n_done / portion.n_rows)
    return stats
