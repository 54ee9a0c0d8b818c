"""What each storage's client gets wrong or makes costly, seen on stand-ins."""

import errno
import itertools
import shutil
import time
from types import SimpleNamespace
from urllib.parse import unquote

import fsspec
import pytest
from filesystems import Plain
from fsspec.asyn import get_loop
from fsspec.registry import _registry
from helpers import assert_same, dense, flat, read_mtx, row_ids
from servers import Files, serving

import daskload
from benchmarks.stand_ins import HdfsClient, hdfs, hub, write_numbered_files
from daskload.storage.location import Location


@pytest.fixture
def namenode():
    with hdfs() as address:
        yield address


def epoch(dataset):
    return sorted(flat(row_ids(daskload.batches(dataset, 100))))


@pytest.mark.parametrize(
    "names",
    [
        ["tags=news/0.parquet", "tags=news;sport/0.parquet", "tags=news;tennis/0.parquet"],
        ["a.parquet", "a.parquet#1.parquet", "a.parquet?2.parquet"],
    ],
)
def test_hdfs_names_that_start_alike_are_different_files(namenode, tmp_path, names):
    write_numbered_files([tmp_path / name for name in names])
    rows = daskload.open_parquet(f"{namenode}{tmp_path}", columns=["x"])
    assert sorted(dense(rows)) == [[1], [2], [3]]


@pytest.mark.parametrize(("cache", "n_clients"), [("", 1), ("simplecache::", 2)])
def test_threads_share_an_hdfs_client(namenode, dataset, cache, n_clients, monkeypatch):
    read = HdfsClient.read
    monkeypatch.setattr(HdfsClient, "read", lambda *given: time.sleep(0.01) or read(*given))
    for _ in range(2):
        rows = daskload.open_dataset(f"{cache}{namenode}{dataset.url}")
        assert epoch(rows) == list(range(1000))
    assert len(HdfsClient.alive) == n_clients


def test_an_hdfs_client_that_hangs_is_replaced(namenode, dataset, monkeypatch):
    rows = daskload.open_dataset(f"{namenode}{dataset.url}")
    (stuck,) = HdfsClient.alive
    stuck.read = lambda path: time.sleep(30)
    monkeypatch.setattr("daskload.storage.retries.SILENCE_SECONDS", 0.2)
    monkeypatch.setattr("daskload.storage.retries.PATIENCE_SECONDS", 20)
    assert_same(rows.take([5])[0], dataset.take([5])[0])


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError('IOError(Os { code: 24, message: "Too many open files" })'),
        ConnectionError(errno.EMFILE, "Cannot connect"),
    ],
)
def test_too_many_open_files_is_no_outage(dataset, monkeypatch, impatient, error):
    calls = itertools.count()

    def fail(action, path):
        if action == "open":
            next(calls)
            raise error

    monkeypatch.setattr(Plain, "happened", staticmethod(fail))
    with pytest.raises(daskload.DatasetError, match="ulimit -n"):
        daskload.open_dataset(f"plain://{dataset.url}")
    assert next(calls) == 1


@pytest.mark.parametrize("repository", ["lab/rows", "lab/rows@refs/convert/parquet"])
def test_an_epoch_makes_no_call_of_the_hubs_api(tmp_path, repository):
    files = [tmp_path / f"train/{number}.parquet" for number in range(20)]
    write_numbered_files(files)
    with hub(tmp_path) as server:
        url = f"hf://datasets/{repository}/train"
        rows = daskload.open_parquet(url, columns=["x"], storage_options=server.options)
        n_calls = len(server.api_calls)
        assert epoch(rows) == list(range(20))
        assert dense(rows) == [[number] for number in range(1, 21)]
        assert len(server.api_calls) == n_calls < 20
        shutil.copy(files[0], files[1])
        with pytest.raises(daskload.DatasetError, match="changed after the table was opened"):
            epoch(rows)


def test_a_stored_dataset_on_the_hub(dataset, source, tmp_path):
    shutil.copytree(dataset.url, tmp_path / "data")
    with hub(tmp_path) as server:
        url, options = "hf://datasets/lab/rows", server.options
        source.assert_stored_in(daskload.open_dataset(f"{url}/data", storage_options=options))
        assert not server.api_calls
        with pytest.raises(daskload.DatasetError, match="absent"):
            daskload.open_dataset(f"{url}/absent", storage_options=options)
        # Earlier releases took a source's version from a listing, and reruns compare it.
        listed = list(Location.parse(f"{url}/data", options).walk())
        assert [entry.location.stamp() for entry in listed] == [entry.stamp for entry in listed]


