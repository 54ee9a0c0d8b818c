"""A batch and a written result know which dataset's rows they are of."""

import json
import os
import pickle
import shutil
from pathlib import Path

import dask.array
import lightning
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import daskload
from daskload import InputError, ResultWriter, concat, steps
from daskload.torch import Loader, MixUp, SparseBatch, SparseDataset, SparseIterableDataset

N_ROWS = 12


def write_table(path, values):
    pq.write_table(pa.table({"x": values, "y": 2 * values}), path, compression="none")
    return path


@pytest.fixture
def tables(tmp_path):
    """They are alike in size, footers and time: one has the other's rows in reverse."""
    values = np.arange(1.0, N_ROWS + 1)
    paths = (
        write_table(tmp_path / "a.parquet", values),
        write_table(tmp_path / "b.parquet", values[::-1]),
    )
    for path in paths:
        os.utime(path, (1_700_000_000, 1_700_000_000))
    return paths


@pytest.fixture
def a(tables, tmp_path):
    return daskload.convert(tables[0], tmp_path / "a")


@pytest.fixture
def b(tables, tmp_path):
    return daskload.convert(tables[1], tmp_path / "b")


def write(dest, dataset, batches):
    with ResultWriter(dest, dataset, partial=True, overwrite=True) as out:
        for batch in batches:
            out.add(batch, own=np.asarray(batch.row_ids) / 1)
    return dest


def results_of(dataset, folder):
    return write(folder / "out", dataset, daskload.batches(dataset, 5))


def assert_added(dataset, results):
    [batch] = daskload.batches(daskload.add_fields(dataset, results), 100)
    is_filled = ~np.isnan(batch.fields["own"])
    assert is_filled.any()
    assert batch.fields["own"][is_filled].tolist() == batch.row_ids[is_filled].tolist()


def by_index(dataset):
    rows = SparseDataset(dataset)
    return DataLoader(rows, 5, collate_fn=rows.collate, num_workers=1)


