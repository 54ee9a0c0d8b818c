"""`open_parquet`: the rows that `convert` gives, from where they lie."""

import math
import os
import pickle
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import product

import deltalake
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from field_tables import FieldTable, lists_of
from helpers import assert_same, flat, random_matrix, row_ids, snapshot
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import Files, serving

import daskload
from daskload import steps
from daskload.formats.parquet import in_place
from daskload.storage.location import Location
from daskload.torch import Loader

LISTS = {"columns": {"indices": "i", "values": "v"}}
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def written(folder, table, name="x.parquet", **keywords):
    pq.write_table(pa.table(table), folder / name, **keywords)
    return folder / name


def assert_as_converted(source, dest, slice_bytes=300, **keywords):
    there = daskload.open_parquet(source, row_group_bytes=slice_bytes, **keywords)
    stored = daskload.convert(source, dest, overwrite=True, **keywords)
    for ours, theirs in zip(there.to_scipy(), stored.to_scipy(), strict=True):
        assert ours is theirs is None or assert_same(ours, theirs) is None
    names = ("fields", "feature_names", "label_names", "row_names", "dtype")
    assert [getattr(there, name) for name in names] == [getattr(stored, name) for name in names]
    pd.testing.assert_frame_equal(
        there.table(there.fields).to_pandas(), stored.table(there.fields).to_pandas()
    )
    return there


@pytest.fixture(scope="module")
def table():
    return FieldTable(400)


@pytest.fixture(scope="module")
def rows(table, tmp_path_factory):
    folder = table.write(tmp_path_factory.mktemp("table") / "in")
    return daskload.open_parquet(folder, fields=table.specs, row_group_bytes=9000, **table.keywords)


@pytest.fixture
def fetched(monkeypatch):
    """Each byte of each file that was read, by the file's name."""
    found, read_into = {}, Location.read_into

    def note(file, buffer, start, *more):
        found.setdefault(file.name, set()).update(range(start, start + len(buffer)))
        return read_into(file, buffer, start, *more)

    monkeypatch.setattr(Location, "read_into", note)
    return found


@pytest.fixture
def decoded(monkeypatch):
    """How often each row group was started, by its first row."""
    found, batches = Counter(), in_place._batches

    def note(group, columns):
        found[group.owner.first_row + group.first_row] += 1
        return batches(group, columns)

    monkeypatch.setattr(in_place, "_batches", note)
    return found


WRITERS = {
    "pandas": lambda t, to: t.to_pandas().to_parquet(to, partition_cols=["day"]),
    "polars": lambda t, to: pl.from_arrow(t).write_parquet(to, partition_by="day"),
    "duckdb": lambda t, to: duckdb.from_arrow(t).write_parquet(str(to), partition_by=["day"]),
    "delta": lambda t, to: (
        deltalake.write_deltalake(to, t, partition_by=["day"]),
        deltalake.DeltaTable(to).delete("age < 20"),
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_what_each_program_writes(tmp_path, writer):
    rng, features = np.random.default_rng(0), random_matrix(200, 30, per_row=4, seed=0)
    columns = dict(zip("iv", lists_of(features), strict=True), day=rng.integers(3, size=200))
    columns |= {
        "age": rng.integers(99, size=200),
        "w": rng.poisson(1, 200) / 2,
        "z": rng.random(200),
    }
    columns |= {"site": rng.choice(["a", "b", None], 200), "y": rng.integers(5, size=200)}
    WRITERS[writer](pa.table(columns), source := tmp_path / "table")
    before, out = snapshot(source), tmp_path / "out"
    there = assert_as_converted(
        source, out, label_columns="y", fields=["day", "age", "site"], **LISTS
    )
    kept = np.flatnonzero(columns["age"] >= 20 * (writer == "delta"))
    assert sorted(there.to_scipy()[0].data) == sorted(features[kept].data)
    assert_as_converted(
        source, out, columns=["age", "w", "day"], label_columns="site", file_field="f"
    )
    assert_as_converted(source, out, columns=["z", "w"], label_columns={"indices": "i"})
    assert there.where([("day", "==", 1)]).table("day")["day"].to_pylist() == [1] * sum(
        columns["day"][kept] == 1
    )
    assert snapshot(source) == before


def test_every_kind_of_field(table, rows, tmp_path):
    for batch in Loader(rows, 64, fields=list(table.specs), buffer_bytes=60_000):
        table.assert_batch(rows.fields, batch)
    table.assert_table(pickle.loads(pickle.dumps(rows)).table(table.specs))
    table.assert_table(daskload.save(rows, tmp_path).table(table.specs))
    assert_same(rows.take([399, 0, 71, 0])[0], table.features[[399, 0, 71, 0]])
    rows.verify()


ENTRIES = st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 1, 1, -2, 3])), max_size=5)


