"""The page at /daskload, while real jobs meet their fates."""

import http.client
import os
import re
import signal
from urllib.parse import urlsplit

import pytest
from distributed import Client
from helpers import free_port, wait_until
from playwright.sync_api import expect
from servers import Handler, serving
from watched import (
    MARKUP,
    OwnScheduler,
    convert_with,
    job_named,
    page_of,
    run_empty,
    slow_job,
    slow_program,
    tell_of_job,
)

import daskload
from daskload import steps
from daskload.jobs.runner.progress import Stage


@pytest.fixture
def card(tab, client):
    """Opens the page, and finds the newest job with some text."""
    tab.goto(page_of(client))
    return lambda text: tab.locator("section", has_text=str(text)).first


def colour_of(element):
    return element.evaluate("(e) => getComputedStyle(e).color")


def fail_with_markup(client, folder):
    path = folder / f"{MARKUP}.mtx"
    path.write_text(f"%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 {MARKUP}\n")
    with pytest.raises(daskload.InputError) as caught:
        daskload.convert(path, folder / "out", scheduler=client)
    return str(caught.value)


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGTERM"])
def test_a_killed_client_is_gone(client, card, tmp_path, fate):
    with slow_program(client.scheduler.address, fate, tmp_path) as program:
        expect(card(fate).locator(".state")).to_have_text("running")
        program.send_signal(getattr(signal, fate))
        expect(card(fate).locator(".state")).to_have_text("client gone", timeout=15_000)


def test_a_running_job_and_a_failure_stay_listed(client, card, tab, tmp_path):
    message = fail_with_markup(client, tmp_path)
    with slow_job(client, "slow", tmp_path):
        job_named(page_of(client), "slow")
        for number in range(12):
            run_empty(client, f"quick {number}")
        for state in ["running"] * 1100 + ["finished"]:  # more reports than Dask keeps
            tell_of_job(client, "a long job", state=state)
        expect(card("a long job").locator(".state")).to_have_text("finished")
        expect(card("slow")).to_contain_text(re.compile(r"running.*0 / 1.*\d+%\d+ (s|min)", re.S))
        assert card("slow").bounding_box()["y"] > card("quick 11").bounding_box()["y"]
        expect(card(tmp_path).locator(".error")).to_have_text(message)
        assert tab.locator("img").count() == 0


@pytest.mark.parametrize("attempt", range(3))
def test_the_commands_own_cluster_shows_the_end(source, tab, tmp_path, attempt):
    flags = "--dashboard-address", f":{free_port()}", "--workers", 1
    with convert_with(source.features_path, tmp_path, *flags) as program:
        tab.goto([program.stderr.readline() for _ in range(2)][1].split()[-1])
        assert program.wait(120) == 0
    tab.wait_for_timeout(4500)  # after which silence would count as trouble
    expect(tab.locator("#notice")).to_have_text("The cluster has shut down.")
    assert colour_of(tab.locator("#notice")) == colour_of(tab.locator(".facts"))
    expect(tab.locator(".state")).to_have_text("finished")


def test_a_shutdown_under_a_running_job_is_trouble(tab):
    with OwnScheduler() as own:
        with Client(own.address, set_as_default=False) as client:
            tell_of_job(client, "cut short")
            tab.goto(own.page)
            expect(tab.locator(".state")).to_have_text("running")
        own.process.send_signal(signal.SIGINT)
        expect(tab.locator("#notice")).to_contain_text("shut down while a job was running")
        assert colour_of(tab.locator("#notice")) != colour_of(tab.locator(".facts"))
        expect(tab.locator(".state")).to_have_text("unknown")


def test_no_rate_or_share_is_rounded_to_nothing(client, card):
    rates = {
        0.2: "<1 B/s",
        37: "37 B/s",
        41_234: "41.2 kB/s",
        999_900: "1 MB/s",
        218.8e6: "219 MB/s",
        1.25e9: "1.25 GB/s",
    }
    stage = Stage("work", [(100, 10)], progress=False).snapshot() | {"tasks_done": 1, "seconds": 1}
    stages = [stage | {"bytes_per_second": rate} for rate in rates]
    tell_of_job(client, "rates", state="finished", seconds=1000, stages=stages)
    expect(card("rates").locator("td:nth-child(4)")).to_have_text(list(rates.values()))
    expect(card("rates").locator("td").nth(5)).to_have_text("<1%")


