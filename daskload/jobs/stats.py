"""The statistics job: one pass over a view, perhaps through some steps."""

from collections.abc import Sequence
from functools import partial, reduce

from daskload.support.arrays import GIB, MIB
from daskload.support.errors import InputError
from daskload.step_kinds.statistics import Stats, merged, no_stats, with_rows
from daskload.dataset.view import Portion, View
from daskload.runtime.progress import report
from daskload.runtime.runner import Runner, Task
from daskload.step_kinds.base import Step
from daskload.step_kinds.fitting import apply
from daskload.step_kinds.hashing import HashFeatures

_TASK_BYTES = 64 * MIB
_BYTES_PER_FEATURE = 64  # in each task's result


def measure(view: View, runner: Runner, steps: Sequence[Step] = (), stage: str = "stats") -> Stats:
    schema = view.store.manifest.schema
    # A task streams its share, so a wide dataset gets fewer and longer ones, and the results fit.
    hashed = [step.n_features for step in steps if isinstance(step, HashFeatures)]
    width = hashed[-1] if hashed else max(schema.features.n_columns, 1)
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
        return no_stats(
            schema.features.n_columns, schema.labels.n_columns if schema.labels else None
        )
    return reduce(merged, results)


UNEVEN_BLOCKS = "A function gave blocks of different widths or dtypes. It must treat all alike."


def _measure(portion: Portion, steps: Sequence[Step]) -> Stats | None:
    stats, n_done, types = None, 0, set()
    for rows, _ in portion.blocks():
        n_done, rows = n_done + len(rows), apply(steps, rows)[0]
        if len(rows):
            types.add(rows.features.type)
            if len(types) > 1:
                raise InputError(UNEVEN_BLOCKS)
            n_labels = rows.labels.type.n_columns if rows.labels else None
            stats = with_rows(stats or no_stats(rows.features.type.n_columns, n_labels), rows)
        report(n_done / portion.n_rows)
    return stats
