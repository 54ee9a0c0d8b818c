"""`take` without reading whole row groups, and `SparseDataset`."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
import torch
from field_tables import FieldTable
from helpers import ROOT, assert_same, flat, from_rows, parts_of, random_matrix, row_ids
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
)

import daskload
from daskload.core.row_set import RowSet
from daskload.storage import parts
from daskload.storage.parquet.pages import with_literals
from daskload.storage.stored_segment import StoredSegment
from daskload.torch import Loader, SparseDataset


@given(st.binary(max_size=300), st.integers(1, 400), st.integers(0, 800))
def test_a_block_with_more_literals_is_still_lz4(piece, n_times, n_more):
    head, more = b"x" + piece * n_times, np.random.default_rng(0).bytes(n_more)
    block = with_literals(
        *(np.frombuffer(b, np.uint8) for b in (pa.compress(head, "lz4_raw"), more))
    )
    assert block.tobytes().endswith(more)
    assert pa.decompress(block, len(head) + n_more, "lz4_raw").to_pybytes() == head + more


@given(st.lists(st.booleans(), min_size=1, max_size=300), st.data())
def test_members_by_rank(mask, data):
    members = np.flatnonzero([*mask, True])
    ranks = np.array(data.draw(st.lists(st.integers(0, len(members) - 1))), int)
    assert RowSet.of_rows(members, len(mask) + 1).at(ranks).tolist() == members[ranks].tolist()


def incompressible(lengths, width, dtype, seed=0):
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    values = rng.integers(2**62, size=len(rows)) if dtype == "int64" else rng.random(len(rows))
    return sp.csr_array(
        (values.astype(dtype), (rows, rng.integers(width, size=len(rows)))), (len(lengths), width)
    )


@pytest.fixture(params=["mapped", "unmapped"])
def singly(monkeypatch, request):
    """However many rows are asked for, and never by way of a whole row group."""
    monkeypatch.setattr(parts, "_ROW_COST_BYTES", 0)
    monkeypatch.setattr(parts, "_MAPPED_ROW_BYTES", 0)
    if request.param == "unmapped":
        monkeypatch.setattr(parts, "can_map", lambda folder: False)
    monkeypatch.setattr(StoredSegment, "read", None)


@pytest.mark.parametrize(
    ("width", "dtype"), [(10**7, "float32"), (2**40, "float64"), (2**30, "int64")]
)
@pytest.mark.parametrize("last", [0, 1, 2, 1025])
def test_every_row_can_be_read_singly(tmp_path, singly, width, dtype, last):
    lengths = [0, 1024, 1, 0, 1023, 5000, *np.random.default_rng(0).integers(200, size=200)]
    lengths += [-sum(lengths) % 1024, last]
    features = incompressible(lengths, width, dtype)
    dataset = daskload.convert(features, tmp_path, dtype=dtype, shuffle=False)
    rows = np.random.default_rng(0).permutation(len(lengths)).repeat(2)
    assert_same(dataset.take(rows)[0], features[rows])
    dataset.verify()
    assert np.array_equal(np.concatenate(pd.read_parquet(tmp_path).feature_values), features.data)


def test_rows_of_format_2_are_read_singly_too(singly):
    """The fixture never changes. Its labels are counts."""
    dataset = daskload.open_dataset(ROOT / "tests/fixtures/format-2-indexed")
    table = pd.read_parquet(dataset.url)
    rows = np.random.default_rng(0).permutation(len(dataset))
    features, labels = dataset.take(rows)
    assert_same(features, from_rows(table.feature_indices, table.feature_values, 10**6)[rows])
    assert_same(labels, from_rows(table.label_indices, table.label_values, 10**6)[rows])


def test_mapped_rows_need_no_cache(dataset, source):
    rows = SparseDataset(dataset)
    source.assert_holds(rows[::-1])
    assert not list(rows._rows._cached._cache._root.glob("*.rows"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Features that can be read singly, and a field that cannot."""
    features, labels = (
        incompressible([60] * 6000, 10**6, "float32"),
        random_matrix(6000, 9, per_row=1, seed=0).sign(),
    )
    dataset = daskload.convert(
        features, tmp_path_factory.mktemp("large"), labels=labels, row_group_bytes=2**20
    )
    return daskload.add_fields(dataset, {"n": np.arange(6000), "m": features}), features, labels


def test_a_few_rows_of_views_and_concatenations(large, tmp_path, monkeypatch):
    (dataset, features, labels), read, fields_read = large, StoredSegment.read, set()
    saved = daskload.save(dataset.select(np.arange(1, 6000, 2)), tmp_path)
    monkeypatch.setattr(
        StoredSegment,
        "read",
        lambda s, g, fields, **more: (fields_read.update(fields), read(s, g, fields, **more))[1],
    )
    joined, rows = (
        daskload.concat([dataset, saved]).where([("row_id", ">", 4)]),
        np.array([11_999, 5, 6001, 5]),
    )
    for found, expected in zip(joined.take(rows), (features, labels), strict=True):
        assert_same(found, expected[rows % 6000])
    batch = SparseDataset(joined, cache=None)[np.searchsorted(joined.row_ids, rows)]
    assert batch.fields["n"].tolist() == (rows % 6000).tolist()
    assert torch.equal(batch.fields["m"].values(), batch.features.values())
    assert fields_read == {"n"}


