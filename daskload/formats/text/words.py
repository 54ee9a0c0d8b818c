"""Finds the words and n-grams in texts, as scikit-learn's `CountVectorizer` does by default.

That lowers a text's case with `str.lower`, and takes each run of two or more of `\\w`: letters,
digits and the underscore. Both come from Python's own tables, so every script gives the same here.
"""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, pooled
from daskload.core.intrinsics import copy_bytes
from daskload.core.jit import i64, inlined, kernel, u64
from daskload.core.rows import Column, strings_of
from daskload.core.schema import TextType
from daskload.core.string_index import buffers_of

_N_CODE_POINTS = 0x40000  # later planes have no letters
# No table lowers these: a sigma depends on its place in the word, and the I becomes two characters.
_SIGMA, _DOTTED_I = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"
_SPACE = ord(" ")


def ngrams_in(texts: pa.Array, longest: int) -> tuple[Array, pa.Array]:
    """Gives the number of n-grams in each text, and all of them in order of text.

    The texts are valid large strings, without nulls.
    """
    offsets, text = buffers_of(texts)
    if _needs_python_to_lower(text):
        offsets, text = buffers_of(_lowered(texts))
    words = pooled(len(text) * 3 // 2 + len(texts) + 4, np.uint8)  # a letter may grow when lowered
    starts = pooled(len(text) // 2 + 1, np.int64)
    first_words = np.empty(len(texts) + 1, np.int64)
    _find_words(offsets, text, _lower_word_characters(), words, starts, first_words)

    n_words = int(first_words[-1])
    gram_offsets = pooled(n_words * longest + 1, np.int64)
    grams = pooled(int(starts[n_words]) * longest * (longest + 1) // 2, np.uint8)
    counts = np.empty(len(texts), np.int64)
    n_grams = _join_words(words, starts, first_words, longest, gram_offsets, grams, counts)
    return counts, strings_of(Column(TextType(), gram_offsets[: n_grams + 1], None, grams))


def has_loose_accents(texts: pa.Array) -> bool:
    """Checks for combining accents. In UTF-8, all the usual ones start with one byte."""
    return bool((buffers_of(texts)[1] == 0xCC).any())


@cache
def _lower_word_characters() -> Array:
    """Maps each code point to its lower case, or to 0 if that is no part of a word."""
    codes = np.arange(_N_CODE_POINTS, dtype="<u4")
    codes[[ord(_SIGMA), ord(_DOTTED_I)]] = 0
    lowered = codes.tobytes().decode("utf-32-le", "surrogatepass").lower()
    codes = np.frombuffer(lowered.encode("utf-32-le", "surrogatepass"), "<u4")
    is_in_word = np.strings.isalnum(codes.view("<U1")) | (codes == ord("_"))
    return np.where(is_in_word, codes, 0).astype(np.int32)


def _needs_python_to_lower(text: Array) -> bool:
    return any(_contains(text, *letter.encode()) for letter in (_SIGMA, _DOTTED_I))


def _lowered(texts: pa.Array) -> pa.Array:
    """Lowers all texts in one call, with a NUL between them. To a word, a NUL is as a space."""
    import pyarrow.compute as pc  # slow to import

    together = pa.LargeListArray.from_arrays(
        [0, len(texts)], pc.replace_substring(texts, "\0", " ")
    )
    joined = pc.binary_join(together, pa.scalar("\0", pa.large_string()))[0].as_py()
    return pc.split_pattern(pa.array([joined.lower()], pa.large_string()), "\0").flatten()


@kernel
def _contains(text: Array, first: int, second: int) -> bool:
    is_found, later = False, text[1:]
    for i in range(len(later)):  # without a branch, so that it is vectorised
        is_found |= (text[i] == np.uint8(first)) & (later[i] == np.uint8(second))
    return is_found


@kernel
def _find_words(
    offsets: Array, text: Array, lower: Array, words: Array, starts: Array, first_words: Array
) -> None:
    """Writes each word in lower case and then a space, so that an n-gram is a run of bytes."""
    n_words = end = starts[0] = 0
    for row in range(len(offsets) - 1):
        first_words[row] = n_words
        position, stop, n_letters = offsets[row], offsets[row + 1], 0
        while position <= stop:
            letter = 0  # the text's end also ends a word
            if position < stop:
                code, position = _decoded(text, position)
                letter = lower[u64(code)] if code < _N_CODE_POINTS else 0
            else:
                position += 1
            if letter:
                end, n_letters = _encoded(letter, words, end), n_letters + 1
            elif n_letters > 1:
                words[u64(end)] = _SPACE
                end, n_words, n_letters = end + 1, n_words + 1, 0
                starts[u64(n_words)] = end
            else:
                end, n_letters = starts[u64(n_words)], 0
    first_words[len(offsets) - 1] = n_words


@inlined
def _decoded(text: Array, position: int) -> tuple[Any, int]:
    """Reads one character of UTF-8. Returns its code point, and where the next starts."""
    code = i64(text[u64(position)])
    if code < 0x80:
        return code, position + 1
    n_more = 1 + (code >= 0xE0) + (code >= 0xF0)
    code &= 0x3F >> n_more
    for place in range(position + 1, position + 1 + n_more):
        code = code << 6 | i64(text[u64(place)]) & 0x3F
    return code, position + 1 + n_more


@inlined
def _encoded(code: int, out: Array, end: int) -> int:
    """Writes one character as UTF-8. Returns the new end."""
    if code < 0x80:
        out[u64(end)] = code
        return end + 1
    n_more = 1 + (code >= 0x800) + (code >= 0x10000)
    out[u64(end)] = 0xFF80 >> n_more & 0xFF | code >> 6 * n_more
    for place in range(1, n_more + 1):
        out[u64(end + place)] = 0x80 | code >> 6 * (n_more - place) & 0x3F
    return end + 1 + n_more


@kernel
def _join_words(
    words: Array,
    starts: Array,
    first_words: Array,
    longest: int,
    offsets: Array,
    grams: Array,
    counts: Array,
) -> int:
    """Copies out each run of up to `longest` words of a text. Returns how many there are."""
    source, target = i64(words.ctypes.data), i64(grams.ctypes.data)
    n_grams = end = offsets[0] = 0
    for row in range(len(counts)):
        n_before, stop = n_grams, first_words[row + 1]
        for first in range(first_words[row], stop):
            start = starts[u64(first)]
            for last in range(first, min(first + longest, stop)):
                n_bytes = starts[u64(last + 1)] - 1 - start
                copy_bytes(target + end, source + start, n_bytes)
                end, n_grams = end + n_bytes, n_grams + 1
                offsets[u64(n_grams)] = end
        counts[row] = n_grams - n_before
    return n_grams
