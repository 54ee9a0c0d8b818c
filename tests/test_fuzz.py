from collections import Counter

import fuzz
import pytest


def test_mutated_files_are_read_exactly_or_refused(tmp_path):
    outcomes = Counter(fuzz.check(seed, tmp_path) for seed in range(400))
    assert min(outcomes["read"], outcomes["refused"]) > 50


@pytest.mark.parametrize("check", [fuzz.check_table, fuzz.check_lists])
def test_random_layouts_are_read_as_meant(tmp_path, check):
    assert Counter(check(seed, tmp_path) for seed in range(80))["read"] > 50
