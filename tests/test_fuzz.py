"""Runs a few hundred seeds of each fuzzer."""

import signal
from collections import Counter

import fuzz
import pytest
from helpers import ROOT, python


def test_mutated_files_are_read_exactly_or_refused(tmp_path):
    outcomes = Counter(fuzz.check(seed, tmp_path) for seed in range(400))
    assert min(outcomes["read"], outcomes["refused"]) > 50


@pytest.mark.parametrize("check", [fuzz.check_table, fuzz.check_lists])
def test_random_layouts_are_read_as_meant(tmp_path, check):
    assert Counter(check(seed, tmp_path) for seed in range(80))["read"] > 50


@pytest.mark.integration
def test_the_gather_stays_within_damaged_pages():
    """In a process of its own, which a read beyond them would kill."""
    code = "import fuzz_gather as f; print(*(f.check_gather(seed) for seed in range(3000)))"
    outcomes = Counter(python("-c", code, cwd=ROOT / "tests").stdout.split())
    assert min(outcomes["read"], outcomes["refused"]) > 300


@pytest.mark.integration
def test_reading_beyond_the_fuzzed_bytes_would_be_noticed():
    code = "import ctypes, fuzz_gather as f; ctypes.string_at(f.fenced(b'ab', 1).ctypes.data, 3)"
    assert python("-c", code, cwd=ROOT / "tests", check=False).returncode == -signal.SIGSEGV
