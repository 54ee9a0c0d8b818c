"""Stacks opened sources by rows, and lines the labels up with the features."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from daskload.support.arrays import offsets_of
from daskload.support.errors import InputError
from daskload.sources.interface import (
    FEATURES,
    LABELS,
    NAMES,
    CountingPass,
    Reading,
    Shape,
    Source,
)
from daskload.jobs.sort.records import RecordType
from daskload.jobs.convert.request import Request

MAX_ROWS = 2**36
_WIDTH_KEYWORDS = {FEATURES: "n_features", LABELS: "n_labels"}
_CURE_FOR_ROWS = "Every row is stored, empty ones too: renumber the rows, or correct the header."

logger = logging.getLogger("daskload")


class Placed(NamedTuple):
    source: Source
    first_row: int
    roles: Mapping[str, str]  # what each of its matrices is in the dataset


@dataclass(frozen=True)
class Stack:
    n_rows: int
    shapes: dict[str, Shape]
    sources: list[Placed]

    @property
    def column_bits(self) -> int:
        """A position and a column share one int64 while they are sorted."""
        return 63 - max(self.n_rows - 1, 1).bit_length()

    def record_types(self, bucket_bits: int) -> dict[str, RecordType]:
        shapes = self.shapes.items()
        return {role: RecordType.of(own, bucket_bits, self.column_bits) for role, own in shapes}


def open_stack(request: Request, range_bytes: int, count: CountingPass) -> Stack:
    options = request.features.options
    sources = request.features.open(Reading(options, range_bytes, count))
    n_rows = sum(source.n_rows for source in sources)
    if n_rows > MAX_ROWS:
        raise InputError(
            f"{_name(sources)} has {n_rows:,} rows, and a dataset holds up to {MAX_ROWS:,}. "
            f"{_CURE_FOR_ROWS}"
        )
    roles = {FEATURES: FEATURES, NAMES: NAMES} | ({} if request.labels else {LABELS: LABELS})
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
    used = dict.fromkeys(role for each in placed for role in each.roles.values())
    if LABELS not in used and widths[LABELS] is not None:
        raise ValueError(f"n_labels was given, but {_name(sources)} has no labels. Pass labels=.")
    stack = Stack(n_rows, {role: _shape(placed, role, widths.get(role)) for role in used}, placed)
    for role, shape in stack.shapes.items():
        if shape.n_columns and shape.n_columns > 2**stack.column_bits:
            raise too_wide(_name(sources), role, shape.n_columns, stack.column_bits)
    return stack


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


def too_wide(name: str, role: str, n_columns: int, column_bits: int) -> InputError:
    return InputError(
        f"{name} needs {n_columns:,} columns of {role}, and a dataset with this many rows holds "
        f"up to {2**column_bits:,}. Hash or renumber the columns."
    )


def _name(sources: list[Source]) -> str:
    return sources[0].name + (f" with {len(sources) - 1} more" if len(sources) > 1 else "")


def _place(sources: list[Source], roles: Mapping[str, str]) -> Iterator[Placed]:
    for source, first_row in zip(sources, offsets_of([s.n_rows for s in sources]), strict=False):
        yield Placed(source, int(first_row), {m: roles[m] for m in source.matrices if m in roles})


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
        if other[0].matrices[FEATURES].n_columns == n_rows:
            cure = "The labels would fit if transposed: pass transpose_labels=True."
        elif own[0].matrices[FEATURES].n_columns == n_label_rows:
            cure = "The features would fit if transposed: pass transpose=True."
        raise InputError(
            f"{_name(own)} has {n_rows:,} rows but {_name(other)} has {n_label_rows:,}. {cure}"
        )


def _shape(placed: list[Placed], role: str, width: int | None) -> Shape:
    shapes = [
        (each.source.name, each.source.matrices[matrix])
        for each in placed
        for matrix, own_role in each.roles.items()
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
