"""Infers the types of cells of text, in a CSV column or a partition's name, and converts them."""

import re
from collections.abc import Sequence
from enum import IntFlag, auto

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.jit import kernel
from daskload.core.rows import flat_array, text_of
from daskload.formats.text.numbers import read_value, value_rule

MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>", "\\n", "?")
_NO_TEXT = ("", "\\N")  # the second is how Hive and MySQL write a null
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf|infinity|nan)"
_WHOLE_FLOAT = r"(0|-?[1-9]\d{0,17})\.0"  # as pandas writes integers in a column with a null
# Several commas make a number only between groups of three. Other such cells are dates or lists.
_WITH_COMMA = r"[+-]?\d[\d.]*(,\d+|(,\d{3}){2,})(\.\d+)?(e[+-]?\d+)?"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"(?-i:[T ])\d\d:\d\d(:\d\d(\.\d{1,9})?)?"
_MAX_INT64 = str(2**63 - 1)


class CellKind(IntFlag):
    """What a cell holds. A column's kind is the union of its cells'; a missing cell has none."""

    INTEGER = auto()  # written as Python would write it
    PADDED = auto()  # 007
    OTHER_INTEGER = auto()  # +7
    LONG_INTEGER = auto()  # too long for an int64
    WHOLE_FLOAT = auto()
    FLOAT = auto()
    WITH_COMMA = auto()
    BOOLEAN = auto()
    DATE = auto()
    TIME = auto()
    ZONED_TIME = auto()
    NANOSECONDS = auto()  # beside a kind of time
    FAR = auto()  # likewise: from a year that nanoseconds do not reach
    TEXT = auto()


WHOLE = CellKind.INTEGER | CellKind.WHOLE_FLOAT
_TIMES = CellKind.DATE | CellKind.TIME | CellKind.ZONED_TIME | CellKind.NANOSECONDS | CellKind.FAR
_PATTERNS = {  # the first that fits
    CellKind.INTEGER: r"0|-?[1-9]\d{0,17}",
    CellKind.WHOLE_FLOAT: _WHOLE_FLOAT,
    CellKind.PADDED: r"[+-]?0\d+",
    CellKind.OTHER_INTEGER: r"[+-]?\d+",
    CellKind.FLOAT: NUMBER,
    CellKind.BOOLEAN: "true|false",
    CellKind.WITH_COMMA: _WITH_COMMA,
    CellKind.DATE: _DATE,
    CellKind.TIME: _TIME,
    CellKind.ZONED_TIME: _TIME + r"(?-i:Z|[+-]\d\d(:?\d\d)?)",
}
_NUMBER_OR_BOOLEAN = re.compile(
    f"(?P<number>{NUMBER}|{_WITH_COMMA})|(?P<boolean>true|false)", re.IGNORECASE | re.ASCII
)


def kind_of(cell: str) -> str:
    """Tells roughly what one cell holds: "number", "boolean", "missing" or "text"."""
    if match := _NUMBER_OR_BOOLEAN.fullmatch(cell):
        return str(match.lastgroup)
    return "missing" if cell.lower() in MISSING else "text"


def counts_rows(cells: Sequence[str], firsts: Sequence[int] = (0, 1)) -> bool:
    """Checks for row numbers, as pandas and R write them, counting up from one of `firsts`."""
    return any(all(c == str(n) for n, c in enumerate(cells, first)) for first in firsts)


def kinds_of(cells: pa.Array) -> CellKind:
    """Finds the kinds that occur in a column."""
    return CellKind(int(np.bitwise_or.reduce(each_kind(cells))))


def each_kind(cells: pa.Array) -> Array:
    """Finds each cell's `CellKind`."""
    import pyarrow.compute as pc  # slow to import

    cells = present(cells)
    kinds = np.zeros(len(cells), np.uint16)
    places = np.flatnonzero(np.asarray(cells.is_valid()))
    rest = cells.drop_null()
    for kind, pattern in _PATTERNS.items():
        if not len(rest):
            break
        fits = pc.match_substring_regex(rest, f"^({pattern})$", ignore_case=True)
        is_found = np.asarray(fits)
        if is_found.any():
            kinds[places[is_found]] = _refined(kind, rest.filter(fits))
            places = places[~is_found]
            rest = rest.filter(pc.invert(fits))
    kinds[places] = CellKind.TEXT
    return kinds