@settings(max_examples=30)
@given(
    st.lists(st.none() | ENTRIES | ENTRIES.map(lambda e: sorted(dict(e).items())), min_size=1),
    st.sampled_from(["float32", "float64", "int64"]),
    st.sampled_from(["int32", "int64", "uint8", "float64"]),
    st.integers(0, 1),
    st.booleans(),
)
def test_rows_are_sorted_and_summed(tmp_path_factory, entries, dtype, stored, base, has_statistics):
    i, v = ([row and [pair[n] for pair in row] for row in entries] for n in (0, 1))
    columns = {
        "i": pa.array(i, pa.list_(pa.type_for_alias(stored))),
        "v": pa.array(v, pa.list_(pa.float32())),
    }
    path = written(
        folder := tmp_path_factory.mktemp("rows"), columns, write_statistics=has_statistics
    )
    keywords = {
        "label_columns": LISTS["columns"],
        "fields": {"tags": {"indices": "i"}},
        "dtype": dtype,
    }
    there = assert_as_converted(path, folder / "out", 90, feature_base=base, **keywords, **LISTS)
    expected = np.zeros((len(entries), 10))
    for row, (column, value) in (
        (n, pair) for n, pairs in enumerate(entries) for pair in pairs or ()
    ):
        expected[row, column - base] += value
    assert np.array_equal(there.to_scipy()[0].toarray(), expected[:, : there.n_features])


@pytest.mark.parametrize(
    "second",
    [
        (0, 4, [0, 3], [1, 2]),
        (0, 4, [3, 0, 3], [1, 2, 4]),
        (0, 4, [1], [0]),
        (1, None, None, [0, 1, 0, 2]),
    ],
)
def test_spark_vectors(tmp_path, second):
    path = written(tmp_path, {"x": pa.array([(0, 4, [2], [5]), second], VECTOR), "y": [0.0, 1.0]})
    assert assert_as_converted(path, tmp_path / "out", label_columns="y").n_features == 4
    assert_as_converted(path, tmp_path / "out", label_columns="y", n_labels=1, n_features=9)


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"i": [3, 50], "v": [1, 2]}, "found 50"),
        ({"i": [-1], "v": [1]}, "found -1"),
        ({"i": [1, 2], "v": [1]}, "differ in number"),
        ({"i": [1, None], "v": [1, 2]}, "found a null"),
        ({"i": [1], "v": [1e300]}, r"found 1e\+300"),
        ({"i": [1, 1], "v": [3e38, 3e38]}, "more than once"),
        ({"i": [1], "v": [1], "y": 0.5}, "found 0.5"),
    ],
)
def test_a_bad_row_names_its_file_and_number(tmp_path, bad, problem):
    good = [{"i": [1, 2], "v": [0.5, 1.0], "y": n % 2 * 1.0} for n in range(90)]
    written(tmp_path, pa.Table.from_pylist(good), "a.parquet")
    good[77] |= bad
    written(tmp_path, pa.Table.from_pylist(good), "b.parquet", row_group_size=40)
    keywords = {"label_columns": "y", "n_labels": 1, "n_features": 50, "row_group_bytes": 400}
    there = daskload.open_parquet(tmp_path, **keywords, **LISTS)
    for use in (there.verify, lambda: list(Loader(there, 16)), lambda: daskload.stats(there)):
        with pytest.raises(
            daskload.DatasetError, match=rf"b.parquet.* row 77 .*{problem}"
        ) as caught:
            use()
        assert isinstance(caught.value, daskload.InputError)


