"""Each way for rows to leave: it takes a dataset and fitted steps, and gives what it found."""

import struct
from itertools import islice
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import anndata
import field_tables
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
import webdataset
from field_tables import lists_of
from helpers import as_scipy, from_rows
from queries import groups_in
from sklearn.datasets import load_svmlight_file
from torch.utils.data import DataLoader

import daskload
from crossing.model import Model
from daskload import steps
from daskload.dataset.opening import view_of
from daskload.torch import Loader, SparseDataset, SparseIterableDataset

SMALL = {"buffer_bytes": 4000}


def decoded(dataset, fields):
    """Fields as arrays, with the category's strings for its codes."""
    found = {name: by_row(values) for name, values in fields.items()}
    sites, pages = (np.array([*dataset.fields[n].categories, None]) for n in ("site", "path"))
    return found | {
        "site": sites[found["site"]],
        "path": [as_text(pages[c]) for c in found["path"]],
    }


def by_row(field):
    """A field as an array, which for a sequence holds an array for each row."""
    if not isinstance(field, tuple):
        return np.asarray(field).reshape(len(field))  # a vector here has one component
    return field_tables.by_row(np.asarray(field.values), np.asarray(field.offsets))


def as_text(pages):
    """A sequence as a model has it, where an unseen item is a question mark."""
    pages = (page.decode() if isinstance(page, bytes) else page for page in pages)
    return " ".join(page or "?" for page in pages)


def of_batches(loader, batches=None):
    batches = list(loader if batches is None else batches)

    def joined(array_of):
        return np.concatenate([np.asarray(array_of(batch)) for batch in batches])

    X = joined(lambda batch: as_scipy(batch.features).toarray())
    Y = joined(lambda batch: as_scipy(batch.labels).toarray())
    names = list(batches[0].fields)
    assert all(list(batch.fields) == names for batch in batches)
    fields = {name: joined(lambda batch, name=name: by_row(batch.fields[name])) for name in names}
    ids, dataset_ids = joined(attrgetter("row_ids")), joined(attrgetter("dataset_ids"))
    return Model.of(ids, X, Y, decoded(loader, fields), dataset_ids)


def loader(dataset, fitted, folder):
    batches = Loader(dataset, 16, steps=fitted, **SMALL)
    next(iter(batches))  # a look at one batch must not shorten the loop
    return of_batches(batches)


def cached(dataset, fitted, folder):
    batches = Loader(dataset, 16, steps=fitted, cache=folder / "cache", bucket_by_length=True)
    list(batches)
    return of_batches(batches)


def mapped(dataset, fitted, folder):
    """Row groups this small are otherwise copied. The second epoch finds them still mapped."""
    with patch("daskload.storage.parts._LEAST_MAPPED_BYTES", 0):
        batches = Loader(dataset, 16, steps=fitted)
        list(batches)
        return of_batches(batches)


def in_source_order(dataset, fitted, folder):
    in_order = Loader(dataset, 16, steps=fitted, shuffle=False, **SMALL)
    batches = list(in_order)
    ids = np.concatenate([batch.dataset_ids << 32 | batch.row_ids for batch in batches])
    assert (np.diff(ids) > 0).all()
    return of_batches(in_order, batches)


def resumed_on_two_ranks(dataset, fitted, folder):
    first = Loader(dataset, 7, steps=fitted, **SMALL)
    batches = list(islice(first, 2))
    for rank in (0, 1):
        later = Loader(dataset, 5, steps=fitted, rank=rank, world_size=2, **SMALL)
        later.load_state_dict(first.state_dict())
        batches += later
    return of_batches(first, batches)


def by_groups(dataset, fitted, folder):
    """Each user's rows come together, once for each member, though the epoch is resumed."""
    if view_of(dataset).segment.group_field is None:
        dataset = daskload.save(dataset, folder / "by-user", groups="user", row_group_bytes=1500)
    first, later = (Loader(dataset, 3, groups="user", steps=fitted, **SMALL) for _ in range(2))
    batches = list(islice(first, 1))
    later.load_state_dict(first.state_dict())
    batches += later
    table = dataset.table("user").to_pandas()
    firsts = [member.first_row for member in view_of(dataset).segment.members]
    expected = table.groupby([np.searchsorted(firsts, table.row_id, "right"), "user"]).row_id
    assert sorted(groups_in(batches)) == sorted(expected.agg(list))
    return of_batches(first, batches)


