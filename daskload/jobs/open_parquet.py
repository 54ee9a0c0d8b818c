"""Opens another program's Parquet table in place, as a dataset with the rows of `convert`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from daskload.core.arrays import MIB
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.digests import digest
from daskload.core.errors import InputError
from daskload.core.names import Names
from daskload.core.schema import FieldType, MatrixType, Schema
from daskload.core.threads import in_parallel
from daskload.dataset.recoding import Recoded
from daskload.formats.parquet.in_place import (
    ForeignRowGroup,
    ParquetSegment,
    TableFile,
    TableInfo,
    row_groups_of,
)
from daskload.formats.parquet.table import PARALLEL_FILES
from daskload.formats.source import Entries, Piece, Shape, Source
from daskload.jobs.categories import find_categories
from daskload.jobs.convert.like import log_unseen_values, recoding_for
from daskload.jobs.convert.options import ConvertOptions
from daskload.jobs.convert.sources import Sources
from daskload.jobs.convert.stack import Stack, open_stack, refuse_labels_all_zero
from daskload.jobs.convert.vocabularies import known_names, with_sources
from daskload.jobs.inputs import unchanging
from daskload.jobs.runner.progress import first_and_more
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.jobs.sort.interface import Placed, require_width
from daskload.jobs.vocabulary.job import (
    with_categories,
    with_names_in_memory,
)
from daskload.storage.location import Location, Url
from daskload.storage.manifest import unknown_version
from daskload.storage.segment import Segment, SourceStamp
from daskload.storage.writer import ROW_GROUP_BYTES

_TASK_BYTES = 64 * MIB


def open_parquet(urls: Sequence[Url], options: ConvertOptions) -> Segment:
    asked = Sources.find(urls, options, None)
    name = first_and_more(str(Location.parse(urls[0], options.source_options)), len(urls))
    slice_bytes = options.row_group_bytes or ROW_GROUP_BYTES
    _require_parquet_alone(asked)
    with (
        running(
            options.scheduler, f"open {name}", progress=options.progress, source=name
        ) as runner,
        unchanging(asked.inputs),
    ):
        stack = open_stack(asked, _TASK_BYTES, runner)
        known = known_names(stack, asked.like)
        sources, vocabularies = with_names_in_memory(stack.tables, known, _TASK_BYTES, runner)
        stack = with_sources(stack, sources)
        if FEATURES in vocabularies.keys() - known.keys():
            stack.side_files["feature_names"] = Names(vocabularies[FEATURES])
        schema = Schema.of((field, _type_of(field, stack, asked, runner)) for field in stack.shapes)
        schema = with_categories(schema, vocabularies)
        refuse_labels_all_zero(asked, stack, schema)
        if asked.like is not None:
            recoding = recoding_for(asked.like, stack, schema)
            recoding.log()
            log_unseen_values(asked.like, stack.name, sources, runner)
        categories = find_categories(sources, stack.known_categories, runner)
        categories |= {field: names for field, names in vocabularies.items() if field != FEATURES}
        specs = {spec.name: spec for spec in asked.fields}

        def row_groups(placed: Placed) -> list[ForeignRowGroup]:
            table = placed.source.table
            owner = TableFile(table.file, placed.first_row, placed.source.readers, table.constants)
            return row_groups_of(table, owner, schema, specs, slice_bytes)

        groups = [
            g for some in in_parallel(row_groups, stack.sources, PARALLEL_FILES) for g in some
        ]
    files = asked.features.files
    versions = [(f.location.place, f.stamp, f.stamp.version or unknown_version()) for f in files]
    facts = [versions, sorted(asked.chosen.items()), slice_bytes, [g.checksum for g in groups]]
    description = TableInfo(
        name=name,
        id=digest(repr(facts)),
        options=asked.chosen,
        schema=schema,
        n_rows=stack.n_rows,
        n_file_bytes=sum(file.stamp.n_bytes for file in files),
        folders=asked.features.table_folders,
        categories=categories,
        side_files=stack.side_files,
        recipe=stack.recipe,
        source_files=[SourceStamp(str(f), f.stamp.n_bytes, f.stamp.version) for f in files],
    )
    segment = ParquetSegment(description, [(g, n) for g in groups for n in range(g.n_slices)])
    if asked.like is None:
        return segment
    return Recoded(segment, replace(asked.like, recipe=stack.recipe), recoding)


def _require_parquet_alone(asked: Sources) -> None:
    for name in asked.companions:
        raise ValueError(
            f"The field {name!r} lies in another file, and open_parquet reads one table. Use "
            "daskload.convert, or daskload.save and then daskload.add_fields."
        )
    packed = next((file for file in asked.features.files if file.is_sequential), None)
    if packed:
        raise InputError(
            f"{packed} is compressed as a whole or lies in an archive, so it cannot be read in "
            "place. Unpack it."
        )


def _type_of(field: str, stack: Stack, asked: Sources, runner: Runner) -> FieldType:
    shape = stack.shapes[field]
    if not isinstance(shape, Shape):
        return shape
    width = shape.n_columns
    if width is None:
        options = asked.features.options
        base = {FEATURES: options.feature_base, LABELS: options.label_base}.get(field) or 0
        width = _width([placed.source for placed in stack.sources], field, base, runner)
    require_width(stack.name, field, width, 63 - max(stack.n_rows - 1, 1).bit_length())
    return MatrixType(width, shape.dtype, shape.has_values, shape.names_checksum)


def _width(sources: list[Source], field: str, base: int, runner: Runner) -> int:
    """Find a matrix's width by its greatest index. Files are read only if footers do not tell."""
    spans = in_parallel(partial(_span_of_indices, field), sources, PARALLEL_FILES)
    widths = [0]
    tasks = []
    for source, span in zip(sources, spans, strict=True):
        if span is None or span[1] == math.inf:
            pieces = source.table.pieces({field: source.readers[field]}, _TASK_BYTES)
            tasks += [Task(partial(_width_of, field, piece), piece.n_bytes) for piece in pieces]
        elif span[1] >= base:
            widths.append(int(span[1]) + 1 - base)
    return max(widths + runner.run("widths", tasks))


def _span_of_indices(field: str, source: Source) -> tuple[float, float] | None:
    reader = source.readers[field]
    return source.table.span(getattr(reader, "indices", None) or reader.columns[0])  # type: ignore[no-any-return]


def _width_of(field: str, piece: Piece) -> int:
    found = (chunk.fields[field] for chunk in piece.read())
    return max(
        (int(e.columns.max(initial=-1)) + 1 for e in found if isinstance(e, Entries)), default=0
    )