def test_a_footer_that_understates_the_width(tmp_path):
    path = written(tmp_path, {"i": [[1], [0x1234]], "v": [[1], [2]]}, compression="none")
    data = path.read_bytes()
    footer = len(data) - int.from_bytes(data[-8:-4], "little")
    path.write_bytes(data[:footer] + data[footer:].replace(b"\x34\x12\0\0", b"\x05\0\0\0"))
    with pytest.raises(daskload.DatasetError, match=r"row 1 .* column 4660.* only 6 columns"):
        daskload.open_parquet(path, **LISTS).to_scipy()
    assert daskload.open_parquet(path, n_features=5000, **LISTS).to_scipy()[0].nnz == 2


@pytest.mark.parametrize("change", ["same size and time", "longer", "cut", "removed"])
def test_a_file_that_changes_is_an_error(tmp_path, change):
    def write(values):
        return written(tmp_path, {"x": values}, compression="none", use_dictionary=False)

    path = write(np.arange(300_000.0))
    there, then = daskload.open_parquet(path, row_group_bytes=2**16), path.stat()
    batches = iter(daskload.batches(there, 1000, buffer_bytes=1))
    next(batches)
    if change == "removed":
        path.unlink()
    elif change == "cut":
        os.truncate(path, 999)
    else:
        write(np.arange(300_000.0 + (change == "longer"))[::-1])
        os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    for use in (lambda: list(batches), there.to_scipy):
        with pytest.raises(daskload.DatasetError, match=r"x.parquet .* after the table was opened"):
            use()


def test_caches_and_checkpoints_know_the_table(tmp_path):
    def loader(path, **keywords):
        return Loader(daskload.open_parquet(path, **keywords), 9, cache=tmp_path / "cache")

    path = written(tmp_path, {"x": [1, 2, 3], "z": [4, 5, 6]})
    state = (first := loader(path)).state_dict()
    list(first)
    list(again := loader(path))
    assert again.stats.cache_hits == 1
    loader(written(tmp_path, pq.read_table(path), "copy.parquet")).load_state_dict(state)
    for keywords in ({"columns": "z"}, {}):
        other = loader(
            written(tmp_path, {"x": [7, 8, 9], "z": [4, 5, 6]}) if not keywords else path,
            **keywords,
        )
        assert next(iter(other)).features.values().min() >= 4
        with pytest.raises(ValueError, match="saved with dataset"):
            other.load_state_dict(state)


def test_only_footers_and_columns_in_use_are_fetched(tmp_path, fetched):
    rng, n_rows = np.random.default_rng(0), 20_000
    columns = {
        "unused": rng.random(n_rows),
        "y": rng.integers(9, size=n_rows),
        "w": rng.random(n_rows),
    }
    columns |= zip("iv", lists_of(random_matrix(n_rows, 99, per_row=3, seed=0)), strict=True)
    path = written(
        tmp_path, columns | {"last": rng.random(n_rows)}, compression="none", use_dictionary=False
    )
    group = pq.read_metadata(path).row_group(0)
    middles = {
        c.path_in_schema[0]: c.data_page_offset + c.total_compressed_size // 2
        for c in map(group.column, range(6))
    }

    def touched():
        places = fetched.pop(path.name)
        return "".join(name for name, middle in middles.items() if middle in places)

    there = daskload.open_parquet(path, label_columns="y", fields=["w"], **LISTS)
    assert (touched(), there.n_features, there.n_labels) == ("", 99, 9)
    list(Loader(there, 999, fields=[]))
    assert touched() == "yiv"
    there.where([("w", "<", 0.5)])
    assert touched() == "w"


