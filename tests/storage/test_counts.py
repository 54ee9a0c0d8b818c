"""Counts are stored in few bits and gathered from them, and come back exactly."""

from dataclasses import replace

import duckdb
import numpy as np
import polars
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from helpers import assert_same

import daskload
from daskload.core.gather import unpacked
from daskload.core.packed_matrix import PackedMatrix, Packing
from daskload.core.schema import MatrixType
from daskload.dataset.opening import view_of
from daskload.storage.parquet.delta import most_delta_bytes, read_indices, write_deltas
from daskload.storage.parts import Parts
from daskload.torch import Loader, SparseDataset


def counts(n_rows=300, largest=20, dtype="float32", n_columns=2000, per_row=150):
    rng = np.random.default_rng(largest)
    matrix = sp.random_array(
        (n_rows, n_columns), density=per_row / n_columns, random_state=rng
    ).tocsr()
    matrix.data = rng.integers(1, largest + 1, matrix.nnz).astype(dtype)
    matrix.data[0] = largest
    return matrix


def has_dictionary(dataset):
    [part] = pq.ParquetDataset(dataset.url).files
    return pq.read_metadata(part).row_group(0).column(2).has_dictionary_page


def assert_loads(dataset, matrix, **keywords):
    loader = Loader(dataset, 64, **keywords)
    for batch in [*loader, *loader]:
        expected = matrix[batch.row_ids.numpy()]
        assert batch.feature_values.numpy().tobytes() == expected.data.tobytes()
        np.testing.assert_array_equal(batch.feature_indices, expected.indices)


@pytest.mark.parametrize("width", range(1, 17))
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_every_width_and_length_unpacks(width, dtype):
    offsets = np.cumsum([0, 1, 7, 8, 9, 0, 100, 1001, 3])
    expected = np.random.default_rng(width).integers(2**width, size=offsets[-1])
    bits = np.packbits((expected[:, None] >> np.arange(width) & 1).astype(bool), bitorder="little")
    arrays = offsets.view(np.uint8), np.zeros(4 * len(expected), np.uint8), bits
    packing = Packing(len(expected), count_bits=width)
    matrix = PackedMatrix(MatrixType(1, dtype, True), *arrays, packing).checked(8)
    assert unpacked(matrix, 8).values.tolist() == expected.tolist()
    with pytest.raises(ValueError, match="does not fit"):
        replace(matrix, values=bits[:-1]).checked(8)


@pytest.mark.parametrize(
    ("largest", "dtype"), [(1, "float32"), (255, "float64"), (256, "int64"), (65_535, "float32")]
)
def test_other_readers_and_the_loader_see_the_same_counts(tmp_path, largest, dtype):
    matrix = counts(1800 if largest > 256 else 100, largest, dtype)
    dataset = daskload.convert(matrix, tmp_path, dtype=dtype, shuffle=False)
    assert has_dictionary(dataset)
    dataset.verify()
    for table in (
        pq.read_table(tmp_path, page_checksum_verification=True),
        polars.read_parquet(tmp_path / "*.parquet").to_arrow(),
        duckdb.read_parquet(str(tmp_path / "*.parquet")).to_arrow_table(),
    ):
        values = table["feature_values"].combine_chunks().flatten().to_numpy()
        assert values.tobytes() == matrix.data.tobytes()
    assert_same(dataset.to_scipy()[0], matrix)
    assert_loads(dataset.select(np.arange(0, len(dataset), 2)), matrix)
    assert_loads(dataset, matrix)


@pytest.mark.parametrize("odd", [65_536, -1, 0.5, 2.0**40, -0.0, np.inf, np.nan])
def test_one_value_that_is_no_count_keeps_the_page_plain(odd):
    from daskload.storage.parquet.encodings import encode_counts

    values, no_levels = np.ones(300_000, np.float32), np.empty(0, np.uint8)
    assert encode_counts(values, len(values), no_levels)[0]
    values[-1] = odd
    assert encode_counts(values, len(values), no_levels) == ([], 0)


@pytest.mark.parametrize("cache", [None, "memory", "folder"])
@pytest.mark.parametrize("n_columns", [2**16, 2**16 + 1])
def test_packed_and_plain_groups_meet_in_a_batch(tmp_path, cache, n_columns):
    matrix = counts(n_columns=n_columns)
    matrix.data[::20_000], matrix.indices[-1] = 0.5, n_columns - 1
    dataset = daskload.convert(matrix, tmp_path / "data", row_group_bytes=40_000)
    read = (view := view_of(dataset)).block_reader(["features"])
    blocks = [read(group).rows.columns["features"] for group in view.groups]
    assert {block.packing.count_bits for block in blocks} == {0, 5}
    cache = tmp_path / "cache" if cache == "folder" else cache
    assert_loads(dataset, matrix, cache=cache)
    batch = SparseDataset(dataset, cache=cache)[[299, 0, 7]]
    np.testing.assert_array_equal(batch.dense_features(), matrix[[299, 0, 7]].toarray())


def test_a_cache_holds_counts_in_half_the_room(tmp_path):
    dataset = daskload.convert(matrix := counts(), tmp_path, row_group_bytes=40_000)
    loader = Loader(dataset, 64, cache="memory", cache_bytes=4 * matrix.nnz + 20 * 300)
    assert len([*loader, *loader]) == 10
    assert loader.stats.cache_hits == loader.stats.cache_misses


def test_members_of_other_types_are_widened_alike(tmp_path):
    parts = [counts(80), counts(80, 9, "float64", n_columns=2**16 + 5), counts(80, 3, "int64")]
    members = [
        daskload.convert(part, tmp_path / str(number), dtype=part.dtype.name)
        for number, part in enumerate(parts)
    ]
    for part in parts:
        part.resize((80, 2**16 + 5))
    assert_loads(daskload.concat(members), sp.vstack(parts, dtype="float64").tocsr())


def test_single_rows_of_counts_are_read_without_their_row_group(tmp_path, monkeypatch):
    matrix = counts(2500, 600, n_columns=2**20, per_row=200)
    dataset = daskload.convert(matrix, tmp_path, shuffle=False)
    monkeypatch.setattr(Parts, "read", None)
    for rows in [0], [2499], [1, 1234], [77, 78]:
        assert_same(dataset.take(rows)[0], matrix[rows])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("place", [0, 1, 2048, 2049, 4999])
def test_an_index_past_the_columns_is_refused_wherever_it_lies(dtype, place):
    indices, found = np.arange(5000) % 90, np.empty(5000, dtype)
    page = np.empty(most_delta_bytes(indices), np.uint8)
    read_indices(page[: write_deltas(indices, page, 0)], 0, found, 90)
    assert found.tolist() == indices.tolist()
    for outside in 90, 2**16 + 1:
        indices[place] = outside
        with pytest.raises(ValueError, match=r"outside 0\.\.89"):
            read_indices(page[: write_deltas(indices, page, 0)], 0, found, 90)
