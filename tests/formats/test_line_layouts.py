"""A line read by its likeness to earlier ones gives what it would give alone."""

import random
import re

import numpy as np
import pytest

from daskload.formats.mtx.parser import no_layouts, parse_entries
from daskload.formats.text.numbers import value_rule

SHAPE = 60_000_000, 70_000
RULES = [value_rule("float64"), value_rule("int64"), value_rule("float32", is_whole=True)]
LEARNT = [
    b"5117 30 -9.25E-1\n",
    b"12345678 12345 7\n",
    b" 1\t2  +.5d+01 \r\n",
    b"3 4 12345678.1234567e-03\n",
    b"3 4 0.12345678901234\n",
    b"3 4 16777216. % 1 note\n",
    b"1 1 -0\n",
]
UNSUITABLE = [
    b"012345678 1 1\n",
    b"1e1 2 3\n",
    b"1 2.0 3\n",
    b"+1 2 3\n",
    b"1 2 123456789\n",
    b"1 2 1.234567890123456\n",
    b"1 2 1e000000001\n",
    b"1 2 -inf\n",
]


def read(text, rule, layouts, has_indices=True, has_values=True):
    out = np.empty((3, len(text)), np.int64)
    text = np.frombuffer(bytearray(text), np.uint8)
    n, fault, _ = parse_entries(text, SHAPE, 1, has_indices, has_values, rule, layouts, *out)
    return out[0 if has_indices else 2 : 2 + has_values, :n].T.tolist(), fault


def taught(line, rule, **fields):
    layouts = no_layouts()
    read(b"\n" * 8 + line + b"\n" * 64, rule, layouts, **fields)
    return layouts


def assert_alike(model, lines, rule, **fields):
    """The model's layout is put in every slot, so that no hash spares it a comparison."""
    layouts = taught(model, rule, **fields)
    if layouts["is_taken"].any():
        layouts[:] = layouts[layouts["is_taken"].argmax()]
    for line in lines:
        by_layout = read(b"\n" * 8 + line + b"\n" * 64, rule, layouts, **fields)
        assert by_layout == read(line, rule, layouts, **fields), line


def with_other_digits(line, n):
    rng = random.Random(0)
    for _ in range(n):
        yield re.sub(rb"\d", lambda _: bytes([rng.choice(b"000123456789")]), line)


@pytest.mark.parametrize("line", LEARNT + UNSUITABLE)
def test_usual_lines_are_learnt(line):
    layouts = taught(line, RULES[0])
    assert layouts["is_taken"].sum() == 1
    assert layouts["leeway"].any() == (line in LEARNT)


def test_a_known_layout_is_what_reads_the_line():
    layouts = taught(b"1 1 5\n", RULES[1])
    layouts["is_negative"] = True
    assert read(b"\n" * 8 + b"2 3 7\n" + b"\n" * 64, RULES[1], layouts) == ([[1, 2, -7]], 0)


@pytest.mark.parametrize("line", LEARNT + UNSUITABLE)
@pytest.mark.parametrize("rule", RULES)
def test_other_digits(line, rule):
    assert_alike(line, with_other_digits(line, 300), rule)


@pytest.mark.parametrize("line", LEARNT)
def test_every_change_of_one_byte(line):
    changed = (
        line[:i] + bytes([byte]) + line[i + 1 :] for i in range(len(line)) for byte in range(256)
    )
    assert_alike(line, changed, RULES[0])


@pytest.mark.parametrize(
    ("line", "fields"),
    [(b"12 345\r\n", {"has_values": False}), (b"-1.25e+01\n", {"has_indices": False})],
)
def test_patterns_and_arrays(line, fields):
    assert taught(line, RULES[0], **fields)["leeway"].any()
    assert_alike(line, with_other_digits(line, 300), RULES[0], **fields)
