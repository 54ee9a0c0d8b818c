"""Parses lines like `label,label qid:1 index:value index:value # comment`, in kernels."""

from typing import Any, NamedTuple

from daskload.core.arrays import Array
from daskload.core.jit import called, inlined, kernel, u64
from daskload.formats.text.numbers import (
    FIRST_FREE_FAULT,
    FRACTION,
    NOT_A_NUMBER,
    TOO_LARGE,
    read_integer,
    read_value,
)
from daskload.formats.text.scanning import (
    COLON,
    COMMA,
    HASH,
    NEWLINE,
    PLUS,
    RETURN,
    SPACE,
    byte_at,
    is_blank,
    next_line,
    skip_blanks,
    skip_padding,
)

BAD_LABEL, FRACTIONAL_LABEL, LABEL_OUTSIDE, BAD_PAIR, INDEX_OUTSIDE, BAD_TARGET, BAD_QID = range(
    FIRST_FREE_FAULT, FIRST_FREE_FAULT + 7
)
# What `count_lines` counts. Among labels: -1, +1 with its sign, neither 1 nor -1, and 0.
COUNTS = ("rows", "blanks", "labels", "minus_ones", "plus_ones", "others", "zeros")
_ROWS, _BLANKS, _LABELS, _MINUS_ONES, _PLUS_ONES, _OTHERS, _ZEROS = range(len(COUNTS))
_ROW, _BLANK, _COMMENT = range(3)
_Q, _I, _D = b"qid"


class SvmlightDialect(NamedTuple):
    """How to read a line. All are integers, so that Numba passes them as one plain tuple."""

    has_features: int  # without them, blanks also separate labels
    skips_labels: int
    blanks_are_rows: int
    is_binary: int  # labels are -1 or 0 for no, and 1 for label 0
    label_base: int
    n_labels: int
    feature_base: int
    n_features: int
    rule: int


@kernel
def count_lines(text: Array, has_features: int, counts: Array) -> None:
    """Adds the lines' `COUNTS` to `counts`. Faults are left for `parse_lines` to find."""
    line = 0
    while line < len(text):
        kind = _kind_of_line(text, line)
        counts[_ROWS] += kind == _ROW
        counts[_BLANKS] += kind == _BLANK
        position, has_more = skip_blanks(text, line), kind == _ROW
        while has_more:
            end, _, label, has_more = _read_label(text, position, has_features)
            if end > position:
                counts[_LABELS] += 1
                counts[_MINUS_ONES] += label == -1
                counts[_PLUS_ONES] += byte_at(text, position) == PLUS
                counts[_ZEROS] += label == 0
                counts[_OTHERS] += abs(label) != 1
            position = end
        line = next_line(text, position)


@kernel
def parse_lines(
    text: Array, dialect: SvmlightDialect, row: int, features: Array, labels: Array
) -> tuple[int, int, int, int, int]:
    """Fills rows, columns and values of `features`, and rows and columns of `labels`.

    Returns (the next row, features, labels, fault, the fault's position).
    """
    position = n_features = n_labels = 0
    while position < len(text):
        kind = _kind_of_line(text, position)
        if kind == _ROW:
            position = skip_blanks(text, position)
            position, fault, n_labels = _parse_labels(
                text, position, dialect, row, labels, n_labels
            )
            if fault:
                return row, 0, 0, fault, position
            if _is_qid(text, position):
                position = skip_blanks(text, read_integer(text, position + 4)[0])
            while not _ends_row(text, position):
                end, fault, index = read_integer(text, position)
                if byte_at(text, end) != COLON or (fault and fault != TOO_LARGE):
                    return row, 0, 0, BAD_PAIR, position
                column = index - dialect.feature_base
                if fault or index < dialect.feature_base or column >= dialect.n_features:
                    return row, 0, 0, INDEX_OUTSIDE, position
                end, fault, value = read_value(text, end + 1, dialect.rule)
                if fault or not (is_blank(byte_at(text, end)) or _ends_row(text, end)):
                    return row, 0, 0, fault or NOT_A_NUMBER, position
                place = u64(n_features)
                features[0, place], features[1, place], features[2, place] = row, column, value
                position, n_features = skip_blanks(text, end), n_features + 1
        row += kind == _ROW or (kind == _BLANK and dialect.blanks_are_rows != 0)
        while byte_at(text, position) != NEWLINE:
            # Were lines ended by carriage returns alone, a comment would swallow all later rows.
            if (
                byte_at(text, position) == RETURN
                and byte_at(text, skip_padding(text, position)) != NEWLINE
            ):
                return row, 0, 0, BAD_PAIR, position
            position += 1
        position += 1
    return row, n_features, n_labels, 0, 0


