"""`ResultWriter`, read back by other programs."""

import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from helpers import assert_same, from_rows, python, signalled, snapshot, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload import DatasetError, InputError, ResultWriter
from daskload.jobs.results import files as sorting
from daskload.torch import Loader


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(sorting, "_BUFFER_BYTES", 12_000)
    monkeypatch.setattr(sorting, "_CHUNK_BYTES", 500)


def write(dest, dataset, factor=1.0, rank=0, world_size=1, **keywords):
    ranks = {"rank": rank, "world_size": world_size}
    with ResultWriter(dest, dataset, **ranks, **{"timeout": 60} | keywords) as out:
        for batch in daskload.batches(dataset, 64, **ranks):
            out.add(batch, score=factor * batch.row_ids)


def assert_whole(dest, dataset, factor=1.0):
    found = pd.read_parquet(dest).sort_values("row_id")
    assert found["row_id"].tolist() == dataset.row_ids.tolist()
    assert found["score"].tolist() == (factor * dataset.row_ids).tolist()


def on_threads(*works):
    """What each raised, or None."""
    with ThreadPoolExecutor(len(works)) as pool:
        return [future.exception() for future in list(map(pool.submit, works))]


def test_every_kind_of_result_comes_back_in_source_order(source, any_dataset, tmp_path, device):
    view, weight = any_dataset.split([0.7, 0.3])[0], torch.ones(1, requires_grad=True)
    with ResultWriter(tmp_path / "out", view) as out:
        for batch in Loader(view, 50, device=device):
            dense = batch.dense_features()
            out.add(
                batch,
                first=dense[:, 0] * weight.to(device),
                some=dense[:, 1:4],
                half=dense[:, 0].gt(0).to(torch.bfloat16),
                odd=batch.row_ids % 2 == 1,
                name=[f"é{row}" for row in batch.row_ids.tolist()],
                copy=batch.features,
            )
    found, X = pd.read_parquet(tmp_path / "out"), source.features[view.row_ids]
    assert len(list(tmp_path.glob("out/*.parquet"))) > 3
    assert found["row_id"].tolist() == view.row_ids.tolist()
    np.testing.assert_array_equal(found["first"], X.toarray()[:, 0], strict=True)
    np.testing.assert_array_equal(np.stack(found["some"]), X.toarray()[:, 1:4], strict=True)
    assert found["half"].tolist() == (found["first"] > 0).tolist()
    assert found["odd"].tolist() == (view.row_ids % 2 == 1).tolist()
    assert found["name"].tolist() == [f"é{row}" for row in view.row_ids]
    assert_same(from_rows(found["copy_indices"], found["copy_values"], 60), X)
    files = str(tmp_path / "out/*.parquet")
    assert polars.read_parquet(files)["some"].to_list() == X.toarray()[:, 1:4].tolist()
    assert duckdb.read_parquet(files).count("*").fetchall() == [(len(view),)]


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 400), st.sampled_from(["random", "up", "down"]))
def test_any_order_and_lengths_are_sorted(dataset, tmp_path, seed, size, order):
    rng = np.random.default_rng(seed)
    ids = {"random": rng.permutation(1000), "up": np.arange(1000), "down": np.arange(1000)[::-1]}
    texts = np.array(["x" * int(n) for n in rng.pareto(1, 1000).clip(0, 20_000)], object)
    with ResultWriter(tmp_path, dataset, overwrite=True) as out:
        for first in range(0, 1000, size):
            out.add(some := ids[order][first : first + size], text=texts[some])
    assert pq.read_table(tmp_path).to_pydict() == {"row_id": [*range(1000)], "text": [*texts]}


def test_an_array_may_be_filled_again(dataset, tmp_path):
    ids, scores = np.empty(10, np.int64), torch.empty(10, dtype=torch.float64)
    with ResultWriter(tmp_path, dataset) as out:
        for first in range(0, 1000, 10):
            ids[:] = np.arange(first, first + 10)
            out.add(ids, score=scores.copy_(torch.from_numpy(ids)))
    assert_whole(tmp_path, dataset)


