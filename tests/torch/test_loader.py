"""The loading promises, on stored datasets."""

import gc
import json
import threading
import time
import weakref
from itertools import islice

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.stats
from helpers import flat, parts_of, row_ids, stored_order
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import daskload
from daskload.core.gather import Selection
from daskload.loading import stream
from daskload.storage.stored_segment import StoredSegment
from daskload.torch import Loader

SIZES = st.tuples(st.integers(1, 5), st.integers(2, 300))
BUFFERS = st.sampled_from([1, 9000, 2**27])


def ranks(dataset, world_size, batch_size, **keywords):
    return [
        Loader(dataset, batch_size, rank=r, world_size=world_size, **keywords)
        for r in range(world_size)
    ]


@settings(max_examples=30)
@given(SIZES, BUFFERS, st.booleans(), st.booleans())
def test_each_row_once_in_equal_steps(any_dataset, source, sizes, buffer_bytes, is_view, bucket):
    rows = any_dataset.split([0.3, 0.7])[0] if is_view else any_dataset
    seen = []
    for loader in ranks(rows, *sizes, buffer_bytes=buffer_bytes, bucket_by_length=bucket):
        batches = list(loader)
        assert len(batches) == len(loader) == -(-len(rows) // (sizes[0] * sizes[1]))
        for batch in batches[:5] + batches[-3:]:
            source.assert_holds(batch)
        seen += flat(row_ids(batches))
    assert sorted(seen) == rows.row_ids.tolist()


def test_more_ranks_than_row_groups(tmp_path):
    dataset = daskload.convert(np.eye(50), tmp_path)
    loaders = ranks(dataset, 7, 4)
    first, second = ([sorted(flat(row_ids(loader))) for loader in loaders] for _ in range(2))
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(50))
    assert first[0] != second[0]
    with pytest.raises(ValueError, match="drop_last=True"):
        list(Loader(dataset, 1, rank=0, world_size=7))
    assert [len(list(loader)) for loader in ranks(dataset, 7, 1, drop_last=True)] == [7] * 7


def test_the_last_two_batches_share_the_remainder(dataset):
    assert [len(batch) for batch in Loader(dataset, 333)] == [333, 333, 167, 167]
    assert [len(batch) for batch in Loader(dataset, 333, drop_last=True)] == [333] * 3


@pytest.mark.parametrize("shell", [Loader, daskload.batches])
def test_an_epoch_too_short_for_a_full_batch_ends_and_says_so(dataset, shell, caplog):
    loader = shell(dataset, 501, drop_last=True, rank=0, world_size=2)
    assert [(list(loader), loader.epoch) for _ in range(2)] == [([], 1), ([], 2)]
    assert "drop_last=False" in caplog.text


def test_the_same_batches_whatever_the_threads_cache_or_shell(any_dataset, source, tmp_path):
    def two_epochs(loader):
        return row_ids(loader), row_ids(loader)

    expected = two_epochs(Loader(any_dataset, 64, threads=1))
    assert expected[0] != expected[1] != row_ids(Loader(any_dataset, 64, seed=1)) != expected[0]
    for keywords in ({"threads": 5}, {"cache": "memory"}, {"cache": tmp_path}):
        assert two_epochs(Loader(any_dataset, 64, **keywords)) == expected
    assert two_epochs(daskload.batches(any_dataset, 64)) == expected
    for batch in daskload.batches(any_dataset, 64):
        features, labels = batch
        assert (features is batch.features, labels is batch.labels) == (True, True)
        source.assert_holds(batch)


def test_epochs_move_only_by_delivery(any_dataset):
    loader = Loader(any_dataset, 100)
    first, second = row_ids(loader), row_ids(loader)
    loader.sampler.set_epoch(0)
    iter(loader), iter(loader)
    assert row_ids(islice(batches := iter(loader), 9)) == first[:9]
    assert loader.epoch == 0
    assert (row_ids([next(batches)]), loader.epoch) == (first[9:], 1)
    next(iter(loader))
    loader.set_epoch(1)
    assert row_ids(loader) == second


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_loader_describes_itself_as_a_dataloader_does(dataset, drop_last):
    view = dataset.select(range(333))
    for rows, n_rows in [(view, 333), (dataset.url, 1000), (daskload.mix([view, view]), 666)]:
        ours = Loader(rows, 40, drop_last=drop_last)
        theirs = DataLoader(range(n_rows), 40, drop_last=drop_last)
        assert len(ours.dataset) == len(theirs.dataset)
        for one, other in [(ours, theirs), (ours.batch_sampler, theirs.batch_sampler)]:
            assert (one.batch_size, one.drop_last) == (other.batch_size, other.drop_last)
            assert len(one) == len(other)
    for loader in ranks(view, 2, 40, drop_last=drop_last):
        assert loader.dataset is view
        assert len(loader.sampler) == sum(map(len, loader))
    with pytest.raises(TypeError, match="row_ids"):
        list(loader.sampler)
    with pytest.raises(TypeError, match="SparseDataset"):
        list(DataLoader(range(9), 3, collate_fn=loader.collate_fn))


