"""Runs contestants as whole processes, in turn, and prints medians with their spread."""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS

Run = dict[str, Any]  # what a contestant reported, with "seconds" for its whole process
Results = dict[str, list[Run]]  # by contestant, a run for each round
ROOT = Path(__file__).parents[1]


@contextmanager
def arguments(description: str | None, *, rounds: int = 5) -> Iterator[argparse.Namespace]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", type=float, default=1, help="of the workload's rows")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", help="contestants, by name")
    parser.add_argument("--parts", nargs="+", help="of `python -m benchmarks`, by module")
    parser.add_argument("--folder", type=Path, help="keep generated data here, for the next run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--python", type=Path, help="for every peer, instead of its environment")
    parser.add_argument("--against", type=Path, help="another checkout, for `regression`")
    parser.add_argument(
        "--titles", type=Path, help="a file of subjects and title, for `text` and `tagger`"
    )
    args = parser.parse_args()
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("numba", "pyarrow", "scipy", "torch")
    )
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
    with tempfile.TemporaryDirectory() as temporary:
        args.folder = (args.folder or Path(temporary)).absolute()
        args.folder.mkdir(parents=True, exist_ok=True)
        yield args


def python_of(environment: str, args: argparse.Namespace) -> Path:
    python: Path = args.python or ROOT / f".venv-{environment}/bin/python"
    if not python.exists():
        raise SystemExit(f"{python} is missing. `make peers` creates the peers' environments.")
    return python


def run(
    module: str,
    *given: Any,
    one_core: bool = False,
    python: Path | None = None,
    checkout: Path = ROOT,
) -> Run:
    """Run `benchmarks.module`, whose last line of output is JSON."""
    pinning = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))] if one_core else []
    command = [*pinning, python or sys.executable, "-m", f"benchmarks.{module}", *given]
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=checkout)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return {"seconds": seconds, **json.loads(done.stdout.splitlines()[-1])}


def chosen(contestants: Sequence[str], args: argparse.Namespace) -> list[str]:
    return [name for name in contestants if not args.only or name in args.only]


def rounds_on(workload: str, args: argparse.Namespace) -> int:
    """Short rows take long, and there it is enough to see who leads."""
    return int(min(args.rounds, 3) if workload == "short" else args.rounds)


def in_turn(contestants: Mapping[str, Callable[[bool], Run]], rounds: int) -> Results:
    """Each is called with whether to check its answer, which it does in an untimed first round.

    The order changes from round to round, since a run feels what the one before it left behind.
    """
    runs: Results = {name: [] for name in contestants}
    for number in range(1 + rounds):
        for name in random.Random(number).sample(list(contestants), len(contestants)):
            runs[name].append(contestants[name](number == 0))
    return {name: own[1:] for name, own in runs.items()}


def warm(paths: Sequence[Path]) -> None:
    """Read files into the page cache, so that the disk's mood decides nothing."""
    os.sync()  # or writing back an earlier run's files would take a core
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.read(2**22):
                pass


def median(runs: list[Run], field: str) -> float:
    return float(statistics.median(run[field] for run in runs))


def print_table(title: str, results: Results, field: str, style: str) -> None:
    """The last column is the first contestant's figure over each one's, and its range."""
    if not all(results.values()):  # with --rounds 0, answers are only checked
        print("\n".join(f"{title}: {name} passed" for name in results))
        return
    first = next(iter(results.values()))
    print(
        f"\n{title}\n\n| | {field.replace('_', ' ')} | range | main process, MB | first / this |"
        "\n|---|---|---|---|---|"
    )
    for name, runs in results.items():
        values, middle = [run[field] for run in runs], median(runs, field)
        spread = f"{min(values):{style}} to {max(values):{style}}"
        peak = max(run["peak_bytes"] for run in runs) / 1e6
        ratio = ratio_of(first, runs, field)
        print(f"| {name} | {middle:{style}} | {spread} | {peak:,.0f} | {ratio} |", flush=True)


def ratio_of(runs: list[Run], others: list[Run], field: str) -> str:
    """Gives the ratio of the medians, and the range of the ratios within each round."""
    rounds = [run[field] / other[field] for run, other in zip(runs, others, strict=True)]
    ratio = median(runs, field) / median(others, field)
    return f"{ratio:.2f} ({min(rounds):.2f} to {max(rounds):.2f})"


def require_epochs(
    name: str, run: Run, n_rows: int, checksums: list[int], *, shuffles: bool = True
) -> None:
    """For what `time_epochs` reports."""
    if "checksums" in run:
        require_equal(name, run["checksums"], checksums)
        require_equal(f"{name}, shuffling,", run["is_shuffled"], shuffles)
    else:
        require_equal(name, run["n_rows"], n_rows)


def require_equal(name: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise SystemExit(f"{name} gave a wrong answer: {found}, not {expected}.")
