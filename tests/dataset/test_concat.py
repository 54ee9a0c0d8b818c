"""Several datasets as one, against the same operations in SciPy and pandas."""

import json
import pickle
import shutil
from copy import deepcopy
from dataclasses import replace
from itertools import islice

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from days import make_days, stacked
from field_tables import FieldTable
from helpers import ROOT, SMALL, assert_same, dense, flat, read_mtx, row_ids, snapshot, stored_order
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import Files, serving
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.cli.main import main
from daskload.torch import Loader, SparseIterableDataset


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return make_days(tmp_path_factory.mktemp("days"))


def assert_holds(dataset, expected):
    X, Y, frame = expected
    rows = dataset.row_ids
    for ours, theirs in zip(dataset.to_scipy(), (X, Y), strict=True):
        assert_same(ours, theirs[rows])
    found = dataset.table(list(frame)).to_pandas().set_index("row_id")
    assert found.astype(object).fillna("").to_dict() == frame.loc[rows].fillna("").to_dict()


@settings(max_examples=20)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.integers(0, 99), st.booleans())
def test_members_views_and_saves(days, tmp_path_factory, chosen, seed, shuffle):
    rng, members = np.random.default_rng(seed), [days[number] for number in chosen]
    masks = [rng.random(len(day.frame)) < rng.choice([0.3, 1, 1]) for day in members]
    views = [day.dataset.select(mask) for day, mask in zip(members, masks, strict=True)]
    whole = daskload.concat([daskload.concat(views[:2]), *views[2:]] if seed % 2 else views)
    expected, held = stacked(members), np.concatenate(masks)
    assert whole.row_ids.tolist() == np.flatnonzero(held).tolist()
    assert_holds(whole, expected)

    frame, least = expected[2], int(rng.integers(100))
    view = whole.where((pc.field("age") >= least) | (pc.field("site") == "b"))
    assert view.row_ids.tolist() == list(
        frame.index[held & ((frame.age >= least) | (frame.site == "b"))]
    )
    if len(view):
        saved = daskload.save(
            view, tmp_path_factory.mktemp("saved"), shuffle=shuffle, seed=seed, part_bytes=9000
        )
        saved.verify()
        assert_holds(saved, expected)
        assert saved.row_ids.tolist() == view.row_ids.tolist()
        sites = view.fields["site"].categories
        if len(view) < len(frame):
            kept = set(frame.site[view.row_ids])
            sites = [s if s in kept else f"(left out) {code}" for code, s in enumerate(sites)]
        site = replace(view.fields["site"], categories=sites)
        assert dict(saved.fields) == {**view.fields, "site": site}
        assert shuffle or stored_order(saved) == view.row_ids.tolist()
        counts = (expected[0][view.row_ids] != 0).sum(axis=0)
        assert daskload.stats(view).feature_counts.tolist() == counts.tolist()


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 5), st.sampled_from([1, 9000, 2**27]))
def test_the_promises_of_an_epoch(days, n_before, n_after, n_steps, buffer_bytes):
    rows = daskload.concat([day.dataset for day in days]).split([0.7, 0.3])[0]
    (X, Y, frame), sites = stacked(days), np.array([*rows.fields["site"].categories, ""])

    def ranks(size, batch_size):
        return [
            Loader(rows, batch_size, rank=r, world_size=size, buffer_bytes=buffer_bytes)
            for r in range(size)
        ]

    first, second = ranks(n_before, 16), ranks(n_after, 23)
    batches = flat(islice(loader, n_steps) for loader in first)
    for loader in second:
        loader.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
    rests = list(map(list, second))
    assert len(set(map(len, rests))) == 1
    assert sorted(flat(row_ids(batches + flat(rests)))) == rows.row_ids.tolist()
    for batch in batches + rests[0][:3]:
        ids = batch.row_ids.numpy()
        assert np.array_equal(batch.features.to_dense(), X[ids].toarray())
        assert np.array_equal(batch.dense_labels(), Y[ids].toarray())
        assert sites[batch.fields["site"].numpy()].tolist() == frame.site[ids].fillna("").tolist()


