"""The lists of genes and of barcodes: whether each has a header, and which column has the names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import ROW_NAME
from daskload.core.errors import InputError
from daskload.core.rows import large_strings
from daskload.formats.source import Chunk, Tally, Values
from daskload.formats.text import cells
from daskload.formats.text.files import SourceFile, TextChunk, TextRange
from daskload.formats.text.name_lists import (
    OPEN_QUOTE,
    ListStyle,
    counts_rows,
    decoded,
    looks_like_header,
    read_rows,
    split_lines,
)
from daskload.storage.location import Location

_MAX_BARCODE_BYTES = 1024
_SYMBOL = re.compile(r"symbol|^sym$|(^|gene|feature|short|external).?names?$", re.IGNORECASE)
_BARCODE = re.compile(
    r"barcode|^(bc|cb|cells?(.?(id|name)s?)?|index)(?![a-z_])|^bc_", re.IGNORECASE
)
_ID = re.compile(r"(\b|_|gene)ids?$|ensembl|accession", re.IGNORECASE)
_ENSEMBL = re.compile(r"ENS[A-Z]+\d{6}")
_UNNAMED = re.compile(r"v?\d|x?", re.IGNORECASE)
_FEATURE_TYPE = re.compile(r"(Gene|Protein) Expression|\w+( Guide)? Capture|Peaks|Custom")
# What a second column holds when it is not the symbols.
_NOT_A_SYMBOL = re.compile(rf"{_FEATURE_TYPE.pattern}|true|false|{cells.NUMBER}", re.IGNORECASE)


class NameList(NamedTuple):
    file: SourceFile
    n_lines: int
    rows: list[list[str]]  # all, or the first ones

    def has_header(self, n_names: int, header: bool | None) -> bool | None:
        """None if the list does not fit that many names either way."""
        first = self.rows[0] if self.rows else []
        if self.n_lines == n_names:  # a gene may well be called X or ID
            second = self.rows[1] if len(self.rows) > 1 else []
            words = [
                cell for cell in first[:3] if len(cell) > 2 and not _NOT_A_SYMBOL.fullmatch(cell)
            ]
            is_doubted = header is None and looks_like_header([w for w in words if w not in second])
            return None if is_doubted else False
        is_short = len(self.rows) > 1 and len(first) == len(self.rows[1]) - 1
        looks_so = looks_like_header(first) or first[:1] == [""] or is_short
        is_header = looks_so if header is None else header
        return True if is_header and self.n_lines == n_names + 1 else None

    def misfit(self, what: str, n_names: int, matrix: str) -> InputError:
        start = f"{self.file} lists {self.n_lines:,} {what}, but {matrix}."
        first = "\t".join(self.rows[0])[:80] if self.rows else ""
        if self.n_lines == n_names:
            return InputError(
                f"{self.file} starts with {first!r}, which looks like a header, and without it the "
                f"list is one short, as {matrix}. If that line is a name, pass header=False."
            )
        if self.n_lines == n_names + 1:
            return InputError(
                f"{start} If its first line, {first!r}, is a header, pass header=True."
            )
        cure = "Use the three files of one run"
        if self.n_lines > n_names:
            cure += f"; or remove any lines of titles and notes. The first is {first!r}"
        return InputError(f"{start} {cure}.")


def gene_list(file: SourceFile) -> NameList:
    rows = read_rows(file)
    if ".bed" in file.location.name:
        rows = [row for row in rows if not row[0].startswith(("#", "track ", "browser "))]
    return NameList(file, len(rows), rows)


def genes_in(genes: NameList, *, has_header: bool) -> list[list[str]]:
    """Each gene's id and its symbol, which may be the same."""
    header, rows = genes.rows[0] if has_header else [], genes.rows[has_header:]
    width = max(map(len, rows), default=1)
    header = [""] * (width - len(header)) + header  # R names no column of row names
    columns = [[row[i] if i < len(row) else "" for row in rows] for i in range(width)]
    has_two_more = width > 2 and not _are_not_symbols(columns[2])
    has_two_more = has_two_more and 2 * len(set(columns[2])) > len(rows)  # else, kinds of gene
    if width > 1 and counts_rows(columns[0]) and (not header[0] if has_header else has_two_more):
        header, columns = header[1:], columns[1:]
    if len(columns) > 2 and all(map(str.isdigit, columns[1] + columns[2])):
        peaks = [f"{c}:{start}-{end}" for c, start, end in zip(*columns[:3], strict=True)]
        return [[peak, peak] for peak in peaks]
    first, second = _unnamed_places(columns)
    ids = next((i for i, name in enumerate(header) if _ID.search(name)), first)
    is_unnamed = second < len(columns) and _UNNAMED.fullmatch(header[second])
    unnamed = second if is_unnamed and not _are_not_symbols(columns[second]) else first
    symbols = next((i for i, name in enumerate(header) if _SYMBOL.search(name)), unnamed)
    return [[a, b or a] for a, b in zip(columns[ids], columns[symbols], strict=True)]