def test_results_have_row_names_and_go_back_in(tmp_path):
    names = [f"cell-{n * 7919 % 3000}" for n in range(3000)]
    pd.DataFrame({"a": 1.0, "b": 2.0}, index=names).to_csv(tmp_path / "cells.csv")
    whole = daskload.convert(tmp_path / "cells.csv", tmp_path / "cells", row_group_bytes=4000)
    view = whole.split([0.5, 0.5])[0]
    marks = sp.csr_array(np.arange(3000)[:, None] % [2, 3, 1, 1] > 0)
    with ResultWriter(tmp_path / "out", view) as out:
        for batch in daskload.batches(view, 100):
            ids = batch.row_ids
            out.add(batch, code=np.c_[ids, -ids].astype("f4"), marks=marks[ids], n=ids / 2)
    found = pq.read_table(tmp_path / "out")
    assert found["row_name"].to_pylist() == [names[row] for row in view.row_ids]
    more = daskload.add_fields(view, tmp_path / "out")
    kinds = {name: (field.kind, field.width) for name, field in more.fields.items()}
    assert kinds == {"code": ("vector", 2), "n": ("number", None), "marks": ("matrix", 4)}
    for batch in daskload.batches(more, 500):
        assert batch.fields["code"][:, 1].tolist() == (-batch.row_ids).tolist()
        assert_same(batch.fields["marks"], marks[batch.row_ids])


@pytest.mark.parametrize(
    ("ids", "arrays", "message"),
    [
        ([2, 3], {"x": [1.0]}, "x has 1 rows, for 2 row ids"),
        ([2], {"x": [1]}, "x is int64, not double"),
        ([2], {"x": np.ones(1, "f4")}, "x is float, not double"),
        ([2], {"x": [[1.0, 2.0]]}, r"x is fixed_size_list.*\[2\], not double"),
        ([2], {"y": [1.0]}, "x is absent"),
        ([2], {"x": [1.0], "y": [1.0]}, "y is double, not absent"),
        ([1000], {"x": [1.0]}, "Row 1000 is not among"),
        ([-1], {"x": [1.0]}, "Row -1 is not among"),
        ([500], {"x": [1.0]}, "Row 500 is not among"),
        ([2, 1], {"x": [1.0, 1.0]}, "Row 1 has a result already"),
        ([2, 2], {"x": [1.0, 1.0]}, "Row 2 has a result already"),
        ([2], {"x": np.ones((1, 2, 2))}, "of shape"),
        ([2, 3], {"x": [[1], [2, 3]]}, "a sparse matrix"),
        ([2, 3], {"x": ["a", 1.5]}, "numbers or strings"),
        ([2, 3], {"x": [2**53 + 1, 0.5]}, "no one dtype holds exactly"),
        ([2, 3], {"x": [2**63 + 1, 0.5]}, "no one dtype holds exactly"),
        ([2, 3], {"x": [2**63 + 1, -1]}, "no one dtype holds exactly"),
        ([2], {"x": [{"a": 1}]}, "numbers or strings"),
        ([2], {"x": [1.0], "row_id": [2]}, "column 'row_id' already"),
    ],
)
def test_bad_results_are_refused_and_nothing_is_lost(dataset, tmp_path, ids, arrays, message):
    with ResultWriter(tmp_path, dataset.select([0, 1, 2, 3])) as out:
        out.add([], x=[])
        out.add([1, 0], x=[1.0, 0.0])
        with pytest.raises(InputError, match=message):
            out.add(ids, **arrays)
        out.add([2, 3], x=[2.0, 3.0])
    assert pq.read_table(tmp_path)["x"].to_pylist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("first", "second", "expected", "type"),
    [
        ([2**63 + 1, 5], [6, 7], [2**63 + 1, 5, 6, 7], "uint64"),
        ([[2**64 - 1], [5]], [[6], [None]], [[2**64 - 1], [5], [6], [None]], "uint64"),
        ([2**60 + 1, None], [None, None], [2**60 + 1, None, None, None], "int64"),
        (pd.Series([2**60 + 1, None], dtype="Int64"), [1, 2], [2**60 + 1, None, 1, 2], "int64"),
        (pa.array([2**60 + 1, None]), (1, 2), [2**60 + 1, None, 1, 2], "int64"),
        (["a", np.nan], [np.nan, np.nan], ["a", None, None, None], "string"),
        ([["a\0"], [np.nan]], [["nan"], [None]], [["a\0"], [None], ["nan"], [None]], "string"),
        ([1, 0.5], [np.inf, None], [1, 0.5, np.inf, None], "double"),
        (list(np.ones(2, "f4")), list(torch.ones(2)), [1] * 4, "float"),
        (list(np.ones((2, 1), "i2")), np.ones((2, 1), "i2"), [[1]] * 4, "int16"),
    ],
)
def test_lists_are_written_exactly(dataset, tmp_path, first, second, expected, type):
    with ResultWriter(tmp_path, dataset.select(range(4))) as out:
        out.add([0, 1], x=first)
        out.add([2, 3], x=second)
    found = pq.read_table(tmp_path)["x"]
    assert found.to_pylist() == expected
    assert str(getattr(found.type, "value_type", found.type)).removeprefix("large_") == type