@pytest.mark.integration
def test_workers_weights_caches_and_mixtures(days, tmp_path):
    whole = daskload.concat([day.dataset for day in days])
    workers = DataLoader(SparseIterableDataset(whole, 50), batch_size=None, num_workers=2)
    assert sorted(flat(row_ids(workers))) == whole.row_ids.tolist()
    weights = whole.row_ids % 2
    assert {row % 2 for row in flat(row_ids(daskload.batches(whole, 50, weights=weights)))} == {1}
    assert len(flat(row_ids(daskload.batches(daskload.mix([whole, whole]), 50)))) == 2 * len(whole)
    for known in (["b", "a"], ["a"]):  # one folder serves both, each with its own codes
        fixed = daskload.concat([whole], categories={"site": known})
        [batch] = daskload.batches(fixed, 9999, cache=tmp_path)
        expected = [
            known.index(s) if s in known else -1 for s in stacked(days)[2].site[batch.row_ids]
        ]
        assert (fixed.fields["site"].categories, batch.fields["site"].tolist()) == (known, expected)


def test_every_window_has_its_share_of_each_member(tmp_path):
    sizes, each = [1200, 2400, 1200], {"row_group_bytes": 1000}
    members = [
        daskload.convert(np.ones((n, 1)), tmp_path / str(i), **each) for i, n in enumerate(sizes)
    ]
    ids = flat(row_ids(daskload.batches(daskload.concat(members), 100, buffer_bytes=9000)))
    for run in np.searchsorted(np.cumsum(sizes), ids, "right").reshape(-1, 600):
        np.testing.assert_allclose(np.bincount(run) / 600, [0.25, 0.5, 0.25], atol=0.08)


def test_globs_and_lists(tmp_path):
    for name, value in {"day-10": 10, "day-2": 2, "day[2]": 7, ".day-3": 3}.items():
        daskload.convert(np.array([[value]]), tmp_path / name)
    assert dense(daskload.open_dataset(tmp_path / "*day-*")) == [[2], [10]]
    assert dense(daskload.open_dataset(tmp_path / "day[2]")) == [[7]]
    assert dense(daskload.open_dataset([tmp_path / "day[2]", f"{tmp_path}/day-*/"])) == [
        [7],
        [2],
        [10],
    ]
    assert sum(len(batch.row_ids) for batch in daskload.batches(f"{tmp_path}/day-*", 9)) == 2
    with pytest.raises(daskload.DatasetError, match=r"No dataset matches .*week"):
        daskload.open_dataset(tmp_path / "week-*")
    (tmp_path / "day-4").mkdir()
    with pytest.raises(daskload.DatasetError, match="day-4 is not a dataset"):
        daskload.open_dataset(tmp_path / "day-*")
    for bad in ([], {tmp_path / "day-2"}, daskload.open_dataset(tmp_path / "day-2")):
        with pytest.raises(ValueError, match="a list of one or more"):
            daskload.concat(bad)


@pytest.mark.integration
def test_members_on_any_storage_and_in_either_format(client, tmp_path):
    old = daskload.open_dataset(ROOT / "tests/fixtures/release-1/datasets/tenx")
    new = daskload.transform(old, tmp_path / "www/new", [])
    fsspec.filesystem("memory").put(new.url, remote := f"memory://{tmp_path.name}/a", True)
    with serving(Files, tmp_path / "www") as server:
        web = f"http://{server.address}"
        daskload.concat([new, f"{web}/new"])
        assert server.requests == ["/new/_manifest.json"]
        whole = daskload.concat([old, f"{web}/new", f"{remote[:-1]}*"])
        whole.verify()
        assert sorted(flat(row_ids(Loader(whole, 7)))) == list(range(3 * len(old)))
        saved = daskload.save(whole.select(range(2 * len(old))), tmp_path / "one", scheduler=client)
        with pytest.raises(daskload.DatasetError, match="Give a list"):
            daskload.open_dataset(f"{web}/n*")
    assert (dense(saved), saved.row_names) == (2 * dense(old), 2 * old.row_names)
    assert (saved.feature_names, saved.feature_ids) == (old.feature_names, old.feature_ids)


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_every_kind_of_field_is_saved(tmp_path, scheduler):
    table = FieldTable(300)
    files = sorted(table.write(tmp_path / "table").iterdir())
    keywords = table.keywords | SMALL | {"fields": table.specs}
    whole = daskload.concat([daskload.convert(f, tmp_path / f.stem, **keywords) for f in files])
    saved = daskload.save(whole, tmp_path / "one", scheduler=scheduler, part_bytes=90_000)
    saved.verify()
    for dataset in (whole, saved):
        table.assert_table(dataset.table(list(table.made)))
        table.assert_batch(
            dataset.fields, next(iter(daskload.batches(dataset, 200, fields=list(table.made))))
        )


