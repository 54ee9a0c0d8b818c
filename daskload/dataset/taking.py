"""Chosen rows of a view, in a chosen order, reading as little as the segment allows."""

from collections.abc import Sequence

import numpy as np

from daskload.dataset.view import View
from daskload.support.arrays import Array
from daskload.support.errors import DatasetError
from daskload.support.threads import in_parallel
from daskload.table.gather import Selection, take_rows
from daskload.table.rows import Rows


def take(view: View, source_rows: Array, fields: Sequence[str]) -> Selection:
    """The rows are all in the view. They may repeat."""
    segment = view.segment
    if len(source_rows) == 0:
        return Selection.of([Rows.empty(segment.schema.only(fields))])
    distinct, numbers = np.unique(source_rows, return_inverse=True)
    groups, places = view.whole.locate(distinct)
    order = np.argsort(groups << 32 | places)
    used, starts = np.unique(groups[order], return_index=True)
    spans = dict(zip(used.tolist(), map(slice, starts, [*starts[1:], None]), strict=True))
    places, ids = places[order], distinct[order]

    def take_run(run: list[int]) -> dict[int, Rows]:
        read = segment.reader(fields)
        return {group: take_rows(read(group), places[spans[group]]) for group in run}

    segment.all_categories(fields)  # once, and not on every thread
    # Picking is many small steps under the GIL, so threads would slow it.
    picks = ((g, segment.pick(g, places[span], ids[span], fields)) for g, span in spans.items())
    found = {group: rows for group, rows in picks if rows is not None}
    runs = segment.runs_of([group for group in spans if group not in found])
    for more in in_parallel(take_run, runs, segment.default_threads):
        found |= more
    blocks = [found[group] for group in spans]
    if not np.array_equal(np.concatenate([block.ids for block in blocks]), ids):
        raise DatasetError(f"{segment.name} lacks rows that its manifest lists. Run verify().")
    return Selection.numbering(blocks)(np.argsort(order)[numbers])