@pytest.mark.parametrize("width", [None, 2])
def test_one_long_string_does_not_pad_the_others(dataset, tmp_path, width):
    texts = ["x" * 20_000] + ["y"] * 999
    texts = [[text] * width for text in texts] if width else texts
    with ResultWriter(tmp_path, dataset) as out:
        tracemalloc.start()
        out.add(np.arange(1000), x=texts)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20 * 10**6  # padded, they take 80 MB
    assert pq.read_table(tmp_path)["x"].to_pylist() == texts


def test_a_sparse_result_keeps_its_width(dataset, tmp_path):
    with ResultWriter(tmp_path, dataset, partial=True) as out:
        out.add([0], x=sp.eye_array(1, 3), y=[1])
        out.add([1], y=[2], x=sp.eye_array(1, 3))
        with pytest.raises(InputError, match=r"of 4 columns, not .* of 3 columns"):
            out.add([2], x=sp.eye_array(1, 4), y=[3])
    assert pq.read_table(tmp_path)["y"].to_pylist() == [1, 2]


def test_a_missing_row_needs_partial(dataset, tmp_path):
    def write_some(ids, **keywords):
        with ResultWriter(tmp_path / "out", dataset, overwrite=True, **keywords) as out:
            out.add(ids, x=ids)

    with pytest.raises(InputError, match=r"998 of the 1,000 rows .* row 1\..*partial=True"):
        write_some([2, 0])
    assert not os.listdir(tmp_path)
    for ids in ([2, 0], []):
        write_some(ids, partial=True)
        assert pq.read_table(tmp_path / "out")["row_id"].to_pylist() == sorted(ids)


def test_an_exception_leaves_nothing_and_harms_nothing(dataset, tmp_path):
    def fail():
        with ResultWriter(tmp_path / "out", dataset, overwrite=True) as out:
            out.add(dataset.row_ids, score=np.zeros(1000))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert not os.listdir(tmp_path)
    write(tmp_path / "out", dataset)
    before = snapshot(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fail()
    with pytest.raises(DatasetError, match="overwrite=True"):
        write(tmp_path / "out", dataset, 2)
    assert snapshot(tmp_path) == before
    write(tmp_path / "out", dataset, 2, overwrite=True)
    assert_whole(tmp_path / "out", dataset, 2)


def test_other_files_are_never_joined_or_replaced(source, dataset, tmp_path):
    table = source.write_table(tmp_path / "table.parquet")
    in_place = source.open_in_place(tmp_path)
    for dest, rows, message in [
        (tmp_path, dataset, "table.parquet is not part of a result"),
        (dataset.url, in_place, "holds a dataset"),
        (tmp_path / "out", in_place, "lies in the table"),
        (table, dataset, "is a file"),
        (f"{dataset.url}/out", dataset, "lies in the table"),
    ]:
        with pytest.raises(DatasetError, match=message), ResultWriter(dest, rows, overwrite=True):
            pytest.fail("It is refused before any work.")
    assert os.listdir(tmp_path) == ["table.parquet"]
    with pytest.raises(RuntimeError, match="with ResultWriter"):
        ResultWriter(tmp_path / "out", dataset).add([0], x=[0])


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_three_ranks_write_one_result_again_and_again(dataset, tmp_path, protocol):
    dest = f"{protocol}{tmp_path}/out"

    def work(rank):
        for factor in (1, 2, 3):
            write(dest, dataset, factor, rank, 3, overwrite=True)
            assert_whole(dest, dataset, factor) if factor == 3 else None

    assert on_threads(*(lambda rank=rank: work(rank) for rank in range(3))) == [None] * 3
    if not protocol:
        assert [n for n in os.listdir(dest) if not n.startswith("part-")] == ["_results.json"]
        for rank in range(3):
            files = sorted(tmp_path.glob(f"out/part-{rank:05}-*"))
            assert pd.concat(map(pd.read_parquet, files))["row_id"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("ids", "x", "message"),
    [
        ([1, 2], [1.0, 2.0], "Row 1 has a result from rank 1"),
        ([], [], "1 of the 3 rows"),
        ([2], [2], "rank 1 differ .* x is int64, not double"),
        ([7], [7.0], "Row 7 is not among"),
    ],
)
def test_a_fault_on_or_between_ranks_fails_them_all(dataset, tmp_path, ids, x, message):
    entered = threading.Barrier(2)

    def work(rank, ids, x):
        view = dataset.select([0, 1, 2])
        with ResultWriter(tmp_path, view, rank=rank, world_size=2, timeout=60) as out:
            entered.wait(60)
            out.add(ids, x=x)

    for error in on_threads(lambda: work(0, [0, 1], [0.0, 1.0]), lambda: work(1, ids, x)):
        with pytest.raises(daskload.DaskloadError, match=message):
            raise error
    assert not list(tmp_path.glob("*.parquet"))


def rank_script(dataset, dest, rank, factor, preamble=""):
    return f"""
import daskload
{preamble}
ranks = dict(rank={rank}, world_size=2)
with daskload.ResultWriter({str(dest)!r}, {dataset.url!r}, overwrite=True, **ranks) as out:
    for batch in daskload.batches({dataset.url!r}, 64, **ranks):
        out.add(batch, score={factor} * batch.row_ids)
"""


def start(script):
    return subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)


