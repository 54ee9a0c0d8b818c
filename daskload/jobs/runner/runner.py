"""Runs a job's stages, each a Dask bag with a task to a partition, on any scheduler."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from dask.bag import Bag
from dask.task_spec import Task as GraphTask
from dask.task_spec import TaskRef

from daskload.core.errors import DaskloadError
from daskload.core.system import release_memory
from daskload.core.threads import collector_paused
from daskload.jobs.runner.local import LOCAL_SCHEDULERS, LocalBackend
from daskload.jobs.runner.progress import Job, Stage, reporting_to
from daskload.storage.credentials import WithSecrets
from daskload.storage.location import Location

Result = TypeVar("Result")


@contextmanager
def running(
    scheduler: Any, title: str, *, progress: bool | None, source: str = "", destination: str = ""
) -> Iterator[Runner]:
    """Start a job on a scheduler, and record how it ends. The texts are for the dashboard."""
    job = Job(title, source, destination, progress)
    with closing(_backend(scheduler)) as backend, backend.showing(job):
        try:
            yield Runner(backend, job)
        except BaseException as error:
            job.end(error)
            raise
        job.end(None)
    release_memory()  # or what follows would come on top of it


@dataclass(frozen=True, slots=True)
class Task(Generic[Result]):
    """Some work, with the bytes and rows by which progress is measured."""

    work: Callable[..., Result]
    n_bytes: int
    n_rows: float = 0
    needs: Any = None  # a dask Delayed, whose value `work` takes


class Runner:
    def __init__(self, backend: Backend, job: Job) -> None:
        self.backend = backend
        self.job = job

    def run(self, name: str, tasks: Sequence[Task[Result]]) -> list[Result]:
        """Run a stage, and return its tasks' results in order. The first failure raises at once."""
        results: dict[int, Result] = {}
        self.each(name, tasks, results.__setitem__)
        return [results[index] for index in range(len(tasks))]

    def each(
        self, name: str, tasks: Sequence[Task[Result]], use: Callable[[int, Result], None]
    ) -> None:
        """Call `use` with each task's number and result as it ends, and keep none."""
        if not tasks:
            return
        layer = self.job.new_layer(name)
        with self.job.stage(name, [(task.n_bytes, task.n_rows) for task in tasks]) as stage:

            def on_result(index: int, partition: list[Any]) -> None:
                if isinstance(partition[0], _Failure):
                    raise partition[0].error
                use(index, partition[0])
                stage.finish(index, is_reused=partition[1])
                partition[0] = None  # Dask keeps the partition until the stage ends

            reporter = self.backend.reporter(layer, stage)
            self.backend.compute(_bag(layer, tasks, reporter), on_result)

    @contextmanager
    def stopping(self, stop: Callable[[], None]) -> Iterator[None]:
        """On a failure, call `stop` and wait for the tasks, so that none writes after clean-up."""
        try:
            yield
        except BaseException as error:
            stop()
            self.backend.drain(is_interrupted=isinstance(error, KeyboardInterrupt))
            raise


class Backend(Protocol):
    """Where tasks run: `LocalBackend` or `ClusterBackend`."""

    is_cluster: bool

    def showing(self, job: Job) -> AbstractContextManager[None]:
        """Keep any dashboard told how the job stands, and at last how it has ended."""

    def thread_memory(self) -> int: ...

    def probe(self, places: Sequence[tuple[str, Location]]) -> None:
        """Raise unless every worker sees each (description, file)."""

    def reporter(self, name: str, stage: Stage) -> Callable[[int, float], None]:
        """Make the function that tasks call, wherever they run, to advance `stage`."""

    def compute(self, bag: Bag, on_result: Callable[[int, Any], None]) -> None:
        """Call `on_result` as each partition ends."""

    def drain(self, *, is_interrupted: bool) -> None:
        """After a failure, wait until no task is running."""

    def close(self) -> None: ...


def _backend(scheduler: Any) -> Backend:
    if scheduler is None and "distributed" not in sys.modules:  # so there can be no Client
        return LocalBackend("threads")
    if isinstance(scheduler, str) and ":" not in scheduler:
        if scheduler not in LOCAL_SCHEDULERS:
            raise ValueError(
                'scheduler must be "threads", "processes", "synchronous", a Client, or an address '
                f"like tcp://host:8786; not {scheduler!r}."
            )
        return LocalBackend(LOCAL_SCHEDULERS[scheduler])
    from daskload.jobs.runner.cluster import ClusterBackend, active_client

    scheduler = active_client() if scheduler is None else scheduler
    return LocalBackend("threads") if scheduler is None else ClusterBackend(scheduler)


class _Failure(NamedTuple):
    """Carries one of our errors as a result, since Dask would log a raised one's traceback."""

    error: DaskloadError


class _Attempt:
    """Runs a task's work. It is no partial, so that Dask's logs show none of its contents."""

    def __init__(self, work: Callable[..., Any], send: Callable[[float], None]) -> None:
        self._work = work
        self._send = send

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            with _safe_from_profiler(), reporting_to(self._send) as listener:
                return [self._work(*inputs), listener.is_reused]
        except DaskloadError as error:
            return [_Failure(error.with_traceback(None))]


def _safe_from_profiler() -> AbstractContextManager[None]:
    """Avoids a deadlock in Python before 3.11.9, on a worker whose profiler samples the threads.

    Sampling holds a lock that starting a thread needs, and a collection within it lets go of the
    GIL. A task starts a thread for each remote request.
    """
    is_exposed = sys.version_info < (3, 11, 9) and "distributed.worker" in sys.modules
    return collector_paused() if is_exposed else nullcontext()


def _bag(layer: str, tasks: Sequence[Task[Any]], reporter: Callable[[int, float], None]) -> Bag:
    graph: dict[Any, Any] = {}
    needs = [task.needs for task in tasks if task.needs is not None]
    for shared in {id(need.dask): need.dask for need in needs}.values():
        graph.update(shared)
    for index, task in enumerate(tasks):
        inputs = () if task.needs is None else (TaskRef(task.needs.key),)
        attempt = _Attempt(WithSecrets(task.work), partial(reporter, index))
        graph[layer, index] = GraphTask((layer, index), attempt, *inputs)
    return Bag(graph, layer, len(tasks))
