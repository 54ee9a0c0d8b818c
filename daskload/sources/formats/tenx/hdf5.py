"""Cell Ranger's `.h5`: genes by cells in CSC, which is cells by genes in CSR.

Since version 3 it has one group, `matrix`. Before, it had a group for each genome.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.segments.builtin import FEATURES, ROW_NAME
from daskload.sources.column_choice import names_in
from daskload.sources.formats.arrays import ENTRY_BYTES
from daskload.sources.interface import Chunk, Reading, Source, Values
from daskload.sources.stores.columns import StoredColumn
from daskload.sources.stores.matrices import StoredMatrix
from daskload.sources.stores.opening import opened
from daskload.sources.text.files import SourceFile
from daskload.support.arrays import chunks_of
from daskload.support.errors import InputError
from daskload.table.schema import TextType

_BARCODES_AT_ONCE = 2**18


def is_hdf5(file: SourceFile) -> bool:
    return file.head().startswith(b"\x89HDF")


def matrix_groups(root: Any) -> list[str]:
    return [name for name in root if f"{name}/barcodes" in root and f"{name}/indptr" in root]


def open_file(file: SourceFile, reading: Reading) -> tuple[Source, list[list[str]]]:
    """Also returns each gene's id and symbol."""
    with opened(file) as root:
        name = _chosen(file, matrix_groups(root), names_in(reading.options.columns or ()))
        group = root[name]
        n_genes, n_cells = map(int, group["shape"][:])
        lists = ("features/id", "features/name") if "features" in group else ("genes", "gene_names")
        ids, symbols = (StoredColumn(group[path]).texts() for path in lists)
        if (len(ids), len(symbols), len(group["barcodes"])) != (n_genes, n_genes, n_cells):
            raise InputError(
                f"{file} names {len(ids):,} genes and {len(group['barcodes']):,} cells, but its "
                f"matrix has {n_genes:,} and {n_cells:,}. Fetch or write it again."
            )
        paths = {name: f"features/{name}" for name in ("feature_type", "genome")}
        columns = {
            n: StoredColumn(group[path]).read() for n, path in paths.items() if path in group
        }
        matrix = StoredMatrix(file, name, "csr", (n_cells, n_genes))
        _, shape, pieces = matrix.open(root, FEATURES, reading.options, reading.range_bytes)
    pieces += [
        _Barcodes(file, f"{name}/barcodes", s) for s in chunks_of(n_cells, _BARCODES_AT_ONCE)
    ]
    source = Source(
        str(file),
        n_cells,
        {FEATURES: shape, ROW_NAME: TextType()},
        pieces,
        feature_table=pa.table(columns) if columns else None,
    )
    return source, [list(gene) for gene in zip(ids, symbols, strict=True)]


def _chosen(file: SourceFile, groups: list[str], asked: list[str]) -> str:
    if not groups:
        raise InputError(
            f"{file} holds no matrix of counts, as Cell Ranger saves it. Name its "
            "filtered_feature_bc_matrix.h5, or the raw one."
        )
    if len(chosen := asked or groups) != 1 or chosen[0] not in groups:
        raise InputError(
            f"{file} holds a matrix for each of: {', '.join(groups)}. Choose one, as in "
            f"columns={groups[0]!r}."
        )
    return chosen[0]


@dataclass(frozen=True, slots=True)
class _Barcodes:
    file: SourceFile
    path: str
    span: slice

    @property
    def n_bytes(self) -> int:
        return ENTRY_BYTES * int(self.span.stop - self.span.start)

    def read(self) -> Iterator[Chunk]:
        with opened(self.file) as root:
            names = StoredColumn(root[self.path]).read(self.span)
        yield Chunk({ROW_NAME: Values(np.arange(self.span.start, self.span.stop), names)}, 1)
