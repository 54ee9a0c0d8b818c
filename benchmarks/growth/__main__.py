"""Runs each case at its size and at ten times that, in turn, and prints how its costs grew."""

import argparse
import ctypes
import gc
import importlib
import pkgutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa

from benchmarks import contestant, growth, harness
from benchmarks.growth import CASES
from benchmarks.harness import Run

_TIMES = 10


def measure(name: str, size: str, warming_size: str) -> Run:
    """Run one case in this process. A smaller run comes first, to import and compile."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        CASES[name].prepare(int(warming_size), Path(first))()
        work = CASES[name].prepare(int(size), Path(second))
        held_bytes = _reset_peak()
        started = time.perf_counter()
        counts = work() or {}
        seconds = time.perf_counter() - started
        added_bytes = contestant.memory("VmHWM") - held_bytes
    return {"work_seconds": seconds, "added_bytes": added_bytes, "counts": counts}


def _reset_peak() -> int:
    """Give back what preparing has freed, since reusing it would hide the work's own memory."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return contestant.memory("VmRSS")


def _compare(name: str, args: argparse.Namespace) -> str:
    case = CASES[name]
    size = max(round(case.size * args.scale), 2)
    sizes = size, _TIMES * size
    run = partial(harness.run, "growth", "measure", name)
    rounds = [[run(n, max(size // _TIMES, 2)) for n in sizes] for _ in range(max(args.rounds, 1))]
    small, large = ([runs[side] for runs in rounds] for side in (0, 1))
    seconds = [harness.median(runs, "work_seconds") for runs in (small, large)]
    megabytes = [harness.median(runs, "added_bytes") / 1e6 for runs in (small, large)]
    counts = (
        f"{key}: {n:,} / {large[0]['counts'][key]:,}" for key, n in small[0]["counts"].items()
    )
    cells = [
        case.title,
        f"{sizes[0]:,} / {sizes[1]:,}",
        str(_TIMES if case.job_grows else 1),
        f"{seconds[0]:.3f} / {seconds[1]:.3f}",
        f"{seconds[1] / seconds[0]:.1f}",
        f"{megabytes[0]:,.0f} / {megabytes[1]:,.0f}",
        "; ".join(counts),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    for module in pkgutil.iter_modules(growth.__path__):
        if module.name != "__main__":
            importlib.import_module(f"{growth.__name__}.{module.name}")
    if sys.argv[1:2] == ["measure"]:
        contestant.enter({"measure": measure})
        return
    with harness.arguments(__doc__, rounds=3) as args:
        print("\n| | Sizes | The job grows | Seconds | The time grows | Added MB | |")
        print("|---" * 7 + "|")
        for name in CASES:
            if not args.only or name.startswith(tuple(args.only)):
                print(_compare(name, args), flush=True)


if __name__ == "__main__":
    main()
