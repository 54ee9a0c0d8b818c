"""10x folders and HDF5 files, as Cell Ranger and other pipelines save them."""

import gzip

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import SMALL, assert_same, dense, write_mtx

import daskload

GENES = [("id1", "MT-1"), ("id2", "Ä2"), ("id3", "B")]


def write_folder(folder, n_cells, *, is_new, genes=GENES):
    folder.mkdir()
    counts = np.random.default_rng(n_cells).poisson(0.8, (len(genes), n_cells))
    barcodes = [f"{folder.name}-{'é' * (cell % 9)}{cell}" for cell in range(n_cells)]
    write_mtx(folder / "matrix.mtx", counts)
    (folder / "barcodes.tsv").write_bytes("".join(f"{name}\r\n" for name in barcodes).encode())
    lines = ["\t".join(gene) + "\tGene Expression" * is_new for gene in genes]
    (folder / ("features.tsv" if is_new else "genes.tsv")).write_bytes("\n".join(lines).encode())
    for path in list(folder.iterdir()) if is_new else ():
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return sp.csr_array(counts.T), barcodes


def test_old_and_new_folders_stack_with_their_names(tmp_path):
    old, old_names = write_folder(tmp_path / "run2", 700, is_new=False)
    new, new_names = write_folder(tmp_path / "run10", 5, is_new=True)
    dataset = daskload.convert(tmp_path / "run*", tmp_path / "out", **SMALL)
    dataset.verify()
    assert_same(dataset.to_scipy()[0], sp.vstack([old, new]))
    assert list(zip(dataset.feature_ids, dataset.feature_names, strict=True)) == GENES
    assert dataset.row_names == old_names + new_names
    assert dataset.select([701, 3]).row_names == [old_names[3], new_names[1]]


def test_gene_order_is_checked_even_where_ids_are_all_alike(tmp_path):
    write_folder(tmp_path / "a", 2, is_new=False, genes=[("x", "A"), ("x", "B")])
    write_folder(tmp_path / "b", 2, is_new=True, genes=[("x", "B"), ("x", "A")])
    with pytest.raises(daskload.InputError, match="gene 1 is x B, not x A"):
        daskload.convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out", format="10x")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("barcodes.tsv", "a\nb\nc\n", "lists 3 barcodes, but .* 2 cells"),
        ("barcodes.tsv", "", "lists 0 barcodes"),
        ("genes.tsv", "a\n", "lists 1 genes"),
        ("genes.tsv", None, "0 files named like features.tsv or genes.tsv"),
    ],
)
def test_incomplete_folders(tmp_path, name, text, message):
    write_folder(tmp_path / "a", 2, is_new=False)
    (tmp_path / "a" / name).unlink()
    if text is not None:
        (tmp_path / "a" / name).write_text(text)
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(tmp_path / "a", tmp_path / "out")


COUNTS = np.array([[1, 0, 2], [0, 3, 0]])  # cells by genes
GENE_LINES = "".join(f"{id}\t{symbol}\n" for id, symbol in GENES)
SYMBOLS = [symbol for _, symbol in GENES]


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            write_mtx(folder / name, content)
    return folder


@pytest.mark.parametrize(
    ("matrix", "genes", "cells", "others", "names"),
    [
        ("matrix.mtx", "features.tsv", "barcodes.tsv", ["UniqueAndMult-EM.mtx"], SYMBOLS),
        ("cells_x_genes.mtx", "cells_x_genes.genes.txt", "cells_x_genes.barcodes.txt", [], SYMBOLS),
        ("quants_mat.mtx", "quants_mat_cols.txt", "quants_mat_rows.txt", [], SYMBOLS),
        ("DGE.mtx", "all_genes.tsv", "cell_metadata.tsv", [], SYMBOLS),
        ("GSM1_matrix_a.mtx", "GSE9_genes.tsv", "GSM1_barcodes_a.tsv", [], SYMBOLS),
    ],
)
@pytest.mark.parametrize("counts", [COUNTS, COUNTS.T], ids=["by cell", "by gene"])
def test_pipelines_folders(tmp_path, matrix, genes, cells, others, names, counts):
    files = {matrix: counts, genes: GENE_LINES, cells: "A\nC\n"} | dict.fromkeys(others, counts * 2)
    dataset = daskload.convert(write_files(tmp_path / "in", files), tmp_path / "out")
    assert (dense(dataset), dataset.feature_names) == (COUNTS.tolist(), names)
    assert dataset.row_names == ["A", "C"]


