"""Ranking metrics on ties, on graded labels and on other libraries' arrays."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.metrics import ndcg_score

import daskload
from daskload.dataset.scipy_batch import ScipyBatch
from daskload.torch import Loader, RankingMetrics, SampledOutput, SparseBatch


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


def plain_metrics(ranked, truth, ks):
    """Scores one row's list of labels, from the definitions."""
    results = {}
    for k in ks:
        gains = np.array([truth[label] for label in ranked[:k]], float)
        best = np.sort(truth)[::-1][:k]
        dcg, best_dcg = (each @ (1 / np.log2(np.arange(len(each)) + 2)) for each in (gains, best))
        hits = np.flatnonzero(gains > 0)
        results |= {
            f"precision@{k}": len(hits) / k,
            f"recall@{k}": len(hits) / max((truth > 0).sum(), 1),
            f"ndcg@{k}": dcg / best_dcg if best_dcg else 0,
            f"hit_rate@{k}": len(hits) > 0,
            f"mrr@{k}": 1 / (hits[0] + 1) if len(hits) else 0,
        }
    return results


def mean_of(results):
    return {name: np.mean([each[name] for each in results]) for name in results[0]}


def over_all_orders(scores, truth, ks, candidates):
    orders = itertools.permutations(candidates)
    return mean_of([plain_metrics(sorted(o, key=lambda i: -scores[i]), truth, ks) for o in orders])


@pytest.mark.parametrize(
    "form", [np.asarray, sp.coo_array, torch.tensor, lambda x: torch.tensor(x).to_sparse_csr()]
)
def test_excluded_labels_take_no_rank_and_share_none(device, form):
    rng = np.random.default_rng(0)
    scores = rng.choice([-np.inf, 0, 1, np.inf], (40, 4))
    truth, seen = rng.integers(3, size=(40, 4)), rng.integers(2, size=(40, 4))
    seen[0], seen[1] = 1, 0
    for ks in (1, 2), (3, 6):
        rows = zip(scores, truth, seen, strict=True)
        expected = mean_of([over_all_orders(s, t, ks, np.flatnonzero(x == 0)) for s, t, x in rows])
        metrics = RankingMetrics(ks, also=["hit_rate", "mrr"])
        given = torch.tensor(scores, device=device)
        metrics.update(given, truth, exclude=form(seen))
        assert metrics.compute() == pytest.approx(expected, abs=1e-12)
        assert np.array_equal(given.cpu(), scores)


def test_an_item_that_was_rated_0_is_excluded():
    seen = sp.csr_array(([0.0], [0], [0, 1]), shape=(1, 2))
    metrics = RankingMetrics([1])
    metrics.update([[2.0, 1.0]], [[0, 1]], exclude=seen)
    assert metrics.compute()["recall@1"] == 1


@pytest.mark.parametrize("most_scores", [2**24, 70], ids=["whole", "in slices"])
def test_topk_leaves_out_the_excluded_and_is_scored_alike(device, monkeypatch, most_scores):
    monkeypatch.setattr("daskload.torch.nn.layers._MOST_SCORES", most_scores)
    torch.manual_seed(0)
    layer, hidden = SampledOutput(2, 30).to(device), torch.randint(2, (6, 2), device=device).float()
    layer.weight.data.round_()
    rng = np.random.default_rng(0)
    seen = rng.random((6, 30)) < np.array([0, 0.2, 0.5, 0.5, 0.9, 1])[:, None]
    truth = rng.integers(2, size=(6, 30))
    whole = layer(hidden).sort(descending=True, stable=True).indices.cpu().numpy()
    lists = [ids[~is_seen[ids]].tolist() for ids, is_seen in zip(whole, seen, strict=True)]

    scores, labels = layer.topk(hidden, 8, exclude=sp.csr_array(seen))
    assert labels.tolist() == [(ids + [-1] * 8)[:8] for ids in lists]
    logits = layer(hidden).gather(1, labels.clamp(min=0))
    assert torch.equal(scores, logits.masked_fill(labels < 0, -torch.inf))

    expected = mean_of([plain_metrics(*row, [8]) for row in zip(lists, truth, strict=True)])
    for ids, exclude in (labels, None), (labels, seen), (whole, seen):
        metrics = RankingMetrics([8], also=["hit_rate", "mrr"])
        metrics.update(ids, truth, exclude=exclude)
        assert metrics.compute() == pytest.approx(expected)
    with pytest.raises((ValueError, RuntimeError), match="too short"):
        metrics.update(whole[:, :8], truth, exclude=seen)


def test_what_cannot_be_excluded_is_named():
    batch = SparseBatch.from_scipy(np.eye(3), np.eye(3))
    with pytest.raises(TypeError, match=r"pass batch\.features"):
        RankingMetrics().update(torch.eye(3), batch, exclude=batch)
    with pytest.raises(ValueError, match=r"shape \(3, 3\), and the labels have \(3, 5\)"):
        SampledOutput(2, 5).topk(torch.ones(3, 2), 1, exclude=batch.features)
    with pytest.raises(ValueError, match="also lists some of"):
        RankingMetrics(also="map")


