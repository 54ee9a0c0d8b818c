"""One suite for every kind of storage. `make storage` runs it."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anndata
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from field_tables import FieldTable
from helpers import (
    assert_same,
    flat,
    python,
    row_ids,
    script,
    signalled,
    snapshot,
    wait_until,
)
from servers import Forward, serving
from tagged import TEXT, documents
from torch.utils.data import DataLoader

import daskload
from daskload.storage.location import Location
from daskload.torch import Loader, SparseIterableDataset, Tagger, sparse_bce_with_logits

SIZES = {"range_bytes": 50_000, "part_bytes": 60_000, "row_group_bytes": 10_000}


@pytest.fixture
def remote(storage, source):
    paths = source.features_path, source.labels_path
    features, labels = (storage.put(f"in/{path.name}", path.read_bytes()) for path in paths)
    return source._replace(features_path=features, labels_path=labels)


def assert_alone_and_whole(storage, source, folder):
    dataset = daskload.open_dataset(f"{storage.url}/out")
    dataset.verify()
    source.assert_stored_in(dataset)
    own = "part-", "_steps-", "_provenance-"
    others = {name for name in storage.files("out") if not name.startswith(own)}
    assert others == {"_manifest.json"}
    assert sorted(pd.read_parquet(storage.get("out", folder)).row_id) == list(range(1000))


def test_convert_and_rerun(storage, remote, tmp_path, written, capfd):
    globbed = remote._replace(features_path=f"{storage.url}/in/X*.mtx")
    globbed.convert(f"{storage.url}/out", scratch=f"{storage.url}/scratch", **SIZES)
    assert_alone_and_whole(storage, remote, tmp_path)
    assert not storage.files("scratch")
    written.clear()
    remote.convert(f"{storage.url}/out", **SIZES)
    assert not written
    assert "Exception" not in capfd.readouterr().err  # as Java's traces are
    storage.put("in/X.mtx", storage.fs.cat_file(storage.path("in/X.mtx")) + b"\n")
    with pytest.raises(daskload.DatasetError, match="has changed since"):
        remote.convert(f"{storage.url}/out", **SIZES)


def test_convert_and_transform_on_a_cluster(storage, remote, tmp_path):
    flags = ["--workers", 2, "--labels", remote.labels_path, "--part-bytes", "60kB"]
    python("-m", "daskload", "convert", remote.features_path, f"{storage.url}/first", *flags)
    daskload.transform(f"{storage.url}/first", f"{storage.url}/out", [], scheduler="processes")
    assert_alone_and_whole(storage, remote, tmp_path)


def test_fields_are_converted_added_and_replaced(storage, tmp_path):
    table, url = FieldTable(200, ["uint64", "kind", "note é.x", "counts"]), f"{storage.url}/out"
    source = storage.put("in.parquet", (table.write(tmp_path / "in", 1) / "0.parquet").read_bytes())
    keywords = {"fields": table.specs, "scratch": f"{storage.url}/scratch"}
    dataset = daskload.convert(source, url, **table.keywords | keywords)
    for _ in range(2):
        table.assert_table(dataset.table(table.specs))
        dataset = daskload.add_fields(dataset, source, overwrite=True, **keywords)
    dataset.verify()
    for batch in Loader(url, 100, fields=table.specs):
        table.assert_batch(dataset.fields, batch)
    assert len(storage.files("out")) == 5  # the manifest, and of each write a part and categories
    assert not storage.files("scratch")


def test_an_encoder_is_saved_there_and_read_like(storage):
    url = storage.url
    daskload.convert(storage.put("train.csv", b"a,b\n1,2\n"), f"{url}/train")
    daskload.Encoder(f"{url}/train").save(f"{url}/model/encoder.bin")
    encoder = daskload.Encoder.load(f"{url}/model/encoder.bin")
    assert encoder([{"b": 4, "a": 3}]).features.toarray().tolist() == [[3, 4]]
    source = storage.put("test.csv", b"b,a\n4,3\n")
    for number, like in enumerate([f"{url}/train", f"{url}/model/encoder.bin"]):
        test = daskload.convert(source, f"{url}/test-{number}", like=like)
        assert test.to_scipy()[0].toarray().tolist() == [[3, 4]]


def test_a_tagger_is_trained_kept_and_used_there(storage, tmp_path):
    url, table = storage.url, documents(400, 8, 0)
    source = storage.put("train.csv", table.to_csv(index=False).encode())
    daskload.convert(source, f"{url}/train", **TEXT)
    for _ in range(2):  # the second replaces the first
        trained = Tagger.fit(f"{url}/train", epochs=10, checkpoint=f"{url}/model/checkpoint")
        trained.save(f"{url}/model/model.bin")
    tagger = Tagger.load(f"{url}/model/model.bin")
    assert tagger.evaluate(source)["precision@1"] > 0.9
    tagger.write_predictions(source, f"{url}/tags", 1)
    found = pd.read_parquet(storage.get("tags", tmp_path / "tags"))
    assert list(map(list, found["labels"])) == trained.predict(table, 1)[0]


def test_an_h5ad_file_is_written_there(storage, dataset, tmp_path):
    for rows in (dataset.select([1]), dataset):
        daskload.export(rows, f"{storage.url}/out/cells.h5ad", "h5ad", overwrite=True)
    cells = anndata.read_h5ad(storage.get("out", tmp_path / "copy") / "cells.h5ad")
    assert_same(cells.X, dataset.to_scipy()[0])


def test_odd_names(storage, source):
    dataset = source.convert(f"{storage.url}/run [1] é", **SIZES)
    source.assert_stored_in(daskload.open_dataset(f"{storage.url}/run [1] é"))
    (features, _) = daskload.export(dataset, f"{storage.url}/a b[1]", "mtx")
    back = daskload.convert(f"{storage.url}/a b[1]/f*.mtx", f"{storage.url}/back")
    assert features.endswith("/a b[1]/features.mtx")
    assert_same(back.to_scipy()[0], source.features)


def test_partitions_whose_names_start_alike(storage, tmp_path):
    tags = ["news", "news;sport", "news;sport;tennis"]
    for number, tag in enumerate(tags, 1):
        pd.DataFrame({"x": [number]}).to_parquet(tmp_path / "part.parquet")
        # Not `storage.put`, since fsspec's own methods take these folders for one.
        folder = Location.parse(storage.url) / f"t/tags={tag}"
        folder.make_folder()
        (folder / "part.parquet").write((tmp_path / "part.parquet").read_bytes())
    rows = daskload.open_parquet(f"{storage.url}/t", columns=["x"], fields=["tags"])
    numbers = rows.to_scipy()[0].toarray().ravel()
    found = zip(numbers, rows.table()["tags"].to_pylist(), strict=True)
    assert sorted(found) == list(enumerate(tags, 1))
    (Location.parse(storage.url) / "t").remove(recursive=True)


def test_loaders_leave_few_descriptors_and_threads(storage, source):
    dataset, process = source.convert(f"{storage.url}/out", **SIZES), psutil.Process()
    n_descriptors, n_threads = process.num_fds(), process.num_threads()
    for _ in range(5):
        for first, _ in zip(Loader(dataset, 100), Loader(dataset, 100, seed=1), strict=True):
            source.assert_holds(first)
    assert process.num_fds() - n_descriptors < 100
    assert process.num_threads() - n_threads < 40


def test_a_view_cannot_replace_its_own_dataset(storage, source, tmp_path):
    view = source.convert(f"{storage.url}/out", **SIZES).select([1, 2, 3])
    other_spelling = f"{storage.url}/out/".replace("s3://", "s3a://").replace(
        "127.0.0.1", "localhost"
    )
    with pytest.raises(daskload.DatasetError, match="would lose its other rows"):
        daskload.transform(view, other_spelling, [], overwrite=True)
    assert_alone_and_whole(storage, source, tmp_path)


READER = """
import os, sys, daskload
n_opens, ids = 0, set()
print(flush=True)
while not os.path.exists(sys.argv[2]):
    dataset, n_opens = daskload.open_dataset(sys.argv[1]), n_opens + 1
    assert len(dataset) == 1000
    ids.add(dataset._segment.id)
