"""Records what a release stores, once. Run it with that release's daskload:

cd tests && python -m released.record fixtures/release-2
"""

import json
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import anndata
import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp
from field_tables import lists_of
from helpers import random_matrix
from torchdata.stateful_dataloader import StatefulDataLoader

import daskload
from daskload import steps
from daskload.torch import Loader
from released import behaviour, release_2
from released.release_2 import N_ROWS


def events(day):
    rng, rows = np.random.default_rng(day), np.arange(N_ROWS)
    features = random_matrix(N_ROWS, 30, per_row=4, seed=day)
    features.data = np.ceil(features.data * 9)
    indices, values = lists_of(features)
    levels = pd.Categorical.from_codes(rows % 3, ["low", "medium", "high"], ordered=True)
    columns = {
        "i": indices,
        "v": values,
        "y": lists_of(random_matrix(N_ROWS, 6, per_row=1, seed=10 + day))[0],
        "user": rng.integers(40, size=N_ROWS),
        "site": rng.choice(np.array(["b", "é", "ac"[day % 2], None], object), N_ROWS),
        "hour": rng.integers(24, size=N_ROWS, dtype=np.int8),
        "half": (rows / 3).astype(np.float16),
        "price": (rng.integers(30, size=N_ROWS) / 10).astype(np.float32),
        "flag": rows % 3 == 0,
        "big": 2**63 + rows.astype(np.uint64) % 11,
        "pair": [[row / 2, -row] for row in rows],
        "when": pa.array(rows % 17 * 10**9, pa.timestamp("ms", "Europe/Oslo")),
        "day_of": pa.array(rows.astype(np.int32) % 13 + 20_000, pa.date32()),
        "wait": pa.array(rows * 1000, pa.duration("us")),
        "level": levels,
        "zip": rng.choice([9, 10, 100, 2, 35], N_ROWS),
        "title": [f"title {'日' * (row % 3)}{row % 19}" for row in rows],
    }
    return pa.table(columns)


def cells():
    rng, rows = np.random.default_rng(0), np.arange(N_ROWS)
    counts = sp.csr_matrix(
        rng.poisson(rng.gamma(1, np.arange(1, 13) / 3, (N_ROWS, 12))), dtype="f4"
    )
    obs = {
        "kind": pd.Categorical.from_codes(rows % 3, ["T", "B", "NK"]),
        "donor": pd.Categorical.from_codes(rows // 30, ["d3", "d1", "d10", "d2"]),
        "stage": pd.Categorical.from_codes(rows % 2, ["young", "old"], ordered=True),
    }
    var = pd.DataFrame({"chromosome": ["1", "MT", "X"] * 4}, [f"g{n}" for n in range(12)])
    return anndata.AnnData(
        counts,
        pd.DataFrame(obs, [f"cell-{row}" for row in rows]),
        var,
        obsm={"pca": rng.normal(size=(N_ROWS, 2))},
        layers={"raw": counts * 2},
    )


def write_sources(folder):
    folder.mkdir(parents=True)
    for day in (1, 2, 3):
        pq.write_table(events(day), folder / f"events-{day}.parquet")
        plain = events(day).select(["i", "v", "y", *release_2.PLAIN_FIELDS])
        (folder / f"table/week={day}").mkdir(parents=True)
        pq.write_table(plain, folder / f"table/week={day}/part-0.parquet", row_group_size=70)
        plain = plain.append_column("week", pa.array([day] * N_ROWS))
        deltalake.write_deltalake(folder / "delta", plain, mode="append", partition_by="week")
    deltalake.DeltaTable(folder / "delta").delete("hour = 3")
    cells().write_h5ad(folder / "cells.h5ad")
    lines = (f"{n % 3},{n / 4},{n % 2},{n % 25},2026-03-{n % 28 + 1:02}\n" for n in range(N_ROWS))
    (folder / "visits.csv").write_text("a,b,y,user,date\n" + "".join(lines))
    behaviour.set_times(folder)


def worker_checkpoint(dataset, keywords, n_workers):
    loader = behaviour.worker_loader(dataset, keywords, n_workers, StatefulDataLoader)
    loader.dataset.set_epoch(3)
    batches = iter(loader)
    list(islice(batches, 5))
    return {"state": loader.state_dict(), "after": behaviour.seen(batches)}


def fitted_steps(data):
    found = {}
    for name, (parent, recipe) in release_2.recipes().items():
        fitted = steps.fit(data[parent], recipe)
        after = release_2.after_steps(data[parent], fitted)
        found[name] = {"saved": steps.dumps(fitted), "after": after}
    return found


def training():
    model, optimizer = release_2.network()
    release_2.take_a_step(model, optimizer)
    saved = release_2.encoded([model.state_dict(), optimizer.state_dict()])
    return {"saved": saved, "after": release_2.take_a_step(model, optimizer)}


def results(root, data, scratch):
    release_2.write_results(root / "results", data["cells"])
    copy = shutil.copytree(root / "datasets/cells", scratch / "cells")
    return release_2.contents(daskload.add_fields(copy, root / "results"))


def observe(root, scratch):
    write_sources(root / "sources")
    release_2.jobs(root)
    data = release_2.opened(root)
    for format in behaviour.EXPORTS:
        daskload.export(data["hashed"], root / "exports" / format, format)
    epochs = release_2.epochs(data)
    return {
        "root": str(root),
        "contents": {name: release_2.contents(dataset) for name, dataset in data.items()},
        "splits": release_2.splits(data),
        "steps": fitted_steps(data),
        "results": results(root, data, scratch),
        "training": training(),
        "checkpoints": {
            name: {
                when: {"state": state, "after": behaviour.after(state, Loader, *case)}
                for when, state in behaviour.checkpoints(*case).items()
            }
            for name, case in epochs.items()
        },
        "workers": {
            f"{name} {n}": worker_checkpoint(*epochs[name], n)
            for name in ("concatenation", "in place")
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
        (dest / f"{name}.json").write_text(json.dumps(part) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
