"""Matrices at the edges of the stored format, for other programs to read."""

import numpy as np
import scipy.sparse as sp

import daskload

DTYPES, WIDTHS, VALUES = ["float32", "float64", "int64"], [2**21, 2**40], ["counts", "any", "few"]


def convert_awkward(folder, dtype, n_columns, values):
    """It has empty rows, also at both ends, and one that is longer than a row group."""
    rng = np.random.default_rng(0)
    lengths = [0, 1, 0, 0, 255, 256, 257, 600_000, *rng.integers(40, size=300), 0]
    rows = [np.unique(rng.integers(n_columns, size=length)) for length in lengths]
    rows[4][-1] = n_columns - 1
    indices = np.concatenate(rows)
    numbers = {
        "counts": lambda n: rng.integers(1, 900, n),
        "any": lambda n: rng.integers(-(2**62), 2**62, n),
        "few": lambda n: np.resize([-1, -1, -1, 7], n),  # which LZ4 compresses
    }[values](len(indices)).astype(dtype)
    matrix = sp.csr_array(
        (numbers, indices, np.cumsum([0, *map(len, rows)])), (len(rows), n_columns)
    )
    return daskload.convert(matrix, folder, dtype=dtype), matrix


def assert_table_holds(table, matrix):
    table = table.sort_by("row_id")
    assert table["row_id"].to_pylist() == list(range(matrix.shape[0]))
    for name, expected in ("feature_indices", matrix.indices), ("feature_values", matrix.data):
        lists = table[name].combine_chunks()
        np.testing.assert_array_equal(lists.value_lengths(), np.diff(matrix.indptr))
        np.testing.assert_array_equal(lists.flatten(), expected)
    assert lists.flatten().to_numpy().dtype == matrix.dtype