def with_field(folder, values):
    return daskload.add_fields(daskload.convert(np.eye(len(values)), folder), {"x": values})


def test_numbers_take_a_type_that_holds_them_all(tmp_path):
    times = [np.array(["2024-01-02"], f"M8[{unit}]") for unit in ("ms", "ns")]
    for name, (one, other) in {"a": ([1], [2.5]), "b": times}.items():
        whole = daskload.concat(
            [with_field(tmp_path / f"{name}1", one), with_field(tmp_path / f"{name}2", other)]
        )
        np.testing.assert_array_equal(whole.table()["x"].to_numpy(), np.r_[one, other], strict=True)
    long = daskload.concat([with_field(tmp_path / "long", [2**53 + 1]), tmp_path / "a2"])
    with pytest.raises(daskload.DatasetError, match=r"int64 in .*long.*would change"):
        long.table()
    with pytest.raises(
        daskload.DatasetError, match=r"'x' is a number in .*a1, and a category in .*c"
    ):
        daskload.concat([tmp_path / "a1", with_field(tmp_path / "c", ["p"])])


def test_the_widest_member_may_need_wider_indices(tmp_path):
    wide = sp.coo_array(([5], ([0], [2**33])), shape=(1, 2**34))
    members = daskload.convert(np.eye(2), tmp_path / "a"), daskload.convert(wide, tmp_path / "b")
    X, _ = daskload.save(daskload.concat(members), tmp_path / "one").to_scipy()
    assert (X.shape, X.indices.tolist(), X.data.tolist()) == ((3, 2**34), [0, 1, 2**33], [1, 1, 5])


@pytest.mark.parametrize(
    ("keywords", "recipes", "message"),
    [
        ({"feature_names": list("acb")}, ([], []), "feature 1 is 'c', not 'b'"),
        ({"label_names": list("yx")}, ([], []), "label 0 is 'y', not 'x'.*label_names="),
        ({"feature_names": None, "n_features": 4}, ([], []), "it has 4 features, not 3"),
        ({}, ([], [steps.Log1p()]), r"its steps are \['Log1p'\], not \[\]"),
        ({}, ([steps.MaxAbsScale()],) * 2, "MaxAbsScale was fitted on other data"),
        (
            {},
            ([steps.HashFeatures(2)], [steps.HashFeatures(2, alternate_sign=False)]),
            "alternate_sign",
        ),
    ],
)
def test_members_that_differ_are_refused(tmp_path, keywords, recipes, message):
    names, members = {"feature_names": list("abc"), "label_names": list("xy")}, []
    for number, (more, recipe) in enumerate(zip([{}, keywords], recipes, strict=True)):
        raw = daskload.convert(
            np.eye(2, 3) + number, tmp_path / f"raw{number}", labels=[0, 1], **names | more
        )
        members.append(daskload.transform(raw, tmp_path / f"day{number}", deepcopy(recipe)))
    with pytest.raises(
        daskload.DatasetError, match=f"day1 does not mean the same as .*day0: .*{message}"
    ):
        daskload.concat(members)
    if not keywords:
        alike = daskload.transform(tmp_path / "raw1", tmp_path / "alike", members[0].steps)
        saved = daskload.save(daskload.concat([members[0], alike]), tmp_path / "one")
        assert list(map(repr, saved.steps)) == list(map(repr, members[0].steps))
        assert len(daskload.concat([saved, alike])) == 6


