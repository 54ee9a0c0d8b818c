"""The dashboard, in a real browser, during a real conversion."""

import html
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import free_port, wait_until

import daskload

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def browse(client, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs chromium on PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom virtual-time-budget=3000"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/profile",
    ]

    def shown():
        url = client.dashboard_link.replace("status", "daskload")
        page = subprocess.run([*command, url], capture_output=True, text=True, check=True).stdout
        return page.partition("<main>")[2].partition("</section>")[0]  # the newest job

    return shown


def test_the_page_follows_a_conversion_and_shows_input_as_text(source, client, browse, tmp_path):
    gate, path = tmp_path / "gate", tmp_path / f"{MARKUP}.mtx"

    def hold_the_last_part():
        from daskload.jobs.convert import job

        write_part = job.write_part

        def held(run, number, *rest):
            while number == 0 and not gate.exists():
                __import__("time").sleep(0.02)
            return write_part(run, number, *rest)

        job.write_part = held

    client.run(hold_the_last_part)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(source.convert, tmp_path / "out", scheduler=client, part_bytes=9000)
        try:
            page = wait_until(
                lambda: re.search(r"running.*assemble.*<td>\d+ s</td>", browse(), re.DOTALL)
            ).string
        finally:
            gate.touch()
        job.result()
    parse, assemble = (re.findall("<td>(.*?)</td>", row) for row in page.split("<tr>")[2:])
    assert [parse[0], parse[1], parse[4], parse[5]] == [
        "parse",
        '<progress value="1"></progress>',
        "1,000",
        "done",
    ]
    assert float(parse[3]) >= 0
    assert 0 < int(assemble[4]) < 1000
    assert "finished" in browse()

    path.write_text(f"%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 {MARKUP}\n")
    with pytest.raises(daskload.InputError):
        daskload.convert(path, tmp_path / "bad", scheduler=client)
    page = browse()
    assert "failed" in page
    assert "<img" not in page
    assert page.count(html.escape(MARKUP)) == 3  # the title, and the error's file and text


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