@pytest.mark.integration
def test_a_killed_rank_leaves_no_result_and_never_counts_later(dataset, tmp_path):
    with start(rank_script(dataset, tmp_path, 1, 9.0, signalled("part-", 1))) as killed:
        wait_until(lambda: list(tmp_path.glob("*.hello")))
        leader = ResultWriter(tmp_path, dataset, rank=0, world_size=2, timeout=0.1)
        leader.__enter__().add(ids := dataset.row_ids[:9], score=9.0 * ids)  # and welcomes rank 1
        errors = killed.communicate(timeout=240)[1]
        with pytest.raises(DatasetError, match=r"waited 0.1 s for rank \[1\]"):
            leader.__exit__(None, None, None)
    assert (killed.returncode, list(tmp_path.glob("*.parquet"))) == (-9, []), errors
    works = (lambda rank=rank: write(tmp_path, dataset, 1, rank, 2) for rank in (0, 1))
    assert on_threads(*works) == [None, None]
    assert_whole(tmp_path, dataset)


@pytest.mark.integration
def test_a_rank_that_outlives_its_leader_never_counts_later(dataset, tmp_path):
    leader = rank_script(dataset, tmp_path, 0, 9.0, signalled("welcome", 1))
    with start(leader) as killed, start(rank_script(dataset, tmp_path, 1, 9.0)) as survivor:
        try:
            wait_until(lambda: killed.poll() and list(tmp_path.glob("*.report")))
            with pytest.raises(DatasetError, match="waited 1 s"):
                write(tmp_path, dataset, 1, 0, 2, timeout=1)
            assert "Error" in survivor.communicate(timeout=60)[1]
        finally:
            survivor.kill()
    assert not list(tmp_path.glob("*.parquet"))


@pytest.mark.parametrize("n_moves", [1, 2, 4, 5])
@pytest.mark.slow
def test_a_kill_between_moves_stops_readers_until_a_rerun(dataset, tmp_path, n_moves):
    small = "import daskload.jobs.results.files as f; f._BUFFER_BYTES, f._CHUNK_BYTES = 6000, 500"
    script = rank_script(dataset, tmp_path, 0, 9.0, "{}").replace("world_size=2", "world_size=1")
    python("-c", script.format(small))
    assert len(list(tmp_path.glob("*.parquet"))) > 2
    dying = small + signalled("part-", n_moves, method="move_to")
    assert python("-c", script.format(dying), check=False).returncode == -9
    with pytest.raises(pa.ArrowInvalid, match="unfinished"):
        pq.read_table(tmp_path)
    with pytest.raises(daskload.DaskloadError, match="unfinished"):
        daskload.add_fields(dataset, tmp_path)
    write(tmp_path, dataset)
    assert_whole(tmp_path, dataset)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("is_early", [False, True], ids=["both have entered", "before the other"])
