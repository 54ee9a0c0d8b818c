"""The states of a job, as a real scheduler has them. `make browser` tests the page."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
from distributed import Client
from helpers import free_port, wait_until
from servers import Forward, serving
from watched import (
    OwnScheduler,
    convert_with,
    job_named,
    listed,
    page_of,
    run_empty,
    slow_job,
    slow_program,
    tell_of_job,
)

import daskload
from daskload import steps
from daskload.dashboard import record
from daskload.jobs.runner import connection
from daskload.jobs.runner.progress import Stage
from daskload.jobs.runner.runner import Task, running

pytestmark = pytest.mark.integration


@pytest.fixture
def page(client, monkeypatch):
    monkeypatch.setattr(record, "GONE_SECONDS", 2)
    monkeypatch.setattr(record, "STALLED_SECONDS", 1)
    return page_of(client)


@pytest.mark.slow
def test_a_busy_client_is_alive_and_a_killed_one_is_gone(client, page, tmp_path):
    with slow_program(client.scheduler.address, "doomed", tmp_path) as program:
        job_named(page, "doomed", state="running")
        program.send_signal(signal.SIGSTOP)
        wait_until(lambda: (job_named(page, "doomed")["stalled_seconds"] or 0) > 3)
        assert job_named(page, "doomed")["state"] == "running"
        program.kill()
        assert "Run it again" in job_named(page, "doomed", state="lost")["error"]
        wait_until((tmp_path / "gate-ended").exists)


def test_a_job_outlives_a_broken_connection(client, page, tmp_path):
    host, port = client.scheduler.address.removeprefix("tcp://").split(":")
    with (
        serving(Forward, (host, int(port))) as relay,
        slow_job(f"tcp://{relay.address}", "cut off", tmp_path) as job,
    ):
        wait_until((tmp_path / "gate-started").exists)
        relay.state = "down"
        job_named(page, "cut off", state="lost")
        relay.state = "up"
        job_named(page, "cut off", state="running", error="")
        (tmp_path / "gate").touch()
        job.result(60)
    assert job_named(page, "cut off")["state"] == "finished"


@pytest.mark.parametrize("moment", ["probe", "task", "result"])
def test_a_short_break_at_any_moment_runs_no_task_twice_at_once(
    client, tmp_path, monkeypatch, moment
):
    def work():
        (tmp_path / f"{(name := time.monotonic_ns())}.started").touch()
        time.sleep(2 * (moment == "task"))
        (tmp_path / f"{name}.ended").touch()
        return len(list(tmp_path.glob("*.started"))) - len(list(tmp_path.glob("*.ended")))

    def cut_off():
        relay.state = "down"
        threading.Timer(0.5, setattr, [relay, "state", "up"]).start()
        time.sleep(0.1)

    def gather(*arguments, gather=Client.gather):
        monkeypatch.undo()
        cut_off()
        return gather(*arguments)

    host, port = client.scheduler.address.removeprefix("tcp://").split(":")
    with (
        serving(Forward, (host, int(port))) as relay,
        running(f"tcp://{relay.address}", "job", progress=False) as runner,
        ThreadPoolExecutor() as pool,
    ):
        if moment == "probe":
            cut_off()
        elif moment == "task":
            pool.submit(lambda: wait_until(lambda: list(tmp_path.iterdir())) and cut_off())
        else:
            monkeypatch.setattr(Client, "gather", gather)
        runner.backend.probe([])
        assert runner.run("work", [Task(work, 1)]) == [0]
        assert len(list(tmp_path.glob("*.started"))) == len(list(tmp_path.glob("*.ended")))


def test_names_stay_as_they_are_but_for_credentials(client, page):
    run_empty(client, "copy why?_v2 and caf\udce9 to s3://me:secret@host/a?token=secret")
    assert listed(page)[0]["title"] == "copy why?_v2 and caf\\udce9 to s3://host/a"


def test_running_jobs_and_the_last_100_are_kept(client, page, tmp_path):
    with slow_job(client, "slow", tmp_path) as job:
        job_named(page, "slow")
        for number in range(105):
            run_empty(client, f"quick {number}")
        for _ in range(1100):  # more than Dask keeps
            client.log_event("daskload-tasks", ["another", 0, 0])
        titles = [job["title"] for job in listed(page)]
        assert titles == [*(f"quick {number}" for number in range(104, 4, -1)), "slow"]
    job.result()


def test_a_task_that_starts_again_goes_back_and_a_late_report_does_not():
    stage = Stage("work", [(100, 10)], progress=False)
    for share in (0.7, 0.1):
        stage.advance(0, share)
    assert stage.snapshot()["rows"] == 1
    stage.finish(0, is_reused=False)
    stage.advance(0, 0.9)
    assert stage.snapshot()["rows"] == 10


def test_a_stalled_job_has_no_rate(client, page, tmp_path):
    with slow_job(client, "stalled", tmp_path, is_moving=False):
        wait_until(lambda: [s["share_done"] for s in job_named(page, "stalled")["stages"]] == [0.3])
        wait_until(lambda: job_named(page, "stalled")["stalled_seconds"])
        [stage] = job_named(page, "stalled")["stages"]
        assert (stage["bytes_per_second"], stage["seconds_left"], stage["rows"]) == (0, None, 300)


@pytest.mark.slow
def test_ctrl_c_cancels_the_job_and_its_tasks(client, page, tmp_path):
    with slow_program(client.scheduler.address, "interrupted", tmp_path) as program:
        program.send_signal(signal.SIGINT)
        assert job_named(page, "interrupted", state="cancelled")["error"] == ""
        wait_until((tmp_path / "gate-ended").exists)


def test_reused_work_has_no_rate_and_a_rerun_is_already_done(source, client, page, tmp_path):
    keywords = {"scheduler": client.scheduler.address}
    source.convert(tmp_path, **keywords)
    assert job_named(page, str(tmp_path), rows_written=1000)["stages"][0]["bytes_per_second"] > 0
    source.convert(tmp_path, **keywords)
    assert job_named(page, str(tmp_path), already_done=True)["state"] == "finished"

    def fail(*_):
        raise daskload.DatasetError("The disk is full. Make room.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("daskload.jobs.sort.job.assemble", fail)
        with pytest.raises(daskload.DatasetError):
            source.convert(tmp_path.with_name("resumed"), **keywords)
    assert job_named(page, "resumed", state="failed")["error"] == "The disk is full. Make room."
    source.convert(tmp_path.with_name("resumed"), **keywords)
    parse, assemble = job_named(page, "resumed", state="finished")["stages"]
    assert (parse["tasks_reused"], parse["bytes_per_second"]) == (parse["tasks"], 0)
    assert (assemble["tasks_reused"], assemble["bytes_per_second"] > 0) == (0, True)


def test_every_kind_of_job_says_what_it_does(source, client, page, tmp_path):
    on, began = {"scheduler": client}, time.time()
    rows = source.convert(tmp_path / "rows", **on)
    short = daskload.transform(rows, tmp_path / "a", [steps.DropRows(5)], **on)
    daskload.transform(rows, tmp_path / "a", [steps.Log1p()], overwrite=True, **on)
    for format in ("mtx", "xc"):
        daskload.export(rows, tmp_path / "out", format, **on)
    daskload.save(rows, tmp_path / "saved", **on)
    for _ in range(2):
        daskload.add_fields(rows, {"x": range(1000)}, **on)
    daskload.stats(rows, **on)
    steps.fit(rows, [steps.Tfidf()], **on)
    daskload.open_parquet(source.write_table(tmp_path / "t"), columns={"indices": "i"}, **on)
    jobs = listed(page)[10::-1]
    assert [job["title"].split()[0] for job in jobs] == [
        *("convert", "transform", "transform", "export", "export", "save", "add", "add"),
        *("stats", "fit", "open"),
    ]
    assert len({job["title"] for job in jobs}) == 10
    assert [job["already_done"] for job in jobs[6:8]] == [False, True]
    dropping = [jobs[1][name] for name in ("source", "destination", "rows_read", "rows_written")]
    assert dropping == [rows.url, short.url, 1000, len(short)]
    for job in jobs:
        assert job["state"] == "finished"
        assert began <= job["started"] <= job["ended"] <= time.time()
        assert sum(stage["seconds"] for stage in job["stages"]) <= job["seconds"] + 0.1


ON_A_SOURCE = {
    "convert": lambda source, dest, **on: daskload.convert(source, dest, **on),
    "open": lambda source, _, **on: daskload.open_parquet(source, **on),
}
ON_A_DATASET = {
    "add": lambda rows, _, **on: daskload.add_fields(rows, {"x": np.ones(3)}, **on),
    "stats": lambda rows, _, **on: daskload.stats(rows, **on),
    "save": lambda rows, dest, **on: daskload.save(rows, dest, **on),
    "transform": lambda rows, dest, **on: daskload.transform(rows, dest, [steps.Log1p()], **on),
    "export": lambda rows, dest, **on: daskload.export(rows, dest, "mtx", **on),
    "fit": lambda rows, _, **on: steps.fit(rows, [steps.MaxAbsScale()], **on),
}


def jobs_about(page, path):
    return [job for job in listed(page) if str(path) in job["title"]]


@pytest.mark.parametrize("action", [*ON_A_SOURCE, *ON_A_DATASET])
def test_a_missing_source_is_a_failed_job(client, page, tmp_path, action):
    call = (ON_A_SOURCE | ON_A_DATASET)[action]
    with pytest.raises(daskload.DaskloadError) as caught:
        call(tmp_path / "missing", tmp_path / "out", scheduler=client)
    [job] = jobs_about(page, tmp_path / "missing")
    assert job["title"].startswith(action)
    assert (job["state"], job["error"]) == ("failed", str(caught.value))


@pytest.mark.parametrize(
    ("name", "content"),
    [("unknown.bin", b"\0\1\2"), ("cut.mtx", b"%%MatrixMarket matrix coordinate real general\n")],
)
def test_a_refusal_within_a_job_is_listed_once(client, page, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(daskload.InputError) as caught:
        daskload.convert([tmp_path / name], tmp_path / "out", scheduler=client.scheduler.address)
    [job] = jobs_about(page, tmp_path)
    assert job["title"] == f"convert {tmp_path / name} to {tmp_path / 'out'}"
    assert job["error"] == str(caught.value)


def test_a_refused_calls_title_has_no_data_and_no_secret(client, page, tmp_path):
    signed = page.replace("://", "://me:secret@") + "/day 1.mtx?token=secret"
    for source in (np.full((2, 2), 77.25), [signed, signed]):
        with pytest.raises(ValueError, match="dtype"):
            daskload.convert(source, tmp_path, dtype="int8", scheduler=client)
    assert [job["title"] for job in jobs_about(page, tmp_path)] == [
        f"convert {page}/day 1.mtx and 1 more to {tmp_path}",
        f"convert the ndarray in memory to {tmp_path}",
    ]


def test_a_wrong_scheduler_does_not_hide_a_refusal(tmp_path):
    with pytest.raises(daskload.InputError, match="missing"):
        daskload.convert(tmp_path / "missing.mtx", tmp_path / "out", scheduler="thread")


@pytest.mark.parametrize("action", ON_A_DATASET)
def test_a_job_on_a_view_says_so(client, page, tmp_path, action):
    rows = daskload.convert(np.eye(5), tmp_path / "rows")
    ON_A_DATASET[action](rows.select([0, 2, 3]), tmp_path / "out", scheduler=client)
    [job] = jobs_about(page, rows.url)
    assert f"a view of {rows.url} (3 of 5 rows)" in job["title"]


def test_a_long_error_keeps_its_cure_and_a_late_report_changes_nothing(client, page):
    tell_of_job(client, "wordy", state="failed", error="x" * 10**6 + " Cure it.")
    tell_of_job(client, "wordy", state="running")
    error = job_named(page, "wordy", state="failed")["error"]
    assert (len(error) < 4000, error.endswith("Cure it.")) == (True, True)


def test_jobs_leave_no_topics_on_the_scheduler(dataset, client):
    daskload.stats(dataset, scheduler=client)
    topics = set(client.get_events())
    daskload.stats(dataset, scheduler=client)
    assert set(client.get_events()) == topics


def test_a_closing_scheduler_waits_for_an_open_page(client, page):
    plugin = client.cluster.scheduler.plugins[record.JobRecord.name]

    async def waits():
        closing = asyncio.create_task(plugin.before_close())
        await asyncio.sleep(0)
        return not closing.done()

    listed(page)
    assert asyncio.run(waits())
    plugin._last_read -= 60
    assert not asyncio.run(waits())


@pytest.mark.slow
def test_waiting_for_workers_losing_one_and_losing_the_scheduler(tmp_path, monkeypatch):
    with (
        OwnScheduler() as own,
        Client(own.address, set_as_default=False) as client,
        slow_job(client, "unlucky", tmp_path) as job,
    ):
        job_named(own.page, "unlucky", waiting_for_workers=True, lost_workers=0)
        worker = own.add_worker()
        wait_until((tmp_path / "gate-started").exists)
        worker.kill()
        job_named(own.page, "unlucky", waiting_for_workers=True, lost_workers=1, retries=1)
        monkeypatch.setattr(connection, "SILENCE_SECONDS", 2)
        own.process.send_signal(signal.SIGSTOP)
        with pytest.raises(daskload.DaskloadError, match=f"{own.address} does not answer"):
            job.result(60)
        own.process.send_signal(signal.SIGCONT)
        job_named(own.page, "unlucky", state="failed")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGTERM", "SIGSTOP"])
def test_the_command_adds_the_page_and_gives_one_error_for_a_lost_scheduler(source, tmp_path, fate):
    impatient = "from daskload.jobs.runner import connection as c; c.SILENCE_SECONDS = 3"
    with OwnScheduler(has_page=False) as own:
        flags = "--scheduler", own.address, "--dashboard"
        with convert_with(source.features_path, tmp_path, *flags, preamble=impatient) as program:
            assert [program.stderr.readline().split()[-1] for _ in range(2)][1] == own.page
            job_named(own.page, "convert", waiting_for_workers=True)
            assert urlopen(f"{own.page}/").url == own.page
            own.process.send_signal(getattr(signal, fate))
            lines = program.stderr.read().splitlines()
            assert program.wait(30) == 1
    assert lines[-1].startswith("Error: The Dask scheduler at"), lines
    assert set(lines[:-1]) == {"Waiting for a worker to join the Dask cluster."}


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_saves_a_report(source, tmp_path):
    port, report = free_port(), tmp_path / "report.html"
    flags = [
        "--dashboard-address",
        f":{port}",
        "--workers",
        "1",
        "--memory-limit",
        "1GB",
        "--report",
        report,
    ]
    command = [
        sys.executable,
        "-m",
        "daskload",
        "convert",
        source.features_path,
        tmp_path / "out",
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        printed = process.stderr.readline() + process.stderr.readline()
        family = [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]
        listening = {c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"}
        printed += process.stderr.read()
    assert process.returncode == 0, printed
    assert f"http://127.0.0.1:{port}/daskload" in printed
    assert ("127.0.0.1", port) in listening
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert "assemble" in report.read_text()
