"""Training and evaluating in a real process group of two."""

import logging
import multiprocessing
import os
import re
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, flat, free_port, row_ids, wait_until
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import daskload
from daskload.torch import (
    LazyAdam,
    Loader,
    RankingMetrics,
    SampledOutput,
    SparseIterableDataset,
    SparseLinear,
)

pytestmark = [pytest.mark.integration, pytest.mark.timeout(120)]

EVERY_ROW = list(range(1000))


@pytest.fixture(scope="module")
def ranks():
    """Two processes for all the tests, since starting them takes longer than any test."""
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context) as first,
        ProcessPoolExecutor(1, context) as second,
    ):
        yield first, second


@pytest.fixture
def on_ranks(ranks, dataset, tmp_path):
    """Calls `function(rank, dataset, folder, ...)` on both, and gives their results."""

    def run(function, *arguments):
        shared = function, dataset.url, tmp_path, free_port(), *arguments
        futures = [pool.submit(in_group, rank, *shared) for rank, pool in enumerate(ranks)]
        return [future.result() for future in futures]

    return run


def in_group(rank, function, url, folder, port, *arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}):
        store, timeout = f"file://{folder}/store", timedelta(seconds=30)
        dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
        try:
            with warnings.catch_warnings(action="ignore"):
                return function(rank, daskload.open_dataset(url), folder, *arguments)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


class Network(nn.Module):
    def __init__(self, is_sampled):
        super().__init__()
        torch.manual_seed(0)
        self.first = SparseLinear(60, 4, sparse=True)
        self.last = SampledOutput(4, 12, n_negatives=3, sparse=True)
        self.is_sampled = is_sampled

    def forward(self, batch):
        torch.manual_seed(int(batch.row_ids[0]))
        hidden = self.first(batch)
        return self.last(hidden, batch) if self.is_sampled else self.last(hidden).square().mean()


def names_of(model):
    parameters = [name for name, _ in model.named_parameters()]
    return parameters, list(model.state_dict()), repr(model), repr(dict(model.named_modules()))


def train_sparse_layers(rank, dataset, folder, is_sampled, make):
    model = Network(is_sampled)
    parallel, optimizer = DistributedDataParallel(model), make(model.parameters())
    for batch in Loader(dataset, 100):
        optimizer.zero_grad()
        parallel(batch).backward()
        optimizer.step()
    is_sparse = [parameter.grad.is_sparse for parameter in model.parameters()]
    return names_of(model), is_sparse, {k: v.numpy() for k, v in model.state_dict().items()}


@pytest.mark.parametrize("is_sampled", [True, False])
@pytest.mark.parametrize("make", [partial(torch.optim.SGD, lr=0.5), partial(LazyAdam, lr=0.02)])
def test_sparse_gradients_are_averaged_over_ranks(on_ranks, dataset, is_sampled, make):
    model = Network(is_sampled)
    optimizer = make(model.parameters())
    for pair in zip(*(Loader(dataset, 100, rank=r, world_size=2) for r in (0, 1)), strict=True):
        optimizer.zero_grad()
        (sum(map(model, pair)) / 2).backward()
        optimizer.step()
    for names, is_sparse, weights in on_ranks(train_sparse_layers, is_sampled, make):
        assert (names, is_sparse) == (names_of(model), [True, False, True, True])
        for name, expected in model.state_dict().items():
            np.testing.assert_allclose(weights[name], expected, atol=1e-5)


def evaluate_as_the_manual_says(rank, dataset, folder):
    results = []
    if rank == 0:
        section = (ROOT / "docs/loading.md").read_text().split("## Evaluating on one rank")[1]
        names = {"dataset": dataset, "Loader": Loader, "print": results.append}
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
        (batch,) = Loader(names["valid"], 1000, world_size=1)
        best = names["model"](batch).argmax(1, keepdim=True)
        results.append(batch.dense_labels().gather(1, best).mean().item())
    dist.barrier()
    return results


