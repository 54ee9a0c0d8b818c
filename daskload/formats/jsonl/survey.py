"""Counts the rows of JSON Lines in a first pass, and gives each column one type for all files.

A range reports where each column first holds each kind of value. The types follow from those alone,
so they do not depend on how the files are cut.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.errors import InputError
from daskload.formats.jsonl import scanner as scan
from daskload.formats.jsonl.arrays import converted
from daskload.formats.jsonl.scanner import ITEM, KIND, N_KINDS, N_ROLES, ROW, SLOT, VALUE
from daskload.formats.text.cells import CellKind, kinds_of, type_of
from daskload.formats.text.files import SourceFile, TextRange, quoted

_MAX_KEYS = 50_000
_INEXACT_AS_FLOATS = {scan.LONG, scan.LONG_NEGATIVE, scan.UNSIGNED, scan.HUGE}
_NEGATIVES = {scan.NEGATIVE, scan.LONG_NEGATIVE}
_INTEGERS = {scan.INTEGER, *_NEGATIVES, *_INEXACT_AS_FLOATS}
_IN_WORDS = {
    scan.BOOLEAN: "a boolean",
    scan.TEXT: "text",
    scan.LIST: "a list",
    scan.OBJECT: "an object",
    **dict.fromkeys([scan.FLOAT, *_INTEGERS], "a number"),
}


class Sighting(NamedTuple):
    """Where a column first holds some kind of value."""

    file: SourceFile
    line_start: int
    text: bytes

    def error(self, column: str, problem: str) -> InputError:
        return self.file.error(self.line_start, self.text, f"Column {column!r} {problem}")


Sightings = dict[int, Sighting]  # by kind, in the order of the text


@dataclass
class Contents:
    """What one column has been seen to hold."""

    values: Sightings = field(default_factory=dict)
    items: Sightings = field(default_factory=dict)  # of its lists and objects
    first_length: int | None = None  # of its lists
    cell_kinds: CellKind = field(default_factory=lambda: CellKind(0))  # of text that may be times

    def add(self, later: Contents) -> None:
        for own, more in (self.values, later.values), (self.items, later.items):
            for kind, sighting in more.items():
                own.setdefault(kind, sighting)
        if self.first_length is None:
            self.first_length = later.first_length
        self.cell_kinds |= later.cell_kinds

    @property
    def time_type(self) -> pa.DataType | None:
        type = type_of(self.cell_kinds, is_verbatim=False)
        return type if type is not None and pa.types.is_temporal(type) else None

    @property
    def is_text(self) -> bool:
        return self.values.keys() - {scan.NULL, scan.NAN} == {scan.TEXT}

    def type(self, column: str, *, is_verbatim: bool) -> pa.DataType:
        """Chooses the column's type, or names the value that does not fit the others.

        In a verbatim column, integers may stand among strings, and 7 is then "7".
        """
        _refuse_change(column, self.values, is_verbatim=is_verbatim)
        is_map = scan.OBJECT in self.values
        if not (is_map or scan.LIST in self.values):
            return self.time_type or _scalar_type(column, self.values, is_verbatim=is_verbatim)
        unfit = {scan.LIST, scan.OBJECT, scan.TEXT} if is_map else {scan.LIST, scan.OBJECT}
        for kind, sighting in self.items.items():
            if kind in unfit:
                raise sighting.error(
                    column,
                    f"holds {_IN_WORDS[kind]} within {'an object' if is_map else 'a list'}. A list "
                    "may hold numbers or strings, and an object numbers. Name one key of an "
                    f"object, as in '{column}.id'; or leave the column out.",
                )
        is_verbatim = is_verbatim and not is_map
        _refuse_change(column, self.items, is_verbatim=is_verbatim)
        item = _scalar_type(column, self.items, is_verbatim=is_verbatim)
        if is_map:
            return pa.map_(pa.large_string(), pa.float64() if pa.types.is_null(item) else item)
        return pa.list_(item)


def _refuse_change(column: str, sightings: Sightings, *, is_verbatim: bool) -> None:
    kinds = [kind for kind in sightings if kind in _IN_WORDS]
    may_be_text = {*kinds} <= {scan.TEXT, *_INTEGERS}
    odd = next((kind for kind in kinds if _IN_WORDS[kind] != _IN_WORDS[kinds[0]]), None)
    if odd is None or (is_verbatim and may_be_text):
        return
    first = sightings[kinds[0]]
    where = "on an earlier line" if first.file == sightings[odd].file else f"in {first.file}"
    cure = "Give it one type, with null for a missing value"
    if may_be_text:
        cure += f"; or read it as {{'category': {column!r}}} or {{'text': {column!r}}}"
    earlier = f"{_IN_WORDS[kinds[0]]} {where} ({quoted(first.text)})"
    raise sightings[odd].error(column, f"holds {_IN_WORDS[odd]} here, and {earlier}. {cure}.")


def _scalar_type(column: str, sightings: Sightings, *, is_verbatim: bool) -> pa.DataType:
    kinds = sightings.keys() - {scan.NULL}
    if scan.TEXT in kinds:
        return pa.large_string()
    if scan.BOOLEAN in kinds:
        return pa.bool_()
    if not kinds or (is_verbatim and kinds == {scan.NAN}):
        return pa.null()
    if not kinds & _INEXACT_AS_FLOATS:
        has_floats = scan.FLOAT in kinds or (scan.NAN in kinds and not is_verbatim)
        return pa.float64() if has_floats else pa.int64()
    if not kinds & {scan.FLOAT, scan.HUGE, scan.UNSIGNED}:
        return pa.int64()
    if not kinds & {scan.FLOAT, scan.HUGE, *_NEGATIVES}:
        return pa.uint64()
    if is_verbatim:
        return pa.large_string()
    raise sightings[max(kinds)].error(
        column,
        "holds this integer, which no type keeps exact along with its other numbers. Write it as a "
        f"float, or read the column as {{'category': {column!r}}} or {{'text': {column!r}}}.",
    )


class RangeSurvey(NamedTuple):
    """What one range holds."""

    n_rows: int
    contents: dict[str, Contents]  # of the columns that were looked for and found
    keys: list[str]  # others, among which a user could choose


@dataclass(frozen=True, slots=True)
class Surveyor:
    """Surveys a range. It is pickled to a worker."""

    names: Sequence[str]
    times: Collection[str] | None  # the columns whose text may be times; None for all
    takes_all: bool  # whether each key of the records is a column to survey, besides `names`

    def __call__(self, text: TextRange) -> RangeSurvey:
        scanner = scan.Scanner(text.file, self.names)
        contents: dict[str, Contents] = {}
        keys: list[str] = []
        n_rows = 0
        for chunk in text.chunks():
            lists_others = self.takes_all or not n_rows
            scanned = scanner.scan(chunk, lists_others=lists_others)
            others = scanned.other_keys() if lists_others else []
            if others and self.takes_all:
                scanner = _extended(scanner, others)
                scanned = scanner.scan(chunk)
            else:
                keys += others[:100]
            _note_kinds(scanned, contents)
            self._note_times(scanned, contents)
            n_rows += scanned.n_rows
        return RangeSurvey(n_rows, contents, keys)

    def _note_times(self, scanned: scan.Scanned, contents: dict[str, Contents]) -> None:
        for column, name in enumerate(scanned.names):
            found = contents.get(name)
            is_asked = self.times is None or name in self.times
            if not (is_asked and found and found.is_text):
                continue
            # Most text shows at once that it is no time, and is then spared the patterns.
            for part in slice(0, 16), slice(16, None):
                if found.time_type or not found.cell_kinds:
                    tokens = scanned.tokens_of(column, VALUE)[part]
                    tokens = tokens[tokens[:, KIND] == scan.TEXT]
                    found.cell_kinds |= kinds_of(converted(scanned, tokens, pa.large_string()))


def _extended(scanner: scan.Scanner, keys: list[str]) -> scan.Scanner:
    if len(scanner.names) + len(keys) > _MAX_KEYS:
        raise InputError(
            f"The records of {scanner.file} have over {_MAX_KEYS:,} different keys. Name the "
            "columns to read. If the keys are tokens, put them in an object under one key, and "
            "hash that."
        )
    return scan.Scanner(scanner.file, [*scanner.names, *keys])


def _note_kinds(scanned: scan.Scanned, contents: dict[str, Contents]) -> None:
    """Notes the first token of each kind that a column has not shown before."""
    tokens = scanned.tokens
    codes = tokens[:, SLOT] * N_KINDS + tokens[:, KIND]
    firsts = np.full(N_KINDS * (N_ROLES * len(scanned.names) + 1), len(tokens))
    np.minimum.at(firsts, codes, np.arange(len(tokens)))
    for token in tokens[np.sort(firsts[firsts < len(tokens)])]:
        column, role = divmod(int(token[SLOT]), N_ROLES)
        kind = int(token[KIND])
        if column == len(scanned.names) or role == scan.KEY:
            continue
        found = contents.get(scanned.names[column])
        if found is None:
            found = contents[scanned.names[column]] = Contents()
        sightings = found.values if role == VALUE else found.items
        if kind in sightings:
            continue
        sightings[kind] = Sighting(scanned.file, *scanned.place(token))
        if (role, kind) == (VALUE, scan.LIST):
            rows = scanned.tokens_of(column, ITEM)[:, ROW]
            found.first_length = int(np.count_nonzero(rows == token[ROW]))
