"""Loading by groups, against pandas' `groupby`."""

import json
import pickle
import shutil
from itertools import islice, pairwise

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from helpers import as_scipy, flat
from hypothesis import given, settings
from hypothesis import strategies as st
from queries import Queries, groups_in
from servers import Files, serving
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.loading.windows import PieceWindows
from daskload.torch import Loader, SparseIterableDataset

BY_QUERY = {"groups": "query"}
SMALL = {"groups": "query", "buffer_bytes": 6000}


@pytest.fixture(scope="module")
def queries():
    return Queries.made_up(seed=0)


@pytest.fixture(scope="module")
def stored(queries, tmp_path_factory):
    return queries.convert(tmp_path_factory.mktemp("queries"))


@pytest.fixture(scope="module")
def cases(queries, stored, tmp_path_factory):
    """Datasets, each with its groups' row ids in source order."""
    later = Queries.made_up(seed=1, n_queries=25)
    unshuffled = later.convert(tmp_path_factory.mktemp("later"), shuffle=False)
    train, _ = stored.split([0.7, 0.3], seed=2)
    graded = stored.where(pc.field("grade") > 1)
    joined = daskload.concat([graded, unshuffled])
    moved = [[len(stored) + row for row in group] for group in later.groups()]
    return {
        "whole": (stored, queries.groups()),
        "unshuffled": (unshuffled, later.groups()),
        "split": (train, queries.groups(train.row_ids)),
        "where": (graded, queries.groups(graded.row_ids)),
        "concat": (joined, queries.groups(graded.row_ids) + moved),
    }


CASES = ["whole", "unshuffled", "split", "where", "concat"]


