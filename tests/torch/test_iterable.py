"""SparseIterableDataset in real DataLoader workers."""

import multiprocessing
import time
from copy import deepcopy
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from helpers import flat, python, row_ids
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import daskload
from daskload.torch import Loader, SparseIterableDataset

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@settings(max_examples=12)
@given(
    st.integers(1, 5), st.integers(1, 3), st.integers(30, 600), st.sampled_from([1, 9000, 2**27])
)
def test_the_same_batches_for_any_number_of_workers(
    any_dataset, source, workers, world_size, batch_size, buffer
):
    seen = []
    for rank in range(world_size):
        rows = SparseIterableDataset(
            any_dataset, batch_size, rank=rank, world_size=world_size, buffer_bytes=buffer
        )
        rows.set_epoch(0)
        loader = DataLoader(rows, batch_size=None, num_workers=workers)
        batches = list(loader)
        assert len(batches) == len(loader)
        assert sorted(row_ids(batches)) == sorted(row_ids(rows))
        for batch in batches:
            source.assert_holds(batch)
        seen += flat(row_ids(batches))
    assert sorted(seen) == list(range(1000))


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(any_dataset, start):
    rows = SparseIterableDataset(any_dataset.split([0.5, 0.5])[0], 100)
    loader = DataLoader(
        rows,
        None,
        num_workers=2,
        persistent_workers=True,
        pin_memory=True,
        multiprocessing_context=start,
    )
    epochs = []
    for epoch in (0, 1):
        rows.set_epoch(epoch)
        epochs.append(sorted(row_ids(loader)))
        assert epochs[-1] == sorted(row_ids(rows))
    assert epochs[0] != epochs[1]


def make_rows(dataset, **keywords):
    return SparseIterableDataset(dataset, 10, epoch_rows=60, **keywords)


def epochs_of(dataset, n_epochs, **keywords):
    """Each epoch's batches, sorted, as `set_epoch` chooses them."""
    rows, epochs = make_rows(dataset, **keywords), []
    for epoch in range(n_epochs):
        rows.set_epoch(epoch)
        epochs.append(sorted(row_ids(rows)))
    return epochs


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_each_loop_is_the_next_epoch_until_set_epoch(dataset, kind, workers, persistent):
    rows, expected = make_rows(dataset), epochs_of(dataset, 5)
    loader = kind(rows, batch_size=None, num_workers=workers, persistent_workers=persistent)
    for epoch in range(4):
        torch.manual_seed(0)  # so the workers of all loops have the same seeds
        assert rows.epoch == epoch
        if epoch == 1:
            assert next(iter(loader)).row_ids.tolist() in expected[epoch]
        else:
            assert sorted(row_ids(loader)) == expected[epoch]
    assert sorted(row_ids(rows)) == expected[4]
    rows.set_epoch(2)
    assert [sorted(row_ids(loader)) for _ in range(2)] == [expected[2]] * 2
    end_workers(loader._iterator)


@pytest.mark.slow
def test_spawned_workers_count_epochs_too(dataset):
    loader = DataLoader(make_rows(dataset), None, num_workers=2, multiprocessing_context="spawn")
    for expected in epochs_of(dataset, 2):
        torch.manual_seed(0)
        assert sorted(row_ids(loader)) == expected


@pytest.mark.slow
def test_a_worker_that_begins_after_the_next_loop_keeps_to_its_own(dataset):
    rows, may_begin = make_rows(dataset), multiprocessing.Event()
    torch.manual_seed(0)
    late = iter(
        DataLoader(rows, None, num_workers=2, worker_init_fn=lambda n: n and may_begin.wait())
    )
    first = row_ids([next(late)])
    torch.manual_seed(0)
    second = row_ids(DataLoader(rows, None, num_workers=2))
    may_begin.set()
    assert [sorted(first + row_ids(late)), sorted(second)] == epochs_of(dataset, 2)


@pytest.mark.slow
def test_copies_and_forked_ranks_count_for_themselves(dataset):
    rows, expected = make_rows(dataset), epochs_of(dataset, 3)
    list(rows)
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def two_epochs(rows):
        return [sorted(row_ids(DataLoader(rows, None, num_workers=2))) for _ in range(2)]

    for _ in range(2):
        rank = context.Process(target=lambda: results.put(two_epochs(rows)))
        rank.start()
        rank.join()
        assert rank.exitcode == 0
        assert results.get() == expected[1:]
    assert two_epochs(deepcopy(rows)) == two_epochs(rows) == expected[1:]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_epochs_go_on_from_a_loaded_state(dataset, workers, persistent):
    def make():
        return StatefulDataLoader(
            make_rows(dataset), None, num_workers=workers, persistent_workers=persistent
        )

    unbroken, batches, states = make(), [], []
    for _ in range(3):
        for batch in unbroken:
            batches.append(batch.row_ids.tolist())
            states.append(deepcopy(unbroken.state_dict()))
        states.append(deepcopy(unbroken.state_dict()))
    assert sorted(batches[12:]) == epochs_of(dataset, 3)[2]
    # Within the second epoch, at its last batch, and after its loop; then back on the first loader.
    for loader, state, n_done, n_loops in [
        (make(), states[8], 8, 2),
        (make(), states[12], 12, 2),
        (make(), states[13], 12, 1),
        (unbroken, states[1], 2, 3),
    ]:
        end_workers(loader._iterator)
        loader.load_state_dict(state)
        assert flat(row_ids(loader) for _ in range(n_loops)) == batches[n_done:]
        end_workers(loader._iterator)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("n_done", [1, 4, 9])
