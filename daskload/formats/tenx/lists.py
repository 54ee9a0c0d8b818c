"""Finds the lists of genes and of barcodes that go with a matrix, and reads the names in them."""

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
from daskload.formats.text.cells import NUMBER, counts_rows
from daskload.formats.text.files import SourceFile, TextChunk, TextRange
from daskload.formats.text.name_lists import (
    OPEN_QUOTE,
    SAMPLE_LINES,
    ListStyle,
    decoded,
    looks_like_header,
    read_rows,
    split_lines,
)
from daskload.storage.location import Location

# For the cells of a list.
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
_NOT_A_SYMBOL = re.compile(rf"{_FEATURE_TYPE.pattern}|true|false|{NUMBER}", re.IGNORECASE)

# For the files' names.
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
_REMEMBERED = 2**14  # names to cache, since each is ranked again for every matrix in its folder
_SYMBOLS_SUFFIX = ".genes.names.txt"  # kallisto's, beside its list of ids
# kallisto, alevin and Parse put cells in rows.
_BY_CELL = re.compile(r"\.genes\.txt|quants_mat_cols|all_genes")


def files_in(folder: Location) -> list[Location]:
    """Finds a folder's matrix and its lists. Gives none if it is not a 10x folder."""
    names = _names_by_stem(folder)
    matrices = [stem for stem in names if stem.endswith(".mtx")]
    if not any(stem.endswith("matrix.mtx") for stem in matrices) and not all(
        _candidates(names, role) for role in _LISTS
    ):
        return []
    # STARsolo and kallisto save variants of the counts beside the plain ones.
    plain = [s for s in matrices if s.endswith("matrix.mtx") or s == "cells_x_genes.mtx"]
    found = plain or matrices
    if len(found) > 1:
        raise InputError(
            f"{folder} holds {len(found)} matrices: {', '.join(found)[:300]}. Name one, or a glob "
            f'of those to stack, and pass format="10x": for example {folder / names[found[0]]}.'
        )
    return _with_lists(folder, names, found[0]) if found else []


def companions(files: list[Location]) -> list[Location]:
    """Adds its lists after each matrix that is not already followed by them."""
    folders = {file.parent.path: file.parent for file in files}

    @cache
    def names_in(folder_path: str) -> dict[str, str]:
        return _names_by_stem(folders[folder_path])

    complete = []
    while files:
        file = files[0]
        stem = _stem(file.name)
        n_files = n_files_of([each.name for each in files[:4]])
        if n_files == 1 and stem.endswith(".mtx"):
            listed = _guessed_names(file) if file.is_web else names_in(file.parent.path)
            complete += _with_lists(file.parent, listed | {stem: file.name}, stem)
        else:
            complete += files[:n_files]
        files = files[n_files:]
    return complete


def n_files_of(names: list[str]) -> int:
    """Counts how many of these files, from the first, belong to one sample."""
    stems = [_stem(name) for name in names]
    if len(stems) < 3 or any(stem.endswith((".mtx", ".h5")) for stem in stems[1:3]):
        return 1
    are_swapped = _rank(stems[1], "barcodes") == 0 or _rank(stems[2], "genes") == 0
    if are_swapped:
        return 1
    return 4 if len(stems) > 3 and stems[3].endswith(_SYMBOLS_SUFFIX) else 3


def has_cells_in_rows(genes: Location) -> bool:
    return bool(_BY_CELL.search(genes.name))


def _with_lists(folder: Location, names: dict[str, str], matrix: str) -> list[Location]:
    stems = [matrix, *(_list_for(folder, names, matrix, role) for role in _LISTS)]
    symbols = stems[1].removesuffix(".genes.txt") + _SYMBOLS_SUFFIX
    if symbols in names:
        stems.append(symbols)
    return [folder / names[stem] for stem in stems]


