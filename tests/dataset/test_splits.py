"""Filters, splits and folds by fields, and statistics and weights by class."""

import hashlib
from datetime import datetime
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from days import make_days, stacked
from helpers import ROOT, flat, row_ids, stored_order
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload.storage.parts import Files


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return make_days(tmp_path_factory.mktemp("days"))


@pytest.fixture(scope="module")
def whole(days):
    return daskload.concat([day.dataset for day in days])


def rows_with(folder, keywords=(), **fields):
    n_rows = len(next(iter(fields.values())))
    bare = daskload.convert(np.ones((n_rows, 1)), folder, **dict(keywords))
    return daskload.add_fields(bare, fields)


@pytest.mark.parametrize(
    ("condition", "query"),
    [
        (pc.field("site") > "a", "site.notna() and site.fillna('') > 'a'"),
        (pc.field("site").is_null(), "site.isna()"),
        (pc.field("site") != "a", "site.notna() and site != 'a'"),
        (pc.field("age") + pc.field("user") < pc.field("row_id"), "age + user < index"),
        ([("age", ">", 30), ("site", "in", ["a", "z"])], "age > 30 and site == 'a'"),
        ([[("age", "<", 9)], [("user", "==", 3)]], "age < 9 or user == 3"),
        (("age", ">", 999), "age > 999"),
    ],
)
def test_where_against_pandas(days, whole, condition, query):
    assert whole.where(condition).row_ids.tolist() == list(stacked(days)[2].query(query).index)


def test_where_on_times_and_row_names(tmp_path):
    rows = rows_with(tmp_path, time=pd.date_range("2024-01-01", periods=5))
    assert rows.where(pc.field("time") >= datetime(2024, 1, 4)).row_ids.tolist() == [3, 4]
    cells = daskload.open_dataset(ROOT / "tests/fixtures/release-1/datasets/tenx")
    assert cells.where([("row_name", "==", "cell-3")]).row_ids.tolist() == [3]


@pytest.mark.parametrize(
    ("condition", "error", "message"),
    [
        (pc.field("agee") > 1, ValueError, r"no field 'agee'.*'age'"),
        ([("features", ">", 1)], ValueError, "no field 'features'"),
        (pc.field("site") == 7, ValueError, "site is string.*compares as its strings"),
        (pc.field("age") + 1, ValueError, "does not suit"),
        ([("age", "~", 1)], ValueError, "not a list of filters"),
        ([], ValueError, "not a list of filters"),
        ("age > 3", TypeError, "never evaluated"),
        (np.ones(3, bool), TypeError, "select"),
    ],
)
def test_bad_conditions(whole, condition, error, message):
    with pytest.raises(error, match=message):
        whole.where(condition)


def test_only_the_field_is_read(days, monkeypatch):
    rows, fetched, fetch = days[2].dataset, set(), Files.fetch
    monkeypatch.setattr(Files, "fetch", lambda f, n, e: (fetched.update(e), fetch(f, n, e))[1])
    rows.table("user")
    needed = fetched.copy()
    rows.where([("user", ">", 3)])
    rows.split([0.5, 0.5], groups="user")
    rows.split([0.5, 0.5], stratify="user")
    assert fetched == needed != set()


WAYS = [{}, {"stratify": True}, {"stratify": "site"}, {"contiguous": True}]
WAYS += [{"groups": "user", "stable": True}, {"groups": "site", "stable": True, "seed": 2}]


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_day_that_comes_or_goes_moves_no_row(days, way):
    def pieces(chosen):
        joined = daskload.concat([day.dataset.where([("age", ">", 5)]) for day in chosen])
        found = np.full(sum(len(day.frame) for day in chosen), -1)
        for number, piece in enumerate(joined.split([0.6, 0.4], **{"seed": 3} | way)):
            found[piece.row_ids] = number
        assert np.flatnonzero(found >= 0).tolist() == joined.row_ids.tolist()
        return found.tolist()

    everything = pieces(days)
    assert pieces(days[:2]) == everything[: len(days[0].frame) + len(days[1].frame)]
    assert pieces(days[1:]) == everything[len(days[0].frame) :]


def group_hash(text, seed):
    """As docs/format.md has it."""
    state = int.from_bytes(hashlib.sha256(f"groups/{seed}".encode()).digest()[:8], "little")
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


