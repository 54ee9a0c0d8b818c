"""Tells a line of totals, which spreadsheets and reports put below a table, from a row."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.sources.formats.csv.layout import Layout
from daskload.sources.formats.csv.marks import Marks
from daskload.sources.formats.csv.splitting import Cells
from daskload.sources.text.cells import kind_of, present, typed
from daskload.support.arrays import Array

_TITLE = re.compile(
    r"((grand|overall|col(umn)?)\W?)?(tota(l[esit]?|al)|sums?|summ[ae]|som(me|a)|suma|all"
    r"|gesamt(summe|ergebnis)?|insgesamt|razem|yhteensä|итого|всего|合计|总计|合計|총합계|합계)"
    r"( (général|general|geral))?:?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(
    r"(mean|average|avg|median|m(in|ax)(imum)?|count|sd|st(d|dev|ddev)|mittelwert|moyenne):?",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_LEAST_TERMS = 3  # a row may well equal the sum of fewer by chance
_MOST_CELLS = 2000  # of the first rows, which every file's last line is compared with
_FLOAT_ERROR = 1e-9


class Claim(NamedTuple):
    """A line that may hold its table's totals."""

    is_titled: bool  # "Total", or a word like it
    places: list[int]  # of its numbers
    numbers: Array
    units: Array  # of each number's last digit, to which it may have been rounded

    @classmethod
    def of(cls, cells: Sequence[str], layout: Layout) -> Claim | None:
        """None if the first rows are enough to show that it is a row, as they nearly always are."""
        plain = _plain(cells, layout.dialect.marks)
        places = [place for place, cell in enumerate(plain) if _DIGITS.fullmatch(cell)]
        is_titled = has_total_title(cells)
        numbers = np.array([float(plain[place]) for place in places])
        if not numbers.any() or not (is_titled or _exceeds_first_rows(places, numbers, layout)):
            return None
        digits = [Decimal(plain[place]).as_tuple().exponent for place in places]
        return cls(is_titled, places, numbers, 10.0 ** np.minimum(digits, 0))

    def matches(self, sums: Array) -> bool:
        """Whether every number agrees. `sums` is what `sums_of` gives for the other rows.

        Under a title, some may be means. Without one, they must agree by more than chance.
        """
        totals, n_terms, n_numbers = sums
        if not self.is_titled:
            is_exact = np.abs(totals - self.numbers) <= _FLOAT_ERROR * np.abs(totals)
            return bool(is_exact.all() and np.count_nonzero(n_terms >= _LEAST_TERMS) > 1)
        is_sum = self._equals(totals, n_terms)
        is_mean = self._equals(totals / np.maximum(n_numbers, 1), 0 * n_terms)
        return bool((is_sum | is_mean).all() and self.numbers[is_sum].any())

    def matches_in_part(self, sums: Array) -> bool:
        """Whether a titled line has the sums of half of the columns that have several terms."""
        totals, n_terms, _ = sums
        is_telling = (n_terms > 1) & (totals != 0)
        n_agreeing = np.count_nonzero(self._equals(totals, n_terms) & is_telling)
        return bool(self.is_titled and 2 * n_agreeing >= np.count_nonzero(is_telling) > 0)

    def matches_half(self, sums: Array) -> bool:
        """Whether the rows that were summed count each value twice, as they do with a total."""
        totals, n_terms, n_numbers = sums
        halved = np.stack([totals / 2, n_terms, n_numbers])
        return self.is_titled and n_terms.max() >= _LEAST_TERMS and self.matches(halved)

    def _equals(self, expected: Array, n_terms: Array) -> Array:
        """Allows for the rounding of each term, and of the result."""
        rounding = np.where(self.units < 1, n_terms + 1, 1) * self.units / 2
        allowed = _FLOAT_ERROR * np.abs(expected) + np.minimum(rounding, np.abs(expected) / 20)
        return np.asarray(np.abs(expected - self.numbers) <= allowed)


def is_class(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether other rows have this one's title too, as those of the diagnosis ALL do."""
    title = _title(cells)
    place = cells.index(title)
    return any(row[place] == title for row in others)


def has_total_title(cells: Sequence[str]) -> bool:
    return bool(_TITLE.fullmatch(_title(cells)))


def is_summary(cells: Sequence[str]) -> bool:
    """Whether a line is titled as a total, or as another statistic that may stand beside one."""
    return has_total_title(cells) or bool(_STATISTIC.fullmatch(_title(cells)))


def _title(cells: Sequence[str]) -> str:
    return next((cell for cell in cells if kind_of(cell) == "text"), "")


def sums_of(cells: Cells, places: Sequence[int]) -> Array:
    """Each column's sum, its count of terms that are not zero, and its count of all numbers."""
    return _sums(cells.dialect.marks.plain(cells.columns(places, is_lenient=True)), len(places))


def sums_of_lines(rows: Sequence[Sequence[str]], places: Sequence[int], marks: Marks) -> Array:
    texts = pa.array([row[place] for place in places for row in rows], pa.large_string())
    return _sums(marks.plain(texts), len(places))


def _sums(texts: pa.Array, n_columns: int) -> Array:
    numbers = _floats(texts).reshape(n_columns, -1)
    is_there = np.asarray(present(texts).is_valid()).reshape(n_columns, -1)
    return np.stack([numbers.sum(axis=1), np.count_nonzero(numbers, axis=1), is_there.sum(axis=1)])


def has_total_column(layout: Layout, places: Sequence[int]) -> bool:
    """Whether the last of these columns is titled as a total, and is one in the first rows."""
    if len(places) < 2 or not layout.sample or not _TITLE.fullmatch(layout.names[places[-1]]):
        return False
    numbers = _sample_numbers(layout, places, layout.sample)
    return bool(np.allclose(numbers[:, :-1].sum(axis=1), numbers[:, -1], rtol=1e-3, atol=0))


def _exceeds_first_rows(places: list[int], numbers: Array, layout: Layout) -> bool:
    """A total is at least the sum of its first terms, in a column that has no negative ones."""
    rows = layout.sample[:-1]  # the last may be the line itself
    if len(rows) < _LEAST_TERMS or len(places) < 2:
        return False
    first = _sample_numbers(layout, places, rows[: max(_MOST_CELLS // len(places), _LEAST_TERMS)])
    sums = first.sum(axis=0)
    is_telling = (first >= 0).all(axis=0) & (sums > 0)
    if not is_telling.any():  # then only a file that is all in the sample can be judged cheaply
        return bool(np.allclose(sums, numbers))
    return bool((numbers >= sums * (1 - _FLOAT_ERROR))[is_telling].all())


def _sample_numbers(layout: Layout, places: Sequence[int], rows: list[list[str]]) -> Array:
    texts = pa.array([row[place] for row in rows for place in places], pa.large_string())
    return _floats(layout.dialect.marks.plain(texts)).reshape(len(rows), -1)


def _floats(texts: pa.Array) -> Array:
    """Sums skip what is missing, so that is 0."""
    numbers = typed(texts, pa.float64()).fill_null(0).to_numpy()
    return np.asarray(np.nan_to_num(numbers, posinf=0, neginf=0))


def _plain(cells: Sequence[str], marks: Marks) -> list[str]:
    return list(marks.plain(pa.array(cells, pa.large_string())).to_pylist())
