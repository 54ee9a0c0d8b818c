"""Opens a conversion's sources, stacks them by rows, and records how they were read."""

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
from daskload.formats.given_names import GivenNames
from daskload.formats.recipe import DATAFRAME, KEYWORDS, Recipe, is_table
from daskload.formats.source import Reading, ReadOptions, Shape, Source, Values
from daskload.formats.tables.column_choice import ColumnPart, Hash, Numbers, has_hash, parts_of
from daskload.formats.tables.file_names import with_file_names
from daskload.formats.tables.hashing import HashedMatrix
from daskload.formats.tables.matrices import SideBySide, TableMatrix
from daskload.formats.tables.named_matrix import NamedMatrix, TokenReader
from daskload.jobs.convert.align import aligned, aligned_to
from daskload.jobs.convert.labels import encode_labels
from daskload.jobs.convert.sources import Sources
from daskload.jobs.inputs import counting_pass
from daskload.jobs.runner.runner import Runner
from daskload.jobs.sort.interface import Placed
from daskload.jobs.stacking import common_shapes, place, refuse_shared_columns
from daskload.storage.destination import Run
from daskload.storage.location import Location

# For each matrix: the sources that hold it, and what they call it.
Matrices = Mapping[str, tuple[list[Source], str]]

_N_COMPARED = 10_000  # the first rows, whose names are compared between features and labels

MAX_ROWS = 2**36
_CURE_FOR_ROWS = "Every row is stored, empty ones too: renumber the rows, or correct the header."

logger = logging.getLogger("daskload")


@dataclass(frozen=True)
class Stack:
    """All of a conversion's sources, opened and lined up."""

    n_rows: int
    shapes: dict[str, Shape | FieldType]
    sources: list[Placed]
    name: str
    known_categories: dict[str, Any]
    side_files: dict[str, Any]
    recipe: dict[str, Any]
    n_tables: int

    @property
    def tables(self) -> list[Source]:
        """The sources of the features, without any separate files of labels or fields."""
        return [placed.source for placed in self.sources[: self.n_tables]]


def open_stack(asked: Sources, range_bytes: int, runner: Runner, run: Run | None = None) -> Stack:
    """Open the sources, as far as their headers and any counting pass, and stack them.

    With a run, a long list of label names is shared through its scratch.
    """
    columns = [spec for spec in asked.fields if spec.form != "file"]
    label_names = asked.names[LABELS].texts if LABELS in asked.names else None
    reading = Reading(
        asked.features.options,
        range_bytes,
        counting_pass(runner),
        columns,
        label_names,
        asked.inherited,
    )
    sources, options, given_names = _open_features(asked, reading)
    n_rows = sum(source.n_rows for source in sources)
    if n_rows > MAX_ROWS:
        raise InputError(
            f"{_name(sources)} has {n_rows:,} rows, and a dataset holds up to {MAX_ROWS:,}. "
            f"{_CURE_FOR_ROWS}"
        )

    # The fields that the dataset may have, each with the options that it is read by.
    wanted = {FEATURES: options, LABELS: options.for_labels()}
    wanted |= {spec.name: spec.read_options(options.dtype) for spec in asked.fields}
    known = {spec.name: spec.categories for spec in columns if spec.categories is not None}
    file_field = asked.options.file_field
    if file_field:
        sources, known[file_field] = with_file_names(sources, file_field, asked.like)
        wanted[file_field] = options
    wanted[ROW_NAME] = options

    matrices = {FEATURES: (sources, FEATURES), LABELS: (sources, LABELS)}
    for name, input in asked.companions.items():
        is_paired = len(input.files) == len(sources)
        expected = tuple(s.n_rows for s in sources) if is_paired else (n_rows,)
        wanted[name] = replace(input.options, expected_rows=expected)
        others = input.open(replace(reading, options=wanted[name], fields=()))
        _match_rows(sources, others, input.options)
        _refuse_other_row_names(sources, others)
        matrices[name] = others, FEATURES
    holders, field = matrices[LABELS]
    if not any(field in source.fields for source in holders) and not asked.inherited:
        _refuse_idle_label_keywords(asked, sources)

    # Names that the user gave also settle a matrix's width.
    names = {
        matrix: each.fitted(_widths(*matrices[matrix]), wanted[matrix].n_features)
        for matrix, each in given_names.items()
    }
    for matrix in names:
        width = wanted[matrix].n_features or len(names[matrix])
        wanted[matrix] = replace(wanted[matrix], n_features=width)
    holders, found = encode_labels(holders, field, wanted[LABELS], names.get(LABELS), runner, run)
    matrices[LABELS] = holders, field
    if LABELS in names:  # only now is it known whether -1 and +1 make one label
        given_names[LABELS].fitted(_widths(holders, field), options.n_labels)
    elif found is not None:
        names[LABELS] = found

    own = {name: name for name in wanted if name not in asked.companions}
    placed = place(holders if field == LABELS else sources, own)
    for name in asked.companions:
        placed += place(matrices[name][0], {FEATURES: name})
    used = {name for each in placed for name in each.names.values()}
    shapes = common_shapes(placed, {name: wanted[name] for name in wanted if name in used})
    refuse_shared_columns(shapes.items())
    return Stack(
        n_rows=n_rows,
        shapes=shapes,
        sources=placed,
        name=sources[0].name + (" and the rest" if len(placed) > 1 else ""),
        known_categories=known,
        side_files=_side_files(asked, matrices, names),
        recipe=_recipe(asked, matrices, names),
        n_tables=len(sources),
    )


