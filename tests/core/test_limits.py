"""The limits of a container or a Slurm job are seen, as Dask sees them."""

import builtins
import os
import resource
import sys

import dask.system
import distributed.system
import pytest

from daskload.core.system import available_cores, available_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs control groups")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what a machine of 64 cores has in /proc/self/cgroup, and below /sys/fs/cgroup."""
    real_open = open

    def redirected(path, *arguments, **keywords):
        if str(path).startswith(("/proc/self/cgroup", "/sys/fs/cgroup")):
            path = f"{tmp_path}{path}"
        return real_open(path, *arguments, **keywords)

    def set_up(groups, files):
        texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (texts | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(builtins, "open", redirected)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(dask.system, "psutil", None)  # which would find the real cores
    return set_up


VERSION_1 = {"cpu,cpuacct/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "n_cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/one", {"pod/one/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("4:cpu,cpuacct:/docker/1", VERSION_1 | {"cpu,cpuacct/cpu.cfs_quota_us": 400000}, 4),
        ("4:cpu,cpuacct:/", VERSION_1 | {"cpu,cpuacct/cpu.cfs_quota_us": -1}, 64),
    ],
)
def test_a_cpu_quota(machine, groups, files, n_cores):
    machine(groups, files)
    assert available_cores() == n_cores == dask.system.cpu_count()


def test_the_memory_limit_that_slurm_sets_on_a_process(machine, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**28, 2**28))
    assert available_memory() == 2**28 == distributed.system.memory_limit()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job_7/step_0", {"job_7/memory.max": 2**28, "job_7/step_0/memory.max": "max"}),
        ("5:memory:/job_7/step_0\n4:cpu:/", {"memory/job_7/memory.limit_in_bytes": 2**28}),
    ],
)
def test_the_memory_limit_that_slurm_sets_on_a_jobs_group(machine, groups, files):
    machine(groups, files)
    assert available_memory() == 2**28