print(n_opens, len(ids))
"""


def test_every_open_succeeds_during_overwrites(storage, source, tmp_path, record_property):
    old = source.convert(url := f"{storage.url}/out", **SIZES)
    command = [sys.executable, "-c", READER, url, tmp_path / "stop"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reader:
        reader.stdout.readline()
        try:
            for seed in range(20):
                source.convert(url, overwrite=True, seed=seed, part_bytes=10**6, range_bytes=10**6)
        finally:
            (tmp_path / "stop").touch()
        report = reader.communicate()[0]
    assert reader.returncode == 0
    n_opens, n_versions = map(int, report.split())
    record_property("opens", n_opens)
    assert n_versions > 10
    with pytest.raises(daskload.DatasetError, match="was replaced"):
        old.to_scipy()
    assert_alone_and_whole(storage, source, tmp_path / "copy")


WITHOUT_A_MANIFEST = """
import os
from fsspec.implementations.arrow import HadoopFileSystem
def then_die(action):
    def act(fs, *paths):
        if paths[-1].endswith("/_manifest.json"):
            fs.fs.delete_file(paths[-1])
            os.kill(os.getpid(), 9)
        action(fs, *paths)
    return act
HadoopFileSystem.mv = then_die(HadoopFileSystem.mv)
HadoopFileSystem.rm_file = then_die(HadoopFileSystem.rm_file)
"""
KILLS = {
    "after a part": signalled("part-", 1),
    "after a move": signalled("part-", 1, method="move_to"),
    "without a manifest": WITHOUT_A_MANIFEST,
    "after the manifest": signalled("_manifest", 1),
    "while sweeping": signalled("part-", 1, method="remove"),
}


@pytest.mark.parametrize("moment", KILLS)
def test_a_kill_during_overwrite(storage, source, tmp_path, moment):
    if moment == "without a manifest" and storage.client != "libhdfs":
        pytest.skip("this client replaces it in one step")
    if moment == "after a move" and storage.client == "s3":
        pytest.skip("parts are written in their place")
    source.convert(url := f"{storage.url}/out", **SIZES)
    keywords = SIZES | {"overwrite": True, "seed": 1}
    done = python("-c", script(source, url, KILLS[moment], **keywords), check=False)
    assert done.returncode == -signal.SIGKILL
    source.assert_stored_in(daskload.open_dataset(url))
    source.convert(url, **keywords)
    assert_alone_and_whole(storage, source, tmp_path)


def test_ctrl_c_cleans_up(storage, source, tmp_path):
    source.convert(url := f"{storage.url}/out", **SIZES)
    code = script(source, url, signalled("part-", 1, "SIGINT"), **SIZES, overwrite=True)
    assert "KeyboardInterrupt" in python("-c", code, check=False).stderr
    assert_alone_and_whole(storage, source, tmp_path)


@pytest.mark.parametrize("seeds", [(0, 1), (1, 1)])
def test_two_writers(storage, source, tmp_path, seeds):
    def write(seed, delay):
        time.sleep(delay)
        try:
            source.convert(
                url, **SIZES, seed=seed, overwrite=True, scratch=f"{storage.url}/scratch"
            )
        except daskload.DaskloadError as error:
            return str(error)
        return None

    started = time.monotonic()
    source.convert(url := f"{storage.url}/out", **SIZES, scratch=f"{storage.url}/scratch")
    seconds, errors = time.monotonic() - started, []
    for share in np.linspace(0, 1, 6):  # the second comes at any stage of the first
        with ThreadPoolExecutor() as pool:
            errors += pool.map(write, seeds, [0, share * seconds])
        source.assert_stored_in(daskload.open_dataset(url))
    assert None in errors
    assert all("another writer" in error for error in filter(None, errors)), errors
    assert write(0, 0) is None
    assert_alone_and_whole(storage, source, tmp_path)


def test_loading_on_threads_and_in_workers(storage, source, tmp_path):
    local, dataset = (source.convert(dest, **SIZES) for dest in (tmp_path, f"{storage.url}/out"))
    assert row_ids(Loader(dataset, 100)) == row_ids(Loader(local, 100))
    rows = SparseIterableDataset(dataset, 100)
    for start in ("spawn", "fork"):
        workers = DataLoader(rows, None, num_workers=2, multiprocessing_context=start, timeout=90)
        if start == "fork" and storage.url.startswith("hdfs:"):
            with pytest.raises(daskload.DatasetError, match='multiprocessing_context="spawn"'):
                list(workers)
            continue
        for batch in (batches := list(workers)):
            source.assert_holds(batch)
        assert sorted(flat(row_ids(batches))) == list(range(1000))


@pytest.mark.parametrize("format", ["mtx", "svmlight", "xc", "zarr", "webdataset", "tfrecord"])
def test_an_export_equals_a_local_one(storage, dataset, tmp_path, format):
    for rows in (dataset.select([1]), dataset):
        daskload.export(rows, f"{storage.url}/out", format, overwrite=True)
    with pytest.raises(daskload.DatasetError, match="already holds"):
        daskload.export(dataset, f"{storage.url}/out", format)
    daskload.export(dataset, tmp_path / "local", format)
    assert snapshot(storage.get("out", tmp_path / "copy")) == snapshot(tmp_path / "local")


def test_files_larger_than_a_block(storage, tmp_path):
    matrix = np.random.default_rng(0).random((1500, 1000), np.float32)
    dataset = daskload.convert(matrix, f"{storage.url}/out")
    daskload.export(dataset, f"{storage.url}/text", "mtx")
    assert storage.fs.size(storage.path("text/features.mtx")) > 2**24
    back = daskload.convert(f"{storage.url}/text/features.mtx", tmp_path)
    assert_same(back.to_scipy()[0], matrix)


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
def test_a_zarr_source(storage, source, tmp_path):
    obs = pd.DataFrame({"kind": ["T", "B"] * 500}, index=[f"cell{n}" for n in range(1000)])
    anndata.AnnData(source.features, obs).write_zarr(tmp_path / "cells.zarr")
    for name, data in snapshot(tmp_path / "cells.zarr").items():
        if data is not True:
            storage.put(f"cells.zarr/{name}", data)
    for _ in range(2):
        cells = daskload.convert(
            f"{storage.url}/cells.zarr", tmp_path / "out", label_columns="kind"
        )
    assert_same(cells.to_scipy()[0], source.features)
    assert (cells.label_names, cells.row_names) == (["B", "T"], list(obs.index))


def test_a_truncated_part_is_damage(storage, source):
    dataset = source.convert(f"{storage.url}/out", **SIZES)
    storage.put(f"out/{max(storage.files('out'))}", b"PAR1" * 9)
    with pytest.raises(daskload.DatasetError, match=r"ends before byte.*Restore"):
        dataset.to_scipy()


def test_denied_permission(storage, remote, tmp_path):
    def as_a_stranger(*arguments):
        stranger = {"HADOOP_USER_NAME": "stranger", "AWS_SECRET_ACCESS_KEY": "not-the-secret"}
        arguments = [re.sub(r"(?<=webhdfs://)[^/@]*@", "stranger@", str(a)) for a in arguments]
        done = python("-m", "daskload", *arguments, env=os.environ | stranger, check=False)
        assert "Trying again" not in done.stderr
        return done.stderr

    remote.convert(url := f"{storage.url}/out", **SIZES)
    if storage.client == "webhdfs":
        storage.fs.chmod(storage.path(""), "700")
    elif storage.url.startswith("hdfs:"):
        import hdfs_native

        namenode = f"hdfs://{urlsplit(url).netloc}"
        hdfs_native.Client(namenode).set_permission(storage.path(""), 0o700)
    elif storage.client != "s3":
        pytest.skip("there is no known way to be denied")
    (tmp_path / "X.csv").write_text("1,2\n")
    assert "permission denied" in as_a_stranger("info", url)
    assert "permission denied" in as_a_stranger("convert", remote.features_path, tmp_path / "out")
    assert "permission denied" in as_a_stranger("convert", tmp_path / "X.csv", url, "--overwrite")
    assert_alone_and_whole(storage, remote, tmp_path / "copy")


def test_a_server_that_goes_away_for_a_while(storage, source, tmp_path, written, caplog):
    def interrupt():
        wait_until(lambda: any("part-" in name for name in written))
        relay.state = "down"
        try:
            wait_until(lambda: "Trying again" in caplog.text)
        finally:
            relay.state = "up"

    with storage.through_a_relay() as (relay, url, options), ThreadPoolExecutor() as pool:
        outage = pool.submit(interrupt)
        source.convert(f"{url}/out", storage_options=options, **SIZES)
        outage.result()
    assert_alone_and_whole(storage, source, tmp_path)


@pytest.mark.parametrize("state", ["down", "silent"])
def test_a_server_that_stays_away(storage, source, tmp_path, monkeypatch, state):
    with storage.through_a_relay() as (relay, url, options):
        if storage.client == "s3":  # whose own tries would take many minutes
            options["config_kwargs"] = {"read_timeout": 1, "retries": {"max_attempts": 0}}
        dataset = source.convert(f"{url}/out", storage_options=options, **SIZES)
        with monkeypatch.context() as patch:
            patch.setattr("daskload.storage.retries.PATIENCE_SECONDS", 1)
            patch.setattr("daskload.storage.retries.SILENCE_SECONDS", 1)
            patch.setattr("daskload.storage.retries._SLOWEST_BYTES_PER_SECOND", 10**7)
            relay.state = state
            for read in (
                dataset.to_scipy,
                lambda: daskload.open_dataset(f"{url}/out", storage_options=options),
            ):
                with pytest.raises(daskload.DatasetError, match="not answering"):
                    read()
        relay.state = "up"
        source.assert_stored_in(dataset)


def test_ctrl_c_ends_a_wait_for_a_silent_server(storage, source):
    source.convert(f"{storage.url}/out", **SIZES)
    with storage.through_a_relay() as (relay, url, options):
        code = f"""
