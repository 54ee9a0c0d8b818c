"""Caches of row groups: in memory, in shared memory and in a folder."""

import gc
import os
import shutil
import signal
import stat
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest
from helpers import flat, parts_of, row_ids
from torch.utils.data import DataLoader

import daskload
from daskload.torch import Loader, SparseDataset, SparseIterableDataset


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.rows"))


@pytest.mark.parametrize("kind", ["memory", "folder"])
@pytest.mark.parametrize("in_workers", [False, True])
def test_a_second_epoch_reads_nothing_from_the_source(source, tmp_path, kind, in_workers):
    view = source.convert(tmp_path / "data").split([0.5, 0.5])[0]
    cache = "memory" if kind == "memory" else tmp_path / "cache"
    stream = (SparseIterableDataset if in_workers else Loader)(view, 50, cache=cache)
    loader = DataLoader(stream, None, num_workers=2) if in_workers else stream
    list(loader)
    for part in parts_of(view):
        part.unlink()
    stream.set_epoch(1)
    batches = list(loader)
    for batch in batches:
        source.assert_holds(batch)
    assert sorted(flat(row_ids(batches))) == view.row_ids.tolist()
    assert in_workers or loader.stats.cache_hits == loader.stats.cache_misses > 0


@pytest.mark.integration
def test_shared_memory_is_given_back(dataset):
    stream = SparseIterableDataset(dataset, 50, cache="memory")
    folder = stream._stream.row_source.cache._root
    list(DataLoader(stream, None, num_workers=1))
    assert cached_bytes(folder)
    del stream
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize("kind", ["memory", "folder"])
def test_a_full_cache_keeps_what_it_has(dataset, tmp_path, kind):
    loader = Loader(
        dataset, 50, cache="memory" if kind == "memory" else tmp_path, cache_bytes=12_000
    )
    hits = [(list(loader), loader.stats.cache_hits)[1] for _ in range(3)]
    assert 0 == hits[0] < hits[1] == hits[2] / 2 < 15
    assert cached_bytes(tmp_path) <= 12_000


def test_damaged_entries_are_read_again_and_datasets_kept_apart(dataset, source, tmp_path):
    list(Loader(dataset, 50, cache=tmp_path / "cache"))
    empty, cut, flipped, *_ = (tmp_path / "cache").glob("*.rows")
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-99])
    flipped.write_bytes(flipped.read_bytes().replace(b"?", b">"))
    other = source.convert(tmp_path / "other", seed=9)
    for rows, misses in (
        (dataset, 3),
        (dataset, 0),
        (other, None),
        (dataset.select(range(99)), None),
    ):
        loader = Loader(rows, 50, cache=tmp_path / "cache")
        for batch in loader:
            source.assert_holds(batch)
        assert loader.stats.cache_misses == misses or (
            misses is None and not loader.stats.cache_hits
        )
    shutil.rmtree(tmp_path / "cache")
    assert len(flat(row_ids(loader))) == 99


def is_private(file, top):
    folders = [folder for folder in file.parents if folder.is_relative_to(top)]
    return any(stat.S_IMODE(folder.stat().st_mode) == 0o700 for folder in folders)


@pytest.mark.parametrize("mode", [None, 0o755, 0o1777])
def test_no_other_user_can_read_a_cache(dataset, tmp_path, mode):
    folder = tmp_path / "cache"
    if mode:
        folder.mkdir()
        folder.chmod(mode)
    loader, second = (daskload.batches(dataset, 500, cache=folder) for _ in range(2))
    for each in (loader, second):
        list(each)
    assert second.stats.cache_misses == 0
    assert stat.S_IMODE(folder.stat().st_mode) == (mode or 0o700)
    assert {is_private(file, folder) for file in folder.rglob("*.rows")} == {True}
    shutil.rmtree(folder)
    list(loader)
    assert {is_private(file, folder) for file in folder.rglob("*.rows")} == {True}


def test_a_cache_folder_that_another_user_has_prepared_is_refused(dataset, tmp_path, monkeypatch):
    user = os.geteuid() + 1
    (tmp_path / f"daskload-{user}").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: user)
    with pytest.raises(daskload.DaskloadError, match=r"another user.*cache="):
        daskload.batches(dataset, 500, cache=tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("kind", [SparseDataset, partial(SparseIterableDataset, batch_size=500)])
def test_a_shared_cache_lives_as_long_as_its_owner(dataset, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("daskload.storage.parts.can_map", lambda folder: False)

    def own_a_cache():
        with monkeypatch.context() as container:
            container.setattr(os, "getpid", lambda: 2**22 + 1)  # which no process here has
            rows = kind(dataset, cache="memory")
        next(iter(rows))
        is_filled.set()
        signal.pause()

    monkeypatch.setattr("daskload.loading.caches._SHARED_MEMORY", str(tmp_path))
    is_filled = get_context("fork").Event()
    owner = get_context("fork").Process(target=own_a_cache)
    owner.start()
    try:
        assert is_filled.wait(60)
        kind(dataset, cache="memory")
        assert list(tmp_path.rglob("*.rows"))
    finally:
        owner.kill()
        owner.join()
    kind(dataset, cache="memory")
    assert not list(tmp_path.rglob("*.rows"))


def total(url, folder, seed):
    stream = daskload.batches(url, 50, cache=folder, cache_bytes=60_000, seed=seed)
    return sum(int(features.indices.sum()) for _ in range(3) for features, _ in stream)


@pytest.mark.slow
def test_several_processes_share_a_folder_within_its_cap(dataset, source, tmp_path):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        totals = list(pool.map(total, [dataset.url] * 3, [tmp_path] * 3, range(3)))
    assert totals == [3 * source.features.indices.sum()] * 3
    assert 50_000 < cached_bytes(tmp_path) <= 60_000
