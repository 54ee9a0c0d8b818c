"""Finds each category field's categories, in a pass that reads those fields alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.categories import MAX_CATEGORIES, sorted_places
from daskload.core.errors import InputError
from daskload.core.rows import flat_array
from daskload.core.schema import has_codes, is_ordered
from daskload.core.string_index import StringSet
from daskload.core.system import available_cores
from daskload.core.threads import in_parallel
from daskload.formats.source import Piece, Source, Values
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task


def find_categories(
    sources: Sequence[Source], known: Mapping[str, pa.Array], runner: Runner
) -> dict[str, pa.Array]:
    """List each field's categories, in the order that all sources declare, or else sorted.

    Those of the `known` fields are not looked for.
    """
    names = [n for n, type in sources[0].fields.items() if has_codes(type)]
    wanted = [name for name in names if name not in known]
    pieces = [(s.name, piece) for s in sources for piece in s.category_pieces if wanted]
    ranked = {name for name in wanted if all(is_ordered(s.fields.get(name)) for s in sources)}
    found = _find(pieces, wanted, ranked, runner, "categories")
    found |= {name: _by_rank(name, found[name]) for name in ranked & found.keys()}
    # Each list is dropped once it is sorted, so that not all are held twice.
    lists = in_parallel(lambda name: _ordered(found.pop(name, None)), wanted, available_cores())
    all_lists = {**known, **dict(zip(wanted, lists, strict=True))}
    return {name: all_lists[name] for name in names}


def distinct_strings(pieces: Sequence[tuple[str, Any]], name: str, runner: Runner) -> pa.Array:
    """List the names in a column of labels, ordered as categories. Pieces come with file names."""
    return _ordered(_find(pieces, [name], (), runner, "labels").get(name))


class _CategoryList(NamedTuple):
    distinct: pa.Array  # once collected; a chunk's may have repeats and nulls
    is_declared: bool  # in this order, wherever it was looked for
    is_numeric: bool
    rankings: Mapping[tuple[str, ...], str]  # each list of an ordered field, and a file that has it


def _find(
    pieces: Sequence[tuple[str, Piece]],
    names: list[str],
    ranked: Collection[str],
    runner: Runner,
    stage: str,
) -> dict[str, _CategoryList]:
    collectors = {name: _Collector(name) for name in names}

    def add(index: int, more: dict[str, _CategoryList]) -> None:
        for name, each in more.items():
            collectors[name].add(each, pieces[index][0])

    tasks = [Task(partial(_search, file, p, names, ranked), p.n_bytes) for file, p in pieces]
    runner.each(stage, tasks, add)
    return _results(collectors)


def _search(
    file: str, piece: Piece, names: list[str], ranked: Collection[str]
) -> dict[str, _CategoryList]:
    collectors = {name: _Collector(name) for name in names}
    for chunk in piece.read():
        for name in names:
            values = chunk.fields[name]
            assert isinstance(values, Values)
            is_declared = values.declared is not None
            strings = values.declared if is_declared else values.data
            if is_declared or name in ranked:
                strings = strings.unique().drop_null()
            rankings = {tuple(strings.to_pylist()): file} if name in ranked else {}
            more = _CategoryList(strings, is_declared, values.is_numeric, rankings)
            collectors[name].add(more, file)
        report(chunk.done)
    return _results(collectors)


class _Collector:
    """Unites the lists of one field, in time that follows their lengths."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._strings = StringSet()
        self._first: _CategoryList | None = None  # with what later lists have shown, but no strings

    def add(self, more: _CategoryList, file: str) -> None:
        before, n_before = self._first, len(self._strings)
        places = self._strings.add(more.distinct)
        self._require_few(file)
        if before is None or not n_before:
            self._first = more._replace(distinct=None)
        elif more.distinct.null_count < len(places):  # nulls alone say nothing of the order
            are_declared = before.is_declared and more.is_declared
            self._first = before._replace(
                is_declared=are_declared and np.array_equal(places, np.arange(n_before)),
                is_numeric=before.is_numeric and more.is_numeric,
                rankings={**more.rankings, **before.rankings},
            )

    def united(self) -> _CategoryList | None:
        """None if there has been no list at all."""
        return self._first._replace(distinct=self._strings.strings()) if self._first else None

    def _require_few(self, file: str) -> None:
        name = self._name
        if len(self._strings) <= MAX_CATEGORIES:
            return
        if name in (FEATURES, LABELS):
            raise InputError(
                f"{file} brings the labels to over {MAX_CATEGORIES:,} names, which is the most "
                "that are looked for. Check the column; if it is right, list them in label_names=."
            )
        raise InputError(
            f"{file} brings the field {name!r} to over {MAX_CATEGORIES:,} categories, which is the "
            f"limit. For strings that rarely repeat, use fields={{{name!r}: {{'text': column}}}}; "
            "or {'hash': column, 'n_columns': n}; or list the 'categories' that matter."
        )


def _results(collectors: Mapping[str, _Collector]) -> dict[str, _CategoryList]:
    results = {name: collector.united() for name, collector in collectors.items()}
    return {name: found for name, found in results.items() if found is not None}


def _by_rank(name: str, found: _CategoryList) -> _CategoryList:
    """Puts an ordered field's categories in the order of its longest list, if the rest agree."""
    longest = max(sorted(found.rankings), key=len)
    ranks = {category: rank for rank, category in enumerate(longest)}
    for ranking, file in found.rankings.items():
        its_ranks = [ranks.get(category, -1) for category in ranking]
        if -1 in its_ranks or its_ranks != sorted(its_ranks):
            raise InputError(
                f"The field {name!r} is ordered as {list(longest)!r:.200} in "
                f"{found.rankings[longest]}, and as {list(ranking)!r:.200} in {file}. List all its "
                f"categories from low to high: fields={{{name!r}: {{'category': column, "
                "'categories': [...]}}."
            )
    return found._replace(distinct=pa.array(longest, pa.large_string()), is_declared=True)


def _ordered(found: _CategoryList | None) -> pa.Array:
    """Put categories in their declared order, or else sort them, as numbers if they are."""
    if found is None:
        return pa.nulls(0, pa.large_string())
    if found.is_declared:
        return found.distinct
    # Integers that one float stands for have equally many digits, so their text orders them.
    numbers = found.distinct.cast(pa.float64()) if found.is_numeric else None
    return found.distinct.take(flat_array(sorted_places(found.distinct, numbers)))