def _unnamed_places(columns: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Where the ids and the symbols are, if no header says: first and second, as Cell Ranger has
    them, unless Ensembl's ids stand in the next column, or its kinds of feature in the first."""
    places = list(range(len(columns) + 2))
    if len(columns) > 1 and columns[0] and all(map(_FEATURE_TYPE.fullmatch, set(columns[0]))):
        del places[0]
    first, second = places[:2]
    if second < len(columns) and _are_ensembl(columns[second]) and not _are_ensembl(columns[first]):
        return second, first
    return first, second


def _are_ensembl(column: Sequence[str]) -> bool:
    return 2 * sum(bool(_ENSEMBL.match(cell)) for cell in column) > len(column)


def feature_types(genes: NameList, *, has_header: bool) -> pa.Table | None:
    """From the first column that holds one of Cell Ranger's, such as "Gene Expression"."""
    for column in zip_longest(*genes.rows[has_header:]):
        if any(_FEATURE_TYPE.fullmatch(cell) for cell in set(column) - {None}):
            return pa.table({"feature_type": pa.array(column, pa.large_string())})
    return None


def _are_not_symbols(column: Sequence[str]) -> bool:
    return all(map(_NOT_A_SYMBOL.fullmatch, set(column)))


def count_barcodes(text: TextRange) -> Tally:
    return Counter(lines=sum(len(_lines(text.file, chunk)) for chunk in text.chunks()))


def barcode_list(file: SourceFile, n_lines: int) -> tuple[NameList, ListStyle]:
    lines = islice((line for line in file.lines() if line.text.strip()), 1000)
    style, rows = split_lines(file, list(lines))
    return NameList(file, n_lines, rows), style


@dataclass(frozen=True, slots=True)
class Barcodes:
    """They may be millions, so a task reads them."""

    range: TextRange
    style: ListStyle
    column: int
    has_header: bool

    @classmethod
    def of(cls, text: TextRange, found: NameList, style: ListStyle, has_header: bool) -> Barcodes:
        rows = found.rows[has_header:]
        has_text_next = all(len(row) > 1 and not row[1].isdigit() for row in rows)
        is_named = has_header and found.rows[0][0] and len(found.rows[0]) == len(found.rows[-1])
        is_numbered = has_text_next and not is_named and counts_rows([row[0] for row in rows])
        titled = (i for i, name in enumerate(found.rows[0]) if _BARCODE.search(name))
        return cls(text, style, next(titled, 0) if is_named else int(is_numbered), has_header)

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        import pyarrow.compute as pc  # slow to import

        file, row = self.range.file, -int(self.has_header)
        for chunk in self.range.chunks():
            lines = _lines(file, chunk)
            first, row = max(row, 0), row + len(lines)
            lines = lines[len(lines) - max(row - first, 0) :]
            names = self.style.column(large_strings(lines), self.column)
            if names.null_count:
                place = chunk.data.tobytes().find(lines[names.is_null().index(True).as_py()])
                raise file.error_in(chunk, place, OPEN_QUOTE)
            if len(names) and pc.max(pc.binary_length(names)).as_py() > _MAX_BARCODE_BYTES:
                raise InputError(
                    f"{file} is not a list of barcodes: text of up to {_MAX_BARCODE_BYTES} bytes "
                    "on each line. Check the file."
                )
            yield Chunk({ROW_NAME: Values(first + np.arange(len(names)), names)}, chunk.done)


def _lines(file: SourceFile, chunk: TextChunk) -> list[bytes]:
    text = chunk.data.tobytes()
    decoded(file, chunk.start, text)
    return list(filter(bytes.strip, text.splitlines()))


# Which lists of genes and of cells go with a MatrixMarket file, as their names show.

_TEXT = r"\.(tsv|txt|csv|bed)$"
# What a list may be called, from the most usual. Archives add a sample's name before or after.
_LISTS = {
    "genes": (r"(features|genes)\.tsv$", r"features?|genes?|peaks|quants_mat_cols"),
    "barcodes": (r"barcodes\.tsv$", r"barcodes?|quants_mat_rows", r"cell_metadata|cells"),
}
_PLAIN_WORDS = re.compile(
    r"mtx|matrix|counts?|dge|features?|genes?|all|peaks|barcodes?|cells?|metadata|names?|ids?"
    r"|rows|cols|tsv|txt|csv|bed|x"
)
_REMEMBERED = 2**14  # names, each of which is weighed for every matrix in its folder
SYMBOLS = ".genes.names.txt"  # kallisto's, beside its list of ids
# kallisto, alevin and Parse put cells in rows.
_BY_CELL = re.compile(r"\.genes\.txt|quants_mat_cols|all_genes")


def files_in(folder: Location) -> list[Location]:
    names = _names(folder)
    matrices = [stem for stem in names if stem.endswith(".mtx")]
    if not any(stem.endswith("matrix.mtx") for stem in matrices) and not all(
        _candidates(names, role) for role in _LISTS
    ):
        return []
    # STARsolo and kallisto save variants of the counts beside the plain ones.
    plain = [s for s in matrices if s.endswith("matrix.mtx") or s == "cells_x_genes.mtx"]
    if len(found := plain or matrices) > 1:
        raise InputError(
            f"{folder} holds {len(found)} matrices: {', '.join(found)[:300]}. Name one, or a glob "
            f'of those to stack, and pass format="10x": for example {folder / names[found[0]]}.'
        )
    return _with_lists(folder, names, found[0]) if found else []


def companions(files: list[Location]) -> list[Location]:
    """Each matrix that does not have its lists after it gets them."""
    complete, names = [], cache(lambda path: _names(folders[path]))
    folders = {file.parent.path: file.parent for file in files}
    while files:
        file, n_files = files[0], n_files_of([each.name for each in files[:4]])
        if n_files == 1 and _stem(file.name).endswith(".mtx"):
            listed = _guessed_names(file) if file.is_web else names(file.parent.path)
            complete += _with_lists(
                file.parent, listed | {_stem(file.name): file.name}, _stem(file.name)
            )
        else:
            complete += files[:n_files]
        files = files[n_files:]
    return complete


def n_files_of(names: list[str]) -> int:
    """How many of these, from the first, are one sample's."""
    stems = [_stem(name) for name in names]
    if len(stems) < 3 or any(stem.endswith((".mtx", ".h5")) for stem in stems[1:3]):
        return 1
    are_swapped = _rank(stems[1], "barcodes") == 0 or _rank(stems[2], "genes") == 0
    return 1 if are_swapped else 4 if stems[3:] and stems[3].endswith(SYMBOLS) else 3


def has_cells_in_rows(genes: Location) -> bool:
    return bool(_BY_CELL.search(genes.name))


def _with_lists(folder: Location, names: dict[str, str], matrix: str) -> list[Location]:
    stems = [matrix, *(_list_for(folder, names, matrix, role) for role in _LISTS)]
    symbols = stems[1].removesuffix(".genes.txt") + SYMBOLS
    return [folder / names[stem] for stem in [*stems, *[symbols] * (symbols in names)]]


def _list_for(folder: Location, names: dict[str, str], matrix: str, role: str) -> str:
    sample, candidates = _sample(matrix), _candidates(names, role)
    samples = {_sample(stem) for stem in names if stem.endswith(".mtx")}
    # One list of genes may serve all samples. Barcodes are each sample's own.
    may_share = role == "genes" or sum(stem.endswith("matrix.mtx") for stem in names) <= 1
    ranks = {}
    for stem, rank in candidates.items():
        words = _sample(stem)
        is_wider, is_anothers = words < sample, words in samples
        fits = [
            words == sample,
            is_wider and not is_anothers and bool(words or may_share),
            may_share and (is_wider or not is_anothers),
        ]
        if any(fits):
            ranks[stem] = fits.index(True), rank
    best = [stem for stem in ranks if ranks[stem] == min(ranks.values())]
    if len(best) != 1:
        usual = "features.tsv or genes.tsv" if role == "genes" else "barcodes.tsv"
        raise InputError(
            f"{folder} holds {len(best)} files named like {usual} for {names[matrix]}, which needs "
            'one. Pass [matrix, genes, barcodes] as the source, with format="10x"; or, to do '
            "without names, the .mtx file alone, with transpose=True if its rows are genes."
        )
    return best[0]


def _candidates(names: dict[str, str], role: str) -> dict[str, int]:
    """Each with its rank."""
    return {stem: rank for stem in names if (rank := _rank(stem, role)) is not None}


@lru_cache(_REMEMBERED)
def _rank(stem: str, role: str) -> int | None:
    text = stem.lower().replace("cells_x_genes", "")
    if not re.search(_TEXT, text) or text.endswith(SYMBOLS):
        return None
    patterns = (p if p.endswith("$") else rf"(?<![a-z])({p})(?![a-z])" for p in _LISTS[role])
    return next((rank for rank, p in enumerate(patterns) if re.search(p, text)), None)


@lru_cache(_REMEMBERED)
def _sample(stem: str) -> frozenset[str]:
    """The words in a name that say whose file it is."""
    bare = re.sub(r"(matrix\.mtx|(features|genes|barcodes)\.tsv)$", "", stem)
    words = re.split(r"[\W_]+", bare)
    kept = [word for word in words if word and not _PLAIN_WORDS.fullmatch(word)]
    return frozenset(f"{place}:{word}" for place, word in enumerate(kept))


def _names(folder: Location) -> dict[str, str]:
    """By their stems. An unpacked file goes before its archive."""
    names = sorted((name for name in folder.names() if not name.startswith(".")), reverse=True)
    return dict(reversed({_stem(name): name for name in names}.items()))


def _guessed_names(matrix: Location) -> dict[str, str]:
    """A web server need not list its folders, so Cell Ranger's names are tried."""
    lists = ("features.tsv", "genes.tsv", "barcodes.tsv")
    names = [matrix.name.replace("matrix.mtx", each) for each in lists]
    return {_stem(name): name for name in names if (matrix.parent / name).exists()}


def _stem(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", name)
