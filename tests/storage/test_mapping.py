"""A file that changes while it is mapped gives an error, and never a signal or a wrong value."""

import gc
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import ROOT, as_scipy, assert_same, parts_of, python, random_matrix
from torch.utils.data import DataLoader

import daskload
from daskload.storage import mapping
from daskload.torch import Loader, SparseDataset, SparseIterableDataset

pytestmark = pytest.mark.skipif(not mapping.can_map(str(ROOT)), reason="needs mapped files")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    matrix = sp.csr_array(random_matrix(8000, 50_000, per_row=40, seed=0))
    folder = tmp_path_factory.mktemp("original")
    return daskload.convert(matrix, folder, row_group_bytes=2**19), matrix


@pytest.fixture
def copy(original, tmp_path):
    return daskload.open_dataset(shutil.copytree(original[0].url, tmp_path / "copy"))


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def cut_short(path):
    os.truncate(path, 1000)


def overwritten(path):
    with path.open("r+b") as file:
        data = np.frombuffer(file.read(), np.uint8).copy()
        data[::101] ^= 4
        file.seek(0)
        file.write(data)


def replaced(path):
    other = path.with_name("other")
    other.write_bytes(path.read_bytes()[::-1])
    other.replace(path)


def touched(path):
    os.utime(path)


def replaced_by_a_copy(path):
    Path(shutil.copy(path, path.with_name("other"))).replace(path)


def written_again(path):
    path.write_bytes(path.read_bytes())


def epochs_of(loader):
    return lambda: [(batch.row_ids, batch.features) for batch in loader]


def takes(dataset):
    rows = np.arange(0, 8000, 20)
    return lambda: [(rows, dataset.take(rows)[0])]


READERS = {
    "Loader": lambda dataset: epochs_of(Loader(dataset, 500)),
    "view": lambda dataset: epochs_of(Loader(dataset.split([0.9, 0.1])[0], 500)),
    "source order": lambda d: epochs_of(
        daskload.batches(d, 500, shuffle=False, buffer_bytes=10**6)
    ),
    "workers": lambda dataset: epochs_of(
        DataLoader(
            SparseIterableDataset(dataset, 500), None, num_workers=1, persistent_workers=True
        )
    ),
    "SparseDataset": lambda dataset: epochs_of(
        DataLoader(SparseDataset(dataset), 500, collate_fn=SparseDataset.collate)
    ),
    "take": takes,
}


def assert_right(read, matrix):
    for rows, features in read():
        assert_same(as_scipy(features), matrix[np.asarray(rows)])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("damage", [cut_short, overwritten, replaced, Path.unlink])
def test_damage_to_a_mapped_part_is_named(original, copy, reader, damage):
    read, [part] = READERS[reader](copy), parts_of(copy)
    assert_right(read, original[1])
    assert reader == "workers" or is_mapped(part)
    damage(part)
    with pytest.raises(daskload.CorruptDatasetError, match=part.name):
        read()
    shutil.copy(parts_of(original[0])[0], part)
    assert_right(read, original[1])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("change", [touched, replaced_by_a_copy, written_again])
def test_a_part_that_is_still_sound_is_read_on(original, copy, reader, change):
    read = READERS[reader](copy)
    assert_right(read, original[1])
    change(parts_of(copy)[0])
    assert_right(read, original[1])


@pytest.mark.parametrize("reader", ["Loader", "take"])
@pytest.mark.parametrize("is_open_first", [True, False])
def test_a_write_that_changes_no_time_is_noticed(original, copy, reader, is_open_first):
    """So is the end of a long write, which changed the times when it began."""
    read, [part] = READERS[reader](copy), parts_of(copy)
    if not is_open_first:
        read()
    pages = np.memmap(part, np.uint8, "r+")
    pages[::101] ^= 0
    assert_right(read, original[1])
    pages[::101] ^= 4
    with pytest.raises(daskload.CorruptDatasetError, match="checksum"):
        read()


