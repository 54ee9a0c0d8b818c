"""What skewed labels need: thresholds, weights and priors."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from helpers import outputs_of_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_curve, precision_recall_fscore_support
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from daskload.torch import SampledOutput, ThresholdMetrics, prior_logits, sparse_bce_with_logits


def problem(seed, n_rows=600):
    """Label 0 never occurs. An explicit -1 is no positive."""
    rng = np.random.default_rng(seed)
    truth = rng.random((n_rows, 6)) < [0, 0.005, 0.05, 0.1, 0.3, 0.6]
    logits = rng.normal(size=truth.shape) + 2.5 * truth + [-3, -4, -9, 0, -1, 4]
    marks = np.where(truth, 2.0, rng.choice([0, -1], truth.shape))
    return torch.tensor(logits, dtype=torch.float32), torch.tensor(marks), truth


def gathered(logits, marks, thresholds=0.5, batch_rows=128, rows=slice(None)):
    metrics = ThresholdMetrics(6, thresholds)
    for scores, labels in zip(*(t[rows].split(batch_rows) for t in (logits, marks)), strict=True):
        metrics.update(scores, labels.to_sparse_csr())
    return metrics


def by_scikit_learn(truth, predicted):
    return {
        f"{mean}_{name}": value
        for mean in ("micro", "macro")
        for name, value in zip(
            ("precision", "recall", "f1"),
            precision_recall_fscore_support(truth, predicted, average=mean, zero_division=0),
            strict=False,
        )
    }


@settings(max_examples=20)
@given(st.integers(0, 99), st.floats(0, 1) | st.lists(st.floats(0, 1), min_size=6, max_size=6))
def test_scores_equal_scikit_learns(device, seed, thresholds):
    logits, marks, truth = problem(seed)
    logits[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = by_scikit_learn(truth, (logits.sigmoid() >= torch.tensor(thresholds)).numpy())
    found = gathered(logits.to(device), marks.to(device), thresholds).compute()
    assert found == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_best_thresholds_reach_the_best_f1(seed):
    logits, marks, truth = problem(seed)
    logits = (logits * 8).round() / 8 + 0.01  # so that the histogram can part any two
    thresholds, scores = gathered(logits, marks).best_thresholds(), logits.sigmoid()

    def assert_best(truth, scores, threshold):
        precision, recall, _ = precision_recall_curve(truth, scores)
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        assert f1_score(truth, scores >= threshold) == pytest.approx(best)

    for label in range(2, 6):
        assert_best(truth[:, label], scores[:, label], thresholds[label])
    assert thresholds[0] == thresholds[1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mean", ["micro", "macro"])
@pytest.mark.parametrize("min_positives", [1, 10, 1000])
def test_no_other_thresholds_do_better_at_the_objective(seed, mean, min_positives):
    rng = np.random.default_rng(seed)
    truth = rng.random((80, 4)) < [0.04, 0.06, 0.3, 0.6]
    logits = (rng.normal(size=truth.shape) + truth + [-1, 0, 1, -1]).round().clip(-2, 2) + 0.01
    metrics = ThresholdMetrics(4)
    metrics.update(torch.tensor(logits), torch.tensor(truth))
    chosen = metrics.best_thresholds(min_positives, objective=f"{mean}_f1").logit().numpy()

    is_rare = truth.sum(0) < min_positives
    every = np.array(list(itertools.product(range(-2, 4), repeat=4)))
    allowed = every[[len(set(edges[is_rare])) <= 1 for edges in every]]
    predicted = logits >= allowed[:, None]
    axes = (1, 2) if mean == "micro" else 1
    scores = 2 * (predicted & truth).sum(axes) / np.maximum((1 * predicted + truth).sum(axes), 1)
    best = scores.reshape(len(allowed), -1).mean(1).max()
    assert f1_score(truth, logits >= chosen, average=mean, zero_division=0) == pytest.approx(best)
    assert len(set(chosen[is_rare])) <= 1


def test_a_threshold_lies_midway_between_the_classes():
    metrics = ThresholdMetrics(1)
    with torch.inference_mode():
        metrics.update(torch.tensor([[-6.0], [2.0]]).half(), torch.tensor([[0.0], [1.0]]))
    assert metrics.best_thresholds(1).logit().item() == pytest.approx(-2, abs=0.05)
    metrics.reset()
    assert set(metrics.compute().values()) == {0}
    with pytest.raises(ValueError, match="No positive"):
        metrics.best_thresholds()


def test_wrong_shapes_and_logits_for_thresholds_are_refused(batch):
    for thresholds in (-1.5, [0.5] * 3, np.nan):
        with pytest.raises(ValueError, match="probability"):
            ThresholdMetrics(12, thresholds)
    for n_labels, logits in [(12, torch.ones(50, 11)), (11, torch.ones(50, 12))]:
        with pytest.raises(ValueError, match="shape"):
            ThresholdMetrics(n_labels).update(logits, batch)


@pytest.mark.slow
def test_three_ranks_give_what_one_does(tmp_path):
    script = f"""
