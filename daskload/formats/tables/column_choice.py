"""Checks the `columns=` argument, which says how a table's columns make a matrix.

Its value stays plain JSON, since recipes store it. `parts_of` parses it for whoever reads by it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from daskload.core import categories
from daskload.core.arguments import whole_number

Columns = str | Sequence[str | Mapping[str, Any]] | Mapping[str, Any]

_MAX_HASHED_COLUMNS = 2**31 - 1
_MAX_NGRAMS = 10
_NAME_KEYS = ("indices", "values", "dense", "number", "words", "hash")  # the others are settings
_PLAIN_FORMS = ({"indices"}, {"indices", "values"}, {"dense"})
_FORMS = (
    "{'words': names}, {'indices': name, 'values': name} (values may be left out), "
    "{'hash': names, 'n_columns': n} or {'dense': names, 'fill': number}"
)


class Cut(NamedTuple):
    """How a cell's text is cut into tokens. By default it is one token."""

    separator: str | None = None
    ngrams: int = 0  # the most words in a token; 0 if tokens are not words

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Cut:
        if "words" in spec:
            ngrams = spec.get("ngrams", 1)
            if np.ndim(ngrams):
                raise TypeError(f"ngrams is the longest n-gram, such as 2; not {ngrams!r}.")
            ngrams = whole_number("ngrams", ngrams, minimum=1)
            if ngrams > _MAX_NGRAMS:
                raise ValueError(f"An n-gram has up to {_MAX_NGRAMS} words. Lower ngrams.")
            return cls(ngrams=ngrams)
        separator = spec.get("separator")
        if separator is not None and not (isinstance(separator, str) and separator):
            raise ValueError(f"A separator is some text, such as '|'; not {separator!r}.")
        return cls(separator)

    @property
    def splits(self) -> bool:
        return self != Cut()


class Hash(NamedTuple):
    """`{"hash": names, "n_columns": n}` or `{"words": names, "n_columns": n}`, checked."""

    names: tuple[str, ...]
    n_columns: int
    cut: Cut = Cut()
    keys: tuple[str, ...] = ()  # the name that each column is hashed under, if not its own

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Hash:
        if "words" in spec:
            _require_keys(spec, "Hashed words take", {"words", "ngrams", "n_columns"})
        elif set(spec) - {"separator"} != {"hash", "n_columns"}:
            raise ValueError(
                "A hash is {'hash': [columns], 'n_columns': its width}, where 2**20 is a usual "
                f"width, and may have a 'separator'; not {dict(spec)!r:.200}."
            )
        given = spec.get("words", spec.get("hash"))
        keys: list[str] = []
        if isinstance(given, Mapping) and "hash" in spec:
            keys = [str(key) for key, names in given.items() for _ in _names(names)]
        n_columns = whole_number("n_columns", spec["n_columns"], minimum=1)
        if n_columns > _MAX_HASHED_COLUMNS:
            raise ValueError(f"A hash has up to {_MAX_HASHED_COLUMNS:,} columns. Lower n_columns.")
        return cls(_distinct_names(given, "A hash"), n_columns, Cut.of(spec), tuple(keys))

    def under(self, aliases: Mapping[str, str] | None) -> Hash:
        """Returns the hash with its keys, which for a renamed column is the name that it had."""
        keys = self.keys or tuple((aliases or {}).get(name, name) for name in self.names)
        return self._replace(keys=keys)

    @property
    def prefixes(self) -> list[str]:
        """What is hashed before each column's tokens. Words are hashed as they are."""
        return ["" if self.cut.ngrams else f"{key}=" for key in self.keys or self.names]

    def __str__(self) -> str:
        """The same for hashes that give the same matrix. Stored datasets hold it."""
        if self.cut.ngrams:
            return f"hash {self.n_columns} of words, up to {self.cut.ngrams} in a row"
        keys = sorted(set(self.keys or self.names))
        return f"hash {self.n_columns} of {json.dumps(keys, ensure_ascii=False)}"


class Vocabulary(NamedTuple):
    """`{"words": names}`, or `{"indices": name}` over strings: a column for each token."""

    names: tuple[str, ...]
    values: str | None = None  # the column of the tokens' values
    cut: Cut = Cut()
    min_count: int = 1
    max_columns: int | None = None

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Vocabulary:
        limits = {"min_count", "max_columns"}
        if "words" in spec:
            _require_keys(spec, "Words take", {"words", "ngrams", "n_columns", *limits})
            names = _distinct_names(spec["words"], "'words'")
        else:
            _require_keys(spec, "Indices take", {"indices", "values", "separator", *limits})
            _require_single_names(spec)
            names = (spec["indices"],)
        min_count = whole_number("min_count", spec.get("min_count", 1), minimum=1)
        max_columns = spec.get("max_columns")
        if max_columns is not None:
            max_columns = whole_number("max_columns", max_columns, minimum=1)
            if max_columns > categories.MAX_CATEGORIES:
                raise ValueError(
                    f"A vocabulary has up to {categories.MAX_CATEGORIES:,} columns. Lower "
                    "max_columns, or hash with 'n_columns'."
                )
        return cls(names, spec.get("values"), Cut.of(spec), min_count, max_columns)


class Numbers(NamedTuple):
    """Columns of numbers, side by side."""

    names: tuple[str, ...]
    fill: float | None = None  # for a null; without it, one is refused

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Numbers:
        form = "number" if "number" in spec else "dense"
        _require_keys(spec, "Numbers take", {form, "fill"})
        fill = spec.get("fill")
        fill = fill.item() if isinstance(fill, np.generic) else fill
        if not isinstance(fill, int | float | None):
            raise TypeError(f"The fill of {spec[form]!r:.200} must be a number, not {fill!r}.")
        return cls(_distinct_names(spec[form], repr(form)), fill)


