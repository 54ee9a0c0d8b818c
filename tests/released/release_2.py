"""What users of release 2 stored: the calls that made it, and what it gives, as plain data."""

import json

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
import torch

import daskload
from daskload import steps
from daskload.torch import LazyAdam, SampledOutput, SparseLinear
from released import behaviour
from released.behaviour import SMALL, digest

N_ROWS = 120
EVENTS = {"columns": {"indices": "i", "values": "v"}, "label_columns": {"indices": "y"}}
EVENTS |= {"n_features": 30, "n_labels": 6}
PLAIN_FIELDS = ["user", "site", "hour"]
EVERY_KIND = {
    **{name: name for name in ("user", "site", "hour", "half", "price", "flag", "big", "pair")},
    **{name: name for name in ("when", "day_of", "wait", "level")},
    "zip": {"category": "zip"},
    "title": {"text": "title"},
    "both": ["price", "hour"],
    "counts": {"indices": "i", "values": "v"},
    "seen": {"indices": "y", "n_columns": 9},
    "hashed": {"hash": ["site", "title"], "n_columns": 32},
}


def jobs(root):
    """The calls that made each dataset. On a finished one, they must find their work done."""
    sources, stored, made = root / "sources", root / "datasets", {}

    def convert(name, source, **keywords):
        made[name] = daskload.convert(sources / source, stored / name, **SMALL | keywords)

    convert("fields", "events-1.parquet", fields=EVERY_KIND, **EVENTS)
    convert("files", "events-*.parquet", fields=PLAIN_FIELDS, file_field="file", **EVENTS)
    for day in (1, 2, 3):
        convert(f"day-{day}", f"events-{day}.parquet", fields=PLAIN_FIELDS, seed=day, **EVENTS)
    convert("added", "events-2.parquet", fields=["site"], **EVENTS)
    annotations = {"donor": "donor", "stage": "stage", "pca": "obsm/pca", "raw": "layers/raw"}
    convert("cells", "cells.h5ad", label_columns="kind", fields=annotations)
    convert("csv", "visits.csv", columns=["a", "b"], fields=["user", "date"], label_columns="y")
    hashed = [{"hash": ["site", "user"], "n_columns": 64}, "price"]
    convert("hashed", "events-3.parquet", columns=hashed, label_columns={"indices": "y"})

    rows = np.arange(N_ROWS)
    daskload.add_fields(stored / "added", {"weight": rows / 8, "fold": rows % 4})
    some = {"row_id": rows[::-3], "note": [f"n{row % 5}" for row in rows[::-3]]}
    made["added"] = daskload.add_fields(stored / "added", some)

    days = daskload.concat([made[f"day-{day}"] for day in (1, 2, 3)])
    small = {"row_group_bytes": 1500}
    made["saved-days"] = daskload.save(days, stored / "saved-days", seed=4, **small)
    evening = made["fields"].where([("hour", ">=", 12)])
    made["saved-view"] = daskload.save(evening, stored / "saved-view", **small)
    made["tfidf-days"] = daskload.transform(days, stored / "tfidf-days", [steps.Tfidf()])
    made["logged"] = daskload.transform(made["cells"], stored / "logged", recipes()["cells"][1])
    return made


def opened(root):
    """Each stored dataset, and each kind that is opened and never stored."""
    data = {path.name: daskload.open_dataset(path) for path in root.glob("datasets/*")}
    data["days"] = daskload.open_dataset(root / "datasets/day-*")
    fixed = {"site": ["c", "a"]}
    data["fixed days"] = daskload.concat([data["day-3"], data["day-1"]], categories=fixed)
    data["some days"] = daskload.concat([data["day-1"].select(range(0, 90, 2)), data["day-2"]])
    keywords = EVENTS | {"fields": [*PLAIN_FIELDS, "week"], "row_group_bytes": 1500}
    data["in place"] = daskload.open_parquet(root / "sources/table", **keywords)
    data["delta"] = daskload.open_parquet(root / "sources/delta", **keywords)
    return data


def recipes():
    """Each has the name of the dataset that it is fitted on."""
    return {
        "text": (
            "days",
            [steps.SelectFeatures(min_count=30), steps.Tfidf(), steps.DropRareLabels(40)],
        ),
        "scaled": ("fields", [steps.MaxAbsScale(), steps.VarianceScale(), steps.Normalize("l1")]),
        "folded": ("in place", [steps.HashFeatures(16), steps.Binarize(0.5)]),
        "listed": ("csv", [steps.SelectFeatures(["b"]), steps.Log1p()]),
        "hashed": ("hashed", [steps.MaxAbsScale()]),
        "cells": (
            "cells",
            [
                steps.RowSums("size"),
                steps.RowSums("mito", ["g0", "g1"], share=True),
                steps.Normalize(total=100),
                steps.Log1p(),
                steps.HighlyVariable(5, by="donor"),
            ],
        ),
    }


def values_digest(column):
    if pa.types.is_temporal(column.type):
        column = column.combine_chunks().view(f"int{column.type.bit_width}")
    text = json.dumps(column.to_pylist(), default=float)  # older Arrow gives NumPy's float16
    return digest(np.frombuffer(text.encode(), np.uint8))


def contents(dataset):
    table, genes = dataset.table(list(dataset.fields)), dataset.feature_table
    return behaviour.contents(dataset) | {
        "fields": {
            name: [field.kind, field.dtype.name, field.width, field.categories]
            for name, field in dataset.fields.items()
        },
        "values": {name: values_digest(table[name]) for name in table.column_names},
        "feature_table": genes and genes.to_pydict(),
    }


