"""Checks the `fields=` argument, and turns each of its items into a `FieldSpec`."""

from __future__ import annotations

import json
from ast import literal_eval
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskload.core.arguments import flag, optional_whole_number
from daskload.core.builtin_fields import RESERVED_NAMES
from daskload.core.categories import given_categories
from daskload.core.digests import digest
from daskload.core.schema import SequenceType
from daskload.formats.options import ReadOptions
from daskload.formats.tables.column_choice import Cut, Hash, Vocabulary, part_of
from daskload.formats.tables.spelling import Spelling

Fields = str | Sequence[str] | Mapping[str, Any]

# Each form's first key, and the keys that may go with it.
_FORMS = {
    "number": {"fill"},
    "time": {"format", "fill"},
    "category": {"categories", "ordered"},
    "text": set[str](),
    "dense": {"fill"},
    "sequence": {"separator", "categories", "fill"},
    "indices": {"values", "n_columns", "separator", "min_count", "max_columns", "categories"},
    "words": {"ngrams", "n_columns", "min_count", "max_columns", "categories"},
    "hash": {"n_columns", "separator"},
    "file": {"format", "transpose", "n_columns"},
    "sizes": set[str](),
}


FORM_NAMES = tuple(_FORMS)


@dataclass(frozen=True, slots=True)
class FieldSpec:
    """Says which columns, or which file, make one field, and how."""

    name: str
    form: str | None  # a key of `_FORMS`; None leaves the kind to the column's type
    columns: tuple[str, ...] = ()
    fill: float | None = None
    categories: Any = field(default=None, repr=False)  # Arrow's large strings
    is_ordered: bool = False  # by those categories
    n_columns: int | None = None
    file: Any = field(default=None, repr=False)  # its address may hold credentials
    format: str | None = None  # of the file; or of a time, in strptime's codes
    transpose: bool = False
    aliases: tuple[str, ...] = ()  # what the dataset calls the columns, if they were renamed
    cut: Cut = field(default_factory=Cut)
    keys: tuple[str, ...] = ()  # of a hash
    min_count: int | None = None  # of a vocabulary. With it, even integers are names.
    max_columns: int | None = None
    null_cure: str | None = None  # if a null number is refused even where it could be NaN
    is_pinned: bool = False  # its categories are those of `like=`, and not the user's
    spellings: Mapping[str, Spelling] | None = None  # as in `ReadOptions`
    sequence_type: SequenceType | None = None  # that `like=` has, and that its items are read as

    @classmethod
    def from_json(cls, name: str, stored: Mapping[str, Any]) -> FieldSpec:
        """Rebuilds a spec from what `described` gave, without its categories."""
        fill = stored.get("fill")
        if fill is not None:
            fill = float(fill) if fill.lstrip("-") in ("nan", "inf") else literal_eval(fill)
        return cls(
            name,
            stored.get("form"),
            tuple(stored["columns"]),
            fill,
            n_columns=stored.get("n_columns"),
            format=stored.get("format"),
            aliases=tuple(stored.get("aliases", ())),
            cut=Cut(stored.get("separator"), stored.get("ngrams", 0)),
            keys=tuple(stored.get("keys", ())),
            min_count=stored.get("min_count"),
            max_columns=stored.get("max_columns"),
        )

    @property
    def is_hashed(self) -> bool:
        return self.form == "hash" or (self.form == "words" and self.n_columns is not None)

    @property
    def token_columns(self) -> tuple[str, ...]:
        """The columns whose cells are tokens, whatever their type."""
        if self.is_hashed or self.cut.splits:
            return self.columns
        return self.columns[:1] if self.min_count is not None else ()

    @property
    def hash(self) -> Hash:
        return Hash(self.columns, self.n_columns or 0, self.cut, self.keys)

    @property
    def vocabulary(self) -> Vocabulary:
        names, values = self.columns, None
        if self.form == "indices" and len(names) > 1:
            names, values = names[:1], names[1]
        return Vocabulary(names, values, self.cut, self.min_count or 1, self.max_columns)

    @property
    def parses_text(self) -> bool:
        """Whether its reader makes numbers out of text, so that the column must stay text."""
        return self.form == "time" and bool(self.format)

    def read_options(self, dtype: str = "float32", *, check_counts: bool = True) -> ReadOptions:
        """Returns the options with which a format reads this matrix as it would the features."""
        return ReadOptions(
            dtype,
            n_features=self.n_columns,
            transpose=self.transpose,
            check_counts=check_counts,
            aliases=dict(zip(self.columns, self.aliases, strict=False)) or None,
            spellings=self.spellings,
            skips_labels=True,
            field=self.name,
        )

    def described(self) -> dict[str, Any]:
        """Describes it for a manifest, so that a rerun can tell if the same is asked for."""
        keys = {
            "form": self.form,
            "fill": None if self.fill is None else repr(self.fill),  # NaN would equal nothing
            "n_columns": self.n_columns,
            "format": self.format,
            "columns": list(self.columns) or None,
            "aliases": list(self.aliases) or None,
            "transpose": self.transpose or None,
            "ordered": self.is_ordered or None,
            "separator": self.cut.separator,
            "ngrams": self.cut.ngrams or None,
            "keys": list(self.keys) or None,
            "min_count": self.min_count,
            "max_columns": self.max_columns,
        }
        plain: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
        if self.categories is not None and not self.is_pinned:
            text = json.dumps(self.categories.to_pylist())
            plain["categories"] = digest(text)
        return plain


