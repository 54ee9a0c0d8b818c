"""Storage that fails for a while is waited for. It costs no finished work, and is never damage."""

import itertools
import os
import signal
import ssl
import subprocess
import sys
import time
from email.utils import formatdate

import anndata
import pytest
import requests
from botocore.exceptions import ClientError, EndpointConnectionError
from filesystems import Plain
from helpers import SMALL, assert_same, flat, parts_of, row_ids, wait_until
from s3fs.errors import translate_boto_error
from servers import WebHdfs, serving

import daskload

pytestmark = pytest.mark.integration

ROOT_FILES = ("zarr.json", ".zgroup")


def convert(web, dest):
    return daskload.convert(f"http://{web.address}/X.mtx", dest, scheduler="synchronous", **SMALL)


def receipts(folder):
    return {path.name for path in folder.rglob("parse-*.json")}


@pytest.mark.slow
def test_a_conversion_rides_out_an_outage_late_in_parsing(web, source, tmp_path, caplog):
    failures = []

    def for_ten_seconds(path):
        if len(receipts(tmp_path)) >= 3 and (not failures or time.monotonic() < failures[0] + 10):
            failures.append(time.monotonic())
            return 503
        return None

    web.fault = for_ten_seconds
    assert_same(convert(web, tmp_path / "out").to_scipy()[0], source.features)
    assert len(failures) > 1
    assert "X.mtx: 503" in caplog.text


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(web, as_date):
    web.retry_after = formatdate(time.time() + 3, usegmt=True) if as_date else 2
    times = []
    web.fault = lambda path: times.append(time.monotonic()) or (429 if len(times) == 1 else None)
    daskload.open_dataset(f"http://{web.address}/data")
    assert times[1] - times[0] > 1


def test_a_server_that_asks_for_an_hour_is_not_waited_for(web):
    web.retry_after, web.fault = 3600, lambda path: 503
    with pytest.raises(daskload.DatasetError, match="asks for 3600 s"):
        daskload.open_dataset(f"http://{web.address}/data")
    assert len(web.requests) == 1


@pytest.mark.parametrize("fault", [503, 403, "silence"])
def test_finished_work_outlasts_an_outage(web, source, tmp_path, impatient, written, fault):
    web.fault = lambda path: fault if len(receipts(tmp_path)) >= 3 else None
    with pytest.raises(daskload.DaskloadError, match=r"X\.mtx") as caught:
        convert(web, tmp_path / "out")
    assert isinstance(caught.value, daskload.InputError) == (fault == 403)
    finished, web.fault = receipts(tmp_path), lambda path: None
    written.clear()
    assert_same(convert(web, tmp_path / "out").to_scipy()[0], source.features)
    assert len(finished) == 3
    assert not finished & set(written)


def test_finished_parts_outlast_an_outage(web, dataset, tmp_path, impatient, written, monkeypatch):
    def transform():
        return daskload.transform(url, tmp_path / "out", [], scheduler="synchronous")

    monkeypatch.setattr("daskload.jobs.transform.job._PART_BYTES", 9000)
    url = f"http://{web.address}/data"
    web.fault = lambda path: 503 if sum("part-" in name for name in written) >= 2 else None
    with pytest.raises(daskload.DatasetError, match="503"):
        transform()
    web.fault = lambda path: None
    assert len(parts_of(transform())) == sum("part-" in name for name in written) > 2


@pytest.mark.parametrize("fault", ["cut", "garble", "drop"])
def test_bytes_spoilt_on_their_way_are_fetched_again(web, source, fault):
    seen = set()
    web.fault = lambda path: None if path in seen else seen.add(path) or fault
    source.assert_stored_in(daskload.open_dataset(f"http://{web.address}/data"))


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
def test_a_zarr_chunk_cut_short_is_fetched_again(web, source, tmp_path):
    anndata.AnnData(source.features).write_zarr(web.root / "cells.zarr")
    root = next(path.name for path in web.root.glob("cells.zarr/*") if path.name in ROOT_FILES)
    asked = []
    web.fault = lambda path: (
        "cut"
        if asked.append(path) or (asked.count(path) <= 2 and "/X/data/" in path and path[-1] == "0")
        else None
    )
    url = f"http://{web.address}/cells.zarr/{root}"
    assert_same(
        daskload.convert(url, tmp_path / "out", format="anndata").to_scipy()[0], source.features
    )


@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[::-1]])
def test_a_spoilt_copy_in_an_addresss_cache_is_a_miss(web, source, tmp_path, damage):
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    rows = daskload.open_dataset(f"simplecache::http://{web.address}/data", storage_options=options)
    rows.to_scipy()
    for copy in (copies := list(tmp_path.glob("cache/*"))):
        copy.write_bytes(damage(copy.read_bytes()))
    source.assert_stored_in(rows)
    assert copies