def test_ctrl_c_on_the_commands_own_cluster(source, tab, tmp_path):
    """Its task is stuck where it cannot notice."""
    stuck = f"""
import pathlib, time
from daskload.jobs.sort import job
def hang(*_):
    pathlib.Path({str(tmp_path / "started")!r}).touch()
    time.sleep(600)
job.ResumableTask = lambda *_: hang"""
    flags = "--dashboard-address", f":{free_port()}", "--workers", 1
    with convert_with(source.features_path, tmp_path / "out", *flags, preamble=stuck) as program:
        tab.goto([program.stderr.readline() for _ in range(2)][1].split()[-1])
        wait_until((tmp_path / "started").exists)
        os.killpg(program.pid, signal.SIGINT)
        assert program.communicate(timeout=15)[1].strip() == "Aborted!"
    expect(tab.locator(".state")).to_have_text("cancelled")


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_no_worker_a_stall_and_a_lost_scheduler(tab, tmp_path, monkeypatch, fate):
    monkeypatch.setattr("daskload.jobs.runner.connection.SILENCE_SECONDS", 10)
    with OwnScheduler() as own, slow_job(own.address, "job", tmp_path, is_moving=False) as job:
        tab.goto(own.page)
        expect(tab.locator(".trouble")).to_have_text("Waiting for workers")
        own.add_worker()
        expect(tab.locator("td").last).to_have_text(re.compile(r"\d+ s"))
        expect(tab.locator(".trouble")).to_have_text(re.compile(r"No progress for \d+ s"))
        expect(tab.locator("td").nth(3)).to_have_text("\N{EN DASH}")
        own.process.send_signal(getattr(signal, fate))
        expect(tab.locator("#notice")).to_contain_text(re.compile(r"figures are \d+ s old"))
        expect(tab.locator(".state")).to_have_text("unknown")
        with pytest.raises(daskload.DaskloadError, match="does not answer"):
            job.result(60)


def test_resumed_finished_and_similar_jobs(source, client, card, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("daskload.jobs.sort.job.assemble", None)
        with pytest.raises(TypeError):
            source.convert(tmp_path / "rows", scheduler=client)
    rows = source.convert(tmp_path / "rows", scheduler=client)
    expect(card(rows.url)).to_contain_text(re.compile(r"1,000 rows written · \d+ tasks reused"))
    expect(card(rows.url).locator("td").nth(3)).to_have_text("\N{EN DASH}")
    source.convert(tmp_path / "rows", scheduler=client)
    expect(card(rows.url).locator(".state")).to_have_text("already done")
    short = daskload.transform(rows, tmp_path / "short", [steps.DropRows(5)], scheduler=client)
    expect(card("with DropRows")).to_contain_text(f"{len(short)} of 1,000 rows written")
    for format in ("mtx", "xc"):
        daskload.export(rows, tmp_path / "out", format, scheduler=client)
        expect(card(f"{rows.url} to {tmp_path}/out as {format}")).to_contain_text("ended")


def test_selection_focus_and_scroll_survive(client, card, tab, tmp_path):
    message = fail_with_markup(client, tmp_path)
    tab.set_viewport_size({"width": 800, "height": 200})
    tab.locator("a").focus()
    error = card(tmp_path).locator(".error")
    error.scroll_into_view_if_needed()
    error.evaluate("(e) => getSelection().selectAllChildren(e)")
    before = error.bounding_box()["y"]
    with slow_job(client, "newcomer", tmp_path):
        expect(card("newcomer").locator(".state")).to_have_text("running")
    expect(card("newcomer").locator(".state")).to_have_text("finished")
    assert tab.evaluate("[`${getSelection()}`, document.activeElement.tagName]") == [message, "A"]
    assert error.bounding_box()["y"] == pytest.approx(before, abs=2)


def test_a_narrow_window(source, client, card, assert_readable, tmp_path):
    source.convert(tmp_path / ("long" * 40), scheduler=client)
    fail_with_markup(client, tmp_path)
    with slow_job(client, "narrow", tmp_path):
        expect(card("narrow").locator("td").first).to_be_visible()
        assert_readable()


class Proxy(Handler):
    """As JupyterHub's: it serves only under a prefix, which it takes off."""

    def do_GET(self):
        prefix, _, path = self.path.partition("/proxy/8787")
        if prefix != "/user/ann":
            return self.reply(404)
        upstream = http.client.HTTPConnection(self.server.root)
        upstream.request("GET", path)
        answer = upstream.getresponse()
        names = ("Location", "Content-Type", "Content-Security-Policy")
        headers = {name: answer.headers[name] for name in names if name in answer.headers}
        return self.reply(answer.status, answer.read(), **headers)


@pytest.mark.parametrize("path", ["daskload", "daskload/"])
def test_behind_a_proxy(client, tab, path):
    with serving(Proxy, urlsplit(page_of(client)).netloc) as proxy:
        root = f"http://127.0.0.1:{proxy.server_port}/user/ann/proxy/8787"
        tab.goto(f"{root}/{path}")
        run_empty(client, f"seen at {path}.")
        expect(tab.locator(".title").first).to_have_text(f"seen at {path}.")
        assert tab.locator("a").evaluate("(a) => a.href") == f"{root}/status"


def test_the_printed_link_works_without_the_preload(source, tab, tmp_path):
    with OwnScheduler(has_page=False) as own:
        own.add_worker()
        flags = "--scheduler", own.address, "--dashboard"
        with convert_with(source.features_path, tmp_path, *flags) as program:
            tab.goto([program.stderr.readline() for _ in range(2)][1].split()[-1])
            expect(tab.locator(".state")).to_have_text("finished", timeout=120_000)