def _refined(kind: CellKind, cells: pa.Array) -> Array | int:
    """Checks what a pattern cannot: that an integer fits, and that a date is in the calendar."""
    import pyarrow.compute as pc

    if kind in (CellKind.PADDED, CellKind.OTHER_INTEGER):
        digits = pc.ascii_lpad(pc.ascii_ltrim(cells, "+-0"), len(_MAX_INT64), "0")
        is_long = np.asarray(pc.binary_length(digits)) > len(_MAX_INT64)
        is_long |= np.asarray(pc.greater(digits, _MAX_INT64))
        return np.where(is_long, kind | CellKind.LONG_INTEGER, kind)
    if kind not in _TIMES:
        return kind
    is_fine = np.asarray(pc.match_substring_regex(cells, r"\.\d{7}"))
    try:
        to_microseconds = pc.replace_substring_regex(cells, r"(\.\d{6})\d+", r"\1")
        to_microseconds.cast(_time_type(kind))
    except pa.ArrowInvalid:  # such as MySQL's 0000-00-00
        return CellKind.TEXT
    is_far = np.asarray(pc.or_(pc.less(cells, "1678"), pc.greater_equal(cells, "2262")))
    kinds = np.where(is_fine, kind | CellKind.NANOSECONDS, kind)
    return np.where(is_far, kinds | CellKind.FAR, kinds)


def _time_type(kinds: CellKind) -> pa.DataType:
    if kinds in CellKind.DATE | CellKind.FAR:
        return pa.date32()
    unit = "ns" if CellKind.NANOSECONDS in kinds else "us"
    return pa.timestamp(unit, "UTC" if CellKind.ZONED_TIME in kinds else None)


def type_of(kinds: CellKind, *, is_verbatim: bool, is_number: bool = False) -> pa.DataType | None:
    """Chooses a column's type; None for numbers that are too long for an int64, or have a comma.

    A verbatim column stays text, unless it holds only whole numbers. A column of padded ids stays
    text too, so that 007 does not change when a word joins it; unless a number is asked for.
    """
    if is_verbatim:
        return pa.int64() if kinds == CellKind.INTEGER else pa.large_string()
    is_half_zoned = CellKind.ZONED_TIME in kinds and kinds & (CellKind.DATE | CellKind.TIME)
    is_out_of_range = (CellKind.NANOSECONDS | CellKind.FAR) in kinds
    if kinds and kinds in _TIMES and not (is_half_zoned or is_out_of_range):
        return _time_type(kinds)
    are_ids = CellKind.PADDED in kinds and CellKind.FLOAT not in kinds and not is_number
    if kinds == CellKind.BOOLEAN:
        return pa.bool_()
    if are_ids or kinds & (CellKind.TEXT | CellKind.BOOLEAN | _TIMES):
        return pa.large_string()
    has_floats = kinds & (CellKind.FLOAT | CellKind.WHOLE_FLOAT)
    if CellKind.WITH_COMMA in kinds or (CellKind.LONG_INTEGER in kinds and not has_floats):
        return None
    return pa.float64() if has_floats or not kinds else pa.int64()


def typed(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Converts cells to the type that `type_of` gave for their column."""
    import pyarrow.compute as pc

    if pa.types.is_large_string(type):
        return pc.if_else(pc.is_in(cells, pa.array(_NO_TEXT, type)), None, cells)
    cells = present(cells)
    if pa.types.is_boolean(type):
        return pc.equal(pc.ascii_lower(cells), "true")
    if pa.types.is_temporal(type):
        return cells.cast(type)
    text = text_of(cells.fill_null("0"))
    dtype = "int64" if type == pa.int64() else "float64"
    words = np.empty(len(cells), np.int64)
    assert text.values is not None
    assert text.offsets is not None
    _read_numbers(text.values, text.offsets, value_rule(dtype), words)
    return pc.if_else(cells.is_valid(), flat_array(words.view(dtype)), None)


def as_integers(cells: pa.Array) -> pa.Array:
    """Rewrites 7.0 as 7, and leaves other text alone."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(cells, r"^(0|-?[1-9]\d*)[.,]0$", r"\1")


def typed_keys(texts: pa.Array, *, is_verbatim: bool, is_number: bool, has_nulls: bool) -> pa.Array:
    """Types the values of a partition key. Dates stay text, and only with `has_nulls` does a word
    such as NA stand for a null."""
    import pyarrow.compute as pc

    if not has_nulls and not present(texts).equals(texts):
        return texts
    kinds = kinds_of(texts)
    if is_verbatim and kinds in WHOLE:
        texts = as_integers(texts)
        kinds = kinds_of(texts)
    type = type_of(kinds, is_verbatim=is_verbatim, is_number=is_number)
    if type is None or pa.types.is_large_string(type) or pa.types.is_temporal(type):
        return texts
    values = typed(texts, type)
    keeps_ids_apart = pc.count_distinct(values) == pc.count_distinct(as_integers(present(texts)))
    return values if keeps_ids_apart else texts  # 007 is not 7


def present(cells: pa.Array) -> pa.Array:
    """Trims the cells, and makes nulls of those that stand for a missing value."""
    import pyarrow.compute as pc

    cells = pc.ascii_trim_whitespace(cells)
    is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, pa.large_string()))
    return pc.if_else(is_missing, None, cells)


@kernel
def _read_numbers(text: Array, offsets: Array, rule: int, words: Array) -> None:
    for i in range(len(words)):
        words[i] = read_value(text[offsets[i] : offsets[i + 1]], 0, rule)[2]
