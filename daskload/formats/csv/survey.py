"""Surveys CSV files in one pass: counts their rows, and finds the kinds of cell in some columns.

Spreadsheets and reports often put a line of totals below a table. A file that may have one is
surveyed a second time, to sum its columns. The line is then left out, refused, or kept as a row.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.errors import InputError
from daskload.core.rows import large_strings, numpy_view
from daskload.formats.csv.cells import Cells
from daskload.formats.csv.layout import Layout
from daskload.formats.csv.marks import Marks
from daskload.formats.csv.splitting import (
    CutCellError,
    Dialect,
    EnclosedRowsError,
    QuoteError,
    RowChunk,
    count_quotes,
    count_rows,
    holds_byte,
    ranges_of_rows,
    row_chunks,
    row_start,
)
from daskload.formats.source import CountingPass
from daskload.formats.text.cells import CellKind, each_kind, kind_of, plain_kinds, present, typed
from daskload.formats.text.delimited import split_line
from daskload.formats.text.files import (
    MAX_LINE_BYTES,
    Line,
    SourceFile,
    TextRange,
    UnreadableSourceError,
)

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

_TAIL_LINES = 6  # a total, and a few statistics below it


class Question(NamedTuple):
    """What is to be found out about a file."""

    file: SourceFile
    layout: Layout
    places: Sequence[int]  # the columns whose kinds are wanted
    listed: int | None  # a column to keep whole
    verbatim: Sequence[int] = ()  # those of the places that are wanted as they are written
    words: Sequence[int] = ()  # columns of free text, in which "all" is as likely a row's


class Span(NamedTuple):
    """A range of a file, and the rows that it holds."""

    range: TextRange
    first_row: int
    n_rows: int


class Survey(NamedTuple):
    """What was found out about a file."""

    n_rows: int
    spans: list[Span]
    kinds: Array  # a `CellKind` for each of the places. Beside `TEXT`, only `WHOLE_FLOAT` is sure.
    listed: list[str]
    is_raw: bool


class _RangeQuestion(NamedTuple):
    """As much of a `Question` as a task needs."""

    dialect: Dialect
    places: Sequence[int]
    listed: int | None
    verbatim: Sequence[int]
    stop: int | None = None  # the first byte of a line that may hold totals
    summed: Sequence[int] = ()


class _RangeSurvey(NamedTuple):
    """What was found in one range."""

    n_rows: int
    n_kept: int  # up to the last that holds anything
    kinds: Array
    listed: list[str]
    sums: Array
    tail: list[Line]  # the last rows, if they are near the end of the file


def survey(questions: Sequence[Question], range_bytes: int, count: CountingPass) -> list[Survey]:
    """Surveys each file. `count` runs a function on each range, in parallel."""
    ranges = [q.file.ranges(q.layout.body_start, range_bytes) for q in questions]
    questions, found = list(questions), _survey_ranges(_plans(questions), ranges, count)

    # A range that ended within quotes was cut badly, so its file is cut again, between rows.
    cut = [n for n, each in enumerate(found) if len(each) > 1 and _has_cut_cell(each)]
    if cut:
        plans = _plans(questions)
        wholes = [_joined(ranges[n]) for n in cut]
        anew = count(partial(_cut_into_rows, plans, range_bytes), wholes)
        for n, texts, each in zip(cut, anew, _survey_ranges(plans, anew, count), strict=True):
            ranges[n], found[n] = texts, each

    raw = _raw_files(questions, ranges, found, count)
    for n in raw:
        file, layout = questions[n].file, questions[n].layout
        dialect = layout.dialect._replace(is_raw=True)
        questions[n] = questions[n]._replace(layout=layout._replace(dialect=dialect))
        ranges[n] = file.ranges(layout.body_start, range_bytes)
    plans = _plans(questions)
    if raw:
        again = _survey_ranges(plans, [ranges[n] for n in raw], count)
        for n, each in zip(raw, again, strict=True):
            found[n] = each
    _raise_first_refusal(found)

    found = _without_totals(questions, plans, ranges, found, count)
    return [_combined(*each) for each in zip(questions, ranges, found, strict=True)]


def _plans(questions: Sequence[Question]) -> dict[str, _RangeQuestion]:
    return {
        str(q.file): _RangeQuestion(q.layout.dialect, q.places, q.listed, q.verbatim)
        for q in questions
    }


def _raw_files(
    questions: Sequence[Question],
    ranges: list[list[TextRange]],
    found: list[list[Any]],
    count: CountingPass,
) -> list[int]:
    """Finds the files with tabs that were refused for a quote, and whose writer quotes nothing.

    In those, more cells have a quote that no writer of quotes would leave than have doubled ones.
    """
    suspects = [
        n
        for n, dialect in enumerate(question.layout.dialect for question in questions)
        if dialect.delimiter == "\t"
        and not dialect.quotes_text
        and isinstance(_first_refusal(found[n]), QuoteError)
    ]
    if not suspects:
        return []
    counts = iter(count(count_quotes, [text for n in suspects for text in ranges[n]]))
    raw = []
    for n in suspects:
        n_stray, n_open, n_escaped = np.sum(list(islice(counts, len(ranges[n]))), axis=0)
        may_be_closed = isinstance(_first_refusal(found[n]), EnclosedRowsError)
        if n_stray + (0 if may_be_closed else n_open) > n_escaped:
            raw.append(n)
    return raw


def _survey_ranges(
    plans: Mapping[str, _RangeQuestion], ranges: Sequence[list[TextRange]], count: CountingPass
) -> list[list[Any]]:
    """Surveys each range of each file, giving what was found or why it is refused."""
    results = iter(
        count(partial(_survey_or_refusal, plans), [text for texts in ranges for text in texts])
    )
    return [list(islice(results, len(texts))) for texts in ranges]


def _survey_or_refusal(
    plans: Mapping[str, _RangeQuestion], text: TextRange
) -> _RangeSurvey | InputError:
    """Returns any refusal, since a range that starts within quotes finds false faults."""
    try:
        return _survey_range(plans[str(text.file)], text)
    except UnreadableSourceError:
        raise
    except InputError as error:
        return error


def _survey_range(plan: _RangeQuestion, text: TextRange) -> _RangeSurvey:
    dialect = plan.dialect
    n_rows = n_kept = 0
    names: list[str] = []
    tail: list[Line] = []
    places = np.array(plan.places, np.int64)
    is_verbatim = np.isin(places, plan.verbatim)
    kinds = np.zeros(len(places), np.uint16)
    sums = np.zeros((3, len(plan.summed)))
    is_near_end = text.stop is None or text.file.stamp.n_bytes - text.stop <= MAX_LINE_BYTES
    for chunk in row_chunks(text, dialect, plan.stop):
        n_more, n_filled = count_rows(chunk, dialect)
        unsettled = _unsettled(kinds, chunk, dialect)
        if n_filled and (len(unsettled) or plan.summed or plan.listed is not None):
            cells = Cells.split(text.file, chunk, dialect, n_filled)
            kinds[unsettled] |= _kinds_in(cells, places[unsettled], is_verbatim[unsettled])
            if plan.summed:
                sums += _sums_of_cells(cells, plan.summed)
            if plan.listed is not None:
                names += cells.columns([plan.listed], is_lenient=True).fill_null("NA").to_pylist()
        if is_near_end and n_filled:
            tail = [*tail, *_last_lines(chunk, dialect, n_filled)][-_TAIL_LINES:]
        if n_filled:
            n_kept = n_rows + n_filled
        n_rows += n_more
    return _RangeSurvey(n_rows, n_kept, kinds, names, sums, tail)


def _unsettled(kinds: Array, chunk: RowChunk, dialect: Dialect) -> Array:
    """Finds the columns that this chunk may tell more of. Beside text, only a 7.0 matters."""
    is_text = kinds & CellKind.TEXT.value > 0
    lacks_whole_float = kinds & CellKind.WHOLE_FLOAT.value == 0
    is_open = ~is_text
    if (is_text & lacks_whole_float).any() and holds_byte(chunk.data, ord(dialect.marks.decimal)):
        is_open |= lacks_whole_float
    return np.flatnonzero(is_open)


def _kinds_in(cells: Cells, places: Array, is_verbatim: Array) -> Array:
    """Finds the columns' kinds. Verbatim text such as 101 205 is not read as thousands."""
    marks = cells.dialect.marks
    is_plain, has_integers = cells.are_plain_integers(places)
    kinds = np.where(is_plain & has_integers, CellKind.INTEGER.value, 0).astype(np.uint16)

    def find(how: Callable[[pa.Array], Array], chosen: Array, own: Marks) -> None:
        if chosen.any():
            each = how(own.plain(cells.columns(places[chosen])))
            kinds[chosen] = np.bitwise_or.reduce(each.reshape(-1, cells.n_rows), axis=1)

    for some, own in (is_verbatim, marks._replace(has_groups=False)), (~is_verbatim, marks):
        chosen = some & ~is_plain
        find(plain_kinds, chosen, own)
        is_unsure = kinds & (CellKind.UNSURE | CellKind.TEXT).value == CellKind.UNSURE.value
        find(each_kind, chosen & is_unsure, own)
    return kinds & (~CellKind.UNSURE).value