def without_torch(dataset, fitted, folder):
    return of_batches(daskload.batches(dataset, 16, steps=fitted, **SMALL))


def workers(dataset, fitted, folder):
    rows = SparseIterableDataset(dataset, 8, steps=fitted, **SMALL)
    return of_batches(rows, DataLoader(rows, None, num_workers=2))


def any_sampler(dataset, fitted, folder):
    rows = SparseDataset(dataset, steps=fitted)
    return of_batches(rows, DataLoader(rows, 16, shuffle=True, collate_fn=rows.collate))


def served(dataset, fitted, folder):
    ids = dataset.row_ids[::-1]
    if not any(repr(step).startswith("Function") for step in fitted):  # whose code is not stored
        fitted = steps.loads(steps.dumps(fitted))
    return Model.of(ids, steps.apply(fitted, dataset.take(ids)[0]).toarray())


def encoded(dataset, fitted, folder):
    """The records hold their features in each way that a source here has them."""
    encoder = daskload.Encoder(dataset, fitted)
    if not any(repr(step).startswith("Function") for step in fitted):
        encoder.save(folder / "encoder.bin")
        encoder = daskload.Encoder.load(folder / "encoder.bin")
    X, table = dataset.to_scipy()[0], dataset.table().to_pandas()
    table[dataset.feature_names] = X.toarray()
    table["i"], table["v"] = (each.to_pylist() for each in lists_of(X))
    batch = encoder(table.to_dict("records"))
    return Model.of(table.row_id, batch.features.toarray(), None, decoded(encoder, batch.fields))


def as_results(dataset, fitted, folder):
    with daskload.ResultWriter(folder / "results", dataset) as out:
        for batch in Loader(dataset, 16, steps=fitted):
            out.add(batch, X=batch.features.to_dense(), Y=batch.dense_labels())
    table = pd.read_parquet(folder / "results")
    assert table.row_id.is_monotonic_increasing
    return Model.of(table.row_id, np.stack(table.X), np.stack(table.Y))


def after_transform(read):
    """Without steps, the view itself is read."""

    def outlet(dataset, fitted, folder):
        return read(
            daskload.transform(dataset, folder / "copy", fitted) if fitted else dataset, folder
        )

    return outlet


def in_memory(dataset, folder):
    X, Y = dataset.to_scipy()
    fields = dataset.table().to_pandas().drop(columns="row_id")
    fields["path"] = list(map(as_text, dataset.table("path")["path"].to_pylist()))
    if "pca" in fields:
        fields["pca"] = [vector[0] for vector in fields["pca"]]
    return Model.of(dataset.row_ids, X.toarray(), Y.toarray(), fields)


def dask_arrays(dataset, folder):
    arrays = daskload.to_dask(dataset)
    X, Y = (matrix.compute().todense() for matrix in arrays)
    return Model.of(arrays.row_ids.compute(), X, Y, decoded(dataset, arrays.fields))


def exported(dataset, folder, format):
    return daskload.export(dataset, folder / "export", format)


def mtx(dataset, folder):
    features, labels, *ids = exported(dataset, folder, "mtx")
    X, Y = (scipy.io.mmread(file).toarray() for file in (features, labels))
    return Model.of(np.loadtxt(*ids) if ids else np.arange(len(X)), X, Y)


def lines(format):
    def read(dataset, folder):
        rows, ids = exported(dataset, folder, format)
        with open(rows, "rb") as file:
            list(islice(file, int(format == "xc")))  # the sizes
            X, labels = load_svmlight_file(
                file, n_features=dataset.n_features, multilabel=True, zero_based=format == "xc"
            )
        Y = from_rows(labels, map(np.ones_like, labels), dataset.n_labels)
        return Model.of(np.loadtxt(ids), X.toarray(), Y.toarray())

    return read


