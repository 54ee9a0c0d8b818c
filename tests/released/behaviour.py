"""What stored datasets hold, and the splits and epochs that they give, as plain data."""

import hashlib
import os
import warnings
from itertools import islice

import numpy as np
import scipy.sparse as sp
from helpers import ROOT, free_port, python
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.torch import Loader, SampledOutput, SparseIterableDataset, SparseLinear

SMALL = {"range_bytes": 4000, "part_bytes": 16_000, "row_group_bytes": 1500}
SOURCE_TIME = 1_700_000_000.25  # git keeps no times, so each copy of the sources is given this
EXPORTS = ("mtx", "svmlight", "zarr")


def set_times(sources):
    for path in sources.rglob("*"):
        os.utime(path, (SOURCE_TIME,) * 2)


def train_distributed(root, epochs):
    """One rank of the pipeline, which goes on from any checkpoint in its folder."""
    group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    return python(
        ROOT / "pipelines/train_distributed.py",
        *["--train", root / "sources/X.mtx", root / "sources/Y.mtx", "--data", root / "pipeline"],
        *["--epochs", epochs, "--hidden", 2, "--device", "cpu"],
        env=os.environ | group | {"MASTER_PORT": str(free_port())},
    ).stdout


def jobs(root):
    """The calls that made each dataset. On a finished one, they must find their work done."""
    sources, rows = root / "sources", np.arange(60)

    def convert(name, source, **keywords):
        source = sources / source if isinstance(source, str) else source
        return name, daskload.convert(source, root / "datasets" / name, **SMALL | keywords)

    def transform(name, dataset, recipe):
        return name, daskload.transform(dataset, root / "datasets" / name, recipe)

    made = dict(
        [
            convert("float32", "X.mtx", labels=sources / "Y.mtx"),
            convert("float64", "X.mtx", labels=sources / "X.mtx", dtype="float64", seed=3),
            convert("int64", (rows[:, None] % 7 == rows[:9]) * 2**53 + 1, dtype="int64"),
            convert("pattern", "Y.mtx", n_features=40, labels=np.arange(300) % 9, shuffle=False),
            convert("wide", "wide.svm.gz", n_features=2**40),
            convert("tenx", "tenx"),
            convert("h5ad", "cells.h5ad", label_columns="kind"),
            convert("zarr", "cells.zarr", label_columns="kind"),
            convert("parquet", "table", columns=["a", "b"], label_columns="y"),
            convert("csv", "day-*.csv", label_columns="y"),
        ]
    )
    fitted = [
        steps.SelectFeatures(min_count=30, top_k=25),
        steps.Log1p(),
        steps.Tfidf(sublinear_tf=True),
        steps.MaxAbsScale(),
        steps.VarianceScale(),
        steps.Normalize("l1"),
        steps.DropRareLabels(20),
        steps.DropRows(min_features=2, min_labels=1),
    ]
    return made | dict(
        [
            transform("fitted", made["float32"], fitted),
            transform("scaled", made["float32"], [steps.Log1p()]),
            transform("hashed", made["wide"], [steps.HashFeatures(64), steps.Binarize(0.5)]),
            transform("view", made["tenx"].select(rows[::3]), [steps.SelectFeatures(["c", "a"])]),
        ]
    )


def digest(*arrays):
    whole = hashlib.sha256()
    for array in arrays:
        whole.update(np.ascontiguousarray(array).tobytes())
    return whole.hexdigest()[:16]


def _matrix(matrix):
    if matrix is None:
        return None
    structure = (np.asarray(each, np.int64) for each in (matrix.indptr, matrix.indices))
    return [list(matrix.shape), matrix.dtype.name, digest(*structure, matrix.data)]


def contents(dataset):
    names = ("n_features", "n_labels", "feature_names", "feature_ids", "label_names", "row_names")
    found = {name: getattr(dataset, name) for name in names}
    for name in ("source_features", "source_labels") if dataset.n_features < 2**31 else ():
        found[name] = None if (columns := getattr(dataset, name)) is None else columns.tolist()
    return found | {
        "dtype": dataset.dtype.name,
        "row_ids": digest(dataset.row_ids),
        "matrices": list(map(_matrix, dataset.to_scipy())),
        "steps": [
            [type(step).__name__, None if step.state is None else step.state.tolist()]
            for step in dataset.steps
        ],
    }


def splits(data):
    parents = {name: data[name] for name in ("float32", "float64", "pattern", "fitted")}
    parents["a view"] = data["float32"].select(np.arange(5, 300, 2))
    found = {}
    for name, parent in parents.items():
        for shares, seed in [([0.8, 0.2], 0), ([0.5, 0.3, 0.2], 7), ([3, len(parent) - 3], 1)]:
            for stratify in (False, True):
                pieces = parent.split(shares, seed=seed, stratify=stratify)
                found[f"{name} {shares} {stratify=}"] = [digest(p.row_ids) for p in pieces]
        for power in (0.5, 1):
            found[f"{name} {power=}"] = daskload.balanced_weights(parent, power=power).tolist()
    return found


# What gave stored order in the release that is recording, or in today's code.
STORED = False if daskload.__version__ < "0.3" else "stored"