@pytest.mark.parametrize("name", ["_manifest", "part-"])
@pytest.mark.parametrize("fault", ["cut", "drop", "silence", 500])
def test_an_outage_is_not_called_damage(web, impatient, name, fault):
    web.fault = lambda path: fault if name in path else None
    with pytest.raises(daskload.DatasetError, match=f"{name}.*try again") as caught:
        daskload.open_dataset(f"http://{web.address}/data").take([0])
    assert not {"damaged", "Restore", "overwrite=True."} & set(str(caught.value).split())


@pytest.mark.parametrize("name", ["_manifest.json", "part-*00.parquet"])
@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[:50] + data[:49:-1]])
def test_damage_on_a_server_is_damage(web, name, damage):
    (path,) = web.root.glob(f"data/{name}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(daskload.DatasetError, match=f"{path.name}.*Restore"):
        daskload.open_dataset(f"http://{web.address}/data").to_scipy()


def test_a_datanodes_error_is_not_taken_for_the_file(source, tmp_path):
    seen = set()
    with serving(WebHdfs, tmp_path) as server:
        url, coarse = f"webhdfs://{server.address}", {"part_bytes": 10**6, "row_group_bytes": 10**6}
        for job in (
            lambda: source.convert(f"{url}/data", **coarse),
            lambda: source.assert_stored_in(daskload.open_dataset(f"{url}/data")),
            lambda: daskload.export(f"{url}/data", f"{url}/export", "mtx"),
        ):
            seen.clear()
            server.fault = lambda path: (
                None if ".tmp" in path or path in seen else seen.add(path) or 500
            )
            job()
            assert seen
    exported = tmp_path / "export/features.mtx"
    assert_same(daskload.convert(exported, tmp_path / "back").to_scipy()[0], source.features)


def http_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(f"{status} Error", response=response)


def s3_error(code, status):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(answer, "GetObject"))


def hadoop_error(name):
    return RuntimeError(f'RPCError("org.apache.hadoop.{name}", "no\\n\\tat a.java.Trace")')


def caused(error, cause):
    error.__cause__ = cause
    return error


LASTING = [
    http_error(401),
    OSError("Forbidden: bucket/X.mtx\nno access"),
    s3_error("AccessDenied", 403),
    s3_error("PermanentRedirect", 301),
    hadoop_error("security.AccessControlException"),
    caused(ConnectionError("no"), ssl.SSLCertVerificationError()),
    AttributeError("no readinto"),
    TypeError("bad operand"),
]
PASSING = [
    http_error(502),
    requests.ConnectTimeout(),
    s3_error("SlowDown", 503),
    s3_error("RequestTimeout", 400),
    EndpointConnectionError(endpoint_url="nowhere"),
    hadoop_error("hdfs.server.namenode.SafeModeException"),
    OSError(255, "Opening HDFS file failed"),
    OSError(30, "Read-only file system"),  # libhdfs, in safe mode
    ConnectionRefusedError(),
]


@pytest.mark.parametrize("moment", ["connect", "open"])
@pytest.mark.parametrize("error", LASTING + PASSING, ids=repr)
def test_only_what_may_pass_is_tried_again(dataset, monkeypatch, error, moment):
    calls = itertools.count()

    def fail_once(action, path):
        if action == moment and next(calls) == 0:
            raise error

    monkeypatch.setattr(Plain, "happened", staticmethod(fail_once))
    if error in PASSING:
        assert len(daskload.open_dataset(f"plain://{dataset.url}")) == 1000
    else:
        with pytest.raises(daskload.DatasetError, match="Cannot") as caught:
            daskload.open_dataset(f"plain://{dataset.url}")
        assert (next(calls), "Trace" in str(caught.value)) == (1, False)


@pytest.mark.timeout(60)
def test_a_client_without_timeouts_is_given_up_on(dataset, impatient, monkeypatch, caplog):
    calls = itertools.count()

    def hang_once(action, path):
        if action == "open" and path.endswith(".parquet") and next(calls) == 0:
            time.sleep(100)

    monkeypatch.setattr(Plain, "happened", staticmethod(hang_once))
    assert sorted(flat(row_ids(daskload.batches(f"plain://{dataset.url}", 99)))) == list(
        range(1000)
    )
    assert "no answer in" in caplog.text


WAITING = {
    "a loader": "list(daskload.batches(url + 'data', 10))",
    "verify": "daskload.open_dataset(url + 'data').verify()",
    "a job on threads": "daskload.transform(url + 'data', 'out', [])",
    "a job on processes": "daskload.transform(url + 'data', 'out', [], scheduler='processes')",
}


@pytest.mark.parametrize("name", WAITING)
@pytest.mark.slow
def test_ctrl_c_ends_a_wait_for_a_silent_server(web, tmp_path, name):
    web.fault = lambda path: "silence" if "part-" in path else None
    code = f"import daskload; url = 'http://{web.address}/'; {WAITING[name]}"
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE
    ) as job:
        try:
            wait_until(lambda: any("part-" in path for path in web.requests))
            job.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert os.listdir(tmp_path) == ["www"]
