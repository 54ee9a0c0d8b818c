"""Finds the matrices and columns of AnnData, in memory or as any version since 0.5 wrote it.

|        | A table             | Its categories          | A sparse matrix's marks |
| to 0.6 | an array of records | uns/<column>_categories | h5sparse_format         |
| 0.7    | a group of columns  | named by an attribute   | encoding-type           |
| 0.8 on | the same            | a group with the codes  | the same                |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from daskload.core.counts import are_counts
from daskload.core.errors import InputError
from daskload.core.meaning import Axis
from daskload.formats.anndata.genes import ID_COLUMNS, NAME_COLUMNS, genes_of, inherited_id_column
from daskload.formats.containers.arrays import StoredColumn, StoredMatrix
from daskload.formats.tables.in_memory import MemoryTable
from daskload.formats.text.files import SourceFile

_N_SAMPLED = 4096  # values of a sparse matrix
_N_SAMPLED_ROWS = 4  # of a dense one


def find_matrix(file: SourceFile, root: Any, path: str) -> StoredMatrix | None:
    path = _spelled(root, path)
    node = _node(root, path)
    if node is None:
        return None
    if hasattr(node, "dtype"):
        return None if node.dtype.names else StoredMatrix(file, path, "dense", tuple(node.shape))
    layout = _text(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format", "")))[:3]
    if layout not in ("csr", "csc"):
        return None
    shape = node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]
    return StoredMatrix(file, path, layout, tuple(map(int, shape)))


def table_columns(root: Any, path: str) -> tuple[str, list[str]] | None:
    """Returns the names of a table's index and columns, or None if no table lies there."""
    node = _node(root, _spelled(root, path))
    names = getattr(getattr(node, "dtype", None), "names", None)
    if names:
        return names[0], list(names[1:])
    if node is None or "_index" not in node.attrs:
        return None
    return _text(node.attrs["_index"]), [_text(name) for name in node.attrs["column-order"]]


def find_column(root: Any, path: str) -> StoredColumn | None:
    """Finds a table's column or a dense array, such as `obs/age` or `obsm/X_pca`."""
    steps = path.split("/", 2 if path.startswith("raw/") else 1)
    table = _spelled(root, "/".join(steps[:-1]))
    name = steps[-1]
    records = _node(root, table) if table else None
    if hasattr(records, "dtype"):
        return _member(root, records, name, "raw.cat" if table == "raw.var" else "uns")
    path = _spelled(root, path)
    node = _node(root, path)
    if node is None:
        return None
    if hasattr(node, "dtype"):
        link = node.attrs.get("categories")
        if link is None:
            return StoredColumn(node)
        # HDF5 has references, and Zarr a path from the table.
        is_path = isinstance(link, str)
        names = root[f"{path.rpartition('/')[0]}/{link}"] if is_path else node.file[link]
        is_ordered = bool(names.attrs.get("ordered", False))
        return StoredColumn(node, categories=StoredColumn(names), is_ordered=is_ordered)
    if "codes" in node and "categories" in node and "_index" not in node.attrs:
        categories = find_column(root, f"{path}/categories")
        is_ordered = bool(node.attrs.get("ordered", False))
        return StoredColumn(node["codes"], categories=categories, is_ordered=is_ordered)
    if "values" in node and "mask" in node and "_index" not in node.attrs:
        return StoredColumn(node["values"], mask=node["mask"])
    return None


def index_names(root: Any, path: str) -> list[str]:
    """Reads a table's index, such as the genes in `var`. Empty if there is none."""
    table = table_columns(root, path)
    index = find_column(root, f"{path}/{table[0]}") if table else None
    return index.texts() if index else []


def read_table(root: Any, path: str) -> pa.Table | None:
    """Reads the columns of a table that Arrow can hold, without its index. None if none."""
    _, names = table_columns(root, path) or ("", [])
    columns = {}
    for name in names:
        column = find_column(root, f"{path}/{name}")
        if column and len(column.shape) == 1:
            with suppress(pa.ArrowException):
                columns[name] = column.read()
    return pa.table(columns) if columns else None


def holds_counts(root: Any, matrix: StoredMatrix) -> bool | None:
    """Judges by the first values, as `are_counts` does."""
    node = matrix.node(root)
    return are_counts(
        node[:_N_SAMPLED_ROWS] if matrix.layout == "dense" else node["data"][:_N_SAMPLED]
    )


