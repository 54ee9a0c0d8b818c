"""Aligns files whose features differ, by moving their entries to one list of features."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from daskload.core import feature_table
from daskload.core.alignment import AlignBy, Listed, alignment_of
from daskload.core.arrays import Array
from daskload.core.builtin_fields import FEATURES
from daskload.core.compatibility import match
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.meaning import Axis, Meaning, for_every_column
from daskload.dataset.recoding import Unshared, require_half
from daskload.formats.source import Chunk, Entries, Shape, Source
from daskload.jobs.stacking import map_chunks

_NAMES, _IDS = "feature_names", "feature_ids"


def aligned(sources: list[Source], how: AlignBy, *, are_tables: bool) -> list[Source]:
    """Align sources as `align=` says. Tables may have no column in common, but studies may not."""
    listed = [Listed(source.name, _axis_of(source)) for source in sources]
    features, places = alignment_of(listed, how, may_be_disjoint=are_tables)
    side_files = {_NAMES: list(features.names or ())}
    side_files |= {_IDS: list(features.ids)} if features.ids else {}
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
