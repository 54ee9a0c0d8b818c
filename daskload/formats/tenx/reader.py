"""Joins each sample's matrix to its lists, with cells as rows, and compares their genes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import chunks_of
from daskload.core.builtin_fields import FEATURES, ROW_NAME
from daskload.core.errors import InputError
from daskload.core.schema import TextType
from daskload.core.threads import in_parallel
from daskload.formats.arrays import ENTRY_BYTES
from daskload.formats.containers.arrays import StoredColumn, StoredMatrix
from daskload.formats.containers.opening import opened
from daskload.formats.mtx import reader as mtx
from daskload.formats.mtx.reader import read_header
from daskload.formats.source import ALIGN, Chunk, Format, Reading, Source, Values
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tenx import lists
from daskload.formats.tenx import lists as pairing
from daskload.formats.text.files import SourceFile

# Cell Ranger's `.h5`: genes by cells in CSC, which is cells by genes in CSR.
#
# Since version 3 it has one group, `matrix`. Before, it had a group for each genome.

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


Genes = list[list[str]]  # each one's id and symbol
_PARALLEL_REQUESTS = 8


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    samples = list(in_parallel(_with_any_line_ends, _samples(files), _PARALLEL_REQUESTS))
    barcodes = [s[2].ranges(s[2].text_start(), s[2].stamp.n_bytes + 1) for s in samples if s[2:]]
    counts = iter(reading.count(lists.count_barcodes, [r for ranges in barcodes for r in ranges]))
    n_lines = iter([sum(next(counts)["lines"] for _ in ranges) for ranges in barcodes])
    sources, expected = [], None
    for sample in samples:
        source, genes = (
            _open_lists(sample, next(n_lines), reading)
            if sample[1:]
            else open_file(sample[0], reading)
        )
        listing = sample[1 if sample[1:] else 0]
        expected = expected or (listing, genes, _side_files(genes))
        if genes != expected[1] and not reading.options.align:
            _refuse_other_genes(*expected[:2], listing, genes)
        side_files = expected[2] if genes == expected[1] else _side_files(genes)
        sources.append(replace(source, side_files=side_files))
    # A sample goes by its folder, unless it shares that with another.
    is_apart = len({source.folder for source in sources}) == len({s.name for s in sources})
    return sources if is_apart else [replace(source, folder=None) for source in sources]


def recognises(file: SourceFile, head: bytes) -> bool:
    if not head.startswith(b"\x89HDF"):
        return False
    with opened(file) as root:
        return any(f"{name}/barcodes" in root for name in root)


FORMAT = Format(
    "10x",
    (),
    open_files,
    frozenset({"check_counts", "columns", "header", "align"}),
    pairing.files_in,
    recognises=recognises,
    companions=pairing.companions,
)


def _samples(files: Sequence[SourceFile]) -> list[Sequence[SourceFile]]:
    samples = []
    while files:
        is_whole = is_hdf5(files[0])
        n_files = 1 if is_whole else pairing.n_files_of([f.location.name for f in files[:4]])
        if n_files == 1 and not is_whole:
            raise InputError(
                f'format="10x" reads folders, .mtx files with their lists beside them, and .h5 '
                f"files. {files[0]} is none of them. Name the matrices alone."
            )
        samples.append(files[:n_files])
        files = files[n_files:]
    return samples


def _with_any_line_ends(sample: Sequence[SourceFile]) -> list[SourceFile]:
    """For the barcodes, which tasks read."""
    return [file.with_any_line_ends() if n == 2 else file for n, file in enumerate(sample)]


def _open_lists(
    files: Sequence[SourceFile], n_lines: int, reading: Reading
) -> tuple[Source, Genes]:
    matrix, gene_file, barcode_file, *symbol_files = files
    if reading.options.columns:
        raise ValueError("columns does not apply to the 10x format, except to choose in an .h5.")
    genes, header = lists.gene_list(gene_file), reading.options.header
    cells, style = lists.barcode_list(barcode_file, n_lines)
    size = read_header(matrix, "format")
    # The lists' lengths tell which way the matrix lies. Where they cannot, its pipeline does.
    ways = [(True, size.n_rows, size.n_columns), (False, size.n_columns, size.n_rows)]
    ways = ways[:: -1 if pairing.has_cells_in_rows(gene_file.location) else 1]
    fits = [(genes.has_header(g, header), cells.has_header(c, header)) for _, g, c in ways]
    best = min((0, 1), key=lambda way: fits[way].count(None))
    (transpose, n_genes, n_cells), (genes_header, cells_header) = ways[best], fits[best]
    sizes = f"{matrix} has {n_genes:,} genes and {n_cells:,} cells"
    if genes_header is None:
        raise genes.misfit("genes", n_genes, sizes)
    if cells_header is None:
        raise cells.misfit("barcodes", n_cells, sizes)
    found = lists.genes_in(genes, has_header=genes_header)
    for symbols in map(lists.gene_list, symbol_files):
        if symbols.n_lines != n_genes:
            raise symbols.misfit("genes", n_genes, sizes)
        found = [[gene[0], row[0]] for gene, row in zip(found, symbols.rows, strict=True)]
    by_cell = replace(reading, options=replace(reading.options, transpose=transpose))
    [source] = mtx.open_files([matrix], by_cell)
    whole = barcode_file.ranges(barcode_file.text_start(), barcode_file.stamp.n_bytes + 1)
    barcodes = [lists.Barcodes.of(text, cells, style, cells_header) for text in whole]
    return replace(
        source,
        fields={**source.fields, ROW_NAME: TextType()},
        pieces=[*source.pieces, *barcodes],
        name_pieces=barcodes,
        feature_table=lists.feature_types(genes, has_header=genes_header),
        folder=str(barcode_file.location.parent),
    ), found


def _side_files(genes: Genes) -> dict[str, list[str]]:
    return {"feature_ids": [g[0] for g in genes], "feature_names": [g[1] for g in genes]}


def _refuse_other_genes(first: SourceFile, expected: Genes, file: SourceFile, genes: Genes) -> None:
    pairs = enumerate(zip(genes, expected, strict=False), 1)
    differences = (f"gene {n} is {' '.join(a)}, not {' '.join(b)}" for n, (a, b) in pairs if a != b)
    difference = next(differences, f"it lists {len(genes):,}, not {len(expected):,}")
    raise InputError(
        f"{file} does not list the genes of {first} in the same order: {difference}. {ALIGN}"
    )