def zarr(dataset, folder):
    exported(dataset, folder, "zarr")
    return of_cells(dataset, anndata.read_zarr(folder / "export"))


def h5ad(dataset, folder):
    cells = anndata.read_h5ad(*daskload.export(dataset, folder / "export.h5ad", "h5ad"))
    assert cells.obs.row_id.tolist() == dataset.row_ids.tolist()
    return of_cells(dataset, cells)


def of_cells(dataset, cells):
    assert dataset.feature_names in (None, list(cells.var_names))
    assert dataset.label_names == list(cells.uns["label_names"])
    matrices = (sp.csr_array(matrix).toarray() for matrix in (cells.X, cells.obsm.pop("labels")))
    paths = dataset.table("path").to_pandas().set_index("row_id").path  # which AnnData lacks
    vectors = {name: by_row(vector) for name, vector in cells.obsm.items()}
    fields = cells.obs.assign(path=list(map(as_text, paths[cells.obs.row_id])), **vectors)
    return Model.of(
        cells.obs.row_id, *matrices, fields.drop(columns=["row_id", "label"], errors="ignore")
    )


def of_samples(dataset, samples):
    def matrix(kind, width):
        parts = ([each[f"{kind}_{part}"] for each in samples] for part in ("indices", "values"))
        return from_rows(*parts, width).toarray()

    numbers = (name for name, field in dataset.fields.items() if field.kind in ("number", "vector"))
    fields = {name: [each[name][0] for each in samples] for name in numbers}
    fields["path"] = [as_text(each["path"]) for each in samples]
    fields["site"] = [bytes(each["site"]).decode() for each in samples]
    matrices = matrix("feature", dataset.n_features), matrix("label", dataset.n_labels)
    return Model.of([each["row_id"][0] for each in samples], *matrices, fields)


def tars(dataset, folder):
    shards = webdataset.WebDataset(exported(dataset, folder, "webdataset"), shardshuffle=False)
    return of_samples(dataset, [sample["npz"] for sample in shards.decode()])


def varints(data):
    number = shift = 0
    for place, byte in enumerate(data):
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield number, place + 1
            number = shift = 0


def members(message):
    """Of a protocol buffer in which all have a length: each one's number and bytes."""
    while message:
        (key, _), (length, start) = islice(varints(message), 2)
        yield key >> 3, message[start : start + length]
        message = message[start + length :]


def example(record):
    [(_, features)] = members(record)
    found = {}
    for _, entry in members(features):
        (_, name), (_, feature) = members(entry)
        [(kind, items)] = members(feature)
        if name == b"path":
            found["path"] = [page for _, page in members(items)]
            continue
        [(_, data)] = members(items)
        if kind == 3:
            found[name.decode()] = [number for number, _ in varints(data)]
        else:  # float32; or bytes, which are text or float64
            dtype = "f4" if kind == 2 else "u1" if name == b"site" else "f8"
            found[name.decode()] = np.frombuffer(data, dtype)
    return found


def tfrecord(dataset, folder):
    samples = []
    for shard in exported(dataset, folder, "tfrecord"):
        data = Path(shard).read_bytes()
        while data:
            [length] = struct.unpack_from("<Q", data)
            samples.append(example(data[12 : 12 + length]))
            data = data[16 + length :]
    return of_samples(dataset, samples)


TAKE_MIXTURES = {
    "mapped": mapped,
    "source order": in_source_order,
    "Loader": loader,
    "cache": cached,
    "resumed on two ranks": resumed_on_two_ranks,
    "batches": without_torch,
    "workers": workers,
}
OUTLETS = TAKE_MIXTURES | {
    "by groups": by_groups,
    "SparseDataset": any_sampler,
    "steps.apply": served,
    "Encoder": encoded,
    "results": as_results,
    "to_scipy": after_transform(in_memory),
    "to_dask": after_transform(dask_arrays),
    "mtx": after_transform(mtx),
    "svmlight": after_transform(lines("svmlight")),
    "xc": after_transform(lines("xc")),
    "zarr": after_transform(zarr),
    "h5ad": after_transform(h5ad),
    "webdataset": after_transform(tars),
    "tfrecord": after_transform(tfrecord),
}
