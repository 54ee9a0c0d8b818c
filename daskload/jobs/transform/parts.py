"""Writes a copy's parts, through any steps and perhaps the sort, and makes their manifest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core import feature_table
from daskload.core.arrays import Array, cut_by_size
from daskload.core.bijection import RowOrder
from daskload.core.builtin_fields import FEATURES, LABELS, MISSED_LABELS, features_of, matrix_names
from daskload.core.categories import LEFT_OUT, blanked, codes_in, hashes_of, places_of
from daskload.core.column_moves import MISSED_TYPE
from daskload.core.errors import InputError
from daskload.core.gather import Selection
from daskload.core.meaning import Axis
from daskload.core.row_set import RowSet
from daskload.core.rows import Column, Csr, Rows, flat_array, strings_of
from daskload.core.schema import (
    FieldType,
    MatrixType,
    Schema,
    SequenceType,
    has_codes,
    is_ordered,
)
from daskload.dataset.provenance import PROVENANCE, provenance_of_copy
from daskload.dataset.view import View, ViewPiece
from daskload.formats.source import Chunk, Entries, Shape, Source, Values
from daskload.jobs.groups.keys import FoundGroups
from daskload.jobs.groups.slots import TaskOrder, assemble, groups_of, in_slots, with_order
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.receipts import surviving_part
from daskload.jobs.runner.runner import Runner
from daskload.jobs.runner.shared import SharedLists, SharedStrings
from daskload.jobs.sort import job as sorting
from daskload.jobs.sort.interface import Placed, Sort, Units
from daskload.jobs.sort.plan import Sizes
from daskload.steps.base import Step
from daskload.steps.checks import axes_after, categories_after, new_fields
from daskload.steps.fitting import UNEVEN_BLOCKS, apply, with_changed_fields
from daskload.steps.hold_out import hold_out_in
from daskload.steps.serialization import from_json, to_json
from daskload.storage.destination import Run
from daskload.storage.manifest import Manifest, Origin, Part
from daskload.storage.segment import Segment
from daskload.storage.writer import (
    ROW_GROUP_BYTES,
    Categories,
    write_categories,
    write_part,
    write_side_file,
)


class Written(NamedTuple):
    """What a task reports of the part that it has written."""

    part: Part
    types: list[MatrixType]
    positions: list[int]  # the first, and one past the last
    kept: str  # a bit for each of those
    keeps_columns: bool
    new_dtypes: list[str]  # of the fields that steps have made
    fields: list[str]
    codes: dict[str, str]  # for each field with categories, a bit for each that its rows have

    @classmethod
    def from_json(cls, run: Run, fields: list[Any] | None) -> Written | None:
        if fields is None:
            return None
        part, types, *rest = fields
        return cls(surviving_part(run, part), [MatrixType(**type) for type in types], *rest)


@dataclass(frozen=True, slots=True)
class PartWriter:
    steps: list[Step]
    order: TaskOrder
    n_source_rows: int
    row_group_bytes: int
    new_categories: Mapping[str, SharedStrings]  # of the fields whose codes the steps change
    with_vocabularies: list[str]  # the matrix fields that have one

    def changed_categories(self) -> dict[str, pa.Array]:
        return {name: shared.get() for name, shared in self.new_categories.items()}

    def unchanged_categories(self, segment: Segment) -> dict[str, pa.Array]:
        names = [name for name in segment.schema.names if name not in self.new_categories]
        return segment.all_categories(names)

    def write(
        self,
        run: Run,
        number: int,
        units: Iterable[Iterable[Rows]],
        n_rows: int,
        categories: Categories,
    ) -> Written | None:
        """Apply the steps, and write one part. Returns None if they leave no row.

        Each unit is some blocks of rows, by ascending position. `categories` are unchanged ones.
        """
        joined: list[Rows] = []
        n_done = 0
        keeps_columns = True
        for blocks in units:
            results = []
            for before in blocks:
                after, keeps_them = apply(self.steps, before)
                keeps_columns &= keeps_them
                if len(after):
                    results.append(after)
                n_done += len(before)
                report(n_done / n_rows)
            if len({features_of(block).type for block in joined[:1] + results}) > 1:
                raise InputError(UNEVEN_BLOCKS)
            if results:
                is_ready = len(results) == 1 and not self.steps
                joined.append(results[0] if is_ready else Selection.of(results).take())
                results.clear()
        if not joined:
            return None
        categories = {**categories, **self.changed_categories()}
        part = write_part(
            run, number, joined, categories, self.row_group_bytes, groups_of(self.order)
        )
        return self._described(part, joined, categories, keeps_columns)

    def _described(
        self, part: Part, joined: list[Rows], categories: Categories, keeps_columns: bool
    ) -> Written:
        schema = joined[0].schema
        ids = np.concatenate([rows.ids for rows in joined])
        positions = self.order.positions(ids, self.n_source_rows)
        first, stop = int(positions[0]), int(positions[-1]) + 1
        kept = RowSet.of_rows(positions - first, stop - first).to_text()
        types = [schema.matrix(name) for name in matrix_names(schema)]
        new_dtypes = [schema[name].value_dtype for name in new_fields(self.steps)]
        codes = {
            name: RowSet.of_chunks(
                (codes_in(r.columns[name]) for r in joined), len(strings)
            ).to_text()
            for name, strings in categories.items()
            if has_codes(schema[name])
        }
        for name in self.with_vocabularies:
            indices = (rows.matrix(name).indices for rows in joined)
            codes[name] = RowSet.of_chunks(indices, schema.matrix(name).n_columns).to_text()
        return Written(
            part, types, [first, stop], kept, keeps_columns, new_dtypes, schema.names, codes
        )

    def rows_in(self, written: Written) -> Array:
        """List the ids of a part's rows."""
        first, stop = written.positions
        positions = first + np.flatnonzero(RowSet.from_text(written.kept, stop - first).mask())
        return self.order.source_rows(positions, self.n_source_rows)


