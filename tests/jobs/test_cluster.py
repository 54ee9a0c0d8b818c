"""A real `distributed` cluster: dying workers, the probe, and sizes that follow memory."""

import gc
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import dask
import fsspec
import pytest
from distributed import WorkerPlugin
from helpers import stored_order, wait_until

import daskload
from daskload.core.arrays import GIB, MIB
from daskload.jobs.convert.job import passes_and_parts
from daskload.jobs.runner.runner import Task, running
from daskload.jobs.sort.plan import MAX_FAN_OUT, TASK_MEMORY_FACTOR, Grid, Sizes


@pytest.fixture(scope="module", autouse=True)
def _keep_restarting_workers():
    """Else the timer of one test's death closes that worker for good, if the next has it down."""
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        yield


@pytest.mark.integration
@pytest.mark.parametrize("word", ["parse-", "part-"])
def test_a_worker_killed_in_either_pass(source, dataset, client, tmp_path, word):
    marker = str(tmp_path / "killed")

    class DieOnce(WorkerPlugin):
        def setup(self, worker):
            from daskload.storage.location import Location

            write = Location.write

            def write_then_die(file, *pieces):
                write(file, *pieces)
                if word in file.name and not os.path.exists(marker):
                    os.makedirs(marker, exist_ok=True)
                    os.kill(os.getpid(), 9)

            Location.write = write_then_die

    client.register_plugin(DieOnce(), name=word)
    stored = source.convert(tmp_path / "out", scheduler=client)
    assert os.path.exists(marker)
    stored.verify()
    source.assert_stored_in(stored)
    assert stored_order(stored) == stored_order(dataset)
    client.wait_for_workers(2)


@pytest.mark.integration
@pytest.mark.parametrize("format", ["mtx", "zarr"])
def test_an_export_is_the_same_as_on_one_machine(dataset, client, tmp_path, format):
    here = daskload.export(dataset, tmp_path / "here", format)
    there = daskload.export(dataset, tmp_path / "there", format, scheduler=client)
    assert [Path(file).read_bytes() for file in there] == [Path(file).read_bytes() for file in here]


@pytest.mark.integration
def test_the_active_client_runs_named_stages_without_torch(source, client, tmp_path):
    from distributed import get_task_stream

    with client.as_current(), get_task_stream(client) as stream:
        source.convert(tmp_path, part_bytes=5000, range_bytes=10**5)
    assert {task["key"][0].rpartition("-")[0] for task in stream.data} == {"parse", "assemble"}
    assert not any(client.run(lambda: "torch" in sys.modules).values())


@pytest.mark.integration
@pytest.mark.parametrize("place", ["a source", "the destination", "scratch"])
def test_the_probe_names_what_workers_cannot_see(source, client, tmp_path, place):
    fsspec.filesystem("memory").pipe("/X.mtx", source.features_path.read_bytes())
    path = "memory://X.mtx" if place == "a source" else source.features_path
    dest = "memory://out" if place == "the destination" else tmp_path / "out"
    scratch = "memory://scratch" if place == "scratch" else None
    for scheduler in (client, "processes"):
        with pytest.raises(daskload.DaskloadError, match=f"cannot see {place}"):
            daskload.convert(path, dest, scratch=scratch, scheduler=scheduler)
    assert not (tmp_path / "out").exists()


@pytest.mark.integration
def test_the_probe_refuses_another_daskload(source, client, tmp_path):
    def claim(version):
        from daskload.core import version as module

        module.__version__ = version
        module.build.cache_clear()

    client.run(claim, "0.0.1")
    try:
        with pytest.raises(daskload.DaskloadError, match=r"has daskload 0\.0\.1.*Install the same"):
            source.convert(tmp_path / "out", scheduler=client)
    finally:
        client.run(claim, daskload.__version__)


@pytest.mark.parametrize("n_bytes", [10**6, 10**9, 10**12, 10**13])
@pytest.mark.parametrize("memory", [100 * MIB, GIB, 8 * GIB])
def test_tasks_fit_their_memory_and_the_fan_out_is_capped(n_bytes, memory):
    sizes, n_rows = Sizes.choose(n_bytes, memory, None, None), n_bytes // 1250
    assert TASK_MEMORY_FACTOR * sizes.part_bytes <= memory / 2
    assert len(Grid.over(range(n_rows), sizes.fan_out).edges) <= MAX_FAN_OUT + 1
    _, n_parts = passes_and_parts(n_rows, 800 * n_rows, sizes)
    assert n_parts * sizes.part_bytes >= 800 * n_rows


@pytest.mark.integration
def test_a_failure_waits_for_tasks_that_are_still_running(client, tmp_path):
    def slow():
        (tmp_path / "started").touch()
        time.sleep(1)
        (tmp_path / "ended").touch()

    def failing():
        for _ in range(500):
            time.sleep(0 if (tmp_path / "started").exists() else 0.01)
        raise daskload.InputError("bad")

    with (
        pytest.raises(daskload.InputError),
        running(client, "job", progress=False) as runner,
        runner.stopping(lambda: None),
    ):
        runner.run("stage", [Task(slow, 1), Task(failing, 1)])
    assert (tmp_path / "ended").exists()


@pytest.mark.timeout(120)
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
@pytest.mark.slow
def test_a_worker_that_dies_or_freezes_during_the_probe(
    source, client, tmp_path, monkeypatch, fate
):
    def fail_when_probed():
        from daskload.core import version

        version.build = lambda: os.kill(os.getpid(), getattr(signal, fate))
        return os.getpid()

    monkeypatch.setattr("daskload.jobs.runner.cluster._ANSWER_SECONDS", 8, raising=False)
    wait_until(lambda: len(client.nthreads()) == 2)
    client.run(lambda: __import__("daskload.jobs.runner.cluster") and None)
    (victim,) = client.run(fail_when_probed, workers=list(client.nthreads())[:1]).values()
    try:
        source.assert_stored_in(source.convert(tmp_path, scheduler=client))
    finally:
        with suppress(ProcessLookupError):
            os.kill(victim, signal.SIGKILL)
        wait_until(
            lambda: (
                victim not in (pids := client.run(os.getpid, on_error="ignore").values())
                and len(pids) == 2
            )
        )


@pytest.mark.integration
def test_a_task_pauses_the_collector_where_the_profiler_could_deadlock(client):
    with running(client, "a job", progress=False) as runner:
        [was_enabled] = runner.run("look", [Task(gc.isenabled, 1)])
    assert was_enabled == (sys.version_info >= (3, 11, 9))
    assert all(client.run(gc.isenabled).values())
