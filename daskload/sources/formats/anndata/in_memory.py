"""An AnnData in memory, with its parts under the paths that they have in a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from daskload.segments.axis import Axis
from daskload.sources.fields.memory import MemoryTable
from daskload.sources.formats.anndata.layout import ID_COLUMNS, gene_ids
from daskload.support.errors import InputError


def is_anndata(value: Any) -> bool:
    return type(value) is not list and hasattr(value, "obs_names") and hasattr(value, "var_names")


class Cells:
    def __init__(self, anndata: Any) -> None:
        self._data = anndata.to_memory() if anndata.isbacked else anndata
        self.n_rows, self.obs_columns = anndata.n_obs, list(anndata.obs.columns)

    def features(self, path: str) -> tuple[Any, Axis]:
        """The matrix at this path, and what its columns are."""
        matrix = self._at(path)
        if matrix is None:
            raise InputError(
                f"The AnnData has no {path!r}, from which the training data's features came. Put "
                "the same kind of values there."
            )
        if path.startswith("obsm/"):
            return matrix, Axis(matrix.shape[1])
        var = self._data.raw.var if path == "raw/X" else self._data.var
        table = MemoryTable({name: var[name].to_numpy() for name in ID_COLUMNS if name in var})
        ids = gene_ids(pa.table({name: table.arrow(name) for name in table.columns}))
        return matrix, Axis(len(var), list(map(str, var.index)), ids)

    def sparse(self, path: str) -> Any:
        """None unless a sparse matrix lies there."""
        found = self._at(path)
        return found if hasattr(found, "tocsr") else None

    def table(self, paths: Sequence[str]) -> MemoryTable:
        """Those of these columns and dense arrays that it has."""
        found = {path: self._at(path) for path in paths if self.sparse(path) is None}
        # Its own index would be compared with the others', and is the same in all.
        table = MemoryTable({p: getattr(a, "values", a) for p, a in found.items() if a is not None})
        table.n_rows = self.n_rows
        return table

    def _at(self, path: str) -> Any:
        data, (group, _, name) = self._data, path.partition("/")
        if path in self.obs_columns or (group == "obs" and name in self.obs_columns):
            return data.obs[path if path in self.obs_columns else name]
        if path == "X" or (path == "raw/X" and data.raw is not None):
            return data.X if path == "X" else data.raw.X
        return getattr(data, group).get(name) if group in ("layers", "obsm") else None
