"""Files that other people wrote, against answers from other readers."""

import json

import numpy as np
import pytest
from helpers import Matrices, assert_same, dense, flat, label_lists, read_mtx, row_ids
from sklearn.datasets import load_svmlight_file

import daskload
from daskload.torch import Loader


def check_case(case, path, dest):
    keywords = {name: case[name] for name in ("dtype", "format", "n_features") if name in case}
    try:
        dataset = daskload.convert(path, dest, **{"dtype": "float64"} | keywords)
    except daskload.InputError as error:
        return case["verdict"] != "read" and path.name in str(error)
    if case["verdict"] == "refuse":
        return False
    if "dense" in case:
        return dense(dataset) == case["dense"] and (
            "labels" not in case or label_lists(dataset) == case["labels"]
        )
    matrix = dataset.to_scipy()[0].tocoo()
    values = np.where(np.isfinite(matrix.data), matrix.data, 0).astype(float)
    sums = {"sum": values, "weighted_sum": values * (matrix.row + 2.0 * matrix.col + 3)}
    return (
        list(matrix.shape) == case["shape"]
        and np.count_nonzero(matrix.data) == case["nonzero"]
        and all(
            abs(terms.sum() - case[name]) <= 1e-9 * abs(terms).sum() for name, terms in sums.items()
        )
    )


def test_every_collected_case(real_data, tmp_path):
    cases = json.loads((real_data / "expected.json").read_text())
    results = {
        c["path"]: check_case(c, real_data / c["path"], tmp_path / str(n))
        for n, c in enumerate(cases)
    }
    assert len(results) > 80
    assert [path for path, holds in results.items() if not holds] == []


@pytest.mark.parametrize("part", ["train", "test"])
def test_bibtex_in_both_formats_and_in_every_batch(real_data, tmp_path, part):
    paths = [real_data / f"bibtex/{part}_{name}.mtx" for name in "XY"]
    source = Matrices(*(read_mtx(path) for path in paths), *paths)
    source.assert_stored_in(
        daskload.convert(real_data / f"bibtex/{part}.xc.txt.gz", tmp_path / "xc")
    )
    batches = list(Loader(daskload.convert(paths[0], tmp_path / "mtx", labels=paths[1]), 128))
    for batch in batches:
        source.assert_holds(batch)
    assert sorted(flat(row_ids(batches))) == list(range(source.features.shape[0]))


@pytest.mark.parametrize("part", ["train", "test"])
def test_yeast(real_data, tmp_path, part):
    path = real_data / f"yeast/{part}.svm.gz"
    features, labels = load_svmlight_file(str(path), multilabel=True, zero_based=False)
    dataset = daskload.convert(path, tmp_path, dtype="float64")
    assert (dataset.n_features, dataset.n_labels) == (103, 14)
    assert_same(dataset.to_scipy()[0], features)
    assert label_lists(dataset) == [list(row) for row in labels]


@pytest.mark.parametrize(
    ("name", "shape"), [("scanpy_v3_chr21", (1107, 507)), ("seurat_v2", (80, 240))]
)
def test_tenx(real_data, tmp_path, name, shape):
    folder = real_data / "tenx" / name
    dataset = daskload.convert(folder, tmp_path)
    assert_same(dataset.to_scipy()[0], read_mtx(next(folder.glob("matrix*"))).T)
    assert (len(dataset.row_names), len(dataset.feature_names)) == shape
    assert dataset.row_names == np.loadtxt(next(folder.glob("barcodes*")), str).tolist()
