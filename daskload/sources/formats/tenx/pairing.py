"""Which lists of genes and of cells go with a MatrixMarket file, as their names show."""

import re
from functools import cache, lru_cache

from daskload.storage.location import Location
from daskload.support.errors import InputError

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
