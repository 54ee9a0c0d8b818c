"""Stacks opened sources by rows, and lines up the matrices that come from other files."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass, replace
from typing import Any

from daskload.jobs.convert.align import aligned, aligned_to
from daskload.jobs.convert.labels import encode_labels
from daskload.jobs.convert.recording import recipe_of, side_files_of
from daskload.jobs.convert.request import Request
from daskload.jobs.convert.row_order import refuse_other_row_names
from daskload.jobs.convert.sources import Sources
from daskload.jobs.inputs import counting_pass
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import common_shapes, place, refuse_shared_columns
from daskload.runtime.runner import Runner
from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME
from daskload.sources.fields.file_names import with_file_names
from daskload.sources.interface import Reading, ReadOptions, Shape, Source
from daskload.support.errors import InputError
from daskload.table.schema import FieldType, Schema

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
    side_files: dict[str, Any]
    recipe: dict[str, Any]


def open_stack(asked: Sources, range_bytes: int, runner: Runner) -> Stack:
    options, given = asked.features.options, asked.names
    columns = [spec for spec in asked.fields if spec.form != "file"]
    label_names = given[LABELS].texts if LABELS in given else None
    reading = Reading(
        options, range_bytes, counting_pass(runner), columns, label_names, asked.inherited
    )
    sources = asked.features.open(reading)
    if asked.align and FEATURES in given and not all(source.side_files for source in sources):
        # The names then describe the files, and no longer the result.
        own_names = given[FEATURES].fitted(_widths(sources, FEATURES), options.n_features)
        sources = [replace(source, side_files={"feature_names": own_names}) for source in sources]
        given = {matrix: each for matrix, each in given.items() if matrix != FEATURES}
        options = replace(options, n_features=None)
    if asked.align:
        sources = aligned(sources, asked.align)
    elif asked.like and any(s.side_files != sources[0].side_files for s in sources):
        sources = aligned_to(sources, asked.like)
    n_rows = sum(source.n_rows for source in sources)
    if n_rows > MAX_ROWS:
        raise InputError(
            f"{_name(sources)} has {n_rows:,} rows, and a dataset holds up to {MAX_ROWS:,}. "
            f"{_CURE_FOR_ROWS}"
        )
    known = {spec.name: spec.categories for spec in columns if spec.categories is not None}
    wanted = {FEATURES: options, LABELS: options.for_labels()}
    wanted |= {s.name: s.read_options(options.dtype) for s in asked.fields}
    if asked.file_field:
        sources, known[asked.file_field] = with_file_names(sources, asked.file_field, asked.like)
        wanted[asked.file_field] = options
    wanted[ROW_NAME] = options

    # Each matrix's sources, and what they call it.
    matrices = {FEATURES: (sources, FEATURES), LABELS: (sources, LABELS)}
    for name, input in asked.companions.items():
        is_paired = len(input.files) == len(sources)
        expected = tuple(s.n_rows for s in sources) if is_paired else (n_rows,)
        wanted[name] = replace(input.options, expected_rows=expected)
        others = input.open(replace(reading, options=wanted[name], fields=()))
        _match_rows(sources, others, input.options)
        refuse_other_row_names(sources, others)
        matrices[name] = others, FEATURES
    holders, field = matrices[LABELS]
    if not any(field in source.fields for source in holders) and not asked.inherited:
        _refuse_idle_label_keywords(asked, sources)
    names = {
        matrix: each.fitted(_widths(*matrices[matrix]), wanted[matrix].n_features)
        for matrix, each in given.items()
    }
    for matrix in names:
        width = wanted[matrix].n_features or len(names[matrix])
        wanted[matrix] = replace(wanted[matrix], n_features=width)
    holders, found = encode_labels(holders, field, wanted[LABELS], names.get(LABELS), runner)
    matrices[LABELS] = holders, field
    if LABELS in names:  # only now is it known whether -1 and +1 make one label
        given[LABELS].fitted(_widths(holders, field), options.n_labels)
    elif found is not None:
        names[LABELS] = found

    own = {name: name for name in wanted if name not in asked.companions}
    placed = place(holders if field == LABELS else sources, own)
    for name in asked.companions:
        placed += place(matrices[name][0], {FEATURES: name})
    used = {name for each in placed for name in each.names.values()}
    shapes = common_shapes(placed, {name: wanted[name] for name in wanted if name in used})
    refuse_shared_columns(shapes.items())
    title = sources[0].name + " and the rest" * (len(placed) > 1)
    side_files, recipe = side_files_of(asked, matrices, names), recipe_of(asked, matrices, names)
    return Stack(n_rows, shapes, placed, title, known, side_files, recipe)


def _widths(sources: list[Source], field: str) -> list[tuple[str, int | None]]:
    return [(s.name, s.shape(field).n_columns) for s in sources if field in s.fields]


def _refuse_idle_label_keywords(asked: Sources, sources: list[Source]) -> None:
    if asked.features.options.n_labels is not None or LABELS in asked.names:
        keyword = "label_names" if LABELS in asked.names else "n_labels"
        raise ValueError(f"{keyword} was given, but {_name(sources)} has no labels. Pass labels=.")


def refuse_labels_all_zero(asked: Sources, stack: Stack, schema: Schema) -> None:
    """A column of zeros may be the id of the only label, or may say no in every row."""
    is_told = asked.chosen.keys() & {"n_labels", "label_names", "label_base"}
    if (
        is_told
        or asked.inherited
        or not stack.n_rows
        or LABELS not in schema
        or schema.matrix(LABELS).n_columns != 1
    ):
        return
    holders = [(p.source, own) for p in stack.sources for own, n in p.names.items() if n == LABELS]
    if all(source.shape(own).zero_may_mean_no for source, own in holders):
        raise InputError(
            f"The labels in {holders[0][0].name} are all alike, so it is unclear what they mean. "
            "If 0 means no and 1 means yes, pass n_labels=1. If they are ids, pass the number of "
            "labels as n_labels=."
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
    if n_rows > max(2**30, sum(input.n_bytes for input in request.sources.inputs)):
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
