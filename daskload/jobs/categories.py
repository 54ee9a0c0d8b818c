"""Finds each category field's categories, in a pass that reads those fields alone."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.runtime.progress import report
from daskload.runtime.runner import Runner, Task
from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.interface import Piece, Source, Values
from daskload.support.errors import InputError
from daskload.table.categories import MAX_CATEGORIES
from daskload.table.schema import CategoryType


class _Found(NamedTuple):
    distinct: pa.Array
    is_declared: bool  # in this order, wherever it was looked for
    is_numeric: bool


def find_categories(
    sources: Sequence[Source], known: Mapping[str, pa.Array], runner: Runner
) -> dict[str, pa.Array]:
    """In the order that all sources declare, or else sorted. `known` ones are not looked for."""
    names = [n for n, type in sources[0].fields.items() if isinstance(type, CategoryType)]
    wanted = [name for name in names if name not in known]
    pieces = [(s.name, piece) for s in sources for piece in s.category_pieces if wanted]
    found = _find(pieces, wanted, runner, "categories")
    return {name: known[name] if name in known else _ordered(found.get(name)) for name in names}


def distinct_strings(pieces: Sequence[tuple[str, Any]], name: str, runner: Runner) -> pa.Array:
    """Those of a column of labels, ordered as categories are. Each piece has its file's name."""
    return _ordered(_find(pieces, [name], runner, "labels").get(name))


def _find(
    pieces: Sequence[tuple[str, Piece]], names: list[str], runner: Runner, stage: str
) -> dict[str, _Found]:
    found: dict[str, _Found] = {}

    def add(index: int, more: dict[str, _Found]) -> None:
        for name, each in more.items():
            found[name] = _united(found.get(name), each, pieces[index][0], name)

    tasks = [Task(partial(_search, file, piece, names), piece.n_bytes) for file, piece in pieces]
    runner.each(stage, tasks, add)
    return found


def _search(file: str, piece: Piece, names: list[str]) -> dict[str, _Found]:
    found: dict[str, _Found] = {}
    for chunk in piece.read():
        for name in names:
            values = chunk.fields[name]
            assert isinstance(values, Values)
            strings = values.data if values.declared is None else values.declared
            more = _Found(
                strings.unique().drop_null(), values.declared is not None, values.is_numeric
            )
            found[name] = _united(found.get(name), more, file, name)
        report(chunk.done)
    return found


def _united(before: _Found | None, more: _Found, file: str, name: str) -> _Found:
    if before is not None and not len(more.distinct):  # only nulls, which say nothing of the order
        return before
    if before is not None and len(before.distinct):
        is_same = before.distinct.equals(more.distinct)
        more = _Found(
            more.distinct
            if is_same
            else pa.concat_arrays([before.distinct, more.distinct]).unique(),
            is_same and before.is_declared and more.is_declared,
            before.is_numeric and more.is_numeric,
        )
    if len(more.distinct) > MAX_CATEGORIES and name in (FEATURES, LABELS):
        raise InputError(
            f"{file} brings the labels to over {MAX_CATEGORIES:,} names, which is the most that "
            "are looked for. Check the column; if it is right, list them in label_names=."
        )
    if len(more.distinct) > MAX_CATEGORIES:
        raise InputError(
            f"{file} brings the field {name!r} to over {MAX_CATEGORIES:,} categories, which is the "
            f"limit. For strings that rarely repeat, use fields={{{name!r}: {{'text': column}}}}; "
            "or {'hash': column, 'n_columns': n}; or list the 'categories' that matter."
        )
    return more


def _ordered(found: _Found | None) -> pa.Array:
    if found is None or found.is_declared:
        return found.distinct if found else pa.nulls(0, pa.large_string())
    # Integers that one float stands for have equally many digits, so their text orders them.
    numbers = {"number": found.distinct.cast(pa.float64())} if found.is_numeric else {}
    table = pa.table(numbers | {"text": found.distinct})
    return table.sort_by([(name, "ascending") for name in table.column_names])[
        "text"
    ].combine_chunks()