def test_a_square_matrix_lies_as_its_pipeline_saves_it(tmp_path):
    square, stem = COUNTS[:, 1:], "cells_x_genes"
    tenx = {
        "matrix.mtx": square.T,
        "peaks.bed": "# id=1\nchr1\t5\t9\nX\t1\t2\n",
        "barcodes.tsv": "A\nC",
    }
    kallisto = {
        f"{stem}.mtx": square,
        f"{stem}.genes.txt": "i\nj\n",
        f"{stem}.barcodes.txt": "A\nC",
    }
    kallisto[f"{stem}.genes.names.txt"] = "Actb\nCd4\n"
    for files, names in ((tenx, ["chr1:5-9", "X:1-2"]), (kallisto, ["Actb", "Cd4"])):
        dataset = daskload.convert(write_files(tmp_path / names[1], files), tmp_path / names[0])
        assert (dense(dataset), dataset.feature_names) == (square.tolist(), names)


def test_samples_in_one_folder(tmp_path):
    for number, sample in enumerate(["GSM1_a", "GSM1_a_2", "GSM10_a"], 1):
        files = {"matrix.mtx": number * COUNTS.T, "genes.tsv": GENE_LINES}
        files["barcodes.tsv"] = f"A{number}\nC{number}\n"
        folder = write_files(tmp_path / "geo", {f"{sample}_{n}": c for n, c in files.items()})
    with pytest.raises(daskload.InputError, match=r'holds 3 matrices.*format="10x"'):
        daskload.convert(folder, tmp_path / "out")
    dataset = daskload.convert(folder / "*.mtx", tmp_path / "out", format="10x", file_field="from")
    assert [row[0] for row in dense(dataset)[::2]] == [2, 1, 3]
    assert dataset.row_names == ["A2", "C2", "A1", "C1", "A3", "C3"]
    assert len(dataset.table("from")["from"].unique()) == 3

    (folder / "GSM1_a_2_barcodes.tsv").rename(folder / "list")
    matrix = folder / "GSM1_a_2_matrix.mtx"
    with pytest.raises(daskload.InputError, match=r"0 files named like barcodes.*\[matrix, genes"):
        daskload.convert(matrix, tmp_path / "one", format="10x")
    three = [matrix, folder / "GSM1_a_genes.tsv", folder / "list"]
    assert daskload.convert(three, tmp_path / "one", format="10x").row_names == ["A2", "C2"]
    assert dense(daskload.convert(matrix, tmp_path / "bare", transpose=True))[0] == [2, 0, 4]


@pytest.mark.parametrize(
    ("barcodes", "header", "names"),
    [("odd\nA\nC\n", True, ["A", "C"]), ("barcode\nC\n", False, ["barcode", "C"])],
)
def test_a_line_that_may_be_a_header(tmp_path, barcodes, header, names):
    files = {"matrix.mtx": COUNTS.T, "genes.tsv": GENE_LINES, "barcodes.tsv": barcodes}
    with pytest.raises(daskload.InputError, match=f"pass header={header}"):
        daskload.convert(write_files(tmp_path / "in", files), tmp_path / "out")
    assert daskload.convert(tmp_path / "in", tmp_path / "out", header=header).row_names == names


def write_h5(path, groups, counts=COUNTS):
    matrix = sp.csr_array(counts)
    with h5py.File(path, "w") as file:
        for name in groups:
            group = file.create_group(name)
            group.update({part: getattr(matrix, part) for part in ("data", "indices", "indptr")})
            group.update(
                shape=counts.shape[::-1], barcodes=[f"{name}{n}" for n in range(len(counts))]
            )
            lists = (
                ("features/id", "features/name") if name == "matrix" else ("genes", "gene_names")
            )
            for each, texts in zip(lists, zip(*GENES, strict=True), strict=True):
                group[each] = np.char.encode(texts)
    return path


