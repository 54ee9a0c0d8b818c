"""Checks the `columns=` argument, which says how a table's columns make a matrix."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arguments import whole_number

Columns = str | Sequence[str | Mapping[str, Any]] | Mapping[str, Any]

_MAX_HASHED_COLUMNS = 2**31 - 1


class Hash(NamedTuple):
    """`{"hash": names, "n_columns": n}`, checked."""

    names: tuple[str, ...]
    n_columns: int

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Hash:
        if set(spec) != {"hash", "n_columns"}:
            raise ValueError(
                "A hash is {'hash': [columns], 'n_columns': its width}, where 2**20 is a usual "
                f"width; not {dict(spec)!r:.200}."
            )
        if isinstance(spec["hash"], Mapping):
            raise ValueError(
                f"A hash takes a column or a list of columns, not the dict {spec['hash']!r:.200}. "
                "List the columns to hash."
            )
        names = _names(spec["hash"])
        if not names or len(set(names)) < len(names):
            raise ValueError(f"A hash takes some columns, each once; not {names!r:.200}.")
        n_columns = whole_number("n_columns", spec["n_columns"], minimum=1)
        if n_columns > _MAX_HASHED_COLUMNS:
            raise ValueError(f"A hash has up to {_MAX_HASHED_COLUMNS:,} columns. Lower n_columns.")
        return cls(tuple(names), n_columns)

    def under(self, aliases: Mapping[str, str] | None) -> Hash:
        """Returns the hash with the names under which its renamed columns are hashed."""
        names = tuple((aliases or {}).get(name, name) for name in self.names)
        return self._replace(names=names)

    def __str__(self) -> str:
        """The same for hashes that give the same matrix. Stored datasets hold it."""
        return f"hash {self.n_columns} of {json.dumps(sorted(self.names), ensure_ascii=False)}"


def plain(columns: Any) -> Any:
    """Normalises `columns=` to what JSON gives back, so that a rerun's compares equal."""
    if columns is None:
        return None
    if isinstance(columns, Mapping):
        if "hash" in columns:
            return _plain_hash(columns)
        if not all(isinstance(name, str) for name in names_in(columns)):
            raise TypeError(
                f"Each key of {dict(columns)!r:.200} takes one column's name, as text. For several "
                "columns side by side, pass a list of their names."
            )
        return dict(columns)
    if isinstance(columns, set | frozenset):
        raise TypeError("Columns need an order, which a set does not have. Pass a list.")
    items = [columns] if np.isscalar(columns) else columns
    return [_plain_item(item) for item in items]


def names_in(columns: Columns) -> list[str]:
    """Lists every column that a `columns=` value names."""
    parts = hashed_parts(columns)
    if parts:
        return [name for part in parts for name in (part.names if isinstance(part, Hash) else part)]
    if isinstance(columns, Mapping):
        if set(columns) not in ({"indices"}, {"indices", "values"}, {"dense"}):
            raise ValueError(
                "Columns are a list of names, {'indices': name, 'values': name} (values may be "
                "left out), {'dense': name} or {'hash': names, 'n_columns': n}; not "
                f"{dict(columns)}."
            )
        return list(columns.values())
    return _names(columns)


def hashed_parts(columns: Columns | None) -> list[Hash | list[str]]:
    """Splits `columns=` into its hashes and the runs of names between. Empty without a hash."""
    if isinstance(columns, Mapping):
        return [Hash.of(columns)] if "hash" in columns else []
    items: list[Any] = [] if isinstance(columns, str) else list(columns or ())
    parts: list[Hash | list[str]] = []
    for is_hash, neighbours in groupby(items, lambda item: isinstance(item, Mapping)):
        run = list(neighbours)
        parts += map(Hash.of, run) if is_hash else [run]
    return parts if any(isinstance(part, Hash) for part in parts) else []


def hashed_names(columns: Columns | None) -> set[str]:
    return {name for part in hashed_parts(columns) if isinstance(part, Hash) for name in part.names}


def _plain_item(item: Any) -> str | dict[str, Any]:
    if isinstance(item, Mapping) and "hash" in item:
        return _plain_hash(item)
    if isinstance(item, Mapping):
        raise ValueError(
            f"A list of columns holds names and hashes, and {dict(item)!r:.200} is neither. Pass "
            "{'indices': ...} or {'dense': ...} alone, outside a list; or make it a field."
        )
    if item is None or np.ndim(item):
        raise TypeError(
            f"A list of columns holds names and hashes, and {item!r:.200} is neither. Write each "
            "name as an item of the one list."
        )
    return str(item)


def _names(names: Any) -> list[str]:
    return [str(name) for name in ([names] if np.isscalar(names) else names)]


def _plain_hash(spec: Mapping[str, Any]) -> dict[str, Any]:
    names, n_columns = Hash.of(spec)
    return {"hash": list(names), "n_columns": n_columns}