@pytest.mark.slow
def test_one_rank_evaluates_alone(on_ranks):
    (metrics, precision), _ = on_ranks(evaluate_as_the_manual_says)
    assert metrics["precision@1"] == pytest.approx(precision)


def compute_before_the_other_rank(rank, dataset, folder):
    """Rank 1 holds back until rank 0 has complained."""
    complaint, logger = folder / "complaint", logging.getLogger("daskload")
    handler = logging.FileHandler(complaint)
    logger.addHandler(handler)
    try:
        with mock.patch("daskload.torch.nn.reducing._PATIENCE_SECONDS", 0.01):
            try:
                return rank == 1 and wait_until(complaint.read_text, 10)
            finally:
                RankingMetrics().compute()
    finally:
        logger.removeHandler(handler)


def test_a_rank_that_waits_in_compute_names_the_cure(on_ranks):
    assert "compute(across_ranks=False)" in on_ranks(compute_before_the_other_rank)[1]


def score_queries(rank, dataset, folder):
    results = []
    for alone in {}, {"rank": 0, "world_size": 1}:
        metrics = RankingMetrics([3], also="mrr")
        for batch in Loader(folder / "queries", 4, groups="query", **alone):
            metrics.update(batch.dense_features(), batch, grades=batch.fields["grade"])
        results.append(metrics.compute(across_ranks=not alone))
    return results


def test_each_query_is_scored_once_over_the_ranks(on_ranks, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers([21, 5, 9], size=(150, 3)), columns=["query", "grade", "x"])
    daskload.convert(table, tmp_path / "queries", fields=["query", "grade"], groups="query")
    for shared, alone in on_ranks(score_queries):
        assert shared == alone
        assert 0 < shared["ndcg@3"] < 1


def use_lightning(rank, dataset, folder):
    from test_lightning import Model, saving, trainer

    def fit(*callbacks, path=None):
        model, leg = Model(), trainer(*callbacks, max_epochs=2, devices=2, strategy="ddp")
        leg.fit(model, Loader(dataset, 200), Loader(dataset, 150), ckpt_path=path)
        return model, leg

    model, leg = fit(saving(folder, every_n_train_steps=1))
    leg.test(model, Loader(dataset, 150), verbose=False)
    predicted = flat(rows.tolist() for rows, _ in leg.predict(model, Loader(dataset, 150)))
    resumed = {step: fit(path=folder / f"{step}.ckpt")[0].trained for step in (1, 3, 4)}
    return model.trained, [*model.passes[1:], predicted], resumed


def test_lightning_on_two_ranks(on_ranks, dataset):
    results = on_ranks(use_lightning)
    for rank, (trained, _, resumed) in enumerate(results):
        loader = Loader(dataset, 200, rank=rank, world_size=2)
        assert trained == row_ids(loader) + row_ids(loader)
        assert resumed == {step: trained[step:] for step in (1, 3, 4)}
    passes = zip(results[0][1], results[1][1], strict=True)
    assert [sorted(first + second) for first, second in passes] == [EVERY_ROW] * 4


def peek_and_loop(rank, dataset, folder):
    from accelerate import Accelerator, skip_first_batches

    Accelerator(cpu=True)
    rows, loader = SparseIterableDataset(dataset, 100), Loader(dataset, 100)
    workers = DataLoader(
        rows, None, num_workers=2 * rank, multiprocessing_context="fork" if rank else None
    )
    epochs = []
    for each in (loader, workers):
        next(iter(each))
        epochs += [flat(row_ids(each)), flat(row_ids(each))]
    rest = skip_first_batches(loader, 2)
    return epochs, (len(loader.dataset), len(loader.sampler), len(rest), len(list(rest)))


def test_ranks_divide_whole_and_new_epochs_after_a_peek(on_ranks):
    (first, sizes), (second, _) = on_ranks(peek_and_loop)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [EVERY_ROW] * 4
    assert set(first[0]) != set(first[1])
    assert set(first[2]) != set(first[3])
    assert sizes == (1000, 500, 3, 3)


