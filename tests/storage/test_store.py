"""The stored format: what it looks like to others, that it lasts, and that damage is found."""

import hashlib
import json
import shutil
from dataclasses import replace

import awkward_matrices as awkward
import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from helpers import ROOT, assert_same, parts_of, random_matrix, row_ids, stored_order
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload.core.bijection import Bijection
from daskload.core.gather import unpacked
from daskload.core.rows import Csr
from daskload.storage.parquet import matrices
from daskload.storage.parquet.delta import most_delta_bytes, read_deltas, write_deltas
from daskload.storage.parquet.pages import pages_in


def documented_position(row, n_rows, seed):
    """docs/format.md, word for word."""
    digest = hashlib.sha256(f"store/{seed}".encode()).digest()
    keys = [int.from_bytes(digest[i : i + 4], "little") for i in range(0, 24, 4)]
    bits = max((n_rows - 1).bit_length(), 8)
    low_bits = bits // 2

    def mix(half, key, width):
        x = (half ^ key) * 0x9E3779B1 % 2**32
        return (x ^ x >> 15) * 0x85EBCA6B % 2**32 >> 32 - width

    while True:
        high, low = divmod(row, 2**low_bits)
        for first, second in zip(keys[0::2], keys[1::2], strict=True):
            high ^= mix(low, first, bits - low_bits)
            low ^= mix(high, second, low_bits)
        if (row := high << low_bits | low) < n_rows:
            return row


@given(st.integers(1, 2**36), st.integers(0, 2**70), st.data())
def test_the_bijection_is_the_documented_one(n_rows, seed, data):
    rows = data.draw(st.lists(st.integers(0, n_rows - 1), max_size=9))
    order = Bijection(n_rows, "store", seed)
    positions = order.forward(np.array(rows, np.int64))
    assert positions.tolist() == [documented_position(row, n_rows, seed) for row in rows]
    assert order.inverse(positions).tolist() == rows


@pytest.mark.parametrize("size", [1, 2, 255, 256, 257, 5000])
def test_the_bijection_permutes(size):
    assert sorted(Bijection(size, 0).permutation()) == list(range(size))


def test_format_1_still_opens():
    """The fixture never changes. Its rows are arithmetic, so the answer needs no second file."""
    dataset = daskload.open_dataset(ROOT / "tests/fixtures/format-1")
    dataset.verify()
    rows, columns = np.ogrid[:50, :20]
    features, labels = dataset.to_scipy()
    assert_same(features, (rows * columns % 7 == 3) * (rows - columns / 4 + 0.125))
    assert_same(labels, ((rows + columns[:, :6]) % 5 == 0) * (1 + rows % 2))
    assert dataset.row_names == [f"cell-{row}" for row in range(50)]
    assert dataset.feature_names == [f"gene-{column}" for column in range(20)]
    assert stored_order(dataset)[:5] == [33, 49, 44, 37, 4]
    assert dataset.split([5, 45], seed=1)[0].row_ids.tolist() == [0, 1, 11, 32, 49]


def test_other_readers_see_the_rows(dataset, source):
    table = pd.read_parquet(dataset.url).set_index("row_id").sort_index()
    assert list(table) == ["feature_indices", "feature_values", "label_indices"]
    assert [list(row) for row in table.feature_indices] == list(source.features.tolil().rows)
    np.testing.assert_array_equal(
        np.concatenate(table.feature_values.tolist()), source.features.data
    )


@pytest.mark.parametrize("dtype", awkward.DTYPES)
@pytest.mark.parametrize("n_columns", awkward.WIDTHS)
@pytest.mark.parametrize("values", awkward.VALUES)
def test_every_reader_agrees_on_awkward_matrices(tmp_path, dtype, n_columns, values):
    dataset, matrix = awkward.convert_awkward(tmp_path, dtype, n_columns, values)
    for table in (
        pq.read_table(tmp_path, page_checksum_verification=True),
        pa.Table.from_pandas(pd.read_parquet(tmp_path)),
        polars.read_parquet(tmp_path / "*.parquet").to_arrow(),
        duckdb.read_parquet(str(tmp_path / "*.parquet")).to_arrow_table(),
    ):
        awkward.assert_table_holds(table, matrix)
    dataset.verify()
    for rows in [7, 0, 4], np.arange(len(dataset)):
        assert_same(dataset.take(rows)[0], matrix[rows])
    for batch in daskload.batches(dataset, 50):
        assert_same(batch.features, matrix[batch.row_ids])


