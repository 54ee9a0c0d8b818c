"""The default orders: batches that are mixed, source order, and the same epoch on any machine."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from helpers import flat, random_matrix, row_ids, stored_order
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import daskload
from daskload import steps
from daskload.jobs.runner import local
from daskload.jobs.sort import plan
from daskload.loading import windows
from daskload.torch import Loader, SparseIterableDataset

N_CLASSES, CLASS_ROWS = 100, 400
ROW_BYTES = 8 + 8 + 8 + 8 + 4  # its id, and an entry each of the features and the labels
CLASSES = np.repeat(np.arange(N_CLASSES), CLASS_ROWS)


@pytest.fixture
def scaled_down(monkeypatch):
    """Row groups of 100 rows stand for those of 4 MiB, so that an epoch has several windows."""

    def scale(least_groups=32, most_groups=256):
        for module in "stream", "row_source":
            monkeypatch.setattr(
                f"daskload.loading.{module}.BUFFER_BYTES", least_groups * 100 * ROW_BYTES
            )
        monkeypatch.setattr("daskload.loading.stream._LEAST_WORKER_WINDOW_BYTES", 400 * ROW_BYTES)
        most = most_groups * 100 * ROW_BYTES
        monkeypatch.setattr("daskload.loading.stream.LARGEST_WINDOW_BYTES", most)
        monkeypatch.setattr("daskload.loading.stream.largest_window_bytes", lambda: most)

    scale()
    return scale


def convert(classes, folder, **keywords):
    features = sp.csr_array(np.ones((len(classes), 1)))
    keywords |= {"n_labels": N_CLASSES, "row_group_bytes": 100 * ROW_BYTES}
    return daskload.convert(features, folder, labels=classes, scheduler="synchronous", **keywords)


def sorted_table(folder, group_rows, classes=CLASSES):
    table = pa.table({"x": np.ones(len(classes)), "y": classes})
    pq.write_table(table, folder / "table.parquet", row_group_size=group_rows)
    return daskload.open_parquet(
        folder / "table.parquet", columns=["x"], label_columns="y", row_group_bytes=100 * ROW_BYTES
    )


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    folder = tmp_path_factory.mktemp("members")
    return [convert(np.full(CLASS_ROWS, n), folder / str(n)) for n in range(N_CLASSES)]


@pytest.fixture(scope="module")
def unmixed(members, tmp_path_factory):
    return {
        "concat": daskload.concat(members),
        "view": daskload.concat(members).split([0.8, 0.2])[0],
        "mix": daskload.mix(members),
        "unshuffled": convert(CLASSES, tmp_path_factory.mktemp("unshuffled"), shuffle=False),
    }


def classes_in(batch):
    return len(np.unique(np.asarray(batch.label_indices)))


def assert_mixed(dataset, world_size, make=Loader):
    seen = []
    for rank in range(world_size):
        batches = list(make(dataset, 1024, rank=rank, world_size=world_size))
        assert min(classes_in(batch) for batch in batches if len(batch) == 1024) >= 98
        seen += flat((batch.dataset_ids << 32 | batch.row_ids).tolist() for batch in batches)
    assert len(set(seen)) == len(seen) == len(dataset)


@pytest.mark.parametrize(
    ("name", "world_size"),
    [
        *[("concat", world_size) for world_size in (1, 3, 8)],
        *[("unshuffled", world_size) for world_size in (1, 3, 8)],
        ("view", 3),  # the last two are planned as a concatenation is
        ("mix", 3),
    ],
)
@pytest.mark.parametrize("fits", [True, False])
def test_every_batch_has_nearly_every_class(unmixed, request, name, world_size, fits):
    if not fits:
        request.getfixturevalue("scaled_down")
    assert_mixed(unmixed[name], world_size)


def test_a_given_buffer_is_kept_to(unmixed):
    batch = next(iter(Loader(unmixed["concat"], 1024, buffer_bytes=3200 * ROW_BYTES)))
    assert classes_in(batch) <= 32


@pytest.mark.integration
def test_workers_mix_as_well(unmixed, scaled_down):
    def make(dataset, batch_size, **ranks):
        return DataLoader(SparseIterableDataset(dataset, batch_size, **ranks), None, num_workers=2)

    assert_mixed(unmixed["concat"], 2, make)


@pytest.mark.parametrize("keywords", [{}, {"epoch_rows": 50_000}])
def test_a_small_member_reaches_the_whole_epoch(tmp_path, scaled_down, keywords):
    large, small = (
        convert(np.zeros(40_000, int), tmp_path / "a"),
        convert(np.ones(100, int), tmp_path / "b"),
    )
    labels = [
        Y.indices for _, Y in daskload.batches(daskload.concat([large, small]), 64, **keywords)
    ]
    quarters = np.array_split(np.concatenate(labels), 4)
    assert min(quarter.sum() for quarter in quarters) >= 15


@pytest.mark.parametrize("world_size", [1, 4])
def test_a_sorted_table_that_fits_is_mixed(tmp_path, scaled_down, world_size):
    scaled_down(most_groups=512)
    assert_mixed(sorted_table(tmp_path, 10_000), world_size)


def test_a_sorted_table_that_does_not_fit_is_refused_with_cures_that_work(tmp_path, scaled_down):
    table = sorted_table(tmp_path, 4000)
    with pytest.raises(
        daskload.InputError, match=r"sorted by its labels.*save.*buffer_bytes="
    ) as caught:
        Loader(table, 1024)
    enough = int(str(caught.value).split("buffer_bytes=")[1].split()[0])
    assert classes_in(next(iter(Loader(table, 1024, buffer_bytes=enough)))) >= 98
    assert_mixed(daskload.save(table, tmp_path / "saved"), 1)
    assert flat(row_ids(Loader(table, 1024, shuffle=False))) == list(range(len(table)))


def test_a_table_whose_row_groups_are_each_sorted(tmp_path, scaled_down):
    """Its footers look like those of a shuffled one."""
    table = sorted_table(tmp_path, 10_000, np.tile(CLASSES[::4], 4))
    with pytest.raises(daskload.InputError, match="sorted by its labels"):
        Loader(table, 1024)
    scaled_down(most_groups=512)
    assert_mixed(table, 2)


def test_a_large_table_with_a_row_group_for_each_class_is_mixed(tmp_path, scaled_down):
    table = sorted_table(tmp_path, 4000, CLASSES // 10)
    assert min(map(classes_in, Loader(table, 1024))) == 10


@pytest.mark.parametrize("group_rows", [5000, 40_000])
def test_a_shuffled_table_keeps_the_small_buffer(tmp_path, scaled_down, group_rows):
    table = sorted_table(tmp_path, group_rows, np.random.default_rng(0).permutation(CLASSES))
    assert row_ids(Loader(table, 1024)) == row_ids(
        Loader(table, 1024, buffer_bytes=3200 * ROW_BYTES)
    )


@pytest.mark.parametrize("share", [0.5, 0.0001])
def test_a_table_that_is_not_sorted_is_not_refused(tmp_path, scaled_down, share):
    classes = (np.random.default_rng(0).random(40_000) < share).astype(int)
    assert len(flat(row_ids(Loader(sorted_table(tmp_path, 20_000 // 3, classes), 1024)))) == 40_000


@pytest.mark.parametrize("keywords", [{}, {"shuffle": False}, {"bucket_by_length": True}])
def test_a_state_resumes_on_a_machine_with_other_memory(unmixed, scaled_down, keywords):
    def make(**more):
        return Loader(unmixed["view"], 500, **keywords, **more)

    whole = [row_ids(make(rank=rank, world_size=2)) for rank in range(2)]
    loader = make(rank=0, world_size=2)
    list(islice(loader, 9))
    state = json.loads(json.dumps(loader.state_dict()))
    scaled_down(5, 40)
    same = make(rank=1, world_size=2)
    same.load_state_dict(state)
    assert row_ids(same) == whole[1][9:]
    rest = []
    for rank in range(3):
        other = make(rank=rank, world_size=3)
        other.load_state_dict(state)
        rest += flat(row_ids(other))
    assert sorted(rest) == sorted(flat(whole[0][9:] + whole[1][9:]))


@pytest.mark.integration
def test_so_does_a_state_of_workers(unmixed, scaled_down):
    def make():
        return StatefulDataLoader(
            SparseIterableDataset(unmixed["concat"], 2000), None, num_workers=2
        )

    whole, loader = row_ids(make()), make()
    list(islice(loader, 5))
    state = loader.state_dict()
    scaled_down(5, 40)
    resumed = make()
    resumed.load_state_dict(state)
    assert row_ids(resumed) == whole[5:]


def test_ranks_that_share_a_window_still_get_whole_buckets(tmp_path):
    matrix = sp.csr_array(np.arange(100) < np.arange(3001)[:, None] % 100)
    dataset = daskload.convert(matrix, tmp_path, shuffle=False)
    for rank in range(3):
        loader = daskload.batches(dataset, 32, bucket_by_length=True, rank=rank, world_size=3)
        spreads = [np.ptp(np.diff(batch.features.indptr)) for batch in loader]
        assert max(spreads[:-2]) < 10


def test_ranks_on_unlike_machines_still_give_each_row_once(unmixed, scaled_down, monkeypatch):
    seen = []
    for rank, most in enumerate([2**30, 4000 * ROW_BYTES]):
        monkeypatch.setattr("daskload.loading.stream.largest_window_bytes", lambda most=most: most)
        seen += flat(row_ids(Loader(unmixed["unshuffled"], 1024, rank=rank, world_size=2)))
    assert sorted(seen) == list(range(len(CLASSES)))


def test_ranks_with_enough_of_each_member_read_only_their_own(tmp_path):
    days = daskload.concat([convert(np.full(5000, n), tmp_path / str(n)) for n in range(3)])
    whole, share = (Loader(days, 100, rank=0, world_size=size) for size in (1, 4))
    assert min(map(classes_in, [*whole, *share])) == 3
    assert share.stats.bytes_read < whole.stats.bytes_read / 3


# Source order


def test_buckets_in_source_order_lose_no_row(tmp_path):
    dataset = daskload.convert(random_matrix(70_000, 50, per_row=3, seed=0), tmp_path)
    keywords = {"shuffle": False, "bucket_by_length": True, "buffer_bytes": 2**19}
    assert sorted(flat(row_ids(daskload.batches(dataset, 500, **keywords)))) == list(range(70_000))


def test_source_order_goes_by_each_members_size(tmp_path, monkeypatch):
    short, long = (
        random_matrix(9000, 900, per_row=1, seed=0),
        random_matrix(90, 900, per_row=500, seed=0),
    )
    joined = daskload.concat(
        [daskload.convert(short, tmp_path / "a"), daskload.convert(long, tmp_path / "b")]
    )
    sizes, make = [], windows.ShuffledWindow

    def measured(window, read, order):
        sizes.append(read.numbered(np.arange(len(window.places))).rows.take().n_bytes)
        return make(window, read, order)

    monkeypatch.setattr(windows, "ShuffledWindow", measured)
    list(daskload.batches(joined, 50, shuffle=False, buffer_bytes=50_000))
    assert max(sizes) < 70_000


@pytest.fixture(scope="module")
def with_field(source, tmp_path_factory):
    data = source.convert(tmp_path_factory.mktemp("with_field"))
    return daskload.add_fields(data, {"n": np.arange(1000)})


@pytest.mark.parametrize("buffer_bytes", [None, 9000])
@pytest.mark.parametrize("cache", [None, "memory", "folder"])
@pytest.mark.parametrize(("share", "has_field"), [(1, False), (1, True), (0.9, False), (0.2, True)])
def test_no_shuffle_is_source_order(
    source, dataset, with_field, tmp_path, buffer_bytes, cache, share, has_field
):
    if has_field:
        dataset = with_field
    view = dataset.select(np.random.default_rng(0).random(1000) < share)
    keywords = {"buffer_bytes": buffer_bytes, "cache": tmp_path if cache == "folder" else cache}
    loaders = [Loader(view, 33, shuffle=False, rank=r, world_size=2, **keywords) for r in range(2)]
    for _ in range(2):
        batches = flat(loaders)
        assert flat(row_ids(batches)) == view.row_ids.tolist()
        for batch in batches:
            source.assert_holds(batch)
            assert not has_field or batch.fields["n"].tolist() == batch.row_ids.tolist()


@pytest.mark.integration
@pytest.mark.parametrize("buffer_bytes", [None, 9000])
def test_workers_keep_source_order_and_resume_in_it(any_dataset, source, buffer_bytes):
    def make():
        rows = SparseIterableDataset(any_dataset, 33, shuffle=False, buffer_bytes=buffer_bytes)
        return StatefulDataLoader(rows, None, num_workers=2)

    loader, resumed = make(), make()
    batches = list(islice(loader, 7))
    resumed.load_state_dict(loader.state_dict())
    batches += resumed
    assert flat(row_ids(batches)) == flat(row_ids(resumed)) == list(range(1000))
    for batch in batches:
        source.assert_holds(batch)


def test_source_order_of_members_of_every_kind(source, dataset, tmp_path):
    table = source.open_in_place(source.write_table(tmp_path / "table.parquet"))
    members = [dataset, table, source.convert(tmp_path / "plain", shuffle=False)]
    joined = daskload.batches(daskload.concat(members), 70, shuffle=False, buffer_bytes=20_000)
    assert flat(row_ids(joined)) == list(range(3000))
    mixed = list(daskload.batches(daskload.mix(members), 70, shuffle=False, buffer_bytes=20_000))
    assert flat(row_ids(mixed)) == [*range(1000)] * 3
    assert flat(batch.dataset_ids for batch in mixed) == sorted([0, 1, 2] * 1000)
    for batch in mixed:
        source.assert_holds(batch)


@pytest.mark.parametrize("buffer_bytes", [None, 9000])
def test_drawn_rows_come_in_source_order_too(any_dataset, source, buffer_bytes):
    weights, keywords = np.arange(1000) % 3, {"epoch_rows": 2997, "buffer_bytes": buffer_bytes}
    batches = list(daskload.batches(any_dataset, 64, shuffle=False, weights=weights, **keywords))
    ids = flat(row_ids(batches))
    assert ids == sorted(ids)
    assert len(ids) == 2997
    assert abs(np.bincount(ids, minlength=1000) - 3 * weights).max() <= 1
    for batch in batches:
        source.assert_holds(batch)


def test_source_order_that_would_fetch_again_and_again_is_refused(web, dataset, tmp_path):
    remote = daskload.open_dataset(f"http://{web.address}/data")
    assert flat(row_ids(Loader(remote, 64, shuffle=False))) == list(range(1000))
    with pytest.raises(daskload.InputError, match=r'fetched \d+ times.*shuffle="stored".*cache='):
        Loader(remote, 64, shuffle=False, buffer_bytes=9000)
    with pytest.raises(daskload.InputError, match="with room for them"):
        Loader(remote, 64, shuffle=False, buffer_bytes=9000, cache="memory", cache_bytes=9000)
    stored = Loader(remote, 64, shuffle="stored", buffer_bytes=9000)
    assert flat(row_ids(stored)) == stored_order(dataset)
    cached = Loader(remote, 64, shuffle=False, buffer_bytes=9000, cache=tmp_path / "cache")
    assert flat(row_ids(cached)) == list(range(1000))
    assert 0 < cached.stats.bytes_read <= stored.stats.bytes_read


def test_other_words_for_shuffle_are_refused(dataset):
    with pytest.raises(TypeError, match='True, False or "stored"'):
        Loader(dataset, 64, shuffle="source")


# Any machine


def layout(dataset):
    return dataset._segment.group_rows.tolist(), row_ids(
        daskload.batches(dataset, 64, buffer_bytes=20_000)
    )


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("fan_out", [4, 512])
def test_an_epoch_does_not_depend_on_the_size_of_tasks(tmp_path, monkeypatch, shuffle, fan_out):
    """With repeated entries, long rows together, and buckets that must be split again."""
    monkeypatch.setattr(plan, "MAX_FAN_OUT", fan_out)
    pieces = [random_matrix(n, 900, per_row=k, seed=k) for n, k in [(900, 3), (60, 300), (777, 9)]]
    entries = sp.coo_array(sp.vstack(pieces))
    again = np.r_[np.arange(entries.nnz), np.arange(0, entries.nnz // 2, 3)]
    lines = zip(entries.row[again] + 1, entries.col[again] + 1, entries.data[again], strict=True)
    head = f"%%MatrixMarket matrix coordinate real general\n1737 900 {len(again)}\n"
    (tmp_path / "X.mtx").write_text(head + "".join(f"{r} {c} {v}\n" for r, c, v in lines))
    keywords = {"shuffle": shuffle, "row_group_bytes": 2000, "labels": np.arange(1737) % 5}
    datasets = [
        daskload.convert(tmp_path / "X.mtx", tmp_path / str(size), part_bytes=size, **keywords)
        for size in (16_000, 50_000, None)
    ]
    assert len({len(each._segment.manifest.parts) for each in datasets}) == 3
    assert layout(datasets[0]) == layout(datasets[1]) == layout(datasets[2])
    resumed = Loader(datasets[0], 64)
    resumed.load_state_dict(Loader(datasets[2], 64).state_dict())


def test_nor_on_the_memory_of_the_machine(tmp_path, monkeypatch):
    matrix, found = random_matrix(30_000, 900, per_row=10, seed=0), []
    for memory in 2**20, 2**36:
        monkeypatch.setattr(local, "available_memory", lambda memory=memory: memory)
        folder, small = tmp_path / str(memory), {"row_group_bytes": 30_000}
        dataset = daskload.convert(matrix, folder / "data", labels=np.arange(30_000) % 7, **small)
        saved = daskload.save(dataset.select(np.arange(0, 30_000, 2)), folder / "saved", **small)
        logged = daskload.transform(dataset, folder / "logged", [steps.Normalize()])
        found.append((len(dataset._segment.manifest.parts), *map(layout, (dataset, saved, logged))))
    assert found[0][0] > found[1][0]
    assert found[0][1:] == found[1][1:]
