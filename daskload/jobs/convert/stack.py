"""Stacks opened sources by rows, and lines up the matrices that come from other files."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from daskload.core import feature_table
from daskload.core.builtin_fields import FEATURES, LABELS, ROW_NAME
from daskload.core.digests import checksum
from daskload.core.errors import InputError
from daskload.core.schema import FieldType, Schema
from daskload.formats.recipe import DATAFRAME, KEYWORDS, Recipe, is_table
from daskload.formats.source import Reading, ReadOptions, Shape, Source, Values
from daskload.formats.tables.column_choice import Hash, hashed_parts
from daskload.formats.tables.file_names import with_file_names
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.matrices import SideBySide, TableMatrix
from daskload.jobs.convert.align import aligned, aligned_to
from daskload.jobs.convert.labels import encode_labels
from daskload.jobs.convert.request import ConvertRequest
from daskload.jobs.convert.sources import Sources
from daskload.jobs.inputs import counting_pass
from daskload.jobs.runner.runner import Runner
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import common_shapes, place, refuse_shared_columns

# Records how a conversion made its numbers: what the columns are, and the recipe.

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


# Refuses labels, or a field's file, whose row names show another order than the features' do.

_N_COMPARED = 10_000  # of the first rows


def refuse_other_row_names(features: Sequence[Source], others: Sequence[Source]) -> None:
    """Rows match by position. Names that the features do not have say nothing about the order."""
    import pyarrow.compute as pc  # slow to import

    n_paired = len(features) if len(features) == len(others) else 1
    for source, other in zip(features[:n_paired], others, strict=False):
        theirs = _first_names(other)
        ours = _first_names(source) if len(theirs) else theirs
        n_rows = min(len(ours), len(theirs))
        ours, theirs = ours[:n_rows], theirs[:n_rows]
        misplaced = ours.filter(pc.not_equal(ours, theirs))
        if not len(misplaced):
            continue
        n_found = sum(pc.is_in(names, misplaced).true_count for names in _names(other))
        if 2 * n_found > len(misplaced):
            row = pc.not_equal(ours, theirs).index(True).as_py()
            raise InputError(
                f"{other.name} has the row names of {source.name} in another order: row {row} "
                f"(counting from 0) is {theirs[row].as_py()!r:.80}, and not "
                f"{ours[row].as_py()!r:.80}. Rows match by position, so save it in their order."
            )


def _first_names(source: Source) -> pa.Array:
    found, n_found = [pa.nulls(0, pa.large_string())], 0
    for names in _names(source):
        found.append(names)
        n_found += len(names)
        if n_found >= _N_COMPARED:
            break
    return pa.concat_arrays(found)[:_N_COMPARED]


def _names(source: Source) -> Iterator[pa.Array]:
    for piece in source.name_pieces:
        for chunk in piece.read():
            names = chunk.fields[ROW_NAME]
            assert isinstance(names, Values)
            yield names.data


MAX_ROWS = 2**36
_CURE_FOR_ROWS = "Every row is stored, empty ones too: renumber the rows, or correct the header."

logger = logging.getLogger("daskload")


@dataclass(frozen=True)
class Stack:
    n_rows: int
    shapes: dict[str, Shape | FieldType]
    sources: list[Placed]
    name: str
    known_categories: dict[str, Any]
    side_files: dict[str, Any]
    recipe: dict[str, Any]


def open_stack(asked: Sources, range_bytes: int, runner: Runner) -> Stack:
    options, given = asked.features.options, asked.names
    columns = [spec for spec in asked.fields if spec.form != "file"]
    label_names = given[LABELS].texts if LABELS in given else None
    reading = Reading(
        options, range_bytes, counting_pass(runner), columns, label_names, asked.inherited
    )
    sources = asked.features.open(reading)
    if asked.align and FEATURES in given and not all(source.side_files for source in sources):
        # The names then describe the files, and no longer the result.
        own_names = given[FEATURES].fitted(_widths(sources, FEATURES), options.n_features)
        sources = [replace(source, side_files={"feature_names": own_names}) for source in sources]
        given = {matrix: each for matrix, each in given.items() if matrix != FEATURES}
        options = replace(options, n_features=None)
    if asked.align:
        sources = aligned(sources, asked.align)
    elif asked.like and any(s.side_files != sources[0].side_files for s in sources):
        sources = aligned_to(sources, asked.like)
    n_rows = sum(source.n_rows for source in sources)
    if n_rows > MAX_ROWS:
        raise InputError(
            f"{_name(sources)} has {n_rows:,} rows, and a dataset holds up to {MAX_ROWS:,}. "
            f"{_CURE_FOR_ROWS}"
        )
    known = {spec.name: spec.categories for spec in columns if spec.categories is not None}
    wanted = {FEATURES: options, LABELS: options.for_labels()}
    wanted |= {s.name: s.read_options(options.dtype) for s in asked.fields}
    if asked.file_field:
        sources, known[asked.file_field] = with_file_names(sources, asked.file_field, asked.like)
        wanted[asked.file_field] = options
    wanted[ROW_NAME] = options

    # Each matrix's sources, and what they call it.
    matrices = {FEATURES: (sources, FEATURES), LABELS: (sources, LABELS)}
    for name, input in asked.companions.items():
        is_paired = len(input.files) == len(sources)
        expected = tuple(s.n_rows for s in sources) if is_paired else (n_rows,)
        wanted[name] = replace(input.options, expected_rows=expected)
        others = input.open(replace(reading, options=wanted[name], fields=()))
        _match_rows(sources, others, input.options)
        refuse_other_row_names(sources, others)
        matrices[name] = others, FEATURES
    holders, field = matrices[LABELS]
    if not any(field in source.fields for source in holders) and not asked.inherited:
        _refuse_idle_label_keywords(asked, sources)
    names = {
        matrix: each.fitted(_widths(*matrices[matrix]), wanted[matrix].n_features)
        for matrix, each in given.items()
    }
    for matrix in names:
        width = wanted[matrix].n_features or len(names[matrix])
        wanted[matrix] = replace(wanted[matrix], n_features=width)
    holders, found = encode_labels(holders, field, wanted[LABELS], names.get(LABELS), runner)
    matrices[LABELS] = holders, field
    if LABELS in names:  # only now is it known whether -1 and +1 make one label
        given[LABELS].fitted(_widths(holders, field), options.n_labels)
    elif found is not None:
        names[LABELS] = found

    own = {name: name for name in wanted if name not in asked.companions}
    placed = place(holders if field == LABELS else sources, own)
    for name in asked.companions:
        placed += place(matrices[name][0], {FEATURES: name})
    used = {name for each in placed for name in each.names.values()}
    shapes = common_shapes(placed, {name: wanted[name] for name in wanted if name in used})
    refuse_shared_columns(shapes.items())
    title = sources[0].name + " and the rest" * (len(placed) > 1)
    side_files, recipe = side_files_of(asked, matrices, names), recipe_of(asked, matrices, names)
    return Stack(n_rows, shapes, placed, title, known, side_files, recipe)


def _widths(sources: list[Source], field: str) -> list[tuple[str, int | None]]:
    return [(s.name, s.shape(field).n_columns) for s in sources if field in s.fields]


def _refuse_idle_label_keywords(asked: Sources, sources: list[Source]) -> None:
    if asked.features.options.n_labels is not None or LABELS in asked.names:
        keyword = "label_names" if LABELS in asked.names else "n_labels"
        raise ValueError(f"{keyword} was given, but {_name(sources)} has no labels. Pass labels=.")


def refuse_labels_all_zero(asked: Sources, stack: Stack, schema: Schema) -> None:
    """A column of zeros may be the id of the only label, or may say no in every row."""
    is_told = asked.chosen.keys() & {"n_labels", "label_names", "label_base"}
    if (
        is_told
        or asked.inherited
        or not stack.n_rows
        or LABELS not in schema
        or schema.matrix(LABELS).n_columns != 1
    ):
        return
    holders = [(p.source, own) for p in stack.sources for own, n in p.names.items() if n == LABELS]
    if all(source.shape(own).zero_may_mean_no for source, own in holders):
        raise InputError(
            f"The labels in {holders[0][0].name} are all alike, so it is unclear what they mean. "
            "If 0 means no and 1 means yes, pass n_labels=1. If they are ids, pass the number of "
            "labels as n_labels=."
        )


def require_room(request: ConvertRequest, stack: Stack) -> None:
    """A header can claim any number of rows. Shuffled, their ids alone cannot be compressed."""
    name, n_rows = stack.sources[0].source.name, stack.n_rows
    least = 0 if request.order.seed is None else n_rows * (n_rows.bit_length() - 1) // 8
    if request.folder.is_local and least > (free := shutil.disk_usage(request.folder.path).free):
        raise InputError(
            f"{name} has {n_rows:,} rows, whose ids alone need over {least:,} bytes, and "
            f"{request.folder} has {free:,} free. {_CURE_FOR_ROWS} If the number is right, choose "
            "a destination with more space."
        )
    if n_rows > max(2**30, sum(input.n_bytes for input in request.sources.inputs)):
        logger.warning(
            "%s has %s rows, most of them empty. %s", name, f"{n_rows:,}", _CURE_FOR_ROWS
        )


def _name(sources: list[Source]) -> str:
    return sources[0].name + (f" with {len(sources) - 1} more" if len(sources) > 1 else "")


def _match_rows(features: list[Source], others: list[Source], options: ReadOptions) -> None:
    """Lists of equal length must agree file by file: the totals could agree by mistake."""
    pairs, what = [(features, others)], f"field {options.field!r}" if options.field else "labels"
    if len(features) == len(others):
        pairs = [([ours], [theirs]) for ours, theirs in zip(features, others, strict=True)]
    for ours, theirs in pairs:
        n_rows, n_other_rows = (sum(source.n_rows for source in side) for side in (ours, theirs))
        if n_rows == n_other_rows:
            continue
        cure = f"Give {'the ' * bool(options.field)}{what} one row for each row of features."
        if theirs[0].shape(FEATURES).n_columns == n_rows:
            cure = f"The {what} would fit if transposed: pass {options.keyword('transpose')}=True."
        elif ours[0].shape(FEATURES).n_columns == n_other_rows:
            cure = "The features would fit if transposed: pass transpose=True."
        raise InputError(
            f"{_name(ours)} has {n_rows:,} rows but {_name(theirs)} has {n_other_rows:,}. {cure}"
        )
