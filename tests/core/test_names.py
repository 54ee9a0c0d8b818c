"""Lists of names over Arrow, against Python's lists and its JSON."""

import json
import pickle
import zlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from daskload.core.compatibility import differences
from daskload.core.digests import checksum
from daskload.core.meaning import Axis, Meaning
from daskload.core.names import Names
from daskload.core.schema import Schema


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text(), max_size=6))
@example(["".join(map(chr, range(300))), "\uffff\U00010000\U0010ffff", ""])
def test_checksums_are_those_of_json(texts):
    names = Names.of(texts)
    assert checksum(names) == checksum(texts)
    if texts:
        assert Axis(len(texts), names).mixed(1).mixed_names == zlib.crc32(
            json.dumps(texts).encode()
        )


@pytest.mark.parametrize("length", [0, 3, 40_000])
def test_names_act_as_their_list(length):
    texts = [f"é{number}" for number in range(length)]
    names = Names.of(texts)
    assert (list(names), names[-2:], len(names)) == (texts, texts[-2:], length)
    assert names == texts == pickle.loads(pickle.dumps(names))
    assert names != [*texts, "more"]
    assert checksum(names) == checksum(texts)
    assert Names.from_json(json.loads(json.dumps(names.to_json()))) == texts
    assert names.padded(length + 1) == [*texts, f"#{length}"]
    assert len(repr(names)) < 100


def test_the_first_other_name_of_a_long_list_is_found():
    texts = [str(number) for number in range(10_000)]
    model, other = (
        Meaning("", Schema.of([]), Axis(10_000, each), Axis(0))
        for each in (texts, [*texts[:9000], "x", *texts[9001:]])
    )
    [difference] = differences(model, other)
    assert difference.text == "in its feature_names, feature 9000 is 'x', not '9000'"


def test_columns_past_the_names_go_by_their_numbers():
    assert Names.of(["a", "b"]).at(np.array([7, 1, 2, 0])) == ["#7", "b", "#2", "a"]
