"""Finds a log's keys, and sorts its lines into a row for each."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, ROW_NAME
from daskload.core.errors import InputError
from daskload.core.names import Names
from daskload.core.schema import (
    CategoryType,
    DenseType,
    FieldType,
    MatrixType,
    Schema,
    SequenceType,
    TextType,
)
from daskload.formats.source import Chunk, Shape, Values
from daskload.jobs.categories import find_categories
from daskload.jobs.convert.like import recoding_for, side_files_like
from daskload.jobs.convert.parts import NewParts
from daskload.jobs.convert.sources import Sources
from daskload.jobs.convert.stack import Stack, open_stack, refuse_labels_all_zero
from daskload.jobs.inputs import unchanging
from daskload.jobs.log.lines import LINES, UNSEEN, WIDTH, LineFormat, is_ordinal
from daskload.jobs.log.request import KEY, LogRequest
from daskload.jobs.runner.runner import Runner
from daskload.jobs.runner.shared import SharedLists
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort, require_width
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stacking import MappedPiece, map_chunks
from daskload.jobs.vocabulary.job import named_matrices
from daskload.storage.destination import Run
from daskload.storage.manifest import Manifest, Origin
from daskload.storage.writer import write_categories, write_side_file


def sort_into_rows(
    sources: Sources, origin: Origin, sizes: Sizes, run: Run, runner: Runner
) -> Manifest:
    """Does for a log what `convert` does for any other source."""
    options, like = sources.options, sources.like
    request = LogRequest.of(sources)
    with unchanging(sources.inputs):
        stack = open_stack(request.lines, sizes.range_bytes, runner)
        _require_fit_types(request, stack)
        lists = _categories(stack, runner)
        format = _line_format(sources, request, stack, SharedLists(lists, run))
        n_rows = len(lists[KEY])
        matrices = {name: each for name, each in stack.shapes.items() if isinstance(each, Shape)}
        shapes: dict[str, Shape | FieldType] = {**matrices}
        shapes[LINES] = SequenceType(f"V{format.dtype.itemsize}")
        target = NewParts(n_rows, options.order, options.stored_group_bytes)
        sort = Sort(
            stack.name, shapes, target, sizes, check_length=partial(format.check_length, stack.name)
        )
        names = {name: name for name in shapes}
        placed = [
            Placed(map_chunks(source, partial(format.pack, source.name)), 0, names)
            for source in stack.tables
        ]
        parsed = sorting.parse(sort, placed, run, runner, stack.n_rows)

    tally = sum((Counter(each.tally) for each in parsed), Counter[str]())
    _log_unseen(stack.name, tally)
    schema = _schema(format, sorting.schema_found(sort, parsed), tally)
    require_width(stack.name, FEATURES, schema.matrix(FEATURES).n_columns, sort.column_bits)
    refuse_labels_all_zero(sources, stack, schema)
    target = replace(target, finish=partial(format.unpack, stack.name, schema=schema))
    stack = _described(stack, sources, format)
    side_files = stack.side_files
    if like is not None:
        recoding = recoding_for(like, stack, schema)
        recoding.log()
        target, schema = replace(target, recoding=recoding), recoding.schema
        side_files = side_files_like(like, recoding, side_files)
    categories = _stored_categories(format)
    sort = replace(sort, target=target, categories=SharedLists(categories, run))
    _, parts = sorting.assemble(sort, parsed, run, runner)
    written = {s: write_side_file(run, s, content) for s, content in side_files.items()}
    return Manifest(
        id=run.id,
        n_source_rows=n_rows,
        n_rows=n_rows,
        schema=schema,
        order=options.order,
        origin=origin | {"recipe": stack.recipe},
        parts=parts,
        side_files=written | write_categories(run, categories),
    )


def _require_fit_types(request: LogRequest, stack: Stack) -> None:
    """Refuses, before any pass, a column that cannot serve as it is asked to."""
    columns = {spec.name: spec.columns[0] for spec in request.lines.fields}
    if request.order is not None and not is_ordinal(stack.shapes[request.order]):  # type: ignore[arg-type]
        column = columns[request.order]
        raise InputError(
            f"{stack.name}: order= takes numbers or times, and the column {column!r} has others. "
            f"For times that are text, pass order={{'time': {column!r}, 'format': "
            "'%Y-%m-%dT%H:%M:%S%z'}, with their own codes of strptime."
        )
    for name in {*request.sequences.values(), request.item} - {None}:
        type = stack.shapes[str(name)]
        if not (isinstance(type, CategoryType) or is_ordinal(type)):  # type: ignore[arg-type]
            raise InputError(
                f"{stack.name}: in a log, each line has one item, and the column "
                f"{columns[str(name)]!r} holds lists. If each line is a whole row, leave out rows=."
            )
    unfit = named_matrices(stack.tables)
    unfit += [n for n in request.constants if isinstance(stack.shapes.get(n), TextType)]
    if unfit:
        raise ValueError(
            f"In a log, the field {unfit[0]!r} cannot be text or have a vocabulary. Make it a "
            "category, a sequence or a hash; or add it afterwards, with daskload.add_fields."
        )


def _categories(stack: Stack, runner: Runner) -> dict[str, pa.Array]:
    """Finds the keys, with all other categories."""
    tables = [
        replace(
            each, category_pieces=[MappedPiece(p, _only_used_keys) for p in each.category_pieces]
        )
        for each in stack.tables
    ]
    lists = find_categories(tables, stack.known_categories, runner)
    if stack.n_rows and not len(lists[KEY]):
        raise InputError(f"{stack.name}: the key is null in every line. Check rows=.")
    return lists


def _only_used_keys(chunk: Chunk) -> Chunk:
    """Ignores a categorical column's own list, which may have keys without lines, in any order."""
    keys = chunk.fields[KEY]
    assert isinstance(keys, Values)
    return chunk._replace(fields={**chunk.fields, KEY: keys._replace(declared=None)})


