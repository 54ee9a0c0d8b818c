"""Defines the flags that say where a job runs, and starts the cluster that they ask for."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urljoin

import click

from daskload.cli import options
from daskload.cli.destinations import ReportFile
from daskload.core.system import available_cores

_LOOPBACK = "127.0.0.1"
_REPORT_MARK = b"<title>Dask Performance Report</title>"

flags = options.together(
    click.option(
        "--scheduler",
        metavar="NAME|ADDRESS",
        help="threads (the default), processes, synchronous, or a Dask scheduler like tcp://host:8786.",
    ),
    click.option(
        "--workers", type=click.IntRange(1), help="Start a local cluster with this many workers."
    ),
    click.option(
        "--memory-limit",
        type=options.byte_size,
        metavar="SIZE",
        help="The memory of each local worker.",
    ),
    click.option(
        "--dashboard", is_flag=True, help="Serve Dask's dashboard, and print its address."
    ),
    click.option(
        "--dashboard-address",
        metavar="[HOST]:PORT",
        help=f"Where the dashboard listens; implies --dashboard.  [default: {_LOOPBACK}:8787]",
    ),
    click.option(
        "--report", type=click.Path(dir_okay=False), help="Save Dask's performance report."
    ),
    options.progress,
)


@contextmanager
def scheduler_from(keywords: dict[str, Any]) -> Iterator[Any]:
    """Take the flags above out of `keywords`, and yield what they mean as `scheduler=`."""
    names = ("scheduler", "workers", "memory_limit", "dashboard", "dashboard_address", "report")
    scheduler, workers, memory_limit, dashboard, address, report = map(keywords.pop, names)
    starts_cluster = workers or memory_limit or address
    if scheduler and ":" in scheduler:
        _quieten_dask()
    if not (starts_cluster or dashboard or report):
        yield scheduler
        return
    if scheduler and (starts_cluster or ":" not in scheduler):
        raise click.UsageError(
            "--workers, --memory-limit and --dashboard-address start a local cluster, so they do "
            "not go with --scheduler; --dashboard and --report go with its address only."
        )
    page = ReportFile(report, _REPORT_MARK, "--report") if report else None
    if page:
        page.check()
    from daskload.jobs.runner.connection import connect, disconnect

    with ExitStack() as stack:
        cluster = scheduler or stack.enter_context(
            _local_cluster(workers, memory_limit, address or (":8787" if dashboard else ":0"))
        )
        client = connect(cluster)
        stack.callback(disconnect, client)
        if dashboard or address:
            click.echo(_links(client), err=True)
        if page:
            stack.enter_context(client.as_current())
            stack.enter_context(_performance_report(page))
        yield client


def _quieten_dask() -> None:
    """Keep Dask's client from logging tracebacks when a scheduler stops. Our error says enough."""
    import distributed  # noqa: F401, as importing it sets these levels

    for name in ("distributed", "distributed.client", "tornado.application", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _links(client: Any) -> str:
    """Give the dashboard's addresses, and add our page to a scheduler that lacks it."""

    def add_page(dask_scheduler: Any) -> None:
        from daskload.dashboard import dask_setup

        dask_setup(dask_scheduler)

    try:
        client.run_on_scheduler(add_page)
    except ImportError:
        raise click.ClickException("The scheduler has no daskload. Install it there.") from None
    link = client.dashboard_link
    return f"Dask dashboard: {link}\ndaskload page:  {urljoin(link, 'daskload')}"


@contextmanager
def _performance_report(page: ReportFile) -> Iterator[None]:
    from distributed import performance_report

    with TemporaryDirectory() as folder:
        draft = Path(folder, "report.html")
        try:
            with performance_report(filename=str(draft)):
                yield
        finally:  # that of a failed job is the more useful
            if draft.exists():
                page.save(draft.read_bytes())


@contextmanager
def _local_cluster(workers: int | None, memory_limit: int | None, address: str) -> Iterator[Any]:
    from distributed import LocalCluster

    # Left to itself, Dask would serve the dashboard on every interface.
    host, _, port = address.rpartition(":")
    cluster = LocalCluster(
        n_workers=workers or available_cores(),
        threads_per_worker=1,
        memory_limit=memory_limit or "auto",
        host=_LOOPBACK,
        dashboard_address=f"{host or _LOOPBACK}:{port}",
        scheduler_kwargs={"preload": ["daskload.dashboard"]},
        preload=["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],  # Ctrl-C is ours
        silence_logs=logging.ERROR,
    )
    with cluster:
        try:
            yield cluster
        except BaseException:
            _kill_workers(cluster)
            raise


def _kill_workers(cluster: Any) -> None:
    """Kill the workers, since closing would wait half a minute for any running task."""

    async def kill() -> None:
        await asyncio.gather(*(nanny.kill(timeout=1) for nanny in cluster.workers.values()))

    _quieten_dask()
    with suppress(TimeoutError):
        cluster.sync(kill)
