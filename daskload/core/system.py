"""How many cores and how much memory this process may use, and how it gives memory back."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

import psutil
import pyarrow as pa


def available_cores() -> int:
    """The cores that this process may run on, within any CPU quota of its container or job."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    for folder in _control_groups("cpu"):
        with suppress(ValueError):  # the files are missing, or say "max"
            # Version 2 has both numbers in one file, and version 1 a file for each.
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            quota, period = (int(word) for name in names for word in _text(folder / name).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def release_memory() -> None:
    """Returns freed memory to the system. Arrow's pool and glibc's allocator would both keep it."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_memory() -> int:
    """The machine's memory, or the limit of this process's container or Slurm job."""
    limits = [psutil.virtual_memory().total]
    if sys.platform != "win32":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_RSS)[1])
    for folder in _control_groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(ValueError):  # the file is missing, or says "max"
                limits.append(int(_text(folder / name)))
    return min(limit for limit in limits if limit > 0)


def _control_groups(controller: str) -> Iterator[PurePosixPath]:
    """The folders of this process's control group and those above it, whose limits all apply.

    Dask reads such files too, but a loader and a served model must not need to import it.
    """
    root = PurePosixPath("/sys/fs/cgroup")
    yield from (root, root / controller)
    for line in _text(PurePosixPath("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            group = PurePosixPath(path.lstrip("/"))
            yield from (root / controllers / each for each in (group, *group.parents))


def _text(path: PurePosixPath) -> str:
    """Empty if the file cannot be read."""
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
