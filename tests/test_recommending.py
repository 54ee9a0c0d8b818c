"""The recommending guide on the real MovieLens 100K, against an evaluation in plain NumPy."""

from pathlib import Path

import numpy as np
import pytest
import torch
from manual import blocks_of, run

from daskload.torch import SparseBatch

GUIDE = Path(__file__).parents[1] / "docs/guides/recommending.md"


def histories_in(file):
    """Lists each user's lines by time, with ties in the file's order."""
    lines = np.loadtxt(file, np.int64, skiprows=1)
    lines = lines[np.lexsort([lines[:, 3], lines[:, 0]])]
    return np.split(lines, np.flatnonzero(np.diff(lines[:, 0])) + 1)


def plain_metrics(scores, histories):
    """Scores each user's last item. It is equally likely to have each rank of its tie."""
    by_user = []
    for own, lines in zip(scores, histories, strict=True):
        candidates, last = np.delete(own, lines[:-1, 1]), own[lines[-1, 1]]
        ranks = 1 + (candidates > last).sum() + np.arange((candidates == last).sum())
        is_hit = ranks <= 10
        by_user.append(np.mean([is_hit, is_hit / np.log2(ranks + 1), is_hit / ranks], axis=1))
    return dict(zip(["hit_rate@10", "ndcg@10", "mrr@10"], np.mean(by_user, axis=0), strict=True))


@pytest.mark.slow
def test_both_models_beat_popularity_on_movielens(real_data, tmp_path, monkeypatch):
    file = real_data / "ml-100k/ml-100k.inter"
    if not file.exists():
        pytest.skip("needs ml-100k/ml-100k.inter among the real data sets")
    (tmp_path / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    guide = {"__name__": "__main__"}
    for block in blocks_of(GUIDE):
        if block.runs:
            run(block, guide)

    # These inputs come from the file itself, so a leak in the loader's would show as a difference.
    histories = histories_in(file)
    records = [
        {guide["item"]: lines[:-1, 1].tolist(), guide["rating"]: lines[:-1, 2].tolist()}
        for lines in histories
    ]
    batch = SparseBatch.from_scipy(guide["encoder"](records))
    results = guide["results"]
    for name, model in guide["models"].items():
        with torch.no_grad():
            expected = plain_metrics(model(batch).numpy(), histories)
        assert {key: results[name][key] for key in expected} == pytest.approx(expected, abs=1e-9)
    for name in "autoencoder", "self-attention":
        for key in "hit_rate@10", "ndcg@10":
            assert results[name][key] > 1.2 * results["popularity"][key]