def test_rows_too_short_for_an_index_go_without(tmp_path):
    matrix = sp.csr_array(random_matrix(20_000, 2**20, per_row=1, seed=0).astype(bool))
    dataset = daskload.convert(matrix, tmp_path, shuffle=False)
    assert dataset._segment.mapped(0, ["features"]) is None
    assert_same(dataset.take([5, 0, 19_999])[0], matrix[[5, 0, 19_999]])
    for batch in daskload.batches(dataset, 5000):
        assert_same(batch.features, matrix[batch.row_ids])


@settings(max_examples=60, deadline=None)
@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 40, 255, 256, 257, 2048, 2049, 5000]), max_size=8),
    is_counts=st.booleans(),
)
def test_long_rows_without_an_index_stay_packed_and_gather_rightly(lengths, is_counts):
    rng = np.random.default_rng(len(lengths))
    rows = [np.sort(rng.choice(9000, length, replace=False)) for length in [*lengths, 3000, 0]]
    offsets, indices = np.cumsum([0, *map(len, rows)]), np.concatenate(rows)
    values = rng.integers(1, 9, len(indices)) if is_counts else rng.random(len(indices))
    matrix = sp.csr_array((values.astype("float32"), indices, offsets), (len(rows), 9000))
    csr = Csr.from_scipy(matrix)
    pages = [
        page for chunk in matrices.encode_matrix("features", csr).chunks for page in chunk.pages
    ]
    data = b"".join(page.header + np.frombuffer(page.body, np.uint8).tobytes() for page in pages)

    opened = matrices.open_unindexed(csr.type, pages_in(data), len(rows))
    assert opened.indices.nbytes < 2 * len(indices)
    places = rng.permutation(len(rows))
    assert_same(unpacked(opened, len(rows), places).to_scipy(), matrix[places])
    narrower = replace(csr.type, n_columns=int(indices.max()))
    with pytest.raises(ValueError, match="lies outside"):
        matrices.open_unindexed(narrower, pages_in(data), len(rows))


def test_verify_finds_an_index_that_disagrees_with_its_columns(tmp_path, monkeypatch):
    pack = matrices.pack_records
    monkeypatch.setattr(
        matrices, "pack_records", lambda offsets, indices: pack(offsets, indices // 2)
    )
    dataset = daskload.convert(np.eye(50), tmp_path, scheduler="synchronous")
    with pytest.raises(daskload.CorruptDatasetError, match="index of rows gives other rows"):
        dataset.verify()


def test_encodings_are_as_documented(dataset):
    file = pq.ParquetFile(parts_of(dataset)[0])
    assert not any(field.nullable for field in file.schema_arrow)
    group = file.metadata.row_group(0)
    columns = [group.column(i) for i in range(group.num_columns)]
    assert {column.compression for column in columns} <= {"LZ4", "LZ4_RAW"}
    assert ["DELTA_BINARY_PACKED" in column.encodings for column in columns] == [
        True,
        True,
        False,
        True,
    ]
    ids = file.read_row_group(0)["row_id"].to_pylist()
    assert (columns[0].statistics.min, columns[0].statistics.max) == (min(ids), max(ids))


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 7, 63, 64, 65, 256, 257, 999]), min_size=1, max_size=4),
    st.integers(10, 61),
    st.integers(0, 99),
)
def test_arrow_reads_pages_of_any_length_and_width(tmp_path, lengths, bits, seed):
    rng = np.random.default_rng(seed)
    rows = [
        np.unique(rng.integers(2**bits, size=n) >> rng.integers(bits, size=n) * (seed % 2))
        for n in lengths
    ]
    offsets, indices = np.cumsum([0, *map(len, rows)]), np.concatenate(rows)
    matrix = sp.csr_array((rng.random(len(indices)), indices, offsets), shape=(len(rows), 2**bits))
    dataset = daskload.convert(matrix, tmp_path, dtype="float64", shuffle=False, overwrite=True)
    table = pq.read_table(tmp_path, page_checksum_verification=True)
    assert table["feature_indices"].to_pylist() == [row.tolist() for row in rows]
    assert_same(dataset.to_scipy()[0], matrix)


@pytest.mark.parametrize("bits", range(32))
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_full_miniblocks_of_every_width(bits, dtype):
    rng = np.random.default_rng(bits)
    rising = np.cumsum(rng.integers(2 ** min(bits, 20), size=999))
    for values in rng.integers(2**bits, size=999).astype(dtype), rising.astype(dtype):
        page, found = np.empty(most_delta_bytes(values), np.uint8), np.empty_like(values)
        read_deltas(page[: write_deltas(values, page, 0)], 0, found)
        assert found.tolist() == values.tolist()