LOADERS = {
    "Loader": lambda d: Loader(d, 5),
    "batches": lambda d: daskload.batches(d, 5),
    "workers": lambda d: DataLoader(SparseIterableDataset(d, 5), None, num_workers=2),
    "by index": by_index,
    "transformed": lambda d: Loader(d, 5, transform=MixUp()),
    "cast and pickled": lambda d: (
        pickle.loads(pickle.dumps(b.to(torch.half))) for b in Loader(d, 5)
    ),
    "as a tree": lambda d: (tree_map(torch.clone, b) for b in Loader(d, 5)),
    "from_scipy": lambda d: map(SparseBatch.from_scipy, daskload.batches(d, 5)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_writer_takes_only_its_own_datasets_batches(a, b, tmp_path, loader):
    with pytest.raises(InputError, match=r"another dataset than .*/a, which"):
        write(tmp_path / "out", a, LOADERS[loader](b))
    assert len(pq.read_table(write(tmp_path / "out", a, LOADERS[loader](a)))) == N_ROWS


def test_a_batch_on_a_gpu_is_known(a, b, tmp_path, gpus):
    for batches in Loader(b, 5, device="cuda"), (x.pin_memory().to("cuda") for x in Loader(b, 5)):
        with pytest.raises(InputError, match="another dataset"):
            write(tmp_path / "out", a, batches)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_batch_under_lightning_is_known(a, b, tmp_path):
    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            out.add(batch, own=batch.row_ids)

    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", precision="64-true", **quiet)
    with pytest.raises(InputError, match="another dataset"), ResultWriter(tmp_path / "o", a) as out:
        trainer.predict(Model(), Loader(b, 5))


def test_bare_ids_and_bare_matrices_are_taken(a, b, tmp_path):
    with ResultWriter(tmp_path / "ids", a) as out:
        for batch in Loader(b, 5):
            out.add(batch.row_ids, own=batch.row_ids / 1)
    assert_added(a, tmp_path / "ids")
    assert_added(b, write(tmp_path / "out", b, [SparseBatch.from_scipy(a.to_scipy()[0])]))


@pytest.mark.parametrize("load", [Loader, daskload.batches])
def test_a_mixtures_batch_is_taken_if_all_its_rows_are_the_writers(a, b, tmp_path, load):
    halves = daskload.mix(a.split([0.5, 0.5]))
    assert len(pq.read_table(write(tmp_path / "out", a, load(halves, 5)))) == N_ROWS
    mixture = daskload.mix([a.select([0, 1]), b.select([2, 3])])
    with pytest.raises(InputError, match="dataset 1 of a mixture"):
        write(tmp_path / "out", a, load(mixture, 4))
    of_b = (batch for batch in load(mixture, 1) if batch.dataset_ids[0] == 1)
    assert pq.read_table(write(tmp_path / "out", b, of_b))["row_id"].to_pylist() == [2, 3]


@pytest.mark.parametrize("read", [str, pq.read_table], ids=["files", "Arrow"])
def test_members_in_another_order_are_another_dataset(a, b, tmp_path, read):
    results = results_of(concat([a, b]), tmp_path)
    saved = daskload.save(concat([b, a]), tmp_path / "saved")
    for other in concat([b, a]), saved:
        with pytest.raises(InputError, match="same members in another order"):
            daskload.add_fields(other, read(results))
        with pytest.raises(InputError, match="same members in another order"):
            write(tmp_path / "other", other, Loader(concat([a, b]), 5))
    assert_added(daskload.save(concat([a, b]), tmp_path / "same"), read(results))
    assert_added(saved, pd.read_parquet(results))  # the message's cure


def test_a_concatenation_takes_batches_from_before_it_grew(a, b, tmp_path):
    grown = concat([a, b, a])
    for before in a, concat([a, b]), daskload.save(concat([a, b]), tmp_path / "saved"):
        assert len(pq.read_table(write(tmp_path / "out", grown, Loader(before, 5)))) == len(before)
    with pytest.raises(InputError, match="another dataset"):
        write(tmp_path / "out", grown, Loader(b, 5))


SAME_ROWS = {
    "a view": lambda a, table, to: a.select([1, 5]),
    "one member": lambda a, table, to: concat([a]),
    "saved": lambda a, table, to: daskload.save(a.select([1, 5]), to, seed=3),
    "a copy's copy": lambda a, table, to: daskload.transform(
        daskload.save(a, f"{to}-first"), to, [steps.Log1p()]
    ),
    "more fields": lambda a, table, to: daskload.add_fields(a, {"n": np.ones(N_ROWS)}),
    "a copied folder": lambda a, table, to: daskload.open_dataset(shutil.copytree(a.url, to)),
    "converted again": lambda a, table, to: daskload.convert(table, to, columns=["y"], seed=5),
    "in place": lambda a, table, to: daskload.open_parquet(table, columns=["y"]),
    "in place and saved": lambda a, table, to: daskload.save(daskload.open_parquet(table), to),
}


@pytest.mark.parametrize("how", SAME_ROWS)
def test_what_keeps_row_ids_is_the_same_dataset(a, b, tables, tmp_path, how):
    same = SAME_ROWS[how](a, tables[0], tmp_path / "same")
    assert len(pq.read_table(write(tmp_path / "out", a, Loader(same, 5)))) == len(same)
    results = write(tmp_path / "out", same, Loader(a.select(same.row_ids), 5))
    with pytest.raises(InputError, match="another dataset"):
        daskload.add_fields(b, results)
    assert_added(a, results)


def test_a_table_opened_twice_is_the_same_until_it_is_rewritten(tables, tmp_path):
    first, again = daskload.open_parquet(tables[0]), daskload.open_parquet(tables[0], columns=["x"])
    results = write(tmp_path / "out", first, Loader(again, 5))
    assert len(pq.read_table(results)) == N_ROWS
    shutil.copyfile(tables[1], tables[0])
    with pytest.raises(InputError, match="another dataset"):
        daskload.add_fields(daskload.convert(tables[0], tmp_path / "new"), results)


def test_a_moved_source_is_known_by_its_contents(a, tables, tmp_path):
    moved = daskload.convert(shutil.copy(tables[0], tmp_path / "moved.parquet"), tmp_path / "moved")
    assert_added(moved, results_of(a, tmp_path))


@pytest.mark.parametrize("is_lazy", [False, True], ids=["transposed", "Dask arrays"])
def test_sources_that_look_alike_are_told_apart(tmp_path, is_lazy):
    square = np.arange(16.0).reshape(4, 4)
    sources = map(dask.array.from_array, (square, square.T)) if is_lazy else (square, square)
    one, other = (
        daskload.convert(source, tmp_path / str(n), transpose=bool(n) and not is_lazy)
        for n, source in enumerate(sources)
    )
    with pytest.raises(InputError, match="another dataset"):
        daskload.add_fields(other, results_of(one, tmp_path))


def test_copies_by_an_earlier_release_are_compared_on_what_they_recorded(tmp_path):
    released = Path(__file__).parents[1] / "fixtures/release-2/datasets"
    cells, logged = (
        daskload.open_dataset(shutil.copytree(released / name, tmp_path / name))
        for name in ("cells", "logged")
    )
    saved = daskload.save(logged, tmp_path / "saved")
    for copy in logged, saved:
        results = write(tmp_path / "out", copy, daskload.batches(cells.select(copy.row_ids), 50))
        assert "own" in daskload.add_fields(cells, results, overwrite=True).fields


def test_such_copies_in_another_order_are_still_refused(a, b, tmp_path, monkeypatch):
    monkeypatch.setattr("daskload.jobs.transform.parts._provenance", lambda *_: None)
    one, other = daskload.save(a, tmp_path / "one"), daskload.save(b, tmp_path / "other")
    results = results_of(concat([one, other]), tmp_path)
    with pytest.raises(InputError, match="same members in another order"):
        daskload.add_fields(concat([other, one]), results)
    assert_added(concat([a, b]), results)


def test_an_identity_shows_no_address_and_does_not_grow(a, b, tmp_path):
    def recorded(dataset):
        return pq.read_table(results_of(dataset, tmp_path)).schema.metadata[b"daskload.rows"]

    few, many = recorded(a), recorded(concat([a, b] * 20))
    assert json.loads(many).keys() == json.loads(few).keys()
    assert len(many) < len(few) + 10
    batch = pickle.dumps(next(iter(Loader(a, 5))))
    assert tmp_path.name.encode() not in few + batch
