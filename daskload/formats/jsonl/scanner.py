"""Checks lines of JSON, and finds where the values of some keys lie in them.

Each value that is wanted becomes a token, and so does each item or key directly within it. Other
values are only checked. Arrow's reader cannot do this job: it has no maps, and it refuses a whole
block for a NaN or half a surrogate pair, both of which Python writes, even under an unused key.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of, pooled
from daskload.core.counting_sort import counting_sort
from daskload.core.errors import InputError
from daskload.core.jit import called, i64, inlined, kernel, u64
from daskload.formats.text.files import SourceFile, TextChunk
from daskload.formats.text.scanning import (
    COLON,
    COMMA,
    MINUS,
    NEWLINE,
    PLUS,
    POINT,
    RETURN,
    SPACE,
    ZERO,
    byte_at,
    is_blank,
    is_digit,
    skip_digits,
)

# The kinds of value. Integers are told apart by the types that hold them exactly.
NULL, NAN, BOOLEAN, TEXT, LIST, OBJECT, FLOAT = range(7)
INTEGER, NEGATIVE = 7, 8  # up to 2^53, so a float holds them too
LONG, LONG_NEGATIVE = 9, 10  # an int64 does
UNSIGNED, HUGE = 11, 12  # only a uint64 does; nothing does
N_KINDS = 13
_NO_VALUE = -1

# What a token is to its column. Its slot is `N_ROLES * column + role`.
VALUE, ITEM, KEY = range(3)
N_ROLES = 3

SLOT, ROW, KIND, START, STOP = range(5)  # the numbers of a token

ONE_ON_EACH_LINE = (
    "JSON Lines has one whole object on each line. `jq -c '.[]'` makes that of one JSON array, and "
    "`jq -c .` of objects that are pretty-printed."
)
_MAX_DEPTH = 1000
_NOT_AN_OBJECT, _INVALID, _UNFINISHED, _TOO_DEEP, _REPEATED = range(1, 6)
_PROBLEMS = {
    _NOT_AN_OBJECT: f"That is not a JSON object. Correct or remove the line. {ONE_ON_EACH_LINE}",
    _INVALID: "That is not valid JSON. Correct or remove the line.",
    _UNFINISHED: (
        "The line ends within its object. If the file was cut short, fetch it again, or remove the "
        f"line. {ONE_ON_EACH_LINE}"
    ),
    _TOO_DEEP: f"Lists and objects may be nested {_MAX_DEPTH:,} deep. Remove the line.",
}

_QUOTE, _BACKSLASH, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\[]{}'
_E, _U = b"eu"
_NULL, _TRUE, _FALSE, _NAN, _INFINITY = map(tuple, b"null true false NaN Infinity".split())
_ESCAPED = np.zeros(256, np.uint8)  # what each letter stands for after a backslash
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_REPLACEMENT_CHARACTER = 0xFFFD

_DEAD_END, _ROOT = 0, 1  # nodes of the trie


class Scanner:
    """Finds some columns in chunks of a file. A dot in a name may lead into a nested object."""

    def __init__(self, file: SourceFile, names: Sequence[str]) -> None:
        self.file = file
        self.names = names
        self._trie = _trie_of(names)

    def scan(self, chunk: TextChunk, *, lists_others: bool = False) -> Scanned:
        """With `lists_others`, the records' other keys are found too."""
        text = chunk.data
        tokens = pooled(5 * len(text), np.int32).reshape(-1, 5)  # each takes a byte at least
        line_starts = pooled(len(text), np.int32)
        last_rows = np.full(len(self.names), -1)
        stack = np.empty((_MAX_DEPTH, 3), np.int64)
        others = N_ROLES * len(self.names) if lists_others else -1
        fault, position, n_rows, n_tokens = _scan_lines(
            text, self._trie, others, last_rows, stack, tokens, line_starts
        )
        if fault == _REPEATED:
            name = self.names[tokens[n_tokens - 1, SLOT] // N_ROLES]
            problem = f"The record has the column {name!r} twice. Remove one."
            raise self.file.error_in(chunk, position, problem)
        if fault:
            if fault == _INVALID and not text[position:].tobytes().partition(b"\n")[0].strip():
                fault = _UNFINISHED
            raise self.file.error_in(chunk, position, _PROBLEMS[fault])
        return Scanned(self.file, self.names, chunk, tokens[:n_tokens], line_starts[:n_rows])


@dataclass(frozen=True)
class Scanned:
    """The tokens of one chunk, in the order of the text."""

    file: SourceFile
    names: Sequence[str]
    chunk: TextChunk
    tokens: Array
    line_starts: Array  # of each row

    @property
    def n_rows(self) -> int:
        return len(self.line_starts)

    def tokens_of(self, column: int, role: int) -> Array:
        order, offsets = self._by_slot
        slot = N_ROLES * column + role
        return np.asarray(self.tokens.take(order[offsets[slot] : offsets[slot + 1]], axis=0))

    def other_keys(self) -> list[str]:
        """Lists the keys that were not asked for. Bytes that are not UTF-8 make no name."""
        keys = self.texts(self.tokens_of(len(self.names), VALUE)).unique().to_pylist()
        return [key.decode() for key in keys if key.decode(errors="ignore").encode() == key]

    def texts(self, tokens: Array) -> pa.Array:
        """Copies the tokens' bytes out, without quotes and escapes."""
        offsets = offsets_of(tokens[:, STOP] - tokens[:, START])
        data = pooled(offsets[-1], np.uint8)
        _copy_texts(self.chunk.data, tokens, offsets, data)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_binary(), len(tokens), buffers)

    def place(self, token: Array) -> tuple[int, bytes]:
        """Gives the start of a token's line in the file, and the token's first bytes."""
        is_nested = token[KIND] in (LIST, OBJECT)
        stop = token[START] + 100 if is_nested else min(token[STOP], token[START] + 100)
        shown = self.chunk.data[token[START] : stop].tobytes().splitlines()[0]
        return self.chunk.start + int(self.line_starts[token[ROW]]), shown

    def error(self, token: Array, problem: str) -> InputError:
        name = self.names[token[SLOT] // N_ROLES]
        return self.file.error(*self.place(token), f"Column {name!r} {problem}")

    @cached_property
    def _by_slot(self) -> tuple[Array, Array]:
        order = pooled(len(self.tokens), np.int64)
        slots = self.tokens[:, SLOT].astype(np.int64)
        n_slots = N_ROLES * len(self.names) + 1
        return order, counting_sort(np.arange(len(slots)), slots, n_slots, order)


def _trie_of(names: Sequence[str]) -> tuple[Array, Array, Array]:
    """Builds a trie of the names: each byte's letter, each node's children, and its column."""
    encoded = [name.encode(errors="surrogatepass") for name in names]
    alphabet = sorted(set(b"".join(encoded)))
    letters = np.zeros(256, np.int32)  # 0 for a byte that no name has
    letters[alphabet] = np.arange(len(alphabet)) + 1
    edges: dict[tuple[int, int], int] = {}
    ends = []
    for name in encoded:
        node = _ROOT
        for byte in name:
            node = edges.setdefault((node, byte), _ROOT + 1 + len(edges))
        ends.append(node)
    children = np.full((_ROOT + 1 + len(edges), 1 + len(alphabet)), _DEAD_END, np.int32)
    for (node, byte), child in edges.items():
        children[node, letters[byte]] = child
    columns = np.full(len(children), -1, np.int32)
    columns[ends] = np.arange(len(names))
    return letters, children, columns


@kernel
def _scan_lines(
    text: Array,
    trie: Any,
    others: int,
    last_rows: Array,
    stack: Array,
    tokens: Array,
    line_starts: Array,
) -> tuple[int, int, int, int]:
    """Returns any fault and its position, and the numbers of rows and of tokens."""
    start, n_rows, n_tokens = 0, 0, 0
    while start < len(text):
        position = _skip_space(text, start)
        if byte_at(text, position) != NEWLINE:
            if byte_at(text, position) != _OPEN_OBJECT:
                return _NOT_AN_OBJECT, position, n_rows, n_tokens
            fault, position, n_tokens = _scan_record(
                text, position + 1, n_rows, trie, others, last_rows, stack, tokens, n_tokens
            )
            if fault:
                return fault, position, n_rows, n_tokens
            line_starts[n_rows] = start
            n_rows += 1
        start = position + 1
    return 0, start, n_rows, n_tokens


@inlined
def _scan_record(
    text: Array,
    position: int,
    row: int,
    trie: Any,
    others: int,
    last_rows: Array,
    stack: Array,
    tokens: Array,
    n_tokens: int,
) -> tuple[int, int, int]:
    """Scans from within a record's brace to the line's end. Returns (fault, position, n_tokens).

    Of the innermost open list or object, it keeps the byte that closes it, the node from which its
    keys are looked up, and the column whose value it is. The stack has those of the outer ones.
    """
    letters, children, columns = trie
    closer, prefix, owner = _CLOSE_OBJECT, _ROOT, -1
    depth, is_first = 0, True
    while True:
        position = _skip_space(text, position)
        if byte_at(text, position) == closer:
            if depth == 0:
                break
            depth -= 1
            closer, prefix, owner = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            position, is_first = position + 1, False
            continue
        if not is_first:
            if byte_at(text, position) != COMMA:
                return _INVALID, position, n_tokens
            position = _skip_space(text, position + 1)

        node = _DEAD_END
        if closer == _CLOSE_OBJECT:
            kind, stop = _string(text, position)
            if kind != TEXT:
                return _INVALID, stop, n_tokens
            node = _follow(letters, children, prefix, text, position + 1, stop - 1)
            if owner >= 0:
                n_tokens = _add(tokens, n_tokens, N_ROLES * owner + KEY, row, TEXT, position, stop)
            elif depth == 0 and others >= 0 and columns[node] < 0:
                n_tokens = _add(tokens, n_tokens, others, row, TEXT, position, stop)
            position = _skip_space(text, stop)
            if byte_at(text, position) != COLON:
                return _INVALID, position, n_tokens
            position = _skip_space(text, position + 1)

        kind, stop = _value(text, position)
        if kind == _NO_VALUE:
            return _INVALID, stop, n_tokens
        if owner >= 0:
            n_tokens = _add(tokens, n_tokens, N_ROLES * owner + ITEM, row, kind, position, stop)
        column = i64(columns[node])
        if column >= 0:
            n_tokens = _add(tokens, n_tokens, N_ROLES * column + VALUE, row, kind, position, stop)
            if last_rows[column] == row:
                return _REPEATED, position, n_tokens
            last_rows[column] = row

        is_first = kind == LIST or kind == OBJECT
        if is_first:
            if depth == len(stack):
                return _TOO_DEEP, position, n_tokens
            stack[depth, 0], stack[depth, 1], stack[depth, 2] = closer, prefix, owner
            depth += 1
            closer = _CLOSE_LIST if kind == LIST else _CLOSE_OBJECT
            prefix, owner = i64(children[node, letters[POINT]]), column
        position = stop
    position = _skip_space(text, position + 1)
    return 0 if byte_at(text, position) == NEWLINE else _INVALID, position, n_tokens


@inlined
def _add(tokens: Array, n: int, slot: int, row: int, kind: int, start: int, stop: int) -> int:
    token = tokens[u64(n)]
    token[SLOT], token[ROW], token[KIND], token[START], token[STOP] = slot, row, kind, start, stop
    return n + 1


@inlined
def _skip_space(text: Array, position: int) -> int:
    while is_blank(byte_at(text, position)) or byte_at(text, position) == RETURN:
        position += 1
    return position


@inlined
def _follow(letters: Array, children: Array, node: int, text: Array, start: int, stop: int) -> int:
    """Walks down the trie by the characters of a key."""
    while start < stop and node != _DEAD_END:
        utf8, n_bytes, start = _character(text, start)
        for place in range(n_bytes):
            node = i64(children[u64(node), u64(letters[utf8 >> 8 * place & 0xFF])])
    return node


@inlined
def _value(text: Array, start: int) -> tuple[int, int]:
    """Returns a value's kind and its end; of a list or an object, the end of its bracket."""
    byte = byte_at(text, start)
    if byte == _QUOTE:
        return _string(text, start)
    if is_digit(byte_at(text, start + 1 if byte == MINUS else start)):
        return _number(text, start)
    if byte == _OPEN_LIST:
        return LIST, start + 1
    if byte == _OPEN_OBJECT:
        return OBJECT, start + 1
    return _word(text, start)


@called
def _word(text: Array, start: int) -> tuple[int, int]:
    if _spells(text, start, _NULL):
        return NULL, start + len(_NULL)
    if _spells(text, start, _TRUE):
        return BOOLEAN, start + len(_TRUE)
    if _spells(text, start, _FALSE):
        return BOOLEAN, start + len(_FALSE)
    if _spells(text, start, _NAN):
        return NAN, start + len(_NAN)
    after_sign = start + 1 if byte_at(text, start) == MINUS else start
    if _spells(text, after_sign, _INFINITY):
        return FLOAT, after_sign + len(_INFINITY)
    return _NO_VALUE, start


@inlined
def _spells(text: Array, start: int, word: tuple[int, ...]) -> bool:
    is_same = True
    for i in range(len(word)):
        is_same &= byte_at(text, start + i) == word[i]
    return is_same


@inlined
def _string(text: Array, start: int) -> tuple[int, int]:
    if byte_at(text, start) != _QUOTE:
        return _NO_VALUE, start
    position = start + 1
    while True:
        byte = byte_at(text, position)
        if byte == _QUOTE:
            return TEXT, position + 1
        if byte < SPACE:
            return _NO_VALUE, position
        if byte != _BACKSLASH:
            position += 1
        elif _ESCAPED[byte_at(text, position + 1)]:
            position += 2
        elif _code_unit(text, position) >= 0:
            position += 6
        else:
            return _NO_VALUE, position


@inlined
def _number(text: Array, start: int) -> tuple[int, int]:
    is_negative = byte_at(text, start) == MINUS
    first = start + 1 if is_negative else start
    whole_stop = first + 1 if byte_at(text, first) == ZERO else skip_digits(text, first)
    stop = whole_stop
    if byte_at(text, stop) == POINT and is_digit(byte_at(text, stop + 1)):
        stop = skip_digits(text, stop + 1)
    if byte_at(text, stop) | 0x20 == _E:
        sign = byte_at(text, stop + 1)
        digits = stop + 2 if sign == PLUS or sign == MINUS else stop + 1
        if is_digit(byte_at(text, digits)):
            stop = skip_digits(text, digits)
    if stop > whole_stop:
        return FLOAT, stop
    if stop - first > 15:
        return _kind_of_long(text, first, stop, is_negative), stop
    return NEGATIVE if is_negative else INTEGER, stop


@called
def _kind_of_long(text: Array, start: int, stop: int, is_negative: bool) -> int:
    size = u64(0)
    for position in range(start, stop):
        digit = u64(byte_at(text, position) - ZERO)
        if size > (~u64(0) - digit) // u64(10):
            return HUGE
        size = size * u64(10) + digit
    if size <= u64(2**53):
        return NEGATIVE if is_negative else INTEGER
    if is_negative:
        return LONG_NEGATIVE if size <= u64(1) << u64(63) else HUGE
    return LONG if size < u64(1) << u64(63) else UNSIGNED


@called
def _code_unit(text: Array, start: int) -> int:
    r"""Reads an escape such as `\u00e9`. Returns -1 if there is none."""
    if byte_at(text, start) != _BACKSLASH or byte_at(text, start + 1) != _U:
        return -1
    unit = 0
    for position in range(start + 2, start + 6):
        byte = byte_at(text, position)
        letter = (byte | 0x20) - ord("a")
        if not (is_digit(byte) or 0 <= letter < 6):
            return -1
        unit = 16 * unit + (byte - ZERO if is_digit(byte) else 10 + letter)
    return unit


@inlined
def _character(text: Array, start: int) -> tuple[int, int, int]:
    """Reads a byte or an escape. Returns its UTF-8, lowest byte first; its size; and its end."""
    byte = byte_at(text, start)
    if byte != _BACKSLASH:
        return byte, 1, start + 1
    return _escape(text, start)


@called
def _escape(text: Array, start: int) -> tuple[int, int, int]:
    code = _code_unit(text, start)
    if code < 0:
        return i64(_ESCAPED[byte_at(text, start + 1)]), 1, start + 2
    if code < 0x80:
        return code, 1, start + 6
    if code < 0x800:
        return 0x80C0 | code >> 6 | (code & 63) << 8, 2, start + 6
    if 0xD800 <= code < 0xE000:
        low = _code_unit(text, start + 6)
        if code < 0xDC00 <= low < 0xE000:
            code = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF)
            bits = code >> 18 | (code >> 12 & 63) << 8 | (code >> 6 & 63) << 16 | (code & 63) << 24
            return 0x808080F0 | bits, 4, start + 12
        code = _REPLACEMENT_CHARACTER  # for half a pair, as is left when a text is cut short
    return 0x8080E0 | code >> 12 | (code >> 6 & 63) << 8 | (code & 63) << 16, 3, start + 6


@kernel
def _copy_texts(text: Array, tokens: Array, offsets: Array, data: Array) -> None:
    n_copied = 0
    for number in range(len(tokens)):
        start, stop = i64(tokens[number, START]), i64(tokens[number, STOP])
        if tokens[number, KIND] == TEXT:
            start, stop = start + 1, stop - 1
        if _copy_plain(text[start:stop], data[n_copied:]):
            n_copied += stop - start
            start = stop
        while start < stop:
            utf8, n_bytes, start = _character(text, start)
            for place in range(n_bytes):
                data[u64(n_copied + place)] = utf8 >> 8 * place & 0xFF
            n_copied += n_bytes
        offsets[number + 1] = n_copied


@inlined
def _copy_plain(source: Array, target: Array) -> bool:
    """Copies in a loop that is vectorised, and tells whether there was no escape to undo."""
    n_escapes = 0
    for place in range(min(len(source), len(target))):
        target[place] = source[place]
        n_escapes += source[place] == _BACKSLASH
    return n_escapes == 0
