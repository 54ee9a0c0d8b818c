"""Opens each sample with cells as rows and barcodes as their names, and compares their genes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from daskload.formats.source import ALIGN, Chunk, Format, Reading, Source, Values
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tenx import lists
from daskload.formats.text.files import SourceFile, TextRange

_HDF5_SIGNATURE = b"\x89HDF"
_BARCODES_AT_ONCE = 2**18

Genes = list[list[str]]  # each one's id and symbol
_PARALLEL_REQUESTS = 8


class _Sample(NamedTuple):
    """One sample's files: an HDF5 file alone, or a MatrixMarket file and its lists."""

    matrix: SourceFile
    genes: SourceFile | None = None
    barcodes: SourceFile | None = None
    symbols: SourceFile | None = None  # kallisto lists them apart from the ids


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    samples = list(in_parallel(_with_any_line_ends, _samples(files), _PARALLEL_REQUESTS))
    sources: list[Source] = []
    for sample, n_lines in zip(samples, _count_barcodes(samples, reading), strict=True):
        if sample.genes:
            source, genes = _open_matrix_and_lists(sample, n_lines, reading)
        else:
            source, genes = _open_hdf5(sample.matrix, reading)
        listing = sample.genes or sample.matrix
        if not sources:
            first_listing, first_genes = listing, genes
            first_side_files = _side_files(genes)  # one copy serves all samples that agree
        if genes != first_genes and not reading.options.align:
            _refuse_other_genes(first_listing, first_genes, listing, genes)
        side_files = first_side_files if genes == first_genes else _side_files(genes)
        sources.append(replace(source, side_files=side_files))
    # A sample is named by its folder, unless another is in the same one.
    is_apart = len({source.folder for source in sources}) == len({s.name for s in sources})
    return sources if is_apart else [replace(source, folder=None) for source in sources]


def recognises(file: SourceFile, head: bytes) -> bool:
    if not head.startswith(_HDF5_SIGNATURE):
        return False
    with opened(file) as root:
        return any(f"{name}/barcodes" in root for name in root)


FORMAT = Format(
    "10x",
    (),
    open_files,
    frozenset({"check_counts", "columns", "header", "align"}),
    lists.files_in,
    recognises=recognises,
    companions=lists.companions,
)


def _samples(files: Sequence[SourceFile]) -> list[_Sample]:
    """Groups the files by sample."""
    samples = []
    while files:
        is_whole = _is_hdf5(files[0])
        n_files = 1 if is_whole else lists.n_files_of([f.location.name for f in files[:4]])
        if n_files == 1 and not is_whole:
            raise InputError(
                f'format="10x" reads folders, .mtx files with their lists beside them, and .h5 '
                f"files. {files[0]} is none of them. Name the matrices alone."
            )
        samples.append(_Sample(*files[:n_files]))
        files = files[n_files:]
    return samples


def _side_files(genes: Genes) -> dict[str, list[str]]:
    return {"feature_ids": [g[0] for g in genes], "feature_names": [g[1] for g in genes]}


def _refuse_other_genes(first: SourceFile, expected: Genes, file: SourceFile, genes: Genes) -> None:
    pairs = enumerate(zip(genes, expected, strict=False), 1)
    differences = (f"gene {n} is {' '.join(a)}, not {' '.join(b)}" for n, (a, b) in pairs if a != b)
    difference = next(differences, f"it lists {len(genes):,}, not {len(expected):,}")
    raise InputError(
        f"{file} does not list the genes of {first} in the same order: {difference}. {ALIGN}"
    )


def _with_any_line_ends(sample: _Sample) -> _Sample:
    """Detects the line ends of the barcodes, before tasks read those."""
    if sample.barcodes is None:
        return sample
    return sample._replace(barcodes=sample.barcodes.with_any_line_ends())


def _as_one_range(file: SourceFile) -> list[TextRange]:
    """Gives all of a file's text as one range; or none, if it is empty."""
    return file.ranges(file.text_start(), file.stamp.n_bytes + 1)


def _count_barcodes(samples: Sequence[_Sample], reading: Reading) -> list[int]:
    """Counts the lines in each sample's list of barcodes. An HDF5 file has none."""
    ranges = [_as_one_range(sample.barcodes) if sample.barcodes else [] for sample in samples]
    tallies = iter(reading.count(lists.count_barcodes, [r for texts in ranges for r in texts]))
    return [sum(next(tallies)["lines"] for _ in texts) for texts in ranges]


