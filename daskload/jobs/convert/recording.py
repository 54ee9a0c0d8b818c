"""Records how a conversion made its numbers: what the columns are, and the recipe."""

import json
from collections.abc import Mapping
from typing import Any

from daskload.jobs.convert.sources import Sources
from daskload.segments.builtin import FEATURES, LABELS
from daskload.segments.stored.manifest import checksum
from daskload.sources.column_choice import Hash, hashed_parts
from daskload.sources.hashing import HashedMatrix
from daskload.sources.interface import Source
from daskload.sources.recipe import DATAFRAME, KEYWORDS, Recipe, is_table
from daskload.sources.side_by_side import SideBySide
from daskload.sources.tables import TableMatrix
from daskload.table import feature_table

# The features' and the labels' sources, and what those call the matrix.
Matrices = Mapping[str, tuple[list[Source], str]]


def side_files_of(
    asked: Sources, matrices: Matrices, names: Mapping[str, list[str]]
) -> dict[str, Any]:
    """The columns' names: `names`, else the first source's own, else its table's columns."""
    sources = matrices[FEATURES][0]
    contents: dict[str, Any] = dict(sources[0].side_files)
    tables = [source.feature_table for source in sources if source.feature_table is not None]
    if (table := feature_table.agreeing_columns(tables)) is not None:
        contents["feature_table"] = feature_table.to_text(table)
    for matrix, kind in (FEATURES, "feature"), (LABELS, "label"):
        (first, *_), field = matrices[matrix]
        aliases = asked.chosen.get(_keyword(matrix, "aliases"), {})
        if matrix in names:
            contents[f"{kind}_names"] = names[matrix]
        elif own := _own_names(matrices, matrix):
            contents[f"{kind}_names"] = [aliases.get(name, name) for name in own]
        elif lists := _lists_side_by_side(first, field):
            # They give no name to each column, but another order of them must still show.
            contents[f"{kind}_mixed_names"] = checksum([aliases.get(name, name) for name in lists])
    if parts := hashed_parts(asked.features.options.columns):
        hashing = [_described(part, asked.chosen.get("aliases", {})) for part in parts]
        contents |= {"source_features": [], "feature_hashing": hashing}
    return contents


def recipe_of(asked: Sources, matrices: Matrices, names: Mapping[str, list[str]]) -> dict[str, Any]:
    """The keywords, and what the sources showed that another might not. See docs/format.md."""
    first = matrices[FEATURES][0][0]
    recipe = {name: asked.chosen[name] for name in KEYWORDS if name in asked.chosen}
    recipe |= first.layout
    if asked.features.names:
        recipe["format"] = DATAFRAME
    label_columns = [source.label_column for source in matrices[LABELS][0]]
    recipe["text_labels"] = any(column and column.is_text for column in label_columns)
    recipe["names_rows"] = (
        asked.inherited.names_rows if asked.inherited else "columns" not in recipe
    )
    if lists := _lists_side_by_side(first, FEATURES):
        recipe.setdefault("columns", lists)
    if lists := _hashed_lists(first):
        recipe["list_columns"] = sorted(recipe.get("aliases", {}).get(name, name) for name in lists)
    if asked.like and "columns" not in recipe and not Recipe(asked.like).has_fixed_columns:
        recipe["lists_features"] = True
    if is_table(recipe) and asked.align is None:
        for matrix in asked.names:
            if own := _own_names(matrices, matrix):  # which the user has replaced
                recipe.setdefault(_keyword(matrix, "columns"), own)
                recipe[_keyword(matrix, "aliases")] = dict(zip(own, names[matrix], strict=False))
    return recipe


def _keyword(matrix: str, name: str) -> str:
    return name if matrix == FEATURES else f"label_{name}"


def _own_names(matrices: Matrices, matrix: str) -> list[str] | None:
    (first, *_), field = matrices[matrix]
    listed = first.side_files.get("feature_names") if matrix == FEATURES else None
    return first.column_names.get(field, listed)


def _lists_side_by_side(source: Source, field: str) -> list[str] | None:
    """The columns of a matrix that several make, unless each is one named number."""
    reader = source.readers.get(field)
    is_several = isinstance(reader, TableMatrix) and len(reader.dense) > 1
    return (
        list(reader.columns) if reader and is_several and field not in source.column_names else None
    )


def _hashed_lists(source: Source) -> list[str]:
    reader = source.readers.get(FEATURES)
    parts = reader.readers if isinstance(reader, SideBySide) else [reader]
    return [name for part in parts if isinstance(part, HashedMatrix) for name in part.list_columns]


def _described(part: Hash | list[str], aliases: Mapping[str, str]) -> str:
    if isinstance(part, Hash):
        return str(part.under(aliases))
    return json.dumps([aliases.get(name, name) for name in part])