def _line_format(
    sources: Sources, request: LogRequest, stack: Stack, categories: Mapping[str, pa.Array]
) -> LineFormat:
    types = {
        name: type
        for name, type in stack.shapes.items()
        if isinstance(type, DenseType | CategoryType) and name != KEY
    }
    item = types.get(request.item or "")
    if request.item and isinstance(item, DenseType) and np.dtype(item.dtype).kind != "i":
        types[request.item] = DenseType("int64")  # as pandas' 7.0 is an index too
    return LineFormat(
        types,
        {spec.name: spec.columns[0] for spec in request.lines.fields},
        categories,
        sources.features.options,
        request.order,
        request.item,
        request.value,
        request.sequences,
        tuple(name for name in request.constants if name in types),
    )


def _schema(format: LineFormat, sorted_fields: Schema, tally: Mapping[str, int]) -> Schema:
    """Gives the result's fields. `sorted_fields` has the matrices that went through the sort."""
    types: dict[str, FieldType] = {name: type for name, type in sorted_fields if name != LINES}
    if format.item is not None:
        widths = [int(key.removeprefix(WIDTH)) for key in tally if key.startswith(WIDTH)]
        widths.append(len(format.categories.get(format.item, ())))
        width = max(*widths, format.options.n_features or 0)
        types[FEATURES] = MatrixType(width, format.options.dtype, format.value is not None)
    roles = {format.value: "values", format.item: "indices"}
    for name, own in format.sequences.items():
        type = format.types[own]
        types[name] = SequenceType(
            type.dtype if isinstance(type, DenseType) else "int64",
            has_categories=isinstance(type, CategoryType),
            timezone=getattr(type, "timezone", None),
            feature_role=roles.get(own),
        )
    types |= {name: format.types[name] for name in format.constants}
    return Schema.of([*types.items(), (ROW_NAME, TextType())])


def _described(stack: Stack, sources: Sources, format: LineFormat) -> Stack:
    """Makes the stack's recipe and side files those of the rows, and not of the lines."""
    if format.item is None:
        return stack
    side_files: dict[str, Any] = {**stack.side_files}
    recipe = {**stack.recipe}
    width = None
    if format.item in format.categories:
        width = len(format.categories[format.item])
        column = format.columns[format.item]
        known_as = (format.options.aliases or {}).get(column, column)
        recipe |= {"vocabulary": True, "list_columns": [known_as]}
        if sources.like is None or not sources.like.features.names:
            side_files["feature_names"] = Names(format.categories[format.item])
    shapes = {**stack.shapes, FEATURES: Shape(width)}
    return replace(stack, shapes=shapes, side_files=side_files, recipe=recipe)


def _stored_categories(format: LineFormat) -> dict[str, pa.Array]:
    owners = {**format.sequences, **{name: name for name in format.constants}}
    return {
        name: format.categories[own] for name, own in owners.items() if own in format.categories
    }


def _log_unseen(source_name: str, tally: Mapping[str, int]) -> None:
    for key, n_lines in tally.items():
        if key.startswith(UNSEEN):
            logging.getLogger("daskload").warning(
                "%s has %s line(s) whose %r is not among the known ones. Such a value is no "
                "feature, and has the code -1.",
                *(source_name, f"{n_lines:,}", key.removeprefix(UNSEEN)),
            )
