"""Defines the task that counts a piece's tokens, and the piece that reads its rows back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import MIB, Array, chunks_of, cut_by_size, offsets_of
from daskload.core.jit import kernel, u64
from daskload.core.rows import flat_array, numpy_view
from daskload.core.string_index import StringSet
from daskload.core.string_sort import sorted_order
from daskload.formats.source import Chunk, Entries, Piece, Values
from daskload.jobs.runner.progress import report
from daskload.jobs.vocabulary.files import Sections, packed, unpacked
from daskload.storage.destination import Run

# A list of tokens is read by sections, and merges are planned by where those start. So even a short
# list has many, and a merge reads little of it that lies outside its range.
_SECTIONS_IN_A_BUDGET, _FEWEST_SECTIONS, _FEWEST_TOKENS = 512, 64, 16
_READ_BYTES = 4 * MIB


class Counts(NamedTuple):
    """One vocabulary's tokens in some rows."""

    key: str  # of the vocabulary
    tokens: Sections  # distinct and sorted, with how many rows have each and how often it occurs
    firsts: list[str]  # the first token of each of those sections
    rows: Sections

    @classmethod
    def from_json(cls, fields: list[Any]) -> Counts:
        key, tokens, firsts, rows = fields
        return cls(key, Sections(*tokens), firsts, Sections(*rows))


@dataclass(frozen=True, slots=True)
class Count:
    """Reads the tokens of a piece, and writes out what it holds at each `budget` bytes."""

    name: str
    piece: Piece
    budget: int
    run: Run

    def __call__(self) -> list[Counts]:
        counters: dict[str, _TokenCounter] = {}
        written: list[Counts] = []

        def write(key: str) -> None:
            name = f"{self.name}-{len(written)}"
            written.append(counters.pop(key).write(key, self.run, name, self.budget))

        for chunk in self.piece.read():
            for key, values in chunk.fields.items():
                assert isinstance(values, Values)
                if len(values.rows):
                    counters.setdefault(key, _TokenCounter()).add(values)
            while sum(counter.n_bytes for counter in counters.values()) > self.budget:
                write(max(counters, key=lambda key: counters[key].n_bytes))
            report(chunk.done)
        for key in list(counters):
            write(key)
        return written


class _HeldRows(NamedTuple):
    rows: Array
    offsets: Array
    places: Array  # of their tokens, in the set
    weights: Array | None


class _TokenCounter:
    def __init__(self) -> None:
        self._distinct = StringSet()
        self._held: list[_HeldRows] = []
        self._held_bytes = 0

    @property
    def n_bytes(self) -> int:
        return self._distinct.n_bytes + self._held_bytes

    def add(self, tokens: Values) -> None:
        first = int(tokens.rows[0])
        offsets = offsets_of(np.bincount(tokens.rows - first))
        places = self._distinct.add(tokens.data).astype(np.int32)
        held = _HeldRows(first + np.arange(len(offsets) - 1), offsets, places, tokens.weights)
        self._held.append(held)
        self._held_bytes += sum(array.nbytes for array in held if array is not None)

    def write(self, key: str, run: Run, name: str, budget: int) -> Counts:
        """Writes all that it holds, and is of no use afterwards."""
        distinct = self._distinct.strings()
        del self._distinct  # its table is no longer needed
        order = sorted_order(distinct)
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order), dtype=order.dtype)

        counts = np.zeros((len(order), 3), np.uint32)
        n_rows = 0
        sections = []
        while self._held:
            held = self._held.pop(0)
            _count(held.offsets, held.places, n_rows, counts)
            n_rows += len(held.rows)
            sections.append(_rows_section(held, ranks))
        rows = Sections.write(run, f"{name}-rows", sections)

        token_bytes = distinct.nbytes // len(order) + 8
        firsts, sections = [], []
        most_tokens = budget // _SECTIONS_IN_A_BUDGET // token_bytes + 1
        n_tokens = min(most_tokens, max(len(order) // _FEWEST_SECTIONS, _FEWEST_TOKENS))
        for span in chunks_of(len(order), n_tokens):
            tokens = distinct.take(flat_array(order[span]))
            its_rows, totals, _ = np.ascontiguousarray(counts.take(order[span], axis=0).T)
            firsts.append(tokens[0].as_py())
            columns = {"token": tokens, "n_rows": flat_array(its_rows), "total": flat_array(totals)}
            sections.append(packed(columns))
        return Counts(key, Sections.write(run, f"{name}-tokens", sections), firsts, rows)


def _rows_section(held: _HeldRows, ranks: Array) -> pa.Buffer:
    lists = {"places": ranks.take(held.places), "weights": held.weights}
    columns = {
        name: pa.LargeListArray.from_arrays(flat_array(held.offsets), flat_array(items))
        for name, items in lists.items()
        if items is not None
    }
    return packed({"row": flat_array(held.rows), **columns})


@kernel
def _count(offsets: Array, places: Array, n_before: int, counts: Array) -> None:
    """A token's counts are its rows, its occurrences, and the last row that had it, from 1."""
    for row in range(len(offsets) - 1):
        for place in places[offsets[row] : offsets[row + 1]]:
            counts[u64(place), 0] += counts[u64(place), 2] != n_before + row + 1
            counts[u64(place), 1] += 1
            counts[u64(place), 2] = n_before + row + 1


@dataclass(frozen=True, slots=True)
class CountedPiece:
    """Reads counted rows back as a matrix's entries."""

    field: str
    rows: Sections
    # From each merge that had some of its tokens: their numbers there, and the first one's column.
    numbers: Sequence[tuple[Sections, int]]
    run: Run

    @property
    def n_bytes(self) -> int:
        return self.rows.n_bytes

    def read(self) -> Iterator[Chunk]:
        columns = np.concatenate([self._columns(*each) for each in self.numbers])
        for span in cut_by_size(np.diff(self.rows.edges), _READ_BYTES):
            done = span.stop / len(self.rows.crc32s)
            for section in self.rows.only(span.start, span.stop).read(self.run):
                yield Chunk({self.field: _entries(unpacked(section), columns)}, done)

    def _columns(self, section: Sections, first_column: int) -> Array:
        [data] = section.read(self.run)
        numbers = np.frombuffer(data, np.int32)
        return np.where(numbers < 0, numbers, numbers + np.int32(first_column))


def _entries(batch: pa.RecordBatch, columns: Array) -> Entries:
    places = batch["places"]
    rows = np.repeat(
        numpy_view(batch["row"], "int64"), np.diff(numpy_view(places.offsets, "int64"))
    )
    weights = None
    if "weights" in batch.schema.names:
        items = batch["weights"].values
        weights = numpy_view(items, "int64" if items.type == pa.int64() else "float64")
    found = columns.take(numpy_view(places.values, "int32"))
    entries = Entries(rows, found.astype(np.int64), weights)
    return entries if found.min() >= 0 else entries.where(found >= 0)