@pytest.mark.parametrize("launcher", ["torchrun", "none"])
def test_a_rank_that_fails_and_goes_on_never_joins_the_last_attempt(
    dataset, tmp_path, monkeypatch, failing, is_early, launcher
):
    if launcher == "torchrun":
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    entered, has_gone_on = threading.Barrier(1 if is_early else 2), threading.Event()
    succeeded = []

    def attempt(rank, factor, timeout):
        keywords = {"rank": rank, "world_size": 2, "timeout": timeout, "overwrite": True}
        with ResultWriter(tmp_path, dataset, **keywords) as out:
            if factor == 1:
                entered.wait(20)
            if rank == failing and factor == 1:
                raise MemoryError
            has_gone_on.set() if rank == failing else has_gone_on.wait(20)
            out.add(ids := dataset.row_ids[rank::2], score=factor * ids)
        succeeded.append(factor)

    def work(rank):
        if is_early and rank != failing:
            has_gone_on.wait(20)
        with pytest.raises((MemoryError, DatasetError)):
            attempt(rank, 1, 1 if is_early else 20)
        attempt(rank, 2, 20)

    assert on_threads(lambda: work(0), lambda: work(1)) == [None, None]
    assert succeeded == [2, 2]
    assert_whole(tmp_path, dataset, 2)


@pytest.mark.integration
def test_ranks_that_were_started_apart_may_change_after_a_success(dataset, tmp_path):
    assert on_threads(*(partial(write, tmp_path, dataset, 1, r, 2) for r in (0, 1))) == [None] * 2
    forked = multiprocessing.get_context("fork").Process
    newcomer = forked(target=write, args=(tmp_path, dataset, 2, 1, 2), kwargs={"overwrite": True})
    with mock.patch.dict("daskload.jobs.results.rendezvous._attempts", clear=True):
        newcomer.start()
    write(tmp_path, dataset, 2, 0, 2, overwrite=True)
    newcomer.join()
    assert_whole(tmp_path, dataset, 2)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("rank", "word"), [(1, "hello"), (1, "gave-up"), (0, "claim"), (0, "_results.json")]
)
def test_what_a_killed_writer_was_writing_is_removed(dataset, tmp_path, rank, word):
    def die_before_the_rename():
        rename = os.replace
        os.replace = lambda path, new: os._exit(9) if word in str(new) else rename(path, new)
        write(tmp_path, dataset, 9, rank, rank + 1, timeout=0.01)

    killed = multiprocessing.get_context("fork").Process(target=die_before_the_rename)
    killed.start()
    killed.join()
    assert (killed.exitcode, len(list(tmp_path.glob(".*.tmp")))) == (9, 1)
    (tmp_path / ".notes.0123abcd.tmp").write_text("not ours")
    write(tmp_path, dataset)
    others = {name for name in os.listdir(tmp_path) if not name.startswith("part-")}
    assert others == {"_results.json", ".notes.0123abcd.tmp"}


def test_results_of_another_dataset_are_refused(dataset, tmp_path):
    one, other = (daskload.convert(np.full((8, 1), n), tmp_path / str(n)) for n in (1, 2))
    dest = tmp_path / "out"
    for error in on_threads(lambda: write(dest, one, 1, 0, 2), lambda: write(dest, other, 1, 1, 2)):
        assert "another dataset" in str(error)
    write(dest, dataset.select([0, 1]))
    with pytest.raises(InputError, match="a source of 1,000 rows"):
        daskload.add_fields(one, dest)
    assert "score" in daskload.add_fields(one, pd.read_parquet(dest)).fields


def test_arrows_lists_of_names_are_written_as_they_are(dataset, tmp_path):
    def names_of(row):
        return [f"tag {row}"] * (row % 3)

    with ResultWriter(tmp_path / "out", dataset) as out:
        for batch in daskload.batches(dataset, 64):
            ragged = pa.array(map(names_of, batch.row_ids), pa.list_(pa.string()))
            pairs = pa.array([["a", str(row)] for row in batch.row_ids], pa.list_(pa.string(), 2))
            out.add(batch, ragged=ragged, pairs=pairs)
    found = pq.read_table(tmp_path / "out").to_pydict()
    assert found["ragged"] == list(map(names_of, range(1000)))
    assert found["pairs"] == [["a", str(row)] for row in range(1000)]
