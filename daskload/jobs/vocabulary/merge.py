"""Defines the task that merges one range of the alphabet, and plans those ranges."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, cut_by_size
from daskload.core.rows import flat_array, numpy_view
from daskload.core.string_index import StringSet
from daskload.core.string_sort import sorted_order
from daskload.jobs.vocabulary.count import Counts
from daskload.jobs.vocabulary.files import Sections, unpacked
from daskload.storage.destination import Run
from daskload.storage.string_lists import encode_batches


class Merged(NamedTuple):
    n_distinct: int
    n_kept: int
    numbers: Sections  # for each list: each of its tokens' numbers among those kept, or -1
    names: Sections  # one: the kept tokens, as batches of a stored list

    @classmethod
    def from_json(cls, fields: list[Any]) -> Merged:
        n_distinct, n_kept, numbers, names = fields
        return cls(n_distinct, n_kept, Sections(*numbers), Sections(*names))


class _United(NamedTuple):
    tokens: pa.Array
    n_rows: Array
    totals: Array
    places: list[Array]  # of each list's tokens, in `tokens`


@dataclass(frozen=True, slots=True)
class Merge:
    """Numbers the tokens from `low` up to `high` that are common enough."""

    name: str
    lists: dict[int, Sections]  # by the number of their `Counts`; only the sections in range
    low: str
    high: str | None
    min_count: int
    run: Run
    least_total: int = 0  # with `max_columns`: only so many of the tokens with this total are kept
    n_ties: int = 0

    @property
    def n_bytes(self) -> int:
        return sum(sections.n_bytes for sections in self.lists.values())

    def __call__(self) -> Merged:
        tokens, n_rows, totals, places = self._united()
        kept = np.flatnonzero((n_rows >= self.min_count) & (totals >= self.least_total))
        if len(self.lists) > 1:
            some = tokens if len(kept) == len(tokens) else tokens.take(flat_array(kept))
            kept = kept[sorted_order(some)]
        kept = np.delete(kept, np.flatnonzero(totals[kept] == self.least_total)[self.n_ties :])
        numbers = np.full(len(tokens), -1, np.int32)
        numbers[kept] = np.arange(len(kept), dtype=np.int32)
        sections = [numbers.take(each).view(np.uint8) for each in places]
        sections.append(np.frombuffer(encode_batches(tokens.take(flat_array(kept))), np.uint8))
        file = Sections.write(self.run, self.name, sections)
        n_lists = len(places)
        return Merged(
            len(tokens), len(kept), file.only(0, n_lists), file.only(n_lists, n_lists + 1)
        )

    def histogram(self) -> Counter[int]:
        """Counts how many of the tokens that reach `min_count` have each total."""
        united = self._united()
        totals, n_tokens = np.unique(
            united.totals[united.n_rows >= self.min_count], return_counts=True
        )
        return Counter(dict(zip(totals.tolist(), n_tokens.tolist(), strict=True)))

    def _united(self) -> _United:
        distinct = StringSet()
        places, counts = [], []
        for sections in self.lists.values():
            own = self._in_range(sections)
            places.append(distinct.add(own["token"]))
            counts.append(np.stack([numpy_view(own[c], "uint32") for c in ("n_rows", "total")]))
        every = np.concatenate(places)
        n_rows, totals = (np.bincount(every, each) for each in np.concatenate(counts, axis=1))
        return _United(distinct.strings(), n_rows.astype(np.int64), totals.astype(np.int64), places)

    def _in_range(self, sections: Sections) -> pa.RecordBatch:
        batches = [unpacked(section) for section in sections.read(self.run)]
        if self.high is not None:
            batches[-1] = batches[-1][: _n_before(batches[-1], self.high)]
        batches[0] = batches[0][_n_before(batches[0], self.low) :]
        columns = [
            pa.concat_arrays(list(each)) for each in zip(*(b.columns for b in batches), strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=batches[0].schema)


def plan_merges(
    name: str, counts: Sequence[Counts], min_count: int, task_bytes: int, run: Run
) -> list[Merge]:
    """Cuts the alphabet so that each range has about `task_bytes` in all the lists together."""
    sizes: Counter[str] = Counter()
    for each in counts:
        for first, (start, stop) in zip(each.firsts, pairwise(each.tokens.edges), strict=True):
            sizes[first] += stop - start
    firsts = sorted(sizes)
    lows = [firsts[span.start] for span in cut_by_size([sizes[f] for f in firsts], task_bytes)]
    merges: list[Merge] = []
    for low, high in zip(lows, [*lows[1:], None], strict=False):
        lists = {}
        for number, each in enumerate(counts):
            start = max(bisect_right(each.firsts, low) - 1, 0)
            stop = len(each.firsts) if high is None else bisect_left(each.firsts, high)
            if start < stop:
                lists[number] = each.tokens.only(start, stop)
        merges.append(Merge(f"{name}-{len(merges)}", lists, low, high, min_count, run))
    return merges


def limited(merges: list[Merge], histograms: Sequence[Counter[int]], limit: int) -> list[Merge]:
    """Makes the merges keep the `limit` commonest tokens. Of equals, those that sort first stay."""
    overall = sum(histograms, Counter[int]())
    for least_total in sorted(overall, reverse=True):
        if overall[least_total] >= limit:
            break
        limit -= overall[least_total]
    else:
        return merges
    result = []
    for merge, histogram in zip(merges, histograms, strict=True):
        n_ties = min(histogram[least_total], limit)
        result.append(replace(merge, least_total=least_total, n_ties=n_ties))
        limit -= n_ties
    return result


def _n_before(batch: pa.RecordBatch, token: str) -> int:
    return bisect_left(batch["token"], token, key=lambda scalar: scalar.as_py())
