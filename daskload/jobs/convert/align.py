"""`align=`: gives files whose features differ one list of them, and moves their entries to it."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskload.jobs.convert.names import Names
from daskload.segments.builtin import FEATURES
from daskload.segments.stored.manifest import checksum
from daskload.sources.interface import Awaiting, Chunk, Entries, Piece, Shape, Source
from daskload.support.arrays import Array
from daskload.support.errors import InputError
from daskload.table import feature_table

Alignment = str | list[str]
_NAMES, _IDS = "feature_names", "feature_ids"
_ABOUT_IDS = (
    "Features are matched by id. To match them by name, pass align= a list of names that no file "
    "has twice."
)
_CHECK_NAMES = "Check that they are named alike."
_MAKE_UNIQUE = (
    "Make the names unique, as AnnData's var_names_make_unique does, or pass align= a list without "
    "them."
)


def alignment(given: Any, source_options: Mapping[str, Any] | None) -> Alignment | None:
    if given is None or (isinstance(given, str) and given in ("union", "intersection")):
        return given
    if isinstance(given, str) or not (isinstance(given, os.PathLike) or hasattr(given, "__len__")):
        raise ValueError(
            f'align is "union", "intersection", a list of names, or the pathlib.Path of a file of '
            f"them; not {given!r}."
        )
    return Names.of("align", given, source_options).texts


def aligned(sources: list[Source], how: Alignment) -> list[Source]:
    """They go by their ids if all have ids; a list may hold ids or names."""
    if bare := next((source for source in sources if _NAMES not in source.side_files), None):
        raise InputError(
            f"{bare.name} does not name its features, so they cannot be aligned. Give it a header, "
            "or leave out align=."
        )
    subjects = [s for s in (_IDS, _NAMES) if all(s in source.side_files for source in sources)]
    by = subjects[0]
    if not isinstance(how, str):
        by = max(subjects, key=lambda s: len(set(how).intersection(_all_keys(sources, s))))
    lists = [source.side_files[by] for source in sources]
    if isinstance(how, str) and all(keys == lists[0] for keys in lists):
        keys, places = lists[0], [np.arange(len(lists[0]))] * len(sources)
    else:
        keys = _chosen(sources, by, how)
        numbers = {key: number for number, key in enumerate(keys)}
        places = [_places(source, by, numbers) for source in sources]
    unknown = {_NAMES: keys, _IDS: keys if by == _IDS else [""] * len(keys)}
    side_files = {s: _texts(sources, s, places, unknown[s]) for s in subjects}
    return [_moved(*pair, side_files) for pair in zip(sources, places, strict=True)]


def _all_keys(sources: Sequence[Source], by: str) -> set[str]:
    return set[str]().union(*(source.side_files[by] for source in sources))


def _chosen(sources: Sequence[Source], by: str, how: Alignment) -> list[str]:
    """In the order that anndata.concat gives them."""
    if how == "union":
        known = set(sources[0].side_files[by])
        for source in sources[1:]:
            if (keys := source.side_files[by]) and known and known.isdisjoint(keys):
                logging.getLogger("daskload").warning(
                    "%s shares no feature with the files before it. Its first is %r, and theirs is "
                    "%r. Check that they are named alike.",
                    *(source.name, keys[0], sources[0].side_files[by][0]),
                )
            known.update(keys)
        return sorted(known)
    if isinstance(how, list):
        known = _all_keys(sources, by)
        if (absent := [key for key in how if key not in known]) and len(absent) < len(how):
            logging.getLogger("daskload").warning(
                "No file has %s of the features in align, so those are all zero: %s",
                *(f"{len(absent):,}", ", ".join(absent)[:200]),
            )
        return how
    keys = list(dict.fromkeys(sources[0].side_files[by]))
    for source in sources[1:]:
        theirs = set(source.side_files[by])
        if not (keys := [key for key in keys if key in theirs]):
            raise InputError(
                f"{source.name} has no feature that all the files before it have. Its first is "
                f"{source.side_files[by][0]!r}. {_ABOUT_IDS if by == _IDS else _CHECK_NAMES}"
            )
    return keys


def _places(source: Source, by: str, numbers: Mapping[str, int]) -> Array:
    """Where each of its features goes, or -1."""
    keys = source.side_files[by]
    if repeated := [key for key, n in Counter(keys).items() if n > 1 and key in numbers]:
        raise InputError(
            f"{source.name} has several features named {', '.join(map(repr, repeated[:10]))}"
            f"{f' and {len(repeated) - 10:,} more' * (len(repeated) > 10)}, so they cannot be "
            f"aligned. {_ABOUT_IDS if by == _IDS else _MAKE_UNIQUE}"
        )
    places = np.array([numbers.get(key, -1) for key in keys], np.int64)
    if (places < 0).all():
        raise InputError(
            f"{source.name} has none of the features in align. Its first is {keys[0]!r}, and "
            f"align's is {next(iter(numbers))!r}. {_CHECK_NAMES}"
        )
    return places


def _texts(
    sources: Sequence[Source], subject: str, places: list[Array], unknown: list[str]
) -> list[str]:
    """Each feature's name or id, from the first file that has it; else from `unknown`."""
    texts = np.array(unknown, object)
    for source, its in zip(sources[::-1], places[::-1], strict=True):
        texts[its[its >= 0]] = np.array(source.side_files[subject], object)[its >= 0]
    return list(texts)


def _moved(source: Source, places: Array, side_files: dict[str, list[str]]) -> Source:
    """Any layers move with the features, whose names they share."""
    names, own = side_files[_NAMES], source.shape(FEATURES).names_checksum
    shapes = {
        field: shape._replace(n_columns=len(names), names_checksum=own and checksum(names))
        for field, shape in source.fields.items()
        if isinstance(shape, Shape) and (field == FEATURES or (own and shape.names_checksum == own))
    }
    table = source.feature_table
    if table is not None:
        origins = np.full(len(names), -1)
        origins[places[places >= 0]] = np.flatnonzero(places >= 0)
        table = feature_table.at(table, origins)
    pieces = [
        p if isinstance(p, Awaiting) else _Moved(p, list(shapes), places) for p in source.pieces
    ]
    fields = {**source.fields, **shapes}
    return replace(source, fields=fields, pieces=pieces, side_files=side_files, feature_table=table)


@dataclass(frozen=True, slots=True)
class _Moved:
    piece: Piece
    matrices: list[str]
    places: Array

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        is_any_dropped = (self.places < 0).any()
        for chunk in self.piece.read():
            fields = dict(chunk.fields)
            for name in self.matrices:
                if isinstance(entries := fields.get(name), Entries):
                    moved = entries._replace(columns=self.places[entries.columns])
                    fields[name] = moved.where(moved.columns >= 0) if is_any_dropped else moved
            yield chunk._replace(fields=fields)
