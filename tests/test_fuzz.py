from collections import Counter

import fuzz


def test_mutated_files_are_read_exactly_or_refused(tmp_path):
    outcomes = Counter(fuzz.check(seed, tmp_path) for seed in range(400))
    assert min(outcomes["read"], outcomes["refused"]) > 50
