"""Which of a view's rows have a result."""

import numpy as np

from daskload.dataset.view import View
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table.row_set import RowSet


class Tally:
    def __init__(self, view: View) -> None:
        self._view, self.rows = view, RowSet.of_chunks([], view.segment.n_source_rows)

    def add(self, ids: Array) -> None:
        """If they are refused, none is counted."""
        if not (is_known := self._view.contains(ids)).all():
            raise InputError(
                f"Row {ids[is_known.argmin()]} is not among the rows of {self._view.segment.name} "
                "that this ResultWriter was given. Give it the dataset or view that the loader "
                "has, and give add the batch or its row_ids."
            )
        ordered = np.sort(ids)
        repeats = [*ids[self.rows.contains(ids)][:1], *ordered[1:][np.diff(ordered) == 0][:1]]
        if repeats:
            raise InputError(
                f"Row {repeats[0]} has a result already. Make one pass, with a loader that has no "
                "weights or epoch_rows, and give add all of a batch's results at once."
            )
        self.rows.insert(ids)

    def add_rank(self, rank: int, rows: RowSet) -> None:
        for ids in rows.chunks():
            if len(repeats := ids[self.rows.contains(ids)]):
                raise InputError(
                    f"Row {repeats[0]} has a result from rank {rank}, and from a lower one. Give "
                    "the loader and the ResultWriter the same ranks. A DistributedSampler repeats "
                    "rows, and a Loader does not."
                )
            self.rows.insert(ids)

    def require_all(self) -> None:
        if n_missing := len(missing := self._view.row_set.without(self.rows)):
            raise InputError(
                f"{n_missing:,} of the {self._view.n_rows:,} rows have no result, such as row "
                f"{missing.at(np.zeros(1, np.int64))[0]}. Loop to the end of a loader that has "
                "no drop_last; or pass partial=True."
            )
