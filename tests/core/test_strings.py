"""The hash table and the sort of strings, against Python's dict and sorted."""

import numpy as np
import pyarrow as pa
import pytest

from daskload.core.string_index import StringIndex, StringSet
from daskload.core.string_sort import sorted_order
from daskload.storage.string_lists import decode_stream, encode_batches, stream_of


def drawn(seed, n):
    """Strings with repeats, NULs, long shared starts, and every length around a word's."""
    rng = np.random.default_rng(seed)
    starts = ["", "a", "http://example.org/a/long/path/", "ää", "\0"]
    letters = ["a", "b", "\0", "é", "😀"]
    return [
        starts[rng.integers(5)]
        + "".join(letters[i] for i in rng.integers(5, size=rng.integers(12)))
        for _ in range(n)
    ]


@pytest.mark.parametrize("n", [0, 1, 30, 5000])
def test_the_sort_is_pythons(n):
    texts = drawn(n, n)
    order = sorted_order(pa.array(["cut off", *texts], pa.large_string())[1:])
    assert order.tolist() == sorted(range(n), key=texts.__getitem__)


def test_a_set_numbers_strings_as_they_first_come_and_an_index_finds_them():
    ids = ["0" * n + end for n in range(10) for end in ("", "7", ":", "9/", "99")]
    texts = [*drawn(0, 3000), None, *map(str, range(40_000)), *ids, *drawn(0, 100), "x" * 5000]
    expected = {text: n for n, text in enumerate(dict.fromkeys(t for t in texts if t is not None))}
    found = StringSet()
    array = pa.array(texts, pa.large_string())
    places = np.concatenate([found.add(array[:1001]), found.add(array[1001:])])
    assert places.tolist() == [expected.get(text, -1) for text in texts]
    assert found.strings().to_pylist() == list(expected)

    asked = [*texts, *drawn(1, 1000)]
    places = StringIndex(found.strings()).places(pa.array(asked))
    assert places.tolist() == [expected.get(text, -1) for text in asked]


def test_batches_that_were_encoded_apart_make_one_stream():
    texts = drawn(2, 50)
    parts = [pa.array(some, pa.large_string()) for some in (texts[:20], [], texts[20:])]
    assert decode_stream(b"".join(stream_of(map(encode_batches, parts)))).to_pylist() == texts
    assert decode_stream(b"".join(stream_of([]))).to_pylist() == []