@pytest.fixture(scope="module")
def sorted_rows(tmp_path_factory):
    n, start = np.arange(200), datetime(2026, 1, 1, tzinfo=UTC)
    is_null = (n % 70 == 3) | (n // 20 == 5)
    table = {
        "x": n,
        "n": pa.array(n - 50, pa.int16()),
        "u": n.astype("uint64") + np.uint64(2**63 - 100),
        "f": pa.array(np.where(n % 45 == 9, np.nan, n // 40).astype("f"), mask=is_null),
        "filled": pa.array(n, mask=is_null),
        "s": pa.array([f"é{k // 30}" for k in n], mask=is_null),
        "id": n // 19,
        "t": pa.array([start + timedelta(hours=int(k)) for k in n], pa.timestamp("s", "UTC")),
        "d": [start.date() + timedelta(days=int(k)) for k in n],
        "b": n > 90,
        "key": n // 100,
    }
    folder = tmp_path_factory.mktemp("sorted")
    pq.write_to_dataset(
        pa.table(table), folder / "t", ["key"], row_group_size=20, use_threads=False
    )
    fields = {name: name for name in table} | {"filled": {"number": "filled", "fill": -1}}
    fields |= {
        "id": {"category": "id"},
        "text": {"text": "s"},
        "few": {"category": "s", "categories": ["é1"]},
    }
    keywords = {"columns": "x", "fields": fields}
    return daskload.open_parquet(folder / "t", **keywords), daskload.convert(
        folder / "t", folder / "out", **keywords
    )


VALUES = {
    "n": [-50, 9, 10, 10.5, 999],
    "u": [pa.scalar(2**63 + k, pa.uint64()) for k in (-100, 0, 19)],
    "f": [0, 1.0, 2.5, 4, math.nan],
    "filled": [-1, 0, 100, 150],
    "id": ["1", "10", "2"],
    "t": [datetime(2026, 1, day, tzinfo=UTC) for day in (1, 2, 6)],
    "d": [datetime(2026, month, 1).date() for month in (1, 3)],
    "b": [True, False],
    "key": [0, 1, 2],
} | {name: ["", "é1", "é3", "z"] for name in ("s", "text", "few")}
TESTS = [pc.equal, pc.not_equal, pc.less, pc.less_equal, pc.greater, pc.greater_equal]
TESTS += [
    lambda f, _: f.is_null(),
    lambda f, _: f.is_null(nan_is_null=True),
    lambda f, v: f.isin([v]),
]
COMPARISONS = st.sampled_from(list(VALUES)).flatmap(
    lambda name: st.builds(
        lambda test, value: test(pc.field(name), value),
        st.sampled_from(TESTS),
        st.sampled_from(VALUES[name]),
    )
)
CONDITIONS = st.recursive(
    COMPARISONS,
    lambda inner: (
        st.builds(pc.invert, inner)
        | st.builds(pc.and_kleene, inner, inner)
        | st.builds(pc.or_kleene, inner, inner)
    ),
    max_leaves=3,
)


@settings(max_examples=200)
@given(CONDITIONS)
def test_skipping_loses_no_row(sorted_rows, condition):
    there, stored = sorted_rows
    assert there.where(condition).row_ids.tolist() == stored.where(condition).row_ids.tolist()


@pytest.mark.parametrize(
    ("condition", "groups"),
    [
        ([("n", "<", -20)], [0, 20]),
        ([("f", "==", 1)], [40, 60]),
        ([("s", "==", "é6")], [180]),
        ([("t", ">=", datetime(2026, 1, 9, tzinfo=UTC))], [180]),
        ([("key", "==", 1), ("filled", ">", 0), ("b", "==", True)], [120, 140, 160, 180]),
    ],
)
def test_statistics_skip_row_groups(sorted_rows, decoded, condition, groups):
    view = daskload.concat([sorted_rows[0]]).where(condition)
    assert sorted(decoded) == groups
    decoded.clear()
    assert sorted(flat(row_ids(Loader(view, 9)))) == view.row_ids.tolist() != []
    assert sorted(decoded) == groups


@pytest.fixture(scope="module")
def large_groups(tmp_path_factory):
    """Eight of them, each with one label, and in 25 slices."""
    table = {"x": np.arange(1.0, 8001), "y": np.arange(8000) // 1000}
    path = written(tmp_path_factory.mktemp("large"), table, row_group_size=1000)
    return daskload.open_parquet(path, label_columns="y", fields={"f": "y"}, row_group_bytes=1760)


def test_large_row_groups_are_interleaved_and_decoded_once(large_groups, decoded):
    batches = list(Loader(large_groups, 500, buffer_bytes=150_000))
    assert sorted(flat(row_ids(batches))) == list(range(8000))
    assert all(batch.dense_labels().sum(0).min() > 20 for batch in batches)
    for job in (daskload.stats, lambda rows: rows.table(), lambda rows: rows.take([999, 5, 500])):
        assert set(decoded.values()) == {1}
        decoded.clear()
        job(large_groups)
    assert decoded == {0: 1}


def test_open_row_groups_stay_within_the_buffer(large_groups):
    [first, *_] = Loader(large_groups, 500, buffer_bytes=50_000)
    assert 1 < first.dense_labels().any(0).sum() <= 3


def test_ranks_share_one_row_group(large_groups):
    one = large_groups.where([("f", "==", 3)])
    shares = [flat(row_ids(Loader(one, 50, rank=r, world_size=4))) for r in range(4)]
    assert list(map(len, shares)) == [250] * 4
    assert sorted(flat(shares)) == list(range(3000, 4000))


def test_weights_and_mixtures(large_groups, tmp_path):
    weights = np.select([large_groups.row_ids < 1000, large_groups.row_ids < 2000], [9, 1])
    drawn = Counter(
        flat(row_ids(daskload.batches(large_groups, 500, weights=weights, epoch_rows=10_000)))
    )
    assert [
        sum(drawn[row] for row in range(first, first + 1000)) for first in (0, 1000)
    ] == pytest.approx([9000, 1000], abs=2)
    for batch in daskload.batches(
        daskload.mix([large_groups, daskload.save(large_groups, tmp_path)], [1, 3]), 999
    ):
        assert np.array_equal(batch.features.data, batch.row_ids + 1)


@pytest.mark.parametrize(
    "scheduler", ["threads", pytest.param("cluster", marks=pytest.mark.integration)]
)
def test_jobs(table, rows, tmp_path, request, scheduler):
    on = {"scheduler": request.getfixturevalue("client") if scheduler == "cluster" else scheduler}
    view = rows.split([0.7, 0.3], stratify=True)[0]
    expected = table.features[view.row_ids]
    assert (
        daskload.stats(view, **on).feature_counts.tolist() == (expected != 0).sum(axis=0).tolist()
    )
    binary = daskload.transform(view, tmp_path / "a", [steps.Binarize()], **on)
    assert_same(binary.to_scipy()[0], sp.csr_array(expected > 0, dtype="f"))
    arrays = daskload.to_dask(view)
    assert np.array_equal(
        arrays.features.compute().todense(), table.features[arrays.row_ids.compute()].toarray()
    )
    bare = daskload.open_parquet(rows.url, **table.keywords, **on)
    files = daskload.export(bare, tmp_path / "b", "svmlight", **on)
    assert_same(
        daskload.convert(files[0], tmp_path / "c", n_features=20).to_scipy()[0], table.features
    )


@pytest.mark.integration
def test_over_http(tmp_path):
    written(tmp_path, {"x": np.arange(1, 99)})
    written(tmp_path, {"x": np.arange(1, 99)}, "y.parquet")
    with serving(Files, tmp_path) as server:
        addresses = [f"http://{server.address}/{name}.parquet" for name in "xyx"]
        there = daskload.open_parquet(addresses, row_group_bytes=500)
        assert sorted(flat(b.features.data for b in daskload.batches(there, 9)))[::2] == list(
            range(1, 99)
        )
        written(tmp_path, {"x": np.arange(2, 100)})
        with pytest.raises(daskload.DatasetError, match="changed after"):
            there.to_scipy()


def test_an_empty_table(tmp_path):
    there = daskload.open_parquet(written(tmp_path, {"x": pa.array([], pa.int8())}))
    assert (len(there), there.to_scipy()[0].shape, list(Loader(there, 9))) == (0, (0, 1), [])


def test_what_is_refused(rows, dataset, tmp_path):
    with pytest.raises(daskload.DatasetError, match=r"never changes. .*daskload.save"):
        daskload.add_fields(daskload.concat([rows]), {"w": np.ones(400)})
    with pytest.raises(daskload.DatasetError, match="lies in the table"):
        daskload.save(rows, f"{rows.url}/saved")
    with pytest.raises(ValueError, match=r"was not shuffled.*daskload.save"):
        rows.split([0.5, 0.5], contiguous=True)
    with pytest.raises(daskload.DatasetError, match=r"daskload.open_parquet opens"):
        daskload.open_dataset(rows.url)
    with pytest.raises(daskload.InputError, match=r"Use daskload.open_dataset"):
        daskload.open_parquet(dataset.url)
    with pytest.raises(TypeError, match="takes an address"):
        daskload.open_parquet(np.eye(2))
    (tmp_path / "x.csv").write_text("a,b\n1,2\n" * 9)
    with pytest.raises(daskload.InputError, match="cannot be read as Parquet"):
        daskload.open_parquet(tmp_path / "x.csv")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_where_keeps_row_groups_of_float_zeros(tmp_path, dtype):
    clicks = np.array([0, 0, -0.0, -0.0, 0, 1, 1, 1], dtype)
    pq.write_table(pa.table({"x": np.ones(8), "y": clicks}), tmp_path / "t", row_group_size=2)
    keywords = {"columns": "x", "fields": ["y"]}
    table = daskload.open_parquet(tmp_path / "t", **keywords)
    stored = daskload.convert(tmp_path / "t", tmp_path / "out", format="parquet", **keywords)
    for operator, value in product(["in", "not in"], [[0, 1], [0.0], [-0.0]]):
        ours, theirs = (each.where([("y", operator, value)]) for each in (table, stored))
        assert ours.row_ids.tolist() == theirs.row_ids.tolist()


def test_where_reads_every_row_group_if_bounds_cannot_be_compared(tmp_path):
    ids = [1, 5, 2**60 + 1, 2**60 + 1]
    pq.write_table(pa.table({"x": np.ones(4), "i": ids}), tmp_path / "t", row_group_size=2)
    table = daskload.open_parquet(tmp_path / "t", columns="x", fields=["i"])
    assert table.where(pc.field("i").isin([1.0, 200.0])).row_ids.tolist() == [0]


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_a_checkpoint_is_refused_by_the_same_rows_in_another_order(tmp_path, compression):
    def loader(seed):
        values = np.random.default_rng(seed).permutation(2000)
        pq.write_table(pa.table({"x": values}), tmp_path / "t", compression=compression)
        return daskload.batches(daskload.open_parquet(tmp_path / "t", columns="x"), 50)

    state = loader(0).state_dict()
    loader(0).load_state_dict(state)
    for seed in range(1, 6):
        with pytest.raises(ValueError, match="keywords of open_parquet"):
            loader(seed).load_state_dict(state)


def test_long_strings_that_repeat_are_read_in_small_slices(tmp_path):
    texts = pa.array([f"{n:02}" * 1000 for n in range(20)]).take(np.arange(10_000) % 20)
    pq.write_table(pa.table({"x": np.ones(10_000), "t": texts}), tmp_path / "t")
    table = daskload.open_parquet(tmp_path / "t", columns="x", fields={"t": {"text": "t"}})
    assert max(table._view.scan(["t"], lambda rows: rows.n_bytes)) < 5 * 2**20


def test_text_that_is_not_utf8_names_its_row(tmp_path):
    pq.write_table(pa.table({"x": np.ones(9), "t": [b"a"] * 6 + [b"\xff"] * 3}), tmp_path / "t")
    table = daskload.open_parquet(tmp_path / "t", columns="x", fields={"t": {"text": "t"}})
    with pytest.raises(daskload.DatasetError, match="row 6 "):
        table.verify()
