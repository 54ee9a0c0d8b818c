"""Records what the checked-out commit does, once, when it becomes a release.

cd tests && python -m released.record fixtures/release-2
"""

import gzip
import json
import os
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from distributed import Client
from helpers import ROOT, free_port, python, random_matrix, write_mtx
from torchdata.stateful_dataloader import StatefulDataLoader

import daskload
from daskload.torch import Loader
from released import behaviour, surface

EXPORTS = ("mtx", "svmlight", "zarr")


def set_times(sources):
    for path in sources.rglob("*"):
        os.utime(path, (behaviour.SOURCE_TIME,) * 2)


def train_distributed(root, epochs):
    """One rank of the pipeline, which goes on from any checkpoint in its folder."""
    group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    return python(
        ROOT / "pipelines/train_distributed.py",
        *["--train", root / "sources/X.mtx", root / "sources/Y.mtx", "--data", root / "pipeline"],
        *["--epochs", epochs, "--hidden", 2, "--device", "cpu"],
        env=os.environ | group | {"MASTER_PORT": str(free_port())},
    ).stdout


def write_sources(folder):
    (folder / "tenx").mkdir(parents=True)
    (folder / "table").mkdir()
    write_mtx(folder / "X.mtx", random_matrix(300, 40, per_row=4, seed=1))
    rows, labels = np.ogrid[:300, :9]
    write_mtx(folder / "Y.mtx", rows % (labels**2 + 3) == labels, field="pattern")
    lines = (f"{row % 3} {row + 1}:0.25 {2**40 - row}:{row}\n" for row in range(40))
    (folder / "wide.svm.gz").write_bytes(gzip.compress("".join(lines).encode()))
    counts = np.random.default_rng(0).poisson(0.8, (60, 3))
    barcodes = [f"cell-{'é' * (row % 3)}{row}" for row in range(60)]
    write_mtx(folder / "tenx/matrix.mtx", counts.T)
    (folder / "tenx/barcodes.tsv").write_text("\n".join(barcodes))
    (folder / "tenx/genes.tsv").write_text("g1\ta\ng2\tb\ng3\tc\n")
    obs = pd.DataFrame({"kind": pd.Categorical(["T", "B", "NK"] * 20)}, index=barcodes)
    cells = anndata.AnnData(sp.csr_matrix(counts), obs)
    cells.write_h5ad(folder / "cells.h5ad")
    cells.write_zarr(folder / "cells.zarr")
    table = pd.DataFrame(counts, columns=["a", "b", "y"])
    for day in (2, 10):
        table[day : day + 20].to_parquet(folder / f"table/{day}.parquet")
        table[day : day + 20].to_csv(folder / f"day-{day}.csv")
    set_times(folder)


def write_long(dest, n_rows=2_200_000):
    """Its labels repeat, so that it is small on disk. A few are rare, or stand in pairs."""
    rows, rare = np.arange(n_rows), np.arange(0, n_rows, 100_003)
    common = np.sqrt(rows * 37 % 256).astype(int)
    cells = np.r_[rows[common > 1], rare], np.r_[common[common > 1], 16 + rare % 5]
    labels = sp.csr_array((np.ones(len(cells[0])), cells), shape=(n_rows, 24))
    return daskload.convert(sp.csr_array((n_rows, 1)), dest, labels=labels, shuffle=False)


def worker_checkpoint(dataset, keywords, n_workers):
    loader = behaviour.worker_loader(dataset, keywords, n_workers, StatefulDataLoader)
    loader.dataset.set_epoch(3)
    list(islice(batches := iter(loader), 5))
    return {"state": loader.state_dict(), "after": behaviour.seen(batches)}


def observe(root, scratch):
    write_sources(root / "sources")
    data, source = behaviour.jobs(root), root / "sources/X.mtx"
    for format in EXPORTS:
        daskload.export(data["tenx"], root / "exports" / format, format)
    python("-m", "daskload", "report", data["tenx"].url, root / "report.html")
    train_distributed(root, epochs=1)
    epochs = behaviour.epochs(data)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, scheduler_kwargs={"preload": ["daskload.dashboard"]}, **loopback) as c:
        routes = surface.routes(c, source, scratch / "routes")
    return {
        "root": str(root),
        "signatures": surface.signatures(data["float32"]),
        "errors": surface.error_bases(),
        "flags": surface.flags(),
        "pipeline flags": surface.pipeline_flags(),
        "json": surface.json_fields(source, scratch),
        "routes": routes,
        "layers": behaviour.layers(),
        "contents": {name: behaviour.contents(dataset) for name, dataset in data.items()},
        "splits": behaviour.splits(data),
        "at length": behaviour.at_length(write_long(root / "long")),
        "checkpoints": {
            name: {
                when: {"state": state, "after": behaviour.after(state, Loader, *case)}
                for when, state in behaviour.checkpoints(*case).items()
            }
            for name, case in epochs.items()
        },
        "workers": {
            f"{name} {n}": worker_checkpoint(*epochs[name], n)
            for name in ("plain", "shares and weights")
            for n in (0, 2)
        },
    }


def main(dest):
    if dest.exists():
        raise SystemExit(f"{dest} exists, and a release's record is never made again.")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "release")
        observed = observe(root, Path(folder))
        shutil.copytree(root, dest)
    for name, part in observed.items():
        (dest / f"{name.replace(' ', '-')}.json").write_text(json.dumps(part) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
