"""Divides a table among a concatenation's members, each of which has a sort of its own.

A member reads the pieces of the table that have rows for it. Where many members would read the same
pieces, as those of a table in random order, a run of members has them read once and held in memory.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, Array, chunks_of, cut_by_size
from daskload.core.builtin_fields import ROW_ID
from daskload.core.categories import codes_of
from daskload.formats.source import Awaiting, Chunk, Entries, Piece, Source, Tally, Values
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import MappedPiece

_HELD_BYTES = 256 * MIB

Found = Entries | Values


class _Survey(NamedTuple):
    """What one piece has for the members that it reaches."""

    n_bytes: Mapping[int, float]  # by the member's number
    n_ids: Mapping[int, float]
    tally: Tally


class SharedTable:
    """A table that several members take their rows from.

    It is first read once in all. That finds most faults before any member is changed, and shows
    which pieces each member needs.
    """

    def __init__(
        self, placed: Sequence[Placed], edges: Array, range_bytes: int, runner: Runner
    ) -> None:
        """`edges` has each member's first row, and then the number of all rows."""
        self._placed = placed
        self._edges = edges
        self._range_bytes = range_bytes
        self._runner = runner
        n_members = len(edges) - 1
        # Each with the number of its source.
        self._pieces = [
            (number, piece)
            for number, each in enumerate(placed)
            for piece in each.source.pieces
            if not isinstance(piece, Awaiting)
        ]
        tasks = [Task(partial(_survey, piece, edges), piece.n_bytes) for _, piece in self._pieces]
        self._needed: list[list[int]] = [[] for _ in range(n_members)]
        n_bytes = np.zeros(n_members)
        self.n_ids = np.zeros(n_members, np.int64)
        tallies = [Counter[str]() for _ in placed]
        for piece, survey in enumerate(runner.run("survey", tasks)):
            for member in survey.n_bytes:
                self._needed[member].append(piece)
                n_bytes[member] += survey.n_bytes[member]
                self.n_ids[member] += survey.n_ids.get(member, 0)
            tallies[self._pieces[piece][0]].update(survey.tally)
        for each, tally in zip(placed, tallies, strict=True):
            if each.source.check:
                each.source.check(tally)
        runs = filter(self._is_worth_holding, cut_by_size(n_bytes.astype(np.int64), _HELD_BYTES))
        self._run_of = {member: run for run in runs for member in run}
        self._held_run = range(0)
        self._held: dict[str, Found] = {}

    def sources_for(self, member: int) -> list[Placed]:
        """Gives what the table has for that member's rows, which are then numbered from 0."""
        rows = range(self._edges[member], self._edges[member + 1])
        if member in self._run_of:
            if member not in self._held_run:
                self._hold(self._run_of[member])
            return [self._held_source(rows)]
        pieces = defaultdict[int, list[Piece]](list)
        for source, piece in (self._pieces[number] for number in self._needed[member]):
            pieces[source].append(_only_rows(piece, rows))
        sources = []
        for source, some in pieces.items():
            each = self._placed[source]
            sources.append(each._replace(source=replace(each.source, pieces=some, check=None)))
        return sources

    def files_read_for(self, member: int) -> set[str]:
        """Names the sources that `sources_for` will have to read."""
        if member in self._held_run:
            return set()
        pieces = self._pieces_of(self._run_of.get(member, range(member, member + 1)))
        return {self._placed[self._pieces[piece][0]].source.name for piece in pieces}

    def _pieces_of(self, members: range) -> list[int]:
        return sorted({piece for member in members for piece in self._needed[member]})

    def _is_worth_holding(self, members: range) -> bool:
        """Whether they would read a piece more than twice, on average."""
        n_reads = sum(len(self._needed[member]) for member in members)
        return n_reads > 2 * len(self._pieces_of(members))

    def _hold(self, members: range) -> None:
        """Read all that these members need into memory, in the order of their rows."""
        self._held_run, self._held = range(0), {}
        rows = range(self._edges[members.start], self._edges[members.stop])
        pieces = [self._pieces[number] for number in self._pieces_of(members)]
        tasks = [
            Task(partial(_read, _only_rows(piece, rows)), piece.n_bytes) for _, piece in pieces
        ]
        parts = defaultdict[str, list[Found]](list)
        for (source, _), chunks in zip(pieces, self._runner.run("share", tasks), strict=True):
            for chunk in chunks:
                for field, name in self._placed[source].names.items():
                    if field in chunk.fields:
                        parts[name].append(chunk.fields[field])
        for name in list(parts):
            found = _joined(parts.pop(name))
            found = _taken(found, np.argsort(found.rows, kind="stable"))
            self._held[name] = found._replace(rows=found.rows + rows.start)
        self._held_run = members

    def _held_source(self, rows: range) -> Placed:
        pieces: list[_HeldPiece] = []
        for name, found in self._held.items():
            start, stop = np.searchsorted(found.rows, [rows.start, rows.stop]).tolist()
            items_per_piece = int(self._range_bytes / _item_bytes(found) / len(self._held)) + 1
            for number, span in enumerate(chunks_of(stop - start, items_per_piece)):
                if number == len(pieces):
                    pieces.append(_HeldPiece({}))
                part = _taken(found, start + np.arange(span.start, span.stop))
                pieces[number].fields[name] = part._replace(rows=part.rows - rows.start)
        source = Source(self._placed[0].source.name, len(rows), {}, pieces)
        return Placed(source, 0, {name: name for name in self._held})


