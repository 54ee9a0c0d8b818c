"""Writes and reads spills: files of records on their way to a part, grouped by bucket.

A file is its records and nothing else; its index goes into the receipt of the task that wrote it.
"""

from collections.abc import Sequence

import numpy as np

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.counting_sort import counting_sort, counting_sort_bytes
from daskload.core.jit import kernel
from daskload.core.threads import in_parallel
from daskload.jobs.sort.plan import Grid, SpillIndex, SpillSlices
from daskload.storage.destination import Run

BUCKET_DTYPE = np.uint16
_PARALLEL_REQUESTS = 8


def write_spill(
    run: Run, name: str, fields: Sequence[str], records: Array, buckets: Array, grid: Grid
) -> SpillIndex:
    """Group `records` by their `buckets`, keeping their order within each, and store them."""
    grouped = pooled(len(records), records.dtype)
    n_buckets = len(grid.edges) - 1
    if records["value"].dtype == np.uint8:  # a kernel would be compiled anew for each width
        offsets = counting_sort_bytes(as_words(records), buckets, n_buckets, grouped)
    else:
        offsets = counting_sort(records, buckets, n_buckets, grouped)
    sums = np.zeros(len(offsets), np.uint32)
    _running_sums(grouped.view(np.uint32), offsets * (grouped.itemsize // 4), sums)
    run.write(run.scratch / name, grouped.view(np.uint8))
    return SpillIndex(name, fields, offsets.tolist(), sums.tolist())


def as_words(records: Array) -> Array:
    """View records as rows of words, which NumPy moves many times faster."""
    return records.view(np.uint32).reshape(len(records), records.itemsize // 4)


def read_spills(run: Run, slices: SpillSlices) -> Array:
    """Read the slices' records, one after another, and check their sums."""
    starts = offsets_of(slices.lengths)
    records = pooled(int(starts[-1]), slices.type.dtype)
    expected_sums = (slices.sums[:, -1] - slices.sums[:, 0]) % 2**32

    def read_slice(i: int) -> None:
        words = records[starts[i] : starts[i + 1]].view(np.uint32)

        def adds_up(data: bytes) -> bool:
            return bool(np.frombuffer(data, np.uint32).sum(dtype=np.uint32) == expected_sums[i])

        start = int(slices.offsets[i, 0]) * records.itemsize
        run.read_scratch(slices.names[i], words, start, adds_up)

    numbers = range(len(slices.names))
    if run.scratch.is_local:
        for number in numbers:
            read_slice(number)
    else:
        list(in_parallel(read_slice, numbers, _PARALLEL_REQUESTS))
    return records


@kernel
def pack(
    positions: Array,
    columns: Array,
    values: Array,
    column_bits: int,
    bucket_bits: int,
    records: Array,
    buckets: Array,
) -> None:
    for i in range(len(positions)):
        records[i].key = positions[i] << column_bits | columns[i]
        for word in range(len(records[i].value)):
            records[i].value[word] = values[i]
        buckets[i] = positions[i] >> bucket_bits


@kernel
def _running_sums(words: Array, edges: Array, sums: Array) -> None:
    total = 0
    for edge in range(1, len(edges)):
        between = words[edges[edge - 1] : edges[edge]]
        for i in range(len(between)):
            total += between[i]
        sums[edge] = total
