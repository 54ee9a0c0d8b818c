"""Reads a matrix whose columns have names that only the data can tell: words, tags or items.

Such a reader is of no use until it has the names. A job takes them from `like=`, or else counts the
tokens that each `TokenReader` gives (`jobs/vocabulary/`).
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array
from daskload.core.categories import codes_of
from daskload.core.errors import InputError
from daskload.core.rows import flat_array, large_strings
from daskload.core.schema import TextType
from daskload.formats.entries import checked
from daskload.formats.source import Entries, FieldReader, ReadOptions, Shape, Values
from daskload.formats.tables.column_choice import Vocabulary
from daskload.formats.tables.matrices import row_place
from daskload.formats.tables.tokens import Tokens, holds_tokens
from daskload.formats.text.words import has_loose_accents


@dataclass(frozen=True, slots=True)
class TokenReader:
    """Reads the tokens of one vocabulary, as `Values` in the order of their rows."""

    file: str
    options: ReadOptions
    vocabulary: Vocabulary
    has_values: bool
    list_columns: tuple[str, ...]  # those that hold lists
    prefix: str = ""  # which tells its tokens from those of a matrix's other parts
    shape = TextType()

    @classmethod
    def of(
        cls,
        file: str,
        types: Mapping[str, pa.DataType],
        options: ReadOptions,
        vocabulary: Vocabulary,
    ) -> TokenReader:
        are_words = vocabulary.cut.ngrams > 0
        has_maps = any(pa.types.is_map(types[name]) for name in vocabulary.names)
        for name in vocabulary.names:
            is_fit = holds_tokens(types[name]) or not pa.types.is_nested(types[name])
            if not is_fit or (has_maps and (are_words or vocabulary.values)):
                raise InputError(
                    f"{file}: column {name!r} holds {types[name]}, and a vocabulary is made of "
                    "strings or integers, or of lists of them. Choose another column."
                )
        has_values = are_words or has_maps or vocabulary.values is not None
        lists = [name for name in vocabulary.names if pa.types.is_nested(types[name])]
        return cls(file, options, vocabulary, has_values, () if are_words else tuple(lists))

    @property
    def columns(self) -> tuple[str, ...]:
        values = self.vocabulary.values
        return (*self.vocabulary.names, values) if values else self.vocabulary.names

    def named_apart(self) -> TokenReader:
        """Puts its columns' names before its tokens, as in `title=perch`."""
        aliases = self.options.aliases or {}
        names = (aliases.get(name, name) for name in self.vocabulary.names)
        return replace(self, prefix="+".join(names) + "=")

    def read(self, batch: pa.RecordBatch, first_row: int) -> Values:
        import pyarrow.compute as pc  # slow to import

        names, values, cut, *_ = self.vocabulary
        spellings = {} if cut.splits else self.options.spellings or {}
        texts = [
            Tokens.of(batch[name], first_row, spellings.get(name)).as_text(
                partial(self._place, name)
            )
            for name in names
        ]
        joined = Tokens.joined(texts)
        if cut.ngrams and has_loose_accents(joined.items):
            _warn_of_loose_accents(self.file, names)
        tokens = joined.split(cut)
        if values is not None:
            tokens = self._weighted(tokens, Tokens.of(batch[values], first_row), values)
        tokens = tokens if cut.ngrams else tokens.present()
        may_repeat = cut.splits or bool(self.list_columns)
        if self.prefix and may_repeat and not self.has_values:  # beside values, they would add up
            tokens = tokens.distinct()
        rows, items, weights = tokens
        if weights is not None:
            place = partial(self._place, values or names[0])
            weights = np.asarray(checked(Entries(rows, rows, weights), self.options, place).values)
            is_kept = weights != 0  # or a token would count for a row that has none of it
            rows, items, weights = (
                rows[is_kept],
                items.filter(flat_array(is_kept)),
                weights[is_kept],
            )
        if self.prefix:
            items = pc.binary_replace_slice(items, 0, 0, self.prefix)
        return Values(rows, items, weights=weights)

    def _weighted(self, tokens: Tokens, values: Tokens, column: str) -> Tokens:
        """Pairs each token with its value."""
        place = partial(self._place, column)
        if self.vocabulary.cut.splits:
            tokens = tokens.present()
            values = values.as_text(place).split(self.vocabulary.cut).present()
        if not np.array_equal(tokens.rows, values.rows):
            n_rows = max(each.rows.max(initial=0) for each in (tokens, values)) + 1
            ours, theirs = (np.bincount(each.rows, minlength=n_rows) for each in (tokens, values))
            raise InputError(
                f"{place(int((ours != theirs).argmax()))}: its indices and values differ in "
                "number. Correct the row."
            )
        weighted = tokens._replace(weights=np.arange(len(tokens.rows))).present()
        numbers = values.items.take(weighted.weights)
        if numbers.null_count:
            row = weighted.rows[numbers.is_null().index(True).as_py()]
            raise InputError(f"{place(row)}: found a null. Fill it in, or remove the row.")
        try:
            if not (pa.types.is_integer(numbers.type) or pa.types.is_floating(numbers.type)):
                numbers = numbers.cast(pa.float64())
        except pa.ArrowException as error:
            raise InputError(
                f"{self.file}: the values in the column {column!r} must be numbers. {error}."
            ) from None
        return weighted._replace(weights=numbers.to_numpy(zero_copy_only=False))

    def _place(self, column: str, row: int, _: int | None = None) -> str:
        return row_place(self.file, row, column, self.options)