def _list_for(folder: Location, names: dict[str, str], matrix: str, role: str) -> str:
    """Picks a matrix's list of "genes" or "barcodes" by its name, and refuses a tie."""
    sample = _sample_words(matrix)
    samples = {_sample_words(stem) for stem in names if stem.endswith(".mtx")}
    # One list of genes may serve all samples. Barcodes are each sample's own.
    may_serve_all = role == "genes" or sum(stem.endswith("matrix.mtx") for stem in names) <= 1
    ranks = {}
    for stem, rank in _candidates(names, role).items():
        words = _sample_words(stem)
        is_wider = words < sample  # its name is less specific than the matrix's
        is_anothers = words in samples
        fits = [  # from the best
            words == sample,
            is_wider and not is_anothers and bool(words or may_serve_all),
            may_serve_all and (is_wider or not is_anothers),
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
    """Ranks the files whose names suit a role."""
    ranks = {stem: _rank(stem, role) for stem in names}
    return {stem: rank for stem, rank in ranks.items() if rank is not None}


@lru_cache(_REMEMBERED)
def _rank(stem: str, role: str) -> int | None:
    """Says how usual a name is for a list of "genes" or "barcodes", from 0; None if it is not."""
    text = stem.lower().replace("cells_x_genes", "")
    if not re.search(_TEXT, text) or text.endswith(_SYMBOLS_SUFFIX):
        return None
    patterns = (p if p.endswith("$") else rf"(?<![a-z])({p})(?![a-z])" for p in _LISTS[role])
    return next((rank for rank, p in enumerate(patterns) if re.search(p, text)), None)


@lru_cache(_REMEMBERED)
def _sample_words(stem: str) -> frozenset[str]:
    """Picks the words in a file's name that say which sample it belongs to."""
    bare = re.sub(r"(matrix\.mtx|(features|genes|barcodes)\.tsv)$", "", stem)
    words = re.split(r"[\W_]+", bare)
    kept = [word for word in words if word and not _PLAIN_WORDS.fullmatch(word)]
    return frozenset(f"{place}:{word}" for place, word in enumerate(kept))


def _names_by_stem(folder: Location) -> dict[str, str]:
    """Lists a folder by its files' stems. An uncompressed file wins over its compressed twin."""
    names = sorted((name for name in folder.names() if not name.startswith(".")), reverse=True)
    return dict(reversed({_stem(name): name for name in names}.items()))


def _guessed_names(matrix: Location) -> dict[str, str]:
    """Tries Cell Ranger's names for the lists, since a web server need not list its folders."""
    lists = ("features.tsv", "genes.tsv", "barcodes.tsv")
    names = [matrix.name.replace("matrix.mtx", each) for each in lists]
    return {_stem(name): name for name in names if (matrix.parent / name).exists()}


def _stem(name: str) -> str:
    """Removes a suffix of compression."""
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", name)


class NameList(NamedTuple):
    """A list of genes or barcodes, split into cells."""

    file: SourceFile
    n_lines: int
    rows: list[list[str]]  # all, or the first ones

    def has_header(self, n_names: int, header: bool | None) -> bool | None:
        """Decides by the list's length whether it has a header; None if neither way fits.

        The first line's words only confirm what the length says, or cast doubt on it.
        """
        first = self.rows[0] if self.rows else []
        second = self.rows[1] if len(self.rows) > 1 else []
        if self.n_lines == n_names:
            # A gene may well be called X or ID, so short words raise no doubt.
            words = [c for c in first[:3] if len(c) > 2 and not _NOT_A_SYMBOL.fullmatch(c)]
            is_doubted = header is None and looks_like_header([w for w in words if w not in second])
            return None if is_doubted else False
        if header is None:
            is_one_short = len(first) == len(second) - 1  # as R's header is
            header = looks_like_header(first) or first[:1] == [""] or is_one_short
        return True if header and self.n_lines == n_names + 1 else None

    def body(self, has_header: bool) -> list[list[str]]:
        return self.rows[1:] if has_header else self.rows

    def misfit(self, what: str, n_names: int, matrix: str) -> InputError:
        """Makes the error for a list whose length does not fit the matrix."""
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
    """Picks each gene's id and its symbol, which may be the same. A peak is named by its place."""
    header, columns = _gene_columns(genes, has_header)
    if len(columns) > 2 and all(map(str.isdigit, columns[1] + columns[2])):
        peaks = [f"{c}:{start}-{end}" for c, start, end in zip(*columns[:3], strict=True)]
        return [[peak, peak] for peak in peaks]
    first, second = _default_places(columns)
    is_unnamed = second < len(columns) and _UNNAMED.fullmatch(header[second])
    default_symbols = second if is_unnamed and not _are_not_symbols(columns[second]) else first
    ids = next((i for i, name in enumerate(header) if _ID.search(name)), first)
    symbols = next((i for i, name in enumerate(header) if _SYMBOL.search(name)), default_symbols)
    return [[id, symbol or id] for id, symbol in zip(columns[ids], columns[symbols], strict=True)]


def _gene_columns(genes: NameList, has_header: bool) -> tuple[list[str], list[list[str]]]:
    """Gives the columns' titles and their cells, without a first column of row numbers."""
    rows = genes.body(has_header)
    width = max(map(len, rows), default=1)
    header = genes.rows[0] if has_header else []
    header = [""] * (width - len(header)) + header  # R names no column of row names
    columns = [[row[i] if i < len(row) else "" for row in rows] for i in range(width)]
    if width == 1 or not counts_rows(columns[0]):
        return header, columns
    if has_header:
        is_index = not header[0]
    else:  # the numbers are the ids, unless the third column holds symbols and not kinds of gene
        is_index = (
            width > 2 and not _are_not_symbols(columns[2]) and 2 * len(set(columns[2])) > len(rows)
        )
    return (header[1:], columns[1:]) if is_index else (header, columns)


def _default_places(columns: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Finds the columns of ids and of symbols where no header names them.

    Cell Ranger has them in that order. A first column of feature types is skipped, and the two are
    swapped if only the second holds Ensembl's ids.
    """
    starts_with_types = (
        len(columns) > 1 and columns[0] and all(map(_FEATURE_TYPE.fullmatch, set(columns[0])))
    )
    first, second = (1, 2) if starts_with_types else (0, 1)
    if second < len(columns) and _are_ensembl(columns[second]) and not _are_ensembl(columns[first]):
        return second, first
    return first, second


def _are_ensembl(column: Sequence[str]) -> bool:
    return 2 * sum(bool(_ENSEMBL.match(cell)) for cell in column) > len(column)


def feature_types(genes: NameList, *, has_header: bool) -> pa.Table | None:
    """Takes the first column that holds Cell Ranger's feature types, such as "Gene Expression"."""
    for column in zip_longest(*genes.body(has_header)):
        if any(_FEATURE_TYPE.fullmatch(cell) for cell in set(column) - {None}):
            return pa.table({"feature_type": pa.array(column, pa.large_string())})
    return None


def _are_not_symbols(column: Sequence[str]) -> bool:
    return all(map(_NOT_A_SYMBOL.fullmatch, set(column)))


def count_barcodes(text: TextRange) -> Tally:
    return Counter(lines=sum(len(_lines(text.file, chunk)) for chunk in text.chunks()))


def barcode_list(file: SourceFile, n_lines: int) -> tuple[NameList, ListStyle]:
    """Reads the first lines of a list of barcodes."""
    lines = islice((line for line in file.lines() if line.text.strip()), SAMPLE_LINES)
    style, rows = split_lines(file, list(lines))
    return NameList(file, n_lines, rows), style


@dataclass(frozen=True, slots=True)
class Barcodes:
    """The piece that reads a list of barcodes, of which there may be millions."""

    range: TextRange
    style: ListStyle
    column: int
    has_header: bool

    @classmethod
    def of(cls, text: TextRange, found: NameList, style: ListStyle, has_header: bool) -> Barcodes:
        """Picks the barcodes' column: by its title, or else the first after any row numbers."""
        if has_header and found.rows[0][0] and len(found.rows[0]) == len(found.rows[-1]):
            titled = (i for i, name in enumerate(found.rows[0]) if _BARCODE.search(name))
            return cls(text, style, next(titled, 0), has_header)
        rows = found.body(has_header)
        has_text_next = all(len(row) > 1 and not row[1].isdigit() for row in rows)
        is_numbered = has_text_next and counts_rows([row[0] for row in rows])
        return cls(text, style, 1 if is_numbered else 0, has_header)

    @property
    def n_bytes(self) -> int:
        return self.range.n_bytes

    def read(self) -> Iterator[Chunk]:
        import pyarrow.compute as pc  # slow to import

        file = self.range.file
        row = 0
        is_header_next = self.has_header
        for chunk in self.range.chunks():
            lines = _lines(file, chunk)
            if is_header_next and lines:
                del lines[0]
                is_header_next = False
            names = self.style.column(large_strings(lines), self.column)
            if names.null_count:
                place = chunk.data.tobytes().find(lines[names.is_null().index(True).as_py()])
                raise file.error_in(chunk, place, OPEN_QUOTE)
            if len(names) and pc.max(pc.binary_length(names)).as_py() > _MAX_BARCODE_BYTES:
                raise InputError(
                    f"{file} is not a list of barcodes: text of up to {_MAX_BARCODE_BYTES} bytes "
                    "on each line. Check the file."
                )
            yield Chunk({ROW_NAME: Values(row + np.arange(len(names)), names)}, chunk.done)
            row += len(lines)


def _lines(file: SourceFile, chunk: TextChunk) -> list[bytes]:
    text = chunk.data.tobytes()
    decoded(file, chunk.start, text)  # only to refuse what is not UTF-8
    return list(filter(bytes.strip, text.splitlines()))
