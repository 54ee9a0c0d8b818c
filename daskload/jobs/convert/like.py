"""For `like=`: recodes what the sources hold to the other dataset's meaning."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.jobs.convert.stack import Stack
from daskload.runtime.progress import report
from daskload.runtime.runner import Runner, Task
from daskload.segments.axis import Axis, is_of_axis
from daskload.segments.builtin import FEATURES, LABELS, matrix_names
from daskload.segments.comparison import Difference, MismatchError
from daskload.segments.meaning import Meaning
from daskload.segments.recoding import Recoding, by_number, require_half
from daskload.sources.interface import Piece, Shape, Source, Values
from daskload.sources.recipe import TABLE_FORMATS, Recipe
from daskload.table import feature_table
from daskload.table.categories import codes_of
from daskload.table.schema import Schema

_CHECK_COLUMNS = "Check columns=, or add what it lacks. Then pass like=other again"


def recoding_for(
    like: Meaning, stack: Stack, schema: Schema
) -> tuple[Recoding, Callable[[], None]]:
    """Gives the recoding of what the sources hold, and a function that logs what it leaves out."""
    side_files = stack.side_files
    features, labels = (
        Axis.read(kind, schema.matrix(matrix).n_columns, side_files.get)
        if matrix in schema
        else Axis(0)
        for matrix, kind in ((FEATURES, "feature"), (LABELS, "label"))
    )
    source = Meaning(stack.name, schema, features, labels, recipe=stack.recipe)
    for matrix in matrix_names(schema):
        own, wanted, shape = source.axis(matrix), like.axis(matrix), stack.shapes[matrix]
        assert isinstance(shape, Shape)
        if matrix not in like.schema or own.is_mixed or wanted.is_mixed:
            continue
        if not shape.n_columns:
            source, like = by_number(source, like, matrix)
        elif matrix == LABELS:
            _check_labels(source, like)
        else:
            _check_features(source, like)
    recoding = Recoding.between(source, like)
    return recoding, partial(recoding.log, source, like)


def side_files_like(
    like: Meaning, recoding: Recoding, side_files: Mapping[str, Any]
) -> dict[str, Any]:
    """The sources' side files, with the other dataset's for the columns."""
    shared = [name for name in matrix_names(recoding.schema) if name in like.schema]
    kept = {s: c for s, c in side_files.items() if not any(is_of_axis(s, m) for m in shared)}
    if "feature_table" in kept and FEATURES in recoding.places:
        table = feature_table.from_text(kept["feature_table"])
        table = feature_table.moved(table, recoding.places[FEATURES], like.features.n_columns)
        kept["feature_table"] = feature_table.to_text(table)
    return kept | like.side_files(recoding.schema)


def log_unseen_values(like: Meaning, name: str, sources: Sequence[Source], runner: Runner) -> None:
    """Counts the rows whose category is unseen, in the pass that would have looked for them."""
    known = {
        field: strings
        for field, strings in like.categories.items()
        if field in sources[0].fields and field != like.recipe.get("file_field")
    }
    pieces = [piece for source in sources for piece in source.category_pieces if known]
    tasks = [Task(partial(_count_unseen, piece, known), piece.n_bytes) for piece in pieces]
    counts = sum(runner.run("categories", tasks), Counter[str]()) if tasks else {}
    for field, n_rows in counts.items():
        logging.getLogger("daskload").warning(
            "%s has %s row(s) with a value of %r that %s lacks. They get the code -1.",
            *(name, f"{n_rows:,}", field, like.name),
        )


def _count_unseen(piece: Piece, known: Mapping[str, pa.Array]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for chunk in piece.read():
        for field, values in chunk.fields.items():
            if field in known and isinstance(values, Values):
                n_without = int(np.count_nonzero(codes_of(values.data, known[field]) < 0))
                counts[field] += n_without - values.data.null_count
        report(chunk.done)
    return counts


def _check_features(source: Meaning, like: Meaning) -> None:
    is_table = source.recipe.get("format") in TABLE_FORMATS and not source.recipe.get("transpose")
    own, wanted = source.features, like.features
    columns, _ = Recipe(like).columns()
    is_a_column_each = isinstance(columns, list) and len(columns) == wanted.n_columns
    if is_table and is_a_column_each and own.names and wanted.names:
        known = set(own.names)
        if lacking := [name for name in wanted.names if name not in known]:
            difference = Difference(f"it lacks the feature {lacking[0]!r}", _CHECK_COLUMNS)
            raise difference.error(source.name, like.name)
    if own.names and wanted.names:
        return
    # Which of a table's columns is missing or new, there is no telling.
    if own.n_columns != wanted.n_columns and (is_table or own.names or wanted.names):
        text = (
            f"it has {own.n_columns:,} features, not {wanted.n_columns:,}, and no names match them"
        )
        cure = "Give both names, with feature_names=, or the same columns. Then pass like=other"
        raise Difference(text, cure).error(source.name, like.name)
    require_half(source.name, like, own, own.n_columns)


def _check_labels(source: Meaning, like: Meaning) -> None:
    own, wanted = source.labels, like.labels
    if source.recipe["text_labels"] and own.names and not wanted.names:
        raise MismatchError(
            f"The labels of {source.name} are text, such as {own.names[0]!r}, and those of "
            f"{like.name} have no names. Convert that one with label_names=, and pass it as like=."
        )
    if own.names and wanted.names:
        return
    is_yes_or_no = 1 in (own.n_columns, wanted.n_columns)
    if own.n_columns != wanted.n_columns and (is_yes_or_no or own.names or wanted.names):
        text = f"it has {own.n_columns:,} labels, not {wanted.n_columns:,}, and no names match them"
        cure = "Give both names, with label_names=, or the same n_labels=. Then pass like=other"
        raise Difference(text, cure).error(source.name, like.name)