def used_categories(
    sources: Sequence[Placed], categories: Mapping[str, pa.Array], runner: Runner
) -> dict[str, pa.Array]:
    """Cuts each list down to the categories that occur in a member's sources, in the same order."""
    tasks = [
        Task(partial(_distinct, piece, list(categories)), piece.n_bytes)
        for each in sources
        for piece in each.source.pieces
        if categories and not isinstance(piece, Awaiting)
    ]
    results = runner.run("categories", tasks)
    used = {}
    for name, strings in categories.items():
        found = [codes_of(some, strings) for result in results for some in result[name]]
        codes = np.unique(np.concatenate([np.empty(0, np.int64), *found]))
        used[name] = strings.take(codes[codes >= 0])
    return used


def _distinct(piece: Piece, names: list[str]) -> dict[str, list[pa.Array]]:
    lists: dict[str, list[pa.Array]] = {name: [] for name in names}
    for chunk in piece.read():
        for name, found in chunk.fields.items():
            if name in lists and isinstance(found, Values):
                lists[name].append(found.data.unique())
        report(chunk.done)
    return lists


def _survey(piece: Piece, edges: Array) -> _Survey:
    n_bytes, n_ids = np.zeros((2, len(edges) - 1))
    tally = Counter[str]()
    for chunk in piece.read():
        tally.update(chunk.tally)
        for name, found in chunk.fields.items():
            members = np.searchsorted(edges, found.rows, "right") - 1
            n_items = np.bincount(members, minlength=len(n_bytes))
            n_bytes += n_items * _item_bytes(found)
            if name == ROW_ID:
                n_ids += n_items
        report(chunk.done)
    reached = np.flatnonzero(n_bytes).tolist()
    return _Survey({n: n_bytes[n] for n in reached}, {n: n_ids[n] for n in reached}, tally)


def _read(piece: Piece) -> list[Chunk]:
    chunks = []
    for chunk in piece.read():
        chunks.append(chunk)
        report(chunk.done)
    return chunks


def _only_rows(piece: Piece, rows: range) -> Piece:
    """Keep what a piece has for these rows, and number them from 0."""
    return MappedPiece(piece, partial(_cut_chunk, rows))


def _cut_chunk(rows: range, chunk: Chunk) -> Chunk:
    fields = {}
    for name, found in chunk.fields.items():
        numbers = found.rows - rows.start
        places = np.flatnonzero((numbers >= 0) & (numbers < len(rows)))
        fields[name] = _taken(found._replace(rows=numbers), places)
    return chunk._replace(fields=fields)


@dataclass(frozen=True, slots=True)
class _HeldPiece:
    fields: dict[str, Found]

    @property
    def n_bytes(self) -> int:
        return int(sum(len(found.rows) * _item_bytes(found) for found in self.fields.values()))

    def read(self) -> Iterator[Chunk]:
        yield Chunk(self.fields, 1)


def _item_bytes(found: Found) -> float:
    """Estimate the memory that a row or an entry takes, on average."""
    if isinstance(found, Entries):
        return 24
    return float(8 + found.data.nbytes / max(len(found.rows), 1))


def _taken(found: Found, places: Array) -> Found:
    """Copies some rows or entries. A source's own list of categories is left behind."""
    if isinstance(found, Entries):
        return found.where(places)
    data = found.data[places] if isinstance(found.data, np.ndarray) else found.data.take(places)
    return Values(found.rows[places], data)


def _joined(parts: list[Any]) -> Found:
    rows = np.concatenate([part.rows for part in parts])
    if isinstance(parts[0], Values):
        join = np.concatenate if isinstance(parts[0].data, np.ndarray) else pa.concat_arrays
        return Values(rows, join([part.data for part in parts]))
    columns = np.concatenate([part.columns for part in parts])
    dtype = next((part.values.dtype for part in parts if part.values is not None), None)
    if dtype is None:
        return Entries(rows, columns, None)
    # A file that is a pattern may be stacked with files of values.
    values = [np.ones(len(p.rows), dtype) if p.values is None else p.values for p in parts]
    return Entries(rows, columns, np.concatenate(values))
