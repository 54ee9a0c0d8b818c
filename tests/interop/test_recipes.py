"""The manual's recipes for XGBoost and JAX, as they are printed."""

import re

import numpy as np
import pandas as pd
import pytest
import xgboost
from helpers import ROOT, random_matrix

import daskload


@pytest.fixture
def problem(tmp_path, monkeypatch):
    """A label is set where one of its three features is."""
    monkeypatch.chdir(tmp_path)
    X = random_matrix(5000, 30, per_row=6, seed=0)
    Y = (X.toarray()[:, :9] > 0).reshape(-1, 3, 3).any(2)
    return X, Y, *daskload.convert(X, "data", labels=Y).split([0.8, 0.2])


def run(heading, train, valid):
    section = (ROOT / "docs/frameworks.md").read_text().split(f"## {heading}")[1]
    names = {"daskload": daskload, "train": train, "valid": valid}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


def test_xgboost_learns_what_it_does_in_memory(problem):
    X, Y, train, valid = problem
    names = run("XGBoost", train, valid)
    assert (names["matrix"].num_row(), names["matrix"].num_nonmissing()) == (
        4000,
        X[train.row_ids].nnz,
    )
    scores = np.stack(pd.read_parquet("out/boosted")["scores"])
    whole = xgboost.QuantileDMatrix(X[train.row_ids], Y[train.row_ids])
    expected = xgboost.train(names["settings"], whole, 20).predict(
        xgboost.DMatrix(X[valid.row_ids])
    )
    np.testing.assert_allclose(scores, expected, atol=0.05)
    assert ((scores > 0.5) == Y[valid.row_ids]).mean() > 0.99


def test_jax_learns_and_compiles_a_few_times(problem):
    X, Y, train, valid = problem
    names = run("JAX", train, valid)
    weights, bias = map(np.asarray, names["parameters"])
    assert ((X @ weights + bias > 0) == Y)[valid.row_ids].mean() > 0.85
    assert names["step"]._cache_size() <= 4
    batch = next(iter(daskload.batches(valid, 700, fixed_shapes=True)))
    logits = names["logits_of"](names["parameters"], batch.fixed)
    np.testing.assert_allclose(logits[:500], batch.features @ weights + bias, atol=1e-4)
