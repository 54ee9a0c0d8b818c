"""The ranking guide, on LightGBM's own files."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT
from manual import blocks_of, run
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import ndcg_score

from daskload.torch import SparseBatch


@pytest.mark.slow
def test_the_guide_ranks_well_and_scores_as_scikit_learn_does(real_data, tmp_path, monkeypatch):
    if not (real_data / "ranking").is_dir():
        pytest.skip("needs LightGBM's ranking files")
    for file in (real_data / "ranking").iterdir():
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks_of(ROOT / "docs/guides/ranking.md"):
        if block.runs:
            run(block, names)

    X, grades = load_svmlight_file("rank.test", n_features=300, zero_based=False, dtype=np.float32)
    with torch.no_grad():
        scores = names["model"](SparseBatch.from_scipy(X)).numpy()
    cuts = np.loadtxt("rank.test.query", int).cumsum()[:-1]
    by_query = zip(np.split(grades, cuts), np.split(scores, cuts), strict=True)
    expected = np.mean([ndcg_score([truth], [ours], k=10) for truth, ours in by_query])
    assert names["ndcg"](names["test"]) == pytest.approx(expected, abs=1e-9)
    assert expected >= 0.75
