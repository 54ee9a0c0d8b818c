"""Stacks opened sources by rows, and lines the labels up with the features."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from daskload.jobs.convert.request import Request
from daskload.jobs.sort.interface import Placed
from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME
from daskload.sources.interface import CountingPass, Reading, Shape, Source
from daskload.support.arrays import offsets_of
from daskload.support.errors import InputError
from daskload.table.schema import FieldType

MAX_ROWS = 2**36
_WIDTH_KEYWORDS = {FEATURES: "n_features", LABELS: "n_labels"}
_CURE_FOR_ROWS = "Every row is stored, empty ones too: renumber the rows, or correct the header."

logger = logging.getLogger("daskload")


@dataclass(frozen=True)
class Stack:
    n_rows: int
    shapes: dict[str, Shape | FieldType]
    sources: list[Placed]
    name: str


def open_stack(request: Request, range_bytes: int, count: CountingPass) -> Stack:
    options = request.features.options
    sources = request.features.open(Reading(options, range_bytes, count))
    n_rows = sum(source.n_rows for source in sources)
    if n_rows > MAX_ROWS:
        raise InputError(
            f"{_name(sources)} has {n_rows:,} rows, and a dataset holds up to {MAX_ROWS:,}. "
            f"{_CURE_FOR_ROWS}"
        )
    roles = {FEATURES: FEATURES, ROW_NAME: ROW_NAME} | ({} if request.labels else {LABELS: LABELS})
    placed = list(_place(sources, roles))
    widths = {FEATURES: options.n_features, LABELS: options.n_labels}
    if request.labels:
        is_paired = len(request.labels.files) == len(sources)
        expected = tuple(s.n_rows for s in sources) if is_paired else (n_rows,)
        label_options = replace(request.labels.options, expected_rows=expected)
        labels = request.labels.open(Reading(label_options, range_bytes, count))
        _match_rows(sources, labels)
        placed += _place(labels, {FEATURES: LABELS})
        widths[LABELS] = label_options.n_features
    used = {name for each in placed for name in each.names.values()}
    if LABELS not in used and widths[LABELS] is not None:
        raise ValueError(f"n_labels was given, but {_name(sources)} has no labels. Pass labels=.")
    shapes: dict[str, Shape | FieldType] = {
        FEATURES: _shape(placed, FEATURES, widths[FEATURES])._replace(dtype=options.dtype)
    }
    if LABELS in used:
        shapes[LABELS] = _shape(placed, LABELS, widths[LABELS])._replace(is_indicator=True)
    if ROW_NAME in used:
        shapes[ROW_NAME] = sources[0].fields[ROW_NAME]
    return Stack(n_rows, shapes, placed, sources[0].name + " and the rest" * (len(placed) > 1))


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


def _place(sources: list[Source], roles: Mapping[str, str]) -> Iterator[Placed]:
    for source, first_row in zip(sources, offsets_of([s.n_rows for s in sources]), strict=False):
        yield Placed(source, int(first_row), {m: roles[m] for m in source.fields if m in roles})


def _match_rows(features: list[Source], labels: list[Source]) -> None:
    """Lists of equal length must agree file by file: the totals could agree by mistake."""
    pairs = [(features, labels)]
    if len(features) == len(labels):
        pairs = [([own], [other]) for own, other in zip(features, labels, strict=True)]
    for own, other in pairs:
        n_rows, n_label_rows = (sum(source.n_rows for source in side) for side in (own, other))
        if n_rows == n_label_rows:
            continue
        cure = "Give labels with one row for each row of features."
        if other[0].shape(FEATURES).n_columns == n_rows:
            cure = "The labels would fit if transposed: pass transpose_labels=True."
        elif own[0].shape(FEATURES).n_columns == n_label_rows:
            cure = "The features would fit if transposed: pass transpose=True."
        raise InputError(
            f"{_name(own)} has {n_rows:,} rows but {_name(other)} has {n_label_rows:,}. {cure}"
        )


def _shape(placed: list[Placed], role: str, width: int | None) -> Shape:
    shapes = [
        (each.source.name, each.source.shape(matrix))
        for each in placed
        for matrix, own_role in each.names.items()
        if own_role == role
    ]
    declared = [(name, shape.n_columns) for name, shape in shapes if shape.n_columns is not None]
    for name, n_columns in declared:
        keyword = _WIDTH_KEYWORDS[role]
        if width is not None and n_columns > width:
            raise InputError(
                f"{name} has {n_columns:,} columns, more than {keyword}={width}. Raise {keyword}, "
                "or leave it out."
            )
        if width is None and n_columns != declared[0][1]:
            raise InputError(
                f"{declared[0][0]} has {declared[0][1]:,} columns but {name} has {n_columns:,}. "
                f"If their columns mean the same, pass {keyword}= to widen them all; if one "
                "holds labels, pass it as labels=."
            )
    return Shape(
        n_columns=declared[0][1] if declared and width is None else width,
        has_values=any(shape.has_values for _, shape in shapes),
        is_whole=all(shape.is_whole for _, shape in shapes),
    )
