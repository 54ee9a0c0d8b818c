"""Finds genes' names and ids in `var`, wherever CELLxGENE, Cell Ranger and scanpy keep them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.core.categories import as_strings
from daskload.core.errors import InputError
from daskload.formats.tables.matrices import is_text

ID_COLUMNS = ("gene_ids", "gene_id", "feature_id")
NAME_COLUMNS = ("feature_name", "gene_symbols", "gene_name")

_MOST_GENES = 100_000  # that any annotation lists
_MADE_UNIQUE = re.compile(r"[-._]\d+$")  # as anndata and Seurat tell repeated names apart


class Genes(NamedTuple):
    names: list[str]
    ids: list[str] | None  # empty for a gene whose id is not known


def genes_of(
    source: str, index: list[str], var: pa.Table | None, id_column: str | bool | None = None
) -> Genes:
    """`id_column` is the keyword feature_ids: a column, False for no ids, or None to look."""
    symbols = _first_column(var, NAME_COLUMNS)
    names, ids = index, None
    if symbols and not _are_same_names(index, symbols):  # so the index holds the ids
        names = [symbol or id for symbol, id in zip(symbols, index, strict=True)]
        ids = None if _are_row_numbers(index) else index
    if id_column is None:
        return Genes(names, _first_column(var, ID_COLUMNS) or ids)
    if not isinstance(id_column, str):
        return Genes(names, None)
    columns = [] if var is None else var.column_names
    if var is None or id_column not in columns:
        raise InputError(
            f"{source} has no column {id_column!r} in var. Give feature_ids= one of {columns}, or "
            "a list with an id for each gene."
        )
    return Genes(names, _texts(source, var, id_column))


def inherited_id_column(recipe: Mapping[str, Any], columns: Sequence[str]) -> str | None:
    """Gives the column that another study's ids came from, if this one has it too."""
    column = recipe.get("feature_ids")
    return column if isinstance(column, str) and column in columns else None


def _first_column(var: pa.Table | None, wanted: Sequence[str]) -> list[str] | None:
    """Reads the first of these columns that holds text, and more than one placeholder."""
    for name in wanted:
        if var is not None and name in var.column_names and is_text(var[name].type):
            texts = _texts("", var, name)
            if len(set(texts) - {""}) >= min(len(texts), 2):
                return texts
    return None


def _texts(source: str, var: pa.Table, column: str) -> list[str]:
    try:
        texts = as_strings(var[column].combine_chunks()).fill_null("").to_pylist()
    except pa.ArrowException:
        raise InputError(
            f"{source}: the column {column!r} of var holds {var[column].type}, and ids are text or "
            "integers. Give feature_ids= another column."
        ) from None
    # pandas spells a missing value so, once a column has been made text.
    return ["" if text in ("nan", "None", "NA") else text for text in texts]


def _are_row_numbers(index: list[str]) -> bool:
    """Tells pandas' default index, also after genes were dropped, from ids such as Entrez's."""
    if not all(map(str.isdecimal, index)):
        return False
    numbers = list(map(int, index))
    return numbers == sorted(numbers) and numbers[-1] < _MOST_GENES


def _are_same_names(index: list[str], symbols: list[str]) -> bool:
    """Tells whether the index is mostly these symbols, perhaps made unique."""
    known = [(own, symbol) for own, symbol in zip(index, symbols, strict=True) if symbol]
    n_same = sum(symbol in (own, _MADE_UNIQUE.sub("", own)) for own, symbol in known)
    return 2 * n_same > len(known)