class GetObjectAlone(Files):
    """S3 for someone who may not list, and so is also denied whatever is missing."""

    def do_GET(self):
        if (self.server.root / unquote(self.path).lstrip("/")).is_file():
            return super().do_GET()
        return self.reply(403, b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>")

    do_HEAD = do_GET


def test_an_s3_file_needs_only_get_object(source, tmp_path):
    write_numbered_files([tmp_path / "bucket/day=1/t.parquet"])
    shutil.copy(source.features_path, tmp_path / "bucket")
    with serving(GetObjectAlone, tmp_path) as server:
        options = {"endpoint_url": f"http://{server.address}"}
        rows = daskload.convert("s3://bucket/X.mtx", tmp_path / "out", source_options=options)
        assert_same(rows.to_scipy()[0], source.features)
        url = "s3://bucket/day=1/t.parquet"
        assert dense(daskload.open_parquet(url, columns=["x"], storage_options=options)) == [[1]]
        with pytest.raises(daskload.InputError, match="permission denied"):
            daskload.convert("s3://bucket/day=1", tmp_path / "other", source_options=options)


class AzureBlobFileSystem(type(fsspec.filesystem("memory"))):
    """As in adlfs, `cp_file` only starts a copy, which needs its source until the second look."""

    protocol, loop = "blobs", property(lambda _: get_loop())
    service_client = property(lambda self: self)
    copies = failures = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("blobs://"))

    def split_path(self, path):
        return "container", path, None

    def cp_file(self, path, target):
        self.pipe_file(target, b"")
        self.copies[target] = self._copying(path, target)

    def _copying(self, path, target):
        yield "pending"
        if next(self.failures) or not self.exists(path):
            yield from itertools.repeat("failed")
        self.pipe_file(target, self.cat_file(path))

    def get_blob_client(self, container, blob):
        async def properties():
            self.info(blob)
            status = next(self.copies[blob], "success") if blob in self.copies else None
            return SimpleNamespace(copy=SimpleNamespace(status=status, status_description="500"))

        return SimpleNamespace(get_blob_properties=properties)


@pytest.mark.parametrize("n_failures", [0, 1])
def test_a_move_on_azure_waits_for_its_copy(dataset, source, tmp_path, monkeypatch, n_failures):
    failures = itertools.chain([True] * n_failures, itertools.repeat(False))
    monkeypatch.setitem(_registry, "blobs", AzureBlobFileSystem)
    monkeypatch.setattr(AzureBlobFileSystem, "copies", {})
    monkeypatch.setattr(AzureBlobFileSystem, "failures", failures)
    daskload.export(dataset, f"blobs://{tmp_path.name}", "mtx")
    AzureBlobFileSystem().get_file(f"{tmp_path.name}/features.mtx", str(tmp_path / "X.mtx"))
    assert_same(read_mtx(tmp_path / "X.mtx"), source.features)


class GCSFileSystem(Plain):
    """As in gcsfs, `isdir` takes any error for a no."""

    protocol = "buckets"


@pytest.mark.parametrize("error", [ConnectionResetError(), OSError("Forbidden: no access")])
def test_an_error_does_not_hide_a_folder_on_google_storage(tmp_path, monkeypatch, error):
    """A stream's log, were it overlooked, would let the files of failed batches in."""
    write_numbered_files([tmp_path / "part-0.parquet", tmp_path / "part-1.parquet"])
    (tmp_path / "_spark_metadata").mkdir()
    (tmp_path / "_spark_metadata/0").write_text('v1\n{"path":"t/part-0.parquet"}')
    errors = [error]

    def info(fs, path, **keywords):
        if path.endswith("_spark_metadata") and errors:
            raise errors.pop()
        return Plain.info(fs, path)

    monkeypatch.setitem(_registry, "buckets", GCSFileSystem)
    monkeypatch.setattr(GCSFileSystem, "info", info)
    monkeypatch.setattr(GCSFileSystem, "ls", lambda fs, path, **_: Plain().ls(path))
    if isinstance(error, ConnectionError):
        assert dense(daskload.open_parquet(f"buckets://{tmp_path}", columns=["x"])) == [[1]]
    else:
        with pytest.raises(daskload.InputError, match="permission denied"):
            daskload.open_parquet(f"buckets://{tmp_path}", columns=["x"])
    assert not errors
