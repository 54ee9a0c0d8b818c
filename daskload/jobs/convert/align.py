"""Aligns files whose features differ: chooses one list of features, and moves entries to it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from daskload.core import feature_table
from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES
from daskload.core.compatibility import ABOUT_IDS, match
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.meaning import Axis, Meaning, for_every_column
from daskload.dataset.recoding import Unshared, require_half
from daskload.formats.source import Chunk, Entries, Shape, Source
from daskload.jobs.stacking import map_chunks

Alignment = str | list[str]
_NAMES, _IDS = "feature_names", "feature_ids"
_CHECK_NAMES = "Check that they are named alike."


def aligned(sources: list[Source], how: Alignment) -> list[Source]:
    """Align sources as `align=` says. They match by id where they have ids, and else by name."""
    axes = list(map(_axis_of, sources))
    if isinstance(how, str):
        by_id = _go_by_id(axes)
        keyed = [(axis.ids if by_id else None) or axis.names or [] for axis in axes]
        lists = [
            [key or name for key, name in zip(each, axis.names or (), strict=True)]
            for each, axis in zip(keyed, axes, strict=True)
        ]
        keys = _chosen(sources, lists, how, by_id=by_id)
        seen = [Axis(len(each), each, each if by_id else None) for each in lists]
    else:
        keys, seen = how, axes
    target = Axis(len(keys), keys)
    found = [match(source.name, axis, target) for source, axis in zip(sources, seen, strict=True)]
    places = [each for each, _ in found]
    by_id = any(is_by_id for _, is_by_id in found)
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
    """Align sources that differ among themselves to the features of `like=`."""
    target = like.features
    if not target.names:
        raise InputError(
            f"{sources[0].name} and the other files list different features, and those of "
            f"{like.name} have no names to match them by. Convert that one with feature_names=."
        )
    side_files = {_NAMES: list(for_every_column(target.names, target.n_columns) or [])}
    side_files |= {_IDS: list(target.ids)} if target.ids else {}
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
    """Decide whether to match by id. If only some files have ids, others' names may be ids too."""

    def n_shared(lists: list[Any]) -> int:
        return len(set(lists[0]).intersection(*lists[1:]))

    if all(axis.ids for axis in axes):
        return True
    return n_shared([a.ids or a.names for a in axes]) > n_shared([axis.names for axis in axes])


def _chosen(
    sources: Sequence[Source], lists: list[list[str]], how: str, *, by_id: bool
) -> list[str]:
    """Make the union or intersection of the lists, in the order that anndata.concat gives."""
    if all(keys == lists[0] for keys in lists):
        return lists[0]
    if how == "union":
        known = set(lists[0])
        for source, keys in zip(sources[1:], lists[1:], strict=True):
            if keys and known and known.isdisjoint(keys):
                logging.getLogger("daskload").warning(
                    "%s shares no feature with the files before it. Its first is %r, and theirs is "
                    "%r. Check that they are named alike.",
                    source.name,
                    keys[0],
                    lists[0][0],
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
    """Refuse a source with none of the chosen features, and warn of any that no source has."""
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
            f"{len(absent):,}",
            ", ".join(absent)[:200],
        )


def _texts(found: list[tuple[Sequence[str] | None, Array]], unknown: list[str]) -> list[str]:
    """Take each feature's name or id from the first file that has it, or else from `unknown`."""
    texts = np.array(unknown, object)
    for its, places in found[::-1]:
        if its:
            texts[places[places >= 0]] = np.array(its, object)[places >= 0]
    return list(texts)


def _moved(source: Source, places: Array, side_files: dict[str, list[str]]) -> Source:
    """Move a source's features to their new columns, along with any layers of the same names."""
    names = side_files[_NAMES]
    own = source.shape(FEATURES).names_checksum
    names_checksum = checksum(names) if own else own
    shapes = {
        field: shape._replace(n_columns=len(names), names_checksum=names_checksum)
        for field, shape in source.fields.items()
        if isinstance(shape, Shape) and (field == FEATURES or (own and shape.names_checksum == own))
    }
    table = source.feature_table
    if table is not None:
        table = feature_table.moved(table, places, len(names))
    # A source that did not state its width may have columns past its names.
    move = partial(_move_columns, list(shapes), np.append(places, -1).astype(np.int64))
    source = map_chunks(source, move)
    fields = {**source.fields, **shapes}
    return replace(source, fields=fields, side_files=side_files, feature_table=table)


def _move_columns(matrices: list[str], places: Array, chunk: Chunk) -> Chunk:
    """Send column i to `places[i]`, or drop it if that is -1. The sort puts rows in order later."""
    fields = dict(chunk.fields)
    for name in matrices:
        entries = fields.get(name)
        if isinstance(entries, Entries):
            moved = entries._replace(columns=places.take(entries.columns, mode="clip"))
            is_kept = moved.columns >= 0
            fields[name] = moved if is_kept.all() else moved.where(is_kept)
    return chunk._replace(fields=fields)
