"""For `like=`: fills in the keywords that the user has left out, from the other's recipe."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from daskload.jobs.convert.options import SourceOptions
from daskload.jobs.inputs import Input
from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.column_choice import names_in, plain
from daskload.sources.fields.spec import FieldSpec
from daskload.sources.interface import Inherited
from daskload.sources.recipe import DATAFRAME, Recipe, is_table
from daskload.support.errors import InputError

_OF_ONE_FORMAT = ("transpose", "feature_base", "header", "delimiter", "decimal")


def find_like(find: Callable[[str | None], Input], given: str | None, own: str | None) -> Input:
    """Finds files in the format that they show; or, failing that, in the recipe's own."""
    if given is not None or own in (None, DATAFRAME):
        return find(given)
    try:
        found = find(None)
    except InputError:
        return find(own)
    # Any text passes for ids, and a 10x matrix for a plain one.
    is_vague = _format_of(found) == "ids" or (_format_of(found), own) == ("mtx", "10x")
    if is_vague and _format_of(found) != own:
        with suppress(InputError):
            return find(own)
    return found


def with_recipe(
    recipe: Recipe,
    asked: SourceOptions,
    given: list[FieldSpec],
    features: Input,
    labels: Input | None,
) -> tuple[SourceOptions, list[FieldSpec], Inherited]:
    """Fills in the keywords that the user has left out, where they apply to these sources."""
    target, format = recipe.meaning, _format_of(features)
    found: dict[str, Any] = {"dtype": target.schema.matrix(FEATURES).dtype}
    if format == recipe.get("format"):
        found |= {name: recipe.get(name) for name in _OF_ONE_FORMAT}
    if format == "svmlight":  # whose files may state their own
        found.pop("feature_base", None)
    if labels is not None and _format_of(labels) == recipe.get("label_format"):
        found["transpose_labels"] = recipe.get("transpose_labels")
    if features.files and recipe.get("file_field") not in [spec.name for spec in given]:
        found["file_field"] = recipe.get("file_field")
    holder = labels or features
    if ("feature_base" if labels else "label_base") in holder.keywords:
        found["label_base"] = recipe.get("label_base")
    # Other widths are left open, since an id past them is only unseen.
    is_yes_or_no = target.labels.n_columns == 1 and not recipe.has_text_labels
    is_yes_or_no &= "indices" not in (recipe.get("label_columns") or ())
    if is_yes_or_no or recipe.get("n_labels") == 0:
        found["n_labels"] = target.labels.n_columns
    found = {name: value for name, value in found.items() if getattr(asked, name) is None}
    filled = replace(asked, **found)

    inherited, own_columns = set[str](), recipe.get("columns")
    if is_table({"format": format, "transpose": filled.transpose}):
        if not target.recipe and asked.columns is None:
            raise InputError(
                f"{target.name} is a copy from an earlier release, and does not record which "
                "columns of a table it was made from. Pass the dataset that it was copied from as "
                "like=, or give columns= and label_columns= too."
            )
        columns, aliases = recipe.columns(plain(asked.columns))
        filled = replace(filled, columns=columns, aliases=aliases or None)
        inherited |= {FEATURES} if asked.columns is None and recipe.has_fixed_columns else set()
    elif asked.columns is None and _shares_matrix_names(recipe, features):
        filled = replace(filled, columns=own_columns)
    has_label_columns = ("columns" if labels else "label_columns") in holder.keywords
    if has_label_columns and not (filled.transpose and labels is None):
        columns, aliases = recipe.label_columns(plain(asked.label_columns))
        filled = replace(filled, label_columns=columns, label_aliases=aliases or None)
    if asked.label_columns is None and labels is None and LABELS in target.schema:
        inherited.add(LABELS)

    fields, named = recipe.fields(given), {spec.name for spec in given}
    if "fields" not in features.keywords or filled.transpose:
        fields = [spec for spec in fields if spec.name in named]
    fields = [spec for spec in fields if spec.name in named or spec.name != filled.file_field]
    is_renumbered = bool(own_columns and asked.columns)
    is_renumbered &= set(names_in(own_columns or ())) != set(names_in(filled.columns or ()))
    names_rows = bool(recipe.get("names_rows")) or (own_columns is None and asked.columns is None)
    inherited |= {spec.name for spec in fields} - named
    return filled, fields, Inherited(recipe, frozenset(inherited), is_renumbered, names_rows)


def _format_of(input: Input) -> str | None:
    return input.format.name if input.format else None


def _shares_matrix_names(recipe: Recipe, features: Input) -> bool:
    """Whether the recipe's `columns` can choose a matrix in this source, as in its own."""
    format = _format_of(features)
    if format == "10x" and not features.files[0].location.name.endswith(".h5"):
        return False
    return format == recipe.get("format") and format in ("anndata", "10x")
