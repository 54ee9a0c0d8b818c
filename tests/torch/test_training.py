"""Layers, losses and metrics, against dense computations."""

import numpy as np
import pytest
import torch
from helpers import ROOT, python, random_matrix
from manual import blocks_of
from sklearn.metrics import ndcg_score
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

import daskload
from daskload.torch import (
    Loader,
    RankingMetrics,
    SampledOutput,
    SparseLinear,
    label_propensities,
    sparse_bce_with_logits,
)


@pytest.mark.parametrize("sparse", [False, True])
def test_sparse_linear(batch, sparse):
    layer = SparseLinear(60, 5, sparse=sparse).to(batch.device)
    expected = batch.dense_features() @ layer.weight + layer.bias
    assert_close(layer(batch.features), expected)
    ours, theirs = (
        torch.autograd.grad(o.square().sum(), layer.weight)[0] for o in (layer(batch), expected)
    )
    assert ours.is_sparse == sparse
    assert_close(ours.to_dense(), theirs)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("scale", [0, 1, 200])
def test_the_loss_and_its_gradient_equal_torchs(batch, reduction, scale):
    torch.manual_seed(0)
    logits = (
        scale * torch.randn(50, 12, dtype=torch.float64, device=batch.device)
    ).requires_grad_()
    weights = torch.rand(50, dtype=torch.float64, device=batch.device)
    ours = sparse_bce_with_logits(logits, batch, row_weights=weights, reduction=reduction)
    theirs = binary_cross_entropy_with_logits(
        logits, batch.dense_labels().double(), weights[:, None], reduction=reduction
    )
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)))


def test_the_sampled_loss_is_unbiased(device):
    torch.manual_seed(0)
    layer, hidden = (
        SampledOutput(4, 200, n_negatives=20).to(device),
        torch.randn(6, 4, device=device),
    )
    layer.bias.data.normal_()
    labels = (torch.rand(6, 200, device=device) < 0.05).float()
    full = binary_cross_entropy_with_logits(layer(hidden), labels, reduction="sum") / 6
    sampled = torch.stack([layer(hidden, labels.to_sparse_csr()) for _ in range(1500)])
    assert sampled.std() > 0.05 * full
    assert_close(sampled.mean(), full, rtol=0.015, atol=0)
    ours, theirs = (torch.autograd.grad(loss, layer.weight)[0] for loss in (sampled.mean(), full))
    assert (ours - theirs).norm() < 0.12 * theirs.norm()


def test_topk_over_slices_of_the_labels():
    torch.manual_seed(0)
    layer, hidden = SampledOutput(3, 9000), torch.randn(4096, 3)
    assert_close(layer.topk(hidden, 4)[0], layer(hidden).topk(4).values)
    scores, labels = layer.topk(hidden, 4)
    assert_close(layer(hidden).gather(1, labels), scores)


SCORES = np.random.default_rng(0).random((1000, 12))
PROPENSITIES = label_propensities(np.arange(12) ** 3, 1000)


def measured(loader):
    metrics = RankingMetrics((1, 3, 5), PROPENSITIES)
    for batch in loader:
        metrics.update(torch.tensor(SCORES[batch.row_ids], device=batch.device), batch)
    return metrics.compute()


def test_metrics_equal_a_dense_computation(dataset, source, device):
    results, truth = measured(Loader(dataset, 77, device=device)), source.labels.toarray()
    assert results == measured(Loader(dataset, 1000, seed=1))
    for k in (1, 3, 5):
        best, gains = np.argsort(-SCORES)[:, :k], truth / PROPENSITIES
        hits = np.take_along_axis(truth, best, 1).sum(1, dtype=float)
        expected = {
            "precision": hits.mean() / k,
            "recall": (hits / np.maximum(truth.sum(1), 1)).mean(),
            "ndcg": ndcg_score(truth, SCORES, k=k),
            "psp": np.take_along_axis(gains, best, 1).sum() / np.sort(gains)[:, -k:].sum(),
        }
        assert {name: results[f"{name}@{k}"] for name in expected} == pytest.approx(
            expected, rel=1e-7
        )


@pytest.mark.slow
def test_metrics_sum_exactly_over_ranks(dataset, tmp_path):
    script = f"""
import os, sys, torch.distributed as dist
sys.path.insert(0, {__file__.rpartition("/")[0]!r})
from test_training import Loader, measured
rank = int(os.fork() == 0)
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
results = measured(Loader({dataset.url!r}, 99))
dist.destroy_process_group()
if rank == 0:
    os.wait()
    print(results)
"""
    assert python("-c", script).stdout.splitlines()[-1] == str(measured(Loader(dataset, 50)))


def test_metrics_ignore_the_default_device(dataset):
    expected = measured(Loader(dataset, 500))
    with torch.device("meta"):
        assert measured(Loader(dataset, 500)) == expected


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_a_matrix_of_0_and_1_is_not_taken_for_label_ids(batch, dtype):
    marks, metrics = batch.dense_labels().to(dtype), RankingMetrics([1])
    with pytest.raises(ValueError, match=r"0 and 1.*float scores.*integer label ids"):
        metrics.update(marks, batch)
    metrics.update(marks.float(), batch)
    assert metrics.compute()["precision@1"] == marks.any(1).sum().item() / 50


def test_lists_of_ids_of_any_width_are_scored():
    for ids, n_labels in [([[1, 0, 0]], 4), ([[2, 1, 1, 1]], 4), ([[1, 0]], 2)]:
        metrics = RankingMetrics([2])
        metrics.update(torch.tensor(ids), torch.eye(n_labels)[1:2])
        assert metrics.compute()["recall@2"] == 1
    for ids in ([1], [[1, 0], [1, 0]]):
        with pytest.raises(ValueError, match=r"float scores.*integer label ids"):
            metrics.update(torch.tensor(ids), torch.eye(2)[1:2])


def test_the_manual_scores_against_the_sources_labels(source, tmp_path, monkeypatch):
    labels = random_matrix(1000, 400, per_row=3, seed=5).sign()  # most of them rare
    daskload.convert(source.features, tmp_path / "data/train", labels=labels)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    blocks, names = blocks_of(ROOT / "docs/training.md"), {}
    examples = [block.text for block in blocks if block.runs and block.language == "python"]
    exec("\n".join(examples), names)
    train, valid = daskload.transform(names["train"], "copy", names["fitted"]), names["valid"]
    assert 5 < train.n_labels < 200
    (batch,) = Loader(valid, len(valid), steps=train.steps[:-1])
    best = train.source_labels[names["last"](names["first"](batch)).topk(5).indices]
    truth = labels.toarray()[batch.row_ids]
    recall = np.take_along_axis(truth, best, 1).sum(1) / np.maximum(truth.sum(1), 1)
    assert names["metrics"].compute()["recall@5"] == pytest.approx(recall.mean())
    assert recall.mean() > 0


def test_a_repeated_prediction_counts_once_and_propensities_must_fit():
    metrics, labels = RankingMetrics([3]), torch.eye(4)[3:].to_sparse_csr()
    metrics.update(torch.tensor([[3, 3, 3]]), labels)
    assert metrics.compute()["recall@3"] == 1
    metrics.update(torch.full((1, 4), torch.nan), torch.ones(1, 4))
    assert metrics.compute()["recall@3"] == 0.5
    with pytest.raises(ValueError, match="12 propensities, for 4 labels"):
        RankingMetrics([1], PROPENSITIES).update(torch.tensor([[3]]), labels)
