"""Steps in every loader, on AnnData and other sources, whose blocks differ in type."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import as_scipy
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.torch import Loader, SparseDataset, SparseIterableDataset

COUNTS = np.random.default_rng(0).poisson(1, (12, 8)).astype("f4")


def doubled(block):
    return 2 * block


# Each recipe, and what it should make of a matrix that it was fitted on.
RECIPES = {
    "logarithms": (
        lambda: [steps.Normalize(total=1e4), steps.Log1p()],
        lambda X: np.log1p(1e4 * normalize(X, "l1")),
    ),
    "tfidf": (lambda: [steps.Tfidf()], lambda X: TfidfTransformer().fit_transform(X).toarray()),
    "pattern": (lambda: [steps.Binarize()], lambda X: X > 0),
    "sums": (lambda: [steps.RowSums("total")], lambda X: X),
    "selection": (lambda: [steps.SelectFeatures([3, 1])], lambda X: X[:, [3, 1]]),
    "function": (lambda: [doubled, steps.Log1p()], lambda X: np.log1p(2 * X)),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    cells = anndata.AnnData(sp.csr_matrix(COUNTS))
    cells.write_h5ad(folder / "cells.h5ad")
    pd.DataFrame({"word": list("abcabcddefgh")}).to_parquet(folder / "words.parquet")
    hashed = {"columns": {"hash": "word", "n_columns": 8}}
    stored = daskload.convert(folder / "cells.h5ad", folder / "cells")
    return {
        "anndata": stored,
        "view": stored.select(range(0, 12, 2)),
        "transformed": daskload.transform(stored, folder / "logged", [steps.Log1p()]),
        "concatenation": daskload.concat([stored, daskload.convert(COUNTS, folder / "plain")]),
        "hashed in place": daskload.open_parquet(folder / "words.parquet", **hashed),
    }


def batches_of_every_loader(dataset, fitted):
    rows = SparseDataset(dataset, steps=fitted)
    yield from daskload.batches(dataset, 5, steps=fitted)
    yield from Loader(dataset, 5, steps=fitted)
    yield from DataLoader(SparseIterableDataset(dataset, 5, steps=fitted), None)
    yield from DataLoader(rows, 5, collate_fn=rows.collate)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "source", ["anndata", "view", "transformed", "concatenation", "hashed in place"]
)
def test_every_loader_applies_steps_to_every_source(sources, source, recipe):
    dataset, (make, model) = sources[source], RECIPES[recipe]
    X = dataset.to_scipy()[0].toarray()
    expected, n_rows = model(X), 0
    for batch in batches_of_every_loader(dataset, steps.fit(dataset, make())):
        places = np.searchsorted(dataset.row_ids, np.asarray(batch.row_ids))
        np.testing.assert_allclose(as_scipy(batch.features).toarray(), expected[places], 1e-5)
        n_rows += len(places)
    assert n_rows == 4 * len(dataset)


@pytest.mark.parametrize("recipe", ["logarithms", "pattern", "function"])
@pytest.mark.parametrize("has_names", [True, False])
def test_a_mixture_with_anndata(sources, tmp_path, recipe, has_names):
    make, model = RECIPES[recipe]
    other = sources["anndata"] if has_names else daskload.convert(COUNTS, tmp_path)
    mixture = daskload.mix([sources["anndata"], other])
    batches = list(daskload.batches(mixture, 1, steps=make()))
    assert len(batches) == 24
    for batch in batches:
        np.testing.assert_allclose(batch.features.toarray(), model(COUNTS)[batch.row_ids], 1e-5)


def test_a_view_without_rows_knows_what_a_function_makes(sources):
    recipe = [lambda block: block[:, :3], steps.RowSums("total")]
    loader = daskload.batches(sources["anndata"].select([]), 5, steps=recipe)
    assert (loader.n_features, list(loader)) == (3, [])