def assert_are_sets_of(sets, groups, most):
    """Each group was cut into the fewest sets, as even as can be, which keep their rows' order."""
    assert sorted(flat(sets)) == sorted(flat(groups))
    owners = {row: number for number, group in enumerate(groups) for row in group}
    assert all(len({owners[row] for row in each}) == 1 and each == sorted(each) for each in sets)
    sizes = pd.Series(map(len, sets)).groupby([owners[each[0]] for each in sets])
    assert sizes.size().tolist() == [-(-len(group) // most) for group in groups]
    assert (sizes.max() - sizes.min()).max() <= 1


@pytest.mark.parametrize("case", CASES)
def test_each_group_comes_whole_and_once_in_a_new_order(cases, case):
    dataset, expected = cases[case]
    loader = Loader(dataset, 4, **SMALL)
    first, second = list(loader), list(loader)
    assert len(first) == len(loader) == -(-len(expected) // 4)
    assert all(len(batch.group_offsets) == 5 for batch in first[:-2])
    assert sorted(groups_in(first)) == sorted(groups_in(second)) == expected
    assert expected != groups_in(first) != groups_in(second)
    assert loader.stats.rows == 2 * len(dataset)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("buffer_bytes", [None, 6000])
def test_without_a_shuffle_groups_come_as_their_first_rows_do(cases, case, buffer_bytes):
    dataset, expected = cases[case]
    keywords = {"shuffle": False, "buffer_bytes": buffer_bytes, **BY_QUERY}
    assert groups_in(daskload.batches(dataset, 5, **keywords)) == expected
    sets = groups_in(daskload.batches(dataset, 5, group_rows=4, **keywords))
    assert flat(sets) == flat(expected)
    assert_are_sets_of(sets, expected, 4)


@settings(max_examples=15)
@given(
    case=st.sampled_from(CASES),
    shuffle=st.sampled_from([True, True, False, "stored"]),
    most=st.sampled_from([None, 1, 3, 10**30]),
    buffer_bytes=st.sampled_from([None, 1, 6000]),
    stages=st.lists(st.tuples(st.integers(1, 4), st.integers(2, 9)), min_size=1, max_size=3),
)
def test_an_epoch_resumes_on_any_ranks(cases, case, shuffle, most, buffer_bytes, stages):
    dataset, expected = cases[case]
    keywords = {"shuffle": shuffle, "group_rows": most, "buffer_bytes": buffer_bytes, **BY_QUERY}
    state, seen = None, []
    for number, (world_size, batch_size) in enumerate(stages):
        states, n_steps = [], []
        for rank in range(world_size):
            loader = daskload.batches(
                dataset, batch_size, rank=rank, world_size=world_size, **keywords
            )
            if state:
                loader.load_state_dict(json.loads(state))
            batches = list(islice(loader, None if number == len(stages) - 1 else 2))
            seen += groups_in(batches)
            states.append(json.dumps(loader.state_dict()))
            n_steps.append(len(batches))
        assert len(set(states)) == len(set(n_steps)) == 1
        state = states[0]
        if loader.epoch:
            break
    assert_are_sets_of(seen, expected, most or len(dataset))


def test_a_resumed_loader_gives_the_same_batches(stored):
    first, second = (Loader(stored, 3, group_rows=5, **SMALL) for _ in range(2))
    loop = iter(first)
    list(islice(loop, 7))
    second.load_state_dict(first.state_dict())
    assert [groups_in([batch]) for batch in second] == [groups_in([batch]) for batch in loop]


def test_a_rank_that_is_left_nothing_gets_a_batch_of_no_groups(stored, queries):
    first = Loader(stored, 1, **BY_QUERY)
    list(islice(first, len(queries.groups()) - 1))
    later = Loader(stored, 1, rank=1, world_size=2, **BY_QUERY)
    later.load_state_dict(first.state_dict())
    [batch] = later
    assert batch.by_group(batch.fields["grade"])[0].shape == (0, 0)


def test_drop_last_gives_every_rank_full_batches(stored, queries):
    loaders = [Loader(stored, 7, rank=r, world_size=3, drop_last=True, **SMALL) for r in range(3)]
    by_rank = [groups_in(loader) for loader in loaders]
    assert [len(groups) for groups in by_rank] == [len(queries.groups()) // 21 * 7] * 3
    assert len({tuple(group) for group in flat(by_rank)}) == 3 * 7 * len(loaders[0])
    assert all(group in queries.groups() for group in by_rank[0])


def test_large_groups_are_cut_anew_in_each_epoch(stored, queries):
    loader = daskload.batches(stored, 16, group_rows=4, **BY_QUERY)
    epochs = [groups_in(loader) for _ in range(30)]
    assert len(loader) == -(-len(epochs[0]) // 16)
    assert_are_sets_of(epochs[1], queries.groups(), 4)
    group = next(group for group in queries.groups() if len(group) == 8)
    partners = {row for sets in epochs for each in sets if group[0] in each for row in each}
    assert partners == set(group)


@pytest.mark.parametrize("cache", [None, "memory", "folder"])
def test_rows_keep_their_values_with_steps_and_without_the_key(stored, queries, cache, tmp_path):
    view = stored.where(pc.field("grade") != 2)
    keywords = {"cache": tmp_path if cache == "folder" else cache, "group_rows": 6, **SMALL}
    loader = Loader(view, 8, fields="grade", steps=[steps.Log1p()], **keywords)
    for _ in range(2):
        batches = list(loader)
        assert_are_sets_of(groups_in(batches), queries.groups(view.row_ids), 6)
        for batch in batches:
            rows = batch.row_ids.numpy()
            assert list(batch.fields) == ["grade"]
            np.testing.assert_array_equal(batch.fields["grade"], queries.table.grade[rows])
            expected = np.log1p(queries.X[rows].toarray())
            np.testing.assert_allclose(as_scipy(batch.features).toarray(), expected, 1e-6)


def test_a_like_view_keeps_groups_apart_whose_keys_it_lacks(queries, tmp_path):
    named = Queries(queries.X, queries.table.assign(query="q" + queries.table["query"].astype(str)))
    fields = {"query": {"category": "query"}}
    whole = named.convert(tmp_path / "whole", fields=fields)
    few = Queries(named.X[:3], named.table[:3]).convert(tmp_path / "few", fields=fields)
    batches = list(Loader(whole.like(few), 8, **SMALL))
    assert (batches[0].fields["query"] == -1).any()
    assert sorted(groups_in(batches)) == queries.groups()


def test_a_mixture_gives_each_datasets_groups(cases):
    (one, its_groups), (other, other_groups) = cases["where"], cases["unshuffled"]
    found = []
    for batch in daskload.batches(daskload.mix([one, other]), 6, **SMALL):
        for start, stop in pairwise(batch.group_offsets):
            [number] = set(batch.dataset_ids[start:stop])
            found.append((number, batch.row_ids[start:stop].tolist()))
    assert sorted(found) == [(0, g) for g in its_groups] + [(1, g) for g in other_groups]


def test_many_members_are_spread_through_small_windows(cases, monkeypatch):
    monkeypatch.setattr("daskload.loading.stream.BUFFER_BYTES", 5000)
    monkeypatch.setattr("daskload.loading.stream.largest_window_bytes", lambda: 8000)
    dataset, expected = cases["concat"]
    assert_are_sets_of(groups_in(Loader(dataset, 4, group_rows=3, **BY_QUERY)), expected, 3)


def test_a_cached_remote_dataset_is_fetched_once(stored, queries, tmp_path):
    shutil.copytree(stored.url, tmp_path / "data")
    with serving(Files, tmp_path) as server:
        remote = daskload.open_dataset(f"http://{server.address}/data")
        assert sorted(groups_in(Loader(remote, 8, **SMALL))) == queries.groups()
        loader = Loader(remote, 8, cache="memory", **SMALL)
        list(loader)
        shutil.rmtree(tmp_path / "data")
        assert sorted(groups_in(loader)) == queries.groups()


def test_bucket_by_length_batches_groups_of_similar_size(stored, queries):
    def padded_size(**keywords):
        batches = list(Loader(stored, 8, **BY_QUERY, **keywords))
        assert sorted(groups_in(batches)) == queries.groups()
        return sum(batch.by_group(batch.row_ids)[1].numel() for batch in batches)

    assert padded_size(bucket_by_length=True) < 0.7 * padded_size()


def test_one_large_group_leaves_the_other_windows_as_they_were(tmp_path, monkeypatch):
    def pieces_by_window(name, largest):
        sizes.clear()
        dataset = Queries.made_up(seed=0, n_queries=400, largest=largest).convert(tmp_path / name)
        list(daskload.batches(dataset, 16, buffer_bytes=20_000, **BY_QUERY))
        return np.median(sizes)

    sizes, start = [], PieceWindows.start
    monkeypatch.setattr(
        PieceWindows, "start", lambda *both: sizes.append(len(both[1].slices)) or start(*both)
    )
    assert pieces_by_window("skewed", 5000) >= 0.6 * pieces_by_window("even", 20) > 2


def test_a_view_without_rows_gives_no_batches(stored):
    for shuffle in True, False:
        assert list(Loader(stored.select([]), 4, shuffle=shuffle, **BY_QUERY)) == []


def test_a_loader_can_be_pickled(stored):
    loader = Loader(stored, 8, group_rows=5, shuffle=False, **BY_QUERY)
    assert groups_in(pickle.loads(pickle.dumps(loader))) == groups_in(loader)


@pytest.mark.integration
@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_give_each_group_once(cases, shuffle):
    dataset, expected = cases["concat"]
    found = []
    for rank in 0, 1:
        rows = SparseIterableDataset(dataset, 4, shuffle=shuffle, rank=rank, world_size=2, **SMALL)
        batches = list(DataLoader(rows, None, num_workers=2))
        assert len(batches) == len(rows)
        found += groups_in(batches)
    assert (sorted(found) if shuffle else found) == expected


@pytest.mark.integration
def test_workers_resume(stored):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def made():
        rows = SparseIterableDataset(stored, 4, group_rows=5, **SMALL)
        return StatefulDataLoader(rows, None, num_workers=2)

    first, second = made(), made()
    loop = iter(first)
    list(islice(loop, 5))
    second.load_state_dict(first.state_dict())
    assert groups_in(second) == groups_in(loop)


@pytest.mark.parametrize("other", [{}, {"groups": "query", "group_rows": 3}])
def test_a_state_of_other_items_is_refused(stored, other):
    with pytest.raises(ValueError, match="groups of query"):
        Loader(stored, 4, **other).load_state_dict(Loader(stored, 4, **BY_QUERY).state_dict())


def test_data_that_is_not_stored_so_is_refused_with_a_cure(queries, stored, tmp_path):
    plain = queries.convert(tmp_path / "plain", groups=None)
    for dataset in plain, daskload.concat([stored, plain]), daskload.mix([stored, plain]):
        with pytest.raises(daskload.InputError, match=r"plain is not stored .* daskload\.save\("):
            Loader(dataset, 4, **BY_QUERY)
    saved = daskload.save(plain, tmp_path / "saved", groups="query")
    assert sorted(groups_in(Loader(saved, 4, **BY_QUERY))) == queries.groups()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"groups": "grade"}, "but by those of 'query'"),
        ({"groups": "qid"}, "names no field .* groups of 'query'"),
        ({"groups": True}, "name of a field"),
        ({"group_rows": 3}, "needs groups="),
        ({"groups": "query", "group_rows": 0}, "1 or more"),
        ({"groups": "query", "weights": [1]}, "weights draws single rows"),
        ({"groups": "query", "epoch_rows": 5}, "epoch_rows draws single rows"),
        ({"groups": "query", "world_size": 500, "rank": 0}, "groups cannot give 500 ranks"),
    ],
)
def test_bad_keywords_are_refused(stored, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(Loader(stored, 4, **keywords))


def test_fixed_shapes_and_a_mixture_with_weights_are_refused(stored):
    with pytest.raises(ValueError, match="fixed_shapes pads to batch_size rows"):
        daskload.batches(stored, 4, fixed_shapes=True, **BY_QUERY)
    with pytest.raises(ValueError, match="Leave the weights out of mix"):
        Loader(daskload.mix([stored, stored], [1, 2]), 4, **BY_QUERY)
