"""Number parsing, bit for bit against Python's own."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskload.formats.mtx.parser import no_layouts, parse_entries
from daskload.formats.text.numbers import FRACTION, INEXACT, NOT_A_NUMBER, TOO_LARGE, value_rule

MALFORMED = ["-", ".", "1e", "1e+", "0x10", "1_0", "1.2.3", "infi", "nan1", "--1", "1,5", "1f"]


def parse(tokens, dtype="float64", is_whole=False):
    """The values, or the fault. Read twice: near a text's end, numbers take another route."""
    results = []
    for padding in ("", "\n" * 99):
        text = np.frombuffer(
            bytearray(("\n".join(f"1 1 {t}" for t in tokens) + padding).encode()), "u1"
        )
        rows, columns, words = np.empty((3, len(tokens) + 1), np.int64)
        rule = value_rule(dtype, is_whole=is_whole)
        n, fault, _ = parse_entries(
            text, (1, 1), 1, True, True, rule, no_layouts(), rows, columns, words
        )
        results.append(fault or words[:n].tolist())
    assert results[0] == results[1]
    return results[0]


def assert_as_python(tokens):
    expected = np.array([float(token.lower().replace("d", "e")) for token in tokens])
    assert parse(tokens) == expected.view(np.int64).tolist()


@pytest.mark.parametrize("style", ["%r", "%.7e", "%.15g", "%.17g", "%.18e", "%.25e", "%.40f"])
def test_random_doubles(style):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 0x7FE << 52, 10_000).view(np.float64)
    usual = rng.standard_normal(10_000) * 10.0 ** rng.integers(-8, 20, 10_000)
    assert_as_python([style % value for value in [*anywhere.tolist(), *usual.tolist()]])


def test_a_number_that_needs_the_exact_comparison():
    assert_as_python(["8.11791546790095e-10"])


def test_halfway_points_and_their_neighbours():
    rng = np.random.default_rng(1)
    edges = [0, 5e-324, 2.2250738585072009e-308, 2.0**53, 1e22, 1e23, 1.7976931348623155e308]
    tokens = []
    with localcontext(prec=1200):
        for low in [
            *edges,
            *rng.integers(0, 0x7FE << 52, 500).view(float),
            *rng.random(500) * 2**60,
        ]:
            halfway = (Decimal(low) + Decimal(np.nextafter(low, np.inf))) / 2
            tokens += [str(halfway + halfway.scaleb(-900) * sign) for sign in (-1, 0, 1)]
            tokens += [f"{halfway:.{digits}e}" for digits in (16, 18, 19, 30)]
    assert_as_python(tokens)


@settings(max_examples=400)
@given(
    st.from_regex(
        r"[+-]?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eEdD][+-]?0{0,5}[0-9]{1,2})?",
        fullmatch=True,
    )
)
def test_any_spelling(token):
    assert_as_python([token])


def test_words_and_extremes():
    assert_as_python(
        ["inf", "-Infinity", "+INF", "nan", "NaN", "-0", "1e-400", "0e999999999999999999"]
    )
    assert_as_python(["0." + "0" * 5000 + "1e5001", "0" * 100 + "7", "1.7976931348623158e308"])


@given(st.integers(-(2**63), 2**63 - 1), st.sampled_from(["{}", "{}.000", "{}0e-1", "{:+}"]))
def test_integers_are_exact(value, style):
    assert parse([style.format(value)], "int64") == [value]


@pytest.mark.parametrize(
    ("token", "dtype", "is_whole", "fault"),
    [
        *((token, "float64", False, NOT_A_NUMBER) for token in MALFORMED),
        ("1.7976931348623159e308", "float64", False, TOO_LARGE),
        ("-3.4028236e38", "float32", False, TOO_LARGE),
        ("9223372036854775808", "int64", False, TOO_LARGE),
        ("18446744073709551617", "int64", False, TOO_LARGE),
        ("1e19", "int64", False, TOO_LARGE),
        ("2.5", "int64", False, FRACTION),
        ("1.00000000000000000000001", "int64", False, FRACTION),
        ("nan", "int64", False, FRACTION),
        ("16777217", "float32", True, INEXACT),
        ("-9007199254740993", "float64", True, INEXACT),
        ("9223372036854775807", "float64", True, INEXACT),
    ],
)
def test_refusals(token, dtype, is_whole, fault):
    assert parse([token], dtype, is_whole) == fault


def test_large_whole_numbers_pass_when_they_stay_exact():
    tokens = ["16777216", "16777218", "3e+05", "8589934592", "20000000.5", "3.4028235e38"]
    expected = np.array(list(map(float, tokens))).view(np.int64).tolist()
    assert parse(tokens[:-1], "float32", is_whole=True) + parse(tokens[-1:], "float32") == expected