import daskload
rows = daskload.open_dataset("{url}/out", storage_options={options})
input("opened\\n")
print("loading")
list(daskload.batches(rows, 10))
"""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-u", "-c", code], text=True, **pipes) as job:
            try:
                job.stdout.readline()
                relay.state = "silent"
                print(file=job.stdin, flush=True)
                job.stdout.readline()
                time.sleep(3)  # for it to reach the wait
                job.send_signal(signal.SIGINT)
                assert "KeyboardInterrupt" in job.communicate(timeout=30)[1]
            finally:
                job.kill()


def test_a_conversion_over_http_rides_out_half_a_minute_without_its_server(web, source, tmp_path):
    def interrupt():
        wait_until(lambda: len(list(tmp_path.rglob("parse-*.json"))) >= 3)
        relay.state = "down"
        time.sleep(30)
        is_unfinished, relay.state = not (tmp_path / "out/_manifest.json").exists(), "up"
        return is_unfinished

    web.delay = 0.05
    with serving(Forward, web.server_address) as relay, ThreadPoolExecutor() as pool:
        outage = pool.submit(interrupt)
        dataset = daskload.convert(
            f"http://{relay.address}/X.mtx", tmp_path / "out", range_bytes=9999
        )
        assert outage.result()
    assert_same(dataset.to_scipy()[0], source.features)


def test_training_in_place(storage, source, tmp_path):
    data = source.write_table(tmp_path / "t.parquet").read_bytes()
    storage.put("table/day=1/part-0.parquet", data)
    rows = source.open_in_place(f"{storage.url}/table")
    model, loader, losses = torch.nn.Linear(60, 12), Loader(rows, 100), []
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for batch in (batch for _ in range(3) for batch in loader):
        source.assert_holds(batch)
        optimizer.zero_grad()
        (loss := sparse_bce_with_logits(model(batch.features), batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])
    spawned = {"num_workers": 2, "multiprocessing_context": "spawn", "timeout": 90}
    workers = DataLoader(SparseIterableDataset(rows, 100), None, **spawned)
    assert sorted(flat(row_ids(workers))) == list(range(1000))
    assert len(storage.files("table")) == 1
    storage.put("table/day=1/part-0.parquet", data[:50] + b"?" + data[51:])
    with pytest.raises(daskload.DatasetError, match="changed after the table was opened"):
        list(loader)


def test_ranks_write_a_result_that_goes_back_in(storage, source, tmp_path):
    dataset = source.convert(tmp_path / "data")

    def write(rank, factor):
        ranks = {"rank": rank, "world_size": 3}
        with daskload.ResultWriter(f"{storage.url}/out", dataset, overwrite=True, **ranks) as out:
            for batch in daskload.batches(dataset, 100, **ranks):
                out.add(batch, score=factor * batch.row_ids)

    with ThreadPoolExecutor(3) as pool:
        for factor in (1, 2):
            list(pool.map(write, range(3), [factor] * 3))
    assert len(storage.files("out")) == 4
    scores = daskload.add_fields(dataset, f"{storage.url}/out").table()["score"]
    assert scores.to_pylist() == list(range(0, 2000, 2))
