"""Settles the columns of a stack's matrices that have a vocabulary."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from daskload.core.builtin_fields import FEATURES
from daskload.core.compatibility import MismatchError
from daskload.core.meaning import Meaning
from daskload.formats.source import Shape, Source
from daskload.jobs.convert.stack import Stack
from daskload.jobs.runner.runner import Runner
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.vocabulary.job import (
    FoundNames,
    named_matrices,
    with_counted_names,
    with_known_names,
)
from daskload.storage.destination import Run


class Vocabularies(NamedTuple):
    """The names of each such matrix."""

    known: dict[str, pa.Array]  # from the user, or from `like=`
    found: dict[str, FoundNames]

    @property
    def fields(self) -> list[str]:
        return [*self.known, *self.found]

    def categories(self) -> dict[str, pa.Array]:
        """Lists the names of the fields other than the features."""
        known = {field: names for field, names in self.known.items() if field != FEATURES}
        return known | {f: names.strings() for f, names in self.found.items() if f != FEATURES}


def with_vocabularies(
    stack: Stack, like: Meaning | None, sizes: Sizes, run: Run, runner: Runner
) -> tuple[Stack, Vocabularies]:
    """Looks up the vocabularies that are known, and counts the others."""
    known = known_names(stack, like)
    sources = with_known_names(stack.tables, known, sizes.range_bytes, run)
    unknown = [field for field in named_matrices(sources) if field not in known]
    sources, found = with_counted_names(sources, unknown, sizes, run, runner)
    return with_sources(stack, sources), Vocabularies(known, found)


def known_names(stack: Stack, like: Meaning | None) -> dict[str, pa.Array]:
    fields = named_matrices(stack.tables)
    known = {name: each for name, each in stack.known_categories.items() if name in fields}
    if FEATURES in fields and "feature_names" in stack.side_files:
        known[FEATURES] = pa.array(stack.side_files["feature_names"], pa.large_string())
    elif FEATURES in fields and like is not None:
        if not like.features.names:
            raise MismatchError(
                f"The features of {stack.name} are words or strings, and those of {like.name} "
                "have no names to find them by. Check columns=, and the type of its column."
            )
        known[FEATURES] = like.features.keys[-1]
    return known


def with_sources(stack: Stack, sources: list[Source]) -> Stack:
    """Puts in the stack's tables again, now that their vocabularies have a width."""
    shapes = dict(stack.shapes)
    for field in named_matrices(sources):
        shape = shapes[field]
        assert isinstance(shape, Shape)
        width = max(sources[0].shape(field).n_columns or 0, shape.n_columns or 0)
        shapes[field] = shape._replace(n_columns=width)
    placed = [each._replace(source=new) for each, new in zip(stack.sources, sources, strict=False)]
    return replace(stack, shapes=shapes, sources=[*placed, *stack.sources[len(placed) :]])
