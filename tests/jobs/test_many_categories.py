"""Long lists of categories, files and members: the codes are right, and work follows the job."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from helpers import snapshot
from hypothesis import given
from hypothesis import strategies as st

import daskload
from daskload.core import categories
from daskload.formats.tables.in_memory import _MemoryPiece
from daskload.jobs.inputs import Input
from daskload.jobs.runner.shared import SharedStrings
from daskload.jobs.sort import parse
from daskload.jobs.sort.spill import write_spill
from daskload.storage.commit import Claim
from daskload.storage.destination import Run
from daskload.storage.location import Location

TEXTS = st.none() | st.text("ab\0é", max_size=6)


@given(st.lists(TEXTS), st.lists(TEXTS.filter(lambda text: text is not None)), st.integers(0, 9))
def test_a_code_is_the_first_place_in_the_list(strings, listed, start):
    strings = pa.array(strings, pa.large_string())[start:]
    listed = pa.array(listed, pa.large_string())[start // 3 :]
    expected = [listed.index(s).as_py() if s.is_valid else -1 for s in strings]
    assert categories.codes_of(strings, listed).tolist() == expected


def test_an_index_goes_with_its_list():
    gc.collect()
    n_before = len(categories._INDEXES)
    for number in range(20):  # a new list often takes the address of the last
        listed = pa.array([str(n) for n in range(number, 30)], pa.large_string())
        assert categories.codes_of(pa.array(["25"]), listed).tolist() == [25 - number]
    del listed
    assert len(categories._INDEXES) == n_before


@pytest.fixture
def n_indexed(monkeypatch):
    """The lengths of the lists that are indexed: by Arrow, or by us."""
    lengths, index_in, index = [], pc.index_in, getattr(categories, "StringIndex", None)

    def counting_index_in(strings, value_set):
        lengths.append(len(value_set))
        return index_in(strings, value_set=value_set)

    def counting_index(strings):
        lengths.append(len(strings))
        return index(strings)

    monkeypatch.setattr(pc, "index_in", counting_index_in)
    monkeypatch.setattr(categories, "StringIndex", counting_index, raising=False)
    return lengths


@pytest.mark.parametrize("keyword", ["fields", "label_columns"])
def test_many_files_do_not_each_go_through_all_categories(
    tmp_path, monkeypatch, n_indexed, keyword
):
    users = np.array([f"user-{n:04}" for n in range(1200)])
    for number, some in enumerate(np.split(users, 40)):
        pq.write_table(pa.table({"x": np.ones(30), "user": some}), tmp_path / f"{number}.parquet")
    n_joined, concat_arrays = [], pa.concat_arrays

    def counting_concat(arrays):
        n_joined.append(sum(map(len, arrays)))
        return concat_arrays(arrays)

    monkeypatch.setattr(pa, "concat_arrays", counting_concat)
    keywords = {"fields": ["user"]} if keyword == "fields" else {"label_columns": "user"}
    table = daskload.open_parquet(tmp_path, columns="x", **keywords)
    for _ in range(2):
        [batch] = daskload.batches(table, 1200, threads=1)
        codes = batch.fields["user"] if keyword == "fields" else batch.labels.indices
        assert codes.tolist() == batch.row_ids.tolist()
    assert sum(n_indexed) <= 4 * len(users)
    assert sum(n_joined) <= 5 * len(users)


def test_a_list_may_have_more_categories_than_are_looked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 3)
    days = [
        daskload.add_fields(daskload.convert(np.eye(2), tmp_path / day), {"user": list(day)})
        for day in ("cd", "ab")
    ]
    known = daskload.concat(days).fields["user"].categories
    fixed = daskload.concat(days[1:], categories={"user": known})
    assert next(iter(daskload.batches(fixed, 2))).fields["user"].min() == 2
    spec = {"again": {"category": "user", "categories": known}}
    added = daskload.add_fields(days[0], {"user": list("bc")}, fields=spec)
    assert added.fields["again"].categories == list("cdab")


@pytest.mark.parametrize("listed", [5, ["a", 1], [["a"]]])
def test_a_wrong_list_names_its_field(dataset, listed):
    with pytest.raises(ValueError, match="categories of the field 'site'"):
        daskload.concat([dataset], categories={"site": listed})


@pytest.fixture
def members(tmp_path):
    """Six of ten rows each."""
    return daskload.concat([daskload.convert(np.eye(10), tmp_path / f"m{n}") for n in range(6)])


def test_a_member_stores_only_its_own_of_a_long_list(members, tmp_path):
    users = [f"user-{n:02}" for n in range(60)][::-1]
    frame = pd.DataFrame({"user": users, "declared": pd.Categorical(users, users)})
    frame["kind"] = np.repeat(["T", "B"], 30)
    listed = {"listed": {"category": "user", "categories": users}}
    result = daskload.add_fields(members, frame, fields={name: name for name in frame} | listed)
    for name in ("user", "declared", "listed"):
        assert result.table()[name].to_pylist() == users
    last = daskload.open_dataset(tmp_path / "m5").fields
    assert last["user"].categories == sorted(users[50:])
    assert last["declared"].categories == users[50:]
    assert last["listed"].categories == users
    assert last["kind"].categories == ["B", "T"]


@pytest.mark.parametrize(("held_bytes", "most_reads"), [(2**28, 3), (4000, 7), (1, 14)])
def test_a_shuffled_table_is_not_read_again_for_each_member(
    members, monkeypatch, held_bytes, most_reads
):
    monkeypatch.setattr("daskload.jobs.add_fields.members._HELD_BYTES", held_bytes, raising=False)
    reads, read = [], _MemoryPiece.read
    monkeypatch.setattr(_MemoryPiece, "read", lambda piece: reads.append(1) or read(piece))
    ids = np.random.default_rng(0).permutation(np.r_[:20, 30:60])  # and none for the third
    table = {"row_id": ids, "x": ids / 2, "v": np.c_[ids, -ids] / 4, "c": [f"c{i}" for i in ids]}
    table["m"] = sp.csr_array(np.eye(60)[ids])
    specs = {name: name for name in "xvcm"} | {"t": {"text": "c"}}
    found = daskload.add_fields(members, table, fields=specs).table(list(specs)).to_pylist()
    assert len(reads) <= most_reads
    for i in ids.tolist():
        expected = {"x": i / 2, "v": [i / 4, -i / 4], "c": f"c{i}", "t": f"c{i}"}
        assert found[i] == expected | {"row_id": i, "m_indices": [i], "m_values": [1]}
    assert (found[25]["c"], found[25]["t"], found[25]["m_indices"]) == (None, "", [])


def test_a_table_with_a_file_for_each_member_is_not_checked_whole_for_each(
    members, tmp_path, monkeypatch
):
    (tmp_path / "table").mkdir()
    for number in range(6):
        pq.write_table(pa.table({"x": [number] * 10}), tmp_path / f"table/{number}.parquet")
    n_checked, check = [], Input.check_unchanged
    monkeypatch.setattr(
        Input, "check_unchanged", lambda i: n_checked.append(len(i.files)) or check(i)
    )
    result = daskload.add_fields(members, tmp_path / "table")
    assert result.table()["x"].to_pylist() == list(np.arange(60) // 10)
    assert sum(n_checked) == 12
    assert "5.parquet" not in (tmp_path / "m0/_manifest.json").read_text()

    before = snapshot(tmp_path)
    daskload.add_fields(result, tmp_path / "table")
    assert snapshot(tmp_path) == before
    pq.write_table(pa.table({"x": range(10)}), tmp_path / "table/5.parquet")
    with pytest.raises(daskload.DatasetError, match="already has a field 'x'"):
        daskload.add_fields(result, tmp_path / "table")


def ranked_files(folder, *rankings):
    folder.mkdir()
    for number, ranking in enumerate(rankings):
        levels = pd.Categorical([ranking[0]] * 20, ranking, ordered=True)
        pd.DataFrame({"level": levels}).to_parquet(folder / f"{number}.parquet")
    return folder


def test_files_may_have_parts_of_one_ranking(members, tmp_path):
    whole = ["low", "medium", "high"]
    table = ranked_files(tmp_path / "table", ["low", "high"], ["medium", "high"], whole)
    added = daskload.add_fields(members, table)
    assert added.fields["level"].categories == whole
    assert added.table()["level"].to_pylist() == list(np.repeat(["low", "medium", "low"], 20))


@pytest.mark.parametrize("other", [["high", "low"], ["medium", "high"]])
def test_rankings_that_disagree_are_refused(members, tmp_path, other):
    table = ranked_files(tmp_path / "table", ["low", "high"], ["low", "high"], other)
    with pytest.raises(daskload.InputError, match=r"'level' is ordered as.*2\.parquet.*List all"):
        daskload.add_fields(members, table)
    listed = {"category": "level", "categories": ["low", "medium", "high"]}
    added = daskload.add_fields(members, table, fields={"level": listed})
    assert added.fields["level"].categories == listed["categories"]


@pytest.mark.slow
def test_members_share_a_table_on_a_cluster(members, client):
    ids = np.random.default_rng(0).permutation(60)
    table = {"row_id": ids, "user": [f"user-{i}" for i in ids]}
    added = daskload.add_fields(members, table, scheduler=client)
    assert added.table()["user"].to_pylist() == [f"user-{i}" for i in range(60)]


def test_threads_that_ask_at_once_build_one_index(n_indexed):
    listed = pa.array(map(str, range(200_000)), pa.large_string())
    with ThreadPoolExecutor(8) as pool:
        codes = pool.map(lambda n: categories.codes_of(listed[n : n + 1], listed)[0], range(8))
        assert list(codes) == list(range(8))
    assert n_indexed == [len(listed)]


def test_a_shared_list_is_written_once_and_loaded_once(tmp_path):
    folder = Location.parse(tmp_path)
    run = Run("run", folder, folder, Claim.take(folder))
    expected = list(map(str, range(20_000)))
    shared = SharedStrings(pa.array(expected, pa.large_string()), run)
    assert not list(tmp_path.glob("shared-*"))
    sent = [pickle.dumps(shared) for _ in range(2)]
    [file] = tmp_path.glob("shared-*")
    assert max(map(len, sent)) < 2000
    del shared  # as in another process, which never had the list

    sound = file.read_bytes()
    file.write_bytes(sound[:-20] + bytes(20))
    with pytest.raises(daskload.DaskloadError, match="is damaged"):
        pickle.loads(sent[0]).get()
    file.write_bytes(sound)
    first = weakref.ref(pickle.loads(sent[0]).get())
    file.unlink()
    assert pickle.loads(sent[1]).get() is first()
    assert first().to_pylist() == expected


def many_fields(n_rows):
    rng = np.random.default_rng(0)
    users = [f"user-{n}" for n in rng.integers(0, 10**6, n_rows)]
    kinds = rng.choice(np.array(["a", "b", None]), n_rows)
    small, flags = rng.integers(-9, 9, n_rows, np.int8), rng.random(n_rows) < 0.5
    return pa.table({"x": np.ones(n_rows), "user": users, "i": small, "kind": kinds, "b": flags})


def test_fields_of_the_same_rows_share_their_spills(tmp_path, monkeypatch):
    table, spilled = many_fields(3000), set()
    pq.write_table(table, tmp_path / "x.parquet")
    monkeypatch.setattr(parse, "write_spill", lambda *a: spilled.add(a[2]) or write_spill(*a))
    names = table.column_names[1:]
    dataset = daskload.convert(
        tmp_path / "x.parquet", tmp_path / "o", fields=names, part_bytes=9999
    )
    assert spilled == {("features",), tuple(names)}
    assert dataset.table(names).select(names).to_pylist() == table.select(names).to_pylist()


@pytest.mark.integration
def test_processes_share_a_long_list(tmp_path):
    table = many_fields(10_000)
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=2500)
    keywords = {"columns": "x", "fields": ["user"], "range_bytes": 1, "scheduler": "processes"}
    dataset = daskload.convert(tmp_path / "x.parquet", tmp_path / "out", **keywords)
    assert dataset.table("user")["user"].to_pylist() == table["user"].to_pylist()
