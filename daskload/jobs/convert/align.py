"""`align=`: gives files whose features differ one list of them, and moves their entries to it."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from daskload.core import feature_table
from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES
from daskload.core.compatibility import ABOUT_IDS, match
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.meaning import Axis, Meaning, for_every_column
from daskload.dataset.recoding import Unshared, require_half
from daskload.formats.registry import source_file
from daskload.formats.source import Awaiting, Chunk, Entries, Piece, Shape, Source
from daskload.formats.text.name_lists import looks_like_header, read_rows
from daskload.storage.errors import StorageError
from daskload.storage.location import Location

# `feature_names=` and `label_names=`: a list, or a file with a name on each line.


class Names(NamedTuple):
    keyword: str
    texts: list[str]
    file: str | None = None

    @classmethod
    def of(cls, keyword: str, given: Any, source_options: Mapping[str, Any] | None) -> Names:
        if isinstance(given, str | os.PathLike):
            names = cls(keyword, *_read(given, source_options))
        elif isinstance(given, Mapping | Set) or not hasattr(given, "__len__"):
            raise TypeError(
                f"{keyword} is a list in the columns' order, or a file; not a "
                f"{type(given).__name__}."
            )
        else:
            items = given.to_pylist() if hasattr(given, "to_pylist") else given
            names = cls(keyword, [_text(keyword, item) for item in items])
        repeated = [name for name, count in Counter(names.texts).items() if count > 1]
        if not names.texts or (repeated and keyword != "feature_names"):
            problem = f"holds {repeated[0]!r} twice" if repeated else "is empty"
            raise InputError(f"{names} {problem}. Give it one name for each column.")
        return names

    def __str__(self) -> str:
        return f"{self.keyword} ({self.file})" if self.file else self.keyword

    def fitted(self, widths: Sequence[tuple[str, int | None]], asked: int | None) -> list[str]:
        """The names for sources of these widths. `asked` is the width that the user gave."""
        texts, known = self.texts, [(file, n) for file, n in widths if n is not None]
        has_header = bool(self.file) and looks_like_header(texts[:1])
        fits = {max((n for _, n in known), default=None), asked} - {None}
        if has_header and len(texts) not in fits:
            if len(texts) - 1 in fits:
                return texts[1:]
            if not fits:
                raise InputError(
                    f"{self} starts with {texts[0]!r}, which could be a header or a name. Pass "
                    f"n_{self.keyword.removesuffix('_names')}s= to tell how many names there are."
                )
        if (known and len(texts) not in fits) or (asked is not None and len(texts) > asked):
            file, width = max(known, key=lambda each: each[1]) if known else ("the dataset", asked)
            raise InputError(
                f"{self} has {len(texts):,} names, and {file} has {width:,} columns. Give one name "
                "for each, in their order."
            )
        return texts


def _text(keyword: str, item: Any) -> str:
    if isinstance(item, bytes):
        try:
            return item.decode()
        except UnicodeDecodeError:
            raise InputError(
                f"{keyword} holds {item!r:.80}, which is not UTF-8. Decode it."
            ) from None
    if not isinstance(item, str | Integral):
        raise TypeError(f"{keyword} must hold a string for each column, not {item!r:.80}.")
    return str(item)


def _read(address: Any, source_options: Mapping[str, Any] | None) -> tuple[list[str], str]:
    try:
        location = Location.parse(address, source_options)
        file = source_file(location, location.stamp(), "infer")
        rows = read_rows(file, is_strict=True)
    except StorageError as error:
        raise InputError(f"{error} Names are a list, or a file with one on each line.") from None
    if wide := next((row for row in rows if len(row) > 1), None):
        raise InputError(
            f"{file} has several columns, as in {wide!r:.200}, and any could hold the names. Read "
            "the right one, and pass it as a list."
        )
    return [row[0] for row in rows], str(file)


Alignment = str | list[str]
_NAMES, _IDS = "feature_names", "feature_ids"
_CHECK_NAMES = "Check that they are named alike."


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
    """They go by their ids where they have any; a list may hold ids or names."""
    axes = list(map(_axis_of, sources))
    if isinstance(how, str):
        by_id = _go_by_id(axes)
        lists = [(axis.ids if by_id else None) or axis.names or [] for axis in axes]
        lists = [
            [key or name for key, name in zip(each, axis.names or (), strict=True)]
            for each, axis in zip(lists, axes, strict=True)
        ]
        keys = _chosen(sources, lists, how, by_id=by_id)
        seen = [Axis(len(each), each, each if by_id else None) for each in lists]
    else:
        keys, seen = how, axes
    target = Axis(len(keys), keys)
    found = [match(source.name, axis, target) for source, axis in zip(sources, seen, strict=True)]
    places, by_id = [each for each, _ in found], any(is_by_id for _, is_by_id in found)
    _check_found(sources, places, keys, is_given=not isinstance(how, str))

    # Where a file has ids in the place of names, another may know the true ones.
    pairs = sorted(zip(axes, places, strict=True), key=lambda pair: not pair[0].ids)
    side_files = {
        _NAMES: _texts([(axis.names, its) for axis, its in pairs], keys) if by_id else keys
    }
    if any(axis.ids for axis in axes):
        unknown = [""] * len(keys)
        side_files[_IDS] = keys if by_id else _texts([(a.ids, its) for a, its in pairs], unknown)
    return [_moved(*pair, side_files) for pair in zip(sources, places, strict=True)]


def aligned_to(sources: list[Source], like: Meaning) -> list[Source]:
    """For `like=`, where the files differ among themselves."""
    target = like.features
    if not target.names:
        raise InputError(
            f"{sources[0].name} and the other files list different features, and those of "
            f"{like.name} have no names to match them by. Convert that one with feature_names=."
        )
    side_files = {_NAMES: for_every_column(target.names, target.n_columns) or []}
    side_files |= {_IDS: target.ids} if target.ids else {}
    moved = []
    for source in sources:
        axis = _axis_of(source)
        places, _ = match(source.name, axis, target)
        n_shared = int(np.count_nonzero(places >= 0))
        require_half(source.name, like, axis, n_shared)
        counts = axis.n_columns - n_shared, target.n_columns - n_shared
        Unshared(source.name, like.name, FEATURES, *counts).log()
        moved.append(_moved(source, places, side_files))
    return moved


def _axis_of(source: Source) -> Axis:
    names = source.side_files.get(_NAMES)
    if names is None:
        raise InputError(
            f"{source.name} does not name its features, so they cannot be aligned. Give it a "
            "header, or pass feature_names=."
        )
    return Axis(len(names), names, source.side_files.get(_IDS))


def _go_by_id(axes: list[Axis]) -> bool:
    """If only some have ids, the others' names may be ids too."""

    def n_shared(lists: list[Any]) -> int:
        return len(set(lists[0]).intersection(*lists[1:]))

    if all(axis.ids for axis in axes):
        return True
    return n_shared([a.ids or a.names for a in axes]) > n_shared([axis.names for axis in axes])