@settings(max_examples=20)
@given(st.integers(0, 99), st.sampled_from([(0.5, 0.5), (0.7, 0.2, 0.1), (0.6, 0, 0.4, 0)]))
def test_groups_are_cut_where_the_sizes_come_nearest(days, whole, seed, shares):
    users = stacked(days)[2].user
    sizes = users.value_counts().sort_index(key=lambda i: i.map(lambda u: group_hash(str(u), seed)))
    edges = np.r_[0, sizes.cumsum()]
    cuts = [0, *(np.abs(edges - end * len(users)).argmin() for end in np.cumsum(shares))]
    pieces = whole.split(shares, groups="user", seed=seed)
    for number, piece in enumerate(pieces):
        its_users = sizes.index[cuts[number] : cuts[number + 1]]
        assert piece.row_ids.tolist() == list(users.index[users.isin(its_users)])


def test_a_stable_piece_follows_from_the_value_in_any_type(tmp_path):
    users = np.arange(-5, 400)
    rows = rows_with(tmp_path, integer=users, float=users / 1, category=users.astype(str))
    rows = daskload.add_fields(rows, {"text": users.astype(str)}, fields={"text": {"text": "text"}})
    expected = [group_hash(str(user), 4) >= 0.75 * 2**64 for user in users]
    for field in rows.fields:
        _, held_out = rows.split([0.75, 0.25], groups=field, stable=True, seed=4)
        assert held_out.row_ids.tolist() == np.flatnonzero(expected).tolist()


def test_few_groups_still_fill_every_piece(tmp_path):
    rows = rows_with(tmp_path, donor=["a"] * 90 + ["b"] * 8 + [None] * 2)
    for seed in range(6):
        assert all(map(len, rows.split([0.98, 0.01, 0.01], groups="donor", seed=seed)))
        assert sorted(len(valid) for _, valid in rows.folds(3, groups="donor", seed=seed)) == [
            2,
            8,
            90,
        ]
    with pytest.raises(ValueError, match="'donor' has 3 value"):
        rows.folds(4, groups="donor")
    with pytest.raises(ValueError, match=r"Piece 1 .* is empty.*'donor'.*stable=False"):
        rows.split([0.999, 0.001], groups="donor", stable=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_large_group_goes_to_the_large_piece(tmp_path, seed, caplog):
    rows = rows_with(tmp_path, donor=["a"] * 92 + ["b"] * 8)
    assert list(map(len, rows.split([0.9, 0.1], groups="donor", seed=seed))) == [92, 8]
    assert not caplog.text
    assert list(map(len, rows.split([0.25, 0, 0.75], groups="donor", seed=seed))) == [8, 0, 92]
    assert (
        "Piece 0 (counting from 0) of this split has 8 rows, though its share is 25" in caplog.text
    )


def test_an_empty_piece_is_named(days, whole):
    with pytest.raises(ValueError, match=r"Piece 1 .* is empty.*each member"):
        whole.split([0.999, 0.001])


@pytest.mark.parametrize("stratify", [False, True])
def test_an_empty_piece_of_one_dataset_is_refused(days, stratify):
    with pytest.raises(ValueError, match=r"Piece 1 .* is empty.*a larger share"):
        days[0].dataset.split([0.999, 0.001], stratify=stratify)
    assert list(map(len, days[0].dataset.split([1.0, 0.0], stratify=stratify))) == [130, 0]


@pytest.mark.parametrize("stratify", [None, 0, 1])
def test_stratify_is_a_flag_or_a_name(whole, stratify):
    with pytest.raises(ValueError, match="stratify must be True"):
        whole.split([0.5, 0.5], stratify=stratify)


@pytest.mark.parametrize("field", ["site", "user"])
def test_a_field_is_stratified(days, field):
    day = days[2]
    train, valid = day.dataset.split([150, 50], stratify=field)
    values = day.frame[field].fillna("")
    excess = values[valid.row_ids].value_counts().sub(values.value_counts() / 4, fill_value=0)
    assert (len(train), len(valid)) == (150, 50)
    assert excess.abs().max() <= 1


def test_a_contiguous_piece_reads_only_its_own_bytes(tmp_path):
    rows = daskload.convert(np.ones((4000, 5)), tmp_path / "a", row_group_bytes=2000)
    order, (train, valid) = stored_order(rows), rows.split([0.95, 0.05], contiguous=True)
    assert valid.row_ids.tolist() == sorted(order[3800:])
    assert train.split([1000, 2800], contiguous=True)[0].row_ids.tolist() == sorted(order[:1000])
    turned = rows.split([0.95, 0.05], contiguous=True, seed=1)[1]
    assert turned.row_ids.tolist() != valid.row_ids.tolist()
    loaders = [daskload.batches(each, 99) for each in (rows, valid, turned)]
    assert [len(flat(row_ids(loader))) for loader in loaders] == [4000, 200, 200]
    assert max(each.stats.bytes_read for each in loaders[1:]) < 0.07 * loaders[0].stats.bytes_read

    ordered = daskload.convert(np.eye(9), tmp_path / "b", shuffle=False)
    with pytest.raises(ValueError, match=r"b was not shuffled.*daskload.save"):
        daskload.concat([rows, ordered]).split([0.5, 0.5], contiguous=True)
    assert len(daskload.save(ordered, tmp_path / "c").split([5, 4], contiguous=True)[1]) == 4


@pytest.mark.parametrize("way", [{}, {"stratify": True}, {"stratify": "site"}, {"groups": "user"}])
def test_folds(days, whole, way):
    view, users = whole.where([("age", ">", 9)]), stacked(days)[2].user
    folds = view.folds(4, **way)
    assert sorted(flat(valid.row_ids for _, valid in folds)) == view.row_ids.tolist()
    for train, valid in folds:
        assert sorted([*train.row_ids, *valid.row_ids]) == view.row_ids.tolist()
        assert abs(len(valid) / len(view) - 0.25) < 0.04
    for (_, one), (_, other) in combinations(folds, 2):
        assert ("groups" in way) == set(users[one.row_ids]).isdisjoint(users[other.row_ids])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shares": [400, 88]}, "fractions, not counts"),
        ({"shares": [400, 88], "groups": "user", "stable": True}, "fractions, not counts"),
        ({"groups": "usr"}, "no field 'usr'"),
        ({"stratify": "sit"}, "one of the fields"),
        ({"stable": True}, "Pass groups="),
        ({"groups": "user", "stratify": True, "stable": True}, "cannot be stratified"),
    ],
)
def test_bad_splits(whole, keywords, message):
    with pytest.raises(ValueError, match=message):
        whole.split(**{"shares": [0.5, 0.5]} | keywords)


