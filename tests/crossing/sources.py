"""Each source: written by its own maker from a model, and then converted or opened."""

import gzip
from pathlib import Path

import anndata
import dask.array
import deltalake
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp
import zarr
from field_tables import lists_of
from helpers import write_mtx
from sklearn.datasets import dump_svmlight_file

import daskload
from crossing.model import FEATURES, FIELDS, LABELS

NAMES = {"feature_names": FEATURES, "label_names": LABELS}
SMALL = {"row_group_bytes": 1200, "part_bytes": 6000}
LISTS = {"columns": {"indices": "i", "values": "v"}, "label_columns": {"indices": "y"}}


def with_added_fields(write):
    """For a format without fields. `write` gives the source, and any keywords."""

    def make(model, folder, dtype):
        source, keywords = write(sp.csr_array(model.X), sp.csr_array(model.Y), folder)
        bare = daskload.convert(source, folder / "out", dtype=dtype, **NAMES | SMALL | keywords)
        return daskload.add_fields(bare, model.fields.reset_index(drop=True), fields=FIELDS)

    return make


def mtx(X, Y, folder):
    return write_mtx(folder / "X.mtx", X), {"labels": write_mtx(folder / "Y.mtx", Y)}


def compressed_parts(X, Y, folder):
    for number, rows in enumerate((X[:25], X[25:])):
        text = write_mtx(folder / "plain.mtx", rows).read_bytes()
        (folder / f"X-{number}.mtx.gz").write_bytes(gzip.compress(text))
    return folder / "X-*.mtx.gz", {"labels": Y, "shuffle": False}


def svmlight(X, Y, folder, zero_based=False):
    path = str(folder / "rows.svm")
    dump_svmlight_file(X.toarray(), Y.toarray(), path, zero_based=zero_based, multilabel=True)
    return path, {}


def xc(X, Y, folder):
    lines = Path(svmlight(X, Y, folder, zero_based=True)[0]).read_text()
    sizes = f"{X.shape[0]} {X.shape[1]} {Y.shape[1]}\n"
    (folder / "rows.xc").write_text(sizes + lines)
    return folder / "rows.xc", {}


def npz(X, Y, folder):
    sp.save_npz(folder / "X.npz", X.tocsc())
    return folder / "X.npz", {"labels": Y}


def zarr_array(X, Y, folder):
    zarr.save_array(folder / "X.zarr", X.toarray())
    return folder / "X.zarr", {"labels": Y}


def tenx(X, Y, folder):
    (sample := folder / "sample").mkdir()
    write_mtx(sample / "matrix.mtx", X.T)
    (sample / "genes.tsv").write_text("".join(f"id-{name}\t{name}\n" for name in FEATURES))
    (sample / "barcodes.tsv").write_text("".join(f"AC{n}-1\n" for n in range(X.shape[0])))
    return sample, {"labels": Y}


def cells(save, name, layout):
    def make(model, folder, dtype):
        obs = pd.concat([model.fields, model.Y], axis=1)
        obs = obs.set_axis([f"cell-{row}" for row in model.ids]).astype({"site": "category"})
        data = anndata.AnnData(layout(model.X.to_numpy(dtype)), obs, pd.DataFrame(index=FEATURES))
        getattr(data, save)(folder / name)
        keywords = {"label_columns": LABELS, "fields": FIELDS, "dtype": dtype}
        return daskload.convert(folder / name, folder / "out", **keywords, **SMALL)

    return make


def csv(model, folder, dtype):
    """Text has no float32, so that field comes from memory."""
    pd.concat(model.tables, axis=1).to_csv(folder / "rows.csv", index=False)
    fields = {name: spec for name, spec in FIELDS.items() if name != "price"}
    keywords = {"columns": FEATURES, "label_columns": LABELS, "fields": fields}
    bare = daskload.convert(folder / "rows.csv", folder / "out", dtype=dtype, **keywords, **SMALL)
    return daskload.add_fields(bare, {"price": model.fields.price.to_numpy()}, overwrite=True)


def as_table(model):
    indices, values = lists_of(sp.csr_array(model.X))
    lists = {"i": indices, "v": values, "y": lists_of(sp.csr_array(model.Y))[0]}
    fields = {name: model.fields[name].to_numpy() for name in FIELDS}
    return pa.table(lists | fields | {"path": [path.split() for path in fields["path"]]})


def columns(model, folder):
    pd.concat(model.tables, axis=1).to_parquet(folder / "rows.parquet", index=False)
    return folder / "rows.parquet", {"columns": FEATURES, "label_columns": LABELS}


def partitions(model, folder):
    table = as_table(model).to_pandas().assign(week=model.ids // 25)
    table.to_parquet(folder / "table", partition_cols="week", row_group_size=20)
    return folder / "table", LISTS | NAMES


def delta(model, folder):
    table = as_table(model)
    deltalake.write_deltalake(folder / "table", table[:9])
    deltalake.write_deltalake(folder / "table", table, mode="overwrite")
    return folder / "table", LISTS | NAMES


def converted(write):
    def make(model, folder, dtype):
        table, keywords = write(model, folder)
        return daskload.convert(
            table, folder / "out", fields=FIELDS, dtype=dtype, **keywords, **SMALL
        )

    return make


def in_place(write):
    def make(model, folder, dtype):
        table, keywords = write(model, folder)
        return daskload.open_parquet(
            table, fields=FIELDS, dtype=dtype, row_group_bytes=900, **keywords
        )

    return make


SOURCES = {
    "mtx": with_added_fields(mtx),
    "mtx.gz": with_added_fields(compressed_parts),
    "svmlight": with_added_fields(svmlight),
    "xc": with_added_fields(xc),
    "npz": with_added_fields(npz),
    "zarr": with_added_fields(zarr_array),
    "10x": with_added_fields(tenx),
    "scipy": with_added_fields(lambda X, Y, _: (X, {"labels": Y})),
    "dask": with_added_fields(
        lambda X, Y, _: (dask.array.from_array(X.toarray(), 25), {"labels": Y})
    ),
    "h5ad": cells("write_h5ad", "cells.h5ad", sp.csr_matrix),
    "anndata zarr": cells("write_zarr", "cells.zarr", sp.csc_matrix),
    "csv": csv,
    "parquet": converted(columns),
    "delta": converted(delta),
    "parquet in place": in_place(partitions),
    "delta in place": in_place(delta),
}