def test_a_loop_notices_that_its_loader_was_moved(dataset):
    loader = Loader(dataset, 100)
    with pytest.raises(RuntimeError, match="moved during this loop"):
        list(zip(loader, loader, strict=False))


def test_stored_order(dataset, source, tmp_path):
    loader = Loader(dataset, 64, shuffle="stored", buffer_bytes=9000)
    assert flat(row_ids(loader)) == flat(row_ids(loader)) == stored_order(dataset)
    in_order = source.convert(tmp_path, shuffle=False)
    assert flat(row_ids(Loader(in_order, 64, shuffle=False))) == list(range(1000))


def test_ranks_are_found_at_use(dataset, monkeypatch):
    loader, expected = Loader(dataset, 50), row_ids(Loader(dataset, 50, rank=3, world_size=4))
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="rank is unknown"):
        len(loader)
    monkeypatch.setenv("RANK", "3")
    assert (len(loader), row_ids(loader)) == (5, expected)
    assert len(flat(row_ids(Loader(dataset, 50, world_size=1)))) == 1000


@pytest.mark.parametrize("keywords", [{}, {"drop_last": True}, {"bucket_by_length": True}])
def test_resuming_at_every_step_continues_identically(any_dataset, keywords):
    def make():
        return Loader(any_dataset, 45, rank=1, world_size=3, buffer_bytes=9000, **keywords)

    loader, states, batches = make(), [], []
    for _ in range(2):
        for batch in loader:
            batches.append(batch.row_ids.tolist())
            states.append(json.dumps(loader.state_dict()))
    for done, state in enumerate(states[: len(loader)], 1):
        resumed = make()
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(resumed.epoch)
        assert (json.dumps(resumed.state_dict()), len(resumed)) == (state, len(loader))
        assert flat(row_ids(resumed) for _ in range(resumed.epoch, 2)) == batches[done:]


@settings(max_examples=25)
@given(st.lists(st.tuples(SIZES, BUFFERS, st.floats(0, 1)), min_size=1, max_size=3))
def test_resuming_with_other_sizes_gives_exactly_the_unseen_rows(any_dataset, legs):
    seen, state = [], None
    for (world_size, batch_size), buffer_bytes, share in [*legs, ((3, 70), 9000, 1)]:
        loaders, counts = (
            ranks(any_dataset, world_size, batch_size, buffer_bytes=buffer_bytes),
            set(),
        )
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            batches = row_ids(islice(loader, round(share * len(loader))))
            counts.add(len(batches))
            seen += flat(batches)
        state = loaders[0].state_dict()
        assert len(counts) == 1
        assert all(loader.state_dict() == state for loader in loaders)
        if state["epoch"]:
            break
    assert sorted(seen) == list(range(1000))
    assert sorted(flat(flat(map(row_ids, loaders)))) == list(range(1000))  # the next one is whole


def test_a_resumed_tail_may_hold_an_empty_batch(dataset):
    loader = Loader(dataset, 1)
    list(islice(loader, 998))
    sizes = []
    for resumed in ranks(dataset, 3, 8):
        resumed.load_state_dict(loader.state_dict())
        sizes += [
            tuple(batch.dense_labels().shape) + tuple(batch.features.shape) for batch in resumed
        ]
    assert sizes == [(1, 12, 1, 60), (1, 12, 1, 60), (0, 12, 0, 60)]


def test_a_state_from_elsewhere_is_refused(dataset, source, tmp_path):
    state = Loader(dataset, 10).state_dict()
    others = {
        "dataset": (source.convert(tmp_path, seed=1), 0),
        "view": (dataset.select([1]), 0),
        "seed": (dataset, 1),
    }
    for name, (rows, seed) in others.items():
        with pytest.raises(ValueError, match=f"saved with {name}"):
            Loader(rows, 10, seed=seed).load_state_dict(state)