def save_by_accelerate_and_torch(rank, dataset, folder):
    import torch.distributed.checkpoint as dcp
    from accelerate import Accelerator

    accelerator, loader = Accelerator(cpu=True), Loader(dataset, 100, restart=False)
    accelerator.register_for_checkpointing(loader)
    first = row_ids(islice(loader, 2))
    accelerator.save_state(folder / "accelerate")
    dcp.save({"loader": loader}, checkpoint_id=folder / "torch")
    rest = row_ids(loader)
    accelerator.load_state(folder / "accelerate")
    dcp.load({"loader": (fresh := Loader(dataset, 100))}, checkpoint_id=folder / "torch")
    return accelerator.num_processes, first, rest, row_ids(loader), row_ids(fresh)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_of_two_ranks_resume_on_two_and_on_one(on_ranks, dataset, tmp_path):
    import torch.distributed.checkpoint as dcp

    seen = []
    for n_processes, first, rest, *resumed in on_ranks(save_by_accelerate_and_torch):
        assert (n_processes, len(rest), resumed) == (2, 3, [rest, rest])
        seen += flat(first)
    dcp.load({"loader": (alone := Loader(dataset, 100))}, checkpoint_id=tmp_path / "torch")
    assert sorted(seen + flat(row_ids(alone))) == EVERY_ROW


def resume_the_pipeline(rank, dataset, folder, files):
    sys.path.insert(0, str(ROOT / "pipelines"))
    import train_distributed as script

    save, checkpoint = script.save, folder / "checkpoint.npz"

    def save_and_keep(path, stateful, step):
        save(path, stateful, step)
        shutil.copy(path, folder / f"{step}.npz")

    def train(step, *flags):
        if step and rank == 0:
            shutil.copy(folder / f"{step}.npz", checkpoint)
        common = ["--train", *files, "--data", folder, "--epochs", 2, "--checkpoint-every", 1]
        arguments = ["", *common, "--device", "cpu", "--hidden", 4, *flags]
        with (
            mock.patch.object(sys, "argv", list(map(str, arguments))),
            mock.patch.object(script, "save", save if step else save_and_keep),
            mock.patch.multiple(dist, init_process_group=mock.DEFAULT),  # there is one
            mock.patch.object(dist, "destroy_process_group", dist.barrier),
        ):
            script.main()
        with np.load(checkpoint) as saved:
            arrays = {name: saved[name].tolist() for name in saved}
        dist.barrier()
        return arrays

    unbroken = train(0, "--learning-rate", 0.01)
    return unbroken, [train(step) for step in (1, 4)], train(4, "--learning-rate", 0.5)


@pytest.mark.slow
def test_the_distributed_pipeline_resumes_to_the_same_weights(on_ranks, source):
    (unbroken, resumed, faster), _ = on_ranks(resume_the_pipeline, source[2:])
    assert [arrays == unbroken for arrays in resumed] == [True, True]
    assert '"lr": 0.5' in faster["states"]


def predict_under_lightning(rank, dataset, folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = SparseLinear(60, 1)

        def predict_step(self, batch):
            out.add(batch, total=batch.dense_features().sum(1))

    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    with daskload.ResultWriter(folder / "out", dataset, timeout=60) as out:
        trainer = lightning.Trainer(devices=2, strategy="ddp", **quiet)
        trainer.predict(Model(), Loader(dataset, 64), return_predictions=False)
    return pd.read_parquet(folder / "out").sort_values("row_id")["total"].to_numpy()


@pytest.mark.slow
def test_every_rank_finds_the_whole_result_after_its_block(on_ranks, source):
    for totals in on_ranks(predict_under_lightning):
        np.testing.assert_allclose(totals, source.features.sum(1), rtol=1e-6)