def _last_lines(chunk: RowChunk, dialect: Dialect, n_rows: int) -> Iterator[Line]:
    """Yields the last few of the chunk's first `n_rows` rows, without the empty ones."""
    first = max(n_rows - _TAIL_LINES, 0)
    offset = row_start(chunk, dialect, first)
    end = chunk._replace(data=chunk.data[offset:])
    for row in range(n_rows - first):
        position = row_start(end, dialect, row)
        text = end.data[position:].tobytes().partition(b"\n")[0]
        start = chunk.text.start + offset + position
        if text.strip(b" \t\r" + dialect.delimiter.encode()):
            yield Line(start, start + len(text) + 1, text.rstrip(b"\r"))


def _first_refusal(results: Sequence[_RangeSurvey | InputError]) -> InputError | None:
    return next((result for result in results if isinstance(result, InputError)), None)


def _raise_first_refusal(found: list[list[Any]]) -> None:
    if refusal := _first_refusal([result for each in found for result in each]):
        raise refusal


def _has_cut_cell(results: list[_RangeSurvey | InputError]) -> bool:
    """Checks whether the first refusal is of a cut cell. Later ranges then start within it."""
    return isinstance(_first_refusal(results), CutCellError)


def _joined(ranges: list[TextRange]) -> TextRange:
    n_bytes = sum(text.n_bytes for text in ranges)
    return TextRange(ranges[0].file, ranges[0].start, ranges[-1].stop, n_bytes)


