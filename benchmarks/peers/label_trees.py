"""Omikuji and PECOS, at their defaults. Each runs in an environment that lacks daskload.

A folder has the features after daskload's steps: train.txt for Omikuji, and .npz matrices.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import load_npz

from benchmarks.contestant import enter

_DENSE_FROM = 0.1  # the default of Omikuji's command line, with which it predicts faster


def _matrix(file: str) -> Any:
    return load_npz(file)


def _precisions(best: Any, folder: str) -> dict[str, float]:
    truth = _matrix(f"{folder}/test_Y.npz")
    rows = np.repeat(np.arange(len(best)), 5)
    hits = np.asarray(truth[rows, np.ravel(best)]).reshape(-1, 5) > 0
    return {f"precision@{k}": float(hits[:, :k].mean()) for k in (1, 3, 5)}


def _pairs(file: str) -> list[list[tuple[int, float]]]:
    matrix = _matrix(file)
    entries = list(zip(matrix.indices.tolist(), matrix.data.tolist(), strict=True))
    return [entries[start:stop] for start, stop in pairwise(matrix.indptr)]


def omikuji_train(folder: str) -> None:
    import shutil

    import omikuji

    shutil.rmtree(f"{folder}/omikuji", ignore_errors=True)
    omikuji.Model.train_on_data(f"{folder}/train.txt").save(f"{folder}/omikuji")


def omikuji_predict(folder: str) -> dict[str, Any]:
    """Its rows are ready, and in memory. For a file, it has a thread on each core."""
    import omikuji

    model, rows = omikuji.Model.load(f"{folder}/omikuji"), _pairs(f"{folder}/test_X.npz")
    model.densify_weights(_DENSE_FROM)

    def best(some: list[Any]) -> list[list[int]]:
        found = ([label for label, _ in model.predict(row, top_k=5)] for row in some)
        return [labels + labels[-1:] * (5 - len(labels)) for labels in found]

    best(rows[:200])
    started = time.perf_counter()
    report = _precisions(best(rows), folder)
    report["microseconds_a_record"] = 1e6 * (time.perf_counter() - started) / len(rows)
    n_cores = len(os.sched_getaffinity(0))
    started = time.perf_counter()
    with ThreadPoolExecutor(n_cores) as pool:
        list(pool.map(best, (rows[first::n_cores] for first in range(n_cores))))
    return report | {"rows_a_second": len(rows) / (time.perf_counter() - started)}


def pecos_train(folder: str) -> None:
    from pecos.xmc import Indexer, LabelEmbeddingFactory
    from pecos.xmc.xlinear.model import XLinearModel

    X, Y = (_matrix(f"{folder}/train_{name}.npz") for name in "XY")
    tree = Indexer.gen(LabelEmbeddingFactory.create(Y, X, method="pifa"))
    XLinearModel.train(X, Y, C=tree).save(f"{folder}/pecos")


def pecos_predict(folder: str) -> dict[str, Any]:
    from pecos.xmc.xlinear.model import XLinearModel

    model = XLinearModel.load(f"{folder}/pecos", is_predict_only=True)
    scores = model.predict(_matrix(f"{folder}/test_X.npz"), only_topk=5)
    # Each row's five come from the best down.
    return _precisions(scores.indices.reshape(-1, 5), folder)


if __name__ == "__main__":
    functions = omikuji_train, omikuji_predict, pecos_train, pecos_predict
    enter({function.__name__: function for function in functions})