def queries(sizes, labels=None):
    n_rows = sum(sizes)
    return ScipyBatch(
        sp.csr_array((n_rows, 1)),
        None if labels is None else sp.csr_array(labels),
        np.arange(n_rows),
        np.zeros(n_rows, np.int64),
        np.ones(n_rows, np.float32),
        group_offsets=np.cumsum([0, *sizes]),
    )


@pytest.mark.parametrize("decimals", [1, 9], ids=["tied", "distinct"])
def test_each_query_has_scikit_learns_ndcg(device, decimals):
    rng = np.random.default_rng(0)
    sizes, ks = rng.integers(2, 25, 40).tolist(), (1, 5, 10)
    grades, scores = rng.choice([0, 0, 0, 1, 2, 4], sum(sizes)), rng.random(sum(sizes))
    grades[: sizes[0]] = 0
    scores = scores.round(decimals)
    cuts = np.cumsum(sizes)[:-1]
    pairs = list(zip(np.split(grades, cuts), np.split(scores, cuts), strict=True))
    whole, apart = RankingMetrics(ks), RankingMetrics(ks)
    whole.update(torch.tensor(scores, device=device)[:, None], queries(sizes), grades=grades)
    apart.update(np.empty(0), queries([]), grades=np.empty(0))
    for own_grades, own_scores in pairs:
        apart.update(own_scores, queries([len(own_grades)], own_grades[:, None]))
    assert whole.compute() == apart.compute()
    for k in ks:
        expected = np.mean([ndcg_score([g], [s], k=k) for g, s in pairs])
        assert whole.compute()[f"ndcg@{k}"] == pytest.approx(expected, abs=1e-12)


def test_an_svmlight_files_queries_are_scored_and_its_classes_refused(device, tmp_path):
    rng = np.random.default_rng(0)
    qids = np.repeat(np.arange(30), rng.integers(2, 15, 30))
    grades, scores = rng.integers(5, size=len(qids)), rng.integers(1, 9, len(qids))
    file = tmp_path / "queries.svm"
    np.savetxt(file, np.column_stack([grades, qids, scores]), "%d qid:%d 1:%d")
    dataset = daskload.convert(
        file, tmp_path / "data", fields=["qid", "target"], n_labels=5, groups="qid"
    )
    metrics = RankingMetrics([5])
    for batch in Loader(dataset, 7, groups="qid", device=device):
        metrics.update(batch.dense_features(), batch, grades=batch.fields["target"])
    expected = [ndcg_score([grades[qids == q]], [scores[qids == q]], k=5) for q in range(30)]
    assert metrics.compute()["ndcg@5"] == pytest.approx(np.mean(expected), abs=1e-12)
    with pytest.raises(ValueError, match="labels are classes"):
        metrics.update(batch.dense_features(), batch)


def test_short_queries_leave_their_other_ranks_empty():
    rng = np.random.default_rng(0)
    sizes, ks = rng.integers(1, 5, 40).tolist(), (1, 3, 6)
    grades, scores = rng.integers(3, size=sum(sizes)), rng.choice([-np.inf, -1, 0], sum(sizes))
    cuts = np.cumsum(sizes)[:-1]
    pairs = zip(np.split(scores, cuts), np.split(grades, cuts), strict=True)
    expected = mean_of([over_all_orders(s, g, ks, range(len(g))) for s, g in pairs])
    metrics = RankingMetrics(ks, also=["hit_rate", "mrr"])
    metrics.update(scores, queries(sizes), grades=grades)
    assert metrics.compute() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("scores", "batch", "keywords", "complaint"),
    [
        (np.ones(3), lambda: queries([3], np.eye(3)), {}, r'classes.*fields=\["target"\]'),
        (np.ones(3), lambda: queries([3]), {}, "no labels to take the grades from"),
        (np.ones((1, 3)), lambda: queries([3]), {"grades": [0, 1, 2]}, "one score for each"),
        (np.ones(3), lambda: queries([3]), {"grades": np.eye(3)}, "one grade for each"),
        (np.ones(3), lambda: queries([3]), {"grades": [0, 1, np.nan]}, "NaN or infinite"),
        (np.ones(3), lambda: queries([3]), {"exclude": np.eye(3)}, "Leave them out"),
        (np.ones(3), lambda: np.eye(3), {"grades": [0, 1, 2]}, "a loader with groups="),
        (np.ones(3), lambda: np.ones((3, 1)), {}, "a loader with groups="),
    ],
)
def test_queries_that_cannot_be_scored_are_named(scores, batch, keywords, complaint):
    with pytest.raises(ValueError, match=complaint):
        RankingMetrics().update(scores, batch(), **keywords)
