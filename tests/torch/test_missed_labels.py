"""True labels without a column count as missed, as they would in the full matrix of labels."""

import copy
import io
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from helpers import outputs_of_ranks
from sklearn.metrics import ndcg_score
from test_thresholds import by_scikit_learn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.torch import (
    FeatureDropout,
    Loader,
    RankingMetrics,
    SparseBatch,
    SparseDataset,
    SparseIterableDataset,
    SparseLinear,
    ThresholdMetrics,
)

N_ROWS, KS = 400, (1, 2, 5, 20)
SHARES = [0.1, 0.5, 0.15, 0.12, 0.6, 0.1, 0.45, 0.15]
KEPT = [1, 4, 6]  # fewer than the greater ks
PROPENSITIES = np.array([0.5, 0.9, 0.25])


class Problem(NamedTuple):
    dataset: daskload.Dataset
    fitted: list
    truth: np.ndarray
    logits: np.ndarray  # of the kept labels

    def batch(self, **keywords):
        return next(iter(Loader(self.dataset, N_ROWS, steps=self.fitted, **keywords)))

    def scipy_batch(self):
        return next(iter(daskload.batches(self.dataset, N_ROWS, steps=self.fitted)))

    def measured(self, pairs, device="cpu"):
        """Takes pairs of row ids and what stands for their labels."""
        metrics = RankingMetrics(KS, PROPENSITIES), ThresholdMetrics(len(KEPT))
        for rows, labels in pairs:
            for each in metrics:
                each.update(torch.tensor(self.logits[np.asarray(rows)]).to(device), labels)
        return metrics[0].compute() | metrics[1].compute()

    def expected(self):
        is_true = self.truth > 0
        # The model ranks labels of no row after its own, and never reaches the dropped ones.
        padded = np.c_[self.truth, np.zeros((N_ROWS, max(KS)))]
        scores = np.c_[np.full(self.truth.shape, -99.0), np.full((N_ROWS, max(KS)), -50.0)]
        scores[:, KEPT] = self.logits
        rarities = np.full(padded.shape[1], 1 / PROPENSITIES.min())
        rarities[KEPT] = 1 / PROPENSITIES
        worth = (padded > 0) * rarities
        found = by_scikit_learn(is_true, scores[:, : len(SHARES)] >= 0)
        for k in KS:
            won = np.take_along_axis(worth, np.argsort(-scores)[:, :k], 1)
            hits = (won > 0).sum(1)
            found[f"precision@{k}"] = hits.mean() / k
            found[f"recall@{k}"] = (hits / np.maximum(is_true.sum(1), 1)).mean()
            found[f"ndcg@{k}"] = ndcg_score(padded, scores, k=k)
            found[f"psp@{k}"] = won.sum() / np.sort(worth)[:, -k:].sum()
        return pytest.approx(found, abs=1e-9)