def _open_features(
    asked: Sources, reading: Reading
) -> tuple[list[Source], ReadOptions, dict[str, GivenNames]]:
    """Open and align the features. Also returns the options and names that still apply."""
    options, names = reading.options, asked.names
    sources = asked.features.open(reading)
    if _has_vocabulary(sources[0]) and (
        asked.align or (options.n_features and FEATURES not in names)
    ):
        raise ValueError(
            f"The features of {sources[0].name} are a vocabulary, so align= and n_features= do not "
            "apply. Limit it with 'max_columns' in columns=, or give it as feature_names=."
        )
    if asked.align and FEATURES in names and not all(source.side_files for source in sources):
        # The names then describe the files, and no longer the result.
        own_names = names[FEATURES].fitted(_widths(sources, FEATURES), options.n_features)
        sources = [replace(source, side_files={"feature_names": own_names}) for source in sources]
        names = {matrix: each for matrix, each in names.items() if matrix != FEATURES}
        options = replace(options, n_features=None)
    sources = [_with_given_ids(source, asked) for source in sources]
    if asked.align:
        are_tables = is_table({"format": asked.features.format_name})
        sources = aligned(sources, asked.align, are_tables=are_tables)
    elif asked.like and any(s.side_files != sources[0].side_files for s in sources):
        sources = aligned_to(sources, asked.like)
    return sources, options, names


def _with_given_ids(source: Source, asked: Sources) -> Source:
    side_files = dict(source.side_files)
    if asked.options.feature_ids is False:
        side_files.pop("feature_ids", None)
    elif asked.ids:
        ids = asked.ids.fitted(_widths([source], FEATURES), None)
        has_names = FEATURES in source.column_names
        side_files = (
            ({} if has_names else {"feature_names": ids}) | side_files | {"feature_ids": ids}
        )
    return replace(source, side_files=side_files)


def require_room(asked: Sources, stack: Stack, folder: Location) -> None:
    """Refuse a number of rows whose ids alone would fill the disk, as a header can claim any."""
    name, n_rows = stack.sources[0].source.name, stack.n_rows
    # Shuffled ids cannot be compressed.
    least = n_rows * (n_rows.bit_length() - 1) // 8 if asked.options.shuffle else 0
    free = shutil.disk_usage(folder.path).free if folder.is_local else None
    if free is not None and least > free:
        raise InputError(
            f"{name} has {n_rows:,} rows, whose ids alone need over {least:,} bytes, and "
            f"{folder} has {free:,} free. {_CURE_FOR_ROWS} If the number is right, choose "
            "a destination with more space."
        )
    if n_rows > max(2**30, sum(input.n_bytes for input in asked.inputs)):
        logger.warning(
            "%s has %s rows, most of them empty. %s", name, f"{n_rows:,}", _CURE_FOR_ROWS
        )


def refuse_labels_all_zero(asked: Sources, stack: Stack, schema: Schema) -> None:
    """Refuse a column of zeros, which may be the only label's id, or may say no in every row."""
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


def _widths(sources: list[Source], field: str) -> list[tuple[str, int | None]]:
    return [(s.name, s.shape(field).n_columns) for s in sources if field in s.fields]


def _name(sources: list[Source]) -> str:
    return sources[0].name + (f" with {len(sources) - 1} more" if len(sources) > 1 else "")


def _refuse_idle_label_keywords(asked: Sources, sources: list[Source]) -> None:
    if asked.features.options.n_labels is not None or LABELS in asked.names:
        keyword = "label_names" if LABELS in asked.names else "n_labels"
        raise ValueError(f"{keyword} was given, but {_name(sources)} has no labels. Pass labels=.")


def _match_rows(features: list[Source], others: list[Source], options: ReadOptions) -> None:
    """Require equally many rows: file by file if the lists are equally long, else in all."""
    what = f"field {options.field!r}" if options.field else "labels"
    article = "the " if options.field else ""
    pairs = [(features, others)]
    if len(features) == len(others):
        pairs = [([ours], [theirs]) for ours, theirs in zip(features, others, strict=True)]
    for ours, theirs in pairs:
        n_rows, n_other_rows = (sum(source.n_rows for source in side) for side in (ours, theirs))
        if n_rows == n_other_rows:
            continue
        cure = f"Give {article}{what} one row for each row of features."
        if theirs[0].shape(FEATURES).n_columns == n_rows:
            cure = f"The {what} would fit if transposed: pass {options.keyword('transpose')}=True."
        elif ours[0].shape(FEATURES).n_columns == n_other_rows:
            cure = "The features would fit if transposed: pass transpose=True."
        raise InputError(
            f"{_name(ours)} has {n_rows:,} rows but {_name(theirs)} has {n_other_rows:,}. {cure}"
        )


