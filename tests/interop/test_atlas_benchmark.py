import sys

import pytest
from helpers import ROOT, python


@pytest.mark.timeout(900)
def test_a_tiny_run_gives_the_peers_answers():
    """On fewer cells, the curve that scanpy fits is singular."""
    flags = ["--scale", 0.2, "--rounds", 0, "--python", sys.executable]
    report = python("-m", "benchmarks.atlas", *flags, cwd=ROOT).stdout
    assert report.count("passed") == 6
    assert "200,000 cells, export" in report
