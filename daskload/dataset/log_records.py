"""Reads a request for an encoder whose dataset was made from a log.

A record may be a whole row, with a list for each sequence. Or the records may be lines, which are
then grouped here, as `convert` groups them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, offsets_of
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.categories import as_strings
from daskload.core.errors import InputError
from daskload.core.meaning import Axis, Meaning
from daskload.core.rows import Column, Csr, Rows
from daskload.core.schema import MatrixType, SequenceType
from daskload.dataset.recoding import known_items
from daskload.dataset.record_reader import RecordReader
from daskload.formats.recipe import Recipe
from daskload.formats.source import Entries
from daskload.formats.tables.checks import tidied
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tables.field_readers import reader_for
from daskload.formats.tables.field_specs import parse_fields
from daskload.formats.tables.matrices import decoded, is_list, is_text, list_lengths
from daskload.formats.tables.records import NAME, Holds, Records
from daskload.formats.text.cells import kinds_of, type_of, typed

_ANY = Holds("a value like the others", lambda type: True, pa.null())


class LogReader:
    """Does as a `RecordReader`, with one for what a row lists and one for what its lines add up."""

    def __init__(self, meaning: Meaning, kept: Axis) -> None:
        recipe = Recipe(meaning)
        columns, _ = recipe.columns()
        has_items = isinstance(columns, Mapping) and "indices" in columns
        self._key: str = recipe.get("rows")
        self._order = parse_fields({"order=": recipe.get("order")} if recipe.get("order") else {})
        self._base = recipe.get("feature_base") or 0
        self._n_features = meaning.features.n_columns
        self._of_indices = [
            name
            for name, type in meaning.schema
            if isinstance(type, SequenceType)
            and type.feature_role == "indices"
            and not type.has_categories
        ]
        self._listed = [spec.columns[0] for spec in recipe.fields() if spec.form == "sequence"]
        self._listed += names_in(columns or ()) if has_items else []

        matrices = [name for name, type in meaning.schema if isinstance(type, MatrixType)]
        self._summed = [name for name in matrices if name != FEATURES or not has_items]
        others = [name for name in meaning.schema.names if name not in self._summed]
        self._of_whole = RecordReader(meaning, kept)
        self._of_rows = RecordReader(_only(meaning, others), kept)
        self._of_lines = RecordReader(_only(meaning, self._summed), kept)

    def read(self, given: Any) -> Rows:
        is_table = isinstance(given, list | tuple) or hasattr(given, "columns")
        table = Records(given if is_table else [])
        lists = {column: table.array(column, _ANY) for column in table.present(self._listed)}
        if any(is_list(cells.type) for cells in lists.values()):
            _require_equal_lengths(lists)
            self._require_order(table)
        elif table.n_rows and (lists or table.present([self._key])):
            return self._as_columns(self._grouped(given, table, lists))
        return self._as_columns(self._of_whole.read(given))

    def _grouped(self, given: Any, table: Records, lists: Mapping[str, pa.Array]) -> Rows:
        """Makes a row of each key's lines."""
        needed = [self._key, *(spec.columns[0] for spec in self._order)]
        lacking = [column for column in needed if not table.present([column])]
        if lacking and table.n_rows > 1:
            raise InputError(
                f"The records are lines of a log, and lack the column {lacking[0]!r}. Add it; or "
                "give one record for each row, with lists in order."
            )
        keys = places = np.zeros(1, np.int64)
        if table.n_rows > 1:
            keys = _ranks(table, self._key)
            places = np.lexsort((self._times(table), keys))
        offsets = offsets_of(np.bincount(keys))
        ids = np.arange(len(offsets) - 1)

        columns: dict[str, Column] = {}
        if self._of_lines.reads_any(table):
            for name, column in self._of_lines.read(given).columns.items():
                assert isinstance(column, Csr)
                columns[name] = _added_up(name, column, keys, len(ids))
        if self._of_rows.reads_any(table):
            cells = {
                c: pa.LargeListArray.from_arrays(offsets, lists[c].take(places)) for c in lists
            }
            for name in table.present(self._of_rows.columns) - cells.keys():
                cells[name] = table.array(name, _ANY).take(places[offsets[:-1]])
            own = self._of_rows.read(pa.table(cells)).columns
            columns |= {n: c for n, c in own.items() if n not in self._summed or n not in columns}
        return Rows(ids, columns) if columns else self._of_whole.read(given)

    def _times(self, table: Records) -> Array:
        """Ranks the lines by their order's column, if the log had one."""
        if not self._order:
            return np.zeros(table.n_rows, np.int64)
        [spec] = self._order
        if spec.format is None:
            return _ranks(table, spec.columns[0], takes_text=False)
        batch = pa.record_batch({spec.columns[0]: _without_nulls(table, spec.columns[0])})
        times: Any = reader_for(spec, NAME, batch.column, None).read(batch, 0)
        return np.asarray(times.data)

    def _require_order(self, table: Records) -> None:
        """Refuses a record whose own list of times shows that its lists are out of order."""
        for column in table.present([spec.columns[0] for spec in self._order]):
            cells = table.array(column, _ANY)
            if not is_list(cells.type):
                continue
            rows = np.repeat(np.arange(len(cells)), list_lengths(cells))
            times = self._times(Records({column: cells.flatten()})) if len(rows) else rows
            falls = (np.diff(times) < 0) & (np.diff(rows) == 0)
            if falls.any():
                raise InputError(
                    f"Record {rows[falls.argmax()]} (counting from 0): the times in {column!r} are "
                    "out of order. Sort its lists by them; or give each line as a record."
                )

    def _as_columns(self, rows: Rows) -> Rows:
        """Makes a sequence of the features' indices count from 0, with -1 past their width."""
        for name in rows.columns.keys() & self._of_indices:
            items = rows.columns[name]
            items = replace(items, values=np.asarray(items.values) - self._base)
            rows = rows.with_column(name, known_items(items, self._n_features))
        return rows