def _chosen(
    sources: Sequence[Source], lists: list[list[str]], how: str, *, by_id: bool
) -> list[str]:
    """In the order that anndata.concat gives them."""
    if all(keys == lists[0] for keys in lists):
        return lists[0]
    if how == "union":
        known = set(lists[0])
        for source, keys in zip(sources[1:], lists[1:], strict=True):
            if keys and known and known.isdisjoint(keys):
                logging.getLogger("daskload").warning(
                    "%s shares no feature with the files before it. Its first is %r, and theirs is "
                    "%r. Check that they are named alike.",
                    *(source.name, keys[0], lists[0][0]),
                )
            known.update(keys)
        return sorted(known)
    shared = list(dict.fromkeys(lists[0]))
    for source, keys in zip(sources[1:], lists[1:], strict=True):
        theirs = set(keys)
        shared = [key for key in shared if key in theirs]
        if not shared:
            raise InputError(
                f"{source.name} has no feature that all the files before it have. Its first is "
                f"{keys[0]!r}. {ABOUT_IDS if by_id else _CHECK_NAMES}"
            )
    return shared


def _check_found(
    sources: Sequence[Source], places: list[Array], keys: list[str], *, is_given: bool
) -> None:
    is_found = np.zeros(len(keys), bool)
    for source, its in zip(sources, places, strict=True):
        if (its < 0).all():
            raise InputError(
                f"{source.name} has none of the features in align. Its first is "
                f"{source.side_files[_NAMES][0]!r}, and align's is {keys[0]!r}. {_CHECK_NAMES}"
            )
        is_found[its[its >= 0]] = True
    if is_given and not is_found.all():
        absent = list(compress(keys, ~is_found))
        logging.getLogger("daskload").warning(
            "No file has %s of the features in align, so those are all zero: %s",
            *(f"{len(absent):,}", ", ".join(absent)[:200]),
        )


def _texts(found: list[tuple[list[str] | None, Array]], unknown: list[str]) -> list[str]:
    """Each feature's name or id, from the first file that has it; else from `unknown`."""
    texts = np.array(unknown, object)
    for its, places in found[::-1]:
        if its:
            texts[places[places >= 0]] = np.array(its, object)[places >= 0]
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
        table = feature_table.moved(table, places, len(names))
    # A source that did not state its width may have columns past its names.
    move = partial(_Moved, matrices=list(shapes), places=np.append(places, -1).astype(np.int64))
    pieces = [
        piece._replace(make_piece=partial(_moved_block, piece.make_piece, move))
        if isinstance(piece, Awaiting)
        else move(piece)
        for piece in source.pieces
    ]
    fields = {**source.fields, **shapes}
    return replace(source, fields=fields, pieces=pieces, side_files=side_files, feature_table=table)


def _moved_block(
    make_piece: Callable[[Any], Piece], move: Callable[[Piece], Piece], block: Any
) -> Piece:
    return move(make_piece(block))


@dataclass(frozen=True, slots=True)
class _Moved:
    piece: Piece
    matrices: list[str]
    places: Array

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        for chunk in self.piece.read():
            fields = dict(chunk.fields)
            for name in self.matrices:
                if isinstance(entries := fields.get(name), Entries):
                    moved = entries._replace(columns=self.places.take(entries.columns, mode="clip"))
                    is_kept = moved.columns >= 0
                    fields[name] = moved if is_kept.all() else moved.where(is_kept)
            yield chunk._replace(fields=fields)
