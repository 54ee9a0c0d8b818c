"""10x Genomics folders: a genes-by-cells MatrixMarket file, with lists of genes and barcodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskload.segments.builtin import FEATURES, ROW_NAME
from daskload.sources.formats.mtx import reader as mtx
from daskload.sources.interface import Chunk, Format, Reading, Source, Tally, Values
from daskload.sources.text.files import SourceFile, TextRange
from daskload.storage.location import Location
from daskload.support.errors import InputError
from daskload.table.arrow import large_strings
from daskload.table.schema import TextType

# Archives such as GEO put a sample's name before each of these.
_ENDINGS = (("matrix.mtx",), ("features.tsv", "genes.tsv"), ("barcodes.tsv",))
_MAX_BARCODE_BYTES = 1024


def files_in(folder: Location) -> list[Location]:
    names = sorted(name for name in folder.names() if not name.startswith("."))
    stems = {name.removesuffix(".gz"): name for name in reversed(names)}  # unpacked ones first
    found = [[stems[stem] for stem in stems if stem.endswith(endings)] for endings in _ENDINGS]
    if not found[0]:
        return []
    for matches, endings in zip(found, _ENDINGS, strict=True):
        if len(matches) != 1:
            raise InputError(
                f"{folder} holds {len(matches)} files named like {' or '.join(endings)}, and a "
                "10x folder has one. Give each sample a complete folder of its own, or name the "
                ".mtx file and pass transpose=True."
            )
    return [folder / matches[0] for matches in found]


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    matrices, genes, barcodes = files[0::3], files[1::3], files[2::3]
    if len(files) % 3 or not all("barcodes" in file.location.name for file in barcodes):
        raise InputError(f'format="10x" reads folders, and {files[0]} is a file. Name its folder.')
    by_cell = replace(reading, options=replace(reading.options, transpose=True))
    first_genes, sources = _read_genes(genes[0]), []
    for matrix, gene_file, names in zip(
        mtx.open_files(matrices, by_cell), genes, barcodes, strict=True
    ):
        own_genes = _read_genes(gene_file)
        _require_same_genes(genes[0], first_genes, gene_file, own_genes)
        if len(own_genes) != (n_genes := matrix.shape(FEATURES).n_columns):
            raise InputError(
                f"{gene_file} lists {len(own_genes):,} genes, but {matrix.name} has {n_genes:,} "
                "rows. Use the three files of one run, without header lines."
            )
        whole = names.ranges(names.text_start(), names.stamp.n_bytes + 1)
        sources.append(
            replace(
                matrix,
                fields={**matrix.fields, ROW_NAME: TextType()},
                pieces=[*matrix.pieces, *(_Barcodes(text, matrix.n_rows) for text in whole)],
                folder=str(names.location.parent),
                check=partial(_check, matrix, names),
                side_files={
                    "feature_ids": [gene[0] for gene in first_genes],
                    "feature_names": [gene[-1] for gene in first_genes],
                },
            )
        )
    return sources


FORMAT = Format("10x", (), open_files, frozenset({"check_counts"}), files_in)


def _read_genes(file: SourceFile) -> list[list[str]]:
    """Each gene's id, and its symbol if it has one."""
    lines = (line for line in file.lines() if line.text.strip())
    return [_decoded(file, line.start, line.text).strip().split("\t")[:2] for line in lines]


def _decoded(file: SourceFile, start: int, text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        line_start = text.rfind(b"\n", 0, error.start) + 1
        line = text[line_start:].partition(b"\n")[0]
        raise file.error(start + line_start, line, "That is not UTF-8. Save it as UTF-8.") from None


def _require_same_genes(
    first: SourceFile, expected: list[list[str]], file: SourceFile, genes: list[list[str]]
) -> None:
    if genes != expected:
        pairs = enumerate(zip(genes, expected, strict=False), 1)
        differences = (
            f"gene {n} is {' '.join(a)}, not {' '.join(b)}" for n, (a, b) in pairs if a != b
        )
        difference = next(differences, f"it lists {len(genes):,}, not {len(expected):,}")
        raise InputError(
            f"{file} does not list the genes of {first} in the same order: {difference}. Count "
            "all samples against one reference, or convert them apart."
        )


@dataclass(frozen=True, slots=True)
class _Barcodes:
    range: TextRange
    n_cells: int

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        file, n_read = self.range.file, 0
        for chunk in self.range.chunks():
            text = chunk.data.tobytes()
            _decoded(file, chunk.start, text)
            names = list(filter(None, map(bytes.strip, text.splitlines())))
            if b"\0" in text or max(map(len, names), default=0) > _MAX_BARCODE_BYTES:
                raise InputError(
                    f"{file} is not a list of barcodes: text of up to {_MAX_BARCODE_BYTES} bytes "
                    "on each line. Check the file."
                )
            kept = names[: max(self.n_cells - n_read, 0)]
            values = Values(np.arange(n_read, n_read + len(kept)), large_strings(kept))
            n_read += len(names)
            yield Chunk({ROW_NAME: values}, chunk.done, {"barcodes": len(names)})


def _check(matrix: Source, barcodes: SourceFile, tally: Tally) -> None:
    if matrix.check:
        matrix.check(tally)
    if tally["barcodes"] != matrix.n_rows:
        raise InputError(
            f"{barcodes} lists {tally['barcodes']:,} barcodes, but {matrix.name} has "
            f"{matrix.n_rows:,} cells. Use the three files of one run, without header lines."
        )