@pytest.fixture
def copy(dataset, tmp_path):
    return daskload.open_dataset(shutil.copytree(dataset.url, tmp_path / "moved"))


def test_a_dataset_can_be_moved(copy, source):
    copy.verify()
    source.assert_stored_in(copy)


def test_a_flipped_bit_anywhere_is_found(tmp_path):
    dataset = daskload.convert(np.eye(3), tmp_path, labels=[0, 1, 0], row_group_bytes=80)
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        for place in range(0, len(whole) - 1, 3):
            path.write_bytes(
                whole[:place] + bytes([whole[place] ^ 1 << place % 7]) + whole[place + 1 :]
            )
            with pytest.raises(daskload.DatasetError, match=path.name):
                daskload.open_dataset(tmp_path).verify()
        path.write_bytes(whole)
    dataset.verify()


DAMAGE = {
    "missing": lambda part, other: part.unlink(),
    "truncated": lambda part, other: part.write_bytes(part.read_bytes()[:999]),
    "flipped": lambda part, other: part.write_bytes(part.read_bytes().replace(b"?", b">", 1)),
    "replaced": lambda part, other: shutil.copy(other, part),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_part_is_named_and_overwriting_mends_it(copy, source, damage):
    from torch.utils.data import DataLoader

    from daskload.torch import Loader, SparseIterableDataset

    part, other = parts_of(copy)[1:3]
    DAMAGE[damage](part, other)
    workers = iter(DataLoader(SparseIterableDataset(copy, 10), None, num_workers=2))
    for read in (copy.verify, copy.to_scipy, lambda: list(Loader(copy, 10)), lambda: list(workers)):
        with pytest.raises(daskload.DatasetError, match=part.name):
            read()
    workers._shutdown_workers()  # left to the garbage collector, that takes 5 s for each
    source.convert(copy.url, overwrite=True).verify()


def test_stray_parts_are_reported_and_a_rerun_removes_them(copy, source):
    part = parts_of(copy)[0]
    shutil.copy(part, part.with_name(f"part-{'0' * 16}-00000.parquet"))
    with pytest.raises(daskload.DatasetError, match="unfinished run"):
        copy.verify()
    source.convert(copy.url).verify()


def test_what_is_not_a_dataset(copy, tmp_path):
    with pytest.raises(daskload.DatasetError, match=r"no _manifest\.json"):
        daskload.open_dataset(tmp_path)
    path = tmp_path / "moved/_manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=2, sort_keys=True))
    assert len(daskload.open_dataset(path.parent)) == 1000
    path.write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(daskload.DatasetError, match="Upgrade daskload"):
        daskload.open_dataset(path.parent)


@pytest.mark.parametrize("version", [2, 3])
def test_later_formats_still_open(version):
    """The fixture never changes. Its fields are arithmetic too, and `later` ones were added."""
    dataset, rows = daskload.open_dataset(ROOT / f"tests/fixtures/format-{version}"), range(50)
    dataset.verify()
    assert_same(dataset.to_scipy()[0], np.c_[rows, np.ones(50)])
    table = dataset.table(dataset.fields)
    assert table["time"].type == pa.timestamp("us", "UTC")
    assert table.drop_columns("time").to_pydict() == {
        "row_id": list(rows),
        "big": [2**63 + row for row in rows],
        "flag": [row % 3 == 0 for row in rows],
        "kind": [["b", "é", None][row % 3] for row in rows],
        "note": ["é" * row for row in rows],
        "pair": [[row / 2, -row] for row in rows],
        "tags_indices": [list(range(row % 4)) for row in rows],
        "tags_values": [[1] * (row % 4) for row in rows],
        "later": [row / 4 for row in rows],
        "later kind": [str(row % 2) for row in rows],
    }
    assert table["time"].cast("int64").to_pylist() == [row * 10**9 for row in rows]
    keywords = {"weights": np.arange(50) % 4, "buffer_bytes": 2000}
    loader = daskload.batches(dataset.select(range(0, 50, 2)), 5, buffer_bytes=2500)
    assert row_ids(loader)[1] == {2: [38, 10, 44, 48, 6], 3: [6, 30, 28, 10, 20]}[version]
    assert (
        row_ids(daskload.batches(dataset, 5, **keywords))[4]
        == {2: [10, 43, 15, 3, 43], 3: [15, 15, 10, 6, 3]}[version]
    )