@pytest.mark.parametrize("field", ["site", "user"])
def test_statistics_and_weights_by_a_field(days, whole, monkeypatch, field):
    monkeypatch.setattr("daskload.jobs.stats._TASK_BYTES", 4000)
    view, (X, Y, frame) = whole.where([("age", ">", 20)]), stacked(days)
    values = frame[field][view.row_ids].fillna("")
    found = daskload.stats(view, by=field)
    assert len(found) == values.nunique()
    for value, rows in values.groupby(values).groups.items():
        stats = found[None if value == "" else value]
        np.testing.assert_allclose(
            stats.feature_variances, X[rows].toarray().astype(float).var(axis=0), atol=1e-9
        )
        assert (stats.n_rows, stats.label_counts.tolist()) == (
            len(rows),
            Y[rows].sum(axis=0).tolist(),
        )
    expected = 1 / values.map(values.value_counts())
    weights = daskload.balanced_weights(view, by=field, power=1)
    np.testing.assert_allclose(weights, expected / expected.mean(), 1e-6)


def test_floats_are_no_classes(tmp_path):
    with pytest.raises(ValueError, match="'x' is a number of float64"):
        daskload.stats(rows_with(tmp_path, x=[0.5, 1]), by="x")


@pytest.mark.parametrize("piece", [0, 1, 2])
def test_a_stable_piece_is_split_again_with_another_seed(tmp_path, piece):
    rows = rows_with(tmp_path, user=np.arange(4000))
    rows = rows.split([0.4, 0.2, 0.4], groups="user", stable=True)[piece]
    with pytest.raises(ValueError, match="Pass another seed"):
        rows.split([0.75, 0.25], groups="user", stable=True)
    valid = rows.split([0.75, 0.25], groups="user", stable=True, seed=1)[1]
    assert len(valid) / len(rows) == pytest.approx(0.25, abs=0.05)


def test_fixed_categories_are_no_groups(days):
    fixed = daskload.concat([days[0].dataset], categories={"site": ["a"]})
    with pytest.raises(ValueError, match="Split first"):
        daskload.concat([fixed]).split([0.5, 0.5], groups="site")


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (("site", "in", "ab"), r"needs a list, such as \['ab'\]"),
        ([[("site", "==", None)]], "is_null"),
    ],
)
def test_filters_that_would_mislead(whole, condition, message):
    with pytest.raises(ValueError, match=message):
        whole.where(condition)


def test_messages_name_the_real_cause(whole, tmp_path):
    with pytest.raises(ValueError, match="There are no rows to split"):
        whole.where([("site", "==", "X")]).split([0.5, 0.5])
    some = [rows_with(tmp_path / "a", only=[1, 2]), rows_with(tmp_path / "b", other=[1, 2])]
    with pytest.raises(
        ValueError, match=f"1 of its members lack that field, such as {some[1].url}"
    ):
        daskload.concat(some).where([("only", "==", 1)])