def test_a_hash_before_the_last_transform_still_counts(tmp_path):
    raw = daskload.convert(np.eye(4), tmp_path / "raw")
    for name, step in {"a": steps.HashFeatures(2), "b": steps.SelectFeatures([0, 1])}.items():
        daskload.transform(
            daskload.transform(raw, tmp_path / f"_{name}", [step]), tmp_path / name, []
        )
    with pytest.raises(daskload.DatasetError, match="not \\['HashFeatures'\\]"):
        daskload.open_dataset(tmp_path / "[ab]")


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ([1, 0], "day-1 was member 1"),
        ([0, 1, 2], "day-2 was not among them"),
        ([0], "last are gone"),
    ],
)
def test_a_checkpoint_of_other_members_is_refused(days, numbers, message):
    state = Loader(daskload.concat([days[0].dataset, days[1].dataset]), 9).state_dict()
    with pytest.raises(ValueError, match=f"{message}.*set_epoch"):
        Loader(daskload.concat([days[n].dataset for n in numbers]), 9).load_state_dict(state)


def test_a_transform_is_a_save_with_steps(days, tmp_path):
    view = daskload.concat([day.dataset for day in days]).where([("age", "<", 70)])
    recipe = [steps.DropRows(min_features=3), steps.Tfidf(), lambda X: X[:, :9]]
    direct = daskload.transform(view, tmp_path / "direct", deepcopy(recipe))
    staged = daskload.transform(daskload.save(view, tmp_path / "one"), tmp_path / "staged", recipe)
    direct.verify()
    assert (stored_order(direct), direct.table()) == (stored_order(staged), staged.table())
    np.testing.assert_allclose(dense(direct), dense(staged), 1e-6)
    assert 0 < len(direct) < len(view)


def test_exports_and_dask_arrays(days, tmp_path):
    view = daskload.concat([day.dataset for day in days]).split([0.5, 0.5])[0]
    X, _, frame = stacked(days)
    arrays = daskload.to_dask(view)
    ids = arrays.row_ids.compute()
    assert_same(sp.csr_array(arrays.features.compute().tocsr()), X[ids])
    daskload.export(view, tmp_path / "cells.zarr", "zarr", scheduler="processes")
    back = daskload.convert(tmp_path / "cells.zarr", tmp_path / "back", fields=["site"])
    assert_same(back.to_scipy()[0], X[ids])
    assert back.table()["site"].fill_null("").to_pylist() == frame.site[ids].fillna("").tolist()


def test_a_rerun_of_save_and_what_it_refuses(days, tmp_path):
    copies = [
        shutil.copytree(day.dataset.url, tmp_path / f"day-{n}") for n, day in enumerate(days[:2])
    ]
    first, before = daskload.save(tmp_path / "day-*", tmp_path / "one"), snapshot(tmp_path)
    assert len(daskload.save(daskload.open_dataset(copies), tmp_path / "one")) == len(first)
    with pytest.raises(daskload.DatasetError, match=r"its seed was 0, not 1.*overwrite=True"):
        daskload.save(tmp_path / "day-*", tmp_path / "one", seed=1)
    with pytest.raises(daskload.DatasetError, match="day-1 is a member"):
        daskload.save(tmp_path / "day-*", copies[1], overwrite=True)
    with pytest.raises(daskload.InputError, match="no rows to save"):
        daskload.save(days[0].dataset.select([]), tmp_path / "one", overwrite=True)
    assert snapshot(tmp_path) == before
    with pytest.raises(daskload.DatasetError, match="holds another dataset"):
        daskload.save(daskload.concat(copies, categories={"site": ["a"]}), tmp_path / "one")
    order = stored_order(first)
    assert stored_order(daskload.save(first, first.url, seed=1, overwrite=True)) != order