def _refuse_other_row_names(features: Sequence[Source], others: Sequence[Source]) -> None:
    """Refuse labels, or a field's file, whose row names are the features' in another order.

    Rows match by position. Names that the features do not have say nothing about the order.
    """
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


def _side_files(
    asked: Sources, matrices: Matrices, names: Mapping[str, list[str]]
) -> dict[str, Any]:
    """Describe the columns, by `names`, or else the first source's own, or its table's columns."""
    sources = matrices[FEATURES][0]
    contents: dict[str, Any] = dict(sources[0].side_files)
    tables = [source.feature_table for source in sources if source.feature_table is not None]
    table = feature_table.agreeing_columns(tables)
    if table is not None:
        contents["feature_table"] = feature_table.to_text(table)
    for matrix, kind in (FEATURES, "feature"), (LABELS, "label"):
        (first, *_), field = matrices[matrix]
        aliases = asked.chosen.get(_keyword(matrix, "aliases"), {})
        own = _own_names(matrices, matrix)
        lists = _lists_side_by_side(first, field)
        if matrix in names:
            contents[f"{kind}_names"] = names[matrix]
        elif own:
            contents[f"{kind}_names"] = [aliases.get(name, name) for name in own]
        elif lists:
            # They give no name to each column, but another order of them must still show.
            contents[f"{kind}_mixed_names"] = checksum([aliases.get(name, name) for name in lists])
    columns = asked.features.options.columns
    if has_hash(columns):
        hashing = [_described(part, asked.chosen.get("aliases", {})) for part in parts_of(columns)]
        contents |= {"source_features": [], "feature_hashing": hashing}
    return contents


def _recipe(asked: Sources, matrices: Matrices, names: Mapping[str, list[str]]) -> dict[str, Any]:
    """Record the keywords, and what the sources showed that others might not."""
    first = matrices[FEATURES][0][0]
    recipe = {name: asked.chosen[name] for name in KEYWORDS if name in asked.chosen}
    recipe |= first.layout
    if recipe.get("format") == "10x" and first.shape(FEATURES).is_whole:
        recipe["counts"] = True
    if asked.features.names:
        recipe["format"] = DATAFRAME
    label_columns = [source.label_column for source in matrices[LABELS][0]]
    recipe["text_labels"] = any(column and column.is_text for column in label_columns)
    recipe["names_rows"] = (
        asked.inherited.names_rows if asked.inherited else "columns" not in recipe
    )
    lists = _lists_side_by_side(first, FEATURES)
    if lists:
        recipe.setdefault("columns", lists)
    if _has_vocabulary(first):
        recipe["vocabulary"] = True
    listed = _list_columns(first, asked.features.options)
    if listed:
        recipe["list_columns"] = sorted(recipe.get("aliases", {}).get(c, c) for c in listed)
    if asked.like and "columns" not in recipe and not Recipe(asked.like).has_fixed_columns:
        recipe["lists_features"] = True
    if is_table(recipe) and asked.align is None:
        for matrix in asked.names:
            own = _own_names(matrices, matrix)
            if own:  # which the user has replaced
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
    """List the table's columns that make a matrix, if several do and they give it no names."""
    reader = source.readers.get(field)
    is_several = isinstance(reader, TableMatrix) and len(reader.dense) > 1
    if reader and is_several and field not in source.column_names:
        return list(reader.columns)
    return None


def _has_vocabulary(source: Source) -> bool:
    return isinstance(source.readers.get(FEATURES), NamedMatrix)


def _list_columns(source: Source, options: ReadOptions) -> set[str]:
    """List the features' columns that hold several tokens in a cell, other than words."""
    reader = source.readers.get(FEATURES)
    readers: Sequence[Any] = [reader]
    if isinstance(reader, SideBySide | NamedMatrix):
        readers = reader.readers if isinstance(reader, SideBySide) else reader.parts
    lists = [r.list_columns for r in readers if isinstance(r, HashedMatrix | TokenReader)]
    parts = (part for part in parts_of(options.columns) if not isinstance(part, Numbers))
    return set[str]().union(*lists, *(part.names for part in parts if part.cut.separator))


def _described(part: ColumnPart, aliases: Mapping[str, str]) -> str:
    if isinstance(part, Hash):
        return str(part.under(aliases))
    return json.dumps([aliases.get(name, name) for name in part.names])