def manifest_of(
    view: View,
    steps: list[Step] | None,
    writer: PartWriter,
    results: list[Written | None],
    origin: Origin,
    run: Run,
) -> Manifest:
    """Describe a copy. `steps` is None for `save`, which keeps the source's record of them."""
    source = view.segment
    written = [result for result in results if result]
    if not written and steps is None:
        raise InputError(f"This view of {source.name} has no rows to save. Choose some.")
    if not written:
        raise InputError("No rows are left after the steps. Loosen DropRows, or give more rows.")
    if any(result.types != written[0].types for result in written):
        raise InputError(UNEVEN_BLOCKS)
    matrices = [name for name in (FEATURES, LABELS) if name in written[0].fields]
    types = zip(matrices, written[0].types, strict=True)
    new = zip(new_fields(steps or []).items(), written[0].new_dtypes, strict=True)
    made = [(name, replace(type, dtype=dtype)) for (name, type), dtype in new]
    known = Schema.of([*source.schema, *types, *made, (MISSED_LABELS, MISSED_TYPE)])
    schema = with_changed_fields(steps or [], known).only(written[0].fields)
    n_rows = sum(group.n_rows for result in written for group in result.part.row_groups)
    contents = _columns(source, steps or [], all(result.keeps_columns for result in written))
    categories = {**writer.unchanged_categories(source), **writer.changed_categories()}
    vocabularies = source.vocabularies(writer.with_vocabularies)
    if n_rows < source.n_source_rows:
        vocabularies = {n: _of_rows_kept(written, n, each) for n, each in vocabularies.items()}
        # An ordered field's categories are a scale, which conditions need whole.
        for name, type in schema:
            if has_codes(type) and not is_ordered(type):
                categories[name] = _of_rows_kept(written, name, categories[name])
        kept = RowSet.of_chunks(map(writer.rows_in, written), source.n_source_rows)
        contents["rows"] = kept.to_text()
    contents |= _step_side_files(source, steps, categories | vocabularies)
    contents[PROVENANCE] = _provenance(source, categories)
    side_files = {s: write_side_file(run, s, c) for s, c in contents.items() if c is not None}
    manifest = Manifest(
        id=run.id,
        n_rows=n_rows,
        n_source_rows=source.n_source_rows,
        schema=schema,
        order=RowOrder("identity"),
        origin=origin | {"recipe": dict(source.recipe)},
        parts=[result.part for result in written],
        side_files=side_files | write_categories(run, categories | vocabularies),
    )
    return with_order(manifest, writer.order, run)