@pytest.mark.parametrize("by_id", [False, True])
def test_fields_are_added_member_by_member(days, tmp_path, monkeypatch, by_id):
    copies = [shutil.copytree(day.dataset.url, tmp_path / f"day-{n}") for n, day in enumerate(days)]
    whole = daskload.concat(copies, categories={"site": ["b"]})
    view = whole.select(whole.row_ids[whole.row_ids % 3 > 0])
    ids = view.row_ids[:: -1 if by_id else 1]
    table = {
        "score": ids / 2,
        "word": [f"w{i % 7}" for i in ids],
        "near": sp.csr_array(np.eye(5)[ids % 5]),
    }
    table |= {"row_id": ids} if by_id else {}
    before = snapshot(tmp_path)
    with pytest.raises(daskload.InputError, match=r"not among the row_ids|rows, and the dataset"):
        daskload.add_fields(view.select(view.row_ids[:-1]), table)
    assert snapshot(tmp_path) == before

    (blocked := copies[3] / "_daskload_scratch").symlink_to(tmp_path)
    with pytest.raises(daskload.DatasetError, match="is a link"):
        daskload.add_fields(view, table)
    assert ["score" in daskload.open_dataset(copy).fields for copy in copies] == [True] * 3 + [
        False
    ] * 2
    blocked.unlink()
    done = snapshot(copies[0])
    result = daskload.add_fields(view, table)
    assert snapshot(copies[0]) == done
    found, ids = result.table(["score", "word", "near"]), view.row_ids
    assert found["score"].to_pylist() == list(ids / 2)
    assert found["word"].to_pylist() == [f"w{i % 7}" for i in ids]
    assert found["near_indices"].to_pylist() == [[i % 5] for i in ids]
    assert result.fields["site"].categories == ["b"]
    assert np.isnan(daskload.open_dataset(copies).table("score")["score"].to_numpy()[::3]).all()


def test_added_fields_name_a_row_by_its_id_in_the_whole(tmp_path):
    members = [daskload.convert(np.eye(3), tmp_path / name) for name in "ab"]
    with pytest.raises(daskload.InputError, match="row_id 4 more than once"):
        daskload.add_fields(daskload.concat(members), pa.table({"row_id": [4, 4], "x": [1.0, 2]}))
    with pytest.raises(daskload.DatasetError, match="more than once"):
        daskload.add_fields(daskload.concat([members[0]] * 2), {"y": range(6)})