@pytest.mark.parametrize("damage", [cut_short, overwritten])
def test_damage_to_a_mapped_cache_is_named(original, tmp_path, damage):
    dataset, matrix = original
    rows = SparseDataset(dataset, cache=tmp_path)
    rows[:]
    damage(next(tmp_path.rglob("*.rows")))
    with pytest.raises(daskload.CorruptDatasetError, match=r"\.rows was damaged"):
        rows[:]
    assert_same(as_scipy(SparseDataset(dataset, cache=tmp_path)[:].features), matrix)


def test_a_cache_may_be_deleted_while_it_is_mapped(original, tmp_path):
    rows = SparseDataset(original[0], cache=tmp_path / "cache")
    rows[:]
    shutil.rmtree(tmp_path / "cache")
    assert_same(as_scipy(rows[:].features), original[1])


RACE = """
import faulthandler, os, sys, threading, time, daskload, numpy as np
dataset, part = daskload.open_dataset(sys.argv[1]), sys.argv[2]
matrix, sound = dataset.to_scipy()[0], open(part, "rb").read()
flipped = (np.frombuffer(sound, np.uint8) ^ (np.arange(len(sound)) % 997 == 0)).tobytes()
loader = daskload.batches(dataset, 100)

def damage_and_mend():
    file = os.open(part, os.O_WRONLY)
    while True:
        for damage in lambda: os.ftruncate(file, 5000), lambda: os.pwrite(file, flipped, 0):
            time.sleep(np.random.random() / 20 + 0.01)
            damage()
            time.sleep(0.01)
            os.pwrite(file, sound, 0)

list(loader)
faulthandler.enable()  # which takes the place of our handler
threading.Thread(target=damage_and_mend, daemon=True).start()
n_right = n_refused = 0
while min(n_right, 10 * n_refused) < 400:
    try:
        for batch in list(loader):
            assert (batch.features != matrix[batch.row_ids]).nnz == 0
            n_right += 1
    except daskload.CorruptDatasetError:
        n_refused += 1
"""


def test_damage_in_the_middle_of_a_gather(copy):
    python("-c", RACE, copy.url, parts_of(copy)[0])


def test_a_read_past_a_file_that_was_cut_gives_zeros_and_is_noticed(tmp_path):
    (path := tmp_path / "file").write_bytes(b"\1" * 100_000)
    mapped = mapping.Mapping(str(path), 50, 100_000, is_watched=False)
    assert mapped.data.all()
    assert not mapped.is_touched({})
    cut_short(path)
    assert not mapped.data[10_000:].any()
    assert mapped.is_touched({})


@pytest.mark.parametrize("ending", ["other[-1]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_any_other_bus_error_reaches_the_earlier_handler(tmp_path, ending):
    (path := tmp_path / "file").write_bytes(bytes(100_000))
    code = f"""
import mmap, os, signal, sys
from daskload.storage.mapping import Mapping
ours, other = Mapping(sys.argv[1], 0, 100), mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
os.truncate(sys.argv[1], 0)
{ending}
"""
    done = python("-X", "faulthandler", "-c", code, path, check=False)
    assert done.returncode == -signal.SIGBUS
    assert "Bus error" in done.stderr


def test_mappings_end_with_their_loader_and_hold_no_descriptor(copy):
    n_open = len(os.listdir("/proc/self/fd"))
    loader = Loader(copy, 500)
    batches = list(loader)
    assert is_mapped(copy.url)
    assert len(os.listdir("/proc/self/fd")) == n_open
    del loader
    gc.collect()
    assert batches
    assert not is_mapped(copy.url)


def test_a_given_buffer_or_a_whole_read_leaves_nothing_mapped(copy):
    loader = Loader(copy, 500, buffer_bytes=2**21)
    list(loader)
    copy.to_scipy()
    gc.collect()
    assert not is_mapped(copy.url)


def test_files_on_a_network_are_not_mapped(original, copy, monkeypatch):
    mounts = mapping.psutil.disk_partitions(all=True)
    mounts.append(mounts[0]._replace(mountpoint=copy.url, fstype="nfs4"))
    monkeypatch.setattr(mapping.psutil, "disk_partitions", lambda all: mounts)
    readers = [READERS[name](copy) for name in ("Loader", "source order", "take")]
    for read in readers:
        assert_right(read, original[1])
    assert not is_mapped(copy.url)