@kernel
def read_heads(text: Array, wanted: Array, heads: Array, found: Array) -> tuple[int, int, int]:
    """Fills in each row's target and qid, if `wanted`, and whether the row has them.

    The lines have been parsed already. Returns (rows, fault, the fault's position).
    """
    line = row = 0
    while line < len(text):
        if _kind_of_line(text, line) == _ROW:
            start = position = skip_blanks(text, line)
            has_more = True
            while has_more:
                position, _, _, has_more = _read_label(text, position, 1)
            found[0, row], found[1, row] = position > start, _is_qid(text, position)
            if wanted[0] and found[0, row]:
                end, fault, heads[0, row] = read_value(text, start, 0)
                if fault or skip_blanks(text, end) != position:
                    return row, BAD_TARGET, start
            if wanted[1] and found[1, row]:
                _, fault, heads[1, row] = read_integer(text, position + 4)
                if fault:
                    return row, BAD_QID, position
            row += 1
        line = next_line(text, line)
    return row, 0, 0


@inlined
def _ends_row(text: Array, position: int) -> Any:
    byte = byte_at(text, skip_padding(text, position))
    return byte == NEWLINE or byte == HASH


@called
def _kind_of_line(text: Array, position: int) -> int:
    first = byte_at(text, skip_padding(text, position))
    if first != NEWLINE:
        return _COMMENT if first == HASH else _ROW
    # Writers put a space after the labels, so a lone one is a row with no labels or features.
    is_lone_space = byte_at(text, position) == SPACE and not is_blank(byte_at(text, position + 1))
    return _ROW if is_lone_space else _BLANK


@called
def _is_qid(text: Array, at: int) -> Any:
    is_word = (
        byte_at(text, at) == _Q and byte_at(text, at + 1) == _I and byte_at(text, at + 2) == _D
    )
    return is_word and byte_at(text, at + 3) == COLON


@called
def _read_label(text: Array, position: int, has_features: int) -> tuple[int, int, int, Any]:
    """Reads one label, or nothing at an index:value pair.

    Returns (what follows, fault, label, whether more may follow).
    """
    end, fault, label = read_integer(text, position)
    if _ends_row(text, position) or (
        has_features and (byte_at(text, end) == COLON or _is_qid(text, position))
    ):
        return position, 0, 0, False
    after = skip_blanks(text, end)
    if fault == NOT_A_NUMBER or not (
        after > end or byte_at(text, end) == COMMA or _ends_row(text, end)
    ):
        return position, BAD_LABEL, 0, False
    fault = FRACTIONAL_LABEL if fault == FRACTION else LABEL_OUTSIDE if fault else 0
    if byte_at(text, after) == COMMA:
        return skip_blanks(text, after + 1), fault, label, True
    return after, fault, label, not has_features


@called
def _parse_labels(
    text: Array, position: int, dialect: SvmlightDialect, row: int, labels: Array, n_labels: int
) -> tuple[int, int, int]:
    """Appends a line's labels to `labels`. Returns (end, fault, labels so far)."""
    has_more = True
    while has_more:
        end, fault, label, has_more = _read_label(text, position, dialect.has_features)
        if fault == BAD_LABEL or (fault and not dialect.skips_labels):
            return position, fault, n_labels
        if end > position and not dialect.skips_labels and not (dialect.is_binary and label < 1):
            base = 1 if dialect.is_binary else dialect.label_base
            if label < base or label - base >= dialect.n_labels:
                return position, LABEL_OUTSIDE, n_labels
            labels[0, n_labels], labels[1, n_labels] = row, label - base
            n_labels += 1
        position = end
    return position, 0, n_labels
