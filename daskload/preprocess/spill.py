"""Spill files: entries on their way to a part, grouped by bucket.

A record is an int64 key, `position << column_bits | column`, followed by the value's 64 bits if
the matrix has values. Values stay that wide so that duplicates are summed before any rounding.
A file is its records and nothing else; its index goes into the receipt of the task that wrote it.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.jit import kernel, u64
from daskload.preprocess.plan import Grid, Sizes, Slices, SpillIndex
from daskload.store.destination import Run, ScratchError
from daskload.store.location import MissingFileError

_PARALLEL_REQUESTS = 8


@dataclass(frozen=True, slots=True)
class Spiller:
    """What every task of one sort must agree on."""

    run: Run
    sizes: Sizes
    column_bits: int
    widths: Mapping[str, int]  # words in a record of each matrix

    def write(self, name: str, role: str, records: Array, grid: Grid) -> SpillIndex:
        """Group `records` by bucket, keeping their order within each, and store them."""
        width, n_edges = self.widths[role], len(grid.edges)
        grouped = pooled(len(records), np.int64)
        offsets, cursors, sums = np.zeros((3, n_edges), np.int64)
        first_key, shift = grid.start << self.column_bits, self.column_bits + grid.shift
        _group(records, width, first_key, shift, grouped, offsets, cursors, sums)
        self.run.write(self.run.scratch / name, grouped)
        return SpillIndex(name, role, offsets.tolist(), sums.tolist())

    def read(self, slices: Slices) -> Array:
        """The slices' records, one after another."""
        starts = offsets_of(slices.lengths) * slices.width
        records = pooled(int(starts[-1]), np.int64)
        expected_sums = slices.sums[:, -1] - slices.sums[:, 0]

        def read_slice(i: int) -> None:
            file, words = self.run.scratch / slices.names[i], records[starts[i] : starts[i + 1]]
            try:
                file.read_into(words, int(slices.offsets[i, 0]) * 8 * slices.width)
            except MissingFileError as error:
                raise ScratchError(f"{error} {_START_AGAIN}") from None
            if words.sum() != expected_sums[i]:
                raise ScratchError(f"{file} is damaged. {_START_AGAIN}")

        if self.run.scratch.is_local:
            list(map(read_slice, range(len(slices.names))))
        else:
            with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                list(pool.map(read_slice, range(len(slices.names))))
        return records


_START_AGAIN = (
    "Check that nothing else cleans the scratch folder and that every worker sees it, then run "
    "the conversion again."
)


@kernel
def pack(
    positions: Array, columns: Array, values: Array, column_bits: int, width: int, records: Array
) -> None:
    for i in range(len(positions)):
        records[u64(i * width)] = positions[i] << column_bits | columns[i]
        if width == 2:
            records[u64(2 * i + 1)] = values[i]


@kernel
def _group(
    records: Array,
    width: int,
    first_key: int,
    shift: int,
    grouped: Array,
    offsets: Array,
    cursors: Array,
    sums: Array,
) -> None:
    """A counting sort by bucket. `offsets` and `sums` start as zeros, and end as the index."""
    for i in range(0, len(records), width):
        offsets[u64(((records[u64(i)] - first_key) >> shift) + 1)] += 1
    for bucket in range(1, len(offsets)):
        offsets[bucket] += offsets[bucket - 1]
        cursors[bucket] = offsets[bucket] * width
    for i in range(0, len(records), width):
        key = records[u64(i)]
        bucket = u64((key - first_key) >> shift)
        place = cursors[bucket]
        cursors[bucket] = place + width
        grouped[u64(place)] = key
        if width == 2:
            grouped[u64(place + 1)] = records[u64(i + 1)]
    total = 0
    for bucket in range(1, len(offsets)):
        for word in grouped[offsets[bucket - 1] * width : offsets[bucket] * width]:
            total += word
        sums[bucket] = total
