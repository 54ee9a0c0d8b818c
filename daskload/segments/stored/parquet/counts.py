"""A matrix's values, where all are whole numbers below 65,536. Each takes only the bits it needs:

    | the dictionary: 0, 1, 2, ... up to the largest | levels, a bit width, one bit-packed run |

Other readers look each code up. Since a code is its own value, daskload skips the dictionary.
"""

import numpy as np

from daskload.kernels.jit import i64, kernel, u64
from daskload.segments.stored.parquet import thrift
from daskload.segments.stored.parquet.pages import (
    RLE_DICTIONARY,
    Page,
    StoredPage,
    data_page,
    dictionary_page,
)
from daskload.support.arrays import Array, pooled

_LEEWAY = 2  # LZ4 is slow to read on such bits, so it has to halve them


def encode_counts(
    values: Array, n_slots: int, levels: Array, spare_bytes: int = 0
) -> tuple[list[Page], int]:
    """The pages, and the bits of a count.

    There are none for other values, nor where the dictionary would take over a byte for each.
    """
    limit = min(len(values) // values.itemsize, 2**16)
    largest = _largest_count(values, values.view(f"i{values.itemsize}"), limit)
    if largest < 0:
        return [], 0
    width, n_eights = max(largest.bit_length(), 1), -(-len(values) // 8)
    head = levels.tobytes() + bytes([width]) + thrift.varint(n_eights << 1 | 1)
    raw = pooled(len(head) + n_eights * width, np.uint8)
    raw[: len(head)], raw[-width:] = np.frombuffer(head, np.uint8), 0
    _pack(values, width, raw[len(head) :])
    dictionary = np.arange(largest + 1, dtype=values.dtype).view(np.uint8)
    codes = data_page(RLE_DICTIONARY, n_slots, raw, len(head), spare_bytes, _LEEWAY)
    return [dictionary_page(largest + 1, dictionary), codes], width


def packed_counts(page: StoredPage, n_level_bytes: int) -> tuple[Array, int]:
    """The counts as they are packed, and the bits of one."""
    raw = page.inflated(RLE_DICTIONARY)
    _, start = thrift.read_varint(raw.data, n_level_bytes + 1)
    width = int(raw[n_level_bytes])
    if width == 0:
        raise ValueError("its counts are not as daskload writes them")
    return raw[start:], width


@kernel
def _largest_count(values: Array, bits: Array, limit: int) -> int:
    """-1 unless all are whole, and below `limit`. The sign is read from the bits, for -0.0."""
    largest = 0
    for start in range(0, len(values), 1024):  # other values show themselves at once
        block, signs, is_count = values[start : start + 1024], bits[start : start + 1024], True
        for i in range(min(len(block), len(signs))):
            is_count &= (signs[i] >= 0) & (block[i] < limit) & (np.floor(block[i]) == block[i])
            largest = max(largest, i64(block[i]))
        if not is_count:
            return -1
    return largest if len(values) else -1


@kernel
def _pack(values: Array, width: int, packed: Array) -> None:
    word = n_bits = position = 0
    for value in values:
        word, n_bits = word | i64(value) << n_bits, n_bits + width
        if n_bits >= 32:
            for i in range(4):
                packed[u64(position + i)] = word >> 8 * i & 255
            word, n_bits, position = word >> 32, n_bits - 32, position + 4
    for i in range((n_bits + 7) // 8):
        packed[position + i] = word >> 8 * i & 255