def test_both_versions_of_hdf5_stack_with_a_folder(tmp_path):
    counts, barcodes = write_folder(tmp_path / "c", 4, is_new=True)
    paths = [write_h5(tmp_path / "a.h5", ["matrix"]), write_h5(tmp_path / "b.h5", ["mm10"])]
    dataset = daskload.convert([*paths, tmp_path / "c"], tmp_path / "out", range_bytes=30)
    assert dense(dataset) == np.vstack([COUNTS, COUNTS, counts.toarray()]).tolist()
    assert list(zip(dataset.feature_ids, dataset.feature_names, strict=True)) == GENES
    assert dataset.row_names == ["matrix0", "matrix1", "mm100", "mm101", *barcodes]


def test_a_genome_is_chosen(tmp_path):
    path = write_h5(tmp_path / "a.h5", ["hg19", "mm10"])
    with pytest.raises(daskload.InputError, match=r"hg19, mm10. Choose one, as in columns='hg19'"):
        daskload.convert(path, tmp_path / "out")
    assert daskload.convert(path, tmp_path / "out", columns="hg19").row_names == ["hg190", "hg191"]


def test_a_folder_above_the_matrix_names_it(tmp_path):
    (tmp_path / "Gene").mkdir()
    write_folder(tmp_path / "Gene/raw", 2, is_new=True)
    with pytest.raises(daskload.InputError, match=r"such as .*Gene/raw"):
        daskload.convert(tmp_path / "Gene", tmp_path / "out")


@pytest.mark.parametrize(
    ("genes", "barcodes", "ids", "names"),
    [
        ("id\tchromosome_name\tsym\ni\tX\tA\nj\tX\tB\nk\tY\tC", "A\nC", "ijk", "ABC"),
        ("1\tA\tcoding\n2\tB\tcoding\n3\tC\tcoding", "1 A\n2 C", "123", "ABC"),
        ("i\tA\tPeaks\nj\tB\tPeaks\nk\tC\tPeaks", "sample\tbarcode\ns\tA\ns\tC", "ijk", "ABC"),
    ],
)
def test_which_column_holds_the_names(tmp_path, genes, barcodes, ids, names):
    files = {"matrix.mtx": COUNTS.T, "features.tsv": genes, "barcodes.tsv": barcodes}
    dataset = daskload.convert(write_files(tmp_path / "in", files), tmp_path / "out")
    assert (dataset.feature_ids, dataset.feature_names) == (list(ids), list(names))
    assert dataset.row_names == ["A", "C"]


@pytest.mark.parametrize(
    ("header", "line", "end"),
    [("", '"{}"', "\n"), ('"x"\n', '"{}"', "\r\n"), ("", "{}", "\r"), ("", '"{}"', "\r")],
    ids=["quoted", "under R's header", "CR", "quoted with CR"],
)
def test_lists_with_whole_lines_in_quotes_or_with_bare_returns(tmp_path, header, line, end):
    _, barcodes = write_folder(folder := tmp_path / "a", 4, is_new=False)
    genes = ["\t".join([*gene, "Gene Expression"]) for gene in GENES]
    for name, lines in {"genes": genes, "barcodes": [f"{cell}\t3" for cell in barcodes]}.items():
        text = header + "".join(line.format(each) + end for each in lines)
        (folder / f"{name}.tsv").write_bytes(text.encode())
    dataset = daskload.convert(folder, tmp_path / "out")
    assert list(zip(dataset.feature_ids, dataset.feature_names, strict=True)) == GENES
    assert dataset.row_names == barcodes


@pytest.mark.parametrize("order", [(1, 0), (2, 1, 0), (2, 0, 1)])
def test_ensembls_ids_are_ids_in_any_column(tmp_path, order):
    genes = [(f"ENSG0000000000{n}", f"S{n}", "Gene Expression") for n in range(3)]
    write_folder(tmp_path / "a", 2, is_new=False, genes=[[g[i] for i in order] for g in genes])
    dataset = daskload.convert(tmp_path / "a", tmp_path / "out")
    assert (dataset.feature_ids[2], dataset.feature_names[2]) == genes[2][:2]
