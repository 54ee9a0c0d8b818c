import sys

from helpers import ROOT, python


def test_a_tiny_run_gives_the_peers_answers():
    flags = ["--scale", 0.05, "--rounds", 0, "--python", sys.executable]
    report = python("-m", "benchmarks.atlas", *flags, cwd=ROOT).stdout
    assert report.count("passed") == 6
    assert "50,000 cells, export" in report
