"""Compares a conversion's sources with `like=`, and finds how to recode them to its meaning."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from daskload.core import feature_table
from daskload.core.builtin_fields import FEATURES, LABELS, matrix_names
from daskload.core.categories import codes_of
from daskload.core.compatibility import READ_AGAIN, Difference, MismatchError, differences
from daskload.core.meaning import Axis, Meaning, is_of_axis
from daskload.core.schema import Schema, has_codes
from daskload.dataset.recoding import Recoding, require_half
from daskload.formats.recipe import Recipe, is_table
from daskload.formats.source import Piece, Shape, Source, Values
from daskload.jobs.convert.stack import Stack
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task
from daskload.jobs.runner.shared import SharedStrings
from daskload.storage.destination import Run


def recoding_for(like: Meaning, stack: Stack, schema: Schema) -> Recoding:
    """Find how to recode what the sources hold. Raises MismatchError if that cannot be done."""
    side_files = stack.side_files
    features, labels = (
        Axis.read(kind, schema.matrix(matrix).n_columns, side_files.get)
        if matrix in schema
        else Axis(0)
        for matrix, kind in ((FEATURES, "feature"), (LABELS, "label"))
    )
    if stack.recipe.get("vocabulary") and "feature_names" not in side_files:
        features = like.features  # among whose names its tokens were looked up
    source = Meaning(stack.name, schema, features, labels, recipe=stack.recipe)
    if like.features.is_mixed and not is_table(stack.recipe):
        raise MismatchError(
            f"The features of {like.name} are hashed from a table's columns, and {stack.name} is a "
            "matrix, which cannot show that it was hashed alike. Convert the table itself."
        )
    _require_read_alike(source, like)
    by_number = []
    for matrix in (name for name in matrix_names(schema) if name in like.schema):
        shape = stack.shapes[matrix]
        if isinstance(shape, Shape) and not shape.n_columns:
            by_number.append(matrix)
        elif not (source.axis(matrix).is_mixed or like.axis(matrix).is_mixed):
            _check_width(source, like, matrix)
    return Recoding.between(source, like, by_number)


def side_files_like(
    like: Meaning, recoding: Recoding, side_files: Mapping[str, Any]
) -> dict[str, Any]:
    """Replace the sources' side files about columns by the other dataset's."""
    shared = [name for name in matrix_names(recoding.schema) if name in like.schema]
    kept = {s: c for s, c in side_files.items() if not any(is_of_axis(s, m) for m in shared)}
    if "feature_table" in kept and FEATURES in recoding.places:
        table = feature_table.from_text(kept["feature_table"])
        table = feature_table.moved(table, recoding.places[FEATURES], like.features.n_columns)
        kept["feature_table"] = feature_table.to_text(table)
    return kept | like.side_files(recoding.schema)


def log_unseen_values(
    like: Meaning, name: str, sources: Sequence[Source], runner: Runner, run: Run | None = None
) -> None:
    """Warn of the rows whose category the other dataset lacks. That takes a pass over them."""
    known = {
        field: SharedStrings(strings, run)
        for field, strings in like.categories.items()
        if has_codes(sources[0].fields.get(field)) and field != like.recipe.get("file_field")
    }
    pieces = [piece for source in sources for piece in source.category_pieces if known]
    tasks = [Task(partial(_count_unseen, piece, known), piece.n_bytes) for piece in pieces]
    counts = sum(runner.run("categories", tasks), Counter[str]())
    if not counts:
        return
    (field, n_rows), *others = counts.most_common()
    unit = "item" if like.schema[field].is_ragged else "row"
    also = ", ".join(f"{n:,} for {other!r}" for other, n in others)
    logging.getLogger("daskload").warning(
        "%s has %s %s(s) with a value of %r that %s lacks%s. They get the code -1. To keep those "
        "values, also give the column a field of another name.",
        *(name, f"{n_rows:,}", unit, field, like.name, f"; likewise {also}" if others else ""),
    )


def _count_unseen(piece: Piece, known: Mapping[str, SharedStrings]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for chunk in piece.read():
        for field, values in chunk.fields.items():
            if field in known and isinstance(values, Values):
                n_without = int(np.count_nonzero(codes_of(values.data, known[field].get()) < 0))
                counts[field] += n_without - values.data.null_count
        report(chunk.done)
    return counts


def _require_read_alike(source: Meaning, like: Meaning) -> None:
    """Refuse differences that no recoding mends, with a cure for one who has given `like=`."""
    for difference in differences(like, source):
        if not (difference.cure or "").startswith(READ_AGAIN):
            continue
        if difference.subject == "field":
            cure = (
                "Save that column as the other's source had it; or give the field its form in "
                "fields=, as {'time': column, 'format': ...} does for times that are text"
            )
            raise difference._replace(cure=cure).error(source.name, like.name)
        columns = like.recipe.get("columns")
        if difference.subject == "hashing" and columns:
            cure = f"Give columns={columns!r:.500}, with this table's own names in their places"
            raise difference._replace(cure=cure).error(source.name, like.name)
    lists = set(like.recipe.get("list_columns", ()))
    single = lists.difference(source.recipe.get("list_columns", ()))
    if single:
        text = f"its column {min(single)!r} holds one value in a cell, not a list of tokens"
        cure = "Give it a 'separator' in columns=, or save it as lists"
        raise Difference(text, cure).error(source.name, like.name)


def _check_width(source: Meaning, like: Meaning, matrix: str) -> None:
    """Refuse a source that states its columns, if they cannot be the right ones."""
    own, wanted = source.axis(matrix), like.axis(matrix)
    if own is wanted:
        return
    is_in_table = matrix == FEATURES and is_table(source.recipe)
    if own.names and wanted.names:
        columns, _ = Recipe(like).columns()
        lacking = set(wanted.names).difference(own.names)
        if (
            is_in_table
            and lacking
            and isinstance(columns, list)
            and len(columns) == wanted.n_columns
        ):
            cure = "Check columns=, or add what it lacks. Then pass like=other again"
            difference = Difference(f"it lacks the feature {min(lacking)!r}", cure)
            raise difference.error(source.name, like.name)
    elif own.n_columns != wanted.n_columns:
        is_yes_or_no = matrix == LABELS and 1 in (own.n_columns, wanted.n_columns)
        if is_in_table or is_yes_or_no or own.names or wanted.names:
            text = f"it has {own.n_columns:,} {matrix}, not {wanted.n_columns:,}"
            text += ", and no names match them"
            cure = f"Give both names, with {matrix[:-1]}_names=, or one width. Then pass like=other"
            raise Difference(text, cure).error(source.name, like.name)
        if matrix == FEATURES:
            require_half(source.name, like, own, own.n_columns)