def test_what_is_read(source, tmp_path):
    dataset = source.convert(tmp_path, row_group_bytes=600)
    whole = Loader(dataset, 10, buffer_bytes=6000)
    list(whole)
    n_bytes, loaders = whole.stats.bytes_read, ranks(dataset, 4, 10)
    assert 0.5 < n_bytes / sum(part.stat().st_size for part in parts_of(dataset)) < 1
    list(map(list, loaders))
    assert n_bytes <= sum(loader.stats.bytes_read for loader in loaders) <= 1.1 * n_bytes
    list(islice(whole, 80))
    resumed = Loader(dataset, 7)
    resumed.load_state_dict(whole.state_dict())
    list(resumed)
    assert resumed.stats.bytes_read < 0.3 * n_bytes
    assert (resumed.stats.rows, resumed.stats.batches) == (200, 29)
    assert 0 < resumed.stats.wait_share <= 1 < resumed.stats.rows_per_second


def test_batches_of_a_sorted_source_are_as_mixed_as_a_full_permutations(tmp_path):
    classes = np.repeat(np.arange(100), 1000)
    dataset = daskload.convert(
        sp.csr_array((len(classes), 1)), tmp_path, labels=classes, row_group_bytes=20_000
    )
    loader = Loader(dataset, 1000, buffer_bytes=len(classes) * 28 // 20)  # a twentieth of the data
    first, second = np.array(row_ids(loader)), np.array(row_ids(loader))
    perfect = np.random.default_rng(0).permutation(len(classes)).reshape(first.shape)
    ours, best = (
        np.mean([scipy.stats.entropy(np.bincount(classes[b])) for b in each])
        for each in (first, perfect)
    )
    assert ours > 0.99 * best
    batch_of = np.argsort(second.ravel()) // 1000
    together = np.concatenate([np.bincount(batch_of[batch]) for batch in first])
    assert (together * (together - 1)).sum() / (first.size * 999) < 0.05


def test_bucketing_cuts_padding(dataset):
    def padded_cells(**keywords):
        return sum(b.padded_features().mask.numel() for b in Loader(dataset, 20, **keywords))

    assert padded_cells(bucket_by_length=True) < 0.65 * padded_cells()


def test_batches_own_their_memory_and_few_groups_are_held(dataset, source, monkeypatch):
    alive, read = [], StoredSegment.read

    def watched(*arguments, **keywords):
        rows = read(*arguments, **keywords)
        alive.append(weakref.ref(rows.ids))
        return rows

    monkeypatch.setattr(StoredSegment, "read", watched)
    kept = []
    for batch in Loader(dataset, 200, buffer_bytes=6000):
        kept.append(batch)
        assert sum(ref() is not None for ref in alive) <= 9
    assert len(alive) > 30
    assert not any(ref() is not None for ref in alive)
    cached = Loader(dataset, 100, cache="memory")
    for _ in range(2):
        for batch in cached:
            source.assert_holds(batch)
            for tensor in (
                batch.feature_values,
                batch.feature_indices,
                batch.label_values,
                batch.row_ids,
            ):
                tensor.zero_()


def test_slow_collating_holds_no_third_window(dataset, monkeypatch):
    alive, counts, read, copy = [], [], StoredSegment.read, Selection.copy_items

    def watched(*arguments, **keywords):
        rows = read(*arguments, **keywords)
        alive.append(weakref.ref(rows.ids))
        counts.append(sum(ref() is not None for ref in alive))
        return rows

    def slow(*arguments):
        if threading.current_thread().name.startswith("daskload-collate"):
            time.sleep(0.01)
        copy(*arguments)

    monkeypatch.setattr(StoredSegment, "read", watched)
    monkeypatch.setattr(Selection, "copy_items", slow)
    monkeypatch.setattr(stream, "_BUNDLE_BYTES", 1)
    assert sum(map(len, Loader(dataset, 20, buffer_bytes=6000, threads=2))) == 1000
    assert max(counts) <= 6  # two windows of three groups


@pytest.mark.parametrize("interruption", [None, KeyboardInterrupt, ZeroDivisionError])
def test_leaving_a_loop_leaves_no_threads(any_dataset, interruption):
    def train(loader):
        for _ in loader:
            assert set(threading.enumerate()) - before
            if interruption:
                raise interruption
            break

    gc.collect()
    before, loader = set(threading.enumerate()), Loader(any_dataset, 1, buffer_bytes=6000)
    if interruption:
        with pytest.raises(interruption):
            train(loader)
    else:
        train(loader)
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize(
    "keywords",
    [
        {"batch_size": 0},
        {"seed": -1},
        {"threads": 0},
        {"rank": 2, "world_size": 2},
        {"cache": "s3://b"},
    ],
)
def test_bad_arguments_are_named(dataset, keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        Loader(dataset, **{"batch_size": 1} | keywords)