def _cut_into_rows(
    plans: Mapping[str, _RangeQuestion], range_bytes: int, whole: TextRange
) -> list[TextRange]:
    try:
        return ranges_of_rows(plans[str(whole.file)].dialect, range_bytes, whole)
    except QuoteError:  # its survey will meet that again
        return [whole]


def _combined(question: Question, ranges: list[TextRange], found: list[_RangeSurvey]) -> Survey:
    """Combines the surveys of a file's ranges."""
    firsts = list(accumulate((each.n_rows for each in found), initial=0))
    ends = (first + each.n_kept for first, each in zip(firsts, found, strict=False) if each.n_kept)
    n_rows = max(ends, default=0)  # spreadsheets leave rows of empty cells below a table
    spans = [
        Span(text, first, max(min(each.n_rows, n_rows - first), 0))
        for text, first, each in zip(ranges, firsts, found, strict=False)
    ]
    kinds = np.zeros(len(question.places), np.uint16)
    for each in found:
        kinds |= each.kinds
    listed = [name for each in found for name in each.listed]
    return Survey(n_rows, spans, kinds, listed, question.layout.dialect.is_raw)


class _PossibleTotals(NamedTuple):
    """A line that may hold its table's totals."""

    is_titled: bool  # "Total", or a word like it
    places: list[int]  # of its numbers
    numbers: Array
    units: Array  # of each number's last digit, to which it may have been rounded

    @classmethod
    def of(cls, cells: Sequence[str], layout: Layout) -> _PossibleTotals | None:
        """Reads a line's numbers; None if the first rows show that it is a row, as is usual."""
        plain = _plain(cells, layout.dialect.marks)
        places = [place for place, cell in enumerate(plain) if _DIGITS.fullmatch(cell)]
        is_titled = _has_total_title(cells)
        numbers = np.array([float(plain[place]) for place in places])
        if not numbers.any() or not (is_titled or _exceeds_first_rows(places, numbers, layout)):
            return None
        digits = [Decimal(plain[place]).as_tuple().exponent for place in places]
        return cls(is_titled, places, numbers, 10.0 ** np.minimum(digits, 0))

    def matches(self, sums: Array) -> bool:
        """Checks that every number agrees with `sums`, which `_sums` gives for the other rows.

        Under a title, some may be means. Without one, they must agree by more than chance.
        """
        totals, n_terms, n_numbers = sums
        if not self.is_titled:
            is_exact = np.abs(totals - self.numbers) <= _FLOAT_ERROR * np.abs(totals)
            return bool(is_exact.all() and np.count_nonzero(n_terms >= _LEAST_TERMS) > 1)
        is_sum = self._equals(totals, n_terms)
        is_mean = self._equals(totals / np.maximum(n_numbers, 1), np.zeros_like(n_terms))
        return bool((is_sum | is_mean).all() and self.numbers[is_sum].any())

    def matches_in_part(self, sums: Array) -> bool:
        """Checks that a titled line has the sums of half of the columns with several terms."""
        totals, n_terms, _ = sums
        is_telling = (n_terms > 1) & (totals != 0)
        n_agreeing = np.count_nonzero(self._equals(totals, n_terms) & is_telling)
        return bool(self.is_titled and 2 * n_agreeing >= np.count_nonzero(is_telling) > 0)

    def matches_half(self, sums: Array) -> bool:
        """Checks that the rows add up to twice this line, as they do if they include totals."""
        totals, n_terms, n_numbers = sums
        halved = np.stack([totals / 2, n_terms, n_numbers])
        return self.is_titled and n_terms.max() >= _LEAST_TERMS and self.matches(halved)

    def _equals(self, expected: Array, n_terms: Array) -> Array:
        """Compares the numbers, allowing for the rounding of each term and of the result."""
        rounding = np.where(self.units < 1, n_terms + 1, 1) * self.units / 2
        allowed = _FLOAT_ERROR * np.abs(expected) + np.minimum(rounding, np.abs(expected) / 20)
        return np.asarray(np.abs(expected - self.numbers) <= allowed)