def _open_matrix_and_lists(sample: _Sample, n_lines: int, reading: Reading) -> tuple[Source, Genes]:
    """Opens a MatrixMarket file with cells as rows. Its list of barcodes has `n_lines` lines."""
    assert sample.genes is not None
    assert sample.barcodes is not None
    if reading.options.columns:
        raise ValueError("columns does not apply to the 10x format, except to choose in an .h5.")
    genes = lists.gene_list(sample.genes)
    cells, style = lists.barcode_list(sample.barcodes, n_lines)
    size = mtx.read_header(sample.matrix, "format")

    header = reading.options.header
    if isinstance(header, list):
        raise ValueError("For the 10x format, header is True or False. Names are for CSV.")
    transpose = _has_genes_in_rows(size, genes, cells, header)
    n_genes, n_cells = _genes_and_cells(size, transpose)
    sizes = f"{sample.matrix} has {n_genes:,} genes and {n_cells:,} cells"
    genes_have_header = genes.has_header(n_genes, header)
    if genes_have_header is None:
        raise genes.misfit("genes", n_genes, sizes)
    cells_have_header = cells.has_header(n_cells, header)
    if cells_have_header is None:
        raise cells.misfit("barcodes", n_cells, sizes)

    found = lists.genes_in(genes, has_header=genes_have_header)
    if sample.symbols:
        symbols = lists.gene_list(sample.symbols)
        if symbols.n_lines != n_genes:
            raise symbols.misfit("genes", n_genes, sizes)
        found = [[gene[0], row[0]] for gene, row in zip(found, symbols.rows, strict=True)]

    by_cell = replace(reading, options=replace(reading.options, transpose=transpose))
    [source] = mtx.open_files([sample.matrix], by_cell)
    barcodes = [
        lists.Barcodes.of(text, cells, style, cells_have_header)
        for text in _as_one_range(sample.barcodes)
    ]
    source = replace(
        source,
        fields={**source.fields, ROW_NAME: TextType()},
        pieces=[*source.pieces, *barcodes],
        name_pieces=barcodes,
        feature_table=lists.feature_types(genes, has_header=genes_have_header),
        folder=str(sample.barcodes.location.parent),
    )
    return source, found


def _has_genes_in_rows(
    size: mtx.Header, genes: lists.NameList, cells: lists.NameList, header: bool | None
) -> bool:
    """Tells which way the matrix lies by the lists' lengths; in a tie, by its pipeline's habit."""

    def count_misfits(genes_in_rows: bool) -> int:
        n_genes, n_cells = _genes_and_cells(size, genes_in_rows)
        return [genes.has_header(n_genes, header), cells.has_header(n_cells, header)].count(None)

    usual = not lists.has_cells_in_rows(genes.file.location)
    return min(usual, not usual, key=count_misfits)


def _genes_and_cells(size: mtx.Header, genes_in_rows: bool) -> tuple[int, int]:
    return (size.n_rows, size.n_columns) if genes_in_rows else (size.n_columns, size.n_rows)


def _is_hdf5(file: SourceFile) -> bool:
    return file.head().startswith(_HDF5_SIGNATURE)


def _matrix_groups(root: Any) -> list[str]:
    return [name for name in root if f"{name}/barcodes" in root and f"{name}/indptr" in root]


def _open_hdf5(file: SourceFile, reading: Reading) -> tuple[Source, Genes]:
    """Opens Cell Ranger's `.h5`. It holds genes by cells in CSC, which is cells by genes in CSR.

    Since version 3 it has one group, `matrix`. Before, it had a group for each genome.
    """
    with opened(file) as root:
        name = _chosen_group(file, _matrix_groups(root), names_in(reading.options.columns or ()))
        group = root[name]
        n_genes, n_cells = map(int, group["shape"][:])
        keys = ("features/id", "features/name") if "features" in group else ("genes", "gene_names")
        ids, symbols = (StoredColumn(group[key]).texts() for key in keys)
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
        _Hdf5Barcodes(file, f"{name}/barcodes", s) for s in chunks_of(n_cells, _BARCODES_AT_ONCE)
    ]
    source = Source(
        str(file),
        n_cells,
        {FEATURES: shape, ROW_NAME: TextType()},
        pieces,
        feature_table=pa.table(columns) if columns else None,
    )
    return source, [list(gene) for gene in zip(ids, symbols, strict=True)]


def _chosen_group(file: SourceFile, groups: list[str], asked: list[str]) -> str:
    if not groups:
        raise InputError(
            f"{file} holds no matrix of counts, as Cell Ranger saves it. Name its "
            "filtered_feature_bc_matrix.h5, or the raw one."
        )
    chosen = asked or groups
    if len(chosen) != 1 or chosen[0] not in groups:
        raise InputError(
            f"{file} holds a matrix for each of: {', '.join(groups)}. Choose one, as in "
            f"columns={groups[0]!r}."
        )
    return chosen[0]


@dataclass(frozen=True, slots=True)
class _Hdf5Barcodes:
    """The piece that reads some of an HDF5 file's barcodes."""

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