import json, sys, torch.distributed as dist
from test_thresholds import gathered, problem
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://{tmp_path}/store", world_size=3, rank=rank)
metrics = gathered(*problem(0)[:2], 0.3, rows=[slice(0), slice(0, 70), slice(70, None)][rank])
print(json.dumps([metrics.compute(), metrics.best_thresholds().tolist()]))
dist.destroy_process_group()
"""
    outputs = outputs_of_ranks(script, 3)
    logits, marks, truth = problem(0)
    for scores, thresholds in outputs:
        assert scores == pytest.approx(by_scikit_learn(truth, logits.sigmoid() >= 0.3), abs=1e-12)
        assert thresholds == gathered(logits, marks).best_thresholds().tolist()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("factors", [3, [7.5], np.arange(6.0), torch.arange(6)], ids=str)
def test_pos_weight_equals_torchs_loss_and_gradient(device, reduction, factors):
    logits, _, truth = (torch.as_tensor(each, device=device) for each in problem(0, 50))
    logits, rows = (20 * logits.double()).requires_grad_(), torch.rand(50, device=device).double()
    ours = sparse_bce_with_logits(
        logits, truth, row_weights=rows, pos_weight=factors, reduction=reduction
    )
    theirs = binary_cross_entropy_with_logits(
        logits,
        truth.double(),
        rows[:, None],
        pos_weight=torch.as_tensor(factors, device=device).double(),
        reduction=reduction,
    )
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)))


def test_pos_weight_in_a_sampled_output(device):
    truth = torch.tensor(problem(0)[2][:, 2:], device=device).float()  # all are in the batch
    factors, hidden = torch.tensor([9.0, 5, 2, 0.5]), torch.randn(600, 3, device=device)
    layer = SampledOutput(3, 4, pos_weight=factors).to(device)
    assert list(layer.state_dict()) == ["weight", "bias", "pos_weight"]
    for given_factors, used in [(None, factors), (2, torch.tensor(2.0))]:
        ours = layer(hidden, truth, pos_weight=given_factors, reduction="mean")
        theirs = binary_cross_entropy_with_logits(layer(hidden), truth, pos_weight=used.to(device))
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in (ours, theirs)))
    with pytest.raises(ValueError, match="each of the 4 labels"):
        layer(hidden, truth, pos_weight=[1, 2])


def test_prior_logits_are_finite_and_near_the_rates():
    logits = prior_logits([0, 100, 5000, 10_000], 10_000)
    assert logits.isfinite().all()
    assert logits.sigmoid().tolist() == pytest.approx([0, 0.01, 0.5, 1], abs=1e-4)
    with pytest.raises(ValueError, match="n_rows"):
        prior_logits([11], 10)


@pytest.mark.parametrize("n_rows", [600, 3])
@pytest.mark.parametrize("method", ["compute", "best_thresholds"])
def test_probabilities_are_refused(n_rows, method):
    logits, marks, _ = problem(0, n_rows)
    with pytest.raises(ValueError, match=r"probabilities.*torch\.logit"):
        getattr(gathered(logits.sigmoid(), marks), method)()
    cured = gathered(torch.logit(logits.sigmoid()), marks)
    assert cured.compute() == gathered(logits, marks).compute()


def test_logits_from_0_to_1_can_be_scored():
    logits, marks, truth = problem(0)
    logits = logits.sigmoid()
    metrics = ThresholdMetrics(6, 0.6, assume_logits=True)
    metrics.update(logits, marks)
    assert metrics.compute() == pytest.approx(by_scikit_learn(truth, logits.sigmoid() >= 0.6))
    assert gathered(0 * logits, marks).compute()["micro_recall"] == 1  # as a model may start


@pytest.mark.parametrize("value", [0.05, np.nan])
def test_soft_labels_are_refused(value):
    logits, labels = torch.tensor([[2.0, 2]]), torch.tensor([[1, value]])
    metrics = ThresholdMetrics(2)
    with pytest.raises(ValueError, match=r"yes or no.*>= 0\.5"):
        metrics.update(logits, labels)
    metrics.update(logits, labels >= 0.5)
    assert metrics.compute()["micro_precision"] == 0.5


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, sp.coo_matrix])
def test_numpy_and_scipy_are_scored(form):
    logits, _, truth = problem(0)
    metrics = ThresholdMetrics(6)
    metrics.update(logits.numpy(), form(truth))
    assert metrics.compute() == pytest.approx(by_scikit_learn(truth, logits >= 0))


@pytest.mark.parametrize("shift", [20, 50])
def test_logits_that_no_threshold_suits_are_refused(shift):
    logits, marks, _ = problem(0)
    with pytest.raises(ValueError, match=r"above the logit 12.*Divide"):
        gathered(logits + shift, marks).best_thresholds()
    gathered((logits + shift) / 10, marks).best_thresholds()
    with pytest.raises(ValueError, match="diverged"):
        gathered(logits * torch.nan, marks).best_thresholds()
    with pytest.raises(ValueError, match="objective must be"):
        gathered(logits, marks).best_thresholds(objective="f1")


def test_candidates_count_as_if_no_other_label_had_a_chance():
    logits, marks, truth = problem(3)
    candidates = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)).topk(3)[1]
    few = ThresholdMetrics(6)
    few.update(logits.gather(1, candidates), marks.to_sparse_csr(), candidates=candidates.numpy())
    others_lost = torch.full_like(logits, -99).scatter(1, candidates, logits.gather(1, candidates))
    assert few.compute() == pytest.approx(by_scikit_learn(truth, others_lost >= 0))
    assert_close(few.best_thresholds(), gathered(others_lost, marks).best_thresholds())
    with pytest.raises(ValueError, match="both need the shape"):
        few.update(logits, marks, candidates=candidates)
