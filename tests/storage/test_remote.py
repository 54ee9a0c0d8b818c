"""Sources, scratch, destinations and loading over HTTP, WebHDFS and S3."""

import itertools
import json
import logging
import shutil
import subprocess
import sys
import traceback
from contextlib import ExitStack

import pytest
import torch
from helpers import SMALL, flat, free_port, parts_of, row_ids, snapshot, stored_order
from servers import WebHdfs, serving

import daskload
from daskload.storage.location import Location
from daskload.torch import Loader, SparseIterableDataset

pytestmark = pytest.mark.integration

SECRET = "s3cr3t-value"


def convert_from(web, dest):
    url = f"http://user:{SECRET}@{web.address}/{{}}?signature={SECRET}"
    return daskload.convert(url.format("X.mtx"), dest, labels=url.format("Y.mtx.gz"), **SMALL)


def test_loading_makes_one_request_a_row_group_and_several_at_once(web, dataset):
    web.delay = 0.05
    assert row_ids(Loader(f"http://{web.address}/data", 100)) == row_ids(Loader(dataset, 100))
    manifest = json.loads((web.root / "data/_manifest.json").read_text())
    assert len(web.requests) == 1 + sum(len(part["row_groups"]) for part in manifest["parts"])
    assert web.most_in_flight > 4


def test_forked_workers_reopen_the_connection(web):
    remote = daskload.open_dataset(f"http://{web.address}/data")
    remote.verify()
    loader = torch.utils.data.DataLoader(SparseIterableDataset(remote, 100), None, num_workers=2)
    assert sorted(flat(row_ids(loader))) == list(range(1000))


def test_passing_failures_are_retried(web, source, tmp_path):
    faults = itertools.cycle([500, None, None, "drop", None, None, 503, None, None, None, None])
    web.fault = lambda path: next(faults)
    source.assert_stored_in(daskload.open_dataset(f"http://{web.address}/data"))
    source.assert_stored_in(convert_from(web, tmp_path / "out"))
    assert SECRET not in (tmp_path / "out/_manifest.json").read_text()


@pytest.mark.parametrize("status", [500, 403, 404])
def test_lasting_failures_are_named_without_credentials(web, dataset, tmp_path, impatient, status):
    remote, part = (
        daskload.open_dataset(f"http://user:{SECRET}@{web.address}/data"),
        parts_of(dataset)[1],
    )
    web.fault = lambda path: status if path.endswith((part.name, "X.mtx")) else None
    attempts = [(daskload.DatasetError, part.name, lambda: list(Loader(remote, 10)))]
    attempts += [(daskload.InputError, "X.mtx", lambda: convert_from(web, tmp_path / "out"))]
    for error, name, attempt in attempts:
        with pytest.raises(
            error, match=f"{name}.*{'no such' if status == 404 else status}"
        ) as caught:
            attempt()
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(remote)


def test_a_server_that_ignores_range_is_an_error(web, tmp_path):
    web.honours_ranges = False
    with pytest.raises(daskload.DatasetError, match="ignores Range"):
        list(Loader(f"http://{web.address}/data", 10))
    with pytest.raises(daskload.InputError, match="ignores Range"):
        convert_from(web, tmp_path / "out")


def test_webhdfs(source, tmp_path):
    shutil.copy(source.features_path, tmp_path)
    with serving(WebHdfs, tmp_path) as server:
        root = f"webhdfs://{server.address}"
        remote = source._replace(features_path=f"{root}/X.mtx")
        for seed in (0, 1):
            keywords = {
                "scratch": f"{root}/tmp",
                "seed": seed,
                "range_bytes": 10**5,
                "part_bytes": 10**5,
            }
            remote.convert(f"{root}/out", overwrite=True, **keywords)
            opened = daskload.open_dataset(f"{root}/out")
            opened.verify()
            source.assert_stored_in(opened)
    assert snapshot(tmp_path / "tmp") == {}


def test_a_server_that_compresses(web, source, tmp_path):
    web.compresses = True
    source.assert_stored_in(daskload.open_dataset(f"http://{web.address}/data"))
    source.assert_stored_in(convert_from(web, tmp_path / "out"))


def test_zarr_goes_to_webhdfs_and_comes_back_with_its_user(source, tmp_path):
    class ForOneUser(WebHdfs):
        def do_GET(self):
            return super().do_GET() if "user.name=ada" in self.path else self.reply(401)

    stored = source.convert(tmp_path / "in", shuffle=False)
    with serving(ForOneUser, tmp_path) as server:
        daskload.export(stored, url := f"webhdfs://ada@{server.address}/cells.zarr", "zarr")
        source.assert_stored_in(
            daskload.convert(url, tmp_path / "out", label_columns="obsm/labels")
        )


