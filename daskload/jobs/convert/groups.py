"""Finds the groups of a conversion, in its opened sources."""

from __future__ import annotations

import logging
from dataclasses import replace

import pyarrow as pa

from daskload.core.categories import codes_of, sorted_places
from daskload.core.errors import InputError
from daskload.core.rows import flat_array
from daskload.formats.source import Awaiting, Piece, Source
from daskload.jobs.convert.sources import Sources
from daskload.jobs.convert.stack import Stack
from daskload.jobs.groups.keys import FoundGroups, KeyPiece, find_groups, require_key_type
from daskload.jobs.runner.runner import Runner
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import refuse_shared_columns

logger = logging.getLogger("daskload")


def groups_in(asked: Sources, stack: Stack, range_bytes: int, runner: Runner) -> FoundGroups | None:
    """Read the keys of the field that `groups=` names, if there is one."""
    field = asked.options.groups
    if not isinstance(field, str):
        return None
    if field not in stack.shapes:  # which only `like=` lets pass
        assert asked.like is not None
        logger.warning(
            "%s is stored by groups of %r, and %s has none, so it is stored without. Name their "
            "column in fields=, or give fields={%r: {'sizes': file}}.",
            *(asked.like.name, field, stack.name, field),
        )
        return None
    require_key_type(field, stack.shapes[field])
    pieces = [
        KeyPiece(piece, source.name, first_row)
        for source, first_row, names in stack.sources
        if field in names
        for piece in _key_pieces(source, field, range_bytes)
    ]
    return find_groups(pieces, field, asked.options.order.seed, stack.n_rows, runner)


def with_every_key(asked: Sources, stack: Stack, groups: FoundGroups | None) -> Stack:
    """Give each key a category. Those that `like=` lacks get the codes after its own."""
    if groups is None or groups.field not in stack.known_categories:
        return stack
    field, known = groups.field, stack.known_categories[groups.field]
    unseen = groups.keys.filter(flat_array(codes_of(groups.keys, known) < 0))
    if not len(unseen):
        return stack
    unseen = unseen.take(flat_array(sorted_places(unseen, None)))
    if asked.like is None or field not in asked.like.categories:
        raise InputError(
            f"{stack.name} has the value {unseen[0].as_py()!r:.200} of {field!r}, which is not "
            "among the 'categories' given, so its rows would belong to no group. List it, or "
            "leave those out."
        )
    categories = stack.known_categories | {field: pa.concat_arrays([known, unseen])}
    return replace(stack, known_categories=categories)


def _key_pieces(source: Source, field: str, range_bytes: int) -> list[Piece]:
    """Choose pieces that read the field: alone, if it is a column of a table."""
    reader = source.readers.get(field)
    if source.table is not None and reader is not None and reader.columns:
        return list(source.table.pieces({field: reader}, range_bytes))
    return [piece for piece in source.pieces if not isinstance(piece, Awaiting)]


def with_sizes(asked: Sources, stack: Stack) -> Stack:
    """Add the fields that number groups from their sizes."""
    for sizes in asked.sizes:
        source = sizes.source_for(stack.tables)
        placed = Placed(source, 0, {sizes.field: sizes.field})
        shapes = stack.shapes | dict(source.fields)
        refuse_shared_columns(shapes.items())
        stack = replace(stack, shapes=shapes, sources=[*stack.sources, placed])
    return stack