def names_in_group(root: Any, group: str) -> list[str]:
    """Lists the paths of what `obsm` or `layers` holds."""
    node = _node(root, group)
    if node is None:
        return []
    names = (node.dtype.names or ()) if hasattr(node, "dtype") else node
    return [f"{group}/{name}" for name in sorted(names)]


def is_anndata(value: Any) -> bool:
    return type(value) is not list and hasattr(value, "obs_names") and hasattr(value, "var_names")


class InMemoryAnnData:
    """An AnnData object, whose contents are found by the paths that they have in a file."""

    def __init__(self, anndata: Any) -> None:
        self._data = anndata.to_memory() if anndata.isbacked else anndata
        self.n_rows = anndata.n_obs
        self.obs_columns = list(anndata.obs.columns)

    def features(self, path: str, recipe: Mapping[str, Any]) -> tuple[Any, Axis]:
        """Returns the matrix at this path, and what its columns are, as a recipe reads them."""
        matrix = self._at(path)
        if matrix is None:
            raise InputError(
                f"The AnnData has no {path!r}, from which the training data's features came. Put "
                "the same kind of values there."
            )
        if path.startswith("obsm/"):
            return matrix, Axis(matrix.shape[1])
        values = matrix.data[:_N_SAMPLED] if hasattr(matrix, "tocsr") else matrix[:_N_SAMPLED_ROWS]
        kinds = {True: "whole counts", False: "fractions, as if it were normalised"}
        found, known = are_counts(values), recipe.get("counts")
        if found in kinds and known in kinds and found != known:
            raise InputError(
                f"The AnnData's {path!r} holds {kinds[found]}, and the training data's held "
                f"{kinds[known]}. Put the same kind of values there; round any corrected counts."
            )
        var = self._data.raw.var if path == "raw/X" else self._data.var
        id_column = inherited_id_column(recipe, list(var.columns))
        wanted = [name for name in (*ID_COLUMNS, *NAME_COLUMNS, id_column) if name in var.columns]
        table = MemoryTable({name: var[name].to_numpy() for name in wanted})
        columns = pa.table({name: table.arrow(name) for name in table.columns})
        genes = genes_of("The AnnData", list(map(str, var.index)), columns, id_column)
        return matrix, Axis(len(var), genes.names, genes.ids)

    def sparse(self, path: str) -> Any:
        """Returns the sparse matrix at this path, or None."""
        found = self._at(path)
        return found if hasattr(found, "tocsr") else None

    def table(self, paths: Sequence[str]) -> MemoryTable:
        """Makes a table of those of these columns and dense arrays that it has."""
        found = {path: self._at(path) for path in paths if self.sparse(path) is None}
        # Its own index would be compared with the others', and is the same in all.
        table = MemoryTable({p: getattr(a, "values", a) for p, a in found.items() if a is not None})
        table.n_rows = self.n_rows
        return table

    def _at(self, path: str) -> Any:
        data = self._data
        group, _, name = path.partition("/")
        if path in self.obs_columns:
            return data.obs[path]
        if group == "obs" and name in self.obs_columns:
            return data.obs[name]
        if path == "X":
            return data.X
        if path == "raw/X" and data.raw is not None:
            return data.raw.X
        return getattr(data, group).get(name) if group in ("layers", "obsm") else None


def _member(root: Any, records: Any, name: str, holder: str) -> StoredColumn | None:
    """Finds a column in an array of records, with its categories under `holder`."""
    if name not in (records.dtype.names or ()):
        return None
    column = StoredColumn(records, name)
    texts = _node(root, f"{holder}/{name}_categories")
    if texts is None or column.dtype.kind != "i" or len(column.shape) != 1:
        return column
    # obs and var share these lists, so one may be meant for the other's column of that name.
    categories = StoredColumn(texts)
    are_codes = records[:][name].max(initial=-1) < len(categories.read())
    return column._replace(categories=categories) if are_codes else column


def _spelled(root: Any, path: str) -> str:
    """Spells a path as the file does: old versions wrote `raw.X` for `raw/X`."""
    is_old = path.startswith("raw/") and "raw" not in root
    return path.replace("/", ".", 1) if is_old else path


def _node(root: Any, path: str) -> Any:
    node = root
    for step in path.split("/"):
        if step in ("", ".", "..") or node is None or hasattr(node, "dtype"):
            return None
        node = node.get(step)
    return node


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
