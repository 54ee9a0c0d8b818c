"""Ranking metrics on ties, on graded labels and on other libraries' arrays."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.metrics import ndcg_score

import daskload
from daskload.torch import RankingMetrics, SampledOutput


def measured(predictions, labels, ks=(1, 2, 3), propensities=None):
    metrics = RankingMetrics(ks, propensities)
    metrics.update(predictions, labels)
    return metrics.compute()


def test_a_constant_model_scores_as_a_random_one():
    for column in range(4):
        results = measured(torch.zeros(1, 4), torch.eye(4)[column : column + 1])
        assert results["precision@1"] == results["ndcg@1"] == 0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ties_give_the_mean_over_their_orders(device, dtype):
    rng = np.random.default_rng(0)
    scores = rng.choice([-np.inf, 0, 1, 2], (30, 4))
    truth = torch.tensor(rng.integers(3, size=(30, 4)), device=device)
    propensities = [0.1, 0.2, 0.5, 1]
    by_order = []
    for order in itertools.permutations(range(4)):
        ids = np.lexsort([np.broadcast_to(order, scores.shape), -scores])
        by_order.append(measured(torch.tensor(ids, device=device), truth, (1, 2, 3), propensities))
    expected = {name: np.mean([each[name] for each in by_order]) for name in by_order[0]}
    scores = torch.tensor(scores, dtype=dtype, device=device)
    found = measured(scores, truth, (1, 2, 3), propensities)
    assert found == pytest.approx(expected, abs=1e-12)
    assert measured(scores, truth, [1], propensities).items() <= found.items()


@pytest.mark.parametrize("decimals", [1, 9], ids=["tied", "distinct"])
@pytest.mark.parametrize("grades", [[0, 0, 1, 2, 4], [0, 0.05, 0.3]], ids=["ratings", "rates"])
def test_ndcg_takes_the_labels_values_as_gains(grades, decimals):
    rng = np.random.default_rng(0)
    truth, scores = rng.choice(grades, (200, 9)), rng.random((200, 9)).round(decimals)
    truth[0] = 0
    ks = 1, 4, 9, 20
    found = measured(torch.tensor(scores), torch.tensor(truth), ks)
    for k in ks:
        assert found[f"ndcg@{k}"] == pytest.approx(ndcg_score(truth, scores, k=k), abs=1e-12)

    in_pieces = RankingMetrics(ks)
    for rows in np.array_split(rng.permutation(200), 7):
        in_pieces.update(torch.tensor(scores[rows]), torch.tensor(truth[rows]))
    assert in_pieces.compute() == found


def test_a_list_of_ids_is_graded_too():
    assert measured(torch.tensor([[0]]), torch.tensor([[1.0, 4, 0]]), [1]) == {
        "precision@1": 1,
        "recall@1": 0.5,
        "ndcg@1": 0.25,
    }


def test_a_nan_score_takes_a_rank_and_earns_nothing():
    results = measured(torch.tensor([[1, torch.nan, 1]]), torch.tensor([[1.0, 1, 0]]))
    assert [results[f"recall@{k}"] for k in (1, 2, 3)] == [0, 0.25, 0.5]


def test_a_batch_without_rows_or_without_labels():
    for n_rows in 0, 2:
        results = measured(torch.ones(n_rows, 4), torch.zeros(n_rows, 4), propensities=[1] * 4)
        assert set(results.values()) == {0}


@pytest.mark.parametrize("most_scores", [2**24, 70], ids=["whole", "in slices"])
def test_topk_puts_the_lower_of_tied_labels_first_for_every_k(device, monkeypatch, most_scores):
    monkeypatch.setattr("daskload.torch.nn.layers._MOST_SCORES", most_scores, raising=False)
    torch.manual_seed(0)
    layer, hidden = SampledOutput(2, 50).to(device), torch.randint(2, (5, 2), device=device).float()
    layer.weight.data.round_()
    expected = layer(hidden).sort(descending=True, stable=True)
    for k in 1, 2, 5, 20, 50, 60:
        scores, labels = layer.topk(hidden, k)
        assert torch.equal(labels, expected.indices[:, :k])
        assert torch.equal(scores, expected.values[:, :k])


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, sp.coo_matrix, np.ndarray.tolist])
def test_numpy_and_scipy_are_scored(form):
    rng = np.random.default_rng(0)
    truth, scores = rng.integers(2, size=(20, 6)), rng.random((20, 6))
    expected = measured(torch.tensor(scores), torch.tensor(truth))
    assert measured(scores, form(truth)) == expected
    assert measured(scores.argsort()[:, ::-1].astype(np.uint32), form(truth)) == expected


def test_a_batch_without_torch_is_scored(dataset):
    batch = next(iter(daskload.batches(dataset, 50)))
    scores = np.random.default_rng(0).random((50, 12))
    expected = ndcg_score(batch.labels.toarray(), scores, k=3)
    assert measured(scores, batch)["ndcg@3"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predictions", "labels", "complaint"),
    [
        (sp.eye_array(3), np.eye(3), r"predictions\.toarray\(\)"),
        (torch.eye(3).to_sparse(), np.eye(3), r"predictions\.to_dense\(\)"),
        ([[1, 2], [0]], np.eye(3), "predictions must be a tensor or an array"),
        (np.eye(3), np.arange(3), "labels must be a matrix"),
        (np.eye(3), torch.arange(3), r"shape \(rows, n_labels\)"),
        (np.eye(3), np.diag([1, np.inf, 1]), "NaN or infinite"),
    ],
)
def test_what_cannot_be_scored_is_named(predictions, labels, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        measured(predictions, labels)
