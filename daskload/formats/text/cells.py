"""Infers the types of cells of text, in a CSV column or a partition's name, and converts them."""

import re
from collections.abc import Sequence
from enum import IntFlag, auto
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.intrinsics import float_to_bits, load_byte, trailing_zeros
from daskload.core.jit import called, i64, inlined, kernel, u64
from daskload.core.rows import flat_array, large_strings
from daskload.core.string_index import buffers_of
from daskload.formats.text.numbers import RULE_INT64, read_value, value_rule
from daskload.formats.text.scanning import (
    COMMA,
    MINUS,
    NEWLINE,
    PLUS,
    POINT,
    RETURN,
    SPACE,
    TAB,
    WINDOW,
    ZERO,
    byte_at,
    is_digit,
    long_number,
    non_digits,
    skip_digits,
    window_at,
)

MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>", "\\n", "?")
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf|infinity|nan)"
_WHOLE_FLOAT = r"(0|-?[1-9]\d{0,17})\.0"  # as pandas writes integers in a column with a null
# Several commas make a number only between groups of three. Other such cells are dates or lists.
_WITH_COMMA = r"[+-]?\d[\d.]*(,\d+|(,\d{3}){2,})(\.\d+)?(e[+-]?\d+)?"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"(?-i:[T ])\d\d:\d\d(:\d\d(\.\d{1,9})?)?"
_MOST_DIGITS = 18  # of an `INTEGER`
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
    UNSURE = auto()  # only `plain_kinds` gives it


# As kernels take them.
_INTEGER, _WHOLE_FLOAT_KIND, _FLOAT = map(
    int, (CellKind.INTEGER, CellKind.WHOLE_FLOAT, CellKind.FLOAT)
)
_TEXT, _UNSURE = int(CellKind.TEXT), int(CellKind.UNSURE)
_MISSING_WORDS = tuple(int.from_bytes(b"\1" + word.encode()) for word in MISSING)
_LONGEST_MISSING = max(map(len, MISSING))
_BACKSLASH, _N = b"\\N"
_WORD_STARTS = tuple(b"intf")  # of inf, nan, true and false
_INNER_LETTERS = tuple(b"detz")  # of exponents and times
_A, _Z = b"az"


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

    kinds = plain_kinds(cells)
    places = np.flatnonzero(kinds == _UNSURE)
    rest = pc.ascii_trim_whitespace(cells.take(flat_array(places)))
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


def plain_kinds(cells: pa.Array) -> Array:
    """Finds the kinds that need no pattern: most numbers and text, and every `WHOLE_FLOAT`."""
    kinds = np.empty(len(cells), np.uint16)
    _find_kinds(*_buffers(cells), kinds)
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
    """Converts cells to the type that `type_of` gave for their column. A null number holds 0."""
    import pyarrow.compute as pc

    if pa.types.is_large_string(type):
        return _with_nulls(cells)
    if pa.types.is_boolean(type):
        return pc.equal(pc.ascii_lower(present(cells)), "true")
    if pa.types.is_temporal(type):
        return present(cells).cast(type)
    words, is_valid = pooled(len(cells), np.int64), np.empty(len(cells), bool)
    rule = value_rule("int64" if type == pa.int64() else "float64")
    n_nulls = _read_numbers(*_buffers(cells), rule, np.empty(WINDOW, np.uint8), words, is_valid)
    buffers = [_bitmap(is_valid) if n_nulls else None, pa.py_buffer(words)]
    return pa.Array.from_buffers(type, len(cells), buffers, n_nulls)


def _with_nulls(cells: pa.Array) -> pa.Array:
    """Makes nulls of empty cells, and of \\N, which is how Hive and MySQL write one."""
    import pyarrow.compute as pc

    offsets, text = _buffers(cells)
    is_valid = np.empty(len(cells), bool)
    n_empty, n_marked = _find_texts(offsets, text, is_valid)
    if n_marked or (n_empty and cells.offset):
        return pc.if_else(flat_array(is_valid), cells, None)
    if not n_empty:
        return cells
    buffers = [_bitmap(is_valid), *cells.buffers()[1:]]
    return pa.Array.from_buffers(cells.type, len(cells), buffers, n_empty)