def _only(meaning: Meaning, names: Collection[str]) -> Meaning:
    """Keeps some fields. If the features are not among them, they are read from no column."""
    recipe = meaning.recipe if FEATURES in names else {**meaning.recipe, "columns": []}
    return replace(meaning, schema=meaning.schema.only([FEATURES, *names]), recipe=recipe)


def _without_nulls(table: Records, column: str) -> pa.Array:
    cells = decoded(table.array(column, _ANY))
    if cells.null_count:
        raise InputError(
            f"Record {cells.is_null().index(True)} (counting from 0), column {column!r}: found a "
            "null. Every line of a log needs a key and a time."
        )
    return cells


def _ranks(table: Records, column: str, *, takes_text: bool = True) -> Array:
    """Numbers a column's distinct values in order. Text counts as what it spells, as in CSV."""
    import pyarrow.compute as pc  # slow to import

    cells = _without_nulls(table, column)
    if is_text(cells.type):
        cells = as_strings(cells)
        type = type_of(kinds_of(cells), is_verbatim=takes_text) or pa.large_string()
        spelled = typed(cells, type)
        cells = cells if spelled.null_count else spelled
    if is_text(cells.type) and not takes_text:
        raise InputError(
            f"The records have text in the column {column!r}, such as {cells[0].as_py()!r:.80}, "
            "and it orders the lines. Give numbers or times there."
        )
    return np.asarray(pc.rank(cells, tiebreaker="dense"), np.int64) - 1


def _added_up(name: str, lines: Csr, keys: Array, n_rows: int) -> Csr:
    wide = np.int64 if lines.type.dtype == "int64" else np.float64
    values = None if lines.values is None else lines.values.astype(wide)
    entries = Entries(
        np.repeat(keys, np.diff(lines.offsets)), lines.indices.astype(np.int64), values
    )
    what = f"{NAME}: the {name}"
    return tidied(entries, lines.type, range(n_rows), what, is_indicator=name == LABELS)


def _require_equal_lengths(lists: Mapping[str, pa.Array]) -> None:
    lengths = {c: list_lengths(lists[c]) for c in sorted(lists) if is_list(lists[c].type)}
    first = next(iter(lengths))
    for column, own in lengths.items():
        if not np.array_equal(own, lengths[first]):
            raise InputError(
                f"Record {(own != lengths[first]).argmax()} (counting from 0): the lists in "
                f"{first!r} and {column!r} differ in length. Give each an item for each line."
            )