class _Suspect(NamedTuple):
    """A line that may hold totals, and where it stands."""

    claim: _PossibleTotals
    line: Line | None  # where the rows end if the claim is true; None if it is the first row
    between: Sequence[list[str]] = ()  # lines like "Max" from there to the totals, perhaps rows


def _without_totals(
    questions: Sequence[Question],
    plans: Mapping[str, _RangeQuestion],
    ranges: list[list[TextRange]],
    found: list[list[_RangeSurvey]],
    count: CountingPass,
) -> list[list[_RangeSurvey]]:
    """Surveys again each file that may hold totals, summing its other rows, and drops true ones."""
    suspects, summing = {}, {}
    for n, question in enumerate(questions):
        tail = [line for result in found[n] for line in result.tail][-_TAIL_LINES:]
        if suspect := _find_suspect(tail, question.layout):
            suspects[n] = suspect
            stop = suspect.line.start if suspect.line else None
            name = str(question.file)
            summing[name] = plans[name]._replace(stop=stop, summed=suspect.claim.places)
    if not suspects:
        return found
    found = list(found)
    again = _survey_ranges(summing, [ranges[n] for n in suspects], count)
    _raise_first_refusal(again)
    for n, results in zip(suspects, again, strict=True):
        sums = np.sum([result.sums for result in results], axis=0)
        if _should_drop(suspects[n], sums, questions[n]):
            found[n] = results
    return found


def _find_suspect(tail: list[Line], layout: Layout) -> _Suspect | None:
    """Looks for totals among the summaries that end a file, in its first row, and in its last."""
    rows = [_cells_of(line, layout.dialect) for line in tail]
    if not rows or any(len(cells) != layout.dialect.width for cells in rows):
        return None
    start = len(rows)  # of the summaries that end the file
    while start and _is_summary(rows[start - 1]):
        start -= 1
    totals = [n for n in range(start, len(rows)) if _has_total_title(rows[n])]
    if totals:
        last = totals[-1]
        first_rows = layout.sample[: max(len(layout.sample) - _TAIL_LINES, 0)]
        others = [*first_rows, *rows[:start], *(rows[n] for n in totals[:-1])]
        claim = _PossibleTotals.of(rows[last], layout)
        if claim and not _is_class(rows[last], others):
            return _Suspect(claim, tail[start], rows[start:last])
    elif claim := _PossibleTotals.of(rows[-1], layout):
        return _Suspect(claim, tail[-1])
    top = layout.sample[0] if layout.sample else None
    if top and _has_total_title(top) and not _is_class(top, layout.sample[1:]):
        claim = _PossibleTotals.of(top, layout)
        return _Suspect(claim, None) if claim else None
    return None


