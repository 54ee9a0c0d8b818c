"""Row names as a sparse matrix, eight bytes to an entry, so they ride the sort with their rows."""

import numpy as np

from daskload.support.arrays import Array
from daskload.table.rows import Csr
from daskload.sources.interface import Entries
from daskload.sources.values import dense_entries


def pack_names(names: list[bytes], first_row: int) -> Entries:
    """`names` are UTF-8, without NUL bytes."""
    n_words = max(map(len, names), default=0) // 8 + 1
    words = np.array(names, f"S{8 * n_words}").view(np.int64).reshape(len(names), n_words)
    rows, columns, values = dense_entries(words, first_row)
    return Entries(rows, np.ascontiguousarray(columns), values)


def unpack_names(words: Csr) -> Array:
    """The names, as NumPy's fixed-width bytes."""
    assert words.values is not None
    n_words = max(words.type.n_columns, 1)
    dense = np.zeros((len(words.offsets) - 1, n_words), np.int64)
    dense[np.repeat(np.arange(len(dense)), np.diff(words.offsets)), words.indices] = words.values
    return dense.view(f"S{8 * n_words}").ravel()
