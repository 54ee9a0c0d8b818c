"""Writes a known table, or known lists of genes and cells, in a random layout.

Each must be read as it was meant. A layout that is marked as doubtful may instead be refused with
a message that names `header=`, which must then work.
"""

import random
import shutil

import numpy as np
from helpers import write_mtx

import daskload

WORDS = ["Actb", "7SK", "a b", "x;y", "p,q", "é", "nan-1", 'say "hi" now', "#tag", "MT|1", "T"]


def quoted(text, delimiter, style):
    """`style` is "needed", "text" or "R"."""
    if style == "needed" and not {delimiter, '"'} & set(text):
        return text
    return '"' + text.replace('"', '\\"' if style == "R" else '""') + '"'


def as_file(rng, lines):
    end = rng.choice(["\n", "\r\n"])
    return (rng.choice(["", "", "\ufeff"]) + end.join(lines) + end * rng.randint(0, 2)).encode()


def convert(source, folder, keywords, header, is_doubtful):
    keywords |= {"overwrite": True, "scheduler": "synchronous", "dtype": "float64"}
    try:
        return daskload.convert(source, folder / "out", **keywords), "read"
    except daskload.InputError as error:
        if not (is_doubtful and f"header={header}" in str(error)):
            raise
    return daskload.convert(source, folder / "out", header=header, **keywords), "refused"


def check_table(seed, folder):
    rng = random.Random(seed)
    n_rows, width = rng.randint(2, 6), rng.randint(2, 5)
    values = [[rng.choice([0, 0, 1, 2, -3.5, 1e-7]) for _ in range(width)] for _ in range(n_rows)]
    delimiter, style = rng.choice(",;\t| "), rng.choice(["needed", "text", "R"])
    names = rng.choice([None, [rng.choice(WORDS) + f"_{n}" for n in range(width)]])
    if names and names[0].startswith(("#", "7")):
        names[0] = "first"
    cells = rng.choice([None, [rng.choice(WORDS) + f"-{n}x" for n in range(n_rows)]])
    index = cells or (rng.choice([None, list(map(str, range(n_rows)))]) if names else None)
    if cells and cells[0].startswith("#") and not names:
        cells[0] = "plain"

    rows = [[rng.choice(["%r", "%.9f", "%.3e"]) % v if v else "0" for v in row] for row in values]
    if index:
        rows = [[quoted(i, delimiter, style), *r] for i, r in zip(index, rows, strict=True)]
    if names:
        corners = ['""'] + ["cell"] * bool(cells) + [None] * bool(cells or style != "needed")
        corner = [each for each in [rng.choice(corners)] if each] if index else []
        rows.insert(0, [*corner, *(quoted(name, delimiter, style) for name in names)])
    is_even = len(rows[0]) == len(rows[-1])
    is_padded, edge = rng.random() < 0.3, delimiter * (is_even and rng.random() < 0.2)
    lines = [
        delimiter.join(" " * rng.randint(0, 3) * (is_padded and c[0] != '"') + c for c in row)
        + edge
        for row in rows
    ]
    lines += [delimiter * (len(rows[-1]) - 1 + len(edge))] * rng.choice([0, 0, 2])
    if rng.random() < 0.3:
        lines.insert(rng.randint(2, len(lines)), rng.choice(["", "#" * 9]))
    tops = [[], [], [""], ["## one two three four five six seven eight"], [f"sep={delimiter}"]]
    lines = rng.choice([*tops, *[["Results", ""]] * bool(names)]) + lines
    (path := folder / "input.csv").write_bytes(as_file(rng, lines))

    is_doubtful = not names and (cells or rows[0] == list(map(str, range(width))))
    keywords = {"range_bytes": rng.choice([13, 999]), "transpose": rng.random() < 0.3}
    dataset, outcome = convert(path, folder, keywords, bool(names), is_doubtful)
    found = dataset.to_scipy()[0].toarray(), dataset.feature_names, dataset.row_names
    if keywords["transpose"]:
        found = found[0].T, found[2], found[1]
    assert (found[0].tolist(), *found[1:]) == (values, names, cells)
    return outcome


def write_list(rng, path, headers, columns):
    """Returns whether its header is one that nobody could know."""
    delimiter, style = ("," if path.suffix == ".csv" else "\t"), rng.choice(["needed", "text", "R"])
    delimiter = rng.choice(" \t") if style == "R" and delimiter == "\t" else delimiter
    rows, header = list(map(list, zip(*columns, strict=True))), rng.choice([None, *headers])
    if header and rng.random() < 0.4:
        first = rng.randint(0, 1)
        rows = [[str(number), *row] for number, row in enumerate(rows, first)]
        header = [""] * (style != "R" or delimiter == ",") + header[: len(columns)]
    elif header:
        header = header[: len(columns)]
    rows = [header] * bool(header) + rows
    lines = [delimiter.join(quoted(c, delimiter, style) for c in row) for row in rows]
    path.write_bytes(as_file(rng, lines))
    return bool(header) and "odd" in header


def check_lists(seed, folder):
    rng = random.Random(seed)
    n_cells, n_genes = rng.choice([(3, 7), (7, 3), (4, 4)])
    counts = np.random.default_rng(seed).poisson(1, (n_cells, n_genes))
    shutil.rmtree(sample := folder / "sample", ignore_errors=True)
    sample.mkdir()
    write_mtx(sample / "matrix.mtx", counts if n_cells != n_genes and seed % 2 else counts.T)
    ids, barcodes = [f"G{n}" for n in range(n_genes)], [f"AC{n}-1" for n in range(n_cells)]
    symbols = [rng.choice(WORDS) for _ in ids]
    genes = [ids, symbols, ["Gene Expression"] * n_genes][: rng.randint(1, 3)]
    others = [[str(rng.randint(0, 9)) for _ in barcodes], rng.choices(WORDS, k=n_cells)]
    gene_headers = [
        ["gene_id", "gene_name", "type"],
        ["V1", "V2", "V3"],
        ["ENSEMBL", "SYMBOL", "k"],
    ]
    suffix = rng.choice(["tsv", "tsv", "csv"])
    write_list(rng, sample / f"features.{suffix}", gene_headers, genes)
    cell_headers = [["barcode", "n"], ["x", "y"], ["odd", "one"]]
    cells = [barcodes, *rng.sample(others, rng.randint(0, 1))]
    is_doubtful = write_list(rng, sample / f"barcodes.{suffix}", cell_headers, cells)
    dataset, outcome = convert(sample, folder, {}, True, is_doubtful)
    assert dataset.to_scipy()[0].toarray().tolist() == counts.tolist()
    assert (dataset.feature_ids, dataset.feature_names) == (ids, genes[len(genes) > 1])
    assert dataset.row_names == barcodes
    return outcome