@pytest.fixture(scope="module")
def s3(source):
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    options = {"key": "testing", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
    fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
    fs.mkdir("bucket")
    fs.put([str(source.features_path), str(source.labels_path)], "bucket/in/")
    remote = source._replace(
        features_path="s3://bucket/in/X*.mtx", labels_path="s3://bucket/in/Y.mtx"
    )
    yield fs, remote, {"storage_options": options, "source_options": options}
    server.stop()


@pytest.mark.parametrize("format", ["mtx", "zarr"])
@pytest.mark.slow
def test_exporting_to_s3_and_converting_from_it(s3, dataset, source, tmp_path, format):
    _, _, credentials = s3
    dest, options = f"s3://bucket/{format}", credentials["storage_options"]
    for rows in (dataset.select([1]), source.convert(tmp_path / "in", shuffle=False)):
        files = daskload.export(rows, dest, format, overwrite=True, storage_options=options)
    path, told = (
        (files[0], {"labels": files[1]})
        if format == "mtx"
        else (dest, {"label_columns": "obsm/labels"})
    )
    source.assert_stored_in(
        daskload.convert(path, tmp_path / "back", source_options=options, **told)
    )


def test_a_missing_bucket_is_named(s3, source):
    with pytest.raises(daskload.DaskloadError, match=r"s3://absent/.*no such bucket"):
        source.convert("s3://absent/data", storage_options=s3[2]["storage_options"])


def test_a_later_writer_on_s3_stops_the_earlier_one(s3, monkeypatch):
    from daskload.jobs.convert import parts

    fs, remote, credentials = s3
    write_part = parts.write_part

    def overtaken(*arguments, **keywords):
        monkeypatch.undo()
        remote.convert("s3://bucket/contested", seed=1, **credentials)
        return write_part(*arguments, **keywords)

    monkeypatch.setattr(parts, "write_part", overtaken)
    with pytest.raises(daskload.DatasetError, match="another writer"):
        remote.convert("s3://bucket/contested", scheduler="synchronous", **credentials)
    winner = daskload.open_dataset(
        "s3://bucket/contested", storage_options=credentials["storage_options"]
    )
    winner.verify()
    remote.assert_stored_in(winner)
    assert all("/part-" in name or "_manifest" in name for name in fs.find("bucket/contested"))


@pytest.mark.slow
def test_a_scheduler_and_two_workers_as_processes_against_s3(s3, dataset, tmp_path):
    from distributed import Client

    fs, remote, credentials = s3
    address, log = f"tcp://127.0.0.1:{free_port()}", tmp_path / "log"
    loopback = ["--dashboard-address", "127.0.0.1:0", "--host"]
    commands = [["scheduler", "--preload", "daskload.dashboard", *loopback, address]]
    commands += [["worker", address, "--nthreads", "1", "--no-nanny", *loopback, "127.0.0.1"]] * 2
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *command], stderr=output, cwd=tmp_path
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        client = stack.enter_context(Client(address, set_as_default=False, timeout=120))
        client.wait_for_workers(2)
        stored = remote.convert("s3://bucket/out", scheduler=address, **credentials)
        assert not any(client.run(lambda: "torch" in __import__("sys").modules).values())
        history = str(
            client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.transition_log))
        )
        assert "assemble-" in history
        assert SECRET not in history + str(client.get_events()) + log.read_text()
    assert SECRET.encode() not in fs.cat("bucket/out/_manifest.json")
    fs.get("bucket/out/", f"{tmp_path}/copy/", recursive=True)
    assert stored_order(daskload.open_dataset(tmp_path / "copy")) == stored_order(dataset)
    assert not [name for name in fs.find("bucket/out") if "_daskload" in name]

    model, losses = torch.nn.Linear(stored.n_features, stored.n_labels), []
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for batch in Loader(stored, 50):
        remote.assert_holds(batch)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            model(batch.features), batch.dense_labels()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"http://user:{SECRET}/x@127.0.0.1:1/d?{SECRET}", "http://127.0.0.1:1/d/part"),
        ("http://127.0.0.1:1/a@b", "http://127.0.0.1:1/a@b/part"),
        ("webhdfs://user@127.0.0.1:1/d", "webhdfs://127.0.0.1:1/d/part"),
    ],
)
def test_addresses_are_shown_whole_but_for_credentials(url, shown):
    assert str(Location.parse(url) / "part") == shown