@pytest.fixture(scope="module", params=[1, 4], ids=["pattern", "graded"])
def problem(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    is_true = rng.random((N_ROWS, len(SHARES))) < SHARES
    truth = is_true * rng.integers(1, request.param + 1, is_true.shape)
    logits = rng.normal(size=(N_ROWS, len(KEPT))) + 1.5 * is_true[:, KEPT] - 0.5
    folder = tmp_path_factory.mktemp("missed")
    dataset = daskload.convert(rng.random((N_ROWS, 4)), folder, labels=sp.csr_array(truth))
    dataset = daskload.add_fields(dataset, {"age": np.arange(N_ROWS)})
    return Problem(dataset, steps.fit(dataset, [steps.DropRareLabels(120)]), truth, logits)


def in_workers(dataset, size, **keywords):
    return DataLoader(SparseIterableDataset(dataset, size, **keywords), None, num_workers=2)


def by_index(dataset, size, **keywords):
    rows = SparseDataset(dataset, **keywords)
    return DataLoader(rows, size, collate_fn=rows.collate)


def saved_and_loaded(thing, *, weights_only=False):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.mark.parametrize("load", [Loader, daskload.batches, in_workers, by_index])
@pytest.mark.parametrize("size", [3, 150])
def test_scores_equal_those_on_the_full_matrix(problem, load, size):
    batches = list(load(problem.dataset, size, steps=problem.fitted))
    assert problem.measured((b.row_ids, b) for b in batches) == problem.expected()
    assert list(batches[0].fields) == ["age"]


def test_a_list_of_ids_is_scored_as_its_scores_are(problem):
    batch, metrics = problem.batch(), RankingMetrics(KS, PROPENSITIES)
    metrics.update(np.argsort(-problem.logits[batch.row_ids]), batch)
    found = problem.measured([(batch.row_ids, batch)]) | metrics.compute()
    assert found == problem.expected()


FORMS = {
    "cast": lambda b: b.to(torch.bfloat16),
    "copied": lambda b: b.to(copy=True),
    "deep copy": copy.deepcopy,
    "pickled": lambda b: pickle.loads(pickle.dumps(b)),
    "cast and saved": lambda b: saved_and_loaded(b.to(torch.float64)),
    "dropout": FeatureDropout(),
    "new labels": lambda b: b.replace(labels=b.dense_labels().double()),
    "as a tree": lambda b: tree_map(torch.clone, b),
    "labels": lambda b: b.labels,
    "dense": lambda b: b.dense_labels(),
    "coo": lambda b: b.coo_labels(),
    "saved labels": lambda b: saved_and_loaded(b.labels, weights_only=True),
    "saved dense": lambda b: saved_and_loaded(b.dense_labels(), weights_only=True),
}


@pytest.mark.filterwarnings("ignore:.*[Ss]parse.*:UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_they_stay_with_a_batch_and_its_labels(problem, form):
    batch = problem.batch()
    changed = FORMS[form](batch)
    assert problem.measured([(batch.row_ids, changed)]) == problem.expected()
    assert not isinstance(changed, SparseBatch) or list(changed.fields) == ["age"]


@pytest.mark.parametrize(
    "form",
    [
        lambda b: list(b)[1],
        lambda b: pickle.loads(pickle.dumps(b)),
        lambda b: pickle.loads(pickle.dumps(b.labels)),
        lambda b: SparseBatch.from_scipy(b),
        lambda b: SparseBatch.from_scipy(*b),
    ],
    ids=["Y", "pickled", "pickled Y", "from the batch", "from X and Y"],
)
def test_they_stay_with_a_scipy_batch_and_its_labels(problem, form):
    batch = problem.scipy_batch()
    assert problem.measured([(batch.row_ids, form(batch))]) == problem.expected()


def test_other_or_chosen_columns_have_none_missed(problem):
    batch, metrics = problem.batch(), RankingMetrics([2])
    metrics.update(torch.rand(N_ROWS, 2), batch.replace(labels=torch.ones(N_ROWS, 2)))
    metrics.update(torch.rand(N_ROWS, 3), batch.dense_labels([0, 1, 2]).fill_(1))
    assert metrics.compute()["recall@2"] == pytest.approx((1 + 2 / 3) / 2)


def test_they_reach_the_metrics_on_a_gpu_without_a_wait(problem, gpus):
    batch, metrics = problem.batch(device="cuda"), (RankingMetrics(KS), ThresholdMetrics(3))
    logits = torch.tensor(problem.logits[batch.row_ids]).to("cuda")
    gpus.host_waits.clear()
    for each in metrics:
        each.update(logits, batch)
    assert not gpus.host_waits
    for each in batch, problem.batch().pin_memory().to("cuda"), batch.to("cpu"):
        assert problem.measured([(batch.row_ids, each)], "cuda") == problem.expected()


@pytest.mark.parametrize("objective", ["micro_f1", "macro_f1"])
def test_the_best_thresholds_are_those_for_the_full_matrix(problem, objective):
    batch, ours, full = problem.batch(), ThresholdMetrics(3), ThresholdMetrics(len(SHARES))
    ours.update(problem.logits[batch.row_ids], batch)
    logits = np.full(problem.truth.shape, -np.inf)
    logits[:, KEPT] = problem.logits
    full.update(logits, problem.truth)
    expected = full.best_thresholds(objective=objective)[KEPT]
    assert ours.best_thresholds(objective=objective).tolist() == expected.tolist()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its compiler cannot trace a batch")
def test_a_function_of_the_labels_compiles_whole(problem):
    def total(batch, labels):
        return batch.dense_labels().sum() + labels.sum()

    batch, compiled = problem.batch(), torch.compile(total, fullgraph=True, backend="eager")
    assert compiled(batch, batch.dense_labels()) == 2 * problem.truth[:, KEPT].sum()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="it has no AdditionalInputs")
def test_an_exported_model_takes_batches_with_and_without_them(problem):
    def first(n_rows):
        return next(iter(Loader(problem.dataset, n_rows, fields=[], steps=problem.fitted)))

    model, examples = SparseLinear(4, 2), torch.export.AdditionalInputs()
    examples.add((first(5),))
    examples.add((first(20),))
    exported = torch.export.export(model, (first(5),), dynamic_shapes=examples).module()
    for batch in (
        first(40),
        SparseBatch.from_scipy(np.eye(7, 4, dtype="f4"), np.eye(7, 3, dtype="f4")),
    ):
        torch.testing.assert_close(exported(batch), model(batch))


@pytest.mark.slow
def test_ranks_count_a_missed_label_once_whichever_saw_it(problem, tmp_path):
    (tmp_path / "problem").write_bytes(pickle.dumps(problem))
    script = f"""
import json, pickle, sys
import torch.distributed as dist
from daskload.torch import SparseDataset
rank = int(sys.argv[1])
problem = pickle.load(open("{tmp_path}/problem", "rb"))
dist.init_process_group("gloo", "file://{tmp_path}/store", world_size=3, rank=rank)
rows = SparseDataset(problem.dataset, steps=problem.fitted)
batches = [[], [rows[:4]], [rows[4:]]][rank]
print(json.dumps(problem.measured((batch.row_ids, batch) for batch in batches)))
dist.destroy_process_group()
"""
    outputs = outputs_of_ranks(script, 3)
    assert outputs == [problem.expected()] * 3