@lru_cache(maxsize=64)  # so once, and not for each chunk or request
def _warn_of_loose_accents(file: str, columns: tuple[str, ...]) -> None:
    logging.getLogger("daskload").warning(
        "%s: some accents in %s are characters of their own (Unicode's form NFD), and as in "
        "scikit-learn those cut a word in two. To keep such words whole, save the text in NFC, "
        "as unicodedata.normalize('NFC', text) gives it.",
        file,
        ", ".join(map(repr, columns)),
    )


@dataclass(frozen=True, slots=True)
class NamedNumbers:
    """Reads columns of numbers that stand beside a vocabulary, under their own names."""

    reader: FieldReader
    names: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.reader.columns

    def strings(self) -> pa.Array:
        return large_strings([name.encode() for name in self.names])


@dataclass(frozen=True, slots=True)
class NamedMatrix:
    """Reads tokens and numbers, and finds each one's column by its name."""

    parts: tuple[TokenReader | NamedNumbers, ...]
    dtype: str
    n_columns: int | None = None
    names: Callable[[], pa.Array] | None = None  # gives them, wherever the reader has been sent
    keeps_unseen: bool = False  # entries whose name is not in the list, with the column -1

    @classmethod
    def of(cls, parts: Sequence[TokenReader | NamedNumbers], dtype: str) -> NamedMatrix:
        if len(parts) == 1:
            return cls(tuple(parts), dtype)
        apart = [part.named_apart() if isinstance(part, TokenReader) else part for part in parts]
        starts = [
            name
            for part in apart
            for name in ([part.prefix] if isinstance(part, TokenReader) else part.names)
        ]
        prefixes = [part.prefix for part in apart if isinstance(part, TokenReader)]
        for prefix in prefixes:
            if sum(start.startswith(prefix) for start in starts) > 1:
                raise ValueError(
                    f"Two items of columns= could give features the same names, which start with "
                    f"{prefix!r}. Keep one, and make the other a field."
                )
        return cls(tuple(apart), dtype)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for part in self.parts for column in part.columns)

    @property
    def shape(self) -> Shape:
        first, *others = self.parts
        has_values = bool(others) or not isinstance(first, TokenReader) or first.has_values
        return Shape(self.n_columns, has_values, dtype=self.dtype)

    def with_names(self, names: Callable[[], pa.Array]) -> NamedMatrix:
        return replace(self, n_columns=len(names()), names=names)

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        found = [self._entries(part, batch, first_row) for part in self.parts]
        entries = found[0] if len(found) == 1 else Entries.joined(found)
        return entries if self.keeps_unseen else entries.where(entries.columns >= 0)

    def _entries(
        self, part: TokenReader | NamedNumbers, batch: pa.RecordBatch, first_row: int
    ) -> Entries:
        assert self.names is not None
        if isinstance(part, NamedNumbers):
            entries = part.reader.read(batch, first_row)
            assert isinstance(entries, Entries)
            return entries._replace(columns=codes_of(part.strings(), self.names())[entries.columns])
        tokens = part.read(batch, first_row)
        weights: Array | None = tokens.weights
        if weights is None and self.shape.has_values:
            weights = np.ones(len(tokens.rows), np.int64 if self.dtype == "int64" else np.float64)
        return Entries(tokens.rows, codes_of(tokens.data, self.names()), weights)