def _provenance(source: Segment, categories: Categories) -> list[dict[str, Any]]:
    """Record the copy's originals, and the fields in which steps have made some values null."""
    # Only splits need these, and none goes by a sequence.
    categories = {n: each for n, each in categories.items() if not source.schema[n].is_ragged}
    before = source.all_categories(list(categories))
    merged = {name for name in categories if len(categories[name]) < len(before[name])}
    # Conditions need an ordered field's whole scale, even if steps have taken its order away.
    scales = {name: before[name] for name, type in source.schema if is_ordered(type)}
    return [
        original | {"merged_fields": sorted(merged.union(original["merged_fields"]))}
        for original in provenance_of_copy(source, {**categories, **scales})
    ]


def new_categories(steps: list[Step], source: Segment, run: Run) -> dict[str, SharedStrings]:
    """Work out, once for all tasks, the categories of the fields that the steps act on."""
    changed = {name for step in steps for name in step._changed_fields}
    before = source.all_categories([name for name in source.schema.names if name in changed])
    return {
        name: SharedStrings(categories_after(steps, name, each), run)
        for name, each in before.items()
    }


def _step_side_files(
    source: Segment, steps: list[Step] | None, categories: Categories
) -> dict[str, Any]:
    """Record the steps that made a copy. If it has new ones, the source's become earlier steps."""
    earlier = from_json(source.side_file("earlier_steps") or ())
    last = from_json(source.side_file("steps") or ())
    if steps is not None:
        earlier, last = [*earlier, *last], steps
    contents = {}
    if earlier:
        contents["earlier_steps"] = to_json(_hiding_other_values(categories, earlier))
    if last or steps is not None or "steps" in source.side_digests:
        contents["steps"] = to_json(_hiding_other_values(categories, last))
    return contents


def _of_rows_kept(written: list[Written], field: str, categories: pa.Array) -> pa.Array:
    """Blank the categories that only the rows which were left out have."""
    codes = (RowSet.from_text(result.codes[field], len(categories)) for result in written)
    return blanked(categories, reduce(RowSet.united, codes).mask())


def _hiding_other_values(categories: Mapping[str, pa.Array], steps: list[Step]) -> list[Step]:
    """Remove from the steps their hashes of the categories that the copy does not have."""

    lists = {id(s._input.categories): s._input.categories for s in steps if s._input is not None}
    kept = {
        key: {name: _known(each[name], categories[name]) for name in each if name in categories}
        for key, each in lists.items()
    }
    return [
        replace(step, _input=replace(step._input, categories=kept[id(step._input.categories)]))
        if step._input is not None
        else step
        for step in steps
    ]


def _known(recorded: pa.Array, categories: pa.Array) -> pa.Array:
    hashes = hashes_of(recorded)
    is_kept = places_of(hashes, hashes_of(categories)) >= 0
    return flat_array(np.where(is_kept, hashes, np.uint64(LEFT_OUT)))


def _columns(segment: Segment, steps: list[Step], keeps_columns: bool) -> dict[str, Any]:
    """Make the side files that say what each remaining column was."""
    before, labels = segment.axis(FEATURES), segment.axis(LABELS)
    if hold_out := hold_out_in(steps):
        labels = hold_out._labels(segment.meaning([hold_out.field]))
    features, labels = axes_after(steps, before, labels, keeps_columns=keeps_columns)
    contents = features.side_files("feature") | labels.side_files("label")
    table = segment.feature_table()
    if table is not None:
        kept, _ = axes_after(
            steps, replace(before, numbers=None), Axis(0), keeps_columns=keeps_columns
        )
        table = table if kept.numbers is None else feature_table.at(table, kept.numbers)
        contents["feature_table"] = None if kept.is_mixed else feature_table.to_text(table)
    return contents