def _bitmap(is_valid: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _buffers(cells: pa.Array) -> tuple[Array, Array]:
    """Gives the offsets and the bytes of cells, of which a null is empty."""
    return buffers_of(cells.fill_null(large_strings([b""])[0]) if cells.null_count else cells)


def as_integers(cells: pa.Array) -> pa.Array:
    """Rewrites 7.0 as 7, and leaves other text alone."""
    import pyarrow.compute as pc

    if not _has_zero_fraction(*_buffers(cells)):
        return cells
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
def _find_kinds(offsets: Array, text: Array, kinds: Array) -> None:
    for cell in range(len(kinds)):
        start, stop = offsets[u64(cell)], offsets[u64(cell + 1)]
        if start == stop:
            kinds[cell] = 0
        elif _is_natural(text, start, stop):
            kinds[cell] = _INTEGER
        else:
            start, stop = _trimmed(text, start, stop)
            kinds[cell] = _plain_kind(text[start:stop])


@called
def _plain_kind(cell: Array) -> int:
    if _is_missing(cell):
        return 0
    first = byte_at(cell, 0)
    if not (is_digit(first) or first in (MINUS, PLUS, POINT)):
        return _UNSURE if len(cell) <= len("infinity") and first | 0x20 in _WORD_STARTS else _TEXT
    start = i64(first == MINUS)
    point = skip_digits(cell, start)
    is_padded = byte_at(cell, start) == ZERO and point > 1  # as is -0
    is_usual = start < point <= start + _MOST_DIGITS and not is_padded
    if point == len(cell):
        return _INTEGER if is_usual else _UNSURE
    if point > start and cell[point] == POINT and skip_digits(cell, point + 1) == len(cell):
        is_whole = is_usual and len(cell) == point + 2 and cell[point + 1] == ZERO
        return _WHOLE_FLOAT_KIND if is_whole else _FLOAT
    for place in range(point, len(cell) if point > start else 0):
        letter = byte_at(cell, place) | 0x20
        if _A <= letter <= _Z and letter not in _INNER_LETTERS:
            return _TEXT
    return _UNSURE


@kernel
def _read_numbers(
    offsets: Array, text: Array, rule: int, padded: Array, words: Array, is_valid: Array
) -> int:
    """Returns the number of missing cells."""
    n_missing = 0
    for cell in range(len(words)):
        start, stop = offsets[u64(cell)], offsets[u64(cell + 1)]
        is_there, word = start < stop, 0
        if is_there and _is_natural(text, start, stop):
            word = i64(long_number(i64(text.ctypes.data) + start, stop - start))
            word = word if rule & RULE_INT64 else float_to_bits(np.float64(word))
        elif is_there:
            start, stop = _trimmed(text, start, stop)
            is_there = not _is_missing(text[start:stop])
            word = _read_number(text[start:stop], rule, padded) if is_there else 0
        words[cell], is_valid[cell] = word, is_there
        n_missing += not is_there
    return n_missing


@called
def _read_number(cell: Array, rule: int, padded: Array) -> Any:
    if len(cell) >= len(padded) - 1:
        return read_value(cell, 0, rule)[2]
    for place in range(len(cell)):  # the quick way to read a number needs room after it
        padded[place] = cell[place]
    padded[len(cell)] = NEWLINE
    return read_value(padded, 0, rule)[2]


@kernel
def _find_texts(offsets: Array, text: Array, is_valid: Array) -> tuple[int, int]:
    """Returns how many cells are empty, and how many are marked as nulls."""
    n_empty = n_marked = 0
    for cell in range(len(is_valid)):
        start, stop = offsets[u64(cell)], offsets[u64(cell + 1)]
        is_marked = byte_at(text, start) == _BACKSLASH and stop - start == 2
        is_marked = is_marked and byte_at(text, start + 1) == _N
        is_valid[cell] = (start < stop) & (not is_marked)
        n_empty, n_marked = n_empty + (start == stop), n_marked + is_marked
    return n_empty, n_marked


@kernel
def _has_zero_fraction(offsets: Array, text: Array) -> bool:
    for stop in offsets:
        if byte_at(text, stop - 2) in (POINT, COMMA) and byte_at(text, stop - 1) == ZERO:
            return True
    return False


@inlined
def _is_natural(text: Array, start: int, stop: int) -> Any:
    """Checks at a glance that a cell, not empty, is digits without padding. It may miss some."""
    address, n_bytes = window_at(text, start), stop - start
    if not address:
        return False
    n_digits = min(i64(trailing_zeros(non_digits(address))), _MOST_DIGITS)
    return (n_bytes <= n_digits) & ((n_bytes == 1) | (load_byte(address) != ZERO))


@inlined
def _trimmed(text: Array, start: int, stop: int) -> tuple[int, int]:
    while start < stop and _is_white(byte_at(text, start)):
        start += 1
    while start < stop and _is_white(byte_at(text, stop - 1)):
        stop -= 1
    return start, stop


@inlined
def _is_white(byte: int) -> Any:
    return byte == SPACE or TAB <= byte <= RETURN


@inlined
def _is_missing(cell: Array) -> Any:
    if len(cell) > _LONGEST_MISSING:
        return False
    word = 1
    for place in range(len(cell)):
        byte = byte_at(cell, place)
        word = word << 8 | (byte | 0x20 if _A <= byte | 0x20 <= _Z else byte)
    return word in _MISSING_WORDS