def _should_drop(suspect: _Suspect, sums: Array, question: Question) -> bool:
    """Decides whether the suspect lines are left out. Refuses totals that are in doubt."""
    claim, line, between = suspect
    file, layout = question.file, question.layout
    if line is None:
        if claim.matches_half(sums):
            raise InputError(
                f"The first row of {file} holds the totals of the others. Remove it, or move it "
                "to the end."
            )
        return False
    cells = _cells_of(line, layout.dialect)
    has_words_for_title = any(cells[place] == _title(cells) for place in question.words)
    if has_words_for_title and sums[1].max() < _LEAST_TERMS:
        return False
    if claim.matches(sums) and claim.is_titled:
        logging.getLogger("daskload").warning(
            "%s ends in a line of totals, titled %r, which is left out.", file, _title(cells)
        )
        return True
    with_between = sums
    if between:
        with_between = sums + _sums_of_lines(between, claim.places, layout.dialect.marks)
    # pandas calls both margins of a table "All", and they may be means of rows that it lacks.
    is_margin = layout.names[-1] == "All" and cells[0] == "All"
    if claim.matches(sums):
        problem = (
            "This last line holds the sums of the columns above it. Remove it, or write 'Total' "
            "in its first cell; or, if it is a row, move it up."
        )
    elif claim.matches_half(sums):
        problem = (
            "The rows above add up to twice these totals, so they hold subtotals. Remove those."
        )
    elif is_margin or claim.matches_in_part(sums) or claim.matches_in_part(with_between):
        problem = (
            "From here on the file seems to hold totals, but not all are the sums of the rows "
            "above. Remove the totals; or, if they are a row, move that up."
        )
    else:
        return False
    raise file.error(line.start, line.text, problem)


def _cells_of(line: Line, dialect: Dialect) -> list[str]:
    return split_line(line.text.decode(errors="backslashreplace"), dialect.delimiter).cells


def has_total_column(layout: Layout, places: Sequence[int]) -> bool:
    """Checks that the last of these columns is titled as a total, and is one in the sample."""
    if len(places) < 2 or not layout.sample or not _TITLE.fullmatch(layout.names[places[-1]]):
        return False
    numbers = _sample_numbers(layout, places, layout.sample)
    return bool(np.allclose(numbers[:, :-1].sum(axis=1), numbers[:, -1], rtol=1e-3, atol=0))


def _is_class(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Checks whether other rows have this one's title too, as those of the diagnosis ALL do."""
    title = _title(cells)
    place = cells.index(title)
    return any(row[place] == title for row in others)


def _has_total_title(cells: Sequence[str]) -> bool:
    return bool(_TITLE.fullmatch(_title(cells)))


def _is_summary(cells: Sequence[str]) -> bool:
    """Checks whether a line is titled as a total, or as a statistic that may stand beside one."""
    return _has_total_title(cells) or bool(_STATISTIC.fullmatch(_title(cells)))


def _title(cells: Sequence[str]) -> str:
    return next((cell for cell in cells if kind_of(cell) == "text"), "")


def _sums_of_cells(cells: Cells, places: Sequence[int]) -> Array:
    return _sums(cells.dialect.marks.plain(cells.columns(places, is_lenient=True)), len(places))


def _sums_of_lines(rows: Sequence[Sequence[str]], places: Sequence[int], marks: Marks) -> Array:
    texts = _as_array([row[place] for place in places for row in rows])
    return _sums(marks.plain(texts), len(places))


def _sums(texts: pa.Array, n_columns: int) -> Array:
    """Computes each column's sum, its count of nonzero terms, and its count of numbers."""
    numbers = _floats(texts).reshape(n_columns, -1)
    is_there = np.asarray(present(texts).is_valid()).reshape(n_columns, -1)
    return np.stack([numbers.sum(axis=1), np.count_nonzero(numbers, axis=1), is_there.sum(axis=1)])


def _exceeds_first_rows(places: list[int], numbers: Array, layout: Layout) -> bool:
    """Checks that numbers reach the first rows' sums, as totals of positive terms must."""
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
    texts = _as_array([row[place] for row in rows for place in places])
    return _floats(layout.dialect.marks.plain(texts)).reshape(len(rows), -1)


def _floats(texts: pa.Array) -> Array:
    """Converts cells to floats. Missing and infinite ones are 0, so that sums skip them."""
    numbers = numpy_view(typed(texts, pa.float64()), "float64")  # a null holds 0
    return np.asarray(np.nan_to_num(numbers, posinf=0, neginf=0))


def _plain(cells: Sequence[str], marks: Marks) -> list[str]:
    return list(marks.plain(_as_array(cells)).to_pylist())


def _as_array(cells: Sequence[str]) -> pa.Array:
    return large_strings([cell.encode() for cell in cells])