def test_damage_is_found_in_a_row_that_is_read_singly(large, tmp_path):
    dataset, features, _ = large
    copy = daskload.open_dataset(shutil.copytree(dataset.url, tmp_path / "copy"))
    part = next(
        p for p in map(Path, parts_of(copy)) if features[[7]].data.tobytes() in p.read_bytes()
    )
    part.write_bytes(
        part.read_bytes().replace(features[[7]].data.tobytes(), features[[8]].data.tobytes())
    )
    with pytest.raises(daskload.DatasetError, match=f"{part.name} is damaged.*checksum"):
        copy.take([7])
    part.unlink()
    with pytest.raises(daskload.DatasetError, match=part.name):
        copy.take([7])


@settings(max_examples=15)
@given(st.data(), st.sampled_from([None, 0, 9000, 10**9]), st.booleans())
def test_an_index_is_a_place_in_row_ids(any_dataset, source, data, cache_bytes, is_view):
    view = daskload.concat([any_dataset]).split([0.6, 0.4])[0] if is_view else any_dataset
    rows = SparseDataset(
        view, cache=None if cache_bytes is None else "memory", cache_bytes=cache_bytes
    )
    for _ in range(3):
        places = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), max_size=40))
        batch = rows.collate(rows.__getitems__(places))
        assert batch.row_ids.tolist() == view.row_ids[places].tolist()
        source.assert_holds(batch)
    assert rows[torch.tensor(3)].row_ids.tolist() == rows[3:4].row_ids.tolist() == [view.row_ids[3]]


@pytest.mark.integration
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_one_cache(source, tmp_path, start):
    dataset = daskload.add_fields(source.convert(tmp_path), {"n": np.arange(1000)})
    rows = SparseDataset(dataset)  # whose field cannot be gathered from the parts
    workers = {"num_workers": 2, "multiprocessing_context": start}
    batches = list(DataLoader(rows, 64, shuffle=True, collate_fn=rows.collate, **workers))
    assert sorted(flat(row_ids(batches))) == list(range(1000)) != flat(row_ids(batches))
    shutil.rmtree(dataset.url)
    for batch in (*batches, pickle.loads(pickle.dumps(rows))[:]):
        source.assert_holds(batch)


def test_a_folder_outlives_the_process_and_serves_loaders_too(source, tmp_path):
    there = source.open_in_place(path := source.write_table(tmp_path / "t.parquet"))
    SparseDataset(there, cache=tmp_path / "cache")[::150]  # one row of each row group
    path.unlink()
    source.assert_holds(SparseDataset(there, cache=tmp_path / "cache")[:])
    assert len(flat(row_ids(Loader(there, 99, cache=tmp_path / "cache")))) == 1000


def test_samplers_and_wrappers(dataset):
    rows = SparseDataset(dataset, transform=lambda batch: batch.row_ids.tolist())
    by = {"collate_fn": rows.collate}
    ranks = [DataLoader(rows, 64, sampler=DistributedSampler(rows, 2, r), **by) for r in (0, 1)]
    assert sorted(flat(flat(ranks))) == list(range(1000))
    odd = WeightedRandomSampler(np.arange(1000) % 2, 300)
    assert {row % 2 for row in flat(DataLoader(rows, 64, sampler=odd, **by))} == {1}
    assert list(DataLoader(Subset(rows, [9, 4, 7]), 2, **by)) == [[9, 4], [7]]
    assert list(DataLoader(rows, None, sampler=BatchSampler([5, 1, 2], 2, False))) == [[5, 1], [2]]
    with pytest.raises(TypeError, match=r"daskload\.concat"):
        next(iter(DataLoader(ConcatDataset([rows, rows]), 2, **by)))


def test_every_kind_of_field(tmp_path):
    table = FieldTable(200)
    dataset = daskload.convert(
        table.write(tmp_path / "in"), tmp_path / "out", fields=table.specs, **table.keywords
    )
    table.assert_batch(
        dataset.fields, SparseDataset(dataset, fields=list(table.specs))[[199, 0, 7, 7]]
    )


def test_mistakes_are_named(dataset):
    rows = SparseDataset(dataset.select([5, 900]))
    with pytest.raises(IndexError, match=r"900 lies outside these 2 rows.*not an id"):
        rows[[0, 900]]
    with pytest.raises(TypeError, match="not bool"):
        rows[[True, False]]
    with pytest.raises(TypeError, match=r"collate_fn=rows\.collate"):
        next(iter(DataLoader(rows, 2)))
    assert [batch.row_ids.item() for batch in rows] == [5, 900]


@pytest.mark.parametrize("collate", [None, lambda items: [item[0] for item in items]])
def test_no_other_collate_function_takes_a_batch_for_a_row(dataset, collate):
    rows = SparseDataset(dataset, transform=lambda batch: batch.dense_features())
    with pytest.raises(TypeError, match=r"collate_fn=rows\.collate"):
        next(iter(DataLoader(rows, 8, collate_fn=collate)))
