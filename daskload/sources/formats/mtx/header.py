"""The banner and the size line of a MatrixMarket file."""

import re
from dataclasses import dataclass
from itertools import islice

from daskload.sources.text.files import BARE_CARRIAGE_RETURNS, Line, SourceFile, quoted
from daskload.sources.values import COMPLEX
from daskload.support.errors import InputError

_MAX_LINES = 10**6
_EXAMPLE = "'%%MatrixMarket matrix coordinate real general'"
NO_BANNER = (
    "That is not a MatrixMarket banner. If the file is MatrixMarket, start it with a line like "
    + _EXAMPLE
    + "; if it is another format, pass {keyword}=, which is 'csv' for any table of text; if it is "
    "compressed under a name that does not say so, pass compression=."
)
BANNER = re.compile(rb"\s*%+\s*matrixmarket\b", re.IGNORECASE)
_SIZE = re.compile(rb"\+?(\d{1,40})(?:\.(\d{0,40}))?(?:[eE]\+?(\d{1,2}))?")
_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("real", "double", "float", "integer", "unsigned-integer", "pattern"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


@dataclass(frozen=True, slots=True)
class Header:
    is_array: bool
    has_values: bool
    is_whole: bool
    mirror: int  # what an entry is multiplied by across the diagonal; 0 in a general matrix
    n_rows: int
    n_columns: int
    n_entries: int  # as stored in the file
    body_start: int


def read_header(file: SourceFile, format_keyword: str) -> Header:
    lines = (line for line in islice(file.lines(), _MAX_LINES) if line.text.strip())
    banner = next(lines, None)
    if banner is None:
        raise InputError(f"{file} is empty. A MatrixMarket file starts with {_EXAMPLE}.")
    layout, field, symmetry = _read_banner(file, banner, format_keyword)
    size = next((line for line in lines if not line.text.lstrip().startswith(b"%")), None)
    if size is None:
        raise InputError(
            f"{file} ends, or has {_MAX_LINES:,} lines, before its size line, 'rows columns "
            "entries'. If it was cut short, fetch or write it again."
        )
    n_rows, n_columns, *claimed = _read_size(file, size, is_array=layout == "array")
    mirror = {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)
    if mirror and n_rows != n_columns:
        problem = f"A {symmetry} matrix must be square. Correct the size, or declare it general."
        raise file.error(size.start, size.text, problem)
    n_cells = n_rows * (n_rows + mirror) // 2 if mirror else n_rows * n_columns
    return Header(
        is_array=layout == "array",
        has_values=field != "pattern",
        is_whole=field.endswith("integer"),
        mirror=mirror,
        n_rows=n_rows,
        n_columns=n_columns,
        n_entries=claimed[0] if claimed else n_cells,
        body_start=size.stop,
    )


def _read_banner(file: SourceFile, line: Line, format_keyword: str) -> list[str]:
    def refuse(problem: str) -> InputError:
        return file.error(line.start, line.text, problem)

    start = BANNER.match(line.text)
    if not start:
        raise refuse(NO_BANNER.format(keyword=format_keyword))
    if b"\r" in line.text.strip():
        raise refuse(BARE_CARRIAGE_RETURNS)
    words = line.text[start.end() :].lower().split()
    if b"complex" in words:
        raise refuse(COMPLEX)
    for word, (kind, known) in zip(words, _WORDS.items(), strict=False):
        if word.decode(errors="replace") not in known:
            raise refuse(
                f"The banner's {kind} is {quoted(word)}; write one of: {', '.join(known)}."
            )
    if len(words) != len(_WORDS):
        raise refuse(f"A banner has five words, as in {_EXAMPLE}.")
    _, layout, field, symmetry = (word.decode() for word in words)
    if field == "pattern" and (layout == "array" or symmetry == "skew-symmetric"):
        raise refuse("A pattern has no values, so it must be coordinate and cannot be skew.")
    return [layout, field, symmetry]


def _read_size(file: SourceFile, line: Line, *, is_array: bool) -> list[int]:
    names = "rows columns" if is_array else "rows columns entries"
    sizes = [_whole_number(field) for field in line.text.partition(b"%")[0].split()]
    if len(sizes) != len(names.split()) or not all(0 <= size < 2**63 for size in sizes):
        problem = (
            f"The size line must come here: '{names}', as whole numbers from 0 to 2^63 - 1. "
            "Add or correct it."
        )
        raise file.error(line.start, line.text, problem)
    return sizes


def _whole_number(field: bytes) -> int:
    """Takes R's 1e+05 too; -1 for anything that is not a whole number."""
    match = _SIZE.fullmatch(field)
    if not match:
        return -1
    whole, fraction, exponent = match.groups(b"")
    size, rest = divmod(int(whole + fraction) * 10 ** int(exponent or 0), 10 ** len(fraction))
    return -1 if rest else int(size)
