import gzip

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import SMALL, assert_same, write_mtx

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
