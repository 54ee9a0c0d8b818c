"""The benchmarks run, and their contestants give right answers. Nothing here is timed."""

import sys

import pyarrow as pa
import pytest
import torch
from helpers import ROOT, python

from benchmarks.harness import ratio_of

writes_csv = pytest.mark.skipif(
    int(pa.__version__.split(".")[0]) < 22, reason="it cannot write a header without quotes"
)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n_contestants"), [("text", 3), pytest.param("logs", 4, marks=writes_csv)]
)
def test_a_tiny_run_from_raw_records(name, n_contestants):
    flags = ["--scale", 0.002, "--rounds", 0, "--python", sys.executable]
    report = python("-m", f"benchmarks.{name}", *flags, cwd=ROOT).stdout
    assert report.count("passed") == n_contestants


def test_a_ratio_is_of_medians_and_its_range_is_of_rounds():
    ours, theirs = ([{"seconds": each} for each in side] for side in ([2, 9, 4], [1, 3, 8]))
    assert ratio_of(ours, theirs, "seconds") == "1.33 (0.50 to 3.00)"


@pytest.mark.slow
def test_a_tiny_run_of_like():
    flags = ["--scale", 0.002, "--rounds", 0, "--workloads", "W1"]
    report = python("-m", "benchmarks.like", *flags, cwd=ROOT).stdout
    assert report.count("passed") == 9


@pytest.mark.slow
@writes_csv
def test_a_tiny_run_of_clicks():
    flags = ["--scale", 0.001, "--rounds", 0, "--python", sys.executable]
    report = python("-m", "benchmarks.clicks", *flags, cwd=ROOT).stdout
    assert report.count("passed") == 4


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.5", reason="its pad_sequence cannot pad on the left")
def test_a_tiny_run_of_sequences():
    report = python("-m", "benchmarks.sequences", "--scale", 0.001, "--rounds", 0, cwd=ROOT).stdout
    assert report.count("passed") == 5


@pytest.mark.slow
def test_a_tiny_run_of_groups():
    flags = ["--scale", 0.002, "--rounds", 0, "--workloads", "short"]
    report = python("-m", "benchmarks.groups", *flags, cwd=ROOT).stdout
    assert all(f"{way} passed" in report for way in ("groups", "cut to 32 rows", "plain"))


@pytest.mark.slow
def test_a_tiny_run_of_the_taggers_memory():
    report = python("-m", "benchmarks.tagger_scale", "--scale", 0.001, cwd=ROOT).stdout
    assert "74,000 rows" in report
    assert "The smaller peak is" in report
