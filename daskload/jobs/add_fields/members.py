"""Shares a table among a concatenation's members, each of which has a sort of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskload.jobs.sort.interface import Placed
from daskload.runtime.progress import report
from daskload.runtime.runner import Runner, Task
from daskload.sources.interface import Awaiting, Chunk, Entries, Piece, Tally, Values


class _Reach(NamedTuple):
    first_row: int
    last_row: int
    tally: Tally


class SharedTable:
    """Reading it all once finds most faults before any member is changed, and shows which pieces
    each member needs."""

    def __init__(self, placed: Sequence[Placed], runner: Runner) -> None:
        self._placed = placed
        self._pieces = [[p for p in s.pieces if not isinstance(p, Awaiting)] for s, *_ in placed]
        tasks = [Task(partial(_reach, p), p.n_bytes) for pieces in self._pieces for p in pieces]
        results = iter(runner.run("survey", tasks))
        self._reaches = [[next(results) for _ in pieces] for pieces in self._pieces]
        for each, reaches in zip(placed, self._reaches, strict=True):
            if each.source.check:
                each.source.check(sum((reach.tally for reach in reaches), Counter()))

    def share(self, rows: range) -> list[Placed]:
        """What it has for these rows, which are then numbered from 0."""
        shares = []
        for each, pieces, reaches in zip(self._placed, self._pieces, self._reaches, strict=True):
            needed = [
                _Share(piece, rows)
                for piece, reach in zip(pieces, reaches, strict=True)
                if reach.first_row < rows.stop and reach.last_row >= rows.start
            ]
            shares.append(each._replace(source=replace(each.source, pieces=needed, check=None)))
        return shares


def _reach(piece: Piece) -> _Reach:
    first, last, tally = 2**63, -1, Counter[str]()
    for chunk in piece.read():
        tally.update(chunk.tally)
        for rows in (found.rows for found in chunk.fields.values() if len(found.rows)):
            first, last = min(first, int(rows.min())), max(last, int(rows.max()))
        report(chunk.done)
    return _Reach(first, last, tally)


@dataclass(frozen=True, slots=True)
class _Share:
    piece: Piece
    rows: range

    @property
    def n_bytes(self) -> int:
        return self.piece.n_bytes

    def read(self) -> Iterator[Chunk]:
        for chunk in self.piece.read():
            yield chunk._replace(fields={n: self._within(f) for n, f in chunk.fields.items()})

    def _within(self, found: Entries | Values) -> Entries | Values:
        rows = found.rows - self.rows.start
        keep = (rows >= 0) & (rows < len(self.rows))
        if isinstance(found, Entries):
            return found._replace(rows=rows).where(keep)
        data = found.data[keep] if isinstance(found.data, np.ndarray) else found.data.filter(keep)
        return found._replace(rows=rows[keep], data=data)