def test_the_command_line_takes_globs(tmp_path):
    def run(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.output

    for number in (1, 2):
        daskload.convert(np.eye(2) * number, tmp_path / f"day-{number}", labels=[0, 1], seed=number)
    pd.DataFrame({"x": range(4)}).to_csv(table := tmp_path / "x.csv", index=False)
    glob = tmp_path / "day-*"
    assert "fields ['x']" in run("add-fields", glob, table)
    assert "4, in 2 member(s)" in run("info", glob, "--stats")
    assert len(json.loads(run("info", glob, "--json"))["members"]) == 2
    assert "whole: 4 rows" in run("verify", glob)
    assert "4 rows" in run("save", glob, tmp_path / "one")
    assert "4 rows" in run("save", *sorted(tmp_path.glob("day-*")), tmp_path / "one")
    assert "4 rows" in run("transform", glob, tmp_path / "log", "--step", "log1p")
    run("report", glob, tmp_path / "report.html")
    run("export", glob, tmp_path / "mtx", "--format", "mtx")
    assert read_mtx(next((tmp_path / "mtx").glob("*eatures*.mtx"))).sum() == 6


def test_steps_before_the_last_transform_still_count(tmp_path):
    one, other = (daskload.convert(np.tri(3) + n, tmp_path / f"{n}") for n in (0, 1))
    fitted = [daskload.transform(d, f"{d.url}-a", [steps.Tfidf()]) for d in (one, other)]
    again = [daskload.transform(d, f"{d.url}-b", [steps.Normalize()]) for d in fitted]
    with pytest.raises(daskload.DatasetError, match="Tfidf was fitted on other data"):
        daskload.concat([daskload.save(again[0], tmp_path / "saved"), again[1]])
    copy = daskload.transform(fitted[0], tmp_path / "copy", [])
    with pytest.raises(daskload.DatasetError, match=r"its steps are \[\], not \['Tfidf'\]"):
        daskload.concat([copy, other])
    assert len(daskload.concat([copy, fitted[0]])) == 6


def test_names_before_a_hash_still_count(tmp_path):
    def hashed(names, folder):
        named = daskload.convert(np.eye(3), tmp_path / folder, feature_names=list(names))
        return daskload.transform(named, tmp_path / f"{folder}-h", [steps.HashFeatures(8)])

    assert len(daskload.concat([hashed("abc", "a"), hashed("abc", "b")])) == 6
    with pytest.raises(daskload.DatasetError, match="other names before they were mixed"):
        daskload.concat([hashed("abc", "a"), hashed("cba", "c")])


@pytest.mark.parametrize(
    ("name", "texts", "keywords"),
    [
        ("day.svm", ["1 1:1\n1 1:3\n", "-1 1:1\n1 1:2\n"], {}),
        ("day.csv", ["x,y\n1,1\n3,1\n", "x,y\n1,-1\n2,1\n"], {"label_columns": "y"}),
    ],
)
def test_a_day_of_only_yes_is_not_joined_to_one_of_yes_and_no(tmp_path, name, texts, keywords):
    def joined(**more):
        days = []
        for number, text in enumerate(texts):
            (source := tmp_path / f"{number}-{name}").write_text(text)
            dest = tmp_path / f"day-{number}"
            days.append(daskload.convert(source, dest, overwrite=True, **keywords, **more))
        return daskload.concat(days)

    with pytest.raises(daskload.DatasetError, match="convert both with n_labels=1"):
        joined()
    assert joined(n_labels=1).to_scipy()[1].toarray().ravel().tolist() == [1, 1, 0, 1]


def test_what_cannot_be_compared_is_warned_of(tmp_path, caplog):
    one = daskload.convert(np.eye(2), tmp_path / "one")
    daskload.concat([daskload.transform(one, tmp_path / n, [lambda x: x]) for n in "ab"])
    assert "transformed by a lambda" in caplog.text


def test_nothing_is_saved_into_its_own_glob(tmp_path):
    daskload.convert(np.eye(3), tmp_path / "day-1")
    grown = daskload.concat([tmp_path / "day-*", daskload.convert(np.eye(3), tmp_path / "more")])
    with pytest.raises(daskload.DatasetError, match="would then open every row twice"):
        daskload.save(grown.select([0, 4]), tmp_path / "day-all")
    assert len(daskload.save(grown, tmp_path / "all")) == 6
    assert len(daskload.open_dataset(tmp_path / "day-*")) == 3


def test_one_that_grew_a_day_at_a_time_can_be_pickled(tmp_path):
    grown = day = daskload.convert(np.eye(2), tmp_path)
    for _ in range(250):
        grown = daskload.concat([grown, day])
    assert_same(pickle.loads(pickle.dumps(grown)).take([501, 0])[0], sp.csr_array(np.eye(2)[::-1]))


@pytest.mark.parametrize("grows", [False, True])
def test_so_can_one_whose_categories_were_fixed_each_day(tmp_path, grows):
    bare = daskload.convert(np.eye(3), tmp_path)
    grown = day = daskload.add_fields(bare, {"site": ["a", "s100", "z"]})
    sites, expected = ["z", "a"], ["a", None, "z"]
    for number in range(120 if grows else 250):
        sites = [*sites, f"s{number}"] if grows else sites
        grown = daskload.concat([grown, day], categories={"site": sites})
        expected += ["a", "s100" if "s100" in sites else None, "z"]
    grown = pickle.loads(pickle.dumps(grown))
    assert grown.fields["site"].categories == sites
    assert grown.table()["site"].to_pylist() == expected


def test_a_dataset_that_is_named_twice_is_opened_once(tmp_path):
    for number in (1, 2, 3):
        daskload.convert(np.array([[number]]), tmp_path / f"day-{number}")
    (tmp_path / "current").symlink_to(tmp_path / "day-3")
    assert dense(daskload.open_dataset(tmp_path / "*")) == [[1], [2], [3]]
    overlapping = [tmp_path / "day-[12]", f"{tmp_path}/day-[23]", f"file://{tmp_path}/current/"]
    assert dense(daskload.open_dataset(overlapping)) == [[1], [2], [3]]
    assert dense(daskload.concat([tmp_path / "day-2", tmp_path / "day-*"])) == [[2], [1], [3]]


def test_a_user_that_an_earlier_release_stored_as_a_float_is_not_split_in_two(tmp_path):
    def day(name, users):
        bare = daskload.convert(np.ones((20, 1)), tmp_path / name)
        return daskload.add_fields(bare, {"user": pd.Categorical(users)})

    old, new = day("old", [f"{n}.0" for n in range(20)]), day("new", list(map(str, range(20))))
    with pytest.raises(ValueError, match=r"\.0' in .*old and .* Convert the first again"):
        daskload.concat([old, new]).split([0.5, 0.5], groups="user")
    assert list(map(len, daskload.concat([old, old]).split([0.5, 0.5], groups="user"))) == [20, 20]