ColumnPart = Hash | Vocabulary | Numbers


def plain(columns: Any) -> Any:
    """Checks `columns=`, and makes it what JSON gives back, so that a rerun's compares equal."""
    if columns is None:
        return None
    if isinstance(columns, Mapping):
        if not _is_plain_form(columns):
            return _plain_item(columns)
        _require_single_names(columns)
        return dict(columns)
    if isinstance(columns, set | frozenset):
        raise TypeError("Columns need an order, which a set does not have. Pass a list.")
    items = [_plain_item(item) for item in ([columns] if np.isscalar(columns) else columns)]
    kinds = set(map(type, parts_of(items)))
    if {Hash, Vocabulary} <= kinds:
        raise ValueError(
            "A vocabulary names every column, and a hash names none, so one matrix cannot have "
            "both. Make one of them a field; or hash the words too, by giving them 'n_columns'."
        )
    return items


def parts_of(columns: Columns | None) -> list[ColumnPart]:
    """Parses `columns=`. Empty for names alone and the plain forms, which need no parts."""
    if isinstance(columns, Mapping):
        return [] if _is_plain_form(columns) else [part_of(columns)]
    items: list[Any] = [] if isinstance(columns, str) else list(columns or ())
    if not any(isinstance(item, Mapping) for item in items):
        return []
    parts: list[ColumnPart] = []
    for are_specs, neighbours in groupby(items, lambda item: isinstance(item, Mapping)):
        run = list(neighbours)
        parts += map(part_of, run) if are_specs else [Numbers(tuple(run))]
    return parts


def part_of(spec: Mapping[str, Any]) -> ColumnPart:
    if "hash" in spec or ("words" in spec and spec.get("n_columns") is not None):
        return Hash.of(spec)
    if "words" in spec or "indices" in spec:
        return Vocabulary.of(spec)
    if "dense" in spec or "number" in spec:
        return Numbers.of(spec)
    raise ValueError(f"Columns are a list of names, or {_FORMS}; not {dict(spec)!r:.200}.")


def has_hash(columns: Columns | None) -> bool:
    return any(isinstance(part, Hash) for part in parts_of(columns))


def names_in(columns: Columns) -> list[str]:
    """Lists every column that a `columns=` value names."""
    names: list[str] = []
    with_names(columns, names.append)
    return names


def hashed_names(columns: Columns | None) -> set[str]:
    """Lists the columns whose cells are tokens, and so must be read as they are written."""
    parts = [part for part in parts_of(columns) if not isinstance(part, Numbers)]
    lists = [p.values for p in parts if isinstance(p, Vocabulary) and p.values and p.cut.splits]
    return {name for part in parts for name in part.names}.union(lists)


def with_names(columns: Any, rename: Callable[[str], Any]) -> Any:
    """Renames every column in a `columns=` value, and keeps its settings."""
    if isinstance(columns, str):
        return rename(columns)
    if not isinstance(columns, Mapping):
        return [with_names(item, rename) for item in columns]
    renamed = dict(columns)
    for key, value in columns.items():
        if key == "hash" and isinstance(value, Mapping):
            renamed[key] = {under: with_names(names, rename) for under, names in value.items()}
        elif key in _NAME_KEYS:
            renamed[key] = with_names(value, rename)
    return renamed


def _is_plain_form(spec: Mapping[str, Any]) -> bool:
    return set(spec) in _PLAIN_FORMS and not np.ndim(spec.get("dense", ""))


def _plain_item(item: Any) -> str | dict[str, Any]:
    if not isinstance(item, Mapping):
        if item is None or np.ndim(item):
            raise TypeError(
                f"A list of columns holds names and dicts, and {item!r:.200} is neither. Write "
                "each name as an item of the one list."
            )
        return str(item)
    part = part_of(item)
    spec = {k: v.item() if isinstance(v, np.generic) else v for k, v in item.items()}
    spec = {key: value for key, value in spec.items() if value is not None}
    if isinstance(part, Numbers):  # JSON has no NaN, and one would not equal itself
        spec = {"dense": list(part.names)}
        return spec if part.fill is None else spec | {"fill": _plain_fill(part.fill)}
    if isinstance(part, Hash) and part.keys:
        return spec | {"hash": {str(key): _names(names) for key, names in item["hash"].items()}}
    form = next(form for form in ("hash", "words", "indices") if form in spec)
    return spec if form == "indices" else spec | {form: list(part.names)}


def _plain_fill(fill: float) -> float:
    if not np.isfinite(fill):
        raise ValueError(
            f"A feature's fill is a finite number, such as 0; not {fill}. To keep NaN for a "
            "null, make the column a field."
        )
    return fill


def _names(names: Any) -> list[str]:
    if isinstance(names, Mapping):
        return [name for some in names.values() for name in _names(some)]
    return [str(name) for name in ([names] if np.isscalar(names) else names)]


def _distinct_names(given: Any, what: str) -> tuple[str, ...]:
    names = [] if given is None else _names(given)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{what} takes some columns, each once; not {names!r:.200}.")
    return tuple(names)


def _require_keys(spec: Mapping[str, Any], subject: str, allowed: set[str]) -> None:
    if others := set(spec) - allowed:
        raise ValueError(
            f"{subject} the keys {sorted(allowed)}, and {dict(spec)!r:.200} has "
            f"{min(others, key=str)!r}. Leave it out, or correct it."
        )


def _require_single_names(spec: Mapping[str, Any]) -> None:
    if not all(isinstance(spec[key], str) for key in _NAME_KEYS if key in spec):
        raise TypeError(
            f"Each key of {dict(spec)!r:.200} takes one column's name, as text. For several "
            "columns side by side, pass a list of their names, or of such dicts."
        )