def write_sorted(
    view: View,
    writer: PartWriter,
    groups: FoundGroups | None,
    sizes: Sizes,
    run: Run,
    runner: Runner,
) -> list[Written | None]:
    """Write the view's parts by way of the external sort, which puts its rows in a new order."""
    segment = view.segment
    fields = segment.schema.names
    shapes = {name: _shape(type) for name, type in segment.schema}
    pieces = [_StoredPiece(piece, fields) for piece in view.pieces(fields, sizes.range_bytes // 2)]
    source = Source(segment.name, view.n_rows, shapes, pieces)
    taken = None
    if view.n_rows < segment.n_source_rows and groups is None:  # whose order has no gaps
        taken = view.row_set.mapped(lambda rows: writer.order.positions(rows, writer.n_source_rows))
    categories = SharedLists(writer.unchanged_categories(segment), run)
    target = _NewOrder(writer, categories, taken, view.n_rows)
    sort = in_slots(Sort(segment.name, shapes, target, sizes), writer.order)
    parsed = sorting.parse(sort, [Placed(source, 0, {name: name for name in fields})], run, runner)
    return assemble(sort, parsed, groups, run, runner)[1]


def _shape(type: FieldType) -> Shape | FieldType:
    if not isinstance(type, MatrixType):
        return type
    return Shape(
        type.n_columns, type.has_values, names_checksum=type.names_checksum, dtype=type.dtype
    )


@dataclass(frozen=True, slots=True)
class _StoredPiece:
    """A view's piece as a source for the sort."""

    piece: ViewPiece
    fields: list[str]

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        n_read = 0
        for rows in self.piece.blocks(self.fields):
            found = {name: _for_the_sort(rows.ids, each) for name, each in rows.columns.items()}
            n_read += len(rows)
            yield Chunk(found, n_read / self.piece.n_rows)


def _for_the_sort(ids: Array, column: Column) -> Entries | Values:
    """Convert a stored column to what a source gives. A category goes as its codes."""
    if isinstance(column.type, SequenceType):
        return Values(np.repeat(ids, np.diff(np.asarray(column.offsets))), column.values)
    if not isinstance(column, Csr):
        return Values(ids, strings_of(column) if column.type.is_ragged else column.values)
    wide = np.int64 if column.type.dtype == "int64" else np.float64
    values = None if column.values is None else column.values.astype(wide)
    return Entries(np.repeat(ids, np.diff(column.offsets)), column.indices.astype(np.int64), values)


@dataclass(frozen=True, slots=True)
class _NewOrder:
    """The sort's target. Its positions are those of the order, closed up over any absent rows."""

    writer: PartWriter
    categories: Categories
    taken: RowSet | None  # the order's positions that hold a row, unless all do
    n_positions: int
    unit_bits = 0

    def positions(self, source_rows: Array) -> Array:
        positions = self.writer.order.positions(source_rows, self.writer.n_source_rows)
        return positions if self.taken is None else self.taken.ranks(positions)

    def rows_at(self, positions: range) -> tuple[Array, None]:
        ranks = np.arange(positions.start, positions.stop)
        found = ranks if self.taken is None else self.taken.at(ranks)
        return self.writer.order.source_rows(found, self.writer.n_source_rows), None

    def write(
        self, sort: Sort, run: Run, number: int, positions: range, rows: Rows, units: Units
    ) -> Any:
        blocks = map(self._blocks_of, map(rows.slice, units()))
        return self.writer.write(run, number, blocks, len(rows), self.categories)

    def _blocks_of(self, unit: Rows) -> list[Rows]:
        if not self.writer.steps:
            return [unit]
        return list(map(unit.slice, cut_by_size(unit.row_bytes(), ROW_GROUP_BYTES)))

    from_json = staticmethod(Written.from_json)
