"""Facts about the machine and the installation."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def source_digest(*words: str) -> str:
    """A digest of this package's source files, or of those in which one of `words` occurs."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    texts = (path.read_text(encoding="utf-8") for path in paths)
    chosen = "".join(text for text in texts if not words or any(w in text for w in words))
    return hashlib.sha256(chosen.encode()).hexdigest()[:8]


def available_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory() -> int:
    """The machine's, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