def parse_fields(fields: Fields | None) -> list[FieldSpec]:
    if fields is None or isinstance(fields, Mapping):
        return [_parse(name, spec) for name, spec in (fields or {}).items()]
    names = [fields] if isinstance(fields, str) else list(fields)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"fields is a list of columns, or a dict from names to specifications; not {fields!r}."
        )
    return [_parse(name, name) for name in dict.fromkeys(names)]


def text_columns(specs: Sequence[FieldSpec]) -> set[str]:
    """Returns the columns asked for as text, which must not be read as numbers first."""
    return {
        spec.columns[0] for spec in specs if spec.form in ("category", "text") or spec.parses_text
    }


def number_columns(specs: Sequence[FieldSpec]) -> set[str]:
    """Returns the columns asked for as numbers, in which 01 is 1."""
    forms = ("number", "dense", "indices")
    return typed_columns([spec for spec in specs if spec.form in forms])


def hashed_columns(specs: Sequence[FieldSpec]) -> set[str]:
    """Returns the columns whose cells are tokens, and so must be read as they are written."""
    return {column for spec in specs for column in spec.token_columns}


def typed_columns(specs: Sequence[FieldSpec]) -> set[str]:
    """Returns the columns whose type must be found, if the file is text."""
    return {c for spec in specs for c in spec.columns if c not in spec.token_columns}


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A field's name is some text, not {name!r}.")
    if name in RESERVED_NAMES:
        raise ValueError(
            f"A field cannot be called {name!r}, which daskload uses itself. Give it another name, "
            f"as in fields={{'source_{name}': {name!r}}}."
        )
    return str(name)


def _parse(name: str, spec: Any) -> FieldSpec:
    name = checked_name(name)
    if isinstance(spec, str):
        return FieldSpec(name, None, (spec,))
    spec = spec if isinstance(spec, Mapping) else {"dense": spec}
    form = next((form for form in _FORMS if form in spec), None)
    if form is None or set(spec) - {form} - _FORMS[form]:
        forms = "; ".join(
            " with ".join([repr(f), *map(repr, sorted(more))]) for f, more in _FORMS.items()
        )
        raise ValueError(
            f"The field {name!r} has the keys {list(spec)}. A field is a column's name, a list of "
            f"them, or a dict with one of these and its optional keys: {forms}."
        )
    is_numbered = form == "indices" and set(spec) <= {"indices", "values", "n_columns"}
    if form in ("hash", "words", "indices") and not is_numbered:
        return _parse_tokens(name, form, spec)
    format = spec.get("format")
    if form == "time" and format is not None and "%" not in str(format):
        raise ValueError(
            f"The format of the field {name!r} is written in strptime's codes, as in "
            f"'%d/%m/%Y %H:%M'; not {format!r}."
        )
    categories = spec.get("categories")
    is_ordered = flag("ordered", spec.get("ordered", False))
    if is_ordered and categories is None:
        raise ValueError(f"The field {name!r} is ordered. List its 'categories', from the least.")
    if categories is not None and spec.get("fill") is not None:
        raise ValueError(f"The field {name!r} has categories, so a null is -1. Drop its 'fill'.")
    return FieldSpec(
        name,
        form,
        () if form in ("file", "sizes") else _columns(name, form, spec),
        fill=_fill(name, spec.get("fill")),
        categories=None if categories is None else given_categories(name, categories),
        is_ordered=is_ordered,
        n_columns=optional_whole_number("n_columns", spec.get("n_columns"), minimum=0),
        file=spec.get("file", spec.get("sizes")),
        format=format,
        transpose=flag("transpose", spec.get("transpose", False)),
        cut=Cut.of(spec),
    )


def _parse_tokens(name: str, form: str, spec: Mapping[str, Any]) -> FieldSpec:
    part = part_of({key: value for key, value in spec.items() if key != "categories"})
    categories = spec.get("categories")
    if isinstance(part, Hash):
        if categories is not None:
            raise ValueError(f"The field {name!r} is hashed, so it has no 'categories'. Drop one.")
        return FieldSpec(
            name, form, part.names, n_columns=part.n_columns, cut=part.cut, keys=part.keys
        )
    assert isinstance(part, Vocabulary)
    return FieldSpec(
        name,
        form,
        (*part.names, part.values) if part.values else part.names,
        categories=None if categories is None else given_categories(name, categories),
        cut=part.cut,
        min_count=part.min_count,
        max_columns=part.max_columns,
    )


def _columns(name: str, form: str, spec: Mapping[str, Any]) -> tuple[str, ...]:
    if form == "dense" and np.ndim(spec[form]) == 1:
        columns = list(spec[form])
    else:
        columns = [spec[key] for key in (form, "values") if key in spec]
    if not columns or not all(isinstance(column, str) for column in columns):
        raise TypeError(
            f"The field {name!r} must name its columns, as text; not {columns!r:.200}. To store "
            "values that you hold in memory, convert first, and pass them to daskload.add_fields."
        )
    return tuple(map(str, columns))


def _fill(name: str, fill: Any) -> float | None:
    fill = fill.item() if isinstance(fill, np.generic) else fill
    if not isinstance(fill, int | float | None):
        raise TypeError(f"The fill of the field {name!r} must be a number, not {fill!r}.")
    return fill