def splits(data):
    ways = {
        "plain": {},
        "labels": {"stratify": True},
        "site": {"stratify": "site"},
        "users": {"groups": "user"},
        "stable users": {"groups": "user", "stable": True},
        "contiguous": {"contiguous": True},
    }
    stored = ("fields", "days", "some days", "saved-days", "saved-view", "tfidf-days")
    parents = {name: data[name] for name in (*stored, "in place", "delta")}
    parents["filtered days"] = data["days"].where([("hour", "<", 18)])
    parents["piece of saved days"] = data["saved-days"].split([0.7, 0.3], seed=9)[0]
    cases = {
        f"{name} by {way}": (parent, keywords)
        for name, parent in parents.items()
        for way, keywords in ways.items()
        if way != "contiguous" or name not in ("in place", "delta")
    }
    for field in ("price", "flag", "big", "when", "day_of", "zip", "title", "level"):
        cases[f"fields by {field}"] = data["fields"], {"groups": field}
    cases["csv by date"] = data["csv"], {"groups": "date", "stable": True}
    cases["csv by user"] = data["csv"], {"groups": "user", "stable": True}
    cases["added by fold"] = data["added"], {"stratify": "fold"}
    cases["added by note"] = data["added"], {"groups": "note"}
    cases["cells by donor"] = data["cells"], {"groups": "donor"}
    cases["files by file"] = data["files"], {"groups": "file"}
    cases["in place by week"] = data["in place"], {"groups": "week"}

    found = {}
    for name, (parent, keywords) in cases.items():
        for seed in (0, 7):
            pieces = parent.split([0.6, 0.4], seed=seed, **keywords)
            found[f"{name}, {seed}"] = [digest(piece.row_ids) for piece in pieces]
    for name in ("fields", "days", "in place"):
        for way in ("plain", "labels", "site", "users"):
            folds = data[name].folds(3, seed=2, **ways[way])
            found[f"folds of {name} by {way}"] = [digest(valid.row_ids) for _, valid in folds]
    counted = data["saved-days"].split([300, 41, 19], seed=1)
    return found | {"counts": [digest(piece.row_ids) for piece in counted]}


def epochs(data):
    """Each kind of epoch, as a dataset and a loader's keywords."""
    small = {"buffer_bytes": 8000}
    users = data["days"].split([0.7, 0.3], groups="user", stable=True)[0]
    by_site = daskload.balanced_weights(data["days"], by="site")
    days = [data[f"day-{day}"] for day in (1, 2, 3)]
    return {
        "fields": (data["fields"], {"buffer_bytes": 20_000}),
        "chosen fields": (data["added"], {"fields": ["note"], **small}),
        "stored order": (data["saved-days"], {"shuffle": behaviour.STORED}),
        "bucketed": (data["days"], {"bucket_by_length": True, "buffer_bytes": 20_000}),
        "concatenation": (data["days"], small),
        "fixed categories": (data["fixed days"], {"seed": 3}),
        "view of a concatenation": (users, small),
        "weighted concatenation": (data["days"], {"weights": by_site, **small}),
        "saved view": (data["saved-view"], {"epoch_rows": 200, **small}),
        "in place": (data["in place"], small),
        "view in place": (data["in place"].where([("week", "==", 2)]), small),
        "delta": (data["delta"], {}),
        "mixed": (daskload.mix(days), small),
        "shares": (daskload.mix(days, [5, 1, 2]), small),
    }


def after_steps(dataset, fitted):
    """The rows with the lowest ids, from a loader and as a server gets them."""
    [batch] = daskload.batches(dataset, len(dataset), steps=fitted)
    first = np.argsort(batch.row_ids)[:12]
    made = {name: batch.fields[name][first] for name in ("size", "mito") if name in batch.fields}
    found = {
        "loader": batch.features[first].toarray(),
        "labels": batch.labels[first].toarray(),
        "server": steps.apply(fitted, dataset.take(batch.row_ids[first])[0]).toarray(),
    }
    return {name: values.tolist() for name, values in (found | made).items()}


def write_results(dest, dataset):
    with daskload.ResultWriter(dest, dataset) as out:
        for batch in daskload.batches(dataset, 32):
            ids = batch.row_ids
            out.add(
                batch,
                score=(ids / 4).astype(np.float32),
                top=np.c_[ids % 3, ids % 5],
                guess=[f"kind {row % 3}" for row in ids],
                chosen=sp.csr_array(batch.labels),
            )


def network():
    layers = {
        "hidden": SparseLinear(30, 4, sparse=True),
        "output": SampledOutput(4, 6, 3, sparse=True, pos_weight=np.arange(1.0, 7.0)),
    }
    model = torch.nn.ModuleDict(layers)
    return model, LazyAdam(model.parameters(), lr=0.1)


def take_a_step(model, optimizer):
    """With made-up gradients, so that no choice of loss or of negatives has a say."""
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) * 0.25
        weight.grad[1::2] = 0
        weight.grad = weight.grad.to_sparse(1) if weight.ndim == 2 else weight.grad
    optimizer.step()
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def encoded(value):
    """A state of torch's as JSON, since nothing that is stored may be a pickle."""
    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"items": [[key, encoded(inner)] for key, inner in value.items()]}
    return list(map(encoded, value)) if isinstance(value, list | tuple) else value


def decoded(value):
    if isinstance(value, dict) and "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
    if isinstance(value, dict):
        return {key: decoded(inner) for key, inner in value["items"]}
    return list(map(decoded, value)) if isinstance(value, list) else value
