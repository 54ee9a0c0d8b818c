"""The benchmarks run, and their contestants give right answers. Nothing here is timed."""

import sys

import pytest
from helpers import ROOT, python

from benchmarks.targets import Target


@pytest.mark.parametrize(
    ("name", "contestants"),
    [
        ("conversion", ["daskload", "SciPy script", "Polars script", "DuckDB script"]),
        ("loading", ["Loader", "2 workers", "SciPy indexing in RAM", "WebDataset"]),
    ],
)
@pytest.mark.slow
def test_a_tiny_run(name, contestants):
    flags = ["--scale", 0.002, "--rounds", 0, "--workloads", "short", "--python", sys.executable]
    report = python("-m", f"benchmarks.{name}", *flags, "--only", *contestants, cwd=ROOT).stdout
    assert all(f"{contestant} passed" in report for contestant in contestants)


@pytest.mark.parametrize(("is_ceiling", "verdict"), [(True, "**missed**"), (False, "met")])
def test_a_target_is_judged_before_rounding(is_ceiling, verdict):
    assert str(Target("time", 0.6004, [], 0.6, is_ceiling)).endswith(f"| {verdict} |")


@pytest.mark.slow
def test_a_tiny_run_of_like():
    flags = ["--scale", 0.002, "--rounds", 0, "--workloads", "W1"]
    report = python("-m", "benchmarks.like", *flags, cwd=ROOT).stdout
    assert report.count("passed") == 9
