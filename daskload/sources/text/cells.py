"""Text that stands for typed values, in a CSV column or in a partition's name."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from daskload.kernels.jit import kernel
from daskload.sources.text.numbers import read_value, value_rule
from daskload.support.arrays import Array
from daskload.table.arrow import flat_array, text_of

MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>", "\\n", "?")
_NO_TEXT = ("", "\\N")  # the second is how Hive and MySQL write a null
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf|infinity|nan)"
_KINDS = {  # the first that fits
    "integer": r"0|-?[1-9]\d{0,17}",
    "padded integer": r"[+-]?0*\d{1,18}",
    "long integer": r"[+-]?\d+",
    "float": NUMBER,
    "boolean": "true|false",
    "decimal comma": r"[+-]?\d[\d.]*(,\d+)+(\.\d+)?(e[+-]?\d+)?",
}
_MAX_INT64 = str(2**63 - 1)
_ANY_KIND = re.compile(
    "|".join(f"(?P<{kind.replace(' ', '_')}>{pattern})" for kind, pattern in _KINDS.items()),
    re.IGNORECASE | re.ASCII,
)


def kind_of(cell: str) -> str:
    """One cell's, as `kinds_of` counts them; or "missing"."""
    if match := _ANY_KIND.fullmatch(cell):
        return str(match.lastgroup).replace("_", " ")
    return "missing" if cell.lower() in MISSING else "text"


def kinds_of(cells: pa.Array) -> Counter[str]:
    """How many cells there are of each kind, apart from missing ones."""
    import pyarrow.compute as pc  # slow to import

    rest, kinds = _present(cells).drop_null(), Counter[str]()
    for kind, pattern in _KINDS.items():
        fits = pc.match_substring_regex(rest, f"^({pattern})$", ignore_case=True)
        found, rest = rest.filter(fits), rest.filter(pc.invert(fits))
        if kind == "long integer":  # some of 19 digits still fit
            digits = pc.ascii_ltrim(found, "+-0")
            has_19 = pc.equal(pc.binary_length(digits), 19)
            fits = pc.and_(has_19, pc.less_equal(digits, _MAX_INT64))
            kinds["padded integer"] += len(found.filter(fits))
            found = found.filter(pc.invert(fits))
        kinds[kind] += len(found)
    return kinds + Counter(text=len(rest))


def type_of(kinds: Counter[str], *, is_verbatim: bool) -> pa.DataType | None:
    """None for numbers that could be misread: too long for an int64, or with a comma.

    A verbatim column stays text, as 007 should, unless its numbers would be written the same.
    """
    found = set(+kinds)
    if is_verbatim:
        return pa.int64() if found == {"integer"} else pa.large_string()
    if found == {"boolean"}:
        return pa.bool_()
    if found & {"text", "boolean"}:
        return pa.large_string()
    if "decimal comma" in found or ("long integer" in found and "float" not in found):
        return None
    return pa.int64() if found and found <= {"integer", "padded integer"} else pa.float64()


def typed(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """`type` is what `type_of` gave for these cells, among others."""
    import pyarrow.compute as pc

    if pa.types.is_large_string(type):
        return pc.if_else(pc.is_in(cells, pa.array(_NO_TEXT, type)), None, cells)
    cells = _present(cells)
    if pa.types.is_boolean(type):
        return pc.equal(pc.ascii_lower(cells), "true")
    text, dtype = text_of(cells.fill_null("0")), "int64" if type == pa.int64() else "float64"
    words = np.empty(len(cells), np.int64)
    assert text.values is not None
    assert text.offsets is not None
    _read_numbers(text.values, text.offsets, value_rule(dtype), words)
    return pc.if_else(cells.is_valid(), flat_array(words.view(dtype)), None)


def _present(cells: pa.Array) -> pa.Array:
    """Trimmed, and null where missing."""
    import pyarrow.compute as pc

    cells = pc.ascii_trim_whitespace(cells)
    is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, pa.large_string()))
    return pc.if_else(is_missing, None, cells)


@kernel
def _read_numbers(text: Array, offsets: Array, rule: int, words: Array) -> None:
    for i in range(len(words)):
        words[i] = read_value(text[offsets[i] : offsets[i + 1]], 0, rule)[2]