def test_stateful_dataloader_resumes_exactly(dataset, workers, n_done):
    def make(batch_size=100):
        rows = SparseIterableDataset(dataset, batch_size, buffer_bytes=9000)
        return StatefulDataLoader(rows, batch_size=None, num_workers=workers)

    loader, resumed, other = make(), make(), make(50)
    loader.dataset.set_epoch(3)
    batches = iter(loader)
    list(islice(batches, n_done))
    resumed.load_state_dict(loader.state_dict())
    other.load_state_dict(loader.state_dict())
    assert row_ids(resumed) == row_ids(batches)
    resumed.dataset.set_epoch(4)
    assert sorted(flat(row_ids(resumed))) == list(range(1000))
    before = set(multiprocessing.active_children())
    with pytest.raises(ValueError, match="batch_size"):
        list(other)
    for worker in set(multiprocessing.active_children()) - before:  # as `end_workers` would
        worker.terminate()
        worker.join()


def end_workers(iterator):
    """Left to the garbage collector, each would hold up some later test for five seconds."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (3, True)])
def test_a_state_saved_after_the_last_batch_goes_on_to_the_next_epoch(dataset, workers, persistent):
    def make(state, epoch):
        rows = SparseIterableDataset(dataset, 250, buffer_bytes=9000)
        loader = StatefulDataLoader(
            rows, batch_size=None, num_workers=workers, persistent_workers=persistent
        )
        loader.load_state_dict(state)
        rows.set_epoch(epoch)
        return loader

    def batches_and_states(loader):
        pairs = [(batch.row_ids.tolist(), deepcopy(loader.state_dict())) for batch in loader]
        end_workers(loader._iterator)
        return [rows for rows, _ in pairs], [state for _, state in pairs]

    _, states = batches_and_states(make({}, 0))
    assert batches_and_states(make(states[-1], 0))[0] == []
    for epoch in (1, 2):  # the second resumes a run that was itself resumed
        batches, states = batches_and_states(make(states[-1], epoch))
        assert batches == batches_and_states(make({}, epoch))[0]
        assert batches_and_states(make(states[0], epoch))[0] == batches[1:]


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_a_transform_that_raises_stop_iteration_does_not_end_the_epoch(dataset, workers):
    noise = iter(range(4))
    shell = Loader if workers is None else SparseIterableDataset
    batches = shell(dataset, 100, transform=lambda batch: next(noise))
    loop = iter(batches if workers is None else DataLoader(batches, None, num_workers=workers))
    with pytest.raises(RuntimeError, match=r"transform .* raised StopIteration"):
        list(loop)
    end_workers(loop)


def test_breaking_leaves_no_workers(dataset):
    before = set(multiprocessing.active_children())
    for _ in DataLoader(SparseIterableDataset(dataset, 1), None, num_workers=2):
        assert set(multiprocessing.active_children()) - before
        break
    assert not set(multiprocessing.active_children()) - before


@pytest.mark.slow
def test_spawned_workers_inherit_the_process_groups_rank(dataset):
    script = f"""
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader
from daskload.torch import SparseIterableDataset
rows = SparseIterableDataset({dataset.url!r}, 100)
dist.init_process_group("fake", rank=2, world_size=4, store=FakeStore())
loader = DataLoader(rows, None, num_workers=1, multiprocessing_context="spawn")
print([batch.row_ids.tolist() for batch in loader])
"""
    expected = row_ids(SparseIterableDataset(dataset, 100, rank=2, world_size=4))
    assert python("-c", script).stdout.strip() == str(expected)


@pytest.mark.slow
def test_workers_agree_on_an_epoch_that_is_set_as_they_start(dataset):
    rows = SparseIterableDataset(dataset, 50, buffer_bytes=9000)
    batches = iter(
        DataLoader(rows, None, num_workers=2, worker_init_fn=lambda n: time.sleep(n / 10))
    )
    time.sleep(0.05)
    rows.set_epoch(1)
    assert sorted(flat(row_ids(batches))) == list(range(1000))


def test_forgetting_batch_size_none_is_pointed_out(dataset):
    with pytest.raises(TypeError, match="batch_size=None"):
        list(DataLoader(SparseIterableDataset(dataset, 50)))


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "is_shared"), [(50, False), (400, True)])
def test_without_arenas_only_large_batches_are_shared(tmp_path, monkeypatch, batch_size, is_shared):
    monkeypatch.setattr("daskload.torch.sharing.IS_AVAILABLE", False)
    matrix = np.random.default_rng(0).random((400, 400), np.float32)
    rows = SparseIterableDataset(
        daskload.convert(matrix, tmp_path), batch_size, weights=np.arange(1.0, 401)
    )
    batches = list(DataLoader(rows, batch_size=None, num_workers=1))
    assert sum(map(len, batches)) == 400
    maps = psutil.Process().memory_maps(grouped=False)
    shared = [[int(end, 16) for end in m.addr.split("-")] for m in maps if m.perms.endswith("s")]
    for batch in batches:
        address = batch.feature_values.data_ptr()
        assert any(start <= address < stop for start, stop in shared) == is_shared
        np.testing.assert_array_equal(batch.dense_features(), matrix[batch.row_ids])
        np.testing.assert_allclose(batch.weights, 200.5 / (batch.row_ids + 1), 1e-6)