def epochs(data):
    """Each kind of epoch, as a dataset and a loader's keywords."""
    plain, small = data["float32"], {"buffer_bytes": 5000}
    halves, weights = plain.split([0.6, 0.4], seed=2), np.arange(300) % 7 / 3
    return {
        "plain": (plain, small),
        "one window": (plain, {"seed": 5}),
        "stored order": (plain, {"shuffle": STORED, "drop_last": True}),
        "bucketed": (plain, {"bucket_by_length": True, "buffer_bytes": 12_000}),
        "view": (halves[0], small),
        "dropped rows": (data["fitted"], small),
        "weighted": (plain, {"weights": weights, **small}),
        "weighted view": (halves[1], {"weights": weights[:120], "epoch_rows": 250, **small}),
        "balanced": (plain, {"weights": daskload.balanced_weights(plain), **small}),
        "shorter": (plain, {"epoch_rows": 200, **small}),
        "longer": (halves[1], {"epoch_rows": 400, **small}),
        "mixed": (daskload.mix([halves[0], data["scaled"]]), small),
        "shares": (daskload.mix(halves, [0.3, 0.7]), small),
        "shares and weights": (daskload.mix(halves, [2, 1]), {"weights": weights, **small}),
    }


def make(shell, dataset, keywords, batch_size=16, **more):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shuffle=False")
        return shell(dataset, batch_size, **keywords, **more)


def seen(batches):
    return [
        digest(*(np.asarray(each) for each in (b.row_ids, b.dataset_ids, b.weights)))
        for b in batches
    ]


def checkpoints(dataset, keywords):
    """States at an epoch's start, within one, and after a resume on other ranks."""
    loader = make(Loader, dataset, keywords, rank=0, world_size=3)
    loader.set_epoch(2)
    states = {"start": loader.state_dict()}
    list(islice(loader, 2))
    states["within"] = loader.state_dict()
    loader = make(Loader, dataset, keywords, 7, rank=1, world_size=2)
    loader.load_state_dict(states["within"])
    list(islice(loader, 1))
    return states | {"elastic": loader.state_dict()}


def after(state, shell, dataset, keywords):
    """The rest of the epoch and the next one, for each rank, on the same ranks and on others."""
    found = []
    for world_size, batch_size in [(3, 16), (2, 25)]:
        for rank in range(world_size):
            loader = make(shell, dataset, keywords, batch_size, rank=rank, world_size=world_size)
            loader.load_state_dict(state)
            found.append(" ".join(seen(loader) + seen(loader)))
    return [digest(np.frombuffer(text.encode(), np.uint8)) for text in found]


def worker_loader(dataset, keywords, n_workers, kind=DataLoader):
    return kind(make(SparseIterableDataset, dataset, keywords), None, num_workers=n_workers)


def write_long(dest, n_rows=2_200_000):
    """Its labels repeat, so that it is small on disk. A few are rare, or stand in pairs."""
    rows, rare = np.arange(n_rows), np.arange(0, n_rows, 100_003)
    common = np.sqrt(rows * 37 % 256).astype(int)
    cells = np.r_[rows[common > 1], rare], np.r_[common[common > 1], 16 + rare % 5]
    labels = sp.csr_array((np.ones(len(cells[0])), cells), shape=(n_rows, 24))
    return daskload.convert(sp.csr_array((n_rows, 1)), dest, labels=labels, shuffle=False)


def at_length(dataset):
    """Over two million rows, so that work done a chunk at a time meets its seams."""
    pieces = dataset.split([0.7, 0.2, 0.1], seed=1, stratify=True)
    weights = daskload.balanced_weights(dataset)
    uneven = (np.arange(len(dataset)) % 1013 + 1) / 7
    loaders = {
        "balanced": (dataset, {"weights": weights}),
        "uneven": (dataset, {"weights": uneven, "epoch_rows": 500_000}),
        "view": (pieces[0], {"weights": uneven[: len(pieces[0])], "epoch_rows": 500_000}),
        "shorter": (pieces[0], {"epoch_rows": 500_000}),
        "shares": (daskload.mix(pieces, [1, 2, 4]), {"epoch_rows": 500_000}),
        "both": (daskload.mix(pieces, [1, 2, 4]), {"weights": uneven, "epoch_rows": 500_000}),
    }
    found = {
        "stratified": [digest(piece.row_ids) for piece in pieces],
        "stratified view": [digest(p.row_ids) for p in pieces[0].split([0.5, 0.5], stratify=True)],
        "plain": [digest(piece.row_ids) for piece in dataset.split([0.7, 0.3])],
        "weights": [digest(weights), digest(daskload.balanced_weights(pieces[0], power=1))],
    }
    for name, (rows, keywords) in loaders.items():
        loader = daskload.batches(rows, 2**17, **keywords)
        found[f"sampling {name}"] = loader.state_dict()["sampling"]
        found[f"epoch {name}"] = seen(loader)
    return found


def layers():
    made = {
        f"{kind.__name__} {sparse=}": kind(3, 5, sparse=sparse)
        for kind in (SparseLinear, SampledOutput)
        for sparse in (False, True)
    }
    return {
        name: {key: list(tensor.shape) for key, tensor in layer.state_dict().items()}
        for name, layer in made.items()
    }
