"""The loading peers, their candidate settings, and the trial that picks each one's fastest."""

import json
import shutil
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from benchmarks.harness import Run
from benchmarks.peers.shuffled import Shuffled
from benchmarks.workloads import Files
from daskload.core.system import available_cores

Settings = dict[str, Any]


class Peer(NamedTuple):
    module: str
    storing: list[Settings]
    reading: list[Settings]
    environment: str = "peers"
    most_rows: int | None = None  # whole epochs of the slowest would take an hour
    has_labels: bool = True
    shuffles: bool = True
    storing_counts: Sequence[Settings] = ()  # tried as well where the values are counts


def _each(**options: list[Any]) -> list[Settings]:
    return [dict(zip(options, chosen, strict=True)) for chosen in product(*options.values())]


_N_WORKERS = [0, min(available_cores(), 8)]  # as many as the Loader has threads
_WINDOWS, _WORKERS = _each(window=[256, 1024], workers=_N_WORKERS), _each(workers=_N_WORKERS)
PEERS = {
    "annbatch": Peer(
        "with_annbatch",
        _each(chunk_entries=[2**15, 2**18], compressed=[True, False]),
        _each(chunks=[8, 32]),
        environment="annbatch",
        has_labels=False,
        storing_counts=_each(chunk_entries=[2**18], compressed=[True, False], narrow=[True]),
    ),
    "Lance, plain scan": Peer(
        "with_lance", _each(version=["2.0", "2.2"]), _each(rows=[2**13, 2**16]), shuffles=False
    ),
    "pyarrow loop": Peer(
        "with_pyarrow", _each(group_rows=[2**13, 2**16], compression=["none", "lz4"]), [{}]
    ),
    "datasets": Peer(
        "with_datasets", _each(kind=["parquet", "arrow"]), _each(shards=[1], workers=_N_WORKERS)
    ),
    "litdata": Peer("with_litdata", _each(is_packed=[True]), _WINDOWS, most_rows=100_000),
    "WebDataset": Peer("with_webdataset", _each(is_packed=[True]), _WORKERS, most_rows=30_000),
    # The usual way, with an array for each field.
    "litdata, arrays": Peer("with_litdata", _each(is_packed=[False]), _WINDOWS, most_rows=50_000),
    "WebDataset, npz": Peer(
        "with_webdataset", _each(is_packed=[False]), _WORKERS, most_rows=10_000
    ),
}


def tuned(name: str, files: Files, buffer_rows: int, args: Namespace) -> Callable[[bool], Run]:
    """The peer as a contestant. Each candidate is timed once; only the best one's files stay."""
    peer, python = PEERS[name], harness.python_of(PEERS[name].environment, args)
    n_rows = min(peer.most_rows or files.workload.n_rows, files.workload.n_rows)
    expected = Shuffled.load(files.shuffled(), n_rows).checksums()[: 1 + peer.has_labels]

    def call(function: str, folder: Path, settings: Settings, *rest: Any) -> Run:
        given = function, peer.module, folder, json.dumps(settings), *rest
        return harness.run("peers", *given, python=python)

    def contest(folder: Path, settings: Settings, check: bool) -> Run:
        harness.warm([path for path in folder.rglob("*") if path.is_file()])
        result = call("epochs", folder, settings, buffer_rows, check)
        harness.require_epochs(name, result, n_rows, expected, shuffles=peer.shuffles)
        return result

    ways = [*peer.storing, *(peer.storing_counts if files.workload.is_counts else ())]
    folders = [files.folder / "peers" / f"{name}-{i}" for i in range(len(ways))]
    trials = []
    for folder, storing in zip(folders, ways, strict=True):
        folder.mkdir(parents=True)
        call("write", folder, storing, files.shuffled(), n_rows)
        for reading in peer.reading:
            rate = contest(folder, reading, False)["rows_per_second"] if args.rounds else 0
            trials.append((rate, folder, storing, reading))
    _, best, storing, reading = max(trials, key=lambda trial: trial[0])
    for folder in set(folders) - {best}:
        shutil.rmtree(folder)
    print(
        f"{name} runs on {n_rows:,} rows of {files.workload.name}, with {storing | reading}",
        flush=True,
    )
    return partial(contest, best, reading)
