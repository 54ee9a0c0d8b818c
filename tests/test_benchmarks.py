"""The benchmarks run, and their contestants give right answers. Nothing here is timed."""

import pytest
from helpers import ROOT, python


@pytest.mark.parametrize(
    ("name", "contestant"), [("conversion", "DuckDB script"), ("loading", "2 workers")]
)
def test_a_tiny_run(name, contestant):
    flags = ["--scale", 0.002, "--rounds", 0, "--workloads", "short"]
    assert f"{contestant} is right" in python("-m", f"benchmarks.{name}", *flags, cwd=ROOT).stdout
