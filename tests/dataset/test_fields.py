"""Fields, from a Parquet source to every reader."""

import pickle
from dataclasses import replace
from itertools import islice

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from field_tables import MAKERS, FieldTable
from helpers import SMALL, flat, parts_of, row_ids
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import Files, serving
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.core.rows import Sequences
from daskload.jobs.sort import plan
from daskload.torch import FeatureDropout, Loader, MixUp, SparseIterableDataset

SIZES = {"range_bytes": 30_000, "part_bytes": 100_000, "row_group_bytes": 20_000}
NAMES = list(MAKERS)
LOADERS = {
    "Loader": Loader,
    "batches": daskload.batches,
    "in this process": lambda *a, **k: DataLoader(SparseIterableDataset(*a, **k), None),
    "workers": lambda *a, **k: DataLoader(SparseIterableDataset(*a, **k), None, num_workers=2),
}


@pytest.fixture(scope="module")
def table():
    return FieldTable(500)


@pytest.fixture(scope="module")
def rows(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    source = table.write(folder / "in")
    return daskload.convert(source, folder / "out", fields=table.specs, **table.keywords | SIZES)


@pytest.mark.integration
@settings(max_examples=25)
@given(
    names=st.lists(st.sampled_from(NAMES), min_size=1, max_size=6, unique=True),
    n_rows=st.integers(12, 300),
    seed=st.integers(0, 99),
    scheduler=st.sampled_from(["synchronous", "threads", "cluster"]),
    loader=st.sampled_from(list(LOADERS)),
    share=st.sampled_from([1, 0.6, 0.1]),
    n_added=st.integers(0, 2),
    data=st.data(),
)
def test_every_field_of_every_row_is_the_sources(
    tmp_path_factory, client, names, n_rows, seed, scheduler, loader, share, n_added, data
):
    table, folder = FieldTable(n_rows, names, seed), tmp_path_factory.mktemp("any")
    source, specs = table.write(folder / "in", 1 + seed % 3), list(table.specs.items())
    keywords = {"scheduler": client if scheduler == "cluster" else scheduler}
    first, later = dict(specs[: len(names) - n_added]), dict(specs[len(names) - n_added :])
    dataset = daskload.convert(
        source, folder / "out", fields=first, shuffle=seed > 20, **table.keywords | SMALL | keywords
    )
    if later:
        dataset = daskload.add_fields(
            dataset, source if seed % 2 else table.arrow, fields=later, **keywords
        )
    dataset.verify()
    view = dataset.split([share, 1 - share], seed=seed)[0]
    table.assert_table(view.table(names), view.row_ids)
    chosen = data.draw(st.lists(st.sampled_from(names), unique=True))
    batches = list(LOADERS[loader](view, 7 + seed, fields=chosen, buffer_bytes=5000))
    for batch in batches:
        table.assert_batch(view.fields, batch, chosen)
    assert sorted(flat(row_ids(batches))) == view.row_ids.tolist()


@pytest.mark.parametrize("scheduler", ["processes", "synchronous"])
def test_all_kinds_survive_buckets_that_are_split_again(
    table, tmp_path, monkeypatch, scheduler, written
):
    monkeypatch.setattr(plan, "MAX_FAN_OUT", 2)
    keywords = table.keywords | SIZES | {"scheduler": scheduler}
    dataset = daskload.convert(
        table.write(tmp_path / "in"), tmp_path / "out", fields=table.specs, **keywords
    )
    table.assert_table(dataset.table(NAMES))
    assert scheduler == "processes" or any(name.startswith("partition") for name in written)


def test_fields_are_described(rows):
    assert list(rows.fields) == NAMES
    found = {name: (f.kind, f.dtype, f.width) for name, f in rows.fields.items()}
    assert found["uint64"] == ("number", "uint64", None)
    assert found["time 1"] == ("number", "datetime64[ms]", None)
    assert found["lists of bool"] == ("vector", "bool", 3)
    assert found["counts"] == ("matrix", "float32", 30)
    assert rows.fields["user"].categories == ["-1", "2", "10", str(2**53 + 1), str(2**53 + 2)]
    assert rows.fields["kind"].categories == sorted(rows.fields["kind"].categories)
    assert rows.table("time 1")["time 1"].type == pa.timestamp("ms", "Europe/Oslo")
    assert rows.table().column_names == ["row_id", *NAMES[:-2]]
    assert rows.select([]).table(NAMES).schema == rows.table(NAMES).schema
    with pytest.raises(TypeError):
        rows.fields["more"] = None


READERS = {
    "pandas": lambda url: pa.Table.from_pandas(pd.read_parquet(url, dtype_backend="pyarrow")),
    "Arrow": lambda url: pq.read_table(url, page_checksum_verification=True),
    "Polars": lambda url: pl.read_parquet(f"{url}/part-*.parquet").to_arrow(),
    "DuckDB": lambda url: pa.table(duckdb.read_parquet(f"{url}/part-*.parquet")),
}


@pytest.mark.parametrize("reader", READERS)
def test_other_readers_see_ordinary_columns(rows, table, reader):
    table.assert_table(found := READERS[reader](rows.url))
    assert pa.types.is_timestamp(found["time 0"].type)
    assert found["uint8"].type == pa.uint8()


@pytest.mark.parametrize("n_used", [0, 1, 257, 70_000])
def test_categories_of_every_width_and_none(tmp_path, n_used):
    values = [f"c{i % n_used}" if n_used and i % 9 else None for i in range(max(2 * n_used, 20))]
    pq.write_table(
        pa.table({"x": np.ones(len(values)), "c": pa.array(values, pa.string())}),
        tmp_path / "in.parquet",
    )
    dataset = daskload.convert(
        tmp_path / "in.parquet", tmp_path / "out", columns="x", fields=["c"], row_group_bytes=2**24
    )
    assert dataset.table()["c"].to_pylist() == values
    for read in READERS.values():
        assert read(dataset.url).sort_by("row_id")["c"].to_pylist() == values


@pytest.mark.parametrize("loader", LOADERS)
def test_by_default_all_but_text_is_delivered(rows, table, loader):
    for batch in LOADERS[loader](rows, 128):
        table.assert_batch(rows.fields, batch, [name for name in NAMES if name != "note é.x"])
    with pytest.raises(KeyError, match="leaves out text"):
        batch.fields["note é.x"]
    with pytest.raises(TypeError):
        batch.fields["more"] = 1
    with pytest.raises(ValueError, match=r"no field 'donor'.*'int8'"):
        LOADERS[loader](rows, 128, fields=["donor"])


@pytest.mark.integration
def test_a_field_is_fetched_and_checked_alone(table, tmp_path):
    source, specs = (
        table.write(tmp_path / "in"),
        {n: table.specs[n] for n in ("int8", "float64", "kind")},
    )
    dataset = daskload.convert(source, tmp_path / "out", fields=specs, **table.keywords)
    (part,) = parts_of(dataset)
    chunk = pq.read_metadata(part).row_group(0).column(5)
    assert chunk.path_in_schema == "float64"
    data = bytearray(part.read_bytes())
    data[chunk.data_page_offset + 99] ^= 1
    part.write_bytes(data)
    with serving(Files, tmp_path) as server:
        remote = daskload.open_dataset(f"http://{server.address}/out")
        for fields, n_requests in ([], 1), (["int8"], 1), (["kind", "int8"], 2):
            server.requests.clear()
            (batch,) = loader = Loader(remote, 500, fields=fields)
            assert len(server.requests) == n_requests
            table.assert_batch(dataset.fields, batch, fields)
            assert loader.stats.bytes_read < len(data) - chunk.total_compressed_size
    for read in (dataset.verify, dataset.table, lambda: list(Loader(dataset, 500))):
        with pytest.raises(daskload.DatasetError, match=f"{part.name} is damaged"):
            read()
    data[4 + 2000 : chunk.data_page_offset - 2000] = bytes(
        chunk.data_page_offset - 4004
    )  # features
    part.write_bytes(data)
    assert dataset.table("kind")["kind"].to_pylist() == table.made["kind"].expected.tolist()


def test_the_order_never_depends_on_the_fields_asked_for(rows):
    keywords = {"buffer_bytes": 50_000, "weights": np.arange(500) % 5}
    loader, bare = (
        Loader(rows, 32, fields=NAMES, restart=False, **keywords),
        Loader(rows, 32, fields=[], **keywords),
    )
    list(islice(loader, 3))
    bare.load_state_dict(loader.state_dict())
    assert row_ids(loader) + row_ids(loader) == row_ids(bare) + row_ids(bare)


@pytest.mark.parametrize("in_folder", [False, True])
def test_caches_and_weights(rows, table, tmp_path, in_folder):
    for fields in (NAMES, ["kind"], NAMES[::-1]):
        loader = Loader(
            rows,
            200,
            fields=fields,
            cache=tmp_path if in_folder else "memory",
            weights=np.arange(500),
        )
        for batch in [*loader, *loader]:
            table.assert_batch(rows.fields, batch, fields)
        assert loader.stats.cache_hits >= loader.stats.cache_misses > 0


def test_a_batch_keeps_its_fields_on_its_device(rows, table, device):
    batch = next(iter(Loader(rows, 50, fields=NAMES, device=device)))
    for name, found in batch.fields.items():
        if name != "note é.x":
            values = found.values() if table.made[name].kind == "matrix" else found
            values = values.values if table.made[name].kind == "sequence" else values
            assert values.device == batch.device
            if device == "cpu":  # where it is one buffer, to cross between processes
                assert 0 <= values.data_ptr() - batch._memory.address < batch._memory.size
    for copy in (batch, batch.to("cpu", copy=True), pickle.loads(pickle.dumps(batch))):
        table.assert_batch(rows.fields, copy)
    other = batch.replace(features=torch.ones(50, 2, device=device))
    for changed in (other, MixUp()(batch), FeatureDropout()(batch)):
        assert list(changed.fields) == NAMES
        table.assert_fields(rows.fields, batch.row_ids.numpy(), changed.fields)
    cast = batch.to(torch.bfloat16).fields
    assert cast["float64"].dtype == cast["counts"].dtype == torch.bfloat16
    assert torch.equal(cast["int64"], batch.fields["int64"])


def test_labels_can_be_put_into_a_batch_with_fields_and_none(tmp_path):
    dataset = daskload.add_fields(daskload.convert(np.eye(3), tmp_path), {"w": [0, 1, 2]})
    (batch,) = Loader(dataset, 3)
    assert batch.labels is None
    labelled = batch.replace(labels=torch.eye(3))
    assert torch.equal(labelled.dense_labels(), torch.eye(3))
    assert torch.equal(labelled.fields["w"], batch.row_ids)


def test_a_transform_carries_fields_and_drops_them_with_their_rows(rows, table, tmp_path):
    view = rows.split([0.7, 0.3])[0]
    result = daskload.transform(view, tmp_path, [steps.DropRows(3), steps.Tfidf()])
    assert 0 < len(result) < len(view)
    for name, field in rows.fields.items():
        held = table.made[name].expected[result.row_ids]
        held = np.concatenate(held) if field.kind == "sequence" else held
        held = set(held) if field.categories else ()
        kept = [c if c in held else f"(left out) {n}" for n, c in enumerate(field.categories or ())]
        assert result.fields[name] == replace(field, categories=kept or None)
    table.assert_table(result.table(NAMES), result.row_ids)
    table.assert_table(pq.read_table(tmp_path), result.row_ids)


def test_dask_arrays(rows, table):
    arrays = daskload.to_dask(rows.split([0.7, 0.3])[0])
    fields = {name: array.compute() for name, array in arrays.fields.items()}
    fields |= {name: fields[name].tocsr() for name in ("counts", "tags")}
    for name in (name for name in NAMES if rows.fields[name].kind == "sequence"):
        lengths = list(map(len, fields[name]))
        fields[name] = Sequences(np.concatenate(fields[name]), np.cumsum([0, *lengths]))
    assert list(fields) == NAMES
    table.assert_fields(rows.fields, arrays.row_ids.compute(), fields)


def test_a_mixture_unites_categories_and_has_the_fields_of_all(tmp_path):
    sites = [["b", None, "c"], ["a", "c", "d"]]
    tables = [{"site": sites[0], "x": [1, 2, 3]}, {"site": sites[1], "y": [1, 2, 3]}]
    datasets = [
        daskload.add_fields(daskload.convert(np.eye(3), tmp_path / str(n)), table)
        for n, table in enumerate(tables)
    ]
    mixture = daskload.mix(datasets, [1, 2])
    assert list(mixture.fields) == ["site"]
    assert mixture.fields["site"].categories == ["b", "c", "a", "d"]
    loader = Loader(mixture, 30, epoch_rows=30, cache="memory")
    for batch in [*loader, *loader]:
        found = np.array(["b", "c", "a", "d", None])[batch.fields["site"]]
        np.testing.assert_array_equal(found, np.array(sites)[batch.dataset_ids, batch.row_ids])
    other = daskload.add_fields(datasets[1], {"x": ["a", "b", "c"]})
    with pytest.raises(
        ValueError, match=r"'x' is a number in .*/0, and a category in .*/1\. Convert"
    ):
        daskload.mix([datasets[0], other])
