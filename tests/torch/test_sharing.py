"""Batches cross from workers in memory that is reused, but never while anything can see it."""

import copy
import itertools
import os
import pickle
import resource
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from helpers import python
from torch.utils.data import DataLoader, IterableDataset

import daskload
from daskload.torch import SparseDataset, SparseIterableDataset, sharing

pytestmark = pytest.mark.skipif(not sharing.IS_AVAILABLE, reason="needs memfd_create")


def on_a_worker(dataset, batch_size=2, transform=None, **keywords):
    rows = SparseIterableDataset(dataset, batch_size, transform=transform)
    return DataLoader(rows, batch_size=None, num_workers=1, **keywords)


def assert_right(batches, source):
    expected = source.features.toarray()
    for batch in batches:
        np.testing.assert_array_equal(batch.dense_features(), expected[batch.row_ids])


def arenas_in_use():
    with open("/proc/self/maps") as maps:
        return maps.read().count("daskload-batches")


@pytest.mark.integration
def test_dropped_batches_are_reused_and_a_kept_tensor_is_not(dataset, source):
    loader, kept, places = on_a_worker(dataset, persistent_workers=True), [], set()
    for step, batch in enumerate(batch for _ in range(3) for batch in loader):
        assert_right([batch], source)
        places.add(batch.feature_offsets.data_ptr())
        if step % 50 == 0:
            kept.append((batch.row_ids, batch.features))
    assert len(places) < 700  # of 1,500
    for ids, features in kept:
        np.testing.assert_array_equal(features.to_dense(), source.features[ids.numpy()].toarray())


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["iterable", "map-style"])
def test_all_batches_can_be_kept_and_their_memory_goes_with_them(
    dataset, source, monkeypatch, kind
):
    monkeypatch.setattr(sharing, "_LEAST_BYTES", 2**15)
    loader = on_a_worker(dataset, 10)
    if kind == "map-style":
        rows = SparseDataset(dataset)
        loader = DataLoader(rows, 10, num_workers=2, collate_fn=rows.collate)
    batches = list(loader)
    assert arenas_in_use() > 2
    assert_right(batches, source)
    assert_right(pickle.loads(ForkingPickler.dumps(batches[:2])), source)
    del batches
    deadline = time.monotonic() + 30
    while arenas_in_use():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.integration
def test_a_worker_may_keep_copy_and_send_a_batch_again(dataset, source):
    seen = []

    def with_the_first(batch):
        seen[:] = seen or [batch]
        return batch, batch.to("cpu"), seen[0], copy.deepcopy(batch)

    for batches in on_a_worker(dataset, transform=with_the_first):
        assert_right(batches, source)


@pytest.mark.integration
def test_a_forked_process_keeps_a_batch_that_its_parent_drops(dataset, source):
    batches, (waiting, go) = iter(on_a_worker(dataset)), os.pipe()
    batch = next(batches)
    before = batch._memory.to_pybytes()
    if (child := os.fork()) == 0:
        os.read(waiting, 1)
        os._exit(batch._memory.to_pybytes() != before)
    del batch
    assert_right(batches, source)
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.integration
def test_a_dataset_that_replays_batches_does_not_see_the_receivers_edits(dataset, source):
    class Replay(IterableDataset):
        def __iter__(self):
            return itertools.islice(itertools.cycle(SparseIterableDataset(dataset, 100)), 30)

    for batch in DataLoader(Replay(), batch_size=None, num_workers=1):
        assert_right([batch], source)
        batch.feature_values.zero_()


@pytest.mark.integration
@pytest.mark.parametrize(("batch_size", "limit"), [(50, 2**26), (50, 2**12), (400, 2**20)])
def test_batches_cross_under_a_limit_on_the_size_of_files(tmp_path, batch_size, limit):
    def set_limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    matrix = np.random.default_rng(0).random((400, 400), np.float32)
    dataset = daskload.convert(matrix, tmp_path)
    batches = list(on_a_worker(dataset, batch_size, worker_init_fn=set_limit, timeout=60))
    assert sum(map(len, batches)) == 400
    for batch in batches:
        np.testing.assert_array_equal(batch.dense_features(), matrix[batch.row_ids])
        batch.feature_values.zero_()


@pytest.mark.slow
def test_batches_cross_where_no_socket_can_be_made(dataset, tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    code = (
        "import sys, torch, daskload.torch as t; rows = t.SparseIterableDataset(sys.argv[1], 100);"
        "print(sum(map(len, torch.utils.data.DataLoader(rows, None, num_workers=1, timeout=60))))"
    )
    assert (
        python("-c", code, dataset.url, env=os.environ | {"TMPDIR": str(folder)}).stdout == "1000\n"
    )
