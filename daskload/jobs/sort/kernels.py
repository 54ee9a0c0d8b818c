"""The kernel that gathers one bucket's records into rows."""

from daskload.kernels.jit import i64, kernel, u64
from daskload.support.arrays import Array


@kernel
def gather_rows(
    records: Array,
    starts: Array,
    stops: Array,
    first_position: int,
    column_bits: int,
    key_mask: int,
    ends: Array,
    keys: Array,
    words: Array,
) -> None:
    """Counting-sort records `starts[i]` up to `stops[i]` by row, keeping source order in each.

    `keys` count from the bucket's first, and `words` are the values' bits. `ends`, all zeros,
    receives where each row's entries end.
    """
    first_key = first_position << column_bits
    for span in range(len(starts)):
        some = records[starts[span] : stops[span]]
        for i in range(len(some)):
            ends[u64(((i64(some[i].key) - first_key) & key_mask) >> column_bits)] += 1
    total = 0
    for row in range(len(ends)):
        ends[row], total = total, total + ends[row]
    for span in range(len(starts)):
        some = records[starts[span] : stops[span]]
        for i in range(len(some)):
            key = (i64(some[i].key) - first_key) & key_mask
            row = u64(key >> column_bits)
            place = u64(ends[row])
            ends[row], keys[place] = place + u64(1), key
            for word in range(len(some[i].value)):
                words[place] = some[i].value[word]
