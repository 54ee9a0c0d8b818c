"""Stacks opened sources by rows, and lines up the matrices that come from other files."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass, replace
from typing import Any

from daskload.jobs.convert.request import Request
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import common_shape, place, refuse_shared_columns
from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME
from daskload.sources.fields.file_names import with_file_names
from daskload.sources.interface import CountingPass, Reading, ReadOptions, Shape, Source
from daskload.support.errors import InputError
from daskload.table.schema import FieldType

MAX_ROWS = 2**36
_CURE_FOR_ROWS = "Every row is stored, empty ones too: renumber the rows, or correct the header."

logger = logging.getLogger("daskload")


@dataclass(frozen=True)
class Stack:
    n_rows: int
    shapes: dict[str, Shape | FieldType]
    sources: list[Placed]
    name: str
    known_categories: dict[str, Any]


def open_stack(request: Request, range_bytes: int, count: CountingPass) -> Stack:
    options = request.features.options
    columns = [spec for spec in request.fields if spec.form != "file"]
    sources = request.features.open(Reading(options, range_bytes, count, columns))
    n_rows = sum(source.n_rows for source in sources)
    if n_rows > MAX_ROWS:
        raise InputError(
            f"{_name(sources)} has {n_rows:,} rows, and a dataset holds up to {MAX_ROWS:,}. "
            f"{_CURE_FOR_ROWS}"
        )
    known = {spec.name: spec.categories for spec in columns if spec.categories is not None}
    wanted = {FEATURES: options, LABELS: options.for_labels()}
    wanted |= {s.name: s.read_options(options.dtype) for s in request.fields}
    if request.file_field:
        sources, known[request.file_field] = with_file_names(sources, request.file_field)
        wanted[request.file_field] = options
    wanted[ROW_NAME] = options
    placed = place(sources, {name: name for name in wanted if name not in request.companions})
    for name, input in request.companions.items():
        is_paired = len(input.files) == len(sources)
        expected = tuple(s.n_rows for s in sources) if is_paired else (n_rows,)
        wanted[name] = replace(input.options, expected_rows=expected)
        others = input.open(Reading(wanted[name], range_bytes, count))
        _match_rows(sources, others, input.options)
        placed += place(others, {FEATURES: name})
    used = {name for each in placed for name in each.names.values()}
    if LABELS not in used and options.n_labels is not None:
        raise ValueError(f"n_labels was given, but {_name(sources)} has no labels. Pass labels=.")
    shapes = {name: common_shape(placed, name, wanted[name]) for name in wanted if name in used}
    refuse_shared_columns(shapes.items())
    return Stack(
        n_rows, shapes, placed, sources[0].name + " and the rest" * (len(placed) > 1), known
    )


def require_room(request: Request, stack: Stack) -> None:
    """A header can claim any number of rows. Shuffled, their ids alone cannot be compressed."""
    name, n_rows = stack.sources[0].source.name, stack.n_rows
    least = 0 if request.order.seed is None else n_rows * (n_rows.bit_length() - 1) // 8
    if request.folder.is_local and least > (free := shutil.disk_usage(request.folder.path).free):
        raise InputError(
            f"{name} has {n_rows:,} rows, whose ids alone need over {least:,} bytes, and "
            f"{request.folder} has {free:,} free. {_CURE_FOR_ROWS} If the number is right, choose "
            "a destination with more space."
        )
    if n_rows > max(2**30, sum(input.n_bytes for input in request.inputs)):
        logger.warning(
            "%s has %s rows, most of them empty. %s", name, f"{n_rows:,}", _CURE_FOR_ROWS
        )


def _name(sources: list[Source]) -> str:
    return sources[0].name + (f" with {len(sources) - 1} more" if len(sources) > 1 else "")


def _match_rows(features: list[Source], others: list[Source], options: ReadOptions) -> None:
    """Lists of equal length must agree file by file: the totals could agree by mistake."""
    pairs, what = [(features, others)], f"field {options.field!r}" if options.field else "labels"
    if len(features) == len(others):
        pairs = [([ours], [theirs]) for ours, theirs in zip(features, others, strict=True)]
    for ours, theirs in pairs:
        n_rows, n_other_rows = (sum(source.n_rows for source in side) for side in (ours, theirs))
        if n_rows == n_other_rows:
            continue
        cure = f"Give {'the ' * bool(options.field)}{what} one row for each row of features."
        if theirs[0].shape(FEATURES).n_columns == n_rows:
            cure = f"The {what} would fit if transposed: pass {options.keyword('transpose')}=True."
        elif ours[0].shape(FEATURES).n_columns == n_other_rows:
            cure = "The features would fit if transposed: pass transpose=True."
        raise InputError(
            f"{_name(ours)} has {n_rows:,} rows but {_name(theirs)} has {n_other_rows:,}. {cure}"
        )
