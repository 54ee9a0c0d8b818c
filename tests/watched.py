"""Schedulers and jobs whose fate a test decides."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

from helpers import free_port, wait_until

from daskload.jobs.runner.progress import Job, report
from daskload.jobs.runner.runner import Task, running

MARKUP = "<img src=x onerror=alert(1)>"


def page_of(client):
    return client.dashboard_link.removesuffix("status") + "daskload"


def listed(page):
    with urlopen(f"{page}.json", timeout=30) as answer:
        return json.load(answer)


def job_named(page, title, **wanted):
    """Waits until the job has these fields."""

    def find():
        jobs = (job for job in listed(page) if title in job["title"])
        return next((job for job in jobs if job.items() >= wanted.items()), None)

    return wait_until(find, 60)


def run_gated(scheduler, title, gate, is_moving=True):
    """One task, which runs until the file `gate` exists. It marks its start and its end."""

    def work():
        Path(f"{gate}-started").touch()
        try:
            for tick in range(10**6):
                if Path(gate).exists():
                    return
                report(0.3 + tick / 10**5 * is_moving)
                time.sleep(0.02)
        finally:
            Path(f"{gate}-ended").touch()

    with running(scheduler, title, progress=False) as runner, runner.stopping(lambda: None):
        runner.run("work", [Task(work, 10**8, 1000)])


def run_empty(scheduler, title):
    with running(scheduler, title, progress=False):
        pass


def tell_of_job(client, title, **fields):
    """Report once on a job whose figures a test chooses. Its id is its title."""
    snapshot = Job(title, "", "", progress=False).snapshot()
    client.log_event("daskload", snapshot | {"id": title, "client": client.id} | fields)


@contextmanager
def slow_job(scheduler, title, folder, **keywords):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run_gated, scheduler, title, folder / "gate", **keywords)
        try:
            yield job
        finally:
            (folder / "gate").touch()


@contextmanager
def process(*arguments, **keywords):
    command, folder = [sys.executable, *map(str, arguments)], Path(__file__).parent
    keywords = {"stderr": subprocess.PIPE, "text": True, "cwd": folder} | keywords
    with subprocess.Popen(command, **keywords) as started:
        try:
            yield started
        finally:
            started.kill()


@contextmanager
def slow_program(address, title, folder):
    code = f"import watched; watched.run_gated({address!r}, {title!r}, {str(folder / 'gate')!r})"
    with process("-c", code) as program:
        try:
            wait_until((folder / "gate-started").exists)
            yield program
        finally:
            (folder / "gate").touch()


class OwnScheduler(ExitStack):
    """In a process of its own, as `dask scheduler` starts it."""

    def __init__(self, *, has_page=True):
        super().__init__()
        port, web_port = free_port(), free_port()
        self.address, self.page = f"tcp://127.0.0.1:{port}", f"http://127.0.0.1:{web_port}/daskload"
        preload = ["--preload", "daskload.dashboard"] * has_page
        self._flags = f"127.0.0.1:{web_port}", "--port", port, *preload
        self.process = self._start("scheduler", *self._flags)
        try:
            wait_until(self._answers)
        except BaseException:
            self.close()
            raise

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.process = self._start("scheduler", *self._flags)
        wait_until(self._answers)

    def add_worker(self):
        return self._start("worker", "127.0.0.1:0", self.address, "--nthreads", 1, "--no-nanny")

    def _start(self, what, web, *flags):
        loopback = "--host", "127.0.0.1", "--dashboard-address", web
        started = process("-m", "dask", what, *loopback, *flags, stderr=subprocess.DEVNULL)
        return self.enter_context(started)

    def _answers(self):
        try:
            return urlopen(self.page.replace("daskload", "health"), timeout=5).read()
        except OSError:
            return None


def convert_with(source, dest, *flags, preamble=""):
    """The command line, in a process."""
    code = f"{preamble}\nfrom daskload.cli.main import main\nif __name__ == '__main__': main()"
    return process("-c", code, "convert", source, dest, *flags, start_new_session=True)
