"""Training on a dataset for some seconds, and the arithmetic that no training step can avoid."""

import sys
import time
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import torch

import daskload
from benchmarks.contestant import enter
from benchmarks.harness import ROOT
from daskload.torch import LazyAdam, Loader

_BATCH_ROWS, _HIDDEN, _WARM_STEPS, _SECONDS = 1024, 256, 4, 5


def _rate(steps: Iterator[int], device: str) -> float:
    """Each step yields its number of rows."""
    n_rows, started = 0, time.perf_counter()
    while time.perf_counter() - started < _SECONDS:
        n_rows += next(steps)
    torch.zeros(1, device=device).item()  # waits for the device
    return n_rows / (time.perf_counter() - started)


def train(url: str, device: str, optimizer_name: str) -> dict[str, Any]:
    """The pipelines' model, with dropout, from the loader to the optimizer."""
    sys.path.insert(0, str(ROOT / "pipelines"))
    pipeline, dataset = __import__("common"), daskload.open_dataset(url)
    model = pipeline.make_model(dataset, _HIDDEN).to(device)
    first, *rest = model.parameters()
    optimizers: list[torch.optim.Optimizer] = [LazyAdam([first, *rest])]
    if optimizer_name == "SparseAdam":
        optimizers = [torch.optim.SparseAdam([first]), torch.optim.Adam(rest, fused=True)]
    loader, losses = Loader(dataset, _BATCH_ROWS, device=device), []

    def run() -> Iterator[int]:
        for batch in chain.from_iterable(repeat(loader)):
            model.zero_grad()
            (loss := pipeline.summed_loss(model, batch)).backward()
            for optimizer in optimizers:
                optimizer.step()
            losses.append(loss.detach() / len(batch))
            yield len(batch)

    steps = run()
    for _ in range(_WARM_STEPS):
        next(steps)
    before, rate, after = loader.stats, _rate(steps, device), loader.stats
    if not losses[-1] < losses[0]:
        raise SystemExit("The loss did not fall.")
    waited = after.seconds_waited - before.seconds_waited
    return {"rows_per_second": rate, "wait_share": waited / (after.seconds - before.seconds)}


def products(url: str, device: str) -> dict[str, Any]:
    """The output layer's: one forward and two backward, into memory that is already there."""
    n_labels = daskload.open_dataset(url).n_labels or 0
    shapes = (_BATCH_ROWS, _HIDDEN), (n_labels, _HIDDEN), (_BATCH_ROWS, n_labels)
    hidden, weight, logits = (torch.randn(shape, device=device) for shape in shapes)
    hidden_gradient, weight_gradient = torch.empty_like(hidden), torch.empty_like(weight)

    def run() -> Iterator[int]:
        while True:
            torch.mm(hidden, weight.T, out=logits)
            torch.mm(logits, weight, out=hidden_gradient)
            torch.mm(logits.T, hidden, out=weight_gradient)
            yield _BATCH_ROWS

    next(steps := run())
    return {"rows_per_second": _rate(steps, device)}


def deliver(url: str, device: str, loader_device: str) -> dict[str, Any]:
    """Batches brought to the device and dropped."""
    loader = Loader(url, _BATCH_ROWS, device=loader_device)
    steps = (batch.to(device).features.shape[0] for batch in chain.from_iterable(repeat(loader)))
    next(steps)
    return {"rows_per_second": _rate(steps, device)}


if __name__ == "__main__":
    enter(globals())
