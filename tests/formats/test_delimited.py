"""The splitter of lines that tables and lists of names share, and their two delimiters."""

import csv
from itertools import product

import pytest

from daskload.formats.text.delimited import (
    StrayQuoteError,
    find_list_delimiter,
    find_table_delimiter,
    split_line,
)


@pytest.mark.parametrize("delimiter", ", \t")
def test_strict_splitting_agrees_with_pythons_csv(delimiter):
    for line in map("".join, product('a", \t', repeat=5)):
        try:
            expected = next(csv.reader([line], delimiter=delimiter, strict=True))
        except csv.Error:
            with pytest.raises(StrayQuoteError):
                split_line(line, delimiter, is_strict=True)
        else:
            cells = split_line(line, delimiter, is_strict=True).cells
            assert cells == [cell.strip() for cell in expected], line


def test_a_table_allows_padding_and_stray_quotes():
    assert split_line('1, "a, b" ,"open', ",") == (["1", "a, b", '"open'], [False, True, False])
    assert split_line('1 \t "a b"', " ").cells == ["1", "a b"]


@pytest.mark.parametrize(
    ("lines", "is_named_csv", "of_table", "of_list"),
    [
        (["T cell, naive", "B cell, memory"], False, ",", "\t"),
        (["Actb,GO:1;GO:2", "Cd4,GO:3;GO:4"], True, ";", ","),
    ],
)
def test_a_list_needs_more_proof_of_a_delimiter(lines, is_named_csv, of_table, of_list):
    assert find_table_delimiter(lines, None) == of_table
    assert find_list_delimiter(lines, is_named_csv=is_named_csv) == of_list
