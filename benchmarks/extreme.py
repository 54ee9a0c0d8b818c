"""Trains with 670,000 labels and 135,000 features, on generated data that can be learned."""

import time
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array

import daskload
from benchmarks import harness
from benchmarks.contestant import memory
from daskload.torch import LazyAdam, Loader, RankingMetrics, SampledOutput, SparseLinear

_LABELS, _FEATURES, _HIDDEN, _BATCH, _ROWS = 670_000, 135_000, 128, 1024, 310_000


def generate(n_rows: int) -> tuple[Any, Any]:
    """Three labels a row, by Zipf's law. Each has ten words, of which a row shows some."""
    rng = np.random.default_rng(0)
    labels = (_LABELS ** rng.random((n_rows, 3))).astype(np.int32) - 1
    vocabulary = rng.integers(_FEATURES, size=(_LABELS, 10), dtype=np.int32)
    telling = vocabulary[np.repeat(labels, 6, axis=1), rng.integers(10, size=(n_rows, 18))]
    words = np.hstack([telling, rng.integers(_FEATURES, size=(n_rows, 20), dtype=np.int32)])

    def matrix(columns: Any, width: int) -> Any:
        rows = np.repeat(np.arange(n_rows, dtype=np.int32), columns.shape[1])
        return coo_array(
            (np.ones(columns.size, np.float32), (rows, columns.ravel())), shape=(n_rows, width)
        )

    return matrix(words, _FEATURES), matrix(labels, _LABELS)


def main() -> None:
    with harness.arguments(__doc__) as args:
        features, labels = generate(round(_ROWS * args.scale))
        dataset = daskload.convert(features, args.folder / "extreme", labels=labels, overwrite=True)
        del features, labels
        train, test = dataset.split([0.99, 0.01])
        torch.manual_seed(0)
        first = SparseLinear(_FEATURES, _HIDDEN, bias=False, sparse=True).to(args.device)
        last = SampledOutput(_HIDDEN, _LABELS, sparse=True).to(args.device)
        optimizer = LazyAdam([*first.parameters(), *last.parameters()], 1e-2)
        loader, started = Loader(train, _BATCH, device=args.device), time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            last(first(batch), batch).backward()
            optimizer.step()
        seconds = time.perf_counter() - started

        commonest = int(np.argmax(np.asarray(daskload.stats(train).label_counts)))
        learned, guessed = RankingMetrics([1]), RankingMetrics([1])
        for batch in Loader(test, _BATCH, device=args.device):
            learned.update(best := last.topk(first(batch), 1)[1], batch)
            guessed.update(torch.full_like(best, commonest), batch)
        print(
            f"{len(loader)} steps in {seconds:.0f} s on {args.device}; "
            f"peak {memory('VmHWM') / 1e9:.2f} GB\n"
            f"P@1 {learned.compute()['precision@1']:.1%}, against "
            f"{guessed.compute()['precision@1']:.1%} for the commonest label"
        )


if __name__ == "__main__":
    main()
